//! `tcgen05.mma` in each of its forms against a plain product, and `tcgen05.cp` in each of its shapes.
//!
//! Operands are laid out here by the specification's table of canonical layouts, which shares no code with the emulator.

use heedful_emu::{Arch, Device, Kind, Launch, Report};

const SHARED_BYTES: usize = 0x8000;
const COLUMNS: usize = 128;
/// Where B starts in shared memory, and where A and the scales of A and B start in tensor memory.
const B_START: usize = 0x4000;
const A_COLUMN: usize = 64;
const SCALE_COLUMNS: [usize; 2] = [80, 96];
const LEADING_BYTES: usize = 0x1000;

/// Fills both memories, lets thread 0 execute `INSTRUCTION`, and writes tensor memory back.
const KERNEL: &str = "
.version 8.8
.target sm_100a
.address_size 64
.shared .align 1024 .b8 tiles[32768];
.shared .align 8 .b64 done;
.shared .b32 allocation;
.entry test(.param .u64 shared, .param .u64 cells) {
    .reg .pred %p, %first;
    .reg .b32 %id, %i, %r<4>, %to, %base, %mine, %tiles;
    .reg .b64 %shared, %cells, %at, %a, %b;
    ld.param.u64 %shared, [shared];
    ld.param.u64 %cells, [cells];
    mov.u32 %id, %tid.x;
    mov.u32 %tiles, tiles;
    setp.eq.u32 %first, %id, 0;
    setp.lt.u32 %p, %id, 32;
    @%p tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [allocation], 128;
    @%first mbarrier.init.shared.b64 [done], 1;
    mov.u32 %i, %id;
fill_shared:
    mad.wide.u32 %at, %i, 16, %shared;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%at];
    mad.lo.u32 %to, %i, 16, %tiles;
    st.shared.v4.b32 [%to], {%r0, %r1, %r2, %r3};
    add.u32 %i, %i, 128;
    setp.lt.u32 %p, %i, 2048;
    @%p bra fill_shared;
    fence.proxy.async;
    bar.sync 0;
    ld.shared.b32 %base, [allocation];
    and.b32 %mine, %id, 96;
    mad.lo.u32 %mine, %mine, 65536, %base;
    mad.wide.u32 %cells, %id, 512, %cells;
    mov.u32 %i, 0;
fill_cells:
    mad.wide.u32 %at, %i, 4, %cells;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%at];
    add.u32 %to, %mine, %i;
    tcgen05.st.sync.aligned.32x32b.x4.b32 [%to], {%r0, %r1, %r2, %r3};
    add.u32 %i, %i, 4;
    setp.lt.u32 %p, %i, 128;
    @%p bra fill_cells;
    tcgen05.wait::st.sync.aligned;
    tcgen05.fence::before_thread_sync;
    bar.sync 0;
    tcgen05.fence::after_thread_sync;
    shr.u32 %tiles, %tiles, 4;
    cvt.u64.u32 %at, %tiles;
    add.u64 %a, %at, A_DESCRIPTOR;
    add.u64 %b, %at, B_DESCRIPTOR;
    @%first INSTRUCTION;
    @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [done];
wait:
    mbarrier.try_wait.parity.shared.b64 %p, [done], 0;
    @!%p bra wait;
    tcgen05.fence::after_thread_sync;
    mov.u32 %i, 0;
drain:
    add.u32 %to, %mine, %i;
    tcgen05.ld.sync.aligned.32x32b.x4.b32 {%r0, %r1, %r2, %r3}, [%to];
    tcgen05.wait::ld.sync.aligned;
    mad.wide.u32 %at, %i, 4, %cells;
    st.global.v4.b32 [%at], {%r0, %r1, %r2, %r3};
    add.u32 %i, %i, 4;
    setp.lt.u32 %p, %i, 128;
    @%p bra drain;
    bar.sync 0;
    setp.lt.u32 %p, %id, 32;
    @%p tcgen05.dealloc.cta_group::1.sync.aligned.b32 %base, 128;
}";

