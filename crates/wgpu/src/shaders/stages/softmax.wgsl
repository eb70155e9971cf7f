// The softmax of each row over the columns in its band, and zeros elsewhere.

@input(scores)
@output(out)

fn run(job: u32) {
    let shape = call.out.shape;
    let row = unravel(my_line(job), vec4u(shape.xyz, 1u));
    let columns = select(0u, shape.w, row.x < shape.x);
    let band = keys_seen(anchor(shape.z, shape.w) + i32(row.z), columns);

    var largest = LOWEST;
    for (var column = band.start + my_rank(); column < band.end; column += call.team) {
        largest = max(largest, scores_float(row + entry(column)));
    }
    let base = team_max(largest);
    var share = 0.0;
    for (var column = band.start + my_rank(); column < band.end; column += call.team) {
        share += exp(scores_float(row + entry(column)) - base);
    }
    let factor = normaliser(team_sum(share));
    for (var column = my_rank(); column < columns; column += call.team) {
        let weight = factor * exp(scores_float(row + entry(column)) - base);
        set_out(row + entry(column), select(0.0, weight, column >= band.start && column < band.end));
    }
}
