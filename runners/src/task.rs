//! A stage instance with its queues and its timer: what every in-process runner schedules.
//!
//! Each sender has a bounded queue of its own to each receiver. A task takes no input while it has
//! something unsent, which is how a slow step holds back the sources.

use std::collections::{BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::channel::mpsc::{Receiver, Sender, channel};
use futures::task::AtomicWaker;
use panewise_sdk::Result;
use panewise_sdk::time::Timestamp;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use crate::control::JobControl;
use crate::pace::{Pace, Position};
use crate::plan::Plan;
use crate::stage::{Activity, Message, Stage};

/// The longest sleep. Looking at the wall clock again after it bounds the harm of that clock being set.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// The outcome of [`Task::poll_turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// It did something, and should be given another turn.
    Worked,
    /// It has finished or failed, or the job is stopping.
    Done,
}

/// One unit of scheduling. As a future, it takes turns until it is done, yielding after each.
pub struct Task {
    /// `None` once it is done.
    active: Option<Active>,
    reads_source: bool,
    control: JobControl,
    watcher: Arc<AtomicWaker>,
    io: Handle,
}

struct Active {
    stage: Stage,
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

    /// Works on about one batch. If it is pending, the waker is woken when that is worth trying again.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        let Some(active) = &mut self.active else { return Poll::Ready(Turn::Done) };
        let _runtime = self.io.enter();
        self.watcher.register(cx.waker());
        if !self.control.is_stopping() {
            match ready!(active.poll_turn(cx, &self.control)) {
                Ok(Turn::Worked) => return Poll::Ready(Turn::Worked),
                Ok(Turn::Done) => {}
                Err(error) => self.control.fail(error),
            }
        }
        self.active.take().and_then(|active| active.pace).inspect(Pace::stand_aside);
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
    fn poll_turn(&mut self, cx: &mut Context<'_>, control: &JobControl) -> Poll<Result<Turn>> {
        // A queue breaks only when the task at its other end has gone, for a reason that is reported there.
        if ready!(self.poll_send(cx)).is_none() {
            return Poll::Ready(Ok(Turn::Done));
        }
        if self.finished {
            control.task_finished();
            return Poll::Ready(Ok(Turn::Done));
        }
        let draining = control.is_draining();
        if !draining && self.pace.as_ref().is_some_and(Pace::is_ahead) {
            return Poll::Pending;
        }
        let now = SystemTime::now().into();
        loop {
            match self.stage.work(now, cx.waker(), draining)? {
                Activity::Worked => {
                    self.pace.iter_mut().for_each(|pace| pace.advance(self.stage.watermark()))
                }
                Activity::Finished => self.finished = true,
                Activity::Waiting => {
                    self.pace.iter().for_each(Pace::stand_aside);
                    _ = self.poll_send(cx);
                    ready!(self.poll_deadline(now, cx));
                }
                Activity::NeedsInput => match self.poll_receive(cx) {
                    Poll::Ready(Some((sender, message))) => {
                        self.stage.push(sender, message);
                        continue;
                    }
                    Poll::Ready(None) => return Poll::Ready(Ok(Turn::Done)),
                    Poll::Pending => ready!(self.poll_deadline(now, cx)),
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
            if ready!(self.outbound[link].poll_ready(cx)).is_err() {
                return Poll::Ready(None);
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
            let (sender, polled) = (*sender, queue.poll_next_unpin(cx));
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

    fn poll_deadline(&mut self, now: Timestamp, cx: &mut Context<'_>) -> Poll<()> {
        let Some(deadline) = self.stage.deadline() else { return Poll::Pending };
        self.timer.take_if(|(set_for, _)| *set_for != deadline);
        let (_, sleep) = self.timer.get_or_insert_with(|| {
            let micros = deadline.as_micros().saturating_sub(now.as_micros()).max(0).unsigned_abs();
            (deadline, Box::pin(tokio::time::sleep(Duration::from_micros(micros).min(LONGEST_SLEEP))))
        });
        ready!(sleep.as_mut().poll(cx));
        self.timer = None;
        Poll::Ready(())
    }
}

/// Builds every stage's tasks, and the queues between them.
pub(crate) fn connect(plan: &Plan, control: &JobControl, io: &Handle) -> Result<Vec<Vec<Task>>> {
    let mut inbound: Vec<Vec<Vec<_>>> =
        plan.stages.iter().map(|stage| (0..stage.instances).map(|_| Vec::new()).collect()).collect();
    let mut stages = Vec::new();
    for (number, layout) in plan.stages.iter().enumerate() {
        let mut tasks = Vec::new();
        for index in 0..layout.instances {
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
            let (stage, reads_source) = (Stage::new(plan, number, index)?, inbound.is_empty());
            let active = Active { stage, inbound, outbound, timer: None, pace: None, finished: false };
            tasks.push(Task {
                active: Some(active),
                reads_source,
                control: control.clone(),
                watcher: control.enrol(),
                io: io.clone(),
            });
        }
        stages.push(tasks);
    }
    pace_streams(plan, &mut stages);
    Ok(stages)
}

/// Lets each reader of a stream watch those whose elements meet its own.
fn pace_streams(plan: &Plan, stages: &mut [Vec<Task>]) {
    let mut reach = vec![BTreeSet::new(); stages.len()];
    for stage in (0..stages.len()).rev() {
        reach[stage] =
            plan.stages[stage].exits().flat_map(|exit| reach[exit].iter().copied().chain([exit])).collect();
    }
    let streams = stages.iter_mut().enumerate().filter(|(stage, _)| !plan.root(*stage).input.bounded);
    let readers = streams.flat_map(|(stage, tasks)| {
        tasks.iter_mut().filter(|task| task.reads_source).map(move |task| (stage, task))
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
