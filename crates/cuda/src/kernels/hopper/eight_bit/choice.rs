//! Which calls the kernel takes. The rates are those of an H100 80GB HBM3.

use heedful_core::{BlockSize, DType, DTypes, Extra, Precision, Problem};

use super::{EightBitTiling, Forward};
use crate::kernels::dtypes::{float, uniform};
use crate::{Card, Features, ForwardTiling};

/// A call is long if, for each multiprocessor, a row sees so many keys and a key is seen by so many rows. A pass over V
/// then costs less than transposing it again for each tile, and large blocks waste little on a mask's edge.
const LONG: f64 = 31.0;

/// Operations in a microsecond on one multiprocessor, in 16 bits and in 8: for narrow heads, and for others.
const NARROW_RATES: [f64; 2] = [4.7e6, 6.5e6];
const RATES: [f64; 2] = [6.1e6, 9.4e6];

/// What a row costs besides, in the time of as many keys. The 8-bit kernel's blocks are larger.
const ROW_COST_KEYS: [f64; 2] = [180.0, 630.0];

/// What quantising moves in a microsecond, and what its two launches take besides.
const BYTE_RATE: f64 = 2.5e6;
const LAUNCHES: f64 = 9.0;

/// A smaller gain is not worth the error.
const LEAST_GAIN: f64 = 1.04;

/// No context on a real chip has fewer. An emulated one quantises whatever it can, since it is there to show the result.
const FEWEST_MULTIPROCESSORS: u32 = 8;

/// The share of the band that a block mask or a `mask_mod` is taken to show, since the host cannot see it.
const SHOWN: f64 = 0.5;

impl Forward {
    /// The kernel for `problem`, unless it has none or another is faster.
    pub(crate) fn if_suited(card: &Card, problem: &Problem, features: Features) -> Option<Self> {
        let (kernel, work) = (Self::if_able(problem, features)?, Work::of(problem, features));
        // A cache may be mostly unused, and a deterministic call's tiling must not depend on its batch.
        let may_be_long = (!features.ragged || problem.has(Extra::CuSeqlensK)) && !problem.options().deterministic;
        let kernel = kernel.tiled_for(may_be_long && kernel.is_long(card, work));
        let pays =
            !kernel.quantises() || card.multiprocessors < FEWEST_MULTIPROCESSORS || kernel.gains(card, problem, work);
        (pays && (features.invariant || !kernel.has_few_rows(card, problem))).then_some(kernel)
    }

    fn is_long(&self, card: &Card, Work { rows, keys, seen }: Work) -> bool {
        // The widest heads' blocks are hardly larger in a long call.
        let for_edges = if self.width > 128 { 4.0 * seen } else { seen };
        for_edges.min(rows * seen / keys) >= LONG * f64::from(card.multiprocessors)
    }

    /// Whether quantising and then this kernel are faster than the 16-bit one.
    fn gains(&self, card: &Card, problem: &Problem, Work { rows, keys, seen }: Work) -> bool {
        let rates = if self.width <= 64 { NARROW_RATES } else { RATES }.map(|it| it * f64::from(card.multiprocessors));
        let channels = [(problem.head_dim() + problem.v_head_dim()) as f64, f64::from(2 * self.width)];
        let [exact, own] = [0, 1].map(|way| 2.0 * rows * (seen + ROW_COST_KEYS[way]) * channels[way] / rates[way]);
        let quantising = LAUNCHES + 3.0 * f64::from(self.width) * (rows + 2.0 * keys) / BYTE_RATE;
        exact > LEAST_GAIN * (own + quantising)
    }

