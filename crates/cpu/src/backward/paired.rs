//! A tile's five products in bf16, where the processor has a [unit](crate::pairs) for that.
//!
//! Rows are the left operands, so S, dP, dK and dV lie as they do in f32. P and dS are rounded to bf16, as on a GPU.

use super::BackwardParams;
use super::operands::{Block, Operands, groups_of};
use crate::pairs::{DotUnit, PANEL_VECTORS, lines, pair_count, pair_lines, round_line, transpose_in_pairs};
use crate::prefetch::fetch;
use crate::product::with_width;
use crate::scratch::Buffer;
use crate::simd::{Simd, keep_lanes};

/// A block's rows in bf16.
pub(super) struct PairedBlock<'a, S: Simd> {
    /// Q and dO, as `[row][channel]`, and as `[channel][row]`.
    by_row: [&'a mut [S::Vector]; 2],
    by_channel: [&'a mut [S::Vector]; 2],
    /// A tile's dS, with one vector for each row, whose lanes pair the keys that are a vector apart.
    ds: &'a mut [S::Vector],
    /// For each group of vectors of channels, `[row][vector]`.
    dq: &'a mut [S::Vector],
    /// The rows that there is room for. A tile's rows start anywhere, so their last vector may end past the block's.
    room: usize,
}

impl<'a, S: Simd> PairedBlock<'a, S> {
    fn room(params: &BackwardParams<'_, S>) -> usize {
        params.plan.block_rows.next_multiple_of(2 * S::LANES) + 2 * S::LANES
    }

    /// The bytes of its buffers.
    pub(super) fn sizes(params: &BackwardParams<'_, S>) -> [usize; 6] {
        let (room, [k, v]) = (Self::room(params), params.gradient_vectors());
        let vectors = [room * k.div_ceil(2), room * v.div_ceil(2), room * k / 2, room * v / 2, room, room * k];
        vectors.map(|count| count * size_of::<S::Vector>())
    }

    /// With no unit it is empty.
    pub(super) fn new(params: &BackwardParams<'_, S>, memory: Buffer<'a>) -> Self {
        let sizes = params.unit.map_or([0; 6], |_| Self::sizes(params));
        let [q, dout, q_by_channel, dout_by_channel, ds, dq] = memory.split(sizes).map(Buffer::typed);
        Self { by_row: [q, dout], by_channel: [q_by_channel, dout_by_channel], ds, dq, room: Self::room(params) }
    }

    /// The vectors between two channels of `by_channel`.
    fn channel_pitch(&self) -> usize {
        self.room / (2 * S::LANES)
    }
}

impl<S: Simd> Block<'_, S> {
    /// Makes the operands from the loaded rows.
    pub(super) fn pair(&mut self, params: &BackwardParams<'_, S>) {
        let (simd, rows, pitch) = (params.simd, self.rows.len(), self.paired.channel_pitch());
        let PairedBlock { by_row, by_channel, dq, .. } = &mut self.paired;
        bytemuck::fill_zeroes(dq);
        for (side, (from, vectors)) in [&self.q, &self.dout].into_iter().zip(params.gradient_vectors()).enumerate() {
            let (by_row, by_channel, line) = (&mut *by_row[side], &mut *by_channel[side], vectors.div_ceil(2));
            bytemuck::fill_zeroes(&mut by_row[rows * line..][..S::LANES * line]);
            simd.enter(
                #[inline(always)]
                || {
                    for (row, to) in from.vectors.chunks(from.pitch).zip(by_row.chunks_exact_mut(line)).take(rows) {
                        round_line(simd, &row[..vectors], to);
                    }
                    for column in 0..=rows.div_ceil(2 * S::LANES) {
                        for (vector, to) in by_channel.chunks_exact_mut(S::LANES * pitch).enumerate() {
                            transpose_in_pairs(
                                simd,
                                #[inline(always)]
                                |own| match column * 2 * S::LANES + own {
                                    row if row < rows => from.vectors[row * from.pitch + vector],
                                    _ => simd.zero(),
                                },
                                &mut to[column..],
                                pitch,
                            );
                        }
                    }
                },
            );
        }
    }

    /// Moves the share of dq that the tiles have summed to where it lies in f32.
    pub(super) fn unpair_dq(&mut self, params: &BackwardParams<'_, S>) {
        let (PairedBlock { dq, room, .. }, pitch) = (&self.paired, self.dq.pitch);
        params.simd.enter(
            #[inline(always)]
            || {
                for group in groups_of(pitch, PANEL_VECTORS) {
                    let sums = dq[group.start * room..].chunks_exact(group.len()).take(self.rows.len());
                    for (row, sums) in self.dq.vectors.chunks_exact_mut(pitch).zip(sums) {
                        (row[group.start], row[group.end - 1]) = (sums[0], sums[group.len() - 1]);
                    }
                }
            },
        );
    }
}

