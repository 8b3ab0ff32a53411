//! The records of keyed state. Each says: "of this key's windows, those that end at or after `from` are these".
//!
//! ```text
//! record = key group (1 byte), table (1 byte), length of the body (4 bytes, little-endian), body
//! body   = key, from, (end, width, content)*
//! ```
//!
//! The parts of a body are encoded values. Times are microseconds, and `from` is none for all windows. From table 2
//! on, a record has one window and says nothing of the others, and its content is a patch: see `state::entries`.

use std::any::type_name;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::codec::{self, KEY_GROUPS};
use crate::error::{Error, ErrorKind, Result};
use crate::model::window::Interval;
use crate::time::Timestamp;

const HEAD: usize = 6;
/// A snapshot's records are decoded again as they are written: all in its first bytes, and then a sample.
const CHECKED_BYTES: usize = 128 << 10;
const CHECKED_STRIDE: usize = 128;

/// A set of key groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyGroups(pub u128);

impl KeyGroups {
    /// Every group.
    pub const ALL: Self = Self(u128::MAX);

    /// Those that instance `index` of `count` owns.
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
pub struct Record<'a> {
    /// The key group.
    pub group: usize,
    /// Which of its step's tables it changes.
    pub table: usize,
    body: &'a [u8],
    /// Whether a stored field that the type lacks is dropped, and is no error.
    pub(crate) is_lenient: bool,
}

impl<'a> Record<'a> {
    /// Calls `visit` with each record of `bytes` that is in one of `groups`.
    pub fn each(
        mut bytes: &'a [u8],
        groups: KeyGroups,
        mut visit: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        let damaged = || Error::failed("a record of state is cut short");
        while !bytes.is_empty() {
            let (&[group, table, length @ ..], rest) =
                bytes.split_first_chunk::<HEAD>().ok_or_else(damaged)?;
            let body;
            (body, bytes) = rest
                .split_at_checked(u32::from_le_bytes(length) as usize)
                .ok_or_else(damaged)?;
            if groups.0.checked_shr(group.into()).ok_or_else(damaged)? & 1 == 1 {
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

    /// Appends it as [`Self::each`] reads it, unless a part has been taken.
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend([self.group as u8, self.table as u8]);
        bytes.extend((self.body.len() as u32).to_le_bytes());
        bytes.extend_from_slice(self.body);
    }

    /// Lets a restore drop the stored fields that the types no longer have.
    #[must_use]
    pub fn dropping_unknown_fields(self) -> Self {
        Self {
            is_lenient: true,
            ..self
        }
    }

    /// Takes the key, and the time from which the record replaces its windows.
    pub fn key<K: DeserializeOwned>(&mut self) -> Result<(K, Timestamp)> {
        let (key, from) = (
            codec::take(&mut self.body)?,
            codec::take::<Option<i64>>(&mut self.body)?,
        );
        Ok((key, from.map_or(Timestamp::MIN, Timestamp::from_micros)))
    }

    /// As [`Self::key`], for the operator that is to own the key.
    pub(crate) fn own_key<K: Serialize + DeserializeOwned>(&mut self) -> Result<(K, Timestamp)> {
        let (key, from) = self.key()?;
        if codec::key_group(&key)? != self.group {
            return Err(Error::new(
                ErrorKind::Undecodable,
                "its keys have other fields than they had, and so would be other keys",
            ));
        }
        Ok((key, from))
    }

    /// After the key: the next window, which is left in place.
    pub(crate) fn peek_window(&self) -> Result<Interval> {
        take_window(&mut { self.body })
    }

    /// After the key: takes the next window that ends after `floor`, with its content.
    pub fn next_window<T: Serialize + DeserializeOwned>(
        &mut self,
        floor: Timestamp,
    ) -> Result<Option<(Interval, T)>> {
        while !self.body.is_empty() {
            let window = take_window(&mut self.body)?;
            if window.end > floor {
                return Ok(Some((
                    window,
                    if self.is_lenient {
                        codec::take(&mut self.body)
                    } else {
                        codec::take_whole(&mut self.body)
                    }?,
                )));
            }
            codec::take::<IgnoredAny>(&mut self.body)?;
        }
        Ok(None)
    }
}

#[inline]
fn take_window(body: &mut &[u8]) -> Result<Interval> {
    let (end, width): (i64, u64) = (codec::take(body)?, codec::take(body)?);
    Ok(Interval::new(
        Timestamp::from_micros(end.wrapping_sub_unsigned(width)),
        Timestamp::from_micros(end),
    ))
}

/// Appends the records of one table to a snapshot's.
pub(crate) struct RecordWriter<'a> {
    bytes: &'a mut Vec<u8>,
    table: u8,
    count: usize,
    checked_until: usize,
}

impl<'a> RecordWriter<'a> {
    /// With `checks_all`, every record is decoded again.
    pub(crate) fn new(bytes: &'a mut Vec<u8>, table: u8, checks_all: bool) -> Self {
        let checked_until = if checks_all {
            usize::MAX
        } else {
            bytes.len() + CHECKED_BYTES
        };
        Self {
            bytes,
            table,
            count: 0,
            checked_until,
        }
    }

    /// For records that go to a checkpoint only with others that are checked.
    pub(crate) fn unchecked(bytes: &'a mut Vec<u8>, table: u8) -> Self {
        Self {
            bytes,
            table,
            count: 0,
            checked_until: 0,
        }
    }

    /// Appends whole records of the same table.
    pub(crate) fn copy(&mut self, records: &[u8]) {
        self.bytes.extend_from_slice(records);
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// `from` is `None` if `windows` are all that the key has. `Read` is the type that their content is read as.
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
        let (start, bytes) = (self.len(), &mut *self.bytes);
        bytes.extend_from_slice(&[codec::key_group(key)? as u8, self.table, 0, 0, 0, 0]);
        codec::append(bytes, key)?;
        codec::append(bytes, &from.map(Timestamp::as_micros))?;
        for (window, content) in windows {
            codec::append(bytes, &window.end.as_micros())?;
            codec::append(
                bytes,
                &window.end.as_micros().abs_diff(window.start.as_micros()),
            )?;
            codec::append(bytes, content)?;
        }
        let length = u32::try_from(bytes.len() - start - HEAD).map_err(|_| too_large::<K>())?;
        bytes[start + 2..start + HEAD].copy_from_slice(&length.to_le_bytes());

        self.count += 1;
        if start < self.checked_until || self.count.is_multiple_of(CHECKED_STRIDE) {
            let mut record = Record {
                group: 0,
                table: 0,
                body: &bytes[start + HEAD..],
                is_lenient: true,
            };
            record.key::<K>()?;
            while record.next_window::<Read>(Timestamp::MIN)?.is_some() {}
        }
        Ok(())
    }
}

#[cold]
fn too_large<K>() -> Error {
    Error::failed(format_args!(
        "the state of one key of type `{}` is over the limit of 4 GiB",
        type_name::<K>()
    ))
    .help("spread it over more keys, or use a combiner in place of keeping every value")
}
