//! One launch that stores new keys and values in a cache, applies RoPE to keys and queries, and counts the filled
//! slots.
//!
//! A warp finds where one token goes, and then moves its heads. Each lane takes two [`Piece`]s of a row, which hold
//! whole pairs of the rotation. A decode step has too few tokens to fill the GPU, so there several warps share each.

mod cache;
mod records;

use std::fmt;

use cache::{Cache, Route};
use heedful_core::{Append, Appended, DType, DeviceView, Record, Tensor};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::copy::Strided;
use super::dtypes::FLOATS;
use super::piece::Piece;
use super::records::Records;
use super::strided::Table;
use crate::{Card, Step, Variant};

const WARPS: usize = 4;
const LANES: usize = WARP_THREADS as usize;

/// With more, the widest kernels spill registers.
const CTAS_PER_MULTIPROCESSOR: u32 = 8;

/// A kernel that appends to a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AppendKernel {
    dtype: DType,
    cache: DType,
    angles: DType,
    interleaved: bool,
    piece: Piece,
    record: Option<Record>,
    /// Whether it has a slot mapping. A decode step then waits for a far shorter chain of instructions.
    is_mapped: bool,
}

arguments! {
    /// The new keys, values or queries, and where they go.
    struct Tokens => TokensInKernel {
        from: Strided,
        to: Strided,
        /// What divides them, for an FP8 cache.
        scales: Table,
        length: i64,
        heads: i64,
        width: i64,
        /// The warps that share a token.
        sharers: i64,
        /// Those of all tokens.
        warps: i64,
    }
}

arguments! {
    struct Rope => RopeInKernel {
        cos: Strided,
        sin: Strided,
        pairs: i64,
        last_position: i64,
    }
}

