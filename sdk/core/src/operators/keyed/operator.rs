//! The keyed operator, which runs a function with state and timers for each key (a *keyed
//! function*). It processes elements and control messages, such as watermarks, in order, and does a
//! limited amount of work in each call.
//!
//! Output 0 carries the results, and output 1 carries the too-late elements, which arrived after
//! the allowed lateness. Progress messages (the output watermark, processing time and idleness) are
//! emitted at the end of each batch.
//!
//! An *entry* is the state of one key and window, and a *slot* is an entry's index in the state
//! table. To *visit* an entry is to handle its queued element, timer or expiry that is due.
//!
//! To *close* an entry is to fire its remaining timers and expire its state. A *lookup table* is a
//! second input that must be loaded before the first input is processed. The *reorder buffer* is an
//! optimisation that holds the elements of all keys until the watermark passes them. `clock` means
//! processing time. A call that returns `Flow::More` is resumed once its output has been passed on.

use std::collections::VecDeque;
use std::sync::Arc;

use super::call::{Invocation, TimeDomain};
use super::reorder::{ReorderBuffer, WindowedElement};
use super::schedule::{EntryHead, Schedule};
use super::{KeyedFn, KeyedSpec, Order};
use crate::checkpoint::{RestoredState, Snapshot};
use crate::error::Result;
use crate::graph::operator::{Context, Counters, Flow, Operator, Tuning};
use crate::graph::status::OperatorStatus;
use crate::graph::{CollectionInfo, OperatorSetup};
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor};
use crate::model::window::{Interval, TooLate, WindowFn};
use crate::operators::progress::OutputProgress;
use crate::operators::too_late::TooLateHandler;
use crate::operators::watermark_merger::WatermarkMerger;
use crate::state::{Entries, Entry, Lookup, Slot, StoreConfig};
use crate::time::{Timestamp, in_micros, least};

/// The number, in checkpoints, of the state table that holds the entries.
pub(super) const ENTRIES_TABLE: u8 = 2;

/// The state of one key and window for the keyed function `L`.
pub(super) type EntryOf<L> = Entry<
    EntryHead<<L as KeyedFn>::State>,
    <L as KeyedFn>::RowKey,
    <L as KeyedFn>::Row,
    <L as KeyedFn>::Input,
>;
/// An input element of the keyed function `L`.
pub(super) type KeyedElement<L> = (<L as KeyedFn>::Key, <L as KeyedFn>::Input);

/// The origin of processing time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClockKind {
    /// Processing time is the wall clock.
    Wall,
    /// The source supplies processing time, which arrives in control messages.
    Recorded,
    /// The input is bounded. Processing time is the wall clock, but processing-time timers fire
    /// only at the end of the input.
    Bounded,
}

/// A call that stopped because the output batch had reached the batch size, and must be resumed.
pub(super) struct UnfinishedCall<R> {
    pub(super) slot: Slot,
    pub(super) invocation: Invocation,
    /// The position at which the call stopped.
    pub(super) rest: R,
    /// Whether the entry's state is removed when the call completes.
    pub(super) expires: bool,
}

/// The operator that runs one keyed function. Its calls to the function are in `dispatch`.
pub(super) struct KeyedOperator<L: KeyedFn> {
    pub(super) keyed_fn: Arc<L>,
    /// The step's fixed properties, such as the order in which its function gets elements.
    pub(super) spec: KeyedSpec,
    pub(super) entries: Entries<L::Key, EntryOf<L>>,
    /// The time of each entry's next visit, and the entries' watermark holds.
    pub(super) schedule: Schedule,
    pub(super) unfinished: Option<UnfinishedCall<L::Continuation>>,
    /// The elements that wait for the watermark, if the step uses a reorder buffer.
    pub(super) reorder_buffer: Option<ReorderBuffer<L::Key, L::Input>>,
    /// The next elements for the keyed function: those that the reorder buffer has released, or
    /// without that buffer, those that have been read from the input.
    pub(super) upcoming: VecDeque<WindowedElement<L::Key, L::Input>>,
    /// The results of looking up the keys of `upcoming`, in reverse order.
    pub(super) lookups: Vec<Lookup>,
    /// Whether the input has ended, and `closing` has yet to be filled.
    pub(super) must_close_entries: bool,
    /// At the end of the input, the entries that are left to close, in reverse order.
    pub(super) closing: Vec<Slot>,

