//! The life cycle of one key's window: adding elements, merging, firing and closing.
//!
//! This module is the only code that decides what a pane contains and which timing, index and event
//! time the pane has. The code is a pure state machine: the caller passes the current times in, and
//! carries out the [`Effects`]. The comments call it the *pane machine*.
//!
//! A *grouping* is a step that groups by key and window. A window *expires*, and is *closed* with a
//! last firing, when the watermark passes its end plus the allowed lateness. A *retraction* cancels
//! an earlier element or pane, and a window's *current* panes are those that it has emitted and not
//! retracted. A *hold* is a time beyond which the output watermark may not advance.
//!
//! A window's `History` is all its state except the accumulator: the trigger's state, the pane
//! index, the current panes, the hold, and the flag `has_new_elements`, which says that an element
//! has arrived since the previous firing. The history is allocated only when needed. A window
//! without a history has received elements and has never fired, so it counts as having new
//! elements, and a newly allocated history starts with `has_new_elements` set.
//!
//! A window's *pending time* (`History::pending_time`) comes from the elements that have arrived
//! since the previous firing and were not behind the watermark. It is the earliest of their event
//! times under `PaneTime::Earliest`, and otherwise the latest. It is `None` if there are no such
//! elements.

use std::borrow::Cow;
use std::sync::Arc;

use super::holds::Holds;
use super::window_state::{History, WindowState};
use super::{Pane, Timing};
use crate::error::{Error, Result};
use crate::model::combine::CombineFn;
use crate::model::trigger::machine::{TriggerMachine, TriggerState, TriggerTime};
use crate::model::window::{Emit, Interval, Mode, PaneTime, Strategy};
use crate::time::{Timestamp, in_micros};

/// The current event time and processing time of a grouping.
#[derive(Clone, Copy)]
pub(crate) struct CurrentTimes {
    /// The input watermark.
    pub(crate) watermark: Timestamp,
    /// The processing time.
    pub(crate) clock: Timestamp,
}

/// The output of the pane machine, which the caller must act on.
pub(crate) struct Effects<O> {
    /// The panes and retractions to emit, in order.
    pub(crate) panes: Vec<Pane<O>>,
    /// The watermark holds of all the grouping's windows.
    pub(crate) holds: Holds,
}

impl<O> Default for Effects<O> {
    fn default() -> Self {
        Self {
            panes: Vec::new(),
            holds: Holds::default(),
        }
    }
}

/// Whether a window still exists after its trigger has been evaluated.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum WindowStatus {
    /// The window still exists.
    Live,
    /// Retractions have removed all of the window's values, and the caller must delete the window.
    Emptied,
}

/// The windowing rules of one grouping, which are independent of its combiner.
pub(crate) struct PaneRules {
    pub(crate) trigger: TriggerMachine,
    /// The allowed lateness, in microseconds.
    pub(crate) lateness: i64,
    mode: Mode,
    /// The rule for a pane's event time, like Beam's `TimestampCombiner`.
    pane_time: PaneTime,
    /// Whether the on-time firing emits a pane if no element has arrived since the previous firing.
    on_time: Emit,
    /// Whether the closing firing emits a pane if no element has arrived since the previous firing.
    closing: Emit,
    /// Whether windows keep a pending time.
    tracks_pending_time: bool,
    /// Whether windows hold the output watermark back.
    tracks_holds: bool,
    /// Whether windows count their values, to detect when retractions have emptied them.
    counts_values: bool,
    /// Whether a window needs a history from its first element on, in order to keep a pending time,
    /// count its values or update its trigger's state. If not, the window gets a history only when
    /// its trigger first fires.
    needs_history: bool,
}

