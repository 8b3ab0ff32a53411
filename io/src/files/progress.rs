//! How far a file has been read, and the check that what has been read is still what it holds.
//!
//! Offsets count the text as it is after decompression, in UTF-8. So one form serves every kind of file.

use std::path::Path;
use std::time::SystemTime;

use panewise_sdk::Error;
use serde::{Deserialize, Serialize};

/// A place between two records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) offset: u64,
    pub(crate) lines: u64,
    /// The CRC-32 of all before it, which unlike most hashes can be carried on from its value.
    pub(crate) crc: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The block that is being given out. The two are equal between blocks.
    pub(super) start: Place,
    pub(super) end: Place,
    /// How many of its records have been given. Its rejects all have.
    pub(super) given: usize,
    /// While this is the same, the file is taken to be the same without being read. A pipe has none.
    pub(super) stamp: Option<Stamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    bytes: u64,
    modified: Option<(u64, u32)>,
}

impl Stamp {
    pub(super) fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok().filter(|file| file.is_file() && !super::is_standard(path))?;
        let modified = file.modified().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Some(Self { bytes: file.len(), modified: modified.map(|time| (time.as_secs(), time.subsec_nanos())) })
    }
}

pub(super) fn changed() -> Error {
    Error::refused("input_changed", "it has changed in the part that was read before the checkpoint").help(
        "put the input back as it was, or start again with a new --checkpoint-dir; read a pipe that gives new data \
         each time with `unbounded()`",
    )
}
