//! The built-in window functions.
//!
//! A window function's *grid* describes windows of one size that start at regular intervals. The
//! grid cuts time into *slices* that no window boundary crosses, so a fixed window is exactly one
//! slice.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Interval, MAX_WINDOWS_PER_ELEMENT, WindowFn, WindowGrid};
use crate::time::{Timestamp, in_micros};

/// One window for all of time. The watermark reaches the window's end only when the input ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Global;

#[typetag::serde(name = "global")]
impl WindowFn for Global {
    fn assign(&self, _: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(Interval::GLOBAL);
    }

    fn grid(&self) -> Option<WindowGrid> {
        Some(WindowGrid::GLOBAL)
    }
}

/// Back-to-back windows of one size, also known as tumbling windows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fixed {
    /// The length of each window.
    #[serde(with = "humantime_serde")]
    pub size: Duration,
    /// The time from the Unix epoch to the start of one of the windows.
    #[serde(default, with = "humantime_serde")]
    pub offset: Duration,
}

#[typetag::serde(name = "fixed")]
impl WindowFn for Fixed {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.extend(self.grid().map(|grid| grid.slice_of(time)));
    }

    fn grid(&self) -> Option<WindowGrid> {
        WindowGrid::new(self.size, self.size, self.offset)
    }

    fn validate(&self) -> Result<(), String> {
        check_positive("size", self.size)
    }
}

/// Windows of one size that start once every period. The windows overlap if the period is shorter
/// than the size. If the period is longer, the elements between two windows are in no window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sliding {
    /// The length of each window.
    #[serde(with = "humantime_serde")]
    pub size: Duration,
    /// The time from the start of one window to the start of the next.
    #[serde(with = "humantime_serde")]
    pub period: Duration,
    /// The time from the Unix epoch to the start of one of the windows.
    #[serde(default, with = "humantime_serde")]
    pub offset: Duration,
}

#[typetag::serde(name = "sliding")]
impl WindowFn for Sliding {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        if let Some(grid) = self.grid() {
            windows.extend(grid.windows_of(time));
        }
    }

    fn grid(&self) -> Option<WindowGrid> {
        WindowGrid::new(self.size, self.period, self.offset)
    }

    fn validate(&self) -> Result<(), String> {
        check_positive("size", self.size)?;
        check_positive("period", self.period)?;
        match self.grid().map(|grid| grid.windows_per_element()) {
            Some(overlap) if overlap > MAX_WINDOWS_PER_ELEMENT as u64 => Err(format!(
                "each element would be in {overlap} windows, and the limit is \
                 {MAX_WINDOWS_PER_ELEMENT}; lengthen the period"
            )),
            _ => Ok(()),
        }
    }
}

/// Session windows: a key's elements share a window while they are less than the gap apart.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sessions {
    /// The length of event time without elements that ends a session.
    #[serde(with = "humantime_serde")]
    pub gap: Duration,
}

#[typetag::serde(name = "sessions")]
impl WindowFn for Sessions {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(Interval::new(time, time + self.gap));
    }

    fn is_merging(&self) -> bool {
        true
    }

    fn validate(&self) -> Result<(), String> {
        check_positive("gap", self.gap)
    }
}

/// Session windows in which each element gives its own gap. The `sessions_by` transform sets this
/// window function and assigns the windows itself, because `assign` sees only an element's time.
/// The one-microsecond window that `assign` gives is a placeholder.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ByElement;

#[typetag::serde(name = "sessions_by")]
impl WindowFn for ByElement {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(Interval::new(time, time.plus(1)));
    }

    fn is_merging(&self) -> bool {
        true
    }
}

/// Checks that the setting called `name` is at least one microsecond.
fn check_positive(name: &str, duration: Duration) -> Result<(), String> {
    if in_micros(duration) > 0 {
        Ok(())
    } else {
        Err(format!("the {name} must be at least a microsecond"))
    }
}
