//! Tensors as files of little-endian elements, with no header.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use half::{bf16, f16};
use heedful_core::{DType, Float};

use crate::{Buffer, Request, fp8};

const RESULTS: [&str; 6] = ["out", "lse", "dq", "dk", "dv", "dterm"];

/// Writes each buffer as `NAME.bin`, and clears away any result of a call that crashed.
pub(super) fn write(folder: &Path, request: &Request) -> io::Result<()> {
    take_results(folder)?;
    for (name, buffer) in &request.buffers {
        // A new file, since overwriting one makes some file systems flush it to the disk.
        let path = folder.join(format!("{name}.bin"));
        absent_is_none(fs::remove_file(&path))?;
        fs::write(path, encode(buffer)?)?;
    }
    Ok(())
}

/// Reads and removes the results, which are f32.
pub(super) fn take_results(folder: &Path) -> io::Result<BTreeMap<String, Vec<f32>>> {
    let mut results = BTreeMap::new();
    for name in RESULTS {
        let path = folder.join(format!("{name}.bin"));
        if let Some(bytes) = absent_is_none(fs::read(&path))? {
            results.insert(name.into(), bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect());
            fs::remove_file(path)?;
        }
    }
    Ok(results)
}

fn absent_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn encode(Buffer { dtype, is_fp8, values }: &Buffer) -> io::Result<Vec<u8>> {
    fn each<const N: usize>(values: &[f32], bytes: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
        values.iter().copied().map(bytes).collect::<Vec<_>>().into_flattened()
    }
    Ok(match dtype.float() {
        _ if *is_fp8 => each(values, |value| [fp8::encode(value)]),
        Some(Float::F16) => each(values, |value| f16::from_f32(value).to_le_bytes()),
        Some(Float::BF16) => each(values, |value| bf16::from_f32(value).to_le_bytes()),
        Some(Float::F32) => each(values, f32::to_le_bytes),
        None if *dtype == DType::I32 => each(values, |value| (value as i32).to_le_bytes()),
        None if *dtype == DType::Bool => each(values, |value| [u8::from(value != 0.0)]),
        None => return Err(io::Error::other(format!("the protocol has no {dtype}"))),
    })
}
