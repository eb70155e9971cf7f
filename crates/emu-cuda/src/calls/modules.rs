//! Modules, and the kernels and variables in them.

use std::collections::HashMap;

use heedful_emu::{Allocation, Kernel, Module};

use super::functions::Function;
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

/// Values of `CUjit_option`: a log's buffer, which is followed by the option for its size.
const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;

/// Something that a program announced at its start: its fatbin, and the address of its name.
#[derive(Clone, Copy)]
struct Registered {
    fatbin: u64,
    name: u64,
}

#[derive(Default)]
pub(super) struct Code {
    /// By handle, which for a registered fatbin is its address. A failure is kept, so that it is reported once.
    modules: HashMap<u64, std::result::Result<Module, Status>>,
    /// By handle, which for a registered kernel is the address of its stub on the host.
    functions: HashMap<u64, Function>,
    /// The handles of the kernels that were looked up by module and name.
    named: HashMap<(u64, String), u64>,
    /// Kernels and variables, by their addresses on the host.
    registered: HashMap<u64, Registered>,
    /// `__managed__` variables whose pointers on the host have yet to be set.
    managed: Vec<(u64, Registered)>,
    loaded: usize,
}

impl Code {
    /// Nothing is read until it is used, since a library may register thousands of kernels.
    pub(super) fn register(&mut self, call: &ApiCall) {
        let [fatbin, host, _, name, ..] = call.words;
        match call.name {
            // A library that was closed may have left others at the same addresses.
            "__cudaRegisterFatBinary" => _ = self.modules.remove(&fatbin),
            "__cudaRegisterFunction" | "__cudaRegisterVar" | "__cudaRegisterManagedVar" => {
                self.functions.remove(&host);
                self.registered.insert(host, Registered { fatbin, name });
                if call.name == "__cudaRegisterManagedVar" {
                    self.managed.push((host, Registered { fatbin, name }));
                }
            }
            _ => {}
        }
    }
}

impl Process {
    pub(super) fn modules(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, e, ..] = call.words;
        match call.name.replace("cudaLibrary", "cuLibrary").as_str() {
            "cuModuleLoad" | "cuLibraryLoadFromFile" => {
                let path = self.caller.read_string(b)?;
                let ptx = self.ptx_in_file(call, &path)?;
                let module = self.device.load(&path, &ptx)?;
                self.keep(a, module)
            }
            "cuModuleLoadData" | "cuModuleLoadFatBinary" => {
                self.require_context(call)?;
                self.load(b).and_then(|module| self.keep(a, module))
            }
            "cuModuleLoadDataEx" => self.require_context(call).and_then(|()| self.load_with_logs(a, b, c as u32, d, e)),
            "cuLibraryLoadData" => self.load_with_logs(a, b, e as u32, c, d),
            "cuModuleUnload" | "cuLibraryUnload" => {
                let module = self.module(a)?;
                self.code.modules.remove(&a);
                for (_, handle) in self.code.named.extract_if(|(owner, _), _| *owner == a) {
                    self.code.functions.remove(&handle);
                }
                Ok(self.device.unload(&module)?)
            }
            "cuModuleGetFunction" | "cuLibraryGetKernel" => {
                let name = self.caller.read_string(c)?;
                let kernel = self.module(b)?.kernel(&name).ok_or(Status::NOT_FOUND)?;
                let handle = self.name_function(b, kernel);
                self.caller.write_u64(a, handle)
            }
            "cuModuleGetFunctionCount" | "cuLibraryGetKernelCount" => {
                self.module(b).and_then(|module| self.caller.write_u32(a, module.kernels().len() as u32))
            }
            "cuModuleEnumerateFunctions" | "cuLibraryEnumerateKernels" => {
                (0..u64::from(b as u32)).zip(self.module(c)?.kernels()).try_for_each(|(index, kernel)| {
                    let handle = self.name_function(c, kernel);
                    self.caller.write_u64(a.wrapping_add(8 * index), handle)
                })
            }
            "cuModuleGetGlobal" | "cuLibraryGetGlobal" => {
                let (module, name) = (self.module(c)?, self.caller.read_string(d)?);
                let variable = module.variable(&name).ok_or(Status::NOT_FOUND)?;
                self.caller.offer(a, &variable.address.to_ne_bytes())?;
                self.caller.offer(b, &variable.bytes.to_ne_bytes())
            }
            // A kernel, its function and its stub share one handle, as do a library and its module.
            "cuKernelGetFunction"
            | "cuLibraryGetModule"
            | "__cudaGetKernel"
            | "cudaGetKernel"
            | "cudaGetFuncBySymbol" => self.caller.write_u64(a, b),
            "cuModuleGetLoadingMode" => self.caller.write_u32(a, 2),
            "cudaGetSymbolAddress" => self.symbol(b).and_then(|variable| self.caller.write_u64(a, variable.address)),
            "cudaGetSymbolSize" => self.symbol(b).and_then(|variable| self.caller.write_u64(a, variable.bytes)),
            "__cudaInitModule" => {
                self.registered_module(a)?;
                self.return_value(1);
                Ok(())
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    fn load(&mut self, image: u64) -> Result<Module> {
        let ptx = self.ptx_at(image)?;
        self.code.loaded += 1;
        Ok(self.device.load(&format!("module{}.ptx", self.code.loaded), &ptx)?)
    }

    fn keep(&mut self, result: u64, module: Module) -> Result {
        self.issue(result).map(|handle| _ = self.code.modules.insert(handle, Ok(module)))
    }

    fn load_with_logs(&mut self, result: u64, image: u64, count: u32, options: u64, values: u64) -> Result {
        let options = self.caller.read_u32s(options, count.into())?;
        let values = self.caller.read_u64s(values, count.into())?;
        let value =
            |wanted| options.iter().zip(&values).find(|(option, _)| **option == wanted).map(|(_, value)| *value);
        let module = self.load(image);
        let errors = match &module {
            Err(Refusal::Found(_, findings)) => heedful_emu::Error::Module(findings.clone()).to_string(),
            _ => String::new(),
        };
        for (log, text) in [(INFO_LOG, ""), (ERROR_LOG, &errors)] {
            if let (Some(buffer @ 1..), Some(capacity)) = (value(log), value(log + 1)) {
                self.caller.write_string(buffer, capacity as u32, text)?;
            }
        }
        self.keep(result, module?)
    }

    fn module(&self, handle: u64) -> Result<Module> {
        let mistake = || format!("was given {handle:#x}, which is no loaded module; load one first");
        Ok(self
            .code
            .modules
            .get(&handle)
            .ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))?
            .clone()?)
    }

