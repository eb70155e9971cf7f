//! One process of the program: its calls, and its memory while it waits for an answer.

use std::ffi::c_int;
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use crate::calls::{Refusal, Result};
use crate::protocol::{self, ARGUMENT_WORDS, Request, STUB_BYTES, entry};

static DRIVER: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../exports/driver.txt").split_whitespace().collect());
static RUNTIME: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../exports/runtime.txt").split_whitespace().collect());

/// No page is smaller, so an aligned stretch of this size is readable as a whole or not at all.
pub(crate) const PAGE_BYTES: u64 = 4096;
/// How much of a long copy is in flight at once.
pub(crate) const CHUNK_BYTES: u64 = 1 << 20;

/// A call of CUDA's driver or runtime API, as one of the stand-ins received it.
#[derive(Clone, Copy, Default)]
pub(crate) struct ApiCall {
    /// The function as it is exported.
    pub symbol: &'static str,
    /// The same with no suffix for its version or for the per-thread stream.
    pub name: &'static str,
    /// As they lay in registers and on the stack, so the upper half of a 32-bit argument is rubbish.
    pub words: [u64; ARGUMENT_WORDS],
    pub thread: u64,
    pub is_runtime: bool,
    /// The process has not waited, so its memory is out of reach.
    pub is_posted: bool,
    stubs: u64,
}

impl ApiCall {
    /// Its name less the library's prefix, which many functions of the two APIs then share.
    pub(crate) fn stem(&self) -> &'static str {
        self.name.strip_prefix("cuda").or(self.name.strip_prefix("cu")).unwrap_or(self.name)
    }

    /// The address in the process of the driver's function `symbol`.
    pub(crate) fn address_of(&self, symbol: &str) -> Option<u64> {
        DRIVER.iter().position(|&other| other == symbol).map(|index| self.stubs + index as u64 * STUB_BYTES)
    }
}

fn base_name(symbol: &str) -> &str {
    let name = symbol.trim_end_matches("_ptsz").trim_end_matches("_ptds");
    name.rsplit_once("_v").map_or(name, |(name, _)| name)
}

pub(crate) struct Caller(BufReader<UnixStream>);

impl Caller {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// Another end of the same connection, for use while a call is being answered.
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.get_ref().try_clone().map(Self::new)
    }

    /// None once the process has ended.
    pub(crate) fn next_call(&mut self) -> Option<ApiCall> {
        let [function, thread, stubs, words @ ..]: protocol::Call = self.receive().ok()?;
        let (is_runtime, is_posted) = (function & entry::RUNTIME != 0, function & entry::POSTED != 0);
        let symbol = *if is_runtime { &RUNTIME } else { &DRIVER }.get((function % entry::RUNTIME) as usize)?;
        Some(ApiCall { symbol, name: base_name(symbol), words, thread, is_runtime, is_posted, stubs })
    }

    /// Sends the request that ends a call.
    pub(crate) fn finish(&mut self, request: Request) -> io::Result<()> {
        self.send(request, &[])
    }

    pub(crate) fn read(&mut self, address: u64, bytes: u64) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        // A chunk at a time, so that a wild length fails at the first hole.
        for start in (0..bytes).step_by(CHUNK_BYTES as usize) {
            let length = CHUNK_BYTES.min(bytes - start);
            self.send([protocol::READ, address.wrapping_add(start), length, 0, 0], &[])?;
            data.resize((start + length) as usize, 0);
            self.0.read_exact(&mut data[start as usize..])?;
            if self.receive()? != [1] {
                return Err(Refusal::BadPointer { action: "read", address, bytes });
            }
        }
        Ok(data)
    }

    pub(crate) fn read_u64s(&mut self, address: u64, count: u64) -> Result<Vec<u64>> {
        Ok(self.read(address, 8 * count)?.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    pub(crate) fn read_u32s(&mut self, address: u64, count: u64) -> Result<Vec<u32>> {
        Ok(self.read(address, 4 * count)?.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    /// A structure, as words.
    pub(crate) fn read_words<const N: usize>(&mut self, address: u64) -> Result<[u64; N]> {
        let words = self.read_u64s(address, N as u64)?;
        Ok(std::array::from_fn(|index| words[index]))
    }

    pub(crate) fn read_string(&mut self, mut address: u64) -> Result<String> {
        let mut text = Vec::new();
        loop {
            let page = self.read(address, PAGE_BYTES - address % PAGE_BYTES)?;
            let end = page.iter().position(|&byte| byte == 0);
            text.extend(&page[..end.unwrap_or(page.len())]);
            if end.is_some() {
                return Ok(String::from_utf8_lossy(&text).into_owned());
            }
            address += page.len() as u64;
        }
    }

    pub(crate) fn write(&mut self, address: u64, data: &[u8]) -> Result {
        let bytes = data.len() as u64;
        match self.ask([protocol::WRITE, address, bytes, 0, 0], data)? {
            1 => Ok(()),
            _ => Err(Refusal::BadPointer { action: "write", address, bytes }),
        }
    }

    pub(crate) fn write_u64(&mut self, address: u64, value: u64) -> Result {
        self.write(address, &value.to_ne_bytes())
    }

    pub(crate) fn write_u32(&mut self, address: u64, value: u32) -> Result {
        self.write(address, &value.to_ne_bytes())
    }

    /// For a result that the program may decline by passing null.
    pub(crate) fn offer(&mut self, address: u64, data: &[u8]) -> Result {
        if address == 0 { Ok(()) } else { self.write(address, data) }
    }

    /// As much of `text` as fits in a buffer, with its terminator.
    pub(crate) fn write_string(&mut self, address: u64, capacity: u32, text: &str) -> Result {
        let Some(room) = (capacity as usize).checked_sub(1) else { return Ok(()) };
        self.write(address, &[&text.as_bytes()[..text.len().min(room)], &[0]].concat())
    }

    /// Gives the process zeroed memory at `address`, or anywhere if that is 0.
    pub(crate) fn map(&mut self, address: u64, bytes: u64) -> Result<u64> {
        Some(self.ask([protocol::MAP, address, bytes, 0, 0], &[])?)
            .filter(|&address| address != 0)
            .ok_or(crate::calls::Status::OUT_OF_MEMORY.into())
    }

    pub(crate) fn unmap(&mut self, address: u64, bytes: u64) -> Result {
        self.ask([protocol::UNMAP, address, bytes, 0, 0], &[]).map(drop)
    }

    pub(crate) fn protect(&mut self, pages: Range<u64>, protection: c_int) -> Result {
        self.ask([protocol::PROTECT, pages.start, pages.end - pages.start, protection as u64, 0], &[]).map(drop)
    }

    /// Copies `text` into the process for good.
    pub(crate) fn leave_string(&mut self, text: &str) -> Result<u64> {
        let address = self.map(0, text.len() as u64 + 1)?;
        self.write(address, text.as_bytes()).map(|()| address)
    }

    pub(crate) fn print(&mut self, text: &str) -> Result {
        self.ask([protocol::PRINT, text.len() as u64, 0, 0, 0], text.as_bytes()).map(drop)
    }

    fn ask(&mut self, request: Request, data: &[u8]) -> Result<u64> {
        self.send(request, data)?;
        Ok(self.receive().map(|[answer]| answer)?)
    }

    fn send(&mut self, request: Request, data: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(request.map(u64::to_ne_bytes).as_flattened())?;
        self.0.get_mut().write_all(data)
    }

    fn receive<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.0.read_exact(words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }
}
