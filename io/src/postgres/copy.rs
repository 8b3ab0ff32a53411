//! Encodes elements as rows for PostgreSQL's `COPY`, in the format of [`super::copy_format`].
//!
//! An element is first flattened into *fields*, which are single values. The field `inner` of a
//! nested struct `outer` is named `outer_inner`. An item of a tuple or a list has an empty name.
//! Each field is then mapped to a column, converted and written. An *upsert* sets or deletes the
//! row of one grouping key and window. Its first fields are that key and the window's bounds, and
//! together they are called *the key* here.
//!
//! Rows are appended to a *block*, a buffer of about 1 MiB whose header, the `Layout`, names the
//! columns of all its rows. A row that the server is sure to reject goes to the sink's *rejects*
//! (dead letters). A value that the server would silently change (a `Misreading`) fails the job.
//!
//! A text field may come with the *locale* of its input: the decimal separator, the order of day
//! and month, and the time zone under which the text is parsed. A *job file*, which one error
//! mentions, is a pipeline written in YAML, and its `select` step picks and computes fields.

use std::sync::Arc;

use panewise_sdk::time::Timestamp;
use panewise_sdk::transforms::Upsert;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::Serialize;

use super::convert::{Converted, Fault, convert_text, convert_whole, is_valid_json};
use super::copy_format::{Layout, write_escaped};
use super::table::Table;
use super::values::{ColumnType, Misreading};
use crate::csv::flatten::{FlatRecord, ValueKind};
use crate::datum::Datum;
use crate::rejects::{Rejects, json_text};
use crate::service::outbox::BlockBuffer;
use crate::text_type::TextType;

/// What a row does to the table.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Append,
    Upsert,
    Delete,
}

/// A column, and the field that fills it.
#[derive(Clone, Copy)]
struct Binding {
    /// The index among the table's columns.
    column: usize,
    /// The index among the element's fields.
    field: usize,
}

/// One writer's encoder of elements into rows.
pub(super) struct RowEncoder {
    table: Arc<Table>,
    /// The SQL type of each of the table's columns.
    types: Vec<ColumnType>,
    /// Whether the job's rows are spread over several transactions. Two keys that differ in the
    /// pipeline can be equal in the table, and no single transaction then sees both. So each key is
    /// checked here instead.
    commits_repeatedly: bool,
    /// The fields of the current element.
    flat: FlatRecord,
    /// The field names for which `bindings` and `layout` were computed.
    bound_names: Vec<String>,
    /// The number of those fields that were the key, or `None` before the first element.
    bound_key_count: Option<usize>,
    /// The columns that are written, in the table's order.
    bindings: Vec<Binding>,
    layout: Layout,
}

impl RowEncoder {
    pub(super) fn new(table: Arc<Table>, commits_repeatedly: bool) -> Self {
        let mut flat = FlatRecord::default();
        // These columns take a nested value as a whole, so it is not flattened.
        flat.whole = table
            .columns
            .iter()
            .filter(|column| column.is_json || column.is_array || column.is_bytes)
            .map(|column| column.name.clone())
            .collect();
        Self {
            types: table.columns.iter().map(ColumnType::of).collect(),
            table,
            commits_repeatedly,
            flat,
            bound_names: Vec::new(),
            bound_key_count: None,
            bindings: Vec::new(),
            layout: Layout::default(),
        }
    }

    /// Encodes an element as a row to append.
    pub(super) fn append(
        &mut self,
        element: &impl Serialize,
        buffer: &mut BlockBuffer,
        rejects: &mut Rejects,
    ) -> Result<()> {
        self.flat
            .fill(element)
            .map_err(|error| self.mismatch_error(error))?;
        if let Err(error) = self.check_lists() {
            return rejects.add(&self.table.name, element_to_json(element), &error);
        }
        self.write_row(0, Operation::Append, buffer, rejects)
    }

