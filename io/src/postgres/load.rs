//! Loads blocks of rows into a table, within a transaction.
//!
//! Appended rows are copied straight into the table. Upserts are copied to a temporary table, and
//! applied from there. When the server rejects a row, the blocks are loaded again in halves under
//! SQL savepoints, until each rejected row has been isolated.
//!
//! A *block* is about 1 MiB of rows in the text format of `COPY`, after a header (its `Layout`)
//! that names the columns and any key columns. Rows without key columns are appended, and the
//! others are upserts, which insert, update or delete the table's row with their key. *Rejects* are
//! the records that are set aside as dead letters.
//!
//! An upsert's *spelling* (`panewise_spelling`) is its key's original text, from before its
//! conversion to the columns' types. It is null if that text is known to be the one standard way to
//! write the value. Spellings reveal keys that differ in the pipeline but are equal in the table,
//! such as `1` and `01`.

use std::iter::Peekable;
use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use futures::SinkExt;
use panewise_sdk::{Error, ErrorKind, Result};
use tokio_postgres::Transaction;

use super::connection::{FOREIGN_KEY_HELP, quote, sql_error, write_error};
use super::copy_format::Layout;
use super::table::Table;
use crate::rejects::Rejects;
use crate::service::outbox::GetBlock;
use crate::service::{Address, permanent_error};

/// The temporary table that upserts are copied to.
const CHANGES: &str = "pg_temp.panewise_changes";
/// The temporary table that collects the upserts which have been applied while the blocks are
/// loaded in halves, so that their keys can be checked together at the end.
const APPLIED: &str = "pg_temp.panewise_applied";

/// A block, split into its header and its rows.
struct Block {
    number: usize,
    layout: Layout,
    /// One line for each row, in the text format of `COPY`.
    rows: Bytes,
}

impl Block {
    fn parse(number: usize, bytes: Vec<u8>) -> Result<Self> {
        let rows_start = memchr::memchr(b'\n', &bytes).map_or(0, |end| end + 1);
        let layout = serde_json::from_slice(&bytes[..rows_start]).map_err(permanent_error)?;
        Ok(Self {
            number,
            layout,
            rows: Bytes::from(bytes).slice(rows_start..),
        })
    }
}

/// A row that the server has rejected.
struct RejectedRow {
    block_number: usize,
    /// The row's index within its block.
    line_number: usize,
    line: Bytes,
    error: Error,
}

/// Takes the next block if it has this layout.
fn next_with_layout(
    layout: &Layout,
    blocks: &mut Peekable<impl Iterator<Item = Result<Block>>>,
) -> Option<Block> {
    blocks
        .next_if(|block| block.as_ref().is_ok_and(|block| block.layout == *layout))?
        .ok()
}

/// Quotes each column name, passes it to `format`, and joins the results with `separator`.
fn join_columns(names: &[String], format: impl Fn(&str) -> String, separator: &str) -> String {
    let items: Vec<_> = names.iter().map(|name| format(&quote(name))).collect();
    items.join(separator)
}

/// Returns the quoted column names, separated by commas.
fn column_list(names: &[String]) -> String {
    join_columns(names, str::to_owned, ", ")
}

/// The SQL that loads rows of one layout.
#[derive(Default)]
struct Statements {
    /// The statements that create the table [`CHANGES`]. Empty for appended rows.
    prepare: String,
    /// The `COPY` statement that takes the rows.
    copy: String,
    /// The statements that apply [`CHANGES`] to the table. Of several changes to one row, the last
    /// one wins. Empty for appended rows.
    apply: String,
}

