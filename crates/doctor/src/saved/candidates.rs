//! The faults worth trying on a call. Where several fit equally, the first here is named first.

use std::f64::consts::{LN_2, LOG2_E};

use heedful_core::{Anchor, DType};
use itertools::{Itertools, iproduct};

use super::build::Quantity;
use super::fault::{Fault, Fp8Format, Fragment, HeadMap, Merge, Operand, Sink, Softmax, Transpose, Unpacked};
use super::swizzle::Mismatch;
use super::swizzle::PERIOD;
use crate::AttentionCall;
use crate::band::edges;

const TILES: [usize; 9] = [16, 32, 48, 64, 96, 128, 192, 256, 8];

/// Those that can show in `quantity`.
pub(super) fn of(call: &AttentionCall, quantity: Quantity) -> Vec<Fault> {
    let mut faults = of_scores(call);
    faults.extend(of_sinks(call).filter(|_| call.sinks.is_some() && quantity != Quantity::Scores));
    match quantity {
        Quantity::Scores => {}
        Quantity::Lse => faults.extend([LOG2_E, LN_2].map(Fault::LseFactor)),
        Quantity::Weights => faults.extend(of_softmax(call).chain(of_fragments(call))),
        Quantity::Out => faults.extend(of_softmax(call).chain(of_values(call)).chain(of_fragments(call))),
    }
    faults.extend(of_swizzles(call, quantity));
    faults
}

fn of_sinks(call: &AttentionCall) -> impl Iterator<Item = Fault> {
    let keys = call.shape().kv_len;
    let counts = (2..=32).chain([48, 64, 128]).filter(move |&splits| splits <= keys).map(Sink::InSplits);
    let sizes = TILES.into_iter().chain([512, 1024, 2048]).filter(move |&size| size < keys).map(Sink::InSplitsOf);
    let factors = [call.scale(), LN_2, LOG2_E].map(Sink::Factor);
    [Sink::Dropped].into_iter().chain(counts).chain(sizes).chain(factors).map(Fault::Sink)
}

fn of_swizzles(call: &AttentionCall, quantity: Quantity) -> impl Iterator<Item = Fault> {
    use Operand::*;
    let (shape, bytes) = (call.shape(), call.dtype.size() as u32);
    let sets: [(&[Operand], usize); 8] = [
        (&[V], shape.v_head_dim),
        (&[K], shape.head_dim),
        (&[Q], shape.head_dim),
        (&[Weights], PERIOD),
        (&[Out], shape.v_head_dim),
        (&[Q, K], shape.head_dim),
        (&[K, V], shape.head_dim),
        (&[Q, K, V], shape.head_dim),
    ];
    let shows = move |operand: &Operand| match operand {
        Q | K => true,
        Weights => matches!(quantity, Quantity::Weights | Quantity::Out),
        V | Out => quantity == Quantity::Out,
    };
    sets.into_iter().filter(move |(operands, _)| operands.iter().all(shows)).flat_map(move |(operands, columns)| {
        // The weights and the output are computed for a few rows, so they can be taken only from those.
        let is_input = !matches!(operands, [Weights | Out]);
        let mismatches = Mismatch::all(columns, bytes).filter(move |how| is_input || how.is_local());
        mismatches.map(move |how| Fault::Swizzled(operands, how))
    })
}

fn blocks(keys: usize, channels: usize) -> impl Iterator<Item = Transpose> {
    let blocks = [8, 16, 4, 2, 32, 64, 128].into_iter().filter(move |&n| n <= channels && (n, n) != (keys, channels));
    let whole = [Transpose::Strides, Transpose::Memory].into_iter().take(if keys == channels { 1 } else { 2 });
    whole.chain(blocks.map(Transpose::Blocks))
}

fn widths(channels: usize) -> impl Iterator<Item = usize> {
    [8, 16, 32, 64, 128]
        .into_iter()
        .flat_map(move |n| [n, channels / n * n])
        .filter(move |&kept| kept > 0 && kept < channels)
        .unique()
}

