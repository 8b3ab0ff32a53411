//! A map from one key's windows to their state, in the order of the windows' ends.

use either::Either;
use smallvec::SmallVec;

use super::window_tree::{WindowTree, sort_key};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The most windows in the sorted vector. A key with more windows uses a tree.
const MAX_VECTOR_WINDOWS: usize = 32;

/// A map from windows to values, ordered by the windows' ends and then by their starts.
pub(crate) enum WindowMap<T> {
    /// A sorted vector. Most keys have one unexpired window, which is stored inline.
    Few(SmallVec<[(Interval, T); 1]>),
    /// A tree, in which an operation costs O(log n) even for a key with millions of windows.
    Many(Box<WindowTree<T>>),
}

/// Returns how many windows of `few` come before `window`. The search starts at the back, because
/// most elements belong to the latest windows.
#[inline]
fn position<T>(few: &[(Interval, T)], window: Interval) -> usize {
    // `sort_key` orders windows by their ends and then by their starts.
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
            Self::Many(many) => many.get_mut(window),
        }
    }

    /// Returns a window's value. If the window is not in the map, it is added with the default.
    #[inline]
    pub(crate) fn get_or_default(&mut self, window: Interval) -> &mut T
    where
        T: Default,
    {
        let at = match self {
            Self::Few(few) => few.iter().rposition(|(other, _)| *other == window),
            Self::Many(_) => None,
        };
        match (self, at) {
            (Self::Few(few), Some(at)) => &mut few[at].1,
            (Self::Many(many), _) => many.get_or_insert_with(window, T::default),
            (map, None) => map.insert(window, T::default()),
        }
    }

    /// Adds a window that is not in the map, and returns the window's value.
    #[inline]
    pub(crate) fn insert(&mut self, window: Interval, value: T) -> &mut T {
        if let Self::Few(few) = self
            && few.len() == MAX_VECTOR_WINDOWS
        {
            let mut many = Box::new(WindowTree::new());
            while let Some((window, value)) = few.pop() {
                many.get_or_insert_with(window, || value);
            }
            *self = Self::Many(many);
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
            Self::Many(many) => many.get_or_insert_with(window, || value),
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
            Self::Many(many) => many.remove(window),
        }
    }

    /// Returns the window that ends first.
    #[inline]
    pub(crate) fn first(&self) -> Option<Interval> {
        match self {
            Self::Few(few) => few.first().map(|&(window, _)| window),
            Self::Many(many) => many.first(),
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
            Self::Many(many) => many.after(window),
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
            Self::Many(many) => many.around(window),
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
            Self::Many(many) => Either::Right(many.since(end)),
        }
    }

    /// Removes the windows that end at or after `end`.
    pub(super) fn truncate(&mut self, end: Timestamp) {
        match self {
            Self::Few(few) => few.retain(|(window, _)| window.end < end),
            Self::Many(many) => many.truncate(end),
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
            Self::Many(many) => many.visit_mut(visit),
        }
    }

    /// Returns the windows that end at or before `end`, in order.
    #[inline]
    pub(crate) fn until(&self, end: Timestamp) -> impl Iterator<Item = (Interval, &T)> {
        let all = match self {
            Self::Few(few) => Either::Left(few.iter().map(|(window, value)| (*window, value))),
            Self::Many(many) => Either::Right(many.since(Timestamp::MIN)),
        };
        all.take_while(move |(window, _)| window.end <= end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_map_agrees_with_a_plain_one_while_it_grows_and_shrinks() {
        let window = |end| Interval::new(Timestamp::MIN, Timestamp::from_micros(end));
        let mut random = SmallRng::seed_from_u64(1);
        let mut map = WindowMap::<u32>::default();
        let mut expected = BTreeMap::<i64, u32>::new();
        for step in 0..6000 {
            let end = random.random_range(0..200);
            let is_growing = step / 1000 % 2 == 0;
            if step % 1500 == 1499 {
                map.truncate(window(end).end);
                expected.split_off(&end);
            } else if random.random_bool(if is_growing { 0.9 } else { 0.05 }) {
                *map.get_or_default(window(end)) += step;
                *expected.entry(end).or_default() += step;
            } else {
                assert_eq!(map.remove(window(end)), expected.remove(&end));
            }
            let plain = expected.iter().map(|(&end, value)| (window(end), value));
            assert!(map.until(Timestamp::MAX).eq(plain), "step {step}");
        }
    }
}
