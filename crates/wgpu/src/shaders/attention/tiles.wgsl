// Moving tiles through workgroup memory, and the product of `ROWS` rows with `KEYS` keys.
//
// Quads are widened to f32 once, on the way in. In a product the threads form 8 row groups of 16 lanes. Each thread
// keeps a part of the result in registers, so that one quad that it loads serves up to 32 multiplications.

@argument(sums_by_quads: u32)

// Odd pitches spread a column over all banks.
const PITCH = KEYS / 4u + 1u;
const CHUNK = 8u;

// A tile for S, perhaps one for dP, and then a staging area for rows on their way in. While a tile is being computed it
// holds a chunk of the left operand. That of the right lies beside it if the tile is tall enough, and otherwise in the
// staging area.
var<workgroup> tiles: array<vec4f, STAGING + STAGING_QUADS>;
const STAGING = TILES * ROWS * PITCH;
const RIGHT_PITCH = select(CHUNK + 1u, PITCH, ROWS == KEYS);

fn right_chunk(into: u32) -> u32 {
    return select(STAGING, into + CHUNK, ROWS == KEYS);
}

// Neighbours share a lane, and next neighbours a group: NVIDIA's chips serve such pairs of equal addresses at once.
fn my_lane() -> u32 {
    return thread / 2u % 16u;
}

fn my_row_group() -> u32 {
    return thread / 32u * 2u + thread % 2u;
}

// Sets the tile that starts at `into` to `factor · left · rightᵀ`. The operands stream by in chunks of channels, so
// they may have any width. A thread sums the rows `row_group + 8n` of the quad `lane`.
fn multiply(left: u32, right: u32, factor: f32, into: u32) {
    var products: array<vec4f, OWN>;
    for (var first = 0u; first < quads_in(left); first += CHUNK) {
        load_chunk(left, right, first, into);
        workgroupBarrier();
        let steps = min(CHUNK, quads_in(left) - first);
        for (var step = 0u; step < steps; step++) {
            let at = right_chunk(into) + my_lane() * RIGHT_PITCH + step;
            const NEXT = 16u * RIGHT_PITCH;
            let by_key = mat4x4f(tiles[at], tiles[at + NEXT], tiles[at + 2u * NEXT], tiles[at + 3u * NEXT]);
            let keys = transpose(by_key);
            let rows = into + my_row_group() * PITCH + step;
            @if(!HALVES) if params.sums_by_quads != 0u {
                @unroll(n < OWN) {
                    products[n] += add_product(vec4f(), keys, tiles[rows + 8u * n * PITCH]);
                }
                continue;
            }
            @unroll(n < OWN) {
                products[n] = add_product(products[n], keys, tiles[rows + 8u * n * PITCH]);
            }
        }
        workgroupBarrier();
    }
    @unroll(n < OWN) {
        tiles[into + (my_row_group() + 8u * n) * PITCH + my_lane()] = factor * products[n];
    }
    workgroupBarrier();
}

// Key `4i + n` is loaded as row `16n + i`, so that adjacent lanes read adjacent rows.
fn load_chunk(left: u32, right: u32, first: u32, into: u32) {
    let row = thread / CHUNK;
    let quad = thread % CHUNK;
    var of_right: array<Quad, 4>;
    var of_left: array<Quad, LEFT_LOADS>;
    @unroll(n < 4) {
        of_right[n] = fetch(right, 4u * row + n, first + quad);
    }
    @unroll(n < LEFT_LOADS) {
        of_left[n] = fetch(left, 16u * n + row, first + quad);
    }
    @unroll(n < 4) {
        tiles[right_chunk(into) + (16u * n + row) * RIGHT_PITCH + quad] = widen_quad(right, of_right[n]);
    }
    if ROWS >= 16u || row < ROWS {
        @unroll(n < LEFT_LOADS) {
            tiles[into + (16u * n + row) * PITCH + quad] = widen_quad(left, of_left[n]);
        }
    }
}
