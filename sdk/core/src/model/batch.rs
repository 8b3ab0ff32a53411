//! Batches, the unit in which elements travel between operators. A batch is like a bundle in Beam,
//! and is used for bounded and unbounded input alike.
//!
//! A batch has a vector of values, columns that hold each element's metadata, and the control
//! messages that fall between the elements. An element's index in its batch is its *row*.
//!
//! A *grouping* is a step that groups by key and window, such as `group_by_key`. A *retraction* is
//! an element that cancels an earlier, equal element. A *sender* is an upstream parallel instance,
//! and its *receivers* are the instances that it sends batches to.

use std::any::{Any, type_name};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::element::Element;
use crate::error::{Error, Result};
use crate::model::pane::PaneInfo;
use crate::model::window::Interval;
use crate::time::Timestamp;

pub use crate::model::row_ref::RowRef;

/// An event that travels between the elements of a batch, such as an advance of the watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ControlMessage {
    /// The watermark advances to this time. At the end of the input, the watermark advances to
    /// [`Timestamp::MAX`].
    Watermark(Timestamp),
    /// Processing time advances to this time.
    Clock(Timestamp),
    /// Everything that follows is caused by the entry with this number in a test script (a list of
    /// input events, such as a `TestStream`). No message is sent for the first entry, number 0.
    Step(u64),
    /// The end of a group of elements and retractions that a source, grouping or stateful step
    /// emitted together, such as the output of a trigger firing. If a retraction before this
    /// message has a replacement (such as its window's new pane), the replacement is also before
    /// this message.
    Settled,
    /// The sender becomes idle (`true`) or active again (`false`). An idle sender has no input for
    /// now, and does not hold back its receivers' watermarks.
    Idle(bool),
    /// The sources have emitted all the input that existed when they were opened.
    CaughtUp,
    /// An element with this event time has occurred in the input. When the input ends, a stateful
    /// step fires its timers as if the watermark had advanced to the greatest such time. The
    /// message reaches every parallel instance and branch of the pipeline, including those that the
    /// element itself did not go to, so the timers that fire do not depend on where the element
    /// went.
    GreatestTime(Timestamp),
}

/// The metadata of a batch's elements, and the control messages between the elements.
///
/// Each column has one entry for each element. A column that does not apply to the batch is empty.
#[derive(Clone, Debug, Default)]
pub struct Columns {
    /// The event time of each element.
    pub times: Vec<Timestamp>,
    /// The window of each element, once windows have been assigned.
    pub windows: Vec<Interval>,
    /// The pane that each element comes from, after a grouping.
    pub panes: Vec<PaneInfo>,
    /// Whether each element is a retraction, which cancels an earlier element.
    pub retractions: Vec<bool>,
    /// The control messages in order, each with the number of elements that precede it.
    pub control_messages: Vec<(usize, ControlMessage)>,
}

/// The metadata of an element. A retraction has the metadata of the element that it cancels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ElementInfo {
    /// The event time, or [`Timestamp::MIN`] if the source gave none.
    pub time: Timestamp,
    /// The window.
    pub window: Interval,
    /// The pane that the element comes from, after a grouping.
    pub pane: Option<PaneInfo>,
}

/// One element's entries in the columns of its batch, for an operator that keeps the element longer
/// than the batch. A field is `None` if the batch does not have that column.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ElementMetadata {
    time: Option<Timestamp>,
    window: Option<Interval>,
    pane: Option<PaneInfo>,
    pub(crate) is_retraction: bool,
}

impl ElementMetadata {
    /// Returns the event time, or [`Timestamp::MIN`] if the element has none.
    pub(crate) fn time(self) -> Timestamp {
        self.time.unwrap_or(Timestamp::MIN)
    }

    /// Returns the window, or the global window if none has been assigned.
    pub(crate) fn window(self) -> Interval {
        self.window.unwrap_or(Interval::GLOBAL)
    }
}

impl Columns {
    /// Returns a copy of the entries that the columns have for one element.
    #[inline]
    pub(crate) fn metadata(&self, row: usize) -> ElementMetadata {
        ElementMetadata {
            time: self.times.get(row).copied(),
            window: self.windows.get(row).copied(),
            pane: self.panes.get(row).copied(),
            is_retraction: self.is_retraction(row),
        }
    }

    /// Returns the event time of an element, or [`Timestamp::MIN`] if the element has none.
    #[inline]
    pub fn time(&self, row: usize) -> Timestamp {
        self.times.get(row).copied().unwrap_or(Timestamp::MIN)
    }

    /// Inserts a [`ControlMessage::GreatestTime`] at the start of the batch, with the greatest of
    /// the elements' event times that are before `limit`.
    pub(crate) fn insert_greatest_time(&mut self, limit: Timestamp) {
        let times = self.times.iter().copied();
        if let Some(greatest) = times.filter(|&time| time < limit).max() {
            let message = ControlMessage::GreatestTime(greatest);
            self.control_messages.insert(0, (0, message));
        }
    }

