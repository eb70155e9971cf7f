//! A temporary folder that holds the test programs, in which to build and emulate them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const HEEDFUL: &str = env!("CARGO_BIN_EXE_heedful");

pub(crate) struct Workshop(TempDir);

#[derive(Debug)]
pub(crate) struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Null if none was written.
    pub report: Value,
}

impl Workshop {
    pub(crate) fn new() -> Self {
        let workshop = Self(TempDir::new().unwrap());
        for source in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulate/programs")).unwrap() {
            let source = source.unwrap();
            fs::copy(source.path(), workshop.path(source.file_name())).unwrap();
        }
        fs::create_dir(workshop.path("tmp")).unwrap();
        workshop
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command.env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    /// Runs a tool that should succeed, and returns its output.
    pub(crate) fn tool(&self, program: &str, arguments: &str) -> String {
        let output = self.command(program, arguments).output().unwrap();
        assert!(output.status.success(), "{program} {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn nvcc_flags(&self) -> String {
        self.tool(HEEDFUL, "emulate --nvcc-flags")
    }

    /// Also checks that the command leaves no temporary file.
    pub(crate) fn emulate(&self, arguments: &str) -> Outcome {
        let report = self.path("report.json");
        let _ = fs::remove_file(&report);
        let mut command = self.command(HEEDFUL, &format!("emulate --json report.json {arguments}"));
        let output = command.env("TMPDIR", self.path("tmp")).output().unwrap();
        assert_eq!(fs::read_dir(self.path("tmp")).unwrap().count(), 0);
        Outcome {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
            report: fs::read(report).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap()),
        }
    }
}

impl Outcome {
    /// Asserts the exit status, and the kinds of the findings that are not warnings.
    #[track_caller]
    pub(crate) fn expect(self, status: i32, kinds: &[&str]) -> Self {
        let errors = self.report["findings"].as_array().into_iter().flatten().filter(|it| it["severity"] == "error");
        let found: Vec<_> = errors.map(|finding| finding["kind"].as_str().unwrap()).collect();
        assert_eq!((self.status, &found[..]), (status, kinds), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "`{words}` is not in:\n{}", self.stderr);
        self
    }

    pub(crate) fn kernels(&self) -> Vec<&str> {
        self.report["launches"].as_array().unwrap().iter().map(|launch| launch["kernel"].as_str().unwrap()).collect()
    }
}
