//! Calls a source's readers to fill the operator's batch, and merges the watermarks and idleness of
//! the separate splits into control messages that describe all the splits of this parallel instance
//! together.
//!
//! A *split* is a part of the input that one reader reads. A *control message* is an event between
//! a batch's elements, such as a watermark or a change of idleness. A split is *silent* while it
//! has no input. A split that is silent for the source's idle timeout becomes *idle*, and stops
//! holding the watermark back. A batch is *full* when it has reached the batch size.
//!
//! The operator's `merger` combines the splits' watermarks, `discovery` searches for new splits,
//! and `wake_at` is the wall-clock time at which to call a waiting reader again. A read returns
//! `Pending` if the reader has read all available input, and `Fetching` if more input exists but is
//! not ready. `status_on_close` is the status that a split gets when its reader ends: `Done`
//! normally, `Drained` if the job is told to finish for good, and `Open` if the job stops in order
//! to resume.

use std::time::Duration;

use super::splits::SplitStatus;
use super::{OpenSplit, SourceOperator};
use crate::connector::source::{Chunk, Position, Read, Source};
use crate::error::{Error, Result};
use crate::graph::operator::{Context, Flow};
use crate::model::batch::ControlMessage;
use crate::time::least;

/// The maximum number of reads that add to the batch in one call to the operator. A checkpoint
/// barrier may have to wait for that many reads.
const MAX_READS_PER_CALL: usize = 16;

/// The minimum time between two notices to the user that one split is idle, and likewise between
/// two notices that all splits are idle.
const IDLE_NOTICE_INTERVAL: Duration = Duration::from_secs(60);

impl<S: Source> SourceOperator<S> {
    /// Calls the reader at `position` in `readers` once, to fill the batch up to `limit` elements.
    fn read(&mut self, position: usize, limit: usize, cx: &mut Context<'_>) -> Result<Read> {
        let OpenSplit { index, reader } = &mut self.readers[position];
        let split = *index;
        let first_row = self.batch.values.len();
        let first_message = self.batch.columns.control_messages.len();
        // The `Chunk` is the reader's handle for adding elements and control messages to the batch.
        let read = reader.read(&mut Chunk {
            batch: &mut self.batch,
            rejects: self.rejects.as_mut(),
            limit,
            estimator: &mut self.splits[split].estimator,
            waker: cx.waker,
            now: cx.now,
            counters: &self.instance.counters,
            attempt: &self.instance.attempt,
            notices: cx.notices,
        })?;
        // An application that feeds the job through a channel may close that channel just after it
        // has asked the job to stop. The split is then not marked as ended, so that the job can be
        // resumed. `must_drain_for_stop` is whether the job is stopping and the source cannot be
        // read again.
        let is_stop = read == Read::Done && self.must_drain_for_stop();
        let expected_times = if self.info.timed {
            self.batch.values.len()
        } else {
            0
        };
        if self.batch.columns.times.len() != expected_times {
            return Err(Error::failed(
                "the source's elements do not agree with its `SourceInfo` about having event times",
            )
            .help("use `push_at` for every element if `timed` is set, and `push` otherwise"));
        }

        // The reader's control messages describe one split. They are rewritten to describe all this
        // instance's splits.
        let mut control_messages = self.batch.columns.control_messages.split_off(first_message);
        if self.info.bounded {
            // A bounded source reports no progress before its end. Only the messages that separate
            // the events of a test's scripted input are kept.
            control_messages.retain(|(_, message)| matches!(message, ControlMessage::Step(_)));
        } else {
            let is_waiting = matches!(read, Read::Pending | Read::PendingUntil(_));
            let has_input = self.batch.values.len() > first_row || !control_messages.is_empty();
            self.idleness[split].record_read(has_input, read, cx.now);
            if (has_input || !is_waiting)
                && let Some(active_message) = self.idleness[split].record_input(cx.now)
            {
                control_messages.insert(0, (first_row, active_message));
                self.has_left_idleness = true;
            }
            self.merger.merge(split, &mut control_messages, cx.now);
            if is_waiting {
                control_messages.append(&mut self.handle_silence(split, cx));
            }
            if is_stop {
                self.status_on_close = SplitStatus::Open;
            }
            if read == Read::Done && self.status_on_close != SplitStatus::Open {
                if let Some(discovery) = &mut self.discovery
                    && self.status_on_close == SplitStatus::Done
                {
                    let rest = self.readers[position].reader.rest();
                    discovery.split_ended(
                        self.splits[split].number,
                        Position {
                            rest,
                            is_done: true,
                        },
                    );
                }
                self.discover_splits(cx.now)?;
                control_messages.extend(
                    self.merger
                        .end(split)
                        .map(|message| (self.batch.values.len(), message)),
                );
            }
        }
        self.batch
            .columns
            .control_messages
            .append(&mut control_messages);
        Ok(read)
    }

