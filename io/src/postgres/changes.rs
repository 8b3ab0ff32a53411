//! A table's changes as a source.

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
use super::shape::Selection;
use super::slot::Slot;
use super::table::Table;
use crate::fields::Wanted;
use crate::service::{Url, block_on, fed, lock};

/// A table's rows as insertions, and then its changes in the order of their commits. Follow it with `apply_changes`.
///
/// An update is a retraction and an insertion. The table needs `REPLICA IDENTITY FULL`, the server `wal_level = logical`, and the
/// user the right to replicate. It creates a publication and a slot, which makes the server keep its log for the job, so drop that
/// when you retire the job. Without checkpoints the slot is temporary. Its lag is in bytes of log.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct PostgresChanges<T> {
    url: Url,
    table: String,
    slot: String,
    columns: Option<Vec<String>>,
    is_durable: AtomicBool,
    allows_data_loss: AtomicBool,
    acknowledged: Mutex<Option<watch::Sender<Progress>>>,
    rows: PhantomData<fn() -> T>,
}

impl<T> PostgresChanges<T> {
    /// The rows and changes of `table`.
    pub fn new(url: impl Into<String>, table: impl Into<String>) -> Self {
        let table = table.into();
        let plain = table
            .to_lowercase()
            .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let (url, slot) = (Url::new(url, &POSTGRES), format!("panewise_{plain:.45}"));
        Self {
            url,
            table,
            slot,
            columns: None,
            allows_data_loss: false.into(),
            is_durable: false.into(),
            acknowledged: Mutex::default(),
            rows: PhantomData,
        }
    }

    /// Names the replication slot and the publication, in place of `panewise_TABLE`. Each job needs its own on a server.
    pub fn slot(self, name: impl Into<String>) -> Self {
        Self {
            slot: name.into(),
            ..self
        }
    }

    /// Reads only these columns, so that the others may be dropped or altered. A struct reads only its fields in any case.
    pub fn columns(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            columns: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    fn with_slot<R: Send>(&self, act: impl AsyncFnOnce(Slot<'_>) -> Result<R> + Send) -> Result<R> {
        let address = self.url.parse()?;
        block_on(async || {
            act(Slot {
                client: &connect(&address).await?,
                address: &address,
                name: &self.slot,
            })
            .await
        })
    }
}

impl<T: Element + DeserializeOwned> Source for PostgresChanges<T> {
    type Item = Change<T>;
    type Split = Progress;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.target = Some(self.table.clone());
        info.address = Some(format!("{} {}", self.url.names(), self.table));
        info
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        let table = self.with_slot(async |slot| {
            Table::describe(slot.client, slot.address, &self.table).await
        })?;
        Ok(Some(
            table
                .columns
                .into_iter()
                .map(|column| column.name)
                .collect(),
        ))
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Progress>> {
        self.is_durable.store(request.is_durable, SeqCst);
        self.with_slot(async |slot| slot.check(&self.table).await.map(drop))?;
        Ok(vec![Progress::New])
    }

    fn resume(&self, _: &mut Vec<Position<Progress>>, request: SplitRequest) -> Result<()> {
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        Ok(())
    }

    fn open(&self, progress: Progress) -> Result<Box<dyn Reader<Change<T>, Progress>>> {
        let (sender, acknowledged) = watch::channel(progress.clone());
        *lock(&self.acknowledged) = Some(sender);
        let (address, table, publication) =
            (self.url.parse()?, self.table.clone(), self.slot.clone());
        let is_durable = self.is_durable.load(SeqCst);
        let accepts_rewrites = self.allows_data_loss.swap(false, SeqCst);
        let selection = Selection(match Wanted::by::<T>() {
            Wanted::Fields(fields) if self.columns.is_none() => {
                Some(fields.iter().map(|&field| field.into()).collect())
            }
            _ => self.columns.clone(),
        });
        let once = if is_durable {
            String::new()
        } else {
            format!("_{:08x}", RandomState::new().hash_one(()) as u32)
        };
        fed::reader(progress.clone(), false, async move |feeder| {
            let client = connect(&address).await?;
            let table = Slot {
                client: &client,
                address: &address,
                name: &publication,
            }
            .check(&table)
            .await?;
            let slot = format!("{publication}{once}");
            let capture = Capture {
                address,
                client,
                table,
                slot,
                publication,
                is_durable,
                acknowledged,
                progress,
                selection,
                projection: Default::default(),
                accepts_rewrites,
                left_out: Vec::new(),
                given: 0,
                feeder,
            };
            capture.run().await
        })
    }

    fn summary(&self, progress: &Progress) -> Option<String> {
        let Progress::At(position, _) = progress else {
            return Some("before the snapshot".into());
        };
        Some(format!("slot {}, at {}", self.slot, Lsn(*position)))
    }

    fn acknowledge(&self, positions: &[Progress]) -> Result<()> {
        lock(&self.acknowledged)
            .iter()
            .zip(positions)
            .for_each(|(sender, progress)| _ = sender.send_replace(progress.clone()));
        Ok(())
    }
}
