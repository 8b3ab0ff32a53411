//! Lays elements out as rows in the text format of `COPY`. A block starts with its [`Layout`], as a line of JSON.

use std::sync::Arc;

use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::table::{Column, Table};
use super::values::ColumnType;
use crate::csv::flatten::{Flat, Sort};
use crate::local_text::LocalMeaning;
use crate::rejects::{Rejects, json_text};
use crate::service::outbox::Unsent;

const WINDOW: [&str; 2] = ["window_start", "window_end"];

#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) columns: Vec<String>,
    /// Those that identify a row. If there are any, each line ends in whether its row is deleted.
    pub(super) keys: Vec<String>,
    /// Whether each line has, before that, its key as the job spells it. That is null for a key in its usual spelling.
    #[serde(default)]
    pub(super) has_spellings: bool,
}

impl Layout {
    /// A row as a JSON object, for the sink's rejects.
    pub(super) fn show(&self, table: &Table, values: &[Option<&str>], is_deleted: bool) -> String {
        let mut fields = Vec::new();
        for (name, value) in self.columns.iter().zip(values) {
            let column = table
                .position(name)
                .map(|position| &table.columns[position]);
            let holds_json = column.is_some_and(|column| {
                let kind = ColumnType::of(column);
                (column.is_json && !column.is_array)
                    || kind.is_number()
                    || kind == ColumnType::Boolean
            });
            let json = match *value {
                Some(text) if holds_json && is_json(text) => text.into(),
                other => Value::from(other).to_string(),
            };
            fields.push(format!("{}:{json}", Value::from(name.as_str())));
        }
        if is_deleted {
            fields.push(r#""panewise_deletes":true"#.into());
        }
        format!("{{{}}}", fields.join(","))
    }

    /// The same for a line of a block.
    pub(super) fn show_line(&self, table: &Table, line: &[u8]) -> String {
        let line = String::from_utf8_lossy(line);
        let fields = line.trim_end_matches('\n').split('\t');
        let values = Vec::from_iter(fields.map(|field| (field != "\\N").then(|| unescape(field))));
        let is_deleted = !self.keys.is_empty() && line.ends_with("\tt\n");
        self.show(
            table,
            &Vec::from_iter(values.iter().map(Option::as_deref)),
            is_deleted,
        )
    }
}

pub(super) struct Rows {
    table: Arc<Table>,
    /// The type of each of the table's columns.
    types: Vec<ColumnType>,
    /// Whether the job's rows are spread over transactions, so that the server cannot compare all their keys.
    commits_repeatedly: bool,
    flat: Flat,
    /// The names of the last element's parts, and how many of those were its key.
    names: (Vec<String>, usize),
    /// For each column that is written, its position in the table and among the parts.
    sources: Vec<(usize, usize)>,
    layout: Layout,
}

impl Rows {
    pub(super) fn new(table: Arc<Table>, commits_repeatedly: bool) -> Self {
        let whole = table
            .columns
            .iter()
            .filter(|column| column.is_json || column.is_array || column.is_bytes);
        let mut flat = Flat::default();
        flat.whole = whole.map(|column| column.name.clone()).collect();
        Self {
            types: table.columns.iter().map(ColumnType::of).collect(),
            table,
            commits_repeatedly,
            flat,
            names: (Vec::new(), usize::MAX),
            sources: Vec::new(),
            layout: Layout::default(),
        }
    }

    fn unfit(&self, cause: impl std::fmt::Display) -> Error {
        let columns =
            Vec::from_iter(self.table.columns.iter().map(|column| &*column.name)).join(", ");
        Error::failed(format_args!("a record does not fit {}: {cause}", self.table.name))
            .help(format_args!("correct it in a `map`, or a job file's `select`, or change the table, whose columns are: {columns}"))
    }

