//! The handle on a job that runs in the background.
//!
//! To *stop* a job is to end it with its windows open, so that it can resume from a checkpoint. To
//! *drain* a job is to end its sources, fire every window and finish for good. A *worker* here is a
//! process that a cluster starts by running this same program again. A job's *plan* is its
//! validated pipeline, divided into chains of fused steps.

mod control;
mod os_signals;
mod supervisor;

use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};

use panewise_sdk::{Error, Result};
use tokio::sync::oneshot;

use crate::control::ControlHandle;
use crate::plan::Plan;
use crate::report::Report;
use crate::runner::{PlannedJob, Runner, cannot_start};
use crate::status::Ending;
use crate::status::JobStatus;
use crate::worker_process::{self, Role};
pub use control::JobControl;
pub use supervisor::Observer;
use supervisor::{Assignment, Supervisor};

/// The stack size of the thread on which a worker process does its work. This is the usual size for
/// a main thread.
const WORKER_STACK_BYTES: usize = 8 << 20;

/// A running job. Await it, or [`wait`](Self::wait) for it, to learn how it ended. Dropping the
/// handle stops the job, and blocks until the job has ended.
///
/// ```
/// # use panewise::prelude::*;
/// let pipeline = Pipeline::new();
/// let never_ends = FromStream::new(futures::stream::pending::<u32>());
/// pipeline.read(never_ends).for_each(|number| println!("{number}"));
/// let job = pipeline.spawn(&RunOptions::default())?;
/// job.drain();
/// assert_eq!(job.wait()?.ending, Ending::Drained);
/// # Ok::<(), BoxError>(())
/// ```
#[must_use = "dropping a job stops it"]
pub struct Job {
    plan: Arc<Plan>,
    control: ControlHandle,
    thread: Option<JoinHandle<()>>,
    result: oneshot::Receiver<Result<Report>>,
}

/// Returns the error for a job whose thread has ended without sending its result.
fn missing_result<E>(_: E) -> Result<Report> {
    Err(Error::failed("the job's thread ended without a result"))
}

impl Job {
    /// Blocks until the job has ended.
    pub fn wait(mut self) -> Result<Report> {
        self.join_thread();
        self.result.try_recv().unwrap_or_else(missing_result)
    }

    /// Tells the job to stop. See [`JobControl::stop`].
    pub fn stop(&self) {
        self.control.stop();
    }

    /// Tells the job to drain. See [`JobControl::drain`].
    pub fn drain(&self) {
        self.control.drain();
    }

    /// Blocks until a savepoint has been written. See [`JobControl::savepoint`].
    pub fn savepoint(&self, location: &str) -> Result<()> {
        futures::executor::block_on(self.control.savepoint(location))
    }

    /// Returns a handle that can stop or drain the job while the job is being awaited.
    pub fn control(&self) -> JobControl {
        JobControl(self.control.clone())
    }

    /// Returns what the job is doing. A [`JobControl`] gives the same from any thread.
    pub fn status(&self) -> JobStatus {
        self.control.status()
    }

    /// Waits until the job is ready for input. See [`JobControl::ready`].
    pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.control.ready()
    }

    /// Returns the plan that the job runs.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Returns the job's counts so far, and how the job has ended if it has.
    pub fn report(&self) -> Report {
        let ending = match self.status() {
            JobStatus::Ended(ending) => ending,
            JobStatus::Failed(_) => Ending::Failed,
            _ => Ending::Running,
        };
        Report::new(&self.plan, ending)
    }

    /// Blocks until the job's thread has ended.
    fn join_thread(&mut self) {
        if let Some(thread) = self.thread.take() {
            // A panic in the thread shows as a missing result.
            _ = thread.join();
        }
    }
}

impl Future for Job {
    type Output = Result<Report>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Report>> {
        Pin::new(&mut self.result)
            .poll(cx)
            .map(|result| result.unwrap_or_else(missing_result))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.stop();
        // The program may be about to exit, and the sinks must have removed their unfinished files
        // by then.
        self.join_thread();
    }
}

/// Starts a planned job in the background.
///
/// If `owns_process` is set, as when the job is the main work of a command-line program
/// (`run_main`), the job handles the process's signals, such as Ctrl-C, and logs to standard error.
/// `observer` creates the code that watches the job, such as the console behind `--ui`, and is
/// called only if this process runs or submits the job. In a process that a cluster has started as
/// one of the job's workers, this function does not return.
pub fn start(
    PlannedJob { plan, runner }: PlannedJob,
    owns_process: bool,
    observer: impl FnOnce(&Arc<Plan>) -> Result<Option<Box<dyn Observer>>>,
) -> Result<Job> {
    let plan = Arc::new(plan);
    let assignment = assign(&plan, runner)?;
    let observer = match assignment {
        Assignment::Run { .. } => observer(&plan)?,
        Assignment::Skip(_) => None,
    };
    let control = ControlHandle::default();
    let supervisor = Supervisor {
        plan: Arc::clone(&plan),
        control: control.clone(),
        observer,
        owns_process,
    };
    let (send_result, result) = oneshot::channel();
    let thread = thread::Builder::new()
        .name("panewise-job".into())
        .spawn(move || _ = send_result.send(supervisor.run(assignment)))
        .map_err(cannot_start)?;
    Ok(Job {
        plan,
        control,
        thread: Some(thread),
        result,
    })
}

/// Decides what this process does with a job. Prints the plan for `--explain`. If this process is
/// one of the job's workers, runs the worker and then exits the process.
fn assign(plan: &Plan, runner: Arc<dyn Runner>) -> Result<Assignment> {
    if let Some(format) = plan.options.explain {
        // The reader of standard output may have closed the pipe.
        _ = std::io::stdout().write_all(plan.explain(format)?.as_bytes());
        return Ok(Assignment::Skip(Ending::Explained));
    }
    match worker_process::role_in(plan)? {
        // This process runs or submits the job. `worker_manifest` tells a cluster's workers which
        // of the program's jobs to run.
        Role::Run { worker_manifest } => Ok(Assignment::Run {
            runner,
            worker_manifest,
        }),
        // This process is a worker of a later job of the same program.
        Role::Skip => Ok(Assignment::Skip(Ending::Detached)),
        Role::Work => {
            // The caller's thread may belong to an async runtime, which connectors must not block.
            let has_succeeded = thread::scope(|scope| {
                let builder = thread::Builder::new().stack_size(WORKER_STACK_BYTES);
                let worker = builder.spawn_scoped(scope, || runner.run_worker(plan));
                worker.is_ok_and(|worker| matches!(worker.join(), Ok(Ok(()))))
            });
            std::process::exit(if has_succeeded { 0 } else { 1 })
        }
    }
}
