// Asking all threads of a workgroup, which must all come here.

// A thread that agrees writes the vote's number. Votes take these in turn, so none is written while it is still read.
var<workgroup> ballots: array<atomic<u32>, 2>;
var<private> votes: u32;

fn in_any_thread(holds: bool) -> bool {
    if votes == 0u {
        if thread < 2u {
            atomicStore(&ballots[thread], 0u);
        }
        workgroupBarrier();
    }
    votes++;
    if holds {
        atomicStore(&ballots[votes % 2u], votes);
    }
    workgroupBarrier();
    return atomicLoad(&ballots[votes % 2u]) == votes;
}