impl PaneRules {
    /// Creates the rules. `needs_holds` says whether a later step depends on the output watermark,
    /// and `has_retractions` says whether the input has retractions.
    pub(crate) fn new(strategy: &Strategy, needs_holds: bool, has_retractions: bool) -> Self {
        let trigger = TriggerMachine::new(&strategy.trigger);
        // The pending time has two uses. Under `PaneTime::Earliest` or `Latest`, it becomes the
        // pane's event time. Under any setting, a window with a pending time has a pane to emit,
        // and so holds the output watermark at that pane's event time.
        //
        // Under `PaneTime::End`, that hold is at the window's last instant. The output watermark
        // never exceeds the input watermark, so the hold matters only if the window still has not
        // fired when the input watermark passes the window's end. `first_fires_on_time` means that
        // every window fires at exactly that moment, so neither the hold nor the pending time is
        // needed.
        let tracks_pending_time =
            strategy.timestamp != PaneTime::End || (needs_holds && !strategy.first_fires_on_time());
        Self {
            needs_history: tracks_pending_time || has_retractions || trigger.observes(),
            trigger,
            lateness: in_micros(strategy.lateness),
            // The accumulation mode may be unset only if a window has one pane, and all modes then
            // give the same pane.
            mode: strategy.mode.unwrap_or(Mode::Discarding),
            pane_time: strategy.timestamp,
            on_time: strategy.on_time,
            closing: strategy.closing,
            tracks_pending_time,
            tracks_holds: needs_holds,
            counts_values: has_retractions,
        }
    }

    /// Returns the watermark at which a window expires.
    #[inline]
    pub(crate) fn expiry(&self, window: Interval) -> Timestamp {
        window.end.plus(self.lateness)
    }

    /// Combines two pending times into the earlier or the later one, according to the [`PaneTime`]
    /// setting.
    fn merge_pending_times(&self, a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
        let both = a.into_iter().chain(b);
        if self.pane_time == PaneTime::Earliest {
            both.min()
        } else {
            both.max()
        }
    }

    /// Returns the event time that a pane of `window` would have if the window fired now.
    #[inline]
    fn pane_time_of(&self, window: Interval, pending_time: Option<Timestamp>) -> Timestamp {
        match pending_time {
            Some(time) if self.pane_time != PaneTime::End => time,
            _ => window.last(),
        }
    }

    /// Updates the window's watermark hold. The hold keeps the window's next pane from being late
    /// at later steps. A retraction has the event time of the pane that it cancels, so the hold
    /// also keeps the output watermark from passing any current pane's event time plus the allowed
    /// lateness. `Timestamp::MAX` stands for no hold.
    fn renew_hold<O>(&self, history: &mut History<O>, window: Interval, holds: &mut Holds) {
        if !self.tracks_holds {
            return;
        }
        let next_pane_hold = if history.pending_time.is_some() {
            self.pane_time_of(window, history.pending_time)
        } else {
            Timestamp::MAX
        };
        let retraction_hold = if window == Interval::GLOBAL {
            Timestamp::MAX
        } else {
            history.earliest_pane_time.plus(self.lateness)
        };
        holds.replace(&mut history.hold, next_pane_hold.min(retraction_hold));
    }

    /// Returns whether retractions have removed all of a window's values.
    #[inline]
    fn is_emptied<O>(&self, history: &History<O>) -> bool {
        self.counts_values && history.value_count == 0
    }

    /// Returns whether a firing is on time, and the `on_time` setting makes it emit a pane even if
    /// no element has arrived since the previous firing.
    #[inline]
    fn emits_empty_pane(&self, timing: Timing) -> bool {
        timing == Timing::OnTime && self.on_time == Emit::Always
    }

    /// Recomputes the parts of a restored window's history that a checkpoint does not store.
    pub(crate) fn restored<A, O>(
        &self,
        window_state: &mut WindowState<A, O>,
        window: Interval,
        holds: &mut Holds,
    ) {
        if let Some(history) = &mut window_state.history {
            history.earliest_pane_time = history
                .current_panes
                .iter()
                .map(|pane| pane.time)
                .min()
                .unwrap_or(Timestamp::MAX);
            self.renew_hold(history, window, holds);
        }
    }

