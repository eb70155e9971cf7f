//! Gathering from FP8 cache records.
//!
//! A row's bytes are fetched into its own place in the tile, and widened there. So bytes in flight take no registers,
//! and no warp waits for another.

use std::ops::Range;

use heedful_core::{DeviceView, Record, Tensor};
use heedful_ptx::instruction::{Global, Half, has_e4m3_nan, shift_e4m3};
use heedful_ptx::tile::{GATHER_TURNS, GatheredRows, SharedTile, WARP_ROWS};
use heedful_ptx::{Kernel, Val, Var};

use super::gather::{GatherWarp, Source};
use super::{HALF, KEYS};
use crate::kernels::forward::ForwardJob;
use crate::kernels::records::{Part, RecordsInKernel};
use crate::kernels::strided::byte_strides;
use crate::plan::PIECE_BYTES;

/// The channels of a panel, and those that the eight lanes of a row widen at once.
const PANEL: u32 = 64;
const SWEEP: u32 = 128;

const ROPE_BYTES: usize = 2 * Record::ROPE_CHANNELS;

/// Whether the channels of every record in `cache` start at a multiple of 16 bytes.
pub(super) fn are_aligned(record: Record, cache: &DeviceView) -> bool {
    let token_bytes = if cache.layout().shape()[1] > 1 { record.parts(cache.layout(), 1).fp8 as i64 } else { 0 };
    (cache.address() as i64 | byte_strides(cache)[0] | token_bytes) % PIECE_BYTES as i64 == 0
}

/// Where the record of this lane's row of a block lies, or nulls.
struct Token<'k> {
    channels: Var<'k, Global>,
    /// Unless the scales follow the channels.
    scales: Option<Var<'k, Global>>,
    is_seen: Option<Var<'k, bool>>,
}

impl<'k> Token<'k> {
    fn find(record: Record, records: RecordsInKernel<'k>, source: Source<'k>) -> Self {
        let (k, [page, row, _]) = (source.exists.kernel(), source.index);
        let find = |part| k.var(source.exists.select(records.find(part, [page.widen(), row.widen()]), Global(0)));
        let scales = (record == Record::V4).then(|| find(Part::Scales));
        Self { channels: find(Part::Fp8), scales, is_seen: source.is_seen.map(|it| k.var(it)) }
    }

    fn set(&self, other: &Self) {
        self.channels.set(other.channels.get());
        self.scales.iter().zip(&other.scales).for_each(|(own, other)| own.set(other.get()));
        self.is_seen.iter().zip(&other.is_seen).for_each(|(own, other)| own.set(other.get()));
    }

    fn scales(&self, record: Record) -> Val<'k, Global> {
        self.scales.as_ref().map_or_else(|| self.channels.get().offset(record.fp8_channels() as i64), |it| it.get())
    }
}

/// Loads a job's queries and keys.
pub(super) fn load<'a, 'k>(
    warp: &GatherWarp<'_, 'a, 'k>,
    (record, records): (Record, RecordsInKernel<'k>),
    job: ForwardJob<'a, 'k>,
    next_source: impl Fn(Val<'k, i32>) -> Source<'k>,
) {
    let (k, first_key) = (warp.first_row.kernel(), job.tile.first_key);
    let halves = [0..HALF, HALF..record.fp8_channels() as u32];
    let find = |key| Token::find(record, records, next_source(key));
    let (token, start, scales) = (find(job.tile.last_key), k.var(Global(0)), Scales::new(k, record));
    let rows = |tile: SharedTile<'k>| tile.gathered_rows(warp.first_row).afresh();
    let open = |key: Val<'k, i32>| {
        start.set(token.channels.get());
        let left = warp.left.next();
        warp.note_seen(&left, token.is_seen.as_ref().map(|it| it.get()));
        fetch(rows(left.tile()), &halves[0], start.get());
        scales.load(token.scales(record), start.get().is_given());
        k.if_(key.gt(first_key).uniform(), || token.set(&find(key - KEYS as i32)));
    };
    open(job.tile.last_key);
    k.commit_fetches();
    warp.load_queries(&job);

    // Each half is on its way while the one before it is widened.
    job.blocks(None).for_each(|block| {
        let right = warp.right.next();
        let right_rows = rows(right.tile());
        fetch(right_rows, &halves[1], start.get());
        let (panel, byte) = (halves[1].len() as u32 / PANEL, rope_byte(record) as i32);
        right_rows.fetch(panel..panel + 1, start.get(), k.value(byte)..k.value(byte + ROPE_BYTES as i32));
        k.commit_fetches();
        let words = [0, 1].map(|half| scales.of_half(half));
        k.wait_for_fetch_groups(1);
        warp.widened.next_known().store(|tile| widen(record, rows(tile), &halves[0], words[0]));

        k.if_(block.next.ge(first_key).uniform(), || open(block.next));
        k.commit_fetches();
        k.wait_for_fetch_groups(1);
        right.store(|tile| widen(record, rows(tile), &halves[1], words[1]));
    });
}

/// Where the channels in bf16 lie, from the first in e4m3.
fn rope_byte(record: Record) -> usize {
    match record {
        Record::V32 => record.bytes() - ROPE_BYTES,
        Record::V4 => record.fp8_channels(),
    }
}

/// The piece of a sweep's two panels that this lane writes first. Four lanes take even pieces of the first and four odd
/// ones of the second, so that no two meet in a bank.
fn own_piece<'k>(rows: GatheredRows<'k>) -> Val<'k, i32> {
    rows.sharer() * 2 + (rows.sharer() >> 2)
}

