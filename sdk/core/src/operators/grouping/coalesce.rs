//! Drops the marks that a grouping could not tell from their absence.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::model::batch::ControlMessage;
use crate::model::trigger::machine::TriggerMachine;
use crate::model::window::Grid;
use crate::time::{Timestamp, in_micros};

const BEAT: Duration = Duration::from_millis(20);

pub(super) struct WatermarkCoalescer {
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

impl WatermarkCoalescer {
    pub(super) fn new(setup: &OperatorSetup<'_>) -> Self {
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

    pub(super) fn thin(
        &mut self,
        control_messages: &mut Vec<(usize, ControlMessage)>,
        now: Timestamp,
    ) {
        let is_beat = now >= self.next_beat
            && control_messages
                .iter()
                .any(|(_, mark)| matches!(mark, ControlMessage::Watermark(_)));
        if is_beat {
            self.next_beat = now + BEAT;
        }
        let mut lasts = if self.keeps_last || is_beat {
            last_positions(control_messages)
        } else {
            Vec::new()
        };
        let mut position = 0;
        control_messages.retain(|&(_, mark)| {
            let matters = match mark {
                ControlMessage::Watermark(time) => self.crosses(time),
                ControlMessage::Clock(_) => self.keeps_clock,
                ControlMessage::GreatestTime(_) => self.keeps_greatest_time,
                ControlMessage::Step(_) | ControlMessage::Idle(_) | ControlMessage::CaughtUp => {
                    true
                }
                ControlMessage::Settled => false,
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
            let expiry = grid
                .next_to_end(watermark.plus(-self.lateness))
                .end
                .plus(self.lateness);
            self.boundary = grid.next_to_end(watermark).end.min(expiry);
        }
        crosses
    }
}

/// The positions of the last watermark and the last clock mark of a batch and of each script step in it, in descending order.
fn last_positions(control_messages: &[(usize, ControlMessage)]) -> Vec<usize> {
    let mut positions = Vec::new();
    let (mut wants_watermark, mut wants_clock) = (true, true);
    for (position, (_, mark)) in control_messages.iter().enumerate().rev() {
        match mark {
            ControlMessage::Watermark(_) if std::mem::take(&mut wants_watermark) => {
                positions.push(position)
            }
            ControlMessage::Clock(_) if std::mem::take(&mut wants_clock) => {
                positions.push(position)
            }
            ControlMessage::Step(_) => {
                wants_watermark = true;
                wants_clock = true;
            }
            _ => {}
        }
    }
    positions
}
