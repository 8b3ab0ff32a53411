//! The sink's transactions, each of which writes blocks of rows and updates the commit marker.
//!
//! A *block* is about 1 MiB of encoded rows. A sink's *commit marker* is a record on the server of
//! how much of the sink's output has been written. [`crate::service::outbox`] explains both. The
//! markers are rows of the table `panewise_commits`, in the same schema as the sink's table.
//!
//! An *attempt* is one run of the job, from a start or a restore until it ends or fails.
//! `Attempt::is_durable` says whether the job has checkpoints. *Rejects* are the records that are
//! set aside as dead letters.
//!
//! A *copy* of the job is another process that runs or ran the same job, such as a zombie. A marker
//! has three numbers: the id of a `checkpoint`, the `token` (random id) of the attempt that took
//! it, and how many of its `blocks` have been written.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use panewise_sdk::checkpoint::{Attempt, Guarantee, Notifier};
use panewise_sdk::{Error, ErrorKind, Result};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient, Transaction};

use super::connection::{connect, sql_error, write_error};
use super::load::Loader;
use super::table::Table;
use crate::rejects::Rejects;
use crate::service::outbox::{
    Claim, CommitMarker, Connection, Destination, GetBlock, MAX_UNFLUSHED_BYTES, MarkerUpdate,
    fenced_error,
};
use crate::service::{Address, Url, block_on, lock, permanent_error, retry};

/// The settings with which a connection never waits indefinitely for a lock, and soon loses its
/// own locks if this machine vanishes.
const WRITER_SETTINGS: &str = "SET lock_timeout = '20s'; SET tcp_keepalives_idle = 30; \
    SET tcp_keepalives_interval = 10; SET idle_in_transaction_session_timeout = 0";

/// The statement that makes the current transaction durable, whatever the server's default. The job
/// discards the rows once they are committed.
const COMMIT_DURABLY: &str = "SELECT set_config('synchronous_commit', 'on', true) \
    WHERE current_setting('synchronous_commit') = 'off'";

/// The table that a sink writes to.
pub(super) struct TableDestination {
    pub(super) url: Url,
    /// The table's name as the user gave it.
    pub(super) table_name: String,
    /// The table's description, as it was when the attempt began.
    pub(super) table: Mutex<Option<Arc<Table>>>,
}

impl TableDestination {
    /// Returns the table's description, reading it from the server on first use.
    pub(super) fn table(&self) -> Result<Arc<Table>> {
        // On a cluster each worker process has its own instance of the sink, on which `check` has
        // not been called.
        if lock(&self.table).is_none() {
            self.check()?;
        }
        lock(&self.table)
            .clone()
            .ok_or_else(|| Error::failed("the sink has not been prepared"))
    }
}

/// Returns whether a job's rows are spread over several transactions. Only an exactly-once job
/// without checkpoints writes all of its rows in one.
pub(super) fn commits_repeatedly(attempt: &Attempt) -> bool {
    attempt.is_durable || attempt.guarantee != Guarantee::ExactlyOnce
}

/// Connects with the [`WRITER_SETTINGS`].
async fn connect_for_writing(address: &Address) -> Result<Client> {
    let client = connect(address).await?;
    client
        .batch_execute(WRITER_SETTINGS)
        .await
        .map_err(|error| sql_error(address, error))?;
    Ok(client)
}

/// Reads a sink's marker. `locking_clause` is `FOR UPDATE` or empty.
async fn read_marker(
    client: &impl GenericClient,
    table: &Table,
    sink_id: &str,
    locking_clause: &str,
) -> Result<Option<CommitMarker>, tokio_postgres::Error> {
    let select = format!(
        "SELECT checkpoint, token, blocks FROM {}.panewise_commits WHERE sink = $1 {locking_clause}",
        table.schema
    );
    let Some(row) = client.query_opt(&select, &[&sink_id]).await? else {
        return Ok(None);
    };
    let checkpoint: i64 = row.get(0);
    let token: i64 = row.get(1);
    let blocks: i64 = row.get(2);
    // A row of zeros is only a placeholder, which `create_and_read_marker` has inserted.
    Ok((checkpoint > 0).then_some(CommitMarker {
        checkpoint: checkpoint as u64,
        token: token as u32,
        blocks: blocks as usize,
    }))
}

