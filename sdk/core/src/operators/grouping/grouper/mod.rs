//! The receiving side of a grouping: works through elements and marks in order, a bounded piece at a time.
//!
//! Output 0 carries the panes and output 1 the too-late elements. An output batch holds whole firings and
//! has marks only at its end, which is what lets a later grouping take in a firing all at once.

mod adding;
mod saving;

use std::sync::Arc;

use super::Partial;
use super::buffer::Buffer;
use super::slices::Slices;
use super::windows::Windows;
use crate::checkpoint::{RestoredState, Snapshot};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Counters, Flow, Operator, Tuning};
use crate::graph::sampler;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor};
use crate::model::combine::CombineFn;
use crate::model::pane::Pane;
use crate::model::pane::machine::{PaneMachine, Rules};
use crate::model::window::{Grid, Interval, TooLate, WindowFn};
use crate::operators::progress::Progress;
use crate::state::{Backing, Lookup};
use crate::time::Timestamp;
use crate::time::least;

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
    buffer: Option<Buffer<K, V, C>>,
    /// The key that gets an empty pane at the end of the input, unless an element comes.
    seed: Option<K>,
    function: Arc<dyn WindowFn>,
    /// The grid, if each element has one window that arithmetic finds, and the last such window.
    tumbling: Option<(Grid, Interval)>,
    merges: bool,
    counts_late: bool,
    /// `None` sends too-late elements to output 1.
    policy: Option<TooLate>,
    too_late: Batch<Pane<(K, V)>>,
    wall_clock: bool,
    /// These come ahead of the input.
    partials: Option<Batch<Partial<K, C::Accumulator>>>,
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
    pub(super) fn new(setup: &OperatorSetup<'_>, combiner: Arc<C>, seed: Option<K>) -> Self {
        let (input, strategy) = (setup.input, super::effective_strategy(setup));
        let rules = Rules::new(&strategy, setup.needs.progress, input.has_retractions());
        let merges = input.merges();
        let wall_clock = input.wall_clock && rules.trigger.reads_clock();
        let buffer = super::on_time_grid(setup)
            .filter(Grid::tumbles)
            .map(|grid| Buffer::new(Arc::clone(&combiner), grid, &setup.instance));
        let machine = PaneMachine { rules, combiner };
        let (merging, attempt) = (
            merges.then(|| Arc::clone(&strategy.window)),
            &setup.instance.attempt,
        );
        let windows = Windows::new(
            machine,
            merging,
            input.arrives_in_firings(),
            Backing::of(attempt, 0),
        );
        // A runner without fast paths may be restored from one with them.
        let overlapping = strategy
            .window
            .grid()
            .filter(|grid| !grid.tumbles() && !merges);
        let grid = super::fast_grid(setup);
        Self {
            windows,
            seed,
            slices: overlapping.map(|grid| Slices::new(grid, Backing::of(attempt, 1))),
            buffer,
            function: strategy.window,
            tumbling: grid
                .filter(Grid::tumbles)
                .map(|grid| (grid, grid.slice_of(Timestamp::EPOCH))),
            merges,
            counts_late: input.has_late_elements(),
            policy: (setup.outputs == 1).then_some(strategy.too_late.unwrap_or(TooLate::Fail)),
            too_late: Batch::default(),
            wall_clock,
            partials: None,
            input: Cursor::default(),
            phase: Phase::Reading,
            step: 0,
            progress: Progress::new(setup),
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

    /// Keeps its state within the job's budget.
    fn spill_if_needed(&mut self) -> Result<()> {
        if self
            .buffer
            .as_mut()
            .map_or(Ok(false), Buffer::spill_if_needed)?
        {
            self.empty_buffer()?;
        }
        self.slices
            .iter_mut()
            .try_for_each(Slices::spill_if_needed)?;
        self.windows.spill_if_needed()
    }

    /// Between steps: moves all that the buffer holds into the table.
    fn empty_buffer(&mut self) -> Result<()> {
        let Some(buffer) = &mut self.buffer else {
            return Ok(());
        };
        while let Some((window, totals)) = buffer.next_past(Timestamp::MAX)? {
            self.windows.add_all_assembled(window, totals)?;
        }
        Ok(())
    }

    /// Whether only more of its own input can move it on to fire what it has.
    fn has_open_windows(&self) -> bool {
        let is_empty = self.windows.cells.store.is_empty()
            && self.buffer.as_ref().is_none_or(Buffer::is_empty)
            && self
                .slices
                .as_ref()
                .is_none_or(|slices| slices.state.store.is_empty());
        !is_empty && !self.function.is_global()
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

    /// Takes the windows that the step makes past from the buffer or the slices, until the batch is full, and then moves on
    /// to visiting.
    fn assemble(&mut self) -> Result<()> {
        loop {
            let room = self
                .batch_size
                .saturating_sub(self.windows.panes.values.len())
                .max(1);
            if let Some(buffer) = &mut self.buffer {
                let Some((window, totals)) = buffer.next_past(self.windows.now.watermark)? else {
                    break;
                };
                self.windows.add_all_assembled(window, totals.take(room))?;
                if buffer.is_heavy() {
                    self.batch_size = 0;
                }
            } else if let Some(slices) = &mut self.slices {
                match slices.next_past(&*self.windows.machine.combiner) {
                    Some((key, window, total)) => self.windows.add_assembled(key, window, total)?,
                    None if slices.thaw_due()? => {}
                    None => break,
                }
            } else {
                break;
            }
            if self.is_full() {
                return Ok(());
            }
        }
        if let Some(key) = self
            .seed
            .take_if(|_| self.windows.now.watermark == Timestamp::MAX)
        {
            self.windows.add_assembled(
                key,
                Interval::GLOBAL,
                self.windows.machine.combiner.empty(),
            )?;
        }
        self.slices
            .iter_mut()
            .for_each(|slices| _ = slices.state.shrink());
        self.windows.cells.advance(self.windows.now.watermark);
        self.phase = Phase::Visiting;
        Ok(())
    }

    /// Sends on what has fired, followed by the progress made.
    fn emit(&mut self, step: Option<ControlMessage>, cx: &mut Context<'_>) {
        let has_elements =
            !self.windows.panes.values.is_empty() || !self.too_late.values.is_empty();
        let woken = self.progress.wake(has_elements).map(|mark| (0, mark));
        self.windows.panes.columns.control_messages.extend(woken);
        self.too_late.columns.control_messages.extend(woken);
        let clock = (!self.wall_clock).then_some(self.windows.now.clock);
        let holds = self.windows.holds() || self.has_open_windows();
        let control_messages =
            self.progress
                .control_messages(self.windows.output_watermark(), clock, holds, cx);
        for mark in control_messages
            .into_iter()
            .chain([has_elements.then_some(ControlMessage::Settled), step])
            .flatten()
        {
            self.windows.panes.push_control_message(mark);
            self.too_late.push_control_message(mark);
        }
        // A full batch is likely to be followed by another.
        let next = Batch::of_panes(if self.is_full() {
            self.windows.panes.values.len()
        } else {
            0
        });
        cx.emit(0, std::mem::replace(&mut self.windows.panes, next));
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
            let control_messages = AnyBatch::of_control_messages(
                batch
                    .columns
                    .control_messages
                    .drain(..)
                    .map(|(_, mark)| mark),
            );
            self.partials = Some(std::mem::replace(&mut batch, control_messages).typed()?);
        }
        self.input = batch.typed()?.into();
        self.buffer
            .iter_mut()
            .for_each(|buffer| buffer.weigh(self.input.values.as_slice()));
        self.spill_if_needed()?;
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.batch_size = self.tuning.batch_size.min(if cx.sampling {
            sampler::PANES
        } else {
            usize::MAX
        });
        while !self.is_full() {
            match self.phase {
                Phase::Evaluating if self.windows.evaluate_next()? => {}
                Phase::Visiting if self.windows.visit_next()? => {}
                Phase::Evaluating | Phase::Visiting => self.phase = Phase::Reading,
                Phase::Assembling => self.assemble()?,
                Phase::Reading
                    if self.wall_clock
                        && cx.now > self.windows.now.clock
                        && self.windows.is_settled() =>
                {
                    self.begin_clock_step(cx.now);
                }
                Phase::Reading if self.partials.is_some() => {
                    self.partials
                        .take()
                        .map_or(Ok(()), |partials| self.add_partials(partials))?;
                    self.spill_if_needed()?;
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
                    Some(ControlMessage::Watermark(watermark))
                        if watermark > self.windows.now.watermark =>
                    {
                        self.begin_watermark_step(watermark)
                    }
                    Some(ControlMessage::Clock(clock)) if !self.wall_clock => {
                        self.begin_clock_step(clock)
                    }
                    step @ Some(ControlMessage::Step(number)) => {
                        self.step = number as usize;
                        self.emit(step, cx);
                        return Ok(Flow::More);
                    }
                    Some(mark) => self.progress.note(mark),
                    None => {
                        self.progress.finish_input();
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

    fn report_status(&mut self, status: &mut OperatorStatus) {
        self.windows.report_status(status);
        self.buffer
            .iter()
            .for_each(|buffer| buffer.report_status(status));
        if let Some(slices) = &self.slices {
            status.next = least(status.next, slices.state.next_wake());
            status.add_state(slices.state.store.size());
        }
        status.add_fast_paths([("buffering", self.buffer.is_some())]);
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save(snapshot)
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.load(saved)
    }
}
