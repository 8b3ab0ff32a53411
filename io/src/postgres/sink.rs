//! The sink that writes to a PostgreSQL table.
//!
//! The sink encodes elements into *blocks* of rows. The `Outbox` stores the blocks in checkpoints,
//! and has them written once the checkpoint is durable. *Rejects* are the records that are set
//! aside as dead letters. An *attempt* is one run of the job, from a start or a restore until it
//! ends or fails.

use std::fmt;
use std::sync::Mutex;

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::sink::{Sink, SinkInfo, Writer};
use panewise_sdk::transforms::Upsert;
use panewise_sdk::{Element, Result};
use serde::Serialize;

use super::connection::POSTGRES;
use super::copy::RowEncoder;
use super::destination::{TableDestination, commits_repeatedly};
use crate::rejects::Rejects;
use crate::service::Url;
use crate::service::outbox::{BlockBuffer, Outbox, impl_publish_by_outbox};

/// The function that encodes one element: [`RowEncoder::append`] or [`RowEncoder::upsert`].
type EncodeFn<T> = fn(&mut RowEncoder, &T, &mut BlockBuffer, &mut Rejects) -> Result<()>;

/// A sink that writes to an existing table, exactly once.
///
/// Each checkpoint's rows appear in one transaction, together with an entry in the table
/// `panewise_commits`, which the sink creates. Without checkpoints, all rows appear when the job
/// has succeeded.
///
/// A struct's fields go to the columns of the same names. The fields of a nested struct go to
/// columns named `outer_inner`, unless `outer` is a JSON, array or `bytea` column. Values without
/// names, such as those of a tuple, fill the remaining columns in order.
#[must_use = "pass it to `write`"]
pub struct PostgresSink<T> {
    outbox: Outbox<TableDestination>,
    encode: EncodeFn<T>,
}

impl<T> PostgresSink<T> {
    fn with_encoding(url: impl Into<String>, table_name: String, encode: EncodeFn<T>) -> Self {
        let destination = TableDestination {
            url: Url::new(url, &POSTGRES),
            table_name: table_name.clone(),
            table: Mutex::default(),
        };
        Self {
            outbox: Outbox::new(destination, table_name),
            encode,
        }
    }

    /// Creates a sink that appends a row for each element.
    pub fn new(url: impl Into<String>, table: impl Into<String>) -> Self
    where
        T: Serialize,
    {
        Self::with_encoding(url, table.into(), RowEncoder::append)
    }

    /// Sets the sink's id, which names the entry in `panewise_commits` that records how much output
    /// has been written. The default is the name of the sink's table. Jobs that write to the same
    /// table need different ids.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.outbox.id = id.into();
        self
    }
}

impl<K: Serialize, V: Serialize> PostgresSink<Upsert<K, V>> {
    /// Creates a sink that keeps one row for each key and window. Each element is an `Upsert`,
    /// which sets or deletes such a row.
    ///
    /// A row consists of the key's columns, `window_start` and `window_end` if the table has them,
    /// and the value's columns. The columns of the key and the window need a unique index.
    pub fn upserts(url: impl Into<String>, table: impl Into<String>) -> Self {
        Self::with_encoding(url, table.into(), RowEncoder::upsert)
    }
}

// This implements `Publish`, the SDK's trait for committing output, by calling the outbox.
impl_publish_by_outbox!(PostgresSink);

impl<T: Element> Sink<T> for PostgresSink<T> {
    fn info(&self) -> SinkInfo {
        let TableDestination {
            url, table_name, ..
        } = &self.outbox.destination;
        self.outbox.info(
            "PostgreSQL",
            format!("{} {table_name}", url.resource_name()),
        )
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let table = self.outbox.destination.table()?;
        // `commits_repeatedly` says whether the job's rows are spread over several transactions.
        let mut encoder = RowEncoder::new(table, commits_repeatedly(attempt));
        let encode = self.encode;
        let encode_batch =
            move |batch: Batch<T>, buffer: &mut BlockBuffer, rejects: &mut Rejects| {
                for element in &batch.values {
                    encode(&mut encoder, element, buffer, rejects)?;
                }
                Ok(())
            };
        self.outbox.writer(attempt, encode_batch)
    }
}

impl<T> fmt::Debug for PostgresSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TableDestination {
            url, table_name, ..
        } = &self.outbox.destination;
        f.debug_struct("PostgresSink")
            .field("url", url)
            .field("table", table_name)
            .finish_non_exhaustive()
    }
}
