//! Change data capture: emits a table's rows from a snapshot, and then the table's changes from
//! PostgreSQL's write-ahead log ("the log").
//!
//! The source's position is the end of a transaction in the log. To *confirm* a position is to tell
//! the server that the replication slot no longer needs the log before it. A job with checkpoints
//! confirms only a position that is in a completed checkpoint.
//!
//! A snapshot cannot be resumed after a crash, so no checkpoint is taken while it is read, and the
//! next run creates the slot again. That run may drop the old slot, because a checkpoint from
//! before the snapshot records that the slot's name belongs to this job (`Progress::Claimed`).
//!
//! The `Feeder` carries rows, positions and notices to the source's reader. `Feeder::wait` awaits a
//! future, and fails if the reader is closed first. Its `bool` argument says whether having to wait
//! means that the source has caught up with its input.
//!
//! "The snapshot" is PostgreSQL's view of the table at the slot's start, and not a checkpoint of
//! the job. A *rewrite* is the server's copying of a table to a new file, as by
//! `ALTER COLUMN … TYPE`, which can change values without logging the rows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::transforms::Change;
use panewise_sdk::{Error, ErrorKind, Result};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationConfig, ReplicationEvent as Event};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tokio_postgres::Client;

use super::catalog::Catalog;
use super::connection::{connect, quote, replication_config, replication_error, sql_error};
use super::decode::decode_row;
use super::pgoutput::{self, Message};
use super::query::feed_rows;
use super::schema::{Projection, Selection, SnapshotSchema, uncaptured_columns};
use super::slot::Slot;
use super::table::{Column, Table};
use crate::fields::RequestedFields;
use crate::service::async_reader::{Feeder, Item};
use crate::service::{Address, BackOff, permanent_error};

/// The interval at which the source confirms its position, checks the table and measures its lag.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// The number of requests for a reply, within one status interval, above which the source
/// disconnects. A server that is shutting down repeats that request until all changes are
/// confirmed, but the checkpoint that would confirm them may itself need that server.
const MAX_REPLY_REQUESTS: usize = 10;

/// The statement that turns a connection's timeouts off, so that a snapshot of any size can be
/// read. It goes through `pg_settings` because older servers lack some of these settings.
const DISABLE_TIMEOUTS: &str = "SELECT set_config(name, '0', false) FROM pg_settings \
    WHERE name IN ('statement_timeout', 'transaction_timeout', \
    'idle_in_transaction_session_timeout', 'idle_session_timeout')";

/// The position of change capture, which checkpoints store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(unreachable_pub)]
pub enum Progress {
    /// Nothing has been done yet.
    New,
    /// The slot's name belongs to this job, and no row has been emitted.
    Claimed,
    /// The snapshot has been emitted, and so has each transaction that ends at or before this
    /// position in the log.
    At(u64, Arc<SnapshotSchema>),
}

impl Progress {
    /// Returns the position in the log, or 0 before the snapshot has been emitted.
    fn log_position(&self) -> u64 {
        match self {
            Self::At(position, _) => *position,
            Self::New | Self::Claimed => 0,
        }
    }
}

/// The state of one reader of a table's changes.
pub(super) struct Capture<'a, T> {
    pub(super) address: Address,
    /// The SQL connection. The changes arrive through a separate replication connection.
    pub(super) client: Client,
    pub(super) table: Table,
    pub(super) slot_name: String,
    pub(super) publication_name: String,
    /// Whether the job has checkpoints. Without them, the slot is temporary.
    pub(super) is_durable: bool,
    /// The progress in the latest completed checkpoint.
    pub(super) checkpointed: watch::Receiver<Progress>,
    pub(super) progress: Progress,
    /// The columns that the job reads.
    pub(super) selection: Selection,
    /// The names and types of those columns, and their indexes in a row of the log.
    pub(super) projection: Projection,
    /// Whether the next check of PostgreSQL's system catalog assumes that no rewrite of the table
    /// has changed a value. `--allow-data-loss` sets this, and it applies to the first check only.
    pub(super) accepts_rewrites: bool,
    /// The columns that the user has already been told are not captured.
    pub(super) reported_columns: Vec<String>,
    /// The number of changes that have been emitted from the transaction after `progress`. A new
    /// connection sends those changes again, and they are then skipped.
    pub(super) emitted_changes: u64,
    pub(super) feeder: &'a mut Feeder<Change<T>, Progress>,
}

