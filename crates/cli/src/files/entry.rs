//! What a header says about a tensor, in the same terms for every format.

use std::collections::BTreeMap;
use std::fmt;

use heedful::DType;

use super::Defect;

/// The most axes that NumPy allows.
pub(super) const MAX_RANK: usize = 64;

/// A file's notes about itself.
pub(crate) type Metadata = BTreeMap<String, String>;

/// The contents of one file.
#[derive(Default)]
pub(super) struct Listing {
    pub entries: Vec<Entry>,
    pub metadata: Metadata,
}

pub(super) struct Entry {
    pub name: String,
    pub content: Content,
}

pub(super) enum Content {
    Floats(Stored),
    /// A tensor of a dtype that we cannot compute with, as its file spells it. It matters only if it is asked for.
    OtherDType(String),
    /// One of PyTorch's sparse, quantized or otherwise unusual tensors.
    Exotic,
    /// A NumPy array in a PyTorch file.
    PickledArray,
    /// A NumPy array of Python objects, which is how `np.save` stores a dict.
    PickledObjects,
}

/// A type that files hold, and that can be read as floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    /// As 0 and 1, and only for a mask.
    Bool,
    /// Only for lengths, page numbers and masks.
    I32,
    I64,
    F64,
    F32,
    F16,
    BF16,
}

impl Float {
    pub(super) fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        !matches!(self, Self::Bool | Self::I32 | Self::I64)
    }

    /// The dtype that it is computed in.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool | Self::I32 | Self::I64 | Self::F64 | Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.pad("bool"),
            Self::I32 => f.pad("i32"),
            Self::I64 => f.pad("i64"),
            Self::F64 => f.pad("f64"),
            other => other.dtype().fmt(f),
        }
    }
}

/// A tensor of numbers that is known to lie within its file.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stored {
    pub float: Float,
    pub shape: Vec<usize>,
    /// In elements.
    pub(super) strides: Vec<usize>,
    pub(super) big_endian: bool,
    pub(super) place: Place,
}

/// Where a tensor's first element is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    /// The zip member that `offset` counts in, unpacked; otherwise it counts in the file.
    pub member: Option<usize>,
    pub offset: u64,
}

/// Checks that a dense tensor fills exactly the `held` bytes that its file gives it.
pub(super) fn check_size(name: &str, float: Float, shape: &[usize], held: u64) -> Result<(), Defect> {
    let promised = shape.iter().fold(float.size() as u128, |bytes, &size| bytes.saturating_mul(size as u128));
    if shape.len() > MAX_RANK {
        Err(Defect::Limit { limit: MAX_RANK, unit: "axes in one tensor" })
    } else if promised != held.into() {
        Err(Defect::Promise { what: format!("'{name}' ({float} {shape:?})"), promised, held })
    } else {
        Ok(())
    }
}
