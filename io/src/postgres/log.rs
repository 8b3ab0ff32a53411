//! Reads the messages of `pgoutput`, version 1, in text form.

use panewise_sdk::{Error, Result};

use super::shape::NEW_SNAPSHOT;
use super::table::Declared;
use crate::service::refused;

pub(super) type Values<'a> = Vec<Option<&'a str>>;

pub(super) enum Entry<'a> {
    /// The columns that the rows after it have.
    Columns(Vec<(&'a str, Declared)>),
    /// The old row and the new.
    Change(Option<Values<'a>>, Option<Values<'a>>),
    /// It is about something else.
    Other,
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<u32> {
        Some(
            self.take(bytes)?
                .iter()
                .fold(0, |number, &byte| number << 8 | u32::from(byte)),
        )
    }

    fn name(&mut self) -> Option<&'a str> {
        let name = self.take(memchr::memchr(0, self.0)?)?;
        self.take(1).and(str::from_utf8(name).ok())
    }

    /// A large value that an update has left alone is not sent again, and is taken from the old row.
    fn values(&mut self, old: Option<&Values<'a>>) -> Option<Values<'a>> {
        let values = (0..self.number(2)? as usize).map(|column| match self.take(1)? {
            b"n" => Some(None),
            b"u" => old?.get(column).copied(),
            b"t" => self
                .number(4)
                .and_then(|length| str::from_utf8(self.take(length as usize)?).ok())
                .map(Some),
            _ => None,
        });
        values.collect()
    }

    fn columns(&mut self) -> Option<Entry<'a>> {
        let (_schema, _table, _identity) = (self.name()?, self.name()?, self.take(1)?);
        let columns = (0..self.number(2)?).map(|_| {
            let (_flags, name) = (self.take(1)?, self.name()?);
            Some((name, (self.number(4)?, self.number(4)?.cast_signed())))
        });
        columns.collect::<Option<_>>().map(Entry::Columns)
    }

    fn change(&mut self) -> Option<Entry<'a>> {
        let old = if self.0.starts_with(b"O") {
            Some(self.take(1).and_then(|_| self.values(None))?)
        } else {
            None
        };
        let new = if self.take(1).is_some() {
            Some(self.values(old.as_ref())?)
        } else {
            None
        };
        Some(Entry::Change(old, new))
    }
}

/// What a message says about the table with this `oid`.
pub(super) fn parse(message: &[u8], oid: u32) -> Result<Entry<'_>> {
    let lost = |cause: &str| {
        Error::refused(
            "input_changed",
            format_args!("{cause}, so the log does not say which rows to retract"),
        )
        .help(NEW_SNAPSHOT)
    };
    let mut bytes = Bytes(message);
    let entry = match (bytes.take(1).unwrap_or_default(), bytes.number(4)) {
        (b"T", _)
            if bytes
                .0
                .get(1..)
                .is_some_and(|oids| oids.chunks(4).any(|own| own == oid.to_be_bytes())) =>
        {
            return Err(lost("the table has been truncated"));
        }
        (b"R", own) if own == Some(oid) => bytes.columns(),
        (b"U" | b"D", own) if own == Some(oid) && !bytes.0.starts_with(b"O") => {
            return Err(lost(
                "the table has been changed without REPLICA IDENTITY FULL",
            ));
        }
        (b"I" | b"U" | b"D", own) if own == Some(oid) => bytes.change(),
        _ => Some(Entry::Other),
    };
    entry.ok_or_else(|| refused("the server has sent a change that cannot be read"))
}
