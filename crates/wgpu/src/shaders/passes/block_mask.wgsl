// Makes a block mask, which is zeros at first. A workgroup asks the `mask_mod` about `SIDE` queries and `STRIP` keys,
// which lie within one word, and sets the bits of what it finds.

@argument(q_len: u32)
@argument(kv_len: u32)
@buffer(block_mask: atomic<u32>)

const SHARERS = THREADS / SIDE;

fn run(job: u32) {
    var rest = job;
    let first = take_digit(&rest, max((params.kv_len + STRIP - 1u) / STRIP, 1u)) * STRIP;
    let query = take_digit(&rest, max((params.q_len + SIDE - 1u) / SIDE, 1u)) * SIDE + thread / SHARERS;
    let head = take_digit(&rest, params.block_mask.shape.y);
    if query >= max(params.q_len, 1u) {
        return;
    }
    let word = block_of_key(first) / BLOCKS_PER_WORD;
    let keys = select(params.kv_len, 0u, params.q_len == 0u);
    let used = select(block_of_key(keys - 1u) + 1u, 0u, keys == 0u);
    var bits = 0u;
    for (var block = max(used, word * BLOCKS_PER_WORD); block < (word + 1u) * BLOCKS_PER_WORD; block++) {
        bits |= HIDES_SOME << place_in_word(block);
    }

    var at = Place(i32(rest), i32(head), i32(query), 0, 0, 0, 0, 0);
    let terms = row_terms(at);
    for (var key = first + thread % SHARERS; key < min(first + STRIP, keys); key += SHARERS) {
        at.key = i32(key);
        bits |= select(HIDES_SOME, SHOWS_SOME, mask_mod_shows(terms, at)) << place_in_word(block_of_key(key));
    }
    let into = place(params.block_mask, vec4u(rest, head, block_of_query(query), word));
    if (bits & ~atomicLoad(&block_mask_buffer[into])) != 0u {
        atomicOr(&block_mask_buffer[into], bits);
    }
}