    /// Encodes an upsert as a row to insert, update or delete.
    pub(super) fn upsert(
        &mut self,
        row: &Upsert<impl Serialize, impl Serialize>,
        buffer: &mut BlockBuffer,
        rejects: &mut Rejects,
    ) -> Result<()> {
        self.flat
            .fill(&row.key)
            .map_err(|error| self.mismatch_error(error))?;
        self.add_window_fields(row.window)?;
        let key_count = self.flat.names().len();
        self.flat
            .append(&row.value)
            .map_err(|error| self.mismatch_error(error))?;
        if let Err(error) = self.check_lists() {
            return rejects.add(
                &self.table.name,
                element_to_json(&(&row.key, &row.value)),
                &error,
            );
        }
        let operation = if row.delete {
            Operation::Delete
        } else {
            Operation::Upsert
        };
        self.write_row(key_count, operation, buffer, rejects)
    }

    /// Adds the fields `window_start` and `window_end`, each if the table has that column. Fails if
    /// the table has neither and the window is not the global window.
    fn add_window_fields(&mut self, window: Interval) -> Result<()> {
        let mut has_window_column = false;
        for (name, time) in [("window_start", window.start), ("window_end", window.end)] {
            if self.table.column_index(name).is_none() {
                continue;
            }
            has_window_column = true;
            // `part` appends one named field to the flattened element.
            let result = if time == Timestamp::MIN {
                self.flat.part(Some(name), "-infinity")
            } else if window == Interval::GLOBAL || time == Timestamp::MAX {
                self.flat.part(Some(name), "infinity")
            } else {
                self.flat.part(Some(name), &time)
            };
            result.map_err(|error| self.mismatch_error(error))?;
        }
        if !has_window_column && window != Interval::GLOBAL {
            return Err(self.mismatch_error(
                "the record is in a window, and the table has no column `window_start` or `window_end`",
            ));
        }
        Ok(())
    }

    /// Fails if a list has the name of a column that holds single values. The list's items would
    /// otherwise be spread over the other columns.
    fn check_lists(&self) -> Result<()> {
        // `lists` has the names of the element's fields that hold a list or an empty object.
        let mut names = self.flat.lists.iter();
        match names.find(|name| self.table.column_index(name).is_some()) {
            Some(name) => Err(Error::failed(format_args!(
                "its `{name}` is a list or an empty object"
            ))
            .help("use an array or a JSON column")),
            None => Ok(()),
        }
    }

    /// Returns the error for an element whose fields do not match the table's columns.
    fn mismatch_error(&self, cause: impl std::fmt::Display) -> Error {
        let columns: Vec<_> = self
            .table
            .columns
            .iter()
            .map(|column| column.name.as_str())
            .collect();
        Error::failed(format_args!("a record does not fit {}: {cause}", self.table.name)).help(format_args!(
            "correct it in a `map`, or a job file's `select`, or change the table, whose columns are: {}",
            columns.join(", ")
        ))
    }

    /// Returns the error for a field that has no column. If the field is nested in an object that
    /// does have a column, the error names that column's type as the cause.
    fn missing_column_error(&self, name: &str) -> Error {
        let mut outer_names = name.match_indices('_').map(|(end, _)| &name[..end]);
        let Some(index) = outer_names.find_map(|outer| self.table.column_index(outer)) else {
            return self.mismatch_error(format_args!("there is no column `{name}`"));
        };
        let column = &self.table.columns[index];
        self.mismatch_error(format_args!(
            "there is no column `{name}`, and `{}` has the type {}, which takes no nested fields as `json` and `jsonb` do",
            column.name, column.type_name
        ))
    }

    /// Returns the indexes of the columns that a field fills by its name. `names` are the names of
    /// all fields.
    fn columns_by_name(&self, names: &[&str], field: usize) -> Vec<usize> {
        let name = names[field];
        if let Some(index) = self.table.column_index(name) {
            return vec![index];
        }
        let (_, kind) = self.flat.value(field);
        if name.is_empty() || kind != ValueKind::Null {
            return Vec::new();
        }
        // A nested struct that is `None` is a single null field, which fills all of its columns.
        let prefix = format!("{name}_");
        let is_nested = |name: &str| name.starts_with(&prefix) && !names.contains(&name);
        let columns = &self.table.columns;
        (0..columns.len())
            .filter(|&index| is_nested(&columns[index].name))
            .collect()
    }

