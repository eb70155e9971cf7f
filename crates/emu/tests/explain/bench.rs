//! Writes and launches a kernel of one block. Its buffers are all zeros, since values must not matter.

use std::fmt::Write;

use heedful_emu::{Arch, Device, Element, Finding, Holder, Kind, Launch, Layout, Report, Severity};

pub(crate) struct Bench {
    device: Device,
    threads: usize,
    body: String,
}

impl Bench {
    pub(crate) fn new(threads: usize) -> Self {
        let mut device = Device::new(Arch::Sm90a);
        device.options.explain = true;
        Self { device, threads, body: String::new() }
    }

    pub(crate) fn buffer(&mut self, name: &str, bytes: usize) -> u64 {
        let address = self.device.memory.allocate(bytes as u64, name).unwrap();
        self.device.memory.fill(address, &[0], bytes as u64).unwrap();
        address
    }

    pub(crate) fn declare(&mut self, buffer: u64, element: Element, shape: [u64; 2]) {
        self.device.memory.declare(buffer, element, &shape);
    }

    pub(crate) fn add(&mut self, ptx: &str) {
        writeln!(self.body, "{ptx}").unwrap();
    }

    fn table(&mut self, entries: impl Iterator<Item = u64>) -> u64 {
        let bytes: Vec<_> = entries.flat_map(u64::to_le_bytes).collect();
        let address = self.buffer("table", bytes.len());
        self.device.memory.write(address, &bytes).unwrap();
        address
    }

    /// Gives each thread a number of its own in `%at`.
    pub(crate) fn choose(&mut self, number: impl Fn(usize) -> u64) {
        let table = self.table((0..self.threads).map(number));
        self.add(&format!("mad.wide.u32 %at, %id, 8, {table};\nld.global.u64 %at, [%at];"));
    }

    /// Copies elements of `width` bytes, each from a global address to a byte of `shared`.
    pub(crate) fn stage(&mut self, width: usize, moves: &[(u64, usize)]) {
        let table = self.table(moves.iter().flat_map(|&(from, to)| [from, to as u64]));
        let (bits, end, step) = (8 * width, table + 16 * moves.len() as u64, 16 * self.threads);
        self.add(&format!(
            "{{
            mad.wide.u32 %entry, %id, 16, {table};
            next:
            setp.ge.u64 %p, %entry, {end};
            @%p bra done;
            ld.global.v2.u64 {{%from, %at}}, [%entry];
            ld.global.b{bits} %wide, [%from];
            add.u64 %at, %at, %shared;
            st.shared.b{bits} [%at], %wide;
            add.u64 %entry, %entry, {step};
            bra next;
            done:
            fence.proxy.async;
            bar.sync 0;
            }}"
        ));
    }

    /// Stages `shape` 16-bit elements of a new buffer whose rows are 256 long, each at its byte of `shared`.
    pub(crate) fn stage_matrix(
        &mut self,
        name: &str,
        [rows, columns]: [usize; 2],
        byte: impl Fn(usize, usize) -> usize,
    ) {
        let buffer = self.buffer(name, 512 * rows);
        let cells = (0..rows).flat_map(|r| (0..columns).map(move |c| (r, c)));
        self.stage(2, &cells.map(|(r, c)| (buffer + (512 * r + 2 * c) as u64, byte(r, c))).collect::<Vec<_>>());
    }

    pub(crate) fn run(mut self) -> Outcome {
        let ptx = format!(
            ".version 8.3\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];
            .entry test() {{
            .reg .pred %p; .reg .b16 %h<8>; .reg .b32 %id, %a<4>, %b<4>, %f<32>;
            .reg .b64 %at, %from, %entry, %wide, %shared, %left, %right;
            mov.u32 %id, %tid.x;
            mov.u64 %shared, shared;
            {}}}",
            self.body
        );
        let kernel = self.device.load("test.ptx", &ptx).unwrap().kernel("test").unwrap();
        let launch = Launch { shared_bytes: 200 << 10, ..Launch::new([1; 3], [self.threads as u32, 1, 1], Vec::new()) };
        Outcome(self.device.launch(&kernel, &launch).unwrap())
    }
}

pub(crate) struct Outcome(pub Report);

impl Outcome {
    pub(crate) fn text(&self) -> String {
        let findings = self.0.findings.iter().map(|finding| finding.render(false));
        self.0.layouts.iter().map(Layout::render).chain(findings).collect::<Vec<_>>().join("\n")
    }

    pub(crate) fn layouts(&self, holder: Holder) -> Vec<&Layout> {
        self.0.layouts.iter().filter(|layout| layout.holder == holder).collect()
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.text().contains(words), "`{words}` is not in:\n{}", self.text());
        self
    }

    #[track_caller]
    pub(crate) fn finds_nothing(self) -> Self {
        assert!(self.0.findings.is_empty(), "{}", self.text());
        self
    }

    #[track_caller]
    fn only_finding(&self, severity: Severity) -> &Finding {
        let [finding] = &self.0.findings[..] else { panic!("not one finding:\n{}", self.text()) };
        assert_eq!((finding.kind, finding.severity), (Kind::Layout, severity), "{}", self.text());
        finding
    }

    #[track_caller]
    pub(crate) fn only_warns(self) -> Self {
        self.only_finding(Severity::Warning);
        self
    }

    /// Asserts that there is one error, between a product and the instruction `culprit`.
    #[track_caller]
    pub(crate) fn blames(self, culprit: &str, message: &str) -> Self {
        let finding = self.only_finding(Severity::Error);
        let is_at = |site: usize, words: &str| finding.sites[site].ptx.text.contains(words);
        assert!(finding.message.contains(message) && is_at(0, "mma") && is_at(1, culprit), "{}", self.text());
        self
    }
}
