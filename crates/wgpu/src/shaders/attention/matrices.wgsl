// Cooperative matrices, and the workgroup memory through which threads reach their elements.
//
// The tile's rows are cut into `BANDS`, one for each of the first subgroups. A band is `STRIPS` matrices tall. Nothing
// here depends on which threads a subgroup has.

@if(SIXTEEN) alias Left = coop_mat16x16<f16, A>;
@if(SIXTEEN) alias Right = coop_mat16x16<f16, B>;
@if(SIXTEEN) alias Sum = coop_mat16x16<f32, C>;
@if(!SIXTEEN) alias Left = coop_mat8x8<f16, A>;
@if(!SIXTEEN) alias Right = coop_mat8x8<f16, B>;
@if(!SIXTEEN) alias Sum = coop_mat8x8<f32, C>;

// Operands come in through a square of 64 × 64 in f16. Sums go out through a panel half as wide, in f32. Both pitches
// are in quads, and spread a matrix over all banks.
const SQUARE_QUADS = 16u;
const SQUARE_PITCH = SQUARE_QUADS + 2u;
const PANEL_QUADS = 8u;
const PANEL_PITCH = PANEL_QUADS + 2u;

// Metal loads a matrix only from an array of scalars.
const CELLS = select(4u, 1u, VECTORS);

// Vulkan's matrices must lie at multiples of 16 bytes, and NVIDIA's driver aligns a variable only for its type. So the
// square follows the panel.
struct Staged {
    @if(VECTORS) panel: array<vec4f, ROWS * PANEL_PITCH>,
    @if(VECTORS) square: array<vec4h, KEYS * SQUARE_PITCH>,
    @if(!VECTORS) panel: array<f32, CELLS * ROWS * PANEL_PITCH>,
    @if(!VECTORS) square: array<f16, CELLS * KEYS * SQUARE_PITCH>,
}

var<workgroup> staged: Staged;

fn set_in_square(row: u32, quad: u32, values: vec4h) {
    let at = CELLS * (row * SQUARE_PITCH + quad);
    @if(VECTORS) staged.square[at] = values;
    @if(!VECTORS) @unroll(n < 4) {
        staged.square[at + n] = values[n];
    }
}

fn in_panel(row: u32, quad: u32) -> vec4f {
    let at = CELLS * (row * PANEL_PITCH + quad);
    @if(VECTORS) return staged.panel[at];
    @if(!VECTORS) return vec4f(staged.panel[at], staged.panel[at + 1u], staged.panel[at + 2u], staged.panel[at + 3u]);
}

fn set_in_panel(row: u32, quad: u32, values: vec4f) {
    let at = CELLS * (row * PANEL_PITCH + quad);
    @if(VECTORS) staged.panel[at] = values;
    @if(!VECTORS) @unroll(n < 4) {
        staged.panel[at + n] = values[n];
    }
}

// Where a matrix starts. Rows and columns count matrices from here on.
fn corner(row: u32, column: u32, pitch: u32) -> u32 {
    return CELLS * (row * SIDE * pitch + column * (SIDE / 4u));
}

// A subgroup with no band repeats the work of another, and stores nothing.
fn my_strip(nth: u32) -> u32 {
    return subgroup % BANDS * STRIPS + nth;
}

fn left_in_square(strip: u32, column: u32) -> Left {
    let at = corner(my_strip(strip), column, SQUARE_PITCH);
    return coopLoadT<Left>(&staged.square[at], CELLS * SQUARE_PITCH);
}

fn right_in_square(row: u32, column: u32) -> Right {
    let at = corner(row, column, SQUARE_PITCH);
    return coopLoadT<Right>(&staged.square[at], CELLS * SQUARE_PITCH);
}

fn right_in_transposed_square(row: u32, column: u32) -> Right {
    let at = corner(column, row, SQUARE_PITCH);
    return coopLoad<Right>(&staged.square[at], CELLS * SQUARE_PITCH);
}

fn sum_in_panel(strip: u32, column: u32) -> Sum {
    let at = corner(my_strip(strip), column, PANEL_PITCH);
    return coopLoadT<Sum>(&staged.panel[at], CELLS * PANEL_PITCH);
}

fn set_sum_in_panel(strip: u32, column: u32, sum: Sum) {
    let at = corner(my_strip(strip), column, PANEL_PITCH);
    if subgroup < BANDS {
        coopStoreT(sum, &staged.panel[at], CELLS * PANEL_PITCH);
    }
}

// This thread's part of the squares that come next. They are on their way while others are multiplied.
var<private> fetched: array<array<Quad, 8>, AHEAD>;
// On an H100, two are 6% faster than one.
const AHEAD = 2u;

// Starts to read the `nth` 64 channels of the rows in hand. `turn` counts the squares.
fn fetch_square(operand: u32, nth: u32, turn: u32) {
    @unroll(n < 8) {
        let quad = nth * SQUARE_QUADS + thread % SQUARE_QUADS;
        fetched[turn % AHEAD][n] = fetch(operand, 8u * n + thread / SQUARE_QUADS, quad);
    }
}

// Puts those in the square, once all have done with the last.
fn fill_square(operand: u32, turn: u32) {
    workgroupBarrier();
    @unroll(n < 8) {
        let halves = halves_of(operand, fetched[turn % AHEAD][n]);
        set_in_square(8u * n + thread / SQUARE_QUADS, thread % SQUARE_QUADS, halves);
    }
    workgroupBarrier();
}

// f16 holds any FP8 exactly.
fn halves_of(operand: u32, bits: Quad) -> vec4h {
    @if(FP8) if operand != Q {
        return vec4h(widen_quad(operand, bits));
    }
    return bitcast<vec4h>(bits);
}
