//! Sees one job through: recovers, starts the tasks, takes checkpoints, commits, and restarts after a failure.
//!
//! It is plain blocking code whose only contact with the world is a [`Host`], so the simulator runs it as it is.
//! A job without `--checkpoint-dir` takes the same steps, with one checkpoint at its end that is stored nowhere.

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

/// How long an attempt that is ending waits for user code that does not return, before leaving it behind.
pub(crate) const GRACE: Duration = Duration::from_secs(3);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// An attempt that has lasted this long has all its restarts again.
const HEALTHY: Duration = Duration::from_secs(600);

/// What a coordinator needs of its process, besides the [`Environment`].
pub trait Host: Environment {
    /// Whether work may be spread over threads.
    fn has_threads(&self) -> bool;

    /// Runs the stages in the background, and tells the switches when they have all ended.
    fn start(&self, stages: Vec<Vec<Stage>>, signals: Arc<JobSignals>) -> Result<()>;

    /// Blocks until something has happened, or until this time at the latest. It may return early.
    fn wait(&self, until: Timestamp) -> Result<()>;

    /// Returns the function that tells whoever operates the job.
    fn notifier(&self) -> Notifier;
}

struct Coordinator<'a> {
    plan: &'a Plan,
    control: &'a ControlHandle,
    host: &'a dyn Host,
    /// Absent without `--checkpoint-dir`.
    store: Option<CheckpointStore>,
}

/// How far an attempt has come, which decides what may follow its failure.
#[derive(Default)]
struct Standing {
    /// Whether any attempt of this process has held the checkpoints.
    has_claimed: bool,
    /// Whether the tasks of the last one may still be running.
    has_stragglers: bool,
}

/// Runs the job to its end. The caller then closes its sinks.
pub fn run(plan: &Plan, control: &ControlHandle, host: &dyn Host) -> Result<Ending> {
    let options = &plan.options.checkpoints;
    let store = options
        .checkpoint_dir
        .as_ref()
        .map(|location| CheckpointStore::open(location, host.disk()))
        .transpose()?;
    // A stop is too late to find out that its savepoint has nowhere to go.
    options.savepoint_dir.iter().try_for_each(|location| {
        CheckpointStore::open(location, host.disk())?
            .listing()
            .map(drop)
    })?;
    store
        .iter()
        .try_for_each(CheckpointStore::check_not_on_cluster)?;
    let coordinator = Coordinator {
        plan,
        control,
        host,
        store,
    };
    let (mut standing, mut failures) = (Standing::default(), 0);
    loop {
        let began = host.now();
        let error = match coordinator.attempt(&mut standing) {
            Err(error) if error.kind() == ErrorKind::OutputClosed && plan.promises().len() == 1 => {
                return Ok(Ending::OutputClosed);
            }
            Err(error) if error.kind() == ErrorKind::OutputClosed => {
                return Err(error.context("the job's other outputs are incomplete"));
            }
            // A successor takes away the files that this copy was using, which is then what it trips over.
            Err(error) => coordinator.successor(&standing).unwrap_or(error),
            ending => return ending,
        };
        failures = if host.now() >= began + HEALTHY {
            1
        } else {
            failures + 1
        };
        let is_hopeless = matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Superseded)
            || standing.has_stragglers;
        if is_hopeless || failures > options.restarts || control.is_stopping() {
            return Err(error);
        }
        control.set_status(JobStatus::Restarting);
        plan.metrics.lock().failed(&error);
        let longest = LONGEST_BACK_OFF.max(options.restart_delay);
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
    fn notify(&self, notice: &str) {
        self.host.notifier()(notice);
    }

    fn wait_for(&self, limit: Duration, is_over: impl Fn() -> bool) -> Result<()> {
        let until = self.host.now() + limit;
        while !is_over() && self.host.now() < until {
            self.host.wait(until)?;
        }
        Ok(())
    }

    /// The error that says so, if another copy is known to have taken over.
    fn successor(&self, standing: &Standing) -> Option<Error> {
        let store = self
            .store
            .as_ref()
            .filter(|_| standing.has_claimed && !self.control.is_halted())?;
        let latest = store.manifest(store.listing().ok()?.latest()?).ok()?;
        (latest.token != self.host.token()).then(|| store.superseded())
    }
}
