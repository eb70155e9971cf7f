//! Allocations, pools and pointers.

use heedful_emu::{Element, Footprint, Memory, Touch};

use super::mirrors::Sort;
use super::{FIRST_HANDLE, Process, Refusal, Result, Status};
use crate::caller::ApiCall;

const PITCH_ALIGNMENT: u64 = 512;
const DEFAULT_POOL: u64 = FIRST_HANDLE + 8;

/// Values of `CUmemPool_attribute`: bytes reserved and bytes used, now and at their peak.
const POOL_BYTES: [u32; 2] = [5, 7];
const POOL_PEAKS: [u32; 2] = [6, 8];

impl Process {
    pub(super) fn memory(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, e, ..] = call.words;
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
            "cuMemFree" | "cudaFree" | "cuMemFreeHost" | "cudaFreeHost" => self.free_when_idle(a),
            "cuMemFreeAsync" | "cudaFreeAsync" => {
                let whole = self.device.memory.allocation(a).map(|allocation| (Touch::Write, a..a + allocation.bytes));
                if !self.graphs.allocations.remove(&a) {
                    self.release_on(call.stream(b), &Footprint::from_iter(whole));
                }
                self.free(a)
            }
            "cuMemHostRegister" | "cudaHostRegister" => {
                self.mirror(a, b, "registered".into(), Sort::Registered).map(drop)
            }
            "cuMemHostUnregister" | "cudaHostUnregister" => {
                self.free_when_idle(self.device_address(a).ok_or(Status::INVALID_VALUE)?)
            }
            "cuMemHostGetDevicePointer" | "cudaHostGetDevicePointer" => {
                self.caller.write_u64(a, self.device_address(b).ok_or(Status::INVALID_VALUE)?)
            }
            "heedfulMirror" => {
                let (name, sort) = (self.caller.read_string(d)?, Sort::Tensor { has_marks: e != 0 });
                self.mirror(b, c, name, sort).and_then(|address| self.caller.write_u64(a, address))
            }
            "heedfulNameAllocation" => self.caller.read_string(b).map(|name| self.device.memory.rename(a, name)),
            "heedfulDeclare" => {
                // Only values need it. The checks of layouts trust a declaration, and a view's may be misleading.
                let start = self.device.memory.allocation(a).map(|allocation| allocation.address);
                if let Some((start, element)) = start.zip(Element::from_driver(b as u32))
                    && !self.device.options.watch.lines.is_empty()
                {
                    self.device.memory.declare(start, element, &[c, d]);
                }
                Ok(())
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
                    _ if self.mirror_at(b).is_some_and(|(_, mirror)| mirror.sort == Sort::Managed) => 3,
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
            "cuMemPoolGetAttribute" | "cudaMemPoolGetAttribute" if POOL_BYTES.contains(&(b as u32)) => {
                self.caller.write_u64(c, self.used_bytes())
            }
            "cuMemPoolGetAttribute" | "cudaMemPoolGetAttribute" if POOL_PEAKS.contains(&(b as u32)) => {
                self.caller.write_u64(c, self.peak_bytes)
            }
            "cuMemPoolSetAttribute" | "cudaMemPoolSetAttribute" if POOL_PEAKS.contains(&(b as u32)) => {
                self.peak_bytes = self.used_bytes();
                Ok(())
            }
            // What graphs allocate is counted with the pool.
            "cuDeviceGetGraphMemAttribute" | "cudaDeviceGetGraphMemAttribute" => self.caller.write_u64(c, 0),
            "cuMemPoolSetAttribute"
            | "cudaMemPoolSetAttribute"
            | "cuDeviceSetGraphMemAttribute"
            | "cudaDeviceSetGraphMemAttribute"
            | "cuMemPoolDestroy"
            | "cudaMemPoolDestroy"
            | "cuDeviceGraphMemTrim"
            | "cudaDeviceGraphMemTrim"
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
        self.graphs.note_allocation(address);
        self.peak_bytes = self.peak_bytes.max(self.used_bytes());
        self.caller.write_u64(result, address).map(|()| address)
    }

    fn used_bytes(&self) -> u64 {
        Memory::CAPACITY - self.device.memory.available()
    }

    /// The driver waits for the whole device before it frees anything.
    fn free_when_idle(&mut self, address: u64) -> Result {
        self.order.wait_for_all();
        self.lift_guards().and_then(|()| self.free(address))
    }

    pub(super) fn free(&mut self, address: u64) -> Result {
        if address != 0 {
            self.device.memory.free(address)?;
        }
        match self.mirrors.remove(&address) {
            Some(mirror) if mirror.host == address => self.caller.unmap(address, mirror.bytes),
            _ => Ok(()),
        }
    }

    /// A pointer as the device knows it, and as the host does.
    fn both_addresses(&self, pointer: u64) -> (Option<u64>, Option<u64>) {
        match self.device.memory.allocation(pointer) {
            Some(_) => (Some(pointer), self.host_address(pointer)),
            None => (self.device_address(pointer), Some(pointer)),
        }
    }

    /// Answers for a `CUpointer_attribute`.
    fn pointer_attribute(&mut self, call: &ApiCall, result: u64, which: u32, pointer: u64) -> Result {
        let (device, host) = self.both_addresses(pointer);
        let device = device.ok_or(Status::INVALID_VALUE)?;
        let allocation = self.device.memory.allocation(device).ok_or(Status::INVALID_VALUE)?.clone();
        let is_managed = self.mirror_at(device).is_some_and(|(_, mirror)| mirror.sort == Sort::Managed);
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
}
