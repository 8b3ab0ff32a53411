//! The properties of the CSV reader that the fuzzer in `tests/fuzz` checks.
//!
//! The reader cuts a file into *blocks*, which are runs of whole rows. A `Dialect` is the file's
//! separator and its rules for quotes and for spaces around fields (padding).

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read};

use csv::{ByteRecord, ReaderBuilder};

use super::CsvFormat;
use super::split::split_rows;
use crate::files::blocks::{Blocks, Dialect};
use crate::files::format::Decode;

/// A source that returns at most `read_size` bytes at a time, as a pipe does.
struct ShortReads {
    bytes: Cursor<Vec<u8>>,
    read_size: usize,
}

impl Read for ShortReads {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.read_size.min(buffer.len());
        self.bytes.read(&mut buffer[..size])
    }
}

/// Returns the fields of each row, or `None` for a badly quoted row.
fn rows_of(bytes: &[u8], dialect: Dialect) -> Vec<Option<ByteRecord>> {
    let mut rows = Vec::new();
    let split = split_rows(bytes, dialect, |_, fields| {
        rows.push(fields.ok().map(|fields| fields.iter().collect()));
        Ok(())
    });
    assert!(split.is_ok());
    rows
}

/// Panics unless each well-quoted row has the fields that the `csv` crate finds.
fn compare_with_csv_crate(bytes: &[u8], dialect: Dialect, rows: &[Option<ByteRecord>]) {
    // The line break keeps the crate from removing a byte-order mark.
    let mut reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.separator)
        .quoting(dialect.has_quotes)
        .from_reader(b"\n".chain(bytes));
    let expected: Vec<_> = reader.byte_records().flatten().collect();
    assert_eq!(rows.len(), expected.len());
    for (row, expected) in rows.iter().zip(&expected) {
        assert_eq!(row.as_ref().unwrap_or(expected), expected);
    }
}

/// Returns the format that the bits of `options` select.
fn format_of(options: u8) -> CsvFormat {
    let is_set = |bit: u8| options >> bit & 1 == 1;
    let names = if is_set(5) {
        &["shop", "price"][..]
    } else {
        &[]
    };
    CsvFormat {
        separator: is_set(0).then_some(b','),
        is_unquoted: is_set(1),
        has_header: is_set(2).then_some(is_set(3)),
        skip_lines: is_set(4).then_some(usize::from(options >> 6)),
        expected: Some(names.iter().map(|&name| name.into()).collect()),
        ..CsvFormat::default()
    }
}

/// Reads `bytes` as a file that arrives `read_size` bytes at a time, and returns whether the reader
/// could determine the file's separator and header. The bits of `options` select the format's
/// options.
///
/// # Panics
///
/// Panics if the rows depend on where the blocks are cut, or differ from those of the `csv` crate.
pub fn check_csv(bytes: &[u8], options: u8, read_size: usize) -> bool {
    let source = ShortReads {
        bytes: Cursor::new(bytes.into()),
        read_size,
    };
    let mut blocks = Blocks::new(Box::new(source), bytes.len() + 1, false);
    // `begin` finds and consumes the header, and sets `blocks.dialect`.
    let begun = Decode::<BTreeMap<String, String>>::begin(&format_of(options), &mut blocks);
    let (Ok(decoder), Some(dialect)) = (begun, blocks.dialect) else {
        return false;
    };
    // `place` is the read position, which is now just after the header.
    let body = &bytes[blocks.place.offset as usize..];
    let mut joined = Vec::<u8>::new();
    let mut rows = Vec::new();
    while let Ok(Some(block)) = blocks.next() {
        joined.extend(block.bytes());
        rows.extend(rows_of(block.bytes(), dialect));
        // Reading every field must not panic. The argument `true` says that all columns are read,
        // and the vector takes the bad rows.
        let visited = decoder.for_each_row(&block, true, &mut Vec::new(), |row| {
            for column in 0..decoder.names().len() {
                std::hint::black_box(row.field(column));
            }
        });
        assert!(visited.is_ok());
    }
    assert_eq!(joined, body);
    assert_eq!(rows, rows_of(body, dialect));
    if !dialect.is_padded {
        compare_with_csv_crate(body, dialect, &rows);
    }
    true
}
