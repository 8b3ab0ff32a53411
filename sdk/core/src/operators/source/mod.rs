//! The operator that reads some of a source's splits and cuts their elements into batches.
//!
//! Output 0 carries the elements and output 1, if there is one, the rejects.

mod growth;
mod quiet;
mod splits;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::{Barrier, Encoded, RestoredState, Snapshot};
use crate::connector::source::{Chunk, Position, Read, Reader, Reject, Source, SourceInfo};
use crate::error::{Error, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::{OperatorStatus, SlowestSplit};
use crate::model::batch::{AnyBatch, Batch, ControlMessage};
use crate::operators::watermark_merger::WatermarkMerger;
use crate::time::Timestamp;
use growth::Growth;
use quiet::Quiet;
use splits::{Split, Status};

/// How often the readers are called in one turn, which a barrier has to wait for.
const MOST_READS: usize = 16;

/// The least time between two notices of one sort.
const EXPLANATIONS: Duration = Duration::from_secs(60);

/// A reader, with the position of its split in `splits` and in the frontier.
type Open<S> = (
    usize,
    Box<dyn Reader<<S as Source>::Item, <S as Source>::Split>>,
);

pub(super) struct SourceOperator<S: Source> {
    source: Arc<S>,
    info: SourceInfo,
    /// This instance's share. Those that have a reader are brought up to date for each snapshot.
    splits: Vec<Split<S::Split>>,
    unopened: VecDeque<usize>,
    /// A stream's splits are all open; a bounded input's one at a time.
    readers: VecDeque<Open<S>>,
    /// Present in the one instance that takes new splits.
    growth: Option<Growth<S::Split>>,
    merger: WatermarkMerger,
    /// By split.
    quiet: Vec<Quiet>,
    /// When it last said why the watermark does what it does.
    explained: [Timestamp; 2],
    batch: Batch<S::Item>,
    rejects: Option<Vec<Reject>>,
    /// When the batch leaves even if it is not full.
    cut_at: Option<Timestamp>,
    /// When a waiting reader wants to be asked again.
    wake_at: Option<Timestamp>,
    /// What becomes of a split whose reader ends: anything but `Done` once the readers are winding down.
    ending: Status,
    /// Whether the readers have been told to wind down.
    is_winding_down: bool,
    /// Whether `batch` holds the marks that say where a restore has left the splits.
    is_restored: bool,
    /// Whether a split has given input after it had fallen idle.
    has_left_idleness: bool,
    marks_greatest_time: bool,
    instance: OperatorInstance,
}

impl<S: Source> SourceOperator<S> {
    fn new(source: Arc<S>, splits: &[Split<S::Split>], setup: &OperatorSetup<'_>) -> Self {
        let mut reading = Self {
            info: source.info(),
            source,
            splits: Vec::new(),
            unopened: VecDeque::new(),
            readers: VecDeque::new(),
            growth: None,
            merger: WatermarkMerger::new(0, None),
            quiet: Vec::new(),
            explained: [Timestamp::MIN; 2],
            batch: Batch::default(),
            rejects: (setup.outputs > 1).then(Vec::new),
            cut_at: None,
            wake_at: None,
            ending: Status::Done,
            is_winding_down: false,
            is_restored: false,
            has_left_idleness: false,
            marks_greatest_time: setup.needs.greatest_time,
            instance: setup.instance.clone(),
        };
        reading.take_share(splits);
        reading
    }

    /// Takes this instance's splits, and marks how far they have come.
    fn take_share(&mut self, all: &[Split<S::Split>]) {
        self.splits = all
            .iter()
            .skip(self.instance.index)
            .step_by(self.instance.count)
            .cloned()
            .collect();
        self.growth = (self.info.grows && self.instance.index == 0).then(|| Growth::new(all));
        self.unopened = (0..self.splits.len())
            .filter(|&own| self.splits[own].status == Status::Open)
            .collect();
        self.merger = WatermarkMerger::new(self.splits.len(), self.info.idle_timeout());
        self.quiet = vec![Quiet::default(); self.splits.len()];
        for (own, split) in self
            .splits
            .iter()
            .enumerate()
            .filter(|_| !self.info.bounded)
        {
            let mut control_messages = vec![
                (0, ControlMessage::Clock(split.clock)),
                (0, ControlMessage::Watermark(split.watermark)),
            ];
            self.merger
                .merge(own, &mut control_messages, Timestamp::MIN);
            if split.status != Status::Open {
                control_messages.extend(self.merger.end(own).map(|mark| (0, mark)));
            }
            self.batch
                .columns
                .control_messages
                .append(&mut control_messages);
        }
    }

    /// Takes the splits that have appeared, if it is time to look or one of its own has ended.
    fn grow(
        &mut self,
        ended: Option<Position<S::Split>>,
        own: usize,
        now: Timestamp,
    ) -> Result<()> {
        let Some(growth) = self.growth.as_mut().filter(|_| self.ending == Status::Done) else {
            return Ok(());
        };
        for split in growth.look(
            &*self.source,
            ended.map(|ended| (self.splits[own].number, ended)),
            now,
        )? {
            self.unopened.push_back(self.splits.len());
            self.splits.push(split);
            self.quiet.push(Quiet::default());
            self.merger.add();
        }
        Ok(())
    }

    /// Lets the readers give only what could not be read again, and then leaves every split with this status.
    fn wind_down(&mut self, status: Status) -> Result<()> {
        if std::mem::replace(&mut self.is_winding_down, true) {
            return Ok(());
        }
        // A stream that has not been opened may have queued items all the same.
        self.open_due()?;
        self.ending = status;
        self.unopened
            .drain(..)
            .for_each(|own| self.splits[own].status = status);
        for position in (0..self.readers.len()).rev() {
            if !self.readers[position].1.drain() {
                self.close(position);
            }
        }
        Ok(())
    }

    /// Whether the job is stopping, and what the readers have fetched ahead must go into its last checkpoint.
    fn reads_on_for_stop(&self) -> bool {
        let attempt = &self.instance.attempt;
        self.info.forgets(attempt.is_durable) && attempt.is_stopping()
    }

    fn close(&mut self, position: usize) {
        if let Some((own, reader)) = self.readers.remove(position) {
            (self.splits[own].rest, self.splits[own].status) = (reader.rest(), self.ending);
        }
    }

    /// How full the batch is. Marks and rejects take memory too.
    fn filled(&self) -> usize {
        let rejects = self.rejects.as_ref().map_or(0, Vec::len);
        self.batch
            .values
            .len()
            .max(self.batch.columns.control_messages.len() / 4)
            .max(rejects)
    }

    fn open_due(&mut self) -> Result<()> {
        let one_at_a_time = self.info.bounded || self.info.sequential;
        while (self.readers.is_empty() || !one_at_a_time)
            && let Some(own) = self.unopened.pop_front()
        {
            self.readers
                .push_back((own, self.source.open(self.splits[own].rest.clone())?));
        }
        Ok(())
    }

    /// Asks the reader at `position` once, to fill the batch up to `limit`.
    fn read(&mut self, position: usize, limit: usize, cx: &mut Context<'_>) -> Result<Read> {
        let (split, reader) = &mut self.readers[position];
        let split = *split;
        let (first, known) = (
            self.batch.values.len(),
            self.batch.columns.control_messages.len(),
        );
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
        // A program may close its sender just after it has asked for a stop, which must not finish the job for good.
        let is_stop = read == Read::Done && self.reads_on_for_stop();
        if self.batch.columns.times.len()
            != if self.info.timed {
                self.batch.values.len()
            } else {
                0
            }
        {
            return Err(Error::failed(
                "the source's elements do not agree with its `SourceInfo` about having event times",
            )
            .help("use `push_at` for every element if `timed` is set, and `push` otherwise"));
        }

        let mut control_messages = self.batch.columns.control_messages.split_off(known);
        if self.info.bounded {
            control_messages.retain(|(_, mark)| matches!(mark, ControlMessage::Step(_)));
        } else {
            let is_waiting = matches!(read, Read::Pending | Read::PendingUntil(_));
            let has_given = self.batch.values.len() > first || !control_messages.is_empty();
            self.quiet[split].note(has_given, read, cx.now);
            if let Some(stirred) = (has_given || !is_waiting)
                .then(|| self.quiet[split].stir(cx.now))
                .flatten()
            {
                control_messages.insert(0, (first, stirred));
                self.has_left_idleness = true;
            }
            self.merger.merge(split, &mut control_messages, cx.now);
            if is_waiting {
                control_messages.append(&mut self.wait(split, cx));
            }
            if is_stop {
                self.ending = Status::Open;
            }
            if read == Read::Done && self.ending != Status::Open {
                self.grow(
                    Some(Position {
                        rest: self.readers[position].1.rest(),
                        is_done: true,
                    }),
                    split,
                    cx.now,
                )?;
                control_messages.extend(
                    self.merger
                        .end(split)
                        .map(|mark| (self.batch.values.len(), mark)),
                );
            }
        }
        self.batch
            .columns
            .control_messages
            .append(&mut control_messages);
        Ok(read)
    }

    /// The marks that follow from a split's having nothing to give.
    fn wait(&mut self, split: usize, cx: &mut Context<'_>) -> Vec<(usize, ControlMessage)> {
        let mut control_messages = Vec::new();
        let again = self.quiet[split].wait(
            &self.info,
            self.merger.watermark_of(split),
            cx.now,
            &mut control_messages,
        );
        self.wake_at = self.wake_at.into_iter().chain(again).min();
        let falls_idle = control_messages.contains(&ControlMessage::Idle(true));
        let mut control_messages = Vec::from_iter(
            control_messages
                .into_iter()
                .map(|mark| (self.batch.values.len(), mark)),
        );
        self.merger.merge(split, &mut control_messages, cx.now);

        let (is_last, silence) = (
            self.merger.is_idle(),
            self.info.idle_after.unwrap_or_default(),
        );
        if falls_idle && self.explained[usize::from(is_last)] + EXPLANATIONS <= cx.now {
            self.explained[usize::from(is_last)] = cx.now;
            let (number, silence, watermark) = (
                self.splits[split].number,
                humantime::format_duration(silence),
                self.merger.watermark(),
            );
            cx.notices.push(match is_last {
                false => format!("split {number} has been silent for {silence}, so the watermark goes on without it as others have input"),
                true if self.instance.count > 1 => format!("split {number} and any others of its worker have been silent for {silence}, so the watermark waits for input, or goes on with the splits that have some"),
                true => format!("its input has been silent for {silence}, so its watermark waits at {watermark} for more; a step that has another input goes on with that"),
            });
        }
        control_messages
    }

    /// Reads until the batch is full or nothing is at hand. Returns whether every reader is waiting.
    fn fill(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        self.grow(None, 0, cx.now)?;
        self.wake_at = self
            .growth
            .as_ref()
            .filter(|_| self.ending == Status::Done)
            .map(Growth::due);
        // The split that is furthest behind goes first, so that state downstream stays small.
        self.readers
            .make_contiguous()
            .sort_by_key(|&(split, _)| self.merger.watermark_of(split));
        let (mut waiting, mut reads) = (0, 0);
        while self.filled() < self.instance.tuning.batch_size {
            self.open_due()?;
            if waiting == self.readers.len() {
                return Ok(true);
            }
            let filled = self.filled();
            match self.read(waiting, self.instance.tuning.batch_size, cx)? {
                Read::More if self.filled() == filled => break,
                Read::More => {
                    reads += 1;
                    if reads == MOST_READS && !self.instance.tuning.checked {
                        // The batch stays open a little longer, so that a reader of single elements still fills it.
                        self.cut_at.get_or_insert(
                            cx.now + self.instance.tuning.linger.max(Duration::from_millis(1)),
                        );
                        return Ok(false);
                    } else if reads == MOST_READS {
                        break;
                    }
                }
                Read::Pending | Read::Fetching(None) => waiting += 1,
                Read::PendingUntil(time) | Read::Fetching(Some(time)) => {
                    self.wake_at = self.wake_at.into_iter().chain([time]).min();
                    waiting += 1;
                }
                Read::Done => self.close(waiting),
            }
        }
        // Splits whose watermarks are equal take turns.
        self.readers.rotate_left(self.readers.len().min(1));
        Ok(false)
    }

    /// Reads element by element from those that cannot pause, until they can or the batch is full.
    fn reach_pause(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.wake_at = None;
        while let Some(position) = self
            .readers
            .iter()
            .position(|(_, reader)| !reader.can_pause())
        {
            match self.read(position, self.batch.values.len() + 1, cx)? {
                Read::Done => self.close(position),
                Read::More if self.filled() < self.instance.tuning.batch_size => {}
                Read::More => return Ok(Flow::More),
                _ if self.readers[position].1.can_pause() => {}
                Read::Pending | Read::Fetching(None) => return Ok(Flow::Pending),
                Read::PendingUntil(time) | Read::Fetching(Some(time)) => {
                    self.wake_at = Some(time);
                    return Ok(Flow::Pending);
                }
            }
        }
        Ok(Flow::Ready)
    }

    fn cut(&mut self, ended: bool, cx: &mut Context<'_>) {
        let mut rejects = Batch {
            values: self
                .rejects
                .as_mut()
                .map(std::mem::take)
                .unwrap_or_default(),
            ..Batch::default()
        };
        if !self.batch.values.is_empty() || !rejects.values.is_empty() {
            self.batch.push_control_message(ControlMessage::Settled);
            rejects.push_control_message(ControlMessage::Settled);
        }
        if self.marks_greatest_time {
            self.batch
                .columns
                .mark_greatest_time(crate::model::batch::greatest_time_limit(cx.now));
        }
        if ended {
            self.batch
                .push_control_message(ControlMessage::Watermark(Timestamp::MAX));
            rejects.push_control_message(ControlMessage::Watermark(Timestamp::MAX));
        }
        self.cut_at = None;
        cx.emit(0, std::mem::take(&mut self.batch));
        if self.rejects.is_some() {
            self.instance.counters.rejected.add(rejects.values.len());
            cx.emit(1, rejects);
        }
    }
}

impl<S: Source> Operator for SourceOperator<S> {
    fn push(&mut self, _: usize, _: AnyBatch, _: &mut Context<'_>) -> Result<Flow> {
        Err(Error::failed("a source has no input"))
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        // These marks leave in a batch of their own, so that every branch of a fork has them before any element.
        if std::mem::take(&mut self.is_restored) {
            self.cut(false, cx);
            return Ok(Flow::More);
        }
        if cx.draining && self.ending == Status::Done {
            self.wind_down(Status::Drained)?;
        } else if self.reads_on_for_stop() {
            self.wind_down(Status::Open)?;
        }
        let waiting = self.fill(cx)?;
        if let Some(watermark) = self.merger.tick(cx.now) {
            self.batch.push_control_message(watermark);
        }
        if let Ok(mut lag) = self.instance.counters.lag.lock() {
            let known = self.readers.iter().filter_map(|(_, reader)| reader.lag());
            *lag = known.reduce(u64::saturating_add).or(lag.and(Some(0)));
        }
        let ended =
            self.readers.is_empty() && self.unopened.is_empty() && self.ending != Status::Open;
        if self.filled() > 0 || !self.batch.is_blank() {
            self.cut_at
                .get_or_insert(cx.now + self.instance.tuning.linger);
        }
        if ended
            || self.filled() >= self.instance.tuning.batch_size
            || self.cut_at.is_some_and(|at| cx.now >= at)
        {
            self.cut(ended, cx);
        }
        Ok(match (ended, waiting) {
            (true, _) => Flow::Ready,
            (false, true) => Flow::Pending,
            (false, false) => Flow::More,
        })
    }

    fn deadline(&self) -> Option<Timestamp> {
        let grace = if self.readers.is_empty() {
            None
        } else {
            self.merger.deadline()
        };
        [self.cut_at, self.wake_at, grace]
            .into_iter()
            .flatten()
            .min()
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        if self.info.bounded {
            return;
        }
        status.has_left_idleness = self.has_left_idleness;
        let watermark = |own: &usize| self.merger.watermark_of(*own);
        let slowest = self
            .readers
            .iter()
            .min_by_key(|(own, _)| (self.quiet[*own].is_idle, watermark(own)));
        status.slowest_split = slowest.map(|(own, reader)| {
            let (quiet, summary) = (&self.quiet[*own], self.source.summary(&reader.rest()));
            SlowestSplit {
                name: format!(
                    "split {}{}",
                    self.splits[*own].number,
                    summary.map_or(String::new(), |summary| format!(" ({summary})"))
                ),
                watermark: watermark(own),
                silent_since: quiet.lull.map(|(since, _)| since),
                is_caught_up: quiet.lull.is_some_and(|(_, is_caught_up)| is_caught_up),
                is_idle: quiet.is_idle,
            }
        });
        (status.lead, status.watermark) = (
            self.readers.iter().map(|(own, _)| watermark(own)).max(),
            Some(self.merger.watermark()),
        );
        // An idle worker holds no later step back.
        status
            .watermark
            .take_if(|_| self.merger.is_idle() && self.instance.count > 1);
    }

    fn flush(&mut self, barrier: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        if !(self.reads_on_for_stop() && barrier.closes) {
            let flow = self.reach_pause(cx)?;
            self.cut(false, cx);
            return Ok(flow);
        }
        // What has been fetched ahead would be lost, so it goes into the checkpoint.
        self.wind_down(Status::Open)?;
        let waiting = self.fill(cx)?;
        self.cut(false, cx);
        Ok(match (self.readers.is_empty(), waiting) {
            (true, _) => Flow::Ready,
            (false, true) => Flow::Pending,
            (false, false) => Flow::More,
        })
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.readers
            .iter()
            .for_each(|(own, reader)| self.splits[*own].rest = reader.rest());
        for (own, split) in self
            .splits
            .iter_mut()
            .enumerate()
            .filter(|_| self.instance.attempt.is_durable)
        {
            split.clock = self.merger.clock_of(own).unwrap_or(split.clock);
            split.watermark = if split.status == Status::Open {
                self.merger.watermark_of(own)
            } else {
                Timestamp::MAX
            };
            split.summary = self.source.summary(&split.rest);
            snapshot.keep(split)?;
        }
        snapshot.watermark = self.splits.iter().map(|split| split.watermark).min();
        let (source, rests) = (
            Arc::clone(&self.source),
            Vec::from_iter(self.splits.iter().map(|split| split.rest.clone())),
        );
        snapshot.then(move || source.acknowledge(&rests));
        Ok(())
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.take_share(&Encoded::decode_all(saved.items)?);
        self.is_restored = true;
        Ok(())
    }
}
