//! The buffer that a source's reader fills.
//!
//! A reader reads one *split*, which is a part of the source's input, such as a Kafka partition or
//! a range of a file.

use std::task::Waker;

use super::Reject;
use super::estimator::WatermarkEstimator;
use crate::checkpoint::Attempt;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::counters::Counters;
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// The buffer for one call to a [`Reader`](super::Reader). The reader adds elements, and the
/// watermark and processing-time updates between them.
///
/// A source with event times adds elements with the `_at` methods. Any other source uses `push` and
/// `extend`.
pub struct Chunk<'a, T> {
    /// The elements and updates that have been added, which go downstream together as one batch
    /// (bundle).
    pub(crate) batch: &'a mut Batch<T>,
    /// The records that could not be decoded, or `None` if a bad record fails the job.
    pub(crate) rejects: Option<&'a mut Vec<Reject>>,
    /// The number of elements that `batch` should not exceed.
    pub(crate) limit: usize,
    /// The state from which the split's watermark is estimated.
    pub(crate) estimator: &'a mut WatermarkEstimator,
    pub(crate) waker: &'a Waker,
    pub(crate) now: Timestamp,
    /// The metrics of the source's step.
    pub(crate) counters: &'a Counters,
    pub(crate) attempt: &'a Attempt,
    /// The messages from `say` that the runner has yet to show.
    pub(crate) notices: &'a mut Vec<String>,
}

impl<T> Chunk<'_, T> {
    /// Returns how many more elements the reader should add at most.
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
        // Extending a pair of vectors unzips the elements in one pass.
        let mut columns = (
            std::mem::take(&mut self.batch.values),
            std::mem::take(&mut self.batch.columns.times),
        );
        columns.extend(elements);
        let (values, times) = columns;
        self.batch.values = values;
        self.batch.columns.times = times;
    }

    /// Raises the split's watermark after the elements added so far. A lower value has no effect.
    pub fn watermark(&mut self, time: Timestamp) {
        self.batch
            .push_control_message(ControlMessage::Watermark(time));
    }

    /// Advances processing time. This method is only for a source that supplies its own,
    /// [recorded](super::Clock::Recorded) processing time in place of the wall clock.
    pub fn clock(&mut self, time: Timestamp) {
        self.batch.push_control_message(ControlMessage::Clock(time));
    }

    /// Reports a record that could not be decoded. Returns an error if the pipeline does not read
    /// this source's rejects (its dead-letter output). The reader must pass that error on.
    pub fn reject(&mut self, reject: Reject) -> Result<()> {
        let Some(rejects) = &mut self.rejects else {
            return Err(Error::new(ErrorKind::BadRecord, reject).help(
                "correct the record, or set bad records aside with `read_with_rejects`, or `rejects` in a job file",
            ));
        };
        rejects.push(reject);
        Ok(())
    }

    /// Returns the waker. A reader that has returned [`Read::Pending`](super::Read::Pending),
    /// because it had no input, must wake the waker when more input arrives.
    pub fn waker(&self) -> &Waker {
        self.waker
    }

    /// Returns the attempt (the run of the job) that is reading.
    pub fn attempt(&self) -> &Attempt {
        self.attempt
    }

    /// Sends a message, such as a warning, to the person who operates the job. The runner adds the
    /// name of the source's step in the pipeline.
    pub fn say(&mut self, notice: impl Into<String>) {
        self.notices.push(notice.into());
    }

    /// Reports that some input was lost before it was read. Returns an error if the user has not
    /// accepted data loss with `--allow-data-loss`. The reader must pass that error on.
    pub fn report_loss(&mut self, cause: impl std::fmt::Display) -> Result<()> {
        self.attempt.report_loss(cause)
    }

    /// Returns the wall-clock time.
    pub fn now(&self) -> Timestamp {
        self.now
    }
}
