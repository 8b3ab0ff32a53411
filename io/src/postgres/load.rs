//! Loads blocks of rows into a table, within a transaction.
//!
//! Appended rows are copied straight in. Upserts are copied to a temporary table, and applied from there. When the server
//! rejects a row, the blocks are loaded again in halves under savepoints, until each row that it rejects stands alone.

use std::iter::Peekable;
use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use futures::SinkExt;
use panewise_sdk::{Error, ErrorKind, Result};
use tokio_postgres::Transaction;

use super::connection::{ADD_REFERENCED_ROW, explain, explain_write, quote};
use super::copy::Layout;
use super::table::Table;
use crate::rejects::Rejects;
use crate::service::outbox::Blocks;
use crate::service::{Address, refused};

/// The temporary table that upserts are copied to.
const CHANGES: &str = "pg_temp.panewise_changes";
/// The temporary table that gathers upserts which have been applied in pieces.
const APPLIED: &str = "pg_temp.panewise_applied";

struct Block {
    number: usize,
    layout: Layout,
    rows: Bytes,
}

impl Block {
    fn parse(number: usize, bytes: Vec<u8>) -> Result<Self> {
        let start = memchr::memchr(b'\n', &bytes).map_or(0, |end| end + 1);
        let layout = serde_json::from_slice(&bytes[..start]).map_err(refused)?;
        Ok(Self {
            number,
            layout,
            rows: Bytes::from(bytes).slice(start..),
        })
    }
}

/// A row that the server has rejected.
struct Rejected {
    /// The number of its block, and of its line there.
    position: (usize, usize),
    row: Bytes,
    error: Error,
}

/// Takes the next block if it has this layout.
fn next_with(
    layout: &Layout,
    blocks: &mut Peekable<impl Iterator<Item = Result<Block>>>,
) -> Option<Block> {
    blocks
        .next_if(|block| block.as_ref().is_ok_and(|block| block.layout == *layout))?
        .ok()
}

fn list(names: &[String], item: impl Fn(&str) -> String, separator: &str) -> String {
    Vec::from_iter(names.iter().map(|name| item(&quote(name)))).join(separator)
}

/// The SQL for the rows of one layout. For appended rows, all but `copy` are empty.
#[derive(Default)]
struct Statements {
    prepare: String,
    copy: String,
    /// Of several changes to one row, the last counts.
    apply: String,
}

impl Statements {
    fn new(table: &Table, layout: &Layout) -> Self {
        let name = &table.name;
        let columns = list(&layout.columns, str::to_owned, ", ");
        if layout.keys.is_empty() {
            return Self {
                copy: format!("COPY {name} ({columns}) FROM STDIN"),
                ..Self::default()
            };
        }
        let keys = list(&layout.keys, str::to_owned, ", ");
        let values = Vec::from_iter(
            layout
                .columns
                .iter()
                .filter(|column| !layout.keys.contains(column))
                .cloned(),
        );
        let updates = list(
            &values,
            |column| format!("{column} = excluded.{column}"),
            ", ",
        );
        let action = if values.is_empty() {
            "NOTHING".into()
        } else {
            format!("UPDATE SET {updates}")
        };
        let same_key = list(&layout.keys, |key| format!("t.{key} = c.{key}"), " AND ");
        let last = format!(
            "(SELECT DISTINCT ON ({keys}) * FROM {CHANGES} ORDER BY {keys}, panewise_order DESC) c"
        );
        let spelling = if layout.has_spellings {
            "panewise_spelling, "
        } else {
            ""
        };
        Self {
            prepare: format!(
                "CREATE TEMPORARY TABLE {CHANGES} AS SELECT {columns}, NULL::text AS panewise_spelling, false AS panewise_deletes \
                 FROM {name} WITH NO DATA; ALTER TABLE {CHANGES} ADD panewise_order bigserial"
            ),
            copy: format!("COPY {CHANGES} ({columns}, {spelling}panewise_deletes) FROM STDIN"),
            apply: format!(
                "DELETE FROM {name} t USING {last} WHERE panewise_deletes AND {same_key}; \
                 INSERT INTO {name} ({columns}) SELECT {columns} FROM {last} WHERE NOT panewise_deletes ON CONFLICT ({keys}) DO {action}"
            ),
        }
    }
}

