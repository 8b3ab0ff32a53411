//! The interface that every runner implements, and how a runner is found by name.
//!
//! A *stage* is the steps between two shuffles, fused like an operator chain in Flink. A *task* is
//! one running instance of a stage. An *attempt* is one run of the job, from a start or a restore
//! until the job ends or fails. A *plan* is a validated pipeline, divided into stages. A *batch* is
//! a group of elements that moves between steps as a unit, like a Beam bundle.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::operator::Tuning;
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, KEY_GROUPS, Pipeline, Result};
use tokio::runtime::Handle;

use crate::control::ControlHandle;
use crate::coordinator::{self, Host};
use crate::environment::{Environment, LocalEnvironment};
use crate::options::RunOptions;
use crate::plan::{Placement, Plan};
use crate::stage::Stage;
use crate::status::Ending;
use crate::task::{self, Clock, JobSignals, Task, time_until};

/// A way of executing a plan. `#[typetag::serde]` registers a runner under the name that `--runner`
/// takes.
///
/// A **local runner** implements [`run`](Self::run), and only schedules tasks. Panewise takes the
/// checkpoints, commits the output and restarts the job.
///
/// A **cluster runner** implements [`placement`](Self::placement), [`run_job`](Self::run_job) and
/// [`run_worker`](Self::run_worker), with the building blocks in `panewise::runner_api::cluster`.
///
/// This local runner gives each task a thread:
///
/// ```
/// use panewise::prelude::*;
/// use panewise::runner::{Execution, Runner};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize)]
/// struct ThreadEach;
///
/// #[typetag::serde(name = "thread-each")]
/// impl Runner for ThreadEach {
///     fn run(&self, execution: Execution) -> panewise::Result<()> {
///         let tasks = execution.into_tasks()?.into_iter().flatten();
///         std::thread::scope(|scope| {
///             for task in tasks {
///                 scope.spawn(|| futures::executor::block_on(task));
///             }
///         });
///         Ok(())
///     }
/// }
///
/// let pipeline = Pipeline::new();
/// let total = pipeline.create(1..=4).sum_globally().collect();
/// pipeline.run(&RunOptions::default().with_runner("thread-each"))?;
/// assert_eq!(total.take(), [10]);
/// # Ok::<(), BoxError>(())
/// ```
#[typetag::serde(tag = "name")]
pub trait Runner: Send + Sync {
    /// Runs every task of one attempt in this process, until all are done. A task reports its own
    /// failure to the job, which then stops the other tasks.
    fn run(&self, _execution: Execution) -> Result<()> {
        Err(Error::failed(
            "the runner implements neither `run` nor `run_job`",
        ))
    }

    /// Runs a job to its end, on a thread of its own, and obeys the job's [`ControlHandle`]. By
    /// default the job is coordinated in this process, and [`run`](Self::run) is called for each
    /// attempt.
    fn run_job(&self, job: &JobContext) -> Result<Ending> {
        job.coordinate()
    }

    /// Runs in place of [`run_job`](Self::run_job) in a process that the cluster has started for
    /// the job. The process exits when this returns, with the status 1 after an error.
    fn run_worker(&self, _plan: &Plan) -> Result<()> {
        Err(Error::failed("the runner has no worker processes"))
    }

    /// Returns where the runner executes stages.
    fn placement(&self) -> Placement {
        Placement::InProcess
    }

    /// Returns how operators should form batches under this runner, and whether they check the
    /// user's keys, values and combiners as they run (`checked`). `linger` is how long a source
    /// waits for a batch to fill. `repeatable` keeps random seeds from affecting the order of work.
    fn tuning(&self, options: &RunOptions) -> Tuning {
        Tuning {
            batch_size: options.batch_size,
            linger: Duration::ZERO,
            checked: false,
            repeatable: false,
        }
    }

    /// Returns the parallelism to use if none is given.
    fn default_parallelism(&self) -> usize {
        thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(KEY_GROUPS)
    }

    /// Fails if the runner cannot run a plan. It is called before any input is read.
    fn check(&self, _plan: &Plan) -> Result<()> {
        Ok(())
    }
}

/// Returns the runner with this name, built from the options that were given for it.
fn find(name: &str, options: &RunOptions) -> Result<Arc<dyn Runner>> {
    let error = match serde_json::from_value::<Box<dyn Runner>>(options.runner_options.tagged(name))
    {
        Ok(runner) => return Ok(runner.into()),
        Err(error) => error.to_string(),
    };
    // Only typetag knows the registered runners' names, and typetag lists them in its error.
    Err(match error.rsplit_once(", expected ") {
        Some((_, names)) if error.starts_with("unknown variant") => Error::refused(
            "invalid_option",
            format_args!("there is no runner `{name}`"),
        )
        .help(format_args!("give --runner {names}")),
        _ => Error::refused(
            "invalid_option",
            format_args!("the runner `{name}` has an invalid option"),
        )
        .help(error),
    })
}

impl RunOptions {
    /// Returns where the chosen runner executes stages. It fails if there is no such runner.
    pub fn placement(&self) -> Result<Placement> {
        match &self.runner {
            Some(name) => Ok(find(name, self)?.placement()),
            None => Ok(Placement::InProcess),
        }
    }
}

/// A plan, and the runner that it was made for.
pub struct PlannedJob {
    /// The plan.
    pub plan: Plan,
    /// The runner.
    pub runner: Arc<dyn Runner>,
}

