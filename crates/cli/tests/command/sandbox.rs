//! A temporary directory to run the command in.

use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_heedful");

pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    /// Starts with a copy of the fixtures.
    pub(crate) fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        for fixture in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap() {
            let fixture = fixture.unwrap();
            if fixture.path().is_file() {
                fs::copy(fixture.path(), sandbox.path(fixture.file_name())).unwrap();
            }
        }
        sandbox
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn listing(&self) -> Vec<PathBuf> {
        let mut names: Vec<_> = fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        names.sort();
        names
    }

    /// `line` is the arguments, separated by spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.current_dir(self.0.path()).args(line.split_whitespace());
        command
    }

    /// Expects success and silence on standard error, and returns standard output.
    pub(crate) fn succeeds(&self, line: &str) -> String {
        let outcome = self.command(line).assert().success().stderr("");
        String::from_utf8(outcome.get_output().stdout.clone()).unwrap()
    }

    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json -"))).unwrap()
    }

    /// Expects `status`, one line on standard error and no new file, and returns that line.
    pub(crate) fn fails(&self, status: i32, line: &str) -> String {
        let before = self.listing();
        let outcome = self.command(line).assert().code(status);
        assert_eq!(self.listing(), before);
        let message = String::from_utf8(outcome.get_output().stderr.clone()).unwrap();
        assert_eq!(message.lines().count(), 1, "{message}");
        message.trim_end().strip_prefix("error: ").unwrap().into()
    }

    /// Expects `run ARGUMENTS` to be refused as bad input, and an existing output to survive.
    pub(crate) fn refuses(&self, arguments: &str) -> String {
        self.write("kept.safetensors", "precious");
        let message = self.fails(2, &format!("run {arguments} -o kept.safetensors"));
        assert_eq!(self.read("kept.safetensors"), b"precious");
        message
    }
}

/// Runs `test` with whatever depends on the machine hidden from its snapshots.
pub(crate) fn redacted(test: impl FnOnce()) {
    let mut settings = insta::Settings::clone_current();
    settings.add_filter(r"(?m)^(device|time|backward)( +).*$", "$1$2…");
    settings.add_filter(r"(?m)^kernel .*\n", "");
    settings.add_filter(r"at most \d+%", "at most …");
    settings.add_filter(r"reference has .*", "reference has …");
    settings.bind(test);
}
