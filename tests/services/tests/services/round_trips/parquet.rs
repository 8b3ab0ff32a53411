//! A Parquet file, which DuckDB fills and inspects.

use std::fs;
use std::path::PathBuf;

use super::formats::{Store, from_json, to_json};
use super::values::{Case, Kind, Row};
use crate::support::duckdb;

/// The file `rows.parquet` in a folder.
pub struct ParquetFile(pub PathBuf);

/// Returns DuckDB's type for a kind, and its field in a Parquet schema, with `_` for the name.
fn types_of(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Boolean => ("BOOLEAN", "boolean _;"),
        Kind::Integer => ("BIGINT", "int64 _;"),
        Kind::Decimal => (
            "DECIMAL(38, 12)",
            "fixed_len_byte_array(16) _ (DECIMAL(38,12));",
        ),
        Kind::Float => ("DOUBLE", "double _;"),
        Kind::Text => ("VARCHAR", "binary _ (STRING);"),
        Kind::Date => ("DATE", "int32 _ (DATE);"),
        Kind::TimeOfDay => ("TIME", "int64 _ (TIME(MICROS,false));"),
        Kind::Instant => ("TIMESTAMPTZ", "int64 _ (TIMESTAMP(MICROS,true));"),
        Kind::LocalDateTime => ("TIMESTAMP", "int64 _ (TIMESTAMP(MICROS,false));"),
        Kind::Uuid => ("UUID", "fixed_len_byte_array(16) _ (UUID);"),
        // DuckDB reads bytes from JSON as their hexadecimal text.
        Kind::Bytes => ("VARCHAR", "binary _;"),
        Kind::List => (
            "VARCHAR[]",
            "group _ (LIST) { repeated group list { optional binary element (STRING); } }",
        ),
        Kind::Map => (
            "MAP(VARCHAR, BIGINT)",
            "group _ (MAP) { repeated group key_value { required binary key (STRING); optional int64 value; } }",
        ),
        Kind::Struct => (
            "STRUCT(a BIGINT, b VARCHAR)",
            "group _ { optional int64 a; optional binary b (STRING); }",
        ),
    }
}

impl Store for ParquetFile {
    fn write_options(&self) -> String {
        let fields = Kind::ALL.map(|kind| {
            let field = types_of(kind).1;
            field.replace(" _", &format!(" {}", kind.column()))
        });
        format!(
            "{}, schema: 'message row {{ required int64 id; optional {} }}'",
            self.read_options(),
            fields.join(" optional ")
        )
    }

    fn read_options(&self) -> String {
        format!("type: parquet, path: {:?}", self.0.join("rows.parquet"))
    }

    fn fill(&self, cases: &[&Case]) {
        let lines = cases
            .iter()
            .map(|case| to_json(case, Kind::is_nested) + "\n");
        fs::write(self.0.join("cases.jsonl"), lines.collect::<String>()).unwrap();
        let columns = Kind::ALL.map(|kind| format!("{}: '{}'", kind.column(), types_of(kind).0));
        let sql = format!(
            "COPY (SELECT * REPLACE (unhex(bytes_value[3:]) AS bytes_value) \
             FROM read_json('cases.jsonl', columns = {{id: 'BIGINT', {}}})) TO 'rows.parquet'",
            columns.join(", ")
        );
        duckdb(&self.0, &sql);
    }

    fn rows(&self) -> Vec<Row> {
        let fields = Kind::ALL.map(|kind| {
            let name = kind.column();
            let time =
                format!("strftime(make_timestamp(epoch_us({name})), '%Y-%m-%dT%H:%M:%S.%f')");
            let value = match kind {
                Kind::Instant => format!("{time} || 'Z'"),
                Kind::LocalDateTime => time,
                Kind::Bytes => format!("'\\x' || lower(hex({name}))"),
                _ if kind.is_nested() => name.clone(),
                _ => format!("{name}::VARCHAR"),
            };
            format!("{name}: {value}")
        });
        let sql = format!(
            "SELECT to_json({{id: id, {}}}) FROM 'rows.parquet'",
            fields.join(", ")
        );
        duckdb(&self.0, &sql).lines().map(from_json).collect()
    }
}
