//! Breaking one instruction of a kernel's PTX.

use std::collections::HashMap;
use std::path::Path;

/// The high word of every matrix descriptor, on Hopper and on Blackwell: the stride between groups of rows, and the swizzle.
const DESCRIPTORS: [u32; 2] = [0x4000_0040, 0x4000_4040];

pub(crate) struct Mutant {
    /// What was done, to which occurrence of it, in which line of Rust. It outlasts edits elsewhere in the kernel.
    pub name: String,
    /// That line.
    pub statement: String,
    /// How many like it come from that line, up to and with this one.
    pub occurrence: usize,
    /// Whether wrong numbers are enough to expose it. Those of synchronisation must be findings.
    pub is_descriptor: bool,
    line: usize,
    replacement: String,
}

impl Mutant {
    /// The mutated PTX, ending in NUL.
    pub(crate) fn apply(&self, ptx: &str) -> Vec<u8> {
        let lines = ptx.lines().enumerate().map(|(at, line)| if at == self.line { &self.replacement } else { line });
        lines.flat_map(|line| [line, "\n"]).chain(["\0"]).collect::<String>().into_bytes()
    }
}

pub(crate) fn mutants(ptx: &str) -> Vec<Mutant> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let (mut files, mut statement, mut seen, mut mutants) = (Vec::new(), String::new(), HashMap::new(), Vec::new());
    for (line, text) in ptx.lines().enumerate() {
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [".file", _, name] => files.push(std::fs::read_to_string(root.join(name.trim_matches('"'))).unwrap()),
            [".loc", file, line, _] => {
                let [file, line] = [file, line].map(|number| number.parse::<usize>().unwrap() - 1);
                statement = files[file].lines().nth(line).unwrap().trim().into();
            }
            _ => {}
        }
        for (what, replacement) in changes(text.trim()) {
            let occurrence = *seen.entry((what, statement.clone())).and_modify(|count| *count += 1).or_insert(1);
            let name = format!("{what} #{occurrence} in `{statement}`");
            let (statement, is_descriptor) = (statement.clone(), what.starts_with("descriptor"));
            mutants.push(Mutant { name, statement, occurrence, is_descriptor, line, replacement });
        }
    }
    mutants
}

fn changes(instruction: &str) -> Vec<(&'static str, String)> {
    let words: Vec<_> = instruction.split([' ', ',', ';']).filter(|word| !word.is_empty()).collect();
    let Some(opcode) = words.iter().find(|word| !word.starts_with('@')) else { return Vec::new() };
    let removed = |what| (what, String::new());
    // The instruction with its last operand, a number, changed.
    let last = words[words.len() - 1];
    let renumbered = |what, change: fn(u32) -> u32| {
        let (head, _) = instruction.rsplit_once(last).unwrap();
        (what, format!("{head}{};", change(last.parse().unwrap())))
    };
    let is = |prefix| opcode.starts_with(prefix);
    if let Some(high) = DESCRIPTORS.into_iter().find(|high| instruction.contains(&format!("{high:#x}"))) {
        let flipped = |bits: u32| instruction.replace(&format!("{high:#x}"), &format!("{:#x}", high ^ bits));
        let low = words[2].trim_start_matches('{');
        return vec![
            ("descriptor stride", flipped(0x60)),
            ("descriptor swizzle", flipped(3 << 30)),
            ("descriptor address", format!("xor.b32 {low}, {low}, 2; {instruction}")),
            ("descriptor leading offset", format!("and.b32 {low}, {low}, 0xffff; {instruction}")),
        ];
    }
    match () {
        () if is("mbarrier.try_wait") => vec![("no barrier wait", format!("mov.pred {}, 1;", words[1]))],
        () if is("mbarrier.arrive.expect_tx") && last.starts_with('%') => {
            vec![removed("no arrival"), ("half the bytes", format!("shr.u32 {last}, {last}, 1; {instruction}"))]
        }
        () if is("mbarrier.arrive.expect_tx") => {
            vec![removed("no arrival"), renumbered("half the bytes", |bytes| bytes / 2)]
        }
        () if is("mbarrier.arrive") => vec![removed("no arrival")],
        () if is("mbarrier.init") && last != "1" => vec![renumbered("one reader too few", |count| count - 1)],
        () if is("wgmma.wait_group") => {
            vec![removed("no product wait"), renumbered("product wait for less", |n| n + 1)]
        }
        () if is("wgmma.commit_group") || is("tcgen05.commit") => vec![removed("no product commit")],
        () if is("wgmma.fence") => vec![removed("no product fence")],
        () if is("tcgen05.wait") => vec![removed("no transfer wait")],
        () if is("tcgen05.fence::before") => vec![removed("no fence before an arrival")],
        () if is("tcgen05.fence::after") => vec![removed("no fence after a wait")],
        () if is("tcgen05.dealloc") => vec![removed("no deallocation")],
        () if is("cp.async.bulk.wait_group") => vec![removed("no store wait")],
        () if is("cp.async.bulk.commit_group") => vec![removed("no store commit")],
        () if is("cp.async.wait_group") => vec![removed("no fetch wait"), renumbered("fetch wait for less", |n| n + 1)],
        () if is("cp.async.commit_group") => vec![removed("no fetch commit")],
        () if is("barrier.cluster.arrive") => vec![removed("no cluster arrival")],
        () if is("barrier.cluster.wait") => vec![removed("no cluster wait")],
        () if is("ld.acquire") => vec![("no acquire", instruction.replace(".acquire", ".relaxed"))],
        () if is("red.release") => {
            vec![removed("no signal"), ("no release", instruction.replace(".release", ".relaxed"))]
        }
        () if is("fence") => vec![removed("no fence")],
        () if is("bar.sync") => vec![removed("no named wait")],
        () if is("bar.arrive") => vec![removed("no named arrival")],
        () if is("bar.warp.sync") => vec![removed("no warp barrier")],
        () => Vec::new(),
    }
}
