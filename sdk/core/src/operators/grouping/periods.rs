//! When partials must leave, for a grouping whose early panes fire at each period of the clock.
//!
//! Such a trigger cannot tell when within a period an element was added, or how many there were.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::model::batch::{Batch, ControlMessage};
use crate::model::trigger::Trigger;
use crate::model::window::Grid;
use crate::time::Timestamp;

/// By the machine's clock, partials are held for half of what is left of the period, within these bounds. So an element that
/// comes just before its end may count as having come in the next.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub(super) struct Periods {
    grid: Grid,
    /// The shortest wait. Absent if the clock comes with the input.
    wait: Option<Duration>,
    /// The clock at which the partials that are held must have left.
    due: Option<Timestamp>,
}

impl Periods {
    pub(super) fn of(setup: &OperatorSetup<'_>) -> Option<Self> {
        let (
            input,
            Trigger::Watermark {
                early: Some(early), ..
            },
        ) = (setup.input, super::effective_strategy(setup).trigger)
        else {
            return None;
        };
        let Trigger::Aligned { period, offset } = *early else {
            return None;
        };
        let wait = input.wall_clock.then(|| SHORTEST_WAIT.min(period / 10));
        let grid = Grid::new(period, period, offset)
            .filter(|_| !input.has_retractions() && !input.arrives_in_firings());
        grid.map(|grid| Self {
            grid,
            wait,
            due: None,
        })
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.wait.and(self.due)
    }

    /// By the machine's clock: whether all partials must leave now, given that some are held.
    pub(super) fn is_due(&mut self, now: Timestamp) -> bool {
        let Some(wait) = self.wait else { return false };
        self.due.get_or_insert_with(|| {
            let left = self
                .grid
                .next_to_end(now)
                .end
                .as_micros()
                .abs_diff(now.as_micros());
            now + Duration::from_micros(left / 2).clamp(wait, LONGEST_WAIT)
        });
        self.due.take_if(|due| *due <= now).is_some()
    }

    /// By a recorded clock: cuts a batch after each mark that begins a period. All partials must leave ahead of each piece but
    /// the last.
    pub(super) fn cut<T>(&mut self, mut batch: Batch<T>) -> Vec<Batch<T>> {
        let mut begins_period = |mark: ControlMessage| match mark {
            ControlMessage::Clock(clock)
                if self.wait.is_none() && self.due.is_none_or(|due| due <= clock) =>
            {
                self.due = Some(self.grid.next_to_end(clock).end);
                true
            }
            _ => false,
        };
        let cuts = Vec::from_iter(
            (0..batch.columns.control_messages.len())
                .filter(|&mark| begins_period(batch.columns.control_messages[mark].1)),
        );
        let mut pieces = Vec::from_iter(cuts.into_iter().rev().map(|mark| batch.split_off(mark)));
        pieces.push(batch);
        pieces.reverse();
        pieces
    }
}
