//! The status that operators report, which a runner uses to diagnose a slow or stuck job.
//!
//! A *split* is a part of a source's input that one reader reads. A *watermark hold* keeps a step's
//! output watermark back for output that is still to come. An *idle* split has had no input for its
//! source's idle timeout. A *grouping* is a step that groups or combines by key and window. A *fast
//! path* is an optimisation of a step, such as combining before the shuffle.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Encoded;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::batch::AnyBatch;
use crate::model::combine::Histogram;
use crate::model::pane::Pane;
use crate::model::window::Interval;
use crate::time::{Timestamp, least};

/// The status of one or several instances of a step at one moment. It holds none of the user's
/// data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OperatorStatus {
    /// The watermark of the step's input.
    pub input_watermark: Option<Timestamp>,
    /// The watermark that the step has emitted.
    pub watermark: Option<Timestamp>,
    /// The time of the earliest watermark hold, and a description of the state that causes it.
    pub hold: Option<(Timestamp, String)>,
    /// The input watermark at which the next window fires or expires, or the next timer fires.
    pub next: Option<Timestamp>,
    /// For an unbounded source, the split that holds the watermark back.
    pub slowest_split: Option<SlowestSplit>,
    /// For an unbounded source, the greatest watermark of any open split.
    pub lead: Option<Timestamp>,
    /// For an unbounded source, whether a split has produced input after it had become idle.
    pub has_left_idleness: bool,
    /// The longest open merged window, such as a session, followed by the window of the element
    /// that last extended it.
    pub session: Option<[Interval; 2]>,
    /// The number of keys that have state.
    pub keys: u64,
    /// An estimate of the bytes of state in memory.
    pub bytes: u64,
    /// Statistics on how late the step's input has been.
    pub delays: LatenessStats,
    /// The names of the fast paths that the step uses.
    pub fast_paths: BTreeSet<String>,
}

/// The status of the open split that holds a source's watermark back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SlowestSplit {
    /// The split's number, with the source's summary of its position.
    pub name: String,
    /// The split's watermark.
    pub watermark: Timestamp,
    /// The wall-clock time of the split's last input, if the split was waiting after its last read.
    pub silent_since: Option<Timestamp>,
    /// Whether the split was waiting because it had read all available input.
    pub is_caught_up: bool,
    /// Whether the watermark advances without this split.
    pub is_idle: bool,
}

impl OperatorStatus {
    /// Merges the status of another instance of the same step into this status.
    pub fn merge(&mut self, other: &Self) {
        self.input_watermark = least(self.input_watermark, other.input_watermark);
        self.watermark = least(self.watermark, other.watermark);
        self.hold = least(self.hold.take(), other.hold.clone());
        self.next = least(self.next, other.next);
        let splits = self
            .slowest_split
            .take()
            .into_iter()
            .chain(other.slowest_split.clone());
        self.slowest_split = splits.min_by_key(|split| (split.is_idle, split.watermark));
        self.lead = self.lead.max(other.lead);
        self.has_left_idleness |= other.has_left_idleness;
        self.session = self
            .session
            .into_iter()
            .chain(other.session)
            .max_by_key(|[merged, _]| window_micros(*merged));
        self.keys += other.keys;
        self.bytes += other.bytes;
        self.delays.measured += other.delays.measured;
        self.delays.late += other.delays.late;
        self.delays.needs.merge(&other.delays.needs);
        self.fast_paths.extend(other.fast_paths.iter().cloned());
    }

    /// Adds a number of keys and bytes to the reported size of the state.
    pub(crate) fn add_state(&mut self, (keys, bytes): (usize, usize)) {
        self.keys += keys as u64;
        self.bytes += bytes as u64;
    }

    /// Reports that the step uses the fast path with this name.
    pub(crate) fn add_fast_path(&mut self, name: &str) {
        self.fast_paths.insert(name.into());
    }

    /// Reports a watermark hold and its cause. A time of [`Timestamp::MAX`] means that there is no
    /// hold.
    pub(crate) fn add_hold(&mut self, time: Timestamp, what: &str) {
        self.hold = (time != Timestamp::MAX).then(|| (time, what.into()));
    }
}

/// Returns the length of a window in microseconds.
#[inline]
pub(crate) fn window_micros(window: Interval) -> u64 {
    window.end.as_micros().abs_diff(window.start.as_micros())
}

