//! A *task* is one instance of a stage, with its queues and its timer. A *stage* is a chain of
//! steps between two shuffles, like an operator chain in Flink. Every in-process runner schedules
//! tasks.
//!
//! Across a shuffle, each sending task has a fixed-size queue of its own to each receiving task. A
//! task takes no input while it has an unsent message, which is how a slow step applies
//! backpressure to the sources.
//!
//! A *turn* is one short piece of a task's work, on about one *batch* (a group of elements, like a
//! Beam bundle). A *reader* is a task that reads a source. A stage's *deadline* is the wall-clock
//! time at which it has work to do even without input. The *coordinator* takes the checkpoints of a
//! job that runs in one process, and restarts that job. An *attempt* is one run of the job, from a
//! start or a restore until the job ends or fails.
//!
//! Some runners work in *rounds*: the sources read a fixed number of batches, and then the later
//! stages process those batches.

mod alignment;
mod signals;

use std::collections::{BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::channel::mpsc::{Receiver, Sender, channel};
use futures::task::AtomicWaker;
use panewise_sdk::Result;
use panewise_sdk::time::Timestamp;
use tokio::runtime::Handle;
use tokio::time::Sleep;
use tracing::Span;

use crate::plan::Plan;
use crate::stage::{Activity, Message, Stage, StageSnapshot};
use alignment::{ReaderProgress, WatermarkAligner};
pub use signals::JobSignals;

/// The longest sleep. The wall clock is read again after each sleep, which bounds the delay if that
/// clock is adjusted.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// How many batches a reader may be ahead of the slowest reader before watermark alignment pauses
/// it. A runner with rounds allows two rounds of batches on top. The elements that a reader reads
/// ahead wait in the state of later steps.
const MAX_LEAD_BATCHES: usize = 8;

/// Returns how long to sleep towards `deadline`, which is ten seconds at most.
pub fn time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    let micros = deadline
        .as_micros()
        .saturating_sub(now.as_micros())
        .max(0)
        .unsigned_abs();
    Duration::from_micros(micros).min(MAX_SLEEP)
}

/// The source of a task's wall-clock time.
#[derive(Clone)]
pub enum Clock {
    /// The machine's clock, with the Tokio runtime for timers and for the I/O of the async streams
    /// that users' sources read.
    Machine(Handle),
    /// A time in microseconds that the test kit sets when it simulates a job. The test kit polls
    /// tasks without being woken, so they need no timers.
    Simulated(Arc<AtomicI64>),
}

impl Clock {
    fn now(&self) -> Timestamp {
        match self {
            Self::Machine(_) => SystemTime::now().into(),
            Self::Simulated(micros) => Timestamp::from_micros(micros.load(SeqCst)),
        }
    }
}

/// The outcome of [`Task::poll_turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The task did something, and should be given another turn.
    Worked,
    /// The task has finished or failed, or the job has stopped.
    Done,
}

/// One unit of scheduling. As a future, a task takes turns until it is done, and yields after each
/// turn.
pub struct Task {
    /// The stage and its queues, or `None` once the task is done.
    active: Option<ActiveTask>,
    reads_source: bool,
    signals: Arc<JobSignals>,
    clock: Clock,
    /// The waker through which the coordinator and other readers wake the task.
    waker: Arc<AtomicWaker>,
    span: Span,
}

/// The parts of a task that are dropped when the task is done.
struct ActiveTask {
    stage: Stage,
    /// The task's number among all the job's tasks.
    number: usize,
    /// The queue from each sender that has not ended. The queue that was polled last is at the
    /// back.
    inbound: VecDeque<InboundQueue>,
    /// The queue to each receiver, indexed by the link number that the stage's outbox gives with
    /// each message.
    outbound: Vec<Sender<Message>>,
    timer: Option<DeadlineTimer>,
    /// The watermark alignment of a task that reads an unbounded source alongside other readers.
    aligner: Option<WatermarkAligner>,
    /// Whether the stage has finished. Its last messages may still be unsent.
    finished: bool,
}

/// The queue from one sender.
struct InboundQueue {
    sender: usize,
    messages: Receiver<Message>,
}

/// A timer that wakes a task at its stage's deadline.
struct DeadlineTimer {
    deadline: Timestamp,
    sleep: Pin<Box<Sleep>>,
}

impl Task {
    /// Returns whether the task's stage begins at a source.
    pub fn reads_source(&self) -> bool {
        self.reads_source
    }

    /// Returns how many entries of a test script (a list of elements and watermarks) the task's
    /// source has emitted. The count is right only with a batch size of 1.
    pub fn script_step(&self) -> u64 {
        self.active
            .as_ref()
            .map_or(0, |active| active.stage.script_step)
    }

    /// Returns whether a checkpoint has been requested whose barrier the task has not yet sent on.
    pub fn has_barrier(&self) -> bool {
        self.active
            .as_ref()
            .is_some_and(|ActiveTask { stage, .. }| {
                stage.is_checkpointing()
                    || stage.has_unsent()
                    || self.signals.requested(stage.checkpoint()).is_some()
            })
    }

