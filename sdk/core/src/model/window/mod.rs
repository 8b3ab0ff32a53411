//! Where in event time elements are grouped, and the settings that say when and how panes come out.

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
pub use grid::Grid;
pub use settings::{Emit, Mode, PaneTime, TooLate, Window};
pub use strategy::Strategy;

/// The most windows that one element may be assigned to.
pub const MAX_WINDOWS_PER_ELEMENT: usize = 100_000;

/// The bounds of one window, `[start, end)`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Interval {
    /// The first instant in the window.
    pub start: Timestamp,
    /// The first instant after it.
    pub end: Timestamp,
}

impl Interval {
    /// The global window: all of time.
    pub const GLOBAL: Self = Self::new(Timestamp::MIN, Timestamp::MAX);

    /// The window `[start, end)`.
    #[inline]
    pub const fn new(start: Timestamp, end: Timestamp) -> Self {
        Self { start, end }
    }

    /// The last instant in the window, a microsecond before its end.
    #[inline]
    pub fn last(self) -> Timestamp {
        self.end.plus(-1)
    }

    /// Whether `time` lies in the window.
    #[inline]
    pub fn contains(self, time: Timestamp) -> bool {
        (self.start <= time) & (time < self.end)
    }

    /// Whether the two share an instant. Windows that only touch do not.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The smallest window that covers both.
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

/// A way of assigning elements to windows by their event time.
///
/// It is data: `#[typetag::serde]` registers it under a name, so that a plan can be stored and read back.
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
    /// Appends the windows of an element at `time`, which may be none. Each must end after `time`.
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>);

    /// Whether a key's windows can merge.
    fn is_merging(&self) -> bool {
        false
    }

    /// Whether two windows of one key become one, their [span](Interval::span).
    ///
    /// A new window is offered to the live windows just before and after it, in order of their ends. If
    /// it merges, so is the result, until neither neighbour merges. The net result is independent of the
    /// order of arrival only if this rule is.
    fn should_merge(&self, a: Interval, b: Interval) -> bool {
        a.overlaps(b)
    }

    /// The regular grid that the windows form, if they do. It enables pre-combining and slicing.
    fn grid(&self) -> Option<Grid> {
        None
    }

    /// Says what is wrong with the settings, if anything, so that the pipeline is refused.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

impl dyn WindowFn {
    /// Whether all elements fall into the one global window.
    pub fn is_global(&self) -> bool {
        self.grid() == Some(Grid::GLOBAL)
    }

    /// Replaces the content of `windows` with those of an element at `time`, and checks them.
    #[inline]
    pub(crate) fn assign_checked(
        &self,
        time: Timestamp,
        windows: &mut Vec<Interval>,
    ) -> Result<()> {
        windows.clear();
        self.assign(time, windows);
        let sound = |window: &Interval| {
            window.start < window.end && (time < window.end || *window == Interval::GLOBAL)
        };
        if windows.len() <= MAX_WINDOWS_PER_ELEMENT && windows.iter().all(sound) {
            Ok(())
        } else {
            Err(self.unsound(time, windows))
        }
    }

    #[cold]
    fn unsound(&self, time: Timestamp, windows: &[Interval]) -> Error {
        let assigned = format!("{self:?} assigned an element at {time} to");
        if windows.len() > MAX_WINDOWS_PER_ELEMENT {
            Error::failed(format_args!("{assigned} {} windows", windows.len())).help(format_args!(
                "the limit is {MAX_WINDOWS_PER_ELEMENT}; assign fewer"
            ))
        } else {
            Error::failed(format_args!("{assigned} {windows:?}"))
                .help("each window must end after its own start and after the element's time")
        }
    }
}
