//! The collection that passes from one step of a job file (a pipeline written in YAML) to the next.
//!
//! `combine`, `join`, `flatten`, `window` and `write` are steps of a job file. A `combine` groups
//! rows by key and window, and aggregates each group.
//!
//! The built-in steps pass rows as a *table*: a collection of `TableRow`s, each of which refers to
//! one row of a `RowBatch`, a group of rows that is stored by column. A *run* is a sequence of
//! consecutive elements that refer to the same `RowBatch`, and a `Selection` holds the rows of one
//! run.
//!
//! A `Batch` is the SDK's bundle of elements. Its `columns` are not fields of the rows: they hold
//! the elements' event times, windows and panes. A `Mapping` tells validation and planning what a
//! step may change: `Values` promises that the elements keep their keys, and `Any` allows any
//! result that depends on the element alone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use panewise::batch::{Batch, Mapping};
use panewise::checkpoint::StateRevision;
use panewise::prelude::*;
use panewise::time::Zone;
use panewise::{BoxError, Result};

use crate::errors::invalid_job;
use crate::record::{Decimals, Record};
use crate::row_schema::{NullPadding, RowSchema};
use crate::table::{Column, RowBatch, Selection, TableRow};
use crate::value::Value;
use crate::value::key::is_first_revision;
use crate::value::row::Row;

/// A collection of rows, together with what is known about their fields before the job runs.
#[derive(Clone)]
pub struct Rows {
    pub(crate) table: PCollection<TableRow>,
    /// The names of the key's parts, which are the `by` fields of the `combine` that produced the
    /// rows. The list is empty if the rows have no key.
    pub(crate) key_names: Vec<String>,
    pub(crate) schema: RowSchema,
    pub(crate) window_status: WindowStatus,
    /// The time zone of the rows' windows, if those are calendar windows.
    pub(crate) window_zone: Option<Zone>,
    /// The properties of the `read` that the rows come from, by which a `join` decides whether to
    /// broadcast its right side instead of shuffling both sides. This is `None` unless that `read`
    /// is a bounded read of files, and only `filter`, `compute`, `select`, `try_map` and broadcast
    /// joins have followed it.
    pub(crate) plain_input: Option<PlainInput>,
    /// A flag that an upsert sink sets, and that the `combine` which produced the rows reads. If it
    /// is set, the `combine` fails when one group's key is written in two ways, such as `1.5` and
    /// `1.50`. The sink would store a row for each of the two texts, and no retraction would remove
    /// the outdated row.
    #[cfg_attr(not(any(feature = "kafka", feature = "postgres")), allow(dead_code))]
    pub(crate) needs_one_spelling: Arc<AtomicBool>,
}

/// The properties of a bounded input, by which a `join` decides whether to broadcast.
#[derive(Clone, Copy)]
pub(crate) struct PlainInput {
    /// An estimate of the input's size as uncompressed text, if it is known.
    pub(crate) bytes: Option<u64>,
    pub(crate) has_event_times: bool,
}

/// Replaces each run of rows with the `RowBatch` that `convert` gives, which must have as many rows
/// as the run.
fn map_runs(
    input: Batch<TableRow>,
    convert: impl Fn(&Selection<'_>) -> Result<RowBatch>,
) -> Result<Batch<TableRow>> {
    let mut values = Vec::with_capacity(input.values.len());
    for rows in Selection::runs(&input.values) {
        values.extend(convert(&rows)?.into_rows());
    }
    Ok(Batch {
        values,
        columns: input.columns,
    })
}

/// Returns a row in the form in which a step may keep it in state. That form depends on `revision`,
/// the version of the rules for stored values that the job first started with.
fn stored_row(row: &TableRow, revision: &StateRevision) -> Row {
    let row = row.batch().row(row.index());
    if is_first_revision(revision) {
        row.map_values(Value::to_first_revision)
    } else {
        row
    }
}

/// Returns the [`stored_row`] for a built-in step that passes the row on without reading its
/// fields. Its [verbatim](crate::verbatim) values are not decoded.
pub(crate) fn carried_row(row: &TableRow, revision: &StateRevision) -> Row {
    if is_first_revision(revision) {
        stored_row(row, revision)
    } else {
        row.batch().verbatim_row(row.index())
    }
}

/// Converts rows that are paired with the keys of their `combine` to a table.
fn from_keyed(keyed: PCollection<(Value, Row)>) -> PCollection<TableRow> {
    keyed.map_batches("to_table", Mapping::Values, |Batch { values, columns }| {
        let (keys, rows): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        let batch = RowBatch {
            keys: Some(Column::Values(keys.into())),
            ..RowBatch::from_rows(rows)
        };
        Ok(Batch {
            values: batch.into_rows().collect(),
            columns,
        })
    })
}

/// Converts rows that have no key to a table.
pub(crate) fn to_table(rows: PCollection<Row>) -> PCollection<TableRow> {
    rows.map_batches("to_table", Mapping::Any, |Batch { values, columns }| {
        Ok(Batch {
            values: RowBatch::from_rows(values).into_rows().collect(),
            columns,
        })
    })
}

/// The effect that steps have had on the windows of rows since the rows were last grouped.
///
/// The order of the variants matters: a `flatten` takes the greatest status of its inputs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WindowStatus {
    /// Each row is in one window.
    Normal,
    /// A join has moved windowed rows to the global window, as every kind of join does except the
    /// one that matches rows by window, and no `window` step has followed.
    RemovedByJoin,
    /// Each row has a copy in each of several sliding windows.
    Overlapping,
}

