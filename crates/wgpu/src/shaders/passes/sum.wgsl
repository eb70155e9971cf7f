// Sums `terms` along the axes on which `total` has size 1, always in the same order. With no terms it writes zeros.

@input(terms)
@output(total)

fn run(job: u32) {
    let index = unravel(my_line(job), call.total.shape);
    let exists = index.x < call.total.shape.x;
    let summed = select(vec4u(1u), call.terms.shape, call.total.shape == vec4u(1u));
    let count = select(0u, summed.x * summed.y * summed.z * summed.w, exists && has(call.terms));
    var share = 0.0;
    for (var nth = my_rank(); nth < count; nth += call.team) {
        share += terms_float(index + unravel(nth, summed));
    }
    let total = team_sum(share);
    if exists && my_rank() == 0u {
        set_total(index, total);
    }
}
