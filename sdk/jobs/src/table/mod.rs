//! The columnar form in which the rows of a job file (a pipeline written in YAML) pass from step to
//! step.
//!
//! Each element of a collection is a reference to one row of a *batch*, a [`RowBatch`]. Most of a
//! batch's columns are Arrow arrays. The rows of an input without a schema, such as JSON, can
//! differ in their fields and in the order of those fields. A batch of such rows therefore also
//! keeps each whole row as a map, which is called its *record*.

pub(crate) mod column;
pub(crate) mod convert;
#[cfg(feature = "parquet")]
mod expected;
pub(crate) mod from_arrow;
#[cfg(feature = "parquet")]
mod kinds;
pub(crate) mod numbers;
pub(crate) mod selection;
#[cfg(feature = "parquet")]
pub(crate) mod to_arrow;

use std::sync::Arc;

use arrow_array::UInt32Array;
use compact_str::CompactString;
use panewise::batch::RowRef;

use crate::value::Value;
use crate::value::row::{Row, RowOrigin};
use crate::verbatim::decoded;
pub(crate) use column::Column;
pub(crate) use selection::Selection;

/// The element type of the collections between the steps of a job file.
pub(crate) type TableRow = RowRef<RowBatch>;

/// Columns with their names, in order.
pub(crate) type NamedColumns = Vec<(CompactString, Column)>;

/// A batch of rows. A row has the fields of its record, if there are records, and then the columns.
/// A column replaces a record's field of the same name.
#[derive(Clone, Default)]
pub(crate) struct RowBatch {
    pub(crate) len: usize,
    /// The whole record of each row, as a map.
    pub(crate) records: Option<Column>,
    /// Columns for those fields of the records that the source has already extracted, because the
    /// job uses them.
    pub(crate) record_fields: NamedColumns,
    pub(crate) columns: NamedColumns,
    /// The key under which a `combine` step (an aggregation by key and window) produced each row,
    /// so that a `write` can turn the row into an upsert.
    pub(crate) keys: Option<Column>,
    pub(crate) origins: Option<Origins>,
}

/// The file, and the line or row number, that each row of a batch was read from, for error
/// messages.
#[derive(Clone)]
pub(crate) struct Origins {
    pub(crate) first: RowOrigin,
    /// How many lines or rows after `first` each row is, or `None` if the rows are consecutive.
    pub(crate) offsets: Option<UInt32Array>,
}

fn find<'a>(columns: &'a NamedColumns, name: &str) -> Option<&'a Column> {
    columns
        .iter()
        .find(|(other, _)| other == name)
        .map(|(_, column)| column)
}

impl RowBatch {
    /// Returns a batch whose records are these rows.
    pub(crate) fn from_rows(rows: impl IntoIterator<Item = Row>) -> Self {
        let records: Arc<[Value]> = rows.into_iter().map(Value::from).collect();
        Self {
            len: records.len(),
            records: Some(Column::untyped(records)),
            ..Self::default()
        }
    }

    /// Returns a batch of these rows that has a column for each field, if all of the rows have the
    /// same fields. Otherwise the rows become the batch's records.
    pub(crate) fn from_similar_rows(rows: Vec<Row>) -> Self {
        let Some(first) = rows
            .first()
            .filter(|first| rows.iter().all(|row| row.names().eq(first.names())))
        else {
            return Self::from_rows(rows);
        };
        let columns = first.names().enumerate().map(|(position, name)| {
            let values = rows.iter().map(|row| row.fields[position].1.clone());
            (name.into(), Column::from_values(values.collect()))
        });
        Self {
            len: rows.len(),
            columns: columns.collect(),
            ..Self::default()
        }
    }

    /// Returns a reference to each of the batch's rows.
    pub(crate) fn into_rows(self) -> impl ExactSizeIterator<Item = TableRow> {
        let len = self.len;
        RowRef::all_of(self, len)
    }

    /// Returns the column of a field, unless the field can only be found in the records.
    pub(crate) fn column(&self, name: &str) -> Option<&Column> {
        find(&self.columns, name).or_else(|| find(&self.record_fields, name))
    }

