//! The source that captures a table's changes. [`super::capture`] does the reading.
//!
//! A *split* is the part of the input that one reader reads. This source has a single split, a
//! `Progress`, which says how far the table has been read. "The snapshot" is the initial read of
//! the table's rows.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use panewise_sdk::source::{Position, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::transforms::Change;
use panewise_sdk::{Element, Result};
use pgwire_replication::Lsn;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::capture::{Capture, Progress};
use super::connection::{POSTGRES, connect};
use super::schema::{Projection, Selection};
use super::slot::Slot;
use super::table::Table;
use crate::fields::RequestedFields;
use crate::service::{Url, async_reader, block_on, lock};

/// An unbounded source that emits a table's rows as insertions, and then the table's changes in
/// commit order. Follow it with `apply_changes`, which turns each `Change` into an element, or into
/// a *retraction*, which cancels an earlier, equal element.
///
/// An update is a retraction followed by an insertion. The table needs `REPLICA IDENTITY FULL`, the
/// server needs `wal_level = logical`, and the user needs the right to replicate.
///
/// The source creates a publication and a replication slot. The slot makes the server keep its
/// write-ahead log for the job, so drop the slot when you retire the job. Without checkpoints, the
/// slot is temporary. The source's lag is measured in bytes of log.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct PostgresChanges<T> {
    url: Url,
    table: String,
    /// The name of the replication slot and of the publication.
    slot: String,
    /// The columns that the user has chosen with [`Self::columns`].
    columns: Option<Vec<String>>,
    /// Whether the job has checkpoints. `splits` sets this for `open`.
    is_durable: AtomicBool,
    /// Whether the job was resumed with `--allow-data-loss`. `resume` sets this for the next
    /// `open`.
    allows_data_loss: AtomicBool,
    /// The channel that tells the current reader its progress in the latest completed checkpoint.
    checkpointed: Mutex<Option<watch::Sender<Progress>>>,
    row_type: PhantomData<fn() -> T>,
}

impl<T> PostgresChanges<T> {
    /// Creates a source of the rows and changes of `table`.
    pub fn new(url: impl Into<String>, table: impl Into<String>) -> Self {
        let table = table.into();
        let identifier = table
            .to_lowercase()
            .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        Self {
            url: Url::new(url, &POSTGRES),
            table,
            slot: format!("panewise_{identifier:.45}"),
            columns: None,
            is_durable: false.into(),
            allows_data_loss: false.into(),
            checkpointed: Mutex::default(),
            row_type: PhantomData,
        }
    }

    /// Sets the name of the replication slot and of the publication, which is `panewise_TABLE` by
    /// default. Each job on a server needs its own name.
    pub fn slot(self, name: impl Into<String>) -> Self {
        Self {
            slot: name.into(),
            ..self
        }
    }

    /// Reads only these columns, so that the others may be dropped or altered. If the elements are
    /// structs, only the columns for their fields are read anyway.
    pub fn columns(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            columns: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Opens a connection, and calls `action` with a handle for the source's slot.
    fn with_slot<R: Send>(
        &self,
        action: impl AsyncFnOnce(Slot<'_>) -> Result<R> + Send,
    ) -> Result<R> {
        let address = self.url.parse()?;
        block_on(async || {
            let client = connect(&address).await?;
            action(Slot {
                client: &client,
                address: &address,
                name: &self.slot,
            })
            .await
        })
    }

    /// Returns the columns to read: those that the user has chosen, or else the fields of `T`.
    fn selection(&self) -> Selection
    where
        T: DeserializeOwned,
    {
        if let Some(columns) = &self.columns {
            return Selection::Named(columns.clone());
        }
        match RequestedFields::by::<T>() {
            RequestedFields::Fields(fields) => {
                Selection::Named(fields.iter().map(|&field| field.into()).collect())
            }
            // `T` is not a struct with a fixed list of fields.
            _ => Selection::All,
        }
    }
}

impl<T: Element + DeserializeOwned> Source for PostgresChanges<T> {
    type Item = Change<T>;
    type Split = Progress;

    fn info(&self) -> SourceInfo {
        // The reader reports no watermark. The user can add an estimated one with `watermark_lag`.
        let mut info = SourceInfo::unbounded(Watermark::None);
        // `target` is the name by which a checkpoint tells this source from the job's other
        // sources. `address` adds the database, and must not change if a finished job is run again
        // on its checkpoints.
        info.target = Some(self.table.clone());
        info.address = Some(format!("{} {}", self.url.resource_name(), self.table));
        info
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        let table = self.with_slot(async |slot| {
            Table::describe(slot.client, slot.address, &self.table).await
        })?;
        let names = table.columns.into_iter().map(|column| column.name);
        Ok(Some(names.collect()))
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Progress>> {
        self.is_durable.store(request.is_durable, SeqCst);
        // This fails if the table's changes cannot be captured.
        self.with_slot(async |slot| slot.check_table(&self.table).await)?;
        Ok(vec![Progress::New])
    }

    fn resume(&self, _: &mut Vec<Position<Progress>>, request: SplitRequest) -> Result<()> {
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        Ok(())
    }

    fn open(&self, progress: Progress) -> Result<Box<dyn Reader<Change<T>, Progress>>> {
        let (sender, checkpointed) = watch::channel(progress.clone());
        *lock(&self.checkpointed) = Some(sender);
        let address = self.url.parse()?;
        let table_name = self.table.clone();
        let publication_name = self.slot.clone();
        let is_durable = self.is_durable.load(SeqCst);
        // `--allow-data-loss` tells the reader to assume that no value has changed if the server
        // has rewritten the table to a new file, as `ALTER COLUMN … TYPE` does. That applies only
        // to the first reader after the job is resumed.
        let accepts_rewrites = self.allows_data_loss.swap(false, SeqCst);
        let selection = self.selection();
        let slot_name = if is_durable {
            self.slot.clone()
        } else {
            // A temporary slot gets a random suffix, so that it collides with no other slot.
            format!(
                "{}_{:08x}",
                self.slot,
                RandomState::new().hash_one(()) as u32
            )
        };
        // `spawn` runs the closure on its own thread, and `feeder` carries its rows to the reader.
        // The second argument, `cannot_replay`, is false, because the server can send changes
        // again. A job that is stopped therefore need not emit the changes that have been fetched
        // but not yet read.
        async_reader::spawn(progress.clone(), false, async move |feeder| {
            let client = connect(&address).await?;
            let slot = Slot {
                client: &client,
                address: &address,
                name: &publication_name,
            };
            let table = slot.check_table(&table_name).await?;
            let capture = Capture {
                address,
                client,
                table,
                slot_name,
                publication_name,
                is_durable,
                checkpointed,
                progress,
                selection,
                projection: Projection::default(),
                accepts_rewrites,
                reported_columns: Vec::new(),
                emitted_changes: 0,
                feeder,
            };
            capture.run().await
        })
    }

    /// Describes a read position for `panewise inspect`. `Progress::At` holds a position in the
    /// write-ahead log.
    fn summary(&self, progress: &Progress) -> Option<String> {
        let Progress::At(position, _) = progress else {
            return Some("before the snapshot".into());
        };
        Some(format!("slot {}, at {}", self.slot, Lsn(*position)))
    }

    /// Tells the reader its progress in a checkpoint that has just completed, so that the reader
    /// can let the server discard the log up to there.
    fn acknowledge(&self, positions: &[Progress]) -> Result<()> {
        if let Some(sender) = &*lock(&self.checkpointed)
            && let Some(progress) = positions.first()
        {
            sender.send_replace(progress.clone());
        }
        Ok(())
    }
}
