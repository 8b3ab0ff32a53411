//! The properties of a keyed step, which is a step that runs a keyed function (`KeyedFn`) with
//! state and timers for each key. Pipeline validation and the operator that runs the step both use
//! these properties.
//!
//! A keyed step has one or two inputs. An element is *too late* if it arrives after the allowed
//! lateness has passed. A *retraction* is a flagged copy of an earlier element, which cancels that
//! element.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time domain of a timer. Arrays with one entry for each domain are indexed by `domain as
/// usize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TimeDomain {
    /// Event time.
    Event,
    /// Processing time.
    Clock,
}

/// The order in which a keyed function receives elements, which also decides when an element is too
/// late.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Order {
    /// Arrival order. An element is too late if its window has expired.
    #[default]
    Arrival,
    /// Arrival order, but an element is too late if it is more than the allowed lateness behind the
    /// watermark. Event-time timers are delayed by the allowed lateness.
    ArrivalWithinLateness,
    /// Event-time order, in which each element waits until the watermark minus the allowed lateness
    /// has passed its event time. This order has the same lateness rules as
    /// `ArrivalWithinLateness`. For equal times, the second input comes first, and then arrival
    /// order decides.
    EventTime,
}

/// The time to live of a key's state: a time domain, and a duration counted from the key's last
/// element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateTtl {
    pub(crate) domain: TimeDomain,
    pub(crate) duration: Duration,
}

/// The properties of a keyed function that are needed to validate, plan and run its step. The
/// arrays are indexed by input number.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KeyedSpec {
    pub(crate) order: Order,
    /// Whether the function keeps one state for all of a key's windows, and emits into the global
    /// window.
    pub(crate) ignores_windows: bool,
    /// For each input, whether the function can handle that input's retractions.
    pub(crate) accepts_retractions: [bool; 2],
    /// Whether each input may have several accumulating or discarding panes of one window. The
    /// function then treats each pane as an independent element.
    pub(crate) accepts_multiple_panes: [bool; 2],
    /// Whether the function emits a key's remaining state when that state expires.
    pub(crate) emits_on_expiry: bool,
    /// Whether the function emits retractions.
    pub(crate) retracts: bool,
    /// Whether user code handles the timers, so that the handler of one timer may set another
    /// timer.
    pub(crate) has_user_timers: bool,
    /// Whether the second input is a lookup table, in which elements of the first input look up
    /// their keys. The first input then waits until the table has been loaded (its sources have
    /// ended, or have emitted all their initial input), but never waits for the table's watermark.
    pub(crate) waits_for_lookup_side: bool,
    /// Whether the result depends on the arrival order of each input, so that a bounded input must
    /// be read in order.
    pub(crate) needs_order: [bool; 2],
    /// The time to live of each key's state, if there is one.
    pub(crate) lifetime: Option<StateTtl>,
}
