//! The operator that calls the user's function with each element of the main input and a *view* of
//! a side input: the `Option`, `Vec` or `HashMap` that holds one window of the side input.
//!
//! Each main element reads one window of the side input. That window is *ready* once the side
//! input's watermark has passed its end. A side input that is a stream in the global window instead
//! waits for its sources to emit all the input that existed when they were opened.
//! [`SideInput`](super::SideInput) has the exact rules. Until the window is ready, the element
//! waits in state, and holds the output watermark back.
//!
//! The side input is broadcast, so every instance of the operator has all of it. Only instance 0
//! writes the side input to checkpoints, and every instance restores from that copy.
//!
//! State is divided among the parallel instances by *key group*, as in Flink. `Entries` is a
//! checkpointed map from a key and window to an *entry*, which has a small `head` value and a
//! sorted `queue`. A `Slot` is the index of an entry. A *control message* is a signal, such as a
//! watermark, that travels between the elements of a batch (bundle). An *idle* input has no
//! elements for now, and later steps do not wait for its watermark.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::views::{DuplicatePolicy, SideView, SideWindows};
use crate::checkpoint::{Encoded, KeyGroups, RecordWriter, RestoredState, Snapshot};
use crate::codec;
use crate::element::{Data, Element};
use crate::error::{BoxError, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor, ElementMetadata};
use crate::model::pane::holds::Holds;
use crate::model::window::{Interval, Strategy, TooLate};
use crate::operators::progress::OutputProgress;
use crate::operators::too_late::too_late_error;
use crate::operators::watermark_merger::WatermarkMerger;
use crate::state::{Entries, Entry, Slot, Store, StoreConfig};
use crate::time::{Timestamp, in_micros};

/// The input number of the main input.
pub(super) const MAIN_INPUT: usize = 0;
/// The input number of the side input.
const SIDE_INPUT: usize = 1;

/// The number that marks the side input's records in a checkpoint. The records with one such number
/// form a *table*.
pub(super) const SIDE_TABLE: u8 = 2;
/// The number of the table that stores the waiting main elements.
const WAITING_TABLE: u8 = 3;

/// The bit set that contains only key group 0, which instance 0 owns at any parallelism.
const KEY_GROUP_ZERO: KeyGroups = KeyGroups(1);

/// The user's function, which maps a main element and a view of the side input to its results.
type MapFunction<T, V, I> = Arc<dyn Fn(T, &V) -> Result<I, BoxError> + Send + Sync>;

/// The main elements that wait for one side window.
///
/// The entry's head is a pair: the last sequence number assigned, and the elements' earliest event
/// time. The entry's queue holds each element with its metadata.
type WaitingElements<T> = Entry<(u64, Option<Timestamp>), (), (), (T, ElementMetadata)>;

/// The state that each instance stores in a checkpoint outside its keyed state, like an item of
/// Flink's operator list state.
#[derive(Serialize, Deserialize)]
struct SavedProgress {
    /// The watermark and the expiry watermark of each input, indexed by input number.
    watermarks: [(Timestamp, Timestamp); 2],
    /// Whether a streaming side input in the global window is ready.
    is_ready: bool,
}

/// The windowing strategy and event-time progress of one input.
struct InputState {
    strategy: Strategy,
    watermark: Timestamp,
    /// The watermark minus the allowed lateness. Windows that end by this time have expired.
    expiry_watermark: Timestamp,
}

impl InputState {
    fn new(strategy: Strategy) -> Self {
        Self {
            strategy,
            watermark: Timestamp::MIN,
            expiry_watermark: Timestamp::MIN,
        }
    }

    /// Advances the watermark and the expiry watermark. Neither moves backwards.
    fn advance(&mut self, watermark: Timestamp) {
        let expiry_watermark = if watermark == Timestamp::MAX {
            Timestamp::MAX
        } else {
            watermark.plus(-in_micros(self.strategy.lateness))
        };
        self.watermark = self.watermark.max(watermark);
        self.expiry_watermark = self.expiry_watermark.max(expiry_watermark);
    }
}

