//! Helpers for the benchmarks' baselines, which are written by hand without Panewise. Like
//! Panewise, the baselines wait for the watermark, and free the state that has expired.
//!
//! `blocks(count)` divides the indices of `count` generated events into ranges, each with the
//! watermark that follows it. `Keys::event` generates the event with an index.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use crate::events::{Event, Keys, blocks};

/// Passes the events to `take` in order of event time, each once the watermark has passed it.
pub(crate) fn in_order(count: u64, keys: Keys, mut take: impl FnMut(Event)) {
    let mut waiting = Vec::new();
    for (indices, watermark) in blocks(count) {
        waiting.extend(indices.map(|index| keys.event(index)));
        waiting.sort_by_key(|event| event.time);
        let ready = waiting.partition_point(|event| event.time < watermark);
        waiting.drain(..ready).for_each(&mut take);
    }
}

/// Folds each key's events with `add`, in fixed windows of `size` microseconds. When the watermark
/// passes a window's end, calls `close` with the window's start and each key's result.
pub(crate) fn in_windows<A: Default>(
    count: u64,
    keys: Keys,
    size: i64,
    mut add: impl FnMut(&mut A, &Event),
    mut close: impl FnMut(i64, HashMap<String, A>),
) {
    let mut open = BTreeMap::<i64, HashMap<String, A>>::new();
    for (indices, watermark) in blocks(count) {
        for event in indices.map(|index| keys.event(index)) {
            let window = open.entry(event.time - event.time % size).or_default();
            add(window.entry_ref(event.key.as_str()).or_default(), &event);
        }
        while let Some(window) = open
            .first_entry()
            .filter(|window| window.key() + size <= watermark)
        {
            let (start, totals) = window.remove_entry();
            close(start, totals);
        }
    }
}

/// A timer that says when to remove expired entries from a baseline's state: once in each `period`
/// of event time.
pub(crate) struct Every {
    period: i64,
    next: i64,
}

impl Every {
    pub(crate) fn new(period: i64) -> Self {
        Self {
            period,
            next: i64::MIN,
        }
    }

    #[inline]
    pub(crate) fn is_due(&mut self, now: i64) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now.saturating_add(self.period);
        }
        is_due
    }
}
