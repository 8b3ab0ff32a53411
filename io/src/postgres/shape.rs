//! The columns of a captured table, and which of them the job reads.

use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::catalog::{Alteration, Catalog, reads_the_same};
use super::table::{Declared, Table};

/// The advice for a job whose log no longer agrees with its table.
pub(super) const NEW_SNAPSHOT: &str = "take a new snapshot: drop the slot if it exists, empty the job's outputs, and start it with a new \
    --checkpoint-dir and --allow-duplicates";

/// The table as the snapshot saw it. A retraction must equal its insertion, so rows from the log are read in this shape too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct Shape {
    pub(super) oid: u32,
    /// Each with its type as it is declared, and as it is read, which for a domain is the one beneath.
    pub(super) columns: Vec<(String, Declared, u32)>,
    /// What the catalog has last said. A position of format 1 may lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) catalog: Option<Catalog>,
}

/// The names of the columns that the job reads, or `None` if it reads all.
#[derive(Clone, Debug)]
pub(super) struct Selection(pub(super) Option<Vec<String>>);

impl Selection {
    pub(super) fn has(&self, column: &str) -> bool {
        self.0
            .as_ref()
            .is_none_or(|names| names.iter().any(|name| name == column))
    }
}

/// The columns that the job reads, and where each is in the rows of the log.
#[derive(Default)]
pub(super) struct Projection {
    pub(super) columns: Vec<(String, Type)>,
    pub(super) positions: Vec<usize>,
}

fn altered(table: &Table, column: &str, change: Alteration) -> Error {
    let cause = format!(
        "the column `{column}` of {}, which the job reads, {} since the snapshot, and the log has no rows for that",
        table.name,
        change.text()
    );
    let error = Error::refused("input_changed", cause);
    match change {
        Alteration::Rewritten => error.help(format_args!(
            "{NEW_SNAPSHOT}; or, if no value has changed, run the job once with --allow-data-loss"
        )),
        _ => error.help(NEW_SNAPSHOT),
    }
}

impl Shape {
    /// Fails if the log has lost a column that the job reads, or has it with another type.
    pub(super) fn project(
        &self,
        table: &Table,
        selection: &Selection,
        logged: &[(&str, Declared)],
    ) -> Result<Projection> {
        let mut projection = Projection::default();
        for (name, declared, oid) in self.columns.iter().filter(|(name, ..)| selection.has(name)) {
            // The client knows no type of the database's own, such as an enum or an array of those.
            let is_array = table
                .columns
                .iter()
                .any(|column| column.name == *name && column.is_array);
            let kind = Type::from_oid(*oid).unwrap_or(if is_array {
                Type::TEXT_ARRAY
            } else {
                Type::TEXT
            });
            let position = logged.iter().position(|(own, _)| own == name);
            let position = position.ok_or_else(|| altered(table, name, Alteration::Dropped))?;
            if !reads_the_same(*declared, logged[position].1, &kind) {
                return Err(altered(table, name, Alteration::Retyped));
            }
            projection.columns.push((name.clone(), kind));
            projection.positions.push(position);
        }
        Ok(projection)
    }

    /// Compares it with the catalog as that is `now`, and fails if a column that the job reads has been altered.
    pub(super) fn update(
        &mut self,
        table: &Table,
        selection: &Selection,
        now: &Catalog,
        accepts_rewrites: bool,
    ) -> Result<()> {
        let mut catalog = self.catalog.as_ref().unwrap_or(now).updated(now);
        if accepts_rewrites {
            catalog.accept_rewrites();
            catalog = catalog.updated(now);
        }
        for (name, ..) in self.columns.iter().filter(|(name, ..)| selection.has(name)) {
            if let Some(change) = catalog
                .get(name)
                .map_or(Some(Alteration::Dropped), |attribute| attribute.change)
            {
                return Err(altered(table, name, change));
            }
        }
        self.catalog = Some(catalog);
        Ok(())
    }
}

/// The columns in the catalog that the job would read and that are not `captured`. It fails if the job names one of them.
pub(super) fn left_out(
    table: &Table,
    selection: &Selection,
    now: &Catalog,
    captured: &[&str],
) -> Result<Vec<String>> {
    let names = now.attributes.iter().map(|attribute| &attribute.name);
    let names = Vec::from_iter(
        names
            .filter(|name| selection.has(name) && !captured.contains(&name.as_str()))
            .cloned(),
    );
    match names.first() {
        Some(name) if selection.0.is_some() => {
            let cause = format!(
                "the column `{name}` of {}, which the job reads, is generated or has been added since the snapshot, so the log \
                 does not have all its values",
                table.name
            );
            Err(Error::refused("input_changed", cause).help(format_args!(
                "compute a generated column in the job; for an added one, {NEW_SNAPSHOT}"
            )))
        }
        _ => Ok(names),
    }
}