    /// Replaces the elements' event times, and updates the [`ControlMessage::GreatestTime`] to
    /// match.
    pub(crate) fn retime(&mut self, times: Vec<Timestamp>) {
        self.times = times;
        self.control_messages
            .retain(|(_, message)| !matches!(message, ControlMessage::GreatestTime(_)));
        // The panes of the global window have the time `END`, that window's last instant, which is
        // not a time from the input.
        self.insert_greatest_time(Timestamp::END);
    }

    /// Returns whether an element is a retraction.
    #[inline]
    pub fn is_retraction(&self, row: usize) -> bool {
        self.retractions
            .get(row)
            .is_some_and(|&retraction| retraction)
    }

    /// Records whether the new element at `row` is a retraction. The column of retraction flags
    /// stays empty until the first retraction.
    #[inline(always)]
    pub(super) fn push_retraction_flag(&mut self, row: usize, is_retraction: bool) {
        if is_retraction || !self.retractions.is_empty() {
            self.retractions.resize(row, false);
            self.retractions.push(is_retraction);
        }
    }

    /// Returns the time, window and pane of an element.
    #[inline]
    pub fn info(&self, row: usize) -> ElementInfo {
        let window = self.windows.get(row).copied().unwrap_or(Interval::GLOBAL);
        ElementInfo {
            time: self.time(row),
            window,
            pane: self.panes.get(row).copied(),
        }
    }

    /// Returns the columns for a new batch whose elements derive from the given `rows` of this
    /// batch. `rows` must be sorted, and may repeat. Each control message keeps its position
    /// relative to the selected rows.
    pub fn select(&self, rows: &[u32]) -> Self {
        self.select_with(rows, &self.control_messages)
    }

    /// Selects `rows` as [`Self::select`] does, but carries over only the given control messages.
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
        let reposition = |&(at, message): &(usize, ControlMessage)| {
            (rows.partition_point(|&row| (row as usize) < at), message)
        };
        Self {
            times: pick(&self.times, rows),
            windows: pick(&self.windows, rows),
            panes: pick(&self.panes, rows),
            retractions: pick(&self.retractions, rows),
            control_messages: control_messages.iter().map(reposition).collect(),
        }
    }
}

/// A sequence of elements, with their metadata and the control messages between them.
#[derive(Clone, Debug)]
pub struct Batch<T> {
    /// The elements, in order.
    pub values: Vec<T>,
    /// The elements' times, windows, panes and retraction flags, and the control messages.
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
    /// Creates an empty batch with capacity for `count` elements that each have a time, a window
    /// and a pane.
    pub(crate) fn of_panes(count: usize) -> Self {
        Self {
            values: Vec::with_capacity(count),
            columns: Columns {
                times: Vec::with_capacity(count),
                windows: Vec::with_capacity(count),
                panes: Vec::with_capacity(count),
                ..Columns::default()
            },
        }
    }

    /// Extends each non-empty column to the number of values, by repeating the column's last entry.
    pub(crate) fn repeat_last_row(&mut self) {
        fn repeat<C: Copy>(column: &mut Vec<C>, length: usize) {
            if let Some(&last) = column.last() {
                column.resize(length, last);
            }
        }
        let length = self.values.len();
        repeat(&mut self.columns.times, length);
        repeat(&mut self.columns.windows, length);
        repeat(&mut self.columns.panes, length);
        repeat(&mut self.columns.retractions, length);
    }

    /// Appends a control message after the elements so far.
    #[inline]
    pub fn push_control_message(&mut self, message: ControlMessage) {
        self.columns
            .control_messages
            .push((self.values.len(), message));
    }

    /// Returns whether an element has entries for the same columns as the batch's elements so far.
    #[inline]
    pub(crate) fn fits(&self, metadata: ElementMetadata) -> bool {
        if self.values.is_empty() {
            return true;
        }
        let first = self.columns.metadata(0);
        first.time.is_some() == metadata.time.is_some()
            && first.window.is_some() == metadata.window.is_some()
            && first.pane.is_some() == metadata.pane.is_some()
    }

    /// Appends an element that [fits](Self::fits).
    #[inline]
    pub(crate) fn push(&mut self, value: T, metadata: ElementMetadata) {
        let columns = &mut self.columns;
        columns.push_retraction_flag(self.values.len(), metadata.is_retraction);
        columns.times.extend(metadata.time);
        columns.windows.extend(metadata.window);
        columns.panes.extend(metadata.pane);
        self.values.push(value);
    }

    /// Splits the batch after the control message with the given index, and returns everything that
    /// follows that message.
    pub(crate) fn split_off(&mut self, message_index: usize) -> Self {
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
        let (row, _) = control_messages[message_index];
        let control_messages = control_messages
            .drain(message_index + 1..)
            .map(|(at, message)| (at - row, message))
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

    /// Returns whether the batch has neither elements nor control messages.
    pub fn is_blank(&self) -> bool {
        self.values.is_empty() && self.columns.control_messages.is_empty()
    }
}

/// The kind of change that an element-wise step may make to its elements. Validation and planning
/// rely on the step doing no more than its variant allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mapping {
    /// Changes only the value of each key-value pair.
    Values,
    /// Like `Values`, but also reads the window.
    ValuesByWindow,
    /// Removes some elements.
    Filter,
    /// Computes any result from the element alone.
    Any,
    /// Computes any result from the element, its time, window and pane.
    WithInfo,
    /// Like `WithInfo`, and feeds a later step that depends on the order of arrival.
    InOrder,
}

