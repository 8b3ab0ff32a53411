//! Works through elements and marks in order, a bounded piece at a time.
//!
//! Output 0 carries the results and output 1 the too-late elements. Marks leave at the end of each batch.

use std::sync::{Arc, Mutex};

use super::call::{Invocation, TimeDomain};
use super::schedule::{Head, Schedule};
use super::{KeyedFn, KeyedSpec, Order};
use crate::checkpoint::{RestoredState, Snapshot};
use crate::codec;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::operator::{Context, Counters, DroppedElement, Flow, Operator, Tuning};
use crate::graph::status::OperatorStatus;
use crate::graph::{CollectionInfo, OperatorSetup};
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor};
use crate::model::pane::{Pane, Timing};
use crate::model::window::{Interval, TooLate, WindowFn};
use crate::operators::progress::Progress;
use crate::operators::watermark_merger::WatermarkMerger;
use crate::state::{Backing, Entries, Entry, Slot};
use crate::time::least;
use crate::time::{Timestamp, in_micros};

pub(super) type EntryOf<L> = Entry<
    Head<<L as KeyedFn>::State>,
    <L as KeyedFn>::Path,
    <L as KeyedFn>::Row,
    <L as KeyedFn>::Input,
>;
type Pair<L> = (<L as KeyedFn>::Key, <L as KeyedFn>::Input);

/// Where processing time comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Clock {
    Wall,
    Recorded,
    /// The input is bounded: the time is the machine's, and timers wait for the end.
    Stopped,
}

/// A call that has more to do, and whether its entry's state is to be thrown away after it.
pub(super) struct Unfinished<R> {
    pub(super) slot: Slot,
    pub(super) invocation: Invocation,
    pub(super) rest: R,
    pub(super) expires: bool,
}

pub(super) struct Keyed<L: KeyedFn> {
    pub(super) keyed_fn: Arc<L>,
    pub(super) spec: KeyedSpec,
    pub(super) entries: Entries<L::Key, EntryOf<L>>,
    pub(super) schedule: Schedule,
    pub(super) unfinished: Option<Unfinished<L::Rest>>,
    /// At the end of the input: the entries that are left to close, last first.
    pub(super) closing: Vec<Slot>,

    pub(super) watermark: Timestamp,
    /// The watermark less the lateness. It never falls, even if a restore raises the lateness.
    pub(super) horizon: Timestamp,
    pub(super) lateness: i64,
    /// The event time up to which everything that was due has been done.
    pub(super) done_until: Timestamp,
    /// The greatest event time of the whole input.
    pub(super) greatest_time: Timestamp,
    /// Whether the input has ended, and the timers up to `greatest_time` are firing before the rest are closed.
    pub(super) is_finishing: bool,
    pub(super) clock: Timestamp,
    pub(super) clock_kind: Clock,
    /// Whether the second input has been loaded, if the first waits for that.
    pub(super) is_loaded: bool,
    /// Whether the batch in hand says that it has.
    is_loading_done: bool,
    merger: WatermarkMerger,
    pub(super) progress: Progress,

    /// The batch in hand, and the number of its input.
    input: (Cursor<Pair<L>>, usize),
    /// The window function, unless there is only the global window.
    function: Option<Arc<dyn WindowFn>>,
    assigned: Vec<Interval>,
    /// For each input. `None` sends too-late elements to output 1.
    policies: [Option<TooLate>; 2],
    pub(super) output: Batch<L::Output>,
    too_late: Batch<Pane<Pair<L>>>,
    step: usize,
    pub(super) tuning: Tuning,
    pub(super) counters: Arc<Counters>,
    /// For each input, whether its late elements are counted here.
    counts_late: [bool; 2],
}

impl<L: KeyedFn> Keyed<L> {
    pub(super) fn new(
        setup: &OperatorSetup<'_>,
        keyed_fn: Arc<L>,
        spec: KeyedSpec,
        keeps_too_late: [bool; 2],
    ) -> Self {
        let (input, strategy, mut merger) = (
            setup.input,
            &setup.input.strategy,
            WatermarkMerger::new(setup.sides.len(), setup.input.idle_after),
        );
        if setup.sides.len() > 1 {
            merger.ignore_clock(1);
        }
        if spec.waits_for_table {
            merger.ignore_watermark(1);
        }
        let clock_kind = match (input.bounded, input.wall_clock) {
            (true, _) => Clock::Stopped,
            (_, true) => Clock::Wall,
            _ => Clock::Recorded,
        };
        Self {
            keyed_fn,
            spec,
            entries: Entries::new(Backing::of(&setup.instance.attempt, 2)),
            schedule: Schedule::default(),
            unfinished: None,
            closing: Vec::new(),
            watermark: Timestamp::MIN,
            horizon: Timestamp::MIN,
            lateness: in_micros(strategy.lateness),
            done_until: Timestamp::MIN,
            greatest_time: Timestamp::MIN,
            is_finishing: false,
            clock: Timestamp::MIN,
            clock_kind,
            is_loaded: !spec.waits_for_table,
            is_loading_done: false,
            merger,
            progress: Progress::new(setup),
            input: (Cursor::default(), 0),
            function: (!spec.ignores_windows && !strategy.window.is_global())
                .then(|| Arc::clone(&strategy.window)),
            assigned: Vec::new(),
            policies: [0, 1].map(|side| {
                let stated = setup
                    .sides
                    .get(side)
                    .and_then(|own| own.strategy.too_late)
                    .or(strategy.too_late);
                (!keeps_too_late[side]).then_some(stated.unwrap_or(TooLate::Fail))
            }),
            output: Batch::default(),
            too_late: Batch::default(),
            step: 0,
            tuning: setup.instance.tuning,
            counters: Arc::clone(&setup.instance.counters),
            counts_late: [0, 1].map(|side| {
                setup
                    .sides
                    .get(side)
                    .is_some_and(CollectionInfo::has_late_elements)
            }),
        }
    }

