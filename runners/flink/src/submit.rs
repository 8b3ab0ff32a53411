//! Packs a job into a jar, and submits the jar to a Flink cluster or writes it to a file.

use std::path::Path;
use std::time::Instant;

use panewise_cluster::jar::{self, Jar};
use panewise_runner::runner::JobContext;
use panewise_runner::status::Ending;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::follow;
use crate::options::Flink;
use crate::rest::{RestClient, is_terminal_state};
use crate::settings::JobSettings;

/// The jar of the host, which is Panewise's Java code inside Flink. Maven builds it from
/// `runners/flink-host`.
const HOST_JAR: &[u8] = include_bytes!("host.jar");

/// Submits the job, and polls Flink until the job ends. Returns at once with `--flink-detach`, and
/// only writes the jar with `--flink-jar`.
pub(crate) fn run_job(flink: &Flink, context: &JobContext) -> Result<Ending> {
    let JobContext { plan, notify, .. } = context;
    let started_at = Instant::now();
    let options = plan.options();
    let settings = JobSettings::new(flink, options)?;
    if let Some(path) = &flink.jar {
        return write_jar(&build_jar(flink, context, &settings)?, path, context);
    }

    let rest = RestClient::new(flink.url.as_deref().unwrap_or_default())?;
    check_not_running(&rest, &settings)?;
    let job_id = match rest.run_jar(build_jar(flink, context, &settings)?) {
        Ok(job_id) => job_id,
        // The host has found that an earlier run with the same checkpoints finished the job.
        Err(error) if error.kind() == ErrorKind::Refused("already_finished") => {
            return Ok(Ending::AlreadyFinished);
        }
        Err(error) => return Err(error),
    };
    notify(&format!("submitted the job {job_id} to {}", rest.address()));
    if options.checkpoints.checkpoint_dir.is_some() {
        // `promises` returns the delivery guarantee of each sink, which prints as one sentence.
        for sink_guarantee in plan.promises() {
            notify(&sink_guarantee.to_string());
        }
    }
    if flink.detach {
        return Ok(Ending::Detached);
    }
    follow::follow_job(context, &rest, &job_id, &settings, started_at)
}

/// Returns a jar that holds the Java host, the program and the job's settings.
fn build_jar(flink: &Flink, context: &JobContext, settings: &JobSettings) -> Result<Vec<u8>> {
    let mut jar = Jar::new(HOST_JAR, context, &flink.program()?, "--flink-binary")?;
    settings.add_to(&mut jar)?;
    jar.finish()
}

/// Writes the jar to a file, and tells the user how to start it.
fn write_jar(bytes: &[u8], path: &Path, context: &JobContext) -> Result<Ending> {
    jar::write(bytes, path)?;
    (context.notify)(&format!(
        "wrote {0}: start it with `flink run {0}`",
        path.display()
    ));
    Ok(Ending::Detached)
}

/// Fails if the cluster is running a job with the same checkpoint directory. Such a job is
/// recognized by its name, which ends with that directory.
fn check_not_running(rest: &RestClient, settings: &JobSettings) -> Result<()> {
    let overview = rest.get("/jobs/overview")?;
    // The first of the `snapshot_roots` is `--checkpoint-dir`. The list is empty without that flag.
    let Some(checkpoint_dir) = settings.snapshot_roots.first() else {
        return Ok(());
    };
    let name_suffix = format!(" in {checkpoint_dir}");
    for job in overview["jobs"].as_array().into_iter().flatten() {
        let name = job["name"].as_str().unwrap_or_default();
        if name.ends_with(&name_suffix) && !is_terminal_state(&job["state"]) {
            let cause = format!(
                "the job {} is running there with the same --checkpoint-dir",
                job["jid"]
            );
            return Err(Error::new(ErrorKind::Superseded, cause)
                .help("stop that job first, or give each job its own --checkpoint-dir"));
        }
    }
    Ok(())
}
