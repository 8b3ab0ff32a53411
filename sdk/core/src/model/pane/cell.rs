//! What is kept for one key and window, and how it is stored.

use serde::{Deserialize, Serialize, Serializer};
use smallvec::SmallVec;

use super::Pane;
use crate::model::trigger::machine::TriggerState;
use crate::time::Timestamp;

/// The state of one key's window. All of it is freed when the window expires.
///
/// It is stored as a list of its accumulator and, if it has one, its history.
#[derive(Deserialize)]
pub(crate) struct Cell<A, O> {
    /// The elements of the next pane. Merge: by the combiner.
    pub(super) accumulator: A,
    /// Allocated on first need. Most windows take elements, close once and never need it.
    #[serde(default = "Option::default")]
    pub(super) history: Option<Box<History<O>>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct History<O> {
    /// Merge: node by node.
    pub(super) trigger: TriggerState,
    /// Whether an element was added since the previous firing. Merge: true, as an element caused it.
    pub(super) fresh: bool,
    /// Panes emitted. Merge: back to 0.
    pub(super) index: u64,
    /// The next pane's time, if there are pending times. Merge: by [`PaneTime`]. Freed: at each firing.
    pub(super) pending: Option<Timestamp>,
    /// Panes emitted and not yet retracted. Merge: concatenate.
    pub(super) standing: SmallVec<[Pane<O>; 1]>,
    /// The least time among `standing`. Merge: the least.
    #[serde(skip, default = "never")]
    pub(super) standing_since: Timestamp,
    /// Insertions less retractions, if the input has retractions. Merge: add.
    pub(super) values: u64,
    /// What this window has put in [`Holds`]. Merge: released, and computed afresh.
    #[serde(skip, default = "never")]
    pub(super) hold: Timestamp,
    /// The clock time at which the caller will evaluate the window. Merge: cancelled, and set afresh.
    #[serde(skip, default = "never")]
    pub(super) alarm: Timestamp,
}

impl<O> Default for History<O> {
    /// That of a window that has had elements and nothing else.
    fn default() -> Self {
        Self {
            trigger: TriggerState::default(),
            fresh: true,
            index: 0,
            pending: None,
            standing: SmallVec::new(),
            standing_since: Timestamp::MAX,
            values: 0,
            hold: Timestamp::MAX,
            alarm: Timestamp::MAX,
        }
    }
}

impl<A, O> Cell<A, O> {
    pub(crate) fn new(accumulator: A) -> Self {
        Self {
            accumulator,
            history: None,
        }
    }

    /// Moves the window's alarm to the trigger's first deadline after `clock`. Returns the old time and the
    /// new, where [`Timestamp::MAX`] stands for none.
    #[inline]
    pub(crate) fn reset_alarm(&mut self, clock: Timestamp) -> [Timestamp; 2] {
        let Some(history) = &mut self.history else {
            return [Timestamp::MAX; 2];
        };
        let next = history
            .trigger
            .deadlines()
            .filter(|&deadline| deadline > clock)
            .min()
            .unwrap_or(Timestamp::MAX);
        [std::mem::replace(&mut history.alarm, next), next]
    }
}

/// What derives from the rest is not stored, and is worked out again after a restore.
fn never() -> Timestamp {
    Timestamp::MAX
}

impl<A: Serialize, O: Serialize> Serialize for Cell<A, O> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.history {
            None => (&self.accumulator,).serialize(serializer),
            history => (&self.accumulator, history).serialize(serializer),
        }
    }
}
