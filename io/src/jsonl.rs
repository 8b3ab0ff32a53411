//! The JSON Lines format, in which each line is one JSON value.

use panewise_sdk::{ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::write_json;
use crate::files::Files;
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder, Encode, NOT_UTF8};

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

impl<T: DeserializeOwned> Decoder<T> for JsonlFormat {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        for line in block.lines() {
            let bytes = &block.bytes[line.clone()];
            if bytes.trim_ascii().is_empty() {
                continue;
            }
            let (column, cause) = match str::from_utf8(bytes).map(serde_json::from_str) {
                Ok(Ok(record)) => {
                    decoded.push(record, line.start);
                    continue;
                }
                Ok(Err(error)) => (error.column(), describe(&error, bytes)),
                Err(error) => (error.valid_up_to() + 1, NOT_UTF8.into()),
            };
            decoded.bad.push(BadRecord {
                bytes: line,
                column: (column > 0).then(|| column.to_string()),
                cause,
                is_fatal: false,
            });
        }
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
