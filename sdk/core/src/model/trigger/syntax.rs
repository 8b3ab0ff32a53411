//! The builder types with which users write a [`Trigger`].
//!
//! A trigger is *ready* when its condition holds, and *done* when it can never fire again.

use std::time::Duration;

use super::Trigger;

/// Fires when the watermark passes the end of the window.
///
/// ```
/// # use panewise::prelude::*;
/// // A running figure each minute, the full one on time, and a correction for each late element.
/// let trigger = AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AtWatermark;

/// Fires once, when the window has had this many elements.
#[derive(Clone, Copy, Debug)]
pub struct AtCount(pub u64);

/// Fires once, when processing time first reaches a multiple of this period after the window's
/// first element. Multiples are counted from the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub struct AtPeriod(pub Duration);

/// Fires once, this long in processing time after the window's first element.
#[derive(Clone, Copy, Debug)]
pub struct AfterDelay(pub Duration);

/// Never fires, so a window emits only one pane, when the watermark passes the window's end plus
/// the allowed lateness.
#[derive(Clone, Copy, Debug)]
pub struct Never;

/// [`AtWatermark`] with early or late firings.
#[derive(Clone, Debug, Default)]
pub struct WatermarkTrigger {
    early: Option<Box<Trigger>>,
    late: Option<Box<Trigger>>,
}

impl AtWatermark {
    /// Also fires each time `trigger` is ready before the watermark passes the window's end.
    pub fn early(self, trigger: impl Into<Trigger>) -> WatermarkTrigger {
        WatermarkTrigger::default().early(trigger)
    }

    /// Also fires each time `trigger` is ready after the watermark has passed the window's end.
    pub fn late(self, trigger: impl Into<Trigger>) -> WatermarkTrigger {
        WatermarkTrigger::default().late(trigger)
    }
}

impl WatermarkTrigger {
    /// Also fires each time `trigger` is ready before the watermark passes the window's end.
    pub fn early(self, trigger: impl Into<Trigger>) -> Self {
        Self {
            early: Some(Box::new(trigger.into())),
            ..self
        }
    }

    /// Also fires each time `trigger` is ready after the watermark has passed the window's end.
    pub fn late(self, trigger: impl Into<Trigger>) -> Self {
        Self {
            late: Some(Box::new(trigger.into())),
            ..self
        }
    }
}

impl AtPeriod {
    /// Fires `offset` after each multiple of the period, instead of at the multiple.
    pub fn offset(self, offset: Duration) -> Trigger {
        Trigger::Aligned {
            period: self.0,
            offset,
        }
    }
}

impl From<AtWatermark> for Trigger {
    fn from(_: AtWatermark) -> Self {
        WatermarkTrigger::default().into()
    }
}

impl From<WatermarkTrigger> for Trigger {
    fn from(WatermarkTrigger { early, late }: WatermarkTrigger) -> Self {
        Self::Watermark { early, late }
    }
}

impl From<AtCount> for Trigger {
    fn from(AtCount(count): AtCount) -> Self {
        Self::Count(count)
    }
}

impl From<AtPeriod> for Trigger {
    fn from(period: AtPeriod) -> Self {
        period.offset(Duration::ZERO)
    }
}

impl From<AfterDelay> for Trigger {
    fn from(AfterDelay(delay): AfterDelay) -> Self {
        Self::Delay(delay)
    }
}

impl From<Never> for Trigger {
    fn from(_: Never) -> Self {
        Self::Never
    }
}

/// The methods that combine triggers into a larger trigger.
///
/// ```
/// # use panewise::prelude::*;
/// // Every 100 elements, or a minute after the first of them if that is sooner.
/// let trigger = AtCount(100).or(AfterDelay(mins(1))).repeat();
/// ```
pub trait Compose: Into<Trigger> {
    /// Fires once, when either trigger is ready.
    fn or(self, other: impl Into<Trigger>) -> Trigger {
        Trigger::Any(vec![self.into(), other.into()])
    }

    /// Fires once, when both triggers are ready.
    fn and(self, other: impl Into<Trigger>) -> Trigger {
        Trigger::All(vec![self.into(), other.into()])
    }

    /// Fires whenever this trigger fires, and restarts the trigger each time it is done.
    fn repeat(self) -> Trigger {
        Trigger::Repeat(Box::new(self.into()))
    }

    /// Fires whenever this trigger fires until it is done, and from then on whenever `next` fires.
    fn then(self, next: impl Into<Trigger>) -> Trigger {
        let mut stages = match self.into() {
            Trigger::Sequence(stages) => stages,
            first => vec![first],
        };
        stages.push(next.into());
        Trigger::Sequence(stages)
    }

    /// Fires whenever this trigger fires, and one last time when `stop` is ready.
    fn until(self, stop: impl Into<Trigger>) -> Trigger {
        Trigger::Until {
            run: Box::new(self.into()),
            stop: Box::new(stop.into()),
        }
    }
}

impl<T: Into<Trigger>> Compose for T {}
