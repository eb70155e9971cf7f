// Sums `terms` along the axes on which `total` has size 1, always in the same order. With no terms it writes zeros.

@argument(start: u32)
@argument(end: u32)
@input(terms)
@output(total)

fn run(job: u32) {
    let index = unravel(my_line(job), call.total.shape);
    let exists = index.x < call.total.shape.x;
    let summed = select(vec4u(1u), call.terms.shape, call.total.shape == vec4u(1u));
    var share = 0.0;
    for (var nth = call.start + my_rank(); exists && nth < call.end; nth += call.team) {
        share += terms_float(index + unravel(nth, summed));
    }
    var total = team_sum(share);
    if exists && my_rank() == 0u {
        if call.start > 0u {
            total += bitcast<f32>(written_total_bits(index));
        }
        set_total(index, total);
    }
}
