//! `heedful doctor`: why a kernel, or a result that it left, is wrong.

mod call;
mod device;
mod emulated;
mod live;
mod loading;
mod python;
mod reproducer;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser};
use heedful::{DType, Device, Progress};
use heedful_doctor::wire::{Channel, Child, Remote};
use heedful_doctor::{Contract, Example, Kernel, Report, Verdict};
use heedful_emu::Arch;
use tempfile::TempDir;

use self::emulated::Emulator;
use self::live::LiveFlags;
use self::python::{Arrays, Target, Worker};
use crate::case::CaseFlags;
use crate::console::{one_line, with_progress};
use crate::eight_bits::EightBitFlags;
use crate::error::{Error, Expected, Status};
use crate::files::{Catalog, Source, named_by};
use crate::interrupt::{Temporary, private_folder};
use crate::json::Audience;

#[derive(Args, Debug)]
#[command(
    group(ArgGroup::new("subject").required(true).multiple(true).args(["files", "python", "exec", "device", "example"])),
    group(ArgGroup::new("program").args(["python", "exec"])),
    group(ArgGroup::new("kernel").args(["python", "exec", "device", "example"])),
    mut_arg("dtype", |dtype| dtype.help("Pass f32, f16 or bf16 [default: the first that the kernel takes]")),
    after_help = "Start with: heedful doctor --example\n\nExit status: 0 correct, 1 faulty, 2 bad usage or input, 3 inconclusive."
)]
pub(crate) struct Doctor {
    /// Files that hold q, k, v and a kernel's out. With a kernel too, it is run on these inputs
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Probe a Python function; MODULE may be a .py file
    #[arg(long, value_name = "MODULE:FUNCTION", help_heading = LIVE)]
    python: Option<Target>,

    /// Probe a program in any language, through tensor files
    #[arg(long, value_name = "COMMAND", help_heading = LIVE, value_parser = command_line)]
    exec: Option<CommandLine>,

    /// Probe one of Heedful's own devices
    #[arg(long, help_heading = LIVE)]
    device: Option<String>,

    /// Probe a built-in kernel that has two faults
    #[arg(long, help_heading = LIVE)]
    example: bool,

    /// Whose signature and conventions to expect: flash_attn (the default), flash_attn_kvcache, flash_attn_3,
    /// flash_attn_4, flash_mla, sdpa, mlx, mps_flash_attn, or auto to find them out
    #[arg(long)]
    contract: Option<Contract>,

    /// What to pass to Python: numpy, torch, torch:cuda, torch:mps or mlx [default: the first that it takes]
    #[arg(long, requires = "python", help_heading = LIVE)]
    arrays: Option<Arrays>,

    /// The Python to run the function in [default: the one that runs this command, else python3]
    #[arg(long, value_name = "PATH", requires = "python", help_heading = LIVE)]
    interpreter: Option<OsString>,

    /// Count a call as hung after this long [default: 60 at first, then 10 or more by the calls so far]
    #[arg(long, value_name = "SECONDS", help_heading = LIVE, value_parser = seconds)]
    timeout: Option<Duration>,

    /// Run its CUDA, Triton or CuTe DSL kernels on an emulated chip: sm_80, sm_90a or sm_100a
    #[arg(long, value_name = "ARCH", requires = "program", conflicts_with_all = ["device", "example"], help_heading = LIVE)]
    emulate: Option<Arch>,

    /// With --emulate, leave out the costliest probes to end in about this long; inf makes all, as a verdict of
    /// correct needs [default: 90]
    #[arg(long, value_name = "SECONDS", requires = "emulate", conflicts_with = "files", help_heading = LIVE, value_parser = budget)]
    budget: Option<Duration>,

    #[command(flatten)]
    live: LiveFlags,

    /// Save the findings' reproducers here [default: a new temporary folder]
    #[arg(short = 'o', long, value_name = "FOLDER")]
    reproducers: Option<PathBuf>,

    /// Also write the report as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Also write the report as one HTML page, with heat maps
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Give e4m3 if k and v are NumPy's raw bytes of that format
    #[arg(long, value_name = "DTYPE", requires = "files", conflicts_with = "kernel")]
    kv_dtype: Option<DType>,

    #[command(flatten)]
    case: CaseFlags,
}

const LIVE: &str = "A live kernel";

#[derive(Clone, Debug)]
struct CommandLine(Vec<String>);

