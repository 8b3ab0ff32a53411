//! The JSON Lines format, in which each line is one JSON value.
//!
//! A file is decoded in *blocks*, which are runs of whole records. A *bad record* is one that
//! cannot be decoded. It fails the job unless the pipeline sets such records aside as dead letters.
//! A *job file*, which one error mentions, is a pipeline written in YAML.

use std::ops::Range;

use panewise_sdk::{ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::write_json;
use crate::files::Files;
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder, Encode};

/// JSON Lines files, read and written through serde. Blank lines are skipped, and a line whose
/// arrays or objects are nested 128 levels deep is a bad record, like one that is not valid JSON.
/// See [`Files`] for the constructors and options.
///
/// ```no_run
/// # use panewise::prelude::*;
/// #[derive(serde::Deserialize)]
/// struct Click {
///     page: String,
/// }
///
/// # let pipeline = Pipeline::new();
/// let clicks = pipeline.read(Jsonl::<Click>::new("clicks.jsonl"));
/// clicks.map(|click| click.page).count_per_element().write(Jsonl::new("pages.jsonl"));
/// ```
pub type Jsonl<T> = Files<JsonlFormat, T>;

/// The format of [`Jsonl`].
#[derive(Clone, Copy, Debug, Default)]
pub struct JsonlFormat;

impl<T: DeserializeOwned> Decode<T> for JsonlFormat {
    type Decoder = Self;

    fn begin(&self, _: &mut Blocks) -> Result<Self> {
        Ok(Self)
    }
}

/// A format whose records are JSON values.
pub trait JsonItems {
    /// Returns the range of each record in a block.
    fn items(block: &Block) -> impl Iterator<Item = Range<usize>>;

    /// Decodes the record at one of those ranges.
    fn decode_item<T: DeserializeOwned>(block: &Block, item: Range<usize>) -> Result<T, BadRecord>;

    /// Decodes all records of a block.
    fn decode_items<T: DeserializeOwned>(block: &Block, decoded: &mut Decoded<T>) {
        for item in Self::items(block) {
            match Self::decode_item(block, item.clone()) {
                Ok(record) => decoded.push(record, item.start),
                Err(bad) => decoded.bad.push(bad),
            }
        }
    }
}

impl JsonItems for JsonlFormat {
    #[inline]
    fn items(block: &Block) -> impl Iterator<Item = Range<usize>> {
        block
            .lines()
            .filter(|line| !block.bytes[line.clone()].trim_ascii_start().is_empty())
    }

    #[inline]
    fn decode_item<T: DeserializeOwned>(block: &Block, line: Range<usize>) -> Result<T, BadRecord> {
        let bytes = &block.bytes[line.clone()];
        let text =
            str::from_utf8(bytes).map_err(|error| BadRecord::not_utf8(line.clone(), error))?;
        serde_json::from_str(text).map_err(|error| BadRecord {
            bytes: line,
            column: (error.column() > 0).then(|| error.column().to_string()),
            cause: describe(&error, bytes),
            is_fatal: false,
        })
    }
}

impl<T: DeserializeOwned> Decoder<T> for JsonlFormat {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        Self::decode_items(block, decoded);
        Ok(())
    }
}

/// Returns serde_json's message without its position, which serde_json counts as if the record were
/// the whole file.
pub(crate) fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.rsplit_once(" at line ") {
        Some((cause, _)) => cause.into(),
        None => message,
    }
}

/// Returns serde_json's message, with advice for common mistakes.
fn describe(error: &serde_json::Error, line: &[u8]) -> String {
    let cause = without_position(error);
    match line.trim_ascii_start() {
        [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{', ..]) => {
            format!(
                "{cause}; if the file is one JSON array, read it with `JsonArray`, or `type: json` \
                 in a job file"
            )
        }
        _ if error.is_eof() => format!("{cause}; each line must hold one whole JSON value"),
        _ => cause,
    }
}

impl<T: Serialize> Encode<T> for JsonlFormat {
    const EXTENSION: &'static str = "jsonl";

    fn show(&self, record: &T) -> String {
        crate::rejects::json_text(record)
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        for record in records {
            write_json(record, bytes, ErrorKind::Failed)?;
            bytes.push(b'\n');
        }
        Ok(())
    }
}
