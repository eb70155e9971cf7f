//! Launching kernels.

use std::ops::Range;

use heedful_emu::{Error, Finding, Kernel, Launch};

use super::functions::{CLUSTER_WIDTH, Function, MAX_DYNAMIC_SHARED, NON_PORTABLE_CLUSTER};
use super::graphs::Work;
use super::order::{Stream, Task};
use super::{Process, Refusal, Result, Status, halves};
use crate::caller::ApiCall;
use crate::{Event, Launched};

/// The most blocks that a cluster may have without opting in to more.
pub(super) const PORTABLE_CLUSTER: u32 = 8;

/// A launch attribute is an id, and from its second word a value.
const ATTRIBUTE_WORDS: u64 = 9;
const ATTRIBUTE_COOPERATIVE: u32 = 2;
const ATTRIBUTE_CLUSTER: u32 = 4;

/// The keys of a launch's `extra` list.
const EXTRA_BUFFER: u64 = 1;
const EXTRA_BUFFER_SIZE: u64 = 2;

/// A `dim3` is passed in two words.
fn dim3(xy: u64, z: u64) -> [u32; 3] {
    let [x, y] = halves(xy);
    [x, y, z as u32]
}

fn shape(grid: [u32; 3], block: [u32; 3], shared_bytes: u64) -> Launch {
    Launch { shared_bytes: shared_bytes.try_into().unwrap_or(u32::MAX), ..Launch::new(grid, block, Vec::new()) }
}

