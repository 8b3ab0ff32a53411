//! The generated input of the benchmarks: 10,000 events for each second of event time. Each event
//! depends only on its index.
//!
//! Events are up to 0.72 s out of order. No two have the same time, so no result depends on how
//! ties are broken. Times are microseconds since the Unix epoch.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::digest::mix;

pub(crate) const SECOND: i64 = 1_000_000;
/// 2024-01-01T00:00:00Z.
const START: i64 = 1_704_067_200 * SECOND;
/// The time from one event's arrival to the next, in microseconds.
pub(crate) const SPACING: i64 = 100;
/// The number of simulated producers, which send the events in turn. A *turn* is the time in which
/// each producer sends one event. A producer's event times lag behind their arrival by a fixed
/// number of turns, from 0 to `MAX_TURNS`.
const PRODUCERS: u64 = 1024;
const MAX_TURNS: u64 = 7;
/// The number of events in a *block*: the events between two updates of the watermark.
pub(crate) const BLOCK: u64 = 4096;

/// A generated event. Events compare by `time`, which is the event time. `id` is the event's index.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) time: i64,
    pub(crate) id: u64,
    /// A text of 10 to 30 bytes.
    pub(crate) key: String,
    /// A number from 1 to 1,024.
    pub(crate) amount: u32,
    /// One of 4,095 item numbers, in a Zipf-like distribution.
    pub(crate) item: u32,
    /// One of eight equally likely kinds of event, from 0 to 7.
    pub(crate) kind: u8,
}

/// A row of the lookup table, which has one row for each key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) region: String,
    pub(crate) limit: u64,
}

/// A Zipf-like distribution of keys. Each key has a number, its *rank*, from `2^first` up to but
/// not including `2^end`. Each range of ranks from one power of two to the next is equally likely.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    first: u64,
    end: u64,
}

/// 131,071 keys, of which the hottest has 5.9% of the events.
pub(crate) const KEYS: Keys = Keys { first: 0, end: 17 };
/// `KEYS` without its 1,023 hottest keys, for a join that would otherwise spend nearly all of its
/// time on emitting the matches of those keys.
pub(crate) const MILD_KEYS: Keys = Keys { first: 10, end: 17 };
/// 8,191 keys.
pub(crate) const FEW_KEYS: Keys = Keys { first: 0, end: 13 };
const ITEMS: Keys = Keys { first: 0, end: 12 };

impl Keys {
    /// Draws a rank from 64 random bits. The high half picks the power of two, and the low bits
    /// pick a rank within its range.
    #[inline]
    fn rank(self, bits: u64) -> u64 {
        let least = 1 << (self.first + (((bits >> 32) * (self.end - self.first)) >> 32));
        least | (bits & (least - 1))
    }

    #[inline]
    pub(crate) fn event(self, index: u64) -> Event {
        let (bits, more) = (mix(index), mix(!index));
        Event {
            time: time(index),
            id: index,
            key: name(self.rank(bits)),
            amount: (more >> 12 & 1023) as u32 + 1,
            item: ITEMS.rank(more) as u32,
            kind: (more >> 22 & 7) as u8,
        }
    }

    /// Returns the lookup table, with a row for each key.
    pub(crate) fn profiles(self) -> impl Iterator<Item = (String, Profile)> + Send {
        (1 << self.first..1 << self.end).map(|rank| {
            (
                name(rank),
                Profile {
                    region: name(rank % 200),
                    limit: mix(rank),
                },
            )
        })
    }
}

/// Returns the key that has this rank: a prefix of varying length, and eight letters that identify
/// the rank.
#[inline]
fn name(rank: u64) -> String {
    let prefix = &"customer/eu-west/shop-"[..2 + (rank % 21) as usize];
    let mut name = String::with_capacity(prefix.len() + 8);
    name.push_str(prefix);
    let digits = (rank as u32).wrapping_mul(0x9E37_79B1);
    name.extend((0..8).map(|place| char::from(b'a' + (digits >> (4 * place) & 15) as u8)));
    name
}

/// Returns the processing time at which the event with this index arrives.
#[inline]
pub(crate) fn arrival(index: u64) -> i64 {
    START + index as i64 * SPACING
}

/// Returns the event time of the event with this index.
#[inline]
pub(crate) fn time(index: u64) -> i64 {
    arrival(index) - ((mix(index % PRODUCERS) & MAX_TURNS) * PRODUCERS) as i64 * SPACING
}

/// Returns the watermark just before this index. No event from this index on has an earlier event
/// time.
pub(crate) fn watermark(index: u64) -> i64 {
    arrival(index) - (MAX_TURNS * PRODUCERS) as i64 * SPACING
}

/// Returns the indices below `count` in blocks, each with the watermark that follows the block. The
/// last watermark is `i64::MAX`.
pub(crate) fn blocks(count: u64) -> impl Iterator<Item = (Range<u64>, i64)> {
    (0..count).step_by(BLOCK as usize).map(move |first| {
        let end = count.min(first + BLOCK);
        (
            first..end,
            if end == count {
                i64::MAX
            } else {
                watermark(end)
            },
        )
    })
}

pub(crate) const fn duration(micros: i64) -> Duration {
    Duration::from_micros(micros as u64)
}
