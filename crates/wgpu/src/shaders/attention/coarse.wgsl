// Finds the softmax of coarse rows again, for `statistics.wgsl`. A workgroup keeps a tile of rows while keys stream by,
// and most have no such row.

@input(lse)
// For each row: `row_max`, `row_sum`, and the sum of P·dP, with P relative to `row_max`. Zeros at first.
@output(statistics)

const DP_TILE = ROWS * PITCH;

fn run(job: u32) {
    let tile = tile_at(QUERY_AXIS, job);
    let keys = this_round(tile_band(tile));
    if count_of(tile.span) == 0u || count_of(keys) == 0u {
        return;
    }
    let query = my_query(tile);
    let writes = query.exists && leads_row() && is_coarse(lse_bits(entry(select(0u, query.number, query.exists))));
    if !in_any_thread(writes) {
        return;
    }

    var row_max = LOWEST;
    var totals = vec2f();
    if writes && written_statistics_bits(query.index + entry(1u)) != 0u {
        row_max = bitcast<f32>(written_statistics_bits(query.index));
        @unroll(n < 2) {
            totals[n] = bitcast<f32>(written_statistics_bits(query.index + entry(n + 1u)));
        }
    }
    // Sums go through a second level, or long rows would lose several bits. Shader compilers undo Kahan's method.
    var recent = vec2f();
    var settled_max = row_max;
    locate_rows(tile);
    for (var first = keys.start; first < keys.end; first += KEYS) {
        @if(MASKS) if skips_tile(query, first) {
            continue;
        }
        locate_keys(tile, first, keys);
        workgroupBarrier();
        multiply(Q, K, params.scale, 0u); // S = Q·Kᵀ
        multiply(DOUT, V, 1.0, DP_TILE); // dP = dO·Vᵀ
        for (var n = 0u; n < OWN; n++) {
            let at = my_row() * PITCH + my_quad(n);
            let scores = scores_of(query, first, n, tiles[at]);
            let seen = select(vec4f(row_max), scores.values, scores.is_seen);
            let largest = max(row_max, max(max(seen.x, seen.y), max(seen.z, seen.w)));
            let p = select(vec4f(), exp(scores.values - largest), scores.is_seen);
            let dp = select(vec4f(), gains_of(query, my_slots(first, n)) * tiles[DP_TILE + at], scores.is_seen);
            recent = recent * exp(row_max - largest) + vec2f(dot(p, vec4f(1.0)), dot(p, dp));
            row_max = largest;
        }
        if first / KEYS % 8u == 7u {
            totals = totals * exp(settled_max - row_max) + recent;
            recent = vec2f();
            settled_max = row_max;
        }
    }
    totals = totals * exp(settled_max - row_max) + recent;

    let largest = reduce_max(row_max);
    totals *= exp(row_max - largest);
    @unroll(n < 2) {
        workgroupBarrier();
        totals[n] = reduce_sum(totals[n]);
    }
    if writes {
        set_statistics(query.index, largest);
        set_statistics(query.index + entry(1u), totals.x);
        set_statistics(query.index + entry(2u), totals.y);
    }
}
