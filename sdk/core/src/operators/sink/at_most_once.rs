//! At most once, for any sink: batches wait in memory until a checkpoint has moved the job past them.
//!
//! A restore then never computes them again, so they cannot repeat, and a crash before they are written
//! loses them.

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

/// How many full batches may gather while earlier ones are still to be written.
const MOST_HELD: usize = 64;

pub(crate) struct AtMostOnceSink<T> {
    shared: Arc<Shared<T>>,
    held: Vec<AnyBatch>,
    /// The elements and batches in `held`, and the most that there should be.
    size: usize,
    limit: usize,
    is_finished: bool,
    is_remote: bool,
}

struct Shared<T> {
    writing: Mutex<SinkOperator<T>>,
    /// How many checkpoints' batches are still to be written.
    behind: AtomicUsize,
    waker: AtomicWaker,
}

impl<T> Shared<T> {
    fn writing(&self) -> MutexGuard<'_, SinkOperator<T>> {
        self.writing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> AtMostOnceSink<T> {
    /// `writing` must commit early.
    pub(crate) fn new(writing: SinkOperator<T>, batch_size: usize, is_remote: bool) -> Self {
        let shared = Shared {
            writing: Mutex::new(writing),
            behind: AtomicUsize::new(0),
            waker: AtomicWaker::new(),
        };
        Self {
            shared: Arc::new(shared),
            held: Vec::new(),
            size: 0,
            limit: MOST_HELD * batch_size,
            is_finished: false,
            is_remote,
        }
    }
}

impl<T: Element> Operator for AtMostOnceSink<T> {
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.shared.writing().restore(saved)
    }

    fn open(&mut self) -> Result<()> {
        self.shared.writing().open()
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.size += batch.len() + 1;
        self.held.push(batch);
        self.resume(cx)
    }

    /// It waits only for a checkpoint whose barrier it has passed, since any other would be waiting for it.
    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.shared.waker.register(cx.waker);
        Ok(
            if self.size > self.limit && self.shared.behind.load(SeqCst) > 0 {
                Flow::Pending
            } else {
                Flow::Ready
            },
        )
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let (shared, held, is_finished) = (
            Arc::clone(&self.shared),
            std::mem::take(&mut self.held),
            self.is_finished,
        );
        let mut later = Snapshot::new(snapshot.barrier, snapshot.now);
        self.size = 0;
        // A cluster need not complete this checkpoint, so there it counts only while it is being written.
        let is_remote = self.is_remote;
        shared.behind.fetch_add(usize::from(!is_remote), SeqCst);
        snapshot.then(move || {
            shared.behind.fetch_add(usize::from(is_remote), SeqCst);
            let mut writing = shared.writing();
            for batch in held {
                writing.write(batch)?;
                block_on(poll_fn(|cx| writing.poll_ready(cx.waker())))?;
            }
            if is_finished {
                writing.finish()?;
            }
            writing.snapshot(&mut later)?;
            shared.behind.fetch_sub(1, SeqCst);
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
