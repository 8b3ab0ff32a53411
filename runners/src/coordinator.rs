//! Sees one job through: prepares the sinks, starts the runner, and then commits or aborts.
//!
//! It has a thread and a runtime of its own, for timers, signals and the I/O of users' streams. No user
//! closure runs there, so one that blocks cannot keep the job from being stopped.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use panewise_sdk::sink::Publish;
use panewise_sdk::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::control::JobControl;
use crate::plan::Plan;
use crate::progress;
use crate::report::{Ending, Report};
use crate::runner::{Execution, Runner};

/// How long a stopping job waits for user code that does not return, before leaving its thread behind.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Coordinator {
    pub(crate) plan: Arc<Plan>,
    pub(crate) runner: Arc<dyn Runner>,
    pub(crate) control: JobControl,
    /// Whether the job is the whole program, and so may take its signals and its terminal.
    pub(crate) owns_process: bool,
}

pub(crate) fn cannot_start(error: std::io::Error) -> Error {
    Error::failed(format_args!("cannot start the job: {error}"))
}

fn each_sink(plan: &Plan, act: impl Fn(&dyn Publish) -> Result<()>) -> Result<()> {
    plan.sinks()
        .try_for_each(|(label, sink)| Error::catch(|| act(sink)).map_err(|error| error.in_step(label)))
}

/// Everything that may block: preparing the sinks, running, and sealing them.
fn execute(runner: &dyn Runner, execution: Execution) -> Result<()> {
    let (plan, control) = (Arc::clone(&execution.plan), execution.control.clone());
    each_sink(&plan, |sink| sink.prepare())?;
    Error::catch(|| runner.run(execution))?;
    if control.is_stopping() {
        Ok(())
    } else if control.finished_tasks() == plan.stages.iter().map(|stage| stage.instances).sum::<usize>() {
        each_sink(&plan, |sink| sink.seal())
    } else {
        Err(Error::failed("the runner returned before every task was done"))
    }
}

impl Coordinator {
    pub(crate) fn run(self) -> Result<Report> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let context = runtime.enter();
        // Signals are caught before any sink makes a file that would have to be removed.
        let interrupt = self.owns_process.then(interrupt).transpose().map_err(cannot_start)?;
        let ending = runtime.block_on(self.supervise(interrupt)).and_then(|ending| match ending {
            Ending::Completed | Ending::Drained => {
                each_sink(&self.plan, |sink| sink.commit()).map(|()| ending)
            }
            _ => Ok(ending),
        });
        if !matches!(ending, Ok(Ending::Completed | Ending::Drained)) {
            for (_, sink) in self.plan.sinks() {
                _ = Error::catch(|| {
                    sink.abort();
                    Ok(())
                });
            }
        }
        drop(context);
        runtime.shutdown_background();
        ending.map(|ending| Report::new(&self.plan, ending))
    }

    async fn supervise(&self, interrupt: Option<impl Future<Output = ()>>) -> Result<Ending> {
        let (control, runner) = (self.control.clone(), Arc::clone(&self.runner));
        let execution =
            Execution { plan: Arc::clone(&self.plan), control: control.clone(), io: Handle::current() };
        let (returned, has_returned) = oneshot::channel();
        let run = move || {
            execute(&*runner, execution).unwrap_or_else(|error| control.fail(error));
            _ = returned.send(());
        };
        thread::Builder::new().name("panewise-runner".into()).spawn(run).map_err(cannot_start)?;

        let attend = async {
            let Some(interrupt) = interrupt else { return std::future::pending().await };
            tokio::select! {
                () = interrupt => self.control.stop(),
                never = progress::show(&self.plan) => match never {},
            }
            std::future::pending().await
        };
        let give_up = async {
            self.control.stopped().await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            _ = has_returned => {}
            () = give_up => {}
            () = attend => {}
        }
        self.ending()
    }

    fn ending(&self) -> Result<Ending> {
        let outputs =
            self.plan.graph.steps().iter().filter(|step| step.sink().is_some_and(|sink| !sink.discards));
        match self.control.take_failure() {
            Some(error) if error.kind() != ErrorKind::OutputClosed => Err(error),
            Some(_) if outputs.count() == 1 => Ok(Ending::OutputClosed),
            Some(error) => Err(error.context("the job's other outputs are incomplete")),
            None if self.control.is_stopping() => Ok(Ending::Stopped),
            None if self.control.is_draining() => Ok(Ending::Drained),
            None => Ok(Ending::Completed),
        }
    }
}

/// Catches Ctrl-C and, where there is one, the termination signal. The future ends at the first.
#[cfg(unix)]
fn interrupt() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn interrupt() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { _ = interrupt.recv().await })
}
