//! How far a file has been read, and the check that what has been read is still what it holds.
//!
//! Offsets count the text as it is after decompression, in UTF-8. So one form serves every kind of file.

use panewise_sdk::Error;
use serde::{Deserialize, Serialize};

use super::stored::Stamp;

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
    /// A pipe has none.
    pub(super) stamp: Option<Stamp>,
}

pub(super) fn changed() -> Error {
    Error::refused("input_changed", "it has changed in the part that was read before the checkpoint").help(
        "put the input back as it was, or start again with a new --checkpoint-dir; read a pipe that gives new data \
         each time with `unbounded()`",
    )
}