#[derive(Clone)]
struct Memories {
    shared: Vec<u8>,
    cells: Vec<[u32; COLUMNS]>,
}

impl Memories {
    fn zeroed() -> Self {
        Self { shared: vec![0; SHARED_BYTES], cells: vec![[0; COLUMNS]; 128] }
    }

    fn execute(&mut self, instruction: &str, [a, b]: [u64; 2]) -> Report {
        let ptx = (KERNEL.replace("INSTRUCTION", instruction))
            .replace("A_DESCRIPTOR", &format!("{a:#x}"))
            .replace("B_DESCRIPTOR", &format!("{b:#x}"));
        let mut device = Device::new(Arch::Sm100a);
        let kernel = device.load("test.ptx", &ptx).unwrap().kernel("test").unwrap();
        let mut cells: Vec<u8> = self.cells.iter().flatten().flat_map(|cell| cell.to_le_bytes()).collect();
        let addresses = [&self.shared, &cells].map(|bytes| {
            let address = device.memory.allocate(bytes.len() as u64, "image").unwrap();
            device.memory.write(address, bytes).unwrap();
            address
        });
        let parameters = kernel.pack(&addresses.map(u64::to_le_bytes)).unwrap();
        let report = device.launch(&kernel, &Launch::new([1; 3], [128, 1, 1], parameters)).unwrap();
        device.memory.read(addresses[1], &mut cells).unwrap();
        let words = cells.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        self.cells.iter_mut().flatten().zip(words).for_each(|(cell, word)| *cell = word);
        report
    }

    /// Asserts that `instruction` makes tensor memory `expected`, with no finding.
    fn check(mut self, instruction: &str, descriptors: [u64; 2], expected: &[[u32; COLUMNS]]) {
        let context = format!("{instruction} with {descriptors:#x?}");
        assert_eq!(self.execute(instruction, descriptors).findings, [], "{context}");
        for (lane, (found, expected)) in self.cells.iter().zip(expected).enumerate() {
            assert_eq!(found, expected, "lane {lane} after {context}");
        }
    }
}

/// An element type, as the codes of 0, 1, 2 and 3.
#[derive(Clone, Copy)]
struct Element {
    kind: &'static str,
    code: u32,
    bits: usize,
    numbers: [u32; 4],
}

const F16: Element = Element { kind: "f16", code: 0, bits: 16, numbers: [0, 0x3c00, 0x4000, 0x4200] };
const BF16: Element = Element { kind: "f16", code: 1, bits: 16, numbers: [0, 0x3f80, 0x4000, 0x4040] };
/// The low 13 bits are dropped.
const TF32: Element = Element { kind: "tf32", code: 2, bits: 32, numbers: [0, 0x3f80_1fff, 0x4000_0000, 0x4040_0000] };
const E4M3: Element = Element { kind: "f8f6f4", code: 0, bits: 8, numbers: [0, 0x38, 0x40, 0x44] };
const E5M2: Element = Element { kind: "f8f6f4", code: 1, bits: 8, numbers: [0, 0x3c, 0x40, 0x42] };
const E2M3: Element = Element { kind: "f8f6f4", code: 3, bits: 6, numbers: [0, 0x08, 0x10, 0x14] };
const E3M2: Element = Element { kind: "f8f6f4", code: 4, bits: 6, numbers: [0, 0x0c, 0x10, 0x12] };
const E2M1: Element = Element { kind: "f8f6f4", code: 5, bits: 4, numbers: [0, 2, 4, 5] };
const U8: Element = Element { kind: "i8", code: 0, bits: 8, numbers: [0, 1, 2, 3] };
const MXF4: Element = Element { kind: "mxf4nvf4", code: 1, ..E2M1 };

impl Element {
    /// The bits from one element to the next, on average.
    fn pitch(self) -> usize {
        if self.kind == MXF4.kind { 4 } else { self.bits.max(8) }
    }
}

