//! One key's windows, in order of their ends.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use smallvec::SmallVec;

use crate::model::window::Interval;
use crate::time::Timestamp;

/// The length at which a sorted vector gives way to a tree.
const FEW: usize = 32;

/// Most keys have one live window, which is kept inline. A key with millions costs `log n` a step.
pub(crate) enum WindowMap<T> {
    Few(SmallVec<[(Interval, T); 1]>),
    Many(BTreeMap<Rank, T>),
}

type Rank = (Timestamp, Timestamp);

#[inline]
fn rank(window: Interval) -> Rank {
    (window.end, window.start)
}

fn unrank<T>((&(end, start), _): (&Rank, T)) -> Interval {
    Interval::new(start, end)
}

/// How many of `few` come before `window`. It searches from the back, where most elements land.
#[inline]
fn position<T>(few: &[(Interval, T)], window: Interval) -> usize {
    few.iter()
        .rposition(|&(other, _)| rank(other) < rank(window))
        .map_or(0, |before| before + 1)
}

impl<T> Default for WindowMap<T> {
    fn default() -> Self {
        Self::Few(SmallVec::new())
    }
}

impl<T> WindowMap<T> {
    pub(super) fn len(&self) -> usize {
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
                    .rfind(|(other, _)| rank(*other) <= rank(window))?;
                (*other == window).then_some(value)
            }
            Self::Many(many) => many.get_mut(&rank(window)),
        }
    }

    /// Adds a window that is absent.
    #[inline]
    pub(crate) fn insert(&mut self, window: Interval, value: T) -> &mut T {
        if let Self::Few(few) = self
            && few.len() == FEW
        {
            *self = Self::Many(
                few.drain(..)
                    .map(|(window, value)| (rank(window), value))
                    .collect(),
            );
        }
        match self {
            Self::Few(few) => {
                let at = position(few, window);
                if at == few.len() {
                    few.push((window, value))
                } else {
                    few.insert(at, (window, value))
                }
                &mut few[at].1
            }
            Self::Many(many) => many.entry(rank(window)).or_insert(value),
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
                    few.shrink_to_fit();
                }
                Some(value)
            }
            Self::Many(many) => many.remove(&rank(window)),
        }
    }

    /// The window that ends first.
    #[inline]
    pub(crate) fn first(&self) -> Option<Interval> {
        match self {
            Self::Few(few) => few.first().map(|&(window, _)| window),
            Self::Many(many) => many.first_key_value().map(unrank),
        }
    }

    /// The window that ends last, if that is at hand without a search.
    #[inline]
    pub(super) fn peek_last(&self) -> Option<Interval> {
        match self {
            Self::Few(few) => few.last().map(|&(window, _)| window),
            Self::Many(_) => None,
        }
    }

    /// A number that takes reading the windows to work out, if they are at hand without a search.
    #[inline]
    pub(super) fn touch(&self) -> i64 {
        match self {
            Self::Few(few) => few
                .iter()
                .step_by(2)
                .fold(0, |sum, (window, _)| sum ^ window.end.as_micros()),
            Self::Many(_) => 0,
        }
    }

    /// The first window that comes after `window`.
    #[inline]
    pub(crate) fn after(&self, window: Interval) -> Option<Interval> {
        match self {
            Self::Few(few) => few
                .iter()
                .map(|&(other, _)| other)
                .find(|&other| rank(other) > rank(window)),
            Self::Many(many) => many
                .range((Excluded(rank(window)), Unbounded))
                .next()
                .map(unrank),
        }
    }

    /// The last window that comes before `window`, and the first that does not.
    #[inline]
    pub(crate) fn around(&self, window: Interval) -> [Option<Interval>; 2] {
        match self {
            Self::Few(few) => {
                let at = position(few, window);
                [at.wrapping_sub(1), at].map(|at| few.get(at).map(|&(other, _)| other))
            }
            Self::Many(many) => [
                many.range(..rank(window)).next_back().map(unrank),
                many.range(rank(window)..).next().map(unrank),
            ],
        }
    }

    /// The windows that end at or after `end`, in order.
    #[inline]
    pub(super) fn since(&self, end: Timestamp) -> impl Iterator<Item = (Interval, &T)> {
        let (few, many) = match self {
            Self::Few(few) => (&few[..], None),
            Self::Many(many) => (&[][..], Some(many.range((end, Timestamp::MIN)..))),
        };
        let few = few
            .iter()
            .filter(move |(window, _)| window.end >= end)
            .map(|(window, value)| (*window, value));
        few.chain(
            many.into_iter()
                .flatten()
                .map(|entry| (unrank(entry), entry.1)),
        )
    }

    /// Removes the windows that end at or after `end`.
    pub(super) fn truncate(&mut self, end: Timestamp) {
        match self {
            Self::Few(few) => few.retain(|(window, _)| window.end < end),
            Self::Many(many) => drop(many.split_off(&(end, Timestamp::MIN))),
        }
    }

    /// Visits every window, in order.
    pub(crate) fn visit_mut(&mut self, mut visit: impl FnMut(Interval, &mut T)) {
        match self {
            Self::Few(few) => few
                .iter_mut()
                .for_each(|(window, value)| visit(*window, value)),
            Self::Many(many) => many
                .iter_mut()
                .for_each(|(rank, value)| visit(unrank((rank, ())), value)),
        }
    }

    /// Visits the windows that end by `end`, in order.
    #[inline]
    pub(crate) fn visit_until(&self, end: Timestamp, mut visit: impl FnMut(&T)) {
        match self {
            Self::Few(few) => few
                .iter()
                .take_while(|(window, _)| window.end <= end)
                .for_each(|(_, value)| visit(value)),
            Self::Many(many) => many
                .range(..=(end, Timestamp::MAX))
                .for_each(|(_, value)| visit(value)),
        }
    }
}
