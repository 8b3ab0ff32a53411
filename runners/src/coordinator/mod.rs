//! Sees one job through: recovers, starts the tasks, takes checkpoints, commits, and restarts after a failure.
//!
//! It is plain blocking code whose only contact with the world is a [`Host`], so the simulator runs it as it is.
//! A job without `--checkpoint-dir` takes the same steps, with one checkpoint at its end that is stored nowhere.

mod completing;
mod recovery;
pub(crate) mod restoring;
mod rollback;
mod running;
mod sinks;

use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::checkpoint::ledger::Ledger;
use crate::control::JobControl;
use crate::plan::Plan;
use crate::report::Ending;
use crate::stage::Stage;
use crate::status::JobStatus;
use crate::switches::Switches;

/// How long an attempt that is ending waits for user code that does not return, before leaving it behind.
pub(crate) const GRACE: Duration = Duration::from_secs(3);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// An attempt that has lasted this long has all its restarts again.
const HEALTHY: Duration = Duration::from_secs(600);

/// The world as a coordinator sees it.
pub(crate) trait Host: Sync {
    fn now(&self) -> Timestamp;

    fn disk(&self) -> Arc<dyn Disk>;

    /// The memory of one attempt, and where it spills.
    fn budget(&self) -> Arc<MemoryBudget>;

    /// A random number that stands for this process.
    fn token(&self) -> u32;

    /// Whether work may be spread over threads.
    fn has_threads(&self) -> bool;

    /// Runs the stages in the background, and tells the switches when they have all ended.
    fn start(&self, stages: Vec<Vec<Stage>>, switches: Arc<Switches>) -> Result<()>;

    /// Blocks until something has happened, or until this time at the latest. It may return early.
    fn wait(&self, until: Timestamp) -> Result<()>;

    /// Tells whoever operates the job.
    fn notify(&self, notice: &str);

    /// The same for steps, which outlive a borrow.
    fn voice(&self) -> Notifier;
}

pub(crate) struct Coordinator<'a> {
    plan: &'a Plan,
    control: &'a JobControl,
    host: &'a dyn Host,
    /// Absent without `--checkpoint-dir`.
    ledger: Option<Ledger>,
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
pub(crate) fn run(plan: &Plan, control: &JobControl, host: &dyn Host) -> Result<Ending> {
    let options = &plan.options.checkpoints;
    let ledger =
        options.checkpoint_dir.as_ref().map(|location| Ledger::open(location, host.disk())).transpose()?;
    // A stop is too late to find out that its savepoint has nowhere to go.
    options
        .savepoint_dir
        .iter()
        .try_for_each(|location| Ledger::open(location, host.disk())?.listing().map(drop))?;
    ledger.iter().try_for_each(Ledger::check_not_on_flink)?;
    let coordinator = Coordinator { plan, control, host, ledger };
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
        failures = if host.now() >= began + HEALTHY { 1 } else { failures + 1 };
        let is_hopeless =
            matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Superseded) || standing.has_stragglers;
        if is_hopeless || failures > options.restarts || control.is_stopping() {
            return Err(error);
        }
        control.set_status(JobStatus::Restarting);
        plan.tally.lock().failed(&error);
        let longest = LONGEST_BACK_OFF.max(options.restart_delay);
        let delay = options.restart_delay.saturating_mul(2_u32.saturating_pow(failures - 1)).min(longest);
        host.notify(&format!(
            "error: {error}\nrestart {failures} of {} in {}",
            options.restarts,
            humantime::format_duration(delay)
        ));
        coordinator.wait_for(delay, || control.is_stopping())?;
        if control.is_stopping() {
            return Err(error);
        }
        plan.tally.lock().checkpoints.restarts += 1;
    }
}

impl Coordinator<'_> {
    fn wait_for(&self, limit: Duration, is_over: impl Fn() -> bool) -> Result<()> {
        let until = self.host.now() + limit;
        while !is_over() && self.host.now() < until {
            self.host.wait(until)?;
        }
        Ok(())
    }

    /// The error that says so, if another copy is known to have taken over.
    fn successor(&self, standing: &Standing) -> Option<Error> {
        let ledger = self.ledger.as_ref().filter(|_| standing.has_claimed && !self.control.is_halted())?;
        let latest = ledger.manifest(ledger.listing().ok()?.latest()?).ok()?;
        (latest.token != self.host.token()).then(|| ledger.superseded())
    }
}
