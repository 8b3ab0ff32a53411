//! The life of one key's window: adding, merging, firing and closing.
//!
//! This is the only place that decides what a pane holds and how it is labelled. It is a pure state
//! machine: the caller passes the time in and carries the [`Effects`] out.

use std::sync::Arc;

use super::cell::{Cell, History};
use super::holds::Holds;
use super::{Pane, Timing};
use crate::error::{Error, Result};
use crate::model::combine::CombineFn;
use crate::model::trigger::machine::{Moment, TriggerMachine, TriggerState};
use crate::model::window::{Emit, Interval, Mode, PaneTime, Strategy};
use crate::time::{Timestamp, in_micros};

/// The two times that a grouping knows.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    pub(crate) watermark: Timestamp,
    pub(crate) clock: Timestamp,
}

/// What the machine asks of its caller.
pub(crate) struct Effects<O> {
    /// Panes and retractions to emit, in order.
    pub(crate) panes: Vec<Pane<O>>,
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

/// Whether a window goes on after a firing.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Fate {
    Lives,
    /// Retractions have emptied it, and the caller must forget it.
    Emptied,
}

/// The rules of one grouping, apart from what it computes.
pub(crate) struct Rules {
    pub(crate) trigger: TriggerMachine,
    pub(crate) lateness: i64,
    mode: Mode,
    pane_time: PaneTime,
    on_time: Emit,
    closing: Emit,
    tracks_pending: bool,
    tracks_holds: bool,
    counts_values: bool,
    /// Whether adding an element changes anything besides the accumulator and `fresh`.
    needs_history: bool,
}

impl Rules {
    /// `holds`: whether a later step depends on the output watermark. `retractions`: whether any come in.
    pub(crate) fn new(strategy: &Strategy, holds: bool, retractions: bool) -> Self {
        let trigger = TriggerMachine::new(&strategy.trigger);
        // A hold on a window's last instant binds only once the window is past.
        let tracks_pending =
            strategy.timestamp != PaneTime::End || (holds && !strategy.first_fires_on_time());
        Self {
            needs_history: tracks_pending || retractions || trigger.observes(),
            trigger,
            lateness: in_micros(strategy.lateness),
            mode: strategy.mode.unwrap_or(Mode::Discarding),
            pane_time: strategy.timestamp,
            on_time: strategy.on_time,
            closing: strategy.closing,
            tracks_pending,
            tracks_holds: holds,
            counts_values: retractions,
        }
    }

    /// The watermark at which a window expires.
    #[inline]
    pub(crate) fn expiry(&self, window: Interval) -> Timestamp {
        window.end.plus(self.lateness)
    }

    fn merge_pending(&self, a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
        let both = a.into_iter().chain(b);
        if self.pane_time == PaneTime::Earliest {
            both.min()
        } else {
            both.max()
        }
    }

    /// The time that a pane of `window` would have now.
    #[inline]
    fn time_of(&self, window: Interval, pending: Option<Timestamp>) -> Timestamp {
        pending
            .filter(|_| self.pane_time != PaneTime::End)
            .unwrap_or(window.last())
    }

    fn renew_hold<O>(&self, history: &mut History<O>, window: Interval, holds: &mut Holds) {
        if self.tracks_holds {
            let pending = history
                .pending
                .map_or(Timestamp::MAX, |_| self.time_of(window, history.pending));
            let standing = if window == Interval::GLOBAL {
                Timestamp::MAX
            } else {
                history.standing_since.plus(self.lateness)
            };
            holds.replace(&mut history.hold, pending.min(standing));
        }
    }

    /// Works out what a checkpoint leaves out of a window's history.
    pub(crate) fn restored<A, O>(
        &self,
        cell: &mut Cell<A, O>,
        window: Interval,
        holds: &mut Holds,
    ) {
        if let Some(history) = &mut cell.history {
            history.standing_since = history
                .standing
                .iter()
                .map(|pane| pane.time)
                .min()
                .unwrap_or(Timestamp::MAX);
            self.renew_hold(history, window, holds);
        }
    }

