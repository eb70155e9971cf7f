// What every kernel starts with. A kernel defines `run(job)`, which one workgroup does once for each job.

@if(MATRICES) enable f16, wgpu_cooperative_matrix;
// This is naga's one rule of uniformity, which cannot tell that all threads read the same lengths.
@if(MATRICES) diagnostic(off, derivative_uniformity);

// A long launch is cut into several dispatches.
@argument(first_job: u32)

var<private> thread: u32;
@if(MATRICES) var<private> subgroup: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) index: u32,
    @if(MATRICES) @builtin(subgroup_id) subgroup_index: u32,
) {
    thread = index;
    @if(MATRICES) subgroup = subgroup_index;
    run(params.first_job + group.x);
}

// Takes the lowest digit, in this base, off a number.
fn take_digit(number: ptr<function, u32>, base: u32) -> u32 {
    let digit = *number % base;
    *number /= base;
    return digit;
}

// The index of a shape's `nth` element, last axis fastest. Past the last element, `x` is past the first axis.
fn unravel(nth: u32, shape: vec4u) -> vec4u {
    var rest = nth;
    let w = take_digit(&rest, shape.w);
    let z = take_digit(&rest, shape.z);
    let y = take_digit(&rest, shape.y);
    return vec4u(rest, y, z, w);
}

// The inverse of `unravel`.
fn ravel(index: vec4u, shape: vec4u) -> u32 {
    return ((index.x * shape.y + index.y) * shape.z + index.z) * shape.w + index.w;
}
