//! What a reader fills.

use std::task::Waker;

use super::Reject;
use super::estimator::Estimator;
use crate::checkpoint::Attempt;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::counters::Counters;
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// Takes a [`Reader`](super::Reader)'s elements, and the watermark and clock steps between them.
///
/// A source that has event times adds elements with the `_at` methods, and any other without.
pub struct Chunk<'a, T> {
    pub(crate) batch: &'a mut Batch<T>,
    /// `None` if a bad record fails the job.
    pub(crate) rejects: Option<&'a mut Vec<Reject>>,
    /// The length that the batch should not exceed.
    pub(crate) limit: usize,
    pub(crate) estimator: &'a mut Estimator,
    pub(crate) waker: &'a Waker,
    pub(crate) now: Timestamp,
    pub(crate) counters: &'a Counters,
    pub(crate) attempt: &'a Attempt,
    pub(crate) notices: &'a mut Vec<String>,
}

impl<T> Chunk<'_, T> {
    /// How many more elements it should be given.
    #[inline]
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.batch.values.len())
    }

    /// Adds an element without an event time.
    #[inline]
    pub fn push(&mut self, value: T) {
        self.batch.values.push(value);
    }

    /// Adds elements without event times.
    pub fn extend(&mut self, values: impl IntoIterator<Item = T>) {
        self.batch.values.extend(values);
    }

    /// Adds an element with its event time.
    #[inline]
    pub fn push_at(&mut self, value: T, time: Timestamp) {
        self.batch.values.push(value);
        self.batch.columns.times.push(time);
    }

    /// Adds elements with their event times.
    pub fn extend_at(&mut self, elements: impl IntoIterator<Item = (T, Timestamp)>) {
        let mut columns = (
            std::mem::take(&mut self.batch.values),
            std::mem::take(&mut self.batch.columns.times),
        );
        columns.extend(elements);
        (self.batch.values, self.batch.columns.times) = columns;
    }

    /// Raises the split's watermark, after the elements so far. A lower value does nothing.
    pub fn watermark(&mut self, time: Timestamp) {
        self.batch
            .push_control_message(ControlMessage::Watermark(time));
    }

    /// Raises the clock of a source whose clock is [recorded](super::Clock::Recorded).
    pub fn clock(&mut self, time: Timestamp) {
        self.batch.push_control_message(ControlMessage::Clock(time));
    }

    /// Reports a record that could not be decoded. Pass the error on: it means that nobody wants rejects.
    pub fn reject(&mut self, reject: Reject) -> Result<()> {
        let Some(rejects) = &mut self.rejects else {
            return Err(Error::new(ErrorKind::BadRecord, reject).help(
                "correct the record, or set bad records aside with `read_with_rejects`, or `rejects` in a job file",
            ));
        };
        rejects.push(reject);
        Ok(())
    }

    /// What to wake when there is more, after answering [`Read::Pending`](super::Read::Pending).
    pub fn waker(&self) -> &Waker {
        self.waker
    }

    /// The run that is reading.
    pub fn attempt(&self) -> &Attempt {
        self.attempt
    }

    /// Tells whoever operates the job. The step's name is added.
    pub fn notify(&mut self, notice: impl Into<String>) {
        self.notices.push(notice.into());
    }

    /// Reports that input has gone unread. Pass the error on: it means that the user has not accepted such losses.
    pub fn report_loss(&mut self, cause: impl std::fmt::Display) -> Result<()> {
        self.attempt.report_loss(cause)
    }

    /// The wall-clock time.
    pub fn now(&self) -> Timestamp {
        self.now
    }
}
