//! Runs one attempt on the simulated cluster, as a loop. In each iteration one randomly chosen
//! thing happens, such as a worker processing a record.
//!
//! An *attempt* is one run of the job, from a start or restore. The *engine* stands for a system
//! such as Flink, which carries records, aligns barriers and stores checkpoints. A *worker* runs
//! one instance of a *stage*, which is the pipeline's steps between two shuffles. The *leader*
//! drives the checkpoint protocol and commits the sinks. The *client* is the program that submitted
//! the job. A *zombie* is a leader that has been replaced but is still running. A *fault* is a
//! failure that the simulation injects.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use panewise_cluster::{
    Client, Destination, EngineCheckpoint, Input, Layout, Leader, Progress, Worker, WorkerId,
    receiver_of,
};
use panewise_runner::environment::Environment;
use panewise_runner::options::RunOptions;
use panewise_runner::plan::{Placement, Plan, Submission};
use panewise_runner::status::Ending;
use panewise_sdk::checkpoint::KeyGroups;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Pipeline, Result};
use rand::Rng;

use super::network::{Inbox, Outbox, Packet};
use super::storage::{KeyedState, StoredCheckpoint};
use super::{Engine, Zombie};
use crate::simulation::BuildJob;
use crate::simulation::process::{Process, SharedSimulation};

/// An attempt that takes more iterations than this is taken to hang.
const MAX_ITERATIONS: u32 = 5_000_000;

/// How an attempt has ended without an error.
pub(super) enum Outcome {
    /// The attempt has found that an earlier attempt finished the job.
    AlreadyFinished,
    /// The engine has replaced the leader, and the old one may still commit.
    LeaderReplaced,
    /// The attempt has finished the job, been stopped or crashed.
    Other,
}

/// The purpose of a barrier.
#[derive(Clone, Copy, PartialEq)]
enum BarrierKind {
    Checkpoint,
    /// A savepoint. The workers and the leader get no notice that it is stored.
    Savepoint,
    /// A savepoint at which the job stops.
    Stop,
}

/// The checkpoint that is being taken.
struct InProgress {
    checkpoint: StoredCheckpoint,
    kind: BarrierKind,
    /// Whether the engine gives the checkpoint up at some random point.
    is_doomed: bool,
    /// Whether the barrier has reached the leader, which is the last to get it.
    is_complete: bool,
    /// Whether the barrier follows the end of the input.
    is_after_end: bool,
}

/// A worker, with the channels and the state that the engine keeps for it.
struct WorkerNode {
    id: WorkerId,
    worker: Worker,
    inbox: Inbox,
    outbox: Arc<Outbox>,
    state: KeyedState,
    /// The latest barrier that the worker has been given.
    barrier: u64,
    /// Whether the worker has passed the barrier of a stop.
    is_stopped: bool,
}

/// The engine's notice that a checkpoint is stored, on its way to a worker or to the leader.
struct Notice {
    /// The number of the worker, or `None` for the leader.
    worker: Option<usize>,
    checkpoint: u64,
}

/// The leader, the workers and the engine's bookkeeping for one attempt.
pub(super) struct Attempt<'a> {
    engine: &'a mut Engine,
    /// The clock, the disk and the faults of all the attempt's processes.
    machine: Process,
    client: Arc<Client>,
    leader: Leader,
    leader_inbox: Inbox,
    leader_outbox: Arc<Outbox>,
    workers: Vec<WorkerNode>,
    in_progress: Option<InProgress>,
    next_checkpoint_at: Timestamp,
    notices: Vec<Notice>,
    has_ended_input: bool,
}

/// Plans the job as one process of the cluster does.
fn plan_in_new_process(build: BuildJob<'_>, options: &RunOptions) -> Result<Plan> {
    let pipeline = Pipeline::new();
    build(&pipeline);
    let placement = Placement::Cluster(Submission::Attached);
    let tuning = panewise_cluster::tuning(options);
    // The parallelism of 1 is a placeholder, until a `Layout` (the number of instances of each
    // stage) is applied. The empty map defers asking the sources for their splits until they are
    // read.
    let mut plan = Plan::new(
        pipeline.graph()?,
        1,
        tuning,
        options,
        placement,
        Some(&BTreeMap::new()),
    )?;
    // Keep operators from using random seeds of their own.
    plan.make_repeatable();
    Ok(plan)
}

