//! The mutants that change nothing, each with the rule of the PTX specification that makes it so.

use crate::eight_bit::EightBit;
use crate::gradients::Gradient;
use crate::indexer::Indexing;
use crate::latent::Latent;
use crate::mutation::Mutant;
use crate::pass::Pass;

/// The start of a mutant's name, a part of its line of Rust, and the rule.
type Entry = (&'static str, &'static str, &'static str);

/// These follow from this tiling's depths, and not from every tiling's.
const TRANSITIVE: &str = "causality order is transitive: a wait on a shallower ring already follows the same reads";
const AFTER_QUERIES: &str =
    "causality order is transitive: dout is loaded after the queries, which are released after all products";
const FENCED: &str = "wgmma.fence need only follow the last access to the registers, as an earlier product's does";
const K_MAJOR: &str = "a swizzled K-major operand has no leading offset";
const ONE_PANEL: &str = "an operand that is one panel wide has no leading offset";
const NOTHING_LATER: &str = "bar.warp.sync orders later accesses, and the warp makes none";
const OWN_CTA: &str = "bar.sync orders the CTA's own accesses; the fence only widens that to a cluster";
const LAST_PHASE: &str = "an mbarrier orders only those who wait for its phase, and nobody does for the last";
const FIRST_HOLDER: &str = "the phase before an mbarrier's first counts as complete, so this wait follows nobody";
const ONLY_FREEING: &str = "tcgen05.fence orders asynchronous operations, and only dealloc, which is not one, follows";
const WHOLE_WARP: &str = "tcgen05.wait is .sync.aligned, so every lane's access is over when one lane passes it";
const WHOLE_MATRIX: &str = "ldmatrix is .sync.aligned, so every lane's read is over when one lane passes it";
const USED: &str = "a load whose value has reached a branch is over, as these have before the next copy can start";

const FORWARD: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    ("no barrier wait", "sender.send(", TRANSITIVE),
    ("no barrier wait", "queries.next().load(", TRANSITIVE),
    ("no warp barrier #2", "receiver.receive()", TRANSITIVE),
    ("no product fence #1", "multiply_into(o, p, v)", FENCED),
    ("no product fence #2", "multiply_into(o, p, v)", FENCED),
    ("no arrival #3", "pv.wait()", LAST_PHASE),
    ("no warp barrier", "staging.drain()", NOTHING_LATER),
    ("descriptor leading offset", "keys.transposed())", K_MAJOR),
];

const ONE_CTA: &str = "not harmless on a GPU, but on the emulator the first CTA draws every tile, so nothing passes from one CTA to another";
const ASYNC_PROXY: &str =
    "both accesses to the sums are in the async proxy, and a copy's completion implies a proxy fence";

const BACKWARD: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    ("no barrier wait", "douts.next().load(", AFTER_QUERIES),
    ("no product commit #3", "let mut adding_dv", AFTER_QUERIES),
    ("no product wait", "adding_dv.wait()", AFTER_QUERIES),
    ("product wait for less", "adding_dv.wait()", AFTER_QUERIES),
    (
        "no product fence",
        "k.converge()",
        "no product follows it; it is there to tell the assembler that the warp is whole",
    ),
    ("no product fence", "let s =", FENCED),
    ("no product fence", "let dp =", FENCED),
    ("no product fence", "key_panel.transposed()", FENCED),
    ("no product fence #1", "let mut adding_dv", FENCED),
    ("no product fence #2", "let mut adding_dv", FENCED),
    ("no product fence", "let adding_dk", FENCED),
    ("no warp barrier", "q.release()", "the bar.warp.sync after dS already follows the lanes' reads of the sidecar"),
    ("no fence", "signal_after_stores()", ASYNC_PROXY),
    ("no fence", "k.fence_global_proxies()", ASYNC_PROXY),
    ("no arrival", "one_lane(|| self.pass_turn())", LAST_PHASE),
    ("no store wait #2", "signal_after_stores()", ONE_CTA),
    ("no signal #2", "signal_after_stores()", ONE_CTA),
    ("no release", "signal_", ONE_CTA),
    ("no acquire", "signals()", ONE_CTA),
    ("no warp barrier", "counter.signal_for_warp()", ONE_CTA),
    ("descriptor leading offset", "key_panel.transposed()", "an operand that is one panel wide has no leading offset"),
    ("descriptor leading offset", ".tile().transposed())", K_MAJOR),
];

const MASKED_FORWARD: &[Entry] = &[
    ("no barrier wait #1", "load_from(", TRANSITIVE),
    ("no fence #1", "release_after_reading()", USED),
    ("no fence #3", "release_after_reading()", USED),
    ("no warp barrier", "release_after_reading()", WHOLE_MATRIX),
];

const SETTLED: &str = "wgmma.wait_group has already found this product complete, earlier in the step";
const FIRST_MESSAGE: &str = "no read comes before the first message, and the cluster's barrier publishes its mbarrier";

