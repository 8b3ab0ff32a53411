//! The runner `microbatch`. It cuts the input into batches by count or by time, and runs the
//! instances of each stage in parallel on a rayon thread pool, one stage after another.
//!
//! A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *worker*
//! here is one thread of the pool.

use panewise_sdk::operator::Tuning;
use panewise_sdk::{Error, Result};
use rayon::ThreadPoolBuilder;
use serde::{Deserialize, Serialize};

use panewise_runner::options::RunOptions;
use panewise_runner::runner::{Execution, Runner};

use crate::rounds;

/// The runner `microbatch`, which has no options of its own.
#[derive(Serialize, Deserialize)]
struct Microbatch;

#[typetag::serde(name = "microbatch")]
impl Runner for Microbatch {
    fn run(&self, execution: Execution) -> Result<()> {
        let workers = execution.plan().threads();
        // A source reads up to this many batches before the later stages process them. `buffer` is
        // the capacity, in batches, of a queue between two stages.
        let source_batches = execution.plan().buffer();
        let pool = ThreadPoolBuilder::new()
            .num_threads(workers)
            .thread_name(|index| format!("panewise-{index}"))
            .build();
        let pool = pool.map_err(|error| {
            Error::failed(format_args!("cannot start {workers} workers: {error}"))
        })?;
        let stages = execution.in_rounds_of(source_batches).into_tasks()?;
        pool.install(|| {
            // `work` runs the tasks of one thread, and `broadcast` calls it on every thread.
            rounds::run(stages, workers, source_batches, |work| {
                let made_progress = pool.broadcast(|worker| work(worker.index()));
                made_progress.contains(&true)
            })
        });
        Ok(())
    }

    /// Sources wait up to `--batch-interval` for a batch to fill (`linger`). The checks of user
    /// code (`checked`) and the fixed order of work (`repeatable`), which tests use, are off.
    fn tuning(&self, options: &RunOptions) -> Tuning {
        Tuning {
            batch_size: options.batch_size,
            linger: options.batch_interval,
            checked: false,
            repeatable: false,
        }
    }
}
