//! Drops the marks that a grouping could not tell from their absence.

use crate::batch::Mark;
use crate::graph::Setup;
use crate::time::{Timestamp, in_micros};
use crate::trigger::machine::TriggerMachine;
use crate::window::Grid;

pub(super) struct Thinner {
    /// Without a grid, every watermark may matter.
    grid: Option<Grid>,
    lateness: i64,
    /// The next watermark that makes a window past or expired.
    boundary: Timestamp,
    keeps_clock: bool,
    /// Whether a later grouping needs to see time pass, which the last mark of each batch shows.
    keeps_last: bool,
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
        }
    }

    pub(super) fn thin(&mut self, marks: &mut Vec<(usize, Mark)>) {
        let last = |kind: fn(&Mark) -> bool| {
            if self.keeps_last { marks.iter().map(|&(_, mark)| mark).rfind(kind) } else { None }
        };
        let lasts =
            [last(|mark| matches!(mark, Mark::Watermark(_))), last(|mark| matches!(mark, Mark::Clock(_)))];
        marks.retain(|&(_, mark)| {
            let matters = match mark {
                Mark::Watermark(time) => self.crosses(time),
                Mark::Clock(_) => self.keeps_clock,
                Mark::Step(_) | Mark::Idle(_) | Mark::CaughtUp => true,
                Mark::Settled => false,
            };
            matters || lasts.contains(&Some(mark))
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
