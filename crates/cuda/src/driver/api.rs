//! The few functions of NVIDIA's driver that we call, looked up at run time.
//!
//! Binding crates choose a CUDA version when they are built, and force it on every other user in the program. These
//! declarations hold for every driver that we support, and a machine with none can still start.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use heedful_core::{Error, Result};
use libloading::Library;

use super::cu;
use super::tensor_map::EncodedTensorMap;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// CUDA 12.2, whose PTX we print.
const OLDEST_VERSION: c_int = 12_020;
const OLDEST_DRIVER: &str = "driver 535 or newer";

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(c_int);

impl Status {
    pub(super) const SUCCESS: Self = Self(0);
    pub(super) const OUT_OF_MEMORY: Self = Self(2);
    const NOT_INITIALIZED: Self = Self(3);
    const STUB_LIBRARY: Self = Self(34);
    const NO_DEVICE: Self = Self(100);
    pub(super) const NO_COMPILER: Self = Self(221);
    pub(super) const COMPILER_DISABLED: Self = Self(223);
    pub(super) const NOT_SUPPORTED: Self = Self(801);
    const DRIVER_MISMATCH: Self = Self(803);
}

/// A context, module, function, link, stream, event or pool.
pub(crate) type Handle = usize;

/// A `CUmemPoolProps`.
#[derive(Default)]
#[repr(C)]
pub(super) struct PoolProperties {
    pub allocation_type: c_int,
    pub handle_types: c_int,
    pub location_type: c_int,
    pub location_id: c_int,
    pub unused: [u64; 9],
}