/// Statistics on how far a step's input elements were behind the watermark, since the job last
/// started or was restored. Each element is compared with the watermark of the input that it
/// arrived on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LatenessStats {
    /// The number of elements that were measured.
    pub measured: u64,
    /// The number of measured elements that would be too late (dropped, or sent to a separate
    /// output) without an allowed lateness.
    pub late: u64,
    /// A histogram of the allowed lateness, in microseconds, that would have kept each late
    /// element.
    pub(crate) needs: Histogram,
}

impl LatenessStats {
    /// Returns an allowed lateness that would have kept at least `fraction` of the elements. The
    /// result is at most 2% more than the smallest such lateness.
    pub fn lateness_for(&self, fraction: f64) -> Duration {
        // This is the number of late elements that must be kept besides the on-time elements.
        let to_keep = (self.measured as f64 * fraction).ceil() - (self.measured - self.late) as f64;
        let micros = if to_keep > 0.0 {
            self.needs.quantile((to_keep - 0.5) / self.late as f64)
        } else {
            None
        };
        // The histogram's quantiles are approximate, so 1% is added to stay on the safe side.
        Duration::from_micros((micros.unwrap_or(0.0) * 1.01).ceil() as u64)
    }
}

/// A function that finds the last values with a given key in a batch.
///
/// The arguments are the batch, candidate encodings of the key, and the maximum number of values.
/// The first candidate that decodes as the key type is used. Each result is a row number and a
/// `Pane`, which has the row's window and event time, and as its value the first 80 bytes of the
/// found value's JSON.
pub type FindKey = fn(&AnyBatch, &[Encoded], usize) -> Vec<(usize, Pane<String>)>;

/// The type-erased functions that read keys and values from the batches of a step with keyed input,
/// so that a report on the running job can show them.
#[derive(Clone)]
pub struct KeyInspector {
    /// Encodes the key in one row of a batch of the step's input.
    pub key: fn(&AnyBatch, usize) -> Result<Encoded>,
    /// For a grouping, the function that searches its input, followed by the function that searches
    /// its output panes.
    pub find: Option<[FindKey; 2]>,
    /// For a step whose input elements are not key-value pairs, the function that converts a batch
    /// of its input to the pairs that `key` and `find` take.
    pub to_pairs: Option<ToPairs>,
}

/// A function that returns the key-value pairs of a batch's elements.
pub type ToPairs = std::sync::Arc<dyn Fn(&AnyBatch) -> Result<AnyBatch> + Send + Sync>;

impl KeyInspector {
    /// Returns the inspector for a step whose input elements are `(K, V)`.
    pub(crate) fn of_keys<K: Key, V: Data>() -> Self {
        let key = |batch: &AnyBatch, row| {
            batch
                .values::<(K, V)>()
                .get(row)
                .map_or(Encoded::new(&()), |(key, _): &(K, V)| Encoded::new(key))
        };
        Self {
            key,
            find: None,
            to_pairs: None,
        }
    }

    /// Returns the inspector for a grouping of `(K, V)` into `(K, Output)`.
    pub(crate) fn of_grouping<K: Key, V: Data, Output: Data>() -> Self {
        Self {
            find: Some([find::<K, V>, find::<K, Output>]),
            ..Self::of_keys::<K, V>()
        }
    }
}

/// Implements [`FindKey`] for batches of `(K, V)`.
fn find<K: Key, V: Data>(
    batch: &AnyBatch,
    keys: &[Encoded],
    max_values: usize,
) -> Vec<(usize, Pane<String>)> {
    let wanted = keys.iter().find_map(|key| key.decode::<K>().ok());
    let rows = batch
        .values::<(K, V)>()
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, (key, _))| Some(key) == wanted.as_ref());
    let mut found: Vec<_> = rows
        .take(max_values)
        .map(|(row, (_, value))| (row, Pane::of(json_prefix(value), &batch.columns, row)))
        .collect();
    found.reverse();
    found
}

/// Returns the first 80 bytes of a value's JSON, without the quotes if the value is a short string.
/// Serialization stops when the buffer is full, because the value may be a key's whole group of
/// values, which can be larger than memory.
fn json_prefix(value: &impl Serialize) -> String {
    let mut text = std::io::Cursor::new([0; 80]);
    let is_whole = serde_json::to_writer(&mut text, value).is_ok();
    let start = String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]);
    serde_json::from_str(&start)
        .unwrap_or_else(|_| format!("{start}{}", if is_whole { "" } else { "…" }))
}
