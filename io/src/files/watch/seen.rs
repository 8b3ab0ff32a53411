//! What a watched or followed source stores about each file, and how it recognizes a file again.
//!
//! A file is recognized by its *identity* (inode and creation time) and by a *sample*: a checksum
//! of both ends of what the file held when it was last opened. So a renamed file is still known,
//! and a file that only takes over another's name or inode is new.
//!
//! A *watched* source reads each file that matches a glob. A *followed* source also tracks each
//! *log* (a log file such as `app.log`) through its rotations. A *poll* is one of the source's
//! periodic scans of the files. An *archive* is a compressed file.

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
use crate::files::progress::FilePosition;

/// How many bytes a sample covers at each end.
pub(super) const SAMPLE_BYTES: u64 = 4096;

/// A file's inode (0 on systems without inodes) and its creation time, if that is known.
/// Checkpoints store this tuple.
pub(super) type Identity = (u64, Option<Timestamp>);

pub(super) fn identity(file: &Metadata) -> Identity {
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(file);
    #[cfg(not(unix))]
    let inode = 0;
    (inode, file.created().ok().map(Timestamp::from))
}

/// Returns the identity of the file that standard output is redirected to, if there is one.
pub(super) fn standard_output() -> Option<Identity> {
    let file = Path::new("/dev/stdout").metadata().ok()?;
    file.is_file().then(|| identity(&file))
}

/// The stored entry for one file that the source has seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct Seen {
    /// The file's latest path, and the read position in it.
    pub(super) piece: Piece,
    pub(super) identity: Identity,
    /// The file's size when it was last opened.
    pub(super) size: u64,
    /// The sample of the file's first `size` bytes.
    pub(super) sample: Option<u32>,
    /// The file's modification time when it was last opened.
    pub(super) modified: Timestamp,
    pub(super) is_read: ReadExtent,
    /// Whether the file matched the source's path when it was last found.
    pub(super) is_live: bool,
    /// The path of the followed log that the file belongs to. Earlier releases did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) log: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Role::is_input")]
    pub(super) role: Role,
    /// Whether a poll of this run has found that a followed file no longer exists.
    #[serde(skip)]
    pub(super) is_gone: bool,
    /// The size at which the file was last checked for a missing final line break.
    #[serde(skip)]
    pub(super) checked_size: u64,
    /// The watched file that this file has been seen to be a copy of, in this run.
    #[serde(skip)]
    pub(super) copy_of: Option<Identity>,
    /// The file's size when this run last found it.
    #[serde(skip)]
    found_size: Option<u64>,
    #[serde(skip)]
    last_change: Option<Change>,
}

/// How much of a file has been read. Checkpoints store the two fields as an array.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "[bool; 2]", into = "[bool; 2]")]
pub(super) struct ReadExtent {
    /// Whether every line that has its line break has been read.
    pub(super) whole_lines: bool,
    /// Whether the text after the last line break has been read too.
    pub(super) to_end: bool,
}

impl ReadExtent {
    pub(super) const UNFINISHED: Self = Self {
        whole_lines: false,
        to_end: false,
    };
    pub(super) const ALL: Self = Self {
        whole_lines: true,
        to_end: true,
    };
}

impl From<[bool; 2]> for ReadExtent {
    fn from([whole_lines, to_end]: [bool; 2]) -> Self {
        Self {
            whole_lines,
            to_end,
        }
    }
}

impl From<ReadExtent> for [bool; 2] {
    fn from(extent: ReadExtent) -> Self {
        [extent.whole_lines, extent.to_end]
    }
}

/// Why a file has an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    /// The file is read.
    #[default]
    Input,
    /// The file is named like a rotated log but is never read: it was rotated before the job's
    /// first start, or it belongs to another log.
    Ignored,
    /// The file is a copy of the start of an input file. It takes that file's place if the file is
    /// truncated or removed.
    Copy,
}

impl Role {
    pub(super) fn is_input(&self) -> bool {
        *self == Self::Input
    }
}

/// The latest change that a poll has noticed in a file.
#[derive(Clone, Copy, Debug)]
struct Change {
    /// The file's size and modification time since the change, or `None` if the file is missing.
    state: Option<(u64, Timestamp)>,
    /// The processing time of the poll.
    noticed_at: Timestamp,
}

