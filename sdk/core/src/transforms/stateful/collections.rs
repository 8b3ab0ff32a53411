//! [`Bag`] and [`StateMap`]: list and map state for a stateful step.
//!
//! Each entry is a separate, encoded row in the state of its key and window. A checkpoint writes
//! only the rows that have changed, so these collections can be large. Each nonempty collection has
//! one extra row that holds its length.

use std::borrow::Cow;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::StateContext;
use crate::checkpoint::Encoded;
use crate::element::Data;
use crate::error::Result;

/// The key of a row: the name of a bag or map, and the row's key within that collection.
pub(super) type RowKey = (Cow<'static, str>, EntryKey);

/// The key of a row within one bag or map. The variants' order matters: `Length` sorts first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum EntryKey {
    /// The row that holds the collection's number of entries.
    Length,
    /// A bag's entry, by sequence number.
    Index(u64),
    /// A map's entry, by encoded key.
    Key(Encoded),
}

impl<K, O> StateContext<'_, '_, K, O> {
    /// Returns the number of entries in the named collection.
    fn length(&self, name: &'static str) -> usize {
        self.rows
            .get(&(name.into(), EntryKey::Length))
            .and_then(|length| length.decode().ok())
            .unwrap_or(0)
    }

    /// Sets an entry, or removes it if `value` is `None`, and updates the collection's length.
    /// Returns the entry's previous value.
    fn set_entry(
        &mut self,
        name: &'static str,
        entry_key: EntryKey,
        value: Option<Encoded>,
    ) -> Result<Option<Encoded>> {
        let row_key = (name.into(), entry_key);
        let mut length = self.length(name);
        let previous = match value {
            Some(value) => {
                length += 1;
                self.rows.insert(row_key, value)
            }
            None => self.rows.remove(&row_key),
        };
        if previous.is_some() {
            length -= 1;
        }
        let length_key = (name.into(), EntryKey::Length);
        if length == 0 {
            self.rows.remove(&length_key);
        } else {
            self.rows.insert(length_key, Encoded::new(&length)?);
        }
        Ok(previous)
    }

    /// Returns the entries of the named collection in order, without its length row.
    fn entries(&self, name: &'static str) -> impl Iterator<Item = (&EntryKey, &Encoded)> {
        self.rows
            .range((name.into(), EntryKey::Index(0))..)
            .take_while(move |((row_name, _), _)| row_name == name)
            .map(|((_, entry_key), value)| (entry_key, value))
    }

    /// Removes all rows of the named collection.
    fn remove_all(&mut self, name: &'static str) {
        let entry_keys: Vec<_> = self
            .entries(name)
            .map(|(entry_key, _)| entry_key.clone())
            .collect();
        for entry_key in entry_keys {
            self.rows.remove(&(name.into(), entry_key));
        }
        self.rows.remove(&(name.into(), EntryKey::Length));
    }

    /// Encodes a key or value for the named collection. A collection's first entry is also decoded
    /// again, so that a type that cannot be decoded fails early.
    fn encode_entry<T: Data>(&self, name: &'static str, value: &T) -> Result<Encoded> {
        if self.length(name) == 0 {
            Encoded::checked(value)
        } else {
            Encoded::new(value)
        }
    }
}

/// A handle to a list in the state of each key and window, like Beam's `BagState`.
///
/// ```
/// # use panewise::prelude::*;
/// const PAGES: Bag<String> = Bag::named("pages");
///
/// # let pipeline = Pipeline::new();
/// # let views = pipeline.create([(7, "home".to_string()), (7, "cart".to_string())]);
/// let paths = views
///     .stateful(|(): &mut (), page, cx| Ok(PAGES.push(cx, &page)?))
///     .on_expiry(|(), cx| {
///         let pages = PAGES.take(cx)?;
///         cx.emit(pages.join(" > "));
///         Ok(())
///     })
///     .outputs()
///     .collect();
/// # pipeline.run(&RunOptions::default()).unwrap();
/// assert_eq!(paths.take(), ["home > cart"]);
/// ```
///
/// The handle holds only the list's name and type. Appending a value does not rewrite the other
/// values in a checkpoint.
#[derive(Debug)]
pub struct Bag<T> {
    name: &'static str,
    types: PhantomData<fn(T) -> T>,
}

