//! The operator that reads one parallel instance's share of a source's splits, and cuts their
//! elements into batches.
//!
//! Output 0 carries the elements. Output 1, if present, carries the rejects, which are the records
//! that could not be decoded.
//!
//! A *split* is a part of the input that one reader reads. A split's *index* is its position in
//! this instance's share, and its *number* is its position among all the source's splits. To *wind
//! down* is to stop fetching input, and to read only what the readers have already fetched and
//! could not read again.
//!
//! A *drain* ends the input and finishes the job for good. A *stop* takes a last checkpoint from
//! which the job can resume. *Control messages*, such as watermarks, travel between the elements of
//! a *batch*, the group of elements that is emitted as a unit. A *stream* is a source that is not
//! `bounded`: an unbounded input, or a finite one that is read in order with a watermark (a
//! replay). A split is *idle* once it has had no input for the source's idle timeout, and then
//! stops holding the watermark back.

mod batch_sizer;
mod discovery;
mod idleness;
mod reading;
mod splits;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::checkpoint::{Barrier, Encoded, RestoredState, Snapshot};
use crate::connector::source::{Reader, Reject, Source, SourceInfo};
use crate::error::{Error, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::{OperatorStatus, SlowestSplit};
use crate::model::batch::{AnyBatch, Batch, ControlMessage};
use crate::operators::watermark_merger::WatermarkMerger;
use crate::time::Timestamp;
use batch_sizer::BatchSizer;
use discovery::SplitDiscovery;
use idleness::SplitIdleness;
use splits::{Split, SplitStatus};

/// A split that is being read.
struct OpenSplit<S: Source> {
    /// The split's index in `splits`, in `idleness` and in the watermark merger.
    index: usize,
    reader: Box<dyn Reader<S::Item, S::Split>>,
}

/// The operator for one instance of a source. Its calls to the readers are in `reading`.
pub(super) struct SourceOperator<S: Source> {
    source: Arc<S>,
    info: SourceInfo,
    /// This instance's share of the splits. A split's `rest` describes its unread part. While the
    /// split is open, `rest` is updated only at a snapshot.
    splits: Vec<Split<S::Split>>,
    /// The indexes of the splits that have yet to be opened.
    unopened: VecDeque<usize>,
    /// The open splits. A stream's splits are all open at once, unless the source is `sequential`,
    /// which means that its splits must be read one after another. A bounded input's splits are
    /// opened one at a time.
    readers: VecDeque<OpenSplit<S>>,
    /// The search for new splits, which only instance 0 runs, and only if the source can gain
    /// splits.
    discovery: Option<SplitDiscovery<S::Split>>,
    /// The merger of the splits' watermarks.
    merger: WatermarkMerger,
    /// The idleness of each split, by index.
    idleness: Vec<SplitIdleness>,
    /// The wall-clock time of the last notice that one split is idle while others are not.
    split_idle_notice_at: Timestamp,
    /// The wall-clock time of the last notice that all this instance's splits are idle.
    all_idle_notice_at: Timestamp,
    /// The batch that is being filled.
    batch: Batch<S::Item>,
    /// The size at which `batch` is full.
    batch_sizer: BatchSizer,
    /// The rejects that go with `batch`, or `None` if a bad record fails the job.
    rejects: Option<Vec<Reject>>,
    /// The wall-clock time at which the batch is emitted even if it is not full.
    emit_at: Option<Timestamp>,
    /// The earliest wall-clock time at which a waiting reader must be called again.
    wake_at: Option<Timestamp>,
    /// The status that a split gets when its reader ends. It is `Done` normally, `Drained` during a
    /// drain, and `Open` during a stop, so that the resumed job reads on.
    status_on_close: SplitStatus,
    /// Whether the readers have been told to wind down.
    is_winding_down: bool,
    /// Whether `batch` holds the control messages that announce the splits' restored progress.
    is_restored: bool,
    /// Whether a split has produced input after it had become idle.
    has_left_idleness: bool,
    /// Whether a later step needs [`ControlMessage::GreatestTime`], which reports the greatest
    /// event time read so far.
    reports_greatest_time: bool,
    instance: OperatorInstance,
}

impl<S: Source> SourceOperator<S> {
    fn new(source: Arc<S>, splits: &[Split<S::Split>], setup: &OperatorSetup<'_>) -> Self {
        let info = source.info();
        let batch_sizer = BatchSizer::new(&info, setup.instance.tuning.batch_size);
        let mut operator = Self {
            info,
            source,
            splits: Vec::new(),
            unopened: VecDeque::new(),
            readers: VecDeque::new(),
            discovery: None,
            merger: WatermarkMerger::new(0, None),
            idleness: Vec::new(),
            split_idle_notice_at: Timestamp::MIN,
            all_idle_notice_at: Timestamp::MIN,
            batch: Batch::default(),
            batch_sizer,
            rejects: (setup.outputs > 1).then(Vec::new),
            emit_at: None,
            wake_at: None,
            status_on_close: SplitStatus::Done,
            is_winding_down: false,
            is_restored: false,
            has_left_idleness: false,
            reports_greatest_time: setup.needs.greatest_time,
            instance: setup.instance.clone(),
        };
        operator.take_share(splits);
        operator
    }

    /// Takes this instance's share of `all` splits. For a stream, also adds to the batch the
    /// control messages that announce the splits' watermarks and processing times.
    fn take_share(&mut self, all: &[Split<S::Split>]) {
        self.splits = all
            .iter()
            .skip(self.instance.index)
            .step_by(self.instance.count)
            .cloned()
            .collect();
        // A source that `grows` can gain splits while it is being read.
        self.discovery =
            (self.info.grows && self.instance.index == 0).then(|| SplitDiscovery::new(all));
        self.unopened = (0..self.splits.len())
            .filter(|&index| self.splits[index].status == SplitStatus::Open)
            .collect();
        self.merger = WatermarkMerger::new(self.splits.len(), self.info.idle_timeout());
        self.idleness = vec![SplitIdleness::default(); self.splits.len()];
        if self.info.bounded {
            return;
        }
        for (index, split) in self.splits.iter().enumerate() {
            let mut control_messages = vec![
                (0, ControlMessage::Clock(split.clock)),
                (0, ControlMessage::Watermark(split.watermark)),
            ];
            self.merger
                .merge(index, &mut control_messages, Timestamp::MIN);
            if split.status != SplitStatus::Open {
                control_messages.extend(self.merger.end(index).map(|message| (0, message)));
            }
            self.batch
                .columns
                .control_messages
                .append(&mut control_messages);
        }
    }

    /// Takes on the splits that have appeared, if a search is due and the source is not winding
    /// down.
    fn discover_splits(&mut self, now: Timestamp) -> Result<()> {
        if self.status_on_close != SplitStatus::Done {
            return Ok(());
        }
        let Some(discovery) = &mut self.discovery else {
            return Ok(());
        };
        for split in discovery.discover(&*self.source, now)? {
            self.unopened.push_back(self.splits.len());
            self.splits.push(split);
            self.idleness.push(SplitIdleness::default());
            self.merger.add();
        }
        Ok(())
    }

    /// Tells the readers to wind down, and closes those that have nothing left to produce. Every
    /// split that has not ended is left with `status`.
    fn wind_down(&mut self, status: SplitStatus) -> Result<()> {
        if self.is_winding_down {
            return Ok(());
        }
        self.is_winding_down = true;
        // A stream's split may have elements queued even though it has not been opened, so it is
        // opened now.
        self.open_splits()?;
        self.status_on_close = status;
        for index in self.unopened.drain(..) {
            self.splits[index].status = status;
        }
        for position in (0..self.readers.len()).rev() {
            // `drain` returns whether the reader still has fetched input to produce.
            if !self.readers[position].reader.drain() {
                self.close(position);
            }
        }
        Ok(())
    }

    /// Returns whether the job is stopping and the source cannot be read again. The input that the
    /// readers have already fetched must then go into the last checkpoint.
    fn must_drain_for_stop(&self) -> bool {
        let attempt = &self.instance.attempt;
        // The attempt is this run of the job, and `is_durable` is whether it stores checkpoints.
        self.info.cannot_replay(attempt.is_durable) && attempt.is_stopping()
    }

    /// Returns whether every open split has read all the input that is available.
    fn is_caught_up(&self) -> bool {
        self.readers.iter().all(|open| {
            let wait = self.idleness[open.index].wait;
            wait.is_some_and(|wait| wait.is_caught_up)
        })
    }

    /// Closes the reader at `position` in `readers`, and records its split's final position.
    fn close(&mut self, position: usize) {
        if let Some(OpenSplit { index, reader }) = self.readers.remove(position) {
            self.splits[index].rest = reader.rest();
            self.splits[index].status = self.status_on_close;
        }
    }

    /// Returns the size of the batch, for comparison with the batch size. Control messages and
    /// rejects also take memory, so the size is the greatest of three numbers: the elements, the
    /// rejects, and a quarter of the control messages.
    fn filled(&self) -> usize {
        let rejects = self.rejects.as_ref().map_or(0, Vec::len);
        self.batch
            .values
            .len()
            .max(self.batch.columns.control_messages.len() / 4)
            .max(rejects)
    }

    /// Opens the splits that should be open now.
    fn open_splits(&mut self) -> Result<()> {
        let one_at_a_time = self.info.bounded || self.info.sequential;
        while (self.readers.is_empty() || !one_at_a_time)
            && let Some(index) = self.unopened.pop_front()
        {
            let reader = self.source.open(self.splits[index].rest.clone())?;
            self.readers.push_back(OpenSplit { index, reader });
        }
        Ok(())
    }

    /// Emits the batch and its rejects. If the input has `ended`, the final watermark follows them.
    fn emit_batch(&mut self, ended: bool, cx: &mut Context<'_>) {
        self.batch_sizer.record_batch(self.filled(), cx.now);
        let mut rejects = Batch {
            values: self
                .rejects
                .as_mut()
                .map(std::mem::take)
                .unwrap_or_default(),
            ..Batch::default()
        };
        if !self.batch.values.is_empty() || !rejects.values.is_empty() {
            // `Settled` tells later steps that no retraction (an element that cancels an earlier
            // one) is still waiting for its replacement.
            self.batch.push_control_message(ControlMessage::Settled);
            rejects.push_control_message(ControlMessage::Settled);
        }
        if self.reports_greatest_time {
            self.batch
                .columns
                .insert_greatest_time(crate::model::batch::greatest_time_limit(cx.now));
        }
        if ended {
            self.batch
                .push_control_message(ControlMessage::Watermark(Timestamp::MAX));
            rejects.push_control_message(ControlMessage::Watermark(Timestamp::MAX));
        }
        self.emit_at = None;
        cx.emit(0, std::mem::take(&mut self.batch));
        if self.rejects.is_some() {
            self.instance.counters.rejected.add(rejects.values.len());
            cx.emit(1, rejects);
        }
    }
}

/// Tells the runner what to do next: `Ready` if reading has finished, `Pending` to wait until a
/// reader has input, or `More` to call the operator again at once.
fn flow_after_reading(is_finished: bool, are_all_waiting: bool) -> Flow {
    if is_finished {
        Flow::Ready
    } else if are_all_waiting {
        Flow::Pending
    } else {
        Flow::More
    }
}

impl<S: Source> Operator for SourceOperator<S> {
    fn push(&mut self, _: usize, _: AnyBatch, _: &mut Context<'_>) -> Result<Flow> {
        Err(Error::failed("a source has no input"))
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        // The restored progress is emitted in a batch of its own, so that if several steps read
        // this source, all of them receive the progress before any of them receives an element.
        if self.is_restored {
            self.is_restored = false;
            self.emit_batch(false, cx);
            return Ok(Flow::More);
        }
        if cx.draining && self.status_on_close == SplitStatus::Done {
            self.wind_down(SplitStatus::Drained)?;
        } else if self.must_drain_for_stop() {
            self.wind_down(SplitStatus::Open)?;
        }
        // `fill` reads into the batch, and returns whether every reader is waiting for input.
        let waiting = self.fill(cx)?;
        if let Some(watermark) = self.merger.tick(cx.now) {
            self.batch.push_control_message(watermark);
        }
        if let Ok(mut lag) = self.instance.counters.lag.lock() {
            let known = self.readers.iter().filter_map(|open| open.reader.lag());
            match known.reduce(u64::saturating_add) {
                Some(total) => *lag = Some(total),
                // The lag is the amount of input that waits to be read. If no reader reports a lag
                // any more, an earlier lag drops to zero.
                None if lag.is_some() => *lag = Some(0),
                None => {}
            }
        }
        let ended = self.readers.is_empty()
            && self.unopened.is_empty()
            && self.status_on_close != SplitStatus::Open;
        // A blank batch has neither elements nor control messages. `linger` is how long a batch
        // that is not full waits for more input.
        if self.filled() > 0 || !self.batch.is_blank() {
            self.emit_at
                .get_or_insert(cx.now + self.instance.tuning.linger);
        }
        if ended
            || self.filled() >= self.batch_sizer.size()
            || self.emit_at.is_some_and(|at| cx.now >= at)
        {
            self.emit_batch(ended, cx);
        }
        // A source can be set to stop the job once it has read all available input. `has_read_all`
        // tells the runner that this instance has reached that point, or its end.
        if ended || (self.info.stops_when_caught_up && waiting && self.is_caught_up()) {
            self.instance.counters.has_read_all.store(true, SeqCst);
        }
        Ok(flow_after_reading(ended, waiting))
    }

    fn deadline(&self) -> Option<Timestamp> {
        // When one split has input again after all were silent, the idle splits hold the watermark
        // back for a grace period. The merger must be called to end that period.
        let grace = if self.readers.is_empty() {
            None
        } else {
            self.merger.deadline()
        };
        [self.emit_at, self.wake_at, grace]
            .into_iter()
            .flatten()
            .min()
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        if self.info.bounded {
            return;
        }
        status.has_left_idleness = self.has_left_idleness;
        let watermark = |open: &OpenSplit<S>| self.merger.watermark_of(open.index);
        let slowest = self
            .readers
            .iter()
            .min_by_key(|open| (self.idleness[open.index].is_idle, watermark(open)));
        status.slowest_split = slowest.map(|open| {
            let idleness = &self.idleness[open.index];
            let number = self.splits[open.index].number;
            let name = match self.source.summary(&open.reader.rest()) {
                Some(summary) => format!("split {number} ({summary})"),
                None => format!("split {number}"),
            };
            SlowestSplit {
                name,
                watermark: watermark(open),
                silent_since: idleness.wait.map(|wait| wait.since),
                is_caught_up: idleness.wait.is_some_and(|wait| wait.is_caught_up),
                is_idle: idleness.is_idle,
            }
        });
        // `lead` is the watermark of the split that is furthest ahead.
        status.lead = self.readers.iter().map(watermark).max();
        // An idle instance does not hold later steps back if there are other instances.
        let is_left_out = self.merger.is_idle() && self.instance.count > 1;
        status.watermark = if is_left_out {
            None
        } else {
            Some(self.merger.watermark())
        };
    }

    fn flush(&mut self, barrier: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        // Usually the readers only need to reach positions that a checkpoint can store, which
        // `reach_pause` ensures. `closes` is set on the barrier of a stop or a savepoint.
        if !(self.must_drain_for_stop() && barrier.closes) {
            let flow = self.reach_pause(cx)?;
            self.emit_batch(false, cx);
            return Ok(flow);
        }
        // Input that the readers have already fetched would be lost, so it goes into the
        // checkpoint.
        self.wind_down(SplitStatus::Open)?;
        let waiting = self.fill(cx)?;
        self.emit_batch(false, cx);
        Ok(flow_after_reading(self.readers.is_empty(), waiting))
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        for open in &self.readers {
            self.splits[open.index].rest = open.reader.rest();
        }
        // If the job stores its checkpoints, each split is stored with its progress. A restore
        // gives every instance the splits of all instances.
        if self.instance.attempt.is_durable {
            for (index, split) in self.splits.iter_mut().enumerate() {
                split.clock = self.merger.clock_of(index).unwrap_or(split.clock);
                split.watermark = if split.status == SplitStatus::Open {
                    self.merger.watermark_of(index)
                } else {
                    Timestamp::MAX
                };
                split.summary = self.source.summary(&split.rest);
                snapshot.keep(split)?;
            }
        }
        snapshot.watermark = self.splits.iter().map(|split| split.watermark).min();
        let source = Arc::clone(&self.source);
        let rests: Vec<_> = self.splits.iter().map(|split| split.rest.clone()).collect();
        // Once the checkpoint is durable, the source may acknowledge the input that it covers.
        snapshot.then(move || source.acknowledge(&rests));
        Ok(())
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.take_share(&Encoded::decode_all(saved.items)?);
        self.is_restored = true;
        Ok(())
    }
}
