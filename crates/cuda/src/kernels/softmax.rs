//! The online softmax, over a stream of blocks of S.
//!
//! `P = 2^((S − row_max) · scale)`, and `row_sum` adds it up. The rescale is lazy: `row_max` follows the row's true
//! maximum only when that has outgrown it by [`HEADROOM_LOG2`], which on real data is rare after the first block. So
//! most blocks need neither their maximum nor a rescale of O, only proof that no score is past the limit.

use std::f32::consts::LN_2;
use std::f64::consts::LOG2_E;
use std::ops::Range;

use heedful_core::{Attention, DeviceView, Extra};
use heedful_ptx::instruction::{Condition, Global, Number, Space};
use heedful_ptx::tile::{Accumulator, PerRow};
use heedful_ptx::{Kernel, Val, Var, arguments};

use super::scoring::last_factor;
use super::strided::Table;

/// P stays below `2^8`, which f16 holds with room to spare.
const HEADROOM_LOG2: f64 = 8.0;

/// `score · scale − row_max · scale` is one instruction, but carries the rounding of the second product. Where that
/// product is larger than this, `row_max` is subtracted first.
const FUSED_OFFSET_LIMIT: f32 = 4096.0;

arguments! {
    /// The magnitude of the scale, in the forms that the kernel uses. Its sign is applied to the products.
    pub(crate) struct Scale => ScaleInKernel {
        natural: f32,
        base_2: f32,
        /// The difference of scores that makes a factor of `2^HEADROOM_LOG2`.
        headroom: f32,
    }
}

impl Scale {
    fn new(scale: f64) -> Self {
        // Never zero, which would turn a hidden key's −∞ into NaN.
        let base_2 = ((scale.abs() * LOG2_E) as f32).max(f32::from_bits(1));
        Self {
            natural: scale.abs() as f32,
            base_2,
            headroom: ((HEADROOM_LOG2 / f64::from(base_2)) as f32).min(f32::MAX),
        }
    }
}

impl<'k> ScaleInKernel<'k> {
    /// That of scores which are exponents of 2 already.
    pub(crate) fn of_exponents(k: &'k Kernel) -> Self {
        Self { natural: k.value(LN_2), base_2: k.value(1.0), headroom: k.value(HEADROOM_LOG2 as f32) }
    }

    /// Whether `factor` is positive, and neither it nor the scale is so far from 1 that their product could leave f32.
    pub(crate) fn takes(&self, factor: Val<'k, f32>) -> Val<'k, bool> {
        let [own, other] = [self.base_2, factor].map(|it| it.gt(1e-15) & it.lt(1e15));
        own & other
    }

    /// The factor that moves P, O and `row_sum` from one `row_max` to a higher one.
    pub(crate) fn rescale_factor(&self, from: Val<'k, f32>, to: Val<'k, f32>) -> Val<'k, f32> {
        // P may be above 1, so a subnormal factor can still leave it normal.
        from.eq(to).select(1.0, ((from - to) * self.base_2).exp2_gradual())
    }

    /// P of `score`, relative to a finite `row_max`.
    pub(crate) fn probability(&self, score: Val<'k, f32>, row_max: Val<'k, f32>) -> Val<'k, f32> {
        ((score - row_max) * self.base_2).exp2()
    }
}

/// The running state of a thread's two rows.
pub(crate) struct Softmax<'k> {
    k: &'k Kernel,
    scale: ScaleInKernel<'k>,
    /// If S lacks a [factor](Self::set_factor): that, and the `base_2` and `headroom` that include it.
    folded: Option<[Var<'k, f32>; 3]>,
    row_max: PerRow<Var<'k, f32>>,
    /// The bits of the lowest score that needs a closer look.
    limit: PerRow<Var<'k, i32>>,
    /// This thread's share of the sum of P so far.
    row_sum: PerRow<Var<'k, f32>>,
    keeps_rows_apart: bool,
}

