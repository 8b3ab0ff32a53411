//! Change capture: a table's rows in a snapshot, and then its changes from the log.
//!
//! A position is the end of a transaction in the log, and the slot is confirmed only up to one that is in a checkpoint. A crash
//! loses the snapshot, so no checkpoint falls within that, and the next run makes a new slot. It may drop the old one because a
//! checkpoint from before says that the name is this job's.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::transforms::Change;
use panewise_sdk::{Error, ErrorKind, Result};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationEvent as Event};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tokio_postgres::Client;

use super::catalog::Catalog;
use super::cells::decode;
use super::connection::{connect, explain, explain_replication, quote, replication};
use super::log::{self, Entry};
use super::query::feed_rows;
use super::shape::{Projection, Selection, Shape, left_out};
use super::slot::Slot;
use super::table::{Column, Table};
use crate::fields::Wanted;
use crate::service::fed::{Feeder, Item};
use crate::service::{Address, BackOff, refused};

/// How often the server is told what is confirmed, and asked for the lag.
const REVIEW: Duration = Duration::from_secs(1);
/// A server that is shutting down asks for a reply again and again until all is confirmed, for which it may itself be needed. It
/// is let go after so many within one review.
const PLEAS: usize = 10;
/// Both connections must outlast a snapshot of any size. An older server lacks some of these settings.
const NO_TIMEOUTS: &str = "SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN \
    ('statement_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout', 'idle_session_timeout')";

/// How far change capture has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(unreachable_pub)]
pub enum Progress {
    New,
    /// The slot's name is this job's, and no row has been given.
    Claimed,
    /// The snapshot has been given, and each transaction that ends by this place in the log.
    At(u64, Arc<Shape>),
}

impl Progress {
    fn position(&self) -> u64 {
        if let Self::At(position, _) = self {
            *position
        } else {
            0
        }
    }
}

pub(super) struct Capture<'a, T> {
    pub(super) address: Address,
    pub(super) client: Client,
    pub(super) table: Table,
    pub(super) slot: String,
    pub(super) publication: String,
    pub(super) is_durable: bool,
    pub(super) acknowledged: watch::Receiver<Progress>,
    pub(super) progress: Progress,
    pub(super) selection: Selection,
    pub(super) projection: Projection,
    /// Whether the first look at the catalog takes it that no rewrite of the table has changed a value.
    pub(super) accepts_rewrites: bool,
    /// The columns that the job has been told it does not get.
    pub(super) left_out: Vec<String>,
    /// How many changes of the next transaction have been given, which a new connection sends again.
    pub(super) given: u64,
    pub(super) feeder: &'a mut Feeder<Change<T>, Progress>,
}

