//! Writes blocks of rows in transactions. Markers are in the table `panewise_commits`, in the schema of the sink's.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use panewise_sdk::checkpoint::{Attempt, Guarantee, Notifier};
use panewise_sdk::{Error, ErrorKind, Result};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient};

use super::connection::{connect, explain, explain_write};
use super::load::Loader;
use super::table::Table;
use crate::rejects::Rejects;
use crate::service::outbox::{Blocks, Destination, HELD, Link, Marker, Move, fenced};
use crate::service::{Address, Url, block_on, lock, persist, refused};

pub(super) struct Database {
    pub(super) url: Url,
    pub(super) name: String,
    /// As it was when the attempt began.
    pub(super) table: Mutex<Option<Arc<Table>>>,
}

impl Database {
    pub(super) fn table(&self) -> Result<Arc<Table>> {
        // A worker on a cluster has a sink of its own, which nothing has prepared.
        if lock(&self.table).is_none() {
            self.check()?;
        }
        lock(&self.table)
            .clone()
            .ok_or_else(|| Error::failed("the sink has not been prepared"))
    }
}

/// Whether a job's rows are spread over several transactions.
pub(super) fn commits_repeatedly(attempt: &Attempt) -> bool {
    attempt.is_durable || attempt.guarantee != Guarantee::ExactlyOnce
}

/// A connection that waits for no lock for ever, and whose own locks go soon if this machine does.
async fn writing(address: &Address) -> Result<Client> {
    let client = connect(address).await?;
    let set = client
        .batch_execute(
            "SET lock_timeout = '20s'; SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; \
             SET idle_in_transaction_session_timeout = 0",
        )
        .await;
    set.map(|()| client)
        .map_err(|error| explain(address, error))
}

async fn marker(
    client: &impl GenericClient,
    table: &Table,
    sink: &str,
    locking: &str,
) -> Result<Option<Marker>, tokio_postgres::Error> {
    let select = format!(
        "SELECT checkpoint, token, blocks FROM {}.panewise_commits WHERE sink = $1 {locking}",
        table.schema
    );
    let row = client.query_opt(&select, &[&sink]).await?;
    let numbers = row
        .map(|row| [0, 1, 2].map(|column| row.get::<_, i64>(column)))
        .filter(|numbers| numbers[0] > 0);
    Ok(numbers.map(|[checkpoint, token, blocks]| Marker {
        checkpoint: checkpoint as u64,
        token: token as u32,
        blocks: blocks as usize,
    }))
}

impl Destination for Database {
    type Link = Connection;
    const AT_ONCE: usize = usize::MAX;

    fn check(&self) -> Result<()> {
        let address = self.url.parse()?;
        let table = block_on(async || {
            let client = connect(&address).await?;
            let table = Table::describe(&client, &address, &self.name).await?;
            let may_insert = client
                .query_one(
                    "SELECT has_any_column_privilege($1::oid, 'INSERT')",
                    &[&table.oid],
                )
                .await;
            match may_insert.map_err(|error| explain(&address, error))?.get(0) {
                true => Ok(table),
                false => Err(
                    refused(format_args!("the user may not write {}", table.name))
                        .help("grant INSERT on it"),
                ),
            }
        })?;
        *lock(&self.table) = Some(table.into());
        Ok(())
    }

    fn peek(&self, sink: &str) -> Result<Option<Marker>> {
        let address = self.url.parse()?;
        block_on(async || {
            let client = connect(&address).await?;
            match marker(
                &client,
                &Table::describe(&client, &address, &self.name).await?,
                sink,
                "",
            )
            .await
            {
                Err(error)
                    if [
                        Some(&SqlState::UNDEFINED_TABLE),
                        Some(&SqlState::INSUFFICIENT_PRIVILEGE),
                    ]
                    .contains(&error.code()) =>
                {
                    Ok(None)
                }
                marker => marker.map_err(|error| explain(&address, error)),
            }
        })
    }

    fn claim(&self, sink: &str, attempt: &Attempt) -> Result<(Connection, Option<Marker>)> {
        let link = self.connect(attempt)?;
        if !attempt.is_durable {
            return Ok((link, None));
        }
        let (Connection { address, table, .. }, markers) =
            (&link, format!("{}.panewise_commits", link.table.schema));
        let claim = async |client: Client| {
            if client
                .query_one("SELECT to_regclass($1) IS NULL", &[&markers])
                .await?
                .get(0)
            {
                // Two sinks may both find it missing.
                let create = format!(
                    "BEGIN; SELECT pg_advisory_xact_lock(hashtext('panewise_commits')); CREATE TABLE IF NOT EXISTS {markers} \
                     (sink text PRIMARY KEY, checkpoint bigint NOT NULL, token bigint NOT NULL, blocks bigint NOT NULL); COMMIT"
                );
                client.batch_execute(&create).await?;
            }
            client
                .execute(
                    &format!("INSERT INTO {markers} VALUES ($1, 0, 0, 0) ON CONFLICT DO NOTHING"),
                    &[&sink],
                )
                .await?;
            // The lock waits for the transaction of a copy that has just died.
            marker(&client, table, sink, "FOR UPDATE").await
        };
        let marker = persist(&*attempt.notify, || {
            block_on(async || {
                claim(writing(address).await?)
                    .await
                    .map_err(|error| explain(address, error))
            })
        })?;
        Ok((link, marker))
    }

