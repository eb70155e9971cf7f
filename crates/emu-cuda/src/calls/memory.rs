//! Allocations: on the device, and those that the host sees too.

use heedful_emu::Memory;

use super::{FIRST_HANDLE, Process, Refusal, Result, Status};
use crate::caller::{CHUNK_BYTES, Call, PAGE_BYTES};

const PITCH_ALIGNMENT: u64 = 512;
const DEFAULT_POOL: u64 = FIRST_HANDLE + 8;

/// Memory of the process that kernels see too. The process holds the true bytes, except during a launch.
#[derive(Clone, Copy)]
pub(super) struct Mirror {
    host: u64,
    bytes: u64,
    is_managed: bool,
}

impl Process {
    pub(super) fn memory(&mut self, call: &Call) -> Result {
        let [a, b, c, d, ..] = call.words;
        match call.name {
            "cuMemAlloc" if b == 0 => Err(Status::INVALID_VALUE.into()),
            "cuMemAlloc" => self.require_context(call).and_then(|()| self.allocate(a, b)).map(drop),
            "cudaMalloc"
            | "cuMemAllocAsync"
            | "cudaMallocAsync"
            | "cuMemAllocFromPoolAsync"
            | "cudaMallocFromPoolAsync" => self.allocate(a, b).map(drop),
            "cuMemAllocPitch" | "cudaMallocPitch" => {
                let pitch = c.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Status::OUT_OF_MEMORY)?;
                self.allocate(a, pitch.saturating_mul(d)).and_then(|_| self.caller.write_u64(b, pitch))
            }
            "cuMemAllocManaged" | "cudaMallocManaged" | "cuMemAllocHost" | "cuMemHostAlloc" | "cudaMallocHost"
            | "cudaHostAlloc" => match self.allocate(a, b)? {
                0 => Ok(()),
                address => self.share(address, b, call.name.ends_with("Managed")),
            },
            "cuMemFree" | "cudaFree" | "cuMemFreeAsync" | "cudaFreeAsync" | "cuMemFreeHost" | "cudaFreeHost" => {
                self.free(a)
            }
            "cuMemHostRegister" | "cudaHostRegister" => self.mirror(a, b, "registered".into()).map(drop),
            "cuMemHostUnregister" | "cudaHostUnregister" => {
                self.free(self.device_address(a).ok_or(Status::INVALID_VALUE)?)
            }
            "cuMemHostGetDevicePointer" | "cudaHostGetDevicePointer" => {
                self.caller.write_u64(a, self.device_address(b).ok_or(Status::INVALID_VALUE)?)
            }
            "heedfulMirror" => {
                let name = self.caller.read_string(d)?;
                self.mirror(b, c, name).and_then(|address| self.caller.write_u64(a, address))
            }
            "cuMemGetInfo" | "cudaMemGetInfo" => {
                self.caller.offer(a, &self.device.memory.available().to_ne_bytes())?;
                self.caller.offer(b, &Memory::CAPACITY.to_ne_bytes())
            }
            "cuMemGetAddressRange" => {
                let allocation = self.device.memory.allocation(c).ok_or(Status::NOT_FOUND)?;
                self.caller.offer(a, &allocation.address.to_ne_bytes())?;
                self.caller.offer(b, &allocation.bytes.to_ne_bytes())
            }
            "cuPointerGetAttribute" => self.pointer_attribute(call, a, b as u32, c),
            "cudaPointerGetAttributes" => {
                let (device, host) = self.both_addresses(b);
                let kind = match (device, host) {
                    (None, _) => 0,
                    (_, None) => 2,
                    _ if self.mirror_at(b).is_some_and(|(_, mirror)| mirror.is_managed) => 3,
                    _ => 1,
                };
                self.caller
                    .write(a, [kind, device.unwrap_or(0), host.unwrap_or(0)].map(u64::to_ne_bytes).as_flattened())
            }
            "cuMemPoolCreate" | "cudaMemPoolCreate" => self.issue(a).map(drop),
            "cuDeviceGetDefaultMemPool"
            | "cudaDeviceGetDefaultMemPool"
            | "cuDeviceGetMemPool"
            | "cudaDeviceGetMemPool" => self.caller.write_u64(a, DEFAULT_POOL),
            "cuMemPoolSetAttribute"
            | "cudaMemPoolSetAttribute"
            | "cuMemPoolDestroy"
            | "cudaMemPoolDestroy"
            | "cuMemPoolTrimTo"
            | "cudaMemPoolTrimTo"
            | "cuDeviceSetMemPool"
            | "cudaDeviceSetMemPool"
            | "cuMemAdvise"
            | "cudaMemAdvise"
            | "cuMemPrefetchAsync"
            | "cudaMemPrefetchAsync"
            | "cuPointerSetAttribute" => Ok(()),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Stores the address at `result`; null for no bytes.
    fn allocate(&mut self, result: u64, bytes: u64) -> Result<u64> {
        self.allocations += 1;
        let name = format!("buffer{}", self.allocations);
        let address = if bytes == 0 { 0 } else { self.device.memory.allocate(bytes, name)? };
        self.caller.write_u64(result, address).map(|()| address)
    }

    fn free(&mut self, address: u64) -> Result {
        if address != 0 {
            self.device.memory.free(address)?;
        }
        match self.mirrors.remove(&address) {
            Some(Mirror { host, bytes, .. }) if host == address => self.caller.unmap(host, bytes),
            _ => Ok(()),
        }
    }

    /// Gives the process an allocation of the device's, at the same address.
    pub(super) fn share(&mut self, address: u64, bytes: u64, is_managed: bool) -> Result {
        let host = self.caller.map(address, bytes)?;
        self.mirrors.insert(address, Mirror { host, bytes, is_managed });
        Ok(())
    }

    /// Gives the device some memory of the process's, at another address.
    fn mirror(&mut self, host: u64, bytes: u64, name: String) -> Result<u64> {
        let address = self.device.memory.allocate(bytes, name)?;
        self.mirrors.insert(address, Mirror { host, bytes, is_managed: false });
        Ok(address)
    }

    fn mirror_at(&self, address: u64) -> Option<(u64, Mirror)> {
        let (&start, &mirror) = self.mirrors.range(..=address).next_back()?;
        (address - start < mirror.bytes).then_some((start, mirror))
    }

    /// Where the process keeps the byte that has this address on the device, if it does.
    pub(super) fn host_address(&self, address: u64) -> Option<u64> {
        self.mirror_at(address).map(|(start, mirror)| mirror.host + (address - start))
    }

    fn device_address(&self, host: u64) -> Option<u64> {
        self.mirrors.iter().find_map(|(start, mirror)| {
            host.checked_sub(mirror.host).filter(|&offset| offset < mirror.bytes).map(|offset| start + offset)
        })
    }

    /// A pointer as the device knows it, and as the host does.
    fn both_addresses(&self, pointer: u64) -> (Option<u64>, Option<u64>) {
        match self.device.memory.allocation(pointer) {
            Some(_) => (Some(pointer), self.host_address(pointer)),
            None => (self.device_address(pointer), Some(pointer)),
        }
    }

    /// Answers for a `CUpointer_attribute`.
    fn pointer_attribute(&mut self, call: &Call, result: u64, which: u32, pointer: u64) -> Result {
        let (device, host) = self.both_addresses(pointer);
        let device = device.ok_or(Status::INVALID_VALUE)?;
        let allocation = self.device.memory.allocation(device).ok_or(Status::INVALID_VALUE)?.clone();
        let is_managed = self.mirror_at(device).is_some_and(|(_, mirror)| mirror.is_managed);
        let context = self.thread(call).contexts.last().copied().unwrap_or(FIRST_HANDLE);
        match which {
            1 => self.caller.write_u64(result, context),
            2 => self.caller.write_u32(result, if host.is_some() && !is_managed { 1 } else { 2 }),
            3 => self.caller.write_u64(result, device),
            4 => self.caller.write_u64(result, host.ok_or(Status::INVALID_VALUE)?),
            7 | 11 => self.caller.write_u64(result, allocation.address),
            8 => self.caller.write_u32(result, is_managed.into()),
            9 => self.caller.write_u32(result, 0),
            12 => self.caller.write_u64(result, allocation.bytes),
            _ => Err(Refusal::unsupported(format!("pointer attribute {which} is not modelled"), "do without it")),
        }
    }

    /// Copies every mirror to the device, and returns what each chunk held: its two addresses, and its bytes.
    pub(super) fn upload_mirrors(&mut self) -> Result<Vec<(u64, u64, Vec<u8>)>> {
        let mut chunks = Vec::new();
        for (&address, mirror) in &self.mirrors {
            for offset in (0..mirror.bytes).step_by(CHUNK_BYTES as usize) {
                let data = self.caller.read(mirror.host + offset, CHUNK_BYTES.min(mirror.bytes - offset))?;
                self.device.memory.write(address + offset, &data)?;
                chunks.push((address + offset, mirror.host + offset, data));
            }
        }
        Ok(chunks)
    }

    /// Copies back only what a kernel changed, since the rest may be read-only or in another thread's hands.
    pub(super) fn download_mirrors(&mut self, chunks: Vec<(u64, u64, Vec<u8>)>) -> Result {
        const PAGE: usize = PAGE_BYTES as usize;
        for (address, host, before) in chunks {
            let mut after = vec![0; before.len()];
            self.device.memory.read(address, &mut after)?;
            let changed: Vec<_> = before.chunks(PAGE).zip(after.chunks(PAGE)).map(|(old, new)| old != new).collect();
            let mut start = 0;
            for run in changed.chunk_by(|first, second| first == second) {
                let end = after.len().min(start + run.len() * PAGE);
                if run[0] {
                    self.caller.write(host + start as u64, &after[start..end])?;
                }
                start = end;
            }
        }
        Ok(())
    }
}