/// The results of one main element that are not in the output batch yet.
struct UnfinishedResults<I> {
    results: I,
    /// The element's event time, window and pane, which the results inherit.
    metadata: ElementMetadata,
}

impl<I: Iterator> UnfinishedResults<I> {
    /// Moves results into `output` until it has `batch_size` elements. Returns false if any may be
    /// left.
    #[inline]
    fn move_to(&mut self, output: &mut Batch<I::Item>, batch_size: usize) -> bool {
        // All elements of a batch must have the same kinds of metadata (time, window and pane).
        if !output.fits(self.metadata) {
            return false;
        }
        let room = batch_size - output.values.len();
        for result in self.results.by_ref().take(room) {
            output.push(result, self.metadata);
        }
        output.values.len() < batch_size
    }
}

/// The operator that maps main elements of type `T`, with a side view `V`, to iterators `I`.
pub(super) struct SideInputOperator<T, V: SideView, I: Iterator> {
    function: MapFunction<T, V, I>,
    main: InputState,
    side: InputState,
    side_windows: SideWindows<V>,
    /// Whether the side input is a stream in the global window. Its watermark never passes that
    /// window, so `global_stream_is_ready` decides when it is ready.
    side_is_global_stream: bool,
    /// Whether the side input's sources have delivered all that they had when they were opened.
    side_has_caught_up: bool,
    global_stream_is_ready: bool,
    side_is_idle: bool,

    /// The waiting main elements, by `state_key` and side window.
    waiting: Entries<u32, WaitingElements<T>>,
    /// An artificial key in a key group that this instance owns. State must have a key, but main
    /// elements have none. Instance 0 uses a key that it owns at any parallelism.
    state_key: u32,
    /// The entries of `waiting`, as pairs of the side window's end and the entry's slot.
    waiting_by_end: BTreeSet<(Timestamp, Slot)>,
    /// The watermark holds, one for each entry of `waiting`.
    holds: Holds,

    /// The merger of the two inputs' control messages.
    merger: WatermarkMerger,
    /// The tracker of the watermark, processing time and idleness that the output has announced.
    progress: OutputProgress,
    /// The latest processing time that the main input has reported.
    processing_time: Option<Timestamp>,
    /// The part of the main input's batch that has not been processed yet.
    input: Cursor<T>,
    unfinished: Option<UnfinishedResults<I>>,
    output: Batch<I::Item>,
    /// A reusable buffer for window assignment.
    assigned_windows: Vec<Interval>,
    instance: OperatorInstance,
}

/// Returns whether the bit set `groups` contains a key group.
fn contains_group(groups: KeyGroups, group: impl Into<usize>) -> bool {
    (groups.0 >> group.into()) & 1 == 1
}

/// Returns the smallest integer key that hashes to one of the given key groups.
fn smallest_key_in(groups: KeyGroups) -> u32 {
    (0..)
        .find(|key| codec::key_group(key).is_ok_and(|group| contains_group(groups, group)))
        .unwrap_or(0)
}