    /// The input watermark.
    pub(super) watermark: Timestamp,
    /// The watermark minus the allowed lateness. It never decreases, even if a restore raises the
    /// allowed lateness.
    pub(super) horizon: Timestamp,
    /// The allowed lateness in microseconds.
    pub(super) lateness: i64,
    /// The event time up to which all due work has been done.
    pub(super) done_until: Timestamp,
    /// The greatest event time of the whole input.
    pub(super) greatest_time: Timestamp,
    /// Whether the input has ended, and the timers up to `greatest_time` are firing before the
    /// entries are closed.
    pub(super) is_firing_last_timers: bool,
    /// The processing time.
    pub(super) clock: Timestamp,
    pub(super) clock_kind: ClockKind,
    /// Whether the lookup table on input 1 (the second input) has been loaded. Always true for a
    /// step that does not wait for a table.
    pub(super) is_loaded: bool,
    /// Whether the current input batch completes the loading of the table.
    is_loading_done: bool,
    /// The merger of the inputs' watermarks.
    merger: WatermarkMerger,
    /// The progress messages that have been emitted, and those that are still to be passed on.
    pub(super) progress: OutputProgress,

    /// The unread rest of the current input batch.
    pub(super) input: Cursor<KeyedElement<L>>,
    /// The number of the input that the current batch came from.
    pub(super) input_number: usize,
    /// The window function, or `None` if there is only the global window.
    pub(super) window_fn: Option<Arc<dyn WindowFn>>,
    /// Scratch space for the windows of one element.
    pub(super) assigned: Vec<Interval>,
    /// What happens to a too-late element (it is dropped, or fails the job), by input number.
    /// `None` sends too-late elements to output 1.
    pub(super) policies: [Option<TooLate>; 2],
    pub(super) output: Batch<L::Output>,
    pub(super) too_late: TooLateHandler<KeyedElement<L>>,
    /// The runner's settings, such as the batch size.
    pub(super) tuning: Tuning,
    pub(super) counters: Arc<Counters>,
    /// Whether this step adds late elements to its counter, by input number. It does not count the
    /// late panes of an upstream grouping, which has already counted the elements that caused them.
    pub(super) counts_late: [bool; 2],
}

impl<L: KeyedFn> KeyedOperator<L> {
    pub(super) fn new(
        setup: &OperatorSetup<'_>,
        keyed_fn: Arc<L>,
        spec: KeyedSpec,
        keeps_too_late: [bool; 2],
    ) -> Self {
        // `input` has the properties of all the step's inputs combined, and `input_infos` has those
        // of each input.
        let input = setup.input;
        let strategy = &input.strategy;
        let mut merger = WatermarkMerger::new(setup.input_infos.len(), input.idle_after);
        // Processing time comes from the first input only.
        if setup.input_infos.len() > 1 {
            merger.ignore_clock(1);
        }
        // A step with a lookup table does not wait for that table's watermark.
        if spec.waits_for_lookup_side {
            merger.ignore_watermark(1);
        }
        let clock_kind = if input.bounded {
            ClockKind::Bounded
        } else if input.wall_clock {
            ClockKind::Wall
        } else {
            ClockKind::Recorded
        };
        Self {
            keyed_fn,
            spec,
            entries: Entries::new(StoreConfig::of(&setup.instance.attempt, ENTRIES_TABLE)),
            schedule: Schedule::default(),
            unfinished: None,
            // `checked` is set by the `direct` runner, which is for tests and uses no optimisation.
            reorder_buffer: (spec.order == Order::EventTime && !setup.instance.tuning.checked)
                .then(|| ReorderBuffer::new(&setup.instance.attempt.budget)),
            upcoming: VecDeque::new(),
            lookups: Vec::new(),
            must_close_entries: false,
            closing: Vec::new(),
            watermark: Timestamp::MIN,
            horizon: Timestamp::MIN,
            lateness: in_micros(strategy.lateness),
            done_until: Timestamp::MIN,
            greatest_time: Timestamp::MIN,
            is_firing_last_timers: false,
            clock: Timestamp::MIN,
            clock_kind,
            is_loaded: !spec.waits_for_lookup_side,
            is_loading_done: false,
            merger,
            progress: OutputProgress::new(setup),
            input: Cursor::default(),
            input_number: 0,
            window_fn: (!spec.ignores_windows && !strategy.window.is_global())
                .then(|| Arc::clone(&strategy.window)),
            assigned: Vec::new(),
            policies: [0, 1].map(|side| {
                let policy = setup
                    .input_infos
                    .get(side)
                    .and_then(|info| info.strategy.too_late)
                    .or(strategy.too_late);
                (!keeps_too_late[side]).then_some(policy.unwrap_or(TooLate::Fail))
            }),
            output: Batch::default(),
            too_late: TooLateHandler::for_keyed_step(&setup.instance),
            tuning: setup.instance.tuning,
            counters: Arc::clone(&setup.instance.counters),
            counts_late: [0, 1].map(|side| {
                setup
                    .input_infos
                    .get(side)
                    .is_some_and(CollectionInfo::has_late_elements)
            }),
        }
    }

