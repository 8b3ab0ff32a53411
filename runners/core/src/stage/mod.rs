//! One instance of a stage, as a single-threaded state machine that a runner calls. A *stage* is a
//! chain of steps between two shuffles, like an operator chain in Flink.
//!
//! A stage has no clock, thread or channel. The operator furthest downstream always runs first, so
//! each operator holds at most a batch or two, however many elements one input element produces.
//!
//! The exception is a shuffle that must keep each *firing* whole. A firing is what a window emits
//! at once: the retractions that cancel its earlier panes, and its new pane. All the elements that
//! result from one batch of panes wait before such a shuffle until the last of them is ready.
//!
//! A *batch* is a group of elements that moves between operators as a unit, like a Beam bundle. A
//! *router* is an operator that sends elements to a later stage. A *script step* is one entry of a
//! test input, such as an element or a watermark advance. The test source marks each script step
//! with a control message.
//!
//! An operator answers each call with a `Flow`: `Ready` if it has processed all its input, `More`
//! if it must be resumed to emit more, and `Pending` if it waits for its waker or its deadline. A
//! *deadline* is the wall-clock time at which an operator wants to be resumed. A *control message*
//! is a marker between a batch's elements, such as a watermark. A *watermark merger* combines the
//! watermarks of all the senders to one input.

mod barriers;
mod build;
mod calling;
pub(crate) mod rejects;
mod samples;
mod status;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::{Attempt, Barrier};
use panewise_sdk::graph::{BatchCodec, Cloner};
use panewise_sdk::operator::{Counters, Flow, Operator};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result, StepLabel, WakeupReply, WatermarkMerger};

use crate::metrics::probe::{IDLE, StageProbe};
use barriers::BarrierAlignment;
pub use barriers::StageSnapshot;
use calling::last_script_step;
use samples::PaneSampler;

/// What one instance of a stage sends to one instance of another.
pub enum Message {
    /// Batches that must be taken in together, because they may belong to one firing.
    Batches(Vec<AnyBatch>),
    /// A checkpoint barrier. The checkpoint covers everything that the sender has sent before it.
    Barrier(Barrier),
    /// The sender has finished.
    End,
}

/// The state of a [`Stage`] after a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The stage did something, and may have more to do.
    Worked,
    /// The stage has nothing to do until it is given a message, or until its deadline.
    NeedsInput,
    /// A source or sink is waiting, for the waker or until the deadline.
    Waiting,
    /// The stage has done all its work, or a barrier has stopped it. Its outbox may still hold
    /// messages.
    Finished,
}

/// One running instance of a stage of a [`Plan`](crate::plan::Plan).
///
/// The instance's *senders* are the instances of the stages that feed it, and its *links* are the
/// instances of the stages that it feeds. Both are numbered by stage and then by instance.
pub struct Stage {
    /// The operators, in the order of the plan. Each comes after the operators that feed it.
    operators: Vec<RunningOperator>,
    /// The watermark merger of each input of the first operator.
    mergers: Vec<WatermarkMerger>,
    /// The input that each sender feeds, by sender.
    sender_inputs: Vec<SenderInput>,
    /// The script step that each sender has reached, or `None` once the sender has ended. The list
    /// is empty unless the plan's `follows_script_order` is set, which makes the stage take the
    /// senders' messages in the script's order.
    sender_script_positions: Vec<Option<u64>>,
    /// The log messages for whoever operates the job, until the runner takes them.
    notices: Vec<String>,
    /// The replies that tell senders which have stopped being idle what watermark this stage has
    /// reached, until the runner takes them.
    wakeup_replies: Vec<WakeupReply>,
    /// The wall-clock time of the latest piece of work.
    now: Timestamp,
    reads_source: bool,
    /// How many senders have not ended.
    open_senders: usize,
    /// The batches that wait for the rest of their firing, by link.
    delayed_batches: Vec<Vec<AnyBatch>>,
    /// Whether `delayed_batches` has any batch.
    is_delaying: bool,
    /// The messages to send, each with its link.
    outbox: VecDeque<(usize, Message)>,
    /// A reused buffer for the batches of one operator call, each with the number of its output.
    emitted: Vec<(usize, AnyBatch)>,
    /// The last watermark that the first operator has emitted.
    watermark: Timestamp,
    /// The last script step that the first operator has emitted.
    pub(crate) script_step: u64,
    /// The positions of the operators that have been opened and not finished.
    open_operators: std::ops::Range<usize>,
    /// The progress of the checkpoint barrier that is passing through the stage.
    alignment: BarrierAlignment,
    /// The sampler that keeps a few panes, with which a restore detects that the user's closures
    /// have changed. It is `None` unless the job has checkpoints, and the stage passes the
    /// retractions of one grouping (a step that groups by key and window) on to another grouping.
    sampling: Option<PaneSampler>,
    /// The context of the current run of the job, which the job's operators share.
    attempt: Attempt,
    /// The shared memory in which the stage shows the job's monitoring what it is doing.
    probe: Arc<StageProbe>,
}