/// What takes one block's scaled scores to the exponents of P.
#[derive(Clone, Copy)]
pub(crate) struct Offsets<'k>(PerRow<Val<'k, f32>>);

/// A block's P against a `row_max` that is taken to be high enough, before its scores are known.
pub(crate) struct Attempt<'a, 'k> {
    softmax: &'a Softmax<'k>,
    offsets: PerRow<Val<'k, f32>>,
    sums: PerRow<Var<'k, f32>>,
}

/// What O must be multiplied by, if a `row_max` has moved.
#[must_use]
pub(crate) struct Rescale<'k> {
    pub needed: Condition<'k>,
    /// The same, as a value.
    pub has_moved: Val<'k, bool>,
    pub factors: PerRow<Val<'k, f32>>,
}

/// A row's sum of P, and the `row_max` that it is relative to.
#[derive(Clone, Copy)]
pub(crate) struct SoftmaxStats<'k> {
    pub row_max: Val<'k, f32>,
    pub row_sum: Val<'k, f32>,
}

impl<'k> SoftmaxStats<'k> {
    /// Those that lie `at` an address, or where they are not `wanted` those of no keys.
    pub(crate) fn load_if<S: Space>(wanted: Val<'k, bool>, at: Val<'k, S>) -> Self {
        let [row_max, row_sum] = at.load_vector_if(wanted).map(|word| word.cast());
        Self { row_max: wanted.select(row_max, f32::NEG_INFINITY), row_sum }
    }
}

/// A row whose keys have all been met.
#[derive(Clone, Copy)]
pub(crate) struct Finalized<'k> {
    /// One over its whole sum, or zero if it saw no key.
    pub normaliser: Val<'k, f32>,
    pub lse: Val<'k, f32>,
    pub sink_p: Val<'k, f32>,
}

arguments! {
    /// What turns a [`SoftmaxStats`] into a row's result.
    pub(crate) struct SoftmaxParams => SoftmaxParamsInKernel {
        pub scale: Scale,
        sinks: Table,
        /// Dropout's, or 1.
        pub gain: f32,
        /// Null if it is not wanted.
        pub lse: Global,
        /// The LSE of a row with no key. If it is positive, no LSE includes the sinks.
        pub empty_lse: f32,
    }
}

impl SoftmaxParams {
    pub(crate) fn new(attention: &Attention<DeviceView>, lse: Option<u64>) -> Self {
        let problem = attention.problem();
        Self {
            scale: Scale::new(last_factor(problem)),
            sinks: Table::new(attention.extras().get(Extra::Sinks)),
            gain: problem.dropout().map_or(1.0, |dropout| dropout.gain as f32),
            lse: Global(lse.unwrap_or(0)),
            empty_lse: if problem.options().lse_of_keys { f32::INFINITY } else { f32::NEG_INFINITY },
        }
    }
}

impl<'k> SoftmaxParamsInKernel<'k> {
    /// A kernel that may have sinks gives the row's head, and whether the row exists.
    pub(crate) fn finalize(
        &self,
        SoftmaxStats { row_max, row_sum }: SoftmaxStats<'k>,
        head: Option<(Val<'k, i32>, Val<'k, bool>)>,
    ) -> Finalized<'k> {
        let (normaliser, log_sum) = (row_sum.eq(0.0).select(0.0, row_sum.recip()), ln(row_sum));
        let lse = row_sum.eq(0.0).select(self.empty_lse, row_max.mul_add(self.scale.natural, log_sum));
        let Some((head, exists)) = head else {
            return Finalized { normaliser, lse, sink_p: row_sum.kernel().value(0.0) };
        };