fn command_line(text: &str) -> Result<CommandLine, Expected> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.map(CommandLine).ok_or(Expected("a program and its arguments, quoted as for a shell"))
}

fn seconds(text: &str) -> Result<Duration, Expected> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or(Expected("a number of seconds above 0"))
}

fn budget(text: &str) -> Result<Duration, Expected> {
    match text.parse() {
        Ok(f64::INFINITY) => Ok(Duration::MAX),
        _ => seconds(text).map_err(|_| Expected("a number of seconds above 0, or inf")),
    }
}

impl Doctor {
    pub(crate) fn execute(&self) -> Result<Status, Error> {
        let inputs = self.inputs();
        let mut audience = Audience::new(self.json.as_deref(), &inputs)?;
        let page = self.html.as_deref().map(|path| audience.beside("--html", path, &inputs)).transpose()?;
        let is_taken = |path: &Path| audience.writes(path) || page.iter().any(|page| page.is_at(path));
        if let Some(folder) = self.reproducers.clone().filter(|folder| is_taken(folder)) {
            let flag = if audience.writes(&folder) { "--json" } else { "--html" };
            return Err(Error::OutputsCollide { flags: ["--reproducers", flag], path: folder });
        }
        let worker = self.python.is_some().then(Worker::unpack).transpose()?;
        let exchange = exchange_folder()?;
        let mut kernel = self.kernel(worker.as_ref(), exchange.path())?;
        let report = with_progress("examining", |progress| self.report(kernel.as_deref_mut(), &is_taken, progress))?;

        audience.tell(&report)?;
        audience.report("doctor", report.json())?;
        if let Some(page) = page {
            page.draft(|file| file.write_all(report.html().as_bytes()))?.commit()?;
        }
        Ok(match report.verdict() {
            Verdict::Correct => Status::Fine,
            Verdict::Faulty => Status::Wrong,
            Verdict::Inconclusive => Status::Unable,
        })
    }

    /// The files that the arguments name.
    fn inputs(&self) -> Vec<PathBuf> {
        let words = self.exec.iter().flat_map(|CommandLine(words)| words).map(OsStr::new);
        let programs = named_by(words.chain(self.interpreter.as_deref()));
        self.files.iter().cloned().chain(self.python.iter().map(Target::file)).chain(programs).collect()
    }

    fn kernel(&self, worker: Option<&Worker>, exchange: &Path) -> Result<Option<Box<dyn Kernel>>, Error> {
        let (name, mut command) = match (self.python.as_ref().zip(worker), &self.exec, &self.device) {
            (Some((target, worker)), ..) => {
                let contract = self.contract.unwrap_or_default();
                let mut command = worker.command(self.interpreter.as_deref(), target, contract, self.arrays.as_ref());
                command.args(self.live.fixed());
                (target.to_string(), command)
            }
            (_, Some(CommandLine(words)), _) => {
                let mut command = Command::new(&words[0]);
                command.args(&words[1..]);
                (words.join(" "), command)
            }
            (.., Some(device)) => {
                return Ok(Some(Box::new(device::Own::new(Device::open(device)?, self.contract.unwrap_or_default()))));
            }
            _ => return Ok(self.example.then(|| Box::new(Example) as _)),
        };
        let emulator = self.emulate.map(|arch| Emulator::behind(&mut command, arch)).transpose()?;
        let timeout = self.timeout.or(self.emulate.map(|_| emulated::TIMEOUT));
        let kernel = Remote::new(name, Child::new(command, timeout), exchange.into());
        Ok(Some(match emulator {
            Some(emulator) => emulator.running(kernel),
            None => Box::new(kernel),
        }))
    }

