//! The grace period that idle senders get after an outage.
//!
//! When all senders have been silent together, the first one to return says nothing about the others: their backlogs
//! may be only moments behind. So for one idle timeout after such a return, idle senders go on holding the watermark
//! where it was during the silence.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Timestamp;

/// The longest time between two looks at the clock while a grace period runs.
const LONGEST_TICK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Grace {
    /// The idle timeout of the sources upstream, which is also the length of a grace period.
    idle_after: Duration,
    /// The wall-clock time of the latest call to `observe`.
    now: Timestamp,
    /// The wall-clock time at which any sender's watermark last rose.
    last_rise: Timestamp,
    /// The periods that are running, oldest first.
    periods: VecDeque<Period>,
}

#[derive(Debug)]
struct Period {
    remaining: Duration,
    /// The watermark before the outage ended. Idle senders count as having reached only this far.
    watermark: Timestamp,
}

impl Grace {
    pub(super) fn new(idle_after: Duration) -> Self {
        Self {
            idle_after,
            now: Timestamp::MIN,
            last_rise: Timestamp::MIN,
            periods: VecDeque::new(),
        }
    }

    fn tick(&self) -> Duration {
        (self.idle_after / 4).clamp(Duration::from_millis(1), LONGEST_TICK)
    }

    /// Notes the wall-clock time. A long gap between two calls means that the job was held up and took in nothing from
    /// the idle senders, so little of the gap counts.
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

    /// Whether a watermark that rises now ends a silence of all the senders. A quarter of the idle timeout counts as
    /// one, since a sender may have been silent for a while already when the outage began.
    #[inline]
    pub(super) fn ends_outage(&mut self) -> bool {
        let last_rise = std::mem::replace(&mut self.last_rise, self.now);
        self.now > last_rise && self.now >= last_rise + self.idle_after / 4
    }

    /// Starts a period in which idle senders hold the watermark at `watermark`.
    pub(super) fn begin(&mut self, watermark: Timestamp) {
        self.periods.push_back(Period {
            remaining: self.idle_after,
            watermark,
        });
    }

    /// The watermark at which idle senders hold the others back, if a period is running.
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

    /// When to call `observe` and `expire` next.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.periods
            .front()
            .map(|period| self.now + period.remaining.min(self.tick()))
    }
}