        let sink = self.sinks.entry_if(head.widen(), exists, f32::NEG_INFINITY);
        // A large `row_max` would swallow the sum, so it is subtracted first.
        let lead =
            row_sum.eq(0.0).select::<f32>(sink + f32::INFINITY, (-row_max).mul_add(self.scale.natural, sink) - log_sum);
        let lead = sink.eq(f32::NEG_INFINITY).select(sink, lead * LOG2_E as f32);
        let (lesser, sink_leads) = ((-lead.abs()).exp2(), lead.gt(0.0));
        let share = |if_so, if_not| (lesser + 1.0).recip() * sink_leads.select::<f32>(if_so, if_not);
        let one = row_sum.kernel().value(1.0);
        let counts_sink = self.empty_lse.lt(0.0);
        let larger = (sink_leads & counts_sink).select::<f32>(sink, lse);
        Finalized {
            normaliser: normaliser * share(lesser, one),
            lse: (lesser + 1.0).log2().mul_add(counts_sink.select::<f32>(LN_2, 0.0), larger),
            sink_p: share(one, lesser),
        }
    }

    /// Writes the LSE of the row with this number, where it is `wanted`.
    pub(crate) fn write_lse(&self, row: Val<'k, i64>, wanted: Val<'k, bool>, lse: Val<'k, f32>) {
        row.kernel().if_(wanted, || self.lse.offset(row * size_of::<f32>() as i64).store(lse));
    }
}

impl<'k> Softmax<'k> {
    /// For rows that have met no key.
    pub(crate) fn new(k: &'k Kernel, scale: ScaleInKernel<'k>) -> Self {
        let (row_max, limit) = (per_row(|_| k.var(f32::NEG_INFINITY)), per_row(|_| k.var(i32::MIN)));
        Self { k, scale, folded: None, row_max, limit, row_sum: per_row(|_| k.var(0.0)), keeps_rows_apart: false }
    }

    /// The same, but if it `keeps_rows_apart`, a huge score in one row does not change how the warp's others round.
    pub(crate) fn with_rows_apart(self, keeps_rows_apart: bool) -> Self {
        Self { keeps_rows_apart, ..self }
    }

    /// The same, for S that lacks a factor which changes from tile to tile. The exponential multiplies anyway.
    pub(crate) fn with_factor(self) -> Self {
        Self { folded: Some([(); 3].map(|()| self.k.var(1.0))), ..self }
    }

    /// Sets that for the rows that [start](Self::start) next. The scale must be [able to take](ScaleInKernel::takes) it.
    pub(crate) fn set_factor(&self, factor: Val<'k, f32>) {
        let values = [factor, self.scale.base_2 * factor, self.scale.headroom * factor.recip()];
        self.folded.iter().flatten().zip(values).for_each(|(var, value)| var.set(value));
    }

