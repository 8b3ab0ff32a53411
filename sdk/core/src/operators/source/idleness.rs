//! Decides when a *silent* split of an unbounded source, one that has no input at present, has
//! caught up or become idle. A *split* is a part of the input that one reader reads, such as a
//! Kafka partition. Later steps learn of these changes through *control messages*, which travel
//! between the elements.
//!
//! A split that has produced all the input that was there when it was opened has *caught up*. A
//! split that stays silent for the source's idle timeout becomes *idle*, and no longer holds the
//! watermark back.

use std::time::Duration;

use crate::connector::source::{Read, SourceInfo, Watermark};
use crate::model::batch::ControlMessage;
use crate::time::{Timestamp, least};

/// The time after a split's first input during which the split does not count as caught up, because
/// its reader may still be fetching the rest of the existing input.
const WARM_UP_TIME: Duration = Duration::from_millis(250);
/// The time for which a split without any input does not count as caught up, because its reader may
/// still be connecting. The source's idle timeout is used instead, if it has one.
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// The longest time between two checks of a silent split, and so between two advances of its
/// watermark, for a source whose watermark follows the wall clock during a silence.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A stretch of time in which a split was polled regularly and had no input.
#[derive(Clone, Copy)]
struct Silence {
    began: Timestamp,
    /// The split's watermark when the silence began.
    watermark: Timestamp,
    last_polled: Timestamp,
}

/// The state of a reader that is waiting for input, for the status report.
#[derive(Clone, Copy)]
pub(super) struct ReaderWait {
    /// The time at which the reader began to wait.
    pub(super) since: Timestamp,
    /// Whether the reader has read all available input, and is not just fetching.
    pub(super) is_caught_up: bool,
}

/// The idleness of one split. All times but the watermark are wall-clock times.
#[derive(Clone, Default)]
pub(super) struct SplitIdleness {
    /// The time at which the split was first found silent.
    opened: Option<Timestamp>,
    /// The time of the split's first input.
    first_input: Option<Timestamp>,
    /// Whether [`ControlMessage::CaughtUp`] has been sent.
    has_caught_up: bool,
    silence: Option<Silence>,
    pub(super) is_idle: bool,
    /// The details of the reader's wait, if its last read said that it must wait for input.
    pub(super) wait: Option<ReaderWait>,
}

impl SplitIdleness {
    /// Records the result of a read. `has_input` is whether the read produced any input.
    pub(super) fn record_read(&mut self, has_input: bool, read: Read, now: Timestamp) {
        let since = match self.wait {
            Some(wait) if !has_input => wait.since,
            _ => now,
        };
        // A `Pending` reader has read all available input. A `Fetching` reader knows of more input,
        // but cannot produce it yet.
        self.wait = match read {
            Read::Pending | Read::PendingUntil(_) => Some(ReaderWait {
                since,
                is_caught_up: true,
            }),
            Read::Fetching(_) => Some(ReaderWait {
                since,
                is_caught_up: false,
            }),
            Read::More | Read::Done => None,
        };
    }

    /// Records that the split has input. If the split was idle, returns the control message that
    /// must precede that input.
    pub(super) fn record_input(&mut self, now: Timestamp) -> Option<ControlMessage> {
        self.first_input.get_or_insert(now);
        self.silence = None;
        if !self.is_idle {
            return None;
        }
        self.is_idle = false;
        Some(ControlMessage::Idle(false))
    }

    /// Records that the split has no input. Appends any resulting control messages, and returns the
    /// time at which to poll the split again.
    pub(super) fn record_silence(
        &mut self,
        info: &SourceInfo,
        watermark: Timestamp,
        now: Timestamp,
        control_messages: &mut Vec<ControlMessage>,
    ) -> Option<Timestamp> {
        // `idle_after` is the source's idle timeout, and `connected` is the time by which the
        // reader is assumed to have connected.
        let connected = *self.opened.get_or_insert(now) + info.idle_after.unwrap_or(CONNECT_TIME);
        let caught_up_at = self
            .first_input
            .map_or(connected, |first| first + WARM_UP_TIME);
        if now >= caught_up_at && !self.has_caught_up {
            self.has_caught_up = true;
            control_messages.push(ControlMessage::CaughtUp);
        }
        let catch_up_deadline = (!self.has_caught_up).then_some(caught_up_at);
        // `Watermark::None` means that the source has no watermark, so idleness does not apply.
        if self.is_idle || info.watermark == Watermark::None {
            return catch_up_deadline;
        }
        let Some(timeout) = info.idle_after else {
            return catch_up_deadline;
        };

        // A long gap between polls means that the job was blocked. That time says nothing about the
        // input, so the silence starts again.
        let tick = (timeout / 4).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL);
        let silence = match self.silence {
            // The silence continues if the gap is at most two poll intervals, plus a little slack.
            Some(silence) if now <= silence.last_polled + tick * 2 + WARM_UP_TIME / 10 => Silence {
                last_polled: now,
                ..silence
            },
            _ => Silence {
                began: now,
                watermark,
                last_polled: now,
            },
        };
        self.silence = Some(silence);
        if now >= silence.began + timeout {
            // With `advances_when_idle`, the watermark advances by the length of the silence, and
            // the split does not become idle.
            if info.advances_when_idle && silence.watermark > Timestamp::MIN {
                let elapsed = now.as_micros() - silence.began.as_micros();
                let advanced = silence.watermark.plus(elapsed).min(Timestamp::END);
                control_messages.push(ControlMessage::Watermark(advanced));
            } else {
                self.is_idle = true;
                control_messages.push(ControlMessage::Idle(true));
                return catch_up_deadline;
            }
        }
        least(catch_up_deadline, Some(now + tick))
    }
}
