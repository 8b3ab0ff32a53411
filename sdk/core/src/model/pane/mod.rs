//! Panes. A pane is the result that a grouping (such as `group_by_key` or a combine) emits for one
//! key and window each time the window's trigger fires.
//!
//! A *retraction* is a copy of an earlier pane, with a flag that says that the copy cancels that
//! pane. A window *expires* when the watermark passes its end plus the allowed lateness.

pub(crate) mod holds;
pub(crate) mod machine;
pub(crate) mod window_state;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::batch::{Batch, Columns};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// When a pane fired, relative to the watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timing {
    /// The pane fired before the watermark reached the end of the window.
    Early,
    /// The pane fired when the watermark reached the end of the window.
    OnTime,
    /// The pane fired after the watermark had passed the end of the window.
    Late,
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Early => "early",
            Self::OnTime => "on time",
            Self::Late => "late",
        })
    }
}

/// The description of the pane that an element comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PaneInfo {
    /// The pane's timing relative to the watermark.
    pub timing: Timing,
    /// The number of panes that the window emitted before this pane, not counting retractions.
    pub index: u64,
    /// Whether the pane fired because the window expired.
    pub last: bool,
}

/// A record of a value together with its window, pane information and retraction flag, as one
/// struct that a pipeline can inspect or write.
///
/// An element that has not passed through a grouping counts as the only pane of its window, and as
/// on time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pane<T> {
    /// The value.
    pub value: T,
    /// The window.
    pub window: Interval,
    /// The event time.
    pub time: Timestamp,
    /// The pane's timing relative to the watermark.
    pub timing: Timing,
    /// The number of panes that the window emitted before this pane, not counting retractions.
    pub index: u64,
    /// Whether the pane fired because the window expired.
    pub last: bool,
    /// Whether this record cancels an earlier record. A retraction is otherwise an exact copy of
    /// the record that it cancels.
    pub retraction: bool,
}

impl<T> Pane<T> {
    /// Creates the record for the element at the index `row` of a batch (bundle) of elements.
    /// `columns` holds the metadata of the batch's elements.
    pub fn of(value: T, columns: &Columns, row: usize) -> Self {
        let info = columns.info(row);
        let PaneInfo {
            timing,
            index,
            last,
        } = info.pane.unwrap_or(PaneInfo {
            timing: Timing::OnTime,
            index: 0,
            last: true,
        });
        let retraction = columns.is_retraction(row);
        Self {
            value,
            window: info.window,
            time: info.time,
            timing,
            index,
            last,
            retraction,
        }
    }

    /// Returns the same record with a reference to the value.
    pub fn as_ref(&self) -> Pane<&T> {
        let Self {
            ref value,
            window,
            time,
            timing,
            index,
            last,
            retraction,
        } = *self;
        Pane {
            value,
            window,
            time,
            timing,
            index,
            last,
            retraction,
        }
    }

    /// Returns the same record with `change` applied to the value.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Pane<U> {
        let Self {
            value,
            window,
            time,
            timing,
            index,
            last,
            retraction,
        } = self;
        Pane {
            value: change(value),
            window,
            time,
            timing,
            index,
            last,
            retraction,
        }
    }

    /// Appends the record to a batch of panes.
    #[inline(always)]
    pub(crate) fn append_to(self, batch: &mut Batch<T>) {
        let columns = &mut batch.columns;
        columns.push_retraction_flag(batch.values.len(), self.retraction);
        columns.times.push(self.time);
        columns.windows.push(self.window);
        columns.panes.push(PaneInfo {
            timing: self.timing,
            index: self.index,
            last: self.last,
        });
        batch.values.push(self.value);
    }
}
