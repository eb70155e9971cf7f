//! A kernel's attributes, and how many of its blocks would fit on the device.

use std::collections::HashMap;

use heedful_emu::{Arch, Kernel};

use super::attributes::DEFAULT_SHARED_BYTES;
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

/// Values of `CUfunction_attribute`, and of `cudaFuncAttribute`.
const MAX_THREADS: u32 = 0;
const STATIC_SHARED: u32 = 1;
const REGISTERS: u32 = 4;
const PTX_VERSION: u32 = 5;
const BINARY_VERSION: u32 = 6;
pub(super) const MAX_DYNAMIC_SHARED: u32 = 8;
pub(super) const CLUSTER_WIDTH: u32 = 11;
const CLUSTER_DEPTH: u32 = 13;
pub(super) const NON_PORTABLE_CLUSTER: u32 = 14;

/// Only machine code has a count of registers. This one never limits occupancy.
const NOMINAL_REGISTERS: u32 = 32;

#[derive(Clone)]
pub(super) struct Function {
    pub kernel: Kernel,
    /// What its source calls its parameters, if the program said.
    pub parameter_names: Vec<String>,
    /// The attributes that the program has set.
    chosen: HashMap<u32, u32>,
}

impl Function {
    pub(super) fn new(kernel: Kernel) -> Self {
        Self { kernel, parameter_names: Vec::new(), chosen: HashMap::new() }
    }

    pub(super) fn attribute(&self, which: u32, arch: Arch) -> u32 {
        let (major, minor) = arch.compute_capability();
        self.chosen.get(&which).copied().unwrap_or(match which {
            MAX_THREADS => self.kernel.max_threads(),
            STATIC_SHARED => self.kernel.static_shared_bytes(),
            REGISTERS => NOMINAL_REGISTERS,
            PTX_VERSION | BINARY_VERSION => 10 * major + minor,
            MAX_DYNAMIC_SHARED => DEFAULT_SHARED_BYTES.saturating_sub(self.kernel.static_shared_bytes()),
            CLUSTER_WIDTH..=CLUSTER_DEPTH => {
                self.kernel.required_cluster().map_or(0, |cluster| cluster[(which - CLUSTER_WIDTH) as usize])
            }
            _ => 0,
        })
    }

    fn blocks_per_multiprocessor(&self, threads: u32, dynamic_shared: u64, arch: Arch) -> u32 {
        if !(1..=self.kernel.max_threads()).contains(&threads) {
            return 0;
        }
        arch.resident_blocks(threads, dynamic_shared.saturating_add(self.kernel.static_shared_bytes().into()))
    }
}

