//! The slicing optimisation for overlapping windows: keeps one partial aggregate (an accumulator)
//! for each key and slice, and assembles a window from its slices when the watermark passes the
//! window's end.
//!
//! *Slices* are equal stretches of event time, each wholly inside or outside any window.
//!
//! The slices are kept in `Windowed`, the type of state table that also holds the windows of a
//! `group_by_key` or a combine, so a key's `windows` field holds slices here. A *slot* is a key's
//! index in that table. Each key has one event-time timer, whose time is its `timer` field. A key
//! is *due* when the watermark has reached that time. A key that was evicted to disk is *thawed*
//! when it is loaded again.

use std::borrow::Cow;

use super::two_stacks::{TwoStacks, merge_between, merge_until};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::combine::CombineFn;
use crate::model::window::{Interval, WindowGrid};
use crate::state::{Slot, StoreConfig, WindowMap, Windowed};
use crate::time::Timestamp;

/// The number of slices up to which a key's windows are assembled by merging all their slices. A
/// window with more slices uses `SharedAggregates`.
const MAX_SLICES_TO_MERGE: usize = 16;

/// The limit that replaces `MAX_SLICES_TO_MERGE` if the combiner can subtract and its accumulators
/// own heap memory, which makes them slow to copy.
const MAX_LARGE_SLICES_TO_MERGE: usize = 3;

/// The aggregates that a key's consecutive windows share, so that the cost of a window does not
/// grow with its number of slices.
pub(super) enum SharedAggregates<A> {
    /// The aggregate of the key's slices up to `end`, for a combiner that can subtract. A slice is
    /// subtracted from the total when the windows have moved past it.
    RunningTotal { total: A, end: Timestamp },
    /// The aggregates of two-stack aggregation, for a combiner that cannot subtract.
    TwoStacks(TwoStacks<A>),
}

/// Returns the aggregate of a key's next window. `slices` must have no slice before that window.
#[inline]
fn assemble<'a, V, C: CombineFn<V>>(
    combiner: &C,
    slices: &WindowMap<C::Accumulator>,
    shared: &'a mut Option<Box<SharedAggregates<C::Accumulator>>>,
    window: Interval,
) -> Cow<'a, C::Accumulator> {
    // Two stacks serve only a limited range of windows, and are rebuilt after that range.
    shared.take_if(
        |shared| matches!(&**shared, SharedAggregates::TwoStacks(stacks) if !stacks.covers(window)),
    );
    let max_slices = if std::mem::needs_drop::<C::Accumulator>() && combiner.can_subtract() {
        MAX_LARGE_SLICES_TO_MERGE
    } else {
        MAX_SLICES_TO_MERGE
    };
    if shared.is_none()
        && slices.len() > max_slices
        && slices.until(window.end).nth(max_slices).is_some()
    {
        *shared = Some(Box::new(if combiner.can_subtract() {
            SharedAggregates::RunningTotal {
                total: combiner.empty(),
                end: window.start,
            }
        } else {
            SharedAggregates::TwoStacks(TwoStacks::new(combiner, slices, window.end))
        }));
    }
    match shared.as_deref_mut() {
        Some(SharedAggregates::RunningTotal { total, end }) => {
            merge_between(combiner, total, slices, *end, window.end);
            *end = window.end;
            Cow::Borrowed(total)
        }
        Some(SharedAggregates::TwoStacks(stacks)) => {
            Cow::Owned(stacks.assemble(combiner, slices, window))
        }
        None => Cow::Owned(merge_until(combiner, slices, window.end)),
    }
}

/// The accumulators of each key, by slice. A key's event-time timer is set for the end of the next
/// window that contains one of its slices.
pub(super) struct Slices<K, A> {
    /// The size and period of the windows.
    grid: WindowGrid,
    /// The state table. A key's `cache` field holds its `SharedAggregates`, if it has any.
    pub(super) state: Windowed<K, A, Option<Box<SharedAggregates<A>>>>,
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
        // timer, which slices never have. `Timestamp::MAX` means no timer. The first argument is
        // state that the closures share, and they need none.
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

    /// Finds the next window whose end the watermark has reached, calls `take` with the window's
    /// key, bounds and aggregate, and drops the slices that no later window needs. Returns false if
    /// there is no such window.
    pub(super) fn take_next_ended<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        take: impl FnOnce(K, Interval, Cow<'_, A>) -> Result<()>,
    ) -> Result<bool> {
        let Some((slot, key, state)) = self.state.current_due_key() else {
            return Ok(false);
        };
        // The key's timer is at the end of the window to assemble. `next` is the following window.
        let [window, mut next] = self.grid.ending_at(state.timer);
        take(
            key.clone(),
            window,
            assemble(combiner, &state.windows, &mut state.cache, window),
        )?;

        // Drop the slices before the next window, and skip ahead if that window would be empty.
        while let Some(oldest) = state.windows.first() {
            if oldest.start >= next.start && window.end != Timestamp::MAX {
                if oldest.start >= next.end {
                    next = self.grid.first_window_ending_after(oldest.start);
                }
                break;
            }
            if let Some(partial) = state.windows.remove(oldest)
                && let Some(SharedAggregates::RunningTotal { total, end }) =
                    state.cache.as_deref_mut()
                && oldest.end <= *end
            {
                combiner.subtract(total, &partial);
            }
        }
        // Set the key's timer for the end of the next window, or remove the key if it has no slices
        // left.
        self.state.set_timer(slot, next.end);
        Ok(true)
    }
}
