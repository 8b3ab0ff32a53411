//! Encodes records as CSV.
//!
//! `FlatRecord` flattens each record into named columns. In `CsvFormat`, `header` and `expected`
//! hold the names that the user gave to the options `header` and `expecting`, and `columns` holds
//! the file's columns, which the first record fixes. `leading_columns` holds the columns that the
//! user wants first, even if the first record lacks them.
//!
//! A *job file*, which the errors mention, is a pipeline written in YAML. Its `select` step picks a
//! record's fields.

use std::collections::{BTreeSet, HashMap, HashSet};

use panewise_sdk::{Error, Result};
use serde::Serialize;

use super::CsvFormat;
use super::flatten::{FlatRecord, ValueKind};
use crate::files::format::Encode;

/// Returns the error for a record that CSV cannot represent.
fn cannot_write(cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("cannot write a record as CSV: {cause}")).help(
        "give every record the same plain fields, as a struct or a job file's `select` does, or \
         write JSON Lines",
    )
}

/// Returns whether a text is a negative number, with any decimal and thousands separators.
fn is_negative_number(text: &str) -> bool {
    let Some(digits) = text.strip_prefix('-') else {
        return false;
    };
    let is_part_of_number =
        |letter: char| letter.is_ascii_digit() || "., \u{a0}\u{202f}".contains(letter);
    digits.starts_with(|first: char| first.is_ascii_digit())
        && digits.chars().all(is_part_of_number)
}

/// Returns whether a record's column is a null in place of a nested struct whose fields are among
/// `columns`. For example, a record may have a null `shop` where the file has `shop_city`.
fn is_null_parent(record: &FlatRecord, column: usize, columns: &[String]) -> bool {
    let name = record.names().nth(column).unwrap_or_default();
    let is_nested = |other: &String| {
        other
            .strip_prefix(name)
            .is_some_and(|rest| rest.starts_with('_'))
    };
    record.value(column).1 == ValueKind::Null && columns.iter().any(is_nested)
}

/// Appends rows to a buffer, one field at a time.
pub struct CsvWriter<'a> {
    format: &'a CsvFormat,
    separator: u8,
    bytes: &'a mut Vec<u8>,
    /// The offset in `bytes` of the current row. Each of its fields is followed by a separator.
    row_start: usize,
}

impl CsvWriter<'_> {
    /// Appends a field, in quotes if it needs them, but without escaping spreadsheet formulas. This
    /// is for a field that cannot be a formula, such as a number.
    #[inline]
    pub fn plain(&mut self, field: &[u8]) {
        // Testing all bytes without a branch compiles to vector instructions.
        let is_special = |byte: u8| {
            (byte == self.separator) | (byte == b'"') | (byte == b'\n') | (byte == b'\r')
        };
        if field
            .iter()
            .fold(false, |found, &byte| found | is_special(byte))
        {
            self.bytes.push(b'"');
            for part in field.split_inclusive(|&byte| byte == b'"') {
                self.bytes.extend_from_slice(part);
                if part.ends_with(b"\"") {
                    self.bytes.push(b'"');
                }
            }
            self.bytes.push(b'"');
        } else {
            self.bytes.extend_from_slice(field);
        }
        self.bytes.push(self.separator);
    }

    /// Appends a field of text.
    #[inline]
    pub fn text(&mut self, field: &str) {
        if self.format.is_for_spreadsheet {
            self.plain(self.format.escape_formulas(field).as_bytes());
        } else {
            self.plain(field.as_bytes());
        }
    }

    /// Ends the row. A row of one empty field is written as `""`, so that it is not an empty line.
    #[inline]
    pub fn end_row(&mut self) {
        if self.bytes.len() > self.row_start {
            self.bytes.pop();
        }
        if self.bytes.len() == self.row_start {
            self.bytes.extend_from_slice(b"\"\"");
        }
        self.bytes.push(b'\n');
        self.row_start = self.bytes.len();
    }

    /// Appends one column of a flattened record.
    fn value(&mut self, (text, kind): (&str, ValueKind)) {
        if kind == ValueKind::Text {
            self.text(text)
        } else {
            self.plain(text.as_bytes())
        }
    }
}

impl CsvFormat {
    /// Returns a writer that appends rows to `bytes`.
    #[doc(hidden)]
    pub fn writer<'a>(&'a self, bytes: &'a mut Vec<u8>) -> CsvWriter<'a> {
        CsvWriter {
            format: self,
            separator: self.separator.unwrap_or(b','),
            row_start: bytes.len(),
            bytes,
        }
    }

