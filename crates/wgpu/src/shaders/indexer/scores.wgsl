// The indexer's ranks. Each thread has one key, and keeps its products with `HEADS` heads in registers.

@input(weights)
@input(k_scale)

// The quads of each head that are in workgroup memory at once.
const CHUNK = THREADS / HEADS;
var<workgroup> chunk: array<vec4f, THREADS>;

// Where the words of a quad lie. One that has fewer than four repeats them.
fn quad_words(tensor: Tensor, index: vec4u) -> vec4u {
    let words = 4u >> tensor.packing;
    return place(tensor, index) * words + (vec4u(0u, 1u, 2u, 3u) >> vec4u(tensor.packing));
}

fn widen_words(dtype: u32, words: vec4u) -> vec4f {
    if is_fp8(dtype) {
        return widen_fp8_quad(dtype, words.x);
    } else if dtype == F32 {
        return bitcast<vec4f>(words);
    }
    return vec4f(widen(dtype, words.x & 0xFFFFu), widen(dtype, words.y >> 16u), widen(dtype, words.z & 0xFFFFu), widen(dtype, words.w >> 16u));
}

fn q_quad(index: vec4u) -> vec4f {
    if any(index >= params.q.shape) {
        return vec4f();
    }
    let at = quad_words(params.q, index);
    return widen_words(params.q.dtype, vec4u(q_buffer[at.x], q_buffer[at.y], q_buffer[at.z], q_buffer[at.w]));
}

fn k_quad(index: vec4u) -> vec4f {
    if any(index >= params.k.shape) {
        return vec4f();
    }
    let at = quad_words(params.k, index);
    return widen_words(params.k.dtype, vec4u(k_buffer[at.x], k_buffer[at.y], k_buffer[at.z], k_buffer[at.w]));
}

fn run(job: u32) {
    var row = job;
    let first = take_digit(&row, (params.slots + THREADS - 1u) / THREADS) * THREADS;
    let tile = tile_at(QUERY_AXIS, params.strip_start + row);
    let visible = visible_keys(tile);
    if first >= visible || visible <= params.top {
        return;
    }
    let query = row_index(tile, 0u);
    let key = slot_index(tile, tile.sequence.keys.start + min(first + thread, visible - 1u));

    var score = 0.0;
    for (var head = 0u; head < params.q.shape.z; head += HEADS) {
        var products = array<f32, HEADS>();
        for (var start = 0u; start < params.q.shape.w; start += CHUNK) {
            workgroupBarrier();
            chunk[thread] = q_quad(vec4u(query.xy, head + thread / CHUNK, start + thread % CHUNK));
            workgroupBarrier();
            for (var quad = 0u; quad < CHUNK; quad++) {
                let channels = k_quad(key + entry(start + quad));
                @unroll(n < HEADS) {
                    products[n] += dot(channels, chunk[n * CHUNK + quad]);
                }
            }
        }
        @unroll(n < HEADS) {
            if head + n < params.q.shape.z {
                // Twice the ReLU, which loses neither a NaN nor −∞.
                score += weights_float(vec4u(0u, query.xy, head + n)) * (products[n] + abs(products[n]));
            }
        }
    }
    if has(params.k_scale) && key.x < params.k.shape.x {
        score *= k_scale_float(vec4u(0u, 0u, key.xy));
    }
    let size = bitcast<u32>(score) & MAGNITUDE;
    let rank = select(size | ~MAGNITUDE, MAGNITUDE - size, size != 0u && size != bitcast<u32>(score));
    if first + thread < visible {
        ranks_buffer[rank_place(row, first + thread)] = select(rank, 0xFFFFFFFFu, size >= infinity(F32));
    }
}
