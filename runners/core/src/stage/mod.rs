//! One instance of a stage: fused operators, as a passive, single-threaded state machine.
//!
//! It has no clock, thread or channel. The operator furthest downstream always goes first, so each holds
//! at most a batch or two however much one input expands. The exception is a shuffle that takes whole
//! firings: all that one batch of panes expands to is held until the last of it is ready.

mod barriers;
mod calling;
pub(crate) mod rejects;
mod samples;
mod status;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::{Attempt, Barrier, KeyGroups};
use panewise_sdk::graph::{BatchCodec, Cloner, StepBody};
use panewise_sdk::operator::{Counters, Flow, Operator, OperatorInstance};
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result, StepLabel, WakeupReply, WatermarkMerger};

use crate::metrics::probe::{IDLE, OperatorProbe, StageProbe};
use crate::plan::Plan;
use crate::sync::lock;
use barriers::Alignment;
pub use barriers::StageSnapshot;
use calling::last_step;
use samples::Sampling;

/// What one instance of a stage sends to one instance of another.
pub enum Message {
    /// Batches that must be taken in together, because they may hold parts of one firing.
    Batches(Vec<AnyBatch>),
    /// A checkpoint covers all that the sender has sent so far.
    Barrier(Barrier),
    /// The sender has finished.
    End,
}

/// Where a [`Stage`] stands after a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It did something, and may have more to do.
    Worked,
    /// It has nothing to do until it is given a message, or until its deadline.
    NeedsInput,
    /// A source or sink is waiting, for the waker or until the deadline.
    Waiting,
    /// All its work is done, or a barrier has stopped it. Its last messages may still have to be taken.
    Finished,
}

/// One running instance of a stage of a [`Plan`].
///
/// Its *senders* are the instances of the stages that feed it, and its *links* the instances of the stages
/// that it feeds. Both are numbered by stage and then by instance.
pub struct Stage {
    nodes: Vec<Running>,
    /// One for each input of the first step.
    mergers: Vec<WatermarkMerger>,
    /// For each sender, its input and its number among that one's senders.
    sides: Vec<(usize, usize)>,
    /// For each sender that has not ended, the script step that it has reached, if those are taken in order.
    steps: Vec<Option<u64>>,
    notices: Vec<String>,
    wakeup_replies: Vec<WakeupReply>,
    /// The wall-clock time of the latest piece of work.
    now: Timestamp,
    reads_source: bool,
    /// How many senders have not ended.
    senders: usize,
    /// For each link, the batches that wait for the rest of their firing.
    held: Vec<Vec<AnyBatch>>,
    holding: bool,
    outbox: VecDeque<(usize, Message)>,
    emitted: Vec<(usize, AnyBatch)>,
    /// The last watermark and script step that its first operator has emitted.
    watermark: Timestamp,
    pub script_step: u64,
    /// The operators in this range have been opened and not finished.
    live: std::ops::Range<usize>,
    alignment: Alignment,
    sampling: Option<Sampling>,
    attempt: Attempt,
    probe: Arc<StageProbe>,
}

struct Running {
    operator: Box<dyn Operator>,
    step: usize,
    label: StepLabel,
    counters: Arc<Counters>,
    queue: VecDeque<(usize, AnyBatch)>,
    flow: Flow,
    destination: Destination,
}

struct Output {
    /// The nodes that read it, each with the number of its input.
    readers: Vec<(usize, usize)>,
    cloner: Option<Cloner>,
}

enum Destination {
    Nodes(Vec<Output>),
    /// A router's outputs are consecutive links.
    Links {
        first: usize,
        whole_firings: bool,
        /// Present if elements are encoded and decoded on their way, so that whatever serde loses shows in tests.
        round_trip: Option<BatchCodec>,
    },
}

impl Stage {
    /// Builds instance `index` of a stage.
    pub fn new(plan: &Plan, stage: usize, index: usize, attempt: &Attempt) -> Result<Self> {
        let built = Self::build(plan, stage, index, attempt)?;
        let mut totals = plan.metrics.lock();
        built
            .nodes
            .iter()
            .for_each(|node| totals.register(node.step, &node.counters));
        totals.probes.push(Arc::clone(&built.probe));
        Ok(built)
    }