    pub(super) fn advance(&mut self, watermark: Timestamp) {
        let lateness = if watermark == Timestamp::MAX {
            0
        } else {
            self.lateness
        };
        (self.watermark, self.horizon) = (
            self.watermark.max(watermark),
            self.horizon.max(watermark.plus(-lateness)),
        );
        self.begin_closing();
    }

    /// Takes a watermark from the input. The last one moves to the greatest event time first, as a stream's would have,
    /// so that timers which set other timers give the same results in a batch.
    fn take_watermark(&mut self, watermark: Timestamp) {
        if watermark == Timestamp::MAX
            && self.spec.has_user_timers
            && self.greatest_time > self.horizon
        {
            self.watermark = self.watermark.max(self.greatest_time);
            self.horizon = self.greatest_time;
            self.is_finishing = true;
        } else {
            self.advance(watermark);
        }
    }

    pub(super) fn begin_closing(&mut self) {
        if self.watermark == Timestamp::MAX && !self.spec.waits_for_table {
            self.closing = self.entries.slots().rev().collect();
        }
    }

    /// Takes the next element of the batch in hand, for each of its windows.
    fn take_element(&mut self) -> Result<()> {
        let (cursor, input) = (&mut self.input.0, self.input.1);
        let row = cursor.row();
        let (time, is_retraction) = (cursor.columns.time(row), cursor.columns.is_retraction(row));
        if self.assigned.is_empty() {
            match (&self.function, cursor.columns.windows.get(row)) {
                (None, _) => self.assigned.push(Interval::GLOBAL),
                (_, Some(&window)) => self.assigned.push(window),
                (Some(function), None) => function.assign_checked(time, &mut self.assigned)?,
            }
            self.assigned.reverse();
        }
        // One window at a time, since a call may have to be resumed.
        let window = self.assigned.pop();
        let element = if self.assigned.is_empty() {
            cursor.values.next()
        } else {
            cursor.values.as_slice().first().cloned()
        };
        let Some((window, element)) = window.zip(element) else {
            return Ok(());
        };
        let has_expired = window.end <= self.horizon && window != Interval::GLOBAL;
        if has_expired || (self.spec.order != Order::Arrival && time < self.horizon) {
            return self.turn_away(element, window, time);
        }
        let is_late = match self.spec.order {
            Order::Arrival => window.end <= self.watermark && window != Interval::GLOBAL,
            Order::Timely | Order::EventTime => time < self.watermark,
        };
        if is_late && self.counts_late[input] {
            self.counters.late.add(1);
        }
        let (slot, ticket) = self.entries.slot((element.0, window))?;
        ticket
            .into_iter()
            .for_each(|ticket| self.revive(slot, ticket));
        if self.spec.order == Order::EventTime || (input == 0 && !self.is_loaded) {
            self.enqueue(slot, element.1, time, input);
            return Ok(());
        }
        self.deliver(slot, element.1, time, is_retraction)
    }

    #[cold]
    fn turn_away(&mut self, value: Pair<L>, window: Interval, time: Timestamp) -> Result<()> {
        self.counters.late.add(1);
        if let Some(Ok(mut missed)) = self.counters.dropped_elements.get().map(Mutex::lock) {
            missed.push(DroppedElement {
                step: self.step,
                window,
                time,
                encoded: codec::encode(&value)?,
            });
        }
        match self.policies[self.input.1] {
            Some(TooLate::Drop) => self.counters.dropped.add(1),
            Some(TooLate::Fail) => return Err(too_late(time, self.watermark)),
            None => {
                self.too_late.values.push(Pane {
                    value,
                    window,
                    time,
                    timing: Timing::Late,
                    index: 0,
                    last: false,
                    retraction: false,
                });
                self.too_late.columns.times.push(time);
            }
        }
        Ok(())
    }

