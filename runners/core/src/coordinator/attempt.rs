//! One attempt: starts the tasks, and decides when each checkpoint begins and when it is complete.
//!
//! One checkpoint is in progress at a time, and the next begins only when the current one has been
//! committed.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! *task* is one running instance of a stage (a chain of steps between two shuffles). The
//! *coordinator* takes the checkpoints of a job that runs in one process, and restarts that job.
//! `Plan::promises` gives the delivery guarantee of each sink. The coordinator's `host` gives it
//! the wall clock, and starts tasks on the *runner*, which schedules them. The `Checkpointer`
//! stores checkpoints and commits the sinks. A *notice* is a log message for whoever operates the
//! job.
//!
//! To *stop* a job is to end it with its windows open. A last barrier passes through the job first,
//! if there is state to store or input that cannot be read again. To *halt* a job is to stop its
//! tasks at once, without a last checkpoint.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::{Barrier, Guarantee};
use panewise_sdk::source::Rereading;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::checkpointer::Checkpointer;
use super::{AttemptHistory, Coordinator, TASK_EXIT_TIMEOUT};
use crate::checkpoint::finished;
use crate::checkpoint::manifest::Phase;
use crate::control::SavepointRequest;
use crate::metrics::Counts;
use crate::protocol::Event;
use crate::stage::{Stage, StageSnapshot};
use crate::status::{Ending, JobStatus};
use crate::task::JobSignals;

/// The least time from one checkpoint to an early checkpoint that a step asks for. The coordinator
/// also checks for such requests at this interval.
const MIN_CHECKPOINT_GAP: Duration = Duration::from_millis(100);

/// The bytes a second that checkpoints may write while no element moves. A job without input
/// therefore takes checkpoints less often if its manifests (the files that describe checkpoints)
/// are large, as when it watches many files.
const IDLE_BYTES_PER_SECOND: f64 = 65_536.0;

/// The least ratio of the time between two checkpoints to the time for which a checkpoint pauses a
/// task. A job whose snapshots keep growing thus spends a limited share of its time on them.
const MIN_INTERVAL_TO_PAUSE_RATIO: u32 = 4;

impl Coordinator<'_> {
    /// Runs the job from its latest checkpoint until it ends or fails.
    pub(super) fn attempt(&self, history: &mut AttemptHistory) -> Result<Ending> {
        let _span = tracing::info_span!("attempt").entered();
        let began = self.host.now();
        let (recovery, stages) =
            tracing::info_span!("restore").in_scope(|| self.recover(history))?;
        let micros = self
            .host
            .now()
            .as_micros()
            .saturating_sub(began.as_micros());
        let restore_time = Duration::from_micros(micros.max(0).unsigned_abs());
        self.plan
            .metrics
            .lock()
            .checkpoints
            .record_restore(recovery.attempt.restored, restore_time);

        let (mut checkpointer, actions) = Checkpointer::new(self, &recovery);
        let result = match checkpointer.resume(actions) {
            Ok(None) => {
                // The job had been told to drain (to end its sources and fire every window) before
                // the checkpoint, so it goes on draining.
                if recovery.manifest.phase == Phase::Draining {
                    self.control.drain();
                }
                self.announce(recovery.attempt.restored);
                self.run_tasks(stages, &mut checkpointer, history)
            }
            Ok(Some(ending)) => {
                // The job had finished already, so it will read nothing. Fail if a source has input
                // that can be read only once, since that input would be lost.
                finished::check_live_input(&self.plan.graph, |source| {
                    source.rereading == Rereading::Never
                })?;
                Ok(ending)
            }
            Err(error) => Err(error),
        };
        if !matches!(result, Ok(Ending::Completed | Ending::Drained)) {
            // A failure to clean up must not hide the reason for which the attempt has ended.
            _ = checkpointer.handle(Event::AttemptAbandoned);
        }
        result
    }

    /// Tells the user where the job resumes from, and what it guarantees. `restored` is the number
    /// of the restored checkpoint, or 0.
    fn announce(&self, restored: u64) {
        if restored > 0
            && let Some(store) = &self.store
        {
            self.notify(&format!(
                "resuming from checkpoint {restored} in {}",
                store.location()
            ));
        }
        if self.plan.metrics.lock().checkpoints.restarts > 0 {
            return;
        }
        // The guarantees are printed only if the user gave `--checkpoint-dir` or a weaker
        // `--guarantee`, or if the sink commits without waiting for checkpoints.
        let is_asked = self.store.is_some()
            || self.plan.options.checkpoints.guarantee != Guarantee::ExactlyOnce;
        for sink_guarantee in self.plan.promises() {
            if is_asked || sink_guarantee.commits_early {
                self.notify(&sink_guarantee.to_string());
            }
        }
    }

    /// Runs the restored stages, and takes checkpoints until the attempt ends.
    fn run_tasks<'a>(
        &self,
        stages: Vec<Vec<Stage>>,
        checkpointer: &mut Checkpointer<'a>,
        history: &mut AttemptHistory,
    ) -> Result<Ending> {
        let signals = Arc::new(JobSignals::new(self.control));
        let tasks = stages
            .iter()
            .flatten()
            .map(|_| TaskSnapshots::default())
            .collect();
        // The scheduler notes the counts before the tasks start, so that it sees their first
        // elements as a change.
        let scheduler = Scheduler {
            coordinator: checkpointer.coordinator,
            checkpointer,
            signals: &signals,
            tasks,
            in_progress: None,
            savepoints: Vec::new(),
            last_began: self.host.now(),
            held_at_last: self.held_for_at_most_once(),
            counts_at_last: self.total_counts(),
        };
        self.host.start(stages, Arc::clone(&signals))?;
        self.control.set_status(JobStatus::Running);
        let ending = scheduler.run();
        signals.halt();
        self.wait_for(TASK_EXIT_TIMEOUT, || signals.has_returned())?;
        history.has_unfinished_tasks = !signals.has_returned();
        let ending = ending?;
        // `check` returns the first error that a task has reported.
        signals.check()?;
        Ok(ending)
    }

    /// Returns the counts of all steps, added up. They change whenever an element moves.
    fn total_counts(&self) -> Counts {
        let totals = self.plan.metrics.lock();
        let mut counts = Counts::default();
        for step in 0..self.plan.graph.steps().len() {
            counts += totals.step_counts(step);
        }
        counts
    }

    /// Returns how many elements have gone to at-most-once sinks, which hold them until a
    /// checkpoint. It is `None` if the job has no such sink.
    fn held_for_at_most_once(&self) -> Option<u64> {
        let sinks = self
            .plan
            .promises()
            .iter()
            .filter(|sink_guarantee| sink_guarantee.target_guarantee == Guarantee::AtMostOnce);
        sinks
            .map(|sink_guarantee| {
                self.plan
                    .metrics
                    .lock()
                    .step_counts(sink_guarantee.index)
                    .received
            })
            .reduce(|a, b| a + b)
    }
}

