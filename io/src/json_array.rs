//! The format of a file that is one JSON array, in which each item is a record.
//!
//! The file is decoded in *blocks*, which are runs of whole items. An item that cannot be decoded
//! becomes a `BadRecord`, which fails the job unless the pipeline sets such records aside as dead
//! letters.

use std::ops::Range;

use panewise_sdk::Result;
use serde::de::DeserializeOwned;

use crate::files::Files;
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder, NOT_UTF8};
use crate::files::json_items::json_items;
use crate::jsonl::{JsonItems, without_position};

/// Files that each hold one JSON array of any size, whose items are read through serde. In a file
/// that holds one or more objects instead, each object is an item. See [`Files`] for the
/// constructors and options.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let pipeline = Pipeline::new();
/// let numbers = pipeline.read(JsonArray::<i64>::new("numbers.json"));
/// numbers.sum_globally().write(Text::stdout());
/// ```
pub type JsonArray<T> = Files<JsonArrayFormat, T>;

/// The format of [`JsonArray`].
#[derive(Clone, Copy, Debug, Default)]
pub struct JsonArrayFormat;

impl<T: DeserializeOwned> Decode<T> for JsonArrayFormat {
    /// Items need not end with a line break, so only a scan from the file's start can find them.
    const HAS_LINES: bool = false;

    type Decoder = Self;

    /// Prepares to read one file, by making its blocks end between items and not at line breaks.
    fn begin(&self, blocks: &mut Blocks) -> Result<Self> {
        blocks.cut_between_json_items()?;
        Ok(Self)
    }
}

impl JsonItems for JsonArrayFormat {
    fn items(block: &Block) -> impl Iterator<Item = Range<usize>> {
        json_items(block)
    }

    fn decode_item<T: DeserializeOwned>(block: &Block, item: Range<usize>) -> Result<T, BadRecord> {
        let cause = match str::from_utf8(&block.bytes[item.clone()]).map(serde_json::from_str) {
            Ok(Ok(record)) => return Ok(record),
            Ok(Err(_)) if item.is_empty() => "a comma has no item beside it".into(),
            Ok(Err(error)) => without_position(&error),
            Err(_) => NOT_UTF8.into(),
        };
        // The error gives a byte offset, because a line number does not identify an item in a file
        // that has only one line.
        let offset = block.start.offset + item.start as u64;
        Err(BadRecord {
            bytes: item,
            column: None,
            cause: format!("in the item at byte {offset}: {cause}"),
            is_fatal: false,
        })
    }
}

impl<T: DeserializeOwned> Decoder<T> for JsonArrayFormat {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        Self::decode_items(block, decoded);
        Ok(())
    }
}
