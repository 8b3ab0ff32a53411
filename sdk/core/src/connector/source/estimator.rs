//! Tracks the greatest event time of one split (a part of a source's input, such as a Kafka
//! partition), ignoring outliers. The split's watermark is that time minus the *lag*, a duration
//! that the user sets.
//!
//! One mistyped date would otherwise move the watermark months ahead and make all later elements
//! late. So a *jump*, an event time far ahead of the greatest so far, counts only when the next
//! element confirms the jump, by having an event time that is not far behind the jump's. The
//! watermark then advances just before the confirming element is emitted. That element therefore
//! sees the same watermark as if the jump had counted at once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// The smallest step forward in event time that needs confirmation. If the watermark's lag is
/// longer, the lag is used instead. The value is well under a day, because a mistyped date is off
/// by at least a day.
const MIN_JUMP: Duration = Duration::from_secs(12 * 3600);
/// The distance from the wall clock within which a time needs no confirmation, because after a long
/// pause a live stream legitimately jumps to the present.
const WALL_CLOCK_TOLERANCE: Duration = Duration::from_secs(3600);

/// The event-time progress of one split. Checkpoints store it, so that a restored run has the same
/// watermarks as an uninterrupted run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WatermarkEstimator {
    /// The greatest event time that has been accepted.
    greatest: Timestamp,
    /// The time of the previous element, if that element was a jump. A split's first element also
    /// counts as a jump.
    unconfirmed: Option<Timestamp>,
}

/// The result of checking the previous element's jump against the next element.
pub(crate) enum JumpCheck {
    /// The previous element was not a jump.
    NoJump,
    /// The next element confirms the jump to this time, which is now accepted.
    Confirmed(Timestamp),
    /// The next element is far behind the jump, so the jump is ignored.
    Outlier,
}

impl Default for WatermarkEstimator {
    fn default() -> Self {
        Self {
            greatest: Timestamp::MIN,
            unconfirmed: None,
        }
    }
}

impl WatermarkEstimator {
    /// Confirms or discards the previous element's jump, given the time of the next element.
    #[inline]
    pub(crate) fn check_previous_jump(&mut self, next: Timestamp, lag: Duration) -> JumpCheck {
        match self.unconfirmed.take() {
            None => JumpCheck::NoJump,
            Some(jump) if next < jump - MIN_JUMP.max(lag) / 2 => JumpCheck::Outlier,
            Some(jump) => {
                self.greatest = jump;
                JumpCheck::Confirmed(jump)
            }
        }
    }

    /// Returns whether `time` is later than every accepted time.
    #[inline]
    pub(crate) fn is_beyond(&self, time: Timestamp) -> bool {
        time > self.greatest
    }

    /// Records a time that [is beyond](Self::is_beyond) the accepted times. Returns true if the
    /// time is accepted at once, and false if it needs confirmation. `now` is the wall-clock time.
    #[inline]
    pub(crate) fn accept(&mut self, time: Timestamp, lag: Duration, now: Timestamp) -> bool {
        let is_jump = self.greatest == Timestamp::MIN || time >= self.greatest + MIN_JUMP.max(lag);
        if is_jump && !(now - WALL_CLOCK_TOLERANCE..=now + WALL_CLOCK_TOLERANCE).contains(&time) {
            self.unconfirmed = Some(time);
            return false;
        }
        self.greatest = time;
        true
    }

    /// Accepts and returns the time of the split's only element, if no time has been accepted yet.
    /// This method is called when the split has no more input for now, so no second element is
    /// available to confirm or contradict that time.
    pub(crate) fn accept_only_element(&mut self) -> Option<Timestamp> {
        if self.greatest != Timestamp::MIN {
            return None;
        }
        self.greatest = self.unconfirmed.take()?;
        Some(self.greatest)
    }
}
