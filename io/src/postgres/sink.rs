//! A table as a sink.

use std::fmt;
use std::sync::Mutex;

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::sink::{Sink, SinkInfo, Writer};
use panewise_sdk::transforms::Upsert;
use panewise_sdk::{Element, Result};
use serde::Serialize;

use super::connection::POSTGRES;
use super::copy::Rows;
use super::link::{Database, commits_repeatedly};
use crate::rejects::Rejects;
use crate::service::Url;
use crate::service::outbox::{Outbox, Unsent, publish_by_outbox};

type Encode<T> = fn(&mut Rows, &T, &mut Unsent, &mut Rejects) -> Result<()>;

/// Writes to a table that exists, exactly once. Each checkpoint's rows appear in one transaction, with an entry in the table
/// `panewise_commits`, which it creates. Without checkpoints all rows appear when the job has succeeded.
///
/// A struct's fields go to the columns of their names, and a nested one's to `outer_inner`, unless its own name is that of a JSON,
/// array or `bytea` column. Values without names, such as a tuple's, fill the remaining columns in order.
#[must_use = "pass it to `write`"]
pub struct PostgresSink<T> {
    outbox: Outbox<Database>,
    encode: Encode<T>,
}

impl<T> PostgresSink<T> {
    fn with(url: impl Into<String>, name: String, encode: Encode<T>) -> Self {
        let database = Database {
            url: Url::new(url, &POSTGRES),
            name: name.clone(),
            table: Mutex::default(),
        };
        Self {
            outbox: Outbox::new(database, name),
            encode,
        }
    }

    /// Appends a row for each element.
    pub fn new(url: impl Into<String>, table: impl Into<String>) -> Self
    where
        T: Serialize,
    {
        Self::with(url, table.into(), Rows::append)
    }

    /// Names its entry in `panewise_commits`, in place of the table's name. Jobs that write to one table need different names.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.outbox.id = id.into();
        self
    }
}

impl<K: Serialize, V: Serialize> PostgresSink<Upsert<K, V>> {
    /// Keeps a row for each key and window: the key's columns, `window_start` and `window_end` if the table has them, and the value's
    /// columns. The key and the window need a unique index.
    pub fn upserts(url: impl Into<String>, table: impl Into<String>) -> Self {
        Self::with(url, table.into(), Rows::upsert)
    }
}

publish_by_outbox!(PostgresSink);

impl<T: Element> Sink<T> for PostgresSink<T> {
    fn info(&self) -> SinkInfo {
        let Database { url, name, .. } = &self.outbox.destination;
        self.outbox
            .info("PostgreSQL", format!("{} {name}", url.names()))
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let mut rows = Rows::new(
            self.outbox.destination.table()?,
            commits_repeatedly(attempt),
        );
        let encode = self.encode;
        self.outbox.writer(
            attempt,
            move |batch: Batch<T>, unsent: &mut Unsent, rejects: &mut Rejects| {
                batch
                    .values
                    .iter()
                    .try_for_each(|element| encode(&mut rows, element, unsent, rejects))
            },
        )
    }
}

impl<T> fmt::Debug for PostgresSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Database { url, name, .. } = &self.outbox.destination;
        f.debug_struct("PostgresSink")
            .field("url", url)
            .field("table", name)
            .finish_non_exhaustive()
    }
}