    /// Everything that the arrival of an element at `time` changes, except the accumulator.
    fn observe<O>(
        &self,
        history: &mut History<O>,
        window: Interval,
        time: Timestamp,
        now: Clocks,
        fx: &mut Effects<O>,
    ) {
        history.fresh = true;
        if self.tracks_pending && time >= now.watermark {
            history.pending = self.merge_pending(history.pending, Some(time));
        }
        self.trigger.observe(&mut history.trigger, now.clock);
        self.renew_hold(history, window, &mut fx.holds);
    }
}

/// What arrives in a window.
pub(crate) enum Arrival<V, A> {
    Value(V),
    Retraction(V),
    /// On-time values that a fast path has combined already.
    Partial(A),
}

/// The rules of one grouping with its combiner.
pub(crate) struct PaneMachine<C> {
    pub(crate) rules: Rules,
    pub(crate) combiner: Arc<C>,
}

type CellOf<C, V> = Cell<<C as CombineFn<V>>::Accumulator, <C as CombineFn<V>>::Output>;

impl<C> PaneMachine<C> {
    /// Adds something with the event time `time` to a window, and lets the trigger observe it.
    #[inline]
    pub(crate) fn add<V>(
        &self,
        cell: &mut CellOf<C, V>,
        window: Interval,
        (arrival, time): (Arrival<V, C::Accumulator>, Timestamp),
        now: Clocks,
        fx: &mut Effects<C::Output>,
    ) -> Result<()>
    where
        C: CombineFn<V>,
    {
        let retraction = matches!(arrival, Arrival::Retraction(_));
        if self.rules.needs_history || cell.history.is_some() {
            let history = cell.history.get_or_insert_default();
            let values = history
                .values
                .checked_add_signed(if retraction { -1 } else { 1 });
            history.values = values.ok_or_else(unmatched_retraction)?;
            self.rules.observe(history, window, time, now, fx);
        }
        match arrival {
            Arrival::Value(value) => self.combiner.add_owned(&mut cell.accumulator, value),
            Arrival::Retraction(value) => self.combiner.retract(&mut cell.accumulator, &value)?,
            Arrival::Partial(partial) => self.combiner.append(&mut cell.accumulator, partial),
        }
        Ok(())
    }

    /// Moves the content of `other` into `cell`. [`Self::merged`] must follow the last such call.
    pub(crate) fn merge<V>(
        &self,
        cell: &mut CellOf<C, V>,
        other: CellOf<C, V>,
        fx: &mut Effects<C::Output>,
    ) where
        C: CombineFn<V>,
    {
        self.combiner
            .merge(&mut cell.accumulator, other.accumulator);
        if cell.history.is_none() && other.history.is_none() {
            return;
        }
        let (history, mut other) = (
            cell.history.get_or_insert_default(),
            other.history.unwrap_or_default(),
        );
        fx.holds.replace(&mut other.hold, Timestamp::MAX);
        self.rules
            .trigger
            .merge(&mut history.trigger, &other.trigger);
        history.pending = self.rules.merge_pending(history.pending, other.pending);
        history.standing_since = history.standing_since.min(other.standing_since);
        history.values += other.values;
        if history.standing.len() < other.standing.len() {
            std::mem::swap(&mut history.standing, &mut other.standing);
        }
        history.standing.append(&mut other.standing);
    }

    /// Makes `cell` that of a new window, which has taken over from one or more others.
    #[inline]
    pub(crate) fn merged<A, O>(&self, cell: &mut Cell<A, O>, window: Interval, now: Clocks) {
        if let Some(history) = &mut cell.history {
            history.index = 0;
            self.rules
                .trigger
                .merged(&mut history.trigger, now.watermark >= window.end);
        }
    }

    #[inline]
    pub(crate) fn is_ready<A, O>(&self, cell: &Cell<A, O>, window: Interval, now: Clocks) -> bool {
        let moment = Moment {
            past: now.watermark >= window.end,
            clock: now.clock,
        };
        match &cell.history {
            Some(history) => self.rules.trigger.is_ready(&history.trigger, moment),
            None => {
                moment.past
                    && self
                        .rules
                        .trigger
                        .is_ready(&TriggerState::default(), moment)
            }
        }
    }

