//! A hierarchical timing wheel, which works for timers at any distance in time.
//!
//! A time is read as eleven digits of six bits, and the wheel has one level for each digit. A timer
//! sits on the level of the highest digit in which its time differs from the current time, in the
//! bucket for the value of that digit. Advancing the wheel empties whole buckets, and redistributes
//! only the bucket that contains the new current time.
//!
//! Timers are never cancelled. The code that uses the wheel checks whether each timer is still
//! wanted when the timer is due.

use std::ops::RangeInclusive;

use super::LOOK_AHEAD;
use crate::time::Timestamp;

/// The number of bits in a digit.
const DIGIT_BITS: usize = 6;
/// The number of digits in a time.
const LEVELS: usize = 64_usize.div_ceil(DIGIT_BITS);

/// The most timers that [`Timers::advance_partly`] takes from one bucket, unless the timers all
/// have the same time. A fuller bucket is first divided among the lower levels.
const MAX_TIMERS_AT_ONCE: usize = 1024;

/// A timer in a bucket.
struct Timer<T> {
    /// The time at which the timer is due, in [`ticks`].
    at: u64,
    value: T,
}

/// A timing wheel whose timers each carry a value of the type `T`.
pub(crate) struct Timers<T> {
    /// The current time, in [`ticks`].
    now: u64,
    /// For each level, a bit for each bucket that holds a timer.
    occupied: [u64; LEVELS],
    /// The buckets of all levels, lowest level first. They are allocated with the first timer.
    buckets: Vec<Vec<Timer<T>>>,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self {
            now: 0,
            occupied: [0; LEVELS],
            buckets: Vec::new(),
        }
    }
}

/// Converts a time to an unsigned number with the same order.
fn ticks(time: Timestamp) -> u64 {
    time.as_micros().cast_unsigned() ^ (1 << 63)
}

/// Converts the result of [`ticks`] back to a time.
fn time_of(ticks: u64) -> Timestamp {
    Timestamp::from_micros((ticks ^ (1 << 63)).cast_signed())
}

/// Returns the digit of a time for the given level.
fn digit(ticks: u64, level: usize) -> usize {
    (ticks >> (level * DIGIT_BITS)) as usize % (1 << DIGIT_BITS)
}

impl<T> Timers<T> {
    /// Returns the level of the highest digit in which a time differs from the current time.
    fn level_of(&self, ticks: u64) -> usize {
        (ticks ^ self.now).ilog2() as usize / DIGIT_BITS
    }

    /// Returns whether a time is after the current time.
    #[inline]
    pub(crate) fn is_ahead(&self, time: Timestamp) -> bool {
        ticks(time) > self.now
    }

    /// Sets a timer. A timer that is not after the current time is ignored.
    #[inline]
    pub(crate) fn set(&mut self, time: Timestamp, value: T) {
        if self.is_ahead(time) {
            if self.buckets.is_empty() {
                self.buckets.resize_with(LEVELS << DIGIT_BITS, Vec::new);
            }
            self.place(Timer {
                at: ticks(time),
                value,
            });
        }
    }

    /// Puts a timer, which must be after the current time, into its bucket.
    #[inline]
    fn place(&mut self, timer: Timer<T>) {
        let level = self.level_of(timer.at);
        let digit = digit(timer.at, level);
        self.occupied[level] |= 1 << digit;
        self.buckets[(level << DIGIT_BITS) + digit].push(timer);
    }

    /// Returns the earliest bucket that holds a timer, and the ticks that the bucket covers.
    fn first_bucket(&self) -> Option<(&[Timer<T>], RangeInclusive<u64>)> {
        let level = self.occupied.iter().position(|&bits| bits != 0)?;
        let digit = self.occupied[level].trailing_zeros() as usize;
        let shift = level * DIGIT_BITS;
        let higher_digits = self.now >> shift >> DIGIT_BITS << DIGIT_BITS;
        let first = (higher_digits | digit as u64) << shift;
        let last = first | ((1 << shift) - 1);
        Some((&self.buckets[(level << DIGIT_BITS) + digit], first..=last))
    }

    /// Returns the time of the earliest timer.
    pub(crate) fn earliest(&self) -> Option<Timestamp> {
        let (bucket, _) = self.first_bucket()?;
        bucket.iter().map(|timer| time_of(timer.at)).min()
    }

    /// Returns a time that is after the current time and no later than any timer, or `None` if
    /// there is no timer. Unlike [`Self::earliest`], this method reads no timer.
    pub(crate) fn lower_bound(&self) -> Option<Timestamp> {
        self.first_bucket()
            .map(|(_, ticks)| time_of(*ticks.start()))
    }

    /// Advances the current time towards `limit`, but stops early once at least `LOOK_AHEAD` (a few
    /// hundred) timers have become due. Passes those timers to `take` as [`Self::advance`] does.
    pub(crate) fn advance_partly(&mut self, limit: Timestamp, mut take: impl FnMut(Timestamp, T)) {
        let mut taken = 0;
        while taken < LOOK_AHEAD
            && let Some((bucket, covered)) = self.first_bucket()
            && *covered.start() <= ticks(limit)
        {
            let to = if bucket.len() > MAX_TIMERS_AT_ONCE {
                *covered.start()
            } else {
                ticks(limit).min(*covered.end())
            };
            self.advance(time_of(to), |time, value| {
                taken += 1;
                take(time, value);
            });
        }
    }

    /// Resets the current time to the start of time. The wheel must be empty.
    pub(crate) fn restart(&mut self) {
        self.now = 0;
    }

    /// Advances the current time to `time`, and passes the time and value of each timer that is now
    /// due to `take`. The timers are not sorted, but those with equal times keep the order in which
    /// they were set.
    pub(crate) fn advance(&mut self, time: Timestamp, mut take: impl FnMut(Timestamp, T)) {
        let to = ticks(time);
        if to <= self.now {
            return;
        }
        let top = self.level_of(to);
        self.now = to;
        for level in 0..=top {
            // `top` is the highest level at which the old and new times differ. The new time
            // reaches every bucket below that level, and on that level, the buckets up to the new
            // time's digit.
            let reached = if level < top {
                u64::MAX
            } else {
                u64::MAX >> (63 - digit(to, top))
            };
            let mut taken = self.occupied[level] & reached;
            self.occupied[level] &= !reached;
            while taken != 0 {
                let bucket = (level << DIGIT_BITS) + taken.trailing_zeros() as usize;
                taken &= taken - 1;
                for timer in std::mem::take(&mut self.buckets[bucket]) {
                    if timer.at <= to {
                        take(time_of(timer.at), timer.value);
                    } else {
                        self.place(timer);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn timers_come_due_exactly_as_in_a_plain_list() {
        for seed in 0..200 {
            let mut random = SmallRng::seed_from_u64(seed);
            let scale = 1_i64 << random.random_range(1..55);
            let mut wheel = Timers::default();
            let mut list = Vec::new();
            let mut now = -20 * scale;
            for _ in 0..100 {
                let at = now + random.random_range(1..=4 * scale);
                wheel.set(Timestamp::from_micros(at), at);
                list.push(at);
                list.sort();
                now += random.random_range(0..scale);
                let mut due = Vec::new();
                wheel.advance(Timestamp::from_micros(now), |_, value| due.push(value));
                due.sort();
                assert_eq!(
                    due,
                    list.extract_if(.., |at| *at <= now).collect::<Vec<_>>(),
                    "seed {seed}"
                );
            }
        }
    }
}