    fn registered_module(&mut self, fatbin: u64) -> Result<Module> {
        if let Some(known) = self.code.modules.get(&fatbin) {
            return Ok(known.clone()?);
        }
        self.code.modules.insert(fatbin, Err(Status::NO_BINARY_FOR_GPU));
        let module = self.load(fatbin)?;
        self.code.modules.insert(fatbin, Ok(module.clone()));
        let managed: Vec<_> = self.code.managed.extract_if(.., |(_, variable)| variable.fatbin == fatbin).collect();
        for (pointer, registered) in managed {
            let Some(variable) = module.variable(&self.caller.read_string(registered.name)?) else { continue };
            let mut initial = vec![0; variable.bytes as usize];
            self.device.memory.read(variable.address, &mut initial)?;
            self.share(variable.address, variable.bytes, true)?;
            self.caller.write(variable.address, &initial)?;
            self.caller.write_u64(pointer, variable.address)?;
            // The program names such a variable by where its pointer points.
            self.code.registered.insert(variable.address, registered);
        }
        Ok(module)
    }

    fn name_function(&mut self, module: u64, kernel: Kernel) -> u64 {
        let unused = self.new_handle();
        let handle = *self.code.named.entry((module, kernel.name().into())).or_insert(unused);
        self.code.functions.entry(handle).or_insert_with(|| Function::new(kernel));
        handle
    }

    pub(super) fn function(&mut self, handle: u64) -> Result<&mut Function> {
        if let (false, Some(&registered)) =
            (self.code.functions.contains_key(&handle), self.code.registered.get(&handle))
        {
            let name = self.caller.read_string(registered.name)?;
            let kernel = self.registered_module(registered.fatbin)?.kernel(&name);
            self.code.functions.extend(kernel.map(|kernel| (handle, Function::new(kernel))));
        }
        let mistake = || format!("was given {handle:#x}, which is no kernel of a loaded module; pass one that is");
        self.code.functions.get_mut(&handle).ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))
    }

    /// The device's variable that the host knows by this address.
    pub(super) fn symbol(&mut self, host: u64) -> Result<Allocation> {
        let unknown = || {
            let mistake = format!("was given {host:#x}; pass a `__device__` or `__constant__` variable itself");
            Refusal::Invalid(Status::INVALID_SYMBOL, mistake)
        };
        let registered = *self.code.registered.get(&host).ok_or_else(unknown)?;
        let name = self.caller.read_string(registered.name)?;
        self.registered_module(registered.fatbin)?.variable(&name).cloned().ok_or_else(unknown)
    }
}
