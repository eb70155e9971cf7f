//! The checks, in the order in which they are made. Each relies on what those before it have settled.

mod backward;
mod bias;
mod cache;
mod channels;
mod contact;
mod coverage;
mod crossing;
mod dropout;
mod empty;
mod explanation;
mod formats;
mod forms;
mod heads;
mod history;
mod leftovers;
mod lengths;
mod likeness;
mod linearity;
mod lists;
mod lse;
mod masks;
mod memory;
mod ordinary;
mod races;
mod range;
mod scale;
mod sinks;
mod sparseness;
mod support;
mod tiles;
mod values;
mod weights;

pub(crate) use self::contact::make_contact;
use crate::Kind::{self, *};
use crate::exam::{Exam, Step};

/// The check without which a kernel cannot be called correct.
pub(crate) const ORDINARY: &str = "ordinary input";
/// The check that only a kernel on an emulator has.
pub(crate) const RACES: &str = "one plain call";

pub(crate) struct Check {
    pub name: &'static str,
    pub run: fn(&mut Exam<'_>) -> Step,
    /// What a crash in this check is a sign of, the likeliest first.
    pub crash_means: &'static [Kind],
    /// Its claim on an emulator's time. With `None` it makes every probe.
    pub weight: Option<usize>,
}

const fn check(name: &'static str, run: fn(&mut Exam<'_>) -> Step) -> Check {
    Check { name, run, crash_means: &[RefusalOrCrash], weight: Some(1) }
}

impl Check {
    const fn crash_means(self, kinds: &'static [Kind]) -> Self {
        Self { crash_means: kinds, ..self }
    }

    const fn weight(self, weight: Option<usize>) -> Self {
        Self { weight, ..self }
    }
}

pub(crate) const CHECKS: &[Check] = &[
    check("axis order", contact::axis_order).weight(None),
    check("shapes taken", contact::shapes_taken).weight(None),
    check(RACES, races::on_ordinary_input).weight(None),
    check("call order", history::call_order),
    check("output stored", coverage::of_the_base),
    check("FP8 numbers", formats::decoding),
    check("8-bit formats", formats::find_out),
    check("zeros and small outputs", sparseness::zeros_and_small_outputs),
    check("linear in V", linearity::in_v),
    check("V layout", values::layout),
    check("rows of their own", explanation::own_queries),
    check("lists of all keys", lists::of_all_keys),
    check("default scale", scale::default),
    check("scale argument", scale::argument),
    check("channels", channels::of_the_base),
    check("weight layout", weights::layout),
    check("light weights", formats::light_weights),
    check("heavy weights", formats::heavy_weights),
    check("rescaling and merging", tiles::rescaling),
    check("key lengths", lengths::keys),
    check("query lengths", lengths::queries),
    check("head_dims", channels::other_widths).weight(Some(3)),
    check("heads and batch", heads::pairing).crash_means(&[RefusalOrCrash, GqaHeadMap]),
    check("large scores", range::shifts),
    check("score precision", range::score_precision),
    check("steep scores", range::cliffs),
    check("unequal rows", range::unequal_rows),
    check("accumulator", range::load),
    check("small terms", formats::small_terms),
    check("causal mask", masks::causal),
    check("window", masks::window),
    check("boolean mask", masks::boolean),
    check("bias", bias::additive),
    check("masks on each path", masks::sweep),
    check("hidden scores", range::hidden_scores),
    check("scale of zero or less", scale::non_positive),
    check("ALiBi", bias::alibi),
    check("soft cap", bias::softcap),
    check("log-sum-exp", lse::log_sum_exp),
    check("cache lengths", cache::lengths),
    check("pages", cache::pages).crash_means(&[PageTableWrong, RefusalOrCrash]),
    check("sinks", sinks::share),
    check("varlen", crossing::varlen).crash_means(&[VarlenMisread, RefusalOrCrash]),
    check("top-k indices", crossing::indices).crash_means(&[IndicesMisread, RefusalOrCrash]),
    check("FP8 scales", crossing::scales).crash_means(&[ScalesMisapplied, RefusalOrCrash]),
    check("cache entries and new keys", crossing::cache_forms),
    check("strides", memory::strides).crash_means(&[StridesIgnored, RefusalOrCrash]),
    check("overlapping inputs", memory::overlap),
    check("reads past the end", memory::surroundings),
    check("offsets past 2^31", memory::far).crash_means(&[IndexOverflow, RefusalOrCrash]),
    check("empty sequences", empty::sequences).crash_means(&[ZeroLength, RefusalOrCrash]),
    check("gradients", backward::gradients).weight(Some(4)),
    check("gradients of sinks and bias", crossing::term_gradients),
    check("dropout", dropout::replay),
    check("unwritten memory", memory::heap),
    check("edges of tiles", crossing::edges),
    check("options in pairs", crossing::pairs).weight(Some(4)),
    check("code paths", crossing::paths).weight(Some(2)),
    check("random settings", crossing::at_random),
    check("your shapes and options", crossing::of_the_user).weight(None),
    check(ORDINARY, ordinary::sweep).weight(Some(2)),
    check("results passed over", leftovers::wrong_results),
    check("repeated calls", history::repeats),
    check("inputs unchanged", memory::inputs_unchanged),
];