/// Creates the table of markers and the sink's row in it, unless they exist, and reads the marker.
async fn create_and_read_marker(
    client: &Client,
    table: &Table,
    sink_id: &str,
) -> Result<Option<CommitMarker>, tokio_postgres::Error> {
    let markers = format!("{}.panewise_commits", table.schema);
    let is_missing: bool = client
        .query_one("SELECT to_regclass($1) IS NULL", &[&markers])
        .await?
        .get(0);
    if is_missing {
        // The advisory lock is needed because two sinks may both find the table missing.
        let create = format!(
            "BEGIN; SELECT pg_advisory_xact_lock(hashtext('panewise_commits')); \
             CREATE TABLE IF NOT EXISTS {markers} (sink text PRIMARY KEY, \
             checkpoint bigint NOT NULL, token bigint NOT NULL, blocks bigint NOT NULL); COMMIT"
        );
        client.batch_execute(&create).await?;
    }
    let insert = format!("INSERT INTO {markers} VALUES ($1, 0, 0, 0) ON CONFLICT DO NOTHING");
    client.execute(&insert, &[&sink_id]).await?;
    // A copy of the job that has just died may still have a transaction open. Locking the row waits
    // until that transaction has ended.
    read_marker(client, table, sink_id, "FOR UPDATE").await
}

impl Destination for TableDestination {
    type Connection = TableConnection;
    const MAX_BLOCKS_PER_TRANSACTION: usize = usize::MAX;

    fn check(&self) -> Result<()> {
        let address = self.url.parse()?;
        let table = block_on(async || {
            let client = connect(&address).await?;
            let table = Table::describe(&client, &address, &self.table_name).await?;
            let may_insert: bool = client
                .query_one(
                    "SELECT has_any_column_privilege($1::oid, 'INSERT')",
                    &[&table.oid],
                )
                .await
                .map_err(|error| sql_error(&address, error))?
                .get(0);
            if !may_insert {
                return Err(
                    permanent_error(format_args!("the user may not write {}", table.name))
                        .help("grant INSERT on the table"),
                );
            }
            Ok(table)
        })?;
        *lock(&self.table) = Some(table.into());
        Ok(())
    }

    /// Reads the sink's marker without locking it, and so without disturbing a running copy of the
    /// job.
    fn peek_marker(&self, sink_id: &str) -> Result<Option<CommitMarker>> {
        let address = self.url.parse()?;
        block_on(async || {
            let client = connect(&address).await?;
            let table = Table::describe(&client, &address, &self.table_name).await?;
            match read_marker(&client, &table, sink_id, "").await {
                Ok(marker) => Ok(marker),
                Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(None),
                Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
                Err(error) => Err(sql_error(&address, error)),
            }
        })
    }

    /// Returns a connection, and the sink's marker if the job has checkpoints. Every transaction
    /// checks the marker, and so notices if another copy of the job has written in the meantime.
    fn claim(&self, sink_id: &str, attempt: &Attempt) -> Result<Claim<TableConnection>> {
        let connection = self.connect(attempt)?;
        if !attempt.is_durable {
            return Ok(Claim {
                connection,
                marker: None,
            });
        }
        let TableConnection { address, table, .. } = &connection;
        let marker = retry(&*attempt.notify, || {
            block_on(async || {
                let client = connect_for_writing(address).await?;
                create_and_read_marker(&client, table, sink_id)
                    .await
                    .map_err(|error| sql_error(address, error))
            })
        })?;
        Ok(Claim { connection, marker })
    }

    fn connect(&self, attempt: &Attempt) -> Result<TableConnection> {
        Ok(TableConnection {
            address: self.url.parse()?,
            table: self.table()?,
            client: None,
            unflushed: Vec::new(),
            notify: attempt.notify.clone(),
            allows_duplicates: attempt.guarantee == Guarantee::AtLeastOnce,
            commits_repeatedly: commits_repeatedly(attempt),
        })
    }
}

/// A connection that writes to a table, and reconnects when needed.
pub(super) struct TableConnection {
    address: Address,
    table: Arc<Table>,
    /// The client of the last successful transaction, for reuse.
    client: Option<Client>,
    /// The blocks that the next flush writes.
    unflushed: Vec<Vec<u8>>,
    notify: Notifier,
    /// Whether a transaction may be repeated if there is no marker to tell whether it committed.
    allows_duplicates: bool,
    /// Whether the job's rows are spread over several transactions.
    commits_repeatedly: bool,
}

