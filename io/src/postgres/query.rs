//! The rows of a query.

use std::marker::PhantomData;
use std::pin::pin;

use futures::StreamExt;
use panewise_sdk::source::{Reader, Source, SourceInfo, SplitRequest};
use panewise_sdk::{Element, Result};
use serde::de::DeserializeOwned;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::cells::decode;
use super::connection::{POSTGRES, connect, explain};
use crate::fields::Wanted;
use crate::service::fed::{self, Feeder, Item};
use crate::service::{Address, Url, block_on};

/// The rows of one query, which may only read, as a bounded input.
///
/// A struct's fields are found by name, and a tuple's by position. The query sees one snapshot and cannot be taken up in
/// the middle, so a checkpoint waits for its end.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # use panewise::io::postgres::PostgresQuery;
/// # let pipeline = Pipeline::new();
/// let query = PostgresQuery::<(String, i64)>::new("postgres://app@localhost/shop", "SELECT shop, cents FROM sales");
/// pipeline.read(query).sum_per_key().write(Csv::stdout());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct PostgresQuery<T> {
    url: Url,
    sql: String,
    rows: PhantomData<fn() -> T>,
}

impl<T> PostgresQuery<T> {
    /// The rows that `sql` gives.
    pub fn new(url: impl Into<String>, sql: impl Into<String>) -> Self {
        Self {
            url: Url::new(url, &POSTGRES),
            sql: sql.into(),
            rows: PhantomData,
        }
    }
}

/// Feeds each row of a query, as `wrap` makes it an element.
pub(super) async fn feed_rows<R: DeserializeOwned, T, S>(
    (client, address): (&Client, &Address),
    (input, sql): (&str, &str),
    feeder: &mut Feeder<T, S>,
    wrap: fn(R) -> T,
) -> Result<()> {
    let fault = |error| explain(address, error);
    let statement = feeder
        .wait(false, client.prepare(sql))
        .await?
        .map_err(fault)?;
    let columns = Vec::from_iter(
        statement
            .columns()
            .iter()
            .map(|column| (column.name().into(), column.type_().clone())),
    );
    let names = Vec::from_iter(statement.columns().iter().map(|column| column.name()));
    Wanted::by::<R>()
        .check_spelling(&names)
        .map_err(|error| error.context(input))?;
    let mut rows = pin!(client.simple_query_raw(sql).await.map_err(fault)?);
    while let Some(message) = feeder.wait(false, rows.next()).await? {
        if let SimpleQueryMessage::Row(row) = message.map_err(fault)? {
            let values = (0..row.len())
                .map(|column| row.try_get(column))
                .collect::<Result<Vec<_>, _>>()
                .map_err(fault)?;
            feeder.push(
                decode(input, &columns, &values)?
                    .map_or_else(Item::Reject, |row| Item::Record(wrap(row))),
            );
        }
    }
    Ok(())
}

impl<T: Element + DeserializeOwned> Source for PostgresQuery<T> {
    type Item = T;
    /// Whether it has been read.
    type Split = bool;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::bounded();
        info.address = Some(format!(
            "{} {:08x}",
            self.url.names(),
            crc32fast::hash(self.sql.as_bytes())
        ));
        info
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        let address = self.url.parse()?;
        let statement = block_on(async || {
            connect(&address)
                .await?
                .prepare(&self.sql)
                .await
                .map_err(|error| explain(&address, error))
        })?;
        Ok(Some(
            statement
                .columns()
                .iter()
                .map(|column| column.name().into())
                .collect(),
        ))
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<bool>> {
        self.fields().map(|_| vec![false])
    }

    fn open(&self, is_read: bool) -> Result<Box<dyn Reader<T, bool>>> {
        let (address, sql) = (self.url.parse()?, self.sql.clone());
        fed::reader(is_read, false, async move |feeder| {
            if !is_read {
                let client = connect(&address).await?;
                client
                    .batch_execute("BEGIN READ ONLY")
                    .await
                    .map_err(|error| explain(&address, error))?;
                feed_rows(
                    (&client, &address),
                    ("a row of the query", &sql),
                    feeder,
                    |row| row,
                )
                .await?;
                feeder.push(Item::Place(true));
            }
            Ok(())
        })
    }
}
