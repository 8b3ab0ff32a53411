//! Reads and writes the keyed-state records of a checkpoint.
//!
//! A *table* is one numbered map of keyed state in a step (transform), and a *snapshot* is what one
//! parallel instance of a step contributes to one checkpoint. Key groups are as in Flink. A record
//! replaces some of one key's windows in one table: all the windows that end at or after the time
//! `from`.
//!
//! ```text
//! record = key group (1 byte), table (1 byte), length of the body (4 bytes, little-endian), body
//! body   = key, from, (end, width, content)*
//! ```
//!
//! Each part of a body is an encoded value. `width` is a window's end minus its start, and
//! `content` is the window's state. Times are in microseconds, and `from` is `None` if the record
//! replaces all of the key's windows.
//!
//! Tables 0 and 1 belong to steps that group by key and window. In tables numbered 2 or higher,
//! which belong to other stateful steps, a record holds one window and does not affect the key's
//! other windows. The content of such a record is a patch: it holds the small part of the state
//! whole, but only the changed rows of the large part. `state::entries` has the details.

use std::any::type_name;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::RecordBuffer;
use crate::codec::{self, KEY_GROUPS};
use crate::error::{Error, ErrorKind, Result};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The size of a record's header: the key group, the table and the length of the body.
const HEADER_BYTES: usize = 6;
/// The number of bytes at the start of a snapshot in which the writer verifies every record, by
/// decoding the record again.
const FULLY_VERIFIED_BYTES: usize = 128 << 10;
/// The interval, in records, at which the writer verifies the rest of a snapshot.
const VERIFY_EVERY: usize = 128;

/// A set of key groups, with one bit for each group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyGroups(pub u128);

impl KeyGroups {
    /// The set of all key groups.
    pub const ALL: Self = Self(u128::MAX);

    /// Returns the key groups that instance number `index` owns, out of `count` instances.
    pub fn of_instance(index: usize, count: usize) -> Self {
        Self(
            (0..KEY_GROUPS)
                .filter(|&group| codec::owner(group, count) == index)
                .map(|group| 1 << group)
                .sum(),
        )
    }
}

/// One change to one key of one table.
///
/// Read the key first, with [`Self::key`], and then the windows, with [`Self::next_window`].
pub struct Record<'a> {
    /// The key group.
    pub group: usize,
    /// The number of the table, among the tables of the record's step.
    pub table: usize,
    /// The part of the body that has not been read yet.
    body: &'a [u8],
    /// Whether a stored field that the target type lacks is dropped instead of causing an error.
    pub(crate) is_lenient: bool,
}