const PAIRED: &[Entry] = &[
    ("no warp barrier #1", "twin.invite()", FIRST_MESSAGE),
    ("no barrier wait #1", "twin.next()", FIRST_MESSAGE),
    ("no warp barrier #2", "|twin| twin.invite()", "the next job's bar.warp.sync already follows the lanes' reads"),
    ("no product wait", "pv.refill(", SETTLED),
    ("product wait for less", "pv.refill(", SETTLED),
    ("no product fence #1", "multiply_into_or_over(", FENCED),
    ("no product fence #2", "multiply_into_or_over(", FENCED),
];

const TRANSPOSING: &[Entry] = &[("no product fence #2", "k.multiply(&weights.p", FENCED)];

const DECODE: &[Entry] = &[("no warp barrier #1", "k.sync_warp()", WHOLE_MATRIX)];

const BLACKWELL: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    (
        "no named wait",
        "k.publish_barriers()",
        "causality order is transitive: the allocation's bar.sync publishes the rings, and the first job the batons",
    ),
    ("no barrier wait", "sender.send(", TRANSITIVE),
    ("no barrier wait #1", "queries.next().load(", TRANSITIVE),
    ("no warp barrier #3", "receiver.receive()", TRANSITIVE),
    ("no barrier wait #3", "s.set_to_product(", FIRST_HOLDER),
    ("no fence after a wait #3", "s.set_to_product(", FIRST_HOLDER),
    ("no barrier wait", "if_(is_first_tile", FIRST_HOLDER),
    ("no fence after a wait", "if_(is_first_tile", FIRST_HOLDER),
    ("no product commit #5", "add_product(", LAST_PHASE),
    ("no fence after a wait", "o_baton.recall()", ONLY_FREEING),
    ("no fence before an arrival", "hold(|| self.o.read(self.row))", ONLY_FREEING),
    ("no warp barrier", "_baton.hold(||", WHOLE_WARP),
    ("descriptor leading offset", "form.issue(", K_MAJOR),
];

const ONE_PIECE: &str = "a block that is one piece is announced and copied by the same lane";
const LATER_COMMIT: &str = "wgmma.commit_group takes all earlier products, and only the next group is waited for";
const ELECTED: &str = "elect.sync follows, which the arriving lane passes only when all have announced their copies";
const NEXT_STEP: &str =
    "each step loads for the next, so the barriers of two steps stand between a load and its stores";

const LATENT: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    ("no barrier wait", "sender.send(", TRANSITIVE),
    ("no warp barrier", "receiver.receive()", TRANSITIVE),
    ("no warp barrier", ".next(), k_", ONE_PIECE),
    ("no warp barrier", "release_after_reading()", WHOLE_MATRIX),
    ("no warp barrier #1", "p.release()", USED),
    ("no product fence", "k.converge()", "it is there to tell the assembler that the warp is whole"),
    ("no product fence", "s.add(", FENCED),
    ("no product fence", "product.beside(", FENCED),
    ("no product commit", "let mut s =", LATER_COMMIT),
    ("no product commit", "let mut product =", LATER_COMMIT),
    ("descriptor leading offset", ".transposed())", K_MAJOR),
    ("descriptor leading offset #1", "p.tile()", K_MAJOR),
];

const LISTED: &[Entry] = &[("no warp barrier", "stage.fetch(", ELECTED)];

const RECORDS: &[Entry] = &[
    ("no warp barrier", "stage.fetch(", ELECTED),
    ("no warp barrier #2", "scale.kernel()", NEXT_STEP),
    ("no warp barrier #3", "scale.kernel()", NEXT_STEP),
    ("no warp barrier #4", "scale.kernel()", NEXT_STEP),
    ("no warp barrier #6", "scale.kernel()", NEXT_STEP),
    ("no warp barrier #7", "scale.kernel()", NEXT_STEP),
    ("no warp barrier #8", "scale.kernel()", NEXT_STEP),
];

const INDEXER: &[Entry] = &[("descriptor leading offset", "k.multiply(", K_MAJOR)];
const SAME_CHAIN: &str = "a proxy fence serves anywhere on the chain of causality, and another warp's is on it";
const LATER_WAIT: &str = "wgmma.wait_group takes all earlier groups, and a later one comes before the results are read";
const NO_SIDECAR: &str =
    "bar.warp.sync orders the lanes' reads of the sidecar, and this warp has made none since its last";

const WIDE: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    ("no fence", "Tally(", SAME_CHAIN),
    (
        "no warp barrier",
        ".report(items)",
        "elect.sync follows, which the reporting lane passes only after all have stored",
    ),
    ("no warp barrier", "stats.release()", "the staging tile's bar.warp.sync already follows the lanes' reads"),
    ("no product fence", "k.converge()", "it is there to tell the assembler that the warp is whole"),
    ("no product fence #1", "newest.insert(", "only movs of zeros follow k.converge(), and the emulator counts none"),
    ("descriptor leading offset", "newest.insert(", K_MAJOR),
];

