//! Decodes blocks of CSV. A *block* is a run of whole rows, and a *title* is the name of a column
//! as the file's header spells it. A row that cannot be decoded becomes a *bad record*, which fails
//! the job unless the pipeline sets such records aside.
#![allow(unreachable_pub)]

use std::ops::Range;

use csv::{ByteRecord, Reader, ReaderBuilder};
use encoding_rs::Encoding;
use memchr::memchr;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use wide::u8x16;

use super::header::{self, Layout};
use super::row::{Fields, Row};
use super::{CsvFormat, RecordError};
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder};

/// Returns a reader that splits bytes into rows and fields, and allows rows of different lengths.
pub(super) fn tokenizer(bytes: &[u8], separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(bytes)
}

/// Returns the offset of each separator and line break, and finally the length of `bytes`. Fields
/// are too short for `memchr` to be fast, so this compares 64 bytes at a time and keeps a bit mask
/// of the matches.
#[inline]
fn field_ends(bytes: &[u8], separator: u8) -> impl Iterator<Item = usize> {
    let wanted = [separator, b'\n', b'\r'].map(u8x16::splat);
    let mask_of = move |chunk: &[u8; 64]| {
        chunk
            .as_chunks()
            .0
            .iter()
            .rfold(0, |bits, &part: &[u8; 16]| {
                let [separators, feeds, returns] =
                    wanted.map(|wanted| u8x16::new(part).cmp_eq(wanted));
                bits << 16 | u64::from((separators | feeds | returns).move_mask() as u16)
            })
    };
    // The final, partial chunk is padded. Its mask has one extra bit for the end of the input.
    let (chunks, rest) = bytes.as_chunks();
    let mut last = [0; 64];
    last[..rest.len()].copy_from_slice(rest);
    let last_mask = (mask_of(&last) & !(u64::MAX << rest.len())) | 1 << rest.len();
    let mut next_chunk = 0;
    let mut bits = 0_u64;
    std::iter::from_fn(move || {
        while bits == 0 {
            bits = match chunks.get(next_chunk) {
                Some(chunk) => mask_of(chunk),
                None if next_chunk == chunks.len() => last_mask,
                None => return None,
            };
            next_chunk += 1;
        }
        let end = (next_chunk - 1) * 64 + bits.trailing_zeros() as usize;
        bits &= bits - 1;
        Some(end)
    })
}

/// The decoder for one CSV file.
pub struct CsvDecoder {
    layout: Layout,
}

impl<T: DeserializeOwned> Decode<T> for CsvFormat {
    const MULTILINE: bool = true;

    type Decoder = CsvDecoder;

    fn encoding(&self) -> Result<Option<&'static Encoding>> {
        let Some(label) = &self.encoding else {
            return Ok(None);
        };
        let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            Error::refused("invalid", format_args!("there is no encoding `{label}`"))
                .help("name one such as windows-1252 or shift_jis")
        })?;
        Ok((encoding != encoding_rs::UTF_8).then_some(encoding))
    }

    fn begin(&self, blocks: &mut Blocks) -> Result<CsvDecoder> {
        let layout = header::find::<T>(self, blocks)?;
        Ok(CsvDecoder { layout })
    }
}

impl<T: DeserializeOwned> Decoder<T> for CsvDecoder {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        let bytes = &block.bytes[..];
        let separator = self.layout.separator;
        let mut bounds = Vec::new();
        if memchr(b'"', bytes).is_some() {
            return self.decode_quoted(bytes, decoded);
        }
        // Without quotes, the fields can be read in place.
        let text = str::from_utf8(bytes).ok();
        let mut start = 0;
        for end in field_ends(bytes, separator) {
            bounds.push(start..end);
            start = end + 1;
            if bytes.get(end) != Some(&separator) {
                let line = bounds[0].start..end;
                if !line.is_empty() {
                    self.decode_row(
                        Fields {
                            bytes,
                            text,
                            bounds: &bounds,
                        },
                        line,
                        decoded,
                    )?;
                }
                bounds.clear();
            }
        }
        Ok(())
    }

    fn fields(&self) -> Option<Vec<String>> {
        Some(self.layout.names.clone()).filter(|names| !names.is_empty())
    }
}

