//! All the live windows of one grouper: finds or merges each element's window, keeps the timers, and
//! drives the pane machine when one comes due.

use std::sync::Arc;

use super::alarms::Alarms;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::status::{OperatorStatus, width};
use crate::model::batch::Batch;
use crate::model::combine::CombineFn;
use crate::model::pane::cell::Cell;
use crate::model::pane::holds::Holds;
use crate::model::pane::machine::{Arrival, Clocks, Effects, Fate, PaneMachine, Rules};
use crate::model::window::{Interval, WindowFn};
use crate::state::{Backing, Lookup, Slot, WindowMap, Windowed};
use crate::time::Timestamp;

pub(super) struct Windows<K, V, C: CombineFn<V>> {
    pub(super) machine: PaneMachine<C>,
    pub(super) cells: Windowed<K, Cell<C::Accumulator, C::Output>>,
    pub(super) now: Clocks,
    /// The windows that end by this have expired. It never falls, even if a restore raises the lateness.
    pub(super) expired: Timestamp,
    /// The panes fired and not yet sent on.
    pub(super) panes: Batch<(K, C::Output)>,
    /// The window function, if windows merge.
    merging: Option<Arc<dyn WindowFn>>,
    /// Whether evaluation waits for [`Self::settle`], so that an earlier grouping's firing arrives whole.
    defers: bool,
    /// Whether something was added since, and which windows were then ready.
    is_settled: bool,
    unsettled: Vec<(Slot, Interval)>,
    alarms: Alarms,
    /// The windows left to evaluate in the current step, last first.
    agenda: Vec<(Slot, Interval)>,
    /// The clock before the current step, up to which every alarm has gone off.
    rung_until: Timestamp,
    /// The watermark before the current step. Between steps it is the watermark.
    before: Timestamp,
    /// The last window of the key being visited that the current step has made past.
    visited: Option<Interval>,
    fx: Effects<C::Output>,
    /// The longest merged window that has been added to, with its key and the window that was added.
    longest: Option<(Slot, [Interval; 2])>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Windows<K, V, C> {
    pub(super) fn new(
        machine: PaneMachine<C>,
        merging: Option<Arc<dyn WindowFn>>,
        defers: bool,
        backing: Backing<'_>,
    ) -> Self {
        Self {
            machine,
            cells: Windowed::new(backing),
            expired: Timestamp::MIN,
            now: Clocks {
                watermark: Timestamp::MIN,
                clock: Timestamp::MIN,
            },
            panes: Batch::default(),
            merging,
            defers,
            is_settled: true,
            unsettled: Vec::new(),
            alarms: Alarms::default(),
            agenda: Vec::new(),
            rung_until: Timestamp::MIN,
            before: Timestamp::MIN,
            visited: None,
            fx: Effects::default(),
            longest: None,
        }
    }

    /// Carries on with the cells that were loaded. A step to the same watermark must follow, which closes the
    /// windows that a lower lateness has expired.
    pub(super) fn restored(&mut self, now: Clocks, expired: Timestamp) -> Result<()> {
        (self.now, self.before, self.rung_until, self.expired) =
            (now, now.watermark, now.clock, expired);
        let rules = &self.machine.rules;
        self.cells.restored(
            &mut (&mut self.alarms, &mut self.fx.holds),
            |(alarms, holds), slot, windows| {
                windows.visit_mut(|window, cell| {
                    rules.restored(cell, window, holds);
                    alarms.reset(slot, window, cell, now.clock);
                });
                next_visit(
                    rules,
                    windows.first(),
                    windows.after(Interval::new(Timestamp::MAX, now.watermark)),
                )
            },
            |(alarms, _), slot, windows| alarms.release(slot, windows),
        )
    }

    /// The slot of a key that was looked up, which is added if it is new.
    #[inline(always)]
    pub(super) fn slot(&mut self, lookup: Lookup, key: &K) -> Result<Slot> {
        let (slot, is_thawed) = self.cells.slot(lookup, key)?;
        if is_thawed {
            self.revive(slot);
        }
        Ok(slot)
    }

    /// Sets the alarms of a key that was cold. Its holds have stayed in force.
    #[cold]
    fn revive(&mut self, slot: Slot) {
        let Some((_, state)) = self.cells.store.table.get_mut(slot) else {
            return;
        };
        state.windows.visit_mut(|window, cell| {
            self.machine
                .rules
                .restored(cell, window, &mut Holds::default());
            self.alarms.reset(slot, window, cell, self.rung_until);
        });
    }

    /// Evicts keys if the job is over its budget, unless some are being worked on.
    #[inline]
    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        if self.cells.store.is_unchecked() && self.agenda.is_empty() && self.unsettled.is_empty() {
            self.cells
                .spill_if_needed(|slot, windows| self.alarms.release(slot, windows))?;
        }
        Ok(())
    }