    /// What each operator of a stage shows before any input, with its step.
    pub fn statuses(
        plan: &Plan,
        stage: usize,
        attempt: &Attempt,
    ) -> Result<Vec<(usize, OperatorStatus)>> {
        let mut built = Self::build(plan, stage, 0, attempt)?;
        built.look();
        Ok(built
            .probe
            .nodes
            .iter()
            .map(|operator| (operator.step, lock(&operator.status).clone()))
            .collect())
    }

    fn build(plan: &Plan, stage: usize, index: usize, attempt: &Attempt) -> Result<Self> {
        let (layout, inputs) = (&plan.stages[stage], plan.senders(stage));
        let count = |senders: &[usize], input: usize| {
            senders.iter().filter(|&&other| other == input).count()
        };
        let sides = Vec::from_iter(
            inputs
                .iter()
                .enumerate()
                .map(|(sender, &input)| (input, count(&inputs[..sender], input))),
        );
        let mergers = plan.root(stage).sides.iter().enumerate();
        let mergers = mergers
            .map(|(input, shape)| WatermarkMerger::new(count(&inputs, input), shape.idle_after))
            .collect();
        let senders = inputs.len();
        let (mut nodes, mut links) = (Vec::<Running>::new(), 0);
        for (position, node) in layout.nodes.iter().enumerate() {
            let (step, counters) = (&plan.graph.steps()[node.step], Arc::default());
            let promise = plan
                .promises()
                .iter()
                .find(|promise| promise.index == node.step);
            let attempt = Attempt {
                guarantee: promise.map_or(attempt.guarantee, |promise| promise.aim),
                ..rejects::attempt_for(&plan.graph, node.step, plan.tuning, attempt)
            };
            let count = plan.stages[node.exit.unwrap_or(stage)].instances;
            let setup = step.setup(
                node.inputs.len(),
                node.side,
                OperatorInstance {
                    index,
                    count,
                    senders: node.exit.map_or(0, |exit| plan.senders(exit).len()),
                    sender: plan.sender_number(stage, index, position),
                    step: node.step,
                    tuning: plan.tuning,
                    counters: Arc::clone(&counters),
                    attempt,
                },
            );
            let operator = Error::catch(|| (node.factory)(&setup))
                .map_err(|error| error.in_step(&step.label))?;
            for (input, &(feeder, output)) in node.inputs.iter().enumerate() {
                if let Destination::Nodes(outputs) = &mut nodes[feeder].destination {
                    outputs[output].readers.push((position, input));
                }
            }
            let destination = if node.exit.is_some() {
                links += count;
                let round_trip = match step.body {
                    StepBody::Shuffled { batch_codec, .. } if plan.tuning.checked => batch_codec,
                    _ => None,
                };
                Destination::Links {
                    first: links - count,
                    whole_firings: step.takes_whole_firings(),
                    round_trip,
                }
            } else {
                Destination::Nodes(
                    step.outputs
                        .iter()
                        .map(|&cloner| Output {
                            readers: Vec::new(),
                            cloner,
                        })
                        .collect(),
                )
            };
            let flow = if position == 0 && senders == 0 {
                Flow::More
            } else {
                Flow::Ready
            };
            nodes.push(Running {
                operator,
                step: node.step,
                label: step.label.clone(),
                counters,
                queue: VecDeque::new(),
                flow,
                destination,
            });
        }
        let spots = layout.nodes.iter().map(|node| {
            OperatorProbe::new(
                node.step,
                node.exit.is_some(),
                plan.graph.steps()[node.step].peek,
            )
        });
        Ok(Self {
            probe: StageProbe::new(spots.collect(), plan.metrics.lock().tap.clone()),
            nodes,
            mergers,
            sides,
            steps: vec![Some(0); if plan.in_lockstep { senders } else { 0 }],
            notices: Vec::new(),
            wakeup_replies: Vec::new(),
            now: Timestamp::MIN,
            reads_source: senders == 0,
            senders,
            held: std::iter::repeat_with(Vec::new).take(links).collect(),
            holding: false,
            outbox: VecDeque::new(),
            emitted: Vec::new(),
            watermark: Timestamp::MIN,
            script_step: 0,
            live: 0..0,
            alignment: Alignment::new(
                attempt.number,
                KeyGroups::of_instance(index, layout.instances),
            ),
            sampling: Sampling::new(plan, stage).filter(|_| attempt.is_durable),
            attempt: attempt.clone(),
        })
    }

