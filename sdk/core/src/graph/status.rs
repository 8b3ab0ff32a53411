//! What operators show of themselves, from which a runner tells why a job does what it does.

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

/// One or several instances of a step, at one moment. It holds none of the user's data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OperatorStatus {
    /// The watermark that has reached it.
    pub input_watermark: Option<Timestamp>,
    /// The watermark that it has sent on.
    pub watermark: Option<Timestamp>,
    /// The earliest time at which its state holds that back, and what that state is.
    pub hold: Option<(Timestamp, String)>,
    /// The watermark at which it next has a window to fire or expire, or a timer.
    pub next: Option<Timestamp>,
    /// For a stream's source: the split that its watermark waits for.
    pub slowest_split: Option<SlowestSplit>,
    /// The greatest watermark of any split.
    pub lead: Option<Timestamp>,
    /// For a stream's source: whether a split has given input after it had fallen idle.
    pub has_left_idleness: bool,
    /// The longest merged window that is open, and the window of the element that last extended it.
    pub session: Option<[Interval; 2]>,
    /// How many keys have state.
    pub keys: u64,
    /// An estimate of the bytes of state in memory.
    pub bytes: u64,
    /// How late its input has been.
    pub delays: LatenessStats,
    /// The fast paths that it takes.
    pub fast_paths: BTreeSet<String>,
}

/// A split that has not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SlowestSplit {
    /// Its number, and its source's words for it.
    pub name: String,
    /// Its watermark.
    pub watermark: Timestamp,
    /// If it had nothing when it was last asked: the wall-clock time of its last input.
    pub silent_since: Option<Timestamp>,
    /// Whether that was because it has read all there is.
    pub is_caught_up: bool,
    /// Whether the watermark goes on without it.
    pub is_idle: bool,
}

impl OperatorStatus {
    /// Takes in that of another instance.
    pub fn merge(&mut self, other: &Self) {
        self.input_watermark = least(self.input_watermark, other.input_watermark);
        self.watermark = least(self.watermark, other.watermark);
        (self.hold, self.next) = (
            least(self.hold.take(), other.hold.clone()),
            least(self.next, other.next),
        );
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
            .max_by_key(|[whole, _]| width(*whole));
        (self.keys, self.bytes) = (self.keys + other.keys, self.bytes + other.bytes);
        (self.delays.judged, self.delays.late) = (
            self.delays.judged + other.delays.judged,
            self.delays.late + other.delays.late,
        );
        self.delays.needs.merge(&other.delays.needs);
        self.fast_paths.extend(other.fast_paths.iter().cloned());
    }

    pub(crate) fn add_state(&mut self, (keys, bytes): (usize, usize)) {
        (self.keys, self.bytes) = (self.keys + keys as u64, self.bytes + bytes as u64);
    }

    pub(crate) fn add_fast_paths<const N: usize>(&mut self, paths: [(&str, bool); N]) {
        self.fast_paths.extend(
            paths
                .into_iter()
                .filter(|&(_, is_taken)| is_taken)
                .map(|(name, _)| name.into()),
        );
    }

    /// Notes a hold, unless it is none.
    pub(crate) fn add_hold(&mut self, time: Timestamp, what: &str) {
        self.hold = (time != Timestamp::MAX).then(|| (time, what.into()));
    }
}

/// In microseconds.
#[inline]
pub(crate) fn width(window: Interval) -> u64 {
    window.end.as_micros().abs_diff(window.start.as_micros())
}

/// How far the elements of this run were behind the watermark of their own input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LatenessStats {
    /// How many elements were looked at.
    pub judged: u64,
    /// How many of them needed some lateness.
    pub late: u64,
    /// The microseconds that each of those needed.
    pub(crate) needs: Histogram,
}

impl LatenessStats {
    /// An allowed lateness that would have kept at least this fraction of the elements. It is at most 2% more than the least such.
    pub fn lateness_for(&self, fraction: f64) -> Duration {
        let to_keep = (self.judged as f64 * fraction).ceil() - (self.judged - self.late) as f64;
        let micros = self
            .needs
            .quantile((to_keep - 0.5) / self.late as f64)
            .filter(|_| to_keep > 0.0);
        Duration::from_micros((micros.unwrap_or(0.0) * 1.01).ceil() as u64)
    }
}

/// The last so many values with a key in a batch, each with its row and as the start of its JSON. The key is the first of several
/// that fits the type.
pub type FindKey = fn(&AnyBatch, &[Encoded], usize) -> Vec<(usize, Pane<String>)>;

/// The means to look at the data of a step that goes by key, without knowing its types.
#[derive(Clone, Copy)]
pub struct KeyInspector {
    /// The key in one row of its input.
    pub key: fn(&AnyBatch, usize) -> Result<Encoded>,
    /// For a grouping: finds a key's elements, and its panes.
    pub find: Option<[FindKey; 2]>,
}

impl KeyInspector {
    pub(crate) fn of_keys<K: Key, V: Data>() -> Self {
        let key = |batch: &AnyBatch, row| {
            batch
                .values::<(K, V)>()
                .get(row)
                .map_or(Encoded::new(&()), |(key, _): &(K, V)| Encoded::new(key))
        };
        Self { key, find: None }
    }

    pub(crate) fn of_grouping<K: Key, V: Data, Output: Data>() -> Self {
        Self {
            find: Some([find::<K, V>, find::<K, Output>]),
            ..Self::of_keys::<K, V>()
        }
    }
}

fn find<K: Key, V: Data>(
    batch: &AnyBatch,
    keys: &[Encoded],
    most: usize,
) -> Vec<(usize, Pane<String>)> {
    let wanted = keys.iter().find_map(|key| key.decode::<K>().ok());
    let rows = batch
        .values::<(K, V)>()
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, (key, _))| Some(key) == wanted.as_ref());
    let mut found = Vec::from_iter(
        rows.take(most)
            .map(|(row, (_, value))| (row, Pane::of(start_of(value), &batch.columns, row))),
    );
    found.reverse();
    found
}

/// It stops when the buffer is full, since a group can be larger than memory.
fn start_of(value: &impl Serialize) -> String {
    let mut text = std::io::Cursor::new([0; 80]);
    let is_whole = serde_json::to_writer(&mut text, value).is_ok();
    let start = String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]);
    serde_json::from_str(&start)
        .unwrap_or_else(|_| format!("{start}{}", if is_whole { "" } else { "…" }))
}