impl Statements {
    fn new(table: &Table, layout: &Layout) -> Self {
        let name = &table.name;
        let columns = column_list(&layout.columns);
        if layout.keys.is_empty() {
            return Self {
                copy: format!("COPY {name} ({columns}) FROM STDIN"),
                ..Self::default()
            };
        }
        let keys = column_list(&layout.keys);
        let value_columns: Vec<_> = layout
            .columns
            .iter()
            .filter(|column| !layout.keys.contains(column))
            .cloned()
            .collect();
        let on_conflict = if value_columns.is_empty() {
            "NOTHING".into()
        } else {
            let assignment = |column: &str| format!("{column} = excluded.{column}");
            format!(
                "UPDATE SET {}",
                join_columns(&value_columns, assignment, ", ")
            )
        };
        let same_key = join_columns(&layout.keys, |key| format!("t.{key} = c.{key}"), " AND ");
        let last_changes = format!(
            "(SELECT DISTINCT ON ({keys}) * FROM {CHANGES} ORDER BY {keys}, panewise_order DESC) c"
        );
        // After its columns, each line has its spelling if the layout says so, and then
        // `panewise_deletes`, which is true if the line deletes its row. `panewise_order` numbers
        // the lines as they arrive.
        let spelling = if layout.has_spellings {
            "panewise_spelling, "
        } else {
            ""
        };
        Self {
            prepare: format!(
                "CREATE TEMPORARY TABLE {CHANGES} AS SELECT {columns}, \
                 NULL::text AS panewise_spelling, false AS panewise_deletes \
                 FROM {name} WITH NO DATA; \
                 ALTER TABLE {CHANGES} ADD panewise_order bigserial"
            ),
            copy: format!("COPY {CHANGES} ({columns}, {spelling}panewise_deletes) FROM STDIN"),
            apply: format!(
                "DELETE FROM {name} t USING {last_changes} WHERE panewise_deletes AND {same_key}; \
                 INSERT INTO {name} ({columns}) SELECT {columns} FROM {last_changes} \
                 WHERE NOT panewise_deletes ON CONFLICT ({keys}) DO {on_conflict}"
            ),
        }
    }
}

/// The loader of blocks into one table, within one open transaction.
pub(super) struct Loader<'a> {
    pub(super) transaction: &'a Transaction<'a>,
    pub(super) address: &'a Address,
    pub(super) table: &'a Table,
    /// Whether the job's rows are spread over several transactions, so that the table may have rows
    /// from the earlier ones.
    pub(super) commits_repeatedly: bool,
}