    /// As [`Windowed::thaw_due`].
    fn thaw_due(&mut self, clock: Option<Timestamp>) -> Result<bool> {
        if !self.cells.store.has_cold() {
            return Ok(false);
        }
        self.spill_if_needed()?;
        let slots = self.cells.thaw_due(clock)?;
        slots.iter().for_each(|&slot| self.revive(slot));
        Ok(!slots.is_empty())
    }

    /// Begins a watermark step.
    pub(super) fn advance_watermark(&mut self, watermark: Timestamp) {
        let lateness = if watermark == Timestamp::MAX {
            0
        } else {
            self.machine.rules.lateness
        };
        (self.now.watermark, self.expired) =
            (watermark, self.expired.max(watermark.plus(-lateness)));
    }

    /// The watermark that later steps may see.
    pub(super) fn output_watermark(&self) -> Timestamp {
        self.before.min(self.fx.holds.earliest())
    }

    /// Whether a window holds the output watermark.
    pub(super) fn holds(&self) -> bool {
        self.fx.holds.earliest() != Timestamp::MAX
    }

    pub(super) fn report_status(&mut self, status: &mut OperatorStatus) {
        let (table, watermark) = (&self.cells.store.table, self.now.watermark);
        self.longest.take_if(|(slot, [whole, _])| {
            whole.end <= watermark
                || table
                    .get(*slot)
                    .is_none_or(|(_, state)| state.windows.around(*whole)[1] != Some(*whole))
        });
        (status.input_watermark, status.watermark) =
            (Some(watermark), Some(self.output_watermark()));
        (status.session, status.next) = (
            self.longest.map(|(_, windows)| windows),
            self.cells.next_wake(),
        );
        let what = if self.merging.is_some() {
            "an open session"
        } else {
            "a window with a pane still to come"
        };
        status.add_hold(self.fx.holds.earliest(), what);
        status.add_state(self.cells.store.size());
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.alarms
            .next()
            .into_iter()
            .chain(self.cells.store.next_cold(1))
            .min()
    }