impl<'a> Attempt<'a> {
    /// Starts the leader and the workers from the engine's latest checkpoint.
    pub(super) fn start(
        simulation: &Arc<SharedSimulation>,
        engine: &'a mut Engine,
        build: BuildJob<'_>,
        options: &RunOptions,
    ) -> Result<Self> {
        // `submitted` is the client's plan. The leader and each worker build the pipeline again.
        let submitted = Arc::new(plan_in_new_process(build, options)?);
        panewise_cluster::check_plan(&submitted)?;
        let layout = Layout::new(&submitted, options.parallelism.unwrap_or(1))?;
        let machine = Process::new(simulation, layout.apply(&submitted)?, None);
        // The whole cluster runs on this thread, so it need not take turns with other simulated
        // processes.
        machine.stop_taking_turns();
        let environment: Arc<dyn Environment> = Arc::new(machine.clone());
        let new_plan = || {
            layout
                .apply(&plan_in_new_process(build, options)?)
                .map(Arc::new)
        };

        let ids: Vec<WorkerId> = WorkerId::all(&machine.plan).collect();
        let mut workers = Vec::new();
        for &id in &ids {
            let stages = machine.plan.stages();
            let groups = KeyGroups::of_instance(id.index, stages[id.stage].instances);
            let stored = engine
                .latest_stored
                .as_ref()
                .and_then(|checkpoint| checkpoint.stages.get(&id.stage));
            let mut entries = stored.cloned().unwrap_or_default();
            // Keep the key groups that this worker owns. `groups` has one bit for each.
            entries.retain(|&(group, _), _| (groups.0 >> group) & 1 == 1);
            let state = KeyedState(Rc::new(RefCell::new(entries)));
            let outbox = Arc::new(Outbox::default());
            let worker = Worker::new(
                new_plan()?,
                id,
                Arc::clone(&environment),
                outbox.clone(),
                Box::new(state.clone()),
            );
            let senders = (0..ids.len()).filter(|&other| {
                stages[ids[other].stage]
                    .target_stages()
                    .any(|target_stage| target_stage == id.stage)
            });
            let inbox = Inbox::new(senders);
            workers.push(WorkerNode {
                id,
                worker,
                inbox,
                outbox,
                state,
                barrier: 0,
                is_stopped: false,
            });
        }

        // The closure discards the job's notices to the user.
        let client = Arc::new(Client::new(
            submitted,
            machine.control.clone(),
            &(Arc::new(|_: &str| {}) as _),
        ));
        let leader_outbox = Arc::new(Outbox::default());
        let restored = engine
            .latest_stored
            .as_ref()
            .map(|checkpoint| EngineCheckpoint {
                id: checkpoint.id,
                leader_state: &checkpoint.leader_state,
            });
        let leader = Leader::start(
            new_plan()?,
            environment,
            leader_outbox.clone(),
            client.clone(),
            restored,
        )?;
        let mut attempt = Self {
            engine,
            next_checkpoint_at: machine.now(),
            machine,
            client,
            leader,
            leader_inbox: Inbox::new(0..ids.len()),
            leader_outbox,
            workers,
            in_progress: None,
            notices: Vec::new(),
            has_ended_input: false,
        };
        attempt.route(None);
        Ok(attempt)
    }

    /// Makes one random thing happen in each iteration, until the attempt ends. Each iteration
    /// takes 500 simulated microseconds.
    pub(super) fn run(mut self) -> Result<Outcome> {
        for _ in 0..MAX_ITERATIONS {
            if !self.machine.is_alive() {
                return Ok(Outcome::Other);
            }
            self.machine.simulation.pass_time(500);
            match self.machine.random_below(20) {
                0 => {
                    if let Some(outcome) = self.advance_checkpoint()? {
                        return Ok(outcome);
                    }
                }
                1 => self.deliver_notice()?,
                // `inject_faults` returns true if the next disk call should fail. Here that fault
                // replaces the leader instead.
                2 if self.machine.inject_faults()? => return Ok(self.replace_leader()),
                2 => self.wake_zombie(),
                3..8 => self.run_leader()?,
                _ if self.workers.is_empty() => {}
                _ => self.run_worker(self.machine.random_below(self.workers.len()))?,
            }
        }
        self.machine.simulation.state().faults_left = 0;
        Err(
            Error::refused("never_ends", "the simulated job does not end")
                .help("give it finite inputs that wait for nothing"),
        )
    }

