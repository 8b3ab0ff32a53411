//! Watermark alignment: pauses a reader of an unbounded source that runs ahead of other readers in
//! event time.
//!
//! Whatever a reader reads beyond the slowest reader's watermark only piles up as state. A reader's
//! lead is the number of batches that it has read since it passed that watermark, so alignment
//! needs no threshold in event time. The slowest reader is never paused, and a reader that is
//! waiting for input holds no other reader back.
//!
//! A *reader* is one parallel instance of a source. A *batch* is a group of elements that moves
//! between steps as a unit, like a Beam bundle. A *stage* is a chain of steps between two shuffles,
//! like an operator chain in Flink.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use futures::task::AtomicWaker;
use panewise_sdk::time::Timestamp;

/// The progress that a reader publishes to the other readers.
pub(crate) struct ReaderProgress {
    /// The reader's watermark in microseconds. The value is `i64::MIN` until the reader first runs,
    /// so that all other readers wait for this one. It is `i64::MAX` while no other reader should
    /// wait for this one.
    watermark: AtomicI64,
    /// Whether the reader waits to be woken when another reader advances.
    paused: AtomicBool,
    waker: Arc<AtomicWaker>,
}

impl ReaderProgress {
    pub(crate) fn new(waker: Arc<AtomicWaker>) -> Arc<Self> {
        Arc::new(Self {
            watermark: AtomicI64::new(i64::MIN),
            paused: AtomicBool::new(false),
            waker,
        })
    }
}

/// Decides when one reader must pause.
pub(crate) struct WatermarkAligner {
    /// The progress of this reader.
    progress: Arc<ReaderProgress>,
    /// The readers whose elements reach a stage that this reader's elements also reach.
    others: Vec<Arc<ReaderProgress>>,
    /// This reader's watermark after each of its latest `max_lead` batches, oldest first.
    recent_watermarks: VecDeque<i64>,
    /// How many batches the reader may be ahead of the slowest reader.
    max_lead: usize,
}

impl WatermarkAligner {
    pub(crate) fn new(
        progress: Arc<ReaderProgress>,
        others: Vec<Arc<ReaderProgress>>,
        max_lead: usize,
    ) -> Self {
        Self {
            progress,
            others,
            recent_watermarks: VecDeque::new(),
            max_lead,
        }
    }

    /// Returns whether the reader must pause. If so, its task is woken when another reader
    /// advances.
    pub(crate) fn is_ahead(&self) -> bool {
        if self.recent_watermarks.len() != self.max_lead {
            return false;
        }
        let Some(&oldest) = self.recent_watermarks.front() else {
            return false;
        };
        let is_any_behind = || {
            self.others
                .iter()
                .any(|other| other.watermark.load(SeqCst) < oldest)
        };
        if !is_any_behind() {
            return false;
        }
        self.progress.paused.store(true, SeqCst);
        // Check again, since a reader that advanced before the flag was set sent no wakeup.
        is_any_behind()
    }

    /// Records that the reader has read a batch, and has reached `watermark`.
    pub(crate) fn advance(&mut self, watermark: Timestamp) {
        if self.recent_watermarks.len() == self.max_lead {
            self.recent_watermarks.pop_front();
        }
        self.recent_watermarks.push_back(watermark.as_micros());
        // A reader whose watermark has not started to advance holds no other reader back.
        self.publish(if watermark == Timestamp::MIN {
            i64::MAX
        } else {
            watermark.as_micros()
        });
    }

    /// Records that the reader has no input at hand, so that no other reader waits for it.
    pub(crate) fn mark_idle(&self) {
        self.publish(i64::MAX);
    }

    /// Publishes the reader's watermark, and wakes the readers that are paused.
    fn publish(&self, watermark: i64) {
        self.progress.watermark.store(watermark, SeqCst);
        for other in self.others.iter().filter(|other| other.paused.load(SeqCst)) {
            other.paused.store(false, SeqCst);
            other.waker.wake();
        }
    }
}
