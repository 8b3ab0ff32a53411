//! The operator behind `map_async`, which keeps several calls in flight while it accepts more
//! input.
//!
//! A *call* is the work for one element, and consists of one or more *tries*. Calls and control
//! messages (such as watermarks) wait in one queue, in input order. A control message is emitted
//! only after everything before it in the queue has been emitted.
//!
//! A *dead letter* is an element for which every try has failed. The job is *stalled* while it does
//! not resume this operator, for example under backpressure.
//!
//! When a try finishes, its future wakes the *stage*, the task that runs this operator and the
//! steps chained to it. The stage asks for the operator's `deadline`, which is the time at which to
//! resume the operator and not a timeout. After a wake-up that time is in the past, so the stage
//! calls `resume`.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::{AbortHandle, Abortable, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt};

use super::{Calls, DeadLetter};
use crate::checkpoint::Barrier;
use crate::element::Element;
use crate::error::{BoxError, Error, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator};
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor, ElementMetadata};
use crate::time::Timestamp;

/// The user's function, which starts one try for an element.
pub(super) type AsyncFunction<T, U> =
    Arc<dyn Fn(T) -> BoxFuture<'static, Result<U, BoxError>> + Send + Sync>;

/// The queue's capacity, as a multiple of the number of concurrent calls that are allowed. The
/// extra room lets results and control messages wait behind a slow call.
const QUEUE_ENTRIES_PER_CALL: usize = 16;

/// The interval at which the operator asks to be resumed while calls are in flight. A gap of more
/// than twice this interval means that the job was stalled and no future was polled, so the part of
/// the gap beyond twice the interval does not count towards timeouts.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// An entry of the operator's queue.
enum QueueEntry<T, U> {
    ControlMessage(ControlMessage),
    /// A call that has no final result yet.
    Pending(PendingCall<T>),
    /// A finished call whose result waits for the entries before it.
    Finished {
        result: Result<U, DeadLetter<T>>,
        metadata: ElementMetadata,
    },
    /// A placeholder for a call whose result was already emitted, in unordered mode.
    Vacant,
}

/// A call that is running a try, or waiting to start its next try.
struct PendingCall<T> {
    element: T,
    /// The element's event time, window and pane, which the result inherits.
    metadata: ElementMetadata,
    /// The number of tries started so far.
    tries: u32,
    /// The time at which the running try times out or, if no try is running, the time at which the
    /// next try starts.
    due: Timestamp,
    /// The handle that cancels the running try, if there is one.
    running_try: Option<AbortHandle>,
}

/// The output of one try's future.
struct FinishedTry<U> {
    /// The sequence number of the call's queue entry.
    sequence: usize,
    outcome: Result<U, BoxError>,
}

/// The timer of one pending call. Timers sort by due time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CallTimer {
    due: Timestamp,
    /// The sequence number of the call's queue entry.
    sequence: usize,
}

/// The waker for the tries' futures. It records the wake-up and passes it on to the stage.
#[derive(Default)]
struct WakeSignal {
    was_woken: AtomicBool,
    stage_waker: AtomicWaker,
}

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        self.was_woken.store(true, SeqCst);
        self.stage_waker.wake();
    }
}

/// The operator that maps elements through an async function.
pub(super) struct AsyncMapOperator<T, U> {
    function: AsyncFunction<T, U>,
    settings: Calls,
    /// The part of the input batch that has not entered the queue yet.
    input: Cursor<T>,
    queue: VecDeque<QueueEntry<T, U>>,
    /// The sequence number of the queue's first entry. Entries are numbered consecutively.
    first_sequence: usize,
    /// The timers, exactly one per pending call. Their due times are compared with
    /// [`now`](Self::now), which leaves out the time spent stalled.
    timers: BTreeSet<CallTimer>,
    running_tries: FuturesUnordered<Abortable<BoxFuture<'static, FinishedTry<U>>>>,
    wake_signal: Arc<WakeSignal>,
    /// The wall-clock time at which the operator was last resumed, or `MAX` before the first time.
    last_resumed: Timestamp,
    /// The total time for which the job was stalled while calls were pending.
    stalled_micros: i64,
    input_has_ended: bool,
    /// The results that have not been emitted yet.
    results: Batch<U>,
    /// The dead letters that have not been emitted yet, or `None` if a failed call fails the job.
    dead_letters: Option<Batch<DeadLetter<T>>>,
    batch_size: usize,
}

impl<T: Element + Clone, U: Element> AsyncMapOperator<T, U> {
    pub(super) fn new(
        function: AsyncFunction<T, U>,
        settings: Calls,
        setup: &OperatorSetup<'_>,
    ) -> Self {
        let has_dead_letter_output = setup.outputs > 1;
        Self {
            function,
            settings,
            input: Cursor::default(),
            queue: VecDeque::new(),
            first_sequence: 0,
            timers: BTreeSet::new(),
            running_tries: FuturesUnordered::new(),
            wake_signal: Arc::default(),
            last_resumed: Timestamp::MAX,
            stalled_micros: 0,
            input_has_ended: false,
            results: Batch::default(),
            dead_letters: has_dead_letter_output.then(Batch::default),
            batch_size: setup.instance.tuning.batch_size,
        }
    }

