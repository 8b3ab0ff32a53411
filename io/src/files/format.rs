//! The traits that a file format implements. Outside this crate, only `panewise-jobs` implements
//! them. That crate runs job files, which are pipelines written in YAML.
//!
//! Input is decoded in *blocks*, which are runs of whole records. *Rejects* are records that cannot
//! be decoded or encoded and are set aside (dead letters). A *packed* format, such as Parquet,
//! cannot be appended to. Its encoded records are *staged* in a hidden file, and later packed,
//! which converts them to the real format.
#![allow(unreachable_pub)]

use std::io;
use std::path::Path;

use encoding_rs::Encoding;
use panewise_sdk::{ErrorKind, Result};

use super::blocks::{Block, Blocks};
use super::write::output_name;
use crate::rejects::Rejects;

/// A file format that can be read.
pub trait Decode<T>: Clone + Send + Sync + 'static {
    /// Whether a record can contain a line break, so that a file cannot be cut at every line break.
    const MULTILINE: bool = false;

    /// Whether each record ends with a line break. If not, only a scan from the start of a file can
    /// find its records.
    const HAS_LINES: bool = true;

    /// The decoder for one file.
    type Decoder: Decoder<T>;

    /// Returns the character encoding to assume for a file without a byte-order mark, or `None` for
    /// UTF-8.
    fn encoding(&self) -> Result<Option<&'static Encoding>> {
        Ok(None)
    }

    /// Consumes whatever precedes the records of one file, such as a header, and returns the file's
    /// decoder. `blocks` is the reader that cuts the file into blocks.
    fn begin(&self, blocks: &mut Blocks) -> Result<Self::Decoder>;
}

/// A decoder for the blocks of one file.
pub trait Decoder<T>: Send + Sync + 'static {
    /// Decodes a block. A returned error fails the whole file. An error in one record is added to
    /// `decoded` instead.
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()>;

    /// Returns the names of the fields, if the file has them, as in a CSV header.
    fn fields(&self) -> Option<Vec<String>> {
        None
    }
}

/// A file format that can be written.
pub trait Encode<T>: Clone + Send + Sync + 'static {
    /// The extension of part files, which are the files that a sink publishes in a folder while the
    /// job runs.
    const EXTENSION: &'static str;

    /// Whether the encoded records must be [packed](Self::packer) to become a file.
    const IS_PACKED: bool = false;

    /// Appends the encoded records to `bytes`.
    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()>;

    /// Formats a record as the text that is reported if the record is rejected.
    fn show(&self, record: &T) -> String;

    /// Returns the bytes that precede the records. If there are records, this is called after some
    /// of them have been encoded, so the header may depend on them.
    fn header(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Returns, for a packed format, a checksum of the schema that the encoded records depend on.
    fn schema(&self) -> Result<Option<u32>> {
        Ok(None)
    }

    /// Returns, for a packed format, a packer for one file.
    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        Ok(None)
    }
}

/// Appends the records that the format can represent, and adds the others to `rejects`. Returns the
/// indexes of the rejected records in `records`.
pub(super) fn encode_or_reject<T, F: Encode<T>>(
    format: &F,
    records: &[T],
    bytes: &mut Vec<u8>,
    path: &Path,
    rejects: &mut Rejects,
) -> Result<Vec<usize>> {
    let start = bytes.len();
    match format.encode(records, bytes) {
        Ok(()) => return Ok(Vec::new()),
        // These are the kinds of error that a single record causes. Any other kind, such as a
        // validation error for the schema, applies to all records.
        Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::BadRecord) => {
            bytes.truncate(start);
        }
        Err(error) => return Err(error),
    }
    // Some record is bad, so each record is encoded separately.
    let mut positions = Vec::new();
    for (position, record) in records.iter().enumerate() {
        let start = bytes.len();
        if let Err(error) = format.encode(std::slice::from_ref(record), bytes) {
            bytes.truncate(start);
            rejects.add(output_name(path), format.show(record), &error)?;
            positions.push(position);
        }
    }
    rejects.report()?;
    Ok(positions)
}

/// Converts staged records to a file in a format that cannot be appended to, such as Parquet. Each
/// call of `push` or `finish` returns the file's next bytes.
pub trait Pack {
    /// Returns whether all the staged bytes must pass through [`survey`](Self::survey) before the
    /// first call of `push`.
    fn needs_survey(&self) -> bool;

    /// Looks at the next staged bytes, to learn the schema of the file.
    fn survey(&mut self, staged: &[u8]) -> io::Result<()>;

    /// Takes the next staged bytes, which may be cut anywhere.
    fn push(&mut self, staged: &[u8]) -> io::Result<Vec<u8>>;

    /// Ends the file, and returns its last bytes.
    fn finish(self: Box<Self>) -> io::Result<Vec<u8>>;
}

/// The content of a packer's `io::Error` if the staged rows cannot be put into one file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub(crate) struct PackError(pub(crate) panewise_sdk::Error);

/// The decoded content of one block.
pub struct Decoded<T> {
    pub(super) records: Vec<T>,
    /// The offset of each record in the block, if the user has asked for each record's file and
    /// line with `with_origin`.
    pub(super) starts: Option<Vec<usize>>,
    /// The records that could not be decoded.
    pub bad: Vec<BadRecord>,
    /// The file, and the line on which the block starts.
    pub origin: super::Origin,
}

impl<T> Decoded<T> {
    /// Adds records without storing their offsets. A decoder that needs each record's file and line
    /// must derive them from `origin` itself.
    pub fn extend(&mut self, records: impl Iterator<Item = T>) {
        self.records.extend(records);
    }

    /// Adds a record that starts at the offset `start` in the block.
    #[inline(always)]
    pub(crate) fn push(&mut self, record: T, start: usize) {
        self.records.push(record);
        if let Some(starts) = &mut self.starts {
            starts.push(start);
        }
    }
}

/// A record that could not be decoded.
pub struct BadRecord {
    /// The record's range in its block.
    pub(crate) bytes: std::ops::Range<usize>,
    /// Where in the record the error is, if that is known: a CSV column's name or number, or a
    /// position in the line.
    pub(crate) column: Option<String>,
    pub(crate) cause: String,
    /// Whether the record's range may include the good records that follow it, as after a quote
    /// that is never closed. Such a record always fails the job.
    pub(crate) is_fatal: bool,
}

impl BadRecord {
    /// Returns the bad record for a line that is not valid UTF-8.
    pub fn not_utf8(line: std::ops::Range<usize>, error: std::str::Utf8Error) -> Self {
        Self {
            bytes: line,
            column: Some((error.valid_up_to() + 1).to_string()),
            cause: NOT_UTF8.into(),
            is_fatal: false,
        }
    }
}

/// The error message for a record that is not valid UTF-8.
pub(crate) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8";