    fn connect(&self, attempt: &Attempt) -> Result<Connection> {
        let (address, table, notify) = (self.url.parse()?, self.table()?, attempt.notify.clone());
        Ok(Connection {
            address,
            table,
            client: None,
            held: Vec::new(),
            notify,
            may_repeat: attempt.guarantee == Guarantee::AtLeastOnce,
            commits_repeatedly: commits_repeatedly(attempt),
        })
    }
}

pub(super) struct Connection {
    address: Address,
    table: Arc<Table>,
    client: Option<Client>,
    held: Vec<Vec<u8>>,
    notify: Notifier,
    /// Whether rows may be written twice, where no marker tells if a commit has happened.
    may_repeat: bool,
    commits_repeatedly: bool,
}

impl Connection {
    /// With `rejects`, the rows that the server rejects go there. Without, one such row fails the transaction.
    async fn write(
        &self,
        client: &mut Client,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        step: Option<&Move<'_>>,
        rejects: Option<&mut Rejects>,
    ) -> Result<()> {
        let fault = |error| explain(&self.address, error);
        let transaction = client.transaction().await.map_err(fault)?;
        // The checkpoint is about to forget these rows, whatever the server's default.
        let durably = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";
        transaction.batch_execute(durably).await.map_err(fault)?;
        if let Some(&Move { sink, from, to }) = step {
            match marker(&transaction, &self.table, sink, "FOR UPDATE")
                .await
                .map_err(fault)?
            {
                found if found == Some(to) => return Ok(()),
                found if found != from => {
                    return Err(fenced(sink).context("unless the server has lost a commit"));
                }
                _ => {}
            }
            let update = format!(
                "INSERT INTO {}.panewise_commits VALUES ($1, $2, $3, $4) ON CONFLICT (sink) DO UPDATE SET (checkpoint, token, blocks) = ($2, $3, $4)",
                self.table.schema
            );
            let numbers = [to.checkpoint as i64, to.token.into(), to.blocks as i64];
            transaction
                .execute(&update, &[&sink, &numbers[0], &numbers[1], &numbers[2]])
                .await
                .map_err(fault)?;
        }
        let loader = Loader {
            transaction: &transaction,
            address: &self.address,
            table: &self.table,
            commits_repeatedly: self.commits_repeatedly,
        };
        match rejects {
            None => loader.load_all(blocks, numbers).await?,
            Some(rejects) => {
                loader.load_acceptable(blocks, numbers, rejects).await?;
                // The sinks that take the rejects wait for their own servers, which a task of this runtime must not.
                std::thread::scope(|scope| scope.spawn(|| rejects.report()).join())
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    // Another try at this transaction would take the rows for reported, and commit without them.
                    .map_err(|error| error.into_refusal("rejects_not_written"))?;
            }
        }
        transaction
            .commit()
            .await
            .map_err(|error| match error.as_db_error() {
                None if step.is_none() && !self.may_repeat => {
                    refused(format_args!("{} went away during the commit", self.address))
                        .help("look whether the table has the rows, of which it has all or none")
                }
                _ => explain_write(&self.address, error),
            })
    }

    /// Tries one transaction until the server has answered.
    fn persist(
        &mut self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        step: Option<&Move<'_>>,
        mut rejects: Option<&mut Rejects>,
    ) -> Result<()> {
        let mut idle = self.client.take().filter(|client| !client.is_closed());
        self.client = Some(persist(&*self.notify, || {
            block_on(async || {
                let mut client = if let Some(client) = idle.take() {
                    client
                } else {
                    writing(&self.address).await?
                };
                self.write(
                    &mut client,
                    blocks,
                    numbers.clone(),
                    step,
                    rejects.as_deref_mut(),
                )
                .await
                .map(|()| client)
            })
        })?);
        Ok(())
    }
}

impl Link for Connection {
    fn transact(
        &mut self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        step: Option<&Move<'_>>,
        attempt: &Attempt,
    ) -> Result<()> {
        match self.persist(blocks, numbers.clone(), step, None) {
            Err(error) if error.kind() == ErrorKind::BadRecord => {
                self.persist(blocks, numbers, step, Some(&mut Rejects::new(attempt)))
            }
            outcome => outcome,
        }
    }

    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()> {
        self.held.push(block);
        if self.held.iter().map(Vec::len).sum::<usize>() > HELD {
            self.flush(attempt)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, attempt: &Attempt) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        if held.is_empty() {
            return Ok(());
        }
        self.transact(
            &|number| Ok(held[number].clone()),
            0..held.len(),
            None,
            attempt,
        )
    }
}
