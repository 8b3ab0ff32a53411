//! What validation and the keyed operator need to know about a step that keeps state by key.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time that a timer goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TimeDomain {
    Event,
    Clock,
}

/// In which order a logic sees elements, and so which are too late for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Order {
    /// As they arrive. One is too late if its window has expired.
    #[default]
    Arrival,
    /// As they arrive, but none that is more than the lateness behind the watermark. Timers wait as long.
    Timely,
    /// As `Timely`, and in order of event time. Ties go to the second input, and then by arrival.
    EventTime,
}

/// When a key's state expires, after its last element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateTtl(pub(crate) TimeDomain, pub(crate) Duration);

/// What the operator and the planner need to know about a logic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KeyedSpec {
    pub(crate) order: Order,
    /// Whether it keeps one state for all of a key's windows, and its output is in the global window.
    pub(crate) ignores_windows: bool,
    /// For each input, whether it applies retractions.
    pub(crate) takes_retractions: [bool; 2],
    /// For each input, whether several panes of one window, which do not retract, mean something to it as plain elements.
    pub(crate) takes_panes: [bool; 2],
    /// Whether it emits what is left of a key's state as that expires.
    pub(crate) emits_on_expiry: bool,
    pub(crate) retracts: bool,
    /// Whether the user's code handles its timers, and so may set one from another.
    pub(crate) has_user_timers: bool,
    /// Whether the first input waits until the second has been loaded, and never for its watermark.
    pub(crate) waits_for_table: bool,
    /// For each input, whether the result depends on the order of arrival, so that a bounded one must be read in order.
    pub(crate) needs_order: [bool; 2],
    pub(crate) lifetime: Option<StateTtl>,
}