    /// Updates the history, the trigger and the hold for an element with the event time `time`.
    fn observe<O>(
        &self,
        history: &mut History<O>,
        window: Interval,
        time: Timestamp,
        now: CurrentTimes,
        effects: &mut Effects<O>,
    ) {
        history.has_new_elements = true;
        if self.tracks_pending_time && time >= now.watermark {
            history.pending_time = self.merge_pending_times(history.pending_time, Some(time));
        }
        self.trigger.observe(&mut history.trigger, now.clock);
        self.renew_hold(history, window, &mut effects.holds);
    }
}

/// An input to a window.
pub(crate) enum PaneInput<V, A> {
    /// A value to add.
    Value(V),
    /// A value to remove.
    Retraction(V),
    /// An accumulator of on-time values that have already been combined, for example before the
    /// shuffle.
    Partial(A),
}

/// The pane machine of one grouping: the grouping's rules and its combiner.
pub(crate) struct PaneMachine<C> {
    pub(crate) rules: PaneRules,
    pub(crate) combiner: Arc<C>,
}

/// The type of [`WindowState`] for the combiner `C` over values of the type `V`.
type WindowStateOf<C, V> =
    WindowState<<C as CombineFn<V>>::Accumulator, <C as CombineFn<V>>::Output>;

impl<C> PaneMachine<C> {
    /// Adds an input with the event time `time` to a window, and lets the trigger observe the
    /// input.
    #[inline]
    pub(crate) fn add<V>(
        &self,
        window_state: &mut WindowStateOf<C, V>,
        window: Interval,
        (input, time): (PaneInput<V, C::Accumulator>, Timestamp),
        now: CurrentTimes,
        effects: &mut Effects<C::Output>,
    ) -> Result<()>
    where
        C: CombineFn<V>,
    {
        let is_retraction = matches!(input, PaneInput::Retraction(_));
        if self.rules.needs_history || window_state.history.is_some() {
            let history = window_state.history.get_or_insert_default();
            let change = if is_retraction { -1 } else { 1 };
            let value_count = history.value_count.checked_add_signed(change);
            history.value_count = value_count.ok_or_else(unmatched_retraction)?;
            self.rules.observe(history, window, time, now, effects);
        }
        match input {
            PaneInput::Value(value) => self
                .combiner
                .add_owned(&mut window_state.accumulator, value),
            PaneInput::Retraction(value) => self
                .combiner
                .retract(&mut window_state.accumulator, &value)?,
            PaneInput::Partial(partial) => {
                self.combiner.append(&mut window_state.accumulator, partial)
            }
        }
        Ok(())
    }

    /// Merges the state `other` of another window into `window_state`. Call [`Self::merged`] after
    /// the last merge.
    pub(crate) fn merge<V>(
        &self,
        window_state: &mut WindowStateOf<C, V>,
        other: WindowStateOf<C, V>,
        effects: &mut Effects<C::Output>,
    ) where
        C: CombineFn<V>,
    {
        self.combiner
            .merge(&mut window_state.accumulator, other.accumulator);
        if window_state.history.is_none() && other.history.is_none() {
            return;
        }
        let history = window_state.history.get_or_insert_default();
        let mut other = other.history.unwrap_or_default();
        // Release the other window's hold.
        effects.holds.replace(&mut other.hold, Timestamp::MAX);
        self.rules
            .trigger
            .merge(&mut history.trigger, &other.trigger);
        history.pending_time = self
            .rules
            .merge_pending_times(history.pending_time, other.pending_time);
        history.earliest_pane_time = history.earliest_pane_time.min(other.earliest_pane_time);
        history.value_count += other.value_count;
        // Appending the shorter list to the longer list copies fewer panes.
        if history.current_panes.len() < other.current_panes.len() {
            std::mem::swap(&mut history.current_panes, &mut other.current_panes);
        }
        history.current_panes.append(&mut other.current_panes);
    }

