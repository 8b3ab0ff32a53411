//! The *leader* of a cluster job, which feeds events to the checkpoint protocol and carries out its
//! actions. The *engine* (the cluster system, such as Flink) triggers and stores the checkpoints.
//!
//! A *worker* is a process that runs one parallel instance of a stage (a chain of steps between two
//! shuffles). The *client* is the program that submitted the job. An *attempt* is one run of the
//! job, from a start or a restore until the job ends or fails. A *manifest* describes one
//! checkpoint. To *drain* a job is to end its sources, fire every window and finish for good.
//!
//! A step's keyed state is stored as a log of changes, and `pieces` lists the stored parts of that
//! log, which are called *segments*. A job's *last* checkpoint (`is_last`) is the one at which it
//! finishes for good. A *local runner* runs a job in one process. `Plan::promises` gives the
//! delivery guarantee of each sink.

mod events;
mod recovery;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use panewise_runner::checkpoint::manifest::Phase;
use panewise_runner::checkpoint::matching;
use panewise_runner::environment::Environment;
use panewise_runner::metrics::RemoteMetrics;
use panewise_runner::plan::Plan;
use panewise_runner::protocol::{
    Action, AlignedBarrier, Checkpoint, Event, JobInfo, Protocol, StorageOwner,
};
use panewise_runner::sinks::{self, Sinks};
use panewise_sdk::checkpoint::{Attempt, Encoded, Notifier, Remote};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Result, WakeupReply};

use crate::client::{ClientLink, JobEvent};
use crate::messages::{self, AttemptIds, Command, Transport, WorkerReport};
use events::EventSender;
pub use recovery::EngineCheckpoint;
use recovery::{LeaderState, Recovery};

/// How long the leader gathers the workers' metrics before it sends them to the client.
const METRICS_DELAY: Duration = Duration::from_millis(250);

/// The one process of a cluster job that starts the workers, builds the manifests and commits the
/// sinks.
///
/// The checkpoint numbers that its methods take are the engine's.
pub struct Leader {
    plan: Arc<Plan>,
    /// The wall clock, disk and memory of this process.
    environment: Arc<dyn Environment>,
    /// The connection through which the engine carries commands to the workers.
    transport: Arc<dyn Transport>,
    /// The connection that carries metrics, log messages and output to the client.
    events: Arc<EventSender>,
    /// The context that the sinks are called with.
    attempt: Attempt,
    /// The attempt's numbers, which also convert the engine's checkpoint numbers to Panewise's.
    ids: AttemptIds,
    /// The state machine that decides when to store a checkpoint and when to commit the sinks.
    protocol: Protocol,
    /// For each step, the latest checkpoint whose output the step had published when the workers
    /// started.
    published_at_start: Vec<u64>,
    /// The leader's state for the checkpoint that is being taken.
    state_to_store: Vec<u8>,
    /// The latest metrics of each worker.
    worker_metrics: BTreeMap<usize, RemoteMetrics>,
    /// When the sum of the workers' metrics is due to be sent, or `None` if nothing has changed.
    metrics_due: Option<Timestamp>,
    /// Whether the workers have been told to drain, by the leader or by the end of the engine's
    /// input.
    is_draining: bool,
    /// Whether the workers have been told that the job will stop at a coming checkpoint.
    is_stop_prepared: bool,
    wants_checkpoint: bool,
    is_finishing: bool,
    /// Whether the engine has ended the input of every worker.
    has_input_ended: bool,
    /// The engine's first checkpoint after the input has ended. The leader's state in that
    /// checkpoint records that the job's last output has been committed.
    closing_checkpoint: Option<u64>,
    has_ended: bool,
}