impl<'a> Record<'a> {
    /// Calls `visit` with each record of `bytes` that is in one of `groups`.
    pub fn each(
        mut bytes: &'a [u8],
        groups: KeyGroups,
        mut visit: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            let (&[group, table, length @ ..], after_header) = bytes
                .split_first_chunk::<HEADER_BYTES>()
                .ok_or_else(damaged)?;
            let (body, after_body) = after_header
                .split_at_checked(u32::from_le_bytes(length) as usize)
                .ok_or_else(damaged)?;
            bytes = after_body;
            if usize::from(group) >= KEY_GROUPS {
                return Err(damaged());
            }
            let is_wanted = (groups.0 >> group) & 1 == 1;
            if is_wanted {
                visit(Self {
                    group: group.into(),
                    table: table.into(),
                    body,
                    is_lenient: false,
                })?;
            }
        }
        Ok(())
    }

    /// Appends the record to `bytes`, in the form that [`Self::each`] reads. No part of the record
    /// may have been read yet.
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend([self.group as u8, self.table as u8]);
        bytes.extend((self.body.len() as u32).to_le_bytes());
        bytes.extend_from_slice(self.body);
    }

    /// Lets a restore drop the stored fields that the Rust types of the state no longer have.
    #[must_use]
    pub fn dropping_unknown_fields(self) -> Self {
        Self {
            is_lenient: true,
            ..self
        }
    }

    /// Reads the key, and the time from which the record replaces the key's windows.
    pub fn key<K: DeserializeOwned>(&mut self) -> Result<(K, Timestamp)> {
        let key = codec::take(&mut self.body)?;
        let from: Option<i64> = codec::take(&mut self.body)?;
        Ok((key, from.map_or(Timestamp::MIN, Timestamp::from_micros)))
    }

    /// Reads the key as [`Self::key`] does, and checks that the key still hashes to the record's
    /// key group. An operator must use this method for a key that it loads into its own state.
    pub(crate) fn checked_key<K: Serialize + DeserializeOwned>(
        &mut self,
    ) -> Result<(K, Timestamp)> {
        let (key, from) = self.key()?;
        if codec::key_group(&key)? != self.group {
            return Err(Error::new(
                ErrorKind::Undecodable,
                "the fields of the key type have changed, so the stored keys would become \
                 different keys",
            ));
        }
        Ok((key, from))
    }

    /// Returns the bounds of the next window without consuming them. The key must have been read.
    pub(crate) fn peek_window(&self) -> Result<Interval> {
        let mut body = self.body;
        take_window(&mut body)
    }

    /// Reads the next window that ends after `floor`, with its content. Windows that end at or
    /// before `floor` have expired, and are skipped. The key must have been read.
    pub fn next_window<T: Serialize + DeserializeOwned>(
        &mut self,
        floor: Timestamp,
    ) -> Result<Option<(Interval, T)>> {
        while !self.body.is_empty() {
            let window = take_window(&mut self.body)?;
            if window.end > floor {
                // Unlike `take`, `take_lossless` fails if the stored value has a field that `T`
                // lacks.
                let content = if self.is_lenient {
                    codec::take(&mut self.body)?
                } else {
                    codec::take_lossless(&mut self.body)?
                };
                return Ok(Some((window, content)));
            }
            codec::take::<IgnoredAny>(&mut self.body)?;
        }
        Ok(None)
    }
}

/// Reads the bounds of a window, which are stored as the window's end and its width.
#[inline]
fn take_window(body: &mut &[u8]) -> Result<Interval> {
    let end: i64 = codec::take(body)?;
    let width: u64 = codec::take(body)?;
    let start = end.checked_sub_unsigned(width).ok_or_else(damaged)?;
    Ok(Interval::new(
        Timestamp::from_micros(start),
        Timestamp::from_micros(end),
    ))
}

/// Returns the error for bytes that are not a valid record.
#[cold]
fn damaged() -> Error {
    Error::failed("a keyed-state record is damaged or cut short")
}

/// A writer that appends the records of one table to a snapshot.
pub(crate) struct RecordWriter<'a> {
    pub(crate) buffer: &'a mut RecordBuffer,
    table: u8,
    /// The number of records written so far.
    count: usize,
    /// The offset in `buffer` before which every record is verified.
    verify_until: usize,
}

impl<'a> RecordWriter<'a> {
    /// Creates a writer. If `verifies_all` is set, the writer verifies every record, and not only
    /// the first records and one in every `VERIFY_EVERY` of the rest.
    pub(crate) fn new(buffer: &'a mut RecordBuffer, table: u8, verifies_all: bool) -> Self {
        let verify_until = if verifies_all {
            usize::MAX
        } else {
            buffer.len() + FULLY_VERIFIED_BYTES
        };
        Self {
            buffer,
            table,
            count: 0,
            verify_until,
        }
    }

    /// Creates a writer that verifies only one record in every `VERIFY_EVERY`. Use this only where
    /// the same checkpoint also gets records from a writer made with `new`, which verifies enough
    /// to find a type that cannot be restored.
    pub(crate) fn unchecked(buffer: &'a mut RecordBuffer, table: u8) -> Self {
        Self {
            buffer,
            table,
            count: 0,
            verify_until: 0,
        }
    }

    /// Appends complete, already encoded records of the same table.
    pub(crate) fn copy(&mut self, records: &[u8]) -> Result<()> {
        self.buffer.make_room()?;
        self.buffer.tail.extend_from_slice(records);
        Ok(())
    }

    /// Appends a buffer of records of the same table.
    pub(crate) fn append(&mut self, records: RecordBuffer) {
        self.buffer.append(records);
    }

