//! A stage instance with its queues and its timer: what every in-process runner schedules.
//!
//! Each sender has a bounded queue of its own to each receiver. A task takes no input while it has
//! something unsent, which is how a slow step holds back the sources.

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
use alignment::{Pace, Position};
pub use signals::JobSignals;

/// The longest sleep. Looking at the wall clock again after it bounds the harm of that clock being set.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// How long to sleep towards `deadline`.
pub fn time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    let micros = deadline
        .as_micros()
        .saturating_sub(now.as_micros())
        .max(0)
        .unsigned_abs();
    Duration::from_micros(micros).min(LONGEST_SLEEP)
}

/// Where a task gets the time.
#[derive(Clone)]
pub enum Clock {
    /// The machine, with the runtime for timers and for the I/O of users' streams.
    Machine(Handle),
    /// Microseconds that a simulator sets. It polls tasks unasked, so they need no timers.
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
    /// It did something, and should be given another turn.
    Worked,
    /// It has finished or failed, or the job has stopped.
    Done,
}

/// One unit of scheduling. As a future, it takes turns until it is done, yielding after each.
pub struct Task {
    /// `None` once it is done.
    active: Option<Active>,
    reads_source: bool,
    signals: Arc<JobSignals>,
    clock: Clock,
    watcher: Arc<AtomicWaker>,
    span: Span,
}

struct Active {
    stage: Stage,
    /// Its number among all the job's tasks.
    number: usize,
    /// Each with its sender's number, until that ends. The one that was read last is at the back.
    inbound: VecDeque<(usize, Receiver<Message>)>,
    outbound: Vec<Sender<Message>>,
    timer: Option<(Timestamp, Pin<Box<Sleep>>)>,
    pace: Option<Pace>,
    finished: bool,
}

impl Task {
    /// Whether its stage begins at a source.
    pub fn reads_source(&self) -> bool {
        self.reads_source
    }

    /// How many steps of a test script its source has played, if the batches are of one element.
    pub fn script_step(&self) -> u64 {
        self.active
            .as_ref()
            .map_or(0, |active| active.stage.script_step)
    }

    /// Whether a checkpoint has been asked for that it has not yet passed on.
    pub fn has_barrier(&self) -> bool {
        self.active.as_ref().is_some_and(|Active { stage, .. }| {
            stage.is_checkpointing()
                || stage.has_unsent()
                || self.signals.requested(stage.checkpoint()).is_some()
        })
    }

    pub fn is_halted(&self) -> bool {
        self.signals.is_halted()
    }

