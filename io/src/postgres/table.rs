//! What the catalog says about a table.

use panewise_sdk::Result;
use tokio_postgres::Client;

use super::connection::explain;
use crate::service::{Address, refused};

pub(super) struct Table {
    pub(super) oid: u32,
    /// These two are quoted, and the name has the schema in front.
    pub(super) schema: String,
    pub(super) name: String,
    pub(super) is_plain: bool,
    /// Whether the log has the whole old row of an update or a delete.
    pub(super) logs_old_rows: bool,
    /// Without those that are computed from others.
    pub(super) columns: Vec<Column>,
    /// The columns of each unique index that `ON CONFLICT` can use, in order of name.
    pub(super) keys: Vec<Vec<String>>,
}

/// A type and its modifier, such as a length.
pub(super) type Declared = (u32, i32);

pub(super) struct Column {
    pub(super) name: String,
    pub(super) declared: Declared,
    /// The declared type as SQL spells it.
    pub(super) type_name: String,
    pub(super) is_array: bool,
    /// Whether the base type is `json` or `jsonb`.
    pub(super) is_json: bool,
    /// Whether the base type is `bytea`.
    pub(super) is_bytes: bool,
    /// Whether a sequence fills it.
    pub(super) is_serial: bool,
    /// Whether a row must give it a value.
    pub(super) is_required: bool,
    pub(super) takes_null: bool,
    /// The type beneath all domains. For an array, this is the type of the elements.
    pub(super) base: Declared,
    /// Whether it holds text, as opposed to values that are parsed from text.
    pub(super) is_text: bool,
    /// Whether two texts that differ are different values, which they are not in `citext` or under some collations.
    pub(super) compares_bytes: bool,
}

const TABLE: &str = "SELECT c.oid, quote_ident(nspname), format('%I.%I', nspname, relname), relkind = 'r', relreplident = 'f' \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";
const COLUMNS: &str = "SELECT attname::text, b.typname IN ('json', 'jsonb'), base.is_array, b.typname = 'bytea', \
    attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) LIKE 'nextval(%', false), \
    attnotnull AND NOT atthasdef AND attidentity = '', NOT attnotnull, atttypid, atttypmod, \
    b.oid, base.modifier, b.typcategory IN ('S', 'E'), \
    (b.typname IN ('text', 'varchar') OR b.typcategory = 'E') AND coalesce(collisdeterministic, true), \
    format_type(atttypid, atttypmod) \
    FROM pg_attribute CROSS JOIN LATERAL (\
        WITH RECURSIVE chain (id, modifier, is_array, depth) AS (\
            SELECT atttypid, atttypmod, false, 0 UNION ALL \
            SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, \
                greatest(modifier, typtypmod), is_array OR typtype <> 'd', depth + 1 \
            FROM chain JOIN pg_type t ON t.oid = id \
            WHERE typtype = 'd' OR (typcategory = 'A' AND typelem <> 0)) \
        SELECT * FROM chain ORDER BY depth DESC LIMIT 1) base \
    JOIN pg_type b ON b.oid = base.id \
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) LEFT JOIN pg_collation c ON c.oid = attcollation \
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum";
const KEYS: &str = "SELECT ARRAY(SELECT attname::text FROM pg_attribute \
    WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) ORDER BY attname) \
    FROM pg_index WHERE indrelid = $1 AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL";

impl Table {
    pub(super) async fn describe(client: &Client, address: &Address, name: &str) -> Result<Self> {
        if name.contains("://") {
            return Err(refused("it has a URL for the name of its table")
                .help("give the URL first, and then the name"));
        }
        let fault = |error| explain(address, error);
        let Some(row) = client.query_opt(TABLE, &[&name]).await.map_err(fault)? else {
            return Err(refused(format_args!("there is no table `{name}` in {address}")).help(
                "create it, or name it with its schema; capital letters need double quotes, as in SQL",
            ));
        };
        let oid: u32 = row.get(0);
        let columns = client
            .query(COLUMNS, &[&oid])
            .await
            .map_err(fault)?
            .into_iter()
            .map(|row| Column {
                name: row.get(0),
                is_json: row.get(1),
                is_array: row.get(2),
                is_bytes: row.get(3),
                is_serial: row.get(4),
                is_required: row.get(5),
                takes_null: row.get(6),
                declared: (row.get(7), row.get(8)),
                base: (row.get(9), row.get(10)),
                is_text: row.get(11),
                compares_bytes: row.get(12),
                type_name: row.get(13),
            });
        let columns = columns.collect();
        let keys = client
            .query(KEYS, &[&oid])
            .await
            .map_err(fault)?
            .iter()
            .map(|row| row.get(0))
            .collect();
        Ok(Self {
            oid,
            schema: row.get(1),
            name: row.get(2),
            is_plain: row.get(3),
            logs_old_rows: row.get(4),
            columns,
            keys,
        })
    }

    pub(super) fn position(&self, column: &str) -> Option<usize> {
        let find = |name: &str| self.columns.iter().position(|column| column.name == name);
        find(column).or_else(|| find(&column.to_lowercase()))
    }
}
