//! The description of a table, which is read from PostgreSQL's system catalog.

use panewise_sdk::Result;
use tokio_postgres::{Client, Row};

use super::connection::sql_error;
use crate::service::{Address, permanent_error};

/// A table, with the facts that the sink and change data capture need.
pub(super) struct Table {
    pub(super) oid: u32,
    /// The schema's name, quoted for SQL.
    pub(super) schema: String,
    /// The table's name with the schema in front, quoted for SQL.
    pub(super) name: String,
    /// Whether this is an ordinary table, as opposed to a view or a partitioned table, for example.
    pub(super) is_plain: bool,
    /// Whether the write-ahead log has the whole old row of each update and delete
    /// (`REPLICA IDENTITY FULL`).
    pub(super) logs_old_rows: bool,
    /// The columns, except for generated ones.
    pub(super) columns: Vec<Column>,
    /// The sorted column names of each unique index that `ON CONFLICT` can use.
    pub(super) unique_keys: Vec<Vec<String>>,
}

/// A type's oid, and its modifier, such as a length. Checkpoints store this as a pair.
pub(super) type SqlType = (u32, i32);

/// A column of a [`Table`].
pub(super) struct Column {
    pub(super) name: String,
    pub(super) declared_type: SqlType,
    /// The declared type's name in SQL, such as `numeric(10,2)`.
    pub(super) type_name: String,
    /// The type that remains once every SQL domain has been replaced by its underlying type. For an
    /// array, this is the type of the elements.
    pub(super) base_type: SqlType,
    pub(super) is_array: bool,
    /// Whether the base type is `json` or `jsonb`.
    pub(super) is_json: bool,
    /// Whether the base type is `bytea`.
    pub(super) is_bytes: bool,
    /// Whether the base type holds text, as opposed to values that are parsed from text.
    pub(super) is_text: bool,
    /// Whether the base type is an enum.
    pub(super) is_enum: bool,
    /// Whether an SQL sequence fills the column, as for `serial` and identity columns.
    pub(super) is_serial: bool,
    /// Whether every row must give the column a value, because it is `NOT NULL` and has no default.
    pub(super) is_required: bool,
    pub(super) is_nullable: bool,
    /// Whether different texts are always different values. That is not so in `citext`, or under a
    /// nondeterministic collation.
    pub(super) compares_bytewise: bool,
}

/// The query for the table with the name `$1`.
const TABLE_QUERY: &str = "SELECT c.oid, quote_ident(nspname), format('%I.%I', nspname, relname), \
    relkind = 'r', relreplident = 'f' \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";

/// The query for the columns of the table with the oid `$1`. The subquery `base` follows domains
/// and array types down to the base type.
const COLUMNS_QUERY: &str = "SELECT attname::text AS name, \
    atttypid, atttypmod, format_type(atttypid, atttypmod) AS type_name, \
    b.oid AS base_oid, base.modifier AS base_modifier, base.is_array, \
    b.typname IN ('json', 'jsonb') AS is_json, \
    b.typname = 'bytea' AS is_bytes, \
    b.typcategory = 'S' AS is_text, b.typcategory = 'E' AS is_enum, \
    attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) LIKE 'nextval(%', false) AS is_serial, \
    attnotnull AND NOT atthasdef AND attidentity = '' AS is_required, \
    NOT attnotnull AS is_nullable, \
    (b.typname IN ('text', 'varchar') OR b.typcategory = 'E') \
        AND coalesce(collisdeterministic, true) AS compares_bytewise \
    FROM pg_attribute CROSS JOIN LATERAL (\
        WITH RECURSIVE chain (id, modifier, is_array, depth) AS (\
            SELECT atttypid, atttypmod, false, 0 UNION ALL \
            SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, \
                greatest(modifier, typtypmod), is_array OR typtype <> 'd', depth + 1 \
            FROM chain JOIN pg_type t ON t.oid = id \
            WHERE typtype = 'd' OR (typcategory = 'A' AND typelem <> 0)) \
        SELECT * FROM chain ORDER BY depth DESC LIMIT 1) base \
    JOIN pg_type b ON b.oid = base.id \
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) \
    LEFT JOIN pg_collation c ON c.oid = attcollation \
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum";

/// The query for [`Table::unique_keys`] of the table with the oid `$1`.
const UNIQUE_KEYS_QUERY: &str = "SELECT ARRAY(SELECT attname::text FROM pg_attribute \
        WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) \
        ORDER BY attname) \
    FROM pg_index WHERE indrelid = $1 AND indisunique AND indimmediate AND indisvalid \
    AND indpred IS NULL AND indexprs IS NULL";

impl Column {
    /// Reads a row of [`COLUMNS_QUERY`].
    fn from_row(row: &Row) -> Self {
        Self {
            name: row.get("name"),
            declared_type: (row.get("atttypid"), row.get("atttypmod")),
            type_name: row.get("type_name"),
            base_type: (row.get("base_oid"), row.get("base_modifier")),
            is_array: row.get("is_array"),
            is_json: row.get("is_json"),
            is_bytes: row.get("is_bytes"),
            is_text: row.get("is_text"),
            is_enum: row.get("is_enum"),
            is_serial: row.get("is_serial"),
            is_required: row.get("is_required"),
            is_nullable: row.get("is_nullable"),
            compares_bytewise: row.get("compares_bytewise"),
        }
    }
}

impl Table {
    /// Looks up the table with this name, and fails if there is none.
    pub(super) async fn describe(client: &Client, address: &Address, name: &str) -> Result<Self> {
        if name.contains("://") {
            return Err(permanent_error("a URL is given as the name of the table")
                .help("give the URL first, and then the name"));
        }
        let to_error = |error| sql_error(address, error);
        let Some(row) = client
            .query_opt(TABLE_QUERY, &[&name])
            .await
            .map_err(to_error)?
        else {
            return Err(permanent_error(format_args!("there is no table `{name}` in {address}")).help(
                "create it, or name it with its schema; capital letters need double quotes, as in SQL",
            ));
        };
        let oid: u32 = row.get(0);
        let columns = client
            .query(COLUMNS_QUERY, &[&oid])
            .await
            .map_err(to_error)?;
        let keys = client
            .query(UNIQUE_KEYS_QUERY, &[&oid])
            .await
            .map_err(to_error)?;
        Ok(Self {
            oid,
            schema: row.get(1),
            name: row.get(2),
            is_plain: row.get(3),
            logs_old_rows: row.get(4),
            columns: columns.iter().map(Column::from_row).collect(),
            unique_keys: keys.iter().map(|row| row.get(0)).collect(),
        })
    }

    /// Returns the index of the column with this name or, failing that, with this name in lower
    /// case.
    pub(super) fn column_index(&self, name: &str) -> Option<usize> {
        let find = |name: &str| self.columns.iter().position(|column| column.name == name);
        find(name).or_else(|| find(&name.to_lowercase()))
    }
}
