//! The settings that a user gives for windows, triggers and panes.
//!
//! A *grouping* is a step that groups by key and window, such as `group_by_key`. A window *expires*
//! when the watermark passes its end plus the allowed lateness, and an element for an expired
//! window is *too late*.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fixed, Global, Sessions, Sliding, WindowFn};
use crate::model::trigger::Trigger;

/// The accumulation mode: how the panes of one window relate to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Each pane holds the elements that arrived since the previous pane.
    Discarding,
    /// Each pane holds all the window's elements so far.
    Accumulating,
    /// Each pane holds all the window's elements so far, and is preceded by a retraction of each
    /// pane that it replaces. A retraction is a copy of a pane that cancels that pane.
    Retracting,
}

/// The policy for an element whose window has expired. To keep such elements, see
/// [`with_too_late`](crate::PCollection::with_too_late).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TooLate {
    /// The element is dropped, and counted in the report that running the job returns.
    Drop,
    /// The element fails the job.
    Fail,
}

impl TooLate {
    /// The advice in the error for a too-late element. In the text, a split is a part of a source's
    /// input, `idle_after` is the time without elements after which the watermark stops waiting for
    /// a split, and a job file is a pipeline written in YAML.
    pub(crate) const REMEDIES: &str = "raise the allowed lateness or the watermark's lag, or \
        `idle_after` if a split had been silent; or drop and count such elements with \
        `too_late(TooLate::Drop)`, which in a job file is `too_late: drop`; in Rust, \
        `with_too_late` keeps them";
}

/// The rule for a pane's event time, like Beam's `TimestampCombiner`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PaneTime {
    /// The last instant of the pane's window.
    #[default]
    End,
    /// The earliest event time among the elements that arrived since the previous firing and were
    /// not behind the watermark.
    Earliest,
    /// The latest event time among the elements that arrived since the previous firing and were not
    /// behind the watermark.
    Latest,
}

/// Whether a firing emits a pane when no element has arrived since the previous firing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Emit {
    /// The firing always emits a pane.
    Always,
    /// The firing emits a pane only if an element has arrived.
    IfNonempty,
}

/// The settings that decide where in event time elements are grouped, when panes are emitted, and
/// how a window's panes relate.
///
/// A setting that is not given is inherited from the preceding steps, or else has its default.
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
    /// The setting of `on_time_pane`.
    pub(crate) on_time: Option<Emit>,
    /// The setting of `closing_pane`.
    pub(crate) closing: Option<Emit>,
    /// Whether [`Self::timing_dependent`] was called.
    pub(crate) timing_dependent: bool,
    /// Whether [`Self::keeping_copies`] was called.
    pub(crate) keeps_copies: bool,
}

/// Creates the settings for a window function that has been deserialised.
impl From<Box<dyn WindowFn>> for Window {
    fn from(function: Box<dyn WindowFn>) -> Self {
        Self {
            function: Some(function.into()),
            ..Self::inherited()
        }
    }
}

impl Window {
    /// Creates settings without a window function. Each element stays in its current window, and
    /// only the settings that you add, such as the trigger, change.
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

    /// Creates windows from any window function, such as your own or a built-in function with an
    /// offset.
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

    /// Creates the global window, which covers all of time. Elements start in this window.
    pub fn global() -> Self {
        Self::new(Global)
    }

    /// Creates back-to-back windows, aligned to the Unix epoch.
    pub fn fixed(size: Duration) -> Self {
        Self::new(Fixed {
            size,
            offset: Duration::ZERO,
        })
    }

    /// Creates windows of the length `size` that start every `period`, aligned to the Unix epoch.
    pub fn sliding(size: Duration, period: Duration) -> Self {
        Self::new(Sliding {
            size,
            period,
            offset: Duration::ZERO,
        })
    }

    /// Creates a session window for each run of a key's elements that are less than `gap` apart.
    pub fn sessions(gap: Duration) -> Self {
        Self::new(Sessions { gap })
    }

    /// Sets when panes are emitted. The default trigger fires when the watermark passes the
    /// window's end, and then for each late element.
    pub fn trigger(self, trigger: impl Into<Trigger>) -> Self {
        Self {
            trigger: Some(trigger.into()),
            ..self
        }
    }

    /// Sets how long after its end a window still accepts elements. The default is zero.
    pub fn allowed_lateness(self, lateness: Duration) -> Self {
        Self {
            lateness: Some(lateness),
            ..self
        }
    }

    /// Sets the policy for elements that arrive after the allowed lateness. The policy is required
    /// if the input's watermark is an estimate, so that elements may arrive behind it.
    pub fn too_late(self, policy: TooLate) -> Self {
        Self {
            too_late: Some(policy),
            ..self
        }
    }

    /// Sets how a window's panes relate. The mode is required if a window can have more than one
    /// pane.
    pub fn mode(self, mode: Mode) -> Self {
        Self {
            mode: Some(mode),
            ..self
        }
    }

    /// Makes each pane hold the elements that arrived since the previous pane.
    pub fn discarding(self) -> Self {
        self.mode(Mode::Discarding)
    }

    /// Makes each pane hold all the window's elements so far.
    pub fn accumulating(self) -> Self {
        self.mode(Mode::Accumulating)
    }

    /// Makes each pane hold all the window's elements so far, and first retract the panes that it
    /// replaces.
    pub fn retracting(self) -> Self {
        self.mode(Mode::Retracting)
    }

    /// Sets the rule for a pane's event time. The default is [`PaneTime::End`].
    pub fn pane_time(self, time: PaneTime) -> Self {
        Self {
            pane_time: Some(time),
            ..self
        }
    }

    /// Sets whether the on-time firing emits a pane if no new element has arrived. The default is
    /// [`Emit::Always`].
    pub fn on_time_pane(self, emit: Emit) -> Self {
        Self {
            on_time: Some(emit),
            ..self
        }
    }

    /// Sets whether the firing at the window's expiry emits a pane if no new element has arrived.
    /// The default is [`Emit::IfNonempty`].
    pub fn closing_pane(self, emit: Emit) -> Self {
        Self {
            closing: Some(emit),
            ..self
        }
    }

    /// Turns off the validation error for a grouping whose result may depend on when an earlier
    /// grouping fired. Use this setting either to accept that dependence, or when you know that
    /// there is none. For example, the sum of an earlier sum's panes in discarding mode is the same
    /// however often the earlier sum fired. The setting applies to the next grouping. Later
    /// groupings do not inherit it.
    pub fn timing_dependent(self) -> Self {
        Self {
            timing_dependent: true,
            ..self
        }
    }

    /// Allows assigning new windows to input that is still in sliding windows. Each element then
    /// arrives once for each sliding window that it was in, as in Apache Beam. Without this
    /// setting, such a pipeline fails validation.
    pub fn keeping_copies(self) -> Self {
        Self {
            keeps_copies: true,
            ..self
        }
    }
}
