//! The rows in which a stateful step keeps the entries of its bags (list state) and maps. A *row*
//! is one item of the sorted map that each key and window has in state, and a *collection* is one
//! bag or map.
//!
//! A row's key and value are encoded, because one step's collections have different types. Short
//! encodings are stored inline, so that most rows need no allocation.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::codec::{self, Encoded};
use crate::error::Result;

/// The number of a row key's bytes that are stored inline.
const INLINE_BYTES: usize = 23;

/// One of these three bytes follows a collection's name in a row key, and says what the row holds:
/// the collection's length, a bag's entry or a map's entry. None of these bytes occurs in UTF-8, so
/// each also marks the end of the name.
const LENGTH: u8 = 0xFD;
const INDEX: u8 = 0xFE;
const MAP_KEY: u8 = 0xFF;

/// The key of a row: the name of a bag or map, a byte that says what the row holds, and the entry's
/// index or encoded key. Keys are ordered by these bytes, so a collection's rows are adjacent.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RowKey {
    /// The key's first `INLINE_BYTES` bytes, padded with zeros, and then one byte that says how
    /// many of them are used. As big-endian words, these bytes compare in a few instructions.
    start: [u64; 3],
    /// The key's remaining bytes, if it has more. The double box keeps this field to one word.
    rest: Option<Box<Box<[u8]>>>,
}

/// What a row holds within its bag or map, in the form that checkpoints store.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredKey {
    /// The collection's number of entries.
    Length,
    /// A bag's entry, by sequence number.
    Index(u64),
    /// A map's entry, by encoded key.
    Key(Encoded),
}

impl RowKey {
    #[inline]
    fn new(name: &str, kind: u8, entry: &[u8]) -> Self {
        let mut start = [0; INLINE_BYTES + 1];
        let mut rest = None;
        let length = name.len() + 1 + entry.len();
        if length <= INLINE_BYTES {
            start[..name.len()].copy_from_slice(name.as_bytes());
            start[name.len()] = kind;
            start[name.len() + 1..length].copy_from_slice(entry);
        } else {
            let bytes = [name.as_bytes(), &[kind], entry].concat();
            start[..INLINE_BYTES].copy_from_slice(&bytes[..INLINE_BYTES]);
            rest = Some(Box::new(bytes[INLINE_BYTES..].into()));
        }
        start[INLINE_BYTES] = length.min(INLINE_BYTES) as u8;
        let (words, _) = start.as_chunks();
        Self {
            start: [0, 1, 2].map(|index| u64::from_be_bytes(words[index])),
            rest,
        }
    }

    /// Returns the key of the row that holds a collection's number of entries.
    #[inline]
    pub(super) fn of_length(name: &str) -> Self {
        Self::new(name, LENGTH, &[])
    }

    /// Returns the key of a bag's entry.
    #[inline]
    pub(super) fn of_index(name: &str, index: u64) -> Self {
        Self::new(name, INDEX, &index.to_be_bytes())
    }

    /// Returns the key of a map's entry.
    #[inline]
    pub(super) fn of_map_key<A: Serialize>(name: &str, key: &A) -> Result<Self> {
        codec::with_encoding(key, |bytes| Self::new(name, MAP_KEY, bytes))
    }

    /// Returns the range that holds a collection's entries, without its length.
    pub(super) fn entries_of(name: &str) -> std::ops::Range<Self> {
        // An encoded map key starts with a tag byte that is less than `u8::MAX`, so it sorts before
        // the end of this range.
        Self::new(name, INDEX, &[])..Self::new(name, MAP_KEY, &[u8::MAX])
    }

    /// Returns the collection's name, and what the row holds.
    fn parse(&self) -> (String, StoredKey) {
        let start = self.start.map(u64::to_be_bytes);
        let start = start.as_flattened();
        let rest = self.rest.as_deref().map_or(&[][..], |rest| rest);
        let bytes = [&start[..usize::from(start[INLINE_BYTES])], rest].concat();
        let name_length = bytes.iter().take_while(|&&byte| byte < LENGTH).count();
        let (name, entry) = bytes.split_at(name_length);
        let stored = match entry {
            [MAP_KEY, key @ ..] => StoredKey::Key(Encoded(key.into())),
            [INDEX, index @ ..] => StoredKey::Index(index.try_into().map_or(0, u64::from_be_bytes)),
            _ => StoredKey::Length,
        };
        (String::from_utf8_lossy(name).into(), stored)
    }

    /// Decodes the key of a map's entry. Returns `None` for any other row.
    pub(super) fn map_key<A: DeserializeOwned>(&self) -> Option<Result<A>> {
        match self.parse() {
            (_, StoredKey::Key(key)) => Some(key.decode()),
            _ => None,
        }
    }
}

impl Serialize for RowKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.parse().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RowKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, stored) = <(Cow<'_, str>, StoredKey)>::deserialize(deserializer)?;
        Ok(match stored {
            StoredKey::Length => Self::of_length(&name),
            StoredKey::Index(index) => Self::of_index(&name, index),
            StoredKey::Key(key) => Self::new(&name, MAP_KEY, &key.0),
        })
    }
}

/// The encoded value of a row. In a checkpoint, the value has the same form as an [`Encoded`].
#[derive(Clone)]
pub(super) struct RowValue(SmallVec<[u8; 16]>);

impl RowValue {
    #[inline]
    pub(super) fn new<T: Serialize>(value: &T) -> Result<Self> {
        codec::with_encoding(value, |bytes| Self(SmallVec::from_slice(bytes)))
    }

    #[inline]
    pub(super) fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        codec::decode(&self.0)
    }
}

impl Serialize for RowValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for RowValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Encoded::deserialize(deserializer).map(|Encoded(bytes)| Self(bytes.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_any_length_sort_by_their_bytes_and_survive_a_checkpoint() {
        for name in ["", "a", "visits", "a name of more than twenty-three bytes"] {
            let mut texts: Vec<String> = (0..40)
                .flat_map(|length| {
                    [
                        "\0".repeat(length),
                        "z".repeat(length) + "a",
                        "z".repeat(length) + "b",
                    ]
                })
                .collect();
            texts.sort_by_key(|text| codec::encode(text).unwrap());
            let mut keys = vec![
                RowKey::of_length(name),
                RowKey::of_index(name, 1),
                RowKey::of_index(name, 256),
            ];
            keys.extend(
                texts
                    .iter()
                    .map(|text| RowKey::of_map_key(name, text).unwrap()),
            );

            assert!(keys.is_sorted_by(|a, b| a < b));
            assert!(
                keys.iter()
                    .all(|key| codec::round_trip(key).unwrap() == *key)
            );
            let decoded: Vec<String> = keys
                .iter()
                .filter_map(RowKey::map_key)
                .map(Result::unwrap)
                .collect();
            assert_eq!(decoded, texts);
            assert!(!RowKey::entries_of(name).contains(&keys[0]));
            assert!(
                keys[1..]
                    .iter()
                    .all(|key| RowKey::entries_of(name).contains(key))
            );
            assert!(
                keys.iter()
                    .all(|key| !RowKey::entries_of("visit").contains(key))
            );
        }
    }
}
