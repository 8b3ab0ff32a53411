//! The watermark coalescing optimisation: drops the control messages that cannot affect a
//! grouping's output, before they are shuffled.
//!
//! A *grouping* groups or combines by key and window, and a *router* is its operator before the
//! shuffle. A *control message* is an event between a batch's elements, such as a watermark or an
//! advance of processing time (`Clock`). A *sender* is one router instance. An *idle* sender has no
//! input, and the instance after the shuffle can advance its watermark without that sender. A
//! *test-script step* is one event of a test's scripted input.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::model::batch::ControlMessage;
use crate::model::trigger::machine::TriggerMachine;
use crate::model::window::WindowGrid;
use crate::time::{Timestamp, in_micros};

/// The interval between heartbeats, which are watermarks that are kept only to show that this
/// sender is active.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(20);

/// A filter for the control messages that one router sends.
pub(super) struct WatermarkCoalescer {
    /// The size and period of the windows, if they are regular and this optimisation applies. If
    /// this is `None`, every watermark is kept.
    grid: Option<WindowGrid>,
    /// The allowed lateness in microseconds.
    lateness: i64,
    /// The next watermark at which a window ends or expires.
    boundary: Timestamp,
    /// Whether processing-time messages are kept, as they must be if the trigger reads processing
    /// time.
    keeps_clock: bool,
    /// Whether the last watermark and processing-time message of each batch and of each test-script
    /// step are kept, because a later grouping needs to see time advance.
    keeps_last: bool,
    /// Whether a later step needs [`ControlMessage::GreatestTime`], which reports the greatest
    /// event time of the input so far.
    keeps_greatest_time: bool,
    /// The wall-clock time of the next heartbeat, or [`Timestamp::MAX`] if none is needed. A
    /// heartbeat keeps the last watermark of a batch. That watermark shows that this sender is
    /// active, which lets the receiver advance without other senders that are idle.
    next_heartbeat: Timestamp,
}

impl WatermarkCoalescer {
    pub(super) fn new(setup: &OperatorSetup<'_>) -> Self {
        let strategy = &setup.input.strategy;
        Self {
            grid: super::fast_grid(setup),
            lateness: in_micros(strategy.lateness),
            boundary: Timestamp::MIN,
            // `checked` is set by the `direct` runner, which is for tests and uses no optimisation.
            keeps_clock: setup.instance.tuning.checked
                || TriggerMachine::new(&strategy.trigger).uses_processing_time(),
            // `needs` says what later steps require of this step's output, and `progress` is
            // whether one of them uses the watermark.
            keeps_last: setup.needs.progress,
            keeps_greatest_time: setup.needs.greatest_time,
            next_heartbeat: if setup.instance.senders > 1 && !setup.input.bounded {
                Timestamp::MIN
            } else {
                Timestamp::MAX
            },
        }
    }

    /// Returns whether any watermarks can be dropped, which needs windows of a regular size and
    /// period.
    pub(super) fn has_grid(&self) -> bool {
        self.grid.is_some()
    }

    /// Removes the control messages that do not matter. `now` is the wall-clock time.
    pub(super) fn coalesce(
        &mut self,
        control_messages: &mut Vec<(usize, ControlMessage)>,
        now: Timestamp,
    ) {
        let is_heartbeat = now >= self.next_heartbeat
            && control_messages
                .iter()
                .any(|(_, message)| matches!(message, ControlMessage::Watermark(_)));
        if is_heartbeat {
            self.next_heartbeat = now + HEARTBEAT_INTERVAL;
        }
        let mut last_messages = if self.keeps_last || is_heartbeat {
            last_positions(control_messages)
        } else {
            Vec::new()
        };
        let mut position = 0;
        control_messages.retain(|&(_, message)| {
            let matters = match message {
                ControlMessage::Watermark(time) => self.crosses_boundary(time),
                ControlMessage::Clock(_) => self.keeps_clock,
                ControlMessage::GreatestTime(_) => self.keeps_greatest_time,
                ControlMessage::Step(_) | ControlMessage::Idle(_) | ControlMessage::CaughtUp => {
                    true
                }
                // `Settled` marks the end of a group of changes from this sender. It says nothing
                // about the other senders, so the receiver has no use for it.
                ControlMessage::Settled => false,
            };
            let is_last = last_messages.pop_if(|last| *last == position).is_some();
            position += 1;
            matters || is_last
        });
    }

    /// Returns whether a watermark reaches the next window end or expiry. If it does, moves the
    /// boundary on.
    fn crosses_boundary(&mut self, watermark: Timestamp) -> bool {
        let Some(grid) = &self.grid else { return true };
        let crosses_boundary = watermark >= self.boundary;
        if crosses_boundary {
            let expiry = grid
                .first_window_ending_after(watermark.plus(-self.lateness))
                .end
                .plus(self.lateness);
            self.boundary = grid.first_window_ending_after(watermark).end.min(expiry);
        }
        crosses_boundary
    }
}

/// Returns, in descending order, the positions of the last watermark and the last processing-time
/// message in a batch and in each test-script step of the batch.
fn last_positions(control_messages: &[(usize, ControlMessage)]) -> Vec<usize> {
    let mut positions = Vec::new();
    let mut wants_watermark = true;
    let mut wants_clock = true;
    for (position, (_, message)) in control_messages.iter().enumerate().rev() {
        match message {
            ControlMessage::Watermark(_) if wants_watermark => {
                wants_watermark = false;
                positions.push(position);
            }
            ControlMessage::Clock(_) if wants_clock => {
                wants_clock = false;
                positions.push(position);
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
