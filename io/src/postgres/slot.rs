//! Checks and manages what change capture needs on the server: a suitable table, a publication and
//! a replication slot.
//!
//! A *publication* says which tables' changes are sent. A *replication slot* makes the server keep
//! its write-ahead log ("the log") from the position that the job has last confirmed. To *confirm*
//! a position is to tell the server that the job no longer needs the log before it.

use panewise_sdk::{Error, Result};
use tokio_postgres::Client;
use tokio_postgres::types::PgLsn;

use super::connection::{quote, sql_error};
use super::schema::NEW_SNAPSHOT_HELP;
use super::table::Table;
use crate::service::{Address, permanent_error};

/// The oldest supported server, PostgreSQL 14. The client library sets the `pgoutput` option for
/// logical decoding messages, which older servers do not have.
const MIN_SERVER_VERSION: i32 = 140_000;
/// The longest name for a slot. PostgreSQL allows 63 bytes, and a temporary slot's suffix takes 9.
const MAX_SLOT_NAME_LENGTH: usize = 54;

/// The query for the [`SlotPositions`] of the slot with the name `$1`.
const POSITIONS_QUERY: &str = "SELECT confirmed_flush_lsn, pg_current_wal_lsn() \
    FROM pg_replication_slots WHERE slot_name = $1";

/// The query for the server's `wal_level`, whether a generated column keeps the table with the oid
/// `$1` from being published, and the server's version. From version 18, the server rejects updates
/// of a published table if its replica identity includes a column that is not published.
const REQUIREMENTS_QUERY: &str = "SELECT current_setting('wal_level'), \
    current_setting('server_version_num')::int >= 180000 AND EXISTS (\
        SELECT FROM pg_attribute WHERE attrelid = $1 AND attgenerated <> '' AND NOT attisdropped), \
    current_setting('server_version_num')::int";

/// The query for a table that inherits from the table with the oid `$1`.
const CHILD_QUERY: &str =
    "SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = $1 LIMIT 1";

/// The query for whether the publication `$1` has every kind of change, every row and every column
/// of the table with the name `$2` and the oid `$3`. It gives no row if there is no publication.
/// `prqual` is a row filter and `prattrs` a column list. They are read through JSON because older
/// servers lack those columns.
const IS_PUBLISHED_QUERY: &str = "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate \
    AND EXISTS (SELECT FROM pg_publication_tables t \
        WHERE t.pubname = p.pubname AND format('%I.%I', schemaname, tablename) = $2) \
    AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = $3 \
        AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) \
    FROM pg_publication p WHERE pubname = $1";

/// A handle for the replication slot and the publication with one name, which need not exist yet.
pub(super) struct Slot<'a> {
    pub(super) client: &'a Client,
    pub(super) address: &'a Address,
    pub(super) name: &'a str,
}

/// Two positions in the log, between which the server keeps the log for a slot.
pub(super) struct SlotPositions {
    /// The position up to which the job has confirmed the changes.
    pub(super) confirmed: u64,
    /// The current end of the log.
    pub(super) log_end: u64,
}