    fn next_visit(&self, domain: TimeDomain) -> Option<Timestamp> {
        self.schedule
            .next(domain)
            .map(|(time, _)| time)
            .into_iter()
            .chain(self.entries.next_cold(domain as usize))
            .min()
    }

    /// Sends on the results, followed by the progress made.
    fn emit(&mut self, step: Option<ControlMessage>, cx: &mut Context<'_>) {
        let (held, has_elements) = (
            self.schedule.holds.earliest(),
            !self.output.values.is_empty() || !self.too_late.values.is_empty(),
        );
        let woken = self.progress.wake(has_elements).map(|mark| (0, mark));
        self.output.columns.control_messages.extend(woken);
        self.too_late.columns.control_messages.extend(woken);
        let clock = (self.clock_kind == Clock::Recorded).then_some(self.clock);
        let holds = held != Timestamp::MAX || self.next_visit(TimeDomain::Event).is_some();
        let control_messages =
            self.progress
                .control_messages(self.done_until.min(held), clock, holds, cx);
        for mark in control_messages
            .into_iter()
            .chain([has_elements.then_some(ControlMessage::Settled), step])
            .flatten()
        {
            self.output.push_control_message(mark);
            self.too_late.push_control_message(mark);
        }
        cx.emit(0, std::mem::take(&mut self.output));
        let too_late = std::mem::take(&mut self.too_late);
        if self.policies.contains(&None) {
            cx.emit(1, too_late);
        }
    }
}

pub(crate) fn too_late(time: Timestamp, watermark: Timestamp) -> Error {
    Error::new(
        ErrorKind::TooLate,
        format_args!("an element at {time} is too late: the watermark is {watermark}"),
    )
    .help(TooLate::WAYS_OUT)
}

impl<L: KeyedFn> Operator for Keyed<L> {
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let is_loaded = |&(_, mark): &(usize, ControlMessage)| {
            matches!(
                mark,
                ControlMessage::CaughtUp | ControlMessage::Watermark(Timestamp::MAX)
            )
        };
        self.is_loading_done =
            !self.is_loaded && input == 1 && batch.columns.control_messages.iter().any(is_loaded);
        self.merger.merge_input(input, &mut batch, cx.now);
        self.input = (batch.typed()?.into(), input);
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        if self.clock_kind != Clock::Recorded {
            self.clock = self.clock.max(cx.now);
        }
        // A visit may emit nothing, so a turn is bounded by the work too.
        for _ in 0..self.tuning.batch_size.max(256) * 4 {
            if self.output.values.len() + self.too_late.values.len() >= self.tuning.batch_size {
                break;
            } else if self.work_on_what_is_due()? {
                continue;
            } else if !self.input.0.run().is_empty() {
                self.take_element()?;
                continue;
            }
            match self
                .input
                .0
                .take_mark()
                .or_else(|| self.merger.tick(cx.now))
            {
                Some(ControlMessage::Watermark(watermark)) => self.take_watermark(watermark),
                Some(mark @ ControlMessage::GreatestTime(time)) => {
                    if time < crate::model::batch::greatest_time_limit(cx.now) {
                        self.greatest_time = self.greatest_time.max(time);
                    }
                    self.progress.note(mark);
                }
                Some(ControlMessage::Clock(clock)) if self.clock_kind == Clock::Recorded => {
                    self.clock = self.clock.max(clock)
                }
                step @ Some(ControlMessage::Step(number)) => {
                    self.step = number as usize;
                    self.emit(step, cx);
                    return Ok(Flow::More);
                }
                Some(mark) => self.progress.note(mark),
                None if std::mem::take(&mut self.is_loading_done) => self.is_loaded = true,
                None => {
                    let waits = !self.is_loaded && self.schedule.holds.earliest() != Timestamp::MAX;
                    self.progress.explain(
                        waits.then_some(
                            "elements wait for its table, whose sources have neither ended nor caught up",
                        ),
                        cx,
                    );
                    self.progress.finish_input();
                    self.emit(None, cx);
                    return Ok(Flow::Ready);
                }
            }
        }
        self.emit(None, cx);
        Ok(Flow::More)
    }

    fn deadline(&self) -> Option<Timestamp> {
        let timer = if self.clock_kind == Clock::Wall {
            self.next_visit(TimeDomain::Clock)
        } else {
            None
        };
        least(timer, self.merger.deadline())
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        (status.input_watermark, status.watermark) =
            (Some(self.watermark), Some(self.progress.watermark()));
        let waits = if self.spec.order == Order::Arrival {
            0
        } else {
            self.lateness
        };
        status.next = self
            .next_visit(TimeDomain::Event)
            .filter(|_| self.is_loaded)
            .map(|time| time.plus(waits));
        status.add_hold(
            self.schedule.holds.earliest(),
            if self.is_loaded {
                "a timer"
            } else {
                "an element that waits for the table to load"
            },
        );
        status.add_state(self.entries.size());
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save(snapshot)
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.load(saved)
    }
}
