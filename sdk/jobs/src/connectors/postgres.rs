//! The PostgreSQL connectors of a job file (a pipeline written in YAML). `type: postgres` reads a
//! query or writes a table, and `type: postgres_changes` reads a table by change data capture.
//!
//! `typetag` registers each `Reader` and `Writer` under the name that a `read` or `write` step
//! gives as its `type`.
//!
//! A `Record` is a row that serde reads or writes as a map. A `TypedRecord` is a row whose values
//! the sink converts to the types of the table's columns.

use panewise::Result;
use panewise::io::postgres::{PostgresChanges, PostgresQuery, PostgresSink};
use panewise::prelude::*;
use serde::Deserialize;

use crate::context::Context;
use crate::reading::Input;
use crate::record::{Decimals, Record, TypedRecord};
use crate::rows::Rows;
use crate::steps::{Reader, Writer};

/// The options for reading the result of a query.
#[derive(Deserialize)]
struct QueryInput {
    url: String,
    query: String,
}

#[typetag::deserialize(name = "postgres")]
impl Reader for QueryInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        input.read(PostgresQuery::<Record>::new(&self.url, &self.query))
    }
}

/// The options for reading the changes of a table.
#[derive(Deserialize)]
struct ChangesInput {
    url: String,
    table: String,
    /// The name of the replication slot and the publication. The default is `panewise_TABLE`.
    slot: Option<String>,
}

#[typetag::deserialize(name = "postgres_changes")]
impl Reader for ChangesInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let mut changes = PostgresChanges::<Record>::new(&self.url, &self.table);
        if let Some(slot) = &self.slot {
            changes = changes.slot(slot);
        }
        // If the job uses only some fields, the source reads only those columns. The table's other
        // columns can then be dropped or altered without failing the job.
        if let Some(fields) = input.only_wanted() {
            changes = changes.columns(fields);
        }
        input.read(changes)
    }
}

/// The options for writing to a table.
#[derive(Deserialize)]
struct TableOutput {
    url: String,
    table: String,
    /// Whether to write the results of a `combine` step (an aggregation by key and window) as
    /// upserts, with one row for each key and window.
    #[serde(default)]
    upserts: bool,
    /// The name under which the sink records its commits in the table `panewise_commits`. Jobs that
    /// write to one table need different names.
    id: Option<String>,
}

impl TableOutput {
    fn write_upserts(&self, rows: Rows) {
        // The names of the fields by which the `combine` grouped the rows. An upsert carries its
        // key and window separately, so those fields are removed from its value.
        let key_names = rows.key_names.clone();
        let upserts = rows.into_upserts().map(move |upsert| Upsert {
            key: TypedRecord(upsert.value.key_fields(&key_names, &upsert.key)),
            value: TypedRecord(upsert.value.without_key_and_window(&key_names)),
            window: upsert.window,
            delete: upsert.delete,
        });
        let mut sink = PostgresSink::upserts(&self.url, &self.table);
        if let Some(id) = &self.id {
            sink = sink.id(id);
        }
        upserts.write(sink);
    }

    fn write_inserts(&self, rows: Rows) {
        let table_rows = rows
            .into_records(Decimals::Text)
            .map(|record| TypedRecord(record.row));
        let mut sink = PostgresSink::new(&self.url, &self.table);
        if let Some(id) = &self.id {
            sink = sink.id(id);
        }
        table_rows.write(sink);
    }
}

#[typetag::deserialize(name = "postgres")]
impl Writer for TableOutput {
    fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
        if self.upserts {
            self.write_upserts(rows);
        } else {
            self.write_inserts(rows);
        }
        Ok(())
    }
}
