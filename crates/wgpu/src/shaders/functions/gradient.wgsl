// What `@gradient(NAME)` stands for: adding terms to the gradient of the input `NAME`, from many threads.

// Zeros at first. It is either f32, which is summed in any order, or one exact sum for each element, in order.
@buffer(dNAME: atomic<u32>)

// A thread's terms often go to one element after another, so it sums those first.
var<private> dNAME_index: vec4u;
var<private> dNAME_sum: f32;

fn add_to_dNAME(indices: vec4i, term: f32) {
    // The f32 of a bias may have an element for each score.
    let shape = select(params.NAME.shape, params.dNAME.shape, params.dNAME.dtype == F32);
    var index: vec4u;
    @unroll(axis < 4) {
        index[axis] = resolve(indices[axis], shape[axis]);
    }
    if any(index != dNAME_index) {
        flush_dNAME();
        dNAME_index = index;
    }
    dNAME_sum += term;
}

fn flush_dNAME() {
    let bits = bits_of(dNAME_sum);
    dNAME_sum = 0.0;
    if (bits & MAGNITUDE) == 0u {
        return;
    }
    if params.dNAME.dtype == F32 {
        add_float_to_dNAME(place(params.dNAME, dNAME_index), bitcast<f32>(bits));
    } else {
        add_exactly_to_dNAME(place(params.dNAME, vec4u(0u, 0u, ravel(dNAME_index, params.NAME.shape), 0u)), bits);
    }
}

// WGSL has no atomic sum of floats. The first guess is right wherever the term is alone.
fn add_float_to_dNAME(at: u32, term: f32) {
    var guess = 0u;
    loop {
        let swap = atomicCompareExchangeWeak(&dNAME_buffer[at], guess, bitcast<u32>(bitcast<f32>(guess) + term));
        if swap.exchanged {
            return;
        }
        guess = swap.old_value;
    }
}

// As `passes/exact_sums.wgsl` describes. The thread whose addition wraps a limb hands the carry on.
fn add_exactly_to_dNAME(first: u32, bits: u32) {
    let is_negative = bits > MAGNITUDE;
    let exponent = (bits & MAGNITUDE) >> 23u;
    if exponent == 0xFFu {
        atomicOr(&dNAME_buffer[first + LIMBS], select(1u << u32(is_negative), 3u, (bits & FRACTION) != 0u));
        return;
    }
    let significand = (bits & FRACTION) | select(LEADING_ONE, 0u, exponent == 0u);
    let shift = max(exponent, 1u) - 1u;
    var digits = vec2u(significand << (shift % 32u), (significand >> 1u) >> (31u - shift % 32u));
    for (var limb = shift / 32u; limb < LIMBS && any(digits != vec2u()); limb++) {
        let before = atomicAdd(&dNAME_buffer[first + limb], select(digits.x, 0u - digits.x, is_negative));
        digits = vec2u(digits.y + u32(select(~before, before, is_negative) < digits.x), 0u);
    }
}
