//! The handle on a job that runs in the background.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};

use panewise_sdk::{Error, Result};
use tokio::sync::oneshot;

use crate::control::JobControl;
use crate::plan::Plan;
use crate::report::{Ending, Report};
use crate::status::JobStatus;
use crate::supervisor::{Supervisor, cannot_start};

/// A running job. Await it, or [`wait`](Self::wait) for it, to learn how it ended. Dropping it stops the job,
/// and waits for that.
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
    pub(crate) plan: Arc<Plan>,
    control: JobControl,
    thread: Option<JoinHandle<()>>,
    result: oneshot::Receiver<Result<Report>>,
}

fn vanished<E>(_: E) -> Result<Report> {
    Err(Error::failed("the job's thread ended without a result"))
}

impl Job {
    pub(crate) fn start(supervisor: Supervisor) -> Result<Self> {
        let (plan, control) = (Arc::clone(&supervisor.plan), supervisor.control.clone());
        let (sender, result) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("panewise-job".into())
            .spawn(move || _ = sender.send(supervisor.run()));
        Ok(Self { plan, control, thread: Some(thread.map_err(cannot_start)?), result })
    }

    /// Blocks until the job has ended.
    pub fn wait(mut self) -> Result<Report> {
        self.thread.take().map(JoinHandle::join);
        self.result.try_recv().unwrap_or_else(vanished)
    }

    /// See [`JobControl::stop`].
    pub fn stop(&self) {
        self.control.stop();
    }

    /// See [`JobControl::drain`].
    pub fn drain(&self) {
        self.control.drain();
    }

    /// Blocks until a savepoint has been written. See [`JobControl::savepoint`].
    pub fn savepoint(&self, location: &str) -> Result<()> {
        futures::executor::block_on(self.control.savepoint(location))
    }

    /// A handle that can stop or drain the job while this one is being awaited.
    pub fn control(&self) -> JobControl {
        self.control.clone()
    }

    /// What the job is doing. A [`JobControl`] can tell that too, from anywhere.
    pub fn status(&self) -> JobStatus {
        self.control.status()
    }

    /// See [`JobControl::ready`].
    pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.control.ready()
    }

    /// The counts so far, and how the job has ended if it has.
    pub fn report(&self) -> Report {
        let ending = match self.status() {
            JobStatus::Ended(ending) => ending,
            JobStatus::Failed(_) => Ending::Failed,
            _ => Ending::Running,
        };
        Report::new(&self.plan, ending)
    }
}

impl Future for Job {
    type Output = Result<Report>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Report>> {
        Pin::new(&mut self.result).poll(cx).map(|result| result.unwrap_or_else(vanished))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.stop();
        // The program may be about to exit, and unfinished files must be gone by then.
        self.thread.take().map(JoinHandle::join);
    }
}
