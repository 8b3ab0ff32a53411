//! Writes blocks of rows in transactions. Markers are in the table `panewise_commits`, in the schema of the sink's.

use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::SinkExt;
use panewise_sdk::checkpoint::{Attempt, Guarantee, Voice};
use panewise_sdk::{Error, Result};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient, Transaction};

use super::connection::{connect, explain, quote};
use super::copy::Layout;
use super::table::Table;
use crate::service::outbox::{Blocks, Destination, Link, Marker, Move, fenced};
use crate::service::{Address, Url, block_on, lock, persist, refused};

/// Under the weaker guarantees, the bytes at which a writer does not wait for the next flush.
const HELD: usize = 16 << 20;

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
        lock(&self.table).clone().ok_or_else(|| Error::failed("the sink has not been prepared"))
    }
}

/// A connection that waits for no lock for ever, and whose own locks go soon if this machine does.
async fn writing(address: &Address) -> Result<Client> {
    let client = connect(address).await?;
    let set = client
        .batch_execute(
            "SET lock_timeout = '20s'; SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10",
        )
        .await;
    set.map(|()| client).map_err(|error| explain(address, error))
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
    let numbers =
        row.map(|row| [0, 1, 2].map(|column| row.get::<_, i64>(column))).filter(|numbers| numbers[0] > 0);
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
            let may_insert =
                client.query_one("SELECT has_any_column_privilege($1::oid, 'INSERT')", &[&table.oid]).await;
            match may_insert.map_err(|error| explain(&address, error))?.get(0) {
                true => Ok(table),
                false => {
                    Err(refused(format_args!("the user may not write {}", table.name))
                        .help("grant INSERT on it"))
                }
            }
        })?;
        *lock(&self.table) = Some(table.into());
        Ok(())
    }

    fn peek(&self, sink: &str) -> Result<Option<Marker>> {
        let address = self.url.parse()?;
        block_on(async || {
            let client = connect(&address).await?;
            match marker(&client, &Table::describe(&client, &address, &self.name).await?, sink, "").await {
                Err(error)
                    if [Some(&SqlState::UNDEFINED_TABLE), Some(&SqlState::INSUFFICIENT_PRIVILEGE)]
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
            if client.query_one("SELECT to_regclass($1) IS NULL", &[&markers]).await?.get(0) {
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
        let marker = persist(&*attempt.say, || {
            block_on(async || claim(writing(address).await?).await.map_err(|error| explain(address, error)))
        })?;
        Ok((link, marker))
    }

    fn connect(&self, attempt: &Attempt) -> Result<Connection> {
        let (address, table, say) = (self.url.parse()?, self.table()?, attempt.say.clone());
        Ok(Connection {
            address,
            table,
            client: None,
            held: Vec::new(),
            say,
            may_repeat: attempt.guarantee == Guarantee::AtLeastOnce,
        })
    }
}

pub(super) struct Connection {
    address: Address,
    table: Arc<Table>,
    client: Option<Client>,
    held: Vec<Vec<u8>>,
    say: Voice,
    /// Whether rows may be written twice, where no marker tells if a commit has happened.
    may_repeat: bool,
}

fn split(block: Vec<u8>) -> Result<(Layout, Bytes)> {
    let rows = memchr::memchr(b'\n', &block).map_or(0, |end| end + 1);
    Ok((serde_json::from_slice(&block[..rows]).map_err(refused)?, Bytes::from(block).slice(rows..)))
}

/// The SQL before a copy, that of the copy, and that after it. Of several changes to one row the last counts.
fn statements(table: &Table, layout: &Layout) -> [String; 3] {
    let list = |names: &[String], item: &dyn Fn(&str) -> String, joint| {
        Vec::from_iter(names.iter().map(|name| item(&quote(name)))).join(joint)
    };
    let (name, columns, keys) =
        (&table.name, list(&layout.columns, &str::to_owned, ", "), list(&layout.keys, &str::to_owned, ", "));
    if keys.is_empty() {
        return [String::new(), format!("COPY {name} ({columns}) FROM STDIN"), String::new()];
    }
    let values =
        Vec::from_iter(layout.columns.iter().filter(|column| !layout.keys.contains(column)).cloned());
    let updates = list(&values, &|column| format!("{column} = excluded.{column}"), ", ");
    let action = if values.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {updates}") };
    let same_key = list(&layout.keys, &|key| format!("t.{key} = c.{key}"), " AND ");
    let last = format!(
        "(SELECT DISTINCT ON ({keys}) * FROM pg_temp.panewise_changes ORDER BY {keys}, panewise_order DESC) c"
    );
    [
        format!(
            "CREATE TEMPORARY TABLE panewise_changes AS SELECT {columns}, false AS panewise_deletes FROM {name} WITH NO DATA; \
             ALTER TABLE pg_temp.panewise_changes ADD panewise_order bigserial"
        ),
        format!("COPY pg_temp.panewise_changes ({columns}, panewise_deletes) FROM STDIN"),
        format!(
            "ANALYZE pg_temp.panewise_changes; DELETE FROM {name} t USING {last} WHERE panewise_deletes AND {same_key}; \
             INSERT INTO {name} ({columns}) SELECT {columns} FROM {last} WHERE NOT panewise_deletes ON CONFLICT ({keys}) DO {action}; \
             DROP TABLE pg_temp.panewise_changes"
        ),
    ]
}

impl Connection {
    async fn copy(
        &self,
        transaction: &Transaction<'_>,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
    ) -> Result<()> {
        let (fault, mut blocks) =
            (|error| explain(&self.address, error), numbers.map(|number| split(blocks(number)?)));
        let mut next = blocks.next().transpose()?;
        while let Some((layout, mut rows)) = next {
            let [before, copy, after] = statements(&self.table, &layout);
            transaction.batch_execute(&before).await.map_err(fault)?;
            let mut sink = pin!(transaction.copy_in(&copy).await.map_err(fault)?);
            next = loop {
                sink.send(rows).await.map_err(fault)?;
                match blocks.next().transpose()? {
                    Some((same, more)) if same == layout => rows = more,
                    other => break other,
                }
            };
            sink.finish().await.map_err(fault)?;
            transaction.batch_execute(&after).await.map_err(fault)?;
        }
        Ok(())
    }

    async fn write(
        &self,
        client: &mut Client,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        step: Option<&Move<'_>>,
    ) -> Result<()> {
        let fault = |error| explain(&self.address, error);
        let transaction = client.transaction().await.map_err(fault)?;
        // The checkpoint is about to forget these rows, whatever the server's default.
        let durably = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";
        transaction.batch_execute(durably).await.map_err(fault)?;
        if let Some(&Move { sink, from, to }) = step {
            match marker(&transaction, &self.table, sink, "FOR UPDATE").await.map_err(fault)? {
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
        self.copy(&transaction, blocks, numbers).await?;
        transaction.commit().await.map_err(|error| match error.as_db_error() {
            None if step.is_none() && !self.may_repeat => {
                refused(format_args!("{} went away during the commit", self.address))
                    .help("look whether the table has the rows, of which it has all or none")
            }
            _ => fault(error),
        })
    }
}

impl Link for Connection {
    fn transact(&mut self, blocks: Blocks<'_>, numbers: Range<usize>, step: Option<&Move<'_>>) -> Result<()> {
        let mut idle = self.client.take().filter(|client| !client.is_closed());
        self.client = Some(persist(&*self.say, || {
            block_on(async || {
                let mut client =
                    if let Some(client) = idle.take() { client } else { writing(&self.address).await? };
                self.write(&mut client, blocks, numbers.clone(), step).await.map(|()| client)
            })
        })?);
        Ok(())
    }

    fn send(&mut self, block: Vec<u8>) -> Result<()> {
        self.held.push(block);
        if self.held.iter().map(Vec::len).sum::<usize>() > HELD { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        if held.is_empty() {
            Ok(())
        } else {
            self.transact(&|number| Ok(held[number].clone()), 0..held.len(), None)
        }
    }
}
