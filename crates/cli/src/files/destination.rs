//! Output files that appear whole or not at all.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::Error;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// A path that was found to be writable, and to be none of the inputs.
pub(crate) struct Destination {
    path: PathBuf,
    /// The file to replace, with links followed; none for a pipe or a device, which is written in place.
    target: Option<PathBuf>,
}

/// Contents that have been written, and replace their destination on [`commit`](Self::commit).
#[must_use]
pub(crate) struct Draft<'a> {
    destination: &'a Destination,
    temporary: Option<NamedTempFile>,
}

impl Destination {
    /// Finds out now whether `path` can be written later. It leaves nothing behind, so an interrupt need not clean up.
    pub(crate) fn new(path: &Path, inputs: &[PathBuf]) -> Result<Self, Error> {
        if let Some(input) = inputs.iter().find(|input| is_same_file(path, input)) {
            return Err(Error::OutputIsInput { output: path.into(), input: input.clone() });
        }
        match probe(path) {
            Ok(target) => Ok(Self { path: path.into(), target }),
            Err(cause) => Err(Error::Write { path: path.into(), cause }),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether committing one would undo the other.
    pub(crate) fn collides_with(&self, other: &Self) -> bool {
        self.target.is_some() && self.target == other.target
    }

    pub(crate) fn draft(
        &self,
        write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> Result<Draft<'_>, Error> {
        let fill = |file: &File| {
            let mut writer = BufWriter::new(file);
            write(&mut writer)?;
            io::Write::flush(&mut writer)
        };
        let draft = || {
            let Some(target) = &self.target else {
                return fill(&OpenOptions::new().write(true).open(&self.path)?).map(|()| None);
            };
            let temporary = temporary_beside(target)?;
            if let Ok(existing) = fs::metadata(target) {
                temporary.as_file().set_permissions(existing.permissions())?;
            }
            fill(temporary.as_file())?;
            temporary.as_file().sync_all()?;
            Ok(Some(temporary))
        };
        Ok(Draft { destination: self, temporary: draft().map_err(|cause| self.blame(cause))? })
    }

    fn blame(&self, cause: io::Error) -> Error {
        Error::Write { path: self.path.clone(), cause }
    }
}

impl Draft<'_> {
    pub(crate) fn commit(self) -> Result<(), Error> {
        if let (Some(temporary), Some(target)) = (self.temporary, &self.destination.target) {
            temporary.persist(target).map_err(|failure| self.destination.blame(failure.error))?;
        }
        Ok(())
    }
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    // The comparison opens both, which for a named pipe would wait.
    first.is_file() && second.is_file() && same_file::is_same_file(first, second).unwrap_or(false)
}

fn probe(path: &Path) -> io::Result<Option<PathBuf>> {
    match fs::metadata(path) {
        Ok(existing) if existing.is_dir() => return Err(ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() => return Ok(None),
        // A rename would replace even a file that its owner has protected.
        Ok(_) => drop(OpenOptions::new().write(true).open(path)?),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    let target = resolve(path)?;
    temporary_beside(&target)?;
    Ok(Some(target))
}

/// The absolute path, free of links, of a file that need not exist yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let (Ok(link), Some(folder)) = (fs::read_link(&path), path.parent()) else { break };
        path = folder.join(link);
    }
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if !path.to_string_lossy().ends_with(std::path::is_separator) => {
            Ok(fs::canonicalize(folder)?.join(name))
        }
        _ => Err(io::Error::other("it names a directory, not a file")),
    }
}

fn temporary_beside(target: &Path) -> io::Result<NamedTempFile> {
    // Created as any other file is, since `tempfile`'s own are private to their owner.
    tempfile::Builder::new()
        .prefix(".heedful-")
        .make_in(target.parent().unwrap_or(target), |path| File::create_new(path))
}
