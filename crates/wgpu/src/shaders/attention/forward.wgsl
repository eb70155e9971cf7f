// The forward pass. A workgroup keeps a tile of rows while keys stream by, with an online softmax.
//
// Where rows are few, their keys are split over several workgroups (split-K). The results of each split then follow
// those of the one before along the batch axis, and `combine.wgsl` merges them.

@argument(splits: u32)
// Whether a row must have the same bits in any call. Rounds and tiles of keys then lie at fixed places in the sequence.
@argument(is_invariant: u32)
// The LSE, or for a split or a round that is not the last, two lines with `row_max` and `row_sum`. A large maximum
// would swallow the sum in their LSE. It is no `@output`, since naga's atomics on buffers are invalid beside matrices.
@buffer(lse: u32)
// Those of the round before.
@input(earlier_lse)
@if(EXTRAS) @input(sinks)

// A row's softmax so far.
struct Softmax {
    // The score to which P is relative: the largest, or one that is at most `SLACK` below it.
    row_max: f32,
    // The sum of this thread's part of P.
    row_sum: f32,
}

var<workgroup> earlier_shares: array<f32, ROWS>;

fn run(job: u32) {
    var rest = job;
    let slice = take_digit(&rest, params.slices);
    let split = take_digit(&rest, params.splits);
    let tile = tile_at(QUERY_AXIS, rest);
    if count_of(tile.span) == 0u {
        return;
    }
    let query = my_query(tile);
    let band = tile_band(tile);
    let share = this_round(share_of(Span(on_grid(tile, band.start, params.round_length), band.end), split));
    let keys = Span(max(share.start, band.start), share.end);
    let batches = params.q.shape.x;
    let in_lse = entry(split * batches * params.q.shape.y * params.q.shape.z + query.number);
    locate_rows(tile);
    if leads_row() {
        locate_result(my_row(), query.index.xzyw + vec4u(split * batches, 0u, 0u, 0u), query.exists);
    }
    @if(MATRICES) hold_queries();

    @if(FP8) let scales = scales_of(tile);
    @if(!FP8) let scales = vec2f(1.0);
    let start = start_softmax(query, split, in_lse);
    var softmax = start;
    let end = select(0u, keys.end, count_of(keys) > 0u);
    for (var first = on_grid(tile, keys.start, KEYS); first < end; first += KEYS) {
        @if(MASKS) if skips_tile(query, first) {
            continue;
        }
        locate_keys(tile, first, keys);
        workgroupBarrier();
        multiply_keys(slice, params.scale * scales.x); // S = Q·Kᵀ
        rescale_rows(online_softmax(query, first, &softmax)); // P = exp(S − row_max), O *= rescale
        add_values(slice, min(KEYS, keys.end - first)); // O += P·V
    }

    let row_sum = reduce_sum(softmax.row_sum);
    if leads_row() {
        let earlier = exp(start.row_max - softmax.row_max) * start.row_sum * normaliser(row_sum);
        // A round in which the row sees nothing must not round it again.
        let is_idle = softmax.row_max == start.row_max && row_sum == start.row_sum;
        earlier_shares[my_row()] = select(earlier, 1.0, is_idle && params.is_invariant != 0u);
    }
    // Dropout's gain could take a weight past the range of f16, so it comes last.
    @if(EXTRAS) let gain = scales.y * params.dropout_gain;
    @if(!EXTRAS) let gain = scales.y;
    store_rows(slice, select(gain / row_sum, 0.0, bitcast<u32>(row_sum) == 0u)); // O /= row_sum
    if has(params.lse) && slice == 0u && leads_row() && query.exists {
        if params.lse.shape.z == 1u {
            lse_buffer[place(params.lse, in_lse)] = log_sum(softmax.row_max, row_sum);
        } else {
            lse_buffer[place(params.lse, in_lse)] = bitcast<u32>(softmax.row_max);
            lse_buffer[place(params.lse, in_lse + SECOND_LINE)] = bitcast<u32>(row_sum);
        }
    }
}

// In an invariant call, the last slot up to this one that is a multiple of `step` past the sequence's first key.
fn on_grid(tile: Tile, slot: u32, step: u32) -> u32 {
    @if(LISTS) return slot;
    @if(!LISTS) return slot - select(0u, (slot - tile.sequence.keys.start) % step, params.is_invariant != 0u);
}

// One split's keys, in whole tiles.
fn share_of(keys: Span, split: u32) -> Span {
    let each = (count_of(keys) + params.splits * KEYS - 1u) / (params.splits * KEYS) * KEYS;
    return Span(min(keys.start + split * each, keys.end), min(keys.start + (split + 1u) * each, keys.end));
}

// A sink counts as a first key.
fn start_softmax(query: Query, split: u32, in_lse: vec4u) -> Softmax {
    if query.exists && params.round > 0u {
        return Softmax(earlier_lse_float(in_lse), select(0.0, earlier_lse_float(in_lse + SECOND_LINE), leads_row()));
    }
    @if(EXTRAS) if query.exists && has(params.sinks) && split == 0u {
        let sink = sinks_bits(entry(query.index.y));
        if sink != MINUS_INFINITY {
            return Softmax(bitcast<f32>(sink), f32(leads_row()));
        }
    }
    return Softmax(LOWEST, 0.0);
}

// The factor on the result of the earlier rounds.
fn earlier_share(row: u32) -> f32 {
    return earlier_shares[row];
}

// Turns the tile from S into P. Returns the factor on the row's earlier O.
fn online_softmax(query: Query, first: u32, softmax: ptr<function, Softmax>) -> f32 {
    var seen = 0u;
    var largest = vec4f((*softmax).row_max);
    for (var n = 0u; n < OWN; n++) {
        let scores = scores_of(query, first, n, own_quad(n));
        @if(SCORES) set_own_quad(n, scores.values);
        largest = select(largest, max(largest, scores.values), scores.is_seen);
        seen |= pack_quad(scores.is_seen, n);
    }
    var row_max = reduce_max(max(max(largest.x, largest.y), max(largest.z, largest.w)));
    @if(MATRICES) row_max = select(row_max, (*softmax).row_max, row_max - (*softmax).row_max < SLACK);

    var totals = vec4f();
    for (var n = 0u; n < OWN; n++) {
        let p = select(vec4f(), exp(own_quad(n) - row_max), unpack_quad(seen, n));
        totals += p;
        set_own_quad(n, p * sign(gains_of(query, my_slots(first, n))));
    }
    let rescale = exp((*softmax).row_max - row_max);
    *softmax = Softmax(row_max, (*softmax).row_sum * rescale + dot(totals, vec4f(1.0)));
    return rescale;
}
