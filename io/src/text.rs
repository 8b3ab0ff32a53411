//! The plain text format, in which each line is one record.

use std::fmt::Display;
use std::io::Write;

use panewise_sdk::{Error, Result};

use crate::files::Files;
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder, Encode};

/// Text files. Each line is read as a `String` without its LF or CRLF, and anything that implements
/// `Display` is written as a line. See [`Files`] for the constructors and options.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let pipeline = Pipeline::new();
/// let lines = pipeline.read(Text::new("logs/*.gz"));
/// lines.filter(|line| line.contains("ERROR")).write(Text::stdout());
/// ```
pub type Text<T> = Files<TextFormat, T>;

/// The format of [`Text`].
#[derive(Clone, Copy, Debug, Default)]
pub struct TextFormat;

impl Decode<String> for TextFormat {
    type Decoder = Self;

    fn begin(&self, _: &mut Blocks) -> Result<Self> {
        Ok(Self)
    }
}

impl Decoder<String> for TextFormat {
    fn decode(&self, block: &Block, decoded: &mut Decoded<String>) -> Result<()> {
        // A block is a run of whole lines. Validating a whole block as UTF-8 is several times
        // faster than validating each of its lines.
        let block_text = str::from_utf8(&block.bytes);
        for line in block.lines() {
            let text = match block_text {
                Ok(text) => Ok(&text[line.clone()]),
                Err(_) => str::from_utf8(&block.bytes[line.clone()]),
            };
            match text {
                Ok(text) => decoded.push(text.into(), line.start),
                Err(error) => decoded.bad.push(BadRecord::not_utf8(line, error)),
            }
        }
        Ok(())
    }
}

impl<T: Display> Encode<T> for TextFormat {
    const EXTENSION: &'static str = "txt";

    fn show(&self, record: &T) -> String {
        let mut text = String::new();
        // Unlike `to_string`, this does not panic if the record's `Display` fails.
        _ = std::fmt::Write::write_fmt(&mut text, format_args!("{record}"));
        text
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        for record in records {
            writeln!(bytes, "{record}").map_err(Error::failed)?;
        }
        Ok(())
    }
}