/// Small numbers with no pattern that a wrong layout would keep.
fn number(matrix: usize, line: usize, k: usize) -> usize {
    let mixed = ((matrix << 16 | line << 8 | k) as u32 + 1).wrapping_mul(0x9e37_79b9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 30) as usize
}

#[derive(Clone, Copy)]
struct Layout {
    /// The descriptor's code.
    swizzle: u64,
    is_transposed: bool,
}

const PLAIN: Layout = Layout { swizzle: 0, is_transposed: false };

impl Layout {
    /// The 16-byte pieces of a row, and the rows of an atom.
    fn atom(self) -> (usize, usize) {
        ([1, 8, 8, 0, 4, 0, 2][self.swizzle as usize], if self.swizzle == 1 { 4 } else { 8 })
    }

    fn stride_bytes(self) -> usize {
        16 * self.atom().0 * self.atom().1
    }

    fn descriptor(self, start: usize) -> u64 {
        (start >> 4 | LEADING_BYTES >> 4 << 16 | self.stride_bytes() >> 4 << 32 | 1 << 46) as u64 | self.swizzle << 61
    }

    /// Of the piece that is number `piece` of `row`. Rows run along K, unless it is transposed.
    fn piece(self, row: usize, piece: usize) -> usize {
        let ((pieces, rows), stride) = (self.atom(), self.stride_bytes());
        let permuted =
            if self.swizzle == 1 { (piece % 8) ^ (row % 4 * 2) } else { (piece % pieces) ^ (row % 8 * pieces / 8) };
        let (down, across) =
            if self.is_transposed && self.swizzle == 0 { (LEADING_BYTES, stride) } else { (stride, LEADING_BYTES) };
        row / rows * down + piece / pieces * across + (row % rows * pieces + permuted) * 16
    }
}

#[derive(Clone, Copy)]
struct Product {
    elements: [Element; 2],
    /// None is an A in tensor memory.
    a: Option<Layout>,
    b: Layout,
    m: usize,
    n: usize,
    first_lane: usize,
    is_stationary: bool,
}

const USUAL: Product =
    Product { elements: [F16; 2], a: Some(PLAIN), b: PLAIN, m: 128, n: 32, first_lane: 0, is_stationary: false };

impl Product {
    fn depth(self) -> usize {
        256 / self.elements[0].pitch()
    }

    /// Of the accumulator's element.
    fn cell(self, row: usize, column: usize) -> (usize, usize) {
        let width = self.n * self.m / 128;
        match self.is_stationary {
            true => (column / width * self.m + row, column % width),
            false => (row / (self.m / 4) * 32 + row % (self.m / 4) + self.first_lane, column),
        }
    }

    fn operands(self) -> Memories {
        let mut memories = Memories::zeroed();
        for (matrix, (layout, lines)) in [(self.a, self.m), (Some(self.b), self.n)].into_iter().enumerate() {
            let (element, per_piece) = (self.elements[matrix], 128 / self.elements[matrix].pitch());
            for (line, k) in (0..lines).flat_map(|line| (0..self.depth()).map(move |k| (line, k))) {
                let bits = element.numbers[number(matrix, line, k)];
                let Some(layout) = layout else {
                    let bit = k * element.pitch() + if element.pitch() == 8 && element.bits == 4 { 2 } else { 0 };
                    memories.cells[self.cell(line, 0).0][A_COLUMN + bit / 32] |= bits << (bit % 32);
                    continue;
                };
                let (row, along) = if layout.is_transposed { (k, line) } else { (line, k) };
                let piece = &mut memories.shared[matrix * B_START + layout.piece(row, along / per_piece)..];
                let piece: &mut [u8; 16] = piece.first_chunk_mut().unwrap();
                *piece = (u128::from_le_bytes(*piece) | u128::from(bits) << (along % per_piece * element.bits))
                    .to_le_bytes();
            }
        }
        memories
    }

