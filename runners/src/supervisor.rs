//! Runs a job on this machine: gives its coordinator a thread, a clock and the disk, and attends to signals.
//!
//! It has a runtime of its own, for timers, signals and the I/O of users' streams. Nothing that can block runs
//! there, so neither a closure, a sink nor a store can keep the job from being stopped.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::control::JobControl;
use crate::coordinator::{self, GRACE, Host};
use crate::disk::LocalDisk;
use crate::plan::Plan;
use crate::report::{Ending, Report};
use crate::runner::{Execution, Runner};
use crate::spill;
use crate::stage::Stage;
use crate::status::JobStatus;
use crate::switches::Switches;
use crate::task::{Clock, time_until};
use crate::watch::server::Server;
use crate::{flink, progress, signals, watch};

/// Where a job runs.
#[derive(Clone)]
pub(crate) enum Venue {
    Local(Arc<dyn Runner>),
    /// With how many jobs the program has sent there before.
    Flink(u64),
    /// The job is only explained, or this process is a worker on its way to another of the program's jobs.
    Nowhere,
}

#[derive(Clone)]
pub(crate) struct Supervisor {
    pub(crate) plan: Arc<Plan>,
    pub(crate) venue: Venue,
    pub(crate) control: JobControl,
    pub(crate) server: Option<Arc<Server>>,
    /// Whether the job is the whole program, and so may take its signals and its terminal.
    pub(crate) owns_process: bool,
}

pub(crate) fn cannot_start(error: std::io::Error) -> Error {
    Error::failed(format_args!("cannot start the job: {error}"))
}

impl Supervisor {
    fn notify(&self, notice: &str) {
        tracing::info!("{notice}");
        self.plan.tally.lock().note(notice);
        if self.owns_process {
            progress::notify(notice);
        }
    }

    fn voice(&self) -> Notifier {
        let job = Self { server: None, ..self.clone() };
        Arc::new(move |notice| job.notify(notice))
    }

    /// How many elements the steps have taken in so far.
    fn elements_moved(&self) -> u64 {
        self.plan.tally.lock().all(self.plan.graph.steps().len()).iter().map(|counts| counts.received).sum()
    }

    pub(crate) fn run(mut self) -> Result<Report> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot_start);
        let ending = runtime.and_then(|runtime| {
            let ending = runtime.block_on(self.supervise());
            runtime.shutdown_background();
            ending
        });
        self.control.end();
        self.server = None;
        watch::refresh(&self.plan);
        self.control.set_status(match &ending {
            Ok(ending) => JobStatus::Ended(*ending),
            Err(error) => JobStatus::Failed(error.to_string()),
        });
        self.plan.close();
        ending.map(|ending| Report::new(&self.plan, ending))
    }

    async fn supervise(&self) -> Result<Ending> {
        // Signals are caught before any sink makes a file that would have to be removed.
        let signals = self
            .owns_process
            .then(|| signals::obey(self.control.clone()))
            .transpose()
            .map_err(cannot_start)?;
        let (job, io) = (Self { server: None, ..self.clone() }, Handle::current());
        let see_through = move || match job.venue.clone() {
            Venue::Local(runner) => {
                let machine =
                    Machine { job: job.clone(), runner, io, token: RandomState::new().hash_one(()) as u32 };
                coordinator::run(&job.plan, &job.control, &machine)
            }
            Venue::Flink(ordinal) => flink::submit(&job.plan, ordinal, &job.control, &job.voice()),
            Venue::Nowhere if job.plan.options.explain.is_some() => Ok(Ending::Explained),
            Venue::Nowhere => Ok(Ending::Detached),
        };
        let (ended, ending) = oneshot::channel();
        let coordinate =
            move || _ = ended.send(tracing::info_span!("job").in_scope(|| Error::catch(see_through)));
        thread::Builder::new().name("panewise-coordinator".into()).spawn(coordinate).map_err(cannot_start)?;

        let attend = async {
            let Some(signals) = signals else { return std::future::pending().await };
            tokio::select! {
                never = signals => never,
                never = progress::show(&self.plan) => never,
            }
        };
        let voice = self.voice();
        let serve = async {
            let Some(server) = self.server.clone() else { return std::future::pending().await };
            // The token is for whoever has started the job, and stays out of the log.
            tracing::info!("the job's page is at http://{}/", server.address);
            if self.owns_process {
                progress::notify(&format!("the job's page is at {}", server.url()));
            }
            server.serve(&self.plan, &self.control).await
        };
        let give_up = async {
            self.control.stopped().await;
            let mut halted = pin!(async {
                while !self.control.is_halted() {
                    self.control.stopped().await;
                }
            });
            // A queue of input that cannot be read again is processed, however long that takes.
            let mut progress = self.elements_moved();
            while timeout(self.plan.stop_timeout(), &mut halted).await.is_err()
                && self.plan.reads_on_at_stop()
            {
                if std::mem::replace(&mut progress, self.elements_moved()) == progress {
                    break;
                }
            }
            self.control.halt();
            // The coordinator has its own grace for the tasks, and needs a moment after that.
            sleep(GRACE + GRACE / 4).await;
        };
        tokio::select! {
            ending = ending => ending.map_err(Error::failed)?,
            () = give_up => self.plan.halted(),
            never = watch::observe(&self.plan, &self.control, &voice) => match never {},
            failure = serve => {
                self.control.halt();
                failure.map(|never| match never {})
            }
            never = attend => match never {},
        }
    }
}

struct Machine {
    job: Supervisor,
    runner: Arc<dyn Runner>,
    io: Handle,
    token: u32,
}

impl Host for Machine {
    fn now(&self) -> Timestamp {
        SystemTime::now().into()
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(LocalDisk)
    }

    fn budget(&self) -> Arc<MemoryBudget> {
        spill::budget(&self.job.plan.options, self.voice())
    }

    fn token(&self) -> u32 {
        self.token
    }

    fn has_threads(&self) -> bool {
        true
    }

    fn start(&self, stages: Vec<Vec<Stage>>, switches: Arc<Switches>) -> Result<()> {
        let (plan, runner) = (Arc::clone(&self.job.plan), Arc::clone(&self.runner));
        let execution = Execution {
            plan,
            stages,
            switches: Arc::clone(&switches),
            clock: Clock::Machine(self.io.clone()),
        };
        let run = move || switches.runner_returned(Error::catch(|| runner.run(execution)));
        thread::Builder::new().name("panewise-runner".into()).spawn(run).map(drop).map_err(cannot_start)
    }

    fn wait(&self, until: Timestamp) -> Result<()> {
        self.job.control.wait(time_until(until, self.now()));
        Ok(())
    }

    fn notify(&self, notice: &str) {
        self.job.notify(notice);
    }

    fn voice(&self) -> Notifier {
        self.job.voice()
    }
}