    /// Handles a split whose reader has read all available input and is waiting for more. Returns
    /// the control messages that result.
    fn handle_silence(
        &mut self,
        split: usize,
        cx: &mut Context<'_>,
    ) -> Vec<(usize, ControlMessage)> {
        let mut control_messages = Vec::new();
        let poll_at = self.idleness[split].record_silence(
            &self.info,
            self.merger.watermark_of(split),
            cx.now,
            &mut control_messages,
        );
        self.wake_at = least(self.wake_at, poll_at);
        let falls_idle = control_messages.contains(&ControlMessage::Idle(true));
        let row = self.batch.values.len();
        let mut control_messages = control_messages
            .into_iter()
            .map(|message| (row, message))
            .collect();
        self.merger.merge(split, &mut control_messages, cx.now);
        if falls_idle {
            self.notify_idle(split, cx);
        }
        control_messages
    }

    /// Tells the user that a split has become idle and what that means for the watermark, unless a
    /// notice of the same kind was sent recently.
    fn notify_idle(&mut self, split: usize, cx: &mut Context<'_>) {
        let are_all_idle = self.merger.is_idle();
        let last_notice = if are_all_idle {
            &mut self.all_idle_notice_at
        } else {
            &mut self.split_idle_notice_at
        };
        if cx.now < *last_notice + IDLE_NOTICE_INTERVAL {
            return;
        }
        *last_notice = cx.now;

        let number = self.splits[split].number;
        let silence = humantime::format_duration(self.info.idle_after.unwrap_or_default());
        let watermark = self.merger.watermark();
        let notice = if !are_all_idle {
            format!(
                "split {number} has been silent for {silence}, so the watermark goes on without it \
                 as others have input"
            )
        } else if self.instance.count > 1 {
            format!(
                "split {number} and any others of its worker have been silent for {silence}, so \
                 the watermark waits for input, or goes on with the splits that have some"
            )
        } else {
            format!(
                "its input has been silent for {silence}, so its watermark waits at {watermark} \
                 for more; a step that has another input goes on with that"
            )
        };
        cx.notices.push(notice);
    }

    /// Reads until the batch is full, no input is available, or the readers have been called
    /// [`MAX_READS_PER_CALL`] times. Returns whether every reader is waiting.
    pub(super) fn fill(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        self.batch_sizer.adjust(cx.now);
        self.discover_splits(cx.now)?;
        self.wake_at = match &self.discovery {
            Some(discovery) if self.status_on_close == SplitStatus::Done => Some(discovery.due()),
            _ => None,
        };
        // The split with the lowest watermark is read first, so that state downstream stays small.
        self.readers
            .make_contiguous()
            .sort_by_cached_key(|open| self.merger.watermark_of(open.index));
        // The first `waiting` readers have no input, so `waiting` is also the position of the next
        // reader to call.
        let mut waiting = 0;
        let mut reads = 0;
        while self.filled() < self.batch_sizer.size() {
            self.open_splits()?;
            if waiting == self.readers.len() {
                return Ok(true);
            }
            let filled = self.filled();
            match self.read(waiting, self.batch_sizer.size(), cx)? {
                Read::More if self.filled() == filled => break,
                Read::More => {
                    reads += 1;
                    // `checked` is set by the `direct` runner, the runner for tests, which skips
                    // optimisations.
                    if reads == MAX_READS_PER_CALL && !self.instance.tuning.checked {
                        // The batch is not emitted for a little longer, so that a reader that
                        // produces one element for each call can still fill it. `linger` is the
                        // usual wait of a batch that is not full.
                        self.emit_at.get_or_insert(
                            cx.now + self.instance.tuning.linger.max(Duration::from_millis(1)),
                        );
                        return Ok(false);
                    } else if reads == MAX_READS_PER_CALL {
                        break;
                    }
                }
                Read::Pending | Read::Fetching(None) => waiting += 1,
                Read::PendingUntil(time) | Read::Fetching(Some(time)) => {
                    self.wake_at = least(self.wake_at, Some(time));
                    waiting += 1;
                }
                Read::Done => self.close(waiting),
            }
        }
        // Splits whose watermarks are equal take turns.
        self.readers.rotate_left(self.readers.len().min(1));
        Ok(false)
    }

    /// Before a checkpoint, reads one element at a time from each reader that cannot pause, until
    /// all can pause or the batch is full. A reader can pause if a checkpoint can store its current
    /// position. Returns `Ready` if all can pause, `More` if the batch must be emitted first, and
    /// `Pending` if a reader is waiting.
    pub(super) fn reach_pause(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.batch_sizer.adjust(cx.now);
        self.wake_at = None;
        while let Some(position) = self
            .readers
            .iter()
            .position(|open| !open.reader.can_pause())
        {
            match self.read(position, self.batch.values.len() + 1, cx)? {
                Read::Done => self.close(position),
                Read::More if self.filled() < self.batch_sizer.size() => {}
                Read::More => return Ok(Flow::More),
                _ if self.readers[position].reader.can_pause() => {}
                Read::Pending | Read::Fetching(None) => return Ok(Flow::Pending),
                Read::PendingUntil(time) | Read::Fetching(Some(time)) => {
                    self.wake_at = Some(time);
                    return Ok(Flow::Pending);
                }
            }
        }
        Ok(Flow::Ready)
    }
}
