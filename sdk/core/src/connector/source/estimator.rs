//! Follows the greatest event time of one split, from which its watermark is estimated, and keeps outliers out of it.
//!
//! One mistyped date would otherwise move the watermark months ahead, and make all the elements after it late. So a jump
//! far ahead counts only when the next element confirms it. The watermark then moves just before that element, which is
//! therefore exactly as late as if the jump had counted at once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// The smallest jump that needs confirming, unless the watermark's lag is longer. It is well short of a day, which is the least
/// that a mistyped date is off by.
const FAR: Duration = Duration::from_secs(12 * 3600);
/// A time this close to the wall clock needs no confirming, since a live stream has such times after any pause.
const NEAR_CLOCK: Duration = Duration::from_secs(3600);

/// What one split has seen. Checkpoints store it, so that a restore gives the same watermarks as an unbroken run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Estimator {
    /// The greatest event time that counts.
    greatest: Timestamp,
    /// The time of the previous element, if that was a jump. A split's first element is one too.
    unconfirmed: Option<Timestamp>,
}

/// What an element says about the jump before it.
pub(crate) enum Verdict {
    NoJump,
    /// The jump was to this time, which now counts.
    Confirmed(Timestamp),
    Outlier,
}

impl Default for Estimator {
    fn default() -> Self {
        Self {
            greatest: Timestamp::MIN,
            unconfirmed: None,
        }
    }
}

impl Estimator {
    /// Decides on the previous element, given the time of the next.
    #[inline]
    pub(crate) fn lateness_tracker(&mut self, next: Timestamp, lag: Duration) -> Verdict {
        match self.unconfirmed.take() {
            None => Verdict::NoJump,
            Some(jump) if next < jump - FAR.max(lag) / 2 => Verdict::Outlier,
            Some(jump) => {
                self.greatest = jump;
                Verdict::Confirmed(jump)
            }
        }
    }

    /// Whether a time is beyond all that count.
    #[inline]
    pub(crate) fn is_beyond(&self, time: Timestamp) -> bool {
        time > self.greatest
    }

    /// Takes a time that [is beyond](Self::is_beyond) the others, and returns whether it counts at once.
    #[inline]
    pub(crate) fn accept(&mut self, time: Timestamp, lag: Duration, now: Timestamp) -> bool {
        let is_jump = self.greatest == Timestamp::MIN || time >= self.greatest + FAR.max(lag);
        if is_jump && !(now - NEAR_CLOCK..=now + NEAR_CLOCK).contains(&time) {
            self.unconfirmed = Some(time);
            return false;
        }
        self.greatest = time;
        true
    }

    /// The split has no more for now. If it has had just one element, nothing speaks against that one's time, which is returned.
    pub(crate) fn accept_only_element(&mut self) -> Option<Timestamp> {
        if self.greatest != Timestamp::MIN {
            return None;
        }
        self.greatest = self.unconfirmed.take()?;
        Some(self.greatest)
    }
}