/// The snapshots of one task that no checkpoint has used yet.
#[derive(Default)]
struct TaskSnapshots {
    /// The snapshots, oldest first. A task that finishes during a checkpoint queues its final
    /// snapshot behind its snapshot for that checkpoint's barrier.
    queue: VecDeque<StageSnapshot>,
    /// Whether a checkpoint has used the task's final snapshot, which all later checkpoints use
    /// too.
    has_finished: bool,
}

impl TaskSnapshots {
    /// Returns whether the task has a snapshot for the next checkpoint.
    fn is_ready(&self) -> bool {
        self.has_finished || !self.queue.is_empty()
    }

    /// Returns whether that snapshot is the one that the task took when it finished.
    fn is_final(&self) -> bool {
        self.has_finished
            || self
                .queue
                .front()
                .is_some_and(|snapshot| snapshot.task.is_final)
    }
}

/// Triggers the checkpoints of one attempt, and collects the tasks' snapshots for them.
struct Scheduler<'a, 'b> {
    coordinator: &'a Coordinator<'a>,
    checkpointer: &'b mut Checkpointer<'a>,
    signals: &'b JobSignals,
    /// The snapshots of each task, by the task's number.
    tasks: Vec<TaskSnapshots>,
    /// The barrier that is on its way through the tasks.
    in_progress: Option<Barrier>,
    /// The requests for savepoints that the next completed checkpoint will serve.
    savepoints: Vec<SavepointRequest>,
    /// When the latest checkpoint began.
    last_began: Timestamp,
    /// How many elements had gone to at-most-once sinks at `last_began`.
    held_at_last: Option<u64>,
    /// The counts of all steps at `last_began`.
    counts_at_last: Counts,
}

impl Scheduler<'_, '_> {
    fn run(mut self) -> Result<Ending> {
        let Coordinator {
            plan,
            control,
            host,
            ..
        } = *self.coordinator;
        loop {
            // A task reports its snapshot before it ends. The runner returns when all tasks have
            // ended, so no more snapshots come after that.
            let has_returned = self.signals.has_returned();
            for (task, snapshot) in self.signals.take_snapshots() {
                self.tasks[task].queue.push_back(snapshot);
            }
            for notice in self.signals.take_notices() {
                self.coordinator.notify(&notice);
            }
            self.signals.check()?;
            let is_stopping = control.is_stopping();
            if control.is_halted() || (is_stopping && !plan.stops_at_barrier()) {
                return plan.result_after_halt();
            }

            let is_last = self.tasks.iter().all(TaskSnapshots::is_final);
            if self.tasks.iter().all(TaskSnapshots::is_ready) && (has_returned || !is_last) {
                match self.complete_checkpoint(is_last)? {
                    Some(ending) => return Ok(ending),
                    None => continue,
                }
            } else if has_returned {
                return Err(Error::failed(
                    "the runner returned before every task was done",
                ));
            }
            let wake_at = match self.in_progress {
                Some(_) => Timestamp::MAX,
                None => self.trigger_if_due(is_stopping)?,
            };
            host.wait(wake_at)?;
        }
    }

