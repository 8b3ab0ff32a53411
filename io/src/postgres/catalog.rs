//! Notices the changes to a captured table that the log has no rows for, by comparing what the catalog says over time.

use panewise_sdk::Result;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::connection::explain;
use super::table::Declared;
use crate::service::Address;

const ATTRIBUTES: &str = "SELECT relfilenode, attname::text, attnum, atttypid, atttypmod, a.xmin::text, atthasmissing, d.oid, \
    ARRAY(SELECT e.oid || ' ' || enumlabel FROM pg_enum e WHERE enumtypid IN (t.oid, t.typelem, t.typbasetype)) \
    FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid \
    LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum) \
    WHERE c.oid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum";

/// A table's columns, generated ones included.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Catalog {
    /// The number of the table's file. It changes whenever the table is rewritten, which `VACUUM FULL` does too.
    pub(super) file: u32,
    pub(super) attributes: Vec<Attribute>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Attribute {
    pub(super) name: String,
    /// A column that is dropped and added again gets a new number.
    number: i16,
    declared: Declared,
    /// The transaction that last changed its definition.
    version: String,
    /// Whether older rows have their value from the catalog. Any rewrite ends that, and so changes the version.
    has_missing_values: bool,
    /// The oid of its default, which `ALTER … TYPE` makes anew.
    default: Option<u32>,
    /// The oid and the label of each value, if it holds an enum.
    labels: Vec<String>,
    /// How its values have come to differ from those in the snapshot and the log, if they have.
    pub(super) change: Option<Alteration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Alteration {
    Dropped,
    Retyped,
    Rewritten,
    Relabelled,
}

impl Alteration {
    pub(super) fn text(self) -> &'static str {
        match self {
            Self::Dropped => "has been dropped or renamed",
            Self::Retyped => "has been given another type",
            Self::Rewritten => "has been altered, and the table rewritten,",
            Self::Relabelled => "has had a value of its enum renamed",
        }
    }
}

/// Whether a column's values read the same under both types. Another length changes no text.
pub(super) fn reads_the_same(then: Declared, now: Declared, read_as: &Type) -> bool {
    then == now || (*read_as == Type::VARCHAR && then.0 == now.0)
}

impl Attribute {
    fn alteration(&self, now: &Self, is_rewritten: bool) -> Option<Alteration> {
        let has_only_got_its_values = self.has_missing_values
            && !now.has_missing_values
            && self.default.is_some()
            && self.default == now.default;
        if self.number != now.number {
            Some(Alteration::Dropped)
        } else if !reads_the_same(
            self.declared,
            now.declared,
            &Type::from_oid(self.declared.0).unwrap_or(Type::TEXT),
        ) {
            Some(Alteration::Retyped)
        } else if self.labels.iter().any(|label| !now.labels.contains(label)) {
            Some(Alteration::Relabelled)
        } else if is_rewritten && self.version != now.version && !has_only_got_its_values {
            Some(Alteration::Rewritten)
        } else {
            None
        }
    }
}

impl Catalog {
    pub(super) async fn read(client: &Client, address: &Address, table: u32) -> Result<Self> {
        let rows = client
            .query_typed(ATTRIBUTES, &[(&table, Type::OID)])
            .await
            .map_err(|error| explain(address, error))?;
        let attributes = rows.iter().map(|row| Attribute {
            name: row.get(1),
            number: row.get(2),
            declared: (row.get(3), row.get(4)),
            version: row.get(5),
            has_missing_values: row.get(6),
            default: row.get(7),
            labels: row.get(8),
            change: None,
        });
        Ok(Self {
            file: rows.first().map_or(0, |row| row.get(0)),
            attributes: attributes.collect(),
        })
    }

    pub(super) fn get(&self, column: &str) -> Option<&Attribute> {
        self.attributes
            .iter()
            .find(|attribute| attribute.name == column)
    }

    /// Its columns as they are `now`. One that has been altered stays as it was, and is marked.
    pub(super) fn updated(&self, now: &Self) -> Self {
        let mut attributes = self.attributes.clone();
        for attribute in attributes
            .iter_mut()
            .filter(|attribute| attribute.change.is_none())
        {
            let Some(current) = now.get(&attribute.name) else {
                attribute.change = Some(Alteration::Dropped);
                continue;
            };
            match attribute.alteration(current, self.file != now.file) {
                None => *attribute = current.clone(),
                change => attribute.change = change,
            }
        }
        Self {
            file: now.file,
            attributes,
        }
    }

    /// Takes the user's word that rewriting the table has changed no value.
    pub(super) fn accept_rewrites(&mut self) {
        for attribute in &mut self.attributes {
            attribute
                .change
                .take_if(|change| *change == Alteration::Rewritten);
        }
    }
}