impl CsvDecoder {
    /// Decodes a block that has quotes, through the `csv` crate's tokenizer.
    fn decode_quoted<T: DeserializeOwned>(
        &self,
        bytes: &[u8],
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        let mut rows = tokenizer(bytes, self.layout.separator);
        let mut record = ByteRecord::new();
        let mut bounds = Vec::new();
        let mut start = 0;
        let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
        while rows.read_byte_record(&mut record).map_err(Error::failed)? {
            let end = rows.position().byte() as usize;
            // The row's own range leaves out the line breaks around it.
            let first = start + bytes[start..end].iter().take_while(is_break).count();
            let line = first..end - bytes[first..end].iter().rev().take_while(is_break).count();
            start = end;
            if let Some((column, cause)) = find_bad_quoting(&bytes[line.clone()], &self.layout) {
                // A badly quoted row that spans several lines may have swallowed good rows, so it
                // always fails the job.
                let is_fatal = memchr(b'\n', &bytes[line.clone()]).is_some();
                decoded.bad.push(BadRecord {
                    bytes: line,
                    column: Some(self.column_name(column)),
                    cause: cause.into(),
                    is_fatal,
                });
                continue;
            }
            bounds.clear();
            bounds.extend((0..record.len()).filter_map(|column| record.range(column)));
            let fields = Fields {
                bytes: record.as_slice(),
                text: str::from_utf8(record.as_slice()).ok(),
                bounds: &bounds,
            };
            self.decode_row(fields, line, decoded)?;
        }
        Ok(())
    }

    /// Decodes one row. The fast path for columns in the order of the record's fields is tried
    /// first.
    #[inline(always)]
    fn decode_row<T: DeserializeOwned>(
        &self,
        fields: Fields<'_>,
        line: Range<usize>,
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        if holds_no_record(fields, &self.layout) {
            return Ok(());
        }
        match Row::decode_in_order(fields, &self.layout) {
            Some(record) => decoded.push(record, line.start),
            None => self.decode_any_row(fields, line, decoded)?,
        }
        Ok(())
    }

    /// Decodes a row with its columns in any order, or adds it to the bad records.
    #[inline(never)]
    fn decode_any_row<T: DeserializeOwned>(
        &self,
        fields: Fields<'_>,
        line: Range<usize>,
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        match Row::decode(fields, &self.layout) {
            Ok(record) => decoded.push(record, line.start),
            Err((_, error @ RecordError::Missing(_))) => {
                let cause = format!("{error}; it has {}", self.layout.titles.join(", "));
                return Err(Error::new(ErrorKind::BadRecord, cause)
                    .help("rename the column or the field, or make the field an `Option`"));
            }
            Err((column, error)) => {
                decoded.bad.push(BadRecord {
                    bytes: line,
                    column: column.map(|column| self.column_name(column)),
                    cause: error.to_string(),
                    is_fatal: false,
                });
            }
        }
        Ok(())
    }

    /// Returns a column's title, or its number from 1 if it has no title.
    fn column_name(&self, column: usize) -> String {
        self.layout
            .titles
            .get(column)
            .map_or((column + 1).to_string(), |title| title.trim().into())
    }
}

/// Returns whether a row is blank or repeats the header, as happens where files have been
/// concatenated. A file with one column is an exception in two ways. A repeated header cannot be
/// told from a value, so it is kept. A row that is just `""` is kept too, since that is how an
/// empty value is written.
#[inline]
fn holds_no_record(fields: Fields<'_>, layout: &Layout) -> bool {
    let count = fields.bounds.len();
    let titles = &layout.titles;
    // A row whose first byte is neither whitespace nor the header's first byte holds a record. This
    // decides most rows.
    if let Some(first) = fields.iter().next().and_then(<[u8]>::first)
        && !first.is_ascii_whitespace()
        && titles.first().and_then(|title| title.as_bytes().first()) != Some(first)
    {
        return false;
    }
    if count == 1 && titles.len() <= 1 {
        return !fields.bounds[0].is_empty() && fields.are_blank_from(0);
    }
    let is_title = |(field, title): (&[u8], &String)| field == title.as_bytes();
    fields.are_blank_from(0)
        || (!titles.is_empty() && count >= titles.len() && fields.iter().zip(titles).all(is_title))
}

/// Returns the column and the cause if a row's quotes do not pair up. The `csv` crate accepts any
/// quoting, so one stray quote would silently swallow the rows after it.
fn find_bad_quoting(row: &[u8], layout: &Layout) -> Option<(usize, &'static str)> {
    let mut rest = row;
    let mut column = 0;
    loop {
        let quoted = rest.starts_with(b"\"");
        while let Some(inside) = rest.strip_prefix(b"\"") {
            let Some(close) = memchr(b'"', inside) else {
                return Some((column, "a quote is never closed"));
            };
            rest = &inside[close + 1..];
        }
        let end = memchr(layout.separator, rest);
        let mut after_quote = &rest[..end.unwrap_or(rest.len())];
        if layout.padded {
            after_quote = after_quote.trim_ascii();
        }
        if quoted && !after_quote.is_empty() {
            let cause = "text follows a closing quote; look for a stray quote, and double those \
                         inside a field";
            return Some((column, cause));
        }
        rest = &rest[end? + 1..];
        column += 1;
    }
}
