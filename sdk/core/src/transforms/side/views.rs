//! The storage of a side input, and the views through which closures read it.
//!
//! Each element of a window is stored as one *row* of a sorted map, which checkpoints save. A
//! *view* is the `Option`, `Vec` or `HashMap` that is built from a window's rows. A view is built
//! on first use, and is then updated in place where possible.
//!
//! An element's *view key* says which other elements it replaces: all elements of an `Option` have
//! the same view key, and the elements of a `HashMap` use their map key. In a `Vec` no element
//! replaces another, and the view key is the whole element, so that a retraction can find the
//! element.
//!
//! `Entries` is a checkpointed map from a key and window to an *entry*, which has a small `head`
//! value and sorted `rows`. A `Slot` is the index of an entry. A *retraction* cancels an equal,
//! earlier element.

use std::collections::{BTreeMap, HashMap};

use crate::checkpoint::{Encoded, Record, RecordWriter};
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::pane::machine::unmatched_retraction;
use crate::model::window::Interval;
use crate::state::{Entries, Entry, Slot, Store, StoreConfig};
use crate::time::Timestamp;

/// A type that a side input can be read as: an `Option`, a `Vec` or a `HashMap`.
pub trait SideView: Default + Send + 'static {
    /// The type of the side input's elements.
    type Item: Data;

    /// The kind of view: `"value"`, `"list"` or `"map"`. Checkpoints store this name.
    #[doc(hidden)]
    const FORM: &'static str;

    /// Returns the encoded key that an element has in common with the elements that it replaces.
    #[doc(hidden)]
    fn view_key(item: &Self::Item) -> Result<Encoded>;

    /// Adds an element to the view, replacing any previous value for its view key. A list keeps
    /// all elements. Returns whether a value was replaced.
    #[doc(hidden)]
    fn insert_item(&mut self, item: Self::Item) -> bool;

    /// Removes the value for an element's view key. Returns false, without removing the value, if
    /// removal would take as long as rebuilding the view.
    #[doc(hidden)]
    fn try_remove_item(&mut self, item: &Self::Item) -> bool;
}

impl<T: Data> SideView for Option<T> {
    type Item = T;
    const FORM: &'static str = "value";

    fn view_key(_: &T) -> Result<Encoded> {
        Encoded::new(&())
    }

    fn insert_item(&mut self, item: T) -> bool {
        self.replace(item).is_some()
    }

    fn try_remove_item(&mut self, _: &T) -> bool {
        *self = None;
        true
    }
}

impl<T: Data> SideView for Vec<T> {
    type Item = T;
    const FORM: &'static str = "list";

    fn view_key(item: &T) -> Result<Encoded> {
        Encoded::new(item)
    }

    fn insert_item(&mut self, item: T) -> bool {
        self.push(item);
        false
    }

    fn try_remove_item(&mut self, _: &T) -> bool {
        false
    }
}

impl<K: Key, V: Data> SideView for HashMap<K, V> {
    type Item = (K, V);
    const FORM: &'static str = "map";

    fn view_key((key, _): &(K, V)) -> Result<Encoded> {
        Encoded::new(key)
    }

    fn insert_item(&mut self, (key, value): (K, V)) -> bool {
        self.insert(key, value).is_some()
    }

    fn try_remove_item(&mut self, (key, _): &(K, V)) -> bool {
        self.remove(key);
        true
    }
}

/// The key under which an element is stored: its view key, its event time in microseconds, and its
/// sequence number. A `Vec` contains all rows. An `Option` or a `HashMap` contains the last row of
/// each view key.
type RowKey = (Encoded, i64, u64);

/// The stored elements of one window. The entry's head is the last sequence number assigned.
type StoredWindow<T> = Entry<u64, RowKey, T, ()>;

/// The policy for a new element that has the same view key as a stored element. The policy does not
/// apply to a `Vec`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DuplicatePolicy {
    /// Fails the job.
    Fail,
    /// Removes the older element.
    KeepLatest,
    /// Keeps both elements, because either may be retracted later.
    KeepAll,
}

/// A window as a map key that sorts by the window's end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WindowKey {
    end: Timestamp,
    start: Timestamp,
}

impl WindowKey {
    fn of(window: Interval) -> Self {
        Self {
            end: window.end,
            start: window.start,
        }
    }
}

/// The location of one window's rows, and the view of those rows.
struct CachedView<V> {
    /// The window's slot in [`SideWindows::entries`].
    slot: Slot,
    /// The view, or `None` if it must be built before its next use.
    view: Option<V>,
}

impl<V: SideView> CachedView<V> {
    /// Returns the view, and builds it from the window's rows if necessary.
    fn get(&mut self, entries: &Entries<u32, StoredWindow<V::Item>>) -> &mut V {
        self.view.get_or_insert_with(|| {
            let mut view = V::default();
            if let Some((_, entry)) = entries.get(self.slot) {
                for (_, item) in entry.rows.range(..) {
                    view.insert_item(item.clone());
                }
            }
            view
        })
    }
}

/// The contents of all windows of a side input.
pub(super) struct SideWindows<V: SideView> {
    /// The stored elements, by `state_key` and window.
    entries: Entries<u32, StoredWindow<V::Item>>,
    /// The artificial key under which all windows are stored. It is in key group 0, the partition
    /// of keyed state that every instance restores for a side input.
    state_key: u32,
    views: BTreeMap<WindowKey, CachedView<V>>,
    duplicate_policy: DuplicatePolicy,
    /// Whether new elements are stored as rows. A `HashMap` side input needs only its view if it is
    /// not checkpointed (`is_durable` is false) and its values are never replaced.
    stores_rows: bool,
    /// The view of a window that has no elements.
    empty_view: V,
}

