//! The memory that a direct launch is given.

use std::path::PathBuf;

use clap::Args;
use heedful::{DType, bf16, f16};
use heedful_core::{Float, try_filled};
use heedful_emu::{Element, Memory};

use crate::array::Array;
use crate::dtype::{FileDType, float};
use crate::error::{Error, Expected};
use crate::files::{Catalog, Dense, Source, read_file};

const PREVIEWED_ELEMENTS: usize = 8;

#[derive(Args, Clone, Debug, Default)]
pub(super) struct BufferFlags {
    /// A file of tensors, which --arg can then name
    #[arg(long, value_name = "FILE")]
    input: Vec<PathBuf>,

    /// A buffer that nothing has written, as out=f32[4,16] or scratch=bytes[256]
    #[arg(long, value_name = "NAME=TYPE[SHAPE]", value_parser = parse_declaration)]
    empty: Vec<Declaration>,

    /// The same, filled with zeros
    #[arg(long, value_name = "NAME=TYPE[SHAPE]", value_parser = parse_declaration)]
    zeros: Vec<Declaration>,

    /// A buffer that holds a file's bytes as they are
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_raw)]
    raw: Vec<(String, PathBuf)>,
}

#[derive(Clone, Debug)]
struct Declaration {
    name: String,
    /// None for plain bytes.
    dtype: Option<DType>,
    shape: Vec<usize>,
}

fn parse_declaration(text: &str) -> Result<Declaration, Expected> {
    let parse = || {
        let (name, rest) = text.split_once('=')?;
        let (dtype, shape) = rest.strip_suffix(']')?.split_once('[')?;
        let dtype = if dtype == "bytes" { None } else { Some(dtype.parse().ok()?) };
        let shape = shape.split([',', 'x']).map(|size| size.trim().parse().ok()).collect::<Option<_>>()?;
        Some(Declaration { name: name.into(), dtype, shape })
    };
    parse().ok_or(Expected("a name, one of f32, f16, bf16 and bytes, and a shape, as in out=f32[4,16]"))
}

fn parse_raw(text: &str) -> Result<(String, PathBuf), Expected> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or(Expected("NAME=FILE"))
}

impl BufferFlags {
    /// An unwritten vector of f32.
    pub(super) fn one(name: &str, len: usize) -> Self {
        Self {
            empty: vec![Declaration { name: name.into(), dtype: Some(DType::F32), shape: vec![len] }],
            ..Self::default()
        }
    }

    pub(super) fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.input.iter().chain(self.raw.iter().map(|(_, path)| path)).cloned()
    }

    fn declared(&self) -> impl Iterator<Item = &Declaration> {
        self.empty.iter().chain(&self.zeros)
    }
}

/// A buffer on the device.
pub(super) struct Buffer {
    name: String,
    pub address: u64,
    /// Its type and row-major shape, unless it is plain bytes.
    pub tensor: Option<(DType, Vec<usize>)>,
}

/// Each is put on the device when an argument first names it.
pub(super) struct Buffers {
    flags: BufferFlags,
    catalog: Catalog,
    placed: Vec<Buffer>,
}

impl Buffers {
    pub(super) fn new(flags: &BufferFlags) -> Result<Self, Error> {
        let catalog = Catalog::new(flags.input.iter().map(|path| Source::open(path)).collect::<Result<_, _>>()?)?;
        Ok(Self { flags: flags.clone(), catalog, placed: Vec::new() })
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        let flagged =
            self.flags.declared().map(|declared| &declared.name).chain(self.flags.raw.iter().map(|(name, _)| name));
        flagged.map(String::as_str).chain(self.catalog.tensors().map(|tensor| tensor.name))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.names().any(|other| other == name)
    }

    pub(super) fn place(&mut self, name: &str, memory: &mut Memory) -> Result<&Buffer, Error> {
        let index = self.placed.iter().position(|buffer| buffer.name == name).unwrap_or(self.placed.len());
        if index == self.placed.len() {
            let buffer = self.create(name, memory)?;
            if let Some((dtype, shape)) = &buffer.tensor {
                memory.declare(
                    buffer.address,
                    element(*dtype)?,
                    &shape.iter().map(|&size| size as u64).collect::<Vec<_>>(),
                );
            }
            self.placed.push(buffer);
        }
        Ok(&self.placed[index])
    }

