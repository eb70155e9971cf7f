// The lengths after an append.

@output(new_lengths)

fn run(job: u32) {
    let sequence = job * THREADS + thread;
    if sequence >= call.kv_lengths.shape.w {
        return;
    }
    var added = call.length;
    if has(call.cu_seqlens) {
        added = max(packed_start(sequence), packed_start(sequence + 1u)) - packed_start(sequence);
    }
    set_new_lengths_bits(entry(sequence), min(filled_slots(sequence) + added, call.slots));
}