/// Whether this lane has some of the `channels` in the sweep from `first`.
fn has_part<'k>(rows: GatheredRows<'k>, channels: &Range<u32>, first: u32) -> Val<'k, bool> {
    rows.sharer().lt(((channels.end - first) / PIECE_BYTES as u32) as i32)
}

/// Starts to fetch the e4m3 `channels` of the rows at `start`.
fn fetch<'k>(rows: GatheredRows<'k>, channels: &Range<u32>, start: Val<'k, Global>) {
    for turn in 0..GATHER_TURNS {
        let start = start.in_lane(rows.row(turn));
        let (from, is_absent) = (start.offset((rows.sharer() * PIECE_BYTES as i32).widen()), !start.is_given());
        for first in channels.clone().step_by(SWEEP as usize) {
            let place = rows.place(turn, (first - channels.start) / PANEL, rows.sharer());
            start
                .kernel()
                .if_(has_part(rows, channels, first), || place.fetch_piece(from.offset(i64::from(first)), is_absent));
        }
    }
}

/// Widens what [`fetch`] has brought. Lane `r` has the `scales` of row `r`.
///
/// Arithmetic runs at half speed beside the tensor cores, and bounds the kernel. So one product both scales a pair and
/// mends its exponent, unless that factor would overflow.
fn widen<'k>(record: Record, rows: GatheredRows<'k>, channels: &Range<u32>, scales: Val<'k, u32>) {
    let (k, (factors, are_too_large)) = (scales.kernel(), factors(record, scales, channels));
    // One register holds whichever is needed.
    let (words, of_ones) = (are_too_large.select::<u32>(scales, factors), of_ones(record));
    // Unrolled, the kernel's loops would not fit in the instruction cache.
    let for_each_half = |body: &dyn Fn(GatheredRows<'k>, &dyn Fn(_) -> _)| {
        k.for_rolled(WARP_ROWS as i32, WARP_ROWS as i32 / 2, |down| {
            body(rows.below(down), &|row: Val<'k, i32>| words.of_lane(row + down));
        });
    };
    for_each_half(&|rows, words| widen_half(record, rows, channels, |row| are_too_large.select(of_ones, words(row))));
    k.if_(are_too_large.uniform(), || for_each_half(&|rows, words| scale_half(record, rows, channels, words)));
}

/// Each turn of 8 rows, with the first channel of each sweep.
fn steps(channels: &Range<u32>) -> Vec<(u32, u32)> {
    (0..GATHER_TURNS / 2)
        .flat_map(|turn| channels.clone().step_by(SWEEP as usize).map(move |first| (turn, first)))
        .collect()
}

/// Scales what this lane has widened of the first 8 `rows`.
fn scale_half<'k>(
    record: Record,
    rows: GatheredRows<'k>,
    channels: &Range<u32>,
    scales: impl Fn(Val<'k, i32>) -> Val<'k, u32>,
) {
    for (turn, first) in steps(channels) {
        let scale = of_sweep(record, scales(rows.row(turn)), (first - channels.start) / SWEEP, rows.sharer());
        // V4's lowest stands for a subnormal number and its highest for NaN. Both have the fraction's first bit.
        let is_extreme = (record == Record::V4).then(|| scale.eq(0) | scale.eq(0x7f80_7f80));
        let scale = is_extreme.map_or(scale, |is_extreme| scale | is_extreme.select(0x40_0040u32, 0));
        for piece in [own_piece(rows), own_piece(rows) ^ 1] {
            let (place, exists) =
                (rows.place(turn, (first - channels.start) / PANEL, piece), has_part(rows, channels, first));
            place.store_vector_if(
                exists,
                place.load_vector_if::<4>(exists).map(|pair| Half::BF16.multiply(pair, scale)),
            );
        }
    }
}

