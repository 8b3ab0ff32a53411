//! `--runner microbatch`: cuts the input by count or time, and runs each stage's partitions on rayon.

use panewise_sdk::operator::Tuning;
use panewise_sdk::{Error, Result};
use rayon::ThreadPoolBuilder;
use serde::{Deserialize, Serialize};

use super::rounds;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::{Execution, Runner};

#[derive(Serialize, Deserialize)]
struct Microbatch;

#[typetag::serde(name = "microbatch")]
impl Runner for Microbatch {
    fn run(&self, execution: Execution) -> Result<()> {
        let (workers, batches) = (execution.plan().parallelism(), execution.plan().buffer());
        let pool = ThreadPoolBuilder::new()
            .num_threads(workers)
            .thread_name(|index| format!("panewise-{index}"))
            .build();
        let pool = pool.map_err(|error| {
            Error::failed(format_args!("cannot start {workers} workers: {error}"))
        })?;
        let stages = execution.into_tasks()?;
        pool.install(|| {
            rounds::run(stages, workers, batches, |work| {
                pool.broadcast(|worker| work(worker.index()))
                    .contains(&true)
            })
        });
        Ok(())
    }

    fn tuning(&self, options: &RunOptions) -> Tuning {
        Tuning {
            batch_size: options.batch_size,
            linger: options.batch_interval,
            checked: false,
            repeatable: false,
        }
    }
}
