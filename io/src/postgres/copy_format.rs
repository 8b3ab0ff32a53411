//! The format of the sink's blocks, which checkpoints store.
//!
//! A *block* is a buffer of encoded rows that wait to be written. It starts with its [`Layout`], as
//! one line of JSON. Each further line is a row in the text format of PostgreSQL's `COPY`: values
//! are separated by tabs, and `\N` is null.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::convert::{HAS_NUL, is_valid_json};
use super::table::Table;
use super::values::ColumnType;

/// The header of a block, which says what each of the block's lines holds.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Layout {
    /// The names of the columns, in the order of the values in a line.
    pub(super) columns: Vec<String>,
    /// The names of the columns that identify a row, sorted. If there are any, the rows are upserts
    /// (each sets or deletes the table's row with its key), and each line ends in `t` if it deletes
    /// its row and in `f` otherwise.
    pub(super) keys: Vec<String>,
    /// Whether each line has the key's *spelling* before the final `t` or `f`. The spelling is the
    /// key's original text, from before its conversion to the columns' types. It is null if that
    /// text is known to be the one standard way to write the value. Comparing spellings reveals
    /// keys that differ in the pipeline but are equal in the table, such as `1` and `01`.
    #[serde(default)]
    pub(super) has_spellings: bool,
}

impl Layout {
    /// Formats a row as a JSON object, for the sink's rejects (dead letters).
    pub(super) fn row_to_json(
        &self,
        table: &Table,
        values: &[Option<&str>],
        is_deleted: bool,
    ) -> String {
        let mut fields = Vec::new();
        for (name, value) in self.columns.iter().zip(values) {
            let column = table.column_index(name).map(|index| &table.columns[index]);
            let is_unquoted = column.is_some_and(|column| {
                let column_type = ColumnType::of(column);
                (column.is_json && !column.is_array)
                    || column_type.is_number()
                    || column_type == ColumnType::Boolean
            });
            let json = match *value {
                Some(text) if is_unquoted && is_valid_json(text) => text.into(),
                other => Value::from(other).to_string(),
            };
            fields.push(format!("{}:{json}", Value::from(name.as_str())));
        }
        if is_deleted {
            fields.push(r#""panewise_deletes":true"#.into());
        }
        format!("{{{}}}", fields.join(","))
    }

    /// Formats a line of a block as a JSON object, for the sink's rejects.
    pub(super) fn line_to_json(&self, table: &Table, line: &[u8]) -> String {
        let line = String::from_utf8_lossy(line);
        let fields = line.trim_end_matches('\n').split('\t');
        let values: Vec<_> = fields
            .map(|field| (field != "\\N").then(|| unescape(field)))
            .collect();
        let values: Vec<_> = values.iter().map(Option::as_deref).collect();
        let is_deleted = !self.keys.is_empty() && line.ends_with("\tt\n");
        self.row_to_json(table, &values, is_deleted)
    }
}

/// Appends text with the escapes that `COPY` needs. Fails if the text has a NUL character. The
/// error is a phrase that an error message puts after the column's name.
pub(super) fn write_escaped(text: &str, block: &mut Vec<u8>) -> Result<(), &'static str> {
    let is_special = |byte: &u8| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r' | 0);
    for piece in text.as_bytes().split_inclusive(is_special) {
        let (plain, escape): (_, &[u8]) = match piece.split_last() {
            Some((b'\\', plain)) => (plain, b"\\\\"),
            Some((b'\t', plain)) => (plain, b"\\t"),
            Some((b'\n', plain)) => (plain, b"\\n"),
            Some((b'\r', plain)) => (plain, b"\\r"),
            Some((0, _)) => return Err(HAS_NUL),
            _ => (piece, b""),
        };
        block.extend_from_slice(plain);
        block.extend_from_slice(escape);
    }
    Ok(())
}

/// Reverses [`write_escaped`].
fn unescape(field: &str) -> String {
    let pieces: Vec<_> = field
        .split("\\\\")
        .map(|piece| {
            piece
                .replace("\\t", "\t")
                .replace("\\n", "\n")
                .replace("\\r", "\r")
        })
        .collect();
    pieces.join("\\")
}