impl Seen {
    /// Creates the entry for a file of which nothing has been read.
    pub(super) fn new(found: &FoundFile) -> Self {
        Self {
            piece: Piece::whole(found.path.clone()),
            identity: found.identity,
            size: 0,
            sample: checksum(&[], 0),
            modified: found.modified,
            // All of the zero bytes that the entry knows of have been read.
            is_read: ReadExtent::ALL,
            is_live: found.is_live,
            log: None,
            role: Role::Input,
            is_gone: false,
            checked_size: 0,
            copy_of: None,
            found_size: None,
            last_change: None,
        }
    }

    /// Returns when the file was last written, as far as that is known. Version 1 of the checkpoint
    /// format stored `Timestamp::MIN` for a file that was empty. The creation time is used then or,
    /// if that is unknown too, the latest possible time.
    pub(super) fn date(&self) -> Timestamp {
        let (_, created) = self.identity;
        if self.modified == Timestamp::MIN {
            created.unwrap_or(Timestamp::MAX)
        } else {
            self.modified
        }
    }

    /// Records the file's present state, and returns since when the file has been in that state.
    pub(super) fn observe(&mut self, found: Option<&FoundFile>, now: Timestamp) -> Timestamp {
        if let Some(found) = found {
            self.found_size = Some(found.size);
        }
        let state = found.map(|found| (found.size, found.modified));
        if let Some(change) = self.last_change
            && change.state == state
        {
            return change.noticed_at;
        }
        self.last_change = Some(Change {
            state,
            noticed_at: now,
        });
        now
    }

    /// Points the entry at the file where its content is now.
    pub(super) fn move_to(&mut self, found: &FoundFile) {
        if found.identity != self.identity {
            self.piece.handle = None;
        }
        self.identity = found.identity;
        self.piece.path = found.path.clone();
        self.is_live = found.is_live;
        self.is_gone = false;
    }

    /// Points a watched file's entry at the file where its content is now. If that file does not
    /// match the source's path, `log` keeps the last path that did.
    pub(super) fn move_to_watched(&mut self, found: &FoundFile) {
        if found.is_live {
            self.log = None;
        } else if self.log.is_none() {
            self.log = Some(self.piece.path.clone());
        }
        self.move_to(found);
    }

    /// Makes a watched source stop waiting for this entry's missing file.
    pub(super) fn retire(&mut self) {
        self.is_live = false;
        self.log = None;
    }

    /// Returns whether a watched source has stopped waiting for this entry's missing file.
    pub(super) fn is_retired(&self) -> bool {
        !self.is_live && self.log.is_none()
    }

    /// Forgets the size and the sample, which say nothing about the archive or copy that the file
    /// has become. The read position stays valid, because it counts decompressed text.
    pub(super) fn forget_bytes(&mut self) {
        self.size = 0;
        self.sample = checksum(&[], 0);
        self.is_read = ReadExtent::UNFINISHED;
    }

    /// Records that nothing in a file is left to read.
    pub(super) fn skip_to_end(&mut self, found: &FoundFile) -> io::Result<()> {
        self.size = found.size;
        self.sample = found.sample(found.size)?;
        self.modified = found.modified;
        self.is_read = ReadExtent::ALL;
        Ok(())
    }

    /// Records that a followed file no longer exists, and that any loss has been reported.
    pub(super) fn mark_gone(&mut self) {
        let (_, created) = self.identity;
        // A truncated log keeps its inode, which now belongs to the entry for the new content.
        // `u64::MAX` matches no file's inode.
        self.identity = (u64::MAX, created);
        self.piece.handle = None;
        self.is_live = false;
        self.is_gone = true;
        self.is_read.whole_lines = true;
        self.found_size = None;
    }

    /// Returns whether any poll of this run has found the file.
    pub(super) fn has_been_found(&self) -> bool {
        self.found_size.is_some()
    }

    /// Returns whether the file is known to have had records that have not been read.
    pub(super) fn has_unread(&self) -> bool {
        !self.is_read.whole_lines || self.found_size.is_some_and(|size| size > self.size)
    }

    /// Returns the end of the text that has been read.
    pub(super) fn read_end(&self) -> FilePosition {
        let progress = self.piece.progress.as_ref();
        progress.map_or_else(FilePosition::default, |progress| progress.end)
    }

