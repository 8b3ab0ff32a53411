//! The unit in which elements travel: a vector of values, columns that describe them, and the
//! watermark and clock steps that fall between them.

use std::any::{Any, type_name};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::element::Element;
use crate::error::{Error, Result};
use crate::model::pane::PaneInfo;
use crate::model::window::Interval;
use crate::time::Timestamp;

/// Something that happens between two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    /// The watermark rises. The end of the input takes it to [`Timestamp::MAX`].
    Watermark(Timestamp),
    /// The processing-time clock rises.
    Clock(Timestamp),
    /// What follows is caused by this step of a test script. The first step, 0, has no mark.
    Step(u64),
    /// All that a source or grouping emitted at once has passed, so each retraction has its replacement.
    Settled,
    /// The sender falls silent, so that its watermark holds nobody back, or it stirs again.
    Idle(bool),
    /// The sources have given all that they had when they were opened.
    CaughtUp,
    /// The input has had an element with this event time. When the input ends, timers up to the greatest such time fire
    /// as usual, whichever worker or branch that element has gone to.
    GreatestTime(Timestamp),
}

/// Everything in a batch but its values.
///
/// A column has one entry for each element, or is empty where it would say nothing.
#[derive(Clone, Debug, Default)]
pub struct Columns {
    /// Event times.
    pub times: Vec<Timestamp>,
    /// Windows, once they are assigned.
    pub windows: Vec<Interval>,
    /// The panes that the elements come from.
    pub panes: Vec<PaneInfo>,
    /// Whether each element cancels an earlier one.
    pub retractions: Vec<bool>,
    /// Marks in order, each with the number of elements that precede it.
    pub control_messages: Vec<(usize, ControlMessage)>,
}

/// What is known about an element besides its value. A retraction's is that of the element it cancels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ElementInfo {
    /// The event time, or [`Timestamp::MIN`] if the source gave none.
    pub time: Timestamp,
    /// The window.
    pub window: Interval,
    /// The pane that it comes from, after a grouping.
    pub pane: Option<PaneInfo>,
}

/// One element's entries in the columns that its batch has, for an operator that keeps it beyond that batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Facts {
    time: Option<Timestamp>,
    window: Option<Interval>,
    pane: Option<PaneInfo>,
    pub(crate) is_retraction: bool,
}

impl Facts {
    pub(crate) fn time(self) -> Timestamp {
        self.time.unwrap_or(Timestamp::MIN)
    }

    pub(crate) fn window(self) -> Interval {
        self.window.unwrap_or(Interval::GLOBAL)
    }
}

impl Columns {
    #[inline]
    pub(crate) fn facts(&self, row: usize) -> Facts {
        let (time, window, pane) = (
            self.times.get(row).copied(),
            self.windows.get(row).copied(),
            self.panes.get(row).copied(),
        );
        Facts {
            time,
            window,
            pane,
            is_retraction: self.is_retraction(row),
        }
    }

    /// The event time of an element.
    #[inline]
    pub fn time(&self, row: usize) -> Timestamp {
        self.times.get(row).copied().unwrap_or(Timestamp::MIN)
    }

    /// Starts the marks with the greatest of the event times before `limit`.
    pub(crate) fn mark_greatest_time(&mut self, limit: Timestamp) {
        if let Some(greatest) = self
            .times
            .iter()
            .copied()
            .filter(|&time| time < limit)
            .max()
        {
            self.control_messages
                .insert(0, (0, ControlMessage::GreatestTime(greatest)));
        }
    }

    /// Gives the elements new event times.
    pub(crate) fn retime(&mut self, times: Vec<Timestamp>) {
        self.times = times;
        self.control_messages
            .retain(|(_, mark)| !matches!(mark, ControlMessage::GreatestTime(_)));
        // The end of time, which a global window's panes have, is no time of the input.
        self.mark_greatest_time(Timestamp::END);
    }

    /// Whether an element is a retraction.
    #[inline]
    pub fn is_retraction(&self, row: usize) -> bool {
        self.retractions
            .get(row)
            .is_some_and(|&retraction| retraction)
    }

    /// The time, window and pane of an element.
    #[inline]
    pub fn info(&self, row: usize) -> ElementInfo {
        let window = self.windows.get(row).copied().unwrap_or(Interval::GLOBAL);
        ElementInfo {
            time: self.time(row),
            window,
            pane: self.panes.get(row).copied(),
        }
    }

