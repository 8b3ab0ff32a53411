//! The operator that reads some of a source's splits and cuts their elements into batches.
//!
//! Output 0 carries the elements and output 1, if there is one, the rejects.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{AnySource, Chunk, Read, Reader, Reject, Source, SourceInfo, SplitRequest};
use crate::batch::{AnyBatch, Batch, Mark};
use crate::error::{Error, Result};
use crate::frontier::Frontier;
use crate::graph::{Body, Factory};
use crate::operator::{Context, Flow, Instance, Operator};
use crate::time::Timestamp;
use crate::transforms::reshuffle;

impl<S: Source> AnySource for S {
    fn divide(self: Arc<Self>, parallelism: usize, ordered: bool) -> Result<(usize, Factory)> {
        let ordered = (ordered && self.info().bounded) || self.info().sequential;
        let splits = self.splits(SplitRequest { parallelism, ordered })?;
        let instances = if ordered { 1 } else { splits.len().clamp(1, parallelism) };
        let factory: Factory = Arc::new(move |setup| {
            let Instance { index, count, .. } = setup.instance;
            let own: VecDeque<_> = splits.iter().skip(index).step_by(count).cloned().collect();
            Ok(Box::new(Reading {
                source: Arc::clone(&self),
                info: self.info(),
                frontier: Frontier::new(own.len()),
                unopened: own,
                readers: VecDeque::new(),
                batch: Batch::default(),
                rejects: (setup.outputs > 1).then(Vec::new),
                cut_at: None,
                wake_at: None,
                draining: false,
                instance: setup.instance.clone(),
            }))
        });
        Ok((instances, factory))
    }

    fn reshuffle(&self) -> Body {
        reshuffle::body::<S::Item>()
    }
}

/// A reader, with the number of its split in the frontier.
type Open<T> = (usize, Box<dyn Reader<T>>);

struct Reading<S: Source> {
    source: Arc<S>,
    info: SourceInfo,
    unopened: VecDeque<S::Split>,
    /// A stream's splits are all open; a bounded input's one at a time.
    readers: VecDeque<Open<S::Item>>,
    frontier: Frontier,
    batch: Batch<S::Item>,
    rejects: Option<Vec<Reject>>,
    /// When the batch leaves even if it is not full.
    cut_at: Option<Timestamp>,
    /// When a waiting reader wants to be asked again.
    wake_at: Option<Timestamp>,
    draining: bool,
    instance: Instance,
}

impl<S: Source> Reading<S> {
    /// How full the batch is. Marks and rejects take memory too.
    fn filled(&self) -> usize {
        let rejects = self.rejects.as_ref().map_or(0, Vec::len);
        self.batch.values.len().max(self.batch.columns.marks.len() / 4).max(rejects)
    }

    fn open_due(&mut self) -> Result<()> {
        let one_at_a_time = self.info.bounded || self.info.sequential;
        while (self.readers.is_empty() || !one_at_a_time)
            && let Some(split) = self.unopened.pop_front()
        {
            self.readers.push_back((self.unopened.len(), self.source.open(split)?));
        }
        Ok(())
    }

    /// Asks the reader at `position` once.
    fn read(&mut self, position: usize, cx: &Context<'_>) -> Result<Read> {
        let (split, reader) = &mut self.readers[position];
        let known = self.batch.columns.marks.len();
        let limit = self.instance.tuning.batch_size;
        let read = reader.read(&mut Chunk {
            batch: &mut self.batch,
            rejects: self.rejects.as_mut(),
            limit,
            waker: cx.waker,
            now: cx.now,
        })?;
        if self.batch.columns.times.len() != if self.info.timed { self.batch.values.len() } else { 0 } {
            return Err(Error::failed(
                "the source's elements do not agree with its `SourceInfo` about having event times",
            )
            .help("use `push_at` for every element if `timed` is set, and `push` otherwise"));
        }

        let mut marks = self.batch.columns.marks.split_off(known);
        if self.info.bounded {
            marks.retain(|(_, mark)| matches!(mark, Mark::Step(_)));
        } else {
            self.frontier.merge(*split, &mut marks);
            if read == Read::Done {
                marks.extend(self.frontier.end(*split).map(|mark| (self.batch.values.len(), mark)));
            }
        }
        self.batch.columns.marks.append(&mut marks);
        Ok(read)
    }

    /// Reads until the batch is full or nothing is at hand. Returns whether every reader is waiting.
    fn fill(&mut self, cx: &Context<'_>) -> Result<bool> {
        self.wake_at = None;
        // The split that is furthest behind goes first, so that state downstream stays small.
        self.readers.make_contiguous().sort_by_key(|&(split, _)| self.frontier.watermark_of(split));
        let mut waiting = 0;
        while self.filled() < self.instance.tuning.batch_size {
            self.open_due()?;
            if waiting == self.readers.len() {
                return Ok(true);
            }
            let filled = self.filled();
            match self.read(waiting, cx)? {
                Read::More if self.filled() == filled => break,
                Read::More => {}
                Read::Pending => waiting += 1,
                Read::PendingUntil(time) => {
                    self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
                    waiting += 1;
                }
                Read::Done => drop(self.readers.remove(waiting)),
            }
        }
        // Splits whose watermarks are equal take turns.
        self.readers.rotate_left(self.readers.len().min(1));
        Ok(false)
    }

    fn cut(&mut self, ended: bool, cx: &mut Context<'_>) {
        let mut rejects = Batch {
            values: self.rejects.as_mut().map(std::mem::take).unwrap_or_default(),
            ..Batch::default()
        };
        if !self.batch.values.is_empty() || !rejects.values.is_empty() {
            self.batch.mark(Mark::Settled);
            rejects.mark(Mark::Settled);
        }
        if ended {
            self.batch.mark(Mark::Watermark(Timestamp::MAX));
            rejects.mark(Mark::Watermark(Timestamp::MAX));
        }
        self.cut_at = None;
        cx.emit(0, std::mem::take(&mut self.batch));
        if self.rejects.is_some() {
            self.instance.counters.rejected.add(rejects.values.len());
            cx.emit(1, rejects);
        }
    }
}

impl<S: Source> Operator for Reading<S> {
    fn push(&mut self, _: usize, _: AnyBatch, _: &mut Context<'_>) -> Result<Flow> {
        Err(Error::failed("a source has no input"))
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        if cx.draining && !std::mem::replace(&mut self.draining, true) {
            // A stream that has not been opened may have queued items all the same.
            self.open_due()?;
            self.unopened.clear();
            self.readers.retain_mut(|(_, reader)| reader.drain());
        }
        let waiting = self.fill(cx)?;
        let ended = self.readers.is_empty() && self.unopened.is_empty();
        if self.filled() > 0 || !self.batch.is_blank() {
            self.cut_at.get_or_insert(cx.now + self.instance.tuning.linger);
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
        self.cut_at.into_iter().chain(self.wake_at).min()
    }
}
