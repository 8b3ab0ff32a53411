//! A map from one key's windows to their state, in the order of the windows' ends.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use either::Either;
use smallvec::SmallVec;

use crate::model::window::Interval;
use crate::time::Timestamp;

/// The most windows in the sorted vector. A key with more windows uses a tree.
const MAX_VECTOR_WINDOWS: usize = 32;

/// A map from windows to values, ordered by the windows' ends and then by their starts.
pub(crate) enum WindowMap<T> {
    /// A sorted vector. Most keys have one unexpired window, which is stored inline.
    Few(SmallVec<[(Interval, T); 1]>),
    /// A tree, in which an operation costs O(log n) even for a key with millions of windows.
    Many(BTreeMap<SortKey, T>),
}

/// A window's bounds, with the end first, so that the derived order is the order of the map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey {
    end: Timestamp,
    start: Timestamp,
}

impl SortKey {
    /// Returns the least sort key of any window that ends at `end`.
    #[inline]
    fn first_ending_at(end: Timestamp) -> Self {
        Self {
            end,
            start: Timestamp::MIN,
        }
    }

    #[inline]
    fn window(self) -> Interval {
        Interval::new(self.start, self.end)
    }
}

#[inline]
fn sort_key(window: Interval) -> SortKey {
    SortKey {
        end: window.end,
        start: window.start,
    }
}

/// Returns the window of an entry of the tree.
fn window_of<T>((key, _): (&SortKey, T)) -> Interval {
    key.window()
}

/// Returns how many windows of `few` come before `window`. The search starts at the back, because
/// most elements belong to the latest windows.
#[inline]
fn position<T>(few: &[(Interval, T)], window: Interval) -> usize {
    few.iter()
        .rposition(|&(other, _)| sort_key(other) < sort_key(window))
        .map_or(0, |before| before + 1)
}

impl<T> Default for WindowMap<T> {
    fn default() -> Self {
        Self::Few(SmallVec::new())
    }
}

impl<T> WindowMap<T> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Few(few) => few.len(),
            Self::Many(many) => many.len(),
        }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, window: Interval) -> Option<&mut T> {
        match self {
            Self::Few(few) => {
                let (other, value) = few
                    .iter_mut()
                    .rfind(|(other, _)| sort_key(*other) <= sort_key(window))?;
                (*other == window).then_some(value)
            }
            Self::Many(many) => many.get_mut(&sort_key(window)),
        }
    }

    /// Adds a window that is not in the map, and returns the window's value.
    #[inline]
    pub(crate) fn insert(&mut self, window: Interval, value: T) -> &mut T {
        if let Self::Few(few) = self
            && few.len() == MAX_VECTOR_WINDOWS
        {
            *self = Self::Many(
                few.drain(..)
                    .map(|(window, value)| (sort_key(window), value))
                    .collect(),
            );
        }
        match self {
            Self::Few(few) => {
                let at = position(few, window);
                if at == few.len() {
                    few.push((window, value));
                } else {
                    few.insert(at, (window, value));
                }
                &mut few[at].1
            }
            Self::Many(many) => many.entry(sort_key(window)).or_insert(value),
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, window: Interval) -> Option<T> {
        match self {
            Self::Few(few) => {
                let at = few.iter().position(|(other, _)| *other == window)?;
                if few.len() == 1 {
                    return few.pop().map(|(_, value)| value);
                }
                let (_, value) = few.remove(at);
                if few.len() == 1 {
                    // This moves the remaining window back inline.
                    few.shrink_to_fit();
                }
                Some(value)
            }
            Self::Many(many) => many.remove(&sort_key(window)),
        }
    }

    /// Returns the window that ends first.
    #[inline]
    pub(crate) fn first(&self) -> Option<Interval> {
        match self {
            Self::Few(few) => few.first().map(|&(window, _)| window),
            Self::Many(many) => many.first_key_value().map(window_of),
        }
    }

    /// Returns the window that ends last, or `None` if finding that window would need a tree
    /// search.
    #[inline]
    pub(super) fn peek_last(&self) -> Option<&(Interval, T)> {
        match self {
            Self::Few(few) => few.last(),
            Self::Many(_) => None,
        }
    }

    /// Reads the windows of the sorted vector, to prefetch them into the CPU cache. The returned
    /// number has no meaning, and only keeps the compiler from removing the reads.
    #[inline]
    pub(super) fn prefetch(&self) -> i64 {
        match self {
            Self::Few(few) => few
                .iter()
                .step_by(2)
                .fold(0, |sum, (window, _)| sum ^ window.end.as_micros()),
            Self::Many(_) => 0,
        }
    }

    /// Returns the first window that comes after `window`.
    #[inline]
    pub(crate) fn after(&self, window: Interval) -> Option<Interval> {
        match self {
            Self::Few(few) => few
                .iter()
                .map(|&(other, _)| other)
                .find(|&other| sort_key(other) > sort_key(window)),
            Self::Many(many) => many
                .range((Excluded(sort_key(window)), Unbounded))
                .next()
                .map(window_of),
        }
    }

    /// Returns the last window that comes before `window`, and then the first window that does not.
    #[inline]
    pub(crate) fn around(&self, window: Interval) -> [Option<Interval>; 2] {
        match self {
            Self::Few(few) => {
                let at = position(few, window);
                [at.wrapping_sub(1), at].map(|at| few.get(at).map(|&(other, _)| other))
            }
            Self::Many(many) => [
                many.range(..sort_key(window)).next_back().map(window_of),
                many.range(sort_key(window)..).next().map(window_of),
            ],
        }
    }

    /// Returns the windows that end at or after `end`, in order.
    #[inline]
    pub(crate) fn since(&self, end: Timestamp) -> impl Iterator<Item = (Interval, &T)> {
        match self {
            Self::Few(few) => {
                let first = few.partition_point(|(window, _)| window.end < end);
                Either::Left(few[first..].iter().map(|(window, value)| (*window, value)))
            }
            Self::Many(many) => {
                let entries = many.range(SortKey::first_ending_at(end)..);
                Either::Right(entries.map(|(key, value)| (key.window(), value)))
            }
        }
    }

    /// Removes the windows that end at or after `end`.
    pub(super) fn truncate(&mut self, end: Timestamp) {
        match self {
            Self::Few(few) => few.retain(|(window, _)| window.end < end),
            Self::Many(many) => drop(many.split_off(&SortKey::first_ending_at(end))),
        }
    }

    /// Visits every window, in order.
    pub(crate) fn visit_mut(&mut self, mut visit: impl FnMut(Interval, &mut T)) {
        match self {
            Self::Few(few) => {
                for (window, value) in few {
                    visit(*window, value);
                }
            }
            Self::Many(many) => {
                for (key, value) in many {
                    visit(key.window(), value);
                }
            }
        }
    }

    /// Returns the windows that end at or before `end`, in order.
    #[inline]
    pub(crate) fn until(&self, end: Timestamp) -> impl Iterator<Item = (Interval, &T)> {
        let all = match self {
            Self::Few(few) => Either::Left(few.iter().map(|(window, value)| (*window, value))),
            Self::Many(many) => {
                Either::Right(many.iter().map(|(key, value)| (key.window(), value)))
            }
        };
        all.take_while(move |(window, _)| window.end <= end)
    }
}
