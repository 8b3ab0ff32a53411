//! The operator that drives one sink writer, for exactly-once or at-least-once delivery.
//!
//! The operator's output, if it has one, carries the records that the writer could not write,
//! called *rejects*.
//!
//! Output is published in three phases. The writer *stages* the output, which yields committables
//! (`receipts`): values that describe the staged output. Before the checkpoint is stored, the sink
//! *seals* the output, which makes it durable but not yet visible. After the checkpoint is stored,
//! the sink *commits* the output, which makes it visible. Without the exactly-once guarantee, an
//! *early commit* runs all three phases without waiting for a checkpoint. An `Epoch` holds the
//! committables of one checkpoint. An *attempt* is one run of the job, from a start or restore.
//! *List-state items* are the state that a writer stores in a checkpoint, such as its unfinished
//! files. A checkpoint's `Barrier` has its number (`id`), whether writers must finish their open
//! files (`closes`), and whether the job `stops` after it.

mod at_most_once;

pub(crate) use at_most_once::AtMostOnceSink;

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

/// The time for which output is collected before it is committed, if commits do not wait for
/// checkpoints.
const EARLY_COMMIT_INTERVAL: Duration = Duration::from_millis(500);

/// The rejects of the batch that is being written, which are emitted as the operator's output. The
/// value is `None` at any other time, when the operator cannot emit, and rejects then go straight
/// to the attempt's reject handler.
type PendingRejects = Arc<Mutex<Option<Vec<Reject>>>>;

fn lock(rejected: &PendingRejects) -> MutexGuard<'_, Option<Vec<Reject>>> {
    rejected.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The operator that passes batches and checkpoints to one [`Writer`].
pub(crate) struct SinkOperator<T> {
    sink: Arc<dyn Sink<T>>,
    attempt: Attempt,
    /// The writer, or `None` until the operator is opened.
    writer: Option<Box<dyn Writer<T>>>,
    /// The restored list-state items, which the writer inherits when it is opened.
    restored_items: Vec<Encoded>,
    /// Whether the operator commits its own output, without waiting for a checkpoint.
    commits_early: bool,
    /// The wall-clock time of the next early commit.
    commit_due: Option<Timestamp>,
    /// The number of the checkpoint that will cover the output being written now.
    next_checkpoint: u64,
    rejected: PendingRejects,
}

impl<T: Element> SinkOperator<T> {
    pub(crate) fn new(
        sink: Arc<dyn Sink<T>>,
        instance: &OperatorInstance,
        commits_early: bool,
    ) -> Self {
        let mut attempt = instance.attempt.clone();
        let rejected = PendingRejects::default();
        // Wrap the attempt's reject handler, to count rejects and to capture those found during a
        // write.
        if let Some(write_now) = attempt.rejects.take() {
            let rejected = Arc::clone(&rejected);
            let counters = Arc::clone(&instance.counters);
            attempt.rejects = Some(Arc::new(move |rejects| {
                counters.rejected.add(rejects.len());
                if let Some(held) = &mut *lock(&rejected) {
                    held.extend(rejects);
                    return Ok(());
                }
                write_now(rejects)
            }));
        }
        // Attempts and checkpoints share one sequence of numbers, so an attempt's first checkpoint
        // has the number after the attempt's.
        let next_checkpoint = attempt.number + 1;
        Self {
            sink,
            attempt,
            writer: None,
            restored_items: Vec::new(),
            commits_early,
            commit_due: None,
            next_checkpoint,
            rejected,
        }
    }

    /// Passes a batch to the writer.
    pub(crate) fn write(&mut self, batch: AnyBatch) -> Result<()> {
        match &mut self.writer {
            Some(writer) => writer.write(batch.typed()?),
            None => Ok(()),
        }
    }

    /// Returns whether the writer can take another batch.
    pub(crate) fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        match &mut self.writer {
            Some(writer) => writer.poll_ready(waker),
            None => Poll::Ready(Ok(())),
        }
    }

    /// Stages, seals and commits the writer's output without waiting for a checkpoint.
    fn commit_early(&mut self, barrier: Barrier, now: Timestamp) -> Result<()> {
        let mut snapshot = Snapshot::new(barrier, now);
        if let Some(writer) = &mut self.writer {
            writer.stage(&mut snapshot)?;
        }
        // If the writer has stored list-state items, it still has uncommitted output, such as an
        // open file, so another commit must follow.
        self.commit_due = (!snapshot.items.is_empty()).then(|| now + EARLY_COMMIT_INTERVAL);
        let epoch = Epoch {
            attempt: &self.attempt,
            receipts: &snapshot.receipts,
            items: &[],
            is_last: false,
        };
        self.sink.seal(&epoch)?;
        self.sink.commit(&epoch)?;
        for callback in snapshot.callbacks {
            callback()?;
        }
        Ok(())
    }
}

impl<T: Element> Operator for SinkOperator<T> {
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        // Only one instance takes over the items of all earlier writers.
        self.restored_items = if saved.owns_shared_items {
            saved.items.into()
        } else {
            Vec::new()
        };
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        let writer = self.writer.insert(self.sink.writer(&self.attempt)?);
        writer.inherit(&std::mem::take(&mut self.restored_items))
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if self.commits_early && !batch.is_empty() {
            self.commit_due
                .get_or_insert(cx.now + EARLY_COMMIT_INTERVAL);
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
        if self
            .commit_due
            .is_some_and(|commit_due| commit_due <= cx.now)
        {
            self.commit_early(
                Barrier {
                    id: self.next_checkpoint,
                    closes: false,
                    stops: false,
                },
                cx.now,
            )?;
        }
        // `Pending` applies backpressure until the writer can take another batch.
        Ok(if self.poll_ready(cx.waker)?.is_ready() {
            Flow::Ready
        } else {
            Flow::Pending
        })
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.commit_due
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.next_checkpoint = snapshot.barrier.id + 1;
        if self.commits_early {
            // Committing everything now ensures that the checkpoint refers to nothing that a later
            // early commit would remove.
            return self.commit_early(
                Barrier {
                    // The writer must finish all output that it can, such as open files.
                    closes: true,
                    ..snapshot.barrier
                },
                snapshot.now,
            );
        }
        if let Some(writer) = &mut self.writer {
            writer.stage(snapshot)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        if let Some(writer) = &mut self.writer {
            writer.finish()?;
        }
        Ok(())
    }
}
