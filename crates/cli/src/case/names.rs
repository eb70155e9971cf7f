//! Which tensor in the files is which.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use heedful::Extra;

use super::CaseFlags;
use crate::error::{Error, Expected};
use crate::files::{Catalog, Listed};

/// How many names an error lists.
const NAMES_SHOWN: usize = 12;

/// A tensor's part in attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Role {
    Q,
    K,
    V,
    Out,
    Lse,
    Scores,
    Weights,
    Mask,
    Bias,
    AlibiSlopes,
    Sinks,
    CuSeqlensQ,
    CuSeqlensK,
    KvLengths,
    LeftPadding,
    PageTable,
    Dout,
    Dlse,
    Dq,
    Dk,
    Dv,
}

impl Role {
    pub(super) const EXTRAS: [(Self, Extra); 9] = [
        (Self::Mask, Extra::Mask),
        (Self::Bias, Extra::Bias),
        (Self::AlibiSlopes, Extra::AlibiSlopes),
        (Self::Sinks, Extra::Sinks),
        (Self::CuSeqlensQ, Extra::CuSeqlensQ),
        (Self::CuSeqlensK, Extra::CuSeqlensK),
        (Self::KvLengths, Extra::KvLengths),
        (Self::LeftPadding, Extra::LeftPadding),
        (Self::PageTable, Extra::PageTable),
    ];

    /// The names that it goes by, our own first.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Q => &["q", "query"],
            Self::K => &["k", "key"],
            Self::V => &["v", "value"],
            Self::Out => &["out", "o", "output"],
            Self::Lse => &["lse", "softmax_lse"],
            Self::Scores => &["scores", "s", "logits", "attn_scores"],
            Self::Weights => &["weights", "p", "probs", "attn_weights"],
            Self::Mask => &["mask", "attn_mask"],
            Self::Bias => &["bias", "attn_bias"],
            Self::AlibiSlopes => &["alibi_slopes"],
            Self::Sinks => &["sinks", "s_aux"],
            Self::CuSeqlensQ => &["cu_seqlens_q", "cu_seqlens"],
            Self::CuSeqlensK => &["cu_seqlens_k", "cu_seqlens"],
            Self::KvLengths => &["kv_lengths", "cache_seqlens", "seqused_k"],
            Self::LeftPadding => &["left_padding", "cache_leftpad"],
            Self::PageTable => &["page_table", "block_table"],
            Self::Dout => &["dout", "do", "grad_out", "grad_output"],
            Self::Dlse => &["dlse"],
            Self::Dq => &["dq", "grad_q", "grad_query"],
            Self::Dk => &["dk", "grad_k", "grad_key"],
            Self::Dv => &["dv", "grad_v", "grad_value"],
        }
    }

    fn goes_by(self, name: &str) -> bool {
        self.names().iter().any(|known| known.eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

/// `--tensor ROLE=NAME`. With no name, nothing has that role.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    role: Role,
    name: String,
}

impl Assignment {
    pub(super) fn new(role: Role, tensor: Listed<'_>) -> Self {
        Self { role, name: qualified(&tensor) }
    }
}

impl FromStr for Assignment {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let parsed = text.split_once('=').and_then(|(role, name)| {
            let role = *Role::value_variants().iter().find(|known| known.goes_by(role))?;
            Some(Self { role, name: name.into() })
        });
        parsed.ok_or(Expected("ROLE=NAME, where ROLE is q, k, v or another that --help lists"))
    }
}

/// Finds tensors by their usual names, or by those that the user gave.
#[derive(Clone, Copy)]
pub(crate) struct Names<'a> {
    pub catalog: &'a Catalog,
    assignments: &'a [Assignment],
}

impl<'a> Names<'a> {
    pub(crate) fn new(catalog: &'a Catalog, flags: &'a CaseFlags) -> Self {
        Self { catalog, assignments: &flags.tensors }
    }

    /// The one tensor that has `role`.
    pub(crate) fn input(self, role: Role) -> Result<Listed<'a>, Error> {
        self.only(role, self.candidates(role))
    }

    /// The stored result that has `role`, if any. A later file's hides an earlier one's, so that our output can be
    /// read back beside an input that has a result of its own.
    pub(crate) fn result(self, role: Role) -> Result<Option<Listed<'a>>, Error> {
        let mut candidates = self.candidates(role);
        let last_file = candidates.last().map(|tensor| tensor.file);
        if last_file.is_none() && self.assigned(role).is_none_or(str::is_empty) {
            return Ok(None);
        }
        candidates.retain(|tensor| Some(tensor.file) == last_file);
        self.only(role, candidates).map(Some)
    }

    pub(crate) fn assigned(self, role: Role) -> Option<&'a str> {
        self.assignments.iter().rfind(|assignment| assignment.role == role).map(|assignment| assignment.name.as_str())
    }

    fn candidates(self, role: Role) -> Vec<Listed<'a>> {
        let matching = |test: &dyn Fn(&Listed<'_>) -> bool| self.catalog.tensors().filter(test).collect::<Vec<_>>();
        let mut found = match self.assigned(role) {
            None => matching(&|tensor| role.goes_by(last_part(tensor.name))),
            Some("") => Vec::new(),
            Some(name) => match matching(&|tensor| tensor.name == name || qualified(tensor) == name) {
                exact if !exact.is_empty() => exact,
                _ => matching(&|tensor| ends_with_parts(tensor.name, name)),
            },
        };
        // An integer that happens to be called `k` is no rival to the keys.
        if found.iter().any(|tensor| tensor.floats().is_ok()) {
            found.retain(|tensor| tensor.floats().is_ok());
        }
        found
    }

    fn only(self, role: Role, candidates: Vec<Listed<'a>>) -> Result<Listed<'a>, Error> {
        match candidates[..] {
            [tensor] => Ok(tensor),
            // No other name would help.
            [] if self.catalog.tensors().all(|tensor| tensor.floats().is_err()) => {
                let mut causes = self.catalog.tensors().filter_map(|tensor| tensor.floats().err());
                let pickled = causes.find(|cause| matches!(cause, Error::Pickled { .. }));
                Err(pickled.unwrap_or_else(|| Error::NoFloats { held: self.list(self.catalog.tensors()) }))
            }
            [] => {
                let sought = self.assigned(role).map_or_else(|| role.names().join(" or "), |name| format!("'{name}'"));
                Err(Error::NoSuchTensor { role, sought, held: self.list(self.catalog.tensors()) })
            }
            _ => Err(Error::AmbiguousTensor { role, candidates: self.list(candidates.into_iter()) }),
        }
    }

    /// Names as `--tensor` takes them.
    fn list(self, mut tensors: impl Iterator<Item = Listed<'a>>) -> String {
        let name = |tensor: Listed<'_>| match self.catalog.files().len() {
            1 => format!("'{}'", tensor.name),
            _ => format!("'{}'", qualified(&tensor)),
        };
        let shown = tensors.by_ref().take(NAMES_SHOWN).map(name).collect::<Vec<_>>().join(", ");
        match tensors.count() {
            0 if shown.is_empty() => "no tensors".into(),
            0 => shown,
            more => format!("{shown} and {more} more"),
        }
    }
}

fn qualified(tensor: &Listed<'_>) -> String {
    format!("{}:{}", tensor.path().display(), tensor.name)
}

const SEPARATORS: [char; 2] = ['.', '/'];

fn last_part(name: &str) -> &str {
    name.rsplit(SEPARATORS).next().unwrap_or(name)
}

fn ends_with_parts(name: &str, end: &str) -> bool {
    let name = name.to_lowercase();
    name.strip_suffix(&end.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(SEPARATORS))
}
