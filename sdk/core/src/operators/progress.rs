//! Produces the control messages with which a stateful operator tells later steps how far it has
//! come: its output watermark, processing time and idleness.
//!
//! A *control message* travels between a batch's elements. An operator is *idle* if it has told
//! later steps that it has no input. It then does not hold back the watermarks of later steps. The
//! sources have *caught up* when they have emitted all the input that existed when they were
//! opened. `clock` means processing time.

use std::time::Duration;

use crate::graph::OperatorSetup;
use crate::graph::operator::Context;
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

/// The progress that an operator has emitted, and the input's control messages that it has yet to
/// pass on.
pub(crate) struct OutputProgress {
    /// The last watermark that was emitted.
    watermark: Timestamp,
    /// The last processing time that was emitted.
    clock: Timestamp,
    /// The greatest event time that the input has reported since progress was last emitted. Later
    /// steps need it to decide which timers fire when the input ends.
    greatest_time: Option<Timestamp>,
    is_input_idle: bool,
    /// Whether later steps have been told that this operator is idle.
    is_output_idle: bool,
    /// Whether the current input batch says that the sources have caught up.
    has_input_caught_up: bool,
    /// Whether the operator has processed all the input from before the sources caught up, so that
    /// it can pass the `CaughtUp` message on.
    has_output_caught_up: bool,
    /// Whether a later step waits for this operator's watermark.
    is_awaited: bool,
    /// The message that tells the user why the operator is waiting, if it is.
    notice: Option<WaitNotice>,
}

/// A notice for the user that is repeated for as long as an operator waits.
struct WaitNotice {
    reason: &'static str,
    /// The wall-clock time at which the notice is next sent.
    due: Timestamp,
}

/// The time for which an operator waits before its first notice, for every reason but
/// `IDLE_NOTICE`. A shorter wait is normal.
const FIRST_NOTICE_DELAY: Duration = Duration::from_secs(10);
/// The time between repeats of a notice.
const NOTICE_INTERVAL: Duration = Duration::from_secs(60);
/// The notice for an operator whose idle input holds later steps back. It is sent without delay.
const IDLE_NOTICE: &str = "its input is idle while it has windows, elements or timers that wait for more, so later steps wait too";

impl OutputProgress {
    pub(crate) fn new(setup: &OperatorSetup<'_>) -> Self {
        Self {
            watermark: Timestamp::MIN,
            clock: Timestamp::MIN,
            greatest_time: None,
            is_input_idle: false,
            is_output_idle: false,
            has_input_caught_up: false,
            has_output_caught_up: false,
            is_awaited: setup.needs.progress,
            notice: None,
        }
    }

    /// Records why elements are waiting, or with `None` that they are not. The reason is sent as a
    /// notice once the wait has lasted long enough.
    pub(crate) fn explain_wait(&mut self, reason: Option<&'static str>, cx: &mut Context<'_>) {
        let current = self.notice.as_ref().map(|notice| notice.reason);
        let Some(reason) = reason else {
            // The idle notice is kept, so that it is not repeated sooner than its interval.
            if current != Some(IDLE_NOTICE) {
                self.notice = None;
            }
            return;
        };
        let notice = match &mut self.notice {
            Some(notice) if notice.reason == reason => notice,
            other => {
                let due = if reason == IDLE_NOTICE {
                    cx.now
                } else {
                    cx.now + FIRST_NOTICE_DELAY
                };
                other.insert(WaitNotice { reason, due })
            }
        };
        if cx.now >= notice.due {
            notice.due = cx.now + NOTICE_INTERVAL;
            cx.notices.push(reason.into());
        }
    }

    /// Records that the current input batch is fully processed, and that its output is about to be
    /// emitted.
    pub(crate) fn finish_input(&mut self) {
        self.has_output_caught_up = self.has_input_caught_up;
        self.has_input_caught_up = false;
    }

    /// Returns the last watermark that was emitted.
    pub(crate) fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Records an input control message that advances neither the watermark nor processing time.
    pub(crate) fn observe_control_message(&mut self, message: ControlMessage) {
        match message {
            ControlMessage::Idle(is_idle) => self.is_input_idle = is_idle,
            ControlMessage::CaughtUp => self.has_input_caught_up = true,
            ControlMessage::GreatestTime(time) => {
                self.greatest_time = self.greatest_time.max(Some(time))
            }
            _ => {}
        }
    }

    /// Returns the message that makes an idle output active again, if one is needed. The message
    /// must precede every element of the batch.
    pub(crate) fn leave_idleness(&mut self, has_elements: bool) -> Option<ControlMessage> {
        let becomes_active = self.is_output_idle && (has_elements || !self.is_input_idle);
        if !becomes_active {
            return None;
        }
        self.is_output_idle = false;
        Some(ControlMessage::Idle(false))
    }

    /// Returns the control messages that follow an output batch. `clock` is the processing time, if
    /// that comes from the input.
    ///
    /// `holds` is whether the operator has state that waits for a later watermark. Such an operator
    /// never becomes idle, because the watermarks of later steps would then advance without it, and
    /// its output could arrive after their windows had expired.
    pub(crate) fn control_messages(
        &mut self,
        watermark: Timestamp,
        clock: Option<Timestamp>,
        holds: bool,
        cx: &mut Context<'_>,
    ) -> [Option<ControlMessage>; 5] {
        let mut falls_idle = false;
        if self.is_input_idle && !self.is_output_idle {
            if !holds {
                falls_idle = true;
                self.is_output_idle = true;
            } else if self.is_awaited {
                self.explain_wait(Some(IDLE_NOTICE), cx);
            }
        }
        let mut clock_message = None;
        if let Some(clock) = clock
            && clock > self.clock
        {
            self.clock = clock;
            clock_message = Some(ControlMessage::Clock(clock));
        }
        let mut watermark_message = None;
        if watermark > self.watermark {
            self.watermark = watermark;
            watermark_message = Some(ControlMessage::Watermark(watermark));
        }
        let has_caught_up = std::mem::take(&mut self.has_output_caught_up);
        [
            self.greatest_time.take().map(ControlMessage::GreatestTime),
            clock_message,
            watermark_message,
            falls_idle.then_some(ControlMessage::Idle(true)),
            has_caught_up.then_some(ControlMessage::CaughtUp),
        ]
    }
}
