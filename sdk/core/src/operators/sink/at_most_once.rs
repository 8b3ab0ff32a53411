//! At-most-once delivery for any sink: batches of elements wait in memory, and are written only
//! once a checkpoint taken after them is durable.
//!
//! A restore never computes those batches again, so they cannot be repeated. A crash before they
//! are written loses them.
//!
//! A *commit callback* is a function that runs once a checkpoint is durable.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::executor::block_on;
use futures::task::AtomicWaker;

use super::SinkOperator;
use crate::checkpoint::{RestoredState, Snapshot};
use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator};
use crate::model::batch::AnyBatch;

/// While an earlier checkpoint's batches are still unwritten, the operator holds at most this many
/// times the job's batch size in elements before it applies backpressure.
const MAX_HELD_BATCHES: usize = 64;

/// An operator that holds batches, and passes them to a [`SinkOperator`] in a checkpoint's commit
/// callback.
pub(crate) struct AtMostOnceSink<T> {
    shared: Arc<Shared<T>>,
    /// The batches received since the last checkpoint.
    held: Vec<AnyBatch>,
    /// The number of elements in `held`, plus one for each batch so that empty batches count too.
    size: usize,
    /// The `size` beyond which the operator applies backpressure.
    limit: usize,
    /// Whether the input has ended.
    is_finished: bool,
    /// Whether the job runs on a cluster.
    is_remote: bool,
}

/// The state that the operator shares with its commit callbacks.
struct Shared<T> {
    operator: Mutex<SinkOperator<T>>,
    /// The number of checkpoints whose batches are still unwritten.
    unwritten_checkpoints: AtomicUsize,
    /// The waker that ends the backpressure when a checkpoint's batches have been written.
    waker: AtomicWaker,
}

impl<T> Shared<T> {
    fn operator(&self) -> MutexGuard<'_, SinkOperator<T>> {
        self.operator.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> AtMostOnceSink<T> {
    /// Wraps `operator`, which must have been built to commit its output as soon as its `snapshot`
    /// is called, instead of staging the output until a checkpoint is durable.
    pub(crate) fn new(operator: SinkOperator<T>, batch_size: usize, is_remote: bool) -> Self {
        let shared = Shared {
            operator: Mutex::new(operator),
            unwritten_checkpoints: AtomicUsize::new(0),
            waker: AtomicWaker::new(),
        };
        Self {
            shared: Arc::new(shared),
            held: Vec::new(),
            size: 0,
            limit: MAX_HELD_BATCHES * batch_size,
            is_finished: false,
            is_remote,
        }
    }
}

impl<T: Element> Operator for AtMostOnceSink<T> {
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.shared.operator().restore(saved)
    }

    fn open(&mut self) -> Result<()> {
        self.shared.operator().open()
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.size += batch.len() + 1;
        self.held.push(batch);
        self.resume(cx)
    }

    /// Applies backpressure only while an earlier checkpoint's batches are unwritten. Waiting for a
    /// checkpoint whose barrier has not arrived would deadlock, because that checkpoint waits for
    /// this operator.
    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.shared.waker.register(cx.waker);
        if self.size > self.limit && self.shared.unwritten_checkpoints.load(SeqCst) > 0 {
            // The runner sends no more input until the waker is woken.
            Ok(Flow::Pending)
        } else {
            Ok(Flow::Ready)
        }
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let held = std::mem::take(&mut self.held);
        let is_finished = self.is_finished;
        // The wrapped operator gets a snapshot of its own, which is never stored.
        let mut commit_snapshot = Snapshot::new(snapshot.barrier, snapshot.now);
        self.size = 0;
        // On a cluster, this checkpoint may never complete, and its callback then never runs. So on
        // a cluster the checkpoint counts as unwritten only while its callback runs.
        let is_remote = self.is_remote;
        if !is_remote {
            shared.unwritten_checkpoints.fetch_add(1, SeqCst);
        }
        // This closure is the commit callback.
        snapshot.then(move || {
            if is_remote {
                shared.unwritten_checkpoints.fetch_add(1, SeqCst);
            }
            let mut operator = shared.operator();
            for batch in held {
                operator.write(batch)?;
                block_on(poll_fn(|cx| operator.poll_ready(cx.waker())))?;
            }
            if is_finished {
                operator.finish()?;
            }
            // The wrapped operator commits its output when it is asked for a snapshot.
            operator.snapshot(&mut commit_snapshot)?;
            shared.unwritten_checkpoints.fetch_sub(1, SeqCst);
            shared.waker.wake();
            Ok(())
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.is_finished = true;
        Ok(())
    }
}
