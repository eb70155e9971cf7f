// The bits of a block mask: see `heedful_core::Block`.

// The logarithms of a block's sides.
@argument(block_queries_log2: u32)
@argument(block_keys_log2: u32)

const BLOCKS_PER_WORD = 16u;
const SHOWS_SOME = 1u;
const HIDES_SOME = 2u;

fn block_of_query(query: u32) -> u32 {
    return query >> params.block_queries_log2;
}

fn block_of_key(key: u32) -> u32 {
    return key >> params.block_keys_log2;
}

fn place_in_word(block: u32) -> u32 {
    return 2u * (block % BLOCKS_PER_WORD);
}
