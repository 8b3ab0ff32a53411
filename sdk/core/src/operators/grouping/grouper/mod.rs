//! The grouper, which is the receiving side of the shuffle in a step that groups by key and window.
//! It processes elements and control messages, such as watermarks, in order, and emits a limited
//! amount in each call.
//!
//! Output 0 carries the panes, and output 1 carries the elements that arrived after their window
//! expired (*too late*). An output batch (a group of elements that is emitted as a unit) holds
//! whole *firings*. A firing is a new pane, with the *retractions* that cancel the panes it
//! replaces. The output watermark and other progress messages are at the batch's end. That layout
//! lets a later grouping take in a firing all at once.
//!
//! Each advance of the watermark or of processing time can fire any number of panes, so it is
//! processed in resumable [phases](Phase).
//!
//! Two optimisations (*fast paths*) hold on-time input until its window ends. The *buffer* holds it
//! ungrouped, for windows that do not overlap. *Slices* are stretches of event time whose
//! accumulators overlapping windows share. A *partial aggregate* is an accumulator of values that
//! were combined before the shuffle. A *grid* describes windows of a fixed size at a fixed period.
//!
//! `clock` means processing time. A call that returns `Flow::More` is resumed once its output has
//! been passed on.

mod adding;
mod checkpointing;

use std::borrow::Cow;
use std::sync::Arc;

use super::Partial;
use super::buffer::{ClosingKeys, WindowBuffer};
use super::slices::Slices;
use super::windows::LiveWindows;
use crate::checkpoint::{RestoredState, Snapshot};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Counters, Flow, Operator, Tuning};
use crate::graph::sampler;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor};
use crate::model::combine::CombineFn;
use crate::model::pane::machine::{PaneMachine, PaneRules};
use crate::model::window::{Interval, TooLate, WindowFn, WindowGrid};
use crate::operators::progress::OutputProgress;
use crate::operators::too_late::TooLateHandler;
use crate::state::{Lookup, StoreConfig};
use crate::time::{Timestamp, least};

/// The number, in checkpoints, of the state table that holds the windows.
const WINDOWS_TABLE: u8 = 0;
/// The number, in checkpoints, of the state table that holds the slices.
const SLICES_TABLE: u8 = 1;

/// The kind of work that the grouper is doing. A *time advance* is an advance of the watermark or
/// of processing time.
#[derive(Clone, Copy)]
enum Phase {
    /// Reading elements and control messages.
    Reading,
    /// Evaluating the triggers of windows whose processing-time timer has fired, or whose
    /// evaluation was deferred until a whole upstream firing had been added.
    Evaluating,
    /// After the watermark advances: taking the windows that have ended out of the buffer or the
    /// slices.
    Assembling,
    /// After `Assembling`: firing the windows that have ended, and closing those that have expired,
    /// which emits any last pane and frees their state.
    Visiting,
}

/// A shortcut for assigning windows that do not overlap, without calling the window function.
struct TumblingWindows {
    grid: WindowGrid,
    /// The window of the previous element, which is likely to hold the next element too.
    last_window: Interval,
}