    /// Adds something to a window that has not expired, after merging, and evaluates the trigger.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        slot: Slot,
        mut window: Interval,
        arrival: Arrival<V, C::Accumulator>,
        time: Timestamp,
    ) -> Result<()> {
        let (machine, fx) = (&self.machine, &mut self.fx);
        let now = Clocks {
            watermark: self.before,
            ..self.now
        };
        let Some((_, state)) = self.cells.store.table.get_mut(slot) else {
            return Ok(());
        };
        let own = window;
        let mut merged = match &self.merging {
            Some(function) => take_over(
                &**function,
                &mut state.windows,
                &mut window,
                |content, other, mut cell| {
                    self.alarms.cancel(slot, other, &mut cell);
                    match content {
                        Some(content) => machine.merge(content, cell, fx),
                        None => *content = Some(cell),
                    }
                },
            ),
            None => None,
        };
        if window != own
            && self
                .longest
                .is_none_or(|(_, [longest, _])| width(window) > width(longest))
        {
            self.longest = Some((slot, [window, own]));
        }
        merged
            .iter_mut()
            .for_each(|cell| machine.merged(cell, window, now));
        let (cell, is_new) = match state.windows.get_mut(window) {
            Some(cell) => (cell, false),
            None => (
                state.windows.insert(
                    window,
                    merged.unwrap_or_else(|| Cell::new(machine.combiner.empty())),
                ),
                true,
            ),
        };
        machine.add(cell, window, (arrival, time), now, fx)?;
        self.alarms.reset(slot, window, cell, now.clock);
        let ready = machine.is_ready(cell, window, now);

        self.cells.store.note_change(
            slot,
            if self.merging.is_some() {
                window.start
            } else {
                window.end
            },
        );
        if is_new {
            let past = now.watermark >= window.end;
            self.cells.wake_by(
                slot,
                if past {
                    machine.rules.expiry(window)
                } else {
                    window.end
                },
            );
        }
        self.is_settled = !self.defers;
        match (ready, self.defers) {
            (true, true) => self.unsettled.push((slot, window)),
            (true, false) => self.evaluate(slot, window)?,
            (false, _) => {}
        }
        Ok(())
    }

    /// Takes on-time values that were kept apart until the current watermark step, or until a checkpoint.
    #[inline(always)]
    pub(super) fn add_assembled(
        &mut self,
        key: K,
        window: Interval,
        total: C::Accumulator,
    ) -> Result<()> {
        let store = &self.cells.store;
        let is_absent = || {
            store.is_empty()
                || (!store.has_cold()
                    && store.table.find(store.table.look_up(&key), &key).is_none())
        };
        if self.now.watermark >= self.machine.rules.expiry(window) && is_absent() {
            self.machine
                .only_pane(total, window, self.before)?
                .map(|value| (key, value))
                .append_to(&mut self.panes);
            return Ok(());
        }
        self.keep_assembled(&key, window, total)
    }

    /// The same for several keys of one window.
    pub(super) fn add_all_assembled(
        &mut self,
        window: Interval,
        mut totals: impl ExactSizeIterator<Item = (K, C::Accumulator)>,
    ) -> Result<()> {
        if self.now.watermark < self.machine.rules.expiry(window) || !self.cells.store.is_empty() {
            return totals.try_for_each(|(key, total)| self.add_assembled(key, window, total));
        }
        let Some((key, total)) = totals.next() else {
            return Ok(());
        };
        self.add_assembled(key, window, total)?;
        self.panes.values.reserve(totals.len());
        for (key, total) in totals {
            self.panes.values.push((
                key,
                self.machine.only_pane(total, window, self.before)?.value,
            ));
        }
        self.panes.repeat_last_row();
        Ok(())
    }

    #[inline(never)]
    fn keep_assembled(&mut self, key: &K, window: Interval, total: C::Accumulator) -> Result<()> {
        let (slot, is_settled) = (
            self.slot(self.cells.store.table.look_up(key), key)?,
            self.is_settled,
        );
        self.add(slot, window, Arrival::Partial(total), window.start)?;
        self.is_settled = is_settled;
        self.spill_if_needed()
    }

    fn evaluate(&mut self, slot: Slot, window: Interval) -> Result<()> {
        let Some((key, state)) = self.cells.store.table.get_mut(slot) else {
            return Ok(());
        };
        let Some(cell) = state.windows.get_mut(window) else {
            return Ok(());
        };
        let fate = self
            .machine
            .evaluate(cell, window, self.before, self.now, &mut self.fx)?;
        emit(key, &mut self.fx, &mut self.panes);
        self.alarms.reset(slot, window, cell, self.now.clock);
        if fate == Fate::Emptied {
            self.alarms.cancel(slot, window, cell);
            self.cells.forget(slot, window);
        } else {
            self.cells.store.note_change(slot, window.end);
        }
        Ok(())
    }

    /// Puts the windows whose evaluation was deferred on the agenda. Returns whether there were any.
    pub(super) fn settle(&mut self) -> bool {
        self.is_settled = true;
        self.agenda.append(&mut self.unsettled);
        self.order_agenda();
        !self.agenda.is_empty()
    }

    /// Whether no firing of an earlier grouping can be half added.
    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Begins a clock step.
    pub(super) fn advance_clock(&mut self, clock: Timestamp) {
        self.now.clock = self.now.clock.max(clock);
        self.agenda
            .extend(std::iter::from_fn(|| self.alarms.take_due(clock)));
        self.order_agenda();
    }

    /// A window is evaluated at most once in a step.
    fn order_agenda(&mut self) {
        self.agenda.sort_unstable_by(|a, b| b.cmp(a));
        self.agenda.dedup();
    }

    /// Evaluates the next window on the agenda. Returns false if there is none.
    pub(super) fn evaluate_next(&mut self) -> Result<bool> {
        let Some((slot, window)) = self.agenda.pop() else {
            let has_thawed = self.thaw_due(Some(self.now.clock))?;
            if has_thawed {
                self.advance_clock(self.now.clock)
            } else {
                self.rung_until = self.now.clock
            }
            return Ok(has_thawed);
        };
        self.evaluate(slot, window).map(|()| true)
    }

    /// Deals with the next window that the current watermark step makes past or expired. Returns false,
    /// and ends the step, if there is none.
    pub(super) fn visit_next(&mut self) -> Result<bool> {
        let (rules, watermark) = (&self.machine.rules, self.now.watermark);
        let Some((slot, key, state)) = self.cells.visiting() else {
            if self.thaw_due(None)? {
                return Ok(true);
            }
            (self.before, self.is_settled) = (watermark, true);
            if self.unsettled.is_empty() && self.cells.shrink() {
                self.alarms.rebuild(&mut self.cells, self.now.clock);
            }
            return Ok(false);
        };
        let first = state.windows.first();
        if let Some(window) = first.filter(|&window| watermark >= rules.expiry(window))
            && let Some(mut cell) = state.windows.remove(window)
        {
            self.alarms.cancel(slot, window, &mut cell);
            self.machine
                .close(cell, window, self.before, &mut self.fx)?;
            emit(key, &mut self.fx, &mut self.panes);
            return Ok(true);
        }
        match state.windows.after(
            self.visited
                .take()
                .unwrap_or(Interval::new(Timestamp::MAX, self.before)),
        ) {
            Some(window) if watermark >= window.end => {
                self.evaluate(slot, window)?;
                self.visited = self.cells.store.table.get(slot).map(|_| window);
            }
            ahead => self.cells.sleep(slot, next_visit(rules, first, ahead)),
        }
        Ok(true)
    }
}

