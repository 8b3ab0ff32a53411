//! The source that reads the rows of an SQL query.
//!
//! The `Feeder` carries rows and rejects (dead letters) from the async code here to the source's
//! reader. `Feeder::wait` awaits a future, and fails if the reader is closed first. Its `bool`
//! argument says whether having to wait means that the source has caught up with its input.

use std::marker::PhantomData;
use std::pin::pin;

use futures::StreamExt;
use panewise_sdk::source::{Reader, Source, SourceInfo, SplitRequest};
use panewise_sdk::{Element, Result};
use serde::de::DeserializeOwned;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::connection::{POSTGRES, connect, sql_error};
use super::decode::{RowColumn, decode_row};
use crate::fields::RequestedFields;
use crate::service::async_reader::{self, Feeder, Item};
use crate::service::{Address, Url, block_on};

/// A bounded source of the rows of one read-only query.
///
/// A struct's fields are matched to columns by name, and a tuple's by position. The query sees one
/// snapshot of the database and cannot be resumed midway, so a checkpoint waits for it to end.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # use panewise::io::postgres::PostgresQuery;
/// # let pipeline = Pipeline::new();
/// let url = "postgres://app@localhost/shop";
/// let query = PostgresQuery::<(String, i64)>::new(url, "SELECT shop, cents FROM sales");
/// pipeline.read(query).sum_per_key().write(Csv::stdout());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct PostgresQuery<T> {
    url: Url,
    sql: String,
    row_type: PhantomData<fn() -> T>,
}

impl<T> PostgresQuery<T> {
    /// Creates a source of the rows that `sql` returns.
    pub fn new(url: impl Into<String>, sql: impl Into<String>) -> Self {
        Self {
            url: Url::new(url, &POSTGRES),
            sql: sql.into(),
            row_type: PhantomData,
        }
    }
}

/// Runs a query, decodes each row as an `R`, and pushes the element that `to_element` makes of it.
/// `input` describes the rows in errors and rejects.
pub(super) async fn feed_rows<R: DeserializeOwned, T, S>(
    client: &Client,
    address: &Address,
    sql: &str,
    input: &str,
    feeder: &mut Feeder<T, S>,
    to_element: fn(R) -> T,
) -> Result<()> {
    let to_error = |error| sql_error(address, error);
    let statement = feeder
        .wait(false, client.prepare(sql))
        .await?
        .map_err(to_error)?;
    let columns: Vec<_> = statement
        .columns()
        .iter()
        .map(|column| RowColumn {
            name: column.name().into(),
            sql_type: column.type_().clone(),
        })
        .collect();
    let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
    // This fails if a field of `R` has no column, and an unread column has nearly the same name.
    RequestedFields::by::<R>()
        .check_spelling(&names)
        .map_err(|error| error.context(input))?;
    let mut messages = pin!(client.simple_query_raw(sql).await.map_err(to_error)?);
    while let Some(message) = feeder.wait(false, messages.next()).await? {
        let SimpleQueryMessage::Row(row) = message.map_err(to_error)? else {
            continue;
        };
        let values = (0..row.len())
            .map(|column| row.try_get(column))
            .collect::<Result<Vec<_>, _>>()
            .map_err(to_error)?;
        match decode_row(input, &columns, &values)? {
            Ok(row) => feeder.push(Item::Record(to_element(row))),
            Err(reject) => feeder.push(Item::Reject(reject)),
        }
    }
    Ok(())
}

impl<T: Element + DeserializeOwned> Source for PostgresQuery<T> {
    type Item = T;
    /// The position of the source's only reader: whether the query has been read to its end.
    type Split = bool;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::bounded();
        let query_hash = crc32fast::hash(self.sql.as_bytes());
        // `address` is the database and a hash of the query. It must not change if a finished job
        // is run again on its checkpoints.
        info.address = Some(format!("{} {query_hash:08x}", self.url.resource_name()));
        info
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        let address = self.url.parse()?;
        let statement = block_on(async || {
            let client = connect(&address).await?;
            client
                .prepare(&self.sql)
                .await
                .map_err(|error| sql_error(&address, error))
        })?;
        let names = statement
            .columns()
            .iter()
            .map(|column| column.name().into());
        Ok(Some(names.collect()))
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<bool>> {
        // Preparing the query reports a mistake in it before the job starts.
        self.fields()?;
        Ok(vec![false])
    }

    fn open(&self, is_finished: bool) -> Result<Box<dyn Reader<T, bool>>> {
        let address = self.url.parse()?;
        let sql = self.sql.clone();
        // `spawn` runs the closure on its own thread. The second argument, `cannot_replay`, is
        // false, because the query can be run again.
        async_reader::spawn(is_finished, false, async move |feeder| {
            if is_finished {
                return Ok(());
            }
            let client = connect(&address).await?;
            client
                .batch_execute("BEGIN READ ONLY")
                .await
                .map_err(|error| sql_error(&address, error))?;
            feed_rows(
                &client,
                &address,
                &sql,
                "a row of the query",
                feeder,
                |row| row,
            )
            .await?;
            feeder.push(Item::Position(true));
            Ok(())
        })
    }
}
