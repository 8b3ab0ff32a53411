//! `--runner flink`: the same program as the workers of a Flink job, under the Java host in `runners/flink-host`.
//!
//! ```text
//! here:            submit -> jar -> rest -> follow -> home (standard output, collected results)
//!                                              | post, through the JobManager
//! on the cluster:  planner;  workers, one for each instance of a stage  <->  the leader
//! ```
//!
//! Flink schedules, shuffles, aligns barriers, stores and restarts. docs/architecture.md has the protocol.

#[cfg(unix)]
mod cluster;
mod follow;
mod home;
mod jar;
mod post;
mod rest;
mod settings;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use panewise_sdk::checkpoint::{Encoded, Guarantee};
use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::operator::Tuning;
use panewise_sdk::sink::Reach;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::options::RunOptions;
use crate::plan::Plan;
pub(crate) use follow::submit;

/// A small batch costs more between processes, so a source waits this long for one to fill.
const LINGER: Duration = Duration::from_millis(10);

/// What the submitting program tells its workers, before they know their role.
#[derive(Serialize, Deserialize)]
struct Brief {
    /// How many jobs the program runs on Flink before this one.
    ordinal: u64,
    fingerprint: u64,
    payload: Encoded,
}

/// Present if the host has started this process. One that a worker starts inherits its environment, and has another parent.
static BRIEF: LazyLock<Option<Brief>> = LazyLock::new(|| {
    #[cfg(unix)]
    if std::env::var("PANEWISE_FLINK_HOST")
        .is_ok_and(|host| host == std::os::unix::process::parent_id().to_string())
    {
        let brief = std::fs::read(std::env::var_os("PANEWISE_FLINK_BRIEF")?).ok();
        // It must not take itself for the submitting program.
        return brief.and_then(|bytes| Encoded(bytes).decode().ok()).or_else(|| std::process::exit(1));
    }
    None
});

/// In a worker of a Flink job, the job's [`payload`](crate::FlinkOptions::payload), which is empty if none was set. Otherwise `None`.
///
/// Each worker runs `main` from its start until the job's `run`, which does not return there. [`main`](crate::main) keeps
/// workers from what should happen once. A program that cannot use that asks this function instead.
pub fn worker_payload() -> Option<&'static [u8]> {
    BRIEF.as_ref().map(|brief| &*brief.payload.0)
}

fn fingerprint(plan: &Plan) -> u64 {
    xxh3_64(serde_json::json!(plan.graph.describe()).to_string().as_bytes())
}

fn tuning(options: &RunOptions) -> Tuning {
    let linger = options.batch_interval.min(LINGER);
    Tuning { batch_size: options.batch_size, linger, checked: false, repeatable: false }
}

fn refusal(step: &Step, options: &RunOptions) -> Option<Error> {
    let is_deferred =
        step.sink().is_some_and(|sink| sink.aim(options.checkpoints.guarantee) == Guarantee::AtMostOnce);
    let (cause, help) = match step.sink().map(|sink| sink.reach) {
        _ if step.source().is_some_and(|source| source.is_local) => (
            "its input is in this process, where a cluster cannot read it",
            "read files or a server that the cluster can reach",
        ),
        Some(Reach::Local) => (
            "its output stays in one process, which a cluster cannot write to",
            "use `collect` or `record` with a type that has serde, or write to files or a server",
        ),
        Some(Reach::Memory) if !options.follows_flink() => (
            "nothing would take its elements from a job that is left to the cluster",
            "follow the job, or write to files or a server",
        ),
        Some(Reach::Memory | Reach::Console) if is_deferred => (
            "output that comes back from a cluster cannot be at most once",
            "give this step another guarantee",
        ),
        _ => return None,
    };
    Some(Error::refused("needs_one_process", cause).help(help).in_step(&step.label))
}

/// The plan as far as it can be known here. The inputs are asked on the cluster, since they may be out of reach.
pub(crate) fn plan(graph: Graph, options: &RunOptions) -> Result<Plan> {
    Error::all(graph.steps().iter().filter_map(|step| refusal(step, options)))?;
    Plan::new(graph, options.parallelism.unwrap_or(1), tuning(options), options, Some(&BTreeMap::new()))
}

/// The program has come to a job for Flink. Returns its ordinal if it is to be submitted. A worker passes over the jobs before its
/// own, and does not return from that.
pub(crate) fn enter(plan: &Plan) -> Option<u64> {
    static JOBS: AtomicU64 = AtomicU64::new(0);
    let (ordinal, options) = (JOBS.fetch_add(1, SeqCst), &plan.options.flink);
    match &*BRIEF {
        None => Some(if options.arguments.is_some() || options.payload.is_some() { 0 } else { ordinal }),
        #[cfg(unix)]
        Some(brief) if brief.ordinal == ordinal => cluster::serve(plan, brief),
        Some(_) => None,
    }
}

/// Whether this is a worker, which must not repeat what a local job has written. One that only collects may shape its own job.
pub(crate) fn leaves_out(plan: &Plan) -> bool {
    let mut sinks = plan.graph.steps().iter().filter_map(Step::sink);
    let writes = sinks.any(|sink| !sink.discards && matches!(sink.reach, Reach::Anywhere | Reach::Console));
    BRIEF.is_some() && (writes || plan.options.is_durable())
}
