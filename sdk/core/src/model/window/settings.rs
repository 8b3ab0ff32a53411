//! What a user states about windows and panes.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fixed, Global, Sessions, Sliding, WindowFn};
use crate::model::trigger::Trigger;

/// How the panes of one window relate to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Each pane holds the elements since the previous one.
    Discarding,
    /// Each pane holds all the window's elements so far.
    Accumulating,
    /// As accumulating, and each pane is preceded by a retraction of those that it replaces.
    Retracting,
}

/// What happens to an element whose window has expired. To keep such elements, see
/// [`with_too_late`](crate::PCollection::with_too_late).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TooLate {
    /// It is dropped, and counted in the job's report.
    Drop,
    /// It fails the job.
    Fail,
}

impl TooLate {
    pub(crate) const WAYS_OUT: &str = "raise the allowed lateness or the watermark's lag, or `idle_after` if a split had been silent; \
        or drop and count such elements with `too_late(TooLate::Drop)`, which in a job file is `too_late: drop`; in Rust, \
        `with_too_late` keeps them";
}

/// The event time that a pane is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PaneTime {
    /// The last instant of its window.
    #[default]
    End,
    /// That of the earliest element since the previous firing that was not behind the watermark.
    Earliest,
    /// That of the latest such element.
    Latest,
}

/// Whether a firing emits a pane when no element has arrived since the previous firing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Emit {
    /// It does.
    Always,
    /// It does not.
    IfNonempty,
}

/// Where elements are grouped, when their panes come out, and how those panes relate.
///
/// A setting that is not stated is inherited from the steps before, or else has its default.
///
/// ```
/// # use panewise::prelude::*;
/// let window = Window::fixed(mins(2))                                 // where
///     .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1))) // when
///     .allowed_lateness(hours(1))
///     .too_late(TooLate::Drop)
///     .retracting();                                                  // how
/// ```
#[derive(Clone, Debug)]
#[must_use = "pass it to `window_into`"]
pub struct Window {
    pub(crate) function: Option<Arc<dyn WindowFn>>,
    pub(crate) trigger: Option<Trigger>,
    pub(crate) mode: Option<Mode>,
    pub(crate) lateness: Option<Duration>,
    pub(crate) too_late: Option<TooLate>,
    pub(crate) pane_time: Option<PaneTime>,
    pub(crate) on_time: Option<Emit>,
    pub(crate) closing: Option<Emit>,
    pub(crate) timing_dependent: bool,
    pub(crate) keeps_copies: bool,
}

/// For a window function that has been read from its serde form.
impl From<Box<dyn WindowFn>> for Window {
    fn from(function: Box<dyn WindowFn>) -> Self {
        Self {
            function: Some(function.into()),
            ..Self::inherited()
        }
    }
}

impl Window {
    /// Keeps each element in the window that it has, so that only other settings are restated.
    pub fn inherited() -> Self {
        Self {
            function: None,
            trigger: None,
            mode: None,
            lateness: None,
            too_late: None,
            pane_time: None,
            on_time: None,
            closing: None,
            timing_dependent: false,
            keeps_copies: false,
        }
    }

    /// Windows by any function: your own, or a built-in one with an offset.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// let from_six = Window::new(panewise::window::Fixed { size: days(1), offset: hours(6) });
    /// ```
    pub fn new(function: impl WindowFn) -> Self {
        Self {
            function: Some(Arc::new(function)),
            ..Self::inherited()
        }
    }

    /// One window for all of time, which is where elements start.
    pub fn global() -> Self {
        Self::new(Global)
    }

    /// Back-to-back windows, aligned to the Unix epoch.
    pub fn fixed(size: Duration) -> Self {
        Self::new(Fixed {
            size,
            offset: Duration::ZERO,
        })
    }

    /// Windows of `size` that start every `period`, aligned to the Unix epoch.
    pub fn sliding(size: Duration, period: Duration) -> Self {
        Self::new(Sliding {
            size,
            period,
            offset: Duration::ZERO,
        })
    }

    /// A window for each burst of a key's elements that are less than `gap` apart.
    pub fn sessions(gap: Duration) -> Self {
        Self::new(Sessions { gap })
    }

    /// When panes come out. By default: as the watermark passes the end, then for each late element.
    pub fn trigger(self, trigger: impl Into<Trigger>) -> Self {
        Self {
            trigger: Some(trigger.into()),
            ..self
        }
    }

    /// How long after its end a window still takes elements. The default is zero.
    pub fn allowed_lateness(self, lateness: Duration) -> Self {
        Self {
            lateness: Some(lateness),
            ..self
        }
    }

    /// What happens to elements that come later than that. It must be stated behind an estimated watermark.
    pub fn too_late(self, policy: TooLate) -> Self {
        Self {
            too_late: Some(policy),
            ..self
        }
    }

    /// How a window's panes relate. It must be stated if there can be more than one.
    pub fn mode(self, mode: Mode) -> Self {
        Self {
            mode: Some(mode),
            ..self
        }
    }

    /// Each pane holds the elements since the previous one.
    pub fn discarding(self) -> Self {
        self.mode(Mode::Discarding)
    }

    /// Each pane holds all the window's elements so far.
    pub fn accumulating(self) -> Self {
        self.mode(Mode::Accumulating)
    }

    /// Each pane holds all the window's elements so far, and first retracts those that it replaces.
    pub fn retracting(self) -> Self {
        self.mode(Mode::Retracting)
    }

    /// The event time that panes are given. The default is [`PaneTime::End`].
    pub fn pane_time(self, time: PaneTime) -> Self {
        Self {
            pane_time: Some(time),
            ..self
        }
    }

    /// Whether the on-time firing emits a pane with nothing new. The default is [`Emit::Always`].
    pub fn on_time_pane(self, emit: Emit) -> Self {
        Self {
            on_time: Some(emit),
            ..self
        }
    }

    /// Whether the firing at expiry emits a pane with nothing new. The default is [`Emit::IfNonempty`].
    pub fn closing_pane(self, emit: Emit) -> Self {
        Self {
            closing: Some(emit),
            ..self
        }
    }

    /// Accepts that the next grouping's result may depend on when an earlier grouping fired, or declares
    /// that it does not, as for a sum of discarding sums. It is not inherited.
    pub fn timing_dependent(self) -> Self {
        Self {
            timing_dependent: true,
            ..self
        }
    }

    /// Accepts input that is still in sliding windows. Each element then comes once for each sliding window that it was
    /// in, as in Apache Beam. Without this, such a pipeline is refused.
    pub fn keeping_copies(self) -> Self {
        Self {
            keeps_copies: true,
            ..self
        }
    }
}
