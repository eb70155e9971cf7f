// Multiplies each element by a number.

@argument(factor: f32)
@input(values)
@output(out)

fn run(job: u32) {
    let index = unravel(job * THREADS + thread, call.out.shape);
    if index.x < call.out.shape.x {
        set_out(index, call.factor * values_float(index));
    }
}
