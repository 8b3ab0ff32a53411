//! Watermark holds: the times beyond which the output watermark of a grouping (a step that groups
//! by key and window) may not advance. A window sets a hold so that the output that it has yet to
//! emit is not late.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::time::Timestamp;

/// A multiset of times, with one time for each window that holds the watermark back. The map gives
/// the number of windows for each time.
#[derive(Debug, Default)]
pub(crate) struct Holds(BTreeMap<Timestamp, usize>);

impl Holds {
    /// Moves one window's hold from `held` to `time`, and updates `held`. [`Timestamp::MAX`] stands
    /// for no hold.
    #[inline]
    pub(crate) fn replace(&mut self, held: &mut Timestamp, time: Timestamp) {
        let old = std::mem::replace(held, time);
        if old != time {
            self.move_hold(old, time);
        }
    }

    fn move_hold(&mut self, old: Timestamp, time: Timestamp) {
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

    /// Returns the earliest hold, or [`Timestamp::MAX`] if there is none.
    pub(crate) fn earliest(&self) -> Timestamp {
        self.0
            .first_key_value()
            .map_or(Timestamp::MAX, |(&time, _)| time)
    }
}
