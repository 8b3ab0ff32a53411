//! The shape of a program's `main` that is safe on every runner.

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

/// The whole of a program after its arguments are parsed. It builds the pipeline and runs it as [`Run::run_main`] does.
///
/// `main` runs again each time a job is resumed, and on a cluster in every worker. So anything with an effect, such as
/// removing old output, belongs in `prepare`. That runs only in the program that you start, and only when the job starts
/// from scratch. `build` runs everywhere, and must give the same pipeline each time.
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
    // A job that is refused must leave everything as it was.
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

/// Whether this process is about to start a job that has no state yet.
fn starts_from_scratch(options: &RunOptions) -> bool {
    let only_packages = matches!(
        options.placement(),
        Ok(Placement::Cluster(Submission::PackageOnly))
    );
    let starts_a_job = worker_payload().is_none() && options.explain.is_none() && !only_packages;
    if !starts_a_job || options.checkpoints.from_savepoint.is_some() {
        return false;
    }
    let Some(location) = &options.checkpoints.checkpoint_dir else {
        return true;
    };
    let Ok(store) = CheckpointStore::open(location, Arc::new(LocalDisk)) else {
        print_line(
            "the job is not prepared, since this program cannot tell whether --checkpoint-dir has checkpoints",
        );
        return false;
    };
    // Any fault of the store is left for the job to report.
    store
        .listing()
        .is_ok_and(|listing| listing.latest().is_none())
        && store.check_unused().is_ok()
        && store.check_not_on_cluster().is_ok()
}
