//! The ways to run a pipeline.
//!
//! A *stop* ends a job with its windows open, so that it can resume from the checkpoint that it
//! takes as it stops, if it has a checkpoint directory. A *drain* fires every open window and
//! finishes the job for good. `Error::refused` creates a validation error with the given code.

use std::process::ExitCode;
use std::sync::Arc;

use panewise_runner::checkpoint::finished;
use panewise_runner::checkpoint::store::CheckpointStore;
use panewise_runner::environment::LocalDisk;
use panewise_runner::job::{self, Job, Observer};
use panewise_runner::metrics::Symptom;
use panewise_runner::options::RunOptions;
use panewise_runner::plan::Plan;
use panewise_runner::report::Report;
use panewise_runner::runner::PlannedJob;
use panewise_runner::status::Ending;
use panewise_runner::terminal::print_line;
use panewise_sdk::{Error, Pipeline, Result};

/// The exit status of a program whose job has been stopped, as after Ctrl-C.
const STOPPED_STATUS: u8 = 130;

/// Runs a [`Pipeline`]. Each method first validates the pipeline and reports every error in it,
/// before any input is read.
pub trait Run {
    /// Runs the pipeline to its end.
    fn run(&self, options: &RunOptions) -> Result<Report>;

    /// Starts the pipeline in the background. Fails if the job has a source that never ends, but
    /// its checkpoints show that the job has already finished, because nothing would read that
    /// source.
    fn spawn(&self, options: &RunOptions) -> Result<Job>;

    /// Runs the pipeline as the main work of a command-line program, and returns the exit status
    /// for `main`.
    ///
    /// Errors, the job's delivery guarantee, its metrics, warnings about problems that persist, and
    /// a closing summary go to standard error. A long run shows its progress on a terminal. Ctrl-C
    /// or SIGTERM stops the job, SIGUSR1 takes a savepoint and SIGUSR2 drains the job. The status
    /// is 0 on success, 1 on failure and 130 when stopped.
    #[must_use = "return it from `main`"]
    fn run_main(&self, options: &RunOptions) -> ExitCode;

    /// Returns the plan without running the pipeline. The plan lists the *stages*, which are the
    /// chains of steps between shuffles.
    fn plan(&self, options: &RunOptions) -> Result<Plan>;
}

impl Run for Pipeline {
    fn run(&self, options: &RunOptions) -> Result<Report> {
        run_to_end(self, options, false)
    }

    fn spawn(&self, options: &RunOptions) -> Result<Job> {
        let planned = PlannedJob::new(self, options)?;
        if let Err(error) = check_unfinished(&planned.plan) {
            // The job will not run, so release what its sources and sinks hold.
            planned.plan.close_connectors();
            return Err(error);
        }
        start(planned, false)
    }

    fn run_main(&self, options: &RunOptions) -> ExitCode {
        let report = match run_to_end(self, options, true) {
            Ok(report) => report,
            Err(error) => {
                print_line(&format!("error: {error}"));
                return ExitCode::FAILURE;
            }
        };
        print_results(&report);
        print_ending(&report, options);
        if report.ending == Ending::Stopped {
            ExitCode::from(STOPPED_STATUS)
        } else {
            ExitCode::SUCCESS
        }
    }

    fn plan(&self, options: &RunOptions) -> Result<Plan> {
        Ok(PlannedJob::new(self, options)?.plan)
    }
}

/// Starts a job in the background. If the job `owns_process`, as under `run_main`, it handles the
/// process's signals and logs to standard error.
fn start(planned: PlannedJob, owns_process: bool) -> Result<Job> {
    job::start(planned, owns_process, |plan| console(plan, owns_process))
}

/// Returns the console, which monitors the running job and serves the web page of `--ui`.
#[cfg(feature = "console")]
fn console(plan: &Arc<Plan>, owns_process: bool) -> Result<Option<Box<dyn Observer>>> {
    Ok(Some(Box::new(panewise_console::Console::new(
        plan,
        owns_process,
    )?)))
}

