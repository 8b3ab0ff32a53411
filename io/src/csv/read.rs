//! Decodes blocks of CSV.
#![allow(unreachable_pub)]

use csv::{ByteRecord, Reader, ReaderBuilder};
use memchr::memchr;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use super::header::{self, Layout};
use super::row::Row;
use super::{CsvFormat, Fault};
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder};

pub(super) fn tokenizer(bytes: &[u8], separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(bytes)
}

pub struct CsvDecoder(Layout);

impl<T: DeserializeOwned> Decode<T> for CsvFormat {
    const MULTILINE: bool = true;

    type Decoder = CsvDecoder;

    fn begin(&self, blocks: &mut Blocks) -> Result<CsvDecoder> {
        header::find::<T>(self, blocks).map(CsvDecoder)
    }
}

impl<T: DeserializeOwned> Decoder<T> for CsvDecoder {
    fn decode(&self, block: &Block, decoded: &mut Decoded<T>) -> Result<()> {
        let (layout, has_quotes) = (&self.0, memchr(b'"', &block.bytes).is_some());
        let (mut rows, mut fields, mut start) =
            (tokenizer(&block.bytes, layout.separator), ByteRecord::new(), 0);
        while rows.read_byte_record(&mut fields).map_err(Error::failed)? {
            let end = rows.position().byte() as usize;
            let span = std::mem::replace(&mut start, end)..end;
            let bare = || {
                let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
                let first = span.start + block.bytes[span.clone()].iter().take_while(is_break).count();
                first..end - block.bytes[first..end].iter().rev().take_while(is_break).count()
            };
            let misquoted = if has_quotes { misquoted(&block.bytes[bare()], layout) } else { None };
            let is_fatal = misquoted.is_some() && memchr(b'\n', &block.bytes[bare()]).is_some();
            let (column, fault) = match misquoted {
                Some((column, cause)) => (Some(column), Fault::Other(cause.into())),
                None if holds_no_record(&fields, layout) => continue,
                None => match Row::decode(&fields, layout) {
                    Ok(record) => {
                        decoded.records.push(record);
                        continue;
                    }
                    Err(failure) => failure,
                },
            };
            if let Fault::Missing(_) = fault {
                let cause = format!("{fault}; it has {}", layout.titles.join(", "));
                return Err(Error::new(ErrorKind::BadRecord, cause)
                    .help("rename the column or the field, or make the field an `Option`"));
            }
            let name = |column: usize| {
                layout.titles.get(column).map_or((column + 1).to_string(), |title| title.trim().into())
            };
            decoded.bad.push(BadRecord {
                bytes: bare(),
                column: column.map(name),
                cause: fault.to_string(),
                is_fatal,
            });
        }
        Ok(())
    }
}

/// An empty row, or the header again, as where files have been joined. With one column there is no
/// telling a header from a value, and `""` is how an empty value is written.
#[inline]
fn holds_no_record(fields: &ByteRecord, layout: &Layout) -> bool {
    let (text, titles) = (fields.as_slice(), &layout.titles);
    if fields.len() == 1 && titles.len() <= 1 {
        return !text.is_empty() && text.trim_ascii().is_empty();
    }
    let is_title = |(field, title): (&[u8], &String)| field == title.as_bytes();
    text.trim_ascii().is_empty()
        || (!titles.is_empty() && fields.len() >= titles.len() && fields.iter().zip(titles).all(is_title))
}

/// The column and the fault, if a row's quotes do not pair up. The `csv` crate accepts any quoting, so
/// one stray quote would silently swallow the rows after it.
fn misquoted(row: &[u8], layout: &Layout) -> Option<(usize, &'static str)> {
    let (mut rest, mut column) = (row, 0);
    loop {
        let quoted = rest.starts_with(b"\"");
        while let Some(inside) = rest.strip_prefix(b"\"") {
            let Some(close) = memchr(b'"', inside) else { return Some((column, "a quote is never closed")) };
            rest = &inside[close + 1..];
        }
        let end = memchr(layout.separator, rest);
        let after = &rest[..end.unwrap_or(rest.len())];
        if quoted && !(if layout.padded { after.trim_ascii() } else { after }).is_empty() {
            return Some((
                column,
                "text follows a closing quote; look for a stray quote, and double those inside a field",
            ));
        }
        (rest, column) = (&rest[end? + 1..], column + 1);
    }
}
