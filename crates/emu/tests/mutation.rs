//! No text, however damaged, makes the emulator panic or hang.

#[expect(dead_code, reason = "only whether a case ends matters here, not what it gives")]
mod case;

use std::fs;
use std::num::NonZero;
use std::path::Path;

use heedful_emu::{Arch, Device, Error, Options};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const ODD_WORDS: [&str; 24] = [
    "0",
    "1",
    "3",
    "31",
    "33",
    "255",
    "4096",
    "-1",
    "0x7fffffff",
    "0xffffffffffffffff",
    "_",
    "é",
    "{",
    "}",
    "b8",
    "s16",
    "u64",
    "f64",
    "f16x2",
    "pred",
    "b128",
    "v4",
    "local",
    "%clock",
];

fn corpus() -> Vec<String> {
    let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files")).unwrap();
    let files = folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap());
    let mut texts: Vec<_> = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    texts.sort();
    texts
}

/// Words, and each character between them.
fn tokens(line: &str) -> Vec<&str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"%_".contains(byte) || !byte.is_ascii();
    line.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)).map(|token| str::from_utf8(token).unwrap()).collect()
}

fn mutate(text: &str, edits: &[(u8, Index, Index, Index)]) -> String {
    let code = text.lines().map(|line| line.split("//").next().unwrap_or_default());
    let mut lines: Vec<String> = code.filter(|line| !line.trim().is_empty()).map(String::from).collect();
    for (sort, line, place, other) in edits {
        let (line, whole) = (line.index(lines.len()), lines.concat());
        let mut words = tokens(&lines[line]);
        let at = place.index(words.len());
        // Most edits swap a word for one that starts alike, so that the mutant still loads and gets to run.
        let class = |word: &str| word.chars().next().map(|first| if first.is_ascii_digit() { '0' } else { first });
        let like = (at..words.len()).find(|&at| words[at].len() > 1 || class(words[at]) == Some('0')).unwrap_or(at);
        let mut kin: Vec<_> = tokens(&whole).into_iter().chain(ODD_WORDS).collect();
        kin.retain(|word| class(word) == class(words[like]));
        match sort {
            0 => words[at] = " ",
            1 => words[like] = ODD_WORDS[other.index(ODD_WORDS.len())],
            2 => words = vec![";"],
            3 => words = vec![other.get::<String>(&lines)],
            _ => words[like] = kin[other.index(kin.len())],
        }
        lines[line] = words.concat();
    }
    lines.join("\n")
}

#[test]
fn mutants_of_the_test_files_end_with_a_report_or_a_refusal() {
    let (corpus, mut options) = (corpus(), Options::default());
    (options.threads, options.patience) = (NonZero::<usize>::MIN, 1 << 12);
    let cases = std::env::var("PROPTEST_CASES").map_or(4000, |cases| cases.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let edits = prop::collection::vec((0..8u8, any::<Index>(), any::<Index>(), any::<Index>()), 1..4);
    let launched = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&(any::<Index>(), edits), |(file, edits)| {
        let (text, mut options) = (file.get(&corpus), options.clone());
        options.explain = edits.len() == 1;
        let outcome = case::run(text, &mutate(text, &edits), &options);
        launched.set(launched.get() + u32::from(outcome.is_ok()));
        for finding in outcome.map_or_else(|findings| findings, |outcome| outcome.report.findings) {
            prop_assert!(finding.render(false).contains(finding.kind.name()));
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(launched.get() > cases / 10, "only {} mutants were launched", launched.get());
}

#[test]
fn deep_and_enormous_text_is_refused_with_its_position() {
    let deep = 1_000_000;
    for body in [
        "{".repeat(deep),
        format!("mov.b32 %r0, {}1;", "(".repeat(deep)),
        format!("mov.b32 %r0, {}1;", "-".repeat(deep)),
        format!("ld.b32 %r0, {};", "[".repeat(deep)),
        format!(".global .b8 x[1] = {};", "{".repeat(deep)),
        format!("add{} %r0;", ".u32".repeat(deep)),
        ".local .b64 x[0xffffffffffffffff][8];".into(),
        ".global .b64 x[1 << 60];".into(),
        ".shared .b64 x[1 << 62]; mov.b32 %r0, x;".into(),
        "/* never closed".into(),
        format!("mov.b32 %r0, {};", "x".repeat(deep)),
        format!("a: t: .branchtargets a{}; {}", ",a".repeat(99_999), "brx.idx %r0, t;".repeat(99_999)),
    ] {
        let ptx = format!(".version 8.0\n.target sm_80\n.entry k() {{ .reg .b32 %r<4000000000>;\n{body}\n}}");
        let Err(Error::Module(findings)) = Device::new(Arch::Sm80).load("deep.ptx", &ptx) else {
            panic!("{body:.40} was loaded");
        };
        assert_eq!(findings[0].sites[0].ptx.line, 4, "{}", findings[0].message);
        assert!(findings[0].render(false).len() < 2000);
    }
}