const WIDE_AMPERE: &[Entry] = &[
    (
        "no named wait #1 ",
        "k.sync_cta()",
        "causality order is transitive: a tile that has keys has barriers of its own",
    ),
    (
        "no named wait #5 ",
        "k.sync_cta()",
        "after an even number of steps, the last barrier follows the first stage's reads",
    ),
];

const STREAMED: &[Entry] =
    &[("no fetch commit #10", "k.commit_fetches()", "that group is empty, and only later ones are waited for")];

const SPARSE_LATENT: &[Entry] = &[
    ("no fence", "k.publish_barriers()", OWN_CTA),
    ("no fence", "k.fence_async_proxy()", SAME_CHAIN),
    ("no barrier wait #1", "vacancies.next()", FIRST_HOLDER),
    ("no barrier wait #2", "vacancies.next()", FIRST_HOLDER),
    ("no barrier wait #1", "(keys.next(), scores.next())", "causality order is transitive: scores follow their keys"),
    ("no warp barrier", "adding_dq.wait()", NO_SIDECAR),
    ("no warp barrier", "keys.release()", NO_SIDECAR),
    ("no warp barrier #1", "scores.release()", NO_SIDECAR),
    ("no product commit", "keys.transposed()),", LATER_COMMIT),
    ("no product commit #1", "products.push(", LATER_COMMIT),
    ("no product commit #1", "panels.map(", LATER_COMMIT),
    ("no product commit #2", "panels.map(", LATER_COMMIT),
    ("no product commit #3", "panels.map(", LATER_COMMIT),
    ("no product fence", "&mut dp, douts", FENCED),
    ("no product fence", "keys.transposed()).wait()", FENCED),
    ("no product fence #2", "products.push(", FENCED),
    ("no product fence #2", "panels.map(", FENCED),
    ("no product fence #3", "panels.map(", FENCED),
    ("no product fence #4", "panels.map(", FENCED),
    ("no product fence #5", "panels.map(", FENCED),
    ("no product wait #1", ".wait())", LATER_WAIT),
    ("no product wait #2", ".wait())", LATER_WAIT),
    ("no product wait #3", ".wait())", LATER_WAIT),
    ("product wait for less #1", ".wait())", LATER_WAIT),
    ("product wait for less #2", ".wait())", LATER_WAIT),
    ("product wait for less #3", ".wait())", LATER_WAIT),
    ("descriptor leading offset", "keys.transposed())", K_MAJOR),
    ("descriptor leading offset #1", "products.push(", ONE_PANEL),
    ("descriptor leading offset", "panels.map(", ONE_PANEL),
];

fn entries(pass: Pass) -> impl Iterator<Item = &'static Entry> {
    match pass {
        Pass::Forward => FORWARD.iter(),
        Pass::Backward => BACKWARD.iter(),
        Pass::Decode => DECODE.iter(),
        Pass::Blackwell => BLACKWELL.iter(),
        Pass::MaskedForward => MASKED_FORWARD.iter(),
        Pass::Paired => PAIRED.iter(),
        Pass::MaskedBackward | Pass::Widening | Pass::WideningDecode | Pass::Multicast => [].iter(),
        Pass::Latent(Latent::Dense) => LATENT.iter(),
        Pass::Latent(Latent::Listed) => LISTED.iter(),
        Pass::Latent(Latent::Records) => RECORDS.iter(),
        Pass::Indexer(Indexing::Scores) => INDEXER.iter(),
        Pass::Indexer(Indexing::TopK) => [].iter(),
        Pass::Gradient(Gradient::Wide) => WIDE.iter(),
        Pass::Gradient(Gradient::WideAmpere) => WIDE_AMPERE.iter(),
        Pass::Gradient(Gradient::Streamed) => STREAMED.iter(),
        Pass::Gradient(Gradient::Latent) => SPARSE_LATENT.iter(),
        Pass::EightBit(EightBit::Transposing) => TRANSPOSING.iter(),
        Pass::EightBit(EightBit::Smoothing | EightBit::Quantising | EightBit::Quantised) => [].iter(),
    }
}

fn matches(mutant: &Mutant, (start, part, _): &Entry) -> bool {
    mutant.name.starts_with(start) && mutant.name.contains(part)
}

pub(crate) fn rule(pass: Pass, mutant: &Mutant) -> Option<&'static str> {
    entries(pass).find(|entry| matches(mutant, entry)).map(|&(_, _, rule)| rule)
}

/// The entries that name no mutant.
pub(crate) fn unmatched(pass: Pass, mutants: &[Mutant]) -> Vec<String> {
    let stale = entries(pass).filter(|entry| !mutants.iter().any(|mutant| matches(mutant, entry)));
    stale.map(|(start, part, _)| format!("{start} … {part}")).collect()
}
