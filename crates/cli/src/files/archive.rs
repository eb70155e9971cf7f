//! Zip archives, which hold both `.npz` and `torch.save` files.

use zip::read::ZipFile;
use zip::{CompressionMethod, ZipArchive};

use super::source::Reader;
use super::{Defect, Source};

/// Deflate's longest match, 258 bytes, takes at least two bits.
const MAX_DEFLATE_RATIO: u64 = 1032;

pub(super) struct Archive<'a> {
    zip: ZipArchive<Box<dyn Reader + 'a>>,
    file_len: u64,
}

impl<'a> Archive<'a> {
    pub(super) fn open(source: &'a Source) -> Result<Self, Defect> {
        Ok(Self { zip: ZipArchive::new(source.reader()?)?, file_len: source.len() })
    }

    /// The members' names, in the order of their indices.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        self.zip.file_names_raw().map(|name| String::from_utf8_lossy(name).into_owned())
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        self.zip.index_for_name(name)
    }

    pub(super) fn comment(&self) -> &[u8] {
        self.zip.comment()
    }

    /// Opens a member whose stated size its packed bytes can account for.
    pub(super) fn member(&mut self, index: usize) -> Result<ZipFile<'_, Box<dyn Reader + 'a>>, Defect> {
        let member = self.zip.by_index(index)?;
        let packed = member.compressed_size().min(self.file_len.saturating_sub(member.data_start().unwrap_or(0)));
        let ratio = if member.compression() == CompressionMethod::Stored { 1 } else { MAX_DEFLATE_RATIO };
        if member.size() > packed.saturating_mul(ratio) {
            let what = format!("'{}'", String::from_utf8_lossy(member.name_raw()));
            return Err(Defect::Promise { what, promised: member.size().into(), held: packed });
        }
        Ok(member)
    }
}