    /// Returns whether the attempt's tasks have been told to stop at once, without a checkpoint.
    pub fn is_halted(&self) -> bool {
        self.signals.is_halted()
    }

    /// Works on about one batch. After `Pending`, the waker is woken when another turn may make
    /// progress.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        let Some(active) = &mut self.active else {
            return Poll::Ready(Turn::Done);
        };
        let _runtime = if let Clock::Machine(io) = &self.clock {
            Some(io.enter())
        } else {
            None
        };
        let _span = self.span.enter();
        self.waker.register(cx.waker());
        if !self.signals.is_halted() {
            match ready!(active.poll_turn(cx, &self.signals, &self.clock)) {
                Ok(Turn::Worked) => return Poll::Ready(Turn::Worked),
                Ok(Turn::Done) => {}
                Err(error) => self.signals.fail(error),
            }
        }
        if let Some(aligner) = self.active.take().and_then(|active| active.aligner) {
            aligner.mark_idle();
        }
        Poll::Ready(Turn::Done)
    }
}

impl Future for Task {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if ready!(self.poll_turn(cx)) == Turn::Done {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl ActiveTask {
    /// Sends what is unsent, and then lets the stage do one piece of work.
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        signals: &JobSignals,
        clock: &Clock,
    ) -> Poll<Result<Turn>> {
        self.stage.publish_status_if_requested();
        // A queue breaks only when the task at its other end has gone, and that task reports the
        // reason.
        if ready!(self.poll_send(cx)).is_none() {
            return Poll::Ready(Ok(Turn::Done));
        }
        if self.finished {
            return Poll::Ready(Ok(Turn::Done));
        }
        if self.stage.reads_source()
            && let Some(barrier) = signals.requested(self.stage.checkpoint())
        {
            self.stage.begin_checkpoint(barrier);
        }
        // A draining job ends its sources, so that every window fires and the job finishes.
        let draining = signals.control.is_draining();
        if !draining
            && !self.stage.is_checkpointing()
            && self
                .aligner
                .as_ref()
                .is_some_and(WatermarkAligner::is_ahead)
        {
            return Poll::Pending;
        }
        let now = clock.now();
        loop {
            let activity = self.stage.work(now, cx.waker(), draining)?;
            if let Some(snapshot) = self.stage.take_snapshot() {
                let micros = clock
                    .now()
                    .as_micros()
                    .saturating_sub(now.as_micros())
                    .max(0)
                    .unsigned_abs();
                signals.report(
                    self.number,
                    StageSnapshot {
                        pause: Duration::from_micros(micros),
                        ..snapshot
                    },
                );
            }
            for notice in self.stage.notices().drain(..) {
                signals.notify(notice);
            }
            match activity {
                Activity::Worked => {
                    if let Some(aligner) = &mut self.aligner {
                        aligner.advance(self.stage.watermark());
                    }
                }
                Activity::Finished => self.finished = true,
                Activity::Waiting => {
                    if let Some(aligner) = &self.aligner {
                        aligner.mark_idle();
                    }
                    _ = self.poll_send(cx);
                    ready!(self.poll_deadline(now, clock, cx));
                }
                Activity::NeedsInput => match self.poll_receive(cx) {
                    Poll::Ready(Some((sender, message))) => {
                        self.stage.push(sender, message);
                        // If the sender has stopped being idle, tell it this stage's watermark.
                        self.stage.deliver_wakeup_replies();
                        continue;
                    }
                    Poll::Ready(None) => return Poll::Ready(Ok(Turn::Done)),
                    Poll::Pending => ready!(self.poll_deadline(now, clock, cx)),
                },
            }
            _ = self.poll_send(cx);
            return Poll::Ready(Ok(Turn::Worked));
        }
    }

    /// Sends the messages in the stage's outbox. Returns `None` if a receiver has gone.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Option<()>> {
        let outbox = self.stage.outbox();
        while let Some(&(link, _)) = outbox.front() {
            match self.outbound[link].poll_ready(cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => return Poll::Ready(None),
                Poll::Pending => {
                    self.stage.record_blocked();
                    return Poll::Pending;
                }
            }
            if let Some((_, message)) = outbox.pop_front() {
                _ = self.outbound[link].start_send(message);
            }
        }
        Poll::Ready(Some(()))
    }

    /// Returns the next message and its sender, polling the senders in turn. Returns `None` if a
    /// sender has gone without sending [`Message::End`].
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Option<(usize, Message)>> {
        for _ in 0..self.inbound.len() {
            let queue = &mut self.inbound[0];
            let sender = queue.sender;
            let polled = if self.stage.takes_from(sender) {
                queue.messages.poll_next_unpin(cx)
            } else {
                Poll::Pending
            };
            match polled {
                Poll::Ready(Some(Message::End)) => drop(self.inbound.pop_front()),
                _ => self.inbound.rotate_left(1),
            }
            if let Poll::Ready(message) = polled {
                return Poll::Ready(message.map(|message| (sender, message)));
            }
        }
        Poll::Pending
    }

