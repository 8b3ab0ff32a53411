//! The marks with which an operator that takes in marks tells the next how far it has come.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::graph::operator::Context;
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

/// It has the news that passes straight through, and what has been sent on.
pub(crate) struct Progress {
    watermark: Timestamp,
    clock: Timestamp,
    /// The greatest event time that the input has reported since the last marks were sent on.
    greatest_time: Option<Timestamp>,
    /// Whether the input is idle, and whether the output has been said to be.
    is_idle: [bool; 2],
    /// Whether the input has caught up, and whether all that came before has been sent on too.
    has_caught_up: [bool; 2],
    /// Whether a later step waits for its watermark.
    is_awaited: bool,
    /// Why it waits, and when that is next to be said.
    reason: Option<(&'static str, Timestamp)>,
}

/// How long a step waits before it says why, if a short wait is usual, and how long before it says so again.
const PATIENCE: Duration = Duration::from_secs(10);
const REMINDER: Duration = Duration::from_secs(60);
const IDLE: &str = "its input is idle while it has windows, elements or timers that wait for more, so later steps wait too";

impl Progress {
    pub(crate) fn new(setup: &OperatorSetup<'_>) -> Self {
        Self {
            watermark: Timestamp::MIN,
            clock: Timestamp::MIN,
            greatest_time: None,
            is_idle: [false; 2],
            has_caught_up: [false; 2],
            is_awaited: setup.needs.progress,
            reason: None,
        }
    }

    /// Says why elements wait, or else with `None` that they do not. It is said once that has lasted.
    pub(crate) fn explain(&mut self, reason: Option<&'static str>, cx: &mut Context<'_>) {
        let Some(reason) = reason else {
            self.reason.take_if(|(old, _)| *old != IDLE);
            return;
        };
        self.reason.take_if(|(old, _)| *old != reason);
        let (_, next) = self.reason.get_or_insert((
            reason,
            if reason == IDLE {
                cx.now
            } else {
                cx.now + PATIENCE
            },
        ));
        if cx.now >= *next {
            *next = cx.now + REMINDER;
            cx.notices.push(reason.into());
        }
    }

    /// All that follows from the input so far is about to be sent on.
    pub(crate) fn finish_input(&mut self) {
        self.has_caught_up = [false, self.has_caught_up[0]];
    }

    /// The watermark that was last sent on.
    pub(crate) fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Takes note of a mark that moves neither the watermark nor the clock.
    pub(crate) fn note(&mut self, mark: ControlMessage) {
        match mark {
            ControlMessage::Idle(is_idle) => self.is_idle[0] = is_idle,
            ControlMessage::CaughtUp => self.has_caught_up[0] = true,
            ControlMessage::GreatestTime(time) => {
                self.greatest_time = self.greatest_time.max(Some(time))
            }
            _ => {}
        }
    }

    /// Whether an idle output must be said to be active again, ahead of any element.
    pub(crate) fn wake(&mut self, has_elements: bool) -> Option<ControlMessage> {
        (self.is_idle[1] && (has_elements || !self.is_idle[0]))
            .then(|| self.is_idle[1] = false)
            .map(|()| ControlMessage::Idle(false))
    }

    /// The marks that follow a batch. An operator that `holds` anything for a later watermark is not idle, since later steps would
    /// move on, and what it holds would be too late for them.
    pub(crate) fn control_messages(
        &mut self,
        watermark: Timestamp,
        clock: Option<Timestamp>,
        holds: bool,
        cx: &mut Context<'_>,
    ) -> [Option<ControlMessage>; 5] {
        let risen =
            |sent: &mut Timestamp, now: Timestamp| (now > *sent).then(|| *sent = now).map(|()| now);
        let falls_idle = self.is_idle == [true, false] && !holds;
        if self.is_idle == [true, false] && holds && self.is_awaited {
            self.explain(Some(IDLE), cx);
        }
        self.is_idle[1] |= falls_idle;
        [
            self.greatest_time.take().map(ControlMessage::GreatestTime),
            clock
                .and_then(|clock| risen(&mut self.clock, clock))
                .map(ControlMessage::Clock),
            risen(&mut self.watermark, watermark).map(ControlMessage::Watermark),
            falls_idle.then_some(ControlMessage::Idle(true)),
            std::mem::take(&mut self.has_caught_up[1]).then_some(ControlMessage::CaughtUp),
        ]
    }
}
