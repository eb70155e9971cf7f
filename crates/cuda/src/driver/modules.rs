//! The driver's PTX compiler, and the modules that it has loaded into a context.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Mutex, PoisonError};

use heedful_core::{Error, Result};
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::{Kernel, Module, Target};

use super::api::{Api, Handle, Status, call, failure, text};
use super::{Card, Context, Function, cu};
use crate::Family;

const LOG_BYTES: usize = 8192;

/// Either turns the compiler off, when it is 1.
const SWITCHES: [&str; 2] = ["CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT"];

/// More than half of what a Hopper multiprocessor has, so that each CTA takes one, as those of decoding do.
const CLUSTER_PROBE_SHARED_BYTES: u32 = 128 << 10;

/// They are unloaded when this is dropped.
#[derive(Debug)]
pub(super) struct Modules {
    api: &'static Api,
    pub card: Card,
    pub context: Context,
    loaded: Mutex<Vec<Handle>>,
}

impl Modules {
    pub(super) fn new(card: Card, context: Context) -> Self {
        Self { api: context.api, card, context, loaded: Mutex::default() }
    }

    /// Loads an empty kernel, or says that the GPU is not available for want of a compiler.
    pub(super) fn probe(&self) -> Result<Function> {
        let has_clusters = Family::Hopper.runs_on(self.card.compute_capability);
        let shared_bytes = if has_clusters { CLUSTER_PROBE_SHARED_BYTES } else { 0 };
        let module = Module { shared_bytes, ..Kernel::new("heedful_probe", Target::Sm80, WARP_THREADS).finish() };
        // SAFETY: there is no image.
        self.check_compiler().and_then(|()| unsafe { self.load(&module, None) }).map_err(|error| match error {
            Error::Unsupported { device, reason } => Error::Unavailable { device, reason },
            other => other,
        })
    }

    /// That a kernel loads proves nothing: the driver takes it from its cache on disk, with or without a compiler.
    fn check_compiler(&self) -> Result<()> {
        if SWITCHES.iter().any(|name| std::env::var_os(name).is_some_and(|value| value == "1")) {
            return Err(failure(self.api, self.card.ordinal, "cuModuleLoadDataEx", Status::COMPILER_DISABLED));
        }
        let (_relaxed, mut link) = (self.api.outside_capture(self.card.ordinal)?, 0);
        // SAFETY: there are no options, and the pointer is to a local. Starting a link loads the compiler's library.
        unsafe {
            call!(self.cuLinkCreate_v2(0, null_mut(), null_mut(), &mut link))?;
            call!(self.cuLinkDestroy(link))
        }
    }

    /// # Safety
    /// As for [`Driver::load`](super::Driver::load).
    pub(super) unsafe fn load(&self, module: &Module, image: Option<&[u8]>) -> Result<Function> {
        let _relaxed = self.api.outside_capture(self.card.ordinal)?;
        let [ptx, name] =
            [&module.text, &module.name].map(|text| CString::new(text.as_str()).expect("we print no NUL"));
        let image = image.unwrap_or(ptx.as_bytes_with_nul());
        let (mut log, mut errors) = (vec![0u8; LOG_BYTES], vec![0u8; LOG_BYTES]);
        let (mut options, mut values): (Vec<_>, Vec<*mut c_void>) = [
            (cu::JIT_INFO_LOG_BUFFER, log.as_mut_ptr().cast()),
            (cu::JIT_INFO_LOG_BUFFER_SIZE_BYTES, without_provenance_mut(LOG_BYTES)),
            (cu::JIT_ERROR_LOG_BUFFER, errors.as_mut_ptr().cast()),
            (cu::JIT_ERROR_LOG_BUFFER_SIZE_BYTES, without_provenance_mut(LOG_BYTES)),
            (cu::JIT_LOG_VERBOSE, without_provenance_mut(1)),
        ]
        .into_iter()
        .unzip();

        let (mut loaded, mut handle, count) = (0, 0, options.len() as u32);
        // SAFETY: the image is whole, and the logs have the sizes given.
        unsafe {
            call!(self.cuModuleLoadDataEx(
                &mut loaded,
                image.as_ptr().cast(),
                count,
                options.as_mut_ptr(),
                values.as_mut_ptr()
            ))
        }
        .map_err(|error| match error {
            Error::DeviceFailure { device, reason } => {
                Error::DeviceFailure { device, reason: format!("{reason} {}", text(&errors)).trim_end().into() }
            }
            other => other,
        })?;
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner).push(loaded);
        // SAFETY: the module was just loaded, and the pointers are to locals.
        unsafe {
            call!(self.cuModuleGetFunction(&mut handle, loaded, name.as_ptr()))?;
            call!(self.cuFuncSetAttribute(
                handle,
                cu::FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                module.shared_bytes as c_int
            ))?;
        }
        Ok(Function::new(handle, module, text(&log)))
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        let loaded = std::mem::take(self.loaded.get_mut().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the handles are ours, and nothing can name them any more. A failure here only leaks.
        loaded.into_iter().for_each(|module| _ = unsafe { call!(self.cuModuleUnload(module)) });
    }
}
