//! `torch.save` files: a pickle that describes tensors as strided views of storages, and those storages.
//!
//! The `pytorch-reader` crate is not used: it refuses a file with any complex or sparse tensor in it, and returns
//! copies of whole tensors as bytes.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Seek};

use zip::CompressionMethod;

use super::archive::Archive;
use super::entry::{Content, Entry, Listing, MAX_RANK, Place};
use super::pickle::{MAX_TEXT, Object, Pickle, Value, damaged};
use super::source::read_array;
use super::{Defect, Float, Metadata, Source, Stored};

/// The number that the format before PyTorch 1.6 pickles first.
pub(super) const LEGACY_MAGIC: &[u8; 10] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_TENSORS: usize = 1 << 18;

/// Where a storage's bytes are.
#[derive(Clone, Copy)]
struct Extent {
    place: Place,
    len: u64,
}

/// The folder that holds the pickle, if this archive is PyTorch's.
pub(super) fn folder(archive: &Archive<'_>) -> Option<(usize, String)> {
    archive.names().enumerate().find_map(|(index, name)| Some((index, name.strip_suffix("/data.pkl")?.into())))
}

pub(super) fn list(source: &Source, mut archive: Archive<'_>, pickle: usize, folder: &str) -> Result<Listing, Defect> {
    let pickle = Pickle::read(&mut BufReader::new(archive.member(pickle)?))?;
    // No member is read past its end, which would verify a checksum that PyTorch may have been told to leave out.
    let big_endian = match archive.index_of(&format!("{folder}/byteorder")) {
        Some(index) => read_array(&mut archive.member(index)?)? == *b"b",
        None => false,
    };
    list_tensors(source, &pickle, big_endian, |key| {
        let index = archive.index_of(&format!("{folder}/data/{key}")).ok_or_else(|| missing(key))?;
        let member = archive.member(index)?;
        // Read in place where possible: a view may need little of its storage.
        let place = match member.data_start() {
            Some(offset) if member.compression() == CompressionMethod::Stored => Place { member: None, offset },
            _ => Place { member: Some(index), offset: 0 },
        };
        Ok(Extent { place, len: member.size() })
    })
}

/// Five pickles (magic number, version, platform, contents, storage keys), then each storage after its length.
pub(super) fn list_legacy(source: &Source) -> Result<Listing, Defect> {
    let mut reader = source.reader()?;
    (0..3).try_for_each(|_| Pickle::read(&mut reader).map(drop))?;
    let (pickle, keys) = (Pickle::read(&mut reader)?, Pickle::read(&mut reader)?);
    let storages = (0..pickle.objects.len()).filter_map(|index| storage(&pickle, Value::Object(index)));
    let classes: HashMap<_, _> = storages.map(|storage| (storage.key, storage.class)).collect();

    let mut extents = HashMap::new();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let key = keys.text(key).unwrap_or_default();
        let element_size = element_size(classes.get(key).ok_or_else(|| missing(key))?);
        let len = u64::from_le_bytes(read_array(&mut reader)?).saturating_mul(element_size);
        let offset = reader.stream_position()?;
        let held = source.len().saturating_sub(offset);
        if len > held {
            return Err(Defect::Promise { what: "a storage".into(), promised: len.into(), held });
        }
        reader.seek_relative(len.cast_signed())?;
        extents.insert(key, Extent { place: Place { member: None, offset }, len });
    }
    list_tensors(source, &pickle, false, |key| extents.get(key).copied().ok_or_else(|| missing(key)))
}

/// Names each tensor by the keys and indices that lead to it, joined by dots.
fn list_tensors(
    source: &Source,
    pickle: &Pickle,
    big_endian: bool,
    mut locate: impl FnMut(&str) -> Result<Extent, Defect>,
) -> Result<Listing, Defect> {
    let (mut entries, mut visited) = (Vec::new(), HashSet::new());
    let mut pending = vec![(String::new(), pickle.root)];
    while let Some((path, value)) = pending.pop() {
        if let Some((function, arguments)) = rebuilding(pickle, value) {
            let name = if value == pickle.root { source.stem() } else { path };
            let content = match view(pickle, function, arguments) {
                Some(view) => view.content(&name, big_endian, &mut locate)?,
                None => Content::Exotic,
            };
            entries.push(Entry { name, content });
        } else if is_numpy_array(pickle, value) {
            let name = if value == pickle.root { source.stem() } else { path };
            entries.push(Entry { name, content: Content::PickledArray });
        } else if let Value::Object(index) = value
            && visited.insert(index)
        {
            for (key, child) in children(pickle, value).rev().filter(|&(_, child)| may_hold_tensors(pickle, child)) {
                if entries.len() + pending.len() >= MAX_TENSORS {
                    return Err(Defect::Limit { limit: MAX_TENSORS, unit: "tensors and containers" });
                }
                let key = match key {
                    Value::Int(number) => &number.to_string(),
                    other => pickle.text(other).unwrap_or("?"),
                };
                if path.len() + key.len() < MAX_TEXT {
                    pending.push((if path.is_empty() { key.into() } else { format!("{path}.{key}") }, child));
                }
            }
        }
    }
    Ok(Listing { entries, metadata: Metadata::new() })
}

