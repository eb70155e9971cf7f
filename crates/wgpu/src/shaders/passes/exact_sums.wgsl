// Rounds exact sums to f32.
//
// Such a sum is an integer of `LIMBS` words, the lowest first, that counts the least f32, 2⁻¹⁴⁹. So it does not depend
// on the order of its terms. One more word has a bit for each infinity among them, and both for a NaN.

// `[elements, LIMBS + 1]`.
@input(sums)
@output(total)

fn run(job: u32) {
    let nth = job * THREADS + thread;
    let index = unravel(nth, params.total.shape);
    if index.x >= params.total.shape.x {
        return;
    }
    let is_negative = sums_bits(vec4u(0u, 0u, nth, LIMBS - 1u)) >= sign_bit(F32);
    var carry = u32(is_negative);
    var below = 0u;
    var magnitude = 0.0;
    for (var limb = 0u; limb < LIMBS; limb++) {
        let digit = (sums_bits(vec4u(0u, 0u, nth, limb)) ^ select(0u, 0xFFFFFFFFu, is_negative)) + carry;
        if digit != 0u {
            // In two steps, since the whole power may be too small for an f32.
            let power = 16 * i32(limb) - 74;
            magnitude = ldexp(ldexp(f32(digit) + f32(below) * 0x1p-32f, power), power - 1);
            carry = 0u;
        }
        below = digit;
    }
    let infinities = sums_bits(vec4u(0u, 0u, nth, LIMBS));
    let special = select(select(infinity(F32), MINUS_INFINITY, infinities == 2u), 0x7FFFFFFFu, infinities == 3u);
    set_total_bits(index, select(bitcast<u32>(select(magnitude, -magnitude, is_negative)), special, infinities != 0u));
}
