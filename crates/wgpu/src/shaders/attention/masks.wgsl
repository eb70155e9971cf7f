// Which keys of a tile the mask, the `mask_mod` and the block mask show. That is known before its product is computed.

@if(BLOCKS) @input(block_mask)

// A bit for each of this thread's keys in the tile that `skips_tile` was last asked about.
var<private> shown_keys: u32;

// Whether no row sees any key of the tile that starts at this slot. All threads must come here.
fn skips_tile(query: Query, first: u32) -> bool {
    @if(GENERAL) if !has(params.mask) {
        shown_keys = 0xFFFFFFFFu;
        return false;
    }
    shown_keys = keys_shown(query, first);
    return !in_any_thread(shown_keys != 0u);
}

fn keys_shown(query: Query, first: u32) -> u32 {
    let start = max(first, query.band.start);
    let end = min(first + KEYS, query.band.end);
    if start >= end {
        return 0u;
    }
    // No block is narrower than a tile, so a row of the tile lies in at most two.
    @if(BLOCKS) let columns = vec2u(block_of_key(start - query.first_key), block_of_key(end - 1u - query.first_key));
    @if(BLOCKS) let blocks = vec2u(block_at(query, columns.x), block_at(query, columns.y));
    @if(BLOCKS) if ((blocks.x | blocks.y) & SHOWS_SOME) == 0u {
        return 0u;
    }

    var shown = 0u;
    for (var nth = 0u; nth < OWN; nth++) {
        let slots = my_slots(first, nth);
        var is_shown = is_in_band(query, slots);
        var is_asked = is_shown;
        @if(BLOCKS) @unroll(n < 4) {
            let block = select(blocks.y, blocks.x, block_of_key(slots[n] - query.first_key) == columns.x);
            is_shown[n] &= (block & SHOWS_SOME) != 0u;
            is_asked[n] = is_shown[n] & ((block & HIDES_SOME) != 0u);
        }
        if any(is_asked) {
            @unroll(n < 4) {
                is_shown[n] &= mask_mod_shows(query.terms, place_of(query, slots[n])) | !is_asked[n];
            }
        }
        if any(is_shown) {
            @unroll(n < 4) {
                is_shown[n] &= mask_shows(query.terms, place_of(query, slots[n]));
            }
        }
        shown |= pack_quad(is_shown, nth);
    }
    return shown;
}

// The two bits of a block in the query's row of blocks.
@if(BLOCKS) fn block_at(query: Query, column: u32) -> u32 {
    let row = block_of_query(u32(query.at.query));
    let index = vec4u(u32(query.at.sequence), u32(query.at.head), row, column / BLOCKS_PER_WORD);
    return block_mask_bits(min(index, params.block_mask.shape - 1u)) >> place_in_word(column);
}
