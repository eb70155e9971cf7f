// What the backward pass needs of each row: its log-sum-exp, `dout·out − dlse`, and its term of the sink's gradient.

@argument(sequences: u32)
@input(out)
@input(dout)
@input(lse)
@input(dlse)
@input(sinks)
@input(cu_seqlens_q)
// `[batch, heads, q_len, 3]`.
@output(statistics)

fn run(job: u32) {
    let number = my_line(job);
    let row = unravel(number, vec4u(call.statistics.shape.xyz, 1u));
    let exists = row.x < call.statistics.shape.x;
    var share = 0.0;
    for (var channel = my_rank(); exists && channel < call.out.shape.w; channel += call.team) {
        share += dout_float(row.xzyw + entry(channel)) * out_float(row.xzyw + entry(channel));
    }
    var mean = team_sum(share);
    if !exists || my_rank() > 0u {
        return;
    }
    if has(call.dlse) {
        mean -= dlse_float(entry(number));
    }
    let lse = lse_bits(entry(number));
    set_statistics_bits(row, lse);
    set_statistics(row + entry(1u), mean);
    set_statistics(row + entry(2u), dsink(row, lse, mean));
}

fn dsink(row: vec4u, lse: u32, mean: f32) -> f32 {
    if !has(call.sinks) || lse == MINUS_INFINITY {
        return 0.0;
    }
    // Rows of no sequence are padding, and may hold anything.
    if has(call.cu_seqlens_q) && row.z >= within(cu_seqlens_q_bits(entry(call.sequences)), call.out.shape.y) {
        return 0.0;
    }
    let sink = sinks_bits(entry(row.y));
    return select(-exp(bitcast<f32>(sink) - bitcast<f32>(lse)) * mean, 0.0, sink == MINUS_INFINITY);
}