    fn scale(&self) -> ScaleInKernel<'k> {
        let own = |[_, base_2, headroom]: &[Var<'k, f32>; 3]| ScaleInKernel {
            base_2: base_2.get(),
            headroom: headroom.get(),
            ..self.scale
        };
        self.folded.as_ref().map_or(self.scale, own)
    }

    /// Begins new rows, and turns their first block of S into P.
    pub(crate) fn start(&self, s: &mut Accumulator<'k>) {
        for row in 0..2 {
            self.row_max[row].set(row_maximum(s, row));
            self.row_sum[row].set(0.0);
        }
        let offsets = self.derive_offsets(s);
        self.exponentiate(s, 0..s.columns(), offsets);
    }

    /// Has rows that have met no key go on from where others have [finished](Self::finish).
    pub(crate) fn resume(&self, stats: PerRow<SoftmaxStats<'k>>) {
        for (row, SoftmaxStats { row_max, row_sum }) in stats.into_iter().enumerate() {
            self.row_max[row].set(row_max);
            self.row_sum[row].set(Accumulator::leads_row(self.k).select(row_sum, 0.0));
        }
    }

    /// Whether each row has seen no key yet.
    pub(crate) fn are_empty(&self) -> PerRow<Val<'k, bool>> {
        self.row_max.each_ref().map(|row_max| row_max.get().eq(f32::NEG_INFINITY))
    }

    /// Moves `row_max` if a further block of S has outgrown it. The block must then be
    /// [exponentiated](Self::exponentiate).
    pub(crate) fn update_row_max(&self, s: &mut Accumulator<'k>) -> (Offsets<'k>, Rescale<'k>) {
        let k = self.k;
        let (any_moved, factors) = (k.var(false), per_row(|_| k.var(1.0)));
        let offsets = per_row(|row| k.var(self.row_max[row].get() * -self.scale().base_2));
        k.if_(self.may_pass_limit(s).in_any_lane().uniform(), || {
            let moved = per_row(|row| {
                let (row_max, maximum) = (self.row_max[row].get(), row_maximum(s, row));
                let outgrown = (maximum - row_max).gt(self.scale().headroom);
                // Earlier P may be above 1, so a subnormal factor can still leave it normal.
                factors[row].set(outgrown.select(((row_max - maximum) * self.scale().base_2).exp2_gradual(), 1.0));
                self.row_max[row].set(outgrown.select(maximum, row_max));
                self.row_sum[row].set(self.row_sum[row].get() * factors[row].get());
                outgrown
            });
            any_moved.set((moved[0] | moved[1]).in_any_lane());
            offsets.iter().zip(self.derive_offsets(s).0).for_each(|(offset, new)| offset.set(new));
        });
        let has_moved = any_moved.get();
        let rescale = Rescale { needed: has_moved.uniform(), has_moved, factors: per_row(|row| factors[row].get()) };
        (Offsets(per_row(|row| offsets[row].get())), rescale)
    }

    /// `P = exp(S − row_max)` for some columns, in place. It adds them to `row_sum`.
    pub(crate) fn exponentiate(&self, s: &mut Accumulator<'k>, columns: Range<u32>, offsets: Offsets<'k>) {
        s.update_columns(columns, |element, score| {
            let p = score.mul_add(self.scale().base_2, offsets.0[element.row]).exp2();
            self.row_sum[element.row].set(self.row_sum[element.row].get() + p);
            p
        });
    }

    /// Begins a block with no look at its maximum.
    pub(crate) fn attempt(&self) -> Attempt<'_, 'k> {
        let offsets = per_row(|row| self.row_max[row].get() * -self.scale().base_2);
        Attempt { softmax: self, offsets, sums: per_row(|_| self.k.var(0.0)) }
    }

    /// Whether the warp's next block can be [attempted](Self::attempt). A row that has met no key fails at its first.
    pub(crate) fn may_attempt(&self) -> Val<'k, bool> {
        let fits = per_row(|row| {
            let row_max = self.row_max[row].get();
            (row_max * self.scale().base_2).abs().le(FUSED_OFFSET_LIMIT) | row_max.eq(f32::NEG_INFINITY)
        });
        (fits[0] & fits[1]).in_all_lanes()
    }

    /// Ends the rows.
    pub(crate) fn finish(&self) -> PerRow<SoftmaxStats<'k>> {
        per_row(|row| SoftmaxStats {
            row_max: self.folded.iter().fold(self.row_max[row].get(), |row_max, [factor, ..]| row_max * factor.get()),
            row_sum: Accumulator::across_row(self.row_sum[row].get(), |a, b| a + b),
        })
    }

    /// Compares scores as integers, whose maximum takes three inputs at once. Against a limit that is not negative,
    /// the bits of floats order as the floats do.
    fn may_pass_limit(&self, s: &Accumulator<'k>) -> Val<'k, bool> {
        let passes = per_row(|row| {
            maximum(s.row(row).into_iter().map(|score| score.cast::<i32>()).collect()).ge(self.limit[row].get())
        });
        passes[0] | passes[1]
    }

    /// Derives the limits and this block's offsets from a new `row_max`.
    fn derive_offsets(&self, s: &mut Accumulator<'k>) -> Offsets<'k> {
        let row_maxes =
            per_row(|row| self.row_max[row].get().eq(f32::NEG_INFINITY).select(0.0, self.row_max[row].get()));
        let offsets = row_maxes.map(|row_max| row_max * -self.scale().base_2);
        let huge = offsets.map(|offset| offset.abs().gt(FUSED_OFFSET_LIMIT));
        for (row, huge) in huge.into_iter().enumerate() {
            let limit = self.row_max[row].get() + self.scale().headroom;
            self.limit[row].set((limit.gt(0.0) & !huge).select(limit.cast::<i32>(), i32::MIN));
        }
        let any_huge = (huge[0] | huge[1]).in_any_lane();
        let (subtracts, subtracted) = if self.keeps_rows_apart {
            (huge, per_row(|row| huge[row].select(row_maxes[row], 0.0)))
        } else {
            ([any_huge; 2], row_maxes)
        };
        self.k.if_(any_huge.uniform(), || s.update(|element, score| score - subtracted[element.row]));
        Offsets(per_row(|row| subtracts[row].select(0.0, offsets[row])))
    }
}

/// The hardware's logarithm is off by two units in its last place, so it is asked only for the fraction.
fn ln(x: Val<'_, f32>) -> Val<'_, f32> {
    const ROUNDER: f32 = (3 << 22) as f32;
    let whole = (x.log2() + ROUNDER) - ROUNDER;
    whole.mul_add(LN_2, (x * (-whole).exp2()).log2() * LN_2)
}

impl<'k> Attempt<'_, 'k> {
    /// What a score is multiplied by, for an exponent of 2.
    pub(crate) fn gain(&self) -> Val<'k, f32> {
        self.softmax.scale().base_2
    }

    /// P in one of the thread's rows, from two `factors` of its score times the [gain](Self::gain). It is zero where it is
    /// not `visible`.
    pub(crate) fn probability(
        &self,
        row: usize,
        factors: [Val<'k, f32>; 2],
        visible: Option<Val<'k, bool>>,
    ) -> Val<'k, f32> {
        let p = factors[0].mul_add(factors[1], self.offsets[row]).exp2();
        let p = visible.map_or(p, |visible| visible.select(p, 0.0));
        self.sums[row].set(self.sums[row].get() + p);
        p
    }

    /// This thread's sums of P so far.
    pub(crate) fn sums(&self) -> PerRow<Val<'k, f32>> {
        self.sums.each_ref().map(|sum| sum.get())
    }

    /// Adds the block of `columns` to `row_sum`, unless any lane is `in_doubt` or finds that P has outgrown the headroom
    /// on average. A single P is then below `2^13`, which f16 still holds. Tells whether it did.
    pub(crate) fn accept(self, columns: u32, in_doubt: Val<'k, bool>) -> Val<'k, bool> {
        assert!(columns <= 128, "P could overflow");
        let (limit, sums) = (HEADROOM_LOG2.exp2() as f32 * (columns / 4) as f32, self.sums());
        let holds = (sums[0].lt(limit) & sums[1].lt(limit) & !in_doubt).in_all_lanes();
        self.softmax.row_sum.iter().zip(sums).for_each(|(sum, own)| sum.set(holds.select(sum.get() + own, sum.get())));
        holds
    }
}

pub(crate) fn per_row<T>(make: impl FnMut(usize) -> T) -> PerRow<T> {
    std::array::from_fn(make)
}

pub(crate) fn row_maximum<'k>(s: &Accumulator<'k>, row: usize) -> Val<'k, f32> {
    Accumulator::across_row(maximum(s.row(row)), |a, b| a.max(b))
}

pub(crate) fn maximum<T: Number>(values: Vec<Val<'_, T>>) -> Val<'_, T> {
    extreme(values, |a, b| a.max(b))
}

/// The one that `choose` prefers to all others. Two chains side by side hide each other's latency.
pub(crate) fn extreme<T: Copy>(values: Vec<T>, choose: impl Fn(T, T) -> T) -> T {
    let [left, right] = [&values[..values.len() / 2 + 1], &values[values.len() / 2 + 1..]]
        .map(|chain| chain[1..].iter().fold(chain[0], |best, &value| choose(best, value)));
    choose(left, right)
}