    /// The instruction up to its descriptor, in which `bits` are set too.
    fn instruction(self, modifiers: &str, bits: u32) -> String {
        let transposes = [self.a.is_some_and(|a| a.is_transposed), self.b.is_transposed].map(u32::from);
        let shape = (self.n as u32) >> 3 << 17 | (self.m as u32) >> 4 << 24;
        let bits = bits
            | self.elements[0].code << 7
            | self.elements[1].code << 10
            | transposes[0] << 15
            | transposes[1] << 16
            | shape;
        let (lane, ws) = (self.first_lane << 16, if self.is_stationary { ".ws" } else { "" });
        let a = if self.a.is_some() { "%a".into() } else { format!("[%base + {}]", lane + A_COLUMN) };
        format!(
            "tcgen05.mma{ws}.cta_group::1.kind::{}{modifiers} [%base + {lane}], {a}, %b, {bits:#x}",
            self.elements[0].kind
        )
    }

    fn descriptors(self) -> [u64; 2] {
        [self.a.unwrap_or(PLAIN).descriptor(0), self.b.descriptor(B_START)]
    }

    /// The accumulator starts as `old`, and `new` gives a cell from its lane and its exact sum.
    fn check_with(
        self,
        mut memories: Memories,
        instruction: &str,
        old: u32,
        weight: impl Fn(usize, usize, usize) -> usize,
        new: impl Fn(usize, usize) -> u32,
    ) {
        memories.cells.iter_mut().for_each(|lane| lane[..A_COLUMN].fill(old));
        let mut expected = memories.cells.clone();
        for (row, column) in (0..self.m).flat_map(|row| (0..self.n).map(move |column| (row, column))) {
            let sum =
                (0..self.depth()).map(|k| number(0, row, k) * number(1, column, k) * weight(row, column, k)).sum();
            let (lane, column) = self.cell(row, column);
            expected[lane][column] = new(lane, sum);
        }
        memories.check(instruction, self.descriptors(), &expected);
    }

    fn check_form(self, bits: u32, operands: &str, old: u32, new: impl Fn(usize, usize) -> u32) {
        self.check_with(self.operands(), &format!("{}, {operands}", self.instruction("", bits)), old, |_, _, _| 1, new);
    }

    fn check(self) {
        match self.elements[0].kind {
            "i8" => self.check_form(2 << 4, "1", 5, |_, sum| sum as u32 + 5),
            _ => self.check_form(F32, "1", 0.5f32.to_bits(), |_, sum| (sum as f32 + 0.5).to_bits()),
        }
    }
}

/// In an instruction descriptor, an accumulator of f32.
const F32: u32 = 1 << 4;

#[test]
fn products_read_each_type_in_each_swizzle_and_order() {
    for elements in [[F16; 2], [BF16; 2], [TF32; 2], [E4M3, E5M2], [U8; 2], [E2M1, E2M3], [E3M2, E2M1]] {
        for (swizzle, is_transposed) in [0, 1, 2, 4, 6].into_iter().flat_map(|code| [(code, false), (code, true)]) {
            let bits = elements[0].bits;
            if (swizzle == 1) == (is_transposed && bits == 32) && (!is_transposed || bits >= 8) {
                let layout = Layout { swizzle, is_transposed };
                Product { elements, a: Some(layout), b: layout, m: if is_transposed { 64 } else { 128 }, ..USUAL }
                    .check();
            }
        }
        Product { elements, a: None, ..USUAL }.check();
    }
}

#[test]
fn fewer_rows_take_half_of_each_quarter_or_are_cut_along_n() {
    for (a, first_lane) in [(Some(PLAIN), 16), (None, 0), (None, 16)] {
        Product { m: 64, n: 8, a, first_lane, ..USUAL }.check();
    }
    for m in [32, 64, 128] {
        Product { m, n: 64, is_stationary: true, ..USUAL }.check();
    }
}

