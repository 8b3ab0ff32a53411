//! State that can be large, since a checkpoint writes only the rows that have changed. Rows are kept encoded.

use std::borrow::Cow;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::StateContext;
use crate::checkpoint::Encoded;
use crate::element::Data;
use crate::error::Result;

/// The name of a bag or map, and a place in it.
pub(super) type Path = (Cow<'static, str>, Place);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Place {
    Length,
    Index(u64),
    Key(Encoded),
}

impl<K, O> StateContext<'_, '_, K, O> {
    fn length(&self, name: &'static str) -> usize {
        self.rows
            .get(&(name.into(), Place::Length))
            .and_then(|length| length.decode().ok())
            .unwrap_or(0)
    }

    /// Sets or removes a row, and returns what it held.
    fn put(
        &mut self,
        name: &'static str,
        place: Place,
        row: Option<Encoded>,
    ) -> Result<Option<Encoded>> {
        let (path, is_there) = ((name.into(), place), row.is_some());
        let old = match row {
            Some(row) => self.rows.insert(path, row),
            None => self.rows.remove(&path),
        };
        match self.length(name) + usize::from(is_there) - usize::from(old.is_some()) {
            0 => self.rows.remove(&(name.into(), Place::Length)),
            length => self
                .rows
                .insert((name.into(), Place::Length), Encoded::new(&length)?),
        };
        Ok(old)
    }

    fn rows_of(&self, name: &'static str) -> impl Iterator<Item = (&Place, &Encoded)> {
        let rows = self.rows.range((name.into(), Place::Index(0))..);
        rows.take_while(move |((other, _), _)| other == name)
            .map(|((_, place), row)| (place, row))
    }

    fn remove_all(&mut self, name: &'static str) {
        let places = Vec::from_iter(
            self.rows_of(name)
                .map(|(place, _)| place.clone())
                .chain([Place::Length]),
        );
        places
            .into_iter()
            .for_each(|place| _ = self.rows.remove(&(name.into(), place)));
    }
}

/// The name and type of a list that each key and window has. Adding to it does not rewrite the rest.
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
#[derive(Debug)]
pub struct Bag<T>(&'static str, PhantomData<fn(T) -> T>);

impl<T: Data> Bag<T> {
    /// Each bag and map of a step needs a name of its own.
    pub const fn named(name: &'static str) -> Self {
        Self(name, PhantomData)
    }

    /// Appends a value.
    pub fn push<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>, value: &T) -> Result<()> {
        let (index, row) = (cx.call.next_number(), cx.checked(self.0, value)?);
        cx.put(self.0, Place::Index(index), Some(row)).map(drop)
    }

    /// The number of values.
    pub fn len<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> usize {
        cx.length(self.0)
    }

    /// The values, oldest first.
    pub fn iter<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> impl Iterator<Item = Result<T>> {
        cx.rows_of(self.0).map(|(_, row)| row.decode())
    }

    /// Takes the oldest value out.
    pub fn pop<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) -> Result<Option<T>> {
        let Some(oldest) = cx.rows_of(self.0).next().map(|(place, _)| place.clone()) else {
            return Ok(None);
        };
        cx.put(self.0, oldest, None)?
            .map(|row| row.decode())
            .transpose()
    }

    /// Takes all the values out, oldest first.
    pub fn take<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) -> Result<Vec<T>> {
        let values = self.iter(cx).collect();
        cx.remove_all(self.0);
        values
    }
}

impl<K, O> StateContext<'_, '_, K, O> {
    /// Encodes a value. The first in each bag or map is decoded again, so that a type which cannot be fails early.
    fn checked<T: Data>(&self, name: &'static str, value: &T) -> Result<Encoded> {
        if self.length(name) == 0 {
            Encoded::checked(value)
        } else {
            Encoded::new(value)
        }
    }
}

/// The name and types of a map that each key and window has. Changing an entry does not rewrite the rest.
/// Its keys are matched by their serde form.
#[derive(Debug)]
pub struct StateMap<A, B>(&'static str, PhantomData<fn(A, B) -> A>);

impl<A: Data, B: Data> StateMap<A, B> {
    /// Each bag and map of a step needs a name of its own.
    pub const fn named(name: &'static str) -> Self {
        Self(name, PhantomData)
    }

    /// The value of a key.
    pub fn get<K, O>(&self, cx: &StateContext<'_, '_, K, O>, key: &A) -> Result<Option<B>> {
        cx.rows
            .get(&(self.0.into(), Place::Key(Encoded::new(key)?)))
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
        let (key, value) = (cx.checked(self.0, key)?, cx.checked(self.0, value)?);
        cx.put(self.0, Place::Key(key), Some(value)).map(drop)
    }

    /// Takes a key's value out.
    pub fn remove<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>, key: &A) -> Result<Option<B>> {
        cx.put(self.0, Place::Key(Encoded::new(key)?), None)?
            .map(|row| row.decode())
            .transpose()
    }

    /// The number of entries.
    pub fn len<K, O>(&self, cx: &StateContext<'_, '_, K, O>) -> usize {
        cx.length(self.0)
    }

    /// The entries, in an order that is always the same but is not that of their keys.
    pub fn iter<K, O>(
        &self,
        cx: &StateContext<'_, '_, K, O>,
    ) -> impl Iterator<Item = Result<(A, B)>> {
        cx.rows_of(self.0).filter_map(|(place, row)| match place {
            Place::Key(key) => Some(key.decode().and_then(|key| Ok((key, row.decode()?)))),
            _ => None,
        })
    }

    /// Removes every entry.
    pub fn clear<K, O>(&self, cx: &mut StateContext<'_, '_, K, O>) {
        cx.remove_all(self.0);
    }
}