    /// The columns for a batch whose elements derive from these `rows`, which must not descend, with
    /// every mark in its place among them.
    pub fn select(&self, rows: &[u32]) -> Self {
        self.select_with(rows, &self.control_messages)
    }

    pub(crate) fn select_with(
        &self,
        rows: &[u32],
        control_messages: &[(usize, ControlMessage)],
    ) -> Self {
        fn pick<T: Copy>(column: &[T], rows: &[u32]) -> Vec<T> {
            if column.is_empty() {
                Vec::new()
            } else {
                rows.iter().map(|&row| column[row as usize]).collect()
            }
        }
        let place = |&(at, mark): &(usize, ControlMessage)| {
            (rows.partition_point(|&row| (row as usize) < at), mark)
        };
        Self {
            times: pick(&self.times, rows),
            windows: pick(&self.windows, rows),
            panes: pick(&self.panes, rows),
            retractions: pick(&self.retractions, rows),
            control_messages: control_messages.iter().map(place).collect(),
        }
    }
}

/// A run of elements with their columns.
#[derive(Clone, Debug)]
pub struct Batch<T> {
    /// The elements, in order.
    pub values: Vec<T>,
    /// Their times, windows, panes and signs, and the marks between them.
    pub columns: Columns,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            columns: Columns::default(),
        }
    }
}

impl<T> Batch<T> {
    /// An empty batch with room for this many panes.
    pub(crate) fn of_panes(count: usize) -> Self {
        let (times, windows, panes) = (
            Vec::with_capacity(count),
            Vec::with_capacity(count),
            Vec::with_capacity(count),
        );
        Self {
            values: Vec::with_capacity(count),
            columns: Columns {
                times,
                windows,
                panes,
                ..Columns::default()
            },
        }
    }

    /// Gives the values that have no entries in the columns those of the last that has.
    pub(crate) fn repeat_last_row(&mut self) {
        fn repeat<C: Copy>(column: &mut Vec<C>, length: usize) {
            column
                .last()
                .copied()
                .into_iter()
                .for_each(|last| column.resize(length, last));
        }
        let (
            Columns {
                times,
                windows,
                panes,
                retractions,
                ..
            },
            length,
        ) = (&mut self.columns, self.values.len());
        repeat(times, length);
        repeat(windows, length);
        repeat(panes, length);
        repeat(retractions, length);
    }

    /// Appends a mark after the elements so far.
    #[inline]
    pub fn push_control_message(&mut self, mark: ControlMessage) {
        self.columns
            .control_messages
            .push((self.values.len(), mark));
    }

    /// Whether an element has the same columns as those so far.
    #[inline]
    pub(crate) fn fits(&self, facts: Facts) -> bool {
        let (own, other) = (self.columns.facts(0), facts);
        let has = |facts: Facts| {
            [
                facts.time.is_some(),
                facts.window.is_some(),
                facts.pane.is_some(),
            ]
        };
        self.values.is_empty() || has(own) == has(other)
    }

    /// Appends an element that [fits](Self::fits).
    #[inline]
    pub(crate) fn push(&mut self, value: T, facts: Facts) {
        let columns = &mut self.columns;
        if facts.is_retraction || !columns.retractions.is_empty() {
            columns.retractions.resize(self.values.len(), false);
            columns.retractions.push(facts.is_retraction);
        }
        columns.times.extend(facts.time);
        columns.windows.extend(facts.window);
        columns.panes.extend(facts.pane);
        self.values.push(value);
    }

    /// Takes all that follows the mark with this position.
    pub(crate) fn split_off(&mut self, mark: usize) -> Self {
        fn rest<C>(column: &mut Vec<C>, row: usize) -> Vec<C> {
            column.split_off(row.min(column.len()))
        }
        let Columns {
            times,
            windows,
            panes,
            retractions,
            control_messages,
        } = &mut self.columns;
        let row = control_messages[mark].0;
        let control_messages = control_messages
            .drain(mark + 1..)
            .map(|(at, mark)| (at - row, mark))
            .collect();
        let columns = Columns {
            times: rest(times, row),
            windows: rest(windows, row),
            panes: rest(panes, row),
            retractions: rest(retractions, row),
            control_messages,
        };
        Self {
            values: rest(&mut self.values, row),
            columns,
        }
    }

    /// Whether it holds neither an element nor a mark.
    pub fn is_blank(&self) -> bool {
        self.values.is_empty() && self.columns.control_messages.is_empty()
    }
}

