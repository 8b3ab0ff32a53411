//! Encodes records as CSV.
//!
//! `FlatRecord` flattens each record into named columns. In `CsvFormat`, `header` and `expected`
//! hold the names that the user gave to the options `header` and `expecting`, and `columns` holds
//! the file's columns, which the first record fixes.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use csv::{Writer, WriterBuilder};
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

impl CsvFormat {
    fn writer<'a>(&self, bytes: &'a mut Vec<u8>) -> Writer<&'a mut Vec<u8>> {
        WriterBuilder::new()
            .delimiter(self.separator.unwrap_or(b','))
            .from_writer(bytes)
    }

    /// Returns the file's columns, given the first record. If the record has the same columns as
    /// `expected`, the order of `expected` is used. Maps can list their columns in different
    /// orders, and the file's order should not depend on which record arrives first.
    fn column_order(&self, first: &FlatRecord) -> Vec<String> {
        let names: Vec<String> = first.names().map(String::from).collect();
        let are_alike = |expected: &&Vec<String>| {
            expected.len() == names.len()
                && expected.iter().collect::<BTreeSet<_>>() == names.iter().collect()
        };
        self.expected
            .as_ref()
            .filter(are_alike)
            .unwrap_or(&names)
            .clone()
    }

    /// Returns a field's bytes, with a `'` before text that looks like a formula if the option
    /// `for_spreadsheet` is set. A spreadsheet may split at another separator than the file's, so
    /// each possible cell within the field is escaped.
    fn escaped_field<'a>(&self, (text, sort): (&'a str, ValueKind)) -> Cow<'a, [u8]> {
        if !self.is_for_spreadsheet || sort != ValueKind::Text {
            return text.as_bytes().into();
        }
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
        escaped.into_bytes().into()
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
            let columns = self.columns.get_or_init(|| self.column_order(&flat));
            let count = flat.names().len();
            let expected = self.header.as_ref().unwrap_or(columns).len();
            if count != expected {
                return Err(cannot_write(format_args!(
                    "it has {count} columns, and the file has {expected}"
                )));
            }
            let fields = (0..count).map(|column| self.escaped_field(flat.value(column)));
            if flat.names().eq(columns) {
                writer.write_record(fields).map_err(cannot_write)?;
                continue;
            }
            // A map may list the same columns in another order.
            let values: HashMap<_, _> = flat.names().zip(fields).collect();
            let has_distinct_names = values.len() == count;
            let value = |name: &String| match values.get(&**name) {
                Some(value) if has_distinct_names => Ok(value),
                _ => Err(cannot_write(format_args!(
                    "it lacks the file's column `{name}`"
                ))),
            };
            writer
                .write_record(columns.iter().map(value).collect::<Result<Vec<_>>>()?)
                .map_err(cannot_write)?;
        }
        writer.flush().map_err(cannot_write)
    }

    fn header(&self) -> Result<Vec<u8>> {
        let named = self.columns.get().or(self.expected.as_ref());
        let named =
            named.filter(|names| !names.is_empty() && names.iter().all(|name| !name.is_empty()));
        let mut bytes = Vec::new();
        if self.has_header != Some(false)
            && let Some(names) = self.header.as_ref().or(named)
        {
            self.writer(&mut bytes)
                .write_record(
                    names
                        .iter()
                        .map(|name| self.escaped_field((name, ValueKind::Text))),
                )
                .map_err(cannot_write)?;
        }
        Ok(bytes)
    }
}