impl<T: Data> Bag<T> {
    /// Creates a handle. The name must be unique among the bags and maps of a step.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            types: PhantomData,
        }
    }

    /// Appends a value.
    pub fn push<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>, value: &T) -> Result<()> {
        let index = cx.call.next_number();
        let value = cx.encode_entry(self.name, value)?;
        cx.set_entry(self.name, EntryKey::Index(index), Some(value))?;
        Ok(())
    }

    /// Returns the number of values.
    pub fn len<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> usize {
        cx.length(self.name)
    }

    /// Returns the values, oldest first.
    pub fn iter<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> impl Iterator<Item = Result<T>> {
        cx.entries(self.name).map(|(_, row)| row.decode())
    }

    /// Removes and returns the oldest value.
    pub fn pop<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) -> Result<Option<T>> {
        let Some(oldest) = cx
            .entries(self.name)
            .next()
            .map(|(entry_key, _)| entry_key.clone())
        else {
            return Ok(None);
        };
        cx.set_entry(self.name, oldest, None)?
            .map(|row| row.decode())
            .transpose()
    }

    /// Removes and returns all values, oldest first.
    pub fn take<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) -> Result<Vec<T>> {
        let values = self.iter(cx).collect();
        cx.remove_all(self.name);
        values
    }
}

/// A handle to a map from `A` to `B` in the state of each key and window, like Beam's `MapState`.
///
/// The handle holds only the map's name and types. Changing an entry does not rewrite the other
/// entries in a checkpoint. Two map keys are equal if their serialized forms are equal.
#[derive(Debug)]
pub struct StateMap<A, B> {
    name: &'static str,
    types: PhantomData<fn(A, B) -> A>,
}

impl<A: Data, B: Data> StateMap<A, B> {
    /// Creates a handle. The name must be unique among the bags and maps of a step.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            types: PhantomData,
        }
    }

    /// Returns the value of a key.
    pub fn get<K, O>(&self, cx: &StateContext<'_, '_, K, O>, key: &A) -> Result<Option<B>> {
        cx.rows
            .get(&(self.name.into(), EntryKey::Key(Encoded::new(key)?)))
            .map(Encoded::decode)
            .transpose()
    }

    /// Sets the value of a key.
    pub fn insert<K, O>(
        &self,
        cx: &mut StateContext<'_, '_, K, O>,
        key: &A,
        value: &B,
    ) -> Result<()> {
        let key = cx.encode_entry(self.name, key)?;
        let value = cx.encode_entry(self.name, value)?;
        cx.set_entry(self.name, EntryKey::Key(key), Some(value))?;
        Ok(())
    }

    /// Removes a key, and returns its value.
    pub fn remove<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>, key: &A) -> Result<Option<B>> {
        cx.set_entry(self.name, EntryKey::Key(Encoded::new(key)?), None)?
            .map(|row| row.decode())
            .transpose()
    }

    /// Returns the number of entries.
    pub fn len<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> usize {
        cx.length(self.name)
    }

    /// Returns the entries. Their order is deterministic, but is not the sort order of their keys.
    pub fn iter<K, O>(
        &self,
        cx: &StateContext<'_, '_, K, O>,
    ) -> impl Iterator<Item = Result<(A, B)>> {
        cx.entries(self.name)
            .filter_map(|(entry_key, row)| match entry_key {
                EntryKey::Key(key) => Some(key.decode().and_then(|key| Ok((key, row.decode()?)))),
                _ => None,
            })
    }

    /// Removes every entry.
    pub fn clear<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) {
        cx.remove_all(self.name);
    }
}
