//! Benchmarks of results that are retracted and replaced as more events arrive.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`). A retraction
//! subtracts its row's hash from the checksum, which `signed` arranges for a pipeline.
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys, and `KEYS.event` generates the
//! event that has a given index. `arrival` gives the processing time at which that event arrives.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS, SECOND, arrival, duration};
use crate::sink::signed;
use crate::source;

/// Chains three groupings. The first keeps each key's latest event, the second sums the amounts of
/// those events for each `Event::item`, and the third counts the items in each bucket of a
/// histogram of those sums.
///
/// `latest_per_key` fires for every element, and the later groupings inherit that trigger.
pub(crate) mod chain {
    use super::*;

    const BUCKET: u64 = 1024;

    fn hash(bucket: u64, items: u64) -> u64 {
        row([bucket, items])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let histogram = source::keyed(pipeline, count, KEYS)
            .latest_per_key()
            .map(|(_, event)| (event.item, u64::from(event.amount)))
            .sum_per_key()
            .map(|(_, sum)| sum / BUCKET)
            .count_per_element();
        signed(histogram.map(|(bucket, items)| hash(bucket, items)))
    }

    /// The baseline's state for the second and third groupings: the sum for each item, and the
    /// number of items in each bucket. Amounts are positive, so a sum of zero means that the item
    /// has no events.
    #[derive(Default)]
    struct Histogram {
        sums: HashMap<u32, u64>,
        buckets: HashMap<u64, u64>,
    }

    impl Histogram {
        /// Adds `by` to an item's sum, and moves the item to another bucket if necessary.
        fn change(&mut self, item: u32, by: i64, digest: &mut Digest) {
            let sum = self.sums.entry(item).or_default();
            let old = std::mem::replace(sum, sum.wrapping_add_signed(by));
            let [from, to] = [old, *sum].map(|sum| (sum > 0).then_some(sum / BUCKET));
            if from != to {
                from.into_iter()
                    .for_each(|bucket| self.count(bucket, -1, digest));
                to.into_iter()
                    .for_each(|bucket| self.count(bucket, 1, digest));
            }
        }

        /// Adds `by` to a bucket's count, retracts the old count and emits the new one.
        fn count(&mut self, bucket: u64, by: i64, digest: &mut Digest) {
            let items = self.buckets.entry(bucket).or_default();
            if *items > 0 {
                digest.retract(hash(bucket, *items));
            }
            *items = items.wrapping_add_signed(by);
            if *items > 0 {
                digest.add(hash(bucket, *items));
            }
        }
    }

    /// Brings the histogram up to date after every event.
    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let (mut keys, mut histogram) = (
            HashMap::<String, Option<Event>>::new(),
            Histogram::default(),
        );
        for event in (0..count).map(|index| KEYS.event(index)) {
            let latest = keys.entry_ref(event.key.as_str()).or_default();
            if latest
                .as_ref()
                .is_some_and(|latest| latest.time > event.time)
            {
                continue;
            }
            histogram.change(event.item, event.amount.into(), digest);
            if let Some(old) = latest.replace(event) {
                histogram.change(old.item, -i64::from(old.amount), digest);
            }
        }
    }
}

/// Replays the events in order of arrival, as a recorded stream whose watermark and processing time
/// advance with each event. Sums the amounts by key and minute, with an early pane every five
/// seconds of processing time and a pane for each late event. Each pane retracts the previous pane
/// of its key and window.
pub(crate) mod replay {
    use super::*;

    const SIZE: i64 = 60 * SECOND;
    const EARLY: i64 = 5 * SECOND;
    /// How far the watermark lags behind the greatest event time so far. Events are up to 0.72 s
    /// out of order, so some of them are late.
    const LAG: i64 = SECOND / 2;
    const LATENESS: i64 = 10 * SECOND;

    fn hash(start: i64, key: &str, sum: u64) -> u64 {
        row([start as u64, text(key), sum])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let recording = FromIter::new((0..count).map(|index| KEYS.event(index)))
            .event_time(|event| Timestamp::from_micros(event.time))
            .replay(duration(LAG))
            .clock(|event| Timestamp::from_micros(arrival(event.id)));
        let window = Window::fixed(duration(SIZE))
            .trigger(
                AtWatermark
                    .early(AtPeriod(duration(EARLY)))
                    .late(AtCount(1)),
            )
            .allowed_lateness(duration(LATENESS))
            .too_late(TooLate::Fail)
            .retracting();
        let sums = pipeline
            .read(recording)
            .map(|event| (event.key, u64::from(event.amount)))
            .window_into(window)
            .sum_per_key();
        signed(sums.map_with(|(key, sum), info| hash(info.window.start.as_micros(), &key, sum)))
    }

    #[derive(Default)]
    struct Total {
        sum: u64,
        /// The sum in the latest pane, or zero if no pane has fired.
        shown: u64,
    }

    impl Total {
        fn fire(&mut self, start: i64, key: &str, digest: &mut Digest) {
            if self.shown > 0 {
                digest.retract(hash(start, key, self.shown));
            }
            self.shown = self.sum;
            digest.add(hash(start, key, self.sum));
        }
    }

    #[derive(Default)]
    struct Totals {
        keys: HashMap<String, Total>,
        /// Whether the watermark has passed the end of the window.
        is_past: bool,
    }

    /// Fires the on-time panes of the windows that the watermark has passed, and removes the
    /// windows that have expired.
    fn advance(windows: &mut BTreeMap<i64, Totals>, watermark: i64, digest: &mut Digest) {
        windows.retain(|&start, window| {
            if !window.is_past && start + SIZE <= watermark {
                window.is_past = true;
                window
                    .keys
                    .iter_mut()
                    .for_each(|(key, total)| total.fire(start, key, digest));
            }
            watermark < start + SIZE + LATENESS
        });
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut windows = BTreeMap::<i64, Totals>::new();
        let (mut watermark, mut period) = (0, 0);
        for event in (0..count).map(|index| KEYS.event(index)) {
            // The number of the current five-second period of processing time. When a new period
            // starts, each changed sum fires an early pane.
            let now = arrival(event.id) / EARLY;
            if std::mem::replace(&mut period, now) < now {
                for (&start, window) in &mut windows {
                    let changed = window
                        .keys
                        .iter_mut()
                        .filter(|(_, total)| total.sum != total.shown);
                    changed.for_each(|(key, total)| total.fire(start, key, digest));
                }
            }
            let start = event.time - event.time % SIZE;
            let window = windows.entry(start).or_default();
            let total = window.keys.entry_ref(event.key.as_str()).or_default();
            total.sum += u64::from(event.amount);
            if window.is_past {
                total.fire(start, &event.key, digest);
            }
            // Windows end and expire only at multiples of `LATENESS`, so `advance` is needed only
            // when the watermark crosses such a multiple.
            let next = watermark.max(event.time - LAG);
            if std::mem::replace(&mut watermark, next) / LATENESS < next / LATENESS {
                advance(&mut windows, watermark, digest);
            }
        }
        advance(&mut windows, i64::MAX, digest);
    }
}