    /// Adds the oldest snapshot of each task to the next checkpoint.
    fn add_snapshots(&mut self) -> Result<()> {
        for (number, task) in self.tasks.iter_mut().enumerate() {
            if let Some(snapshot) = task.queue.pop_front() {
                task.has_finished = snapshot.task.is_final;
                self.checkpointer.add_snapshot(number, snapshot)?;
            }
        }
        Ok(())
    }

    /// Makes a checkpoint from one snapshot of each task, and then writes the requested savepoints.
    /// `is_last` says that every task has finished. Returns how the job has ended, if it ends here.
    fn complete_checkpoint(&mut self, is_last: bool) -> Result<Option<Ending>> {
        if is_last {
            self.savepoints
                .append(&mut self.coordinator.control.take_savepoint_requests());
        }
        let stops = self.in_progress.take().is_some_and(|barrier| barrier.stops);
        let result = self
            .add_snapshots()
            .and_then(|()| self.checkpointer.complete(stops));
        let mut totals = self.coordinator.plan.metrics.lock();
        totals.checkpoint_began = None;
        if result.is_err() {
            totals.checkpoints.failures += 1;
        }
        drop(totals);
        let ending = result?;
        self.checkpointer
            .save(mem::take(&mut self.savepoints), stops && !is_last)?;
        Ok(ending)
    }

    /// Returns the time from the latest checkpoint to the next.
    fn interval(&self) -> Duration {
        let plan = self.coordinator.plan;
        let interval = plan
            .options
            .checkpoints
            .checkpoint_interval
            .max(self.checkpointer.expected_pause() * MIN_INTERVAL_TO_PAUSE_RATIO);
        let manifest_bytes = self.checkpointer.latest_manifest_bytes;
        let idle_interval = Duration::from_secs_f64(manifest_bytes as f64 / IDLE_BYTES_PER_SECOND);
        let is_idle = || {
            self.coordinator.total_counts() == self.counts_at_last
                && !self.checkpointer.has_unpublished_output()
        };
        if idle_interval > interval.max(Duration::from_secs(1)) && is_idle() {
            idle_interval
        } else {
            interval
        }
    }

    /// Begins a checkpoint if one is due, and returns the time at which to look again.
    fn trigger_if_due(&mut self, is_stopping: bool) -> Result<Timestamp> {
        let Coordinator { control, host, .. } = *self.coordinator;
        let now = host.now();
        self.savepoints
            .append(&mut control.take_savepoint_requests());
        if is_stopping {
            return Ok(self.trigger(now, true));
        }
        if self.coordinator.store.is_none() {
            // Each request is answered with the error that a savepoint needs checkpoints.
            self.checkpointer
                .save(mem::take(&mut self.savepoints), false)?;
            return Ok(Timestamp::MAX);
        }
        // The wall clock may have been set back.
        self.last_began = self.last_began.min(now);
        let scheduled = self.last_began + self.interval();
        let earliest = self.last_began + MIN_CHECKPOINT_GAP;
        // A checkpoint is taken early if an at-most-once sink holds new output, or if a step has
        // asked for a checkpoint. Such a request is a flag on the `budget`, the memory budget that
        // all steps share.
        let is_wanted = || {
            self.coordinator.held_for_at_most_once() > self.held_at_last
                || self.checkpointer.sinks.attempt.budget.wants_checkpoint()
        };
        if !self.savepoints.is_empty() || now >= scheduled || (now >= earliest && is_wanted()) {
            return Ok(self.trigger(now, false));
        }
        let next_look = match self.held_at_last {
            Some(_) => earliest.max(now + MIN_CHECKPOINT_GAP / 4),
            None => now + MIN_CHECKPOINT_GAP,
        };
        Ok(scheduled.min(next_look))
    }

    /// Sends a barrier from the sources. Returns `Timestamp::MAX` as the time at which to look
    /// again, since each snapshot wakes the coordinator.
    fn trigger(&mut self, now: Timestamp, stops: bool) -> Timestamp {
        // A barrier that `closes` makes sinks finish all that they could publish, such as open
        // files.
        let closes = stops || !self.savepoints.is_empty();
        let barrier = Barrier {
            id: self.checkpointer.next_id(),
            closes,
            stops,
        };
        self.in_progress = Some(barrier);
        self.last_began = now;
        self.held_at_last = self.coordinator.held_for_at_most_once();
        self.counts_at_last = self.coordinator.total_counts();
        // This call clears any step's request for an early checkpoint.
        self.checkpointer.sinks.attempt.budget.note_checkpoint();
        self.coordinator.plan.metrics.lock().checkpoint_began = Some(Instant::now());
        self.signals.request(barrier);
        Timestamp::MAX
    }
}