/// A replication slot that has just been created.
struct NewSlot {
    /// The replication connection, which keeps the snapshot alive.
    replication: ReplicationClient,
    /// The position in the log at which the slot's changes begin.
    start: Lsn,
    /// The name of the exported snapshot, which shows the database as it was at `start`.
    snapshot_name: String,
}

/// Returns a query for these columns of the table.
fn select_sql<'a>(table: &Table, columns: impl Iterator<Item = &'a Column>) -> String {
    let names: Vec<_> = columns.map(|column| quote(&column.name)).collect();
    format!("SELECT {} FROM ONLY {}", names.join(", "), table.name)
}

impl<T: DeserializeOwned> Capture<'_, T> {
    /// Emits the snapshot unless that has been done, and then the changes. Reconnects after
    /// transient errors, and returns only with an error.
    pub(super) async fn run(mut self) -> Result<()> {
        let mut replication = match self.progress {
            Progress::At(..) => None,
            Progress::New | Progress::Claimed => Some(self.take_snapshot().await?),
        };
        let mut back_off = BackOff::default();
        loop {
            let Err(error) = self.stream_changes(replication.take(), &mut back_off).await;
            // `Failed` is the kind of a transient error, after which the source would reconnect.
            if !self.is_durable && error.kind() == ErrorKind::Failed {
                return Err(error
                    .context("the temporary slot has been lost with the connection")
                    .help("run the job with --checkpoint-dir"));
            }
            self.feeder.back_off(&mut back_off, error).await?;
        }
    }

    fn slot(&self) -> Slot<'_> {
        Slot {
            client: &self.client,
            address: &self.address,
            name: &self.slot_name,
        }
    }

    /// Returns a handle for the publication. `Slot` has the methods for publications too.
    fn publication(&self) -> Slot<'_> {
        Slot {
            name: &self.publication_name,
            ..self.slot()
        }
    }

    fn replication_config(&self) -> Result<ReplicationConfig> {
        let config = replication_config(&self.address, &self.slot_name, &self.publication_name)?;
        Ok(config.with_status_interval(STATUS_INTERVAL))
    }

    /// Sets the progress, and passes it to the reader as a position for checkpoints.
    fn set_progress(&mut self, progress: Progress) {
        self.progress = progress.clone();
        self.emitted_changes = 0;
        self.feeder.push(Item::Position(progress));
    }

    /// Moves the progress forward to a position between two transactions in the log.
    fn advance_to(&mut self, position: Lsn) {
        if let Progress::At(current, schema) = &self.progress {
            self.set_progress(Progress::At(position.0.max(*current), Arc::clone(schema)));
        }
    }

    /// Fails if the table has changed in a way that the log has no row changes for, as when a
    /// column's type is altered. Also tells the user about columns that are not captured.
    async fn check_table(&mut self) -> Result<()> {
        let Progress::At(position, schema) = &self.progress else {
            return Ok(());
        };
        let address = &self.address;
        address
            .with_timeout(self.publication().check_published(&self.table, schema.oid))
            .await?;
        let catalog = address
            .with_timeout(Catalog::read(&self.client, address, schema.oid))
            .await?;
        let mut schema = SnapshotSchema::clone(schema);
        let accepts_rewrites = self.accepts_rewrites;
        self.accepts_rewrites = false;
        schema.update_catalog(&self.table, &self.selection, &catalog, accepts_rewrites)?;
        // The captured columns are those that the snapshot had.
        let captured: Vec<_> = schema.column_names().collect();
        for name in uncaptured_columns(&self.table, &self.selection, &catalog, &captured)? {
            if !self.reported_columns.contains(&name) {
                self.feeder.push(Item::Notice(format!(
                    "the source's rows lack the column `{name}` of {}, which is generated or \
                     has been added since the snapshot",
                    self.table.name
                )));
                self.reported_columns.push(name);
            }
        }
        self.progress = Progress::At(*position, schema.into());
        Ok(())
    }

    /// Creates the publication and the slot, and emits the rows that the table has at the slot's
    /// start. Returns the replication connection, which then streams the changes.
    async fn take_snapshot(&mut self) -> Result<ReplicationClient> {
        let names: Vec<_> = self
            .table
            .columns
            .iter()
            .map(|column| column.name.as_str())
            .collect();
        // This fails if a field of `T` has no column, and an unread column has nearly the same
        // name.
        RequestedFields::by::<T>()
            .check_spelling(&names)
            .map_err(|error| error.context(&self.table.name))?;
        let catalog = Catalog::read(&self.client, &self.address, self.table.oid).await?;
        // This fails if the job asks for a generated column.
        uncaptured_columns(&self.table, &self.selection, &catalog, &names)?;
        self.publication().ensure_publication(&self.table).await?;
        if self.progress == Progress::Claimed {
            self.drop_old_slot().await?;
        } else if self.is_durable {
            self.claim_slot_name().await?;
        }

        let mut slot = self.create_slot().await?;
        if self.is_durable {
            self.feeder.push(Item::Notice(format!(
                "the source has made the replication slot `{}`, for which the server keeps its \
                 log until you drop it",
                self.slot_name
            )));
        }
        let schema = self.emit_snapshot(&slot.snapshot_name).await?;
        self.slot().check_can_resume_at(slot.start.0).await?;
        slot.replication
            .start()
            .await
            .map_err(|error| replication_error(&self.address, error))?;
        self.set_progress(Progress::At(slot.start.0, schema.into()));
        // The sooner a checkpoint is taken, the less likely a crash is to repeat the snapshot.
        self.feeder.push(Item::RequestCheckpoint);
        Ok(slot.replication)
    }

    /// Checks that no slot has the name, and waits until a checkpoint records the name as this
    /// job's.
    async fn claim_slot_name(&mut self) -> Result<()> {
        self.slot().check_name_is_free().await?;
        self.set_progress(Progress::Claimed);
        self.feeder.push(Item::RequestCheckpoint);
        let claimed = self
            .checkpointed
            .wait_for(|progress| *progress == Progress::Claimed);
        self.feeder
            .wait(false, claimed)
            .await?
            .map_err(Error::failed)?;
        Ok(())
    }

    /// Drops the slot of an earlier run that did not finish its snapshot.
    async fn drop_old_slot(&mut self) -> Result<()> {
        let mut back_off = BackOff::default();
        // The slot stays in use until the server notices that the earlier run has died.
        while let Err(error) = self.slot().drop_if_exists().await {
            if self.client.is_closed() {
                return Err(error);
            }
            self.feeder.back_off(&mut back_off, error).await?;
        }
        Ok(())
    }

    /// Opens a replication connection, and creates the slot together with a snapshot.
    async fn create_slot(&mut self) -> Result<NewSlot> {
        let config = self.replication_config()?;
        let to_error = |error| replication_error(&self.address, error);
        // A gated connection takes commands, and streams no changes until `start` is called.
        let mut replication = ReplicationClient::connect_gated(config)
            .await
            .map_err(to_error)?;
        replication
            .simple_query(DISABLE_TIMEOUTS)
            .await
            .map_err(to_error)?;
        self.client
            .batch_execute(DISABLE_TIMEOUTS)
            .await
            .map_err(|error| sql_error(&self.address, error))?;
        let create = format!(
            "CREATE_REPLICATION_SLOT {} {} LOGICAL pgoutput EXPORT_SNAPSHOT",
            self.slot_name,
            if self.is_durable { "" } else { "TEMPORARY" }
        );
        let rows = self
            .feeder
            .wait(false, replication.simple_query(&create))
            .await?
            .map_err(to_error)?;
        // The answer's columns are the slot's name, its start, and the snapshot's name.
        let field = |column: usize| str::from_utf8(rows.first()?.get(column)?.as_ref()?).ok();
        let no_snapshot = || permanent_error("the server has given the slot no snapshot");
        let start = field(1)
            .and_then(|text| Lsn::parse(text).ok())
            .ok_or_else(no_snapshot)?;
        let snapshot_name = field(2).ok_or_else(no_snapshot)?.to_owned();
        Ok(NewSlot {
            replication,
            start,
            snapshot_name,
        })
    }

    /// Emits the rows in an exported snapshot as insertions, and returns their schema.
    async fn emit_snapshot(&mut self, snapshot_name: &str) -> Result<SnapshotSchema> {
        let Self {
            client,
            address,
            table,
            selection,
            feeder,
            ..
        } = self;
        let to_error = |error| sql_error(address, error);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '{}'; \
             SET LOCAL row_security = off",
            snapshot_name.replace('\'', "''")
        );
        client.batch_execute(&begin).await.map_err(to_error)?;
        // Preparing a query locks the table against being altered.
        let select_all = select_sql(table, table.columns.iter());
        let statement = feeder
            .wait(false, client.prepare(&select_all))
            .await?
            .map_err(to_error)?;
        let catalog = Catalog::read(client, address, table.oid).await?;
        let current_file: Option<u32> = client
            .query_one("SELECT pg_relation_filenode($1::oid)", &[&table.oid])
            .await
            .map_err(to_error)?
            .get(0);
        // `catalog.file` is the number of the table's file as the snapshot sees it.
        if current_file != Some(catalog.file) {
            // A table that was rewritten after the snapshot looks empty in that snapshot.
            return Err(Error::failed(format_args!(
                "{} has been rewritten just as its snapshot was taken",
                table.name
            ))
            .help("run the job again"));
        }

        let selected = table
            .columns
            .iter()
            .filter(|column| selection.contains(&column.name));
        let sql = select_sql(table, selected);
        let input = format!("a row of {}", table.name);
        feed_rows(client, address, &sql, &input, feeder, Change::Insert).await?;
        client.batch_execute("COMMIT").await.map_err(to_error)?;
        // Each entry is a column's name, its declared type, and the type that it is decoded as.
        let columns =
            table
                .columns
                .iter()
                .zip(statement.columns())
                .map(|(column, result_column)| {
                    (
                        column.name.clone(),
                        column.declared_type,
                        result_column.type_().oid(),
                    )
                });
        Ok(SnapshotSchema {
            oid: table.oid,
            columns: columns.collect(),
            catalog: Some(catalog),
        })
    }

    /// Returns the position up to which the server may discard its log.
    fn confirmed_position(&self) -> Lsn {
        if self.is_durable {
            Lsn(self.checkpointed.borrow().log_position())
        } else {
            Lsn(self.progress.log_position())
        }
    }

    /// Opens both connections again, and resumes replication at the current progress.
    async fn reconnect(&mut self) -> Result<ReplicationClient> {
        let position = self.progress.log_position();
        self.client = connect(&self.address).await?;
        self.slot().check_can_resume_at(position).await?;
        self.check_table().await?;
        let config = self
            .replication_config()?
            .with_start_lsn(Lsn(position))
            .with_ack_lsn(self.confirmed_position());
        ReplicationClient::connect(config)
            .await
            .map_err(|error| replication_error(&self.address, error))
    }

    /// Emits changes until the connection fails. Connects first if `replication` is `None`.
    async fn stream_changes(
        &mut self,
        replication: Option<ReplicationClient>,
        back_off: &mut BackOff,
    ) -> Result<Infallible> {
        let mut replication = match replication {
            Some(replication) => replication,
            None => self.reconnect().await?,
        };
        // The number of the current transaction's changes that this connection has received.
        let mut received_changes = 0;
        let mut is_in_transaction = self.emitted_changes > 0;
        let mut is_caught_up = false;
        let mut reply_requests = 0;
        let mut status_timer = tokio::time::interval(STATUS_INTERVAL);
        status_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let next_event = async {
                tokio::select! {
                    biased;
                    _ = status_timer.tick() => None,
                    event = replication.recv() => Some(event),
                }
            };
            let is_idle = is_caught_up && !is_in_transaction;
            // `None` means that the status timer has fired.
            let Some(event) = self.feeder.wait(is_idle, next_event).await? else {
                self.update_status(&mut replication).await?;
                reply_requests = 0;
                continue;
            };
            let event = event.map_err(|error| replication_error(&self.address, error))?;
            *back_off = BackOff::default();
            let Some(event) = event else {
                return Err(self
                    .address
                    .unreachable("the server has closed the connection"));
            };
            match event {
                Event::Begin { .. } => {
                    received_changes = 0;
                    is_in_transaction = true;
                }
                Event::Commit { end_lsn, .. } => {
                    is_in_transaction = false;
                    self.advance_to(end_lsn);
                }
                Event::XLogData {
                    data, wal_start, ..
                } => {
                    self.handle_message(&data, wal_start, &mut received_changes)
                        .await?;
                }
                Event::KeepAlive {
                    wal_end,
                    reply_requested,
                    ..
                } => {
                    is_caught_up = true;
                    if reply_requested {
                        reply_requests += 1;
                    }
                    if reply_requests > MAX_REPLY_REQUESTS {
                        return Err(self.address.unreachable("the server is shutting down"));
                    }
                    // The slot must advance even while only other tables are written, or the
                    // server would keep the log of those tables forever.
                    if !is_in_transaction && self.progress.log_position() < wal_end.0 {
                        self.advance_to(wal_end);
                    }
                }
                Event::Message { .. } | Event::StoppedAt { .. } => {}
            }
        }
    }

    /// Checks the table, confirms the position to the server, and reports the lag.
    async fn update_status(&mut self, replication: &mut ReplicationClient) -> Result<()> {
        self.check_table().await?;
        replication.update_applied_lsn(self.confirmed_position());
        let positions = self.address.with_timeout(self.slot().positions()).await?;
        let lag = positions.map_or(0, |slot| slot.log_end.saturating_sub(slot.confirmed));
        self.feeder.push(Item::Lag(lag));
        Ok(())
    }

    /// Handles one `pgoutput` message from this `position` in the log. A change is counted in
    /// `received_changes`, and is emitted unless an earlier connection has emitted it.
    async fn handle_message(
        &mut self,
        message: &[u8],
        position: Lsn,
        received_changes: &mut u64,
    ) -> Result<()> {
        let Progress::At(_, schema) = &self.progress else {
            return Ok(());
        };
        match pgoutput::parse(message, schema.oid)? {
            Message::Change { old, new } => {
                *received_changes += 1;
                if *received_changes > self.emitted_changes {
                    self.emitted_changes = *received_changes;
                    self.emit_change(old.as_deref(), new.as_deref(), position)?;
                }
            }
            // This message lists the columns of the rows that follow.
            Message::Relation(columns) => {
                self.projection = schema.project(&self.table, &self.selection, &columns)?;
                // The server sends this message after each schema change, before the next row.
                self.check_table().await?;
            }
            Message::Other => {}
        }
        Ok(())
    }

    /// Emits the retraction of the old row, which cancels that row's earlier insertion, and then
    /// the insertion of the new row.
    fn emit_change(
        &mut self,
        old: Option<&[Option<&str>]>,
        new: Option<&[Option<&str>]>,
        position: Lsn,
    ) -> Result<()> {
        let mut has_retraction = false;
        if let Some(values) = old
            && let Some(row) = self.decode_or_reject(values, position)?
        {
            self.feeder.push(Item::Record(Change::Retract(row)));
            has_retraction = true;
        }
        if let Some(values) = new
            && let Some(row) = self.decode_or_reject(values, position)?
        {
            // `PairedRecord` keeps the insertion in the same batch of elements as its retraction.
            if has_retraction {
                self.feeder.push(Item::PairedRecord(Change::Insert(row)));
            } else {
                self.feeder.push(Item::Record(Change::Insert(row)));
            }
        }
        Ok(())
    }

    /// Decodes a row of the log. If the row cannot be decoded, emits it as a reject (a dead letter)
    /// and returns `None`.
    fn decode_or_reject(&mut self, values: &[Option<&str>], position: Lsn) -> Result<Option<T>> {
        let indexes = self.projection.log_indexes.iter();
        let selected: Vec<_> = indexes
            .map(|&index| values.get(index).copied().flatten())
            .collect();
        // The reject's `input`, which says where the row came from, is left empty here, and is
        // formatted below only if it is needed.
        match decode_row("", &self.projection.columns, &selected)? {
            Ok(row) => Ok(Some(row)),
            Err(mut reject) => {
                reject.input = format!("the change to {} at {position}", self.table.name);
                self.feeder.push(Item::Reject(reject));
                Ok(None)
            }
        }
    }
}