#[test]
fn the_accumulator_is_dropped_halved_masked_narrowed_or_saturated() {
    let (eight, single) = (8f32.to_bits(), |sum: usize| sum as f32);
    USUAL.check_form(F32, "0", eight, |_, sum| single(sum).to_bits());
    USUAL.check_form(F32, "1, 2", eight, |_, sum| (single(sum) + 2.0).to_bits());
    USUAL.check_form(F32 | 1 << 13, "1", eight, |_, sum| (8.0 - single(sum)).to_bits());
    USUAL.check_form(F32 | 3 << 13, "1", eight, |_, sum| (8.0 + single(sum)).to_bits());
    let masked = |lane, sum| if [1, 32, 127].contains(&lane) { eight } else { single(sum).to_bits() };
    USUAL.check_form(F32, "{2, 1, 0, 0x80000000}, 0", eight, masked);
    USUAL.check_form(0, "1", 0xffff_3c00, |_, sum| half::f16::from_f32(single(sum) + 1.0).to_bits().into());
    let (integers, high) = (Product { elements: [U8; 2], ..USUAL }, i32::MAX - 70);
    integers.check_form(2 << 4, "1", high as u32, |_, sum| high.wrapping_add(sum as i32) as u32);
    integers.check_form(2 << 4 | 1 << 3, "1", high as u32, |_, sum| high.saturating_add(sum as i32) as u32);
}

#[test]
fn scales_multiply_their_blocks() {
    let power = |matrix: usize, line, block| number(2 + matrix, line, block) % 2;
    let mxf8 = [Element { kind: "mxf8f6f4", ..E4M3 }, E2M1];
    // The modifier, the scales of a line, the byte of the first, and the codes of 1 and 2.
    for (elements, size, count, first, codes) in [
        (mxf8, "block32", 1, 3, [127, 128]),
        ([MXF4; 2], "block32", 2, 2, [127, 128]),
        ([MXF4; 2], "block16", 4, 0, [0x38, 0x40]),
    ] {
        let product = Product { elements, n: 64, ..USUAL };
        let mut memories = product.operands();
        for (lane, cells) in memories.cells.iter_mut().enumerate() {
            for (matrix, column, block) in (0..8 * count).map(|index| (index % 2, index / 2 % 4, index / 8)) {
                cells[SCALE_COLUMNS[matrix] + column] |=
                    codes[power(matrix, column * 32 + lane % 32, block)] << (8 * (first + block));
            }
        }
        let bits = u32::from(count < 4) << 23 | (first << 4 | first << 29) as u32;
        let ([of_a, of_b], block) = (SCALE_COLUMNS, product.depth() / count);
        let instruction = product.instruction(&format!(".block_scale.{size}"), bits)
            + &format!(", [%base + {of_a}], [%base + {of_b}], 0");
        let weight = |row, column, k| 1 << (power(0, row, k / block) + power(1, column, k / block));
        product.check_with(memories.clone(), &instruction, 0, weight, |_, sum| (sum as f32).to_bits());

        memories.cells[70][of_b] = 0;
        assert_eq!(memories.execute(&instruction, product.descriptors()).findings[0].kind, Kind::Layout);
    }
}

#[test]
fn copies_spread_rows_over_lanes() {
    let mut memories = Memories::zeroed();
    let layout = Layout { swizzle: 2, is_transposed: false };
    for (row, word) in (0..128).flat_map(|row| (0..8).map(move |word| (row, word))) {
        memories.shared[layout.piece(row, word / 4) + word % 4 * 4..][..2]
            .copy_from_slice(&[word as u8 + 1, row as u8]);
    }
    // The columns, the lanes that each quarter fills, and its first row.
    for (shape, columns, lanes, rows) in [
        ("128x256b", 8, 32, [0, 32, 64, 96]),
        ("128x128b", 4, 32, [0, 32, 64, 96]),
        ("64x128b.warpx2::02_13", 4, 32, [0, 32, 0, 32]),
        ("64x128b.warpx2::01_23", 4, 32, [0, 0, 32, 32]),
        ("32x128b.warpx4", 4, 32, [0; 4]),
        ("4x256b", 8, 1, [0, 1, 2, 3]),
    ] {
        let cell = |lane: usize, column| {
            u32::from(lane % 32 < lanes && column < columns)
                * ((rows[lane / 32] + lane % 32) << 8 | (column + 1)) as u32
        };
        let expected: Vec<_> = (0..128).map(|lane| std::array::from_fn(|column| cell(lane, column))).collect();
        memories.clone().check(
            &format!("tcgen05.cp.cta_group::1.{shape} [%base], %a"),
            [layout.descriptor(0), 0],
            &expected,
        );
    }
    for (element, format) in [(E2M1, "b4x16_p64"), (E3M2, "b6x16_p32")] {
        let product = Product { elements: [element; 2], ..USUAL };
        let instruction = format!("tcgen05.cp.cta_group::1.128x256b.b8x16.{format} [%base + {A_COLUMN}], %a");
        product.operands().check(&instruction, product.descriptors(), &Product { a: None, ..product }.operands().cells);
    }
}

