//! A helper for a program's `main`, which keeps one-time preparation from being repeated when a job
//! resumes or runs on a cluster.

use std::process::ExitCode;
use std::sync::Arc;

use panewise_sdk::{BoxError, Error, ErrorKind, Pipeline};

use panewise_runner::checkpoint::store::CheckpointStore;
use panewise_runner::environment::LocalDisk;
use panewise_runner::options::RunOptions;
use panewise_runner::plan::{Placement, Submission};
use panewise_runner::terminal::print_line;
use panewise_runner::worker_process::worker_payload;

use crate::run::Run;

/// Builds a pipeline, calls `prepare` if the job is new, and runs the pipeline as [`Run::run_main`]
/// does.
///
/// A program's `main` runs again each time a job is resumed, and on a cluster in every worker
/// process. So anything with a side effect, such as removing old output, belongs in `prepare`.
/// `prepare` runs only in the process that you start, and only when the job starts without a
/// checkpoint or savepoint. `build` runs in every process, and must give the same pipeline each
/// time.
///
/// ```no_run
/// use panewise::prelude::*;
///
/// fn prepare() -> Result<(), BoxError> {
///     if std::fs::exists("counts")? {
///         std::fs::remove_dir_all("counts")?;
///     }
///     Ok(())
/// }
///
/// fn build(pipeline: &Pipeline) {
///     pipeline.read(Text::new("books/*.txt")).count_per_element().write(Csv::new("counts").parts());
/// }
///
/// fn main() -> std::process::ExitCode {
///     panewise::main(&RunOptions::from_args(), prepare, build)
/// }
/// ```
#[must_use = "return it from `main`"]
pub fn main(
    options: &RunOptions,
    prepare: impl FnOnce() -> Result<(), BoxError>,
    build: impl FnOnce(&Pipeline),
) -> ExitCode {
    let pipeline = Pipeline::new();
    build(&pipeline);
    // A job that fails validation (`ErrorKind::Refused`) must have no side effects, so it is not
    // prepared.
    if starts_from_scratch(options)
        && !pipeline
            .plan(options)
            .is_err_and(|error| matches!(error.kind(), ErrorKind::Refused(_)))
        && let Err(error) = prepare()
    {
        print_line(&format!(
            "error: {}",
            Error::from(error).context("cannot prepare the job")
        ));
        return ExitCode::FAILURE;
    }
    pipeline.run_main(options)
}

/// Returns whether this process is about to start a job that has no state yet.
fn starts_from_scratch(options: &RunOptions) -> bool {
    // `PackageOnly` writes the job to a file, for another tool to start.
    let only_packages = matches!(
        options.placement(),
        Ok(Placement::Cluster(Submission::PackageOnly))
    );
    // `worker_payload` gives a value only in a cluster's worker process. `--explain` prints the
    // plan without running it.
    let starts_a_job = worker_payload().is_none() && options.explain.is_none() && !only_packages;
    if !starts_a_job || options.checkpoints.from_savepoint.is_some() {
        return false;
    }
    let Some(location) = &options.checkpoints.checkpoint_dir else {
        return true;
    };
    let Ok(store) = CheckpointStore::open(location, Arc::new(LocalDisk)) else {
        print_line(
            "`prepare` is skipped, since this program cannot tell whether --checkpoint-dir has checkpoints",
        );
        return false;
    };
    // The job is new if the store has no checkpoint, no leftover state files, and no checkpoints
    // that a run on a cluster has written. If the store cannot be read, `prepare` is skipped, and
    // the job reports the error when it starts.
    store
        .listing()
        .is_ok_and(|listing| listing.latest().is_none())
        && store.check_unused().is_ok()
        && store.check_not_on_cluster().is_ok()
}
