//! The unexpired windows of one grouper, the operator that groups by key and window after the
//! shuffle. This code finds or merges each element's window, keeps the timers, and calls the pane
//! machine when a timer is due.
//!
//! The *pane machine* applies the trigger and the accumulation mode to one key and window. A *slot*
//! is a key's index in the state table. A *cold* key has been evicted to disk, and is *thawed* when
//! it is loaded again. `now.watermark` is the input watermark. To *visit* a key is to handle its
//! event-time timer, by firing its windows that have ended and *closing* those that have expired,
//! which emits any last pane and frees their state.
//!
//! A key's event-time timer is called its *wake* time. An upstream *firing* is a new pane from an
//! earlier grouping, with the *retractions* that cancel the panes it replaces. A *partial
//! aggregate* is an accumulator of values that were combined earlier. An *on-time value* arrived
//! before its window's end. The grouper may keep on-time values outside this table, in its *buffer*
//! (ungrouped, by window) or its *slices* (accumulators that overlapping windows share). It later
//! adds the values of each key and window here as one *assembled* accumulator.
//! `clock` means processing time.

use std::borrow::Cow;
use std::sync::Arc;

use super::timers::ProcessingTimeTimers;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::keyed_spec::TimeDomain;
use crate::graph::status::{OperatorStatus, window_micros};
use crate::model::batch::Batch;
use crate::model::combine::CombineFn;
use crate::model::pane::holds::Holds;
use crate::model::pane::machine::{
    CurrentTimes, Effects, PaneInput, PaneMachine, PaneRules, WindowStatus,
};
use crate::model::pane::window_state::WindowState;
use crate::model::window::{Interval, WindowFn};
use crate::state::{Lookup, Slot, StoreConfig, WindowMap, Windowed};
use crate::time::Timestamp;

/// The longest merged window seen so far, for the status report.
#[derive(Clone, Copy)]
struct LongestSession {
    slot: Slot,
    window: Interval,
    /// The window of the element that last extended the session.
    extended_by: Interval,
}

/// The state, timers and watermark holds of all keys and windows.
pub(super) struct LiveWindows<K, V, C: CombineFn<V>> {
    pub(super) machine: PaneMachine<C>,
    /// The state table, which holds each key's windows and its wake time.
    pub(super) window_states: Windowed<K, WindowState<C::Accumulator, C::Output>>,
    /// The input watermark and the processing time.
    pub(super) now: CurrentTimes,
    /// Windows that end at or before this time have expired. The time never decreases, even if a
    /// restore raises the allowed lateness.
    pub(super) expired: Timestamp,
    /// The panes that have fired but have not been emitted.
    pub(super) panes: Batch<(K, C::Output)>,
    /// The window function, if windows merge.
    merging: Option<Arc<dyn WindowFn>>,
    /// Whether triggers are evaluated only at [`Self::settle`], so that all of an upstream firing
    /// is added before any trigger is evaluated.
    defers_evaluation: bool,
    /// True between upstream firings. It is false from when an element is added with deferred
    /// evaluation until the firing ends.
    is_settled: bool,
    /// The windows that are ready to fire, but whose evaluation is deferred.
    deferred: Vec<(Slot, Interval)>,
    /// The windows' processing-time timers.
    timers: ProcessingTimeTimers,
    /// The windows that are waiting to be evaluated, in reverse order.
    evaluation_queue: Vec<(Slot, Interval)>,
    /// The processing time up to which every timer has fired.
    timers_fired_until: Timestamp,
    /// The watermark up to which every key has been visited. It is behind `now.watermark` only
    /// while an advance is being processed.
    completed_watermark: Timestamp,
    /// During a key's visit, the last of the key's windows whose trigger has been evaluated for the
    /// current watermark.
    last_visited: Option<Interval>,
    /// The panes and watermark holds that the pane machine produces.
    effects: Effects<C::Output>,
    longest_session: Option<LongestSession>,
}

