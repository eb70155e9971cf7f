// The two products of the forward pass, in f32. `forward_matrices.wgsl` has the same functions for matrix units.

var<workgroup> row_factors: array<f32, ROWS>;

// Computes S for the keys that were last located.
fn multiply_keys(slice: u32, factor: f32) {
    multiply(Q, K, factor, 0u);
}

// This thread's `nth` quad of S, and then of P.
fn own_quad(nth: u32) -> vec4f {
    return tiles[my_row() * PITCH + my_quad(nth)];
}

fn set_own_quad(nth: u32, values: vec4f) {
    tiles[my_row() * PITCH + my_quad(nth)] = values;
}

// Multiplies each row of O by the factor that its sharers give.
fn rescale_rows(factor: f32) {
    if leads_row() {
        row_factors[my_row()] = factor;
    }
    workgroupBarrier();
    @unroll(n < ACCUMULATOR_ROWS) {
        @unroll(part < SPAN) {
            accumulator[n][part] *= row_factors[accumulator_row(n)];
        }
    }
}

// Adds P·V to O. Only the first `count` keys have weights.
fn add_values(slice: u32, count: u32) {
    accumulate(V, slice, count);
}

// Writes each row of O, times the factor that its sharers give.
fn store_rows(slice: u32, factor: f32) {
    rescale_rows(factor);
    store_accumulator(slice, 1.0);
}
