// What the kernels of the backward pass share: rebuilding a tile's P, and computing its dS.

// `[batch, heads, q_len, 4]`, from `statistics.wgsl`.
@input(statistics)

const DP_TILE = ROWS * PITCH;

// The factor on the result of the earlier rounds.
fn earlier_share(row: u32) -> f32 {
    return 1.0;
}

// Leaves in the first tile P after dropout if `OF_VALUES`, or else dS, taken back to the product.
fn differentiate(query: Query, first: u32, slice: u32) {
    var base = MINUS_INFINITY;
    var normaliser = 0.0;
    var delta = 0.0;
    if query.exists {
        base = statistics_bits(query.index);
        normaliser = statistics_float(query.index + entry(1u));
        delta = statistics_float(query.index + entry(2u));
    }
    workgroupBarrier();
    multiply(Q, K, params.scale, 0u); // S = Q·Kᵀ
    @if(!OF_VALUES) multiply(DOUT, V, 1.0, DP_TILE); // dP = dO·Vᵀ

    for (var n = 0u; n < OWN; n++) {
        let at = my_row() * PITCH + my_quad(n);
        let slots = my_slots(first, n);
        let products = tiles[at];
        let scores = scores_of(query, first, n, products);
        let is_seen = scores.is_seen & vec4(base != MINUS_INFINITY);
        let p = exp(scores.values - bitcast<f32>(base)) * normaliser; // P = exp(S − LSE)
        @if(OF_VALUES) tiles[at] = select(vec4f(), p * gains_of(query, slots), is_seen);
        @if(!OF_VALUES) {
            let ds = p * (gains_of(query, slots) * tiles[DP_TILE + at] - delta); // dS = P ∘ (dP − delta)
            tiles[at] = select(vec4f(), ds * scores.slopes, is_seen);
            @if(PARTIALS) if wants_partials() && slice == 0u {
                for (var nth = 0u; nth < 4u; nth++) {
                    if is_seen[nth] {
                        add_partials(query.terms, place_of(query, slots[nth]), products[nth], ds[nth]);
                    }
                }
            }
        }
    }
}
