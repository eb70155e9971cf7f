//! How calls fail.

use std::io;

use heedful_emu::{Error, Finding, Kind, Severity};

pub(crate) type Result<T = ()> = std::result::Result<T, Refusal>;

/// A `CUresult` or a `cudaError_t`, which agree on these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status(pub u32);

macro_rules! statuses {
    ($($code:literal $name:ident $runtime_name:literal $words:literal;)*) => {
        #[allow(dead_code, reason = "programs ask for the names of some that are never returned")]
        impl Status {
            $(pub(crate) const $name: Self = Self($code);)*

            /// The driver's name, the runtime's name, and its meaning.
            pub(super) fn texts(self) -> Option<[&'static str; 3]> {
                match self.0 {
                    0 => Some(["CUDA_SUCCESS", "cudaSuccess", "no error"]),
                    $($code => Some([concat!("CUDA_ERROR_", stringify!($name)), $runtime_name, $words]),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    1 INVALID_VALUE "cudaErrorInvalidValue" "invalid argument";
    2 OUT_OF_MEMORY "cudaErrorMemoryAllocation" "out of memory";
    3 NOT_INITIALIZED "cudaErrorInitializationError" "initialization error";
    13 INVALID_SYMBOL "cudaErrorInvalidSymbol" "invalid device symbol";
    100 NO_DEVICE "cudaErrorNoDevice" "no CUDA-capable device is detected";
    101 INVALID_DEVICE "cudaErrorInvalidDevice" "invalid device ordinal";
    200 INVALID_IMAGE "cudaErrorInvalidKernelImage" "device kernel image is invalid";
    201 INVALID_CONTEXT "cudaErrorDeviceUninitialized" "invalid device context";
    209 NO_BINARY_FOR_GPU "cudaErrorNoKernelImageForDevice" "no kernel image is available for the device";
    218 INVALID_PTX "cudaErrorInvalidPtx" "a PTX JIT compilation failed";
    301 FILE_NOT_FOUND "cudaErrorFileNotFound" "file not found";
    400 INVALID_HANDLE "cudaErrorInvalidResourceHandle" "invalid resource handle";
    500 NOT_FOUND "cudaErrorSymbolNotFound" "named symbol not found";
    600 NOT_READY "cudaErrorNotReady" "device not ready";
    700 ILLEGAL_ADDRESS "cudaErrorIllegalAddress" "an illegal memory access was encountered";
    719 LAUNCH_FAILED "cudaErrorLaunchFailure" "unspecified launch failure";
    801 NOT_SUPPORTED "cudaErrorNotSupported" "operation not supported by the emulator";
    999 UNKNOWN "cudaErrorUnknown" "unknown error";
}

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
}

/// Why a call did not succeed.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// The function belongs to another topic, or to none.
    NotModelled,
    /// An answer that a correct program may be probing for, or whose cause has been reported.
    Quiet(Status),
    /// The program's mistake, in words that follow the function's name.
    Invalid(Status, String),
    /// The program's memory is not there.
    BadPointer {
        action: &'static str,
        address: u64,
        bytes: u64,
    },
    Found(Status, Vec<Finding>),
    /// The process has ended.
    Gone,
}

impl Refusal {
    pub(super) fn invalid(mistake: impl Into<String>) -> Self {
        Self::Invalid(Status::INVALID_VALUE, mistake.into())
    }

    pub(super) fn unsupported(message: impl Into<String>, help: impl Into<String>) -> Self {
        let finding = Finding { help: Some(help.into()), ..Finding::new(Kind::Unsupported, Severity::Error, message) };
        Self::Found(Status::NOT_SUPPORTED, vec![finding])
    }

    /// What the function `name` returns, and what the user is told.
    pub(super) fn explain(self, name: &str) -> (Status, Vec<Finding>) {
        let only = |kind, message| vec![Finding::new(kind, Severity::Error, message)];
        match self {
            Self::NotModelled => (Status::NOT_SUPPORTED, only(Kind::Unsupported, format!("`{name}` is not modelled"))),
            Self::Quiet(status) => (status, Vec::new()),
            Self::Invalid(status, mistake) => (status, only(Kind::InvalidCall, format!("`{name}` {mistake}"))),
            Self::BadPointer { action, address, bytes } => {
                let mistake = format!("cannot {action} {bytes} bytes of host memory at {address:#x}");
                Self::invalid(mistake + "; pass a pointer to that many").explain(name)
            }
            Self::Found(status, mut findings) => {
                for finding in findings.iter_mut().filter(|finding| finding.is_fault() && finding.sites.is_empty()) {
                    finding.notes.push(format!("in a call of `{name}`"));
                }
                (status, findings)
            }
            Self::Gone => (Status::UNKNOWN, Vec::new()),
        }
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Quiet(status)
    }
}

impl From<io::Error> for Refusal {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory { .. } => Status::OUT_OF_MEMORY.into(),
            Error::Module(findings) => Self::Found(Status::INVALID_PTX, findings),
            other => Self::Found(Status::INVALID_VALUE, other.into_findings()),
        }
    }
}
