//! A worker's stage once the leader has started it.
//!
//! At a barrier the stage flushes, puts its keyed-state records into the engine's store, and sends
//! the rest of its snapshot to the leader, ahead of the barrier.
//!
//! A *worker* runs one parallel instance of a stage (a chain of steps between two shuffles). The
//! *leader* is the one process of a cluster job that starts the workers and commits the sinks. The
//! *engine* is the cluster system that runs the job, such as Flink. The *client* is the program
//! that submitted the job. An *attempt* is one run of the job, from a start or a restore until the
//! job ends or fails.
//!
//! A step's keyed state is stored as a log of changes, and `pieces` lists the stored parts of that
//! log, which are called *segments*. To *drain* a job is to end its sources, so that every window
//! fires. A sink's `receipts` describe the output that it has staged, and `items` is a step's list
//! state. A *commit callback* runs once a checkpoint is stored, for example to acknowledge messages
//! to a broker.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use panewise_runner::checkpoint::manifest::StepState;
use panewise_runner::checkpoint::store::CheckpointStore;
use panewise_runner::restore::restore_stage;
use panewise_runner::stage::{Activity, Stage, StageSnapshot};
use panewise_sdk::checkpoint::{
    Attempt, Barrier, CommitCallback, Encoded, KeyGroups, Notifier, Remote, Replay,
};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::Epoch;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::reporting::Reporter;
use super::{Input, Progress, WorkerContext, WorkerId};
use crate::client::JobEvent;
use crate::messages::{self, AttemptIds, Command, Link, WorkerReport, WorkerStart};
use crate::state_log::{KeyedStateStore, StateLog};

/// An input that the engine waits for an answer to.
#[derive(Clone, Copy)]
enum Request {
    Barrier { checkpoint: u64 },
    End,
}

/// One running instance of a stage, with its connections to the engine.
pub(super) struct RunningStage {
    stage: Stage,
    /// The context that the stage's operators share.
    attempt: Attempt,
    /// The attempt's numbers, which also convert the engine's checkpoint numbers to Panewise's.
    ids: AttemptIds,
    /// The connection to each instance of the later stages that this stage sends to.
    links: Vec<Link>,
    /// The stage's keyed state in the engine's store.
    log: StateLog,
    reporter: Reporter,
    /// The outcome of the latest call of `Stage::work`, or `None` if input has come since.
    activity: Option<Activity>,
    /// The barrier or the end of the input that the worker has yet to answer.
    request: Option<Request>,
    /// The commit callbacks that no barrier has followed yet, each with the position of its step.
    new_callbacks: Vec<(usize, CommitCallback)>,
    is_draining: bool,
    is_finished: bool,
    has_asked_for_checkpoint: bool,
}

impl RunningStage {
    /// Builds the stage, and restores its state.
    pub(super) fn start(
        context: &WorkerContext,
        start: &WorkerStart,
        store: Box<dyn KeyedStateStore>,
    ) -> Result<Self> {
        let WorkerId { stage, index } = context.id;
        let plan = &*context.plan;
        let attempt = worker_attempt(context, start.ids);
        let groups = KeyGroups::of_instance(index, plan.stages()[stage].instances);
        let mut running = Self {
            stage: Stage::new(plan, stage, index, &attempt)?,
            attempt,
            ids: start.ids,
            links: messages::links(plan, stage, index)?,
            log: StateLog::new(store, plan.root(stage), groups),
            reporter: Reporter::new(),
            activity: None,
            request: None,
            new_callbacks: Vec::new(),
            is_draining: false,
            is_finished: false,
            has_asked_for_checkpoint: false,
        };
        running.restore(context, start)?;
        Ok(running)
    }

