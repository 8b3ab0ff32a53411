//! The runner `direct`, for tests and debugging. It uses one thread, works in a fixed order, skips
//! optimisations such as combining before the shuffle, and checks the user's keys, values and
//! combiners as it runs.

use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::operator::Tuning;
use serde::{Deserialize, Serialize};

use panewise_runner::options::RunOptions;
use panewise_runner::runner::{Execution, Runner};

use crate::rounds;

/// The runner `direct`, which has no options of its own.
#[derive(Serialize, Deserialize)]
struct Direct;

#[typetag::serde(name = "direct")]
impl Runner for Direct {
    fn run(&self, execution: Execution) -> Result<()> {
        let threads = 1;
        // Each source reads one batch of elements, and all later stages (the chains of steps
        // between shuffles) process that batch before the next is read.
        let source_batches = 1;
        // `work` runs the tasks of one thread. The calling thread is the only one, with the index
        // 0.
        rounds::run(execution.into_tasks()?, threads, source_batches, |work| {
            work(0)
        });
        Ok(())
    }

    /// Sources never wait for a batch to fill (`linger`). `checked` turns the optimisations off and
    /// the checks on, and `repeatable` keeps random seeds from affecting the order of work.
    fn tuning(&self, options: &RunOptions) -> Tuning {
        Tuning {
            batch_size: options.batch_size,
            linger: Duration::ZERO,
            checked: true,
            repeatable: true,
        }
    }

    fn default_parallelism(&self) -> usize {
        1
    }
}
