//! The ways to run a pipeline.

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use panewise_sdk::{Error, Pipeline, Result};

use crate::checkpoint::finished;
use crate::checkpoint::ledger::Ledger;
use crate::control::JobControl;
use crate::disk::LocalDisk;
use crate::job::Job;
use crate::options::RunOptions;
use crate::plan::Plan;
use crate::progress::notify;
use crate::report::{Ending, Report};
use crate::supervisor::{Supervisor, Venue};
use crate::watch::Symptom;
use crate::watch::server::Server;
use crate::{flink, runner};

/// Runs a [`Pipeline`]. Each method first reports every reason to refuse it, before any input is read.
pub trait Run {
    /// Runs it to the end.
    fn run(&self, options: &RunOptions) -> Result<Report>;

    /// Starts it in the background. It is an error if the job has an endless input, and its checkpoints show that it has finished.
    fn spawn(&self, options: &RunOptions) -> Result<Job>;

    /// Runs it as the whole of a program, and returns the status for `main`.
    ///
    /// Errors, its guarantee, its metrics, lasting problems and a closing summary go to standard error, and a long
    /// run shows its progress on a terminal. Ctrl-C or SIGTERM stops it, SIGUSR1 takes a savepoint and SIGUSR2
    /// drains it. The status is 0 on success, 1 on failure and 130 when stopped.
    #[must_use = "return it from `main`"]
    fn run_main(&self, options: &RunOptions) -> ExitCode;

    /// The stages that it would run as.
    fn plan(&self, options: &RunOptions) -> Result<Plan>;
}

pub(crate) fn prepare(pipeline: &Pipeline, options: &RunOptions) -> Result<(Plan, Venue)> {
    options.validate()?;
    let graph = pipeline.graph()?;
    if options.is_flink() {
        return flink::plan(graph, options).map(|plan| (plan, Venue::Flink(0)));
    }
    let runner = runner::choose(options, graph.is_bounded())?;
    let parallelism = options.parallelism.unwrap_or_else(|| runner.default_parallelism());
    let plan = Plan::new(graph, parallelism, runner.tuning(options), options, None)?;
    runner.check(&plan)?;
    Ok((plan, Venue::Local(runner.into())))
}

fn run_to_end(pipeline: &Pipeline, options: &RunOptions, owns_process: bool) -> Result<Report> {
    let (plan, venue) = prepare(pipeline, options)?;
    if let Some(step) =
        plan.graph.steps().iter().find(|step| step.sink().is_some_and(|sink| sink.waits_for_host))
    {
        return Err(Error::refused(
            "needs_spawn",
            "the job would wait for its stream to be read, while the program waits for the job",
        )
        .help("start it with `spawn` and read the stream meanwhile, or use `collect`")
        .in_step(&step.label));
    }
    launch(plan, venue, owns_process)?.wait()
}

/// Refuses a job that would end at once, while the program takes it to be reading an endless input.
fn check_unfinished(plan: &Plan) -> Result<()> {
    let options = &plan.options.checkpoints;
    let Err(error) = finished::check_live_input(&plan.graph, |source| !source.finite) else { return Ok(()) };
    // Any fault of the store is left for the job to report.
    let has_finished = || {
        let ledger = Ledger::open(options.checkpoint_dir.as_ref()?, Arc::new(LocalDisk)).ok()?;
        let listing = ledger.listing().ok()?;
        let id = listing.latest()?;
        Some(listing.is_committed(id) && ledger.manifest(id).ok()?.phase.is_last())
    };
    if options.from_savepoint.is_none() && plan.options.explain.is_none() && has_finished() == Some(true) {
        return Err(error);
    }
    Ok(())
}

pub(crate) fn launch(plan: Plan, venue: Venue, owns_process: bool) -> Result<Job> {
    let venue = match venue {
        _ if plan.options.explain.is_some() => Venue::Nowhere,
        Venue::Flink(_) => flink::enter(&plan).map_or(Venue::Nowhere, Venue::Flink),
        _ if flink::leaves_out(&plan) => Venue::Nowhere,
        venue => venue,
    };
    if let Some(format) = plan.options.explain {
        // Its reader may have seen enough.
        _ = std::io::stdout().write_all(plan.explain(format)?.as_bytes());
    }
    let is_served = !matches!(venue, Venue::Nowhere) && flink::worker_payload().is_none();
    let server =
        plan.options.ui.as_deref().filter(|_| is_served).map(Server::bind).transpose()?.map(Arc::new);
    if let Some(server) = &server {
        let mut totals = plan.tally.lock();
        totals.page = Some(server.address);
        totals.page_url = Some(server.url());
    }
    Job::start(Supervisor {
        plan: Arc::new(plan),
        venue,
        control: JobControl::default(),
        server,
        owns_process,
    })
}

impl Run for Pipeline {
    fn run(&self, options: &RunOptions) -> Result<Report> {
        run_to_end(self, options, false)
    }

    fn spawn(&self, options: &RunOptions) -> Result<Job> {
        let (plan, venue) = prepare(self, options)?;
        if let Err(error) = check_unfinished(&plan) {
            plan.close();
            return Err(error);
        }
        launch(plan, venue, false)
    }

    fn run_main(&self, options: &RunOptions) -> ExitCode {
        let report = match run_to_end(self, options, true) {
            Ok(report) => report,
            Err(error) => {
                notify(&format!("error: {error}"));
                return ExitCode::FAILURE;
            }
        };
        if !matches!(
            report.ending,
            Ending::OutputClosed | Ending::AlreadyFinished | Ending::Detached | Ending::Explained
        ) {
            report.notes().for_each(|note| notify(&note));
            report.metrics.iter().for_each(|(name, reading)| notify(&format!("{name}: {reading}")));
            let lost = report
                .findings
                .iter()
                .filter(|finding| finding.symptom == Symptom::LateData && finding.help.is_some());
            lost.for_each(|finding| notify(&finding.to_string()));
            notify(&report.summary());
        }
        match (report.ending, report.checkpoints.latest) {
            // It has said where its savepoint is.
            (Ending::Stopped, _) if options.is_flink() => {}
            (Ending::Stopped, Some(id)) => notify(&format!(
                "stopped at checkpoint {id}, with its windows open: run the same command to resume"
            )),
            (Ending::Stopped, None) => notify(
                "stopped before the end of the input: open windows did not fire, and no unfinished file was published",
            ),
            (Ending::Drained, _) => notify("drained: every window has fired, and the job is finished"),
            (Ending::AlreadyFinished, _) => notify(
                "the job had already finished, so no output is repeated: to run it again, give it a new --checkpoint-dir",
            ),
            _ => {}
        }
        if report.ending == Ending::Stopped { ExitCode::from(130) } else { ExitCode::SUCCESS }
    }

    fn plan(&self, options: &RunOptions) -> Result<Plan> {
        prepare(self, options).map(|(plan, _)| plan)
    }
}
