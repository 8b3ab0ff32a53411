//! The runner `streaming`. It runs each instance of a stage as a long-lived task, on a tokio
//! runtime that belongs to the job.
//!
//! A task handles each element as it arrives. Under load a task takes all the input that has
//! queued, so batches grow with the load.

use futures::future::try_join_all;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use panewise_runner::runner::{Execution, Runner};

/// The runner `streaming`, which has no options of its own.
#[derive(Serialize, Deserialize)]
struct Streaming;

#[typetag::serde(name = "streaming")]
impl Runner for Streaming {
    fn run(&self, execution: Execution) -> Result<()> {
        let workers = execution.plan().parallelism();
        let runtime = Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name("panewise-worker")
            .build();
        let runtime = runtime.map_err(|error| {
            Error::failed(format_args!("cannot start {workers} workers: {error}"))
        })?;
        let mut handles = Vec::new();
        for task in execution.into_tasks()?.into_iter().flatten() {
            handles.push(runtime.spawn(task));
        }
        runtime
            .block_on(try_join_all(handles))
            .map_err(Error::failed)?;
        Ok(())
    }
}