impl PlannedJob {
    /// Validates a pipeline and its options, and plans the pipeline for the runner that they
    /// choose.
    pub fn new(pipeline: &Pipeline, options: &RunOptions) -> Result<Self> {
        let placement = options.placement()?;
        options.validate(placement.is_durable(options))?;
        let graph = pipeline.graph()?;
        let default_runner = if graph.is_bounded() {
            "microbatch"
        } else {
            "streaming"
        };
        let runner = find(options.runner.as_deref().unwrap_or(default_runner), options)?;
        let parallelism = options
            .parallelism
            .unwrap_or_else(|| runner.default_parallelism());
        // On a cluster, the sources are asked for their splits later, in one of the cluster's
        // processes, since the inputs may be unreachable from the submitting program. `readers` has
        // the number of instances of each source, and passing even an empty map keeps `Plan::new`
        // from asking.
        let unknown_readers = BTreeMap::new();
        let readers = placement.is_cluster().then_some(&unknown_readers);
        let plan = Plan::new(
            graph,
            parallelism,
            runner.tuning(options),
            options,
            placement,
            readers,
        )?;
        runner.check(&plan)?;
        Ok(Self { plan, runner })
    }
}

/// A job, as it is given to [`Runner::run_job`].
#[non_exhaustive]
pub struct JobContext {
    /// What to run. The runner publishes the job's counts to the plan's metrics.
    pub plan: Arc<Plan>,
    /// The job's status, and the requests to stop the job, to drain it (fire every window and
    /// finish for good) or to take a savepoint.
    pub control: ControlHandle,
    /// The function that shows a log message to whoever operates the job.
    pub notify: Notifier,
    /// For a cluster runner: the bytes that tell each worker process which of the program's jobs to
    /// run. See [`worker_process`](crate::worker_process).
    pub worker_manifest: Vec<u8>,
    pub(crate) runner: Arc<dyn Runner>,
    /// The Tokio runtime for timers, and for the I/O of the async streams that users' sources read.
    pub(crate) io_runtime: Handle,
}

impl JobContext {
    /// Coordinates the job in this process.
    fn coordinate(&self) -> Result<Ending> {
        let host = LocalHost {
            job: self,
            environment: LocalEnvironment::default(),
        };
        coordinator::run(&self.plan, &self.control, &host)
    }
}

/// The adapter through which the coordinator, which takes a local job's checkpoints, uses this
/// machine and starts its tasks on a local runner.
struct LocalHost<'a> {
    job: &'a JobContext,
    environment: LocalEnvironment,
}

impl Environment for LocalHost<'_> {
    fn now(&self) -> Timestamp {
        self.environment.now()
    }

    fn disk(&self) -> Arc<dyn Disk> {
        self.environment.disk()
    }

    fn budget(&self, options: &RunOptions, notify: &Notifier) -> Arc<MemoryBudget> {
        self.environment.budget(options, notify)
    }

    fn token(&self) -> u32 {
        self.environment.token()
    }
}

impl Host for LocalHost<'_> {
    fn has_threads(&self) -> bool {
        true
    }

    fn start(&self, stages: Vec<Vec<Stage>>, signals: Arc<JobSignals>) -> Result<()> {
        let runner = Arc::clone(&self.job.runner);
        let execution = Execution {
            plan: Arc::clone(&self.job.plan),
            stages,
            signals: Arc::clone(&signals),
            clock: Clock::Machine(self.job.io_runtime.clone()),
            round_batches: 0,
        };
        let run = move || signals.runner_returned(Error::catch(|| runner.run(execution)));
        thread::Builder::new()
            .name("panewise-runner".into())
            .spawn(run)
            .map_err(cannot_start)?;
        Ok(())
    }

    fn wait(&self, until: Timestamp) -> Result<()> {
        self.job.control.wait(time_until(until, self.now()));
        Ok(())
    }

    fn notifier(&self) -> Notifier {
        Arc::clone(&self.job.notify)
    }
}

/// Returns the error for a thread or runtime that could not be started.
pub(crate) fn cannot_start(error: std::io::Error) -> Error {
    Error::failed(format_args!("cannot start the job: {error}"))
}

/// One run of a plan, as it is handed to a [`Runner`].
pub struct Execution {
    plan: Arc<Plan>,
    /// The instances of each stage, restored already.
    stages: Vec<Vec<Stage>>,
    /// The state through which the tasks get barriers, and report snapshots and errors.
    signals: Arc<JobSignals>,
    clock: Clock,
    /// The number of batches that each source reads in a round (see `in_rounds_of`), or 0 if the
    /// runner has no rounds.
    round_batches: usize,
}

impl Execution {
    /// What to run.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Declares that the runner works in rounds. In each round, every source reads up to `batches`
    /// batches, and then the later stages process them. Watermark alignment then lets a source run
    /// further ahead of the slowest source, so that all sources can read in every round.
    #[must_use]
    pub fn in_rounds_of(mut self, batches: usize) -> Self {
        self.round_batches = batches;
        self
    }

    /// The tasks of each stage, connected by their queues. Every stage comes after those that feed
    /// it.
    pub fn into_tasks(self) -> Result<Vec<Vec<Task>>> {
        Ok(task::connect(
            &self.plan,
            self.stages,
            &self.signals,
            &self.clock,
            self.round_batches,
        ))
    }
}