    /// Waits for the stage's deadline. Stays pending if there is no deadline, or if the clock is
    /// simulated.
    fn poll_deadline(&mut self, now: Timestamp, clock: &Clock, cx: &mut Context<'_>) -> Poll<()> {
        let (Some(deadline), Clock::Machine(_)) = (self.stage.deadline(), clock) else {
            return Poll::Pending;
        };
        self.timer.take_if(|timer| timer.deadline != deadline);
        let timer = self.timer.get_or_insert_with(|| DeadlineTimer {
            deadline,
            sleep: Box::pin(tokio::time::sleep(time_until(deadline, now))),
        });
        ready!(timer.sleep.as_mut().poll(cx));
        self.timer = None;
        Poll::Ready(())
    }
}

/// Builds every stage's tasks, and the queues between them.
///
/// `round_batches` is the number of batches that each source reads in a round, or 0 without rounds.
pub fn connect(
    plan: &Plan,
    instances: Vec<Vec<Stage>>,
    signals: &Arc<JobSignals>,
    clock: &Clock,
    round_batches: usize,
) -> Vec<Vec<Task>> {
    // The receiving ends of the queues, by stage, instance and sender.
    let mut inbound: Vec<Vec<Vec<_>>> = plan
        .stages
        .iter()
        .map(|stage| (0..stage.instances).map(|_| Vec::new()).collect())
        .collect();
    let mut stages = Vec::new();
    let mut task_count = 0;
    for (number, (stage_plan, instances)) in plan.stages.iter().zip(instances).enumerate() {
        let mut tasks = Vec::new();
        for (index, stage) in instances.into_iter().enumerate() {
            let mut outbound = Vec::new();
            for target_stage in stage_plan.target_stages() {
                for queues in &mut inbound[target_stage] {
                    // A channel holds one message for its sender on top of its capacity.
                    let (sender, receiver) = channel(plan.buffer() - 1);
                    outbound.push(sender);
                    queues.push(receiver);
                }
            }
            let inbound = inbound[number][index]
                .drain(..)
                .enumerate()
                .map(|(sender, messages)| InboundQueue { sender, messages })
                .collect();
            let reads_source = stage.reads_source();
            let waker = Arc::default();
            signals.control.task_wakers().push(Arc::clone(&waker));
            let active = ActiveTask {
                stage,
                number: task_count,
                inbound,
                outbound,
                timer: None,
                aligner: None,
                finished: false,
            };
            tasks.push(Task {
                active: Some(active),
                reads_source,
                signals: Arc::clone(signals),
                clock: clock.clone(),
                waker,
                span: tracing::debug_span!(
                    "stage",
                    step = plan.root(number).label.name,
                    worker = index
                ),
            });
            task_count += 1;
        }
        stages.push(tasks);
    }
    align_watermarks(plan, &mut stages, MAX_LEAD_BATCHES + 2 * round_batches);
    stages
}

/// Aligns each reader of an unbounded source with the readers whose elements reach a common stage.
fn align_watermarks(plan: &Plan, stages: &mut [Vec<Task>], max_lead: usize) {
    // For each stage, the later stages that it feeds, directly or not, through inputs whose
    // watermark the receiving step waits for.
    let mut downstream = vec![BTreeSet::new(); stages.len()];
    for stage in (0..stages.len()).rev() {
        let aligned_targets = plan.stages[stage].nodes.iter().filter_map(|node| {
            node.target_stage
                .filter(|&target| plan.root(target).keeps_pace_with(node.target_input))
        });
        downstream[stage] = aligned_targets
            .flat_map(|target| downstream[target].iter().copied().chain([target]))
            .collect();
    }

    /// A task that reads an unbounded source.
    struct Reader {
        stage: usize,
        instance: usize,
        progress: Arc<ReaderProgress>,
    }
    let mut readers = Vec::new();
    for (stage, tasks) in stages.iter().enumerate() {
        for (instance, task) in tasks.iter().enumerate() {
            if task.reads_source && !plan.root(stage).input.bounded {
                let progress = ReaderProgress::new(Arc::clone(&task.waker));
                readers.push(Reader {
                    stage,
                    instance,
                    progress,
                });
            }
        }
    }
    for reader in &readers {
        let others: Vec<_> = readers
            .iter()
            .filter(|other| !Arc::ptr_eq(&other.progress, &reader.progress))
            .filter(|other| !downstream[reader.stage].is_disjoint(&downstream[other.stage]))
            .map(|other| Arc::clone(&other.progress))
            .collect();
        if !others.is_empty()
            && let Some(active) = &mut stages[reader.stage][reader.instance].active
        {
            active.aligner = Some(WatermarkAligner::new(
                Arc::clone(&reader.progress),
                others,
                max_lead,
            ));
        }
    }
}
