//! The mutants that change nothing, each with the rule of the PTX specification that makes it so.

use crate::mutation::Mutant;

/// The start of a mutant's name, its end, and the rule.
const HARMLESS: &[(&str, &str, &str)] = &[];

fn matches(mutant: &Mutant, (start, end, _): &(&str, &str, &str)) -> bool {
    mutant.name.starts_with(start) && mutant.name.ends_with(end)
}

pub(crate) fn rule(mutant: &Mutant) -> Option<&'static str> {
    HARMLESS.iter().find(|entry| matches(mutant, entry)).map(|&(_, _, rule)| rule)
}

/// The entries that name no mutant.
pub(crate) fn unmatched(mutants: &[Mutant]) -> Vec<String> {
    let stale = HARMLESS.iter().filter(|entry| !mutants.iter().any(|mutant| matches(mutant, entry)));
    stale.map(|(start, end, _)| format!("{start} … {end}")).collect()
}
