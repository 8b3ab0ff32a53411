//! Checks that a plan can run on a cluster, and lets all processes agree on its *layout*: how many
//! parallel instances each stage (a chain of steps between two shuffles) has.
//!
//! A sink's `Reach` says where its output can be written: in any process (`Anywhere`), in the
//! submitting program's standard output or memory (`Console`, `Memory`), or only in memory that its
//! writers share (`Local`). `Error::refused` makes a validation error. A job is `Attached` if the
//! submitting program stays to receive its output.

use std::collections::BTreeMap;
use std::time::Duration;

use panewise_runner::options::RunOptions;
use panewise_runner::plan::{Placement, Plan, Submission};
use panewise_sdk::checkpoint::Guarantee;
use panewise_sdk::graph::Step;
use panewise_sdk::operator::Tuning;
use panewise_sdk::sink::Reach;
use panewise_sdk::{Error, KEY_GROUPS, Result};
use serde::{Deserialize, Serialize};

/// How long a source waits for a batch to fill, since a small batch costs more between processes.
const MAX_LINGER: Duration = Duration::from_millis(10);

/// Returns how operators should form batches of elements on a cluster. The checks of user code
/// (`checked`) and the fixed order of work (`repeatable`), which tests use, are off.
pub fn tuning(options: &RunOptions) -> Tuning {
    let linger = options.batch_interval.min(MAX_LINGER);
    Tuning {
        batch_size: options.batch_size,
        linger,
        checked: false,
        repeatable: false,
    }
}

/// Fails if a plan has a source or a sink that works only within one process.
pub fn check_plan(plan: &Plan) -> Result<()> {
    Error::all(
        plan.graph()
            .steps()
            .iter()
            .filter_map(|step| check_step(step, plan)),
    )
}

/// Returns the reason why a step cannot run on a cluster, if there is one.
fn check_step(step: &Step, plan: &Plan) -> Option<Error> {
    // An at-most-once sink holds its output back until a checkpoint.
    let is_deferred = step.sink().is_some_and(|sink| {
        sink.effective_guarantee(plan.options().checkpoints.guarantee) == Guarantee::AtMostOnce
    });
    let (cause, help) = match step.sink().map(|sink| sink.reach) {
        _ if step.source().is_some_and(|source| source.is_local) => (
            "its input is in this process, where a cluster cannot read it",
            "read files or a server that the cluster can reach",
        ),
        Some(Reach::Local) => (
            "its output stays in one process, which a cluster cannot write to",
            "use `collect` or `record` with a type that has serde, or write to files or a server",
        ),
        Some(Reach::Memory) if plan.placement() != Placement::Cluster(Submission::Attached) => (
            "nothing would take its elements from a job that is left to the cluster",
            "follow the job, or write to files or a server",
        ),
        Some(Reach::Memory | Reach::Console) if is_deferred => (
            "output that comes back from a cluster cannot be at most once",
            "give this step another guarantee",
        ),
        _ => return None,
    };
    Some(
        Error::refused("needs_one_process", cause)
            .help(help)
            .in_step(&step.label),
    )
}

/// How many instances each stage has. One process decides that, because it depends on the inputs,
/// and every process of the job then makes its plan from the layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    /// The parallelism of the steps that do not set their own.
    parallelism: usize,
    /// The number of instances of each source, by the position of its step.
    readers: BTreeMap<usize, usize>,
}

impl Layout {
    /// Asks the sources of a plan how many instances they can use.
    pub fn new(plan: &Plan, parallelism: usize) -> Result<Self> {
        if !(1..=KEY_GROUPS).contains(&parallelism) {
            let cause = format!("the cluster's parallelism of {parallelism} cannot be used");
            return Err(Error::refused("invalid_option", cause).help("give a number from 1 to 128"));
        }
        // `None` makes planning ask each source for its number of instances.
        let plan = plan.replan(parallelism, None)?;
        let mut readers = BTreeMap::new();
        for (number, stage) in plan.stages().iter().enumerate() {
            // A stage's root is its first step, which is `nodes[0]`.
            if plan.root(number).source().is_some() {
                readers.insert(stage.nodes[0].step, stage.instances);
            }
        }
        Ok(Self {
            parallelism,
            readers,
        })
    }

    /// Plans the pipeline of `plan` with this layout.
    pub fn apply(&self, plan: &Plan) -> Result<Plan> {
        plan.replan(self.parallelism, Some(&self.readers))
    }
}
