//! Windows, which group elements by event time, and the settings that decide when and how a window
//! emits panes.

mod builtin;
mod calendar;
mod grid;
mod settings;
mod strategy;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::time::Timestamp;

pub(crate) use builtin::ByElement;
pub use builtin::{Fixed, Global, Sessions, Sliding};
pub use calendar::Calendar;
pub use grid::WindowGrid;
pub use settings::{Emit, Mode, PaneTime, TooLate, Window};
pub use strategy::Strategy;

/// The most windows that one element may be assigned to.
pub const MAX_WINDOWS_PER_ELEMENT: usize = 100_000;

/// The bounds of one window, `[start, end)`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Interval {
    /// The first instant in the window.
    pub start: Timestamp,
    /// The first instant after the window.
    pub end: Timestamp,
}

impl Interval {
    /// The global window: all of time.
    pub const GLOBAL: Self = Self::new(Timestamp::MIN, Timestamp::MAX);

    /// Creates the window `[start, end)`.
    #[inline]
    pub const fn new(start: Timestamp, end: Timestamp) -> Self {
        Self { start, end }
    }

    /// Returns the last instant in the window, which is a microsecond before the window's end.
    #[inline]
    pub fn last(self) -> Timestamp {
        self.end.plus(-1)
    }

    /// Returns whether `time` lies in the window.
    #[inline]
    pub fn contains(self, time: Timestamp) -> bool {
        // `&` instead of `&&` keeps hot loops free of branches.
        (self.start <= time) & (time < self.end)
    }

    /// Returns whether the two windows share an instant. Windows that only touch do not overlap.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// Returns the smallest window that covers both windows.
    #[inline]
    pub fn span(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::GLOBAL {
            f.write_str("global")
        } else {
            write!(f, "[{}, {})", self.start, self.end)
        }
    }
}

impl fmt::Debug for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A window function, which assigns elements to windows by their event time.
///
/// A window function is serialisable data. `#[typetag::serde]` registers the function under a name,
/// so that a description of the pipeline can be stored and read back.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::window::WindowFn;
/// use serde::{Deserialize, Serialize};
///
/// /// Sessions with a gap of ten minutes, which end at midnight at the latest.
/// #[derive(Debug, Serialize, Deserialize)]
/// struct Visits;
///
/// #[typetag::serde(name = "visits")]
/// impl WindowFn for Visits {
///     fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
///         let day = time.as_millis().div_euclid(86_400_000);
///         let midnight = Timestamp::from_millis(day * 86_400_000) + days(1);
///         windows.push(Interval::new(time, midnight.min(time + mins(10))));
///     }
///
///     fn is_merging(&self) -> bool {
///         true
///     }
/// }
///
/// let visits = Window::new(Visits);
/// ```
#[typetag::serde]
pub trait WindowFn: fmt::Debug + Send + Sync + 'static {
    /// Appends the windows of an element with the event time `time`. An element may have no window.
    /// Each window must end after `time`.
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>);

    /// Returns whether a key's windows can merge.
    fn is_merging(&self) -> bool {
        false
    }

    /// Returns whether two windows of one key merge into one window, their [span](Interval::span).
    ///
    /// A new window is compared with the key's unexpired windows just before and after it, in the
    /// order of their ends. If the new window merges, the merged window is compared in the same
    /// way, until neither neighbour merges. The final windows are independent of the order of
    /// arrival only if this method's rule for merging is independent of that order.
    fn should_merge(&self, a: Interval, b: Interval) -> bool {
        a.overlaps(b)
    }

    /// Returns the windows' *grid* (their size, period and offset), if the windows all have one
    /// size and start at regular intervals. A grid enables two optimisations: combining before the
    /// shuffle, and combining the elements of each stretch of time once for all the overlapping
    /// windows that share that stretch.
    fn grid(&self) -> Option<WindowGrid> {
        None
    }

    /// Checks the function's settings. An error message makes the pipeline fail validation.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

impl dyn WindowFn {
    /// Returns whether all elements fall into the global window.
    pub fn is_global(&self) -> bool {
        self.grid() == Some(WindowGrid::GLOBAL)
    }

    /// Replaces the content of `windows` with the windows of an element at `time`, and checks that
    /// the windows are valid.
    #[inline]
    pub(crate) fn assign_checked(
        &self,
        time: Timestamp,
        windows: &mut Vec<Interval>,
    ) -> Result<()> {
        windows.clear();
        self.assign(time, windows);
        let is_valid = |window: &Interval| {
            window.start < window.end && (time < window.end || *window == Interval::GLOBAL)
        };
        if windows.len() <= MAX_WINDOWS_PER_ELEMENT && windows.iter().all(is_valid) {
            Ok(())
        } else {
            Err(self.invalid_assignment(time, windows))
        }
    }

    /// Returns the error for an assignment of too many windows, or of an invalid window.
    #[cold]
    fn invalid_assignment(&self, time: Timestamp, windows: &[Interval]) -> Error {
        let assigned = format!("{self:?} assigned an element at {time} to");
        if windows.len() > MAX_WINDOWS_PER_ELEMENT {
            Error::failed(format_args!("{assigned} {} windows", windows.len())).help(format_args!(
                "the limit is {MAX_WINDOWS_PER_ELEMENT}; assign fewer windows"
            ))
        } else {
            Error::failed(format_args!("{assigned} {windows:?}"))
                .help("each window must end after its own start and after the element's time")
        }
    }
}