    /// Finds the columns for the fields with these `names`. A named field goes to the column of its
    /// name. An unnamed field goes to the next column that neither a named field nor an SQL
    /// sequence fills.
    fn bind_fields(&self, names: &[&str]) -> Result<Vec<Binding>> {
        let columns = &self.table.columns;
        let named_columns: Vec<_> = (0..names.len())
            .flat_map(|field| self.columns_by_name(names, field))
            .collect();
        let free_columns: Vec<_> = (0..columns.len())
            .filter(|index| !named_columns.contains(index) && !columns[*index].is_serial)
            .collect();
        let unnamed_count = names.iter().filter(|name| name.is_empty()).count();
        if unnamed_count > 0 && unnamed_count != free_columns.len() {
            return Err(self.mismatch_error(format_args!(
                "the record has {unnamed_count} values without names for {} columns; a struct can leave some columns out",
                free_columns.len()
            )));
        }
        let mut free_columns = free_columns.into_iter();
        let mut bindings: Vec<Binding> = Vec::new();
        for (field, name) in names.iter().enumerate() {
            let targets = if name.is_empty() {
                free_columns.next().into_iter().collect()
            } else {
                self.columns_by_name(names, field)
            };
            if targets.is_empty() {
                return Err(self.missing_column_error(name));
            }
            if bindings
                .iter()
                .any(|binding| targets.contains(&binding.column))
            {
                return Err(
                    self.mismatch_error(format_args!("the record has two values for `{name}`"))
                );
            }
            bindings.extend(targets.into_iter().map(|column| Binding { column, field }));
        }
        if bindings.is_empty() {
            return Err(Error::new(ErrorKind::BadRecord, "the record has no fields")
                .help("give the record a value, or filter it out"));
        }
        bindings.sort_unstable_by_key(|binding| binding.column);
        for (index, column) in columns.iter().enumerate() {
            if column.is_required && !bindings.iter().any(|binding| binding.column == index) {
                let cause = format!("the record has no value for `{}`", column.name);
                return Err(Error::new(ErrorKind::BadRecord, cause)
                    .help("give the record a value, or give the column a default"));
            }
        }
        Ok(bindings)
    }

    /// Binds the current element's fields to columns, and returns the layout for such rows. The
    /// first `key_count` fields must match a unique index.
    fn rebind(&mut self, key_count: usize) -> Result<Layout> {
        let table = &self.table;
        let names: Vec<_> = self.flat.names().collect();
        let bindings = self.bind_fields(&names)?;
        let column_name = |binding: &Binding| table.columns[binding.column].name.clone();
        let mut layout = Layout {
            columns: bindings.iter().map(column_name).collect(),
            keys: bindings
                .iter()
                .filter(|binding| binding.field < key_count)
                .map(column_name)
                .collect(),
            // Each line of an upsert also has the key's original text, which `write_original_key`
            // appends. The block format calls that text the key's "spelling".
            has_spellings: key_count > 0,
        };
        layout.keys.sort();
        if key_count > 0 && !table.unique_keys.contains(&layout.keys) {
            let keys = layout.keys.join(", ");
            return Err(Error::failed(format_args!(
                "the key and the window go to ({keys}) in {}, which has no unique index on those columns",
                table.name
            ))
            .help(format_args!(
                "use structs if those are the wrong columns, or else run CREATE UNIQUE INDEX ON {} ({keys})",
                table.name
            )));
        }
        self.bound_names = names.into_iter().map(String::from).collect();
        self.bound_key_count = Some(key_count);
        self.bindings = bindings;
        Ok(layout)
    }

