//! `--runner direct`: one thread, a fixed order of work, no fast paths, and checks on the user's code.

use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::operator::Tuning;
use serde::{Deserialize, Serialize};

use super::rounds;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::{Execution, Runner};

#[derive(Serialize, Deserialize)]
struct Direct;

#[typetag::serde(name = "direct")]
impl Runner for Direct {
    fn run(&self, execution: Execution) -> Result<()> {
        rounds::run(execution.into_tasks()?, 1, 1, |work| work(0));
        Ok(())
    }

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
