// dQ, and the gradients of the bias and of score tensors. A workgroup keeps a tile of rows while keys stream by.

fn run(job: u32) {
    var rest = job;
    let slice = take_digit(&rest, params.slices);
    let tile = tile_at(QUERY_AXIS, rest);
    if count_of(tile.span) == 0u {
        return;
    }
    let keys = this_round(tile_band(tile));
    if count_of(keys) == 0u && params.round > 0u {
        return;
    }
    let query = my_query(tile);
    locate_rows(tile);
    if leads_row() {
        locate_result(my_row(), query.index.xzyw, query.exists);
    }

    for (var first = keys.start; first < keys.end; first += KEYS) {
        @if(MASKS) if skips_tile(query, first) {
            continue;
        }
        locate_keys(tile, first, keys);
        differentiate(query, first, slice);
        accumulate_gradient(K, slice, min(KEYS, keys.end - first)); // dQ += dS·K
    }
    @if(PARTIALS) flush_partials();
    workgroupBarrier();
    store_accumulator(slice, params.scale);
}