impl<V: SideView> SideWindows<V> {
    pub(super) fn new(
        state_key: u32,
        config: StoreConfig<'_>,
        duplicate_policy: DuplicatePolicy,
    ) -> Self {
        Self {
            entries: Entries::new(config),
            state_key,
            views: BTreeMap::new(),
            duplicate_policy,
            stores_rows: config.is_durable
                || duplicate_policy != DuplicatePolicy::Fail
                || V::FORM != "map",
            empty_view: V::default(),
        }
    }

    /// Returns whether a window has any elements.
    pub(super) fn has_elements(&self, window: Interval) -> bool {
        self.views
            .get(&WindowKey::of(window))
            .and_then(|cached| self.entries.get(cached.slot))
            .is_some_and(|(_, entry)| !entry.rows.is_empty())
    }

    /// Applies an element or a retraction to a window's rows and to its view.
    pub(super) fn apply(
        &mut self,
        window: Interval,
        item: V::Item,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        // `slot` finds or adds the entry. `change`, below, returns the entry and marks it for the
        // next checkpoint.
        let (slot, _) = self.entries.slot((self.state_key, window))?;
        let cached = self
            .views
            .entry(WindowKey::of(window))
            .or_insert(CachedView { slot, view: None });
        if !self.stores_rows {
            let is_duplicate = cached.get(&self.entries).insert_item(item);
            if is_duplicate {
                return Err(Self::duplicate_error(window));
            }
            return Ok(());
        }
        let item = &item;
        let Some((
            _,
            Entry {
                head: last_sequence,
                rows,
                ..
            },
        )) = self.entries.change(cached.slot)
        else {
            return Ok(());
        };
        let view_key = V::view_key(item)?;
        let same_view_key =
            (view_key.clone(), i64::MIN, 0)..=(view_key.clone(), i64::MAX, u64::MAX);
        let is_list = V::FORM == "list";

        if is_retraction {
            let encoding = Encoded::new(item)?;
            // Prefer a row with the same event time. On a tie, `max_by_key` returns the last.
            let retracted = rows
                .range(same_view_key.clone())
                .filter(|(_, stored)| Encoded::new(stored).is_ok_and(|stored| stored == encoding))
                .max_by_key(|((_, micros, _), _)| *micros == time.as_micros())
                .map(|(row_key, _)| row_key.clone())
                .ok_or_else(unmatched_retraction)?;
            rows.remove(&retracted);
            if let Some(view) = &mut cached.view {
                let was_removed = view.try_remove_item(item);
                if !was_removed {
                    cached.view = None;
                }
            }
        } else {
            *last_sequence += 1;
            rows.insert((view_key, time.as_micros(), *last_sequence), item.clone());
        }

        let allows_duplicates = is_list || self.duplicate_policy == DuplicatePolicy::KeepAll;
        if !allows_duplicates && rows.range(same_view_key.clone()).nth(1).is_some() {
            if self.duplicate_policy == DuplicatePolicy::Fail {
                return Err(Self::duplicate_error(window));
            }
            let oldest = rows
                .range(same_view_key.clone())
                .next()
                .map(|(row_key, _)| row_key.clone());
            if let Some(oldest) = oldest {
                rows.remove(&oldest);
            }
        }

        // Update the cached view, if there is one. A list reaches this point with a view only for
        // an insertion, because a retraction has discarded the list's view above.
        if let Some(view) = &mut cached.view {
            if is_list {
                view.insert_item(item.clone());
            } else if let Some((_, latest)) = rows.range(same_view_key).next_back() {
                view.insert_item(latest.clone());
            }
        }
        Ok(())
    }

    /// Returns the error for a second element with the same view key.
    fn duplicate_error(window: Interval) -> Error {
        let duplicate = if V::FORM == "map" {
            "two values for one key"
        } else {
            "two values"
        };
        Error::failed(format_args!(
            "the side input has {duplicate} in the window {window}"
        ))
        .help("combine or group the values first, or use `as_list`")
    }

    /// Returns the view of a window.
    pub(super) fn view(&mut self, window: Interval) -> &V {
        match self.views.get_mut(&WindowKey::of(window)) {
            Some(cached) => cached.get(&self.entries),
            None => &self.empty_view,
        }
    }

    /// Removes the windows that end at or before `time`.
    pub(super) fn remove_until(&mut self, time: Timestamp) {
        while let Some(earliest) = self.views.first_entry()
            && earliest.key().end <= time
        {
            let cached = earliest.remove();
            self.entries.remove(cached.slot);
        }
    }

    /// Writes the changed rows to a checkpoint, which is incremental. Returns the number of the
    /// oldest checkpoint whose rows are still needed.
    pub(super) fn save(
        &mut self,
        checkpoint: u64,
        batch_size: usize,
        records: RecordWriter<'_>,
    ) -> Result<u64> {
        self.entries.save(checkpoint, batch_size, records)
    }

    /// Loads one keyed-state record from a checkpoint.
    pub(super) fn load(&mut self, record: Record<'_>) -> Result<()> {
        self.entries.load_entry(record)
    }

    /// Indexes the windows after all records have been loaded.
    pub(super) fn finish_restore(&mut self) -> Result<()> {
        let windows = self.entries.slots().filter_map(|slot| {
            let ((_, window), _) = self.entries.get(slot)?;
            Some((WindowKey::of(*window), CachedView { slot, view: None }))
        });
        self.views = windows.collect();
        // `finish_restore` passes each restored entry to the last closure, so that timers and
        // watermark holds can be set. A side input has neither, so that closure does nothing.
        Store::finish_restore(&mut self.entries, |entries| entries, |_, _| Ok(()))
    }
}
