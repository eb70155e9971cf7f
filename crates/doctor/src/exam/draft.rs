//! Findings before the report, and which of them account for others.

use itertools::Itertools;

use super::controls::Setting;
use super::known::Known;
use crate::kind::Reach;
use crate::{AttentionCall, Kind, Reproducer};

/// How a smaller call is known to show the same fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Symptom {
    Wrong,
    Trespass,
    Crash,
    /// It does not show each time.
    Unsteady,
    /// No single call shows it, or trying again costs too much.
    Elusive,
}

/// A finding, with all that it takes to shrink its call once every other fault is known.
pub(super) struct Draft {
    pub kind: Kind,
    pub symptom: Symptom,
    pub call: AttentionCall,
    /// What was known before it.
    pub known: Known,
    pub literal: Reproducer,
    pub also_fits: Vec<Kind>,
    pub evidence: String,
    /// The settings without which its call is right, if they were tried.
    pub needs: Option<Vec<Setting>>,
    /// Whether later checks neither undo it nor steer clear of it.
    pub is_at_large: bool,
}

impl Draft {
    /// Whether one change mends both, or this one needs nothing and so spoils the other's call too.
    fn is_on_the_path_of(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (&self.needs, &other.needs) else { return false };
        let is_everywhere = own.is_empty() && self.is_at_large && self.kind.reach() != Reach::Itself;
        // Each convention is measured exactly, beside the others.
        let are_distinct = self.kind.is_convention() && other.kind.is_convention();
        let is_mere_nan =
            matches!(self.kind, Kind::EmptyRowNan | Kind::MaskedTileNan) && other.kind != Kind::Unexplained;
        (is_everywhere || own.iter().any(|setting| others.contains(setting)))
            && !(are_distinct || is_mere_nan || self.kind == Kind::Unexplained)
    }
}

/// Another finding that accounts for this one: it brings its symptoms with it, or was found first and looks the same or
/// lies on the same code path.
/// What is unexplained is put down to a fault that can spoil any output, since no check steers clear of all its forms.
fn cause_of<'a>(draft: &Draft, drafts: &'a [Draft]) -> Option<&'a Draft> {
    let brings = |cause: &Draft, effect: &Draft| cause.kind.consequences().contains(&effect.kind);
    let mut earlier = drafts.iter().take_while(|other| other.kind != draft.kind);
    if draft.kind == Kind::Unexplained {
        let is_pervasive = |other: &&Draft| other.kind.reach() == Reach::Anywhere;
        let later = || drafts.iter().find(|other| is_pervasive(other) || other.is_on_the_path_of(draft));
        return earlier.find(|other| other.kind.reach() != Reach::Itself).or_else(later);
    }
    let resembles = |other: &&Draft| {
        (other.also_fits.contains(&draft.kind) || other.is_on_the_path_of(draft)) && !brings(draft, other)
    };
    drafts.iter().find(|other| brings(other, draft)).or_else(|| earlier.find(resembles))
}

/// The finding at the end of the chain of causes, if that is another. A chain that comes round has none.
pub(super) fn root_of(draft: &Draft, drafts: &[Draft]) -> Option<Kind> {
    let chain = std::iter::successors(cause_of(draft, drafts), |cause| cause_of(cause, drafts))
        .take(drafts.len())
        .collect_vec();
    chain.last().filter(|_| chain.len() < drafts.len()).map(|root| root.kind)
}
