//! The marks with which an operator that takes in marks tells the next how far it has come.

use crate::batch::Mark;
use crate::time::Timestamp;

/// It has the news that passes straight through, and what has been sent on.
pub(crate) struct Progress {
    watermark: Timestamp,
    clock: Timestamp,
    /// Whether the input is idle, and whether the output has been said to be.
    is_idle: [bool; 2],
    has_caught_up: bool,
}

impl Default for Progress {
    fn default() -> Self {
        Self { watermark: Timestamp::MIN, clock: Timestamp::MIN, is_idle: [false; 2], has_caught_up: false }
    }
}

impl Progress {
    /// The watermark that was last sent on.
    pub(crate) fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Takes note of a mark that says nothing about time.
    pub(crate) fn note(&mut self, mark: Mark) {
        match mark {
            Mark::Idle(is_idle) => self.is_idle[0] = is_idle,
            Mark::CaughtUp => self.has_caught_up = true,
            _ => {}
        }
    }

    /// Whether an idle output must be said to be active again, ahead of any element.
    pub(crate) fn wake(&mut self, has_elements: bool) -> Option<Mark> {
        (self.is_idle[1] && (has_elements || !self.is_idle[0]))
            .then(|| self.is_idle[1] = false)
            .map(|()| Mark::Idle(false))
    }

    /// The marks that follow a batch. An operator that `holds` the watermark is not idle, since later steps would
    /// move on, and what it holds would be too late for them.
    pub(crate) fn marks(
        &mut self,
        watermark: Timestamp,
        clock: Option<Timestamp>,
        holds: bool,
    ) -> [Option<Mark>; 4] {
        let risen = |sent: &mut Timestamp, now: Timestamp| (now > *sent).then(|| *sent = now).map(|()| now);
        let falls_idle = self.is_idle == [true, false] && !holds;
        self.is_idle[1] |= falls_idle;
        [
            clock.and_then(|clock| risen(&mut self.clock, clock)).map(Mark::Clock),
            risen(&mut self.watermark, watermark).map(Mark::Watermark),
            falls_idle.then_some(Mark::Idle(true)),
            std::mem::take(&mut self.has_caught_up).then_some(Mark::CaughtUp),
        ]
    }
}
