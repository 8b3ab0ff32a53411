//! The processing-time timers of the windows of a grouping, which is a step that groups or combines
//! by key and window.
//!
//! Each window has at most one timer, set for the time at which its trigger must next be evaluated.
//! The window's state stores that time as its "alarm". [`Timestamp::MAX`] means no timer.
//!
//! A *slot* is a key's index in the state table. `reset_alarm` moves a window's alarm to its
//! trigger's first *deadline* (a processing time at which the trigger may fire) after the given
//! time, and returns the old alarm and the new one. No deadline follows `Timestamp::MAX`, so
//! passing that time cancels the alarm.

use std::collections::BTreeSet;

use crate::element::{Data, Key};
use crate::model::pane::window_state::WindowState;
use crate::model::window::Interval;
use crate::state::{Slot, WindowMap, Windowed};
use crate::time::Timestamp;

/// The pending timers in firing order. Each entry is a time, the slot of a key, and a window.
#[derive(Default)]
pub(super) struct ProcessingTimeTimers(BTreeSet<(Timestamp, Slot, Interval)>);

impl ProcessingTimeTimers {
    /// Moves a window's timer to its trigger's first deadline after the processing time `clock`.
    #[inline]
    pub(super) fn reset<A, O>(
        &mut self,
        slot: Slot,
        window: Interval,
        window_state: &mut WindowState<A, O>,
        clock: Timestamp,
    ) {
        let [old, new] = window_state.reset_alarm(clock);
        if old != new {
            self.0.remove(&(old, slot, window));
            if new != Timestamp::MAX {
                self.0.insert((new, slot, window));
            }
        }
    }

    /// Cancels the timer of a window that is merged away or removed.
    #[inline]
    pub(super) fn cancel<A, O>(
        &mut self,
        slot: Slot,
        window: Interval,
        window_state: &mut WindowState<A, O>,
    ) {
        self.reset(slot, window, window_state, Timestamp::MAX);
    }

    /// Cancels the timers of a key that is evicted from memory, and returns the earliest of their
    /// times.
    pub(super) fn cancel_all<A, O>(
        &mut self,
        slot: Slot,
        windows: &mut WindowMap<WindowState<A, O>>,
    ) -> Timestamp {
        let mut first = Timestamp::MAX;
        windows.visit_mut(|window, window_state| {
            let [time, _] = window_state.reset_alarm(Timestamp::MAX);
            self.0.remove(&(time, slot, window));
            first = first.min(time);
        });
        first
    }

    /// Sets all timers again, after the keys have moved to different slots.
    pub(super) fn rebuild<K: Key, A: Data, O: Data>(
        &mut self,
        window_states: &mut Windowed<K, WindowState<A, O>>,
        clock: Timestamp,
    ) {
        self.0.clear();
        for slot in window_states.store.table.slots() {
            let Some((_, state)) = window_states.store.table.get_mut(slot) else {
                continue;
            };
            state.windows.visit_mut(|window, window_state| {
                let [_, time] = window_state.reset_alarm(clock);
                if time != Timestamp::MAX {
                    self.0.insert((time, slot, window));
                }
            });
        }
    }

    /// Returns the time of the earliest timer.
    pub(super) fn next(&self) -> Option<Timestamp> {
        self.0.first().map(|&(time, ..)| time)
    }

    /// Removes the earliest timer if it is due at the processing time `clock`, and returns its
    /// key's slot and its window.
    pub(super) fn take_due(&mut self, clock: Timestamp) -> Option<(Slot, Interval)> {
        if self.next()? > clock {
            return None;
        }
        self.0.pop_first().map(|(_, slot, window)| (slot, window))
    }
}