impl Slot<'_> {
    fn error(&self, error: tokio_postgres::Error) -> Error {
        sql_error(self.address, error)
    }

    /// Describes the table, and fails if its changes cannot be captured under this slot's name.
    pub(super) async fn check_table(&self, table_name: &str) -> Result<Table> {
        let is_allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '_');
        if !(1..=MAX_SLOT_NAME_LENGTH).contains(&self.name.len())
            || !self.name.chars().all(is_allowed)
        {
            return Err(Error::refused(
                "invalid",
                format_args!("`{}` cannot be the name of a slot", self.name),
            )
            .help("give `slot` up to 54 lower-case letters, digits and underscores"));
        }
        let table = Table::describe(self.client, self.address, table_name).await?;
        let row = self
            .client
            .query_one(REQUIREMENTS_QUERY, &[&table.oid])
            .await
            .map_err(|error| self.error(error))?;
        let wal_level: String = row.get(0);
        let has_unpublished_column: bool = row.get(1);
        let version: i32 = row.get(2);
        let name = &table.name;
        if version < MIN_SERVER_VERSION {
            return Err(permanent_error(format_args!(
                "change capture needs PostgreSQL 14, and the server has version {}",
                version / 10_000
            ))
            .help("upgrade the server, or read the table with a query"));
        }
        if wal_level != "logical" {
            return Err(
                permanent_error(format_args!("the server's wal_level is {wal_level}"))
                    .help("set it to logical, and restart the server"),
            );
        }
        if has_unpublished_column {
            return Err(permanent_error(format_args!(
                "{name} has a generated column, so publishing it could make its updates fail"
            ))
            .help("capture a table that has no generated column"));
        }
        // A view or a partitioned table, for example, is not plain.
        if !table.is_plain {
            return Err(permanent_error(format_args!("{name} is not a plain table"))
                .help("read each table or partition behind it, and flatten those"));
        }
        if !table.logs_old_rows {
            return Err(permanent_error(format_args!(
                "the log does not have the old rows of {name}, which retractions need"
            ))
            .help(format_args!("run ALTER TABLE {name} REPLICA IDENTITY FULL")));
        }
        self.check_no_children(&table).await?;
        Ok(table)
    }

    /// Fails if another table inherits from this one. A query of the parent returns the child's
    /// rows, but the parent's changes in the log do not include them.
    async fn check_no_children(&self, table: &Table) -> Result<()> {
        let row = self
            .client
            .query_opt(CHILD_QUERY, &[&table.oid])
            .await
            .map_err(|error| self.error(error))?;
        let Some(row) = row else {
            return Ok(());
        };
        let child: String = row.get(0);
        Err(permanent_error(format_args!(
            "{child} inherits from {}, whose changes would lack that table's rows",
            table.name
        ))
        .help("read each table that holds rows and has no children, and flatten those"))
    }

    /// Creates the publication. If it exists, checks that it has all of the table's changes.
    pub(super) async fn ensure_publication(&self, table: &Table) -> Result<()> {
        let row = self
            .client
            .query_opt(IS_PUBLISHED_QUERY, &[&self.name, &table.name, &table.oid])
            .await
            .map_err(|error| self.error(error))?;
        let Some(row) = row else {
            let create = format!(
                "CREATE PUBLICATION {} FOR TABLE ONLY {}",
                quote(self.name),
                table.name
            );
            return self
                .client
                .batch_execute(&create)
                .await
                .map_err(|error| self.error(error));
        };
        let is_published: bool = row.get(0);
        if !is_published {
            return Err(permanent_error(format_args!(
                "the publication `{}` does not have all the changes of {}",
                self.name, table.name
            ))
            .help("drop the publication, or give `slot` another name"));
        }
        Ok(())
    }

    /// Fails unless the table still has this `oid`, is still published, and has no children.
    pub(super) async fn check_published(&self, table: &Table, oid: u32) -> Result<()> {
        let sql = format!("SELECT ({IS_PUBLISHED_QUERY}) AND to_regclass($2) = $3::oid");
        let row = self
            .client
            .query_one(&sql, &[&self.name, &table.name, &oid])
            .await
            .map_err(|error| self.error(error))?;
        let is_published: Option<bool> = row.get(0);
        if is_published != Some(true) {
            let cause = format!(
                "{} has been replaced, or has left the publication `{}`",
                table.name, self.name
            );
            return Err(Error::refused("input_changed", cause).help(format_args!(
                "drop the publication, and {NEW_SNAPSHOT_HELP}"
            )));
        }
        self.check_no_children(table).await
    }

    /// Returns the slot's positions, or `None` if the slot does not exist.
    pub(super) async fn positions(&self) -> Result<Option<SlotPositions>> {
        let row = self
            .client
            .query_opt(POSITIONS_QUERY, &[&self.name])
            .await
            .map_err(|error| self.error(error))?;
        let Some(row) = row else {
            return Ok(None);
        };
        let position = |column: usize| row.get::<_, Option<PgLsn>>(column).map_or(0, u64::from);
        Ok(Some(SlotPositions {
            confirmed: position(0),
            log_end: position(1),
        }))
    }

    /// Fails unless the slot has every change after `position`. Without this check, the server
    /// would silently start at a later position.
    pub(super) async fn check_can_resume_at(&self, position: u64) -> Result<()> {
        let problem = match self.positions().await? {
            None => "does not exist any more",
            Some(slot) if slot.confirmed > position => "has moved past the job's position",
            Some(slot) if slot.log_end < position => {
                "is in a log that ends before the job's position"
            }
            Some(_) => return Ok(()),
        };
        let cause = format!(
            "the replication slot `{}` {problem}, so changes would be missed",
            self.name
        );
        Err(Error::refused("input_changed", cause).help(NEW_SNAPSHOT_HELP))
    }

    /// Fails if the slot exists.
    pub(super) async fn check_name_is_free(&self) -> Result<()> {
        if self.positions().await?.is_none() {
            return Ok(());
        }
        let name = self.name;
        Err(permanent_error(format_args!(
            "the replication slot `{name}` exists, and the job is starting from nothing"
        ))
        .help(format_args!(
            "give `slot` another name, or if no job needs that slot run SELECT pg_drop_replication_slot('{name}')"
        )))
    }

    /// Drops the slot if it exists.
    pub(super) async fn drop_if_exists(&self) -> Result<()> {
        let sql = "SELECT pg_drop_replication_slot(slot_name) \
                   FROM pg_replication_slots WHERE slot_name = $1";
        self.client
            .execute(sql, &[&self.name])
            .await
            .map_err(|error| self.error(error))?;
        Ok(())
    }
}
