//! [`Bag`] and [`StateMap`]: list and map state for a stateful step.
//!
//! In this file, a *collection* is one bag or map, and not a `PCollection`. The state of each key
//! and window includes a sorted map, whose items are called *rows*. Each entry of a collection is a
//! separate, encoded row. A checkpoint writes only the rows that have changed, so these collections
//! can be large. Each nonempty collection has one extra row that holds its length.

use std::marker::PhantomData;

use super::StateContext;
use super::row::{RowKey, RowValue};
use crate::checkpoint::Encoded;
use crate::element::Data;
use crate::error::Result;

impl<K, O> StateContext<'_, '_, K, O> {
    /// Returns the number of entries in the named collection.
    fn length(&self, name: &str) -> usize {
        self.rows
            .get(&RowKey::of_length(name))
            .and_then(|length| length.decode().ok())
            .unwrap_or(0)
    }

    /// Sets an entry, and updates the collection's length. Returns whether the collection was empty
    /// before.
    fn insert_entry(&mut self, name: &str, key: RowKey, value: RowValue) -> Result<bool> {
        if self.rows.insert(key, value).is_some() {
            return Ok(false);
        }
        let Some(length) = self.rows.get_mut(&RowKey::of_length(name)) else {
            self.rows
                .insert(RowKey::of_length(name), RowValue::new(&1)?);
            return Ok(true);
        };
        *length = RowValue::new(&(length.decode::<usize>()? + 1))?;
        Ok(false)
    }

    /// Removes an entry, updates the collection's length, and returns the entry's value.
    fn remove_entry<T: Data>(&mut self, name: &str, key: &RowKey) -> Result<Option<T>> {
        let Some(value) = self.rows.remove(key) else {
            return Ok(None);
        };
        match self.length(name) {
            0 | 1 => self.rows.remove(&RowKey::of_length(name)),
            length => self
                .rows
                .insert(RowKey::of_length(name), RowValue::new(&(length - 1))?),
        };
        value.decode().map(Some)
    }

    /// Returns the entries of the named collection in order, without its length row.
    fn entries(&self, name: &'static str) -> impl Iterator<Item = (&RowKey, &RowValue)> {
        self.rows.range(RowKey::entries_of(name))
    }

    /// Removes all rows of the named collection.
    fn remove_all(&mut self, name: &'static str) {
        // If this collection's entries and its length row are the only rows, clear them at once.
        if self.rows.len() == self.length(name) + 1 && self.length(name) > 0 {
            self.rows.clear();
            return;
        }
        let keys: Vec<_> = self.entries(name).map(|(key, _)| key.clone()).collect();
        for key in &keys {
            self.rows.remove(key);
        }
        self.rows.remove(&RowKey::of_length(name));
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
        let key = RowKey::of_index(self.name, cx.call.next_number());
        let was_empty = cx.insert_entry(self.name, key, RowValue::new(value)?)?;
        // The first value of an empty bag is test-decoded, so that a type that cannot be decoded
        // fails early.
        if was_empty {
            Encoded::checked(value)?;
        }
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
        let Some(oldest) = cx.entries(self.name).next().map(|(key, _)| key.clone()) else {
            return Ok(None);
        };
        cx.remove_entry(self.name, &oldest)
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
            .get(&RowKey::of_map_key(self.name, key)?)
            .map(RowValue::decode)
            .transpose()
    }

    /// Sets the value of a key.
    pub fn insert<K, O>(
        &self,
        cx: &mut StateContext<'_, '_, K, O>,
        key: &A,
        value: &B,
    ) -> Result<()> {
        let row_key = RowKey::of_map_key(self.name, key)?;
        let was_empty = cx.insert_entry(self.name, row_key, RowValue::new(value)?)?;
        // The first entry of an empty map is test-decoded, so that a type that cannot be decoded
        // fails early.
        if was_empty {
            Encoded::checked(key)?;
            Encoded::checked(value)?;
        }
        Ok(())
    }

    /// Removes a key, and returns its value.
    pub fn remove<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>, key: &A) -> Result<Option<B>> {
        cx.remove_entry(self.name, &RowKey::of_map_key(self.name, key)?)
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
        cx.entries(self.name).filter_map(|(key, value)| {
            Some(key.map_key()?.and_then(|key| Ok((key, value.decode()?))))
        })
    }

    /// Removes every entry.
    pub fn clear<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) {
        cx.remove_all(self.name);
    }
}
