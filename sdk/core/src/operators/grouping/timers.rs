//! The clock time at which each window is next evaluated. A window has at most one.

use std::collections::BTreeSet;

use crate::element::{Data, Key};
use crate::model::pane::cell::Cell;
use crate::model::window::Interval;
use crate::state::{Slot, WindowMap, Windowed};
use crate::time::Timestamp;

#[derive(Default)]
pub(super) struct Alarms(BTreeSet<(Timestamp, Slot, Interval)>);

impl Alarms {
    /// Brings a window's alarm up to date with its trigger.
    #[inline]
    pub(super) fn reset<A, O>(
        &mut self,
        slot: Slot,
        window: Interval,
        cell: &mut Cell<A, O>,
        clock: Timestamp,
    ) {
        let [old, new] = cell.reset_alarm(clock);
        if old != new {
            self.0.remove(&(old, slot, window));
            self.0
                .extend((new != Timestamp::MAX).then_some((new, slot, window)));
        }
    }

    /// Cancels the alarm of a window that is merged away or forgotten.
    #[inline]
    pub(super) fn cancel<A, O>(&mut self, slot: Slot, window: Interval, cell: &mut Cell<A, O>) {
        self.reset(slot, window, cell, Timestamp::MAX);
    }

    /// Cancels the alarms of a key that leaves memory, and returns the first.
    pub(super) fn release<A, O>(
        &mut self,
        slot: Slot,
        windows: &mut WindowMap<Cell<A, O>>,
    ) -> Timestamp {
        let mut first = Timestamp::MAX;
        windows.visit_mut(|window, cell| {
            let [time, _] = cell.reset_alarm(Timestamp::MAX);
            self.0.remove(&(time, slot, window));
            first = first.min(time);
        });
        first
    }

    /// Sets the alarms afresh, after a change of slots.
    pub(super) fn rebuild<K: Key, A: Data, O: Data>(
        &mut self,
        cells: &mut Windowed<K, Cell<A, O>>,
        clock: Timestamp,
    ) {
        self.0.clear();
        for slot in cells.store.table.slots() {
            let Some((_, state)) = cells.store.table.get_mut(slot) else {
                continue;
            };
            state.windows.visit_mut(|window, cell| {
                let [_, time] = cell.reset_alarm(clock);
                self.0
                    .extend((time != Timestamp::MAX).then_some((time, slot, window)));
            });
        }
    }

    pub(super) fn next(&self) -> Option<Timestamp> {
        self.0.first().map(|&(time, ..)| time)
    }

    /// Takes an alarm that `clock` has reached.
    pub(super) fn take_due(&mut self, clock: Timestamp) -> Option<(Slot, Interval)> {
        self.next().filter(|&time| time <= clock)?;
        self.0.pop_first().map(|(_, slot, window)| (slot, window))
    }
}
