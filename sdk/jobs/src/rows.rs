//! The collection that passes from one step of a job file to the next.
//!
//! `combine`, `join`, `flatten`, `window` and `write` are steps of a job file. A `combine` groups
//! rows by key and window, and aggregates each group.

use panewise::prelude::*;
use panewise::{BoxError, Result};

use crate::errors::invalid_job;
use crate::record::{Decimals, Record};
use crate::row_schema::{NullPadding, RowSchema};
use crate::value::Value;
use crate::value::row::Row;

/// A collection of rows, together with what is known about their fields before the job runs.
#[derive(Clone)]
pub struct Rows {
    /// Each row, paired with the key of the `combine` that produced it, so that a `write` can turn
    /// the row into an upsert. The key is null if the row is not the result of a `combine`.
    pub(crate) keyed: PCollection<(Value, Row)>,
    /// The names of the key's parts, which are the `by` fields of the `combine`.
    pub(crate) key_names: Vec<String>,
    pub(crate) schema: RowSchema,
    pub(crate) window_status: WindowStatus,
}

/// The effect that steps have had on the windows of rows since the rows were last grouped.
///
/// The order of the variants matters: a `flatten` takes the greatest status of its inputs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WindowStatus {
    /// Each row is in one window.
    Normal,
    /// A join has moved windowed rows to the global window, as every rule but `by_window` does, and
    /// no `window` step has followed.
    RemovedByJoin,
    /// Each row has a copy in each of several sliding windows.
    Overlapping,
}

/// Wraps a collection whose rows may have any fields.
impl From<PCollection<Row>> for Rows {
    fn from(rows: PCollection<Row>) -> Self {
        Self::new(rows, RowSchema::default())
    }
}

impl Rows {
    /// Wraps a collection whose rows have no grouping key.
    pub(crate) fn new(rows: PCollection<Row>, schema: RowSchema) -> Self {
        Self {
            keyed: rows.key_by(|_| Value::Null),
            key_names: Vec::new(),
            schema,
            window_status: WindowStatus::Normal,
        }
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
        self.keyed.info().strategy.window.is_global()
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
        Self {
            keyed: self.keyed.try_map_values(change),
            ..self
        }
    }

    /// Returns the rows as an ordinary collection, to which any transform can be applied.
    pub fn into_collection(self) -> PCollection<Row> {
        self.keyed.values()
    }

    /// Returns the rows as plain maps, for a sink that serializes its elements with serde.
    pub fn into_records(self, decimals: Decimals) -> PCollection<Record> {
        // The formats that take decimals as text (CSV and SQL) need the same columns in each row.
        // The padding gives a row that a join left unmatched a null for each of the other side's
        // fields.
        let padding = if decimals == Decimals::Text {
            self.schema.null_padding()
        } else {
            NullPadding::default()
        };
        self.keyed.map(move |(_, mut row)| {
            padding.apply(&mut row);
            Record { row, decimals }
        })
    }
}