/// The input of the first operator that one sender feeds.
#[derive(Clone, Copy)]
struct SenderInput {
    input: usize,
    /// The sender's number among the senders of that input.
    index_in_input: usize,
}

/// One operator of a stage, with its queued input.
struct RunningOperator {
    operator: Box<dyn Operator>,
    /// The position of the operator's step in the graph.
    step: usize,
    label: StepLabel,
    counters: Arc<Counters>,
    /// The batches that the operator has not been given yet, each with the number of its input.
    queue: VecDeque<(usize, AnyBatch)>,
    /// The operator's answer to its latest call, which says whether it can take another batch.
    flow: Flow,
    destination: Destination,
}

/// One output of an operator.
struct Output {
    /// The operators in the stage that read the output.
    readers: Vec<OperatorInput>,
    /// The function that copies a batch, if the output may have several readers.
    cloner: Option<Cloner>,
}

/// One input of one operator of a stage.
#[derive(Clone, Copy)]
struct OperatorInput {
    /// The operator's position in the stage.
    position: usize,
    input: usize,
}

/// Where an operator's batches go.
enum Destination {
    /// The batches go to later operators of the same stage. There is one entry for each output.
    Operators(Vec<Output>),
    /// The operator is a router, and its outputs are consecutive links.
    Links {
        /// The link of output 0.
        first: usize,
        /// Whether batches are held until their whole firing can be sent as one message.
        whole_firings: bool,
        /// The codec with which each batch is encoded and decoded again before it is sent, if the
        /// runner has extra checks on, as the test runner `direct` does. Tests then notice any data
        /// that serialization loses.
        round_trip: Option<BatchCodec>,
    },
}

impl Stage {
    /// Returns whether the stage begins at a source.
    pub fn reads_source(&self) -> bool {
        self.reads_source
    }

    /// Gives the stage a sender's message. Call this only after [`work`](Self::work) has returned
    /// [`Activity::NeedsInput`].
    pub fn push(&mut self, sender: usize, message: Message) {
        match message {
            Message::Batches(batches) => self.push_batches(sender, batches),
            Message::Barrier(barrier) => self.alignment.arrive(sender, barrier),
            Message::End => {
                self.open_senders -= 1;
                if let Some(reached) = self.sender_script_positions.get_mut(sender) {
                    *reached = None;
                }
                let SenderInput {
                    input,
                    index_in_input,
                } = self.sender_inputs[sender];
                let batch = AnyBatch::of_control_messages(self.mergers[input].end(index_in_input));
                self.operators[0].queue.push_back((input, batch));
            }
        }
    }

