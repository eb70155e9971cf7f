// The accumulator of O, dQ, dK or dV, in registers: the first tile (P or dS) times an operand, summed over many tiles.
//
// It has a row for each query or, if `BY_KEY`, for each key. It spans one slice. A thread has
// `ACCUMULATOR_ROWS` rows of the quads `lane + 16n`.

// The rows of an operand that are in the staging area at once.
const DEPTH = QUADS_PER_FILL * THREADS / SLICE;

var<private> accumulator: array<array<vec4f, SPAN>, ACCUMULATOR_ROWS>;

fn accumulator_row(nth: u32) -> u32 {
    return select(my_row_group() + 8u * nth, 8u * my_row_group() + nth, BY_KEY);
}

// Adds the product of the tile, or of its transpose, with the first `count` rows of an operand.
fn accumulate(operand: u32, slice: u32, count: u32) {
    for (var start = 0u; start < count; start += FILLS * DEPTH) {
        var held: array<Quad, 4>;
        @unroll(n < 4) {
            held[n] = fetch(operand, start + n * (THREADS / SLICE) + thread / SLICE, slice * SLICE + thread % SLICE);
        }
        @unroll(fill < FILLS) {
            @unroll(n < QUADS_PER_FILL) {
                tiles[STAGING + n * THREADS + thread] = widen_quad(operand, held[fill * QUADS_PER_FILL + n]);
            }
            workgroupBarrier();
            let first = start + fill * DEPTH;
            let steps = min(DEPTH, count - min(first, count));
            for (var step = 0u; step < steps; step += 4u) {
                add_four_rows(first + step, STAGING + step * SLICE + my_lane());
            }
            workgroupBarrier();
        }
    }
}

// Likewise. In f32 the tile has a sum of its own, or thousands of roundings of the total would be most of its error.
fn accumulate_gradient(operand: u32, slice: u32, count: u32) {
    @if(!HALVES) let earlier = accumulator;
    @if(!HALVES) accumulator = array<array<vec4f, SPAN>, ACCUMULATOR_ROWS>();
    accumulate(operand, slice, count);
    @if(!HALVES) @unroll(n < ACCUMULATOR_ROWS) {
        @unroll(part < SPAN) {
            accumulator[n][part] += earlier[n][part];
        }
    }
}

// `inner` is the number of the first in the tile, and `at` is where it is in the staging area.
fn add_four_rows(inner: u32, at: u32) {
    var rows: array<mat4x4f, SPAN>;
    @unroll(part < SPAN) {
        let own = at + 16u * part;
        rows[part] = mat4x4f(tiles[own], tiles[own + SLICE], tiles[own + 2u * SLICE], tiles[own + 3u * SLICE]);
    }
    @if(!BY_KEY) @unroll(n < ACCUMULATOR_ROWS) {
        let factors = tiles[accumulator_row(n) * PITCH + inner / 4u];
        @unroll(part < SPAN) {
            accumulator[n][part] = add_product(accumulator[n][part], rows[part], factors);
        }
    }
    @if(BY_KEY) @unroll(quad < 2) {
        let own = inner * PITCH + 2u * my_row_group() + quad;
        let by_row = mat4x4f(tiles[own], tiles[own + PITCH], tiles[own + 2u * PITCH], tiles[own + 3u * PITCH]);
        let factors = transpose(by_row);
        @unroll(n < 4) {
            @unroll(part < SPAN) {
                accumulator[4u * quad + n][part] =
                    add_product(accumulator[4u * quad + n][part], rows[part], factors[n]);
            }
        }
    }
}

fn store_accumulator(slice: u32, factor: f32) {
    @unroll(n < ACCUMULATOR_ROWS) {
        @unroll(part < SPAN) {
            store_quad(accumulator_row(n), slice * SLICE + 16u * part + my_lane(), factor * accumulator[n][part]);
        }
    }
}