    /// Fires the trigger if it is ready. `before` is the watermark before the current step.
    pub(crate) fn evaluate<V>(
        &self,
        cell: &mut CellOf<C, V>,
        window: Interval,
        before: Timestamp,
        now: Clocks,
        fx: &mut Effects<C::Output>,
    ) -> Result<Fate>
    where
        C: CombineFn<V>,
    {
        if !self.is_ready(cell, window, now) {
            return Ok(Fate::Lives);
        }
        let (rules, timing) = (&self.rules, timing(window, before, now.watermark));
        let history = cell.history.get_or_insert_default();
        rules.trigger.fire(
            &mut history.trigger,
            Moment {
                past: timing != Timing::Early,
                clock: now.clock,
            },
        );

        let emptied = rules.counts_values && history.values == 0;
        let time = rules.time_of(window, history.pending.take());
        let fresh = std::mem::take(&mut history.fresh);
        if emptied {
            retract_standing(history, fx);
        } else if fresh || (timing == Timing::OnTime && rules.on_time == Emit::Always) {
            let value = match rules.mode {
                Mode::Discarding => self.combiner.finish(std::mem::replace(
                    &mut cell.accumulator,
                    self.combiner.empty(),
                )),
                Mode::Accumulating | Mode::Retracting => self.combiner.result(&cell.accumulator),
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
            retract_standing(history, fx);
            if rules.mode == Mode::Retracting {
                history.standing.push(pane.clone());
                history.standing_since = time;
            }
            fx.panes.push(pane);
        }
        rules.renew_hold(history, window, &mut fx.holds);
        Ok(if emptied { Fate::Emptied } else { Fate::Lives })
    }

    /// The closing firing of a window that has expired. `before` is the watermark before the current step.
    #[inline]
    pub(crate) fn close<V>(
        &self,
        cell: CellOf<C, V>,
        window: Interval,
        before: Timestamp,
        fx: &mut Effects<C::Output>,
    ) -> Result<()>
    where
        C: CombineFn<V>,
    {
        let (rules, timing) = (&self.rules, timing(window, before, Timestamp::MAX));
        let (mut index, mut pending) = (0, None);
        if let Some(mut history) = cell.history {
            fx.holds.replace(&mut history.hold, Timestamp::MAX);
            let emptied = rules.counts_values && history.values == 0;
            let emits = history.fresh
                || rules.closing == Emit::Always
                || (timing == Timing::OnTime && rules.on_time == Emit::Always);
            if emptied || emits {
                retract_standing(&mut history, fx);
            }
            if emptied || !emits {
                return Ok(());
            }
            (index, pending) = (history.index, history.pending);
        }
        let pane = self.only_pane(cell.accumulator, window, before)?;
        fx.panes.push(Pane {
            time: rules.time_of(window, pending),
            index,
            ..pane
        });
        Ok(())
    }

    /// The closing pane of a window that has had elements and nothing else.
    #[inline(always)]
    pub(crate) fn only_pane<V>(
        &self,
        total: C::Accumulator,
        window: Interval,
        before: Timestamp,
    ) -> Result<Pane<C::Output>>
    where
        C: CombineFn<V>,
    {
        let value = self
            .combiner
            .finish(total)
            .map_err(|error| in_window(error.into(), window))?;
        let (time, timing) = (window.last(), timing(window, before, Timestamp::MAX));
        Ok(Pane {
            value,
            window,
            time,
            timing,
            index: 0,
            last: true,
            retraction: false,
        })
    }
}

#[inline]
fn timing(window: Interval, before: Timestamp, after: Timestamp) -> Timing {
    match window.end {
        end if after < end => Timing::Early,
        end if before < end => Timing::OnTime,
        _ => Timing::Late,
    }
}

fn retract_standing<O>(history: &mut History<O>, fx: &mut Effects<O>) {
    history.standing.sort_by_key(|pane| pane.window);
    history.standing_since = Timestamp::MAX;
    fx.panes.extend(history.standing.drain(..).map(|pane| Pane {
        retraction: true,
        ..pane
    }));
}

#[cold]
fn in_window(error: Error, window: Interval) -> Error {
    if window == Interval::GLOBAL {
        error
    } else {
        error.context(format_args!("in the window {window}"))
    }
}

#[cold]
pub(crate) fn unmatched_retraction() -> Error {
    Error::failed("a retraction matches no value in its key and window").help(
        "every closure between a retracting step and this one must be deterministic, so that a retraction \
         becomes what its original did; look for clocks, random numbers, counters and HashSet order. A \
         `Change::Retract` must follow an equal insertion in the same window",
    )
}
