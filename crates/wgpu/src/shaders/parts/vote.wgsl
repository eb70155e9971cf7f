// Asking all threads of a workgroup, which must all come here.

var<workgroup> votes: atomic<u32>;

fn in_any_thread(holds: bool) -> bool {
    workgroupBarrier();
    if thread == 0u {
        atomicStore(&votes, 0u);
    }
    workgroupBarrier();
    if holds {
        atomicStore(&votes, 1u);
    }
    workgroupBarrier();
    return atomicLoad(&votes) != 0u;
}
