//! Parses the messages of `pgoutput`, PostgreSQL's plugin for logical replication, in protocol
//! version 1 with values as text.

use panewise_sdk::{Error, Result};

use super::schema::NEW_SNAPSHOT_HELP;
use super::table::SqlType;
use crate::service::permanent_error;

/// The text of each column in a row, with `None` for NULL.
pub(super) type RowValues<'a> = Vec<Option<&'a str>>;

/// What a message says about the table whose changes are captured.
pub(super) enum Message<'a> {
    /// The columns of the rows in the following messages.
    Relation(Vec<LoggedColumn<'a>>),
    /// An insert (only `new`), an update (both rows) or a delete (only `old`).
    Change {
        old: Option<RowValues<'a>>,
        new: Option<RowValues<'a>>,
    },
    /// A message about something else.
    Other,
}

/// A column, as the write-ahead log describes it.
pub(super) struct LoggedColumn<'a> {
    pub(super) name: &'a str,
    pub(super) sql_type: SqlType,
}

/// A cursor over a message. Each method returns `None` if the message is too short or malformed.
struct Parser<'a> {
    rest: &'a [u8],
}

impl<'a> Parser<'a> {
    /// Reads `count` bytes.
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    /// Reads a big-endian number of `size` bytes.
    fn number(&mut self, size: usize) -> Option<u32> {
        let bytes = self.bytes(size)?;
        Some(
            bytes
                .iter()
                .fold(0, |number, &byte| number << 8 | u32::from(byte)),
        )
    }

    /// Reads a string that ends in a zero byte.
    fn string(&mut self) -> Option<&'a str> {
        let string = self.bytes(memchr::memchr(0, self.rest)?)?;
        let _terminator = self.bytes(1)?;
        str::from_utf8(string).ok()
    }

    /// Reads a row. The server does not resend a large (TOASTed) value that an update has left
    /// unchanged, so such a value is taken from the `old` row.
    fn row(&mut self, old: Option<&RowValues<'a>>) -> Option<RowValues<'a>> {
        let column_count = self.number(2)? as usize;
        let mut values = Vec::new();
        for column in 0..column_count {
            // Each value starts with its kind: `n` for NULL, `u` for unchanged, or `t` for text.
            values.push(match self.bytes(1)? {
                b"n" => None,
                b"u" => *old?.get(column)?,
                b"t" => {
                    let length = self.number(4)? as usize;
                    Some(str::from_utf8(self.bytes(length)?).ok()?)
                }
                _ => return None,
            });
        }
        Some(values)
    }

    /// Reads a Relation message, after the table's oid.
    fn relation(&mut self) -> Option<Message<'a>> {
        let _schema = self.string()?;
        let _table = self.string()?;
        let _replica_identity = self.bytes(1)?;
        let column_count = self.number(2)?;
        let mut columns = Vec::new();
        for _ in 0..column_count {
            let _flags = self.bytes(1)?;
            let name = self.string()?;
            let type_oid = self.number(4)?;
            let modifier = self.number(4)?.cast_signed();
            columns.push(LoggedColumn {
                name,
                sql_type: (type_oid, modifier),
            });
        }
        Some(Message::Relation(columns))
    }

    /// Returns whether a whole old row comes next.
    fn is_at_old_row(&self) -> bool {
        self.rest.starts_with(b"O")
    }

    /// Reads an Insert, Update or Delete message, after the table's oid. Each row has a one-letter
    /// tag in front: `O` for the old row and `N` for the new one.
    fn change(&mut self) -> Option<Message<'a>> {
        let mut old = None;
        if self.is_at_old_row() {
            let _tag = self.bytes(1)?;
            old = Some(self.row(None)?);
        }
        let mut new = None;
        if !self.rest.is_empty() {
            let _tag = self.bytes(1)?;
            new = Some(self.row(old.as_ref())?);
        }
        Some(Message::Change { old, new })
    }

    /// Returns whether a Truncate message lists this table. The cursor must be after the number of
    /// tables, where one byte of options precedes the oids.
    fn truncates(&self, table_oid: u32) -> bool {
        let oids = self.rest.get(1..).unwrap_or_default();
        oids.chunks(4).any(|oid| oid == table_oid.to_be_bytes())
    }
}

/// Parses a message, as far as it concerns the table with this oid. Fails if rows have been removed
/// without the write-ahead log saying which. That error is permanent, and `NEW_SNAPSHOT_HELP` tells
/// the user how to start the job afresh.
pub(super) fn parse(message: &[u8], table_oid: u32) -> Result<Message<'_>> {
    let missing_old_rows = |cause: &str| {
        Error::refused(
            "input_changed",
            format_args!("{cause}, so the log does not say which rows to retract"),
        )
        .help(NEW_SNAPSHOT_HELP)
    };
    let mut parser = Parser { rest: message };
    let kind = parser.bytes(1).unwrap_or_default();
    // In a Truncate message this number is not an oid but the number of tables.
    let is_our_table = parser.number(4) == Some(table_oid);
    // The kinds are Truncate, Relation, Insert, Update and Delete, each by its first letter.
    let parsed = match kind {
        b"T" if parser.truncates(table_oid) => {
            return Err(missing_old_rows("the table has been truncated"));
        }
        b"R" if is_our_table => parser.relation(),
        b"U" | b"D" if is_our_table && !parser.is_at_old_row() => {
            return Err(missing_old_rows(
                "the table has been changed without REPLICA IDENTITY FULL",
            ));
        }
        b"I" | b"U" | b"D" if is_our_table => parser.change(),
        _ => Some(Message::Other),
    };
    parsed.ok_or_else(|| permanent_error("the server has sent a change that cannot be read"))
}
