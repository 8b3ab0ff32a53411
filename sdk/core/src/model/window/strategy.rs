//! A collection's windowing strategy: its window settings after inheritance and defaults are
//! applied.
//!
//! A *grouping* is a step that groups by key and window, such as `group_by_key`. A `Window` holds
//! the settings that the user passed to one `window_into`, each of which is optional.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Emit, Global, Mode, PaneTime, TooLate, Window, WindowFn};
use crate::codec;
use crate::model::trigger::Trigger;
use crate::time::in_micros;

/// The resolved value of every setting of a [`Window`], as a grouping uses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strategy {
    /// The window function.
    pub window: Arc<dyn WindowFn>,
    /// The trigger.
    pub trigger: Trigger,
    /// The accumulation mode, or `None` if the user has not chosen one. A mode is required only if
    /// a window can have more than one pane.
    pub mode: Option<Mode>,
    /// The allowed lateness.
    #[serde(with = "humantime_serde")]
    pub lateness: Duration,
    /// The policy for too-late elements, whose window has already expired. If there is no policy, a
    /// too-late element fails the job.
    pub too_late: Option<TooLate>,
    /// The rule for a pane's event time.
    pub timestamp: PaneTime,
    /// Whether the on-time firing emits a pane if no element has arrived since the previous firing.
    pub on_time: Emit,
    /// Whether the firing at the window's expiry emits a pane if no element has arrived since the
    /// previous firing.
    pub closing: Emit,
}

impl Default for Strategy {
    fn default() -> Self {
        Self {
            window: Arc::new(Global),
            trigger: Trigger::Default,
            mode: None,
            lateness: Duration::ZERO,
            too_late: None,
            timestamp: PaneTime::End,
            on_time: Emit::Always,
            closing: Emit::IfNonempty,
        }
    }
}

impl PartialEq for Strategy {
    fn eq(&self, other: &Self) -> bool {
        self.differences(other).next().is_none()
    }
}

/// Returns the names of the settings that are paired with `true`.
fn flagged_names<const N: usize>(
    settings: [(&'static str, bool); N],
) -> impl Iterator<Item = &'static str> {
    settings
        .into_iter()
        .filter_map(|(name, is_flagged)| is_flagged.then_some(name))
}

impl Window {
    /// Returns the names of the settings that are given explicitly.
    pub(crate) fn explicit_settings(&self) -> impl Iterator<Item = &'static str> {
        flagged_names([
            ("window", self.function.is_some()),
            ("trigger", self.trigger.is_some()),
            ("mode", self.mode.is_some()),
            ("allowed_lateness", self.lateness.is_some()),
            ("too_late", self.too_late.is_some()),
            ("pane_time", self.pane_time.is_some()),
            ("on_time_pane", self.on_time.is_some()),
            ("closing_pane", self.closing.is_some()),
        ])
    }
}

impl Strategy {
    /// Returns the names of the settings in which the two strategies differ.
    pub(crate) fn differences(&self, other: &Self) -> impl Iterator<Item = &'static str> + use<> {
        // Window functions are trait objects, so they are compared by their encodings.
        let window_differs = codec::encode(&self.window).ok() != codec::encode(&other.window).ok();
        flagged_names([
            ("window", window_differs),
            ("trigger", self.trigger != other.trigger),
            ("mode", self.mode != other.mode),
            ("allowed_lateness", self.lateness != other.lateness),
            ("too_late", self.too_late != other.too_late),
            ("pane_time", self.timestamp != other.timestamp),
            ("on_time_pane", self.on_time != other.on_time),
            ("closing_pane", self.closing != other.closing),
        ])
    }

    /// Returns this strategy, overridden by the settings that `window` gives explicitly.
    pub(crate) fn overridden_by(self, window: Window) -> Self {
        Self {
            window: window.function.unwrap_or(self.window),
            trigger: window.trigger.unwrap_or(self.trigger),
            mode: window.mode.or(self.mode),
            lateness: window.lateness.unwrap_or(self.lateness),
            too_late: window.too_late.or(self.too_late),
            timestamp: window.pane_time.unwrap_or(self.timestamp),
            on_time: window.on_time.unwrap_or(self.on_time),
            closing: window.closing.unwrap_or(self.closing),
        }
    }

    /// Returns whether the allowed lateness is at least a microsecond.
    pub(crate) fn allows_lateness(&self) -> bool {
        in_micros(self.lateness) > 0
    }

    /// Returns whether a window can have more than one pane on an unbounded input.
    pub fn is_multi_pane(&self) -> bool {
        self.trigger != Trigger::Never
            && (self.allows_lateness() || !self.trigger.waits_for_watermark())
    }

    /// Returns whether every window fires when the watermark passes its end, and never before. The
    /// trigger `Never` qualifies if no lateness is allowed, because the window then expires, and
    /// emits its pane, at that moment.
    pub(crate) fn first_fires_on_time(&self) -> bool {
        self.trigger.waits_for_watermark()
            || (self.trigger == Trigger::Never && !self.allows_lateness())
    }
}
