//! Runs a job in the background: gives its runner a thread, and attends to signals, observers and
//! the stop timeout.
//!
//! The supervisor has a Tokio runtime of its own, for timers, signals and the I/O of the async
//! streams that users' sources read. Nothing that can block runs there, so no closure, sink or
//! store can keep the job from being stopped.
//!
//! To *stop* a job is to end it with its windows open, after a last checkpoint if the job takes
//! checkpoints. To *halt* a job is to stop its tasks at once, without a last checkpoint. A source
//! has *caught up* when it has read all the input that is new since the job's last run. A *notice*
//! is a log message for whoever operates the job. A *finite* source is any source that ends,
//! whether it is processed in batch mode or as a stream.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::{Error, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::os_signals;
use crate::control::ControlHandle;
use crate::coordinator::TASK_EXIT_TIMEOUT;
use crate::plan::Plan;
use crate::report::Report;
use crate::runner::{JobContext, Runner, cannot_start};
use crate::status::{Ending, JobStatus};
use crate::terminal;

/// How often the supervisor looks whether a job's sources have caught up.
const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Watches a running job, as the console behind `--ui` does. An observer reads the plan's metrics,
/// and may store there its findings about what delays the job's output.
pub trait Observer: Send {
    /// Watches the job for as long as the future is polled. The future must not block. An error
    /// ends the job.
    fn observe<'a>(
        &'a self,
        control: &'a ControlHandle,
        notify: &'a Notifier,
    ) -> LocalBoxFuture<'a, Result<Infallible>>;

    /// Takes a last look after the job has ended, before its report is made.
    fn job_ended(self: Box<Self>);
}

/// What the supervisor does with its job.
pub(super) enum Assignment {
    /// The job is run, or is submitted to a cluster.
    Run {
        runner: Arc<dyn Runner>,
        /// The bytes that tell a cluster's worker processes which of the program's jobs to run.
        /// Empty for a local job.
        worker_manifest: Vec<u8>,
    },
    /// The job is not run, and ends in this way at once.
    Skip(Ending),
}

/// The state of the background thread that supervises one job.
pub(super) struct Supervisor {
    pub(super) plan: Arc<Plan>,
    pub(super) control: ControlHandle,
    pub(super) observer: Option<Box<dyn Observer>>,
    /// Whether the job is the main work of a command-line program (`run_main`), and so handles the
    /// process's signals and writes to standard error.
    pub(super) owns_process: bool,
}

impl Supervisor {
    /// Blocks until the job has ended.
    pub(super) fn run(self, assignment: Assignment) -> Result<Report> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(cannot_start);
        let ending = runtime.and_then(|runtime| {
            let ending = runtime.block_on(self.supervise(assignment));
            runtime.shutdown_background();
            ending
        });
        self.control.mark_ended();
        if let Some(observer) = self.observer {
            observer.job_ended();
        }
        self.control.set_status(match &ending {
            Ok(ending) => JobStatus::Ended(*ending),
            Err(error) => JobStatus::Failed(error.to_string()),
        });
        self.plan.close_connectors();
        ending.map(|ending| Report::new(&self.plan, ending))
    }

    /// Returns the function that logs the job's notices.
    fn notifier(&self) -> Notifier {
        // The plan's sinks may keep the function, so a strong reference would keep the plan and the
        // sinks' connections alive after the job.
        let plan = Arc::downgrade(&self.plan);
        let owns_process = self.owns_process;
        Arc::new(move |notice| {
            tracing::info!("{notice}");
            if let Some(plan) = plan.upgrade() {
                plan.metrics.lock().record_notice(notice);
            }
            if owns_process {
                terminal::print_line(notice);
            }
        })
    }

    /// Starts the runner's thread, and waits until the job has ended or has been halted.
    async fn supervise(&self, assignment: Assignment) -> Result<Ending> {
        let (runner, worker_manifest) = match assignment {
            Assignment::Run {
                runner,
                worker_manifest,
            } => (runner, worker_manifest),
            Assignment::Skip(ending) => return Ok(ending),
        };
        // The signal handlers are installed before any sink creates a file, so that Ctrl-C cannot
        // kill the process and leave an unfinished file behind.
        let mut signals = None;
        if self.owns_process {
            signals = Some(os_signals::handle_signals(self.control.clone()).map_err(cannot_start)?);
        }
        let notify = self.notifier();
        let job = JobContext {
            plan: Arc::clone(&self.plan),
            control: self.control.clone(),
            notify: Arc::clone(&notify),
            worker_manifest,
            runner,
            io_runtime: Handle::current(),
        };
        let (send_ending, ending) = oneshot::channel();
        let run_job = move || {
            let result =
                tracing::info_span!("job").in_scope(|| Error::catch(|| job.runner.run_job(&job)));
            _ = send_ending.send(result);
        };
        thread::Builder::new()
            .name("panewise-coordinator".into())
            .spawn(run_job)
            .map_err(cannot_start)?;

        let obey_signals = async {
            match signals {
                Some(signals) => signals.await,
                None => pending().await,
            }
        };
        let observe = async {
            match &self.observer {
                Some(observer) => observer.observe(&self.control, &notify).await,
                None => pending().await,
            }
        };
        let has_caught_up = Cell::new(false);
        tokio::select! {
            ending = ending => match ending.map_err(Error::failed)?? {
                Ending::Stopped if has_caught_up.get() => Ok(Ending::CaughtUp),
                ending => Ok(ending),
            },
            never = self.stop_when_caught_up(&has_caught_up) => match never {},
            () = self.halt_if_stop_times_out() => self.plan.result_after_halt(),
            Err(error) = observe => {
                self.control.halt();
                Err(error)
            }
            never = obey_signals => match never {},
        }
    }

    /// If any source is set to stop the job when it has caught up, waits until all such sources
    /// have caught up and all finite sources have ended. Then sets `has_caught_up` and stops the
    /// job.
    async fn stop_when_caught_up(&self, has_caught_up: &Cell<bool>) -> Infallible {
        if self.plan.stops_when_caught_up() {
            while self.control.status() != JobStatus::Running || !self.plan.has_caught_up() {
                sleep(CATCH_UP_POLL_INTERVAL).await;
            }
            has_caught_up.set(true);
            self.control.stop();
        }
        pending().await
    }

    /// Waits until the job is told to stop, and then halts the job if it has not ended within its
    /// stop timeout. The future never completes unless the job is told to stop.
    async fn halt_if_stop_times_out(&self) {
        self.control.stopped().await;
        let mut halted = pin!(async {
            while !self.control.is_halted() {
                self.control.stopped().await;
            }
        });
        // If the job holds input that cannot be read again, the timeout starts over for as long as
        // elements keep moving.
        let mut moved = self.elements_moved();
        while timeout(self.plan.stop_timeout(), &mut halted)
            .await
            .is_err()
            && self.plan.has_unrepeatable_input()
        {
            let moved_now = self.elements_moved();
            if moved_now == moved {
                break;
            }
            moved = moved_now;
        }
        self.control.halt();
        // The thread that runs the job waits up to `TASK_EXIT_TIMEOUT` for its tasks, and needs a
        // moment after that.
        sleep(TASK_EXIT_TIMEOUT + TASK_EXIT_TIMEOUT / 4).await;
    }

    /// Returns how many elements the steps have taken in so far.
    fn elements_moved(&self) -> u64 {
        let counts = self
            .plan
            .metrics
            .lock()
            .all_counts(self.plan.graph.steps().len());
        counts.iter().map(|counts| counts.received).sum()
    }
}
