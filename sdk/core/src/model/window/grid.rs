//! The arithmetic of a *grid*: windows of one size that start at regular intervals, as fixed and
//! sliding windows do.

use std::time::Duration;

use super::Interval;
use crate::time::{Timestamp, in_micros};

/// The set of all windows `[s, s + size)` with `s = offset (mod period)`.
///
/// A grid cuts time into equal *slices*, such that each slice lies wholly inside or wholly outside
/// any window. All lengths are in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowGrid {
    size: i64,
    period: i64,
    offset: i64,
    /// The length of a slice, which is the greatest common divisor of the size and the period.
    slice: i64,
}

impl WindowGrid {
    /// The grid of the global window, which has one window and one slice. All its lengths are zero,
    /// which the methods treat as a special case.
    pub(crate) const GLOBAL: Self = Self {
        size: 0,
        period: 0,
        offset: 0,
        slice: 0,
    };

    /// Creates a grid. Returns `None` if the size or the period is under a microsecond.
    pub fn new(size: Duration, period: Duration, offset: Duration) -> Option<Self> {
        let size = in_micros(size);
        let period = in_micros(period);
        if size == 0 || period == 0 {
            return None;
        }
        Some(Self {
            size,
            period,
            offset: in_micros(offset) % period,
            slice: greatest_common_divisor(size, period),
        })
    }

    /// Returns whether the windows are tumbling windows, so that each slice is a window.
    #[inline]
    pub(crate) fn is_tumbling(&self) -> bool {
        self.size == self.period
    }

    /// Returns the maximum number of windows that any single instant lies in.
    pub fn windows_per_element(&self) -> u64 {
        self.size
            .unsigned_abs()
            .div_ceil(self.period.unsigned_abs().max(1))
    }

    /// Returns how far `time` is after the latest instant of the form `offset + n * step`.
    #[inline]
    fn phase(&self, time: Timestamp, step: i64) -> i64 {
        match time.as_micros().checked_sub(self.offset) {
            Some(shifted) => shifted.rem_euclid(step),
            None => (time.as_micros().rem_euclid(step) - self.offset).rem_euclid(step),
        }
    }

    /// Returns the slice that contains `time`.
    #[inline]
    pub(crate) fn slice_of(&self, time: Timestamp) -> Interval {
        if self.slice == 0 {
            return Interval::GLOBAL;
        }
        let phase = self.phase(time, self.slice);
        Interval::new(time.plus(-phase), time.plus(self.slice - phase))
    }

    /// Returns the windows that contain `time`, earliest first.
    pub(crate) fn windows_of(&self, time: Timestamp) -> impl Iterator<Item = Interval> {
        let phase = self.phase(time, self.period);
        let count = if phase < self.size {
            (self.size - phase - 1) / self.period + 1
        } else {
            0
        };
        (0..count).rev().map(move |periods_back| {
            let since_start = phase + periods_back * self.period;
            Interval::new(time.plus(-since_start), time.plus(self.size - since_start))
        })
    }

    /// Returns two consecutive windows, the first of which ends at `end`. `end` must be the end of
    /// a window.
    #[inline]
    pub(crate) fn ending_at(&self, end: Timestamp) -> [Interval; 2] {
        [end, end.plus(self.period)].map(|end| Interval::new(end.plus(-self.size), end))
    }

    /// Returns the first window that ends after `time`.
    #[inline]
    pub(crate) fn first_window_ending_after(&self, time: Timestamp) -> Interval {
        if self.period == 0 {
            return Interval::GLOBAL;
        }
        let since_end = (self.phase(time, self.period) - self.size).rem_euclid(self.period);
        let until_end = self.period - since_end;
        Interval::new(time.plus(until_end - self.size), time.plus(until_end))
    }
}

/// Returns the greatest common divisor of two positive numbers, by Euclid's algorithm.
fn greatest_common_divisor(mut a: i64, mut b: i64) -> i64 {
    while b > 0 {
        let remainder = a % b;
        a = b;
        b = remainder;
    }
    a
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arithmetic_agrees_with_a_list_of_all_windows() {
        let at = Timestamp::from_micros;
        for (size, period, offset) in [
            (1, 1, 0),
            (10, 10, 3),
            (12, 8, 21),
            (4, 6, 5),
            (9, 3, 0),
            (7, 5, 1),
        ] {
            let micros = |count: i64| Duration::from_micros(count as u64);
            let grid = WindowGrid::new(micros(size), micros(period), micros(offset)).unwrap();
            let starts = (-80..80).map(|n| offset + n * period);
            let all: Vec<_> = starts
                .map(|start| Interval::new(at(start), at(start + size)))
                .collect();
            for time in (-40..40).map(at) {
                let containing: Vec<_> = all.iter().copied().filter(|w| w.contains(time)).collect();
                assert_eq!(grid.windows_of(time).collect::<Vec<_>>(), containing);
                assert_eq!(
                    Some(&grid.first_window_ending_after(time)),
                    all.iter().find(|w| w.end > time)
                );
                let next = grid.first_window_ending_after(time);
                assert_eq!(
                    grid.ending_at(next.end),
                    [next, grid.first_window_ending_after(next.end)]
                );
                let slice = grid.slice_of(time);
                assert!(slice.contains(time));
                assert!(
                    all.iter()
                        .all(|w| !w.overlaps(slice) || w.span(slice) == *w)
                );
            }
        }
    }

    #[test]
    fn the_ends_of_time_do_not_overflow() {
        for size in [Duration::from_secs(7), Duration::MAX] {
            let grid = WindowGrid::new(size, size, Duration::from_secs(3)).unwrap();
            for time in [Timestamp::MIN, Timestamp::EPOCH, Timestamp::END] {
                assert!(grid.slice_of(time).contains(time));
                assert_eq!(
                    grid.windows_of(time).collect::<Vec<_>>(),
                    [grid.first_window_ending_after(time)]
                );
            }
        }
    }
}
