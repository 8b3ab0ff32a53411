//! A side input's windows: the rows that are stored, and the view of them that a closure reads.

use std::collections::{BTreeMap, HashMap};

use crate::checkpoint::{Encoded, Record, RecordWriter};
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::pane::machine::unmatched_retraction;
use crate::model::window::Interval;
use crate::state::{Backing, Entries, Entry, Slot, Store};
use crate::time::Timestamp;

/// What a side input can be read as: an `Option`, a `Vec` or a `HashMap`.
pub trait SideView: Default + Send + 'static {
    /// The elements that it is made of.
    type Item: Data;

    #[doc(hidden)]
    const FORM: &'static str;

    /// What an element shares with those that it replaces.
    #[doc(hidden)]
    fn place(item: &Self::Item) -> Result<Encoded>;

    #[doc(hidden)]
    fn put(&mut self, item: &Self::Item);

    /// Empties an element's place. Returns false if that would take as long as making the view afresh.
    #[doc(hidden)]
    fn take_out(&mut self, item: &Self::Item) -> bool;
}

impl<T: Data> SideView for Option<T> {
    type Item = T;
    const FORM: &'static str = "value";

    fn place(_: &T) -> Result<Encoded> {
        Encoded::new(&())
    }

    fn put(&mut self, item: &T) {
        *self = Some(item.clone());
    }

    fn take_out(&mut self, _: &T) -> bool {
        *self = None;
        true
    }
}

impl<T: Data> SideView for Vec<T> {
    type Item = T;
    const FORM: &'static str = "list";

    fn place(item: &T) -> Result<Encoded> {
        Encoded::new(item)
    }

    fn put(&mut self, item: &T) {
        self.push(item.clone());
    }

    fn take_out(&mut self, _: &T) -> bool {
        false
    }
}

impl<K: Key, V: Data> SideView for HashMap<K, V> {
    type Item = (K, V);
    const FORM: &'static str = "map";

    fn place((key, _): &(K, V)) -> Result<Encoded> {
        Encoded::new(key)
    }

    fn put(&mut self, (key, value): &(K, V)) {
        self.insert(key.clone(), value.clone());
    }

    fn take_out(&mut self, (key, _): &(K, V)) -> bool {
        self.remove(key);
        true
    }
}

/// An element's place, its time in microseconds, and its number. The last in each place counts, or in a list all do.
type Path = (Encoded, i64, u64);
/// Its head is the last number that was given.
type Stored<T> = Entry<u64, Path, T, ()>;

/// What becomes of an element whose place is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rivals {
    Fail,
    /// The older one goes.
    Replace,
    /// Both stay, since either may be retracted.
    Stay,
}

pub(super) struct Windows<V: SideView> {
    /// They all have one key, which is in key group 0.
    entries: Entries<u32, Stored<V::Item>>,
    key: u32,
    /// By end. A view is `None` until it is made, or made again.
    views: BTreeMap<(Timestamp, Timestamp), (Slot, Option<V>)>,
    rivals: Rivals,
    empty: V,
}

impl<V: SideView> Windows<V> {
    pub(super) fn new(key: u32, backing: Backing<'_>, rivals: Rivals) -> Self {
        Self {
            entries: Entries::new(backing),
            key,
            views: BTreeMap::new(),
            rivals,
            empty: V::default(),
        }
    }

    pub(super) fn has(&self, window: Interval) -> bool {
        let entry = self
            .views
            .get(&(window.end, window.start))
            .and_then(|&(slot, _)| self.entries.get(slot));
        entry.is_some_and(|(_, entry)| !entry.rows.is_empty())
    }

    pub(super) fn apply(
        &mut self,
        window: Interval,
        item: &V::Item,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        let (slot, _) = self.entries.slot((self.key, window))?;
        let (slot, view) = self
            .views
            .entry((window.end, window.start))
            .or_insert((slot, None));
        let (
            Some((
                _,
                Entry {
                    head: number, rows, ..
                },
            )),
            place,
        ) = (self.entries.change(*slot), V::place(item)?)
        else {
            return Ok(());
        };
        let (all, is_list) = (
            (place.clone(), i64::MIN, 0)..=(place.clone(), i64::MAX, u64::MAX),
            V::FORM == "list",
        );
        if is_retraction {
            let encoding = Encoded::new(item)?;
            let same = rows
                .range(all.clone())
                .filter(|(_, other)| Encoded::new(other).is_ok_and(|other| other == encoding))
                .max_by_key(|(path, _)| path.1 == time.as_micros());
            let path = same
                .map(|(path, _)| path.clone())
                .ok_or_else(unmatched_retraction)?;
            rows.remove(&path);
            view.take_if(|view| !view.take_out(item));
        } else {
            *number += 1;
            rows.insert((place, time.as_micros(), *number), item.clone());
        }
        if !is_list && self.rivals != Rivals::Stay && rows.range(all.clone()).nth(1).is_some() {
            if self.rivals == Rivals::Fail {
                let what = if V::FORM == "map" {
                    "two values for one key"
                } else {
                    "two values"
                };
                return Err(Error::failed(format_args!(
                    "its side input has {what} in the window {window}"
                ))
                .help("combine or group them first, or use `as_list`"));
            }
            let oldest = rows.range(all.clone()).next().map(|(path, _)| path.clone());
            oldest.map(|oldest| rows.remove(&oldest));
        }
        let counts = if is_list {
            Some(item)
        } else {
            rows.range(all).next_back().map(|(_, item)| item)
        };
        view.iter_mut()
            .zip(counts)
            .for_each(|(view, item)| view.put(item));
        Ok(())
    }

    pub(super) fn view(&mut self, window: Interval) -> &V {
        let Some((slot, view)) = self.views.get_mut(&(window.end, window.start)) else {
            return &self.empty;
        };
        view.get_or_insert_with(|| {
            let mut view = V::default();
            self.entries
                .get(*slot)
                .iter()
                .flat_map(|(_, entry)| entry.rows.range(..))
                .for_each(|(_, item)| view.put(item));
            view
        })
    }

    /// Forgets the windows that end by `time`.
    pub(super) fn forget_until(&mut self, time: Timestamp) {
        while let Some(first) = self
            .views
            .first_entry()
            .filter(|first| first.key().0 <= time)
        {
            self.entries.remove(first.remove().0);
        }
    }

    pub(super) fn save(
        &mut self,
        id: u64,
        batch_size: usize,
        records: RecordWriter<'_>,
    ) -> Result<u64> {
        self.entries.save(id, batch_size, records)
    }

    pub(super) fn load(&mut self, record: Record<'_>) -> Result<()> {
        self.entries.load_entry(record)
    }

    pub(super) fn restored(&mut self) -> Result<()> {
        let windows = self.entries.slots().filter_map(|slot| {
            self.entries
                .get(slot)
                .map(|((_, window), _)| ((window.end, window.start), (slot, None)))
        });
        self.views = windows.collect();
        Store::restored(&mut self.entries, |entries| entries, |_, _| Ok(()))
    }
}
