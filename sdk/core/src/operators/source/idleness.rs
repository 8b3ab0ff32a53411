//! What it means that a stream's split has nothing to give: it has caught up, and after a while it is idle.

use std::time::Duration;

use crate::connector::source::{Read, SourceInfo};
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

/// For this long after its first input, a reader without more may only be fetching the rest.
const WARM_UP: Duration = Duration::from_millis(250);
/// For this long after it is opened, a reader without any may only be connecting, unless its source has an idle time.
const CONNECTING: Duration = Duration::from_secs(10);
/// The longest between two moves of the watermark of a split that advances while it is idle.
const LONGEST_TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(super) struct Quiet {
    opened: Option<Timestamp>,
    first_input: Option<Timestamp>,
    has_caught_up: bool,
    /// When its silence began, with its watermark then, and when it was last asked.
    silence: Option<(Timestamp, Timestamp, Timestamp)>,
    pub(super) is_idle: bool,
    /// If it had nothing when it was last asked: since when, and whether it has caught up.
    pub(super) lull: Option<(Timestamp, bool)>,
}

impl Quiet {
    /// Notes a read that has given nothing or something, and whether the reader has caught up.
    pub(super) fn note(&mut self, has_given: bool, read: Read, now: Timestamp) {
        let since = self
            .lull
            .filter(|_| !has_given)
            .map_or(now, |(since, _)| since);
        self.lull = match read {
            Read::Pending | Read::PendingUntil(_) => Some((since, true)),
            Read::Fetching(_) => Some((since, false)),
            Read::More | Read::Done => None,
        };
    }

    /// The split has input. Returns the mark that must precede that.
    pub(super) fn stir(&mut self, now: Timestamp) -> Option<ControlMessage> {
        self.first_input.get_or_insert(now);
        self.silence = None;
        std::mem::take(&mut self.is_idle).then_some(ControlMessage::Idle(false))
    }

    /// The split has none. Appends any marks, and returns when to ask it again.
    pub(super) fn wait(
        &mut self,
        info: &SourceInfo,
        watermark: Timestamp,
        now: Timestamp,
        control_messages: &mut Vec<ControlMessage>,
    ) -> Option<Timestamp> {
        let connected = *self.opened.get_or_insert(now) + info.idle_after.unwrap_or(CONNECTING);
        let warm = self.first_input.map_or(connected, |first| first + WARM_UP);
        if now >= warm && !std::mem::replace(&mut self.has_caught_up, true) {
            control_messages.push(ControlMessage::CaughtUp);
        }
        let warming = (!self.has_caught_up).then_some(warm);
        let Some(limit) = info.idle_after.filter(|_| {
            !self.is_idle && info.watermark != crate::connector::source::Watermark::None
        }) else {
            return warming;
        };

        // While the job was held up, nobody asked, so that time says nothing about the input.
        let tick = (limit / 4).clamp(Duration::from_millis(1), LONGEST_TICK);
        let (began, base, _) = self
            .silence
            .filter(|&(.., asked)| now <= asked + tick * 2 + WARM_UP / 10)
            .unwrap_or((now, watermark, now));
        self.silence = Some((began, base, now));
        if now >= began + limit && info.advances_when_idle && base > Timestamp::MIN {
            control_messages.push(ControlMessage::Watermark(
                base.plus(now.as_micros() - began.as_micros())
                    .min(Timestamp::END),
            ));
        } else if now >= began + limit {
            self.is_idle = true;
            control_messages.push(ControlMessage::Idle(true));
            return warming;
        }
        Some(warming.map_or(now + tick, |warm| warm.min(now + tick)))
    }
}