impl<K: Key, V: Data, C: CombineFn<V>> LiveWindows<K, V, C> {
    pub(super) fn new(
        machine: PaneMachine<C>,
        merging: Option<Arc<dyn WindowFn>>,
        defers_evaluation: bool,
        config: StoreConfig<'_>,
    ) -> Self {
        Self {
            machine,
            window_states: Windowed::new(config),
            expired: Timestamp::MIN,
            now: CurrentTimes {
                watermark: Timestamp::MIN,
                clock: Timestamp::MIN,
            },
            panes: Batch::default(),
            merging,
            defers_evaluation,
            is_settled: true,
            deferred: Vec::new(),
            timers: ProcessingTimeTimers::default(),
            evaluation_queue: Vec::new(),
            timers_fired_until: Timestamp::MIN,
            completed_watermark: Timestamp::MIN,
            last_visited: None,
            effects: Effects::default(),
            longest_session: None,
        }
    }

    /// Sets the timers and holds of the windows that were loaded from a checkpoint. The caller must
    /// then advance the watermark to `now.watermark`. If the user has reduced the allowed lateness
    /// since the checkpoint, that advance closes the windows that have expired as a result.
    pub(super) fn restored(&mut self, now: CurrentTimes, expired: Timestamp) -> Result<()> {
        self.now = now;
        self.completed_watermark = now.watermark;
        self.timers_fired_until = now.clock;
        self.expired = expired;
        let rules = &self.machine.rules;
        // The first closure returns a key's wake time. The second is called if the key is evicted,
        // and returns its earliest processing-time timer.
        self.window_states.restored(
            &mut (&mut self.timers, &mut self.effects.holds),
            |(timers, holds), slot, windows| {
                windows.visit_mut(|window, window_state| {
                    rules.restored(window_state, window, holds);
                    timers.reset(slot, window, window_state, now.clock);
                });
                next_visit(
                    rules,
                    windows.first(),
                    // Windows are ordered by their end, so this is the first that has not ended.
                    windows.after(Interval::new(Timestamp::MAX, now.watermark)),
                )
            },
            |(timers, _), slot, windows| timers.cancel_all(slot, windows),
        )
    }

    /// Returns the slot of a key that was looked up. Adds the key if it is new, and thaws it if it
    /// is cold.
    #[inline(always)]
    pub(super) fn slot(&mut self, lookup: Lookup, key: &K) -> Result<Slot> {
        let (slot, is_thawed) = self.window_states.slot(lookup, key)?;
        if is_thawed {
            self.restore_timers(slot);
        }
        Ok(slot)
    }

    /// Sets the processing-time timers of a key that has been thawed. Its watermark holds stayed in
    /// force while it was cold.
    #[cold]
    fn restore_timers(&mut self, slot: Slot) {
        let Some((_, state)) = self.window_states.store.table.get_mut(slot) else {
            return;
        };
        // `restored` recomputes the parts of a window's state that are not stored. The holds that
        // it adds are discarded, because they are already in force.
        state.windows.visit_mut(|window, window_state| {
            self.machine
                .rules
                .restored(window_state, window, &mut Holds::default());
            self.timers
                .reset(slot, window, window_state, self.timers_fired_until);
        });
    }

