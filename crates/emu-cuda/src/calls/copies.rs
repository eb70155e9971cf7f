//! Copies and fills.

use std::ops::Range;

use heedful_emu::{Memory, Touch};

use super::graphs::Work;
use super::order::{Stream, Task};
use super::{Process, Refusal, Result};
use crate::caller::{ApiCall, CHUNK_BYTES};

/// One end of a copy.
#[derive(Clone, Copy)]
enum Place {
    Host(u64),
    Device(u64),
}

impl Place {
    fn offset(self, bytes: u64) -> Self {
        match self {
            Self::Host(address) => Self::Host(address.wrapping_add(bytes)),
            Self::Device(address) => Self::Device(address.wrapping_add(bytes)),
        }
    }
}

/// What one call has done so far.
#[derive(Default)]
struct Done {
    touched: Vec<(Touch, Range<u64>)>,
    on_host: bool,
    wrote_pageable: bool,
}

/// The stream of a copy or a fill, if `call` is one. That is the last argument of those that take one.
fn stream_of(call: &ApiCall) -> Option<Stream> {
    let arguments = match call.name.trim_end_matches("Async") {
        "cuMemcpy2D" | "cuMemcpy2DUnaligned" => 1,
        "cuMemcpy" | "cuMemcpyHtoD" | "cuMemcpyDtoH" | "cuMemcpyDtoD" => 3,
        "cudaMemset" | "cuMemsetD8" | "cuMemsetD16" | "cuMemsetD32" => 3,
        "cudaMemcpy" => 4,
        "cudaMemcpyPeer" | "cuMemcpyPeer" | "cudaMemcpyToSymbol" | "cudaMemcpyFromSymbol" => 5,
        "cudaMemset2D" | "cuMemsetD2D8" | "cuMemsetD2D16" | "cuMemsetD2D32" => 5,
        "cudaMemcpy2D" => 7,
        _ => return None,
    };
    Some(call.stream(if call.name.ends_with("Async") { call.words[arguments] } else { 0 }))
}

/// Values of `CUmemorytype`.
const MEMORY_DEVICE: u32 = 2;
const MEMORY_ARRAY: u32 = 3;
const MEMORY_UNIFIED: u32 = 4;

impl Process {
    pub(super) fn copies(&mut self, call: &ApiCall) -> Result {
        self.perform(call, stream_of(call).ok_or(Refusal::NotModelled)?, vec![Work::Copy(*call)])
    }

    pub(super) fn copy_on(&mut self, stream: Stream, call: &ApiCall) -> Result {
        self.lift_guards()?;
        let mut done = Done::default();
        self.copy_or_fill(call, &mut done)?;
        let name = format!("`{}`{}", call.name, self.thread(call).place);
        let task = Task { name, footprint: done.touched.into_iter().collect() };
        self.issue_on(stream, task).into_iter().for_each(|race| self.report(race));
        // Even a synchronous call returns early if it stays on the device.
        let waits = done.on_host && !call.name.ends_with("Async");
        if waits || done.wrote_pageable {
            self.order.wait_for(stream);
        }
        if waits { self.last_failure() } else { Ok(()) }
    }

