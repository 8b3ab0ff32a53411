//! Decodes blocks of CSV. A *block* is a run of whole rows, and a *title* is the name of a column
//! as it is written in the file's header. A row that cannot be decoded becomes a *bad record*,
//! which fails the job unless the pipeline sets such records aside as dead letters.

use std::ops::Range;

use encoding_rs::Encoding;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use super::header::{self, Layout};
use super::row::{Fields, Row};
use super::split::{BadQuoting, split_rows};
use super::{CsvFormat, RecordError};
use crate::files::blocks::{Block, Blocks};
use crate::files::format::{BadRecord, Decode, Decoded, Decoder};

/// One row of a CSV file, with a field for each column.
pub struct CsvRow<'a> {
    fields: Fields<'a>,
    layout: &'a Layout,
    /// The row's offset in its block.
    pub start: usize,
}

impl<'a> CsvRow<'a> {
    /// Returns the text of a field.
    #[inline(always)]
    pub fn field(&self, column: usize) -> &'a str {
        self.fields.text_of(column, self.layout).unwrap_or_default()
    }
}

/// The decoder for one CSV file.
pub struct CsvDecoder {
    /// What the header has shown: the separator and quoting (`dialect`), each column's title
    /// (`titles`), and the name under which each column is deserialized (`names`).
    layout: Layout,
}

impl<T: DeserializeOwned> Decode<T> for CsvFormat {
    /// A quoted field can contain a line break.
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
        split_rows(
            &block.bytes,
            self.layout.dialect,
            #[inline(always)]
            |line, fields| match fields {
                Ok(fields) => self.decode_row(fields, line, decoded),
                Err(quoting) => {
                    decoded.bad.push(self.badly_quoted(block, line, quoting));
                    Ok(())
                }
            },
        )
    }

    fn fields(&self) -> Option<Vec<String>> {
        Some(self.layout.names.clone()).filter(|names| !names.is_empty())
    }
}

impl CsvDecoder {
    /// Returns the names of the columns.
    pub fn names(&self) -> &[String] {
        &self.layout.names
    }

    /// Calls `visit` with each row of a block, and adds the rows that cannot be read to `bad`.
    ///
    /// `reads_all_columns` is whether the caller passes whole rows on. Text in a last column that
    /// has no title then makes a row bad, because that text would be lost.
    #[inline]
    pub fn for_each_row(
        &self,
        block: &Block,
        reads_all_columns: bool,
        bad: &mut Vec<BadRecord>,
        mut visit: impl FnMut(CsvRow<'_>),
    ) -> Result<()> {
        let layout = &self.layout;
        split_rows(
            &block.bytes,
            layout.dialect,
            #[inline(always)]
            |line, fields| {
                match fields {
                    Err(quoting) => bad.push(self.badly_quoted(block, line, quoting)),
                    Ok(fields) if holds_no_record(fields, layout) => {}
                    // The row must have a field for each column, and its fields must be UTF-8.
                    Ok(fields) => match fields
                        .check_count(layout, reads_all_columns)
                        .and_then(|()| fields.check_text(layout))
                    {
                        Ok(()) => visit(CsvRow {
                            fields,
                            layout,
                            start: line.start,
                        }),
                        Err((column, error)) => bad.push(self.bad_record(line, column, &error)),
                    },
                }
                Ok(())
            },
        )
    }

    #[cold]
    fn bad_record(
        &self,
        line: Range<usize>,
        column: Option<usize>,
        cause: &dyn std::fmt::Display,
    ) -> BadRecord {
        BadRecord {
            bytes: line,
            column: column.map(|column| self.column_name(column)),
            cause: cause.to_string(),
            is_fatal: false,
        }
    }

    /// Returns the bad record for a badly quoted row. If the row spans several lines, it may
    /// include good rows, so it is fatal: it always fails the job.
    #[cold]
    fn badly_quoted(&self, block: &Block, line: Range<usize>, quoting: BadQuoting) -> BadRecord {
        BadRecord {
            is_fatal: block.bytes[line.clone()].contains(&b'\n'),
            ..self.bad_record(line, Some(quoting.column), &quoting.cause)
        }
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
            // The Rust type needs a column that the header lacks, which affects every row.
            Err((_, error @ RecordError::Missing(_))) => {
                let cause = format!("{error}; it has {}", self.layout.titles.join(", "));
                return Err(Error::new(ErrorKind::BadRecord, cause)
                    .help("rename the column or the field, or make the field an `Option`"));
            }
            Err((column, error)) => decoded.bad.push(self.bad_record(line, column, &error)),
        }
        Ok(())
    }

    /// Returns a column's title, or its number from 1 if it has no title.
    fn column_name(&self, column: usize) -> String {
        self.layout
            .titles
            .get(column)
            .or(self.layout.names.get(column))
            .map_or((column + 1).to_string(), |title| title.trim().into())
    }
}

/// Returns whether a row is blank or repeats the header, as happens where files have been
/// concatenated. A file with one column is an exception in two ways. A repeated header cannot be
/// told from a value, so it is kept. A row that is just `""` is kept too, since that is how an
/// empty value is written.
#[inline]
fn holds_no_record(fields: Fields<'_>, layout: &Layout) -> bool {
    // `bounds` has the byte range of each field.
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
