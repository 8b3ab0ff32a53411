//! The built-in counters that every step (transform) keeps of its elements.
//!
//! An element is *too late* for a window that has expired, because the watermark has passed the
//! window's end plus the allowed lateness.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use serde::de::DeserializeOwned;

use crate::codec;
use crate::error::Result;
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The running totals of one parallel instance of a step.
#[derive(Debug, Default)]
pub struct Counters {
    /// The elements that the step has received.
    pub received: Counter,
    /// The elements that the step has emitted on its main output (output 0).
    pub emitted: Counter,
    /// The elements that arrived after the watermark had passed their window's end, counted once
    /// for each such window. A step that orders elements by event time counts those whose own time
    /// the watermark had passed.
    pub late: Counter,
    /// The elements that were dropped as too late, counted once for each window that they missed.
    pub dropped: Counter,
    /// The elements that were accepted into a session (or other merging) window, but arrived so
    /// late that an earlier window with which they would have merged might already have expired.
    pub stragglers: Counter,
    /// The input records that could not be decoded and were sent to a rejects (dead-letter) output.
    pub rejected: Counter,
    /// The elements that did not advance the watermark, because their event times were too far
    /// ahead of the wall clock or of the elements that were read just before and after them.
    pub premature: Counter,
    /// The timers that never fired, because user code set them in a callback that ran while
    /// the key's state was expiring or the input was ending.
    pub discarded_timers: Counter,
    /// The size of a source's unread backlog, once the source has reported it. The unit is records,
    /// unless the source documents another.
    pub lag: Mutex<Option<u64>>,
    /// Whether a source has ended, or has caught up with its input and is configured to stop the
    /// job at that point.
    pub has_read_all: AtomicBool,
    /// The elements that were dropped as too late. They are recorded only if a test has initialised
    /// this field.
    pub dropped_elements: OnceLock<Mutex<Vec<DroppedElement>>>,
}

/// An element that came too late for a window.
#[derive(Clone, Debug)]
pub struct DroppedElement {
    /// The number of the entry of the test script (a list of input events, such as a `TestStream`)
    /// during which the element was dropped.
    pub step: usize,
    /// The window that the element missed.
    pub window: Interval,
    /// The element's event time.
    pub time: Timestamp,
    /// The element's key and value, encoded as a pair.
    pub(crate) encoded: Vec<u8>,
}

impl DroppedElement {
    /// Decodes the element's key and value, as any types that fit their serde form.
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

    /// Returns the total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