    /// Appends the current element to the open block, or adds it to the rejects. The first
    /// `key_count` fields are the key.
    fn write_row(
        &mut self,
        key_count: usize,
        operation: Operation,
        buffer: &mut BlockBuffer,
        rejects: &mut Rejects,
    ) -> Result<()> {
        let is_deleted = operation == Operation::Delete;
        if self.bound_key_count != Some(key_count) || !self.flat.names().eq(&self.bound_names) {
            let layout = match self.rebind(key_count) {
                Ok(layout) => layout,
                Err(error) if error.kind() == ErrorKind::BadRecord => {
                    return rejects.add(&self.table.name, self.fields_to_json(is_deleted), &error);
                }
                Err(error) => return Err(error),
            };
            // A block has a single layout, so a new layout starts a new block.
            if layout != self.layout {
                buffer.close_block();
            }
            self.layout = layout;
        }
        let block = &mut buffer.open;
        let start = block.len();
        if block.is_empty() {
            serde_json::to_writer(&mut *block, &self.layout).map_err(Error::failed)?;
            block.push(b'\n');
        }
        if let Err(error) = self.write_values(key_count, block) {
            block.truncate(start);
            if error.kind() != ErrorKind::BadRecord {
                return Err(error);
            }
            let values: Vec<_> = self
                .bindings
                .iter()
                .map(|binding| self.field_text(binding.field))
                .collect();
            let record = self.layout.row_to_json(&self.table, &values, is_deleted);
            let error =
                Error::failed(error.cause_text()).help("correct the value or change the column");
            return rejects.add(&self.table.name, record, &error);
        }
        if self.layout.has_spellings {
            self.write_original_key(key_count, block);
        }
        // The last value of an upsert's line says whether the line deletes its row.
        block.extend_from_slice(match operation {
            Operation::Append => b"\n",
            Operation::Delete => b"\tt\n",
            Operation::Upsert => b"\tf\n",
        });
        buffer.close_block_if_full();
        Ok(())
    }

    /// Formats the current element's fields as a JSON object, for the reject of an element whose
    /// fields could not be bound to columns.
    fn fields_to_json(&self, is_deleted: bool) -> String {
        let layout = Layout {
            columns: self.flat.names().map(String::from).collect(),
            ..Layout::default()
        };
        let values: Vec<_> = (0..layout.columns.len())
            .map(|field| self.field_text(field))
            .collect();
        layout.row_to_json(&self.table, &values, is_deleted)
    }

    /// Returns the text of one of the current element's fields, or `None` if the field is null.
    fn field_text(&self, field: usize) -> Option<&str> {
        match self.flat.value(field) {
            (_, ValueKind::Null) | ("null", ValueKind::Json) => None,
            (text, _) => Some(text),
        }
    }

