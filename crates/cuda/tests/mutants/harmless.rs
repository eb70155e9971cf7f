//! The mutants that change nothing, each with the rule of the PTX specification that makes it so.

use crate::mutation::Mutant;

/// The start of a mutant's name, its end, and the rule.
const HARMLESS: &[(&str, &str, &str)] = &[
    (
        "no fence",
        "`k.publish_barriers();`",
        "bar.sync orders the block's own accesses; the fence only widens that to a cluster",
    ),
    ("no barrier wait", "`tiles.send(tile.into_array());`", TRANSITIVE),
    ("no barrier wait", "`tiles.send([k.value(NO_MORE_TILES); TILE_FIELDS]);`", TRANSITIVE),
    ("no barrier wait", "queries.load(call.q, &corner));`", TRANSITIVE),
    ("no warp barrier #2", "receiver.receive());`", TRANSITIVE),
    (
        "no product fence #1",
        "values.next());`",
        "wgmma.fence need only follow the last access to the registers, as the scores' does",
    ),
    (
        "no arrival #3",
        "`summed.wait();`",
        "an mbarrier orders only those who wait for its phase, and nobody does for the last",
    ),
    ("no warp barrier", "`staging.drain();`", "bar.warp.sync orders later accesses, and the warp makes none"),
    ("descriptor leading offset", "keys.transposed())`", "a swizzled K-major operand has no leading offset"),
];

/// These follow from this tiling's depths, and not from every tiling's.
const TRANSITIVE: &str = "causality order is transitive: a wait on a shallower ring already follows the same reads";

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