    /// The kernel for a short `problem`, unless it has none.
    pub(crate) fn if_able(problem: &Problem, features: Features) -> Option<Self> {
        let options = problem.options();
        // Whether a call is quantised depends on its whole batch. The room for all of a table's pages could be vast. What
        // a boolean mask hides is often padding, which must not set a scale.
        let may_quantise = options.precision == Precision::EightBit
            && !options.deterministic
            && !problem.has(Extra::PageTable)
            && !problem.has(Extra::Mask)
            && problem.kv_len() > 0;
        let fits = |&(width, v_width): &(u32, u32)| {
            problem.head_dim() <= width as usize && problem.v_head_dim() <= v_width as usize
        };
        let (dtype, sinks) = (problem.dtypes().q, problem.has(Extra::Sinks));
        let mut widths = EightBitTiling::WIDTHS.iter().copied().filter(fits);
        widths.find_map(|widths| Self::of(dtype, widths, features, sinks)).filter(|it| may_quantise || !it.quantises())
    }

    /// For each width and for short calls and long, those of [`Features::samples`] that it has.
    pub(crate) fn eight_bit_samples() -> impl Iterator<Item = Self> {
        let of_kind = |(widths, dtype)| {
            let all = Features::samples(DType::BF16).map(|features| (features, features.ragged));
            let invariant = all[..2].iter().map(|&(features, sinks)| (Features { invariant: true, ..features }, sinks));
            let invariant: Vec<_> = invariant.filter(|_| dtype == DType::E4M3).collect();
            let options = all.into_iter().chain([(Features::default(), true)]).chain(invariant);
            let options = options.take(if dtype == DType::F16 { 1 } else { usize::MAX });
            options.filter_map(move |(features, sinks)| Self::of(dtype, widths, features, sinks))
        };
        let dtypes = [DType::E4M3, DType::BF16, DType::F16];
        let kinds = EightBitTiling::WIDTHS.iter().flat_map(move |&widths| dtypes.map(|dtype| (widths, dtype)));
        kinds.flat_map(of_kind).flat_map(|kernel| [false, true].map(|is_long| kernel.tiled_for(is_long)))
    }

    fn of(dtype: DType, (width, v_width): (u32, u32), features: Features, sinks: bool) -> Option<Self> {
        let plain = Features { ragged: features.ragged, invariant: features.invariant, ..Features::default() };
        // With smaller blocks than a tile's, the 16-bit kernel skips more.
        let blocks = features.blocks.filter(|&size| size == BlockSize::default());
        let (out, taken) = match (dtype.fp8(), dtype.size()) {
            (Some(_), _) => (DType::BF16, plain),
            (None, 2) if width.is_power_of_two() => (dtype, Features { masks: features.masks, blocks, ..plain }),
            (None, _) => return None,
        };
        let dtypes = DTypes { out: float(out), ..uniform(float(dtype)) };
        let kernel = Self { dtypes, width, v_width, negates: false, sinks, features, tiling: Default::default() };
        (features == taken).then(|| kernel.tiled_for(false))
    }

    fn tiled_for(self, is_long: bool) -> Self {
        Self { tiling: EightBitTiling::for_length(&self, is_long), ..self }
    }
}

/// The size of a call. Sequences whose lengths the host cannot see are taken to be alike, and caches to be full.
#[derive(Clone, Copy)]
struct Work {
    /// Of all heads together.
    rows: f64,
    keys: f64,
    /// The keys that a row sees, on average.
    seen: f64,
}

impl Work {
    fn of(problem: &Problem, features: Features) -> Self {
        let (options, sequences, rows) = (problem.options(), problem.sequences() as f64, problem.rows() as f64);
        let length = problem.kv_len() as f64 / if problem.has(Extra::CuSeqlensK) { sequences } else { 1.0 };
        let side = |limit: Option<usize>| limit.map_or(length / 2.0, |limit| (limit as f64).min(length / 2.0));
        let in_band = if features.ragged {
            side(options.window.0) + if options.causal { 0.0 } else { side(options.window.1) }
        } else {
            problem.flops() / (2 * (problem.head_dim() + problem.v_head_dim())) as f64 / rows
        };
        let seen = in_band * if features.masks.is_some() { SHOWN } else { 1.0 };
        Self { rows, keys: length * sequences * problem.kv_heads() as f64, seen }
    }
}
