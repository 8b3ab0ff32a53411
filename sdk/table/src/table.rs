//! The table, and the transforms that work on its columns.
//!
//! A `Batch` is the SDK's bundle of elements. Its `columns` are not the table's columns: they hold
//! the elements' event times, windows and panes. `gather` collects a `Batch`'s rows into one Arrow
//! `RecordBatch`. A `Mapping` tells validation and planning what a step may change: `Filter`
//! promises that the step at most removes elements, and `Any` allows any result that depends on the
//! element alone.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType,
    TimestampSecondType,
};
use arrow_array::{Array, BooleanArray, RecordBatch};
use arrow_schema::{DataType, SchemaRef, TimeUnit};
use panewise_sdk::batch::{Batch, Mapping, RowRef};
use panewise_sdk::sink::{Sink, Written};
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Window;
use panewise_sdk::{BoxError, Error, PCollection, Result};

use crate::rows::{TableRow, gather, nullable, with_schema};

/// A collection of rows that have an Arrow schema.
///
/// Each row is an ordinary element, with its own event time, window, pane and retraction flag. The
/// functions that `filter` and `project` take are given many rows at once, as a *batch* (an Arrow
/// `RecordBatch`). How rows are divided into batches varies, so such a function's result for a row
/// must depend only on that row.
#[derive(Clone)]
#[must_use = "a table that nothing reads fails validation"]
pub struct Table {
    pub(crate) rows: PCollection<TableRow>,
    /// The schema of every batch that the rows refer to.
    pub(crate) schema: SchemaRef,
}

impl Table {
    /// Returns the names and types of the columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Returns the rows as an ordinary `PCollection`.
    pub fn into_rows(self) -> PCollection<TableRow> {
        self.rows
    }

    /// Names the step that produced this table, as [`PCollection::named`] does.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self {
            rows: self.rows.named(name),
            ..self
        }
    }

    /// Assigns windows, as [`PCollection::window_into`] does.
    #[track_caller]
    pub fn window_into(self, window: Window) -> Self {
        Self {
            rows: self.rows.window_into(window),
            ..self
        }
    }

    /// Takes each row's event time from a timestamp column, as [`PCollection::with_timestamps`]
    /// does. A timestamp without a zone is taken as UTC, and a null fails the job.
    #[track_caller]
    pub fn with_timestamps(self, column: &str) -> Result<Self> {
        let found = self.schema.column_with_name(column);
        let Some((index, &DataType::Timestamp(unit, _))) =
            found.map(|(index, field)| (index, field.data_type()))
        else {
            let cause = format!("the table has no timestamp column `{column}`");
            return Err(Error::refused("invalid", cause)
                .help(format_args!("its columns are {}", describe(&self.schema))));
        };
        let name = column.to_owned();
        let check = move |batch: Batch<TableRow>| {
            let is_null = |row: &TableRow| row.batch().column(index).is_null(row.index());
            if batch.values.iter().any(is_null) {
                return Err(
                    Error::failed(format_args!("the event time `{name}` is null"))
                        .help("remove such rows with `filter` first"),
                );
            }
            Ok(batch)
        };
        let rows = self
            .rows
            .map_batches("check_timestamps", Mapping::Filter, check)
            .with_timestamps(move |row| time_at(row.batch().column(index), unit, row.index()));
        Ok(Self { rows, ..self })
    }

    /// Keeps the rows for which a function gives true. The function returns one value for each row
    /// of a batch, and a null counts as false.
    #[track_caller]
    pub fn filter(
        self,
        keep: impl Fn(&RecordBatch) -> Result<BooleanArray, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let schema = Arc::clone(&self.schema);
        let filter = move |mut batch: Batch<TableRow>| {
            if batch.values.is_empty() {
                return Ok(batch);
            }
            let mask = keep(&gather(&batch.values, &schema)?)?;
            check_length(mask.len(), batch.values.len())?;
            let passes = match mask.nulls() {
                Some(nulls) => mask.values() & nulls.inner(),
                None => mask.values().clone(),
            };
            let kept: Vec<u32> = passes.set_indices_u32().collect();
            let mut passes = passes.iter();
            batch.values.retain(|_| passes.next() == Some(true));
            batch.columns = batch.columns.select(&kept);
            Ok(batch)
        };
        Self {
            rows: self.rows.map_batches("filter", Mapping::Filter, filter),
            ..self
        }
    }

    /// Replaces each batch with a batch of as many rows, which may have other columns.
    ///
    /// `project` calls the function immediately, before the job runs, with a batch without rows, to
    /// learn the new schema. Every later result must have the same names and types. All the new
    /// columns may hold nulls.
    #[track_caller]
    pub fn project(
        self,
        function: impl Fn(&RecordBatch) -> Result<RecordBatch, BoxError> + Send + Sync + 'static,
    ) -> Result<Self> {
        let input = self.schema;
        let empty = function(&RecordBatch::new_empty(Arc::clone(&input))).map_err(|error| {
            let error = Error::from(error).into_refusal("invalid");
            error.context("`project` cannot learn its schema from a batch without rows")
        })?;
        let schema = nullable(empty.schema_ref());
        let output = Arc::clone(&schema);
        let project = move |Batch { values, columns }: Batch<TableRow>| {
            if values.is_empty() {
                return Ok(Batch { values, columns });
            }
            let result = function(&gather(&values, &input)?)?;
            check_length(result.num_rows(), values.len())?;
            let Some(result) = with_schema(&result, &output) else {
                let cause = format!(
                    "its function has returned the columns {}, but at first {}",
                    describe(result.schema_ref()),
                    describe(&output)
                );
                return Err(Error::failed(cause).help("return the same columns for every batch"));
            };
            let values = RowRef::all_of(result, values.len()).collect();
            Ok(Batch { values, columns })
        };
        let rows = self.rows.map_batches("project", Mapping::Any, project);
        Ok(Self { rows, schema })
    }

    /// Writes the rows to a sink, such as the one that [`parquet_sink`](Self::parquet_sink)
    /// returns.
    #[track_caller]
    pub fn write(self, sink: impl Sink<TableRow>) -> Written {
        self.rows.write(sink)
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Table({})", describe(&self.schema))
    }
}

/// Lists the names and types of columns, for messages.
fn describe(schema: &SchemaRef) -> String {
    let fields = schema.fields().iter();
    let columns = fields.map(|field| format!("`{}` {}", field.name(), field.data_type()));
    columns.collect::<Vec<_>>().join(", ")
}

fn check_length(returned: usize, given: usize) -> Result<()> {
    if returned == given {
        return Ok(());
    }
    let cause = format!("its function has returned {returned} rows for a batch of {given}");
    Err(Error::failed(cause).help("return one result for each row"))
}

fn time_at(column: &dyn Array, unit: TimeUnit, row: usize) -> Timestamp {
    match unit {
        TimeUnit::Second => {
            Timestamp::from_secs(column.as_primitive::<TimestampSecondType>().value(row))
        }
        TimeUnit::Millisecond => {
            Timestamp::from_millis(column.as_primitive::<TimestampMillisecondType>().value(row))
        }
        TimeUnit::Microsecond => {
            Timestamp::from_micros(column.as_primitive::<TimestampMicrosecondType>().value(row))
        }
        TimeUnit::Nanosecond => {
            let nanos = column.as_primitive::<TimestampNanosecondType>().value(row);
            Timestamp::from_micros(nanos.div_euclid(1000))
        }
    }
}
