//! The state that a grouping (a step that groups by key and window) keeps for one key and window,
//! and its form in a checkpoint.
//!
//! In a field's comment, "Merge:" says what happens to the field when windows merge. `A` is the
//! type of the combiner's accumulator, and `O` is the type of its output. A *retraction* cancels an
//! earlier element or pane. A *hold* is a time beyond which the output watermark may not advance.

use serde::{Deserialize, Serialize, Serializer};
use smallvec::SmallVec;

use super::Pane;
use crate::model::trigger::machine::TriggerState;
use crate::time::Timestamp;

/// The state of one key's window. All of the state is freed when the window expires.
///
/// A checkpoint stores this state as a sequence of the accumulator and, if there is one, the
/// history.
#[derive(Deserialize)]
pub(crate) struct WindowState<A, O> {
    /// The combined elements of the next pane. Merge: by the combiner.
    pub(super) accumulator: A,
    /// The firing state, which is allocated when first needed. Most windows receive elements, emit
    /// a single pane when they expire, and never need a history.
    #[serde(default = "Option::default")]
    pub(super) history: Option<Box<History<O>>>,
}

/// The state that a window needs in order to fire more than once, to hold the watermark, or to
/// process retractions. [`Timestamp::MAX`] stands for "none" in the time fields.
#[derive(Serialize, Deserialize)]
pub(super) struct History<O> {
    /// The trigger's state. Merge: each sub-trigger's state separately.
    pub(super) trigger: TriggerState,
    /// Whether an element was added since the previous firing. Merge: true, because a new element
    /// caused the merge.
    #[serde(rename = "fresh")]
    pub(super) has_new_elements: bool,
    /// The number of panes emitted, which is the index of the next pane. Merge: back to 0.
    pub(super) index: u64,
    /// The earliest or latest event time, as [`PaneTime`](crate::window::PaneTime) chooses, among
    /// the elements that arrived since the previous firing and were not behind the input watermark.
    /// It is the next pane's event time, unless panes take their window's last instant. Each firing
    /// clears the time. Merge: the earliest or latest, by the same choice.
    #[serde(rename = "pending")]
    pub(super) pending_time: Option<Timestamp>,
    /// The panes that have been emitted and not yet retracted. Merge: concatenate.
    #[serde(rename = "standing")]
    pub(super) current_panes: SmallVec<[Pane<O>; 1]>,
    /// The earliest event time among `current_panes`. Merge: the earliest.
    #[serde(skip, default = "never")]
    pub(super) earliest_pane_time: Timestamp,
    /// The number of insertions minus retractions, if the input has retractions. Merge: add.
    #[serde(rename = "values")]
    pub(super) value_count: u64,
    /// The window's watermark hold in [`Holds`](super::holds::Holds). Merge: the hold is released,
    /// and computed afresh.
    #[serde(skip, default = "never")]
    pub(super) hold: Timestamp,
    /// The window's *alarm*: the processing time at which the grouping's operator will next
    /// evaluate the window's trigger. Merge: cancelled, and set afresh.
    #[serde(skip, default = "never")]
    pub(super) alarm: Timestamp,
}

impl<O> Default for History<O> {
    /// Returns the history of a window that has received elements and has never fired.
    fn default() -> Self {
        Self {
            trigger: TriggerState::default(),
            has_new_elements: true,
            index: 0,
            pending_time: None,
            current_panes: SmallVec::new(),
            earliest_pane_time: Timestamp::MAX,
            value_count: 0,
            hold: Timestamp::MAX,
            alarm: Timestamp::MAX,
        }
    }
}

impl<A, O> WindowState<A, O> {
    pub(crate) fn new(accumulator: A) -> Self {
        Self {
            accumulator,
            history: None,
        }
    }

    /// Reads the history's fields, to prefetch them into the CPU cache. The returned number has no
    /// meaning, and only keeps the compiler from removing the reads.
    #[inline]
    pub(crate) fn prefetch(&self) -> i64 {
        self.history.as_ref().map_or(0, |history| {
            let counts = history.current_panes.len() + history.trigger.deadlines().count();
            counts as i64 ^ history.alarm.as_micros()
        })
    }

    /// Moves the window's alarm to the first of the trigger's processing-time deadlines that is
    /// after `processing_time`. Returns the old alarm and then the new alarm, where
    /// [`Timestamp::MAX`] stands for no alarm.
    #[inline]
    pub(crate) fn reset_alarm(&mut self, processing_time: Timestamp) -> [Timestamp; 2] {
        let Some(history) = &mut self.history else {
            return [Timestamp::MAX; 2];
        };
        let next = history
            .trigger
            .deadlines()
            .filter(|&deadline| deadline > processing_time)
            .min()
            .unwrap_or(Timestamp::MAX);
        let previous = history.alarm;
        history.alarm = next;
        [previous, next]
    }
}

/// Returns the initial value of the times that a checkpoint does not store. Those times derive from
/// the other fields, and are computed again after a restore.
fn never() -> Timestamp {
    Timestamp::MAX
}

impl<A: Serialize, O: Serialize> Serialize for WindowState<A, O> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.history {
            None => (&self.accumulator,).serialize(serializer),
            history => (&self.accumulator, history).serialize(serializer),
        }
    }
}
