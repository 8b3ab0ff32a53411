//! What stands in a retracting collection, for the host program to query while the job runs.

mod updating;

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
use updating::ViewSink;

/// The pairs that stand in a collection: those emitted and not retracted. Clones share them.
///
/// A pane replaces those that it retracts in one step, so an update never shows as a gap. Different keys may
/// be updated at different moments. The results of expired
/// windows stay until [`forget_until`](Self::forget_until) removes them. Each checkpoint holds all of it.
///
/// ```
/// # use panewise::prelude::*;
/// # futures::executor::block_on(async {
/// let (votes, received) = std::sync::mpsc::channel();
/// let pipeline = Pipeline::new();
/// let running = Window::global().trigger(AtCount(1).repeat()).retracting();
/// let tally = pipeline.read(LiveIter::new(received)).window_into(running).count_per_element().view();
/// let job = pipeline.spawn(&RunOptions::default())?;
///
/// votes.send('y')?;
/// votes.send('y')?;
/// assert!(tally.until(|tally| tally.latest(&'y') == Some(2)).await);
/// # Ok::<(), BoxError>(()) }).unwrap();
/// ```
#[must_use = "query it while or after the job runs"]
pub struct View<K, V>(Arc<Mutex<Standing<K, V>>>);

/// The values of one key by the end of their window and their encoding, each with how often it stands.
type Rows<V> = BTreeMap<(Timestamp, Timestamp, Vec<u8>), (V, usize)>;

struct Standing<K, V> {
    keys: HashMap<K, Rows<V>>,
    forgotten: Timestamp,
    version: u64,
    is_restored: bool,
    ended: bool,
    waiting: Vec<Waker>,
}

impl<K, V> Clone for View<K, V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

fn listed<V: Clone>(rows: &Rows<V>) -> impl Iterator<Item = (Interval, V)> {
    rows.iter().flat_map(|(&(end, start, _), (value, count))| {
        std::iter::repeat_n((Interval::new(start, end), value.clone()), *count)
    })
}

impl<K: Key, V: Data> View<K, V> {
    fn standing(&self) -> MutexGuard<'_, Standing<K, V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The values of a key with their windows, in order of the windows' ends.
    pub fn get(&self, key: &K) -> Vec<(Interval, V)> {
        self.standing()
            .keys
            .get(key)
            .into_iter()
            .flat_map(listed)
            .collect()
    }

    /// The value of a key in its last window, which in the global window is simply its value.
    pub fn latest(&self, key: &K) -> Option<V> {
        self.standing()
            .keys
            .get(key)?
            .last_key_value()
            .map(|(_, (value, _))| value.clone())
    }

    /// Everything that stands, at one moment, with the keys in no order.
    pub fn snapshot(&self) -> Vec<(K, Interval, V)> {
        let standing = self.standing();
        standing
            .keys
            .iter()
            .flat_map(|(key, rows)| {
                listed(rows).map(|(window, value)| (key.clone(), window, value))
            })
            .collect()
    }

    /// Removes the windows that end by `time`, and ignores their later changes. A view of an endless
    /// windowed stream grows unless this is called now and then.
    pub fn forget_until(&self, time: Timestamp) {
        let mut standing = self.standing();
        standing.forgotten = standing.forgotten.max(time);
        standing.keys.retain(|_, rows| {
            rows.retain(|&(end, ..), _| end > time);
            !rows.is_empty()
        });
    }

    /// Whether the view is up to date: the job has restored it from its checkpoint, and has not ended. Before that the view is
    /// empty, and afterwards it keeps its last values.
    pub fn is_live(&self) -> bool {
        let standing = self.standing();
        standing.is_restored && !standing.ended
    }

    /// Whether the job has ended, in whatever way, so that the view will not change again.
    pub fn has_ended(&self) -> bool {
        self.standing().ended
    }

    /// Waits until a condition holds, testing it once the view is restored and after each change. Returns false if the job ends first.
    pub async fn until(&self, mut holds: impl FnMut(&Self) -> bool) -> bool {
        loop {
            let (version, is_restored, ended) = {
                let standing = self.standing();
                (standing.version, standing.is_restored, standing.ended)
            };
            if is_restored && holds(self) {
                return true;
            } else if ended {
                return false;
            }
            poll_fn(|cx| {
                let mut standing = self.standing();
                if standing.version != version {
                    return Poll::Ready(());
                }
                if !standing
                    .waiting
                    .iter()
                    .any(|waker| waker.will_wake(cx.waker()))
                {
                    standing.waiting.push(cx.waker().clone());
                }
                Poll::Pending
            })
            .await;
        }
    }

    /// Makes a change under the lock, and then tells those who wait.
    fn update<R>(&self, change: impl FnOnce(&mut Standing<K, V>) -> R) -> R {
        let mut standing = self.standing();
        let (result, waiting) = (change(&mut standing), std::mem::take(&mut standing.waiting));
        standing.version += 1;
        drop(standing);
        waiting.into_iter().for_each(Waker::wake);
        result
    }
}

struct Update<K, V> {
    key: K,
    value: V,
    encoding: Vec<u8>,
    window: Interval,
    retraction: bool,
}

impl<K: Key, V> Standing<K, V> {
    fn apply(
        &mut self,
        Update {
            key,
            value,
            encoding,
            window,
            retraction,
        }: Update<K, V>,
    ) -> Result<()> {
        let row = (window.end, window.start, encoding);
        if window.end <= self.forgotten {
            return Ok(());
        } else if !retraction {
            self.keys
                .entry(key)
                .or_default()
                .entry(row)
                .or_insert((value, 0))
                .1 += 1;
            return Ok(());
        }
        let rows = self.keys.get_mut(&key).ok_or_else(unmatched_retraction)?;
        match rows.entry(row) {
            Entry::Vacant(_) => return Err(unmatched_retraction()),
            Entry::Occupied(mut row) if row.get().1 > 1 => row.get_mut().1 -= 1,
            Entry::Occupied(row) => drop(row.remove()),
        }
        if rows.is_empty() {
            self.keys.remove(&key);
        }
        Ok(())
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Keeps what stands in the collection in a [`View`], which the program can query while the job runs.
    #[track_caller]
    pub fn view(self) -> View<K, V> {
        let standing = Standing {
            keys: HashMap::default(),
            forgotten: Timestamp::MIN,
            version: 0,
            is_restored: false,
            ended: false,
            waiting: Vec::new(),
        };
        let view = View(Arc::new(Mutex::new(standing)));
        self.write_as("view", ViewSink(view.clone()));
        view
    }
}
