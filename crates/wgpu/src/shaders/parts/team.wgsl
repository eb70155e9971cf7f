// Reducing many lines of elements, each by a team of adjacent threads. Short lines have teams of one.

@argument(team: u32)

var<workgroup> offers: array<vec2u, THREADS>;

fn my_line(job: u32) -> u32 {
    return job * (THREADS / call.team) + thread / call.team;
}

fn my_rank() -> u32 {
    return thread % call.team;
}

// Shows the team this thread's share. All threads of the workgroup must come here.
fn offer(share: vec2u) {
    workgroupBarrier();
    offers[thread] = share;
    workgroupBarrier();
}

fn offer_of(rank: u32) -> vec2u {
    return offers[thread - my_rank() + rank];
}

fn team_sum(share: f32) -> f32 {
    offer(vec2u(bitcast<u32>(share)));
    var total = 0.0;
    for (var rank = 0u; rank < call.team; rank++) {
        total += bitcast<f32>(offer_of(rank).x);
    }
    return total;
}

fn team_max(share: f32) -> f32 {
    offer(vec2u(bitcast<u32>(share)));
    var largest = share;
    for (var rank = 0u; rank < call.team; rank++) {
        largest = max(largest, bitcast<f32>(offer_of(rank).x));
    }
    return largest;
}