    /// Returns the error for a field that has no column. If the field is nested in an object that
    /// does have a column, the error names that column's type as the cause.
    fn missing_column(&self, name: &str) -> Error {
        let mut outer_names = name.match_indices('_').map(|(end, _)| &name[..end]);
        let Some(position) = outer_names.find_map(|outer| self.table.position(outer)) else {
            return self.unfit(format_args!("there is no column `{name}`"));
        };
        let column = &self.table.columns[position];
        self.unfit(format_args!(
            "there is no column `{name}`, and `{}` has the type {}, which takes no nested fields as `json` and `jsonb` do",
            column.name, column.type_name
        ))
    }

    pub(super) fn append(
        &mut self,
        element: &impl Serialize,
        unsent: &mut Unsent,
        rejects: &mut Rejects,
    ) -> Result<()> {
        self.flat.fill(element).map_err(|fault| self.unfit(fault))?;
        if let Err(error) = self.check_lists() {
            return rejects.add(&self.table.name, json_text(element), &error);
        }
        self.write(0, None, unsent, rejects)
    }

    pub(super) fn upsert(
        &mut self,
        row: &panewise_sdk::transforms::Upsert<impl Serialize, impl Serialize>,
        unsent: &mut Unsent,
        rejects: &mut Rejects,
    ) -> Result<()> {
        self.flat
            .fill(&row.key)
            .map_err(|fault| self.unfit(fault))?;
        let mut has_window = false;
        for (name, time) in WINDOW.into_iter().zip([row.window.start, row.window.end]) {
            if self.table.position(name).is_some() {
                has_window = true;
                let done = match time {
                    Timestamp::MIN => self.flat.part(Some(name), "-infinity"),
                    _ if row.window == Interval::GLOBAL || time == Timestamp::MAX => {
                        self.flat.part(Some(name), "infinity")
                    }
                    _ => self.flat.part(Some(name), &time),
                };
                done.map_err(|fault| self.unfit(fault))?;
            }
        }
        if !has_window && row.window != Interval::GLOBAL {
            return Err(self.unfit(
                "it is in a window, and the table has no column `window_start` or `window_end`",
            ));
        }
        let keys = self.flat.names().len();
        self.flat
            .append(&row.value)
            .map_err(|fault| self.unfit(fault))?;
        if let Err(error) = self.check_lists() {
            return rejects.add(&self.table.name, json_text(&(&row.key, &row.value)), &error);
        }
        self.write(keys, Some(row.delete), unsent, rejects)
    }

    /// Fails if a list is named after a column of single values. Its items would be spread over the other columns.
    fn check_lists(&self) -> Result<()> {
        match self
            .flat
            .lists
            .iter()
            .find(|name| self.table.position(name).is_some())
        {
            Some(name) => Err(Error::failed(format_args!(
                "its `{name}` is a list or an empty object"
            ))
            .help("use an array or a JSON column")),
            None => Ok(()),
        }
    }