/// Wraps a collection whose rows may have any fields.
impl From<PCollection<Row>> for Rows {
    fn from(rows: PCollection<Row>) -> Self {
        Self::new(to_table(rows), RowSchema::default())
    }
}

impl Rows {
    /// Wraps a collection whose rows have no grouping key.
    pub(crate) fn new(table: PCollection<TableRow>, schema: RowSchema) -> Self {
        Self {
            table,
            key_names: Vec::new(),
            schema,
            window_status: WindowStatus::Normal,
            window_zone: None,
            plain_input: None,
            needs_one_spelling: Arc::default(),
        }
    }

    /// Adds a step that replaces each run of rows with the `RowBatch` that `convert` gives, which
    /// must have as many rows as the run, and the same keys.
    pub(crate) fn map_columns(
        self,
        name: &str,
        convert: impl Fn(&Selection<'_>) -> Result<RowBatch> + Send + Sync + 'static,
    ) -> Self {
        Self {
            table: self.table.map_batches(name, Mapping::Values, move |input| {
                map_runs(input, &convert)
            }),
            ..self
        }
    }

    /// Applies transforms to the result of [`Self::into_keyed`]. Those transforms may keep the rows
    /// in state.
    pub(crate) fn map_keyed(
        self,
        apply: impl FnOnce(PCollection<(Value, Row)>) -> PCollection<(Value, Row)>,
    ) -> Self {
        let Self {
            table,
            key_names,
            schema,
            window_status,
            window_zone,
            ..
        } = self;
        let keyed = Self::new(table, RowSchema::default()).keyed_by(carried_row);
        Self {
            table: from_keyed(apply(keyed)),
            key_names,
            schema,
            window_status,
            window_zone,
            plain_input: None,
            needs_one_spelling: Arc::default(),
        }
    }

    /// Returns the rows as upserts, by the key and window of their `combine`.
    #[cfg(any(feature = "kafka", feature = "postgres"))]
    pub(crate) fn into_upserts(self) -> PCollection<Upsert<Value, Row>> {
        // This holds if a window can fire several panes that do not retract each other.
        if self.table.info().has_unretracted_panes() {
            self.needs_one_spelling
                .store(true, std::sync::atomic::Ordering::Relaxed);
        }
        self.into_keyed().upserts()
    }

    /// Returns each row with the key of the `combine` that produced it, or with null.
    pub(crate) fn into_keyed(self) -> PCollection<(Value, Row)> {
        self.keyed_by(stored_row)
    }

    fn keyed_by(self, to_row: fn(&TableRow, &StateRevision) -> Row) -> PCollection<(Value, Row)> {
        let revision = self.table.pipeline().state_revision();
        self.table
            .map_batches("to_rows", Mapping::Values, move |input| {
                let pair = |row: &TableRow| (row.batch().key(row.index()), to_row(row, &revision));
                Ok(Batch {
                    values: input.values.iter().map(pair).collect(),
                    columns: input.columns,
                })
            })
    }

    /// Fails if a join has removed the rows' windows. A step that groups by window calls this.
    pub(crate) fn check_has_windows(&self) -> Result<()> {
        if self.window_status == WindowStatus::RemovedByJoin {
            let cause = "a `join` above has taken this step's rows out of their windows";
            let help = "put the `window` below the `join`, or for a total over all time put \
                        `window: global` there";
            return Err(invalid_job(cause).help(help));
        }
        Ok(())
    }

    /// Returns whether the rows are in the global window.
    pub(crate) fn is_in_global_window(&self) -> bool {
        self.table.info().strategy.window.is_global()
    }

    /// Applies `change` to each row. `added` names the fields that `change` adds, so that later
    /// steps may read those fields.
    pub fn try_map<'a, E: Into<BoxError>>(
        mut self,
        added: impl IntoIterator<Item = &'a str>,
        change: impl Fn(Row) -> Result<Row, E> + Send + Sync + 'static,
    ) -> Self {
        for name in added {
            self.schema.add(name, RowSchema::default());
        }
        self.map_columns("try_map", move |rows| {
            let mut changed = Vec::with_capacity(rows.len());
            for row in 0..rows.len() {
                changed.push(change(rows.row(row).to_row()).map_err(Into::into)?);
            }
            Ok(RowBatch {
                keys: rows.without_fields().keys,
                ..RowBatch::from_rows(changed)
            })
        })
    }

    /// Returns the rows as an ordinary collection, to which any transform can be applied.
    pub fn into_collection(self) -> PCollection<Row> {
        let revision = self.table.pipeline().state_revision();
        self.table.map(move |row| stored_row(&row, &revision))
    }

    /// Returns the rows as maps from field names to values, for a sink that serializes its elements
    /// with serde.
    pub fn into_records(self, decimals: Decimals) -> PCollection<Record> {
        // The formats that take decimals as text (CSV and SQL) need the same columns in each row.
        // The padding gives a row that a join left unmatched a null for each of the other side's
        // fields. A null field that the input declares as a struct is not padded, since the sink
        // may write the whole struct to one column.
        let padding = if decimals == Decimals::Text {
            self.schema.without_struct_fields().null_padding()
        } else {
            NullPadding::default()
        };
        self.table.map(move |row| {
            let mut row = row.batch().row(row.index());
            padding.apply(&mut row);
            Record { row, decimals }
        })
    }
}