impl TableConnection {
    /// Tries once to write the blocks with these numbers in a transaction, which also moves the
    /// marker from `update.from` to `update.to` if there is an `update`. If `rejects` is given, the
    /// rows that the server rejects go there. Otherwise one such row fails the transaction.
    async fn try_transaction(
        &self,
        client: &mut Client,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        update: Option<&MarkerUpdate<'_>>,
        rejects: Option<&mut Rejects>,
    ) -> Result<()> {
        let to_error = |error| sql_error(&self.address, error);
        let transaction = client.transaction().await.map_err(to_error)?;
        transaction
            .batch_execute(COMMIT_DURABLY)
            .await
            .map_err(to_error)?;
        if let Some(update) = update {
            let found = read_marker(&transaction, &self.table, update.sink_id, "FOR UPDATE")
                .await
                .map_err(to_error)?;
            if found == Some(update.to) {
                // An earlier try has committed, although its answer was lost.
                return Ok(());
            }
            // Any marker but the expected one means that another job or copy has written.
            if found != update.from {
                return Err(
                    fenced_error(update.sink_id).context("unless the server has lost a commit")
                );
            }
            self.write_marker(&transaction, update).await?;
        }
        let loader = Loader {
            transaction: &transaction,
            address: &self.address,
            table: &self.table,
            commits_repeatedly: self.commits_repeatedly,
        };
        match rejects {
            None => loader.load_all(get_block, numbers).await?,
            Some(rejects) => {
                loader.load_acceptable(get_block, numbers, rejects).await?;
                // `report` writes the rejects to other sinks, which may make blocking calls to
                // their own servers. That is not allowed within this Tokio runtime, so it runs on
                // another thread.
                let reported = std::thread::scope(|scope| scope.spawn(|| rejects.report()).join())
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                // `into_refusal` makes the error permanent. A retry would consider these rows
                // reported, and would commit without them.
                reported.map_err(|error| error.into_refusal("rejects_not_written"))?;
            }
        }
        transaction.commit().await.map_err(|error| {
            let is_outcome_unknown = error.as_db_error().is_none();
            if is_outcome_unknown && update.is_none() && !self.allows_duplicates {
                permanent_error(format_args!("{} went away during the commit", self.address))
                    .help("check whether the table has the rows; it has either all of them or none")
            } else {
                write_error(&self.address, error)
            }
        })
    }

    async fn write_marker(
        &self,
        transaction: &Transaction<'_>,
        update: &MarkerUpdate<'_>,
    ) -> Result<()> {
        let upsert = format!(
            "INSERT INTO {}.panewise_commits VALUES ($1, $2, $3, $4) \
             ON CONFLICT (sink) DO UPDATE SET (checkpoint, token, blocks) = ($2, $3, $4)",
            self.table.schema
        );
        let checkpoint = update.to.checkpoint as i64;
        let token = i64::from(update.to.token);
        let blocks = update.to.blocks as i64;
        transaction
            .execute(&upsert, &[&update.sink_id, &checkpoint, &token, &blocks])
            .await
            .map_err(|error| sql_error(&self.address, error))?;
        Ok(())
    }

    /// Calls [`Self::try_transaction`], and retries on a new connection after a transient error.
    fn run_transaction(
        &mut self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        update: Option<&MarkerUpdate<'_>>,
        mut rejects: Option<&mut Rejects>,
    ) -> Result<()> {
        let mut idle_client = self.client.take().filter(|client| !client.is_closed());
        let client = retry(&*self.notify, || {
            block_on(async || {
                let mut client = match idle_client.take() {
                    Some(client) => client,
                    None => connect_for_writing(&self.address).await?,
                };
                let rejects = rejects.as_deref_mut();
                self.try_transaction(&mut client, get_block, numbers.clone(), update, rejects)
                    .await?;
                Ok(client)
            })
        })?;
        self.client = Some(client);
        Ok(())
    }
}

impl Connection for TableConnection {
    /// Writes the blocks with these numbers and updates the marker, all or nothing.
    fn transact(
        &mut self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        update: Option<&MarkerUpdate<'_>>,
        attempt: &Attempt,
    ) -> Result<()> {
        match self.run_transaction(get_block, numbers.clone(), update, None) {
            // The server has rejected a row, so take the slow path that finds such rows.
            Err(error) if error.kind() == ErrorKind::BadRecord => {
                self.run_transaction(get_block, numbers, update, Some(&mut Rejects::new(attempt)))
            }
            result => result,
        }
    }

    /// Buffers a block until the next flush. Only at-least-once and at-most-once output, which has
    /// no marker, is written in this way.
    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()> {
        self.unflushed.push(block);
        if self.unflushed.iter().map(Vec::len).sum::<usize>() > MAX_UNFLUSHED_BYTES {
            self.flush(attempt)?;
        }
        Ok(())
    }

    fn flush(&mut self, attempt: &Attempt) -> Result<()> {
        let blocks = std::mem::take(&mut self.unflushed);
        if blocks.is_empty() {
            return Ok(());
        }
        let get_block = |number: usize| Ok(blocks[number].clone());
        self.transact(&get_block, 0..blocks.len(), None, attempt)
    }
}