    fn copy_or_fill(&mut self, call: &ApiCall, done: &mut Done) -> Result {
        let [a, b, c, d, e, f, g, ..] = call.words;
        let name = call.name.trim_end_matches("Async");
        let pattern = |word: u64| {
            let size = if name.ends_with("D32") { 4 } else { 1 + usize::from(name.ends_with("D16")) };
            word.to_le_bytes()[..size].to_vec()
        };
        match name {
            "cuMemcpy" => self.copy(done, [a, b], [false, false], c),
            "cuMemcpyHtoD" => self.copy(done, [a, b], [true, false], c),
            "cuMemcpyDtoH" => self.copy(done, [a, b], [false, true], c),
            "cuMemcpyDtoD" => self.copy(done, [a, b], [true, true], c),
            "cudaMemcpy" => self.copy(done, [a, b], on_device(d)?, c),
            "cudaMemcpyPeer" | "cuMemcpyPeer" => self.copy(done, [a, c], [true, true], e),
            "cudaMemcpyToSymbol" => {
                self.symbol(a).and_then(|to| self.copy(done, [to.address.wrapping_add(d), b], [true, false], c))
            }
            "cudaMemcpyFromSymbol" => {
                self.symbol(b).and_then(|from| self.copy(done, [a, from.address.wrapping_add(d)], [false, true], c))
            }
            "cudaMemcpy2D" => self.copy_rows(done, [a, c], [b, d], on_device(g)?, e, f),
            "cuMemcpy2D" | "cuMemcpy2DUnaligned" => {
                let words: [u64; 16] = self.caller.read_words(a)?;
                let (from, to) = (corner(&words[..7])?, corner(&words[7..14])?);
                self.copy_rows(done, [to.0, from.0], [to.1, from.1], [to.2, from.2], words[14], words[15])
            }
            "cudaMemset" | "cuMemsetD8" | "cuMemsetD16" | "cuMemsetD32" => self.fill(done, a, &pattern(b), c),
            "cudaMemset2D" | "cuMemsetD2D8" | "cuMemsetD2D16" | "cuMemsetD2D32" => {
                check_rows([b; 2], d.saturating_mul(pattern(c).len() as u64), e)?
                    .try_for_each(|row| self.fill(done, a.wrapping_add(row.wrapping_mul(b)), &pattern(c), d))
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Addresses are unified, so a pointer to the device is taken as one whatever the call says, as on a GPU.
    fn place(&self, done: &mut Done, touch: Touch, address: u64, bytes: u64, on_device: bool) -> Result<Place> {
        let (place, seen_by_device) = if on_device || self.device.memory.allocation(address).is_some() {
            // Checks the whole range before any of it is copied.
            self.device.memory.check(if touch.writes() { "writes" } else { "reads" }, address, bytes)?;
            (self.host_address(address).map_or(Place::Device(address), Place::Host), Some(address))
        } else {
            (Place::Host(address), self.device_address(address))
        };
        done.touched.extend(seen_by_device.map(|start| (touch, start..start.saturating_add(bytes))));
        done.on_host |= matches!(place, Place::Host(_));
        done.wrote_pageable |= touch.writes() && seen_by_device.is_none();
        Ok(place)
    }

    /// Each pair is the destination's and then the source's.
    fn copy(&mut self, done: &mut Done, [to, from]: [u64; 2], on_device: [bool; 2], bytes: u64) -> Result {
        if bytes == 0 {
            return Ok(());
        }
        let to = self.place(done, Touch::Write, to, bytes, on_device[0])?;
        let from = self.place(done, Touch::Read, from, bytes, on_device[1])?;
        if let (Place::Device(to), Place::Device(from)) = (to, from) {
            return Ok(self.device.memory.copy(to, from, bytes)?);
        }
        for offset in (0..bytes).step_by(CHUNK_BYTES as usize) {
            let length = CHUNK_BYTES.min(bytes - offset);
            let data = match from.offset(offset) {
                Place::Host(address) => self.caller.read(address, length)?,
                Place::Device(address) => {
                    let mut data = vec![0; length as usize];
                    let read = if self.marks_unwritten { Memory::read_marked } else { Memory::read };
                    read(&self.device.memory, address, &mut data).map(|()| data)?
                }
            };
            match to.offset(offset) {
                Place::Host(address) => self.caller.write(address, &data)?,
                Place::Device(address) => self.device.memory.write(address, &data)?,
            }
        }
        Ok(())
    }

    fn copy_rows(
        &mut self,
        done: &mut Done,
        starts: [u64; 2],
        pitches: [u64; 2],
        on_device: [bool; 2],
        width: u64,
        rows: u64,
    ) -> Result {
        check_rows(pitches, width, rows)?.try_for_each(|row| {
            self.copy(
                done,
                [0, 1].map(|end| starts[end].wrapping_add(row.wrapping_mul(pitches[end]))),
                on_device,
                width,
            )
        })
    }

    fn fill(&mut self, done: &mut Done, address: u64, pattern: &[u8], count: u64) -> Result {
        let size = pattern.len() as u64;
        if count == 0 {
            return Ok(());
        }
        match self.place(done, Touch::Write, address, count.saturating_mul(size), true)? {
            Place::Device(address) => Ok(self.device.memory.fill(address, pattern, count)?),
            Place::Host(address) => (0..count).step_by(CHUNK_BYTES as usize).try_for_each(|first| {
                self.caller.write(address + first * size, &pattern.repeat(CHUNK_BYTES.min(count - first) as usize))
            }),
        }
    }
}

/// Whether a `cudaMemcpyKind` promises that the destination, and the source, are on the device.
fn on_device(kind: u64) -> Result<[bool; 2]> {
    match kind as u32 {
        0 | 4 => Ok([false, false]),
        1 => Ok([true, false]),
        2 => Ok([false, true]),
        3 => Ok([true, true]),
        other => Err(Refusal::invalid(format!("was given the direction {other}; pass a `cudaMemcpyKind`"))),
    }
}

/// The rows that hold anything.
fn check_rows(pitches: [u64; 2], width: u64, rows: u64) -> Result<Range<u64>> {
    match pitches.into_iter().find(|&pitch| rows > 1 && pitch < width) {
        Some(pitch) => {
            Err(Refusal::invalid(format!("was given rows of {width} bytes; a pitch of {pitch} is too small")))
        }
        None => Ok(0..if width == 0 { 0 } else { rows }),
    }
}

/// Half of a `CUDA_MEMCPY2D`: its first byte, its pitch, and whether it is on the device.
fn corner(words: &[u64]) -> Result<(u64, u64, bool)> {
    let (x, y, kind, host, device, pitch) = (words[0], words[1], words[2] as u32, words[3], words[4], words[6]);
    let base = match kind {
        MEMORY_ARRAY => return Err(Refusal::unsupported("CUDA arrays are not modelled", "use linear memory")),
        MEMORY_DEVICE | MEMORY_UNIFIED => device,
        _ => host,
    };
    Ok((base.wrapping_add(y.wrapping_mul(pitch)).wrapping_add(x), pitch, kind == MEMORY_DEVICE))
}
