//! A kernel's process. When it dies or hangs, the next call starts another.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::Channel;
use crate::Failure;
use crate::words::quoted;

/// Marks a reply among whatever else the kernel prints.
const PREFIX: &str = "heedful: ";
const MOST_LINE_BYTES: u64 = 1 << 16;
const COMPLAINTS_KEPT: usize = 3;

/// For starting and for the first call, which may import a framework and compile the kernel.
const FIRST_LIMIT: Duration = Duration::from_secs(300);
const USUAL_LIMIT: Duration = Duration::from_secs(10);
/// Once the kernel is known to hang, there is less doubt to give it the benefit of.
const LIMIT_AFTER_A_HANG: Duration = Duration::from_secs(2);
/// A call may take this many times as long as the slowest so far: a new shape may be compiled, or be much larger.
const HEADROOM: u32 = 20;

/// Runs a program that speaks the protocol on its standard input and output.
pub struct Child {
    command: Command,
    running: Option<Running>,
    limit: Option<Duration>,
    slowest: Option<Duration>,
    has_hung: bool,
}

struct Running {
    process: process::Child,
    greeting: String,
    replies: Receiver<String>,
    /// The last lines of its standard error.
    complaints: Arc<Mutex<VecDeque<String>>>,
    listener: thread::JoinHandle<()>,
}

impl Child {
    /// `limit` is the time that a call may take. By default that follows the calls so far.
    pub fn new(command: Command, limit: Option<Duration>) -> Self {
        Self { command, running: None, limit, slowest: None, has_hung: false }
    }

    fn start(&mut self, folder: &Path) -> Result<Running, Failure> {
        let command = self
            .command
            .env("HEEDFUL_FOLDER", folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = command.spawn().map_err(|cause| {
            let hint = if cause.kind() == ErrorKind::NotFound { "; write ./NAME for one in this folder" } else { "" };
            Failure::Stopped(format!("the program `{}`: {cause}{hint}", command.get_program().display()))
        })?;
        let (stdout, stderr) = process.stdout.take().zip(process.stderr.take()).expect("both are piped");
        let ((sender, replies), complaints) = (mpsc::channel(), Arc::<Mutex<VecDeque<String>>>::default());
        thread::spawn(move || {
            lines(stdout)
                .filter_map(|line| Some(line.rsplit_once(PREFIX)?.1.to_owned()))
                .try_for_each(|reply| sender.send(reply))
        });
        let kept = Arc::clone(&complaints);
        let listener = thread::spawn(move || {
            for line in lines(stderr).filter(|line| !line.trim().is_empty()) {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                kept.push_back(line);
                if kept.len() > COMPLAINTS_KEPT {
                    kept.pop_front();
                }
            }
        });
        Ok(Running { process, greeting: String::new(), replies, complaints, listener })
    }

    /// The next reply. Without one, the process is ended.
    fn reply(&mut self, limit: Duration) -> Result<String, Failure> {
        let mut running =
            self.running.take().ok_or_else(|| Failure::Stopped("the kernel's process is not running".into()))?;
        match running.replies.recv_timeout(limit) {
            Ok(reply) => {
                self.running = Some(running);
                Ok(reply)
            }
            Err(RecvTimeoutError::Timeout) => {
                self.has_hung = true;
                Err(Failure::Hung(limit))
            }
            Err(RecvTimeoutError::Disconnected) => Err(Failure::Died(running.cause_of_death())),
        }
    }
}

impl Channel for Child {
    fn open(&mut self, folder: &Path) -> Result<String, Failure> {
        if let Some(running) = &self.running {
            return Ok(running.greeting.clone());
        }
        self.running = Some(self.start(folder)?);
        let greeting = self.reply(self.limit.map_or(FIRST_LIMIT, |limit| limit.max(6 * USUAL_LIMIT)))?;
        self.running.iter_mut().for_each(|running| running.greeting.clone_from(&greeting));
        Ok(greeting)
    }

    fn ask(&mut self, line: &str) -> Result<String, Failure> {
        if let Some(running) = &mut self.running {
            running.complaints.lock().unwrap_or_else(PoisonError::into_inner).clear();
            // If it has died, the wait for its reply says how.
            let _ = running.process.stdin.as_mut().map(|stdin| stdin.write_all(format!("{line}\n").as_bytes()));
        }
        let least = if self.has_hung { LIMIT_AFTER_A_HANG } else { USUAL_LIMIT };
        let first = if self.has_hung { least } else { 6 * USUAL_LIMIT };
        let limit =
            self.limit.unwrap_or(self.slowest.map_or(first, |slowest| least.max(HEADROOM * slowest).min(FIRST_LIMIT)));
        let start = Instant::now();
        let reply = self.reply(limit)?;
        if reply.starts_with("done") {
            self.slowest = self.slowest.max(Some(start.elapsed()));
        }
        Ok(reply)
    }

    fn close(&mut self) -> bool {
        self.running = None;
        true
    }
}

impl Running {
    fn cause_of_death(&mut self) -> String {
        // It has closed its output, and is given a moment to end and to finish its last words.
        let deadline = Instant::now() + Duration::from_secs(2);
        while !(self.listener.is_finished() && matches!(self.process.try_wait(), Ok(Some(_))))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(2));
        }
        let status =
            self.process.try_wait().ok().flatten().map_or("it closed its output".into(), |status| status.to_string());
        match self.complaints.lock().unwrap_or_else(PoisonError::into_inner).make_contiguous().join(" ") {
            complaints if complaints.is_empty() => status,
            complaints => format!("{status}, after printing \"{}\"", quoted(&complaints)),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Neither can fail but for a process that is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn lines(stream: impl Read) -> impl Iterator<Item = String> {
    let mut reader = BufReader::new(stream);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = reader.by_ref().take(MOST_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
        (read > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    })
}
