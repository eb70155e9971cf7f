// Reading the operands of the products. Everything moves as quads: four adjacent elements.

@if(HALVES) alias Quad = vec2u;
@if(!HALVES) alias Quad = vec4u;

// A quad of FP8 is one word.
@if(FP8_QUERIES) @buffer(q: u32)
@if(!FP8_QUERIES) @buffer(q: Quad)
@if(BYTES) @buffer(k: u32)
@if(BYTES) @buffer(v: u32)
@if(!BYTES) @buffer(k: Quad)
@if(!BYTES) @buffer(v: Quad)
@if(BACKWARD) @buffer(dout: Quad)

const Q = 0u;
const K = 1u;
const V = 2u;
const DOUT = 3u;
const OUT = 4u;

// For each of those tensors, where each row in hand starts. One that is `NOWHERE` reads as zeros.
var<workgroup> places: array<u32, 5u * KEYS>;
const NOWHERE = 0xFFFFFFFFu;

// Notes where a tile's rows lie. Nobody may be reading the last ones.
fn locate_rows(tile: Tile) {
    if thread < KEYS {
        let index = row_index(tile, thread);
        let exists = thread < count_of(tile.span);
        places[Q * KEYS + thread] = select(NOWHERE, place(params.q, index), exists);
        @if(BACKWARD) places[DOUT * KEYS + thread] = select(NOWHERE, place(params.dout, index), exists);
    }
}

// Likewise, for the slots from `first` that are among `wanted`.
fn locate_keys(tile: Tile, first: u32, wanted: Span) {
    // Other threads may still be reading the last tile's slots.
    @if(LISTS) workgroupBarrier();
    if thread < KEYS {
        var slot = select(NOWHERE, first + thread, first + thread - wanted.start < count_of(wanted));
        @if(LISTS) if slot != NOWHERE {
            slot = listed_slot(tile, slot);
        }
        @if(LISTS) listed_slots[thread] = slot;
        var found = vec2u(NOWHERE);
        if slot != NOWHERE {
            var index = slot_index(tile, slot);
            @if(RECORDS) places[ROW_IN_PAGE * KEYS + thread] = index.y;
            @if(RECORDS) index.y = 0u;
            found = select(found, vec2u(place(params.k, index), place(params.v, index)), index.x < params.k.shape.x);
        }
        places[K * KEYS + thread] = found.x;
        places[V * KEYS + thread] = found.y;
    }
}

fn quads_in(operand: u32) -> u32 {
    @if(RECORDS) return select(params.q.shape.w, RECORD_VALUE_QUADS, operand == V);
    @if(!RECORDS) return select(params.v.shape.w, params.k.shape.w, operand == Q || operand == K);
}

// It has no branch, so that a thread's loads are all in flight at once.
fn fetch(operand: u32, row: u32, quad: u32) -> Quad {
    @if(RECORDS) if operand != Q {
        return fetch_of_record(operand, row, quad);
    }
    let start = places[operand * KEYS + row];
    let exists = (start != NOWHERE) & (quad < quads_in(operand));
    let at = select(0u, start + quad, exists);
    var bits: Quad;
    switch operand {
        case Q: { bits = Quad(q_buffer[at]); }
        case K: { bits = Quad(k_buffer[at]); }
        @if(BACKWARD) case DOUT: { bits = dout_buffer[at]; }
        default: { bits = Quad(v_buffer[at]); }
    }
    return select(Quad(), bits, exists);
}

fn widen_quad(operand: u32, bits: Quad) -> vec4f {
    @if(FP8) if FP8_QUERIES || operand != Q {
        return widen_fp8_quad(params.k.dtype, bits.x);
    }
    @if(!HALVES) return bitcast<vec4f>(bits);
    @if(HALVES) if DTYPE == F16 {
        return vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y));
    }
    @if(HALVES) return bitcast<vec4f>((bits.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u));
}

// `sum + columns * factors`, as 16 fused operations.
fn add_product(sum: vec4f, columns: mat4x4f, factors: vec4f) -> vec4f {
    let partial = fma(columns[1], factors.yyyy, fma(columns[0], factors.xxxx, sum));
    return fma(columns[3], factors.wwww, fma(columns[2], factors.zzzz, partial));
}
