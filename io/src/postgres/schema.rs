//! The schema of a table whose changes are captured, and the columns of it that the job reads.
//!
//! "The log" is PostgreSQL's write-ahead log, and "the snapshot" is the initial read of the table.
//!
//! A *rewrite* is the server's copying of a table to a new file, as by `ALTER COLUMN … TYPE`, which
//! can change values without logging the rows.

use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::catalog::{Alteration, Catalog, has_same_text_format};
use super::decode::RowColumn;
use super::pgoutput::LoggedColumn;
use super::table::{SqlType, Table};

/// The advice for a job whose changes from the log can no longer reproduce the table's contents.
pub(super) const NEW_SNAPSHOT_HELP: &str = "take a new snapshot: drop the slot if it exists, \
    empty the job's outputs, and start it with a new --checkpoint-dir and --allow-duplicates";

/// The table's schema at the time of the snapshot, which checkpoints store.
///
/// An update or a delete is emitted as a *retraction* of the old row, which must equal the element
/// that was emitted when that row was inserted. So rows from the log are decoded with this schema
/// too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct SnapshotSchema {
    /// The table's oid.
    pub(super) oid: u32,
    /// For each column: its name, its declared type, and the oid of the type that it is decoded
    /// as, which for a domain is the base type.
    pub(super) columns: Vec<(String, SqlType, u32)>,
    /// The table's entries in PostgreSQL's system catalog, as last read. A checkpoint in version 1
    /// of the checkpoint format may lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) catalog: Option<Catalog>,
}

/// The columns that the job reads.
#[derive(Clone, Debug)]
pub(super) enum Selection {
    All,
    Named(Vec<String>),
}

impl Selection {
    pub(super) fn contains(&self, column: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|name| name == column),
        }
    }
}

/// The columns that the job reads, and where to find them in the rows of the log.
#[derive(Default)]
pub(super) struct Projection {
    pub(super) columns: Vec<RowColumn>,
    /// For each of `columns`, its index in a row of the log.
    pub(super) log_indexes: Vec<usize>,
}

/// Returns the error for an altered column that the job reads.
fn altered_error(table: &Table, column: &str, alteration: Alteration) -> Error {
    let cause = format!(
        "the column `{column}` of {}, which the job reads, {} since the snapshot, and the log has no rows for that",
        table.name,
        alteration.description()
    );
    let error = Error::refused("input_changed", cause);
    match alteration {
        Alteration::Rewritten => error.help(format_args!(
            "{NEW_SNAPSHOT_HELP}; or, if no value has changed, run the job once with --allow-data-loss"
        )),
        _ => error.help(NEW_SNAPSHOT_HELP),
    }
}

impl SnapshotSchema {
    pub(super) fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(name, ..)| name.as_str())
    }

    /// Finds the selected columns among those in the log. Fails if the log lacks a selected column,
    /// or has it with another type.
    pub(super) fn project(
        &self,
        table: &Table,
        selection: &Selection,
        logged: &[LoggedColumn<'_>],
    ) -> Result<Projection> {
        let mut projection = Projection::default();
        for (name, declared_type, decoded_oid) in &self.columns {
            if !selection.contains(name) {
                continue;
            }
            // The client library knows no user-defined type, such as an enum or an array of enums,
            // so those are decoded as text.
            let is_array = table
                .columns
                .iter()
                .any(|column| column.name == *name && column.is_array);
            let fallback = if is_array {
                Type::TEXT_ARRAY
            } else {
                Type::TEXT
            };
            let sql_type = Type::from_oid(*decoded_oid).unwrap_or(fallback);
            let Some(index) = logged.iter().position(|column| column.name == name) else {
                return Err(altered_error(table, name, Alteration::Dropped));
            };
            if !has_same_text_format(*declared_type, logged[index].sql_type, &sql_type) {
                return Err(altered_error(table, name, Alteration::Retyped));
            }
            projection.columns.push(RowColumn {
                name: name.clone(),
                sql_type,
            });
            projection.log_indexes.push(index);
        }
        Ok(projection)
    }

    /// Updates the stored catalog entries from the `current` ones. Fails if a selected column has
    /// been altered. With `accepts_rewrites`, which `--allow-data-loss` sets, a rewrite of the
    /// table's file on the server does not count as an alteration.
    pub(super) fn update_catalog(
        &mut self,
        table: &Table,
        selection: &Selection,
        current: &Catalog,
        accepts_rewrites: bool,
    ) -> Result<()> {
        let mut catalog = self.catalog.as_ref().unwrap_or(current).updated(current);
        if accepts_rewrites {
            // A column that was marked as altered has kept its old entry, so update once more.
            catalog.accept_rewrites();
            catalog = catalog.updated(current);
        }
        for name in self.column_names().filter(|name| selection.contains(name)) {
            let alteration = match catalog.attribute(name) {
                Some(attribute) => attribute.alteration,
                None => Some(Alteration::Dropped),
            };
            if let Some(alteration) = alteration {
                return Err(altered_error(table, name, alteration));
            }
        }
        self.catalog = Some(catalog);
        Ok(())
    }
}

/// Returns the selected columns that are in the catalog but are not `captured`, because they are
/// generated or were added after the snapshot. Fails if the job asks for such a column by name.
pub(super) fn uncaptured_columns(
    table: &Table,
    selection: &Selection,
    catalog: &Catalog,
    captured: &[&str],
) -> Result<Vec<String>> {
    let names: Vec<_> = catalog
        .attributes
        .iter()
        .map(|attribute| &attribute.name)
        .filter(|name| selection.contains(name) && !captured.contains(&name.as_str()))
        .cloned()
        .collect();
    if let Selection::Named(_) = selection
        && let Some(name) = names.first()
    {
        let cause = format!(
            "the column `{name}` of {}, which the job reads, is generated or \
             has been added since the snapshot, so the log does not have all its values",
            table.name
        );
        return Err(Error::refused("input_changed", cause).help(format_args!(
            "compute a generated column in the job; for an added one, {NEW_SNAPSHOT_HELP}"
        )));
    }
    Ok(names)
}