/// When a key next needs a visit, given its first window and the first that is not past.
#[inline]
fn next_visit(rules: &Rules, first: Option<Interval>, ahead: Option<Interval>) -> Timestamp {
    let wakes = [
        ahead.map(|window| window.end),
        first.map(|window| rules.expiry(window)),
    ];
    wakes.into_iter().flatten().min().unwrap_or(Timestamp::MAX)
}

/// Grows `window` over the live windows that it merges with, takes them out, and returns what `absorb`
/// makes of them. If it merely falls within one of them, it becomes that one, which stays.
#[inline]
fn take_over<T>(
    function: &dyn WindowFn,
    live: &mut WindowMap<T>,
    window: &mut Interval,
    mut absorb: impl FnMut(&mut Option<T>, Interval, T),
) -> Option<T> {
    let mut content = None;
    loop {
        let neighbours = live.around(*window);
        let same = neighbours[1].filter(|other| other == window);
        let merges = |&other: &Interval| function.should_merge(other, *window);
        let Some(other) = same.or_else(|| neighbours.into_iter().flatten().find(merges)) else {
            break;
        };
        *window = window.span(other);
        if content.is_none() && *window == other {
            return None;
        }
        absorb(&mut content, other, live.remove(other)?);
    }
    content
}

#[inline]
fn emit<K: Clone, O>(key: &K, fx: &mut Effects<O>, panes: &mut Batch<(K, O)>) {
    fx.panes
        .drain(..)
        .for_each(|pane| pane.map(|value| (key.clone(), value)).append_to(panes));
}
