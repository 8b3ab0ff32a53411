//! Finds a file's header and separator, by what the record type asks for.

use std::cmp::Reverse;

use csv::ByteRecord;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::{self, DeserializeOwned, Deserializer, Visitor};

use super::read::tokenizer;
use super::{CsvFormat, Fault};
use crate::files::blocks::{Blocks, count_lines};

const SEPARATORS: &[u8] = b",;\t|";
/// How many rows are searched for the header.
const ROWS: usize = 50;

/// How one file is laid out.
pub(super) struct Layout {
    pub(super) separator: u8,
    /// The names as the file has them, or none if it has no header.
    pub(super) titles: Vec<String>,
    /// The names as the record type has them, or none if fields go by position.
    pub(super) names: Vec<String>,
    /// Whether the header has spaces around its names, so that those around values are padding too.
    pub(super) padded: bool,
}

/// What a type asks a deserializer for.
#[derive(Clone, Copy)]
enum Wanted {
    Fields(&'static [&'static str]),
    AnyNames,
    Positions,
}

struct Probe<'a>(&'a mut Wanted);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Fault> {
        Err(de::Error::custom("only probing"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        *self.0 = Wanted::Fields(fields);
        self.deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        *self.0 = Wanted::AnyNames;
        self.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct seq tuple tuple_struct enum identifier ignored_any
    }
}

/// A row that could be the header.
struct Candidate {
    separator: u8,
    titles: Vec<String>,
    /// The offset of the byte after it.
    end: usize,
    matches: usize,
}

/// The field that a column is for: the one spelt the same, or else the same but for case and punctuation.
fn field_for(title: &str, titles: &[String], fields: &[&'static str]) -> Option<&'static str> {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    let unclaimed = |field: &&str| !titles.iter().any(|title| title.trim() == *field);
    let exact = fields.iter().find(|field| **field == title.trim());
    exact
        .or_else(|| fields.iter().find(|field| letters(field).eq(letters(title)) && unclaimed(field)))
        .copied()
}

/// The likeliest header among the first rows. With no fields to look for, that is the first that is not empty.
fn best(head: &[u8], separators: &[u8], fields: &[&'static str]) -> Option<Candidate> {
    let mut candidates = Vec::new();
    for &separator in separators {
        let (mut rows, mut row) = (tokenizer(head, separator), ByteRecord::new());
        for _ in 0..ROWS {
            if !rows.read_byte_record(&mut row).unwrap_or(false) {
                break;
            }
            let mut titles: Vec<String> =
                row.iter().map(|title| String::from_utf8_lossy(title).into()).collect();
            titles.truncate(
                titles.iter().rposition(|title| !title.trim().is_empty()).map_or(0, |last| last + 1),
            );
            if titles.is_empty() {
                continue;
            }
            let matches = titles.iter().filter_map(|title| field_for(title, &titles, fields));
            let matches = std::collections::BTreeSet::from_iter(matches).len();
            candidates.push(Candidate { separator, titles, end: rows.position().byte() as usize, matches });
            if fields.is_empty() || matches == fields.len() {
                break;
            }
        }
    }
    candidates.into_iter().min_by_key(|row| (Reverse(row.matches), Reverse(row.titles.len()), row.end))
}

/// Reads up to the end of the header, if there is one.
pub(super) fn find<T: DeserializeOwned>(format: &CsvFormat, blocks: &mut Blocks) -> Result<Layout> {
    let mut wanted = Wanted::Positions;
    _ = T::deserialize(Probe(&mut wanted));
    let has_header = match (format.has_header, wanted) {
        (Some(stated), _) => stated,
        (None, Wanted::Positions) => {
            return Err(Error::failed(
                "its records are read by position, so nothing shows whether the first row is a header",
            )
            .help("call `has_header(true)` or `has_header(false)`, or read a struct with named fields"));
        }
        (None, _) => true,
    };
    let fields = match wanted {
        Wanted::Fields(fields) if has_header => fields,
        _ => &[],
    };
    let separators = format.separator.as_ref().map_or(SEPARATORS, std::slice::from_ref);
    let found = loop {
        let more = blocks.read_more()?;
        let found = best(blocks.head(), separators, fields);
        // A live input must not wait for rows that could only confirm a good match.
        let is_good = found.as_ref().is_some_and(|row| fields.is_empty() || row.matches * 2 > fields.len());
        if is_good || !more || count_lines(blocks.head()) >= ROWS as u64 {
            break found;
        }
    };

    let separator = found.as_ref().map_or(separators[0], |row| row.separator);
    blocks.separator = Some(separator);
    let Some(Candidate { titles, end, matches, .. }) = found.filter(|_| has_header) else {
        return Ok(Layout { separator, titles: Vec::new(), names: Vec::new(), padded: false });
    };
    if matches == 0 && !fields.is_empty() {
        let cause = format!(
            "none of its first {ROWS} rows is a header with any of the columns {}",
            fields.join(", ")
        );
        return Err(Error::new(ErrorKind::BadRecord, cause).help(
            "add a header, state `separator` or `has_header(false)`, or rename the fields; the file must be UTF-8, \
             and compressed only if its name ends in .gz or .zst",
        ));
    }
    blocks.take(end);
    let names = match wanted {
        Wanted::Positions => Vec::new(),
        _ => titles
            .iter()
            .map(|title| field_for(title, &titles, fields).unwrap_or(title.trim()).to_owned())
            .collect(),
    };
    let mut used: Vec<_> =
        names.iter().filter(|name| fields.is_empty() || fields.contains(&name.as_str())).collect();
    used.sort();
    if let Some([name, _]) = used.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(Error::new(
            ErrorKind::BadRecord,
            format_args!("its header has two columns for `{name}`"),
        )
        .help("rename one of them"));
    }
    Ok(Layout { separator, padded: titles.iter().any(|title| title.trim() != title), titles, names })
}
