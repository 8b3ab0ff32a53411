//! The grace period that idle senders get after an *outage*, a time in which no sender had input. A
//! *sender* is one of the inputs whose watermarks are merged. It becomes *idle* after the idle
//! timeout without input, and the merged watermark can then advance without it.
//!
//! After an outage, the first sender to have input again says nothing about the others, whose
//! delayed input may arrive only moments later. So for one idle timeout after the outage ends, idle
//! senders keep holding the watermark where it was during the outage.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Timestamp;

/// The longest time between two checks of the wall clock while a grace period runs.
const MAX_TICK: Duration = Duration::from_secs(1);

/// The grace periods of one watermark merger.
#[derive(Debug)]
pub(super) struct GracePeriods {
    /// The idle timeout of the sources upstream, which is also the length of a grace period.
    idle_after: Duration,
    /// The wall-clock time of the latest call to `observe`.
    now: Timestamp,
    /// The wall-clock time at which any sender's watermark last rose.
    last_rise: Timestamp,
    /// The periods that are running, oldest first.
    periods: VecDeque<Period>,
}

/// One running grace period.
#[derive(Debug)]
struct Period {
    remaining: Duration,
    /// The watermark before the outage ended. Idle senders count as having reached only this far.
    watermark: Timestamp,
}

impl GracePeriods {
    pub(super) fn new(idle_after: Duration) -> Self {
        Self {
            idle_after,
            now: Timestamp::MIN,
            last_rise: Timestamp::MIN,
            periods: VecDeque::new(),
        }
    }

    /// Returns the time between two checks of the wall clock.
    fn tick(&self) -> Duration {
        (self.idle_after / 4).clamp(Duration::from_millis(1), MAX_TICK)
    }

    /// Records the wall-clock time, and counts down the running periods. A long gap between two
    /// calls means that the job was blocked and read nothing from the idle senders, so at most
    /// twice the interval that `tick` returns is counted.
    pub(super) fn observe(&mut self, now: Timestamp) {
        if self.now == Timestamp::MIN {
            self.last_rise = now;
        }
        let micros = now.as_micros().saturating_sub(self.now.as_micros()).max(0);
        let elapsed = Duration::from_micros(micros.unsigned_abs()).min(self.tick() * 2);
        for period in &mut self.periods {
            period.remaining = period.remaining.saturating_sub(elapsed);
        }
        self.now = now;
    }

    /// Records that a watermark rises now, and returns whether that rise ends an outage. It does if
    /// no sender's watermark has risen for a quarter of the idle timeout. The threshold is less
    /// than the whole timeout because even a short outage can make a sender idle, if that sender's
    /// input had already paused before the outage began.
    #[inline]
    pub(super) fn ends_outage(&mut self) -> bool {
        let last_rise = self.last_rise;
        self.last_rise = self.now;
        self.now > last_rise && self.now >= last_rise + self.idle_after / 4
    }

    /// Starts a period in which idle senders hold the watermark at `watermark`.
    pub(super) fn begin(&mut self, watermark: Timestamp) {
        self.periods.push_back(Period {
            remaining: self.idle_after,
            watermark,
        });
    }

    /// Returns the time at which idle senders hold the merged watermark, if a period is running.
    pub(super) fn limit(&self) -> Option<Timestamp> {
        self.periods.front().map(|period| period.watermark)
    }

    /// Ends the periods that have run out, and returns whether there were any.
    pub(super) fn expire(&mut self) -> bool {
        let before = self.periods.len();
        self.periods.retain(|period| !period.remaining.is_zero());
        self.periods.len() < before
    }

    /// Ends every period.
    pub(super) fn clear(&mut self) {
        self.periods.clear();
    }

    /// Returns the time at which to call `observe` and `expire` next.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.periods
            .front()
            .map(|period| self.now + period.remaining.min(self.tick()))
    }
}
