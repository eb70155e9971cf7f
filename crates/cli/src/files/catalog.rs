//! Everything that a set of files holds.

use std::io::Read;
use std::path::Path;

use heedful::DType;

use super::archive::Archive;
use super::entry::{Content, Listing};
use super::gather::{self, Runs, Seeking, Skip, Streaming};
use super::{Defect, Metadata, Source, Stored, numpy, safetensors, torch};
use crate::array::{Array, Elements, Table};
use crate::error::Error;

pub(crate) struct Catalog {
    files: Vec<(Source, Listing)>,
}

/// One named thing in one file.
#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub name: &'a str,
    /// Which of the catalog's files holds it, counted from 0.
    pub file: usize,
    source: &'a Source,
    content: &'a Content,
}

impl Catalog {
    /// Reads the headers.
    pub(crate) fn new(sources: Vec<Source>) -> Result<Self, Error> {
        let listed = |source: Source| match list(&source) {
            Ok(listing) => Ok((source, listing)),
            Err(defect) => Err(source.blame(defect)),
        };
        Ok(Self { files: sources.into_iter().map(listed).collect::<Result<_, _>>()? })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = Listed<'_>> {
        self.files.iter().enumerate().flat_map(|(file, (source, listing))| {
            listing.entries.iter().map(move |entry| Listed { name: &entry.name, file, source, content: &entry.content })
        })
    }

    /// Each file's path and metadata, in the order given.
    pub(crate) fn files(&self) -> impl DoubleEndedIterator<Item = (&Path, &Metadata)> + ExactSizeIterator {
        self.files.iter().map(|(source, listing)| (source.path(), &listing.metadata))
    }
}

/// Recognises the format by the file's first bytes.
fn list(source: &Source) -> Result<Listing, Defect> {
    let mut start = Vec::new();
    source.reader()?.take(32).read_to_end(&mut start)?;
    match start.as_slice() {
        [] => Err(Defect::Empty),
        _ if start.starts_with(numpy::MAGIC) => numpy::list_npy(source),
        // Before the others, whose signatures the low bytes of a header's length could imitate.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::list(source),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            let archive = Archive::open(source)?;
            match torch::folder(&archive) {
                Some((pickle, folder)) => torch::list(source, archive, pickle, &folder),
                None => numpy::list_npz(archive),
            }
        }
        [0x80, ..] if start.windows(10).any(|bytes| bytes == torch::LEGACY_MAGIC) => torch::list_legacy(source),
        [_, _, _, _, _, _, _, _, b'{', b'"', ..] => safetensors::list(source),
        _ => Err(Defect::UnknownFormat),
    }
}

impl<'a> Listed<'a> {
    pub(crate) fn path(self) -> &'a Path {
        self.source.path()
    }

    /// Its shape and type, or an error if it is not a floating-point tensor.
    pub(crate) fn floats(self) -> Result<&'a Stored, Error> {
        let stored = self.numbers()?;
        let kind = || format!("of dtype '{}'", stored.float);
        let not_floats = || Error::NotFloats { name: self.name.into(), path: self.path().into(), kind: kind() };
        stored.float.is_float().then_some(stored).ok_or_else(not_floats)
    }

    /// As [`floats`](Self::floats), with booleans and integers too.
    pub(crate) fn numbers(self) -> Result<&'a Stored, Error> {
        let pickled = |what, remedy| Error::Pickled { name: self.name.into(), path: self.path().into(), what, remedy };
        let kind = match self.content {
            Content::Floats(stored) => return Ok(stored),
            Content::OtherDType(dtype) => format!("of dtype '{dtype}'"),
            Content::Exotic => "not a plain tensor".into(),
            Content::PickledArray => {
                return Err(pickled("a NumPy array", "convert it with torch.from_numpy, or save it with np.savez"));
            }
            Content::PickledObjects => {
                return Err(pickled("a dict or other Python object", "save with np.savez(FILE, q=q, k=k, v=v)"));
            }
        };
        Err(Error::NotFloats { name: self.name.into(), path: self.path().into(), kind })
    }

    /// Whether the two are the same bytes, read in the same way.
    pub(crate) fn is_alias_of(self, other: Self) -> bool {
        self.file == other.file && self.floats().ok() == other.floats().ok()
    }

    /// The bytes of memory that [`load`](Self::load) takes.
    pub(crate) fn footprint(self, dtype: DType) -> u128 {
        self.numbers().map_or(0, |stored| Runs::of(stored).len() as u128 * dtype.size() as u128)
    }

    /// Reads the tensor, converted to `dtype`.
    pub(crate) fn load(self, dtype: DType) -> Result<Array, Error> {
        let elements = Elements::new(dtype)?;
        self.read(|stored, reader| gather::load(self.name, stored, reader, elements))
    }

    /// Reads a tensor of integers. One that is too large becomes the largest, not some other that looks right.
    pub(crate) fn load_integers(self) -> Result<Table<i32>, Error> {
        let narrow = |number: i64| number.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        self.read(|stored, reader| gather::load_table(self.name, stored, reader, narrow))
    }

    /// Reads a tensor of booleans or integers.
    pub(crate) fn load_booleans(self) -> Result<Table<bool>, Error> {
        self.read(|stored, reader| gather::load_table(self.name, stored, reader, |number| number != 0))
    }

    fn read<T>(self, gather: impl FnOnce(&Stored, &mut dyn Skip) -> Result<T, Defect>) -> Result<T, Error> {
        let stored = self.numbers()?;
        let read = || {
            let Some(index) = stored.place.member else {
                return gather(stored, &mut Seeking(self.source.reader()?));
            };
            let mut archive = Archive::open(self.source)?;
            let mut member = Streaming(archive.member(index)?);
            let gathered = gather(stored, &mut member)?;
            // A member's checksum is verified by the read that finds its end.
            member.take(1).read_to_end(&mut Vec::new())?;
            Ok(gathered)
        };
        read().map_err(|defect| self.source.blame(defect))
    }
}
