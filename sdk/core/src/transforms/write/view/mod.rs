//! The `view` sink: an in-memory materialized view of a collection, which the application can query
//! while the job runs.
//!
//! The view contains the *current* key-value pairs: those that have been emitted and not retracted
//! (cancelled by a later, equal pair that is marked as a retraction).

mod sink;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use foldhash::HashMap;

use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::PCollection;
use crate::model::pane::machine::unmatched_retraction;
use crate::model::window::Interval;
use crate::time::Timestamp;
use sink::ViewSink;

/// A queryable, in-memory copy of a collection's current pairs: those that have been emitted and
/// not retracted. Create it with [`PCollection::view`]. Clones of a view share the same contents.
///
/// ```
/// # use panewise::prelude::*;
/// # futures::executor::block_on(async {
/// let (votes, received) = std::sync::mpsc::channel();
/// let pipeline = Pipeline::new();
/// let running = Window::global().trigger(AtCount(1).repeat()).retracting();
/// let ballots = pipeline.read(LiveIter::new(received));
/// let tally = ballots.window_into(running).count_per_element().view();
/// let job = pipeline.spawn(&RunOptions::default())?;
///
/// votes.send('y')?;
/// votes.send('y')?;
/// assert!(tally.until(|tally| tally.latest(&'y') == Some(2)).await);
/// # Ok::<(), BoxError>(()) }).unwrap();
/// ```
///
/// A new pane and the retraction of the pane that it replaces are applied atomically, so a key
/// never appears to be missing during an update. Different keys may be updated at different
/// moments.
///
/// The results of expired windows stay in the view until [`forget_until`](Self::forget_until)
/// removes them. Every checkpoint stores the whole view.
#[must_use = "query it while or after the job runs"]
pub struct View<K, V>(Arc<Mutex<ViewState<K, V>>>);

/// The values of one key, in order of their windows' ends.
type ViewRows<V> = BTreeMap<RowKey, Row<V>>;

/// The identity of a row among one key's rows, by which a retraction finds the row.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    window_end: Timestamp,
    window_start: Timestamp,
    encoded_value: Vec<u8>,
}

/// A distinct value in one key and window.
struct Row<V> {
    value: V,
    /// The number of times that the value was emitted, minus the number of times it was retracted.
    count: usize,
}

/// The state that a view's clones and writers share.
struct ViewState<K, V> {
    keys: HashMap<K, ViewRows<V>>,
    /// The time up to which windows have been removed. Changes to those windows are ignored.
    forgotten_until: Timestamp,
    /// A counter that increases with every update, so that [`View::until`] can detect changes.
    version: u64,
    /// Whether the job has started and has loaded the view from its checkpoint, if it has one.
    is_restored: bool,
    has_ended: bool,
    /// The tasks that wait in [`View::until`] for the next update.
    waiters: Vec<Waker>,
}

impl<K, V> Clone for View<K, V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Returns a key's values with their windows. Each value is repeated according to its count.
fn with_windows<V: Clone>(rows: &ViewRows<V>) -> impl Iterator<Item = (Interval, V)> {
    rows.iter().flat_map(|(row_key, row)| {
        let window = Interval::new(row_key.window_start, row_key.window_end);
        std::iter::repeat_n((window, row.value.clone()), row.count)
    })
}

impl<K: Key, V: Data> View<K, V> {
    fn lock(&self) -> MutexGuard<'_, ViewState<K, V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a key's values with their windows, in order of the windows' ends.
    pub fn get(&self, key: &K) -> Vec<(Interval, V)> {
        self.lock()
            .keys
            .get(key)
            .into_iter()
            .flat_map(with_windows)
            .collect()
    }

    /// Returns a key's value in its latest window. In the global window, that is simply the key's
    /// value.
    pub fn latest(&self, key: &K) -> Option<V> {
        self.lock()
            .keys
            .get(key)?
            .last_key_value()
            .map(|(_, row)| row.value.clone())
    }

    /// Returns the whole contents of the view at one moment. The keys are in no particular order.
    pub fn snapshot(&self) -> Vec<(K, Interval, V)> {
        let state = self.lock();
        state
            .keys
            .iter()
            .flat_map(|(key, rows)| {
                with_windows(rows).map(|(window, value)| (key.clone(), window, value))
            })
            .collect()
    }

