//! The input: 10,000 events a second of event time, each a pure function of its index.
//!
//! Events are up to 0.72 s out of order. No two have the same time, so no result depends on how ties are broken.
//! Times are microseconds since the Unix epoch.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::digest::mix;

pub(crate) const SECOND: i64 = 1_000_000;
/// 2024-01-01T00:00:00Z.
const START: i64 = 1_704_067_200 * SECOND;
/// The time from one event to the next.
pub(crate) const SPACING: i64 = 100;
/// Events take turns among this many producers, each of which lags by a fixed number of turns.
const PRODUCERS: u64 = 1024;
const MAX_TURNS: u64 = 7;
/// How many events come from one watermark to the next.
pub(crate) const BLOCK: u64 = 4096;

/// Its order is by time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) time: i64,
    pub(crate) id: u64,
    /// From 10 to 30 bytes.
    pub(crate) key: String,
    /// From 1 to 1,024.
    pub(crate) amount: u32,
    /// One of 4,095, by Zipf's law.
    pub(crate) item: u32,
    /// Below 8.
    pub(crate) kind: u8,
}

/// A row of a table with every key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) region: String,
    pub(crate) limit: u64,
}

/// Zipf-like ranks from `2^first` up to `2^end`: each octave is as likely as any other.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    first: u64,
    end: u64,
}

/// 131,071 keys, of which the hottest has 5.9% of the events.
pub(crate) const KEYS: Keys = Keys { first: 0, end: 17 };
/// The same without the hottest 1,023, for a join that would otherwise be all output.
pub(crate) const MILD_KEYS: Keys = Keys { first: 10, end: 17 };
/// 8,191 keys.
pub(crate) const FEW_KEYS: Keys = Keys { first: 0, end: 13 };
const ITEMS: Keys = Keys { first: 0, end: 12 };

impl Keys {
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

#[inline]
fn name(rank: u64) -> String {
    let prefix = &"customer/eu-west/shop-"[..2 + (rank % 21) as usize];
    let mut name = String::with_capacity(prefix.len() + 8);
    name.push_str(prefix);
    let digits = (rank as u32).wrapping_mul(0x9E37_79B1);
    name.extend((0..8).map(|place| char::from(b'a' + (digits >> (4 * place) & 15) as u8)));
    name
}

/// When an event arrives.
#[inline]
pub(crate) fn arrival(index: u64) -> i64 {
    START + index as i64 * SPACING
}

/// When an event happened.
#[inline]
pub(crate) fn time(index: u64) -> i64 {
    arrival(index) - ((mix(index % PRODUCERS) & MAX_TURNS) * PRODUCERS) as i64 * SPACING
}

/// No event from this one on is earlier.
pub(crate) fn watermark(index: u64) -> i64 {
    arrival(index) - (MAX_TURNS * PRODUCERS) as i64 * SPACING
}

/// The indices below `count` in blocks, each with the watermark that follows it. The last is `i64::MAX`.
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