impl<T: Data, V: SideView, I: Iterator<Item: Element>> SideInputOperator<T, V, I> {
    pub(super) fn new(setup: &OperatorSetup<'_>, function: MapFunction<T, V, I>) -> Self {
        let side = &setup.input_infos[SIDE_INPUT];
        let instance = setup.instance.clone();
        let is_first_instance = instance.index == 0;

        // The output's watermark and processing time follow the main input only.
        let mut merger = WatermarkMerger::new(2, None);
        merger.ignore_clock(SIDE_INPUT);
        merger.ignore_watermark(SIDE_INPUT);

        // The policy says what happens to a second value for one window, or for one key of a map.
        // `changes` is true if a side window can change after it is ready.
        let duplicate_policy = if side.has_retractions() {
            DuplicatePolicy::KeepAll
        } else if side.changes() || side.has_several_panes() {
            DuplicatePolicy::KeepLatest
        } else {
            DuplicatePolicy::Fail
        };
        let side_store_config = StoreConfig {
            // `is_durable` means that checkpoints store the state.
            is_durable: instance.attempt.is_durable && is_first_instance,
            ..StoreConfig::of(&instance.attempt, SIDE_TABLE)
        };
        let state_key_groups = if is_first_instance {
            KEY_GROUP_ZERO
        } else {
            KeyGroups::of_instance(instance.index, instance.count)
        };
        Self {
            function,
            main: InputState::new(setup.input_infos[MAIN_INPUT].strategy.clone()),
            side: InputState::new(side.strategy.clone()),
            side_windows: SideWindows::new(
                smallest_key_in(KEY_GROUP_ZERO),
                side_store_config,
                duplicate_policy,
            ),
            side_is_global_stream: !side.bounded && side.strategy.window.is_global(),
            side_has_caught_up: false,
            global_stream_is_ready: false,
            side_is_idle: false,
            waiting: Entries::new(StoreConfig::of(&instance.attempt, WAITING_TABLE)),
            state_key: smallest_key_in(state_key_groups),
            waiting_by_end: BTreeSet::new(),
            holds: Holds::default(),
            merger,
            progress: OutputProgress::new(setup),
            processing_time: None,
            input: Cursor::default(),
            unfinished: None,
            output: Batch::default(),
            assigned_windows: Vec::new(),
            instance,
        }
    }

    /// Applies the too-late policy to an element of `input` whose window has expired: either counts
    /// the element as dropped, or fails. Returns whether the element is dropped.
    ///
    /// If the side input is in the global window, no element of either input is too late.
    fn drop_if_too_late(&self, input: &InputState, metadata: ElementMetadata) -> Result<bool> {
        if self.side.strategy.window.is_global() || metadata.window().end > input.expiry_watermark {
            return Ok(false);
        }
        if input.strategy.too_late != Some(TooLate::Drop) || metadata.is_retraction {
            return Err(too_late_error(metadata.time(), input.watermark));
        }
        self.instance.counters.late.add(1);
        self.instance.counters.dropped.add(1);
        Ok(true)
    }

    /// Returns the time up to which side windows are ready.
    fn ready_until(&self) -> Timestamp {
        if self.global_stream_is_ready {
            Timestamp::MAX
        } else {
            self.side.watermark
        }
    }

    /// Returns whether the side window that ends at `window_end` is ready.
    fn is_ready(&self, window_end: Timestamp) -> bool {
        window_end <= self.ready_until()
    }

    /// Returns the garbage-collection time: no main element will read a side window that ends at or
    /// before this time.
    ///
    /// A window that is not ready is always kept. Even if no element waits for that window here,
    /// elements may wait for it at another instance. After a restore, that instance gets the window
    /// from the copy that instance 0 stored.
    fn garbage_collection_time(&self) -> Timestamp {
        let time = self.ready_until().min(self.main.expiry_watermark);
        match self.waiting_by_end.first() {
            Some((earliest_awaited_end, _)) => time.min(earliest_awaited_end.plus(-1)),
            None => time,
        }
    }

    /// Applies the elements and control messages of a side-input batch.
    fn process_side_batch(&mut self, batch: Batch<V::Item>) -> Result<()> {
        let mut input = Cursor::from(batch);
        loop {
            // `run` gives the indexes of the elements up to the next control message.
            for (row, item) in input.run().zip(&mut input.values) {
                let metadata = input.columns.metadata(row);
                if self.drop_if_too_late(&self.side, metadata)? {
                    continue;
                }
                let window = if self.side.strategy.window.is_global() {
                    Interval::GLOBAL
                } else {
                    metadata.window()
                };
                if window.end > self.garbage_collection_time() {
                    self.side_windows.apply(
                        window,
                        item,
                        metadata.time(),
                        metadata.is_retraction,
                    )?;
                }
            }
            match input.take_control_message() {
                Some(ControlMessage::Watermark(watermark)) => self.side.advance(watermark),
                Some(ControlMessage::Idle(is_idle)) => self.side_is_idle = is_idle,
                Some(ControlMessage::CaughtUp) => self.side_has_caught_up = true,
                Some(_) => {}
                None => break,
            }
        }
        // A single-value side input is not ready until it has a value.
        if self.side_is_global_stream
            && self.side_has_caught_up
            && (V::FORM != "value" || self.side_windows.has_elements(Interval::GLOBAL))
        {
            self.global_stream_is_ready = true;
        }
        Ok(())
    }

