//! Finds the PTX in whatever a program hands over as a module, and stands in for the linker.

use std::fs;
use std::path::Path;

use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;
use crate::{Target, fatbin};

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const ARCHIVE_MAGIC: [u8; 4] = *b"!<ar";
/// The `CUjitInputType` of a library, which is nearly always the device runtime and unused.
const INPUT_LIBRARY: u32 = 4;

impl Process {
    pub(super) fn images(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, ..] = call.words;
        match call.name {
            "cuLinkCreate" => self.issue(d).map(|link| _ = self.links.insert(link, Vec::new())),
            // What a kernel needs from a library is reported as unsupported when the module is loaded.
            "cuLinkAddData" | "cuLinkAddFile" if b as u32 == INPUT_LIBRARY => Ok(()),
            "cuLinkAddData" | "cuLinkAddFile" => {
                let ptx = if call.name == "cuLinkAddFile" {
                    self.caller.read_string(c).and_then(|path| self.ptx_in_file(call, &path))?
                } else {
                    self.caller.read(c, d).and_then(|image| self.ptx_in(&image))?
                };
                self.links.get_mut(&a).ok_or(Status::INVALID_HANDLE)?.push(ptx);
                Ok(())
            }
            // The result is the PTX itself, which the program can only pass back as a module.
            "cuLinkComplete" => {
                let [ptx] = self.links.get(&a).ok_or(Status::INVALID_HANDLE)?.as_slice() else {
                    return Err(Refusal::unsupported("linking modules is not modelled", "compile them as one"));
                };
                let image = self.caller.leave_string(ptx)?;
                self.caller.write_u64(b, image)?;
                self.caller.offer(c, &(ptx.len() as u64 + 1).to_ne_bytes())
            }
            "cuLinkDestroy" => self.links.remove(&a).map(drop).ok_or(Status::INVALID_HANDLE.into()),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// An image has no stated length, so its first bytes say how far to read.
    pub(super) fn ptx_at(&mut self, mut address: u64) -> Result<String> {
        if self.caller.read(address, 4)? == fatbin::WRAPPER_MAGIC {
            [_, address] = self.caller.read_words(address)?;
        }
        let start = self.caller.read(address, 4)?;
        let image = if start == fatbin::MAGIC {
            let size = fatbin::size(&self.caller.read(address, fatbin::HEADER_BYTES)?);
            self.caller.read(address, size.unwrap_or(0).max(fatbin::HEADER_BYTES))?
        } else {
            self.caller.read_string(address)?.into_bytes()
        };
        self.ptx_in(&image)
    }

    /// A relative path is the process's, whose working folder need not be ours.
    pub(super) fn ptx_in_file(&self, call: &ApiCall, path: &str) -> Result<String> {
        let path = Path::new(&format!("/proc/{}/cwd", call.thread)).join(path);
        let image = path.is_file().then(|| fs::read(path).ok()).flatten().ok_or(Status::FILE_NOT_FOUND)?;
        self.ptx_in(&image)
    }

    fn ptx_in(&self, image: &[u8]) -> Result<String> {
        let arch = self.device.arch();
        let texts = match image.first_chunk() {
            Some(&fatbin::MAGIC) => fatbin::ptx(image).ok_or_else(|| {
                let help = "rebuild with `nvcc --no-compress`, or load the PTX itself";
                Refusal::unsupported("a fatbin is damaged, or packed in a way that is not known", help)
            })?,
            Some(&(ELF_MAGIC | ARCHIVE_MAGIC)) => Vec::new(),
            _ => vec![String::from_utf8_lossy(image).trim_end_matches('\0').into()],
        };
        let fitness = |ptx: &String| Target::of(ptx).map(|target| target.fitness(arch));
        let Some(ptx) = texts.into_iter().max_by_key(fitness) else {
            return Err(Refusal::unsupported(
                "a module holds machine code and no PTX, which is what the emulator runs",
                format!(
                    "compile it under `heedful emulate`, or rebuild with `nvcc {}` and no `-rdc`, or load PTX in place \
                     of the cubin",
                    crate::rebuild_flags(arch)
                ),
            ));
        };
        match Target::of(&ptx).and_then(|target| target.objection(arch)) {
            Some(finding) => Err(Refusal::Found(Status::NO_BINARY_FOR_GPU, vec![finding])),
            None => Ok(ptx),
        }
    }
}
