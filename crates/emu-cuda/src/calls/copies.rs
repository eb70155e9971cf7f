//! Copies and fills.

use heedful_emu::Error;

use super::{Process, Refusal, Result};
use crate::caller::{CHUNK_BYTES, Call};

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

/// Values of `CUmemorytype`.
const MEMORY_DEVICE: u32 = 2;
const MEMORY_ARRAY: u32 = 3;
const MEMORY_UNIFIED: u32 = 4;

impl Process {
    pub(super) fn copies(&mut self, call: &Call) -> Result {
        let [a, b, c, d, e, f, g, ..] = call.words;
        let name = call.name.trim_end_matches("Async");
        let pattern = |word: u64| {
            let size = if name.ends_with("D32") { 4 } else { 1 + usize::from(name.ends_with("D16")) };
            word.to_le_bytes()[..size].to_vec()
        };
        match name {
            "cuMemcpy" => self.copy([a, b], [false, false], c),
            "cuMemcpyHtoD" => self.copy([a, b], [true, false], c),
            "cuMemcpyDtoH" => self.copy([a, b], [false, true], c),
            "cuMemcpyDtoD" => self.copy([a, b], [true, true], c),
            "cudaMemcpy" => self.copy([a, b], on_device(d)?, c),
            "cudaMemcpyPeer" | "cuMemcpyPeer" => self.copy([a, c], [true, true], e),
            "cudaMemcpyToSymbol" => {
                self.symbol(a).and_then(|to| self.copy([to.address.wrapping_add(d), b], [true, false], c))
            }
            "cudaMemcpyFromSymbol" => {
                self.symbol(b).and_then(|from| self.copy([a, from.address.wrapping_add(d)], [false, true], c))
            }
            "cudaMemcpy2D" => self.copy_rows([a, c], [b, d], on_device(g)?, e, f),
            "cuMemcpy2D" | "cuMemcpy2DUnaligned" => {
                let words: [u64; 16] = self.caller.read_words(a)?;
                let (from, to) = (corner(&words[..7])?, corner(&words[7..14])?);
                self.copy_rows([to.0, from.0], [to.1, from.1], [to.2, from.2], words[14], words[15])
            }
            "cudaMemset" | "cuMemsetD8" | "cuMemsetD16" | "cuMemsetD32" => self.fill(a, &pattern(b), c),
            "cudaMemset2D" | "cuMemsetD2D8" | "cuMemsetD2D16" | "cuMemsetD2D32" => {
                check_rows([b; 2], d.saturating_mul(pattern(c).len() as u64), e)?
                    .try_for_each(|row| self.fill(a.wrapping_add(row.wrapping_mul(b)), &pattern(c), d))
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Addresses are unified, so a pointer to the device is taken as one whatever the call says, as on a GPU.
    fn place(&self, action: &'static str, address: u64, bytes: u64, on_device: bool) -> Result<Place> {
        if !on_device && self.device.memory.allocation(address).is_none() {
            return Ok(Place::Host(address));
        }
        // Checks the whole range before any of it is copied.
        self.device.memory.first_unwritten(address, bytes).map_err(|error| match error {
            Error::OutOfBounds { place, .. } => Error::OutOfBounds { action, address, bytes, place },
            other => other,
        })?;
        Ok(self.host_address(address).map_or(Place::Device(address), Place::Host))
    }

    /// Each pair is the destination's and then the source's.
    fn copy(&mut self, [to, from]: [u64; 2], on_device: [bool; 2], bytes: u64) -> Result {
        if bytes == 0 {
            return Ok(());
        }
        let (to, from) =
            (self.place("writes", to, bytes, on_device[0])?, self.place("reads", from, bytes, on_device[1])?);
        if let (Place::Device(to), Place::Device(from)) = (to, from) {
            return Ok(self.device.memory.copy(to, from, bytes)?);
        }
        for offset in (0..bytes).step_by(CHUNK_BYTES as usize) {
            let length = CHUNK_BYTES.min(bytes - offset);
            let data = match from.offset(offset) {
                Place::Host(address) => self.caller.read(address, length)?,
                Place::Device(address) => {
                    let mut data = vec![0; length as usize];
                    self.device.memory.read(address, &mut data).map(|()| data)?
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
        starts: [u64; 2],
        pitches: [u64; 2],
        on_device: [bool; 2],
        width: u64,
        rows: u64,
    ) -> Result {
        check_rows(pitches, width, rows)?.try_for_each(|row| {
            self.copy([0, 1].map(|end| starts[end].wrapping_add(row.wrapping_mul(pitches[end]))), on_device, width)
        })
    }

    fn fill(&mut self, address: u64, pattern: &[u8], count: u64) -> Result {
        let size = pattern.len() as u64;
        if count == 0 {
            return Ok(());
        }
        match self.place("writes", address, count.saturating_mul(size), true)? {
            Place::Device(address) => Ok(self.device.memory.fill(address, pattern, count)?),
            Place::Host(address) => (0..count).step_by(CHUNK_BYTES as usize).try_for_each(|done| {
                self.caller.write(address + done * size, &pattern.repeat(CHUNK_BYTES.min(count - done) as usize))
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
fn check_rows(pitches: [u64; 2], width: u64, rows: u64) -> Result<std::ops::Range<u64>> {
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