/// The scales that kernels take by mistake.
pub(crate) fn wrong_scales(call: &AttentionCall) -> impl Iterator<Item = f64> + use<> {
    let (head_dim, scale) = (call.shape().head_dim, call.scale());
    let padded = [1, 16, 32, 64, 128, 256, head_dim.next_power_of_two()].map(|n| head_dim.next_multiple_of(n));
    let of_widths = padded.into_iter().chain([call.shape().v_head_dim]).map(|dim| 1.0 / (dim as f64).sqrt());
    let dim = head_dim as f64;
    let scales = [1.0, 1.0 / dim, dim.sqrt(), scale * LN_2, scale * LOG2_E, scale * scale, 0.125].into_iter();
    let wrong = scales.chain(of_widths).filter(move |other| (other / scale - 1.0).abs() > 1e-3);
    wrong.unique_by(|scale| (*scale as f32).to_bits())
}

fn of_scores(call: &AttentionCall) -> Vec<Fault> {
    let (shape, options, scale) = (call.shape(), call.options, call.scale());
    let [left, right] = edges(options);
    let is_dense = call.mask.is_some() || call.bias.is_some();
    let mut faults = Vec::new();
    let mut add = |applies: bool, more: &mut dyn Iterator<Item = Fault>| faults.extend(more.filter(|_| applies));

    add((left || right) && shape.q_len != shape.kv_len, &mut [Fault::OtherAnchor].into_iter());
    let slack = |has_edge: bool| [0, -1, 1].into_iter().take(if has_edge { 3 } else { 1 });
    add(true, &mut iproduct!(slack(left), slack(right)).skip(1).map(|(left, right)| Fault::Slack([left, right])));
    add(call.mask.is_some(), &mut [Fault::Inverted].into_iter());
    for (applies, [causal, window, dense]) in [
        (options.causal, [true, false, false]),
        (options.window != (None, None), [false, true, false]),
        (is_dense, [false, false, true]),
    ] {
        add(applies, &mut [Fault::Dropped { causal, window, dense }].into_iter());
    }
    let anchors =
        [Anchor::BottomRight, Anchor::TopLeft].into_iter().take(if shape.q_len == shape.kv_len { 1 } else { 2 });
    add(!right, &mut anchors.map(Fault::Unasked));
    add(options.causal, &mut TILES.into_iter().map(|tile| Fault::WholeTiles { tile }));
    add(shape.batch > 1, &mut [true, false].into_iter().map(|of_keys| Fault::FirstSequence { of_keys }));
    add(call.options.softcap.is_some(), &mut [Fault::SoftcapIgnored].into_iter());
    let skipping = iproduct!([64, 128, 32, 16, 1], [64, 128, 32, 16]).filter(|_| left || right);
    add(
        options.softcap.is_some() && (left || right || is_dense || call.alibi.is_some()),
        &mut [None]
            .into_iter()
            .chain(skipping.map(|tiles| Some(tiles.into())))
            .map(|tiles| Fault::CapAfterMask { tiles }),
    );
    add(
        call.bias.is_some() || call.alibi.is_some(),
        &mut [scale, LN_2, LOG2_E, scale * LOG2_E].into_iter().filter(|&by| by > 0.0).map(Fault::BiasFactor),
    );

    add(true, &mut wrong_scales(call).map(Fault::Scale));
    add(
        true,
        &mut iproduct!([DType::F16, DType::BF16], [false, true])
            .map(|(dtype, is_scaled)| Fault::ScoresIn { dtype, is_scaled }),
    );
    add(
        shape.group_size() > 1 && shape.kv_heads > 1,
        &mut [HeadMap::Modulo, HeadMap::ByKvHeads, HeadMap::First].into_iter().map(Fault::Head),
    );
    add(true, &mut blocks(shape.kv_len, shape.head_dim).map(Fault::KTransposed));
    add(true, &mut widths(shape.head_dim).map(|kept| Fault::Channels { kept, of_scores: true, of_output: false }));
    faults
}