fn is_numpy_array(pickle: &Pickle, value: Value) -> bool {
    let Some(Object::Call { callee, .. }) = pickle.object(value) else { return false };
    let function = pickle.text(*callee).and_then(|name| name.strip_prefix("numpy.")?.rsplit('.').next());
    matches!(function, Some("_reconstruct" | "_frombuffer"))
}

fn may_hold_tensors(pickle: &Pickle, value: Value) -> bool {
    matches!(pickle.object(value), Some(Object::Sequence(_) | Object::Dict(_) | Object::Call { .. }))
}

/// A container's values, each with its key or index.
fn children(pickle: &Pickle, container: Value) -> impl DoubleEndedIterator<Item = (Value, Value)> {
    let (sequence, pairs): (&[_], &[_]) = match pickle.object(container) {
        Some(Object::Sequence(items)) => (items, &[]),
        Some(Object::Dict(items) | Object::Call { items, .. }) => (&[], items),
        _ => (&[], &[]),
    };
    let indexed = sequence.iter().enumerate().map(|(index, &item)| (Value::Int(index as i64), item));
    indexed.chain(pairs.chunks_exact(2).map(|pair| (pair[0], pair[1])))
}

/// The `_rebuild_…` function that would make `value`, and its arguments.
fn rebuilding(pickle: &Pickle, value: Value) -> Option<(&str, &[Value])> {
    match pickle.object(value)? {
        Object::Call { callee, arguments, .. } => {
            Some((rebuild_function(pickle, *callee)?, pickle.sequence(*arguments)?))
        }
        _ => None,
    }
}

fn rebuild_function(pickle: &Pickle, callee: Value) -> Option<&str> {
    Some(pickle.text(callee)?.strip_prefix("torch.")?.split_once("._rebuild_")?.1)
}

struct Storage<'a> {
    /// "Float" for `torch.FloatStorage`.
    class: &'a str,
    key: &'a str,
}

fn storage(pickle: &Pickle, value: Value) -> Option<Storage<'_>> {
    let Object::Persistent(id) = pickle.object(value)? else { return None };
    let &[_, class, key, ..] = pickle.sequence(*id)? else { return None };
    let class = pickle.text(class)?.rsplit('.').next()?.strip_suffix("Storage")?;
    Some(Storage { class, key: pickle.text(key)? })
}

fn element_size(class: &str) -> u64 {
    match class {
        "ComplexDouble" => 16,
        "Double" | "Long" | "ComplexFloat" => 8,
        "Float" | "Int" | "QInt32" => 4,
        "Half" | "BFloat16" | "Short" => 2,
        _ => 1,
    }
}

struct View<'a> {
    storage: Storage<'a>,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Looks through the wrappers for parameters and subclasses, to the call that makes a dense tensor.
fn view<'a>(pickle: &'a Pickle, mut function: &'a str, mut arguments: &'a [Value]) -> Option<View<'a>> {
    let size = |value| if let Value::Int(number) = value { usize::try_from(number).ok() } else { None };
    let sizes = |value| -> Option<Vec<_>> {
        pickle.sequence(value).filter(|items| items.len() <= MAX_RANK)?.iter().copied().map(size).collect()
    };
    // Bounded, since a pickle can make a wrapper wrap itself.
    for _ in 0..4 {
        (function, arguments) = match (function, arguments) {
            ("parameter" | "parameter_with_state", &[data, ..]) => rebuilding(pickle, data)?,
            ("from_type" | "from_type_v2", &[function, _, arguments, ..]) => {
                (rebuild_function(pickle, function)?, pickle.sequence(arguments)?)
            }
            // A seventh argument marks a view as negated or conjugated, so that its storage is not its value.
            ("tensor" | "tensor_v2" | "tensor_v3", &[data, offset, shape, strides, ..])
                if function == "tensor_v3" || arguments.len() < 7 =>
            {
                let (storage, offset) = (storage(pickle, data)?, size(offset)?);
                let view = View { storage, offset, shape: sizes(shape)?, strides: sizes(strides)? };
                return (view.shape.len() == view.strides.len()).then_some(view);
            }
            _ => return None,
        };
    }
    None
}

impl View<'_> {
    fn content(
        self,
        name: &str,
        big_endian: bool,
        locate: impl FnOnce(&str) -> Result<Extent, Defect>,
    ) -> Result<Content, Defect> {
        let Self { storage, offset, shape, strides } = self;
        let float = match storage.class {
            "Bool" => Float::Bool,
            "Int" => Float::I32,
            "Long" => Float::I64,
            "Double" => Float::F64,
            "Float" => Float::F32,
            "Half" => Float::F16,
            "BFloat16" => Float::BF16,
            other => return Ok(Content::OtherDType(other.into())),
        };
        let Extent { mut place, len: held } = locate(storage.key)?;
        if !shape.contains(&0) {
            let steps = shape.iter().zip(&strides).map(|(&size, &stride)| (size as u128 - 1) * stride as u128);
            let promised = steps.fold(offset as u128 + 1, u128::saturating_add).saturating_mul(float.size() as u128);
            if promised > held.into() {
                return Err(Defect::Promise { what: format!("'{name}' ({float} {shape:?})"), promised, held });
            }
            place.offset += offset as u64 * float.size() as u64;
        }
        Ok(Content::Floats(Stored { float, shape, strides, big_endian, place }))
    }
}

fn missing(key: &str) -> Defect {
    damaged(format!("storage {key} is missing"))
}
