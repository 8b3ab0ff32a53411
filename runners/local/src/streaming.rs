//! `--runner streaming`: long-lived tasks on a tokio runtime of their own.
//!
//! An event is handled as it arrives. Under load a task takes whatever has queued, so batches grow by
//! themselves.

use futures::future::try_join_all;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use panewise_runner::runner::{Execution, Runner};

#[derive(Serialize, Deserialize)]
struct Streaming;

#[typetag::serde(name = "streaming")]
impl Runner for Streaming {
    fn run(&self, execution: Execution) -> Result<()> {
        let workers = execution.plan().parallelism();
        let pool = Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name("panewise-worker")
            .build();
        let pool = pool.map_err(|error| {
            Error::failed(format_args!("cannot start {workers} workers: {error}"))
        })?;
        let tasks = execution
            .into_tasks()?
            .into_iter()
            .flatten()
            .map(|task| pool.spawn(task));
        pool.block_on(try_join_all(tasks))
            .map(drop)
            .map_err(Error::failed)
    }
}
