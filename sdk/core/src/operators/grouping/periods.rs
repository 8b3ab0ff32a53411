//! Decides when the pre-combiner must send its partial aggregates, for a grouping (a step that
//! groups or combines by key and window) whose early panes fire once in each period of processing
//! time.
//!
//! The panes of such a trigger do not depend on when in a period an element was added, and the
//! trigger does not count elements. So elements can be pre-combined within a period.
//!
//! The *pre-combiner* combines each key's values before the shuffle, into accumulators called
//! *partial aggregates*. Processing time is either the wall clock, or is *recorded*: supplied by
//! the source, in `Clock` messages between the elements.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::model::batch::{Batch, ControlMessage};
use crate::model::trigger::Trigger;
use crate::model::window::WindowGrid;
use crate::time::Timestamp;

/// The lower bound on how long partial aggregates are held, when processing time is the wall clock.
/// For a short period, the bound is a tenth of the period instead. Partial aggregates are held for
/// half of what is left of the period, within this bound and `LONGEST_WAIT`. Because of the lower
/// bound, an element that arrives just before a period's end may count as arriving in the next
/// period.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
/// The upper bound on how long partial aggregates are held.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// The schedule on which partial aggregates are sent.
pub(super) struct PeriodicFlush {
    /// The trigger's periods, as tumbling windows of processing time.
    grid: WindowGrid,
    /// The shortest time for which partial aggregates are held, or `None` if processing time comes
    /// from the input.
    wait: Option<Duration>,
    /// The processing time by which the held partial aggregates must be sent.
    due: Option<Timestamp>,
}

impl PeriodicFlush {
    /// Returns the schedule for a grouping, or `None` if its early trigger is not periodic, if its
    /// input consists of the panes of an earlier grouping of an unbounded input
    /// (`arrives_in_firings`), or if its input has retractions (elements that cancel earlier ones).
    pub(super) fn of(setup: &OperatorSetup<'_>) -> Option<Self> {
        let input = setup.input;
        let trigger = super::effective_strategy(setup).trigger;
        let Trigger::Watermark {
            early: Some(early), ..
        } = trigger
        else {
            return None;
        };
        // `Aligned` fires when processing time is a multiple of `period`, plus `offset`.
        let Trigger::Aligned { period, offset } = *early else {
            return None;
        };
        let wait = input.wall_clock.then(|| SHORTEST_WAIT.min(period / 10));
        if input.has_retractions() || input.arrives_in_firings() {
            return None;
        }
        Some(Self {
            grid: WindowGrid::new(period, period, offset)?,
            wait,
            due: None,
        })
    }

    /// Returns the wall-clock time at which to call [`Self::is_due`] again.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.wait.is_some() { self.due } else { None }
    }

    /// Returns whether all held partial aggregates must be sent at the wall-clock time `now`, and
    /// starts a new wait if none is running. Always returns false if processing time comes from the
    /// input.
    pub(super) fn is_due(&mut self, now: Timestamp) -> bool {
        let Some(wait) = self.wait else { return false };
        let due = *self.due.get_or_insert_with(|| {
            let left = self
                .grid
                .first_window_ending_after(now)
                .end
                .as_micros()
                .abs_diff(now.as_micros());
            now + Duration::from_micros(left / 2).clamp(wait, LONGEST_WAIT)
        });
        if due > now {
            return false;
        }
        self.due = None;
        true
    }

    /// Splits a batch of elements into pieces after each `Clock` message that begins a new period.
    /// For each piece but the last, the caller must pre-combine the piece, and then send all
    /// partial aggregates before it sends what is left of the piece. With the wall clock, the batch
    /// stays whole.
    pub(super) fn cut<T>(&mut self, mut batch: Batch<T>) -> Vec<Batch<T>> {
        let mut cuts = Vec::new();
        for (position, &(_, message)) in batch.columns.control_messages.iter().enumerate() {
            if let ControlMessage::Clock(clock) = message
                && self.wait.is_none()
                && self.due.is_none_or(|due| due <= clock)
            {
                self.due = Some(self.grid.first_window_ending_after(clock).end);
                cuts.push(position);
            }
        }
        let mut pieces = Vec::with_capacity(cuts.len() + 1);
        for position in cuts.into_iter().rev() {
            pieces.push(batch.split_off(position));
        }
        pieces.push(batch);
        pieces.reverse();
        pieces
    }
}