    /// Finds each part's column: by its name, or else the next of those that are left and that no sequence fills.
    fn lay_out(&mut self, keys: usize) -> Result<Layout> {
        let (table, names) = (&self.table, Vec::from_iter(self.flat.names()));
        // A nested struct that is absent stands for all its columns.
        let columns_of = |part: usize| match table.position(names[part]) {
            None if self.flat.value(part).1 == Sort::Null && !names[part].is_empty() => {
                let start = format!("{}_", names[part]);
                Vec::from_iter((0..table.columns.len()).filter(|&at| {
                    table.columns[at].name.starts_with(&start)
                        && !names.contains(&&*table.columns[at].name)
                }))
            }
            column => Vec::from_iter(column),
        };
        let named = Vec::from_iter((0..names.len()).flat_map(columns_of));
        let left = Vec::from_iter(
            (0..table.columns.len())
                .filter(|at| !named.contains(at) && !table.columns[*at].is_serial),
        );
        let unnamed = names.iter().filter(|name| name.is_empty()).count();
        if unnamed > 0 && unnamed != left.len() {
            return Err(self.unfit(format_args!(
                "it has {unnamed} values without names for {} columns; a struct can leave some out",
                left.len()
            )));
        }
        let (mut left, mut sources) = (left.into_iter(), Vec::new());
        for (part, name) in names.iter().enumerate() {
            let columns = if name.is_empty() {
                Vec::from_iter(left.next())
            } else {
                columns_of(part)
            };
            if columns.is_empty() {
                return Err(self.missing_column(name));
            } else if sources.iter().any(|(other, _)| columns.contains(other)) {
                return Err(self.unfit(format_args!("it has two values for `{name}`")));
            }
            sources.extend(columns.into_iter().map(|column| (column, part)));
        }
        sources.sort_unstable();
        let is_written = |at: usize| sources.iter().any(|&(column, _)| column == at);
        if let Some(at) =
            (0..table.columns.len()).find(|&at| table.columns[at].is_required && !is_written(at))
        {
            let cause = format!("it has no value for `{}`", table.columns[at].name);
            return Err(Error::new(ErrorKind::BadRecord, cause)
                .help("give it one, or give the column a default"));
        }
        let name = |&(column, _): &(usize, usize)| table.columns[column].name.clone();
        let mut layout = Layout {
            columns: sources.iter().map(name).collect(),
            keys: sources
                .iter()
                .filter(|&&(_, part)| part < keys)
                .map(name)
                .collect(),
            has_spellings: keys > 0,
        };
        layout.keys.sort();
        if keys > 0 && !table.keys.contains(&layout.keys) {
            return Err(Error::failed(format_args!(
                "the key and the window go to ({}) in {}, which has no unique index on those",
                layout.keys.join(", "),
                table.name
            ))
            .help(format_args!(
                "use structs if those are the wrong columns, or else run CREATE UNIQUE INDEX ON {} ({})",
                table.name,
                layout.keys.join(", ")
            )));
        }
        (self.names, self.sources) = (
            (names.into_iter().map(String::from).collect(), keys),
            sources,
        );
        Ok(layout)
    }

    /// Writes the element in `flat`, whose first parts are its key. `is_deleted` is absent for a row that is only appended.
    fn write(
        &mut self,
        keys: usize,
        is_deleted: Option<bool>,
        unsent: &mut Unsent,
        rejects: &mut Rejects,
    ) -> Result<()> {
        if self.names.1 != keys || !self.flat.names().eq(&self.names.0) {
            let layout = match self.lay_out(keys) {
                Err(error) if error.kind() == ErrorKind::BadRecord => {
                    let parts = Layout {
                        columns: self.flat.names().map(String::from).collect(),
                        ..Layout::default()
                    };
                    let values =
                        Vec::from_iter((0..parts.columns.len()).map(|part| self.text(part)));
                    return rejects.add(
                        &self.table.name,
                        parts.show(&self.table, &values, is_deleted == Some(true)),
                        &error,
                    );
                }
                layout => layout?,
            };
            unsent.cut(layout != self.layout);
            self.layout = layout;
        }
        self.check_meaning(keys)?;
        let block = &mut unsent.open;
        let start = block.len();
        if block.is_empty() {
            serde_json::to_writer(&mut *block, &self.layout).map_err(Error::failed)?;
            block.push(b'\n');
        }
        if let Err(cause) = self.write_values(keys, block) {
            block.truncate(start);
            let values = Vec::from_iter(self.sources.iter().map(|&(_, part)| self.text(part)));
            let record = self
                .layout
                .show(&self.table, &values, is_deleted == Some(true));
            let error = Error::failed(cause).help("correct the value or change the column");
            return rejects.add(&self.table.name, record, &error);
        }
        if self.layout.has_spellings {
            self.write_spelling(keys, block);
        }
        block.extend_from_slice(match is_deleted {
            None => b"\n",
            Some(true) => b"\tt\n",
            Some(false) => b"\tf\n",
        });
        unsent.cut(false);
        Ok(())
    }

    /// The text of one of the element's parts, unless that is null.
    fn text(&self, part: usize) -> Option<&str> {
        match self.flat.value(part) {
            (_, Sort::Null) | ("null", Sort::Json) => None,
            (text, _) => Some(text),
        }
    }

    /// The same for a part that goes to a column. Empty text, as a CSV file has for a missing value, is no number or time.
    fn text_for(&self, kind: ColumnType, part: usize) -> Option<&str> {
        self.text(part).filter(|text| {
            !text.is_empty() || matches!(kind, ColumnType::Text(_) | ColumnType::Other)
        })
    }

