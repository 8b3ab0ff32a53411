//! Detects schema changes that alter the values of a table under change data capture without
//! leaving rows in the write-ahead log, such as `ALTER COLUMN … TYPE`. It does so by comparing the
//! table's entries in the system catalog over time.
//!
//! A *rewrite* is the server's copying of a table to a new file.

use panewise_sdk::Result;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::connection::sql_error;
use super::table::SqlType;
use crate::service::Address;

/// The query for the columns of the table with the oid `$1`. Each row starts with the table's file
/// number, followed by the fields of [`Attribute`].
const ATTRIBUTES_QUERY: &str = "SELECT relfilenode, attname::text, attnum, atttypid, atttypmod, \
    a.xmin::text, atthasmissing, d.oid, \
    ARRAY(SELECT e.oid || ' ' || enumlabel FROM pg_enum e \
        WHERE enumtypid IN (t.oid, t.typelem, t.typbasetype)) \
    FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid \
    LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum) \
    WHERE c.oid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum";

/// A table's entries in the system catalog at one time, which checkpoints store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Catalog {
    /// The number of the table's file. It changes whenever the table is rewritten, even by
    /// `VACUUM FULL`.
    pub(super) file: u32,
    /// The table's columns, including generated ones.
    pub(super) attributes: Vec<Attribute>,
}

/// A column's entry in `pg_attribute`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Attribute {
    pub(super) name: String,
    /// The column's number. A column that is dropped and added again gets a new number.
    number: i16,
    #[serde(rename = "declared")]
    declared_type: SqlType,
    /// The id of the transaction that last changed the column's definition.
    version: String,
    /// Whether rows from before the column was added get their value from the catalog. Any rewrite
    /// of the table stores the value in those rows, and so changes `version`.
    has_missing_values: bool,
    /// The oid of the column's default, which `ALTER … TYPE` replaces with a new one.
    default: Option<u32>,
    /// The oid and the label of each of the enum's values, if the column holds an enum.
    labels: Vec<String>,
    /// The reason why the column's values differ from those in the initial snapshot of the table
    /// and in the write-ahead log, if any.
    #[serde(rename = "change")]
    pub(super) alteration: Option<Alteration>,
}

/// A schema change that may have changed a column's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Alteration {
    /// The column has been dropped or renamed.
    Dropped,
    /// The column has been given a type whose values may have different text.
    Retyped,
    /// The column's definition has changed and the table has been rewritten, as by
    /// `ALTER COLUMN … TYPE … USING`.
    Rewritten,
    /// A value of the column's enum has been renamed.
    Relabelled,
}

impl Alteration {
    /// Returns the phrase that follows the column's name in an error message.
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Dropped => "has been dropped or renamed",
            Self::Retyped => "has been given another type",
            Self::Rewritten => "has been altered, and the table rewritten,",
            Self::Relabelled => "has had a value of its enum renamed",
        }
    }
}

/// Returns whether a column's values have the same text under its `old` and its `new` type.
/// Changing the length of a `varchar` changes no text. A `SqlType` is a type's oid and its
/// modifier, such as a length. `decoded_as` is the type that the values are read as.
pub(super) fn has_same_text_format(old: SqlType, new: SqlType, decoded_as: &Type) -> bool {
    let (old_oid, _) = old;
    let (new_oid, _) = new;
    old == new || (*decoded_as == Type::VARCHAR && old_oid == new_oid)
}

impl Attribute {
    /// Returns how the column has been altered between this entry and the `current` one.
    fn compare(&self, current: &Self, is_table_rewritten: bool) -> Option<Alteration> {
        // A rewrite that only stores the catalog's value in the older rows (see
        // `has_missing_values`) changes `version`, but no value.
        let only_stored_missing_values = self.has_missing_values
            && !current.has_missing_values
            && self.default.is_some()
            && self.default == current.default;
        let (type_oid, _) = self.declared_type;
        let decoded_as = Type::from_oid(type_oid).unwrap_or(Type::TEXT);
        if self.number != current.number {
            Some(Alteration::Dropped)
        } else if !has_same_text_format(self.declared_type, current.declared_type, &decoded_as) {
            Some(Alteration::Retyped)
        } else if self
            .labels
            .iter()
            .any(|label| !current.labels.contains(label))
        {
            Some(Alteration::Relabelled)
        } else if is_table_rewritten
            && self.version != current.version
            && !only_stored_missing_values
        {
            Some(Alteration::Rewritten)
        } else {
            None
        }
    }
}

impl Catalog {
    /// Reads a table's current entries from the server.
    pub(super) async fn read(client: &Client, address: &Address, table_oid: u32) -> Result<Self> {
        let rows = client
            .query_typed(ATTRIBUTES_QUERY, &[(&table_oid, Type::OID)])
            .await
            .map_err(|error| sql_error(address, error))?;
        let attributes = rows.iter().map(|row| Attribute {
            name: row.get(1),
            number: row.get(2),
            declared_type: (row.get(3), row.get(4)),
            version: row.get(5),
            has_missing_values: row.get(6),
            default: row.get(7),
            labels: row.get(8),
            alteration: None,
        });
        Ok(Self {
            file: rows.first().map_or(0, |row| row.get(0)),
            attributes: attributes.collect(),
        })
    }

    /// Returns the entry of the column with this name.
    pub(super) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes
            .iter()
            .find(|attribute| attribute.name == name)
    }

    /// Returns this catalog's columns with their `current` entries. A column that has been altered
    /// keeps its old entry, with the alteration recorded in it.
    pub(super) fn updated(&self, current: &Self) -> Self {
        let is_table_rewritten = self.file != current.file;
        let mut attributes = self.attributes.clone();
        for attribute in &mut attributes {
            if attribute.alteration.is_some() {
                continue;
            }
            let Some(current_attribute) = current.attribute(&attribute.name) else {
                attribute.alteration = Some(Alteration::Dropped);
                continue;
            };
            match attribute.compare(current_attribute, is_table_rewritten) {
                Some(alteration) => attribute.alteration = Some(alteration),
                None => *attribute = current_attribute.clone(),
            }
        }
        Self {
            file: current.file,
            attributes,
        }
    }

    /// Forgets the recorded rewrites, because the user has confirmed with `--allow-data-loss` that
    /// they changed no value.
    pub(super) fn accept_rewrites(&mut self) {
        for attribute in &mut self.attributes {
            if attribute.alteration == Some(Alteration::Rewritten) {
                attribute.alteration = None;
            }
        }
    }
}