impl<T: DeserializeOwned> Capture<'_, T> {
    fn slot(&self) -> Slot<'_> {
        Slot {
            client: &self.client,
            address: &self.address,
            name: &self.slot,
        }
    }

    fn reach(&mut self, progress: Progress) {
        self.progress = progress.clone();
        self.given = 0;
        self.feeder.push(Item::Place(progress));
    }

    fn pass(&mut self, position: Lsn) {
        if let Progress::At(_, shape) = &self.progress {
            self.reach(Progress::At(
                position.0.max(self.progress.position()),
                Arc::clone(shape),
            ));
        }
    }

    /// Fails if the table has changed in a way that the log has no rows for.
    async fn check_table(&mut self) -> Result<()> {
        let Progress::At(position, shape) = &self.progress else {
            return Ok(());
        };
        let publication = Slot {
            name: &self.publication,
            ..self.slot()
        };
        self.address
            .in_time(publication.check_published(&self.table, shape.oid))
            .await?;
        let now = self
            .address
            .in_time(Catalog::read(&self.client, &self.address, shape.oid))
            .await?;
        let mut shape = Shape::clone(shape);
        shape.update(
            &self.table,
            &self.selection,
            &now,
            std::mem::take(&mut self.accepts_rewrites),
        )?;
        let captured = Vec::from_iter(shape.columns.iter().map(|(name, ..)| name.as_str()));
        for name in left_out(&self.table, &self.selection, &now, &captured)? {
            if !self.left_out.contains(&name) {
                self.feeder.push(Item::Notice(format!(
                    "its rows lack the column `{name}` of {}, which is generated or has been added since the snapshot",
                    self.table.name
                )));
                self.left_out.push(name);
            }
        }
        self.progress = Progress::At(*position, shape.into());
        Ok(())
    }

    pub(super) async fn run(mut self) -> Result<()> {
        let mut session = if matches!(self.progress, Progress::At(..)) {
            None
        } else {
            Some(self.snapshot().await?)
        };
        let mut back_off = BackOff::default();
        loop {
            let Err(error) = self.follow(session.take(), &mut back_off).await;
            if !self.is_durable && error.kind() == ErrorKind::Failed {
                return Err(error
                    .context("its temporary slot has gone with the connection")
                    .help("run the job with --checkpoint-dir"));
            }
            self.feeder.back_off(&mut back_off, error).await?;
        }
    }

    /// Makes the slot, and gives the rows that the table had at its start.
    async fn snapshot(&mut self) -> Result<ReplicationClient> {
        let names = Vec::from_iter(self.table.columns.iter().map(|column| column.name.as_str()));
        Wanted::by::<T>()
            .check_spelling(&names)
            .map_err(|error| error.context(&self.table.name))?;
        let catalog = Catalog::read(&self.client, &self.address, self.table.oid).await?;
        left_out(&self.table, &self.selection, &catalog, &names)?;
        Slot {
            name: &self.publication,
            ..self.slot()
        }
        .publish(&self.table)
        .await?;
        let is_own = self.progress == Progress::Claimed;
        if self.is_durable && !is_own {
            self.slot().check_free().await?;
            self.reach(Progress::Claimed);
            self.feeder.push(Item::WantsCheckpoint);
            let claimed = self
                .acknowledged
                .wait_for(|progress| *progress == Progress::Claimed);
            self.feeder
                .wait(false, claimed)
                .await?
                .map_err(Error::failed)?;
        }
        let mut back_off = BackOff::default();
        while is_own && let Err(error) = self.slot().remove().await {
            // The server notices only after a moment that an earlier run has died.
            if self.client.is_closed() {
                return Err(error);
            }
            self.feeder.back_off(&mut back_off, error).await?;
        }

        let (address, fault) = (&self.address, |error| {
            explain_replication(&self.address, error)
        });
        let config =
            replication(address, &self.slot, &self.publication)?.with_status_interval(REVIEW);
        let mut session = ReplicationClient::connect_gated(config)
            .await
            .map_err(fault)?;
        session.simple_query(NO_TIMEOUTS).await.map_err(fault)?;
        self.client
            .batch_execute(NO_TIMEOUTS)
            .await
            .map_err(|error| explain(address, error))?;
        let create = format!(
            "CREATE_REPLICATION_SLOT {} {} LOGICAL pgoutput EXPORT_SNAPSHOT",
            self.slot,
            if self.is_durable { "" } else { "TEMPORARY" }
        );
        let rows = self
            .feeder
            .wait(false, session.simple_query(&create))
            .await?
            .map_err(fault)?;
        let field = |column: usize| str::from_utf8(rows.first()?.get(column)?.as_ref()?).ok();
        let start = field(1)
            .and_then(|text| Lsn::parse(text).ok())
            .zip(field(2));
        let (start, snapshot) =
            start.ok_or_else(|| refused("the server has given the slot no snapshot"))?;

        if self.is_durable {
            let notice = format!(
                "it has made the replication slot `{}`, for which the server keeps its log until you drop it",
                self.slot
            );
            self.feeder.push(Item::Notice(notice));
        }
        let shape = self.give_rows(snapshot).await?;
        self.slot().check_holds(start.0).await?;
        session
            .start()
            .await
            .map_err(|error| explain_replication(&self.address, error))?;
        self.reach(Progress::At(start.0, shape.into()));
        self.feeder.push(Item::WantsCheckpoint);
        Ok(session)
    }

    /// Gives the rows in an exported snapshot.
    async fn give_rows(&mut self, snapshot: &str) -> Result<Shape> {
        let (client, address, table) = (&self.client, &self.address, &self.table);
        let fault = |error| explain(address, error);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '{}'; SET LOCAL row_security = off",
            snapshot.replace('\'', "''")
        );
        client.batch_execute(&begin).await.map_err(fault)?;
        let select = |columns: &mut dyn Iterator<Item = &Column>| {
            let names = Vec::from_iter(columns.map(|column| quote(&column.name)));
            format!("SELECT {} FROM ONLY {}", names.join(", "), table.name)
        };
        // Preparing a query locks the table against being altered.
        let all = self
            .feeder
            .wait(false, client.prepare(&select(&mut table.columns.iter())))
            .await?
            .map_err(fault)?;
        let catalog = Catalog::read(client, address, table.oid).await?;
        let file = client
            .query_one("SELECT pg_relation_filenode($1::oid)", &[&table.oid])
            .await
            .map_err(fault)?;
        if file.get::<_, Option<u32>>(0) != Some(catalog.file) {
            // The rewritten table would look empty.
            return Err(Error::failed(format_args!(
                "{} has been rewritten just as its snapshot was taken",
                table.name
            ))
            .help("run the job again"));
        }

        let sql = select(
            &mut table
                .columns
                .iter()
                .filter(|column| self.selection.has(&column.name)),
        );
        feed_rows(
            (client, address),
            (&format!("a row of {}", table.name), &sql),
            self.feeder,
            Change::Insert,
        )
        .await?;
        client.batch_execute("COMMIT").await.map_err(fault)?;
        let columns = table.columns.iter().zip(all.columns());
        let columns = columns
            .map(|(column, read)| (column.name.clone(), column.declared, read.type_().oid()));
        Ok(Shape {
            oid: table.oid,
            columns: columns.collect(),
            catalog: Some(catalog),
        })
    }

    fn confirmed(&self) -> Lsn {
        Lsn(if self.is_durable {
            self.acknowledged.borrow().position()
        } else {
            self.progress.position()
        })
    }

    async fn reconnect(&mut self) -> Result<ReplicationClient> {
        let position = self.progress.position();
        self.client = connect(&self.address).await?;
        self.slot().check_holds(position).await?;
        self.check_table().await?;
        let config =
            replication(&self.address, &self.slot, &self.publication)?.with_status_interval(REVIEW);
        let config = config
            .with_start_lsn(Lsn(position))
            .with_ack_lsn(self.confirmed());
        ReplicationClient::connect(config)
            .await
            .map_err(|error| explain_replication(&self.address, error))
    }

    /// Gives the changes until the connection fails.
    async fn follow(
        &mut self,
        session: Option<ReplicationClient>,
        back_off: &mut BackOff,
    ) -> Result<Infallible> {
        let mut session = if let Some(session) = session {
            session
        } else {
            self.reconnect().await?
        };
        let (mut seen, mut is_within, mut pleas) = (0, self.given > 0, 0);
        let mut reviews = tokio::time::interval(REVIEW);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_caught_up = false;
        loop {
            let next = async {
                tokio::select! {
                    biased;
                    _ = reviews.tick() => None,
                    event = session.recv() => Some(event),
                }
            };
            let Some(event) = self.feeder.wait(is_caught_up && !is_within, next).await? else {
                self.check_table().await?;
                session.update_applied_lsn(self.confirmed());
                let extent = self.address.in_time(self.slot().extent()).await?;
                self.feeder.push(Item::Lag(
                    extent.map_or(0, |[confirmed, end]| end.saturating_sub(confirmed)),
                ));
                pleas = 0;
                continue;
            };
            let event = event.map_err(|error| explain_replication(&self.address, error))?;
            *back_off = BackOff::default();
            match event.ok_or_else(|| self.address.unreachable("it has closed the connection"))? {
                Event::Begin { .. } => (seen, is_within) = (0, true),
                Event::Commit { end_lsn, .. } => {
                    is_within = false;
                    self.pass(end_lsn);
                }
                Event::XLogData {
                    data, wal_start, ..
                } => self.give(&data, wal_start, &mut seen).await?,
                Event::KeepAlive {
                    wal_end,
                    reply_requested,
                    ..
                } => {
                    pleas += usize::from(reply_requested);
                    is_caught_up = true;
                    if pleas > PLEAS {
                        return Err(self.address.unreachable("it is shutting down"));
                    }
                    // The slot must move on while only other tables are written, or the server would keep their log for ever.
                    if !is_within && self.progress.position() < wal_end.0 {
                        self.pass(wal_end);
                    }
                }
                Event::Message { .. } | Event::StoppedAt { .. } => {}
            }
        }
    }

    async fn give(&mut self, message: &[u8], at: Lsn, seen: &mut u64) -> Result<()> {
        let Progress::At(_, shape) = &self.progress else {
            return Ok(());
        };
        let (old, new) = match log::parse(message, shape.oid)? {
            Entry::Change(old, new) => (old, new),
            Entry::Columns(columns) => {
                self.projection = shape.project(&self.table, &self.selection, &columns)?;
                // The server describes the table again after each change to it, ahead of the next row.
                return self.check_table().await;
            }
            Entry::Other => return Ok(()),
        };
        *seen += 1;
        if *seen <= self.given {
            return Ok(());
        }
        self.given = *seen;
        let mut item: fn(Change<T>) -> Item<Change<T>, Progress> = Item::Record;
        for (values, change) in [
            (old, Change::Retract as fn(T) -> Change<T>),
            (new, Change::Insert),
        ] {
            let Some(values) = values else { continue };
            let values = Vec::from_iter(
                self.projection
                    .positions
                    .iter()
                    .map(|&at| values.get(at).copied().flatten()),
            );
            self.feeder
                .push(match decode("", &self.projection.columns, &values)? {
                    Ok(row) => std::mem::replace(&mut item, Item::Companion)(change(row)),
                    Err(mut reject) => {
                        reject.input = format!("the change to {} at {at}", self.table.name);
                        Item::Reject(reject)
                    }
                });
        }
        Ok(())
    }
}
