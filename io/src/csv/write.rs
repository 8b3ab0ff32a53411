//! Encodes records as CSV.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use csv::{Writer, WriterBuilder};
use panewise_sdk::{Error, Result};
use serde::Serialize;

use super::CsvFormat;
use super::flatten::{Flat, Sort};
use crate::files::format::Encode;

fn unfit(cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("cannot write a record as CSV: {cause}"))
        .help("give every record the same plain fields, as a struct or a job file's `select` does, or write JSON Lines")
}

impl CsvFormat {
    fn writer<'a>(&self, bytes: &'a mut Vec<u8>) -> Writer<&'a mut Vec<u8>> {
        WriterBuilder::new()
            .delimiter(self.separator.unwrap_or(b','))
            .from_writer(bytes)
    }

    /// Those of the first record. They are in the order that is expected, since any record may come first.
    fn columns_of(&self, first: &Flat) -> Vec<String> {
        let names = Vec::from_iter(first.names().map(String::from));
        let are_alike = |expected: &&Vec<String>| {
            expected.len() == names.len()
                && BTreeSet::from_iter(*expected) == BTreeSet::from_iter(&names)
        };
        self.expected
            .as_ref()
            .filter(are_alike)
            .unwrap_or(&names)
            .clone()
    }

    /// A spreadsheet may split at another separator than the file's, and then starts cells within a field.
    fn field<'a>(&self, (text, sort): (&'a str, Sort)) -> Cow<'a, [u8]> {
        if !self.is_for_spreadsheet || sort != Sort::Text {
            return text.as_bytes().into();
        }
        let own = char::from(self.separator.unwrap_or(b','));
        let cells = text.split_inclusive(|letter| letter != own && ",;\t\r\n".contains(letter));
        let guard = |cell: &str| {
            let is_number = text.strip_prefix('-').is_some_and(|rest| {
                rest.starts_with(|first: char| first.is_ascii_digit())
                    && rest.chars().all(|letter| {
                        letter.is_ascii_digit() || "., \u{a0}\u{202f}".contains(letter)
                    })
            });
            if cell
                .trim_start_matches([' ', '\t', '"'])
                .starts_with(['=', '+', '-', '@'])
                && !is_number
            {
                "'"
            } else {
                ""
            }
        };
        String::from_iter(cells.flat_map(|cell| [guard(cell), cell]))
            .into_bytes()
            .into()
    }
}

impl<T: Serialize> Encode<T> for CsvFormat {
    const EXTENSION: &'static str = "csv";

    fn show(record: &T) -> String {
        crate::rejects::json_text(record)
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        let (mut writer, mut flat) = (self.writer(bytes), Flat::default());
        for record in records {
            flat.fill(record).map_err(unfit)?;
            let columns = self.columns.get_or_init(|| self.columns_of(&flat));
            let (count, expected) = (
                flat.names().len(),
                self.header.as_ref().unwrap_or(columns).len(),
            );
            if count != expected {
                return Err(unfit(format_args!(
                    "it has {count} columns, and the file has {expected}"
                )));
            }
            let fields = (0..count).map(|column| self.field(flat.value(column)));
            if flat.names().eq(columns) {
                writer.write_record(fields).map_err(unfit)?;
                continue;
            }
            // A map may list the same columns in another order.
            let values = HashMap::<_, _>::from_iter(flat.names().zip(fields));
            let value = |name: &String| {
                values
                    .get(&**name)
                    .filter(|_| values.len() == count)
                    .ok_or_else(|| unfit(format_args!("it lacks the file's column `{name}`")))
            };
            writer
                .write_record(columns.iter().map(value).collect::<Result<Vec<_>>>()?)
                .map_err(unfit)?;
        }
        writer.flush().map_err(unfit)
    }

    fn header(&self) -> Result<Vec<u8>> {
        let named = self.columns.get().or(self.expected.as_ref());
        let named =
            named.filter(|names| !names.is_empty() && names.iter().all(|name| !name.is_empty()));
        let mut bytes = Vec::new();
        if let Some(names) = self
            .header
            .as_ref()
            .or(named)
            .filter(|_| self.has_header != Some(false))
        {
            self.writer(&mut bytes)
                .write_record(names.iter().map(|name| self.field((name, Sort::Text))))
                .map_err(unfit)?;
        }
        Ok(bytes)
    }
}
