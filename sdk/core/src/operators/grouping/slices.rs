//! The slicing optimisation for overlapping windows: keeps one partial aggregate (an accumulator)
//! for each key and slice, and assembles a window from its slices when the watermark passes the
//! window's end.
//!
//! *Slices* are equal stretches of event time, each wholly inside or outside any window.
//!
//! The slices are kept in `Windowed`, the same state table that holds a grouping's windows, so a
//! key's `windows` field holds slices here. A *slot* is a key's index in that table. Each key has
//! one event-time timer, whose time is its `timer` field. A key is *due* when the watermark has
//! reached that time. A key that was evicted to disk is *thawed* when it is loaded again.

use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::combine::CombineFn;
use crate::model::window::{Interval, WindowGrid};
use crate::state::{Slot, StoreConfig, Windowed};
use crate::time::Timestamp;

/// A window of one key, with the merged accumulators of its slices.
pub(super) struct AssembledWindow<K, A> {
    pub(super) key: K,
    pub(super) window: Interval,
    pub(super) total: A,
}

/// The accumulators of each key, by slice. A key's event-time timer is set for the end of the next
/// window that contains one of its slices.
pub(super) struct Slices<K, A> {
    /// The size and period of the windows.
    grid: WindowGrid,
    pub(super) state: Windowed<K, A>,
}

impl<K: Key, A: Data> Slices<K, A> {
    pub(super) fn new(grid: WindowGrid, config: StoreConfig<'_>) -> Self {
        Self {
            grid,
            state: Windowed::new(config),
        }
    }

    /// Returns the time up to which slices are no longer needed, because every window that contains
    /// them has ended by `watermark`.
    pub(super) fn floor(&self, watermark: Timestamp) -> Timestamp {
        if watermark == Timestamp::MAX {
            watermark
        } else {
            self.grid.first_window_ending_after(watermark).start
        }
    }

    /// Sets the keys' timers after the slices have been loaded from a checkpoint.
    pub(super) fn restored(&mut self, watermark: Timestamp) -> Result<()> {
        let timer = |oldest: Interval| {
            self.grid
                .first_window_ending_after(oldest.start.max(watermark))
                .end
        };
        // The first closure returns a key's event-time timer, and the second its processing-time
        // timer, which slices never have. `Timestamp::MAX` means no timer. The closures share no
        // state, hence the `()`.
        self.state.restored(
            &mut (),
            |(), _, slices| slices.first().map_or(Timestamp::MAX, timer),
            |(), _, _| Timestamp::MAX,
        )
    }

    /// Evicts keys to disk if the job is over its memory budget.
    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        // The closure returns an evicted key's processing-time timer. Slices have none.
        self.state.spill_if_needed(|_, _| Timestamp::MAX)
    }

    /// Loads some evicted keys whose timers are due. Call this when no key in memory is due.
    /// Returns false if there are no such keys.
    pub(super) fn thaw_due(&mut self) -> Result<bool> {
        self.spill_if_needed()?;
        // `None` selects the keys that are due by the watermark, and not by processing time.
        Ok(!self.state.thaw_due(None)?.is_empty())
    }

    /// Adds a partial aggregate to a slice. All the slice's windows must end after the watermark.
    pub(super) fn add<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        slot: Slot,
        slice: Interval,
        partial: A,
    ) {
        // Mark the slice as changed for the next incremental checkpoint.
        self.state.store.note_change(slot, slice.end);
        let Some((_, state)) = self.state.store.table.get_mut(slot) else {
            return;
        };
        if let Some(accumulator) = state.windows.get_mut(slice) {
            combiner.merge(accumulator, partial);
            return;
        }
        state.windows.insert(slice, partial);
        // A key whose timer fires by the end of this slice needs no new timer.
        if state.timer > slice.end {
            self.state.set_timer_no_later_than(
                slot,
                self.grid.first_window_ending_after(slice.start).end,
            );
        }
    }

    /// Assembles and returns the next window that the watermark has passed, and drops the slices
    /// that no later window needs.
    pub(super) fn next_ended<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
    ) -> Option<AssembledWindow<K, A>> {
        let (slot, key, state) = self.state.current_due_key()?;
        let key = key.clone();
        // The key's timer is at the end of the window to assemble. `next` is the following window.
        let [window, mut next] = self.grid.ending_at(state.timer);
        let mut total = combiner.empty();
        state.windows.visit_until(window.end, |partial| {
            combiner.merge(&mut total, partial.clone())
        });

        // Drop the slices before the next window, and skip ahead if that window would be empty.
        while let Some(oldest) = state.windows.first() {
            if oldest.start >= next.start && window.end != Timestamp::MAX {
                if oldest.start >= next.end {
                    next = self.grid.first_window_ending_after(oldest.start);
                }
                break;
            }
            state.windows.remove(oldest);
        }
        // Set the key's timer for the end of the next window, or remove the key if it has no slices
        // left.
        self.state.set_timer(slot, next.end);
        Some(AssembledWindow { key, window, total })
    }
}