    /// Returns the size of the snapshot's records in bytes.
    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Writes a record that replaces the key's windows that end at or after `from`, or all of the
    /// key's windows if `from` is `None`. `Read` is the Rust type that a restore decodes the
    /// content into.
    #[inline]
    pub(crate) fn write<'t, K, T, Read>(
        &mut self,
        key: &K,
        from: Option<Timestamp>,
        windows: impl Iterator<Item = (Interval, &'t T)>,
    ) -> Result<()>
    where
        K: Serialize + DeserializeOwned,
        T: Serialize + 't,
        Read: Serialize + DeserializeOwned,
    {
        let is_among_first = self.len() < self.verify_until;
        self.buffer.make_room()?;
        let bytes = &mut self.buffer.tail;
        let start = bytes.len();
        // The four zeros reserve room for the length of the body.
        bytes.extend_from_slice(&[codec::key_group(key)? as u8, self.table, 0, 0, 0, 0]);
        codec::append(bytes, key)?;
        codec::append(bytes, &from.map(Timestamp::as_micros))?;
        for (window, content) in windows {
            let end = window.end.as_micros();
            let width = end.abs_diff(window.start.as_micros());
            codec::append(bytes, &end)?;
            codec::append(bytes, &width)?;
            codec::append(bytes, content)?;
        }
        let length =
            u32::try_from(bytes.len() - start - HEADER_BYTES).map_err(|_| too_large::<K>())?;
        bytes[start + 2..start + HEADER_BYTES].copy_from_slice(&length.to_le_bytes());

        self.count += 1;
        if is_among_first || self.count.is_multiple_of(VERIFY_EVERY) {
            // Decoding the record now reveals a Rust type that cannot be deserialised, which would
            // otherwise fail only at a restore.
            let mut record = Record {
                group: 0,
                table: 0,
                body: &bytes[start + HEADER_BYTES..],
                is_lenient: true,
            };
            record.key::<K>()?;
            while record.next_window::<Read>(Timestamp::MIN)?.is_some() {}
        }
        Ok(())
    }
}

/// Returns the error for a record whose length does not fit in the header.
#[cold]
fn too_large<K>() -> Error {
    Error::failed(format_args!(
        "the state of one key of type `{}` is over the limit of 4 GiB",
        type_name::<K>()
    ))
    .help("spread the state over more keys, or use a combiner instead of keeping every value")
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};
    use serde_json::{Value, json};

    use super::*;

    /// Reads every part of every record, and returns the windows.
    fn read_windows(bytes: &[u8]) -> Result<Vec<Interval>> {
        let mut windows = Vec::new();
        Record::each(bytes, KeyGroups::ALL, |mut record| {
            record.key::<Value>()?;
            while let Some((window, _)) = record.next_window::<Value>(Timestamp::EPOCH)? {
                windows.push(window);
            }
            Ok(())
        })?;
        Ok(windows)
    }

    #[test]
    fn damaged_records_give_an_error_or_valid_windows() {
        let content = json!({"a": [1, -2, 0.5, null], "b": "text"});
        let expired = Interval::new(Timestamp::from_secs(-2), Timestamp::from_secs(-1));
        let windows = [(expired, &content), (Interval::GLOBAL, &content)];
        let mut buffer = RecordBuffer::default();
        RecordWriter::new(&mut buffer, 0, true)
            .write::<u32, Value, Value>(&7, None, windows.into_iter())
            .unwrap();
        let bytes = buffer.tail;
        assert_eq!(read_windows(&bytes).unwrap(), [Interval::GLOBAL]);

        for cut in 1..bytes.len() {
            assert!(read_windows(&bytes[..cut]).is_err());
        }
        let mut random = SmallRng::seed_from_u64(0);
        for _ in 0..20_000 {
            let mut changed = bytes.clone();
            for _ in 0..random.random_range(1..4) {
                changed[random.random_range(0..bytes.len())] = random.random();
            }
            for window in read_windows(&changed).unwrap_or_default() {
                assert!(window.start <= window.end, "{changed:?}");
            }
        }
    }
}