    fn restore(&mut self, context: &WorkerContext, start: &WorkerStart) -> Result<()> {
        let WorkerId { stage, index } = context.id;
        let plan = &*context.plan;
        // The root is the stage's first step. Only the root can be a source or have keyed state.
        let root = plan.root(stage);
        let root_step = plan.stages()[stage].nodes[0].step;
        let state = &start.state.steps[root_step];
        if start.is_resumed
            && let StepBody::Source(source) = &root.body
        {
            // The leader has updated the positions. This call only lets the source know that it
            // resumes.
            Error::catch(|| source.update(&state.items, plan.split_request(root_step)))
                .map_err(|error| error.in_step(&root.label))?;
        }
        let is_keyed = root.grouping.is_some() || root.state.is_some();
        if is_keyed && state.pieces.is_empty() && self.ids.restored_by_engine > 0 {
            // The checkpoint lists no keyed state for this step. The engine may still hold state
            // that the user has dropped with `--drop-state`, so all entries from before this
            // attempt are removed.
            self.log.trim(self.ids.attempt)?;
        }
        // The job may start from a checkpoint that a single-process runner wrote. Its keyed state
        // is then read from there, and copied into the engine's store.
        let local_store = match &start.import_from {
            Some(location) => Some(CheckpointStore::open(
                location,
                Arc::clone(&self.attempt.disk),
            )?),
            None => None,
        };
        let replay = |state: &StepState, groups, visit: Replay<'_>| match &local_store {
            Some(store) => store.replay(&state.pieces, groups, visit),
            None => self.log.replay(&state.pieces, groups, visit),
        };
        restore_stage(
            plan,
            &mut self.stage,
            (stage, index),
            &start.state,
            &self.attempt,
            &replay,
        )?;
        if let Some(store) = &local_store {
            self.log.import(self.ids.attempt, store, &state.pieces)?;
        }
        Ok(())
    }

    pub(super) fn accepts_input(&self) -> bool {
        let Some(activity) = self.activity else {
            return false;
        };
        self.request.is_none()
            && (activity == Activity::NeedsInput || self.is_finished || self.stage.reads_source())
    }

    /// Returns the wall-clock time at which the stage wants to work even without input.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.is_finished {
            None
        } else {
            self.stage.deadline()
        }
    }

    pub(super) fn receive(&mut self, context: &WorkerContext, input: Input) -> Result<()> {
        self.activity = None;
        match input {
            Input::Record(record) => match messages::sender_of(&record) {
                Some(sender) => {
                    let message = messages::decode_data(&context.plan, context.id.stage, &record)?;
                    self.stage.push(sender, message);
                }
                None => self.obey(messages::decode_control(record)?),
            },
            Input::Barrier { checkpoint, stops } => {
                if stops {
                    self.obey(Command::PrepareStop);
                }
                // A barrier that `closes` makes sinks finish all that they could publish, such as
                // open files.
                let closes = self.attempt.stopping.load(SeqCst);
                // The engine stops the job itself, so the stage is not told to.
                self.stage.begin_checkpoint(Barrier {
                    id: self.ids.checkpoint_id(checkpoint),
                    closes,
                    stops: false,
                });
                // This call clears any step's request for an early checkpoint.
                self.attempt.budget.note_checkpoint();
                self.request = Some(Request::Barrier { checkpoint });
            }
            Input::End => {
                self.is_draining = true;
                self.request = Some(Request::End);
            }
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Drain => self.is_draining = true,
            Command::PrepareStop => self.attempt.stopping.store(true, SeqCst),
            // This stage has stopped being idle, and the reply has a receiver's watermark.
            Command::Wakeup(reply) => self.attempt.wakeup_replies.add(reply),
            Command::Start(_) | Command::StayIdle => {}
        }
    }

    /// Works on about one batch, sends the resulting records, and answers the engine's request if
    /// that is possible.
    pub(super) fn work(&mut self, context: &WorkerContext, waker: &Waker) -> Result<Progress> {
        let now = context.environment.now();
        let mut activity = Activity::Finished;
        if !self.is_finished {
            activity = self.stage.work(now, waker, self.is_draining)?;
            self.is_finished = activity == Activity::Finished;
        }
        self.activity = Some(activity);
        self.send_output(context)?;

        let mut wants_checkpoint = false;
        if let Some(snapshot) = self.stage.take_snapshot() {
            self.reporter.report(context, &mut self.stage, now)?;
            self.hand_over(context, snapshot)?;
        } else if self.reporter.is_due(now) {
            wants_checkpoint = self.reporter.report(context, &mut self.stage, now)?;
        }
        // A source or a sink asks for an early checkpoint by setting a flag on the memory budget,
        // which all steps share. The reporter asks for one if an at-most-once sink holds new
        // output.
        if (wants_checkpoint || self.attempt.budget.wants_checkpoint())
            && !self.has_asked_for_checkpoint
        {
            self.has_asked_for_checkpoint = true;
            WorkerReport::WantsCheckpoint.send(&*context.transport)?;
        }

        match self.request {
            Some(Request::Barrier { checkpoint })
                if self.is_finished || !self.stage.is_checkpointing() =>
            {
                for (step, callback) in self.new_callbacks.drain(..) {
                    context.callbacks.add(
                        checkpoint,
                        context.plan.graph().steps()[step].label.clone(),
                        callback,
                    );
                }
                self.has_asked_for_checkpoint = false;
                self.request = None;
                self.activity = None;
                Ok(Progress::BarrierPassed)
            }
            Some(Request::End) if self.is_finished => {
                self.request = None;
                Ok(Progress::Ended)
            }
            _ if activity == Activity::Worked => Ok(Progress::Worked),
            _ => Ok(Progress::Idle),
        }
    }

    fn send_output(&mut self, context: &WorkerContext) -> Result<()> {
        while let Some((link, message)) = self.stage.outbox().pop_front() {
            self.links[link].send(&context.plan, &message, &*context.transport)?;
        }
        for notice in self.stage.notices().drain(..) {
            (self.attempt.notify)(&notice);
        }
        // Each reply tells a sender that has stopped being idle what this stage's watermark is.
        for reply in self.stage.wakeup_replies().drain(..) {
            WorkerReport::Wakeup(reply).send(&*context.transport)?;
        }
        Ok(())
    }

    /// Gives a snapshot's records to the engine, and the rest to the leader.
    fn hand_over(&mut self, context: &WorkerContext, snapshot: StageSnapshot) -> Result<()> {
        let StageSnapshot {
            checkpoint,
            mut task,
            records,
            callbacks,
            ..
        } = snapshot;
        for segment in records.into_segments() {
            self.log.append(checkpoint, &segment?, task.groups)?;
        }
        // `needs_since` is the oldest checkpoint whose records the step still needs.
        self.log.trim(task.steps[0].needs_since)?;
        task.steps[0].state.pieces = self.log.take_new_segments();
        // Sealing makes the output that a sink has staged durable. Only this process can do that
        // for its own writers. The `Epoch` only carries the sink's state to the sink.
        for snapshot in &task.steps {
            let step = &context.plan.graph().steps()[snapshot.step];
            let StepState {
                items, receipts, ..
            } = &snapshot.state;
            if let StepBody::Sink(_, sink) = &step.body
                && !(items.is_empty() && receipts.is_empty())
            {
                let epoch = Epoch::new(&self.attempt, receipts, items, false);
                Error::catch(|| sink.seal(&epoch)).map_err(|error| error.in_step(&step.label))?;
            }
        }
        self.new_callbacks.extend(callbacks);
        let is_draining = self.is_draining && self.stage.reads_source();
        WorkerReport::Snapshot {
            worker: context.number(),
            snapshot: task,
            is_draining,
        }
        .send(&*context.transport)
    }
}

/// Returns the context of a worker's attempt. Log messages, and output that only the client can
/// write, are sent through the leader to the client.
fn worker_attempt(context: &WorkerContext, ids: AttemptIds) -> Attempt {
    let transport = Arc::clone(&context.transport);
    let notify: Notifier = Arc::new(move |notice| {
        _ = WorkerReport::Event(JobEvent::Notice(notice.into())).send(&*transport)
    });
    let transport = Arc::clone(&context.transport);
    let send = move |step, bytes| {
        WorkerReport::Event(JobEvent::Output {
            step,
            bytes: Encoded(bytes),
        })
        .send(&*transport)
    };
    let mut attempt = context.plan.new_attempt(&*context.environment, &notify);
    attempt.number = ids.attempt;
    // All the processes of an attempt use the leader's token, which is the attempt's random id.
    attempt.token = ids.token;
    attempt.restored = ids.restored;
    // `Remote` is the context of one process of a cluster job. The leader is process 0.
    attempt.remote = Some(Remote::new(context.number() as u32 + 1, send));
    attempt
}