pub(super) struct Loader<'a> {
    pub(super) transaction: &'a Transaction<'a>,
    pub(super) address: &'a Address,
    pub(super) table: &'a Table,
    /// Whether the table may have rows from the job's earlier transactions.
    pub(super) commits_repeatedly: bool,
}

impl Loader<'_> {
    async fn execute(&self, sql: &str) -> Result<()> {
        self.transaction
            .batch_execute(sql)
            .await
            .map_err(|error| explain_write(self.address, error))
    }

    async fn copy(
        &self,
        statements: &Statements,
        rows: impl IntoIterator<Item = Bytes>,
    ) -> Result<()> {
        let fault = |error| explain_write(self.address, error);
        let mut sink = pin!(
            self.transaction
                .copy_in(&statements.copy)
                .await
                .map_err(fault)?
        );
        for rows in rows {
            sink.send(rows).await.map_err(fault)?;
        }
        sink.finish().await.map(drop).map_err(fault)
    }

    /// Loads every row. An error of the kind `BadRecord` means that the server has rejected one.
    pub(super) async fn load_all(&self, blocks: Blocks<'_>, numbers: Range<usize>) -> Result<()> {
        let mut blocks = numbers
            .map(|number| Block::parse(number, blocks(number)?))
            .peekable();
        while let Some(Block { layout, rows, .. }) = blocks.next().transpose()? {
            let statements = Statements::new(self.table, &layout);
            self.execute(&statements.prepare).await?;
            let further =
                std::iter::from_fn(|| next_with(&layout, &mut blocks)).map(|block| block.rows);
            self.copy(&statements, std::iter::once(rows).chain(further))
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

    /// Loads the rows that the server takes, and adds the others to `rejects`.
    pub(super) async fn load_acceptable(
        &self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        rejects: &mut Rejects,
    ) -> Result<()> {
        // A deferred constraint would reject the commit, and no row in particular.
        self.execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
        let mut blocks = numbers
            .map(|number| Block::parse(number, blocks(number)?))
            .peekable();
        while let Some(first) = blocks.next().transpose()? {
            let statements = Statements::new(self.table, &first.layout);
            let has_keys = !first.layout.keys.is_empty();
            if has_keys {
                self.execute(&format!(
                    "{}; CREATE TEMPORARY TABLE {APPLIED} (LIKE {CHANGES})",
                    statements.prepare
                ))
                .await?;
            }
            let mut reject = |Rejected {
                                  position,
                                  row,
                                  error,
                              }| {
                if rejects.is_new(position.0, position.1) {
                    rejects.add(
                        &self.table.name,
                        first.layout.show_line(self.table, &row),
                        &error,
                    )?;
                }
                Ok(())
            };
            let mut orphans = self.bisect(&statements, &first, &mut reject).await?;
            while let Some(block) = next_with(&first.layout, &mut blocks) {
                orphans.extend(self.bisect(&statements, &block, &mut reject).await?);
            }
            self.retry(&statements, orphans)
                .await?
                .into_iter()
                .try_for_each(reject)?;
            if has_keys {
                self.check_keys(&first.layout, APPLIED).await?;
                self.execute(&format!("DROP TABLE {CHANGES}, {APPLIED}"))
                    .await?;
            }
        }
        Ok(())
    }

    /// Loads a block's rows in order. A range of them that the server rejects is loaded as two halves. It returns the appended
    /// rows that break a foreign key, since the rows that they refer to may yet follow.
    async fn bisect(
        &self,
        statements: &Statements,
        block: &Block,
        reject: &mut impl FnMut(Rejected) -> Result<()>,
    ) -> Result<Vec<Rejected>> {
        let mut orphans = Vec::new();
        let line_ends = memchr::memchr_iter(b'\n', &block.rows).map(|end| end + 1);
        let offsets = Vec::from_iter(std::iter::once(0).chain(line_ends));
        let mut pending = Vec::new();
        pending.push(0..offsets.len() - 1);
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
            let rejected = Rejected {
                position: (block.number, lines.start),
                row: rows,
                error,
            };
            if block.layout.keys.is_empty() && rejected.error.way_out() == Some(ADD_REFERENCED_ROW)
            {
                orphans.push(rejected);
            } else {
                reject(rejected)?;
            }
        }
        Ok(orphans)
    }

    /// Tries rows again, last first, for as long as the server takes any. Returns the rest.
    async fn retry(
        &self,
        statements: &Statements,
        mut rows: Vec<Rejected>,
    ) -> Result<Vec<Rejected>> {
        loop {
            let count = rows.len();
            let mut left = Vec::new();
            while let Some(rejected) = rows.pop() {
                if self
                    .try_rows(statements, rejected.row.clone())
                    .await?
                    .is_some()
                {
                    left.push(rejected);
                }
            }
            rows = left.into_iter().rev().collect();
            if rows.len() == count {
                return Ok(rows);
            }
        }
    }

    /// Loads some rows, or none of them if the server rejects one. It then returns the server's reason.
    async fn try_rows(&self, statements: &Statements, rows: Bytes) -> Result<Option<Error>> {
        self.execute("SAVEPOINT panewise").await?;
        let mut loaded = self.copy(statements, [rows]).await;
        let mut release = "RELEASE panewise".to_owned();
        if !statements.apply.is_empty() {
            if loaded.is_ok() {
                loaded = self
                    .execute(&format!(
                        "{}; INSERT INTO {APPLIED} TABLE {CHANGES}",
                        statements.apply
                    ))
                    .await;
            }
            // Outside a savepoint, emptying the table takes neither a new file nor a further lock.
            release += &format!("; TRUNCATE {CHANGES}");
        }
        match loaded {
            Ok(()) => self.execute(&release).await.map(|()| None),
            Err(error) if error.kind() == ErrorKind::BadRecord => self
                .execute(&format!("ROLLBACK TO panewise; {release}"))
                .await
                .map(|()| Some(error)),
            Err(error) => Err(error),
        }
    }

    /// Fails if two keys that differ in the job have become one row. `changes` holds the upserts that have been applied.
    async fn check_keys(&self, layout: &Layout, changes: &str) -> Result<()> {
        let name = &self.table.name;
        let keys = list(&layout.keys, str::to_owned, ", ");
        let stored_order = Vec::from_iter(
            layout
                .columns
                .iter()
                .filter(|column| layout.keys.contains(column))
                .cloned(),
        );
        let shown = |table: &str| {
            format!(
                "concat_ws(', ', {})",
                list(&stored_order, |key| format!("{table}.{key}"), ", ")
            )
        };
        let mut sql = format!(
            "SELECT min(coalesce(panewise_spelling, {key})), max(coalesce(panewise_spelling, {key})) FROM {changes} c \
             WHERE EXISTS (SELECT FROM {changes} WHERE panewise_spelling IS NOT NULL) GROUP BY {keys} \
             HAVING min(coalesce(panewise_spelling, '') COLLATE \"C\") <> max(coalesce(panewise_spelling, '') COLLATE \"C\")",
            key = format!("{} COLLATE \"C\"", shown("c")),
        );
        if self.commits_repeatedly {
            // A type such as `citext` keeps the spelling of the key that came first.
            sql += &format!(
                " UNION ALL SELECT {stored} COLLATE \"C\", {new} COLLATE \"C\" FROM {changes} c JOIN {name} t USING ({keys}) \
                 WHERE panewise_spelling IS NOT NULL AND {stored} COLLATE \"C\" <> {new} COLLATE \"C\"",
                stored = shown("t"),
                new = shown("c"),
            );
        }
        let pair = self
            .transaction
            .query_typed(&format!("{sql} LIMIT 1"), &[])
            .await;
        let Some(pair) = pair.map_err(|error| explain(self.address, error))?.pop() else {
            return Ok(());
        };
        let [one, other]: [String; 2] = [pair.get(0), pair.get(1)];
        let cause = format!(
            "the keys ({one}) and ({other}) differ in the job, and would be one row of {name}"
        );
        Err(Error::refused("value_would_change", cause).help(format_args!(
            "give ({keys}) types that tell them apart, such as text, and run the job again; or convert the key to the columns' types \
             before grouping, and start afresh"
        )))
    }
}
