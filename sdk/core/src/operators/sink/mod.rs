//! The operator that drives one writer, for exactly once or at least once.
//!
//! Its output, if it has one, carries the records that the writer rejects.

mod deferred;

pub(crate) use deferred::AtMostOnceSink;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::checkpoint::{Attempt, Barrier, Encoded, RestoredState, Snapshot};
use crate::connector::sink::{Epoch, Sink, Writer};
use crate::connector::source::Reject;
use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::model::batch::{AnyBatch, Batch};
use crate::time::Timestamp;

/// How long output that does not wait for a checkpoint is gathered before it is committed.
const EARLY_COMMIT: Duration = Duration::from_millis(500);

/// The rejects of the batch that is being written, which leave as ordinary output. It is `None` at any other time, when no
/// output can leave, and rejects are written at once.
type Rejected = Arc<Mutex<Option<Vec<Reject>>>>;

fn lock(rejected: &Rejected) -> MutexGuard<'_, Option<Vec<Reject>>> {
    rejected.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct SinkOperator<T> {
    sink: Arc<dyn Sink<T>>,
    attempt: Attempt,
    /// `None` until it is opened.
    writer: Option<Box<dyn Writer<T>>>,
    inheritance: Vec<Encoded>,
    /// Whether it commits its own output, without waiting for a checkpoint.
    commits_early: bool,
    /// When it next does.
    due: Option<Timestamp>,
    /// The checkpoint that will cover what is written now.
    next: u64,
    rejected: Rejected,
}

impl<T: Element> SinkOperator<T> {
    pub(crate) fn new(
        sink: Arc<dyn Sink<T>>,
        instance: &OperatorInstance,
        commits_early: bool,
    ) -> Self {
        let (mut attempt, rejected) = (instance.attempt.clone(), Rejected::default());
        if let Some(write_now) = attempt.rejects.take() {
            let (rejected, counters) = (Arc::clone(&rejected), Arc::clone(&instance.counters));
            attempt.rejects = Some(Arc::new(move |rejects| {
                counters.rejected.add(rejects.len());
                if let Some(held) = &mut *lock(&rejected) {
                    held.extend(rejects);
                    return Ok(());
                }
                write_now(rejects)
            }));
        }
        let next = attempt.number + 1;
        Self {
            sink,
            attempt,
            writer: None,
            inheritance: Vec::new(),
            commits_early,
            due: None,
            next,
            rejected,
        }
    }

    pub(crate) fn write(&mut self, batch: AnyBatch) -> Result<()> {
        self.writer
            .as_mut()
            .map_or(Ok(()), |writer| writer.write(batch.typed()?))
    }

    pub(crate) fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.writer
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |writer| writer.poll_ready(waker))
    }

    fn commit_early(&mut self, barrier: Barrier, now: Timestamp) -> Result<()> {
        let mut snapshot = Snapshot::new(barrier, now);
        self.writer
            .iter_mut()
            .try_for_each(|writer| writer.stage(&mut snapshot))?;
        self.due = (!snapshot.items.is_empty()).then(|| now + EARLY_COMMIT);
        let epoch = Epoch {
            attempt: &self.attempt,
            receipts: &snapshot.receipts,
            items: &[],
            is_last: false,
        };
        self.sink.seal(&epoch)?;
        self.sink.commit(&epoch)?;
        snapshot
            .callbacks
            .into_iter()
            .try_for_each(|callback| callback())
    }
}

impl<T: Element> Operator for SinkOperator<T> {
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.inheritance = if saved.owns_shared_items {
            saved.items.into()
        } else {
            Vec::new()
        };
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        self.writer
            .insert(self.sink.writer(&self.attempt)?)
            .inherit(&std::mem::take(&mut self.inheritance))
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if self.commits_early && !batch.is_empty() {
            self.due.get_or_insert(cx.now + EARLY_COMMIT);
        }
        *lock(&self.rejected) = Some(Vec::new());
        self.write(batch)?;
        let values = lock(&self.rejected).take().unwrap_or_default();
        cx.emit(
            0,
            Batch {
                values,
                ..Batch::default()
            },
        );
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        if self.due.is_some_and(|due| due <= cx.now) {
            self.commit_early(
                Barrier {
                    id: self.next,
                    closes: false,
                    stops: false,
                },
                cx.now,
            )?;
        }
        Ok(if self.poll_ready(cx.waker)?.is_ready() {
            Flow::Ready
        } else {
            Flow::Pending
        })
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.due
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.next = snapshot.barrier.id + 1;
        if self.commits_early {
            // The checkpoint can then hold nothing that a later early commit would take away.
            return self.commit_early(
                Barrier {
                    closes: true,
                    ..snapshot.barrier
                },
                snapshot.now,
            );
        }
        self.writer
            .iter_mut()
            .try_for_each(|writer| writer.stage(snapshot))
    }

    fn finish(&mut self) -> Result<()> {
        self.writer
            .iter_mut()
            .try_for_each(|writer| writer.finish())
    }
}
