//! Strided views of device memory, moved to and from the host, where `python/` computes PyTorch's operations.

use std::ops::Range;

use heedful_emu::{Finding, Kind, Memory, Severity, Touch};

use super::order::{Task, verb};
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

/// Values of `Use` in `python/`.
const SELECTS: u64 = 0;
const COMPUTES: u64 = 2;

impl Process {
    pub(super) fn views(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, ..] = call.words;
        match call.name {
            "heedfulMarkUnwritten" => {
                self.marks_unwritten = true;
                Ok(())
            }
            "heedfulLocate" => self.caller.read_string(a).map(|place| self.thread(call).place = place),
            // The elements of a table that an index picked.
            "heedfulTouch" => {
                let [stream, name, writes, addresses, count, length, ..] = call.words;
                let touch = if writes == 0 { Touch::Read } else { Touch::Write };
                let addresses = self.caller.read_u64s(addresses, count)?;
                let footprint = addresses.into_iter().map(|at| (touch, at..at.saturating_add(length))).collect();
                let task = Task { name: self.caller.read_string(name)?, footprint };
                self.issue_on(call.stream(stream), task).into_iter().for_each(|race| self.report(race));
                Ok(())
            }
            "heedfulGather" => self.transfer(call, Touch::Read),
            "heedfulScatter" => self.transfer(call, Touch::Write),
            "heedfulDisagreement" => {
                let severity = if d == 0 { Severity::Warning } else { Severity::Error };
                let mut finding = Finding::new(Kind::Disagreement, severity, self.caller.read_string(b)?);
                finding.kernel = Some(self.caller.read_string(a)?);
                finding.notes = self.caller.read_string(c)?.lines().map(String::from).collect();
                finding.help =
                    Some("a GPU takes whichever is fastest, so mend the kernel or drop a configuration".into());
                self.report(finding);
                Ok(())
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// The host holds the view's runs one after another. `axes` has a size and a stride in bytes for each axis, of
    /// which the last is a run.
    ///
    /// A gather stores 1 at `marked` if it gave the host marks for unwritten bytes. A scatter heeds them unless that is 0.
    fn transfer(&mut self, call: &ApiCall, touch: Touch) -> Result {
        let [stream, address, host, axes, rank, name, usage, marked, ..] = call.words;
        let stream = call.stream(stream);
        if self.graphs.capture_of(stream).is_some() {
            return Err(Refusal::unsupported(
                "PyTorch's operations are captured only by `torch.cuda.CUDAGraph`",
                "use `torch.cuda.graph`, or do them outside the capture",
            ));
        }
        let (name, runs) = (self.caller.read_string(name)?, runs(address, &self.caller.read_u64s(axes, 2 * rank)?));
        let length = runs.first().map_or(0, |run| (run.end - run.start) as usize);
        if self.device.memory.allocation(address).is_none() {
            let message = format!("{name} {} a tensor whose memory is gone", verb(touch));
            let mut finding = Finding::new(Kind::OutOfBounds, Severity::Error, message);
            finding.help = Some("a graph keeps only addresses, so keep its inputs alive and copy into them".into());
            return Err(Refusal::Found(Status::ILLEGAL_ADDRESS, vec![finding]));
        }
        self.lend_mirrors_of(address)?;
        let moved = match touch.writes() {
            true => self.scatter(host, &runs, length, marked != 0).map(|()| None),
            false => self.gather(host, &runs, length),
        };
        if let Some(unwritten) = self.take_back_mirrors().and(moved)? {
            self.caller.write_u64(marked, 1)?;
            if usage == COMPUTES {
                let message = format!("{name} reads memory that was never written");
                let mut finding = Finding::new(Kind::Uninitialised, Severity::Warning, message);
                finding.notes.push(format!("the first is {}", self.device.memory.describe(unwritten)));
                finding.notes.push("floats there read as NaN, which is harmless only if it is masked away".into());
                self.report(finding);
            }
        }
        let footprint = runs.into_iter().filter(|_| usage != SELECTS).map(|run| (touch, run)).collect();
        self.issue_on(stream, Task { name, footprint }).into_iter().for_each(|race| self.report(race));
        Ok(())
    }

    /// A CUDA tensor can lie in pinned or managed memory.
    fn lend_mirrors_of(&mut self, address: u64) -> Result {
        if self.mirror_at(address).is_some() { self.lend_mirrors() } else { Ok(()) }
    }

    /// Returns the first byte that was unwritten.
    fn gather(&mut self, host: u64, runs: &[Range<u64>], length: usize) -> Result<Option<u64>> {
        let (memory, mut data, mut unwritten) = (&self.device.memory, vec![0; runs.len() * length], None);
        for (run, into) in runs.iter().zip(data.chunks_mut(length.max(1))) {
            memory.read_marked(run.start, into)?;
            unwritten =
                unwritten.map_or_else(|| memory.first_unwritten(run.start, length as u64), |at| Ok(Some(at)))?;
        }
        self.caller.write(host, &data).map(|()| unwritten)
    }

    fn scatter(&mut self, host: u64, runs: &[Range<u64>], length: usize, has_marks: bool) -> Result {
        let data = self.caller.read(host, (runs.len() * length) as u64)?;
        let write = if has_marks { Memory::write_marked } else { Memory::write };
        let mut pieces = runs.iter().zip(data.chunks(length.max(1)));
        Ok(pieces.try_for_each(|(run, bytes)| write(&mut self.device.memory, run.start, bytes))?)
    }
}

fn runs(address: u64, axes: &[u64]) -> Vec<Range<u64>> {
    let Some(([length, _], outer)) = axes.as_chunks().0.split_last() else { return Vec::new() };
    let starts = outer.iter().fold(vec![address], |starts, &[size, stride]| {
        starts.into_iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    });
    starts.into_iter().map(|start| start..start + length).collect()
}
