//! Decodes blocks of CSV.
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
use super::{CsvFormat, Fault};
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder};

pub(super) fn tokenizer(bytes: &[u8], separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(bytes)
}

/// Where each separator and line break is, and then the end. Fields are too short for `memchr`, which starts afresh for each.
#[inline]
fn field_ends(bytes: &[u8], separator: u8) -> impl Iterator<Item = usize> {
    let wanted = [separator, b'\n', b'\r'].map(u8x16::splat);
    let bits_of = move |chunk: &[u8; 64]| {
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
    let ((chunks, rest), mut last) = (bytes.as_chunks(), [0; 64]);
    last[..rest.len()].copy_from_slice(rest);
    let last = (bits_of(&last) & !(u64::MAX << rest.len())) | 1 << rest.len();
    let (mut next, mut bits) = (0, 0_u64);
    std::iter::from_fn(move || {
        while bits == 0 {
            bits = chunks
                .get(next)
                .map(bits_of)
                .or((next == chunks.len()).then_some(last))?;
            next += 1;
        }
        let end = (next - 1) * 64 + bits.trailing_zeros() as usize;
        bits &= bits - 1;
        Some(end)
    })
}

pub struct CsvDecoder(Layout);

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
        header::find::<T>(self, blocks).map(CsvDecoder)
    }
}

impl<T: DeserializeOwned> Decoder<T> for CsvDecoder {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        let (bytes, separator, mut bounds) = (&block.bytes[..], self.0.separator, Vec::new());
        if memchr(b'"', bytes).is_some() {
            return self.decode_quoted(bytes, decoded);
        }
        // Without quotes, the fields can be read where they are.
        let (text, mut start) = (str::from_utf8(bytes).ok(), 0);
        for end in field_ends(bytes, separator) {
            bounds.push(std::mem::replace(&mut start, end + 1)..end);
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
        Some(self.0.names.clone()).filter(|names| !names.is_empty())
    }
}

impl CsvDecoder {
    fn decode_quoted<T: DeserializeOwned>(
        &self,
        bytes: &[u8],
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        let (mut rows, mut record, mut bounds, mut start) = (
            tokenizer(bytes, self.0.separator),
            ByteRecord::new(),
            Vec::new(),
            0,
        );
        while rows.read_byte_record(&mut record).map_err(Error::failed)? {
            let (end, is_break) = (rows.position().byte() as usize, |byte: &&u8| {
                matches!(byte, b'\r' | b'\n')
            });
            let first = start + bytes[start..end].iter().take_while(is_break).count();
            let line = first..end - bytes[first..end].iter().rev().take_while(is_break).count();
            start = end;
            if let Some((column, cause)) = misquoted(&bytes[line.clone()], &self.0) {
                let is_fatal = memchr(b'\n', &bytes[line.clone()]).is_some();
                decoded.bad.push(BadRecord {
                    bytes: line,
                    column: Some(self.name(column)),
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

    #[inline(always)]
    fn decode_row<T: DeserializeOwned>(
        &self,
        fields: Fields<'_>,
        line: Range<usize>,
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        if holds_no_record(fields, &self.0) {
            return Ok(());
        }
        match Row::decode_in_order(fields, &self.0) {
            Some(record) => decoded.push(record, line.start),
            None => self.decode_any_row(fields, line, decoded)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn decode_any_row<T: DeserializeOwned>(
        &self,
        fields: Fields<'_>,
        line: Range<usize>,
        decoded: &mut Decoded<T>,
    ) -> Result<()> {
        match Row::decode(fields, &self.0) {
            Ok(record) => decoded.push(record, line.start),
            Err((_, fault @ Fault::Missing(_))) => {
                let cause = format!("{fault}; it has {}", self.0.titles.join(", "));
                return Err(Error::new(ErrorKind::BadRecord, cause)
                    .help("rename the column or the field, or make the field an `Option`"));
            }
            Err((column, fault)) => {
                let (column, cause) = (column.map(|column| self.name(column)), fault.to_string());
                decoded.bad.push(BadRecord {
                    bytes: line,
                    column,
                    cause,
                    is_fatal: false,
                });
            }
        }
        Ok(())
    }

    fn name(&self, column: usize) -> String {
        self.0
            .titles
            .get(column)
            .map_or((column + 1).to_string(), |title| title.trim().into())
    }
}

/// An empty row, or the header again, as where files have been joined. With one column there is no
/// telling a header from a value, and `""` is how an empty value is written.
#[inline]
fn holds_no_record(fields: Fields<'_>, layout: &Layout) -> bool {
    let (count, titles) = (fields.bounds.len(), &layout.titles);
    let first = fields.iter().next().and_then(<[u8]>::first);
    if first.is_some_and(|first| {
        !first.is_ascii_whitespace()
            && titles.first().and_then(|title| title.as_bytes().first()) != Some(first)
    }) {
        return false;
    } else if count == 1 && titles.len() <= 1 {
        return !fields.bounds[0].is_empty() && fields.are_blank_from(0);
    }
    let is_title = |(field, title): (&[u8], &String)| field == title.as_bytes();
    fields.are_blank_from(0)
        || (!titles.is_empty() && count >= titles.len() && fields.iter().zip(titles).all(is_title))
}

/// The column and the fault, if a row's quotes do not pair up. The `csv` crate accepts any quoting, so
/// one stray quote would silently swallow the rows after it.
fn misquoted(row: &[u8], layout: &Layout) -> Option<(usize, &'static str)> {
    let (mut rest, mut column) = (row, 0);
    loop {
        let quoted = rest.starts_with(b"\"");
        while let Some(inside) = rest.strip_prefix(b"\"") {
            let Some(close) = memchr(b'"', inside) else {
                return Some((column, "a quote is never closed"));
            };
            rest = &inside[close + 1..];
        }
        let end = memchr(layout.separator, rest);
        let after = &rest[..end.unwrap_or(rest.len())];
        if quoted
            && !(if layout.padded {
                after.trim_ascii()
            } else {
                after
            })
            .is_empty()
        {
            return Some((
                column,
                "text follows a closing quote; look for a stray quote, and double those inside a field",
            ));
        }
        (rest, column) = (&rest[end? + 1..], column + 1);
    }
}
