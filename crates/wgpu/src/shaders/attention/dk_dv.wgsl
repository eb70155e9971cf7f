// dK or, if `OF_VALUES`, dV. A workgroup keeps a tile of slots while the rows of every head in their GQA group stream
// by, so nothing is summed between workgroups and the bits repeat.

fn run(job: u32) {
    var rest = job;
    let slice = take_digit(&rest, params.slices);
    let slots = tile_at(KEY_AXIS, rest);
    if count_of(slots.span) == 0u {
        return;
    }
    let sequence = slots.sequence;
    let first = sequence.room.start + slots.span.start;
    let rows = this_round(rows_seeing(sequence, first));
    if count_of(rows) == 0u && params.round > 0u {
        return;
    }
    locate_keys(slots, first, sequence.keys);
    if thread < KEYS {
        let index = vec4u(sequence.kv_batch, first + thread, slots.kv_head, 0u);
        locate_result(thread, index, thread < count_of(slots.span));
    }

    for (var row = rows.start; row < rows.end; row += ROWS) {
        let tile = Tile(sequence, slots.kv_head, Span(row, min(row + ROWS, rows.end)));
        let query = my_query(tile);
        @if(MASKS) if skips_tile(query, first) {
            continue;
        }
        locate_rows(tile);
        differentiate(query, first, slice);
        accumulate_gradient(select(Q, DOUT, OF_VALUES), slice, count_of(tile.span)); // dK += dSᵀ·Q, or dV += Pᵀ·dO
    }
    workgroupBarrier();
    store_accumulator(slice, select(params.scale, 1.0, OF_VALUES));
}

// The rows whose band holds any key in the tile that starts at this slot.
fn rows_seeing(sequence: Sequence, first: u32) -> Span {
    let first_key = i32(first) - i32(sequence.keys.start);
    let keys = span_within(first_key, first_key + i32(KEYS), count_of(sequence.keys));
    if count_of(keys) == 0u {
        return Span();
    }
    let queries = queries_seeing(keys, sequence.anchored_at, count_of(sequence.rows));
    return Span(queries.start * params.group_size, queries.end * params.group_size);
}
