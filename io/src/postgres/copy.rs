//! Lays elements out as rows in the text format of `COPY`. A block starts with its [`Layout`], as a line of JSON.

use std::sync::Arc;

use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::table::{Column, Table};
use crate::csv::flatten::{Flat, Sort};
use crate::service::outbox::Unsent;

const WINDOW: [&str; 2] = ["window_start", "window_end"];

#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) columns: Vec<String>,
    /// Those that identify a row. If there are any, each line ends in whether its row is deleted.
    pub(super) keys: Vec<String>,
}

pub(super) struct Rows {
    table: Arc<Table>,
    flat: Flat,
    /// The names of the last element's parts, and how many of those were its key.
    names: (Vec<String>, usize),
    /// For each column that is written, its position in the table and among the parts.
    sources: Vec<(usize, usize)>,
    layout: Layout,
}

impl Rows {
    pub(super) fn new(table: Arc<Table>) -> Self {
        let whole =
            table.columns.iter().filter(|column| column.is_json || column.is_array || column.is_bytes);
        let mut flat = Flat::default();
        flat.whole = whole.map(|column| column.name.clone()).collect();
        Self { table, flat, names: (Vec::new(), usize::MAX), sources: Vec::new(), layout: Layout::default() }
    }

    fn unfit(&self, cause: impl std::fmt::Display) -> Error {
        let columns = Vec::from_iter(self.table.columns.iter().map(|column| &*column.name)).join(", ");
        Error::failed(format_args!("a record does not fit {}: {cause}", self.table.name))
            .help(format_args!("correct it in a `map` or change the table, whose columns are: {columns}"))
    }

    pub(super) fn append(&mut self, element: &impl Serialize, unsent: &mut Unsent) -> Result<()> {
        self.flat.fill(element).map_err(|fault| self.unfit(fault))?;
        self.write(0, b"\n", unsent)
    }

    pub(super) fn upsert(
        &mut self,
        row: &panewise_sdk::transforms::Upsert<impl Serialize, impl Serialize>,
        unsent: &mut Unsent,
    ) -> Result<()> {
        self.flat.fill(&row.key).map_err(|fault| self.unfit(fault))?;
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
            return Err(
                self.unfit("it is in a window, and the table has no column `window_start` or `window_end`")
            );
        }
        let keys = self.flat.names().len();
        self.flat.append(&row.value).map_err(|fault| self.unfit(fault))?;
        self.write(keys, if row.delete { b"\tt\n" } else { b"\tf\n" }, unsent)
    }

    /// Finds each part's column: by its name, or else the next of those that are left and that no sequence fills.
    fn lay_out(&mut self, keys: usize) -> Result<Layout> {
        let (table, names) = (&self.table, Vec::from_iter(self.flat.names()));
        // A nested struct that is absent stands for all its columns.
        let columns_of = |part: usize| match table.position(names[part]) {
            None if self.flat.value(part).1 == Sort::Null && !names[part].is_empty() => {
                let start = format!("{}_", names[part]);
                Vec::from_iter((0..table.columns.len()).filter(|&at| {
                    table.columns[at].name.starts_with(&start) && !names.contains(&&*table.columns[at].name)
                }))
            }
            column => Vec::from_iter(column),
        };
        let named = Vec::from_iter((0..names.len()).flat_map(columns_of));
        let left = Vec::from_iter(
            (0..table.columns.len()).filter(|at| !named.contains(at) && !table.columns[*at].is_serial),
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
            let columns = if name.is_empty() { Vec::from_iter(left.next()) } else { columns_of(part) };
            if columns.is_empty() {
                return Err(self.unfit(format_args!("there is no column `{name}`")));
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
            return Err(self.unfit(format_args!("it has no value for `{}`", table.columns[at].name)));
        }
        let name = |&(column, _): &(usize, usize)| table.columns[column].name.clone();
        let mut layout = Layout {
            columns: sources.iter().map(name).collect(),
            keys: sources.iter().filter(|&&(_, part)| part < keys).map(name).collect(),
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
        (self.names, self.sources) = ((names.into_iter().map(String::from).collect(), keys), sources);
        Ok(layout)
    }

    /// What the server would refuse is refused here where that is cheap, since it is then not in a checkpoint.
    fn write(&mut self, keys: usize, ending: &[u8], unsent: &mut Unsent) -> Result<()> {
        if self.names.1 != keys || !self.flat.names().eq(&self.names.0) {
            let layout = self.lay_out(keys)?;
            unsent.cut(layout != self.layout);
            self.layout = layout;
        }
        let block = &mut unsent.open;
        if block.is_empty() {
            serde_json::to_writer(&mut *block, &self.layout).map_err(Error::failed)?;
            block.push(b'\n');
        }
        for (position, &(column, part)) in self.sources.iter().enumerate() {
            let (column, value) = (&self.table.columns[column], self.flat.value(part));
            block.extend((position > 0).then_some(b'\t'));
            let is_null = matches!(value, (_, Sort::Null) | ("null", Sort::Json));
            if is_null && (part < keys || !column.takes_null) {
                return Err(self.unfit(format_args!("its `{}` is null", column.name)));
            } else if is_null {
                block.extend(b"\\N");
            } else {
                cell(column, value, block)
                    .map_err(|cause| self.unfit(format_args!("its `{}` {cause}", column.name)))?;
            }
        }
        block.extend(ending);
        unsent.cut(false);
        Ok(())
    }
}

fn cell(column: &Column, (text, sort): (&str, Sort), block: &mut Vec<u8>) -> Result<(), &'static str> {
    const NUL: &str = "has the character NUL, which PostgreSQL cannot store";
    match sort {
        Sort::Plain | Sort::Text if column.is_array && !text.starts_with('{') => {
            return Err("is an array, which takes a list in a named field");
        }
        Sort::Text if column.is_json && serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() => {
            return Err("is JSON, which takes a named field");
        }
        Sort::Plain => block.extend(text.as_bytes()),
        Sort::Bytes => block.extend(b"\\\\x".iter().chain(text.as_bytes())),
        Sort::Json if column.is_bytes => {
            let bytes = serde_json::from_str::<Vec<u8>>(text)
                .or_else(|_| serde_json::from_str::<String>(text).map(Vec::from));
            return cell(column, (&hex::encode(bytes.map_err(|_| "is not bytes")?), Sort::Bytes), block);
        }
        Sort::Json if column.is_array => {
            let value = serde_json::from_str(text).ok().filter(Value::is_array).ok_or("is not a list")?;
            return cell(column, (&array(&value), Sort::Text), block);
        }
        Sort::Json if text.replace("\\\\", "").contains("\\u0000") => return Err(NUL),
        Sort::Text if column.is_bytes => return cell(column, (&hex::encode(text), Sort::Bytes), block),
        _ => {
            for piece in
                text.as_bytes().split_inclusive(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r' | 0))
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
        }
    }
    Ok(())
}

fn array(value: &Value) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    match value {
        Value::Null => "NULL".into(),
        Value::Array(items) => format!("{{{}}}", Vec::from_iter(items.iter().map(array)).join(",")),
        Value::String(text) => quoted(text),
        other => quoted(&other.to_string()),
    }
}
