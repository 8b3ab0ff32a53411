//! What change capture needs at the server: a fit table, a publication and a replication slot.

use panewise_sdk::{Error, Result};
use tokio_postgres::Client;
use tokio_postgres::types::PgLsn;

use super::connection::{explain, quote};
use super::shape::NEW_SNAPSHOT;
use super::table::Table;
use crate::service::{Address, refused};

const SLOT: &str = "SELECT confirmed_flush_lsn, pg_current_wal_lsn() FROM pg_replication_slots WHERE slot_name = $1";
/// From version 18 a server refuses updates of a published table whose replica identity has a column that is not published.
const FACTS: &str = "SELECT current_setting('wal_level'), current_setting('server_version_num')::int >= 180000 \
    AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1 AND attgenerated <> '' AND NOT attisdropped), \
    current_setting('server_version_num')::int";
const CHILD: &str = "SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = $1 LIMIT 1";
/// The client asks the server for logical messages, which an older one does not know.
const LEAST_VERSION: i32 = 140_000;
/// Whether it has the table with every sort of change, and every row and column.
const PUBLICATION: &str = "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND EXISTS (\
    SELECT FROM pg_publication_tables t WHERE t.pubname = p.pubname AND format('%I.%I', schemaname, tablename) = $2) AND NOT EXISTS (\
    SELECT FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = $3 \
    AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) FROM pg_publication p WHERE pubname = $1";

/// The slot and the publication have one name.
pub(super) struct Slot<'a> {
    pub(super) client: &'a Client,
    pub(super) address: &'a Address,
    pub(super) name: &'a str,
}

impl Slot<'_> {
    fn fault(&self, error: tokio_postgres::Error) -> Error {
        explain(self.address, error)
    }

    /// Describes the table, unless its changes cannot be captured.
    pub(super) async fn check(&self, table: &str) -> Result<Table> {
        let is_valid =
            |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '_';
        if !(1..=54).contains(&self.name.len()) || !self.name.chars().all(is_valid) {
            return Err(Error::refused(
                "invalid",
                format_args!("`{}` cannot be the name of a slot", self.name),
            )
            .help("give `slot` up to 54 small letters, digits and underscores"));
        }
        let table = Table::describe(self.client, self.address, table).await?;
        let facts = self
            .client
            .query_one(FACTS, &[&table.oid])
            .await
            .map_err(|error| self.fault(error))?;
        let level: String = facts.get(0);
        let version: i32 = facts.get(2);
        if version < LEAST_VERSION {
            Err(refused(format_args!(
                "change capture needs PostgreSQL 14, and the server has version {}",
                version / 10_000
            ))
            .help("upgrade the server, or read the table with a query"))
        } else if level != "logical" {
            Err(refused(format_args!("the server's wal_level is {level}"))
                .help("set it to logical, and restart the server"))
        } else if facts.get(1) {
            Err(refused(format_args!(
                "{} has a generated column, so publishing it could make its updates fail",
                table.name
            ))
            .help("capture a table without one"))
        } else if !table.is_plain {
            Err(refused(format_args!("{} is not a plain table", table.name))
                .help("read each table or partition behind it, and flatten those"))
        } else if !table.logs_old_rows {
            Err(refused(format_args!(
                "the log does not have the old rows of {}, which retractions need",
                table.name
            ))
            .help(format_args!(
                "run ALTER TABLE {} REPLICA IDENTITY FULL",
                table.name
            )))
        } else {
            self.check_childless(&table).await.map(|()| table)
        }
    }

    /// Fails if another table inherits from this one. A query of the table has the child's rows, and its log does not.
    async fn check_childless(&self, table: &Table) -> Result<()> {
        let child = self
            .client
            .query_opt(CHILD, &[&table.oid])
            .await
            .map_err(|error| self.fault(error))?;
        let Some(child) = child.map(|row| row.get::<_, String>(0)) else {
            return Ok(());
        };
        Err(refused(format_args!(
            "{child} inherits from {}, whose changes would lack that table's rows",
            table.name
        ))
        .help("read each table that holds rows and has no children, and flatten those"))
    }

    /// Creates the publication unless it exists.
    pub(super) async fn publish(&self, table: &Table) -> Result<()> {
        let row = self
            .client
            .query_opt(PUBLICATION, &[&self.name, &table.name, &table.oid])
            .await;
        match row
            .map_err(|error| self.fault(error))?
            .map(|row| row.get(0))
        {
            Some(true) => Ok(()),
            Some(false) => Err(refused(format_args!(
                "the publication `{}` does not have all the changes of {}",
                self.name, table.name
            ))
            .help("drop it, or give `slot` another name")),
            None => {
                let create = format!(
                    "CREATE PUBLICATION {} FOR TABLE ONLY {}",
                    quote(self.name),
                    table.name
                );
                self.client
                    .batch_execute(&create)
                    .await
                    .map_err(|error| self.fault(error))
            }
        }
    }

    /// Fails unless the table is the one with this `oid`, is still published, and has no children.
    pub(super) async fn check_published(&self, table: &Table, oid: u32) -> Result<()> {
        let sql = format!("SELECT ({PUBLICATION}) AND to_regclass($2) = $3::oid");
        let row = self
            .client
            .query_one(&sql, &[&self.name, &table.name, &oid])
            .await;
        if row
            .map_err(|error| self.fault(error))?
            .get::<_, Option<bool>>(0)
            == Some(true)
        {
            return self.check_childless(table).await;
        }
        Err(Error::refused(
            "input_changed",
            format_args!(
                "{} has been replaced, or has left the publication `{}`",
                table.name, self.name
            ),
        )
        .help(format_args!("drop the publication, and {NEW_SNAPSHOT}")))
    }

    /// How far the slot has been confirmed, and where the log ends, if the slot exists.
    pub(super) async fn extent(&self) -> Result<Option<[u64; 2]>> {
        let row = self
            .client
            .query_opt(SLOT, &[&self.name])
            .await
            .map_err(|error| self.fault(error))?;
        Ok(row.map(|row| {
            [0, 1].map(|column| row.get::<_, Option<PgLsn>>(column).map_or(0, u64::from))
        }))
    }

    /// Fails unless it can give all that follows `position`. The server would silently start later.
    pub(super) async fn check_holds(&self, position: u64) -> Result<()> {
        let cause = match self.extent().await? {
            None => "does not exist any more",
            Some([confirmed, _]) if confirmed > position => {
                "has moved past where the job would go on"
            }
            Some([_, end]) if end < position => {
                "is in a log that ends before where the job would go on"
            }
            Some(_) => return Ok(()),
        };
        Err(Error::refused(
            "input_changed",
            format_args!(
                "the replication slot `{}` {cause}, so changes would be missed",
                self.name
            ),
        )
        .help(NEW_SNAPSHOT))
    }

    pub(super) async fn check_free(&self) -> Result<()> {
        if self.extent().await?.is_none() {
            return Ok(());
        }
        Err(refused(format_args!(
            "the replication slot `{}` exists, and the job is starting from nothing",
            self.name
        ))
        .help(format_args!(
            "give `slot` another name, or if no job needs that one run SELECT pg_drop_replication_slot('{}')",
            self.name
        )))
    }

    pub(super) async fn remove(&self) -> Result<()> {
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
        self.client
            .execute(drop, &[&self.name])
            .await
            .map(|_| ())
            .map_err(|error| self.fault(error))
    }
}