    /// Returns the time that the timers use: the wall clock minus the time spent stalled.
    fn now(&self) -> Timestamp {
        self.last_resumed.plus(-self.stalled_micros)
    }

    /// Returns the queue entry with the given sequence number.
    fn entry(&mut self, sequence: usize) -> &mut QueueEntry<T, U> {
        &mut self.queue[sequence - self.first_sequence]
    }

    /// Moves input into the queue while there is room. Returns whether anything was moved.
    fn enqueue_input(&mut self) -> bool {
        let now = self.now();
        let length_before = self.queue.len();
        while self.queue.len() < self.settings.concurrency * QUEUE_ENTRIES_PER_CALL {
            if let Some(message) = self.input.take_control_message() {
                // The maximum watermark signals the end of the input.
                if message == ControlMessage::Watermark(Timestamp::MAX) {
                    self.input_has_ended = true;
                }
                self.queue.push_back(QueueEntry::ControlMessage(message));
                continue;
            }
            // There is one timer for each pending call.
            if self.timers.len() >= self.settings.concurrency {
                break;
            }
            let metadata = self.input.columns.metadata(self.input.row());
            let Some(element) = self.input.values.next() else {
                break;
            };
            // The timer is due immediately, and starts the first try when it fires.
            let sequence = self.first_sequence + self.queue.len();
            self.timers.insert(CallTimer { due: now, sequence });
            self.queue.push_back(QueueEntry::Pending(PendingCall {
                element,
                metadata,
                tries: 0,
                due: now,
                running_try: None,
            }));
        }
        self.queue.len() > length_before
    }

    /// Takes a pending call out of its queue entry, and cancels its timer and its running try.
    fn take_call(&mut self, sequence: usize) -> Option<PendingCall<T>> {
        let entry = std::mem::replace(self.entry(sequence), QueueEntry::Vacant);
        let QueueEntry::Pending(mut call) = entry else {
            return None;
        };
        self.timers.remove(&CallTimer {
            due: call.due,
            sequence,
        });
        if let Some(running_try) = call.running_try.take() {
            running_try.abort();
        }
        Some(call)
    }

    /// Puts a call back in its queue entry, with a timer that fires after `delay`.
    fn schedule_call(&mut self, sequence: usize, mut call: PendingCall<T>, delay: Duration) {
        call.due = self.now() + delay;
        self.timers.insert(CallTimer {
            due: call.due,
            sequence,
        });
        *self.entry(sequence) = QueueEntry::Pending(call);
    }

    /// Starts the next try of a call.
    fn start_try(&mut self, sequence: usize) {
        let Some(mut call) = self.take_call(sequence) else {
            return;
        };
        let future = (self.function)(call.element.clone())
            .map(move |outcome| FinishedTry { sequence, outcome });
        let (future, abort_handle) = abortable(future.boxed());
        self.running_tries.push(future);
        call.running_try = Some(abort_handle);
        call.tries += 1;
        self.schedule_call(sequence, call, self.settings.timeout);
    }

    /// Handles the outcome of a call's running try: finishes the call, or schedules a retry.
    fn finish_try(
        &mut self,
        sequence: usize,
        outcome: Result<U, BoxError>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        let Some(call) = self.take_call(sequence) else {
            return Ok(());
        };
        let metadata = call.metadata;
        let result = match outcome {
            Ok(value) => Ok(value),
            Err(_) if call.tries <= self.settings.retries => {
                let factor = 2_u32.saturating_pow(call.tries.saturating_sub(1));
                let back_off = self.settings.back_off.saturating_mul(factor);
                self.schedule_call(sequence, call, back_off);
                return Ok(());
            }
            Err(error) if self.dead_letters.is_none() => {
                let help = "raise `timeout` or `retries`, or keep such elements with \
                            `map_async_with_dead_letters`";
                return Err(Error::from(error)
                    .context(format_args!("a call failed at try {}", call.tries))
                    .help(help));
            }
            Err(error) => Err(DeadLetter {
                element: call.element,
                cause: error.to_string(),
                tries: call.tries,
            }),
        };
        if self.settings.is_ordered {
            *self.entry(sequence) = QueueEntry::Finished { result, metadata };
        } else {
            self.buffer_result(result, metadata, cx);
        }
        Ok(())
    }

    /// Appends a call's result to the batch of results or of dead letters.
    fn buffer_result(
        &mut self,
        result: Result<U, DeadLetter<T>>,
        metadata: ElementMetadata,
        cx: &mut Context<'_>,
    ) {
        // All elements of a batch must have the same kinds of metadata (time, window and pane).
        let fits = self.results.fits(metadata)
            && self
                .dead_letters
                .as_ref()
                .is_none_or(|letters| letters.fits(metadata));
        if !fits {
            self.emit_batches(cx);
        }
        match result {
            Ok(value) => self.results.push(value, metadata),
            Err(letter) => {
                if let Some(letters) = &mut self.dead_letters {
                    letters.push(letter, metadata);
                }
            }
        }
    }

