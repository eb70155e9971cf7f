// The two products of the forward pass, on cooperative matrices. `forward_products.wgsl` describes the functions.
//
// Q and O stay in matrices. S goes out to the threads for the softmax, and P comes back in f16.

// A matrix has no operation on rows, so O is rescaled in workgroup memory. To make that rare, `row_max` stays until a
// score exceeds it by this much. On an H100 that gains 9% on normal inputs, and more slack gains nothing.
const SLACK = 3.0;

// Zero, which the compiler cannot know.
@if(!SCORES) @argument(zero: u32)

var<private> held_queries: array<array<Left, DEPTH * PER_SQUARE>, STRIPS>;
var<private> outputs: array<array<Sum, SPAN * PER_SQUARE>, STRIPS>;
var<private> has_outputs: bool;
var<private> own_quads: array<vec4f, OWN>;

fn hold_queries() {
    workgroupBarrier();
    @unroll(part < DEPTH) {
        fetch_square(Q, part, 0u);
        fill_square(Q, 0u);
        @repeat(strip < STRIPS) {
            @repeat(step < PER_SQUARE) {
                held_queries[strip][part * PER_SQUARE + step] = left_in_square(strip, step);
            }
        }
    }
}

// A tile of keys takes `DEPTH` squares of K, and then `SPAN` of V.
fn fetch_for_turn(turn: u32, slice: u32) {
    if turn < DEPTH {
        fetch_square(K, turn, turn);
    } else if turn < DEPTH + SPAN {
        fetch_square(V, slice * SPAN + turn - DEPTH, turn);
    }
}

fn multiply_keys(slice: u32, factor: f32) {
    var products = array<array<Sum, PER_SQUARE>, STRIPS>();
    fetch_for_turn(0u, slice);
    fetch_for_turn(1u, slice);
    @unroll(part < DEPTH) {
        fill_square(K, part);
        fetch_for_turn(part + AHEAD, slice);
        @repeat(step < PER_SQUARE) {
            @repeat(n < PER_SQUARE) {
                let keys = right_in_transposed_square(step, n);
                @repeat(strip < STRIPS) {
                    let queries = held_queries[strip][part * PER_SQUARE + step];
                    products[strip][n] = coopMultiplyAdd(queries, keys, products[strip][n]);
                }
            }
        }
    }
    var is_large = vec4(false);
    @repeat(half < 2) {
        @repeat(strip < STRIPS) {
            @repeat(n < PER_PANEL) {
                set_sum_in_panel(strip, n, products[strip][half * PER_PANEL + n]);
            }
        }
        workgroupBarrier();
        @unroll(n < 4) {
            own_quads[4u * half + n] = scaled(in_panel(my_row(), my_quad(n)), factor);
            is_large |= is_large_product(own_quads[4u * half + n]);
        }
        workgroupBarrier();
    }
    // FP8 has no backward pass.
    @if(!FP8) if in_any_thread(any(is_large)) {
        sum_large_products_again(factor);
    }
}

// If this were fused with the subtraction of `row_max`, the largest score would no longer equal that.
fn scaled(products: vec4f, factor: f32) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(factor * products) | vec4u(params.zero));
}

fn is_large_product(products: vec4f) -> vec4<bool> {
    return abs(products) > vec4f(f32(LARGE_PRODUCT));
}

// Matrix units round in their own way, and the last bits of a large score decide its weight. So those are summed in the
// order of `tiles.wgsl`, as the backward pass will. K goes through the panel.
fn sum_large_products_again(factor: f32) {
    var sums = array<vec4f, OWN>();
    for (var first = 0u; first < quads_in(K); first += PANEL_QUADS) {
        @repeat(n < 4) {
            set_in_panel(my_row(), my_quad(n), widen_quad(K, fetch(K, my_row(), first + my_quad(n))));
        }
        workgroupBarrier();
        for (var step = 0u; step < PANEL_QUADS; step++) {
            let query = widen_quad(Q, fetch(Q, my_row(), first + step));
            @repeat(n < OWN) {
                var by_key: mat4x4f;
                @unroll(key < 4) {
                    by_key[key] = in_panel(4u * my_quad(n) + key, step);
                }
                sums[n] = add_product(sums[n], transpose(by_key), query);
            }
        }
        workgroupBarrier();
    }
    @repeat(n < OWN) {
        own_quads[n] = select(own_quads[n], scaled(sums[n], factor), is_large_product(own_quads[n]));
    }
}

fn own_quad(nth: u32) -> vec4f {
    return own_quads[nth];
}

fn set_own_quad(nth: u32, values: vec4f) {
    own_quads[nth] = values;
}

fn rescale_rows(factor: f32) {
    if in_any_thread(has_outputs && factor != 1.0) {
        @repeat(part < PANELS) {
            show_outputs(part);
            @unroll(n < 4) {
                set_in_panel(my_row(), my_quad(n), factor * in_panel(my_row(), my_quad(n)));
            }
            workgroupBarrier();
            @repeat(strip < STRIPS) {
                @repeat(n < PER_PANEL) {
                    outputs[strip][part * PER_PANEL + n] = sum_in_panel(strip, n);
                }
            }
        }
    }
}

// Puts the `nth` 32 channels of O in the panel.
fn show_outputs(nth: u32) {
    workgroupBarrier();
    @repeat(strip < STRIPS) {
        @repeat(n < PER_PANEL) {
            set_sum_in_panel(strip, n, outputs[strip][nth * PER_PANEL + n]);
        }
    }
    workgroupBarrier();
}

fn add_values(slice: u32, count: u32) {
    @unroll(n < OWN) {
        // A conversion may round toward zero, so it is given nothing to round.
        let rounded = (bitcast<vec4u>(own_quads[n]) + 0x1000u) & vec4u(0xFFFFE000u);
        set_in_square(my_row(), my_quad(n), vec4h(bitcast<vec4f>(rounded)));
    }
    workgroupBarrier();
    var weights: array<array<Left, PER_SQUARE>, STRIPS>;
    @repeat(strip < STRIPS) {
        @repeat(step < PER_SQUARE) {
            weights[strip][step] = left_in_square(strip, step);
        }
    }
    @unroll(part < SPAN) {
        fill_square(V, DEPTH + part);
        @repeat(step < PER_SQUARE) {
            @repeat(n < PER_SQUARE) {
                let values = right_in_square(step, n);
                let column = part * PER_SQUARE + n;
                @repeat(strip < STRIPS) {
                    outputs[strip][column] = coopMultiplyAdd(weights[strip][step], values, outputs[strip][column]);
                }
            }
        }
    }
    has_outputs = true;
}

fn store_rows(slice: u32, factor: f32) {
    @repeat(part < PANELS) {
        show_outputs(part);
        @unroll(n < 4) {
            let quad = slice * SLICE + part * PANEL_QUADS + my_quad(n);
            store_quad(my_row(), quad, factor * in_panel(my_row(), my_quad(n)));
        }
    }
}