    /// Converts a field to the text for its column.
    fn convert(&self, binding: Binding) -> Converted<'_> {
        let column = &self.table.columns[binding.column];
        let (text, kind) = self.flat.value(binding.field);
        // `whole_values` has the unflattened values for array, JSON and `bytea` columns.
        if let Some(value) = entry_of(&self.flat.whole_values, binding.field) {
            return convert_whole(column, value);
        }
        // `locales` has an entry only for text whose input has a locale other than the default.
        let locale = entry_of(&self.flat.locales, binding.field).copied();
        let locale = locale.unwrap_or_default();
        // Only a named field is kept whole for an array, JSON or `bytea` column. An item of a tuple
        // has no name, so it arrives here as a flat value even if it is bound to such a column.
        match kind {
            ValueKind::Null => Ok(None),
            ValueKind::Bytes => Ok(Some(format!("\\x{text}").into())),
            ValueKind::Text if column.is_array || column.is_bytes => {
                convert_whole(column, &Datum::Text(text.into(), TextType::Plain, locale))
            }
            _ if column.is_array => Err("is an array, which takes a list in a named field".into()),
            ValueKind::Text if column.is_json && !text.is_empty() && !is_valid_json(text) => {
                Err("is JSON, which takes a named field".into())
            }
            _ => convert_text(self.types[binding.column], text, locale),
        }
    }

    /// Appends one value of the row.
    fn write_value(
        &self,
        binding: Binding,
        is_key: bool,
        block: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let Some(text) = self.convert(binding)? else {
            if is_key || !self.table.columns[binding.column].is_nullable {
                return Err("is null".into());
            }
            block.extend(b"\\N");
            return Ok(());
        };
        if is_key && self.commits_repeatedly {
            let column_type = self.types[binding.column];
            // The check uses an integer's original text, because the conversion would hide that
            // `1.0` and `1` are different keys.
            let key = match column_type {
                ColumnType::Integer { .. } => self.flat.value(binding.field).0,
                _ => &text,
            };
            if column_type.alters_key(key) {
                let misreading = Misreading {
                    cause: "is part of the key, and the column would round or respell it, so that \
                            two keys could become one row",
                    remedy: "convert it to the column's type before grouping, or use a column \
                             that holds it as it is",
                };
                return Err(Fault::Misread(key.into(), misreading));
            }
        }
        Ok(write_escaped(&text, block)?)
    }

    /// Appends the row's values. If the server is sure to reject the row, this fails with an error
    /// of the kind `BadRecord`, so that the row never reaches a checkpoint. If the server would
    /// store a different value, this fails the job with the error code `value_would_change`.
    fn write_values(&self, key_count: usize, block: &mut Vec<u8>) -> Result<()> {
        for (index, &binding) in self.bindings.iter().enumerate() {
            if index > 0 {
                block.push(b'\t');
            }
            let name = &self.table.columns[binding.column].name;
            match self.write_value(binding, binding.field < key_count, block) {
                Ok(()) => {}
                // `Unfit` is a value that the column cannot hold, and `Misread` one that it would
                // change.
                Err(Fault::Unfit(cause)) => {
                    let cause = format!("its `{name}` {cause}");
                    return Err(Error::new(ErrorKind::BadRecord, cause));
                }
                Err(Fault::Misread(text, Misreading { cause, remedy })) => {
                    let table = &self.table.name;
                    let cause =
                        format!("cannot write to {table}: `{text:.64}` in `{name}` {cause}");
                    return Err(Error::refused("value_would_change", cause).help(remedy));
                }
            }
        }
        Ok(())
    }

    /// Appends the key's original text, from before its conversion to the columns' types. Keys such
    /// as `1` and `01` differ in the pipeline but are equal in a numeric column, so one would
    /// overwrite the other's row. The code that loads the block (`Loader`) compares the original
    /// texts to detect that.
    ///
    /// Appends null instead if each of the key's fields is known to be *canonical*: written in the
    /// one standard way for its value.
    fn write_original_key(&self, key_count: usize, block: &mut Vec<u8>) {
        let key_bindings = self
            .bindings
            .iter()
            .filter(|binding| binding.field < key_count);
        let is_canonical = |binding: &Binding| {
            let (text, _) = self.flat.value(binding.field);
            self.types[binding.column].is_canonical(&self.table.columns[binding.column], text)
        };
        if key_bindings.clone().all(is_canonical) {
            block.extend(b"\t\\N");
            return;
        }
        for (index, binding) in key_bindings.enumerate() {
            let opening = if index == 0 { "\t\"" } else { ", \"" };
            block.extend(opening.bytes());
            let (text, _) = self.flat.value(binding.field);
            // This cannot fail, because the same text has just been written as a value.
            _ = write_escaped(text, block);
            block.push(b'"');
        }
    }
}

/// Returns the entry for a field, from a list that is sorted by the fields' indexes.
fn entry_of<T>(entries: &[(usize, T)], field: usize) -> Option<&T> {
    let position = entries.binary_search_by_key(&field, |(index, _)| *index);
    let (_, entry) = &entries[position.ok()?];
    Some(entry)
}

/// Formats an element as JSON for its reject, with each text field as a bare string. Going through
/// `Datum` drops the locale that such a field would otherwise serialize.
fn element_to_json(element: &impl Serialize) -> String {
    match Datum::of(element) {
        Ok(datum) => json_text(&datum),
        Err(_) => json_text(element),
    }
}
