//! Benchmarks of joins of two streams, each with a source of its own. The index of a generated
//! event (its `id`) decides which stream has the event. An *even* event has an even index, and an
//! *odd* event an odd one.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`).
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys, and `KEYS.event` generates the
//! event that has a given index. `MILD_KEYS` leaves out the 1,023 hottest keys. `blocks` gives the
//! events' indices in ranges, each with the watermark that follows the range. `plain::in_order`
//! gives the events in order of event time, and `plain::Every` says when to remove expired state.

use std::collections::VecDeque;

use hashbrown::HashMap;
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS, MILD_KEYS, SECOND, blocks, duration};
use crate::sink::signed;
use crate::{plain, source};

fn hash(left: &Event, right: &Event) -> u64 {
    row([text(&left.key), left.id, right.id])
}

fn hashes(rows: PCollection<(String, (Event, Event))>) -> PCollection<u64> {
    rows.map(|(_, (left, right))| hash(&left, &right))
}

fn is_even(index: u64) -> bool {
    index.is_multiple_of(2)
}

/// Joins each even event with the odd events that have the same key and follow within ten seconds.
/// That gives about one output row for each input event.
pub(crate) mod interval {
    use super::*;

    const REACH: i64 = 10 * SECOND;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let left = source::keyed_where(pipeline, count, MILD_KEYS, is_even);
        let right = source::keyed_where(pipeline, count, MILD_KEYS, |index| !is_even(index));
        hashes(
            left.join(right)
                .between(Duration::ZERO, duration(REACH))
                .inner(),
        )
    }

    fn between(events: &VecDeque<Event>, first: i64, last: i64) -> impl Iterator<Item = &Event> {
        let from = events.partition_point(|event| event.time < first);
        events
            .range(from..)
            .take_while(move |event| event.time <= last)
    }

    fn insert(events: &mut VecDeque<Event>, event: Event) {
        events.insert(
            events.partition_point(|other| other.time < event.time),
            event,
        );
    }

    fn evict(events: &mut VecDeque<Event>, before: i64) {
        events.drain(..events.partition_point(|event| event.time < before));
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let (mut keys, mut sweep) = (
            HashMap::<String, [VecDeque<Event>; 2]>::new(),
            plain::Every::new(REACH),
        );
        for (indices, watermark) in blocks(count) {
            for event in indices.map(|index| MILD_KEYS.event(index)) {
                let [lefts, rights] = keys.entry_ref(event.key.as_str()).or_default();
                if is_even(event.id) {
                    between(rights, event.time, event.time + REACH)
                        .for_each(|right| digest.add(hash(&event, right)));
                    insert(lefts, event);
                } else {
                    between(lefts, event.time - REACH, event.time)
                        .for_each(|left| digest.add(hash(left, &event)));
                    insert(rights, event);
                }
            }
            if sweep.is_due(watermark) {
                keys.retain(|_, [lefts, rights]| {
                    evict(lefts, watermark - REACH);
                    evict(rights, watermark);
                    !lefts.is_empty() || !rights.is_empty()
                });
            }
        }
    }
}

/// Treats every tenth event as a quote and the others as trades. Joins each trade with the latest
/// quote that has the same key and an earlier event time.
pub(crate) mod as_of {
    use super::*;

    fn is_quote(index: u64) -> bool {
        index.is_multiple_of(10)
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let trades = source::keyed_where(pipeline, count, KEYS, |index| !is_quote(index));
        let quotes = source::keyed_where(pipeline, count, KEYS, is_quote);
        hashes(trades.join(quotes).as_of().inner())
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut quotes = HashMap::<String, Event>::new();
        plain::in_order(count, KEYS, |event| {
            if is_quote(event.id) {
                quotes.insert(event.key.clone(), event);
            } else if let Some(quote) = quotes.get(&event.key) {
                digest.add(hash(&event, quote));
            }
        });
    }
}

/// Joins each key's latest even event with its latest odd event. When either is replaced, the old
/// output row is retracted. `signed` negates the hash of a retracted row.
pub(crate) mod tables {
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let left = source::keyed_where(pipeline, count, KEYS, is_even).latest_per_key();
        let right =
            source::keyed_where(pipeline, count, KEYS, |index| !is_even(index)).latest_per_key();
        signed(hashes(left.join(right).tables().inner()))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut keys = HashMap::<String, [Option<Event>; 2]>::new();
        for event in (0..count).map(|index| KEYS.event(index)) {
            let (sides, side) = (
                keys.entry_ref(event.key.as_str()).or_default(),
                (event.id % 2) as usize,
            );
            if sides[side]
                .as_ref()
                .is_some_and(|latest| latest.time > event.time)
            {
                continue;
            }
            if let [Some(left), Some(right)] = sides {
                digest.retract(hash(left, right));
            }
            sides[side] = Some(event);
            if let [Some(left), Some(right)] = sides {
                digest.add(hash(left, right));
            }
        }
    }
}
