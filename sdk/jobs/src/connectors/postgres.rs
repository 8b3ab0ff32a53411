//! PostgreSQL.

use panewise::Result;
use panewise::io::postgres::{PostgresChanges, PostgresQuery, PostgresSink};
use panewise::prelude::*;
use serde::Deserialize;

use crate::context::Context;
use crate::reading::Input;
use crate::record::{Decimals, Record, TableRow};
use crate::rows::Rows;
use crate::steps::{Reader, Writer};

#[derive(Deserialize)]
struct Query {
    url: String,
    query: String,
}

#[typetag::deserialize(name = "postgres")]
impl Reader for Query {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        input.read(PostgresQuery::<Record>::new(&self.url, &self.query))
    }
}

#[derive(Deserialize)]
struct Changes {
    url: String,
    table: String,
    slot: Option<String>,
}

#[typetag::deserialize(name = "postgres_changes")]
impl Reader for Changes {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let mut changes = PostgresChanges::<Record>::new(&self.url, &self.table);
        if let Some(slot) = &self.slot {
            changes = changes.slot(slot);
        }
        if let Some(fields) = input.only_wanted() {
            changes = changes.columns(fields);
        }
        input.read(changes)
    }
}

#[derive(Deserialize)]
struct Table {
    url: String,
    table: String,
    #[serde(default)]
    upserts: bool,
    id: Option<String>,
}

#[typetag::deserialize(name = "postgres")]
impl Writer for Table {
    fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
        let Self { url, table, id, .. } = self;
        if self.upserts {
            let names = rows.key;
            let upserts = rows.keyed.upserts().map(
                move |Upsert {
                          key,
                          window,
                          value,
                          delete,
                      }| Upsert {
                    key: TableRow(value.key(&names, &key)),
                    value: TableRow(value.apart_from(&names)),
                    window,
                    delete,
                },
            );
            upserts.write(
                id.iter()
                    .fold(PostgresSink::upserts(url, table), PostgresSink::id),
            );
        } else {
            rows.into_records(Decimals::Text)
                .map(|record| TableRow(record.row))
                .write(
                    id.iter()
                        .fold(PostgresSink::new(url, table), PostgresSink::id),
                );
        }
        Ok(())
    }
}
