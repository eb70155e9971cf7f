//! Runs every file under `tests/files`, and each of its mutants. `case` describes the format.

mod case;

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::process::Command;

use heedful_emu::{Finding, Options};
use libtest_mimic::{Arguments, Failed, Trial};

fn main() {
    let mut trials = Vec::new();
    let assembler = std::env::var_os("PTXAS");
    for folder in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files")).unwrap() {
        let folder = folder.unwrap();
        for file in fs::read_dir(folder.path()).unwrap() {
            let path = file.unwrap().path();
            let name = format!("{}::{}", folder.file_name().display(), path.file_stem().unwrap().display());
            let text = fs::read_to_string(&path).unwrap();
            for (line, expected) in annotations(&text) {
                if let Some(expected) = expected.strip_prefix("without: ") {
                    let (text, expected) = (text.clone(), expected.to_owned());
                    trials.push(Trial::test(format!("{name}::without_line_{line}"), move || {
                        mutant(&text, line, &expected)
                    }));
                }
            }
            if !text.contains("// malformed") {
                let (assembler, is_skipped, text) = (assembler.clone(), assembler.is_none(), text.clone());
                let assembles = move || assemble(Command::new(assembler.ok_or("PTXAS is not set")?), &path, &text);
                trials.push(Trial::test(format!("{name}::assembles"), assembles).with_ignored_flag(is_skipped));
            }
            trials.push(Trial::test(name, move || as_written(&text)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn annotations(text: &str) -> impl Iterator<Item = (u32, &str)> {
    (1..).zip(text.lines()).flat_map(|(number, line)| line.split("//~").skip(1).map(move |note| (number, note.trim())))
}

fn options(threads: usize) -> Options {
    let mut options = Options::default();
    (options.threads, options.patience) = (NonZero::new(threads).unwrap(), 1 << 20);
    options
}

fn is(finding: &Finding, expected: &str) -> bool {
    format!("{} {}", finding.severity, finding.kind) == expected
}

fn rendered(findings: &[Finding]) -> String {
    findings.iter().map(|finding| finding.render(false) + "\n").collect()
}

fn as_written(text: &str) -> Result<(), Failed> {
    let (findings, mut problems) = match case::run(text, text, &options(3)) {
        Ok(case::Outcome { report, mut mismatches }) => {
            let printed: String = case::directives(text, "prints").map(|line| format!("{line}\n")).collect();
            mismatches.extend((report.output != printed).then(|| format!("it printed {:?}", report.output)));
            let alone = case::run(text, text, &options(1)).is_ok_and(|alone| alone.report == report);
            mismatches.extend((!alone).then(|| "one thread gives another report".into()));
            let mut explaining = options(3);
            explaining.explain = true;
            let mut explained =
                case::run(text, text, &explaining).map(|explained| explained.report.findings).unwrap_or_default();
            // Some of the files' buffers are kept in core matrices.
            explained.retain(|finding| !is(finding, "warning layout"));
            mismatches
                .extend((explained != report.findings).then(|| format!("explaining finds:\n{}", rendered(&explained))));
            (report.findings, mismatches)
        }
        Err(findings) => (findings, Vec::new()),
    };
    let expected: Vec<_> = annotations(text).filter(|(_, note)| !note.starts_with("without")).collect();
    let fits = |finding: &Finding, (line, note): &(u32, &str)| {
        is(finding, note) && finding.sites.iter().any(|site| site.ptx.line == *line)
    };
    let missing = expected.iter().filter(|expected| !findings.iter().any(|finding| fits(finding, expected)));
    problems.extend(missing.map(|(line, note)| format!("no {note} at line {line}")));
    let unexpected = findings.iter().filter(|finding| !expected.iter().any(|expected| fits(finding, expected)));
    problems.extend(unexpected.map(|finding| format!("unexpected: {}", finding.message)));
    let unsaid = case::directives(text, "says").filter(|words| !rendered(&findings).contains(words));
    problems.extend(unsaid.map(|words| format!("nothing says `{words}`")));
    if problems.is_empty() { Ok(()) } else { Err(format!("{}\n{}", problems.join("\n"), rendered(&findings)).into()) }
}

fn mutant(text: &str, deleted: u32, expected: &str) -> Result<(), Failed> {
    let ptx: Vec<_> = (1..).zip(text.lines()).map(|(number, line)| if number == deleted { "" } else { line }).collect();
    let findings =
        case::run(text, &ptx.join("\n"), &options(3)).map_err(|findings| rendered(&findings))?.report.findings;
    let is_found = findings.iter().any(|finding| is(finding, expected));
    if is_found { Ok(()) } else { Err(format!("no {expected} among:\n{}", rendered(&findings)).into()) }
}

/// NVIDIA's assembler confirms that the test is PTX.
fn assemble(mut ptxas: Command, path: &Path, text: &str) -> Result<(), Failed> {
    let arch = case::directives(text, "run").flat_map(str::split_whitespace).next().ok_or("no `run:` line")?;
    let output =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(path.with_extension("cubin").file_name().ok_or("no name")?);
    let result = ptxas.args(["-O1", "-arch", arch, "-o"]).arg(output).arg(path).output()?;
    if result.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&result.stderr).into()) }
}