/// A batch whose element type is erased, as it travels between operators.
pub struct AnyBatch {
    /// A `Vec<T>`, or nothing in a batch of marks alone, which suits every element type.
    values: Option<Box<dyn Any + Send>>,
    len: usize,
    /// The columns, which can be read and changed without knowing the type.
    pub columns: Columns,
}

impl AnyBatch {
    /// A batch without elements.
    pub fn of_control_messages(control_messages: impl IntoIterator<Item = ControlMessage>) -> Self {
        let control_messages = control_messages.into_iter().map(|mark| (0, mark)).collect();
        Self {
            values: None,
            len: 0,
            columns: Columns {
                control_messages,
                ..Columns::default()
            },
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no element. It may still hold marks.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it holds neither an element nor a mark.
    pub fn is_blank(&self) -> bool {
        self.is_empty() && self.columns.control_messages.is_empty()
    }

    pub(crate) fn holds<T: Element>(&self) -> bool {
        self.values
            .as_ref()
            .is_some_and(|values| values.is::<Vec<T>>())
    }

    /// The elements, if they are of this type.
    pub(crate) fn values<T: Element>(&self) -> &[T] {
        self.values
            .as_ref()
            .and_then(|values| values.downcast_ref::<Vec<T>>())
            .map_or(&[], Vec::as_slice)
    }

    /// Recovers the element type. It fails only if operators were wired wrongly.
    pub fn typed<T: Element>(self) -> Result<Batch<T>> {
        let values = match self.values.map(|values| values.downcast::<Vec<T>>()) {
            None => Vec::new(),
            Some(Ok(values)) => *values,
            Some(Err(_)) => {
                return Err(Error::failed(format_args!(
                    "got a batch that is not of `{}`",
                    type_name::<T>()
                )));
            }
        };
        Ok(Batch {
            values,
            columns: self.columns,
        })
    }

    pub(crate) fn clone_as<T: Element + Clone>(&self) -> Self {
        Batch {
            values: self.values::<T>().to_vec(),
            columns: self.columns.clone(),
        }
        .into()
    }
}

impl<T: Element> From<Batch<T>> for AnyBatch {
    fn from(Batch { values, columns }: Batch<T>) -> Self {
        let len = values.len();
        Self {
            values: (len > 0).then(|| Box::new(values) as _),
            len,
            columns,
        }
    }
}

/// A batch that an operator has begun, and may leave and come back to.
pub(crate) struct Cursor<T> {
    pub(crate) values: std::vec::IntoIter<T>,
    pub(crate) columns: Columns,
    len: usize,
    marks_taken: usize,
}

impl<T> Default for Cursor<T> {
    fn default() -> Self {
        Batch::default().into()
    }
}

impl<T> From<Batch<T>> for Cursor<T> {
    fn from(Batch { values, columns }: Batch<T>) -> Self {
        Self {
            len: values.len(),
            values: values.into_iter(),
            columns,
            marks_taken: 0,
        }
    }
}

impl<T> Cursor<T> {
    /// The number of elements taken so far, which is the row of the next.
    #[inline]
    pub(crate) fn row(&self) -> usize {
        self.len - self.values.len()
    }

    /// The rows from here to the next mark, or to the end.
    pub(crate) fn run(&self) -> Range<usize> {
        self.row()
            ..self
                .columns
                .control_messages
                .get(self.marks_taken)
                .map_or(self.len, |&(at, _)| at)
    }

    /// Whether a mark precedes the next element.
    pub(crate) fn at_mark(&self) -> bool {
        self.columns
            .control_messages
            .get(self.marks_taken)
            .is_some_and(|&(at, _)| at <= self.row())
    }

    pub(crate) fn take_mark(&mut self) -> Option<ControlMessage> {
        self.at_mark().then(|| {
            self.marks_taken += 1;
            self.columns.control_messages[self.marks_taken - 1].1
        })
    }

    /// Takes the marks that follow at most `rows` elements, as a range of `columns.control_messages`.
    pub(crate) fn take_marks(&mut self, rows: usize) -> Range<usize> {
        let end = self
            .columns
            .control_messages
            .partition_point(|&(at, _)| at <= rows);
        std::mem::replace(&mut self.marks_taken, end)..end
    }
}

/// The limit of a [`ControlMessage::GreatestTime`]. A date that is further ahead of the wall clock is mistyped or stands for "never", and
/// a timer that sets itself again would fire for hours to get there.
pub(crate) fn greatest_time_limit(now: Timestamp) -> Timestamp {
    now + crate::time::days(365)
}