/// Widens the first 8 `rows`, given each one's [`factors`].
fn widen_half<'k>(
    record: Record,
    rows: GatheredRows<'k>,
    channels: &Range<u32>,
    scales: impl Fn(Val<'k, i32>) -> Val<'k, u32>,
) {
    let steps = steps(channels);
    let place = |(turn, first): (u32, u32), piece| rows.place(turn, (first - channels.start) / PANEL, piece);
    let read = |step| place(step, rows.sharer()).load_vector_if::<4>(has_part(rows, channels, step.1));
    // An odd piece takes the last 8 of the 16 channels. Each pair of bytes is picked with its signs extended.
    let picks = [0x9180u32, 0xb3a2].map(|bytes| rows.sharer().lt(4).select(bytes, bytes + 0x4444));
    let (mut next, mut of_row) = (read(steps[0]), scales(rows.row(0)));
    for (nth, &step @ (turn, first)) in steps.iter().enumerate() {
        let words @ [a, b, c, d] = next;
        let scale = of_sweep(record, of_row, (first - channels.start) / SWEEP, rows.sharer());
        // The assembler cannot move a load above a store by itself.
        if let Some(&following) = steps.get(nth + 1) {
            next = read(following);
            if following.0 != turn {
                of_row = scales(rows.row(following.0));
            }
        }
        // The row's other lanes have read theirs.
        scale.kernel().sync_warp();
        // One NaN in a key makes its score NaN, and so all of the row's result.
        let scale = has_e4m3_nan(&words).select(u32::MAX, scale);
        for (piece, words) in [(own_piece(rows), [(a, c), (b, d)]), (own_piece(rows) ^ 1, [(c, a), (d, b)])] {
            let pairs: [_; 4] = std::array::from_fn(|pair| {
                let (word, other) = words[pair / 2];
                Half::BF16.multiply(shift_e4m3(Half::BF16, word.permute_by(other, picks[pair % 2])), scale)
            });
            place(step, piece).store_vector_if(has_part(rows, channels, first), pairs);
        }
    }
}

/// From the `word` of a half's scales, that of a lane's channels in the `nth` sweep, twice in bf16.
fn of_sweep<'k>(record: Record, word: Val<'k, u32>, nth: u32, sharer: Val<'k, i32>) -> Val<'k, u32> {
    match record {
        Record::V32 => word.permute(0, [0x1010, 0x3232][nth as usize]),
        Record::V4 => {
            word.permute_by(word.kernel().value(0), (sharer >> 2).cast::<u32>() * 0x101 + (0x4040 + 0x202 * nth)) << 7
        }
    }
}

/// The `word` of the scales of some `channels`, times the 2¹²⁰ that [`shift_e4m3`] lacks; and whether any in the warp is
/// too large for that.
fn factors<'k>(record: Record, word: Val<'k, u32>, channels: &Range<u32>) -> (Val<'k, u32>, Val<'k, bool>) {
    let (factors, overflows) = match record {
        Record::V32 => (
            Half::BF16.multiply(word, word.kernel().value(of_ones(record))),
            ((word & 0x7f80_7f80) + 0x3c80_3c80) & 0x8000_8000,
        ),
        Record::V4 => {
            // A record's last byte is no scale.
            let used = u32::MAX >> (32 - 8 * channels.len() as u32 / PANEL);
            let overflows = ((word & 0x7f7f_7f7f) + 0x7979_7979) & word & (0x8080_8080 & used);
            (word + 0x7878_7878, overflows)
        }
    };
    (factors, overflows.ne(0).in_any_lane())
}

/// The [`factors`] of scales that are all 1.
fn of_ones(record: Record) -> u32 {
    match record {
        Record::V32 => 0x7b80_7b80,
        Record::V4 => 0xf7f7_f7f7,
    }
}

/// Those of this lane's row, as they lie in the record.
enum Scales<'k> {
    Floats([Var<'k, u32>; 4]),
    Exponents([Var<'k, u32>; 2]),
}

impl<'k> Scales<'k> {
    fn new(k: &'k Kernel, record: Record) -> Self {
        match record {
            Record::V32 => Self::Floats([0; 4].map(|word| k.var(word))),
            Record::V4 => Self::Exponents([0; 2].map(|word| k.var(word))),
        }
    }

    /// Starts to load those at `start`, or zeros unless the token `exists`.
    fn load(&self, start: Val<'k, Global>, exists: Val<'k, bool>) {
        let (words, loaded): (&[_], Vec<_>) = match self {
            Self::Floats(words) => (words, start.load_vector_if::<4>(exists).into()),
            Self::Exponents(words) => (words, start.load_vector_if::<2>(exists).into()),
        };
        words.iter().zip(loaded).for_each(|(word, value)| word.set(value));
    }

    /// Those of the left or the right `half`, in one word.
    fn of_half(&self, half: usize) -> Val<'k, u32> {
        match self {
            Self::Floats(words) => Half::BF16.pack(words[2 * half].get().cast(), words[2 * half + 1].get().cast()),
            Self::Exponents(words) => words[half].get(),
        }
    }
}