    /// Fails if the server would take a value and store something else. That is a mistake in the job, so it is no reject.
    fn check_meaning(&self, keys: usize) -> Result<()> {
        for &(position, part) in &self.sources {
            let (column, kind) = (&self.table.columns[position], self.types[position]);
            let Some(text) = self.text_for(kind, part) else {
                continue;
            };
            let meaning = self
                .flat
                .local
                .iter()
                .find(|(own, _)| *own == part)
                .map(|&(_, meaning)| meaning);
            if column.is_array {
                self.check_array(column, text)?;
                continue;
            }
            let (cause, remedy) = if let Some(misreading) = misreading(column, kind, text, meaning)
            {
                misreading
            } else if part < keys
                && self.commits_repeatedly
                && kind.alters_key(text)
                && kind.rejection(text).is_none()
            {
                (
                    "is part of the key, and the column would round or respell it, so that two keys could become one row",
                    "convert it to the column's type before grouping, or use a column that holds it as it is",
                )
            } else {
                continue;
            };
            return Err(self.would_change(column, text, cause).help(remedy));
        }
        Ok(())
    }

    /// Applies the checks of the element type to each string in a list, which is given as JSON.
    fn check_array(&self, column: &Column, list: &str) -> Result<()> {
        let kind = ColumnType::base_of(column);
        if !(kind.is_temporal() || matches!(kind, ColumnType::Time { .. }) || column.is_bytes) {
            return Ok(());
        }
        let mut pending = vec![serde_json::from_str(list).unwrap_or(Value::Null)];
        while let Some(value) = pending.pop() {
            if let Value::Array(items) = value {
                pending.extend(items.into_iter().rev());
            } else if let Value::String(text) = value
                && let Some((cause, remedy)) = misreading(column, kind, &text, None)
            {
                return Err(self.would_change(column, &text, cause).help(remedy));
            }
        }
        Ok(())
    }

    fn would_change(&self, column: &Column, text: &str, cause: &str) -> Error {
        let cause = format!(
            "cannot write to {}: `{text:.64}` in `{}` {cause}",
            self.table.name, column.name
        );
        Error::refused("value_would_change", cause)
    }

    /// Writes the row's values, or says why the server would reject it. The row then never reaches a checkpoint.
    fn write_values(&self, keys: usize, block: &mut Vec<u8>) -> Result<(), String> {
        for (index, &(position, part)) in self.sources.iter().enumerate() {
            let (column, kind) = (&self.table.columns[position], self.types[position]);
            if index > 0 {
                block.push(b'\t');
            }
            let Some(text) = self.text_for(kind, part) else {
                if part < keys || !column.takes_null {
                    return Err(format!("its `{}` is null", column.name));
                }
                block.extend(b"\\N");
                continue;
            };
            if let Some(cause) = kind.rejection(text) {
                return Err(format!("its `{}` {cause}", column.name));
            }
            // The server takes a year beyond 9999 only without its sign.
            let text = if kind.is_temporal() {
                text.trim_start_matches('+')
            } else {
                text
            };
            cell(column, (text, self.flat.value(part).1), block)
                .map_err(|cause| format!("its `{}` {cause}", column.name))?;
        }
        Ok(())
    }