fn of_softmax(call: &AttentionCall) -> impl Iterator<Item = Fault> {
    let (shape, is_causal) = (call.shape(), call.options.causal);
    let keys = shape.kv_len;
    let is_masked = call.has_extras() || is_causal || call.options.window != (None, None);
    let tiles = move || TILES.into_iter().filter(move |&tile| tile < keys);
    let ragged = move || TILES.into_iter().filter(move |&tile| !keys.is_multiple_of(tile));

    let mut softmax = vec![Softmax::EmptyNan];
    softmax.extend(tiles().filter(|_| is_masked).map(|tile| Softmax::MaskedTile { tile }));
    softmax.extend(ragged().unique_by(|tile| keys.next_multiple_of(*tile)).map(|tile| Softmax::Tail { tile }));
    softmax.extend(ragged().unique_by(|tile| keys.next_multiple_of(*tile)).map(|tile| Softmax::TailRepeats { tile }));
    softmax.push(Softmax::NoMax);
    softmax.extend([0.0, -1e4, -5e4, -1e6].map(Softmax::MaxInit));
    softmax.extend(tiles().map(|tile| Softmax::TileMax { tile }));
    let any_tile = tiles().chain((24..=240).step_by(8).filter(|&tile| tile < keys)).unique();
    let stale = iproduct!(any_tile, [(true, false), (true, true), (false, true)]);
    softmax.extend(stale.map(|(tile, (of_output, of_sum))| Softmax::NoRescale { tile, of_output, of_sum }));
    let shares =
        iproduct!(2..=8usize, [1, 16, 32, 64, 128]).map(|(splits, tile)| keys.div_ceil(splits).next_multiple_of(tile));
    let sizes = tiles().chain([512, 1024]).chain(shares).filter(|&size| size < keys && size >= 8).unique();
    let merges = [Merge::Mean, Merge::Total, Merge::BySum, Merge::ByMax, Merge::InBase2];
    softmax.extend(iproduct!(sizes, merges).map(|(size, merge)| Softmax::Split { size, merge }));
    let orders = iproduct!([64, 128, 32, 256], [false, true]).filter(|&(tile, _)| tile < keys);
    let orders = [(keys.max(1), false)].into_iter().chain(orders);
    softmax.extend(iproduct!([Fp8Format::E4m3, Fp8Format::E5m2], orders, [false, true]).map(
        |(format, (tile, is_reversed), is_sum_cast)| Softmax::Underflow { format, tile, is_reversed, is_sum_cast },
    ));

    let sentinels = [-1e30, -1e4, -5e4, -1e6, 0.0].into_iter().filter(move |_| is_masked).map(Fault::Sentinel);
    let last = iproduct!(tiles(), [false, true]).filter(move |&(tile, always)| always == keys.is_multiple_of(tile));
    let short = iproduct!(TILES, tiles())
        .filter(move |&(q_tile, tile)| is_causal && shape.q_len < keys && (q_tile % tile == 0 || tile % q_tile == 0));
    let lost = last
        .map(|(tile, always)| Fault::LastTile { tile, always })
        .chain(short.map(|(q_tile, tile)| Fault::ShortRange { q_tile, tile }));
    softmax.into_iter().map(Fault::Softmax).chain(sentinels).chain(lost)
}

fn of_values(call: &AttentionCall) -> impl Iterator<Item = Fault> {
    let shape = call.shape();
    let cuts = iproduct!(widths(shape.v_head_dim), [true, false]).map(|(kept, of_scores)| Fault::Channels {
        kept,
        of_scores,
        of_output: true,
    });
    let sums = [64].map(|tile| Fault::HalfAccumulator { tile });
    blocks(shape.kv_len, shape.v_head_dim).map(Fault::VTransposed).chain(cuts).chain(sums)
}

fn of_fragments(call: &AttentionCall) -> impl Iterator<Item = Fault> {
    let flips = iproduct!([0, 8], 0..16).skip(1).map(|(query, key)| Fragment::Flip { query, key });
    let orders =
        (0..4).permutations(4).skip(1).map(|order| Fragment::KeyBits([order[0], order[1], order[2], order[3]]));
    let trades = iproduct!(0..4, 0..4).map(|(query_bit, key_bit)| Fragment::Trade { query_bit, key_bit });
    let maps = flips.chain(orders).chain(trades).chain([8, 16, 4].map(Fragment::Transposed));
    let keys = call.shape().kv_len.max(1);
    let tiles = [64, 128, 32, 16].into_iter().filter(|&tile| tile < keys).chain([keys]).map(Some).collect_vec();
    let with_tiles = move |map: Fragment| {
        let changes_rows = iproduct!(0..16, 0..16).any(|(query, key)| map.source(query, key).0 != query);
        let tiles = [None].into_iter().chain(tiles.clone().into_iter().filter(move |_| changes_rows));
        tiles.map(move |tile| Fault::Fragment { map, tile })
    };
    maps.flat_map(with_tiles).chain([Unpacked::InHighHalf, Unpacked::InLowHalf, Unpacked::F32].map(Fault::Unpacked))
}