impl Process {
    pub(super) fn functions(&mut self, call: &ApiCall) -> Result {
        let ([a, b, c, d, e, f, ..], arch) = (call.words, self.device.arch());
        match call.name.trim_end_matches("WithFlags") {
            "cuFuncSetAttribute" | "cudaFuncSetAttribute" | "cudaKernelSetAttributeForDevice" => {
                self.set_attribute(a, b as u32, c as u32)
            }
            "cuKernelSetAttribute" => self.set_attribute(c, a as u32, b as u32),
            "cuFuncGetAttribute" | "cuKernelGetAttribute" => {
                let value = self.function(c)?.attribute(b as u32, arch);
                self.caller.write_u32(a, value)
            }
            "cudaFuncGetAttributes" => {
                let function = self.function(b)?;
                let sizes = (1..=3).flat_map(|which| u64::from(function.attribute(which, arch)).to_ne_bytes());
                let order =
                    [MAX_THREADS].into_iter().chain(REGISTERS..=CLUSTER_DEPTH).chain([15, NON_PORTABLE_CLUSTER]);
                let bytes: Vec<_> =
                    sizes.chain(order.flat_map(|which| function.attribute(which, arch).to_ne_bytes())).collect();
                self.caller.write(a, &bytes)
            }
            "cuFuncGetName" | "cuKernelGetName" | "cudaFuncGetName" => {
                let kernel = self.function(b)?.kernel.clone();
                self.constant_string(kernel.name()).and_then(|name| self.caller.write_u64(a, name))
            }
            "cuFuncGetParamInfo" | "cuKernelGetParamInfo" | "cudaFuncGetParamInfo" => {
                let parameter =
                    self.function(a)?.kernel.parameters().get(b as usize).ok_or(Status::INVALID_VALUE)?.clone();
                self.caller.offer(c, &parameter.offset.to_ne_bytes())?;
                self.caller.offer(d, &parameter.bytes.to_ne_bytes())
            }
            "heedfulNameParameters" => {
                self.function(a)?.parameter_names = self.caller.read_string(b)?.lines().map(String::from).collect();
                Ok(())
            }
            "cuFuncLoad"
            | "cuFuncSetCacheConfig"
            | "cudaFuncSetCacheConfig"
            | "cuKernelSetCacheConfig"
            | "cuFuncSetSharedMemConfig"
            | "cudaFuncSetSharedMemConfig" => self.function(a).map(drop),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor" | "cudaOccupancyMaxActiveBlocksPerMultiprocessor" => {
                let blocks = self.function(b)?.blocks_per_multiprocessor(c as u32, d, arch);
                self.caller.write_u32(a, blocks)
            }
            "cuOccupancyAvailableDynamicSMemPerBlock" | "cudaOccupancyAvailableDynamicSMemPerBlock" => {
                let function = self.function(b)?;
                let room = arch.max_shared_bytes().saturating_sub(function.kernel.static_shared_bytes());
                let fits = |&bytes: &u32| function.blocks_per_multiprocessor(d as u32, bytes.into(), arch) >= c as u32;
                let bytes = (0..=room).rev().find(fits).ok_or(Status::INVALID_VALUE)?;
                self.caller.write_u32(a, bytes)
            }
            "cuOccupancyMaxPotentialBlockSize" => {
                let function = self.function(c)?;
                let threads = function.kernel.max_threads().min(if f as u32 == 0 { u32::MAX } else { f as u32 });
                let blocks = function.blocks_per_multiprocessor(threads, e, arch) * arch.multiprocessors();
                self.caller.write_u32(a, blocks).and_then(|()| self.caller.write_u32(b, threads))
            }
            "cuOccupancyMaxActiveClusters" | "cudaOccupancyMaxActiveClusters" => {
                let launch = self.configuration(call, c)?;
                let function = self.function(b)?;
                let volume = |sizes: [u32; 3]| sizes.into_iter().fold(1, u32::saturating_mul);
                let blocks = function.blocks_per_multiprocessor(volume(launch.block), launch.shared_bytes.into(), arch);
                let cluster = launch.cluster.or(function.kernel.required_cluster()).map_or(1, volume).max(1);
                self.caller.write_u32(a, blocks * arch.multiprocessors() / cluster)
            }
            "cuOccupancyMaxPotentialClusterSize" | "cudaOccupancyMaxPotentialClusterSize" => {
                self.caller.write_u32(a, arch.max_cluster_blocks().min(super::launches::PORTABLE_CLUSTER))
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    fn set_attribute(&mut self, handle: u64, which: u32, value: u32) -> Result {
        let arch = self.device.arch();
        let function = self.function(handle)?;
        let room = arch.max_shared_bytes().saturating_sub(function.kernel.static_shared_bytes());
        if which < MAX_DYNAMIC_SHARED {
            return Err(Refusal::invalid(format!("was given attribute {which}, which can only be read")));
        }
        if which == MAX_DYNAMIC_SHARED && value > room {
            let name = function.kernel.name();
            return Err(Refusal::invalid(format!(
                "asks for {value} bytes of dynamic shared memory, but on {arch} `{name}` has room for {room}"
            )));
        }
        function.chosen.insert(which, value);
        Ok(())
    }
}
