//! The counts that every step keeps of its elements.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use serde::de::DeserializeOwned;

use crate::codec;
use crate::error::Result;
use crate::model::window::Interval;
use crate::time::Timestamp;

/// Running totals of one instance of a step.
#[derive(Debug, Default)]
pub struct Counters {
    /// Elements taken in.
    pub received: Counter,
    /// Elements sent on through the first output.
    pub emitted: Counter,
    /// Elements that came behind their input's watermark, once for each window that they were late for.
    pub late: Counter,
    /// Elements dropped as too late, once for each window that they missed.
    pub dropped: Counter,
    /// Elements kept in a merging window although they may have missed one that had expired.
    pub stragglers: Counter,
    /// Input records sent to a rejects output.
    pub rejected: Counter,
    /// Elements whose event times were too far ahead, of the wall clock or of their neighbours, to move the watermark.
    pub premature: Counter,
    /// Timers that were set while their state was closing, and so never fired.
    pub discarded_timers: Counter,
    /// How far a source is behind its input, once it has said.
    pub lag: Mutex<Option<u64>>,
    /// Each too-late element, if a test has set this up.
    pub dropped_elements: OnceLock<Mutex<Vec<DroppedElement>>>,
}

/// An element that came too late for a window.
#[derive(Clone, Debug)]
pub struct DroppedElement {
    /// The script step that had been reached.
    pub step: usize,
    /// The window.
    pub window: Interval,
    /// The element's event time.
    pub time: Timestamp,
    pub(crate) encoded: Vec<u8>,
}

impl DroppedElement {
    /// The element's key and value, as any type that their serde form fits.
    pub fn element<K: DeserializeOwned, V: DeserializeOwned>(&self) -> Result<(K, V)> {
        codec::decode(&self.encoded)
    }
}

/// A total that several threads add to.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the total.
    pub fn add(&self, count: usize) {
        if count > 0 {
            self.0.fetch_add(count as u64, Ordering::Relaxed);
        }
    }

    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