arguments! {
    struct AppendParams => AppendParamsInKernel {
        /// In the order of [`Kind`].
        tokens: [Tokens; 3],
        cache: Cache,
        rope: Rope,
        new_lengths: Strided,
        /// Those of the tokens, and then one for every 32 new lengths.
        warps: i64,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Keys,
    Values,
    Queries,
}

const ABSENT: Strided = Strided { first: Global(0), byte_strides: [0; 4] };

/// The launch, unless there is nothing to write. There are fewer than 2^31 sequences.
pub(crate) fn step(card: &Card, append: &Append<DeviceView>, outputs: &Appended<DeviceView>) -> Option<Step> {
    let moves = [Some((append.k, outputs.k_cache)), append.v.zip(outputs.v_cache), append.q.zip(outputs.q)];
    let [.., positions, pairs] = append.rotary.map_or([0; 4], |rotary| rotary.cos.layout().shape());
    let tensors = moves.iter().flatten().flat_map(|(from, to)| [from, to]);
    let piece = Piece::of(tensors.chain(append.rotary.iter().flat_map(|rotary| [&rotary.cos, &rotary.sin])));
    let record = Record::of(outputs.k_cache.layout());
    let kernel = AppendKernel {
        dtype: append.k.layout().dtype(),
        cache: outputs.k_cache.layout().dtype(),
        angles: append.rotary.map_or(DType::F32, |rotary| rotary.cos.layout().dtype()),
        interleaved: append.rotary.is_some_and(|rotary| rotary.interleaved),
        piece: if record.is_some() { Piece::Single } else { piece },
        record,
        is_mapped: append.is_mapped,
    };

    let resident = (card.multiprocessors * CTAS_PER_MULTIPROCESSOR) as usize * WARPS;
    let scales = [append.k_scale, append.v_scale, None];
    let tokens = std::array::from_fn(|kind| {
        let (tensors, scales) = (moves[kind], Table::new(scales[kind].as_ref()));
        let [batch, length, heads, width] = tensors.map_or([0; 4], |(from, _)| from.layout().shape());
        let turns = if record.is_some() { 1 } else { (heads * width.div_ceil(2 * piece as usize)).div_ceil(LANES) };
        let sharers = resident.div_ceil((batch * length).max(1)).min(turns);
        let (from, to) = tensors.map_or((ABSENT, ABSENT), |(from, to)| ((&from).into(), (&to).into()));
        let [length, heads, width, sharers, warps] =
            [length, heads, width, sharers, batch * length * sharers].map(|size| size as i64);
        Tokens { from, to, scales, length, heads, width, sharers, warps }
    });
    let (cos, sin) = append.rotary.map_or((ABSENT, ABSENT), |rotary| ((&rotary.cos).into(), (&rotary.sin).into()));
    let rope = Rope { cos, sin, pairs: pairs as i64, last_position: positions as i64 - 1 };

    let counters = outputs.kv_lengths.map_or(0, |_| append.sequences().div_ceil(LANES));
    let warps = tokens.iter().map(|tokens| tokens.warps as usize).sum::<usize>() + counters;
    let new_lengths = outputs.kv_lengths.as_ref().map_or(ABSENT, Strided::from);
    let params =
        AppendParams { tokens, cache: Cache::new(append, &outputs.k_cache), rope, new_lengths, warps: warps as i64 };
    let launch = Step::launch(Variant::Append(kernel), warps.min(4 * resident).div_ceil(WARPS) as u32, &params);
    (warps > 0).then(|| launch.and(record.map(|record| Records::new(record, &outputs.k_cache))))
}

impl AppendKernel {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let dtypes = FLOATS
            .into_iter()
            .map(|dtype| (dtype, dtype))
            .chain(FLOATS.into_iter().filter(|&it| it != DType::F32).map(|it| (it, DType::F32)));
        let dtypes = dtypes.flat_map(|(dtype, angles)| [dtype, DType::E4M3, DType::E5M2].map(|it| (dtype, it, angles)));
        let plain = dtypes.flat_map(|(dtype, cache, angles)| {
            Piece::ALL.into_iter().flat_map(move |piece| {
                [false, true].map(|interleaved| Self {
                    dtype,
                    cache,
                    angles,
                    interleaved,
                    piece,
                    record: None,
                    is_mapped: false,
                })
            })
        });
        let (dtype, cache, angles, piece) = (DType::BF16, DType::E4M3, DType::F32, Piece::Single);
        let of_record =
            |it| Self { dtype, cache, angles, interleaved: false, piece, record: Some(it), is_mapped: false };
        plain.chain(Record::ALL.map(of_record)).flat_map(|kernel| {
            let may_lack_rope = kernel.angles == DType::F32 && !kernel.interleaved;
            std::iter::once(kernel).chain(may_lack_rope.then_some(Self { is_mapped: true, ..kernel }))
        })
    }

    pub(super) fn module(self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, (WARPS * LANES) as u32);
        k.fit_ctas(CTAS_PER_MULTIPROCESSOR / if self.record.is_some() { 2 } else { 1 });
        let AppendParamsInKernel { tokens, cache, rope, new_lengths, warps } = k.argument::<AppendParams>("params");
        let records = self.record.map(|record| (record, k.argument::<Records>("records")));
        let kinds = match (self.record, self.is_mapped) {
            (Some(_), _) => &[Kind::Keys][..],
            (None, true) => &[Kind::Keys, Kind::Values],
            (None, false) => &[Kind::Keys, Kind::Values, Kind::Queries],
        };
        let own = k.cta() * WARPS as i32 + k.thread() / LANES as i32;
        k.for_(own.widen()..warps, (k.ctas() * WARPS as i32).widen(), |mut warp| {
            for (&kind, tokens) in kinds.iter().zip(&tokens) {
                k.if_((warp.ge(0) & warp.lt(tokens.warps)).uniform(), || {
                    let (token, sharer) = div_rem(warp, tokens.sharers);
                    let route = if self.is_mapped {
                        cache.mapped_route(token)
                    } else {
                        cache.route(kind, token, tokens.length)
                    };
                    let rope = (kind != Kind::Values && !self.is_mapped).then_some(&rope);
                    let kernel = if kind == Kind::Queries { Self { cache: self.dtype, ..self } } else { self };
                    k.if_(route.writes.uniform(), || match &records {
                        Some((record, records)) => records::write(*record, records, tokens, &route),
                        None => kernel.move_token(tokens, &route, sharer, rope),
                    });
                });
                warp = warp - tokens.warps;
            }
            if self.is_mapped {
                return;
            }
            let (sequence, zero) = (warp * LANES as i64 + k.lane().widen(), k.value(0));
            k.if_(warp.ge(0) & sequence.lt(cache.sequences), || {
                let length = cache.new_length(sequence, tokens[Kind::Keys as usize].length);
                new_lengths.element([zero, zero, zero, sequence]).store(length);
            });
        });
        k.finish()
    }

    fn move_token<'k>(
        self,
        tokens: &TokensInKernel<'k>,
        route: &Route<'k>,
        sharer: Val<'k, i64>,
        rope: Option<&RopeInKernel<'k>>,
    ) {
        let (k, Self { dtype, piece, .. }, len) = (sharer.kernel(), self, self.piece as i64);
        let per_head = (tokens.width + (2 * len - 1)) / (2 * len);
        let first = sharer * LANES as i64 + k.lane().widen();
        k.for_(first..tokens.heads * per_head, tokens.sharers * LANES as i64, |couple| {
            let (head, own_couple) = div_rem(couple, per_head);
            let pair = own_couple * len;
            let neighbours = [pair * 2, pair * 2 + len];
            let channels = rope.filter(|_| !self.interleaved).map_or(neighbours, |rope| {
                let turns = pair.lt(rope.pairs);
                [turns.select(pair, neighbours[0]), turns.select(pair + rope.pairs, neighbours[1])]
            });
            let load = |channel: Val<'k, i64>| {
                let from = tokens.from.element([route.from[0], route.from[1], head, channel]);
                piece.load(dtype, from, route.reads & channel.lt(tokens.width))
            };
            let mut values = channels.map(load).concat();
            rope.inspect(|rope| self.rotate(&mut values, rope, route.position, pair, route.reads));
            if self.cache.fp8().is_some() {
                let index = [route.sequence.narrow(), head.narrow()];
                let scale = tokens.scales.get_if(index, tokens.scales.is_given(), 1.0);
                values.iter_mut().for_each(|value| *value = scale.eq(0.0).select(0.0, *value / scale));
            }
            for (channel, values) in channels.into_iter().zip(values.chunks(piece as usize)) {
                let to = tokens.to.element([route.to[0], route.to[1], head, channel]);
                piece.store(self.cache, to, channel.lt(tokens.width), values);
            }
        });
    }

    /// Turns the pairs from `pair` on, if the rotation has them. A position past the last takes the last's angles.
    fn rotate<'k>(
        self,
        values: &mut [Val<'k, f32>],
        rope: &RopeInKernel<'k>,
        position: Val<'k, i64>,
        pair: Val<'k, i64>,
        wanted: Val<'k, bool>,
    ) {
        let (turns, zero) = (wanted & pair.lt(rope.pairs), pair.kernel().value(0));
        let index = [zero, zero, position.min(rope.last_position), pair];
        let [cos, sin] = [rope.cos, rope.sin].map(|table| self.piece.load(self.angles, table.element(index), turns));
        for (nth, (cos, sin)) in cos.into_iter().zip(sin).enumerate() {
            let at = if self.interleaved { [2 * nth, 2 * nth + 1] } else { [nth, nth + self.piece as usize] };
            let [x, y] = at.map(|at| values[at]);
            values[at[0]] = turns.select(x.mul_add(cos, -(y * sin)), x);
            values[at[1]] = turns.select(x.mul_add(sin, y * cos), y);
        }
    }
}

fn div_rem<'k>(dividend: Val<'k, i64>, divisor: Val<'k, i64>) -> (Val<'k, i64>, Val<'k, i64>) {
    let quotient = dividend / divisor;
    (quotient, dividend - quotient * divisor)
}

impl fmt::Display for AppendKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_mapped { "append_mapped" } else { "append" })?;
        if let Some(record) = self.record {
            return write!(f, "_records_{}", record.bytes());
        }
        let pairs = if self.interleaved { "interleaved" } else { "halves" };
        write!(f, "_{}_by_{}_{pairs}_{}", self.dtype, self.piece as usize, self.angles)?;
        if self.cache == self.dtype { Ok(()) } else { write!(f, "_to_{}", self.cache) }
    }
}