    /// Finishes a merge of windows: makes `window_state` the state of the new window `window`,
    /// which replaces one or more other windows.
    #[inline]
    pub(crate) fn merged<A, O>(
        &self,
        window_state: &mut WindowState<A, O>,
        window: Interval,
        now: CurrentTimes,
    ) {
        if let Some(history) = &mut window_state.history {
            // The merged window is a new window, so its panes are numbered from 0.
            history.index = 0;
            self.rules
                .trigger
                .finish_merge(&mut history.trigger, now.watermark >= window.end);
        }
    }

    /// Returns whether the window's trigger is ready to fire.
    #[inline]
    pub(crate) fn is_ready<A, O>(
        &self,
        window_state: &WindowState<A, O>,
        window: Interval,
        now: CurrentTimes,
    ) -> bool {
        let trigger_time = TriggerTime {
            is_past_end: now.watermark >= window.end,
            processing_time: now.clock,
        };
        match &window_state.history {
            Some(history) => self.rules.trigger.is_ready(&history.trigger, trigger_time),
            // Without a history, the trigger is in its initial state, with no element count and no
            // processing-time deadline. Only the watermark can then make the trigger ready.
            None => {
                trigger_time.is_past_end
                    && self
                        .rules
                        .trigger
                        .is_ready(&TriggerState::default(), trigger_time)
            }
        }
    }

    /// Fires the window's trigger if it is ready. `previous_watermark` is the watermark before the
    /// current advance.
    pub(crate) fn evaluate<V>(
        &self,
        window_state: &mut WindowStateOf<C, V>,
        window: Interval,
        previous_watermark: Timestamp,
        now: CurrentTimes,
        effects: &mut Effects<C::Output>,
    ) -> Result<WindowStatus>
    where
        C: CombineFn<V>,
    {
        if !self.is_ready(window_state, window, now) {
            return Ok(WindowStatus::Live);
        }
        let rules = &self.rules;
        let timing = timing(window, previous_watermark, now.watermark);
        let history = window_state.history.get_or_insert_default();
        let trigger_time = TriggerTime {
            is_past_end: timing != Timing::Early,
            processing_time: now.clock,
        };
        rules.trigger.fire(&mut history.trigger, trigger_time);

        let emptied = rules.is_emptied(history);
        let time = rules.pane_time_of(window, history.pending_time.take());
        let has_new_elements = std::mem::take(&mut history.has_new_elements);
        if emptied {
            retract_current_panes(history, effects);
        } else if has_new_elements || rules.emits_empty_pane(timing) {
            let value = match rules.mode {
                Mode::Discarding => {
                    let accumulator =
                        std::mem::replace(&mut window_state.accumulator, self.combiner.empty());
                    self.combiner.finish(accumulator)
                }
                Mode::Accumulating | Mode::Retracting => {
                    self.combiner.result(&window_state.accumulator)
                }
            };
            let value = value.map_err(|error| in_window(error.into(), window))?;
            let pane = Pane {
                value,
                window,
                time,
                timing,
                index: history.index,
                last: false,
                retraction: false,
            };
            history.index += 1;
            retract_current_panes(history, effects);
            if rules.mode == Mode::Retracting {
                history.current_panes.push(pane.clone());
                history.earliest_pane_time = time;
            }
            effects.panes.push(pane);
        }
        rules.renew_hold(history, window, &mut effects.holds);
        Ok(if emptied {
            WindowStatus::Emptied
        } else {
            WindowStatus::Live
        })
    }