    /// Writes the key as the job has it, from which the server can tell whether two keys would become one row.
    fn write_spelling(&self, keys: usize, block: &mut Vec<u8>) {
        let parts = self.sources.iter().filter(|&&(_, part)| part < keys);
        let is_usual = |&(position, part): &(usize, usize)| {
            self.types[position]
                .is_usual_spelling(&self.table.columns[position], self.flat.value(part).0)
        };
        if parts.clone().all(is_usual) {
            block.extend(b"\t\\N");
            return;
        }
        for (index, &(_, part)) in parts.enumerate() {
            block.extend(if index == 0 { "\t\"" } else { ", \"" }.bytes());
            // The same text has been written as a value, so it has no character that cannot be.
            _ = escape(self.flat.value(part).0, block);
            block.push(b'"');
        }
    }
}

const NUL: &str = "has the character NUL, which PostgreSQL cannot store";

fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// Returns why the server would store another value than the one that is meant, and the remedy.
fn misreading(
    column: &Column,
    kind: ColumnType,
    text: &str,
    meaning: Option<LocalMeaning>,
) -> Option<(&'static str, &'static str)> {
    if column.is_bytes && (text.starts_with(r#""\\x"#) || text.starts_with(r"\x")) {
        return Some((
            "is text in the form that PostgreSQL shows bytes in, and would be encoded a second time",
            "read the column as `Vec<u8>`, or select `encode(column, 'hex')` and write that to a text column",
        ));
    }
    kind.misreading(text, meaning)
}

/// Returns the hexadecimal digits for a JSON string or a JSON list of bytes.
fn json_to_hex(json: &str) -> Result<String, &'static str> {
    let bytes = serde_json::from_str::<Vec<u8>>(json)
        .or_else(|_| serde_json::from_str::<String>(json).map(Vec::from));
    bytes.map(hex::encode).map_err(|_| "is not bytes")
}

fn cell(
    column: &Column,
    (text, sort): (&str, Sort),
    block: &mut Vec<u8>,
) -> Result<(), &'static str> {
    match sort {
        Sort::Plain | Sort::Text if column.is_array && !text.starts_with('{') => {
            return Err("is an array, which takes a list in a named field");
        }
        Sort::Text if column.is_array => return escape(text, block),
        Sort::Json if text.replace("\\\\", "").contains("\\u0000") && !column.is_bytes => {
            return Err(NUL);
        }
        Sort::Json if column.is_array => return escape(&array(column, text)?, block),
        Sort::Text if column.is_json && !is_json(text) => {
            return Err("is JSON, which takes a named field");
        }
        Sort::Plain => block.extend(text.as_bytes()),
        Sort::Bytes => block.extend(b"\\\\x".iter().chain(text.as_bytes())),
        Sort::Json if column.is_bytes => {
            return cell(column, (&json_to_hex(text)?, Sort::Bytes), block);
        }
        Sort::Text if column.is_bytes => {
            return cell(column, (&hex::encode(text), Sort::Bytes), block);
        }
        _ => return escape(text, block),
    }
    Ok(())
}

fn escape(text: &str, block: &mut Vec<u8>) -> Result<(), &'static str> {
    for piece in text
        .as_bytes()
        .split_inclusive(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r' | 0))
    {
        let (escaped, plain): (&[u8], _) = match piece.split_last() {
            Some((b'\\', plain)) => (b"\\\\", plain),
            Some((b'\t', plain)) => (b"\\t", plain),
            Some((b'\n', plain)) => (b"\\n", plain),
            Some((b'\r', plain)) => (b"\\r", plain),
            Some((0, _)) => return Err(NUL),
            _ => (b"", piece),
        };
        block.extend_from_slice(plain);
        block.extend_from_slice(escaped);
    }
    Ok(())
}

fn unescape(field: &str) -> String {
    let pieces = field.split("\\\\").map(|piece| {
        piece
            .replace("\\t", "\t")
            .replace("\\n", "\n")
            .replace("\\r", "\r")
    });
    Vec::from_iter(pieces).join("\\")
}

/// Converts a JSON list to an array literal. A list within the list is a further dimension, unless
/// the element type is JSON or `bytea`, in which case it is one element.
fn array(column: &Column, list: &str) -> Result<String, &'static str> {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let items: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| "is not a list")?;
    let mut elements = Vec::new();
    for item in items {
        elements.push(match item.get() {
            "null" => "NULL".into(),
            json if column.is_json => quoted(json),
            json if column.is_bytes => quoted(&format!("\\x{}", json_to_hex(json)?)),
            json if json.starts_with('[') => array(column, json)?,
            json if json.starts_with('"') => {
                quoted(&serde_json::from_str::<String>(json).map_err(|_| "is not text")?)
            }
            json => quoted(json),
        });
    }
    Ok(format!("{{{}}}", elements.join(",")))
}
