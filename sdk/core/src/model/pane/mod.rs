//! Panes: what a grouping emits for one key and window each time it fires.

pub(crate) mod cell;
pub(crate) mod holds;
pub(crate) mod machine;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::batch::{Batch, Columns};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// When a pane fired, relative to the watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timing {
    /// Before the watermark reached the end of the window.
    Early,
    /// As it did.
    OnTime,
    /// Afterwards.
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

/// Which of its window's panes an element comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PaneInfo {
    /// When it fired.
    pub timing: Timing,
    /// How many panes the window emitted before, not counting retractions.
    pub index: u64,
    /// Whether it fired as the window expired.
    pub last: bool,
}

/// A value together with its window, pane and sign, as a plain record.
///
/// An element that has passed no grouping counts as its window's one on-time pane.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pane<T> {
    /// The value.
    pub value: T,
    /// The window.
    pub window: Interval,
    /// The event time.
    pub time: Timestamp,
    /// When the pane fired.
    pub timing: Timing,
    /// How many panes the window emitted before, not counting retractions.
    pub index: u64,
    /// Whether the pane fired as the window expired.
    pub last: bool,
    /// Whether this record cancels an earlier one, of which it is otherwise an exact copy.
    pub retraction: bool,
}

impl<T> Pane<T> {
    /// The record of the element in `row` of a batch.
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

    /// The same record around a reference to its value.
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

    /// The same record around another value.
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

    /// Appends it to a batch of panes. The batch gains its column of signs with its first retraction.
    #[inline(always)]
    pub(crate) fn append_to(self, batch: &mut Batch<T>) {
        let columns = &mut batch.columns;
        if self.retraction || !columns.retractions.is_empty() {
            columns.retractions.resize(batch.values.len(), false);
            columns.retractions.push(self.retraction);
        }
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