    /// Evicts keys if the job is over its memory budget, unless some windows are waiting to be
    /// evaluated.
    #[inline]
    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        if self.window_states.store.needs_memory_check()
            && self.evaluation_queue.is_empty()
            && self.deferred.is_empty()
        {
            self.window_states
                .spill_if_needed(|slot, windows| self.timers.cancel_all(slot, windows))?;
        }
        Ok(())
    }

    /// Thaws some cold keys that are due by the processing time `clock`, or by the watermark if
    /// `clock` is `None`. Returns false if there are none.
    fn thaw_due(&mut self, clock: Option<Timestamp>) -> Result<bool> {
        if !self.window_states.store.has_cold() {
            return Ok(false);
        }
        self.spill_if_needed()?;
        let slots = self.window_states.thaw_due(clock)?;
        for &slot in &slots {
            self.restore_timers(slot);
        }
        Ok(!slots.is_empty())
    }

    /// Starts an advance of the watermark, which [`Self::visit_next`] completes.
    pub(super) fn advance_watermark(&mut self, watermark: Timestamp) {
        let lateness = if watermark == Timestamp::MAX {
            0
        } else {
            self.machine.rules.lateness
        };
        self.now.watermark = watermark;
        self.expired = self.expired.max(watermark.plus(-lateness));
    }

    /// Returns the output watermark, which the watermark holds may keep behind the input watermark.
    pub(super) fn output_watermark(&self) -> Timestamp {
        self.completed_watermark.min(self.effects.holds.earliest())
    }

    /// Returns whether any window has a watermark hold.
    pub(super) fn holds(&self) -> bool {
        self.effects.holds.earliest() != Timestamp::MAX
    }

    pub(super) fn report_status(&mut self, status: &mut OperatorStatus) {
        if self
            .longest_session
            .is_some_and(|session| !self.is_open(session))
        {
            self.longest_session = None;
        }
        status.input_watermark = Some(self.now.watermark);
        status.watermark = Some(self.output_watermark());
        status.session = self
            .longest_session
            .map(|session| [session.window, session.extended_by]);
        status.next = self.window_states.next_wake();
        let cause = if self.merging.is_some() {
            "an open session"
        } else {
            "a window with a pane still to come"
        };
        status.add_hold(self.effects.holds.earliest(), cause);
        status.add_state(self.window_states.store.size());
    }

    /// Returns whether a session still exists with the same bounds, and has not ended.
    fn is_open(&self, session: LongestSession) -> bool {
        let LongestSession { slot, window, .. } = session;
        // `around(window)[1]` is the first of the key's windows that does not sort before `window`.
        let entry = self.window_states.store.table.get(slot);
        window.end > self.now.watermark
            && entry.is_some_and(|(_, state)| state.windows.around(window)[1] == Some(window))
    }

    /// Returns the time of the earliest processing-time timer, including those of cold keys.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.timers
            .next()
            .into_iter()
            .chain(
                self.window_states
                    .store
                    .next_cold(TimeDomain::Clock as usize),
            )
            .min()
    }

    /// Adds a value, a retraction or a partial aggregate to a window that has not expired. Merges
    /// windows first if they merge, and then evaluates the trigger or defers its evaluation.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        slot: Slot,
        mut window: Interval,
        arrival: PaneInput<V, C::Accumulator>,
        time: Timestamp,
    ) -> Result<()> {
        let machine = &self.machine;
        let effects = &mut self.effects;
        let now = CurrentTimes {
            watermark: self.completed_watermark,
            ..self.now
        };
        let Some((_, state)) = self.window_states.store.table.get_mut(slot) else {
            return Ok(());
        };
        let assigned_window = window;
        let mut merged = match &self.merging {
            Some(function) => merge_overlapping(
                &**function,
                &mut state.windows,
                &mut window,
                |content, other, mut window_state| {
                    self.timers.cancel(slot, other, &mut window_state);
                    match content {
                        Some(content) => machine.merge(content, window_state, effects),
                        None => *content = Some(window_state),
                    }
                },
            ),
            None => None,
        };
        if window != assigned_window
            && self.longest_session.is_none_or(|longest_session| {
                window_micros(window) > window_micros(longest_session.window)
            })
        {
            self.longest_session = Some(LongestSession {
                slot,
                window,
                extended_by: assigned_window,
            });
        }
        if let Some(window_state) = &mut merged {
            machine.merged(window_state, window, now);
        }
        let (window_state, is_new) = match state.windows.get_mut(window) {
            Some(window_state) => (window_state, false),
            None => (
                state.windows.insert(
                    window,
                    merged.unwrap_or_else(|| WindowState::new(machine.combiner.empty())),
                ),
                true,
            ),
        };
        machine.add(window_state, window, (arrival, time), now, effects)?;
        self.timers.reset(slot, window, window_state, now.clock);
        let ready = machine.is_ready(window_state, window, now);

        // The next checkpoint rewrites the key's windows that end at or after `changed_from`. That
        // must cover the windows that a merge has removed, which end after the merged one's start.
        let changed_from = if self.merging.is_some() {
            window.start
        } else {
            window.end
        };
        // Mark the windows as changed for the next incremental checkpoint.
        self.window_states.store.note_change(slot, changed_from);
        if is_new {
            let has_ended = now.watermark >= window.end;
            let timer = if has_ended {
                machine.rules.expiry(window)
            } else {
                window.end
            };
            self.window_states.set_timer_no_later_than(slot, timer);
        }
        self.is_settled = !self.defers_evaluation;
        if ready {
            if self.defers_evaluation {
                self.deferred.push((slot, window));
            } else {
                self.evaluate(slot, window)?;
            }
        }
        Ok(())
    }

    /// Adds the combined on-time values of a key and window, which were kept in the buffer or the
    /// slices until the window ended or a checkpoint began. If the window has already expired and
    /// the key has no other state, the window's only pane (its `closing_pane`) is emitted without
    /// touching the table.
    #[inline(always)]
    pub(super) fn add_assembled(
        &mut self,
        key: K,
        window: Interval,
        total: Cow<'_, C::Accumulator>,
    ) -> Result<()> {
        let store = &self.window_states.store;
        let is_absent = || {
            store.is_empty()
                || (!store.has_cold()
                    && store.table.find(store.table.look_up(&key), &key).is_none())
        };
        if self.now.watermark >= self.machine.rules.expiry(window) && is_absent() {
            self.machine
                .closing_pane(total, window, self.completed_watermark)?
                .map(|value| (key, value))
                .append_to(&mut self.panes);
            return Ok(());
        }
        self.keep_assembled(&key, window, total.into_owned())
    }

    /// Does the work of [`Self::add_assembled`] for several keys of one window.
    pub(super) fn add_all_assembled(
        &mut self,
        window: Interval,
        mut totals: impl ExactSizeIterator<Item = (K, C::Accumulator)>,
    ) -> Result<()> {
        if self.now.watermark < self.machine.rules.expiry(window)
            || !self.window_states.store.is_empty()
        {
            for (key, total) in totals {
                self.add_assembled(key, window, Cow::Owned(total))?;
            }
            return Ok(());
        }
        // Every key gets one pane with the same time, window and timing. A batch stores those in
        // columns beside the values, so they are computed for the first key and then repeated.
        let Some((key, total)) = totals.next() else {
            return Ok(());
        };
        self.add_assembled(key, window, Cow::Owned(total))?;
        self.panes.values.reserve(totals.len());
        for (key, total) in totals {
            let pane =
                self.machine
                    .closing_pane(Cow::Owned(total), window, self.completed_watermark)?;
            self.panes.values.push((key, pane.value));
        }
        self.panes.repeat_last_row();
        Ok(())
    }

    /// Stores combined on-time values in the table. They are not part of an upstream firing, so
    /// `is_settled` does not change.
    #[inline(never)]
    fn keep_assembled(&mut self, key: &K, window: Interval, total: C::Accumulator) -> Result<()> {
        let lookup = self.window_states.store.table.look_up(key);
        let slot = self.slot(lookup, key)?;
        let is_settled = self.is_settled;
        self.add(slot, window, PaneInput::Partial(total), window.start)?;
        self.is_settled = is_settled;
        self.spill_if_needed()
    }

    /// Evaluates a window's trigger, collects any panes that fire, and removes the window if
    /// nothing is left in it.
    fn evaluate(&mut self, slot: Slot, window: Interval) -> Result<()> {
        let Some((key, state)) = self.window_states.store.table.get_mut(slot) else {
            return Ok(());
        };
        let Some(window_state) = state.windows.get_mut(window) else {
            return Ok(());
        };
        let outcome = self.machine.evaluate(
            window_state,
            window,
            self.completed_watermark,
            self.now,
            &mut self.effects,
        )?;
        collect_panes(key, &mut self.effects, &mut self.panes);
        self.timers
            .reset(slot, window, window_state, self.now.clock);
        // `Emptied` means that retractions have removed all of the window's values.
        if outcome == WindowStatus::Emptied {
            self.timers.cancel(slot, window, window_state);
            self.window_states.remove_window(slot, window);
        } else {
            self.window_states.store.note_change(slot, window.end);
        }
        Ok(())
    }

    /// Ends an upstream firing, and queues the windows whose evaluation was deferred. Returns
    /// whether any window is queued.
    pub(super) fn settle(&mut self) -> bool {
        self.is_settled = true;
        self.evaluation_queue.append(&mut self.deferred);
        self.sort_evaluation_queue();
        !self.evaluation_queue.is_empty()
    }

    /// Returns whether every upstream firing that has been added is known to be complete.
    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Advances processing time, and queues the windows whose timers are due for
    /// [`Self::evaluate_next`].
    pub(super) fn advance_clock(&mut self, clock: Timestamp) {
        self.now.clock = self.now.clock.max(clock);
        while let Some(due) = self.timers.take_due(clock) {
            self.evaluation_queue.push(due);
        }
        self.sort_evaluation_queue();
    }

    /// Sorts the queue and removes duplicates, so that a window is evaluated at most once for each
    /// advance.
    fn sort_evaluation_queue(&mut self) {
        self.evaluation_queue.sort_unstable_by(|a, b| b.cmp(a));
        self.evaluation_queue.dedup();
    }

    /// Evaluates the next queued window, or thaws keys whose timers are due. Returns false if there
    /// is nothing left to do.
    pub(super) fn evaluate_next(&mut self) -> Result<bool> {
        let Some((slot, window)) = self.evaluation_queue.pop() else {
            let has_thawed = self.thaw_due(Some(self.now.clock))?;
            if has_thawed {
                self.advance_clock(self.now.clock);
            } else {
                self.timers_fired_until = self.now.clock;
            }
            return Ok(has_thawed);
        };
        self.evaluate(slot, window)?;
        Ok(true)
    }

    /// Fires or closes the next window that has ended or expired at the current watermark. If there
    /// is none, completes the watermark's advance and returns false.
    pub(super) fn visit_next(&mut self) -> Result<bool> {
        let rules = &self.machine.rules;
        let watermark = self.now.watermark;
        let Some((slot, key, state)) = self.window_states.current_due_key() else {
            if self.thaw_due(None)? {
                return Ok(true);
            }
            self.completed_watermark = watermark;
            self.is_settled = true;
            // Shrinking the state table moves keys to different slots.
            if self.deferred.is_empty() && self.window_states.shrink() {
                self.timers.rebuild(&mut self.window_states, self.now.clock);
            }
            return Ok(false);
        };
        let first = state.windows.first();
        if let Some(window) = first.filter(|&window| watermark >= rules.expiry(window))
            && let Some(mut window_state) = state.windows.remove(window)
        {
            self.timers.cancel(slot, window, &mut window_state);
            self.machine.close(
                window_state,
                window,
                self.completed_watermark,
                &mut self.effects,
            )?;
            collect_panes(key, &mut self.effects, &mut self.panes);
            return Ok(true);
        }
        // Windows are ordered by their end, so this bound sorts after every window that had ended
        // at the previous watermark.
        let already_ended = Interval::new(Timestamp::MAX, self.completed_watermark);
        let last_handled = self.last_visited.take().unwrap_or(already_ended);
        match state.windows.after(last_handled) {
            Some(window) if watermark >= window.end => {
                self.evaluate(slot, window)?;
                // The evaluation may have removed the key.
                if self.window_states.store.table.get(slot).is_some() {
                    self.last_visited = Some(window);
                }
            }
            // The key has nothing more that is due, so `set_timer` ends its visit and sets its next
            // wake time.
            ahead => self
                .window_states
                .set_timer(slot, next_visit(rules, first, ahead)),
        }
        Ok(true)
    }
}