/// A `CUdevResource` of multiprocessors.
#[derive(Default)]
#[repr(C)]
pub(super) struct Resource {
    header: [u64; 12],
    pub multiprocessors: c_uint,
    unused: [c_uint; 11],
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: *mut c_void,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUlaunchAttribute`.
#[repr(C, align(8))]
pub(super) struct LaunchAttribute {
    id: c_int,
    padding: c_int,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    pub(super) fn clusters_of(ctas: u32) -> Self {
        Self::new(cu::LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[ctas, 1, 1])
    }

    pub(super) fn early_start() -> Self {
        Self::new(cu::LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1])
    }

    fn new(id: c_int, words: &[c_uint]) -> Self {
        let mut value = [0; 16];
        value[..words.len()].copy_from_slice(words);
        Self { id, padding: 0, value }
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// The driver's entry points, after `cuInit`.
        #[derive(Debug)]
        #[expect(non_snake_case, reason = "these are the driver's own names")]
        pub(crate) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
            /// Drivers before CUDA 12.4 have no green contexts.
            pub(super) green: Option<GreenApi>,
            version: c_int,
            _library: Library,
        }

        impl Api {
            fn bind(library: Library, version: c_int) -> Result<Self> {
                // SAFETY: each type is the one in cuda.h, and the library stays loaded beside the pointers.
                unsafe {
                    let green = GreenApi::bind(&library).ok();
                    Ok(Self { $($name: symbol(&library, stringify!($name))?,)* green, version, _library: library })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxGetId(Handle, *mut u64);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuLinkCreate_v2(c_uint, *mut c_int, *mut *mut c_void, *mut Handle);
    cuLinkDestroy(Handle);
    cuModuleLoadDataEx(*mut Handle, *const c_void, c_uint, *mut c_int, *mut *mut c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuOccupancyMaxPotentialClusterSize(*mut c_int, Handle, *const LaunchConfig);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    cuTensorMapEncodeTiled(*mut EncodedTensorMap, c_int, u32, u64, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemPoolCreate(*mut Handle, *const PoolProperties);
    cuMemPoolSetAttribute(Handle, c_int, *mut c_void);
    cuMemAllocFromPoolAsync(*mut u64, usize, Handle, *mut c_void);
    cuMemFreeAsync(u64, *mut c_void);
    cuMemsetD32Async(u64, c_uint, usize, *mut c_void);
    cuMemcpyHtoD_v2(u64, *const c_void, usize);
    cuMemcpyDtoH_v2(*mut c_void, u64, usize);
    cuStreamCreate(*mut *mut c_void, c_uint);
    cuStreamGetCtx(*mut c_void, *mut Handle);
    cuStreamDestroy_v2(*mut c_void);
    cuStreamSynchronize(*mut c_void);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, *mut c_void);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventDestroy_v2(Handle);
}

/// The entry points for green contexts, which have a part of a GPU's multiprocessors.
#[derive(Debug)]
#[expect(non_snake_case, reason = "these are the driver's own names")]
pub(super) struct GreenApi {
    pub cuCtxGetDevResource: unsafe extern "C" fn(Handle, *mut Resource, c_int) -> Status,
    pub cuStreamGetGreenCtx: unsafe extern "C" fn(*mut c_void, *mut Handle) -> Status,
    pub cuCtxFromGreenCtx: unsafe extern "C" fn(*mut Handle, Handle) -> Status,
}

impl GreenApi {
    /// # Safety
    /// The result must not outlive `library`.
    unsafe fn bind(library: &Library) -> Result<Self> {
        // SAFETY: the caller's promise, and each type is the one in cuda.h.
        unsafe {
            Ok(Self {
                cuCtxGetDevResource: symbol(library, "cuCtxGetDevResource")?,
                cuStreamGetGreenCtx: symbol(library, "cuStreamGetGreenCtx")?,
                cuCtxFromGreenCtx: symbol(library, "cuCtxFromGreenCtx")?,
            })
        }
    }
}

impl Api {
    /// The driver, or why there is none to use.
    pub(crate) fn get() -> Result<&'static Self> {
        static API: LazyLock<Result<Api>> = LazyLock::new(Api::load);
        API.as_ref().map_err(Error::clone)
    }

    /// The newest CUDA that the driver serves: major and minor.
    pub(crate) fn version(&self) -> (u32, u32) {
        split_version(self.version)
    }

    fn load() -> Result<Self> {
        // SAFETY: loading the driver has no precondition.
        let library = unsafe { Library::new(LIBRARY) }
            .map_err(|_| unavailable(format!("no NVIDIA driver is installed ({LIBRARY} could not be loaded)")))?;

        // Asked first, since an old driver lacks other functions.
        let mut version = 0;
        // SAFETY: the type is the one in cuda.h, and the pointer is to a local.
        let status = unsafe {
            symbol::<unsafe extern "C" fn(*mut c_int) -> Status>(&library, "cuDriverGetVersion")?(&mut version)
        };
        if status == Status::SUCCESS && version < OLDEST_VERSION {
            let ((major, minor), (needed_major, needed_minor)) =
                (split_version(version), split_version(OLDEST_VERSION));
            return Err(unavailable(format!(
                "the NVIDIA driver serves CUDA {major}.{minor} but {needed_major}.{needed_minor} is needed; install {OLDEST_DRIVER}"
            )));
        }

        let api = Self::bind(library, version)?;
        // SAFETY: it takes no pointer.
        Err(unavailable(match unsafe { (api.cuInit)(0) } {
            Status::SUCCESS => return Ok(api),
            Status::NO_DEVICE => "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
            Status::STUB_LIBRARY => {
                format!("{LIBRARY} is the toolkit's stub, not a driver; take its folder off the library path")
            }
            Status::DRIVER_MISMATCH => {
                format!("{LIBRARY} does not match the running kernel module; reboot, or reinstall the driver")
            }
            Status::NOT_INITIALIZED => "the NVIDIA driver did not start; CUDA cannot be used in a forked child".into(),
            other => format!("the NVIDIA driver did not start: {}", api.describe(other)),
        }))
    }

    /// The driver's words for a failure.
    pub(super) fn describe(&self, status: Status) -> String {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static string.
        let words =
            unsafe { ((self.cuGetErrorString)(status, &mut text) == Status::SUCCESS).then(|| CStr::from_ptr(text)) };
        format!("{} (CUDA error {})", words.map_or("unknown error".into(), CStr::to_string_lossy), status.0)
    }
}

/// Calls the driver, and turns a failure into an error that names the function.
macro_rules! call {
    ($api:expr, $device:expr, $function:ident($($argument:expr),*)) => {
        match ($api.$function)($($argument),*) {
            $crate::driver::api::Status::SUCCESS => Ok(()),
            status => Err($crate::driver::api::failure($api, $device, stringify!($function), status)),
        }
    };
    ($native:ident.$function:ident($($argument:expr),*)) => {
        $native.context.enter().and_then(|_current| call!($native.api, $native.card.ordinal, $function($($argument),*)))
    };
}
pub(super) use call;

#[cold]
pub(super) fn failure(api: &Api, ordinal: usize, function: &str, status: Status) -> Error {
    let device = format!("cuda:{ordinal}");
    let reason = match status {
        Status::NO_COMPILER => "the driver has no PTX compiler for the kernels; install its libnvidia-ptxjitcompiler",
        Status::COMPILER_DISABLED => {
            "the driver's PTX compiler is turned off; unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT"
        }
        _ => return Error::DeviceFailure { device, reason: format!("{function}: {}", api.describe(status)) },
    };
    Error::Unsupported { device, reason: reason.into() }
}

pub(super) fn text(nul_terminated: &[u8]) -> String {
    CStr::from_bytes_until_nul(nul_terminated).unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// `F` must be the function's type, and not outlive `library`.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) };
    found
        .map(|function| *function)
        .map_err(|_| unavailable(format!("{LIBRARY} has no {name}; install {OLDEST_DRIVER}")))
}

fn split_version(version: c_int) -> (u32, u32) {
    (version as u32 / 1000, version as u32 % 1000 / 10)
}

fn unavailable(reason: String) -> Error {
    Error::Unavailable { device: "cuda".into(), reason }
}
