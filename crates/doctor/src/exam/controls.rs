//! Which of its settings a wrong call needs: each is taken away in turn, from that very call.
//!
//! A setting with code of its own is then a suspect, and two failures that need the same one are reported together.

use itertools::Itertools;

use super::{Exam, Seen};
use crate::crop::Crop;
use crate::memory::Pages;
use crate::patient::PAGE_SIZES;
use crate::{AttentionCall, Kind, ProbeShape, Tensor};

/// The multiplications of `q·k` in a control.
const MOST_WORK: usize = 1 << 27;
/// Up to so many queries, kernels take their path for decoding.
pub(crate) const FEW_QUERIES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setting {
    Batch,
    UnequalLengths,
    Heads,
    Gqa,
    Decode,
    QueryTail,
    KeyTail,
    LongKeys,
    Width,
    Band,
    Mask,
    Bias,
    Scale,
    Cap,
    Alibi,
    Sinks,
    Pages,
    Varlen,
    Fp8Scales,
    Knobs,
}

impl Setting {
    /// Each with what can be said if a call needs it.
    const ALL: [(Self, &str); 20] = [
        (Self::Batch, "each sequence alone"),
        (Self::UnequalLengths, "equal lengths"),
        (Self::Heads, "one head"),
        (Self::Gqa, "a KV head for each query head"),
        (Self::Decode, "more queries"),
        (Self::QueryTail, "whole tiles of queries"),
        (Self::KeyTail, "whole tiles of keys"),
        (Self::LongKeys, "fewer keys"),
        (Self::Width, "another head_dim"),
        (Self::Band, "no causal mask or window"),
        (Self::Mask, "no mask or list of keys"),
        (Self::Bias, "no bias"),
        (Self::Scale, "the default scale"),
        (Self::Cap, "no soft cap"),
        (Self::Alibi, "no ALiBi"),
        (Self::Sinks, "no sinks"),
        (Self::Pages, "other pages or none"),
        (Self::Varlen, "even or unpacked sequences"),
        (Self::Fp8Scales, "FP8 scales of 1"),
        (Self::Knobs, "the default knobs"),
    ];

    /// The calls that lack it. `place` is the sequence and the head that are most wrong.
    fn taken_from(self, call: &AttentionCall, (batch, head): (usize, usize), base: ProbeShape) -> Vec<AttentionCall> {
        let (shape, whole) = (call.shape(), Crop::whole(call.shape()));
        let changed = |change: &dyn Fn(&mut AttentionCall)| vec![call.clone().with(change)];
        match self {
            Self::Batch => {
                let kept = if shape.batch > 4 { batch..batch + 1 } else { 0..shape.batch };
                kept.map(|b| Crop { batch: b..b + 1, ..whole.clone() }.of(call)).collect()
            }
            Self::UnequalLengths => {
                changed(&|it| it.kv_lengths.iter_mut().for_each(|all| all.fill(call.kv_length(batch))))
            }
            Self::Heads => vec![Crop::of_head(shape, head).of(call)],
            Self::Gqa => changed(&|it| {
                for rows in [&mut it.k, &mut it.v] {
                    let sizes = [shape.batch, shape.kv_len, shape.heads, rows.shape()[3]];
                    *rows = Tensor::from_fn(sizes, |[b, l, h, c]| rows[[b, l, h / shape.group_size(), c]]);
                }
            }),
            Self::Decode if shape.q_len <= FEW_QUERIES => vec![Crop { queries: 0..shape.q_len + 64, ..whole }.of(call)],
            Self::QueryTail => vec![Crop { queries: 0..shape.q_len.next_multiple_of(base.q_len), ..whole }.of(call)],
            Self::KeyTail => {
                let rounded = |keys: usize| keys.next_multiple_of(base.kv_len);
                let mut longer = Crop { keys: 0..rounded(shape.kv_len), ..whole }.of(call);
                longer.kv_lengths.iter_mut().flatten().for_each(|length| *length = rounded(*length));
                vec![longer]
            }
            Self::LongKeys if shape.kv_len > 256 => vec![Crop { keys: 0..64 + shape.kv_len % 64, ..whole }.of(call)],
            Self::Decode | Self::LongKeys => Vec::new(),
            Self::Width => changed(&|it| {
                let [of_k, of_v] = base.widths();
                let tensors = [(&mut it.q, of_k), (&mut it.k, of_k), (&mut it.v, of_v)].into_iter();
                for (tensor, width) in tensors.chain(it.dout.iter_mut().map(|dout| (dout, of_v))) {
                    let [batch, length, heads, _] = tensor.shape();
                    *tensor = tensor.cropped([0..batch, 0..length, 0..heads, 0..width]);
                }
                if it.memory.tie.is_some() && of_v <= of_k {
                    it.tie();
                }
            }),
            Self::Band => changed(&|it| it.options = it.options.causal(false).window(None, None)),
            Self::Mask => changed(&|it| (it.mask, it.memory.chunk, it.memory.listing) = (None, None, None)),
            Self::Bias => changed(&|it| it.bias = None),
            Self::Scale => changed(&|it| it.options.scale = None),
            Self::Cap => changed(&|it| it.options.softcap = None),
            Self::Alibi => changed(&|it| it.alibi = None),
            Self::Sinks => changed(&|it| it.sinks = None),
            // For a kernel that is always paged, the other sizes are the only control.
            Self::Pages => {
                let sizes = PAGE_SIZES.into_iter().filter(|_| call.memory.pages.is_some());
                let others = [None].into_iter().chain(sizes.map(|size| Some(Pages { size, shuffled: false })));
                others.flat_map(|pages| changed(&|it| it.memory.pages = pages)).collect()
            }
            Self::Varlen => changed(&|it| it.memory.packing = None),
            Self::Fp8Scales => changed(&|it| it.memory.fp8.iter_mut().for_each(|fp8| fp8.varied = [false; 3])),
            Self::Knobs => changed(&|it| it.memory.knobs = Default::default()),
        }
    }