impl Process {
    pub(super) fn launches(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, e, f, g, h, i, parameters, extra, _] = call.words;
        let narrow = |sizes: [u64; 3]| sizes.map(|size| size as u32);
        let driver_shape = || shape(narrow([b, c, d]), narrow([e, f, g]), (h as u32).into());
        let runtime_shape = || shape(dim3(b, c), dim3(d, e), g);
        match call.name {
            "cuLaunchKernel" => self.launch(call, i, a, driver_shape(), parameters, extra),
            "cudaLaunchKernel" | "__cudaLaunchKernel" => self.launch(call, h, a, runtime_shape(), f, 0),
            "cuLaunchKernelEx" | "cudaLaunchKernelExC" => {
                let ([.., stream], launch) = (self.caller.read_words::<5>(a)?, self.configuration(call, a)?);
                self.launch(call, stream, b, launch, c, if call.is_runtime { 0 } else { d })
            }
            "cuLaunchCooperativeKernel" => {
                self.cooperative(driver_shape()).and_then(|launch| self.launch(call, i, a, launch, parameters, 0))
            }
            "cudaLaunchCooperativeKernel" => {
                self.cooperative(runtime_shape()).and_then(|launch| self.launch(call, h, a, launch, f, 0))
            }
            "__cudaPushCallConfiguration" => {
                self.thread(call).configurations.push([a, b, c, d, e, f]);
                Ok(())
            }
            "__cudaPopCallConfiguration" => {
                let words = self.thread(call).configurations.pop().ok_or(Status::INVALID_VALUE)?.map(u64::to_ne_bytes);
                let bytes = words.as_flattened();
                [(a, 0..12), (b, 16..28), (c, 32..40), (d, 40..48)]
                    .into_iter()
                    .try_for_each(|(result, part)| self.caller.write(result, &bytes[part]))
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Reads a `CUlaunchConfig` or a `cudaLaunchConfig_t`, which differ only in the width of the shared size.
    pub(super) fn configuration(&mut self, call: &ApiCall, address: u64) -> Result<Launch> {
        let [grid_xy, middle, block_yz, shared, _stream, attributes, count] = self.caller.read_words(address)?;
        let ([_, block_x], [block_y, block_z]) = (halves(middle), halves(block_yz));
        let shared = if call.is_runtime { shared } else { (shared as u32).into() };
        let mut launch = shape(dim3(grid_xy, middle), [block_x, block_y, block_z], shared);
        let attributes = self.caller.read_u64s(attributes, ATTRIBUTE_WORDS * u64::from(count as u32))?;
        for attribute in attributes.chunks(ATTRIBUTE_WORDS as usize) {
            match attribute[0] as u32 {
                ATTRIBUTE_COOPERATIVE if attribute[1] as u32 != 0 => launch = self.cooperative(launch)?,
                ATTRIBUTE_CLUSTER => launch.cluster = Some(dim3(attribute[1], attribute[2])),
                // The others concern speed and overlap.
                _ => {}
            }
        }
        Ok(launch)
    }

    /// Gives a launch the memory at which its blocks meet.
    fn cooperative(&mut self, launch: Launch) -> Result<Launch> {
        let (memory, bytes) = (&mut self.device.memory, Launch::GRID_WORKSPACE_BYTES);
        let address = self.grid_workspace.map_or_else(|| memory.allocate(bytes, "the grid's barrier"), Ok)?;
        memory.fill(address, &[0], bytes)?;
        self.grid_workspace = Some(address);
        Ok(Launch { grid_workspace: Some(address), ..launch })
    }

    fn launch(
        &mut self,
        call: &ApiCall,
        stream: u64,
        handle: u64,
        mut launch: Launch,
        pointers: u64,
        extra: u64,
    ) -> Result {
        let (stream, function) = (call.stream(stream), self.function(handle)?.clone());
        let chosen_cluster = [0, 1, 2].map(|axis| function.attribute(CLUSTER_WIDTH + axis, self.device.arch()));
        launch.cluster = launch.cluster.or(Some(chosen_cluster).filter(|cluster| !cluster.contains(&0)));
        let unreadable = match (pointers, extra) {
            (0, 1..) => self.packed_arguments(extra).map(|bytes| launch.parameters = bytes).map(|()| None)?,
            _ => self.gather_arguments(&function.kernel, pointers, &mut launch.parameters)?,
        };
        match unreadable.or_else(|| self.missing_opt_in(&function, &launch)) {
            None => self.perform(call, stream, vec![Work::Launch(function, launch)]),
            objection => self.start(call, stream, &function, launch, objection),
        }
    }

    /// Runs a kernel unless there is an objection, and reports the launch either way.
    pub(super) fn start(
        &mut self,
        call: &ApiCall,
        stream: Stream,
        function: &Function,
        launch: Launch,
        objection: Option<Vec<Finding>>,
    ) -> Result {
        let mut launched = Launched::new(&function.kernel, launch, &self.device.memory);
        for (argument, name) in launched.arguments.iter_mut().zip(&function.parameter_names) {
            argument.name.clone_from(name);
        }
        let mut copied_back = Ok(());
        match objection {
            Some(objection) => launched.report.findings = objection,
            None => {
                self.lend_mirrors()?;
                launched.run(&mut self.device, &function.kernel);
                copied_back = self.take_back_mirrors();
                // Every cooperative launch borrows the same workspace, where a GPU would give each its own.
                let is_own = |(_, range): &(_, Range<u64>)| {
                    self.grid_workspace.is_none_or(|at| !(at..at + Launch::GRID_WORKSPACE_BYTES).contains(&range.start))
                };
                let footprint = launched.report.footprint.iter().filter(is_own).collect();
                let name = format!("the kernel `{}`{}", launched.title(), self.thread(call).place);
                let race = self.issue_on(stream, Task { name, footprint });
                let kernel = Some(launched.kernel.clone());
                launched.report.findings.extend(race.map(|race| Finding { kernel, ..race }));
            }
        }

        self.weigh(&mut launched.report.findings);
        let (ran, output) = (launched.ran, std::mem::take(&mut launched.report.output));
        self.launch_failed |= ran && !launched.report.completed;
        (self.observer)(Event::Launched(launched.into()));
        if !output.is_empty() {
            self.caller.print(&output)?;
        }
        if ran { copied_back } else { Err(Status::INVALID_VALUE.into()) }
    }

    /// Follows one pointer for each parameter, up to the first that leads nowhere, for which it returns a finding.
    fn gather_arguments(
        &mut self,
        kernel: &Kernel,
        pointers: u64,
        packed: &mut Vec<u8>,
    ) -> Result<Option<Vec<Finding>>> {
        let declared = kernel.parameters().len();
        for (index, parameter) in kernel.parameters().iter().enumerate() {
            let pointer = self.caller.read_words(pointers.wrapping_add(8 * index as u64));
            let fault = match pointer.map(|[pointer]| (pointer, self.caller.read(pointer, parameter.bytes as u64))) {
                Ok((_, Ok(bytes))) => {
                    packed.resize(parameter.offset, 0);
                    packed.extend(bytes);
                    continue;
                }
                Ok((_, Err(Refusal::Gone))) | Err(Refusal::Gone) => return Err(Refusal::Gone),
                Ok((pointer, _)) if self.device.memory.allocation(pointer).is_some() => {
                    format!("is the device pointer {pointer:#x} itself, not its address")
                }
                Ok((pointer, _)) => {
                    format!("is {pointer:#x}, which points to nothing, so the list seems to hold only {index}")
                }
                Err(_) => "cannot be read".into(),
            };
            let reason = format!(
                "it declares {declared} parameters, but entry {index} of the argument list, for `{}`, {fault}",
                parameter.name
            );
            let mut findings =
                refuse(kernel, reason, "pass the address of one value for each parameter, in their order");
            findings[0].notes.push("NVIDIA's driver follows that entry, and crashes the program".into());
            return Ok(Some(findings));
        }
        Ok(None)
    }

    /// The arguments of a launch that passes them as one buffer.
    fn packed_arguments(&mut self, mut extra: u64) -> Result<Vec<u8>> {
        let (mut buffer, mut size) = (0, 0);
        while self.caller.read_words(extra)? != [0] {
            match self.caller.read_words(extra)? {
                [EXTRA_BUFFER, address] => buffer = address,
                [EXTRA_BUFFER_SIZE, address] => [size] = self.caller.read_words(address)?,
                [key, _] => return Err(Refusal::invalid(format!("was given the key {key:#x}; end `extra` with null"))),
            }
            extra += 16;
        }
        self.caller.read(buffer, size)
    }

    /// What the hardware could do, but the driver refuses unless the program has asked for it.
    fn missing_opt_in(&self, function: &Function, launch: &Launch) -> Option<Vec<Finding>> {
        let attribute = |which| function.attribute(which, self.device.arch());
        let (shared, allowed) = (launch.shared_bytes, attribute(MAX_DYNAMIC_SHARED));
        let blocks = launch.cluster.map_or(1, |cluster| cluster.into_iter().fold(1, u32::saturating_mul));
        let (reason, attribute) = if shared > allowed {
            let reason = format!("it was given {shared} bytes of dynamic shared memory, but is allowed {allowed}");
            (reason, "MaxDynamicSharedMemorySize")
        } else if blocks > PORTABLE_CLUSTER && attribute(NON_PORTABLE_CLUSTER) == 0 {
            (
                format!("its clusters have {blocks} blocks, but are allowed {PORTABLE_CLUSTER}"),
                "NonPortableClusterSizeAllowed",
            )
        } else {
            return None;
        };
        Some(refuse(
            &function.kernel,
            reason,
            &format!("set `cudaFuncAttribute{attribute}`, or its like in the driver API"),
        ))
    }
}

fn refuse(kernel: &Kernel, reason: String, help: &str) -> Vec<Finding> {
    let findings = Error::InvalidLaunch { kernel: kernel.name().into(), reason }.into_findings();
    findings.into_iter().map(|finding| Finding { help: Some(help.into()), ..finding }).collect()
}
