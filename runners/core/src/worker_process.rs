//! How a program learns that a cluster has started it as a worker (a process that runs a part of a
//! job), and for which of the program's jobs.
//!
//! Closures cannot be serialized, so each worker runs the program's `main` again until it reaches
//! the job. The *host*, which is the cluster's process that starts the worker, writes the job's
//! [`worker_manifest`](crate::runner::JobContext::worker_manifest) to a file. It then sets two
//! environment variables for the worker: [`MANIFEST_VARIABLE`] and [`PARENT_VARIABLE`].
//!
//! The *worker manifest* identifies the job among those that the program runs. It is unrelated to a
//! checkpoint's manifest. `Reach::Anywhere` marks a sink that any process can write, such as a
//! file, and `Reach::Console` marks one that writes to standard output.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::graph::Step;
use panewise_sdk::sink::Reach;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::plan::Plan;

/// The environment variable that holds the path of the worker manifest.
pub const MANIFEST_VARIABLE: &str = "PANEWISE_WORKER_MANIFEST";
/// The environment variable that holds the host's process id. A process that a worker starts
/// inherits the variables, but its parent is not the host, which shows that it is not itself a
/// worker.
pub const PARENT_VARIABLE: &str = "PANEWISE_WORKER_PARENT";

/// What the submitting program tells its workers.
#[derive(Serialize, Deserialize)]
struct WorkerManifest {
    /// How many other cluster jobs the program starts before this job. A worker skips those jobs.
    ordinal: u64,
    /// A hash of the pipeline's steps.
    fingerprint: u64,
    /// The bytes that the submitting program passes to its workers, which may be none.
    payload: Encoded,
}

/// The manifest of this process, if it is a worker.
static MANIFEST: LazyLock<Option<WorkerManifest>> = LazyLock::new(|| {
    let path = std::env::var_os(MANIFEST_VARIABLE)?;
    if std::env::var(PARENT_VARIABLE).ok()? != parent_id()?.to_string() {
        return None;
    }
    match std::fs::read(path)
        .ok()
        .and_then(|bytes| Encoded(bytes).decode().ok())
    {
        Some(manifest) => Some(manifest),
        // A worker must not take itself for the submitting program.
        None => std::process::exit(1),
    }
});

#[cfg(unix)]
fn parent_id() -> Option<u32> {
    Some(std::os::unix::process::parent_id())
}

#[cfg(not(unix))]
fn parent_id() -> Option<u32> {
    None
}

/// In a worker of a cluster job, returns the job's
/// [`payload`](crate::options::WorkerOptions::payload), which is empty if none was set. In any
/// other process it returns `None`.
///
/// Each worker runs `main` from its start until the job's `run`, which does not return there.
/// `panewise::main` keeps workers from repeating setup that should happen only once. A program that
/// cannot use `panewise::main` calls this function to learn whether it is a worker.
pub fn worker_payload() -> Option<&'static [u8]> {
    MANIFEST.as_ref().map(|manifest| &*manifest.payload.0)
}

/// Fails if this worker has built another pipeline than the submitting program did.
pub fn check_same_pipeline(plan: &Plan) -> Result<()> {
    if MANIFEST
        .as_ref()
        .is_some_and(|manifest| manifest.fingerprint != fingerprint(plan))
    {
        let cause =
            "on the cluster, the program builds another pipeline than it did when it was submitted";
        return Err(Error::refused("plan_mismatch", cause).help(
            "let the pipeline depend on the arguments alone, and build any binary for the cluster from the same source",
        ));
    }
    Ok(())
}

fn fingerprint(plan: &Plan) -> u64 {
    xxh3_64(
        serde_json::json!(plan.graph.describe())
            .to_string()
            .as_bytes(),
    )
}

/// What this process does with a job that the program has reached.
pub(crate) enum Role {
    /// This process runs or submits the job. The worker manifest is empty for a local job.
    Run { worker_manifest: Vec<u8> },
    /// This process is one of the job's workers.
    Work,
    /// This process is a worker of a later job, and passes over this one.
    Skip,
}

/// Returns what this process does with a job. It must be called once for each job, in the program's
/// order.
pub(crate) fn role_in(plan: &Plan) -> Result<Role> {
    static CLUSTER_JOBS: AtomicU64 = AtomicU64::new(0);
    if !plan.placement().is_cluster() {
        // While a worker runs `main` again, it must not repeat the output of a local job. A local
        // job that only collects results in memory is run again, since the pipeline of the worker's
        // own job may depend on those results. A local job with checkpoints (`is_durable`) is
        // skipped too.
        let mut sinks = plan.graph.steps().iter().filter_map(Step::sink);
        let writes = sinks
            .any(|sink| !sink.discards && matches!(sink.reach, Reach::Anywhere | Reach::Console));
        if MANIFEST.is_some() && (writes || plan.is_durable()) {
            return Ok(Role::Skip);
        }
        return Ok(Role::Run {
            worker_manifest: Vec::new(),
        });
    }
    let ordinal = CLUSTER_JOBS.fetch_add(1, SeqCst);
    if let Some(manifest) = &*MANIFEST {
        return Ok(if manifest.ordinal == ordinal {
            Role::Work
        } else {
            Role::Skip
        });
    }
    let workers = &plan.options.workers;
    // Workers that get arguments or a payload of their own must reach this job before any other
    // cluster job.
    let is_workers_first_job = workers.arguments.is_some() || workers.payload.is_some();
    let manifest = WorkerManifest {
        ordinal: if is_workers_first_job { 0 } else { ordinal },
        fingerprint: fingerprint(plan),
        payload: Encoded(workers.payload.clone().unwrap_or_default()),
    };
    Ok(Role::Run {
        worker_manifest: Encoded::new(&manifest)?.0,
    })
}