    /// Whether it begins at a source.
    pub fn reads_source(&self) -> bool {
        self.reads_source
    }

    /// Gives it a message, after it has answered [`Activity::NeedsInput`].
    pub fn push(&mut self, sender: usize, message: Message) {
        let Running { queue, step, .. } = &mut self.nodes[0];
        let (input, own) = self.sides[sender];
        match message {
            Message::Batches(batches) => {
                let settles = batches.iter().any(|batch| !batch.is_empty());
                for mut batch in batches {
                    if let Some(reached) = self.steps.get_mut(sender) {
                        *reached = last_step(&batch).or(*reached);
                    }
                    let wakeups = batch
                        .columns
                        .control_messages
                        .iter()
                        .filter(|(_, mark)| *mark == ControlMessage::Idle(false))
                        .count();
                    self.mergers[input].merge(own, &mut batch.columns.control_messages, self.now);
                    let reply = WakeupReply {
                        step: *step,
                        sender,
                        watermark: self.mergers[input].watermark(),
                    };
                    self.wakeup_replies
                        .extend(std::iter::repeat_n(reply, wakeups));
                    if !batch.is_blank() {
                        queue.push_back((input, batch));
                    }
                }
                if let Some((_, last)) = queue.back_mut().filter(|_| settles) {
                    last.columns
                        .control_messages
                        .push((last.len(), ControlMessage::Settled));
                }
            }
            Message::Barrier(barrier) => self.alignment.arrive(sender, barrier),
            Message::End => {
                self.senders -= 1;
                self.steps.get_mut(sender).map(Option::take);
                queue.push_back((
                    input,
                    AnyBatch::of_control_messages(self.mergers[input].end(own)),
                ));
            }
        }
    }

    /// The messages to send, each with its link. Empty this before asking for more work.
    pub fn outbox(&mut self) -> &mut VecDeque<(usize, Message)> {
        &mut self.outbox
    }

    /// What its steps have to say to whoever operates the job.
    pub fn notices(&mut self) -> &mut Vec<String> {
        &mut self.notices
    }

    /// Its replies to senders that have stopped being idle, for the runner to deliver.
    pub fn wakeup_replies(&mut self) -> &mut Vec<WakeupReply> {
        &mut self.wakeup_replies
    }

    /// Delivers those replies, for a runner whose senders are all in this process.
    pub(crate) fn deliver_wakeup_replies(&mut self) {
        for reply in self.wakeup_replies.drain(..) {
            self.attempt.wakeup_replies.add(reply);
        }
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// The wall-clock time at which it wants to work even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        // The operators before one that waits cannot work until it has.
        let waiting = self
            .nodes
            .iter()
            .rposition(|node| node.flow == Flow::Pending);
        let operators = self.nodes[waiting.unwrap_or(0)..]
            .iter()
            .filter_map(|node| node.operator.deadline());
        let mergers = if waiting.is_none() {
            &self.mergers[..]
        } else {
            &[]
        };
        operators
            .chain(mergers.iter().filter_map(WatermarkMerger::deadline))
            .min()
    }

    /// The last watermark that its first step has emitted.
    pub fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Does a bounded piece of work: about one batch, through all its steps. `draining` ends its source.
    pub fn work(&mut self, now: Timestamp, waker: &Waker, draining: bool) -> Result<Activity> {
        self.now = now;
        let activity = self.advance(now, waker, draining);
        // Waiting for a sink or a service counts as that step's time, and waiting for input as nobody's.
        let waits_for = self
            .nodes
            .iter()
            .rposition(|node| node.flow == Flow::Pending)
            .filter(|&position| position > 0);
        self.probe.doing.store(waits_for.unwrap_or(IDLE), Relaxed);
        activity
    }

