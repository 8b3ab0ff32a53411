//! How a watched file is known again: by its inode and birth, and by samples of what it held when it was last opened.
//!
//! So a file can be renamed, and one that only takes another's name or inode is new.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::files::compression::Compression;
use crate::files::handle::Handle;
use crate::files::pieces::Piece;

/// How many bytes are sampled at each end.
pub(super) const SAMPLE: u64 = 4096;

/// A file's inode, where there are any, and when it was made.
pub(super) type Identity = (u64, Option<Timestamp>);

pub(super) fn identity(file: &Metadata) -> Identity {
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(file);
    #[cfg(not(unix))]
    let inode = 0;
    (inode, file.created().ok().map(Timestamp::from))
}

/// The file that the process prints to, if it is one.
pub(super) fn standard_output() -> Option<Identity> {
    Path::new("/dev/stdout")
        .metadata()
        .ok()
        .filter(Metadata::is_file)
        .map(|file| identity(&file))
}

/// A file that has been seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct Seen {
    pub(super) piece: Piece,
    pub(super) identity: Identity,
    /// Its size when it was last opened, with the sample of that.
    pub(super) size: u64,
    pub(super) sample: Option<u32>,
    pub(super) modified: Timestamp,
    /// Whether all its whole lines up to that size have been read, and whether what follows those has too.
    pub(super) is_read: [bool; 2],
    /// Whether it matched the path when it was last found.
    pub(super) is_live: bool,
    /// The size at which its last line was last looked at.
    #[serde(skip)]
    pub(super) reviewed: u64,
    /// Its size when it was last found in this run.
    #[serde(skip)]
    found_size: Option<u64>,
    /// Its size and date at the last look, or none if it was missing, and since when by the job's own clock.
    #[serde(skip)]
    steady: Option<(Option<(u64, Timestamp)>, Timestamp)>,
}

impl Seen {
    /// A file of which nothing has been read.
    pub(super) fn new(identity: Identity, found: &Found) -> Self {
        Self {
            piece: Piece::whole(found.path.clone()),
            identity,
            size: 0,
            sample: Some(crc32fast::hash(&[])),
            modified: found.modified,
            is_read: [true; 2],
            is_live: found.is_wanted,
            reviewed: 0,
            found_size: None,
            steady: None,
        }
    }

    /// When it was last written, as far as that is known. Format 1 has no date for a file that was empty.
    pub(super) fn date(&self) -> Timestamp {
        if self.modified == Timestamp::MIN {
            self.identity.1.unwrap_or(Timestamp::MAX)
        } else {
            self.modified
        }
    }

    /// Notes how it is now, and returns since when it has been so.
    pub(super) fn note(&mut self, found: Option<&Found>, now: Timestamp) -> Timestamp {
        let state = found.map(|found| (found.size, found.modified));
        self.found_size = found.map(|found| found.size).or(self.found_size);
        self.steady
            .insert(
                self.steady
                    .filter(|(before, _)| *before == state)
                    .unwrap_or((state, now)),
            )
            .1
    }

    /// Forgets its size and sample, which say nothing about the archive that it has become.
    pub(super) fn restart_in_archive(&mut self) {
        self.size = 0;
        self.sample = Some(crc32fast::hash(&[]));
        self.is_read = [false; 2];
    }

    /// Whether this run has found it at any look.
    pub(super) fn has_been_found(&self) -> bool {
        self.found_size.is_some()
    }

    /// Whether it is known to have had records that have not been read.
    pub(super) fn has_unread(&self) -> bool {
        !self.is_read[0] || self.found_size.is_some_and(|size| size > self.size)
    }

    /// Whether a file still starts with what this one had.
    pub(super) fn is_start_of(&self, found: &Found) -> io::Result<bool> {
        Ok((found.size, found.modified) == (self.size, self.modified)
            || found.sample(self.size)? == self.sample)
    }
}

/// A file as it is now.
pub(super) struct Found {
    pub(super) path: PathBuf,
    /// Present if it is held open. It may then have left its path.
    pub(super) handle: Option<Handle>,
    pub(super) size: u64,
    pub(super) modified: Timestamp,
    /// Whether it matches the source's path.
    pub(super) is_wanted: bool,
}

impl Found {
    pub(super) fn new(path: PathBuf, file: &Metadata, is_wanted: bool) -> Self {
        let modified = file.modified().unwrap_or(SystemTime::UNIX_EPOCH).into();
        Self {
            path,
            handle: None,
            size: file.len(),
            modified,
            is_wanted,
        }
    }

    pub(super) fn is_compressed(&self) -> bool {
        Compression::of(&self.path) != Compression::None
    }

    pub(super) fn open(&self) -> io::Result<Handle> {
        self.handle
            .clone()
            .map_or_else(|| Handle::open(&self.path), Ok)
    }

    /// Up to `count` bytes from each of some offsets.
    fn bytes_at(&self, offsets: &[u64], count: u64) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.open()?, Vec::new());
        for &offset in offsets {
            file.seek(SeekFrom::Start(offset))?;
            (&mut file).take(count).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// A checksum of both ends of its first `size` bytes, if it has as many.
    pub(super) fn sample(&self, size: u64) -> io::Result<Option<u32>> {
        match self.bytes_at(&[0, size.saturating_sub(SAMPLE)], size.min(SAMPLE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => bytes.map(|bytes| checksum(&bytes, size)),
        }
    }

    pub(super) fn lacks_line_break(&self) -> bool {
        let last = self
            .bytes_at(&[self.size.saturating_sub(1)], 1)
            .unwrap_or_default();
        last.iter().any(|&byte| !ends_line(byte))
    }

    /// Whether a line of a plain file goes on past its first `size` bytes.
    pub(super) fn is_cut_at(&self, size: u64) -> bool {
        let around = self
            .bytes_at(&[size.saturating_sub(1)], 2)
            .unwrap_or_default();
        size > 0 && around.len() == 2 && !around.into_iter().any(ends_line) && !self.is_compressed()
    }
}

/// The sample of a file's first `size` bytes, given both ends of those.
pub(super) fn checksum(ends: &[u8], size: u64) -> Option<u32> {
    (ends.len() as u64 == 2 * size.min(SAMPLE)).then(|| crc32fast::hash(ends))
}

/// A zero is half of a line break in UTF-16.
fn ends_line(byte: u8) -> bool {
    b"\r\n\0".contains(&byte)
}

pub(super) fn find(
    paths: impl IntoIterator<Item = PathBuf>,
    is_wanted: bool,
) -> io::Result<HashMap<Identity, Found>> {
    let mut found = HashMap::new();
    for path in paths {
        match path.metadata() {
            Err(error) if is_wanted && error.kind() != io::ErrorKind::NotFound => {
                return Err(error);
            }
            Ok(file) if file.is_file() => {
                _ = found.insert(identity(&file), Found::new(path, &file, is_wanted))
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The files in the same folder.
pub(super) fn beside(path: &Path) -> io::Result<HashMap<Identity, Found>> {
    let folder = path
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."));
    find(
        folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path()),
        false,
    )
}