    /// Works on about one batch. If it is pending, the waker is woken when that is worth trying again.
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
        self.watcher.register(cx.waker());
        if !self.signals.is_halted() {
            match ready!(active.poll_turn(cx, &self.signals, &self.clock)) {
                Ok(Turn::Worked) => return Poll::Ready(Turn::Worked),
                Ok(Turn::Done) => {}
                Err(error) => self.signals.fail(error),
            }
        }
        self.active
            .take()
            .and_then(|active| active.pace)
            .inspect(Pace::stand_aside);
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

impl Active {
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        signals: &JobSignals,
        clock: &Clock,
    ) -> Poll<Result<Turn>> {
        self.stage.answer();
        // A queue breaks only when the task at its other end has gone, for a reason that is reported there.
        if ready!(self.poll_send(cx)).is_none() {
            return Poll::Ready(Ok(Turn::Done));
        }
        if self.finished {
            return Poll::Ready(Ok(Turn::Done));
        }
        if let Some(barrier) = signals
            .requested(self.stage.checkpoint())
            .filter(|_| self.stage.reads_source())
        {
            self.stage.begin_checkpoint(barrier);
        }
        let draining = signals.control.is_draining();
        if !draining
            && !self.stage.is_checkpointing()
            && self.pace.as_ref().is_some_and(Pace::is_ahead)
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
            self.stage
                .notices()
                .drain(..)
                .for_each(|notice| signals.notify(notice));
            match activity {
                Activity::Worked => self
                    .pace
                    .iter_mut()
                    .for_each(|pace| pace.advance(self.stage.watermark())),
                Activity::Finished => self.finished = true,
                Activity::Waiting => {
                    self.pace.iter().for_each(Pace::stand_aside);
                    _ = self.poll_send(cx);
                    ready!(self.poll_deadline(now, clock, cx));
                }
                Activity::NeedsInput => match self.poll_receive(cx) {
                    Poll::Ready(Some((sender, message))) => {
                        self.stage.push(sender, message);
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

    /// Empties the stage's outbox. `None` if a receiver has gone.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Option<()>> {
        let outbox = self.stage.outbox();
        while let Some(&(link, _)) = outbox.front() {
            match self.outbound[link].poll_ready(cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => return Poll::Ready(None),
                Poll::Pending => {
                    self.stage.note_blocked();
                    return Poll::Pending;
                }
            }
            if let Some((_, message)) = outbox.pop_front() {
                _ = self.outbound[link].start_send(message);
            }
        }
        Poll::Ready(Some(()))
    }

    /// The next message, from each sender in turn. `None` if one has gone without ending.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Option<(usize, Message)>> {
        for _ in 0..self.inbound.len() {
            let (sender, queue) = &mut self.inbound[0];
            let (sender, polled) = (
                *sender,
                if self.stage.takes_from(*sender) {
                    queue.poll_next_unpin(cx)
                } else {
                    Poll::Pending
                },
            );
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

    fn poll_deadline(&mut self, now: Timestamp, clock: &Clock, cx: &mut Context<'_>) -> Poll<()> {
        let (Some(deadline), Clock::Machine(_)) = (self.stage.deadline(), clock) else {
            return Poll::Pending;
        };
        self.timer.take_if(|(set_for, _)| *set_for != deadline);
        let (_, sleep) = self.timer.get_or_insert_with(|| {
            (
                deadline,
                Box::pin(tokio::time::sleep(time_until(deadline, now))),
            )
        });
        ready!(sleep.as_mut().poll(cx));
        self.timer = None;
        Poll::Ready(())
    }
}

/// Builds every stage's tasks, and the queues between them.
pub fn connect(
    plan: &Plan,
    instances: Vec<Vec<Stage>>,
    signals: &Arc<JobSignals>,
    clock: &Clock,
) -> Vec<Vec<Task>> {
    let mut inbound: Vec<Vec<Vec<_>>> = plan
        .stages
        .iter()
        .map(|stage| (0..stage.instances).map(|_| Vec::new()).collect())
        .collect();
    let (mut stages, mut count) = (Vec::new(), 0);
    for (number, (layout, instances)) in plan.stages.iter().zip(instances).enumerate() {
        let mut tasks = Vec::new();
        for (index, stage) in instances.into_iter().enumerate() {
            let mut outbound = Vec::new();
            for exit in layout.exits() {
                for queues in &mut inbound[exit] {
                    // A channel holds one message for its sender on top of its capacity.
                    let (sender, receiver) = channel(plan.buffer() - 1);
                    outbound.push(sender);
                    queues.push(receiver);
                }
            }
            let inbound: VecDeque<_> = inbound[number][index].drain(..).enumerate().collect();
            let (reads_source, watcher) = (stage.reads_source(), Arc::default());
            signals.control.watchers().push(Arc::clone(&watcher));
            let active = Active {
                stage,
                number: count,
                inbound,
                outbound,
                timer: None,
                pace: None,
                finished: false,
            };
            tasks.push(Task {
                active: Some(active),
                reads_source,
                signals: Arc::clone(signals),
                clock: clock.clone(),
                watcher,
                span: tracing::debug_span!(
                    "stage",
                    step = plan.root(number).label.name,
                    worker = index
                ),
            });
            count += 1;
        }
        stages.push(tasks);
    }
    pace_streams(plan, &mut stages);
    stages
}

/// Lets each reader of a stream watch those whose elements meet its own.
fn pace_streams(plan: &Plan, stages: &mut [Vec<Task>]) {
    let mut reach = vec![BTreeSet::new(); stages.len()];
    for stage in (0..stages.len()).rev() {
        let paced = plan.stages[stage].nodes.iter().filter_map(|node| {
            node.exit
                .filter(|&exit| plan.root(exit).keeps_pace_with(node.side))
        });
        reach[stage] = paced
            .flat_map(|exit| reach[exit].iter().copied().chain([exit]))
            .collect();
    }
    let streams = stages
        .iter_mut()
        .enumerate()
        .filter(|(stage, _)| !plan.root(*stage).input.bounded);
    let readers = streams.flat_map(|(stage, tasks)| {
        tasks
            .iter_mut()
            .filter(|task| task.reads_source)
            .map(move |task| (stage, task))
    });
    let (readers, positions): (Vec<_>, Vec<_>) = readers
        .map(|(stage, task)| {
            let position = Position::new(Arc::clone(&task.watcher));
            (task, (stage, position))
        })
        .unzip();
    for (task, (stage, own)) in readers.into_iter().zip(&positions) {
        let meets = positions.iter().filter(|(other, position)| {
            !Arc::ptr_eq(position, own) && !reach[*stage].is_disjoint(&reach[*other])
        });
        let others: Vec<_> = meets.map(|(_, position)| Arc::clone(position)).collect();
        if let Some(active) = task.active.as_mut().filter(|_| !others.is_empty()) {
            active.pace = Some(Pace::new(Arc::clone(own), others, 2 * plan.buffer() + 32));
        }
    }
}
