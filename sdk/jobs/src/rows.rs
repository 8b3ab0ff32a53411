//! What passes from one step of a job file to the next.

use panewise::prelude::*;
use panewise::{BoxError, Result};

use crate::mistake::mistake;
use crate::record::{Decimals, Record};
use crate::row::Row;
use crate::scope::{Padding, Scope};
use crate::value::Value;

/// A collection of rows, with what is known of their fields.
#[derive(Clone)]
pub struct Rows {
    /// Each row with the key of the grouping that it comes from, so that it can become an upsert.
    pub(crate) keyed: PCollection<(Value, Row)>,
    /// The names of that key's parts.
    pub(crate) key: Vec<String>,
    pub(crate) scope: Scope,
    pub(crate) windows: Windows,
}

/// What has happened to the windows of rows since they were last grouped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Windows {
    Plain,
    /// A join has taken the rows out of them, and no step has said since which they are in.
    Lost,
    /// Each row has a copy in each of several.
    Overlapping,
}

/// Rows that may have any fields.
impl From<PCollection<Row>> for Rows {
    fn from(rows: PCollection<Row>) -> Self {
        Self::new(rows, Scope::default())
    }
}

impl Rows {
    pub(crate) fn new(rows: PCollection<Row>, scope: Scope) -> Self {
        Self {
            keyed: rows.key_by(|_| Value::Null),
            key: Vec::new(),
            scope,
            windows: Windows::Plain,
        }
    }

    /// For a step that goes by their windows.
    pub(crate) fn check_window(&self) -> Result<()> {
        match self.windows {
            Windows::Lost => Err(mistake("a `join` above has taken its rows out of their windows").help(
                "put the `window` below the `join`, or for a total over all time put `window: global` there",
            )),
            _ => Ok(()),
        }
    }

    /// Changes each row. `added` names the fields that it gains, so that later steps may read them.
    pub fn try_map<'a, E: Into<BoxError>>(
        mut self,
        added: impl IntoIterator<Item = &'a str>,
        change: impl Fn(Row) -> Result<Row, E> + Send + Sync + 'static,
    ) -> Self {
        added
            .into_iter()
            .for_each(|name| self.scope.add(name, Scope::default()));
        Self {
            keyed: self.keyed.try_map_values(change),
            ..self
        }
    }

    /// The ordinary collection, for any other transform.
    pub fn into_collection(self) -> PCollection<Row> {
        self.keyed.values()
    }

    /// The rows as plain maps, for a sink that goes by serde.
    pub fn into_records(self, decimals: Decimals) -> PCollection<Record> {
        // The formats that take decimals as text have columns.
        let padding = if decimals == Decimals::Text {
            self.scope.padding()
        } else {
            Padding::default()
        };
        self.keyed.map(move |(_, mut row)| {
            padding.apply(&mut row);
            Record { row, decimals }
        })
    }
}