impl Loader<'_> {
    async fn execute(&self, sql: &str) -> Result<()> {
        self.transaction
            .batch_execute(sql)
            .await
            .map_err(|error| write_error(self.address, error))
    }

    /// Sends chunks of whole lines in a single `COPY`.
    async fn copy(
        &self,
        statements: &Statements,
        chunks: impl IntoIterator<Item = Bytes>,
    ) -> Result<()> {
        let to_error = |error| write_error(self.address, error);
        let sink = self
            .transaction
            .copy_in(&statements.copy)
            .await
            .map_err(to_error)?;
        let mut sink = pin!(sink);
        for chunk in chunks {
            sink.send(chunk).await.map_err(to_error)?;
        }
        sink.finish().await.map_err(to_error)?;
        Ok(())
    }

    /// Loads every row. An error of the kind `BadRecord` means that the server has rejected a row.
    pub(super) async fn load_all(
        &self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
    ) -> Result<()> {
        let mut blocks = numbers
            .map(|number| Block::parse(number, get_block(number)?))
            .peekable();
        while let Some(Block { layout, rows, .. }) = blocks.next().transpose()? {
            let statements = Statements::new(self.table, &layout);
            self.execute(&statements.prepare).await?;
            let further_rows = std::iter::from_fn(|| next_with_layout(&layout, &mut blocks))
                .map(|block| block.rows);
            self.copy(&statements, std::iter::once(rows).chain(further_rows))
                .await?;
            if !layout.keys.is_empty() {
                self.execute(&format!("ANALYZE {CHANGES}; {}", statements.apply))
                    .await?;
                self.check_keys(&layout, CHANGES).await?;
                self.execute(&format!("DROP TABLE {CHANGES}")).await?;
            }
        }
        Ok(())
    }

    /// Loads the rows that the server accepts, and adds the others to `rejects`.
    pub(super) async fn load_acceptable(
        &self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        rejects: &mut Rejects,
    ) -> Result<()> {
        // A deferred constraint would fail the commit, and not any row in particular.
        self.execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
        let mut blocks = numbers
            .map(|number| Block::parse(number, get_block(number)?))
            .peekable();
        while let Some(first) = blocks.next().transpose()? {
            let layout = &first.layout;
            let statements = Statements::new(self.table, layout);
            let has_keys = !layout.keys.is_empty();
            if has_keys {
                let prepare = &statements.prepare;
                self.execute(&format!(
                    "{prepare}; CREATE TEMPORARY TABLE {APPLIED} (LIKE {CHANGES})"
                ))
                .await?;
            }
            let mut reject = |row: RejectedRow| {
                // A transaction that is retried must not report the same row again.
                if rejects.is_new(row.block_number, row.line_number) {
                    let record = layout.line_to_json(self.table, &row.line);
                    rejects.add(&self.table.name, record, &row.error)?;
                }
                Ok(())
            };
            let mut orphans = self.bisect(&statements, &first, &mut reject).await?;
            while let Some(block) = next_with_layout(layout, &mut blocks) {
                orphans.extend(self.bisect(&statements, &block, &mut reject).await?);
            }
            for row in self.retry_orphans(&statements, orphans).await? {
                reject(row)?;
            }
            if has_keys {
                self.check_keys(layout, APPLIED).await?;
                self.execute(&format!("DROP TABLE {CHANGES}, {APPLIED}"))
                    .await?;
            }
        }
        Ok(())
    }

    /// Loads a block's rows in order. A range of rows that the server rejects is loaded again as
    /// two halves, and a single rejected row is passed to `reject`.
    ///
    /// *Orphans* are returned instead of being rejected. An orphan is an appended row that violates
    /// a foreign key, and the row that it refers to may still follow.
    async fn bisect(
        &self,
        statements: &Statements,
        block: &Block,
        reject: &mut impl FnMut(RejectedRow) -> Result<()>,
    ) -> Result<Vec<RejectedRow>> {
        let mut orphans = Vec::new();
        let line_ends = memchr::memchr_iter(b'\n', &block.rows).map(|end| end + 1);
        let offsets: Vec<_> = std::iter::once(0).chain(line_ends).collect();
        let all_lines = 0..offsets.len() - 1;
        let mut pending = vec![all_lines];
        while let Some(lines) = pending.pop() {
            let rows = block.rows.slice(offsets[lines.start]..offsets[lines.end]);
            let Some(error) = self.try_rows(statements, rows.clone()).await? else {
                continue;
            };
            if lines.len() > 1 {
                let middle = lines.start.midpoint(lines.end);
                pending.extend([middle..lines.end, lines.start..middle]);
                continue;
            }
            // `remedy` is the error's help text, which identifies a foreign key violation.
            let is_orphan =
                block.layout.keys.is_empty() && error.remedy() == Some(FOREIGN_KEY_HELP);
            let row = RejectedRow {
                block_number: block.number,
                line_number: lines.start,
                line: rows,
                error,
            };
            if is_orphan {
                orphans.push(row);
            } else {
                reject(row)?;
            }
        }
        Ok(orphans)
    }

    /// Tries the orphans again, last first, and repeats that until the server accepts no more of
    /// them. Returns the rest, in their original order.
    async fn retry_orphans(
        &self,
        statements: &Statements,
        mut orphans: Vec<RejectedRow>,
    ) -> Result<Vec<RejectedRow>> {
        loop {
            let count = orphans.len();
            let mut still_rejected = Vec::new();
            while let Some(row) = orphans.pop() {
                let rejection = self.try_rows(statements, row.line.clone()).await?;
                if rejection.is_some() {
                    still_rejected.push(row);
                }
            }
            still_rejected.reverse();
            orphans = still_rejected;
            if orphans.len() == count {
                return Ok(orphans);
            }
        }
    }

    /// Loads some rows under an SQL savepoint. If the server rejects one, loads none of them and
    /// returns the server's reason.
    async fn try_rows(&self, statements: &Statements, rows: Bytes) -> Result<Option<Error>> {
        self.execute("SAVEPOINT panewise").await?;
        let mut result = self.copy(statements, [rows]).await;
        let mut release = "RELEASE panewise".to_owned();
        let apply = &statements.apply;
        if !apply.is_empty() {
            if result.is_ok() {
                result = self
                    .execute(&format!("{apply}; INSERT INTO {APPLIED} TABLE {CHANGES}"))
                    .await;
            }
            // The table is emptied after the savepoint's release. Within the savepoint, each
            // `TRUNCATE` would make the server create a new file and take a further lock.
            release += &format!("; TRUNCATE {CHANGES}");
        }
        match result {
            Ok(()) => {
                self.execute(&release).await?;
                Ok(None)
            }
            Err(error) if error.kind() == ErrorKind::BadRecord => {
                self.execute(&format!("ROLLBACK TO panewise; {release}"))
                    .await?;
                Ok(Some(error))
            }
            Err(error) => Err(error),
        }
    }

    /// Fails if two keys that differ in the pipeline have become one row. `changes` is the
    /// temporary table that holds the upserts which have been applied.
    async fn check_keys(&self, layout: &Layout, changes: &str) -> Result<()> {
        let name = &self.table.name;
        let keys = column_list(&layout.keys);
        let keys_in_table_order: Vec<_> = layout
            .columns
            .iter()
            .filter(|column| layout.keys.contains(column))
            .cloned()
            .collect();
        // Returns an SQL expression for the text of the key in the table with this alias.
        let key_text = |alias: &str| {
            let columns = join_columns(&keys_in_table_order, |key| format!("{alias}.{key}"), ", ");
            format!("concat_ws(', ', {columns}) COLLATE \"C\"")
        };
        let new_key = key_text("c");
        // This finds equal keys that have different spellings within the transaction.
        let mut sql = format!(
            "SELECT min(coalesce(panewise_spelling, {new_key})), \
             max(coalesce(panewise_spelling, {new_key})) FROM {changes} c \
             WHERE EXISTS (SELECT FROM {changes} WHERE panewise_spelling IS NOT NULL) \
             GROUP BY {keys} \
             HAVING min(coalesce(panewise_spelling, '') COLLATE \"C\") \
             <> max(coalesce(panewise_spelling, '') COLLATE \"C\")"
        );
        if self.commits_repeatedly {
            // A type such as `citext` keeps the spelling of the key that came first, so new keys
            // can be compared with those of earlier transactions too.
            let stored_key = key_text("t");
            sql += &format!(
                " UNION ALL SELECT {stored_key}, {new_key} \
                 FROM {changes} c JOIN {name} t USING ({keys}) \
                 WHERE panewise_spelling IS NOT NULL AND {stored_key} <> {new_key}"
            );
        }
        let collisions = self
            .transaction
            .query_typed(&format!("{sql} LIMIT 1"), &[])
            .await
            .map_err(|error| sql_error(self.address, error))?;
        let Some(collision) = collisions.last() else {
            return Ok(());
        };
        let first: String = collision.get(0);
        let second: String = collision.get(1);
        let cause = format!(
            "the keys ({first}) and ({second}) differ in the job, and would be one row of {name}"
        );
        Err(
            Error::refused("value_would_change", cause).help(format_args!(
                "give ({keys}) types that tell them apart, such as text, and run the job again; or \
             convert the key to the columns' types before grouping, and start afresh"
            )),
        )
    }
}