    fn report(
        &self,
        kernel: Option<&mut (dyn Kernel + 'static)>,
        is_taken: &dyn Fn(&Path) -> bool,
        progress: Progress<'_>,
    ) -> Result<Report, Error> {
        let mut settings = self.live.settings(self.contract.unwrap_or_default(), &self.case, !self.files.is_empty())?;
        settings.budget = self.emulate.map(|_| self.budget.unwrap_or(emulated::BUDGET));
        let catalog = Catalog::new(self.files.iter().map(|path| Source::open(path)).collect::<Result<_, _>>()?)?;
        // A kernel would be given the numbers in a wider dtype, and so take another path than the one that was saved.
        let mut flags = self.case.clone();
        flags.eight_bits = kernel.is_none().then_some(EightBitFlags { kv_dtype: self.kv_dtype, precision: None });
        let catalog = if kernel.is_none() { catalog.with_fp8(self.kv_dtype == Some(DType::E4M3)) } else { catalog };
        let folder = reproducer::Folder::new(self.reproducers.as_deref())?;
        let mut unused = None;
        let mut saved = |contract| {
            let saved;
            (saved, unused) = loading::saved(&catalog, &flags, contract)?;
            Ok::<_, Error>(saved)
        };
        let mut report = match (kernel, self.case.first_that_describes_files()) {
            (None, _) => heedful_doctor::diagnose(
                &loading::with_a_result(saved(self.contract)?, &catalog, &self.case)?,
                progress,
            ),
            (Some(kernel), _) if !self.files.is_empty() => {
                // A contract that nobody stated settles only what the files leave open.
                let saved = match saved(self.contract) {
                    Err(Error::UnclearOrder { .. }) => saved(Some(settings.contract)),
                    found => found,
                }?;
                if saved.sequences.is_some() {
                    let what = "varlen, pages or left padding together with a kernel".into();
                    return Err(Error::NotFor { command: "doctor", what });
                }
                heedful_doctor::replay(kernel, &settings, saved, progress)?
            }
            (Some(_), Some(flag)) => return Err(Error::NeedsFiles(flag)),
            (Some(kernel), None) => heedful_doctor::examine(kernel, &settings, progress)?,
        };
        if let Some(names) = unused.filter(|_| report.verdict() == Verdict::Faulty) {
            report
                .notes
                .push(format!("The files also hold {names}, which had no part in this. A flag can state an option."));
        }
        folder.save(&mut report, settings.contract.order(), is_taken)?;
        if let [file] = &self.files[..] {
            // Where nothing could be cut away, the file is its own reproducer.
            report
                .findings
                .iter_mut()
                .for_each(|finding| finding.saved_as = finding.saved_as.take().or(Some(file.clone())));
        }
        Ok(report)
    }
}

/// Where a kernel in another language finds its inputs and leaves its results.
fn exchange_folder() -> Result<Temporary<TempDir>, Error> {
    let made = Temporary::new(|| private_folder("heedful-"), TempDir::path);
    made.map_err(|cause| Error::Write { path: std::env::temp_dir(), cause })
}

/// A report as text, as JSON and as HTML.
pub type Renderings = [String; 3];

/// Why [`doctor`] gave no report.
#[derive(Debug)]
pub struct Refusal {
    /// What went wrong.
    pub message: String,
    /// Whether the arguments were at fault.
    pub is_bad_input: bool,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Arguments {
    #[command(flatten)]
    doctor: Doctor,
}

/// `heedful doctor` for Python. `channel`, if given, stands in for the process that `--python` would start.
pub fn doctor(
    args: Vec<OsString>,
    channel: Option<impl Channel + 'static>,
    progress: Progress<'_>,
) -> Result<Renderings, Refusal> {
    // Python's keywords are the flags' names.
    let first_line = |usage: clap::Error| {
        let text = usage.to_string();
        let line = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        let flag = line
            .split_once("'--")
            .and_then(|(before, rest)| Some((before, rest.split_once(" <")?.0, rest.split_once(">'")?.1)));
        flag.map_or(line.into(), |(before, name, after)| format!("{before}{name}{after}"))
    };
    let doctor = Arguments::try_parse_from(args)
        .map_err(|usage| Refusal { message: first_line(usage), is_bad_input: true })?
        .doctor;
    let examine = || {
        let worker = channel.is_none().then(Worker::unpack).transpose()?;
        let exchange = exchange_folder()?;
        let mut kernel = match channel.zip(doctor.python.as_ref()) {
            Some((channel, target)) => {
                Some(Box::new(Remote::new(target.to_string(), channel, exchange.path().into())) as _)
            }
            None => doctor.kernel(worker.as_ref(), exchange.path())?,
        };
        doctor.report(kernel.as_deref_mut(), &|_| false, progress)
    };
    let report = examine()
        .map_err(|error| Refusal { message: one_line(&error), is_bad_input: error.status() == Status::BadInput })?;
    Ok([report.to_string(), format!("{:#}", crate::json::versioned("doctor", report.json())), report.html()])
}
