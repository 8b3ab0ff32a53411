//! A hierarchical timing wheel, which needs no knowledge of the scale of time.
//!
//! A time is read as eleven digits of six bits. A timer sits on the level of the highest digit in which it
//! differs from the present, in the bucket for its own digit there. Advancing takes whole buckets, and
//! spreads only the one that the new present falls in. Timers are never cancelled: their owner checks
//! each one when it comes due.

use crate::time::Timestamp;

const BITS: usize = 6;
const LEVELS: usize = 64_usize.div_ceil(BITS);

pub(crate) struct Timers<T> {
    now: u64,
    /// For each level, a bit for each bucket that holds a timer.
    occupied: [u64; LEVELS],
    /// Allocated with the first timer.
    buckets: Vec<Vec<(u64, T)>>,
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

/// Maps times to unsigned numbers in the same order.
fn ticks(time: Timestamp) -> u64 {
    time.as_micros().cast_unsigned() ^ (1 << 63)
}

fn digit(ticks: u64, level: usize) -> usize {
    (ticks >> (level * BITS)) as usize % (1 << BITS)
}

impl<T> Timers<T> {
    fn level_of(&self, ticks: u64) -> usize {
        (ticks ^ self.now).ilog2() as usize / BITS
    }

    /// Sets a timer. One that is not in the future is ignored.
    #[inline]
    pub(crate) fn set(&mut self, time: Timestamp, timer: T) {
        if ticks(time) > self.now {
            if self.buckets.is_empty() {
                self.buckets.resize_with(LEVELS << BITS, Vec::new);
            }
            self.place(ticks(time), timer);
        }
    }

    #[inline]
    fn place(&mut self, at: u64, timer: T) {
        let level = self.level_of(at);
        self.occupied[level] |= 1 << digit(at, level);
        self.buckets[(level << BITS) + digit(at, level)].push((at, timer));
    }

    /// The time of the first timer.
    pub(crate) fn earliest(&self) -> Option<Timestamp> {
        let level = self.occupied.iter().position(|&bits| bits != 0)?;
        let bucket =
            &self.buckets[(level << BITS) + self.occupied[level].trailing_zeros() as usize];
        bucket
            .iter()
            .map(|&(at, _)| Timestamp::from_micros((at ^ (1 << 63)).cast_signed()))
            .min()
    }

    /// Moves the present to `time`, and appends the timers that it reaches to `due`.
    pub(crate) fn advance(&mut self, time: Timestamp, due: &mut Vec<T>) {
        let to = ticks(time);
        if to <= self.now {
            return;
        }
        let top = self.level_of(to);
        self.now = to;
        for level in 0..=top {
            let reached = if level < top {
                u64::MAX
            } else {
                u64::MAX >> (63 - digit(to, top))
            };
            let mut taken = self.occupied[level] & reached;
            self.occupied[level] &= !reached;
            while taken != 0 {
                let bucket = (level << BITS) + taken.trailing_zeros() as usize;
                taken &= taken - 1;
                for (at, timer) in std::mem::take(&mut self.buckets[bucket]) {
                    if at <= to {
                        due.push(timer)
                    } else {
                        self.place(at, timer)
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
            let (mut wheel, mut list, mut now) = (Timers::default(), Vec::new(), -20 * scale);
            for _ in 0..100 {
                let at = now + random.random_range(1..=4 * scale);
                wheel.set(Timestamp::from_micros(at), at);
                list.push(at);
                list.sort();
                now += random.random_range(0..scale);
                let mut due = Vec::new();
                wheel.advance(Timestamp::from_micros(now), &mut due);
                due.sort();
                assert_eq!(
                    due,
                    Vec::from_iter(list.extract_if(.., |at| *at <= now)),
                    "seed {seed}"
                );
            }
        }
    }
}
