//! Writing named tensors with metadata.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use heedful::DType;

use super::{Metadata, numpy, safetensors};
use crate::array::Array;
use crate::error::Error;

/// The type of a saved tensor's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cell {
    Float(DType),
    I64,
    Bool,
}

impl Cell {
    pub(super) fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::I64 => size_of::<i64>(),
            Self::Bool => 1,
        }
    }
}

impl From<DType> for Cell {
    fn from(dtype: DType) -> Self {
        Self::Float(dtype)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::I64 => f.pad("i64"),
            Self::Bool => f.pad("bool"),
        }
    }
}

/// A row-major tensor in this machine's byte order.
pub(crate) struct Dense<'a> {
    pub name: &'a str,
    pub dtype: Cell,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl<'a> Dense<'a> {
    /// `array` must be row-major.
    pub(crate) fn of(name: &'a str, array: &'a Array) -> Self {
        Self { name, dtype: array.elements.dtype().into(), shape: &array.shape, bytes: array.bytes() }
    }

    pub(super) fn write_little_endian(&self, writer: &mut impl Write) -> io::Result<()> {
        if cfg!(target_endian = "little") {
            return writer.write_all(self.bytes);
        }
        let mut swapped = self.bytes.chunks(self.dtype.size()).flat_map(|element| element.iter().rev());
        swapped.try_for_each(|&byte| writer.write_all(&[byte]))
    }
}

/// A format that we write.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Safetensors,
    Npz,
}

impl Format {
    /// Safetensors, unless the extension promises something else.
    pub(crate) fn for_path(path: &Path) -> Result<Self, Error> {
        let refuse = |reason| Err(Error::OutputFormat { path: path.into(), reason });
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npz") => Ok(Self::Npz),
            Some("npy") => refuse("an .npy file holds one array, and there are several"),
            Some("pt" | "pth") => refuse("torch.save files are read but not written"),
            _ => Ok(Self::Safetensors),
        }
    }

    pub(crate) fn write(self, writer: &mut impl Write, tensors: &[Dense<'_>], metadata: &Metadata) -> io::Result<()> {
        match self {
            Self::Safetensors => safetensors::write(writer, tensors, metadata),
            Self::Npz => numpy::write_npz(writer, tensors, metadata),
        }
    }
}