    /// Replaces the column of a field, or adds the column at the end.
    pub(crate) fn set(&mut self, name: &str, column: Column) {
        match self.columns.iter_mut().find(|(other, _)| other == name) {
            Some((_, old)) => *old = column,
            None => self.columns.push((name.into(), column)),
        }
    }

    /// Returns the value of a field in a row, or `None` if the row lacks the field.
    pub(crate) fn get(&self, index: usize, name: &str) -> Option<Value> {
        if let Some(column) = self.column(name) {
            return (!column.is_absent(index)).then(|| column.value(index));
        }
        self.verbatim_field(index, name).as_ref().map(decoded)
    }

    /// Returns the value of a field in a row, without decoding its [verbatim](crate::verbatim) parts.
    pub(crate) fn verbatim_field(&self, index: usize, name: &str) -> Option<Value> {
        if let Some(column) = self.column(name) {
            return (!column.is_absent(index)).then(|| column.verbatim(index));
        }
        match self.records.as_ref()?.verbatim(index) {
            Value::Map(record) => record.get(name).cloned(),
            _ => None,
        }
    }

    /// Returns whether any row has the field `name`.
    pub(crate) fn has_field(&self, name: &str) -> bool {
        match self.column(name) {
            Some(column) => (0..self.len).any(|index| !column.is_absent(index)),
            None => {
                self.records.is_some() && (0..self.len).any(|index| self.get(index, name).is_some())
            }
        }
    }

    /// Returns the file and the position that a row was read from.
    pub(crate) fn origin(&self, index: usize) -> Option<RowOrigin> {
        if let Some(Origins { first, offsets }) = &self.origins {
            let offset = offsets
                .as_ref()
                .map_or(index as u64, |offsets| offsets.value(index).into());
            return Some(first.plus(offset));
        }
        match &self.records {
            Some(Column::Values(records) | Column::Verbatim(records)) => match &records[index] {
                Value::Map(record) => record.origin.clone(),
                _ => None,
            },
            _ => None,
        }
    }

    /// Returns the key under which a `combine` produced a row, or null for any other row.
    pub(crate) fn key(&self, index: usize) -> Value {
        self.keys
            .as_ref()
            .map_or(Value::Null, |keys| keys.value(index))
    }

    /// Returns one row with all of its fields.
    pub(crate) fn row(&self, index: usize) -> Row {
        self.row_by(index, Column::value)
    }

    /// Returns one row with all of its fields, whose [verbatim](crate::verbatim) values are not
    /// decoded.
    pub(crate) fn verbatim_row(&self, index: usize) -> Row {
        self.row_by(index, Column::verbatim)
    }

    fn row_by(&self, index: usize, value_at: impl Fn(&Column, usize) -> Value) -> Row {
        let record = self.records.as_ref();
        let mut row = match record.map(|records| value_at(records, index)) {
            Some(Value::Map(record)) => {
                let mut row = Arc::unwrap_or_clone(record);
                for (name, column) in &self.columns {
                    row.set(name, value_at(column, index));
                }
                row
            }
            _ => self
                .columns
                .iter()
                .map(|(name, column)| (name.clone(), value_at(column, index)))
                .collect(),
        };
        row.origin = self.origin(index);
        row
    }
}

/// One row that an expression (a formula over a row's fields) can read: a row of a batch, or a
/// [`Row`] of its own.
#[derive(Clone, Copy)]
pub(crate) enum RowView<'a> {
    Whole(&'a Row),
    InBatch(&'a RowBatch, usize),
}

impl<'a> From<&'a Row> for RowView<'a> {
    fn from(row: &'a Row) -> Self {
        Self::Whole(row)
    }
}

impl<'a> From<&'a TableRow> for RowView<'a> {
    fn from(row: &'a TableRow) -> Self {
        Self::InBatch(row.batch(), row.index())
    }
}

impl RowView<'_> {
    pub(crate) fn get(self, name: &str) -> Option<Value> {
        match self {
            Self::Whole(row) => row.get(name).cloned(),
            Self::InBatch(batch, index) => batch.get(index, name),
        }
    }

    pub(crate) fn to_row(self) -> Row {
        match self {
            Self::Whole(row) => row.clone(),
            Self::InBatch(batch, index) => batch.row(index),
        }
    }
}