    fn create(&self, name: &str, memory: &mut Memory) -> Result<Buffer, Error> {
        if self.names().filter(|other| *other == name).count() > 1 {
            return Err(Error::Launch(format!("several buffers are named `{name}`; give each a name of its own")));
        }
        if let Some(Declaration { dtype, shape, .. }) = self.flags.declared().find(|declared| declared.name == name) {
            let bytes = size_of_tensor(dtype.map_or(1, DType::size), shape) as u64;
            let address = memory.allocate(bytes, name)?;
            if self.flags.zeros.iter().any(|declared| declared.name == name) {
                memory.fill(address, &[0], bytes)?;
            }
            return Ok(Buffer { name: name.into(), address, tensor: dtype.map(|dtype| (dtype, shape.clone())) });
        }
        let (bytes, tensor) = match self.flags.raw.iter().find(|(other, _)| other == name) {
            Some((_, path)) => (read_file(path)?, None),
            None => self
                .load(name)
                .and_then(|array| Ok((row_major(&array)?, Some((array.elements.dtype(), array.shape)))))?,
        };
        let address = memory.allocate(bytes.len() as u64, name)?;
        memory.write(address, &bytes)?;
        Ok(Buffer { name: name.into(), address, tensor })
    }

    fn load(&self, name: &str) -> Result<Array, Error> {
        let Some(listed) = self.catalog.tensors().find(|tensor| tensor.name == name) else {
            let known = self.names().take(20).collect::<Vec<_>>().join(", ");
            let known = if known.is_empty() { "none".into() } else { format!("[{known}]") };
            let advice = "add it with --input, --empty, --zeros or --raw";
            return Err(Error::Launch(format!("no buffer is named `{name}` (there are {known}); {advice}")));
        };
        match listed.floats().map(|stored| stored.dtype) {
            Ok(FileDType::F64) | Err(_) => Err(Error::Launch(format!(
                "`{name}` is not of f32, f16 or bf16; save it so, or give its bytes with --raw"
            ))),
            Ok(dtype) => listed.load(dtype.computed_as()),
        }
    }

    fn tensors(&self) -> impl Iterator<Item = (&Buffer, DType, &[usize])> {
        self.placed
            .iter()
            .filter_map(|buffer| buffer.tensor.as_ref().map(|(dtype, shape)| (buffer, *dtype, &shape[..])))
    }

    /// A line with the first elements of each tensor that was made for the launch.
    pub(super) fn previews(&self, memory: &Memory) -> Result<Vec<String>, Error> {
        let made =
            self.tensors().filter(|(buffer, ..)| self.flags.declared().any(|declared| declared.name == buffer.name));
        made.map(|(buffer, dtype, shape)| {
            let len = size_of_tensor(1, shape);
            let mut bytes = vec![0; len.min(PREVIEWED_ELEMENTS) * dtype.size()];
            memory.read(buffer.address, &mut bytes)?;
            let shown = bytes.chunks(dtype.size()).map(|element| Ok(format!("{:?}", value(dtype, element)?)));
            let mut shown = shown.collect::<heedful::Result<Vec<_>>>()?;
            shown.extend((len > PREVIEWED_ELEMENTS).then(|| "…".into()));
            Ok(format!("{} {dtype}{shape:?} = [{}]", buffer.name, shown.join(", ")))
        })
        .collect()
    }

    /// Calls `save` with what the device now holds.
    pub(super) fn with_tensors(
        &self,
        memory: &Memory,
        save: impl FnOnce(&[Dense<'_>]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut contents = Vec::new();
        for (buffer, dtype, shape) in self.tensors() {
            let mut bytes = try_filled("the output", 0, size_of_tensor(dtype.size(), shape))?;
            memory.read(buffer.address, &mut bytes)?;
            contents.push((FileDType::try_from(dtype)?, bytes));
        }
        let tensors = self.tensors().zip(&contents);
        save(&Vec::from_iter(tensors.map(|((buffer, _, shape), (dtype, bytes))| Dense {
            name: &buffer.name,
            dtype: *dtype,
            shape,
            bytes,
        })))
    }
}

fn size_of_tensor(element: usize, shape: &[usize]) -> usize {
    shape.iter().fold(element, |size, &extent| size.saturating_mul(extent))
}

fn value(dtype: DType, element: &[u8]) -> heedful::Result<f32> {
    let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    Ok(match float(dtype)? {
        Float::F32 => f32::from_bits(bits),
        Float::F16 => f16::from_bits(bits as u16).into(),
        Float::BF16 => bf16::from_bits(bits as u16).into(),
    })
}

/// A file may hold its axes in any order.
fn row_major(array: &Array) -> Result<Vec<u8>, Error> {
    let (size, stored) = (array.elements.dtype().size(), array.bytes());
    let mut bytes = try_filled("an input", 0, size_of_tensor(size, &array.shape))?;
    for (index, element) in bytes.chunks_mut(size).enumerate() {
        let axes = array.shape.iter().zip(&array.strides).rev();
        let (_, at) =
            axes.fold((index, 0), |(rest, at), (extent, stride)| (rest / extent, at + rest % extent * stride));
        element.copy_from_slice(&stored[at * size..][..size]);
    }
    Ok(bytes)
}

pub(super) fn element(dtype: DType) -> heedful::Result<Element> {
    Ok(match float(dtype)? {
        Float::F32 => Element::F32,
        Float::F16 => Element::F16,
        Float::BF16 => Element::Bf16,
    })
}