impl Leader {
    /// Restores the job, commits the restored checkpoint's output in case that output is still
    /// unpublished, and starts the workers.
    ///
    /// Without a checkpoint of the engine's, the job starts from a local runner's checkpoint if the
    /// options name one, and otherwise from scratch.
    pub fn start(
        plan: Arc<Plan>,
        environment: Arc<dyn Environment>,
        transport: Arc<dyn Transport>,
        client: Arc<dyn ClientLink>,
        restored: Option<EngineCheckpoint<'_>>,
    ) -> Result<Self> {
        let events = Arc::new(EventSender::new(&plan, client));
        let mut attempt = leader_attempt(&plan, &*environment, &events);
        let recovery = Recovery::new(&plan, &mut attempt, restored)?;

        // `matched.steps` has the restored state of each step of the pipeline.
        let mut steps = recovery.matched.steps.clone();
        if recovery.local_store.is_some() {
            // The workers copy the keyed-state log of the local runner's checkpoint into the
            // engine's storage, and report the copies as new segments.
            for step in &mut steps {
                step.pieces.clear();
            }
        }
        // These are the flags that act only once, such as `--drop-state`. `token` is the attempt's
        // random id.
        let applied_flags = matching::state_flags(&plan.options().checkpoints).collect();
        let job = JobInfo::new(&plan, attempt.token, applied_flags, StorageOwner::Engine);
        let checkpoint = Checkpoint {
            manifest: recovery.restored.manifest.clone(),
            steps,
        };
        let (protocol, actions) = Protocol::start(job, checkpoint, recovery.restored.is_committed);
        let mut leader = Self {
            // A job without stages has no worker to report that it has finished.
            wants_checkpoint: plan.stages().is_empty(),
            plan,
            environment,
            transport,
            events,
            attempt,
            ids: recovery.ids,
            protocol,
            published_at_start: Vec::new(),
            state_to_store: Vec::new(),
            worker_metrics: BTreeMap::new(),
            metrics_due: None,
            is_draining: false,
            is_stop_prepared: false,
            is_finishing: false,
            has_input_ended: false,
            closing_checkpoint: None,
            has_ended: false,
        };
        leader.execute(actions)?;
        leader.published_at_start = sinks::published(&leader.plan, &*leader.attempt.disk)?;
        leader.start_workers(&recovery)?;
        Ok(leader)
    }

    fn start_workers(&mut self, recovery: &Recovery) -> Result<()> {
        let restored = self.ids.restored;
        if restored > 0 {
            self.events.send(JobEvent::Notice(format!(
                "resuming from checkpoint {restored}"
            )))?;
        }
        let counts = recovery
            .matched
            .steps
            .iter()
            .map(|step| step.counts)
            .collect();
        self.events.send(JobEvent::Started { restored, counts })?;
        self.events.flush()?;

        let phase = recovery.restored.manifest.phase;
        if phase.is_last() {
            self.is_finishing = true;
            self.wants_checkpoint = false;
            return self.broadcast(&Command::StayIdle);
        }
        for (stage, stage_plan) in self.plan.stages().iter().enumerate() {
            for index in 0..stage_plan.instances {
                let start = recovery.worker_start(&self.plan, stage, index);
                Command::Start(start).send(&self.plan, stage, index, &*self.transport)?;
            }
        }
        if phase == Phase::Draining {
            self.drain()?;
        }
        Ok(())
    }

    /// Returns whether the engine should take a checkpoint now, without waiting for its interval.
    pub fn wants_checkpoint(&self) -> bool {
        self.wants_checkpoint
    }

    /// Returns whether the job's last output is committed, so that the engine should end every
    /// input.
    pub fn is_finishing(&self) -> bool {
        self.is_finishing
    }

    /// Returns whether the job has finished for good, and needs no more checkpoints.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Tells the workers to end their sources, so that every window fires and the job finishes.
    pub fn drain(&mut self) -> Result<()> {
        if self.is_draining {
            return Ok(());
        }
        self.is_draining = true;
        self.broadcast(&Command::Drain)
    }

    /// Tells the workers that the job will be stopped at a coming checkpoint.
    pub fn prepare_stop(&mut self) -> Result<()> {
        if self.is_stop_prepared {
            return Ok(());
        }
        self.is_stop_prepared = true;
        self.broadcast(&Command::PrepareStop)
    }

