//! Drops the marks that a grouping could not tell from their absence.

use std::time::Duration;

use crate::batch::Mark;
use crate::graph::Setup;
use crate::time::{Timestamp, in_micros};
use crate::trigger::machine::TriggerMachine;
use crate::window::Grid;

const BEAT: Duration = Duration::from_millis(20);

pub(super) struct Thinner {
    /// Without a grid, every watermark may matter.
    grid: Option<Grid>,
    lateness: i64,
    /// The next watermark that makes a window past or expired.
    boundary: Timestamp,
    keeps_clock: bool,
    /// Whether a later grouping needs to see time pass, which the last mark of each batch and of each script step shows.
    keeps_last: bool,
    keeps_greatest_time: bool,
    /// When the last watermark of a batch is next kept in any case, if there are other senders. It shows that this one is
    /// active, which is what lets the receiver go on without those that are idle.
    next_beat: Timestamp,
}

impl Thinner {
    pub(super) fn new(setup: &Setup<'_>) -> Self {
        let strategy = &setup.input.strategy;
        Self {
            grid: super::fast_grid(setup),
            lateness: in_micros(strategy.lateness),
            boundary: Timestamp::MIN,
            keeps_clock: setup.instance.tuning.checked
                || TriggerMachine::new(&strategy.trigger).reads_clock(),
            keeps_last: setup.needs.progress,
            keeps_greatest_time: setup.needs.greatest_time,
            next_beat: if setup.instance.senders > 1 && !setup.input.bounded {
                Timestamp::MIN
            } else {
                Timestamp::MAX
            },
        }
    }

    pub(super) fn has_grid(&self) -> bool {
        self.grid.is_some()
    }

    pub(super) fn thin(&mut self, marks: &mut Vec<(usize, Mark)>, now: Timestamp) {
        let is_beat =
            now >= self.next_beat && marks.iter().any(|(_, mark)| matches!(mark, Mark::Watermark(_)));
        if is_beat {
            self.next_beat = now + BEAT;
        }
        let mut lasts = if self.keeps_last || is_beat { last_positions(marks) } else { Vec::new() };
        let mut position = 0;
        marks.retain(|&(_, mark)| {
            let matters = match mark {
                Mark::Watermark(time) => self.crosses(time),
                Mark::Clock(_) => self.keeps_clock,
                Mark::GreatestTime(_) => self.keeps_greatest_time,
                Mark::Step(_) | Mark::Idle(_) | Mark::CaughtUp => true,
                Mark::Settled => false,
            };
            let is_last = lasts.pop_if(|last| *last == position).is_some();
            position += 1;
            matters || is_last
        });
    }

    fn crosses(&mut self, watermark: Timestamp) -> bool {
        let Some(grid) = &self.grid else { return true };
        let crosses = watermark >= self.boundary;
        if crosses {
            let expiry = grid.next_to_end(watermark.plus(-self.lateness)).end.plus(self.lateness);
            self.boundary = grid.next_to_end(watermark).end.min(expiry);
        }
        crosses
    }
}

/// The positions of the last watermark and the last clock mark of a batch and of each script step in it, in descending order.
fn last_positions(marks: &[(usize, Mark)]) -> Vec<usize> {
    let mut positions = Vec::new();
    let (mut wants_watermark, mut wants_clock) = (true, true);
    for (position, (_, mark)) in marks.iter().enumerate().rev() {
        match mark {
            Mark::Watermark(_) if std::mem::take(&mut wants_watermark) => positions.push(position),
            Mark::Clock(_) if std::mem::take(&mut wants_clock) => positions.push(position),
            Mark::Step(_) => {
                wants_watermark = true;
                wants_clock = true;
            }
            _ => {}
        }
    }
    positions
}
