//! What a runner is, and how one is found by name.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::operator::Tuning;
use panewise_sdk::{Error, KEY_GROUPS, Result};

use crate::options::RunOptions;
use crate::plan::Plan;
use crate::stage::Stage;
use crate::switches::Switches;
use crate::task::{self, Clock, Task};

/// A way of scheduling a plan's stages.
///
/// `#[typetag::serde]` registers one under the name that `--runner` takes.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::runner::{Execution, Runner};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize)]
/// struct ThreadEach;
///
/// #[typetag::serde(name = "thread-each")]
/// impl Runner for ThreadEach {
///     fn run(&self, execution: Execution) -> panewise::Result<()> {
///         let tasks = execution.into_tasks()?.into_iter().flatten();
///         std::thread::scope(|scope| tasks.for_each(|task| drop(scope.spawn(|| futures::executor::block_on(task)))));
///         Ok(())
///     }
/// }
///
/// let pipeline = Pipeline::new();
/// let total = pipeline.create(1..=4).sum_globally().collect();
/// pipeline.run(&RunOptions::default().with_runner("thread-each"))?;
/// assert_eq!(total.take(), [10]);
/// # Ok::<(), BoxError>(())
/// ```
#[typetag::serde(tag = "name")]
pub trait Runner: Send + Sync {
    /// Runs every task until it is done. A task reports its own failure to the job, which stops the rest.
    fn run(&self, execution: Execution) -> Result<()>;

    /// How operators should behave under it.
    fn tuning(&self, options: &RunOptions) -> Tuning {
        Tuning { batch_size: options.batch_size, linger: Duration::ZERO, checked: false, repeatable: false }
    }

    /// The parallelism when none is given.
    fn default_parallelism(&self) -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get).min(KEY_GROUPS)
    }

    /// Refuses a plan that it cannot run, before any input is read.
    fn check(&self, _plan: &Plan) -> Result<()> {
        Ok(())
    }
}

/// The runner that the options name, or the default for this sort of input.
pub(crate) fn choose(options: &RunOptions, bounded: bool) -> Result<Box<dyn Runner>> {
    let name = options.runner.as_deref().unwrap_or(if bounded { "microbatch" } else { "streaming" });
    serde_json::from_value(serde_json::json!({ "name": name })).map_err(|error| {
        let error = error.to_string();
        let refusal = Error::refused("invalid_option", format_args!("there is no runner `{name}`"));
        refusal.help(
            error
                .rsplit_once(", expected ")
                .map_or(error.clone(), |(_, known)| format!("give --runner {known} or `flink`")),
        )
    })
}

/// One run of a plan, as it is handed to a [`Runner`].
pub struct Execution {
    pub(crate) plan: Arc<Plan>,
    /// The instances of each stage, restored already.
    pub(crate) stages: Vec<Vec<Stage>>,
    pub(crate) switches: Arc<Switches>,
    pub(crate) clock: Clock,
}

impl Execution {
    /// What to run.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The tasks of each stage, connected by their queues. Every stage comes after those that feed it.
    pub fn into_tasks(self) -> Result<Vec<Vec<Task>>> {
        Ok(task::connect(&self.plan, self.stages, &self.switches, &self.clock))
    }
}