    /// Calls the user's function with an element and a side window, and stores the results in
    /// `unfinished`.
    fn call_function(
        &mut self,
        element: T,
        metadata: ElementMetadata,
        side_window: Interval,
    ) -> Result<()> {
        let results = (self.function)(element, self.side_windows.view(side_window))?;
        self.unfinished = Some(UnfinishedResults { results, metadata });
        Ok(())
    }

    /// Maps the main elements up to the next control message with the global window's view, which
    /// must be ready. Stops early if the output batch fills up.
    fn map_with_global_view(&mut self) -> Result<()> {
        let batch_size = self.instance.tuning.batch_size;
        let view = self.side_windows.view(Interval::GLOBAL);
        let run = self.input.run();
        self.output.values.reserve(run.len());
        for (row, element) in run.zip(&mut self.input.values) {
            let mut unfinished = UnfinishedResults {
                results: (self.function)(element, view)?,
                metadata: self.input.columns.metadata(row),
            };
            if !unfinished.move_to(&mut self.output, batch_size) {
                self.unfinished = Some(unfinished);
                break;
            }
        }
        Ok(())
    }

    /// Processes the next main element, or makes it wait if its side window is not ready.
    fn process_main_element(&mut self) -> Result<()> {
        let metadata = self.input.columns.metadata(self.input.row());
        let Some(element) = self.input.values.next() else {
            return Ok(());
        };
        if self.drop_if_too_late(&self.main, metadata)? {
            return Ok(());
        }
        // The element reads the earliest side window that contains the last instant of its own
        // window.
        let main_window = metadata.window();
        self.side
            .strategy
            .window
            .assign_checked(main_window.last(), &mut self.assigned_windows)?;
        let side_window = self
            .assigned_windows
            .first()
            .copied()
            .unwrap_or(main_window);
        if self.is_ready(side_window.end) {
            self.call_function(element, metadata, side_window)
        } else {
            self.add_waiting_element(element, metadata, side_window)
        }
    }

    /// Stores a main element until `side_window` is ready, and holds the output watermark at the
    /// element's event time.
    fn add_waiting_element(
        &mut self,
        element: T,
        metadata: ElementMetadata,
        side_window: Interval,
    ) -> Result<()> {
        // `slot` finds or adds the entry. `change` returns it, and marks it for the next
        // checkpoint.
        let (slot, _) = self.waiting.slot((self.state_key, side_window))?;
        if let Some((_, entry)) = self.waiting.change(slot) {
            let (last_sequence, earliest_time) = &mut entry.head;
            *last_sequence += 1;
            // The queue sorts by three numbers, of which the last is a sequence number. Only the
            // order of arrival matters here, so the first two are zero.
            entry
                .queue
                .insert((0, 0, *last_sequence), (element, metadata));
            let mut hold = earliest_time.unwrap_or(Timestamp::MAX);
            let new_hold = hold.min(metadata.time()).min(Timestamp::END);
            self.holds.replace(&mut hold, new_hold);
            *earliest_time = Some(hold);
        }
        self.waiting_by_end.insert((side_window.end, slot));
        Ok(())
    }

