//! What a file format provides. The traits are public in name only, which keeps the set of formats closed.
#![allow(unreachable_pub)]

use std::io;
use std::path::Path;

use encoding_rs::Encoding;
use panewise_sdk::{ErrorKind, Result};

use super::blocks::{Block, Blocks};
use super::is_standard;
use crate::rejects::Rejects;

pub trait Decode<T>: Clone + Send + Sync + 'static {
    /// Whether a record can hold a line break, so that a file cannot be cut at just any.
    const MULTILINE: bool = false;

    type Decoder: Decoder<T>;

    /// The encoding of a file without a byte-order mark, if that is not UTF-8.
    fn encoding(&self) -> Result<Option<&'static Encoding>> {
        Ok(None)
    }

    /// Takes whatever precedes the records of one file, such as a header.
    fn begin(&self, blocks: &mut Blocks) -> Result<Self::Decoder>;
}

pub trait Decoder<T>: Send + Sync + 'static {
    /// An error is a fault of the whole file. That of one record goes into `decoded`.
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()>;

    /// The names of the fields, if the file has stated them.
    fn fields(&self) -> Option<Vec<String>> {
        None
    }
}

pub trait Encode<T>: Clone + Send + Sync + 'static {
    /// What the names of part files end in.
    const EXTENSION: &'static str;

    /// Whether what it encodes must be [packed](Self::packer) to become a file.
    const IS_PACKED: bool = false;

    /// Appends whole records.
    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()>;

    /// A record as text, for the sink's rejects.
    fn show(record: &T) -> String;

    /// What precedes the records. It is asked for after the first have been encoded, if there are any.
    fn header(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// For a packed format, a checksum of what its encoded records depend on.
    fn schema(&self) -> Result<Option<u32>> {
        Ok(None)
    }

    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        Ok(None)
    }
}

/// Appends the records that the format can hold, and adds the others to `rejects`. Returns the positions of those others.
pub(super) fn encode_or_reject<T, F: Encode<T>>(
    format: &F,
    records: &[T],
    bytes: &mut Vec<u8>,
    path: &Path,
    rejects: &mut Rejects,
) -> Result<Vec<usize>> {
    let (start, mut positions) = (bytes.len(), Vec::new());
    match format.encode(records, bytes) {
        Err(error) if error.kind() == ErrorKind::Failed => bytes.truncate(start),
        encoded => return encoded.map(|()| positions),
    }
    for (position, record) in records.iter().enumerate() {
        let start = bytes.len();
        if let Err(error) = format.encode(std::slice::from_ref(record), bytes) {
            bytes.truncate(start);
            let output = if is_standard(path) {
                "standard output".into()
            } else {
                path.display().to_string()
            };
            rejects.add(output, F::show(record), &error)?;
            positions.push(position);
        }
    }
    rejects.report().map(|()| positions)
}

/// Makes a file of encoded records. Each call returns the next of its bytes.
pub trait Pack {
    /// Takes some of what was encoded, cut anywhere.
    fn push(&mut self, staged: &[u8]) -> io::Result<Vec<u8>>;

    fn finish(self: Box<Self>) -> io::Result<Vec<u8>>;
}

/// The content of one block.
pub struct Decoded<T> {
    pub(super) records: Vec<T>,
    /// Where in its block each record starts, if that is wanted.
    pub(super) starts: Option<Vec<usize>>,
    pub(crate) bad: Vec<BadRecord>,
}

impl<T> Decoded<T> {
    #[inline(always)]
    pub(crate) fn push(&mut self, record: T, start: usize) {
        self.records.push(record);
        if let Some(starts) = &mut self.starts {
            starts.push(start);
        }
    }
}

pub(crate) struct BadRecord {
    /// Where it is in its block.
    pub(crate) bytes: std::ops::Range<usize>,
    pub(crate) column: Option<String>,
    pub(crate) cause: String,
    /// Whether it may have swallowed good records, so that it cannot be set aside.
    pub(crate) is_fatal: bool,
}

pub(crate) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8";