    /// Merges the watermarks of one message's batches with the other senders' watermarks, and
    /// queues the batches for the first operator.
    fn push_batches(&mut self, sender: usize, batches: Vec<AnyBatch>) {
        let RunningOperator { queue, step, .. } = &mut self.operators[0];
        let SenderInput {
            input,
            index_in_input,
        } = self.sender_inputs[sender];
        let has_elements = batches.iter().any(|batch| !batch.is_empty());
        for mut batch in batches {
            if let Some(reached) = self.sender_script_positions.get_mut(sender) {
                *reached = last_script_step(&batch).or(*reached);
            }
            // An idle sender has no input, and is left out of the merged watermark, as in Flink.
            // Each time that the sender stops being idle, it gets a *wakeup reply* with the merged
            // watermark. The sender needs that watermark to tell which elements are on time, before
            // it resumes combining ahead of the shuffle.
            let control_messages = &mut batch.columns.control_messages;
            let wakeups = control_messages
                .iter()
                .filter(|(_, message)| *message == ControlMessage::Idle(false))
                .count();
            self.mergers[input].merge(index_in_input, control_messages, self.now);
            let reply = WakeupReply {
                step: *step,
                sender,
                watermark: self.mergers[input].watermark(),
            };
            self.wakeup_replies
                .extend(std::iter::repeat_n(reply, wakeups));
            // A blank batch has neither elements nor control messages.
            if !batch.is_blank() {
                queue.push_back((input, batch));
            }
        }
        // A message holds only whole firings. `Settled` marks the message's end, where every
        // retraction has been followed by its replacement.
        if has_elements && let Some((_, last)) = queue.back_mut() {
            last.columns
                .control_messages
                .push((last.len(), ControlMessage::Settled));
        }
    }

    /// Returns the messages to send, each with its link. Empty the outbox before asking for more
    /// work.
    pub fn outbox(&mut self) -> &mut VecDeque<(usize, Message)> {
        &mut self.outbox
    }

    /// Returns the log messages that the stage's steps have for whoever operates the job.
    pub fn notices(&mut self) -> &mut Vec<String> {
        &mut self.notices
    }

    /// Returns the wakeup replies, for the runner to deliver. Each tells a sender that has stopped
    /// being idle which watermark this stage has reached.
    pub fn wakeup_replies(&mut self) -> &mut Vec<WakeupReply> {
        &mut self.wakeup_replies
    }

    /// Delivers the wakeup replies, for a runner whose senders are all in this process.
    pub(crate) fn deliver_wakeup_replies(&mut self) {
        for reply in self.wakeup_replies.drain(..) {
            self.attempt.wakeup_replies.add(reply);
        }
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Returns the wall-clock time at which the stage has work to do even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        // The operators upstream of a waiting operator cannot run until it has stopped waiting.
        let waiting = self
            .operators
            .iter()
            .rposition(|running| running.flow == Flow::Pending);
        let operators = self.operators[waiting.unwrap_or(0)..]
            .iter()
            .filter_map(|running| running.operator.deadline());
        let mergers = if waiting.is_none() {
            &self.mergers[..]
        } else {
            &[]
        };
        operators
            .chain(mergers.iter().filter_map(WatermarkMerger::deadline))
            .min()
    }

    /// Returns the last watermark that the stage's first operator has emitted.
    pub fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Does one short piece of work: about one batch, through all the stage's steps. If `draining`
    /// is set, the stage's source ends.
    pub fn work(&mut self, now: Timestamp, waker: &Waker, draining: bool) -> Result<Activity> {
        self.now = now;
        let activity = self.advance(now, waker, draining);
        // Waiting for a sink or a service counts as that step's time, but waiting for input counts
        // as no step's time.
        let waits_for = self
            .operators
            .iter()
            .rposition(|running| running.flow == Flow::Pending)
            .filter(|&position| position > 0);
        self.probe
            .activity
            .store(waits_for.unwrap_or(IDLE), Relaxed);
        activity
    }