    /// Raises the watermark and the horizon. At the end of the input, starts to close all entries.
    pub(super) fn advance(&mut self, watermark: Timestamp) -> Result<()> {
        let lateness = if watermark == Timestamp::MAX {
            0
        } else {
            self.lateness
        };
        self.watermark = self.watermark.max(watermark);
        self.horizon = self.horizon.max(watermark.plus(-lateness));
        if self.watermark == Timestamp::MAX {
            // A lookup table's entries are never closed.
            self.must_close_entries = !self.spec.waits_for_lookup_side;
            // After the input has ended, a timer of user code may set another timer only while its
            // key has elements left to process. The elements of the reorder buffer therefore move
            // to their own entries, so that each entry shows whether it has any left.
            if self.spec.has_user_timers {
                self.empty_reorder_buffer()?;
            }
        }
        Ok(())
    }

    /// Handles a watermark from the input. At the end of the input, time first advances only to the
    /// greatest event time, as a stream's watermark would have. Timers that set other timers then
    /// give the same results for a bounded input as for an unbounded one.
    fn take_watermark(&mut self, watermark: Timestamp) -> Result<()> {
        if watermark == Timestamp::MAX
            && self.spec.has_user_timers
            && self.greatest_time > self.horizon
        {
            self.watermark = self.watermark.max(self.greatest_time);
            self.horizon = self.greatest_time;
            self.is_firing_last_timers = true;
            return Ok(());
        }
        self.advance(watermark)
    }

    /// Returns a time that is no later than any entry's next visit in `domain`, including the
    /// visits of entries that have been evicted to disk. Returns `None` if no entry needs a visit.
    fn next_visit(&self, domain: TimeDomain) -> Option<Timestamp> {
        let in_memory = self.schedule.visits[domain as usize].lower_bound();
        least(in_memory, self.entries.next_cold(domain as usize))
    }

    /// Returns the earliest event time at which an entry or a buffered element is due.
    fn next_event_time_work(&self) -> Option<Timestamp> {
        let domain = TimeDomain::Event as usize;
        let times = [
            self.schedule.visits[domain].earliest_time(),
            self.entries.next_cold(domain),
            self.reorder_buffer
                .as_ref()
                .and_then(ReorderBuffer::earliest),
        ];
        times.into_iter().flatten().min()
    }

    /// Emits the results and the too-late elements, followed by progress messages. `step` is the
    /// message that begins the next event of a test's scripted input (such as a `TestStream`), if
    /// one has been reached.
    fn emit(&mut self, step: Option<ControlMessage>, cx: &mut Context<'_>) {
        let held = self.schedule.holds.earliest();
        let has_elements =
            !self.output.values.is_empty() || !self.too_late.output.values.is_empty();
        // If later steps were told that this output is idle (does not hold their watermarks back),
        // they must be told that it is active before its next element.
        if let Some(message) = self.progress.leave_idleness(has_elements) {
            self.output.columns.control_messages.push((0, message));
            self.too_late
                .output
                .columns
                .control_messages
                .push((0, message));
        }
        let clock = (self.clock_kind == ClockKind::Recorded).then_some(self.clock);
        let is_reordering = self
            .reorder_buffer
            .as_ref()
            .is_some_and(|buffer| buffer.next_due().is_some());
        // The output must not become idle while anything here waits for a later watermark.
        let holds = held != Timestamp::MAX
            || is_reordering
            || !self.upcoming.is_empty()
            || self.next_visit(TimeDomain::Event).is_some();
        // Below, `Settled` tells later steps that each retraction (an element that cancels an
        // earlier one) has been followed by its replacement.
        let control_messages =
            self.progress
                .control_messages(self.done_until.min(held), clock, holds, cx);
        for message in control_messages
            .into_iter()
            .chain([has_elements.then_some(ControlMessage::Settled), step])
            .flatten()
        {
            self.output.push_control_message(message);
            self.too_late.output.push_control_message(message);
        }
        // The next batch is likely to be about as large as this one.
        let mut next = Batch::default();
        if has_elements {
            next.values.reserve(self.output.values.len());
            next.columns.times.reserve(self.output.values.len());
        }
        cx.emit(0, std::mem::replace(&mut self.output, next));
        let too_late = std::mem::take(&mut self.too_late.output);
        if self.policies.contains(&None) {
            cx.emit(1, too_late);
        }
    }
}