/// The operator that groups by key and window, and emits panes.
pub(super) struct Grouper<K, V, C: CombineFn<V>> {
    /// The state table of windows, with their triggers, timers and watermark holds.
    windows: LiveWindows<K, V, C>,
    /// The state of the slicing fast path, if the windows are on a grid and overlap.
    slices: Option<Slices<K, C::Accumulator>>,
    /// The state of the buffering fast path, if that path applies.
    buffer: Option<WindowBuffer<K, V, C>>,
    /// For a combine of all elements in the global window, the key under which the result for an
    /// empty input is emitted at the end of the input. It becomes `None` once an element arrives.
    seed: Option<K>,
    window_fn: Arc<dyn WindowFn>,
    /// The shortcut for window assignment, if it applies.
    tumbling: Option<TumblingWindows>,
    /// Whether windows merge.
    merges: bool,
    /// Whether this step adds late elements to its counter. It does not if they are the late panes
    /// of an upstream grouping, which has already counted the elements that caused them.
    counts_late: bool,
    /// What happens to a too-late element: it is dropped, or fails the job. `None` sends them to
    /// output 1.
    policy: Option<TooLate>,
    too_late: TooLateHandler<(K, V)>,
    /// Whether the trigger reads processing time, and processing time is the wall clock.
    wall_clock: bool,
    /// The partial aggregates to add before the rest of `input` is read.
    partials: Option<Batch<Partial<K, C::Accumulator>>>,
    /// The unread rest of the current input batch.
    input: Cursor<(K, V)>,
    phase: Phase,
    /// The progress messages that have been emitted, and those that are still to be passed on.
    progress: OutputProgress,
    /// The number of output elements at which the current batch is emitted.
    batch_size: usize,
    /// The runner's settings, such as the usual batch size.
    tuning: Tuning,
    counters: Arc<Counters>,
    /// Scratch space for the table lookups of the next few keys.
    lookups: Vec<Lookup>,
    /// Scratch space for the windows of one element.
    assigned: Vec<Interval>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    pub(super) fn new(setup: &OperatorSetup<'_>, combiner: Arc<C>, seed: Option<K>) -> Self {
        let input = setup.input;
        let strategy = super::effective_strategy(setup);
        // `needs.progress` is whether a later step uses the watermark, so that holds are needed.
        let rules = PaneRules::new(&strategy, setup.needs.progress, input.has_retractions());
        let merges = input.merges();
        let wall_clock = input.wall_clock && rules.trigger.uses_processing_time();
        // `fast_grid` returns the windows' grid if fast paths apply to them, and `on_time_grid`
        // also requires that no pane fires before its window ends.
        let buffer = super::on_time_grid(setup)
            .filter(WindowGrid::is_tumbling)
            .map(|grid| WindowBuffer::new(Arc::clone(&combiner), grid, &setup.instance));
        // The pane machine applies the trigger and the accumulation mode to one key and window.
        let machine = PaneMachine { rules, combiner };
        let merging = merges.then(|| Arc::clone(&strategy.window));
        let attempt = &setup.instance.attempt;
        let windows = LiveWindows::new(
            machine,
            merging,
            input.arrives_in_firings(),
            StoreConfig::of(attempt, WINDOWS_TABLE),
        );
        // Slices exist even if fast paths are off, because the job may be restored from a
        // checkpoint that has slices.
        let overlapping = strategy
            .window
            .grid()
            .filter(|grid| !grid.is_tumbling() && !merges);
        let grid = super::fast_grid(setup);
        Self {
            windows,
            seed,
            slices: overlapping
                .map(|grid| Slices::new(grid, StoreConfig::of(attempt, SLICES_TABLE))),
            buffer,
            window_fn: strategy.window,
            tumbling: grid
                .filter(WindowGrid::is_tumbling)
                .map(|grid| TumblingWindows {
                    grid,
                    last_window: grid.slice_of(Timestamp::EPOCH),
                }),
            merges,
            counts_late: input.has_late_elements(),
            policy: (setup.outputs == 1).then_some(strategy.too_late.unwrap_or(TooLate::Fail)),
            too_late: TooLateHandler::for_grouping(&setup.instance),
            wall_clock,
            partials: None,
            input: Cursor::default(),
            phase: Phase::Reading,
            progress: OutputProgress::new(setup),
            batch_size: setup.instance.tuning.batch_size,
            tuning: setup.instance.tuning,
            counters: Arc::clone(&setup.instance.counters),
            lookups: Vec::new(),
            assigned: Vec::new(),
        }
    }

    /// Returns whether the output batch is large enough to emit.
    #[inline]
    fn is_full(&self) -> bool {
        self.windows.panes.values.len() + self.too_late.output.values.len() >= self.batch_size
    }