    /// Returns true at random. The probability is the engine's `unreliability`: its chance of
    /// aborting a checkpoint, or of losing or repeating a notice.
    fn is_unlucky(&self) -> bool {
        self.machine
            .simulation
            .state()
            .random
            .random_bool(self.engine.unreliability)
    }

    /// Returns the number of the checkpoint in progress. Any other barrier has been aborted.
    fn live_barrier(&self) -> Option<u64> {
        self.in_progress
            .as_ref()
            .map(|in_progress| in_progress.checkpoint.id)
    }

    /// Moves the records that a worker or the leader (`None`) has sent into their channels.
    fn route(&mut self, sender: Option<usize>) {
        let outbox = sender.map_or(&self.leader_outbox, |worker| &self.workers[worker].outbox);
        for (destination, record) in outbox.take() {
            let Destination::Stage(stage) = destination else {
                self.leader_inbox.push(sender, Packet::Record(record));
                continue;
            };
            let index =
                receiver_of(&record, self.machine.plan.stages()[stage].instances).unwrap_or(0);
            if let Some(node) = self
                .workers
                .iter_mut()
                .find(|node| node.id == WorkerId { stage, index })
            {
                node.inbox.push(sender, Packet::Record(record));
            }
        }
    }

    /// Sends a barrier or the end of the input through all of a sender's channels. The sender
    /// `None` is the control channel, which carries the leader's commands and what the engine
    /// injects.
    fn broadcast(&mut self, sender: Option<usize>, packet: &Packet) {
        for node in &mut self.workers {
            node.inbox.push(sender, packet.clone());
        }
        self.leader_inbox.push(sender, packet.clone());
    }

    fn run_worker(&mut self, number: usize) -> Result<()> {
        // `choice` picks the channel that the inbox tries first.
        let choice = self.machine.random_below(64);
        let live_barrier = self.live_barrier();
        let is_stop = self
            .in_progress
            .as_ref()
            .is_some_and(|in_progress| in_progress.kind == BarrierKind::Stop);
        let node = &mut self.workers[number];
        if node.is_stopped {
            return Ok(());
        }
        if node.worker.accepts_input()
            && let Some(packet) = node.inbox.pop(choice, live_barrier)
        {
            node.worker.receive(match packet {
                Packet::Record(record) => Input::Record(record),
                Packet::Barrier(checkpoint) => {
                    node.barrier = checkpoint;
                    Input::Barrier {
                        checkpoint,
                        stops: is_stop,
                    }
                }
                Packet::End => Input::End,
            })?;
        }
        let progress = node.worker.work(Waker::noop())?;
        let barrier = node.barrier;
        if progress == Progress::BarrierPassed
            && let Some(in_progress) = &mut self.in_progress
            && in_progress.checkpoint.id == barrier
        {
            let stage_state = in_progress
                .checkpoint
                .stages
                .entry(node.id.stage)
                .or_default();
            stage_state.extend(node.state.0.borrow().clone());
            node.is_stopped = is_stop;
        }
        self.route(Some(number));
        match progress {
            Progress::BarrierPassed => self.broadcast(Some(number), &Packet::Barrier(barrier)),
            Progress::Ended => self.broadcast(Some(number), &Packet::End),
            Progress::Worked | Progress::Idle => {}
        }
        Ok(())
    }

    fn run_leader(&mut self) -> Result<()> {
        let live_barrier = self.live_barrier();
        match self
            .leader_inbox
            .pop(self.machine.random_below(64), live_barrier)
        {
            Some(Packet::Record(record)) => self.leader.receive(record)?,
            Some(Packet::Barrier(id)) => {
                if let Some(in_progress) = &mut self.in_progress {
                    let is_savepoint = in_progress.kind != BarrierKind::Checkpoint;
                    in_progress.checkpoint.leader_state = self.leader.snapshot(id, is_savepoint)?;
                    in_progress.is_complete = true;
                }
            }
            Some(Packet::End) => self.leader.end_input(),
            None => self.leader.tick()?,
        }
        self.route(None);
        // The leader is finishing once the job's last output is committed.
        if self.leader.is_finishing() && !self.has_ended_input {
            self.has_ended_input = true;
            self.broadcast(None, &Packet::End);
        }
        Ok(())
    }

