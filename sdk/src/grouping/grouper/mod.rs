//! The receiving side of a grouping: works through elements and marks in order, a bounded piece at a time.
//!
//! Output 0 carries the panes and output 1 the too-late elements. An output batch holds whole firings and
//! has marks only at its end, which is what lets a later grouping take in a firing all at once.

mod saving;

use std::sync::{Arc, Mutex};

use super::slices::Slices;
use super::windows::Windows;
use super::{Partial, sample};
use crate::batch::{AnyBatch, Batch, Cursor, Mark};
use crate::checkpoint::{Saved, Snapshot};
use crate::codec;
use crate::combine::CombineFn;
use crate::element::{Data, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Setup;
use crate::operator::{Context, Counters, Flow, Missed, Operator, Tuning};
use crate::pane::machine::{Arrival, PaneMachine, Rules};
use crate::pane::{Pane, Timing};
use crate::progress::Progress;
use crate::state::{LOOK_AHEAD, Lookup, Slot};
use crate::time::Timestamp;
use crate::window::{Grid, Interval, TooLate, WindowFn};

/// What is left of the current step.
#[derive(Clone, Copy)]
enum Phase {
    Reading,
    Evaluating,
    Assembling,
    Visiting,
}

pub(super) struct Grouper<K, V, C: CombineFn<V>> {
    windows: Windows<K, V, C>,
    slices: Option<Slices<K, C::Accumulator>>,
    /// The key that gets an empty pane at the end of the input, unless an element comes.
    seed: Option<K>,
    function: Arc<dyn WindowFn>,
    /// The grid, if each element has one window that arithmetic finds, and the last such window.
    tumbling: Option<(Grid, Interval)>,
    merges: bool,
    /// `None` sends too-late elements to output 1.
    policy: Option<TooLate>,
    too_late: Batch<Pane<(K, V)>>,
    wall_clock: bool,
    input: Cursor<(K, V)>,
    phase: Phase,
    /// The script step that has been reached.
    step: usize,
    progress: Progress,
    /// The size at which the batch that is being filled is cut.
    batch_size: usize,
    tuning: Tuning,
    counters: Arc<Counters>,
    lookups: Vec<Lookup>,
    assigned: Vec<Interval>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    pub(super) fn new(setup: &Setup<'_>, combiner: Arc<C>, seed: Option<K>) -> Self {
        let (input, strategy) = (setup.input, super::effective_strategy(setup));
        let rules = Rules::new(&strategy, setup.needs.progress, input.has_retractions());
        let merges = input.merges();
        let wall_clock = input.wall_clock && rules.trigger.reads_clock();
        let machine = PaneMachine { rules, combiner };
        let (merging, is_durable) =
            (merges.then(|| Arc::clone(&strategy.window)), setup.instance.attempt.is_durable);
        let windows = Windows::new(machine, merging, input.arrives_in_firings(), is_durable);
        // A runner without fast paths may be restored from one with them.
        let overlapping = strategy.window.grid().filter(|grid| !grid.tumbles() && !merges);
        let grid = super::fast_grid(setup);
        Self {
            windows,
            seed,
            slices: overlapping.map(|grid| Slices::new(grid, is_durable)),
            function: strategy.window,
            tumbling: grid.filter(Grid::tumbles).map(|grid| (grid, grid.slice_of(Timestamp::EPOCH))),
            merges,
            policy: (setup.outputs == 1).then_some(strategy.too_late.unwrap_or(TooLate::Fail)),
            too_late: Batch::default(),
            wall_clock,
            input: Cursor::default(),
            phase: Phase::Reading,
            step: 0,
            progress: Progress::default(),
            batch_size: setup.instance.tuning.batch_size,
            tuning: setup.instance.tuning,
            counters: Arc::clone(&setup.instance.counters),
            lookups: Vec::new(),
            assigned: Vec::new(),
        }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.windows.panes.values.len() + self.too_late.values.len() >= self.batch_size
    }

    fn add_partials(&mut self, batch: Batch<Partial<K, C::Accumulator>>) -> Result<()> {
        let (windows, mut partials) = (&mut self.windows, Cursor::from(batch));
        while partials.values.len() > 0 {
            let keys = partials.values.as_slice().iter().take(LOOK_AHEAD).map(|partial| &partial.0);
            match &self.slices {
                Some(slices) => slices.state.look_up_all(keys, &mut self.lookups),
                None => windows.cells.look_up_all(keys, &mut self.lookups),
            }
            let slices = &partials.columns.windows[partials.row()..];
            for ((&lookup, &slice), Partial(key, partial)) in
                self.lookups.iter().zip(slices).zip(&mut partials.values)
            {
                if let Some(slices) = &mut self.slices {
                    let slot = slices.state.slot(lookup, &key);
                    slices.add(&*windows.machine.combiner, slot, slice, partial);
                } else {
                    let slot = windows.cells.slot(lookup, &key);
                    windows.add(slot, slice, Arrival::Partial(partial), slice.start)?;
                }
            }
        }
        Ok(())
    }

    /// Adds some of the elements before the next mark. A key is only ever borrowed from its batch, since moving
    /// one out costs more than looking it up.
    fn add_elements(&mut self, input: &mut Cursor<(K, V)>) -> Result<()> {
        let run = input.run();
        let ahead = input.values.as_slice().iter().take(run.len().min(LOOK_AHEAD));
        self.windows.cells.look_up_all(ahead.map(|(key, _)| key), &mut self.lookups);
        for (index, row) in run.take(LOOK_AHEAD).enumerate() {
            let (element, lookup) = (&input.values.as_slice()[0], self.lookups[index]);
            let (time, retraction) = (input.columns.time(row), input.columns.is_retraction(row));
            let arrival = |value| if retraction { Arrival::Retraction(value) } else { Arrival::Value(value) };
            let last_window = match (input.columns.windows.get(row), &mut self.tumbling) {
                (Some(&window), _) => Some(window),
                (None, Some((_, last))) if last.contains(time) => Some(*last),
                (None, Some((grid, last))) if time != Timestamp::MAX => {
                    *last = grid.slice_of(time);
                    Some(*last)
                }
                (None, _) => {
                    self.function.assign_checked(time, &mut self.assigned)?;
                    for index in 1..self.assigned.len() {
                        let window = self.assigned[index - 1];
                        if let Some(slot) = self.admit(element, lookup, window, time, retraction)? {
                            self.windows.add(slot, window, arrival(element.1.clone()), time)?;
                        }
                    }
                    self.assigned.last().copied()
                }
            };
            let place = match last_window {
                Some(window) => {
                    self.admit(element, lookup, window, time, retraction)?.map(|slot| (slot, window))
                }
                None => None,
            };
            if let Some(((slot, window), value)) = place.zip(input.values.next().map(|(_, value)| value)) {
                self.windows.add(slot, window, arrival(value), time)?;
            }
            if self.is_full() {
                break;
            }
        }
        Ok(())
    }

    /// The slot of an element's key, unless it is too late for `window`.
    #[inline(always)]
    fn admit(
        &mut self,
        element: &(K, V),
        lookup: Lookup,
        window: Interval,
        time: Timestamp,
        retraction: bool,
    ) -> Result<Option<Slot>> {
        if window.end <= self.windows.expired {
            return self.turn_away(element, window, time, retraction).map(|()| None);
        }
        if self.merges && time < self.windows.expired {
            if self.policy == Some(TooLate::Fail) {
                return Err(self.too_late_error(
                    "an element",
                    time,
                    "may belong to a session that has expired",
                ));
            }
            self.counters.stragglers.add(1);
        }
        Ok(Some(self.windows.cells.slot(lookup, &element.0)))
    }

    #[cold]
    fn turn_away(
        &mut self,
        element: &(K, V),
        window: Interval,
        time: Timestamp,
        retraction: bool,
    ) -> Result<()> {
        if let Some(Ok(mut missed)) = self.counters.missed.get().map(Mutex::lock) {
            missed.push(Missed { step: self.step, window, time, encoded: codec::encode(element)? });
        }
        match self.policy {
            Some(TooLate::Drop) if !retraction => self.counters.dropped.add(1),
            Some(_) => {
                let fault = format!("is too late for the window {window}");
                return Err(match retraction {
                    false => self.too_late_error("an element", time, &fault),
                    true => self.too_late_error("a retraction, which is never dropped,", time, &fault).help(
                        "raise `allowed_lateness`, use the global window, or keep it with `with_too_late`",
                    ),
                });
            }
            None => {
                let value = element.clone();
                self.too_late.values.push(Pane {
                    value,
                    window,
                    time,
                    timing: Timing::Late,
                    index: 0,
                    last: false,
                    retraction,
                });
                self.too_late.columns.times.push(time);
            }
        }
        Ok(())
    }

    #[cold]
    fn too_late_error(&self, what: &str, time: Timestamp, fault: &str) -> Error {
        let watermark = self.windows.now.watermark;
        Error::new(ErrorKind::TooLate, format_args!("{what} at {time} {fault}: the watermark is {watermark}")).help(
            "raise `allowed_lateness` or the watermark's lag, keep such elements with `with_too_late`, or drop \
             and count them with `too_late(TooLate::Drop)`",
        )
    }

    fn begin_clock_step(&mut self, clock: Timestamp) {
        self.windows.advance_clock(clock);
        self.phase = Phase::Evaluating;
    }

    fn begin_watermark_step(&mut self, watermark: Timestamp) {
        self.windows.advance_watermark(watermark);
        if let Some(slices) = &mut self.slices {
            slices.state.advance(watermark);
        }
        self.phase = Phase::Assembling;
    }

    /// Takes the next window from the slices, or else moves on to visiting.
    fn assemble_next(&mut self) -> Result<()> {
        let combiner = &*self.windows.machine.combiner;
        if let Some((key, window, total)) = self.slices.as_mut().and_then(|slices| slices.next_past(combiner))
        {
            return self.windows.add_assembled(key, window, total);
        }
        if let Some(key) = self.seed.take_if(|_| self.windows.now.watermark == Timestamp::MAX) {
            self.windows.add_assembled(key, Interval::GLOBAL, combiner.empty())?;
        }
        self.slices.iter_mut().for_each(|slices| _ = slices.state.shrink());
        self.windows.cells.advance(self.windows.now.watermark);
        self.phase = Phase::Visiting;
        Ok(())
    }

    /// Sends on what has fired, followed by the progress made.
    fn emit(&mut self, step: Option<Mark>, cx: &mut Context<'_>) {
        let has_elements = !self.windows.panes.values.is_empty() || !self.too_late.values.is_empty();
        let woken = self.progress.wake(has_elements).map(|mark| (0, mark));
        self.windows.panes.columns.marks.extend(woken);
        self.too_late.columns.marks.extend(woken);
        let clock = (!self.wall_clock).then_some(self.windows.now.clock);
        let marks = self.progress.marks(self.windows.output_watermark(), clock, self.windows.holds());
        for mark in marks.into_iter().chain([has_elements.then_some(Mark::Settled), step]).flatten() {
            self.windows.panes.mark(mark);
            self.too_late.mark(mark);
        }
        cx.emit(0, std::mem::take(&mut self.windows.panes));
        let too_late = std::mem::take(&mut self.too_late);
        if self.policy.is_none() {
            cx.emit(1, too_late);
        }
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> Operator for Grouper<K, V, C> {
    fn push(&mut self, _: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.seed.take_if(|_| !batch.is_empty());
        if batch.holds::<Partial<K, C::Accumulator>>() {
            let marks = AnyBatch::of_marks(batch.columns.marks.drain(..).map(|(_, mark)| mark));
            self.add_partials(std::mem::replace(&mut batch, marks).typed()?)?;
        }
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.batch_size = self.tuning.batch_size.min(if cx.sampling { sample::PANES } else { usize::MAX });
        while !self.is_full() {
            match self.phase {
                Phase::Evaluating if self.windows.evaluate_next()? => {}
                Phase::Visiting if self.windows.visit_next()? => {}
                Phase::Evaluating | Phase::Visiting => self.phase = Phase::Reading,
                Phase::Assembling => self.assemble_next()?,
                Phase::Reading
                    if self.wall_clock && cx.now > self.windows.now.clock && self.windows.is_settled() =>
                {
                    self.begin_clock_step(cx.now);
                }
                Phase::Reading if !self.input.run().is_empty() => {
                    let mut input = std::mem::take(&mut self.input);
                    self.add_elements(&mut input)?;
                    self.input = input;
                }
                Phase::Reading if self.input.at_mark() && self.windows.settle() => {
                    self.phase = Phase::Evaluating
                }
                Phase::Reading => match self.input.take_mark() {
                    Some(Mark::Watermark(watermark)) if watermark > self.windows.now.watermark => {
                        self.begin_watermark_step(watermark)
                    }
                    Some(Mark::Clock(clock)) if !self.wall_clock => self.begin_clock_step(clock),

                    step @ Some(Mark::Step(number)) => {
                        self.step = number as usize;
                        self.emit(step, cx);
                        return Ok(Flow::More);
                    }
                    Some(mark) => self.progress.note(mark),
                    None => {
                        self.emit(None, cx);
                        return Ok(Flow::Ready);
                    }
                },
            }
        }
        self.emit(None, cx);
        Ok(Flow::More)
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.windows.deadline().filter(|_| self.wall_clock)
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save(snapshot)
    }

    fn restore(&mut self, saved: &Saved<'_>) -> Result<()> {
        self.load(saved)
    }
}