/// Returns the watermark at which a key next needs a visit: when its `first` window expires, or
/// when `ahead`, its first window that has not ended, ends.
#[inline]
fn next_visit(rules: &PaneRules, first: Option<Interval>, ahead: Option<Interval>) -> Timestamp {
    let wakes = [
        ahead.map(|window| window.end),
        first.map(|window| rules.expiry(window)),
    ];
    wakes.into_iter().flatten().min().unwrap_or(Timestamp::MAX)
}

/// Extends `window` over the key's existing windows (`live`) that merge with it, removes those
/// windows, and returns their state as combined by `absorb`.
///
/// If `window` only falls within one existing window, `window` becomes that window, nothing is
/// removed, and the result is `None`.
#[inline]
fn merge_overlapping<T>(
    function: &dyn WindowFn,
    live: &mut WindowMap<T>,
    window: &mut Interval,
    mut absorb: impl FnMut(&mut Option<T>, Interval, T),
) -> Option<T> {
    let mut content = None;
    loop {
        // These are the last window that sorts before `window`, and the first that does not.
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

/// Moves the panes that the pane machine has fired for a key into the output batch.
#[inline]
fn collect_panes<K: Clone, O>(key: &K, effects: &mut Effects<O>, panes: &mut Batch<(K, O)>) {
    for pane in effects.panes.drain(..) {
        pane.map(|value| (key.clone(), value)).append_to(panes);
    }
}