    /// Triggers, aborts or stores a checkpoint. Returns the outcome if the attempt ends there.
    fn advance_checkpoint(&mut self) -> Result<Option<Outcome>> {
        let Some(in_progress) = self.in_progress.take() else {
            self.trigger_if_due()?;
            return Ok(None);
        };
        if in_progress.is_doomed && (in_progress.is_complete || self.machine.random_below(8) == 0) {
            return Ok(None);
        }
        if !in_progress.is_complete {
            self.in_progress = Some(in_progress);
            return Ok(None);
        }
        if in_progress.kind == BarrierKind::Savepoint {
            return Ok(None);
        }
        let id = in_progress.checkpoint.id;
        self.engine.latest_stored = Some(in_progress.checkpoint);
        let receivers = (0..self.workers.len()).map(Some).chain([None]);
        // An engine ends a job only after every process has had its last notice.
        if in_progress.kind == BarrierKind::Stop || in_progress.is_after_end {
            for worker in receivers {
                self.notify(&Notice {
                    worker,
                    checkpoint: id,
                })?;
            }
            let was_finished = self.client.ending() == Some(Ending::AlreadyFinished);
            if in_progress.is_after_end && !self.leader.has_ended() {
                return Err(Error::failed(
                    "the leader has not ended at the checkpoint after the end of the input",
                ));
            }
            return Ok(Some(if was_finished {
                Outcome::AlreadyFinished
            } else {
                Outcome::Other
            }));
        }
        for worker in receivers {
            if !self.is_unlucky() {
                self.notices.push(Notice {
                    worker,
                    checkpoint: id,
                });
            }
        }
        Ok(None)
    }

    /// Starts a checkpoint, a savepoint or a stop, if one is due or has been requested.
    fn trigger_if_due(&mut self) -> Result<()> {
        let now = self.machine.now();
        let is_due = now >= self.next_checkpoint_at
            || self.leader.wants_checkpoint()
            || self.has_ended_input;
        let kind = if self.machine.control.is_stopping() {
            BarrierKind::Stop
        } else if !self.machine.control.take_savepoint_requests().is_empty() {
            BarrierKind::Savepoint
        } else if is_due && (self.notices.is_empty() || self.is_unlucky()) {
            BarrierKind::Checkpoint
        } else {
            return Ok(());
        };
        // The engine's own tools can stop a job without telling the leader first, so the leader is
        // told only half of the time.
        if kind == BarrierKind::Stop && self.machine.random_below(2) == 0 {
            self.leader.prepare_stop()?;
            self.route(None);
        }
        self.engine.last_id += 1;
        self.next_checkpoint_at = now + self.machine.plan.options().checkpoints.checkpoint_interval;
        self.in_progress = Some(InProgress {
            checkpoint: StoredCheckpoint {
                id: self.engine.last_id,
                ..StoredCheckpoint::default()
            },
            kind,
            is_doomed: kind != BarrierKind::Stop && self.is_unlucky(),
            is_complete: false,
            is_after_end: self.has_ended_input,
        });
        self.broadcast(None, &Packet::Barrier(self.engine.last_id));
        Ok(())
    }

    /// Delivers any one of the notices that are on their way, and may deliver it again later.
    fn deliver_notice(&mut self) -> Result<()> {
        if self.notices.is_empty() {
            return Ok(());
        }
        let notice = self
            .notices
            .swap_remove(self.machine.random_below(self.notices.len()));
        self.notify(&notice)?;
        if self.is_unlucky() {
            self.notices.push(notice);
        }
        Ok(())
    }

    fn notify(&mut self, notice: &Notice) -> Result<()> {
        match notice.worker {
            Some(worker) => self.workers[worker]
                .worker
                .commit_callbacks()
                .checkpoint_stored(notice.checkpoint)?,
            None => self.leader.checkpoint_stored(notice.checkpoint)?,
        }
        self.route(notice.worker);
        Ok(())
    }

    /// Ends the attempt, and leaves its leader alive to get one last notice of a stored checkpoint
    /// during a later attempt.
    fn replace_leader(self) -> Outcome {
        let stored_checkpoint = self
            .engine
            .latest_stored
            .as_ref()
            .map_or(0, |checkpoint| checkpoint.id);
        self.engine.zombie = Some(Zombie {
            leader: self.leader,
            stored_checkpoint,
        });
        Outcome::LeaderReplaced
    }

    /// Gives the replaced leader its last notice, one time in four, so that it tries to commit.
    fn wake_zombie(&mut self) {
        if self.machine.random_below(4) == 0
            && let Some(mut zombie) = self.engine.zombie.take()
        {
            // Nobody hears of a zombie's errors.
            _ = zombie.leader.checkpoint_stored(zombie.stored_checkpoint);
        }
    }
}
