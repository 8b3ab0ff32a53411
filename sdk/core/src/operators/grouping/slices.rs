//! Keeps partials of overlapping windows once, by slice, and assembles each window as it becomes past.

use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::combine::CombineFn;
use crate::model::window::{Grid, Interval};
use crate::state::{Backing, Slot, Windowed};
use crate::time::Timestamp;

/// A key wakes at the end of the next window that has one of its slices.
pub(super) struct Slices<K, A> {
    grid: Grid,
    pub(super) state: Windowed<K, A>,
}

impl<K: Key, A: Data> Slices<K, A> {
    pub(super) fn new(grid: Grid, backing: Backing<'_>) -> Self {
        Self {
            grid,
            state: Windowed::new(backing),
        }
    }

    /// The slices that end by this are in no window that `watermark` leaves to come.
    pub(super) fn floor(&self, watermark: Timestamp) -> Timestamp {
        if watermark == Timestamp::MAX {
            watermark
        } else {
            self.grid.next_to_end(watermark).start
        }
    }

    /// Carries on with the slices that were loaded.
    pub(super) fn restored(&mut self, watermark: Timestamp) -> Result<()> {
        let wake = |oldest: Interval| self.grid.next_to_end(oldest.start.max(watermark)).end;
        self.state.restored(
            &mut (),
            |(), _, slices| slices.first().map_or(Timestamp::MAX, wake),
            |(), _, _| Timestamp::MAX,
        )
    }

    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        self.state.spill_if_needed(|_, _| Timestamp::MAX)
    }

    /// When no key in memory is left to visit: thaws some that are due. Returns false if there are none.
    pub(super) fn thaw_due(&mut self) -> Result<bool> {
        self.spill_if_needed()?;
        Ok(!self.state.thaw_due(None)?.is_empty())
    }

    /// Adds a partial, all of whose windows lie ahead of the watermark.
    pub(super) fn add<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        slot: Slot,
        slice: Interval,
        partial: A,
    ) {
        self.state.store.note_change(slot, slice.end);
        let Some((_, state)) = self.state.store.table.get_mut(slot) else {
            return;
        };
        if let Some(accumulator) = state.windows.get_mut(slice) {
            return combiner.merge(accumulator, partial);
        }
        state.windows.insert(slice, partial);
        // A key that wakes before the first window of the slice ends needs no new timer.
        if state.wake > slice.end {
            self.state
                .wake_by(slot, self.grid.next_to_end(slice.start).end);
        }
    }

    /// The next window that the current watermark step makes past, with all that its slices hold.
    pub(super) fn next_past<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
    ) -> Option<(K, Interval, A)> {
        let (slot, key, state) = self.state.visiting()?;
        let (key, [window, mut next]) = (key.clone(), self.grid.ending_at(state.wake));
        let mut total = combiner.empty();
        state.windows.visit_until(window.end, |partial| {
            combiner.merge(&mut total, partial.clone())
        });

        while let Some(oldest) = state.windows.first() {
            if oldest.start >= next.start && window.end != Timestamp::MAX {
                if oldest.start >= next.end {
                    next = self.grid.next_to_end(oldest.start);
                }
                break;
            }
            state.windows.remove(oldest);
        }
        self.state.sleep(slot, next.end);
        Some((key, window, total))
    }
}