    /// Processes one waiting element whose side window is ready, or removes that window's entry if
    /// no element is left in it. Returns false if there was nothing to do.
    fn release_waiting_element(&mut self) -> Result<bool> {
        let Some(&(window_end, slot)) = self.waiting_by_end.first() else {
            return Ok(false);
        };
        if !self.is_ready(window_end) {
            return Ok(false);
        }
        let Some((&(_, side_window), entry)) = self.waiting.change(slot) else {
            return Ok(false);
        };
        if let Some((_, (element, metadata))) = entry.queue.pop_first() {
            self.call_function(element, metadata, side_window)?;
            return Ok(true);
        }
        let (_, earliest_time) = entry.head;
        // `Timestamp::MAX` stands for no hold, so this releases the entry's hold.
        let mut hold = earliest_time.unwrap_or(Timestamp::MAX);
        self.holds.replace(&mut hold, Timestamp::MAX);
        self.waiting.remove(slot);
        self.waiting_by_end.pop_first();
        Ok(true)
    }

    /// Emits the output batch, followed by any new watermark, processing time or idleness, and then
    /// by `last_message`.
    fn emit(&mut self, last_message: Option<ControlMessage>, cx: &mut Context<'_>) {
        self.side_windows
            .remove_until(self.garbage_collection_time());
        let has_elements = !self.output.values.is_empty();
        // If the output was idle, announce that it is active before the first element.
        if let Some(message) = self.progress.leave_idleness(has_elements) {
            self.output.columns.control_messages.push((0, message));
        }
        let hold = self.holds.earliest();
        let has_hold = hold != Timestamp::MAX;
        let watermark = self.main.watermark.min(hold);
        let messages =
            self.progress
                .control_messages(watermark, self.processing_time, has_hold, cx);
        for message in messages.into_iter().flatten().chain(last_message) {
            self.output.push_control_message(message);
        }
        cx.emit(0, std::mem::take(&mut self.output));
    }

    /// Emits the remaining output once the input batch is fully processed. Also tells the user if
    /// elements are waiting for a side input that may not become ready soon.
    fn finish_batch(&mut self, cx: &mut Context<'_>) {
        let is_blocked = !self.waiting_by_end.is_empty()
            && (self.side.strategy.window.is_global() || self.side_is_idle);
        let reason = "elements wait for its side input, which is idle or has not been loaded";
        self.progress.explain_wait(is_blocked.then_some(reason), cx);
        // The output may now pass on the input's `CaughtUp` message, if there was one.
        self.progress.finish_input();
        // `Settled` tells later steps that each retraction has been followed by its replacement.
        self.emit(Some(ControlMessage::Settled), cx);
    }

    /// Rebuilds `waiting_by_end` and the watermark holds from the restored waiting elements.
    fn index_restored_elements(&mut self) {
        for slot in self.waiting.slots() {
            let Some(((_, side_window), entry)) = self.waiting.get(slot) else {
                continue;
            };
            let (_, earliest_time) = entry.head;
            if self.is_ready(side_window.end) {
                // These elements stopped waiting and were processed before the checkpoint. Their
                // records can survive in older checkpoint files that are kept for the side input.
                self.waiting.remove(slot);
            } else {
                self.waiting_by_end.insert((side_window.end, slot));
                // `Timestamp::MAX` stands for no hold, so replacing it adds the entry's hold.
                let mut no_hold = Timestamp::MAX;
                self.holds
                    .replace(&mut no_hold, earliest_time.unwrap_or(Timestamp::MAX));
            }
        }
    }
}