    /// Opens the operators if they are new, and calls them, furthest downstream first, until about
    /// one batch has passed through or the stage must wait.
    fn advance(&mut self, now: Timestamp, waker: &Waker, draining: bool) -> Result<Activity> {
        while let Some(running) = self.operators.get_mut(self.open_operators.end) {
            Error::catch(|| running.operator.open())
                .map_err(|error| error.in_step(&running.label))?;
            self.open_operators.end += 1;
        }
        if self.alignment.is_stopped {
            return Ok(Activity::Finished);
        }
        // An operator whose deadline has passed must be resumed. The first operator's deadline is
        // checked below, once no other work is left.
        for running in self.operators.iter_mut().skip(1) {
            if running.flow == Flow::Ready && running.is_due(now) {
                running.flow = Flow::More;
            }
        }
        // `barrier` is set once a checkpoint's barrier has arrived from every sender, or the runner
        // has begun the checkpoint here.
        let barrier = self.alignment.due(self.open_senders);
        // A source always has more to do, so the source is skipped until the barrier has passed.
        let skips_source = barrier.is_some() && self.reads_source;
        let mut worked = false;
        loop {
            let busy = self
                .operators
                .iter()
                .rposition(|running| running.flow != Flow::Ready || !running.queue.is_empty());
            // `busy` is the position of the operator furthest downstream that has work to do.
            let busy = busy.filter(|&position| position > 0 || !skips_source);
            if busy.is_none_or(|position| position == 0) {
                // The batches of one message stay together, so that a reshuffle keeps firings
                // whole.
                if self.operators[0].flow != Flow::Ready || self.operators[0].queue.is_empty() {
                    self.release_held();
                }
                if worked {
                    return Ok(Activity::Worked);
                }
            }
            let (position, flush) = match (busy, barrier) {
                (Some(position), _) => (position, None),
                (None, Some(_)) if self.alignment.flushed < self.operators.len() => {
                    (self.alignment.flushed, barrier)
                }
                (None, Some(barrier)) => {
                    return self.pass_barrier(barrier, now).map(|()| Activity::Worked);
                }
                (None, None) if self.open_senders == 0 => return self.finish(now),
                (None, None) if self.operators[0].is_due(now) => (0, None),
                (None, None) if self.tick_mergers(now) => continue,
                (None, None) => return Ok(Activity::NeedsInput),
            };
            match self.call(position, flush, now, waker, draining)? {
                (Flow::Ready, emitted) if flush.is_some() => {
                    self.alignment.flushed = position + 1;
                    worked |= emitted;
                }
                (Flow::Pending, false) => return Ok(Activity::Waiting),
                (Flow::More, _) if position > 0 => return Ok(Activity::Worked),
                _ => worked = true,
            }
        }
    }

    /// Queues any merged watermark that has risen because a grace period has ended, and returns
    /// whether the first operator now has input. When all senders were idle and one resumes, a
    /// merger waits for a grace period so that the others can resume too.
    fn tick_mergers(&mut self, now: Timestamp) -> bool {
        let queue = &mut self.operators[0].queue;
        for (input, merger) in self.mergers.iter_mut().enumerate() {
            if let Some(watermark) = merger.tick(now) {
                queue.push_back((input, AnyBatch::of_control_messages([watermark])));
            }
        }
        !queue.is_empty()
    }

    /// Moves to the outbox the batches that were held until their firing had passed through every
    /// step.
    fn release_held(&mut self) {
        if !self.is_delaying {
            return;
        }
        self.is_delaying = false;
        for (link, batches) in self.delayed_batches.iter_mut().enumerate() {
            if !batches.is_empty() {
                self.outbox
                    .push_back((link, Message::Batches(std::mem::take(batches))));
            }
        }
    }

    /// Finishes each operator, takes the final snapshot, and sends [`Message::End`] on every link.
    /// Later calls do nothing.
    fn finish(&mut self, now: Timestamp) -> Result<Activity> {
        if !self.open_operators.is_empty() {
            for position in &mut self.open_operators {
                let running = &mut self.operators[position];
                Error::catch(|| running.operator.finish())
                    .map_err(|error| error.in_step(&running.label))?;
            }
            self.snapshot(None, now)?;
            self.outbox
                .extend((0..self.delayed_batches.len()).map(|link| (link, Message::End)));
        }
        Ok(Activity::Finished)
    }
}

impl RunningOperator {
    /// Returns whether the operator's deadline has passed.
    fn is_due(&self, now: Timestamp) -> bool {
        self.operator
            .deadline()
            .is_some_and(|deadline| deadline <= now)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.publish_status();
        self.probe.activity.store(IDLE, Relaxed);
        for (position, mut running) in self.operators.drain(..).enumerate() {
            // User code may panic again here. The error is ignored, since the job already has its
            // result.
            _ = Error::catch(|| {
                if self.open_operators.contains(&position) {
                    running.operator.abandon();
                }
                drop(running);
                Ok(())
            });
        }
    }
}