impl<L: KeyedFn> Operator for KeyedOperator<L> {
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        // The table is loaded when its sources have ended or emitted all their initial input.
        let is_loaded = |&(_, message): &(usize, ControlMessage)| {
            matches!(
                message,
                ControlMessage::CaughtUp | ControlMessage::Watermark(Timestamp::MAX)
            )
        };
        self.is_loading_done =
            !self.is_loaded && input == 1 && batch.columns.control_messages.iter().any(is_loaded);
        self.merger.merge_input(input, &mut batch, cx.now);
        self.input = batch.typed()?.into();
        self.input_number = input;
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        if self.clock_kind != ClockKind::Recorded {
            self.clock = self.clock.max(cx.now);
        }
        self.discard_stale_visits();
        // A visit may emit nothing, so the number of iterations is limited as well as the output.
        for _ in 0..self.tuning.batch_size.max(256) * 4 {
            if self.output.values.len() + self.too_late.output.values.len()
                >= self.tuning.batch_size
            {
                break;
            }
            if self.do_next_due_work()? {
                continue;
            }
            if !self.upcoming.is_empty() {
                self.process_next_element()?;
                continue;
            }
            // `run` is the range of elements before the next control message.
            if !self.input.run().is_empty() {
                self.read_elements()?;
                continue;
            }
            match self
                .input
                .take_control_message()
                .or_else(|| self.merger.tick(cx.now))
            {
                Some(ControlMessage::Watermark(watermark)) => self.take_watermark(watermark)?,
                Some(message @ ControlMessage::GreatestTime(time)) => {
                    // A time more than a year ahead of the wall clock is ignored.
                    if time < crate::model::batch::greatest_time_limit(cx.now) {
                        self.greatest_time = self.greatest_time.max(time);
                    }
                    self.progress.observe_control_message(message);
                }
                Some(ControlMessage::Clock(clock)) if self.clock_kind == ClockKind::Recorded => {
                    self.clock = self.clock.max(clock)
                }
                // The next event of a test's scripted input begins. The output so far is emitted
                // first, so that the test can tell which event caused it.
                step @ Some(ControlMessage::Step(number)) => {
                    self.too_late.script_step = number as usize;
                    self.emit(step, cx);
                    return Ok(Flow::More);
                }
                Some(message) => self.progress.observe_control_message(message),
                None if self.is_loading_done => {
                    self.is_loading_done = false;
                    self.is_loaded = true;
                }
                None => {
                    // The input batch is done. If elements have long been waiting for the lookup
                    // table, `explain_wait` tells the user.
                    let waits = !self.is_loaded && self.schedule.holds.earliest() != Timestamp::MAX;
                    let reason = "elements wait for its table, whose sources have neither ended nor caught up";
                    self.progress.explain_wait(waits.then_some(reason), cx);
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
        let timer = if self.clock_kind == ClockKind::Wall {
            self.next_visit(TimeDomain::Clock)
        } else {
            None
        };
        least(timer, self.merger.deadline())
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        status.input_watermark = Some(self.watermark);
        status.watermark = Some(self.progress.watermark());
        let timer_delay = if self.spec.order == Order::Arrival {
            0
        } else {
            self.lateness
        };
        let held = self.schedule.holds.earliest();
        if self.is_loaded {
            // `next` is the input watermark at which the next work is due.
            status.next = self
                .next_event_time_work()
                .map(|time| time.plus(timer_delay));
            status.add_hold(held, "a timer");
        } else {
            status.next = None;
            status.add_hold(held, "an element that waits for the table to load");
        }
        status.add_state(self.entries.size());
        if let Some(buffer) = &self.reorder_buffer {
            status.add_state((0, buffer.bytes()));
            status.add_fast_path("reordering");
        }
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save(snapshot)
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.load(saved)
    }
}
