//! Runs one job in this process: restores its state, starts the tasks, takes checkpoints, commits,
//! and restarts after a failure. An *attempt* is one run of the tasks, from a restore until the job
//! ends or fails.
//!
//! This code is called the *coordinator*. It is synchronous, and its only contact with the world is
//! a [`Host`], so the simulator runs it unchanged. A job without `--checkpoint-dir` runs through
//! the same code, with one checkpoint at its end that is stored nowhere.
//!
//! A *task* is one running instance of a stage (a chain of steps between two shuffles). The
//! *simulator* is the test harness that runs jobs with a simulated clock, disk and crashes. A
//! *notice* is a log message for whoever operates the job. `Plan::promises` has one entry for each
//! sink that does not discard its input.

mod attempt;
mod checkpointer;
mod loading;
mod recovery;
mod rollback;
mod savepoints;

use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::checkpoint::store::CheckpointStore;
use crate::control::ControlHandle;
use crate::environment::Environment;
use crate::plan::Plan;
use crate::stage::Stage;
use crate::status::Ending;
use crate::status::JobStatus;
use crate::task::JobSignals;

/// How long an ending attempt waits for user code to return, before abandoning its threads.
pub(crate) const TASK_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit up to which the delay between restarts doubles.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
/// If an attempt lasts this long before it fails, earlier failures no longer count towards
/// `--restarts`.
const HEALTHY_ATTEMPT_DURATION: Duration = Duration::from_secs(600);

/// What a coordinator needs of its process, besides the [`Environment`].
pub trait Host: Environment {
    /// Returns whether the coordinator may start threads of its own, as it does to restore state.
    fn has_threads(&self) -> bool;

    /// Runs the stages in the background, and calls [`JobSignals::runner_returned`] when they have
    /// all ended.
    fn start(&self, stages: Vec<Vec<Stage>>, signals: Arc<JobSignals>) -> Result<()>;

    /// Blocks until the coordinator is woken, or until the wall-clock time `until`. The call may
    /// return early.
    fn wait(&self, until: Timestamp) -> Result<()>;

    /// Returns the function that shows a notice to whoever operates the job.
    fn notifier(&self) -> Notifier;
}

/// What all the attempts of one job share.
struct Coordinator<'a> {
    plan: &'a Plan,
    control: &'a ControlHandle,
    host: &'a dyn Host,
    /// The job's checkpoints, or `None` without `--checkpoint-dir`.
    store: Option<CheckpointStore>,
}

/// What the attempts so far have done, which decides what may follow a failure.
#[derive(Default)]
struct AttemptHistory {
    /// Whether any attempt of this process has claimed the checkpoint store. An attempt does that
    /// by writing the next checkpoint number, so that any other running copy of the job fails when
    /// it tries to write the same number.
    has_claimed: bool,
    /// Whether tasks of the latest attempt may still be running.
    has_unfinished_tasks: bool,
}

/// Runs the job to its end. The caller must then close the job's sinks.
pub fn run(plan: &Plan, control: &ControlHandle, host: &dyn Host) -> Result<Ending> {
    let options = &plan.options.checkpoints;
    let store = options
        .checkpoint_dir
        .as_ref()
        .map(|location| CheckpointStore::open(location, host.disk()))
        .transpose()?;
    // Check the savepoint folder now: when the job stops, it is too late to find it unusable.
    if let Some(location) = &options.savepoint_dir {
        CheckpointStore::open(location, host.disk())?.listing()?;
    }
    if let Some(store) = &store {
        store.check_not_on_cluster()?;
    }
    let coordinator = Coordinator {
        plan,
        control,
        host,
        store,
    };
    let mut history = AttemptHistory::default();
    let mut failures = 0;
    loop {
        let began = host.now();
        let error = match coordinator.attempt(&mut history) {
            // The reader of a pipe has closed it, as `head` does. That is a normal ending if the
            // job has no other output.
            Err(error) if error.kind() == ErrorKind::OutputClosed && plan.promises().len() == 1 => {
                return Ok(Ending::OutputClosed);
            }
            Err(error) if error.kind() == ErrorKind::OutputClosed => {
                return Err(error.context("the job's other outputs are incomplete"));
            }
            // A copy of the job that takes over removes files that this copy was using, so a
            // takeover may first show as some other error, such as a missing file.
            Err(error) => coordinator.takeover_error(&history).unwrap_or(error),
            ending => return ending,
        };
        failures = if host.now() >= began + HEALTHY_ATTEMPT_DURATION {
            1
        } else {
            failures + 1
        };
        // `Refused` is a validation error, and `Superseded` means that another copy has taken over.
        let is_permanent = matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Superseded)
            || history.has_unfinished_tasks;
        if is_permanent || failures > options.restarts || control.is_stopping() {
            return Err(error);
        }
        control.set_status(JobStatus::Restarting);
        plan.metrics.lock().record_failure(&error);
        let longest = MAX_RESTART_DELAY.max(options.restart_delay);
        let delay = options
            .restart_delay
            .saturating_mul(2_u32.saturating_pow(failures - 1))
            .min(longest);
        coordinator.notify(&format!(
            "error: {error}\nrestart {failures} of {} in {}",
            options.restarts,
            humantime::format_duration(delay)
        ));
        coordinator.wait_for(delay, || control.is_stopping())?;
        if control.is_stopping() {
            return Err(error);
        }
        plan.metrics.lock().checkpoints.restarts += 1;
    }
}

impl Coordinator<'_> {
    /// Shows a notice to whoever operates the job.
    fn notify(&self, notice: &str) {
        self.host.notifier()(notice);
    }

    /// Blocks until `is_over` returns true, or for `limit` at most.
    fn wait_for(&self, limit: Duration, is_over: impl Fn() -> bool) -> Result<()> {
        let until = self.host.now() + limit;
        while !is_over() && self.host.now() < until {
            self.host.wait(until)?;
        }
        Ok(())
    }

    /// Returns a `Superseded` error if another copy of the job is known to have taken over.
    fn takeover_error(&self, history: &AttemptHistory) -> Option<Error> {
        let store = self.store.as_ref()?;
        if !history.has_claimed || self.control.is_halted() {
            return None;
        }
        let latest = store.manifest(store.listing().ok()?.latest()?).ok()?;
        // A token is the random id of one process, and each checkpoint records its writer's token.
        (latest.token != self.host.token()).then(|| store.superseded())
    }
}