    /// Returns whether the file has these columns in this order. The first call fixes the columns,
    /// if no record has been encoded yet.
    #[doc(hidden)]
    pub fn has_columns(&self, names: &[&str]) -> bool {
        let leading = self.leading_columns.iter().map(String::as_str);
        if self.columns.get().is_none() && !names.starts_with(&Vec::from_iter(leading)) {
            return false;
        }
        let owned = || names.iter().map(|&name| name.into()).collect();
        self.columns.get_or_init(|| self.column_order(owned())) == names
    }

    /// Returns the columns of a file that starts with this record.
    fn first_columns(&self, first: &FlatRecord) -> Vec<String> {
        let mut names = self.leading_columns.clone();
        let leading: HashSet<&str> = self.leading_columns.iter().map(String::as_str).collect();
        for (column, name) in first.names().enumerate() {
            if !leading.contains(name) && !is_null_parent(first, column, &self.leading_columns) {
                names.push(name.into());
            }
        }
        names
    }

    /// Returns the file's columns, given those of the first record. If `expected` includes all of
    /// the record's columns, the file's columns are `expected`. Maps can lack columns or list them
    /// in different orders, and the file's header should not depend on which record arrives first.
    fn column_order(&self, names: Vec<String>) -> Vec<String> {
        let includes_names = |expected: &&Vec<String>| {
            let expected: BTreeSet<_> = expected.iter().collect();
            names.iter().all(|name| expected.contains(name))
        };
        self.expected
            .as_ref()
            .filter(includes_names)
            .unwrap_or(&names)
            .clone()
    }

    /// Returns text with a `'` before anything that looks like a formula. A spreadsheet may split
    /// at another separator than the file's, so each possible cell within the field is escaped.
    fn escape_formulas(&self, text: &str) -> String {
        let separator = char::from(self.separator.unwrap_or(b','));
        let cells =
            text.split_inclusive(|letter| letter != separator && ",;\t\r\n".contains(letter));
        let mut escaped = String::new();
        for cell in cells {
            let is_formula = cell
                .trim_start_matches([' ', '\t', '"'])
                .starts_with(['=', '+', '-', '@']);
            if is_formula && !is_negative_number(text) {
                escaped.push('\'');
            }
            escaped.push_str(cell);
        }
        escaped
    }
}

impl<T: Serialize> Encode<T> for CsvFormat {
    const EXTENSION: &'static str = "csv";

    fn show(&self, record: &T) -> String {
        crate::rejects::json_text(record)
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        let mut writer = self.writer(bytes);
        let mut flat = FlatRecord::default();
        for record in records {
            flat.fill(record).map_err(cannot_write)?;
            let columns = self
                .columns
                .get_or_init(|| self.column_order(self.first_columns(&flat)));
            let count = flat.names().len();
            let expected = self.header.as_ref().unwrap_or(columns).len();
            let is_named = self.header.is_none() && flat.names().all(|name| !name.is_empty());
            if count != expected && !is_named {
                return Err(cannot_write(format_args!(
                    "it has {count} columns, and the file has {expected}"
                )));
            }
            if flat.names().eq(columns) {
                for column in 0..count {
                    writer.value(flat.value(column));
                }
                writer.end_row();
                continue;
            }
            // A map may list the columns in another order, and may leave some out.
            let mut positions: HashMap<_, _> = flat.names().zip(0..).collect();
            if positions.len() < count {
                return Err(cannot_write("two of its columns have the same name"));
            }
            for name in columns {
                writer.value(
                    positions
                        .remove(&**name)
                        .map_or(("", ValueKind::Null), |column| flat.value(column)),
                );
            }
            writer.end_row();
            let others = positions
                .into_iter()
                .filter(|&(_, column)| !is_null_parent(&flat, column, columns));
            if let Some((name, _)) = others.min() {
                return Err(cannot_write(format_args!(
                    "it has a column `{name}` that the file lacks"
                )));
            }
        }
        Ok(())
    }

    fn header(&self) -> Result<Vec<u8>> {
        let named = self.columns.get().or(self.expected.as_ref());
        let named = named.or(Some(&self.leading_columns));
        let named =
            named.filter(|names| !names.is_empty() && names.iter().all(|name| !name.is_empty()));
        let mut bytes = Vec::new();
        if self.has_header != Some(false)
            && let Some(names) = self.header.as_ref().or(named)
        {
            let mut writer = self.writer(&mut bytes);
            for name in names {
                writer.text(name);
            }
            writer.end_row();
        }
        Ok(bytes)
    }
}