    fn advance(&mut self, now: Timestamp, waker: &Waker, draining: bool) -> Result<Activity> {
        while let Some(node) = self.nodes.get_mut(self.live.end) {
            Error::catch(|| node.operator.open()).map_err(|error| error.in_step(&node.label))?;
            self.live.end += 1;
        }
        if self.alignment.is_stopped {
            return Ok(Activity::Finished);
        }
        for node in self
            .nodes
            .iter_mut()
            .skip(1)
            .filter(|node| node.flow == Flow::Ready)
        {
            if node
                .operator
                .deadline()
                .is_some_and(|deadline| deadline <= now)
            {
                node.flow = Flow::More;
            }
        }
        // A source always has more to do, and leaves that until the barrier has passed.
        let barrier = self.alignment.due(self.senders);
        let first = usize::from(barrier.is_some() && self.reads_source);
        if self.reads_source
            && barrier.is_none()
            && !draining
            && self.attempt.budget.awaits_checkpoint()
        {
            return Ok(Activity::Waiting);
        }
        let mut worked = false;
        loop {
            let busy = self
                .nodes
                .iter()
                .rposition(|node| node.flow != Flow::Ready || !node.queue.is_empty());
            let busy = busy.filter(|&position| position >= first);
            if busy.is_none_or(|position| position == 0) {
                // The batches of one message stay together, so that a reshuffle keeps firings whole.
                if self.nodes[0].flow != Flow::Ready || self.nodes[0].queue.is_empty() {
                    self.release();
                }
                if worked {
                    return Ok(Activity::Worked);
                }
            }
            let (position, flush) = match (busy, barrier) {
                (Some(position), _) => (position, None),
                (None, Some(_)) if self.alignment.flushed < self.nodes.len() => {
                    (self.alignment.flushed, barrier)
                }
                (None, Some(barrier)) => return self.pass(barrier, now).map(|()| Activity::Worked),
                (None, None) if self.senders == 0 => return self.finish(now),
                (None, None)
                    if self.nodes[0]
                        .operator
                        .deadline()
                        .is_some_and(|deadline| deadline <= now) =>
                {
                    (0, None)
                }
                (None, None) if self.tick_frontiers(now) => continue,
                (None, None) => return Ok(Activity::NeedsInput),
            };
            match self.call(position, flush, now, waker, draining)? {
                (Flow::Ready, emitted) if flush.is_some() => {
                    (self.alignment.flushed, worked) = (position + 1, worked || emitted)
                }
                (Flow::Pending, false) => return Ok(Activity::Waiting),
                (Flow::More, _) if position > 0 => return Ok(Activity::Worked),
                _ => worked = true,
            }
        }
    }

    /// Queues the watermarks that the end of a grace period has raised, and returns whether there are any.
    fn tick_frontiers(&mut self, now: Timestamp) -> bool {
        let queue = &mut self.nodes[0].queue;
        for (input, merger) in self.mergers.iter_mut().enumerate() {
            queue.extend(
                merger
                    .tick(now)
                    .map(|watermark| (input, AnyBatch::of_control_messages([watermark]))),
            );
        }
        !queue.is_empty()
    }

    /// Lets go of the batches that were held until their firing had passed through every step.
    fn release(&mut self) {
        if std::mem::take(&mut self.holding) {
            let full = self
                .held
                .iter_mut()
                .enumerate()
                .filter(|(_, batches)| !batches.is_empty());
            self.outbox.extend(
                full.map(|(link, batches)| (link, Message::Batches(std::mem::take(batches)))),
            );
        }
    }

    fn finish(&mut self, now: Timestamp) -> Result<Activity> {
        if !self.live.is_empty() {
            for position in &mut self.live {
                let node = &mut self.nodes[position];
                Error::catch(|| node.operator.finish())
                    .map_err(|error| error.in_step(&node.label))?;
            }
            self.snapshot(None, now)?;
            self.outbox
                .extend((0..self.held.len()).map(|link| (link, Message::End)));
        }
        Ok(Activity::Finished)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.look();
        self.probe.doing.store(IDLE, Relaxed);
        for (position, mut node) in self.nodes.drain(..).enumerate() {
            // User code may panic again here. The job has its result already.
            _ = Error::catch(|| {
                if self.live.contains(&position) {
                    node.operator.abandon();
                }
                drop(node);
                Ok(())
            });
        }
    }
}