    pub(super) fn absence(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl Exam<'_> {
    /// The settings without which `call` is right. `seen` is its wrong result, unless it gave none.
    pub(super) fn needs(&mut self, call: &AttentionCall, seen: Option<&Seen>) -> Vec<Setting> {
        let shape = call.shape();
        let place = seen.map_or((shape.batch - 1, shape.heads - 1), Seen::worst_place);
        let mut needs = Vec::new();
        for (setting, _) in Setting::ALL {
            // A few queries are no whole tile either.
            if setting == Setting::QueryTail && needs.contains(&Setting::Decode) {
                continue;
            }
            let controls = setting.taken_from(call, place, self.base).into_iter().map(|it| self.conform(it));
            let controls =
                controls.filter(|it| it.form() != call.form() && it.shape().work() <= MOST_WORK).collect_vec();
            let is_tried = !controls.is_empty();
            let mut outcomes = controls.into_iter().map(|control| {
                self.tentatively(|exam| exam.glance(control)).is_some_and(|seen| !seen.is_wrong_beyond_doubt())
            });
            let is_mended =
                if setting == Setting::Batch { is_tried && outcomes.all(|it| it) } else { outcomes.any(|it| it) };
            needs.extend(is_mended.then_some(setting));
        }
        needs
    }
}

/// The causes that a symptom may have, given what it needs.
#[derive(Default)]
pub(super) struct Suspects {
    /// Those with code of their own, without which the call is right.
    pub strong: Vec<Kind>,
    /// Those that would look the same.
    pub weak: Vec<Kind>,
    /// Whether the first says more than the symptom does.
    pub prevail: bool,
}

pub(super) fn suspects(symptom: Kind, call: &AttentionCall, needs: &[Setting], is_backward: bool) -> Suspects {
    use Kind::*;
    let (has, is) = (|setting| needs.contains(&setting), |kinds: &[Kind]| kinds.contains(&symptom));
    let takes_other_keys = is(&[Unexplained, MaskDropped, MaskMisread, TailKeysUnmasked, BatchMisread]);
    let misplaces = is(&[OutputUnwritten, OutputPermuted, BatchMisread, StridesIgnored]);
    let misweighs = is(&[TileRangeShort, NormaliserWrong, NoRescale, MaskedTileNan, EmptyRowNan, LseWrong]);
    let is_other = is(&[WindowOffByOne, CausalTopLeft, AlibiWrong, GqaHeadMap, PFragmentPermuted, SplitMergeWrong])
        || is(&[BwdTailUnmasked, BwdDeltaWrong, RefusalOrCrash]);
    if !(takes_other_keys || misplaces || misweighs || is_other) {
        return Suspects::default();
    }
    let (memory, shape) = (call.memory, call.shape());
    let (is_packed, is_paged) = (memory.packing.is_some(), memory.pages.is_some());
    let spills = is(&[OutputUnwritten, OutputPermuted, BatchMisread])
        && (has(Setting::Batch) || has(Setting::Heads))
        && (has(Setting::QueryTail) || is_backward && has(Setting::KeyTail));
    let strong = [
        (VarlenMisread, has(Setting::Varlen) || is_packed && has(Setting::Batch)),
        (OutputOverwritten, spills),
        (BwdTailUnmasked, spills && is_backward),
        (WritesOutOfBounds, spills),
        (CacheMisread, has(Setting::UnequalLengths) && !is_packed),
        (PageTableWrong, has(Setting::Pages) || is_paged && has(Setting::Batch) && (takes_other_keys || misplaces)),
        (IndicesMisread, has(Setting::Mask) && memory.listing.is_some()),
        (ScalesMisapplied, has(Setting::Fp8Scales)),
        (SinkWrong, has(Setting::Sinks)),
        (AlibiWrong, has(Setting::Alibi)),
        (CapWrong, has(Setting::Cap)),
    ];
    let is_split = has(Setting::Knobs) || has(Setting::LongKeys);
    let is_cache = !is_packed && (shape.q_len <= FEW_QUERIES || call.kv_lengths.is_some());
    let weak = [
        (HeadDimTruncated, has(Setting::Width) && is(&[OutputUnwritten, Unexplained])),
        (CacheMisread, symptom == BatchMisread && is_cache),
        (StridesIgnored, symptom == BatchMisread),
        (
            if is_backward { BwdHeadReduction } else { GqaHeadMap },
            has(Setting::Gqa) && (misplaces || is(&[Unexplained])),
        ),
        (SplitMergeWrong, is_split && misweighs),
    ];
    let those = |all: &[(Kind, bool)]| all.iter().filter(|(_, is_so)| *is_so).map(|&(kind, _)| kind).collect_vec();
    let strong = those(&strong);
    let prevail = takes_other_keys || spills || symptom == TileRangeShort && strong.first() == Some(&VarlenMisread);
    Suspects { strong, weak: those(&weak), prevail }
}
