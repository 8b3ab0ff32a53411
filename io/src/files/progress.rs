//! The read position in a file, with a checksum that detects changes to the part already read.
//!
//! Offsets count the text after decompression and conversion to UTF-8, so a position has the same
//! form whatever the file's compression and encoding.
//!
//! A file is decoded in *blocks*, which are runs of whole records. A checkpoint can fall within a
//! block, so the checkpoint stores the block's bounds and how many of the block's records have been
//! emitted.

use panewise_sdk::Error;
use serde::{Deserialize, Serialize};

use super::stored::FileVersion;

/// A position between two records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FilePosition {
    pub(crate) offset: u64,
    /// The number of line breaks before the position.
    pub(crate) lines: u64,
    /// The CRC-32 of all text before the position. Unlike most hashes, a CRC can be extended over
    /// more text from its stored value alone.
    pub(crate) crc: u32,
}

/// How far a file has been read. Checkpoints store this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The start of the block whose records are being emitted. Between blocks, `start` equals
    /// `end`.
    pub(super) start: FilePosition,
    /// The end of that block.
    pub(super) end: FilePosition,
    /// How many of the block's records have been emitted. The block's rejects (records that could
    /// not be decoded) are reported before any of its records, so they need no count.
    pub(super) given: usize,
    /// The file's size and modification time, or `None` for a pipe.
    pub(super) stamp: Option<FileVersion>,
}

/// Returns the validation error for an input that differs from what a checkpoint has read.
pub(super) fn changed() -> Error {
    let cause = "it has changed in the part that was read before the checkpoint";
    Error::refused("input_changed", cause).help(
        "put the input back as it was, or start again with a new --checkpoint-dir; read a pipe \
         that gives new data each time with `unbounded()`",
    )
}
