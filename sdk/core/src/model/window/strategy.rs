//! The settings that a collection ends up with, once inheritance and defaults are applied.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Emit, Global, Mode, PaneTime, TooLate, Window, WindowFn};
use crate::codec;
use crate::model::trigger::Trigger;
use crate::time::in_micros;

/// Every setting of a [`Window`], as a grouping uses them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strategy {
    /// The window function.
    pub window: Arc<dyn WindowFn>,
    /// The trigger.
    pub trigger: Trigger,
    /// The mode, which has no default.
    pub mode: Option<Mode>,
    /// The allowed lateness.
    #[serde(with = "humantime_serde")]
    pub lateness: Duration,
    /// The policy for too-late elements. Without one, such an element fails the job.
    pub too_late: Option<TooLate>,
    /// The event time of panes.
    pub timestamp: PaneTime,
    /// Whether an empty on-time pane is emitted.
    pub on_time: Emit,
    /// Whether an empty closing pane is emitted.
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

/// The names of the settings, in the order of the tables below.
const SETTINGS: [&str; 8] = [
    "window",
    "trigger",
    "mode",
    "allowed_lateness",
    "too_late",
    "pane_time",
    "on_time_pane",
    "closing_pane",
];

fn named(flags: [bool; 8]) -> impl Iterator<Item = &'static str> {
    SETTINGS
        .into_iter()
        .zip(flags)
        .filter_map(|(name, flag)| flag.then_some(name))
}

impl Window {
    /// The names of the settings that it states.
    pub(crate) fn stated(&self) -> impl Iterator<Item = &'static str> {
        named([
            self.function.is_some(),
            self.trigger.is_some(),
            self.mode.is_some(),
            self.lateness.is_some(),
            self.too_late.is_some(),
            self.pane_time.is_some(),
            self.on_time.is_some(),
            self.closing.is_some(),
        ])
    }
}

impl Strategy {
    /// The names of the settings in which the two differ.
    pub(crate) fn differences(&self, other: &Self) -> impl Iterator<Item = &'static str> + use<> {
        named([
            codec::encode(&self.window).ok() != codec::encode(&other.window).ok(),
            self.trigger != other.trigger,
            self.mode != other.mode,
            self.lateness != other.lateness,
            self.too_late != other.too_late,
            self.timestamp != other.timestamp,
            self.on_time != other.on_time,
            self.closing != other.closing,
        ])
    }

    /// These settings, but for those that `window` states.
    pub(crate) fn restated(self, window: Window) -> Self {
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

    pub(crate) fn allows_lateness(&self) -> bool {
        in_micros(self.lateness) > 0
    }

    /// Whether a window can have more than one pane on an unbounded input.
    pub fn is_multi_pane(&self) -> bool {
        self.trigger != Trigger::Never
            && (self.allows_lateness() || !self.trigger.waits_for_watermark())
    }

    /// Whether every window fires when the watermark passes its end, and never before.
    pub(crate) fn first_fires_on_time(&self) -> bool {
        self.trigger.waits_for_watermark()
            || (self.trigger == Trigger::Never && !self.allows_lateness())
    }
}