    /// Notes that the engine has ended the input of every worker.
    pub fn end_input(&mut self) {
        self.has_input_ended = true;
    }

    /// Sends the metrics if they are due, and fails if output must go to a client that has gone.
    /// Call this several times a second.
    pub fn tick(&mut self) -> Result<()> {
        self.events.check_client()?;
        if self
            .metrics_due
            .is_some_and(|due| due <= self.environment.now())
        {
            self.send_metrics()?;
        }
        Ok(())
    }

    /// Takes a record that a worker has sent to
    /// [`Destination::Leader`](crate::Destination::Leader).
    pub fn receive(&mut self, record: Vec<u8>) -> Result<()> {
        match messages::decode_control(record)? {
            WorkerReport::Event(event) => self.events.send(event)?,
            WorkerReport::WantsCheckpoint => self.wants_checkpoint = !self.has_input_ended,
            WorkerReport::Wakeup(reply) => self.forward_wakeup(reply)?,
            WorkerReport::Metrics { worker, metrics } => {
                self.worker_metrics.insert(worker, metrics);
                self.metrics_due
                    .get_or_insert(self.environment.now() + METRICS_DELAY);
            }
            WorkerReport::Snapshot {
                worker,
                snapshot,
                is_draining,
            } => {
                self.is_draining |= is_draining;
                self.handle(Event::TaskSnapshot {
                    task: worker,
                    snapshot,
                })?;
                if self.protocol.have_all_tasks_finished() {
                    self.wants_checkpoint = true;
                }
            }
        }
        Ok(())
    }

    /// Takes a barrier that has come from every worker, and returns the state for the engine to
    /// store.
    pub fn snapshot(&mut self, checkpoint: u64, is_savepoint: bool) -> Result<Vec<u8>> {
        // A restore does not repeat the output before the barrier, so the client must have received
        // that output first.
        self.send_metrics()?;
        self.events.flush()?;
        if self.has_input_ended {
            self.closing_checkpoint.get_or_insert(checkpoint);
        }
        // An engine need not say when a savepoint is stored, unless the job stops there. So the
        // leader asks for another checkpoint, which commits the savepoint's output.
        self.wants_checkpoint = is_savepoint && !self.has_input_ended && !self.is_stop_prepared;
        // These count the records that each sink's server has rejected during commits.
        let commit_counts = self
            .plan
            .metrics()
            .lock()
            .commit_counts(self.plan.graph().steps().len());
        self.handle(Event::BarrierAligned(AlignedBarrier {
            id: self.ids.checkpoint_id(checkpoint),
            time: self.environment.now(),
            is_draining: self.is_draining,
            stops: false,
            commit_counts,
        }))?;
        Ok(std::mem::take(&mut self.state_to_store))
    }