/// Returns no console, because this build has none. Fails if `--ui` is given.
#[cfg(not(feature = "console"))]
fn console(plan: &Arc<Plan>, _owns_process: bool) -> Result<Option<Box<dyn Observer>>> {
    if plan.options().ui.is_some() {
        return Err(Error::refused("invalid_option", "--ui needs the console")
            .help("build with Panewise's feature `console`"));
    }
    Ok(None)
}

/// Starts a job, and waits until it ends.
fn run_to_end(pipeline: &Pipeline, options: &RunOptions, owns_process: bool) -> Result<Report> {
    let planned = PlannedJob::new(pipeline, options)?;
    for step in planned.plan.graph().steps() {
        // A sink such as `into_stream`, which hands the output to this program as an async stream,
        // waits for the program to read that stream.
        if step.sink().is_some_and(|sink| sink.waits_for_host) {
            let cause =
                "the job would wait for its stream to be read, while the program waits for the job";
            return Err(Error::refused("needs_spawn", cause)
                .help("start it with `spawn` and read the stream meanwhile, or use `collect`")
                .in_step(&step.label));
        }
    }
    start(planned, owns_process)?.wait()
}

/// Fails if the job has a source that never ends, but its checkpoints show that it has finished.
/// Such a job would end at once, while the program expects it to keep reading.
fn check_unfinished(plan: &Plan) -> Result<()> {
    // `check_live_input` assumes that the job has finished, and fails if any source is not `finite`
    // (known to end). Its error is returned below only if the job has really finished.
    let Err(error) = finished::check_live_input(plan.graph(), |source| !source.finite) else {
        return Ok(());
    };
    let options = plan.options();
    // Any error in reading the store is left for the job to report.
    let has_finished = || {
        let store = CheckpointStore::open(
            options.checkpoints.checkpoint_dir.as_ref()?,
            Arc::new(LocalDisk),
        )
        .ok()?;
        let listing = store.listing().ok()?;
        let id = listing.latest()?;
        // The job has finished if its latest checkpoint is the final one, and the sinks have
        // committed that checkpoint's output.
        Some(listing.is_committed(id) && store.manifest(id).ok()?.phase.is_last())
    };
    if options.checkpoints.from_savepoint.is_none()
        && options.explain.is_none()
        && has_finished() == Some(true)
    {
        return Err(error);
    }
    Ok(())
}

/// Prints the results of a job that has run: notes on unusual counts (such as dropped elements),
/// the user's metrics, advice about late data, and a summary.
fn print_results(report: &Report) {
    // These endings have no results: the reader of the output closed the pipe, an earlier run had
    // finished the job, the job was left to a cluster, or only the plan was printed.
    if matches!(
        report.ending,
        Ending::OutputClosed | Ending::AlreadyFinished | Ending::Detached | Ending::Explained
    ) {
        return;
    }
    for note in report.notes() {
        print_line(&note);
    }
    for (name, reading) in &report.metrics {
        print_line(&format!("{name}: {reading}"));
    }
    // A finding is a problem that the job has diagnosed in itself.
    for finding in &report.findings {
        if finding.symptom == Symptom::LateData && finding.help.is_some() {
            print_line(&finding.to_string());
        }
    }
    print_line(&report.summary());
}

/// Explains an ending other than the completion of the job.
fn print_ending(report: &Report, options: &RunOptions) {
    let is_on_cluster = options
        .placement()
        .is_ok_and(|placement| placement.is_cluster());
    match (report.ending, report.checkpoints.latest) {
        // The cluster's runner has already printed where its savepoint is.
        (Ending::Stopped, _) if is_on_cluster => {}
        (Ending::Stopped, Some(id)) => print_line(&format!(
            "stopped at checkpoint {id}, with its windows open: run the same command to resume"
        )),
        (Ending::Stopped, None) => print_line(
            "stopped before the end of the input: open windows did not fire, and no unfinished file was published",
        ),
        (Ending::CaughtUp, _) => print_line(
            "caught up: run the same command to process the input that arrives from now on",
        ),
        (Ending::Drained, _) => {
            print_line("drained: every window has fired, and the job is finished")
        }
        (Ending::AlreadyFinished, _) => print_line(
            "the job had already finished, so no output is repeated: to run it again, give it a new --checkpoint-dir",
        ),
        _ => {}
    }
}