    pub(super) fn is_compressed(&self) -> bool {
        Compression::of(&self.piece.path) != Compression::None
    }

    /// Returns whether `found` starts with the bytes that this entry's file held.
    pub(super) fn is_start_of(&self, found: &FoundFile) -> io::Result<bool> {
        let is_unchanged = found.size == self.size && found.modified == self.modified;
        Ok(is_unchanged || found.sample(self.size)? == self.sample)
    }
}

/// A file as the current poll has found it.
#[derive(Clone)]
pub(super) struct FoundFile {
    pub(super) path: PathBuf,
    pub(super) identity: Identity,
    /// The open file, if it is held open. The file may then have left its path.
    pub(super) handle: Option<Handle>,
    pub(super) size: u64,
    pub(super) modified: Timestamp,
    /// Whether the file matches the source's path.
    pub(super) is_live: bool,
}

impl FoundFile {
    pub(super) fn new(path: PathBuf, file: &Metadata, is_live: bool) -> Self {
        Self {
            path,
            identity: identity(file),
            handle: None,
            size: file.len(),
            modified: file.modified().unwrap_or(SystemTime::UNIX_EPOCH).into(),
            is_live,
        }
    }

    pub(super) fn is_compressed(&self) -> bool {
        Compression::of(&self.path) != Compression::None
    }

    /// Opens the file. Fails with `NotFound` if another file has taken its path.
    pub(super) fn open(&self) -> io::Result<Handle> {
        if let Some(handle) = &self.handle {
            return Ok(handle.clone());
        }
        let handle = Handle::open(&self.path)?;
        if identity(&handle.metadata()?) != self.identity {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(handle)
    }

    /// Reads up to `count` bytes at each of the offsets.
    fn bytes_at(&self, offsets: &[u64], count: u64) -> io::Result<Vec<u8>> {
        let mut file = self.open()?;
        let mut bytes = Vec::new();
        for &offset in offsets {
            file.seek(SeekFrom::Start(offset))?;
            (&mut file).take(count).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// Returns the sample of the file's first `size` bytes, or `None` if the file is shorter or
    /// has gone.
    pub(super) fn sample(&self, size: u64) -> io::Result<Option<u32>> {
        let offsets = [0, size.saturating_sub(SAMPLE_BYTES)];
        match self.bytes_at(&offsets, size.min(SAMPLE_BYTES)) {
            Ok(ends) => Ok(checksum(&ends, size)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns whether the file's last line has no line break.
    pub(super) fn lacks_line_break(&self) -> bool {
        let last = self
            .bytes_at(&[self.size.saturating_sub(1)], 1)
            .unwrap_or_default();
        last.iter().any(|&byte| !ends_line(byte))
    }

    /// Returns whether a line of an uncompressed file continues past the first `size` bytes.
    pub(super) fn is_cut_at(&self, size: u64) -> bool {
        let around = self
            .bytes_at(&[size.saturating_sub(1)], 2)
            .unwrap_or_default();
        size > 0 && around.len() == 2 && !around.into_iter().any(ends_line) && !self.is_compressed()
    }
}

/// Computes the sample of a file's first `size` bytes from both ends of those bytes. Returns `None`
/// if the ends are incomplete.
pub(super) fn checksum(ends: &[u8], size: u64) -> Option<u32> {
    (ends.len() as u64 == 2 * size.min(SAMPLE_BYTES)).then(|| crc32fast::hash(ends))
}

/// Returns whether a byte is part of a line break. A zero byte is half of one in UTF-16.
fn ends_line(byte: u8) -> bool {
    b"\r\n\0".contains(&byte)
}

/// Returns the regular files among the paths that match the source's pattern, except the file that
/// the job prints to.
pub(super) fn find_live(paths: Vec<PathBuf>) -> io::Result<HashMap<Identity, FoundFile>> {
    let mut files = HashMap::new();
    for path in paths {
        match path.metadata() {
            Ok(file) if file.is_file() => {
                files.insert(identity(&file), FoundFile::new(path, &file, true));
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    if let Some(printed) = standard_output() {
        files.remove(&printed);
    }
    Ok(files)
}