    /// Takes the engine's notice that a checkpoint is stored, and commits its output.
    pub fn checkpoint_stored(&mut self, checkpoint: u64) -> Result<()> {
        self.handle(Event::CheckpointStored {
            id: self.ids.checkpoint_id(checkpoint),
        })?;
        if self
            .closing_checkpoint
            .is_some_and(|closing| closing <= checkpoint)
        {
            self.handle(Event::CommitRecorded)?;
        }
        if self.protocol.have_all_tasks_finished() {
            self.wants_checkpoint = !self.protocol.latest().is_last();
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        let actions = self.protocol.handle(event);
        self.execute(actions)
    }

    fn execute(&mut self, actions: Vec<Action>) -> Result<()> {
        for action in actions {
            match action {
                Action::Store {
                    checkpoint,
                    is_committed,
                } => {
                    self.state_to_store = LeaderState {
                        manifest: &checkpoint.manifest,
                        is_committed,
                    }
                    .encode()?;
                }
                // The commit is recorded in the leader's state of any later checkpoint. After the
                // job's last checkpoint, `is_finishing` makes the engine end the input and take one
                // more checkpoint.
                Action::RecordCommit(checkpoint) => self.is_finishing = checkpoint.is_last(),
                // The engine itself tells the workers that the checkpoint is stored, and they run
                // their own commit callbacks, such as acknowledgements to a broker.
                Action::Acknowledge(checkpoint) => {
                    let id = checkpoint.manifest.id;
                    let new_segments = checkpoint
                        .manifest
                        .segments()
                        .filter(|segment| segment.checkpoint == id);
                    let bytes = new_segments.map(|segment| segment.bytes).sum();
                    // The commit may have counted rejects (dead letters), so the metrics are made
                    // due now.
                    self.metrics_due = Some(Timestamp::MIN);
                    self.send_metrics()?;
                    self.events
                        .send(JobEvent::CheckpointCommitted { id, bytes })?;
                }
                // The engine removes its own old checkpoints.
                Action::Prune { .. } => {}
                Action::End(ending) => {
                    self.send_metrics()?;
                    self.events.send(JobEvent::Ended(ending))?;
                    self.events.flush()?;
                    self.has_ended = true;
                }
                _ => Sinks {
                    plan: &self.plan,
                    attempt: &self.attempt,
                }
                .execute(&action, &self.published_at_start)?,
            }
        }
        Ok(())
    }

    fn broadcast(&self, command: &Command) -> Result<()> {
        for stage in 0..self.plan.stages().len() {
            command.broadcast(&self.plan, stage, &*self.transport)?;
        }
        Ok(())
    }

    /// Passes a wakeup reply on to every stage that sends to the reply's step. As in Flink, an
    /// *idle* sender has no input, and is left out of its receivers' watermarks. When the sender
    /// resumes, the reply tells it which watermark its receiver has reached.
    fn forward_wakeup(&self, reply: WakeupReply) -> Result<()> {
        for (stage, stage_plan) in self.plan.stages().iter().enumerate() {
            if stage_plan
                .nodes
                .iter()
                .any(|node| node.target_stage.is_some() && node.step == reply.step)
            {
                Command::Wakeup(reply).broadcast(&self.plan, stage, &*self.transport)?;
            }
        }
        Ok(())
    }

    /// Sends the sum of all metrics to the client, if any has changed.
    fn send_metrics(&mut self) -> Result<()> {
        if self.metrics_due.take().is_none() {
            return Ok(());
        }
        let mut sum = RemoteMetrics::default();
        for metrics in self.worker_metrics.values() {
            sum += metrics;
        }
        let commit_counts = self
            .plan
            .metrics()
            .lock()
            .commit_counts(self.plan.graph().steps().len());
        for sink in self.plan.promises() {
            sum.steps.entry(sink.index).or_default().counts += commit_counts[sink.index];
        }
        let finished_readers = |step| sum.steps.get(&step).map_or(0, |step| step.finished_readers);
        // A job that reads only what is new since its last run stops once this flag is set.
        sum.has_caught_up = self.plan.has_read_all(finished_readers);
        self.events.send(JobEvent::Metrics(sum))
    }
}

/// Returns the context of the leader's attempt. Log messages, and output that only the client can
/// write, are sent to the client.
fn leader_attempt(
    plan: &Plan,
    environment: &dyn Environment,
    events: &Arc<EventSender>,
) -> Attempt {
    let notices = Arc::clone(events);
    let notify: Notifier =
        Arc::new(move |notice| _ = notices.send(JobEvent::Notice(notice.into())));
    // The only output that the leader itself writes is the records that a sink rejects during a
    // commit (dead letters). The client must have received those before the commit ends.
    let output = Arc::clone(events);
    let send = move |step, bytes| {
        output.send(JobEvent::Output {
            step,
            bytes: Encoded(bytes),
        })?;
        output.flush()
    };
    let mut attempt = plan.new_attempt(environment, &notify);
    // `Remote` is the context of one process of a cluster job. Its number identifies the process.
    // The leader has 0, and the workers count from 1.
    attempt.remote = Some(Remote::new(0, send));
    attempt
}
