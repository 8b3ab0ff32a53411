//! What a file format provides. The traits are public in name only, which keeps the set of formats closed.
#![allow(unreachable_pub)]

use panewise_sdk::Result;

use super::blocks::{Block, Blocks};

pub trait Decode<T>: Clone + Send + Sync + 'static {
    /// Whether a record can hold a line break, so that a file cannot be cut at just any.
    const MULTILINE: bool = false;

    type Decoder: Decoder<T>;

    /// Takes whatever precedes the records of one file, such as a header.
    fn begin(&self, blocks: &mut Blocks) -> Result<Self::Decoder>;
}

pub trait Decoder<T>: Send + Sync + 'static {
    /// An error is a fault of the whole file. That of one record goes into `decoded`.
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()>;
}

pub trait Encode<T>: Clone + Send + Sync + 'static {
    /// What the names of part files end in.
    const EXTENSION: &'static str;

    /// Appends whole records.
    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()>;

    /// What precedes the records. It is asked for after the first have been encoded, if there are any.
    fn header(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// The content of one block.
pub struct Decoded<T> {
    pub(crate) records: Vec<T>,
    pub(crate) bad: Vec<BadRecord>,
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
