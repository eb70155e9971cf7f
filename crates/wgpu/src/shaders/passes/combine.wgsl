// Merges results over different keys by their log-sum-exps. The parts follow each other along the batch axis.

@argument(count: u32)
@input(parts)
@input(part_lses)
@output(out)
@output(lse)

fn run(job: u32) {
    let shape = call.out.shape;
    // A result with no channels still has a log-sum-exp.
    let index = unravel(job * THREADS + thread, vec4u(shape.xyz, max(shape.w, 1u)));
    if index.x >= shape.x {
        return;
    }
    let rows = shape.x * shape.y * shape.z;
    let row = (index.x * shape.z + index.z) * shape.y + index.y;

    var base = LOWEST;
    for (var part = 0u; part < call.count; part++) {
        let bits = part_lses_bits(entry(part * rows + row));
        base = select(max(base, bitcast<f32>(bits)), base, bits == MINUS_INFINITY);
    }
    var total = 0.0;
    var sum = 0.0;
    for (var part = 0u; part < call.count; part++) {
        let bits = part_lses_bits(entry(part * rows + row));
        if bits != MINUS_INFINITY {
            let weight = exp(bitcast<f32>(bits) - base);
            total += weight;
            if shape.w > 0u {
                sum += weight * parts_float(index + vec4u(part * shape.x, 0u, 0u, 0u));
            }
        }
    }
    if shape.w > 0u {
        set_out(index, sum * normaliser(total));
    }
    if has(call.lse) && index.w == 0u {
        set_lse_bits(entry(row), log_sum(base, total));
    }
}
