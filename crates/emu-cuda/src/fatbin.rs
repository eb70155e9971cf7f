//! The container in which nvcc embeds a module, once for each target.
//!
//! NVIDIA documents only its outermost wrapper. These offsets are those of the files that `fatbinary` 13.0 writes.

use std::io::Read;

/// Starts the structure that a program registers, whose second word points to the container.
pub(crate) const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1u32.to_le_bytes();
pub(crate) const MAGIC: [u8; 4] = 0xba55_ed50u32.to_le_bytes();
pub(crate) const HEADER_BYTES: u64 = 16;

const KIND_PTX: u64 = 1;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// Stops a damaged size from taking all memory.
const MAX_PTX_BYTES: u64 = 1 << 30;

fn field(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + size)?.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// The size of the container that starts with this header.
pub(crate) fn size(header: &[u8]) -> Option<u64> {
    field(header, 6, 2)?.checked_add(field(header, 8, 8)?)
}

/// Each PTX text in a container, or none if that is damaged.
pub(crate) fn ptx(container: &[u8]) -> Option<Vec<String>> {
    let mut rest = container.get(field(container, 6, 2)? as usize..size(container)? as usize)?;
    let mut texts = Vec::new();
    while !rest.is_empty() {
        let (header, after) = rest.split_at_checked(field(rest, 4, 4)? as usize)?;
        let (payload, after) = after.split_at_checked(field(header, 8, 8)? as usize)?;
        if field(header, 0, 2)? == KIND_PTX {
            let text = unpack(header, payload)?;
            texts.push(String::from_utf8_lossy(text.split(|&byte| byte == 0).next()?).into_owned());
        }
        rest = after;
    }
    Some(texts)
}

fn unpack(header: &[u8], payload: &[u8]) -> Option<Vec<u8>> {
    let flags = field(header, 40, 8)?;
    if flags & (FLAG_LZ4 | FLAG_ZSTD) == 0 {
        return Some(payload.into());
    }
    let packed = payload.get(..field(header, 16, 4)? as usize)?;
    let size = field(header, 56, 8).filter(|&size| size <= MAX_PTX_BYTES)?;
    if flags & FLAG_LZ4 != 0 {
        return lz4_flex::block::decompress(packed, size as usize).ok();
    }
    let mut text = Vec::new();
    ruzstd::decoding::StreamingDecoder::new(packed).ok()?.take(size).read_to_end(&mut text).ok()?;
    Some(text)
}