/// A batch whose element type is erased, which is the form in which batches travel between
/// operators.
pub struct AnyBatch {
    /// The values as a `Vec<T>`, or `None` if the batch has no elements. A batch without elements
    /// suits every element type.
    values: Option<Box<dyn Any + Send>>,
    len: usize,
    /// The columns, which can be read and changed without knowing the type.
    pub columns: Columns,
}

impl AnyBatch {
    /// Creates a batch that has only control messages.
    pub fn of_control_messages(control_messages: impl IntoIterator<Item = ControlMessage>) -> Self {
        let control_messages = control_messages
            .into_iter()
            .map(|message| (0, message))
            .collect();
        Self {
            values: None,
            len: 0,
            columns: Columns {
                control_messages,
                ..Columns::default()
            },
        }
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the batch has no elements. The batch may still have control messages.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether the batch has neither elements nor control messages.
    pub fn is_blank(&self) -> bool {
        self.is_empty() && self.columns.control_messages.is_empty()
    }

    /// Returns whether the batch has elements of the type `T`.
    pub(crate) fn holds<T: Element>(&self) -> bool {
        self.values
            .as_ref()
            .is_some_and(|values| values.is::<Vec<T>>())
    }

    /// Returns the elements, or an empty slice if they are not of the type `T`.
    pub(crate) fn values<T: Element>(&self) -> &[T] {
        self.values
            .as_ref()
            .and_then(|values| values.downcast_ref::<Vec<T>>())
            .map_or(&[], Vec::as_slice)
    }

    /// Recovers the element type. Fails only if operators of different types were connected.
    pub fn typed<T: Element>(self) -> Result<Batch<T>> {
        let values = match self.values.map(|values| values.downcast::<Vec<T>>()) {
            None => Vec::new(),
            Some(Ok(values)) => *values,
            Some(Err(_)) => {
                return Err(Error::failed(format_args!(
                    "the step received a batch whose elements are not of the type `{}`",
                    type_name::<T>()
                )));
            }
        };
        Ok(Batch {
            values,
            columns: self.columns,
        })
    }

    /// Clones the batch, whose elements must be of the type `T`.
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

/// A position in a batch, with which an operator can process part of the batch and resume later.
pub(crate) struct Cursor<T> {
    /// The values that have not been taken yet.
    pub(crate) values: std::vec::IntoIter<T>,
    /// The columns of the whole batch, including the rows that have been taken.
    pub(crate) columns: Columns,
    /// The number of elements in the whole batch.
    len: usize,
    /// The number of control messages that have been taken.
    messages_taken: usize,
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
            messages_taken: 0,
        }
    }
}

impl<T> Cursor<T> {
    /// Returns the row of the next element, which is the number of elements taken so far.
    #[inline]
    pub(crate) fn row(&self) -> usize {
        self.len - self.values.len()
    }

    /// Returns the next control message, with the number of elements that precede it.
    #[inline]
    fn next_message(&self) -> Option<(usize, ControlMessage)> {
        self.columns
            .control_messages
            .get(self.messages_taken)
            .copied()
    }

    /// Returns the rows from the current row to the next control message, or to the end of the
    /// batch.
    pub(crate) fn run(&self) -> Range<usize> {
        let end = self.next_message().map_or(self.len, |(at, _)| at);
        self.row()..end
    }

    /// Returns whether a control message precedes the next element.
    pub(crate) fn at_control_message(&self) -> bool {
        self.next_message().is_some_and(|(at, _)| at <= self.row())
    }

    /// Takes the next control message, if it precedes the next element.
    pub(crate) fn take_control_message(&mut self) -> Option<ControlMessage> {
        let (at, message) = self.next_message()?;
        if at > self.row() {
            return None;
        }
        self.messages_taken += 1;
        Some(message)
    }

    /// Takes the control messages that at most `rows` elements precede. Returns their indexes in
    /// `columns.control_messages`.
    pub(crate) fn take_control_messages(&mut self, rows: usize) -> Range<usize> {
        let start = self.messages_taken;
        let messages = &self.columns.control_messages;
        self.messages_taken = messages.partition_point(|&(at, _)| at <= rows);
        start..self.messages_taken
    }
}

/// Returns the upper limit for the time in a [`ControlMessage::GreatestTime`]. The limit is a year
/// after the wall-clock time `now`. A later event time is a typo or stands for "never". If such a
/// time counted, then at the end of the input a timer that keeps setting itself again would fire
/// for hours before it reached that time.
pub(crate) fn greatest_time_limit(now: Timestamp) -> Timestamp {
    now + crate::time::days(365)
}