    /// Emits the buffered results on output 0, and the buffered dead letters on output 1.
    fn emit_batches(&mut self, cx: &mut Context<'_>) {
        cx.emit(0, std::mem::take(&mut self.results));
        if let Some(letters) = &mut self.dead_letters {
            cx.emit(1, std::mem::take(letters));
        }
    }

    /// Handles the tries that have finished. Returns whether there were any.
    fn poll_tries(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let waker = Waker::from(Arc::clone(&self.wake_signal));
        let mut task_cx = task::Context::from_waker(&waker);
        let mut made_progress = false;
        while let Poll::Ready(Some(finished)) = self.running_tries.poll_next_unpin(&mut task_cx) {
            // An `Err` is a try that was cancelled when it timed out, and is already handled.
            if let Ok(FinishedTry { sequence, outcome }) = finished {
                self.finish_try(sequence, outcome, cx)?;
            }
            made_progress = true;
        }
        Ok(made_progress)
    }

    /// Fires the timers that are due. Each timer either times out a running try or starts a new
    /// try. Returns whether any timer fired.
    fn fire_timers(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let mut made_progress = false;
        while let Some(&CallTimer { due, sequence }) = self.timers.first()
            && due <= self.now()
        {
            let entry = self.entry(sequence);
            let is_running =
                matches!(entry, QueueEntry::Pending(call) if call.running_try.is_some());
            if is_running {
                let timeout = humantime::format_duration(self.settings.timeout);
                let error = format!("it took longer than {timeout}");
                self.finish_try(sequence, Err(error.into()), cx)?;
            } else {
                self.start_try(sequence);
            }
            made_progress = true;
        }
        Ok(made_progress)
    }

    /// Moves the entries before the first pending call from the queue to the output batches.
    /// Returns whether there were any.
    fn dequeue_finished(&mut self, cx: &mut Context<'_>) -> bool {
        let mut made_progress = false;
        while !matches!(self.queue.front(), None | Some(QueueEntry::Pending(_))) {
            match self.queue.pop_front() {
                Some(QueueEntry::Finished { result, metadata }) => {
                    self.buffer_result(result, metadata, cx);
                }
                Some(QueueEntry::ControlMessage(message)) => {
                    self.results.push_control_message(message);
                    if let Some(letters) = &mut self.dead_letters {
                        letters.push_control_message(message);
                    }
                }
                _ => {}
            }
            self.first_sequence += 1;
            made_progress = true;
        }
        made_progress
    }

    /// Makes one pass over the work that needs no waiting. Returns whether there was any.
    fn make_progress(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let enqueued = self.enqueue_input();
        // Poll before firing timers: a finished try's timeout may be due only because the job was
        // stalled.
        let polled = self.poll_tries(cx)?;
        let fired = self.fire_timers(cx)?;
        let dequeued = self.dequeue_finished(cx);
        Ok(enqueued || polled || fired || dequeued)
    }

    /// Records that the operator is being resumed, and measures how long it was stalled.
    fn record_resume(&mut self, wall_clock: Timestamp) {
        if !self.timers.is_empty() {
            let expected_by = self.last_resumed + 2 * POLL_INTERVAL;
            let overdue_micros = wall_clock
                .as_micros()
                .saturating_sub(expected_by.as_micros());
            self.stalled_micros += overdue_micros.max(0);
        }
        self.last_resumed = wall_clock;
    }
}

impl<T: Element + Clone, U: Element> Operator for AsyncMapOperator<T, U> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.record_resume(cx.now);
        self.wake_signal.stage_waker.register(cx.waker);
        self.wake_signal.was_woken.store(false, SeqCst);
        let mut output_is_full = false;
        while !output_is_full && self.make_progress(cx)? {
            output_is_full = self.results.values.len() >= self.batch_size;
        }
        self.emit_batches(cx);

        let has_unqueued_input = self.input.values.len() > 0 || self.input.at_control_message();
        let awaits_last_calls = self.input_has_ended && !self.queue.is_empty();
        // `More` asks to be resumed once the output has been passed on, `Pending` asks to be
        // resumed at a wake-up or at the deadline, and `Ready` asks for new input.
        if output_is_full {
            Ok(Flow::More)
        } else if has_unqueued_input || awaits_last_calls {
            Ok(Flow::Pending)
        } else {
            Ok(Flow::Ready)
        }
    }

    /// Returns the wall-clock time at which to resume the operator. `MIN` means immediately.
    fn deadline(&self) -> Option<Timestamp> {
        if self.wake_signal.was_woken.load(SeqCst) {
            return Some(Timestamp::MIN);
        }
        let next_timer = self.timers.first()?.due.plus(self.stalled_micros);
        Some(next_timer.min(self.last_resumed + POLL_INTERVAL))
    }

    /// Delays the checkpoint until the queue is empty, so that the operator has no state to store.
    fn flush(&mut self, _: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        let flow = self.resume(cx)?;
        if flow == Flow::Ready && !self.queue.is_empty() {
            return Ok(Flow::Pending);
        }
        Ok(flow)
    }
}