    /// Removes the windows that end at or before `time`, and ignores later changes to them.
    ///
    /// Call this method periodically for an unbounded, windowed stream. Otherwise the view keeps
    /// growing.
    pub fn forget_until(&self, time: Timestamp) {
        let mut state = self.lock();
        state.forgotten_until = state.forgotten_until.max(time);
        state.keys.retain(|_, rows| {
            rows.retain(|row_key, _| row_key.window_end > time);
            !rows.is_empty()
        });
    }

    /// Returns whether the view is being kept up to date: the job has restored the view from its
    /// checkpoint, and has not ended.
    ///
    /// The view is empty before it becomes live, and keeps its last contents after the job has
    /// ended.
    pub fn is_live(&self) -> bool {
        let state = self.lock();
        state.is_restored && !state.has_ended
    }

    /// Returns whether the job has ended, successfully or not. If so, the view no longer changes.
    pub fn has_ended(&self) -> bool {
        self.lock().has_ended
    }

    /// Waits until `condition` is true, and returns true. Returns false if the job ends first.
    ///
    /// The condition is tested once the view is restored, and again after each change.
    pub async fn until(&self, mut condition: impl FnMut(&Self) -> bool) -> bool {
        loop {
            // Release the lock before calling the condition, which will query the view.
            let ViewState {
                version,
                is_restored,
                has_ended,
                ..
            } = *self.lock();
            if is_restored && condition(self) {
                return true;
            }
            if has_ended {
                return false;
            }
            poll_fn(|cx| self.poll_changed(version, cx.waker())).await;
        }
    }

    /// Returns `Ready` if the view has changed since `version`. Otherwise registers the waker.
    fn poll_changed(&self, version: u64, waker: &Waker) -> Poll<()> {
        let mut state = self.lock();
        if state.version != version {
            return Poll::Ready(());
        }
        if !state.waiters.iter().any(|waiter| waiter.will_wake(waker)) {
            state.waiters.push(waker.clone());
        }
        Poll::Pending
    }

    /// Changes the state under the lock, and then wakes the waiting tasks.
    fn update<R>(&self, change: impl FnOnce(&mut ViewState<K, V>) -> R) -> R {
        let mut state = self.lock();
        let result = change(&mut state);
        let waiters = std::mem::take(&mut state.waiters);
        state.version += 1;
        drop(state);
        for waiter in waiters {
            waiter.wake();
        }
        result
    }
}

/// An insertion or retraction of one pair.
struct Update<K, V> {
    key: K,
    value: V,
    encoded_value: Vec<u8>,
    window: Interval,
    is_retraction: bool,
}

impl<K: Key, V> ViewState<K, V> {
    /// Applies an update. Fails for a retraction of a pair that is not in the view.
    fn apply(&mut self, update: Update<K, V>) -> Result<()> {
        let Update {
            key,
            value,
            encoded_value,
            window,
            is_retraction,
        } = update;
        if window.end <= self.forgotten_until {
            return Ok(());
        }
        let row_key = RowKey {
            window_end: window.end,
            window_start: window.start,
            encoded_value,
        };
        if !is_retraction {
            let rows = self.keys.entry(key).or_default();
            let row = rows.entry(row_key).or_insert(Row { value, count: 0 });
            row.count += 1;
            return Ok(());
        }
        let rows = self.keys.get_mut(&key).ok_or_else(unmatched_retraction)?;
        let Entry::Occupied(mut row) = rows.entry(row_key) else {
            return Err(unmatched_retraction());
        };
        row.get_mut().count -= 1;
        if row.get().count == 0 {
            row.remove();
        }
        if rows.is_empty() {
            self.keys.remove(&key);
        }
        Ok(())
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Keeps the collection's current (not retracted) pairs in a [`View`], which the application
    /// can query while the job runs.
    #[track_caller]
    pub fn view(self) -> View<K, V> {
        let state = ViewState {
            keys: HashMap::default(),
            forgotten_until: Timestamp::MIN,
            version: 0,
            is_restored: false,
            has_ended: false,
            waiters: Vec::new(),
        };
        let view = View(Arc::new(Mutex::new(state)));
        self.write_as("view", ViewSink(view.clone()));
        view
    }
}
