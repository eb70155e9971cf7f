// What the indexer's kernels share. A tile is one query. A rank is a score's bits as an integer of the same order.

@argument(strip_start: u32)
@argument(top: u32)
// 0 unless it is causal.
@argument(compress_ratio: u32)
@buffer(q: u32)
@buffer(k: u32)
@input(q_start)
// A row for each tile of the strip.
@buffer(ranks: u32)

// How many of its sequence's first keys a query sees.
fn visible_keys(tile: Tile) -> u32 {
    let keys = select(count_of(tile.sequence.keys), 0u, count_of(tile.span) == 0u);
    if params.compress_ratio == 0u || keys == 0u {
        return keys;
    }
    var start = tile.sequence.anchored_at;
    if has(params.q_start) {
        start = bitcast<i32>(q_start_bits(entry(tile.sequence.index)));
    }
    let later = i32(tile.span.start) + 1;
    return min(u32(max(min(start, 0x7FFFFFFF - later) + later, 0)) / params.compress_ratio, keys);
}

fn rank_place(row: u32, key: u32) -> u32 {
    return params.ranks.first + row * params.slots + key;
}