/// From a panel's `[key][vector]`, the operand for dQ: for each group of vectors, `[pair of keys][vector]`.
#[inline(always)]
pub(super) fn pair_keys<S: Simd>(simd: S, keys: &[S::Vector], vectors: usize, to: &mut [S::Vector]) {
    for group in groups_of(vectors, PANEL_VECTORS) {
        for (key, to) in to[group.start * S::LANES..group.end * S::LANES].chunks_exact_mut(group.len()).enumerate() {
            for (vector, to) in group.clone().zip(to) {
                let high = keys.get((S::LANES + key) * vectors + vector).copied().unwrap_or(simd.zero());
                *to = simd.pair(keys[key * vectors + vector], high);
            }
        }
    }
}

/// `S = Q·Kᵀ` and `dP = dO·Vᵀ`.
pub(super) fn score<S: Simd>(unit: DotUnit, operands: &mut Operands<'_, '_, '_, S>, [s, dp]: [&mut [S::Vector]; 2]) {
    let (first, Operands { params, block, rows, panel, prefetcher, .. }) = (operands.first(), operands);
    let (unit, problem, count) = (unit.claim(), params.problem(), rows.len().next_multiple_of(S::LANES));
    let products = [(&*panel.k, problem.head_dim(), s), (&*panel.v, problem.v_head_dim(), dp)];
    for (left, (right, channels, to)) in block.paired.by_row.iter().zip(products) {
        prefetcher.share(usize::MAX).iter().for_each(|&entry| fetch(params.simd, entry));
        let line = channels.div_ceil(2 * S::LANES);
        with_width!(S, panel.width, N => {
            let (right, to) = (&right.as_chunks().0[..pair_count::<S>(channels)], &mut to.as_chunks_mut().0[..count]);
            unit.multiply::<S, N>(lines::<S>(&left[first * line..], line, 0), right, to, false);
        }, 1 2);
    }
}

/// `dQ += dS·K`, `dK += dSᵀ·Q` and `dV += Pᵀ·dO`.
pub(super) fn accumulate<S: Simd>(
    unit: DotUnit,
    operands: &mut Operands<'_, '_, '_, S>,
    [p, ds]: [&mut [S::Vector]; 2],
) {
    let (first, Operands { params, block, rows, panel, prefetcher, .. }) = (operands.first(), operands);
    let (simd, unit, paired) = (params.simd, unit.claim(), &mut block.paired);
    let count = rows.len().next_multiple_of(S::LANES);
    with_width!(S, panel.width, N => simd.enter(
        #[inline(always)]
        || round_weights::<S, N>(simd, [rows.len(), panel.keys.len()], [p, ds], &mut paired.ds[..count]),
    ), 1 2);
    for group in groups_of(block.dq.pitch, PANEL_VECTORS) {
        let k = &panel.k_rows[group.start * S::LANES..group.end * S::LANES];
        let dq = &mut paired.dq[group.start * paired.room..];
        with_width!(S, group.len(), N => {
            let dq = &mut dq.as_chunks_mut().0[first..first + count];
            unit.multiply::<S, N>(lines::<S>(paired.ds, 1, 0), k.as_chunks().0, dq, true);
        }, 1 2);
    }
    for (left, (right, to)) in paired.by_channel.iter().zip([(&*ds, &mut *panel.dk), (&*p, &mut *panel.dv)]) {
        prefetcher.share(usize::MAX).iter().for_each(|&entry| fetch(simd, entry));
        with_width!(S, panel.width, N => {
            let (left, right) = (lines::<S>(left, paired.channel_pitch(), first), right.as_chunks().0);
            unit.multiply::<S, N>(left, &right[..pair_count::<S>(rows.len())], to.as_chunks_mut().0, true);
        }, 1 2);
    }
}

/// Pairs the keys of dS into `by_row`, and then the rows of P and dS in place.
#[inline(always)]
fn round_weights<S: Simd, const N: usize>(
    simd: S,
    [rows, keys]: [usize; 2],
    weights: [&mut [S::Vector]; 2],
    by_row: &mut [S::Vector],
) {
    let [p, ds] = weights.map(|all| all.as_chunks_mut::<N>().0);
    for (to, ds) in by_row.iter_mut().zip(&mut ds[..rows]) {
        // A weight past the last key may be infinite, and would meet a zero.
        keep_lanes(simd, ds, 0..keys, 0.0);
        *to = simd.pair(ds[0], ds.get(1).copied().unwrap_or(simd.zero()));
    }
    by_row[rows..].fill(simd.zero());
    pair_lines(simd, p, rows);
    pair_lines(simd, ds, rows);
}