    /// Keeps the grouper's state within the job's memory budget.
    fn spill_if_needed(&mut self) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            let must_empty = buffer.spill_if_needed()?;
            if must_empty {
                self.empty_buffer()?;
            }
        }
        if let Some(slices) = &mut self.slices {
            slices.spill_if_needed()?;
        }
        self.windows.spill_if_needed()
    }

    /// Moves the buffer's contents into the state table. This must not be called while a time
    /// advance is being processed.
    fn empty_buffer(&mut self) -> Result<()> {
        let Some(buffer) = &mut self.buffer else {
            return Ok(());
        };
        // Every window ends by `Timestamp::MAX`. `totals` holds some of a window's keys, each with
        // the accumulator of its buffered values.
        while let Some(ClosingKeys { window, totals }) = buffer.next_ended(Timestamp::MAX)? {
            self.windows.add_all_assembled(window, totals)?;
        }
        Ok(())
    }

    /// Returns whether the grouper has windows that can fire only after more input advances its
    /// watermark.
    fn has_open_windows(&self) -> bool {
        let is_empty = self.windows.window_states.store.is_empty()
            && self.buffer.as_ref().is_none_or(WindowBuffer::is_empty)
            && self
                .slices
                .as_ref()
                .is_none_or(|slices| slices.state.store.is_empty());
        !is_empty && !self.window_fn.is_global()
    }

    /// Starts to process an advance of processing time.
    fn begin_clock_advance(&mut self, clock: Timestamp) {
        self.windows.advance_clock(clock);
        self.phase = Phase::Evaluating;
    }

    /// Starts to process an advance of the watermark.
    fn begin_watermark_advance(&mut self, watermark: Timestamp) {
        self.windows.advance_watermark(watermark);
        if let Some(slices) = &mut self.slices {
            slices.state.advance(watermark);
        }
        self.phase = Phase::Assembling;
    }

    /// Takes the windows that have ended out of the buffer or the slices, until the output batch is
    /// full. When none is left, moves on to [`Phase::Visiting`].
    fn assemble(&mut self) -> Result<()> {
        let combiner = Arc::clone(&self.windows.machine.combiner);
        loop {
            let room = self
                .batch_size
                .saturating_sub(self.windows.panes.values.len())
                .max(1);
            if let Some(buffer) = &mut self.buffer {
                let Some(ClosingKeys { window, totals }) =
                    buffer.next_ended(self.windows.now.watermark)?
                else {
                    break;
                };
                self.windows.add_all_assembled(window, totals.take(room))?;
                if buffer.should_emit() {
                    // The batch now counts as full, so it is emitted before more buffered elements
                    // are read back from disk.
                    self.batch_size = 0;
                }
            } else if let Some(slices) = &mut self.slices {
                let add =
                    |key, window, total: Cow<'_, _>| self.windows.add_assembled(key, window, total);
                // `thaw_due` loads keys that were evicted to disk and have a window that ended.
                if !slices.take_next_ended(&*combiner, add)? && !slices.thaw_due()? {
                    break;
                }
            } else {
                break;
            }
            if self.is_full() {
                return Ok(());
            }
        }
        if self.windows.now.watermark == Timestamp::MAX
            && let Some(key) = self.seed.take()
        {
            self.windows
                .add_assembled(key, Interval::GLOBAL, Cow::Owned(combiner.empty()))?;
        }
        if let Some(slices) = &mut self.slices {
            slices.state.shrink();
        }
        self.windows
            .window_states
            .advance(self.windows.now.watermark);
        self.phase = Phase::Visiting;
        Ok(())
    }

    /// Does the next piece of work in [`Phase::Reading`]. Returns a flow if it has emitted a batch
    /// and the current call must end.
    fn read_next(&mut self, cx: &mut Context<'_>) -> Result<Option<Flow>> {
        // `is_settled` is whether no upstream firing is partly added, and `run` is the range of
        // elements before the next control message.
        if self.wall_clock && cx.now > self.windows.now.clock && self.windows.is_settled() {
            self.begin_clock_advance(cx.now);
        } else if let Some(partials) = self.partials.take() {
            self.add_partials(partials)?;
            self.spill_if_needed()?;
        } else if !self.input.run().is_empty() {
            let mut input = std::mem::take(&mut self.input);
            self.add_elements(&mut input)?;
            self.input = input;
        } else if self.input.at_control_message() && self.windows.settle() {
            // A control message ends an upstream firing, so the deferred triggers are evaluated
            // first.
            self.phase = Phase::Evaluating;
        } else {
            return Ok(self.read_control_message(cx));
        }
        Ok(None)
    }

    /// Handles the next control message, or the end of the input batch. Returns a flow if it has
    /// emitted a batch and the current call must end.
    fn read_control_message(&mut self, cx: &mut Context<'_>) -> Option<Flow> {
        match self.input.take_control_message() {
            Some(ControlMessage::Watermark(watermark))
                if watermark > self.windows.now.watermark =>
            {
                self.begin_watermark_advance(watermark);
            }
            Some(ControlMessage::Clock(clock)) if !self.wall_clock => {
                self.begin_clock_advance(clock)
            }
            // The next event of a test's scripted input begins. The output so far is emitted first,
            // so that the test can tell which event caused it.
            step @ Some(ControlMessage::Step(number)) => {
                self.too_late.script_step = number as usize;
                self.emit(step, cx);
                return Some(Flow::More);
            }
            Some(message) => self.progress.observe_control_message(message),
            None => {
                self.progress.finish_input();
                self.emit(None, cx);
                return Some(Flow::Ready);
            }
        }
        None
    }

    /// Emits the fired panes and the too-late elements, followed by progress messages. `step` is
    /// the message that begins the next event of a test's scripted input (such as a `TestStream`),
    /// if one has been reached.
    fn emit(&mut self, step: Option<ControlMessage>, cx: &mut Context<'_>) {
        let has_elements =
            !self.windows.panes.values.is_empty() || !self.too_late.output.values.is_empty();
        // If later steps were told that this output is idle (does not hold their watermarks back),
        // they must be told that it is active before its next element.
        if let Some(message) = self.progress.leave_idleness(has_elements) {
            self.windows
                .panes
                .columns
                .control_messages
                .push((0, message));
            self.too_late
                .output
                .columns
                .control_messages
                .push((0, message));
        }
        let clock = (!self.wall_clock).then_some(self.windows.now.clock);
        // The output must not become idle while it has watermark holds or open windows.
        let holds = self.windows.holds() || self.has_open_windows();
        let control_messages =
            self.progress
                .control_messages(self.windows.output_watermark(), clock, holds, cx);
        // `Settled` tells later steps that the firings so far are complete.
        for message in control_messages
            .into_iter()
            .chain([has_elements.then_some(ControlMessage::Settled), step])
            .flatten()
        {
            self.windows.panes.push_control_message(message);
            self.too_late.output.push_control_message(message);
        }
        // A full batch is likely to be followed by another, so the next batch is allocated at that
        // size.
        let next = Batch::of_panes(if self.is_full() {
            self.windows.panes.values.len()
        } else {
            0
        });
        cx.emit(0, std::mem::replace(&mut self.windows.panes, next));
        let too_late = std::mem::take(&mut self.too_late.output);
        if self.policy.is_none() {
            cx.emit(1, too_late);
        }
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> Operator for Grouper<K, V, C> {
    fn push(&mut self, _: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if !batch.is_empty() {
            self.seed = None;
        }
        // A batch has either elements or partial aggregates, and `holds` tests its type.
        if batch.holds::<Partial<K, C::Accumulator>>() {
            // The partial aggregates are set aside, and the batch's control messages become the
            // input.
            let control_messages = AnyBatch::of_control_messages(
                batch
                    .columns
                    .control_messages
                    .drain(..)
                    .map(|(_, message)| message),
            );
            self.partials = Some(batch.typed()?);
            batch = control_messages;
        }
        self.input = batch.typed()?.into();
        if let Some(buffer) = &mut self.buffer {
            buffer.estimate_size(self.input.values.as_slice());
        }
        self.spill_if_needed()?;
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.batch_size = self.tuning.batch_size;
        // A checkpoint will store the next batch as a sample of the panes, so the batch must be
        // small. A restore uses the sample to detect that the user's closures have changed.
        if cx.sampling {
            self.batch_size = self.batch_size.min(sampler::SAMPLE_PANES);
        }
        while !self.is_full() {
            match self.phase {
                Phase::Evaluating => {
                    if !self.windows.evaluate_next()? {
                        self.phase = Phase::Reading;
                    }
                }
                Phase::Assembling => self.assemble()?,
                Phase::Visiting => {
                    if !self.windows.visit_next()? {
                        self.phase = Phase::Reading;
                    }
                }
                Phase::Reading => {
                    if let Some(flow) = self.read_next(cx)? {
                        return Ok(flow);
                    }
                }
            }
        }
        self.emit(None, cx);
        Ok(Flow::More)
    }

    fn deadline(&self) -> Option<Timestamp> {
        if self.wall_clock {
            self.windows.deadline()
        } else {
            None
        }
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        self.windows.report_status(status);
        if let Some(buffer) = &self.buffer {
            buffer.report_status(status);
            status.add_fast_path("buffering");
        }
        if let Some(slices) = &self.slices {
            status.next = least(status.next, slices.state.next_wake());
            status.add_state(slices.state.store.size());
        }
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save(snapshot)
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.load(saved)
    }
}
