//! Pauses a stream's reader that runs ahead of the others in event time.
//!
//! Whatever it reads beyond the slowest one's watermark only piles up as state. The lead is measured in
//! batches, so it needs no knowledge of the scale of event time. The slowest reader is never paused, and
//! one that is waiting for input holds nobody back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use futures::task::AtomicWaker;
use panewise_sdk::time::Timestamp;

/// What a reader shows to the others.
pub(crate) struct Position {
    /// Its watermark in microseconds, or `i64::MAX` while nobody should wait for it. Until its first turn,
    /// everybody should.
    watermark: AtomicI64,
    paused: AtomicBool,
    waker: Arc<AtomicWaker>,
}

impl Position {
    pub(crate) fn new(waker: Arc<AtomicWaker>) -> Arc<Self> {
        Arc::new(Self {
            watermark: AtomicI64::new(i64::MIN),
            paused: AtomicBool::new(false),
            waker,
        })
    }
}

pub(crate) struct Pace {
    own: Arc<Position>,
    /// The readers whose elements meet this one's in some stage.
    others: Vec<Arc<Position>>,
    /// The watermarks after the latest `lead` batches.
    recent: VecDeque<i64>,
    lead: usize,
}

impl Pace {
    pub(crate) fn new(own: Arc<Position>, others: Vec<Arc<Position>>, lead: usize) -> Self {
        Self {
            own,
            others,
            recent: VecDeque::new(),
            lead,
        }
    }

    /// Whether to wait. If so, the waker in its position is woken when another reader moves.
    pub(crate) fn is_ahead(&self) -> bool {
        let Some(&then) = self
            .recent
            .front()
            .filter(|_| self.recent.len() == self.lead)
        else {
            return false;
        };
        let is_ahead = || {
            self.others
                .iter()
                .any(|other| other.watermark.load(SeqCst) < then)
        };
        is_ahead() && {
            self.own.paused.store(true, SeqCst);
            is_ahead()
        }
    }

    /// Notes that a batch was read.
    pub(crate) fn advance(&mut self, watermark: Timestamp) {
        if self.recent.len() == self.lead {
            self.recent.pop_front();
        }
        self.recent.push_back(watermark.as_micros());
        self.show(if watermark == Timestamp::MIN {
            i64::MAX
        } else {
            watermark.as_micros()
        });
    }

    /// Notes that there is no input at hand.
    pub(crate) fn stand_aside(&self) {
        self.show(i64::MAX);
    }

    fn show(&self, watermark: i64) {
        self.own.watermark.store(watermark, SeqCst);
        for other in self.others.iter().filter(|other| other.paused.load(SeqCst)) {
            other.paused.store(false, SeqCst);
            other.waker.wake();
        }
    }
}