#[test]
fn a_shift_moves_eight_columns_within_each_quarter() {
    let mut memories = Memories::zeroed();
    (0..).zip(&mut memories.cells).for_each(|(lane, cells)| cells.fill(lane));
    let mut expected = memories.cells.clone();
    expected
        .iter_mut()
        .filter(|cells| cells[0] % 32 < 31)
        .for_each(|cells| cells[8..16].iter_mut().for_each(|cell| *cell += 1));
    memories.check("tcgen05.shift.cta_group::1.down [%base + 8]", [0; 2], &expected);
}

#[test]
fn a_bad_descriptor_or_address_is_named() {
    let [a, b] = USUAL.descriptors();
    let (transposed, short) = (Layout { swizzle: 2, is_transposed: true }, Product { m: 64, a: None, ..USUAL });
    let plain = |product: Product, bits| product.instruction("", bits) + ", 0";
    for (instruction, a, kind, words) in [
        ("tcgen05.shift.cta_group::1.down [%base + 0x10000]".into(), a, Kind::Misaligned, "lane 1"),
        (plain(USUAL, F32), a | 3 << 61, Kind::InvalidCall, "no swizzle"),
        (plain(USUAL, F32), a | 1 << 52, Kind::InvalidCall, "bits 52-60"),
        (plain(USUAL, F32), a ^ 1 << 46, Kind::InvalidCall, "bits 46-48"),
        (plain(USUAL, F32), a + 0x2000, Kind::OutOfBounds, "shared memory"),
        (plain(USUAL, F32 | 1 << 2), a, Kind::InvalidCall, "bit 2 must be 0"),
        (plain(USUAL, F32 | 4 << 7), a, Kind::InvalidCall, "no type 4 for A"),
        (plain(Product { elements: [BF16; 2], ..USUAL }, 0), a, Kind::InvalidCall, "no type 0 for D"),
        (plain(Product { m: 32, ..USUAL }, F32), a, Kind::InvalidCall, "M is 32"),
        (plain(Product { n: 0, ..USUAL }, F32), a, Kind::InvalidCall, "N is 0"),
        (plain(Product { n: 136, ..USUAL }, F32), a, Kind::OutOfBounds, "not allocated"),
        (
            plain(Product { elements: [TF32; 2], ..USUAL }, F32 | 1 << 15),
            transposed.descriptor(0),
            Kind::InvalidCall,
            "tf32",
        ),
        (plain(short, F32 | 1 << 15), a, Kind::InvalidCall, "cannot be transposed"),
        (plain(Product { first_lane: 16, ..USUAL }, F32), a, Kind::OutOfBounds, "lane 16"),
        (plain(Product { first_lane: 8, ..short }, F32), a, Kind::Misaligned, "0 or 16"),
        (plain(short, F32).replace("+ 0]", "+ 0x100000]"), a, Kind::InvalidCall, "must share lane 16"),
    ] {
        let finding = Memories::zeroed().execute(&instruction, [a, b]).findings.remove(0);
        assert!(finding.kind == kind && finding.message.contains(words), "{instruction}: {}", finding.render(false));
    }
}
