// Writing O, dQ, dK or dV. A workgroup has one slice of `64 · SPAN` channels, so a wider result takes several.

@argument(slices: u32)
// Of `DTYPE`, or f32 at two of these for each quad. Each round after the first adds to it.
@buffer(out: vec2u)

const SLICE = 16u * SPAN;

// Notes where one of the result's rows goes.
fn locate_result(row: u32, index: vec4u, exists: bool) {
    places[OUT * KEYS + row] = select(NOWHERE, place(params.out, index), exists);
}

fn store_quad(row: u32, quad: u32, values: vec4f) {
    let start = places[OUT * KEYS + row];
    if start == NOWHERE || quad >= params.out.shape.w {
        return;
    }
    @if(HALVES) if params.out.dtype != F32 {
        let halves = narrow_four(DTYPE, values);
        out_buffer[start + quad] = halves.xz | (halves.yw << vec2u(16u));
        return;
    }
    let at = 2u * (start + quad);
    var total = values;
    if params.round > 0u {
        total += earlier_share(row) * bitcast<vec4f>(vec4u(out_buffer[at], out_buffer[at + 1u]));
    }
    out_buffer[at] = bitcast<vec2u>(total.xy);
    out_buffer[at + 1u] = bitcast<vec2u>(total.zw);
}