impl<T: Data, V: SideView, I: Iterator<Item: Element> + Send> Operator
    for SideInputOperator<T, V, I>
{
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if input == SIDE_INPUT {
            // The side input's elements are consumed here. Only its control messages continue.
            let messages = batch
                .columns
                .control_messages
                .iter()
                .map(|&(_, message)| message);
            let messages_only = AnyBatch::of_control_messages(messages);
            self.process_side_batch(batch.typed()?)?;
            batch = messages_only;
        }
        self.merger.merge_input(input, &mut batch, cx.now);
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        // Bound the work per call, even if the elements produce no output.
        let max_iterations = self.instance.tuning.batch_size.max(256) * 4;
        for _ in 0..max_iterations {
            if let Some(unfinished) = &mut self.unfinished {
                if !unfinished.move_to(&mut self.output, self.instance.tuning.batch_size) {
                    break;
                }
                self.unfinished = None;
                continue;
            }
            if self.release_waiting_element()? {
                continue;
            }
            let next_is_element = !self.input.run().is_empty();
            if next_is_element {
                if self.side.strategy.window.is_global() && self.is_ready(Interval::GLOBAL.end) {
                    self.map_with_global_view()?;
                } else {
                    self.process_main_element()?;
                }
                continue;
            }
            match self.input.take_control_message() {
                Some(ControlMessage::Watermark(watermark)) => self.main.advance(watermark),
                Some(ControlMessage::Clock(time)) => self.processing_time = Some(time),
                // A test script starts its next step. Emit the output of the previous step first.
                Some(script_step @ ControlMessage::Step(_)) => {
                    self.emit(Some(script_step), cx);
                    return Ok(Flow::More);
                }
                Some(message) => self.progress.observe_control_message(message),
                None => {
                    self.finish_batch(cx);
                    return Ok(Flow::Ready);
                }
            }
        }
        // `Flow::More` asks the runner to pass on the output and call `resume` again.
        self.emit(None, cx);
        Ok(Flow::More)
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        status.input_watermark = Some(self.main.watermark);
        status.watermark = Some(self.progress.watermark());
        status.add_hold(
            self.holds.earliest(),
            "an element that waits for the side input",
        );
        status.add_state(self.waiting.size());
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let checkpoint = snapshot.barrier.id;
        let tuning = self.instance.tuning;
        // Checkpoints are incremental. Each `save` returns the oldest checkpoint whose records are
        // still needed. With `tuning.checked`, which the `direct` runner sets, the writer verifies
        // every record instead of a sample.
        let writer = RecordWriter::new(&mut snapshot.records, SIDE_TABLE, tuning.checked);
        let side_needs_since = self
            .side_windows
            .save(checkpoint, tuning.batch_size, writer)?;
        let writer = RecordWriter::new(&mut snapshot.records, WAITING_TABLE, tuning.checked);
        let waiting_needs_since = self.waiting.save(checkpoint, tuning.batch_size, writer)?;
        snapshot.needs_since = side_needs_since.min(waiting_needs_since);
        snapshot.watermark = Some(self.main.watermark);
        snapshot.keep(&SavedProgress {
            watermarks: [&self.main, &self.side]
                .map(|input| (input.watermark, input.expiry_watermark)),
            is_ready: self.global_stream_is_ready,
        })
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        // Read this instance's key groups, and also key group 0, which holds the side input.
        let groups = KeyGroups(saved.groups.0 | KEY_GROUP_ZERO.0);
        // `replay` calls the closure with each stored record of those key groups, oldest first.
        (saved.replay)(groups, &mut |record| {
            if record.table == usize::from(SIDE_TABLE) {
                self.side_windows.load(record)
            } else if contains_group(saved.groups, record.group) {
                self.waiting.load_entry(record)
            } else {
                Ok(())
            }
        })?;
        for progress in Encoded::decode_all::<SavedProgress>(saved.items)? {
            let inputs = [&mut self.main, &mut self.side];
            for (input, (watermark, expiry_watermark)) in
                inputs.into_iter().zip(progress.watermarks)
            {
                input.watermark = watermark;
                input.expiry_watermark = expiry_watermark;
            }
            self.global_stream_is_ready |= progress.is_ready;
        }
        self.index_restored_elements();
        self.side_windows.finish_restore()?;
        // `finish_restore` passes each restored entry to the last closure, so that timers and holds
        // can be set. The holds are already rebuilt, so that closure does nothing.
        Store::finish_restore(&mut self.waiting, |waiting| waiting, |_, _| Ok(()))
    }
}