    /// Performs the closing firing of a window that has expired. `previous_watermark` is the
    /// watermark before the current advance.
    #[inline]
    pub(crate) fn close<V>(
        &self,
        window_state: WindowStateOf<C, V>,
        window: Interval,
        previous_watermark: Timestamp,
        effects: &mut Effects<C::Output>,
    ) -> Result<()>
    where
        C: CombineFn<V>,
    {
        let rules = &self.rules;
        // The watermark has passed the window's end, so `MAX` can stand for the current watermark.
        let timing = timing(window, previous_watermark, Timestamp::MAX);
        // A window without a history has new elements and has never fired, so it always emits a
        // pane, with these defaults.
        let mut index = 0;
        let mut pending_time = None;
        if let Some(mut history) = window_state.history {
            effects.holds.replace(&mut history.hold, Timestamp::MAX);
            let emptied = rules.is_emptied(&history);
            let emits = history.has_new_elements
                || rules.closing == Emit::Always
                || rules.emits_empty_pane(timing);
            if emptied || emits {
                retract_current_panes(&mut history, effects);
            }
            if emptied || !emits {
                return Ok(());
            }
            index = history.index;
            pending_time = history.pending_time;
        }
        let pane = self.closing_pane(
            Cow::Owned(window_state.accumulator),
            window,
            previous_watermark,
        )?;
        effects.panes.push(Pane {
            time: rules.pane_time_of(window, pending_time),
            index,
            ..pane
        });
        Ok(())
    }

    /// Returns the closing pane of a window that has received elements and has never fired. `total`
    /// is the accumulator of all the window's elements.
    #[inline(always)]
    pub(crate) fn closing_pane<V>(
        &self,
        total: Cow<'_, C::Accumulator>,
        window: Interval,
        previous_watermark: Timestamp,
    ) -> Result<Pane<C::Output>>
    where
        C: CombineFn<V>,
    {
        let value = match total {
            Cow::Owned(total) => self.combiner.finish(total),
            Cow::Borrowed(total) => self.combiner.result(total),
        };
        let value = value.map_err(|error| in_window(error.into(), window))?;
        Ok(Pane {
            value,
            window,
            time: window.last(),
            timing: timing(window, previous_watermark, Timestamp::MAX),
            index: 0,
            last: true,
            retraction: false,
        })
    }
}

/// Returns the timing of a firing during which the watermark advances from `previous_watermark` to
/// `watermark`.
#[inline]
fn timing(window: Interval, previous_watermark: Timestamp, watermark: Timestamp) -> Timing {
    if watermark < window.end {
        Timing::Early
    } else if previous_watermark < window.end {
        Timing::OnTime
    } else {
        Timing::Late
    }
}

/// Emits a retraction for each of the window's current panes, in the order of the panes' windows.
fn retract_current_panes<O>(history: &mut History<O>, effects: &mut Effects<O>) {
    // After a merge, the current panes can belong to different windows. `sort_by_cached_key` sorts
    // copies of the windows instead of the panes, so the sort is not compiled again for each type
    // `O`.
    history.current_panes.sort_by_cached_key(|pane| pane.window);
    history.earliest_pane_time = Timestamp::MAX;
    effects
        .panes
        .extend(history.current_panes.drain(..).map(|pane| Pane {
            retraction: true,
            ..pane
        }));
}

/// Adds the window to an error's message, unless the window is the global window.
#[cold]
fn in_window(error: Error, window: Interval) -> Error {
    if window == Interval::GLOBAL {
        error
    } else {
        error.context(format_args!("in the window {window}"))
    }
}

/// Returns the error for a retraction of a value that was never added.
///
/// A retraction passes through the same user closures as the element that it cancels. If a closure
/// is not deterministic, it can map the two to different values, and the retraction then equals no
/// value in the window. The other cause is a user's explicit retraction (`Change::Retract`) that no
/// equal insertion preceded.
#[cold]
pub(crate) fn unmatched_retraction() -> Error {
    Error::failed("a retraction matches no value in its key and window").help(
        "every closure between a retracting step and this one must be deterministic, so that a \
         retraction maps to the same value as the element that it cancels; look for clocks, random \
         numbers, counters and HashSet order. A `Change::Retract` must follow an equal insertion in the same window",
    )
}
