//! The times beyond which a grouping's output watermark may not move.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::time::Timestamp;

/// A multiset of times, with one for each window that holds the watermark.
#[derive(Debug, Default)]
pub(crate) struct Holds(BTreeMap<Timestamp, usize>);

impl Holds {
    /// Moves one window's hold from `held` to `time`. [`Timestamp::MAX`] stands for none.
    pub(crate) fn replace(&mut self, held: &mut Timestamp, time: Timestamp) {
        let old = std::mem::replace(held, time);
        if old == time {
            return;
        }
        if time != Timestamp::MAX {
            *self.0.entry(time).or_default() += 1;
        }
        if let Entry::Occupied(mut count) = self.0.entry(old) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub(crate) fn earliest(&self) -> Timestamp {
        self.0
            .first_key_value()
            .map_or(Timestamp::MAX, |(&time, _)| time)
    }
}
