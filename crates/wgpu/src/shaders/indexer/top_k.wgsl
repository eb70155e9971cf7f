// The list of one query, by radix selection. Three histograms find the rank of the last key that fits. Each thread then
// lists a stretch of the keys.

@output(out)

const DIGIT = 11u;
const OWN_BINS = (1u << DIGIT) / THREADS;

var<workgroup> bins: array<atomic<u32>, 1u << DIGIT>;
var<workgroup> counts: array<vec2u, THREADS>;
var<workgroup> found: vec2u;

// The sum of `count` over the threads before this one. A barrier must come before the next scan.
fn scan(count: vec2u) -> vec2u {
    counts[thread] = count;
    workgroupBarrier();
    var sum = vec2u();
    for (var other = 0u; other < thread; other++) {
        sum += counts[other];
    }
    return sum;
}

// That rank, and how many of the keys that have it fit.
fn find_cut(row: u32, visible: u32) -> vec2u {
    var cut = vec2u(0xFFFFFFFFu, params.top);
    for (var bits = 32u; bits > 0u; bits -= min(bits, DIGIT)) {
        let shift = bits - min(bits, DIGIT);
        for (var bin = thread * OWN_BINS; bin < (thread + 1u) * OWN_BINS; bin++) {
            atomicStore(&bins[bin], 0u);
        }
        workgroupBarrier();
        for (var key = thread; key < visible; key += THREADS) {
            let below = cut.x - ranks_buffer[rank_place(row, key)];
            if below <= 0xFFFFFFFFu >> (32u - bits) {
                atomicAdd(&bins[below >> shift], 1u);
            }
        }
        workgroupBarrier();
        var own = 0u;
        for (var bin = thread * OWN_BINS; bin < (thread + 1u) * OWN_BINS; bin++) {
            own += atomicLoad(&bins[bin]);
        }
        var before = scan(vec2u(own)).x;
        for (var bin = thread * OWN_BINS; bin < (thread + 1u) * OWN_BINS; bin++) {
            let after = before + atomicLoad(&bins[bin]);
            if before < cut.y && cut.y <= after {
                found = vec2u(cut.x - (bin << shift), cut.y - before);
            }
            before = after;
        }
        workgroupBarrier();
        cut = found;
    }
    return cut;
}

fn run(row: u32) {
    let tile = tile_at(QUERY_AXIS, params.strip_start + row);
    if count_of(tile.span) == 0u {
        return;
    }
    let list = row_index(tile, 0u);
    let visible = visible_keys(tile);
    if visible <= params.top {
        for (var nth = thread; nth < params.top; nth += THREADS) {
            set_out_bits(list + entry(nth), select(0xFFFFFFFFu, tile.sequence.keys.start + nth, nth < visible));
        }
        return;
    }

    let cut = find_cut(row, visible);
    let stretch = (visible + THREADS - 1u) / THREADS;
    let end = min((thread + 1u) * stretch, visible);
    // The keys above the cut, and those at it.
    var seen = vec2u();
    for (var key = thread * stretch; key < end; key++) {
        let rank = ranks_buffer[rank_place(row, key)];
        seen += vec2u(u32(rank > cut.x), u32(rank == cut.x));
    }
    seen = scan(seen);
    for (var key = thread * stretch; key < end; key++) {
        let rank = ranks_buffer[rank_place(row, key)];
        if rank > cut.x || (rank == cut.x && seen.y < cut.y) {
            set_out_bits(list + entry(seen.x + min(seen.y, cut.y)), tile.sequence.keys.start + key);
        }
        seen += vec2u(u32(rank > cut.x), u32(rank == cut.x));
    }
}
