//! The run options in Flink's terms.

use std::time::Duration;

use panewise_sdk::Result;
use xxhash_rust::xxh3::xxh3_64;

use panewise_cluster::frame::zero_terminated;
use panewise_cluster::jar::Jar;
use panewise_runner::checkpoint::store::CLUSTER_RUNS;
use panewise_runner::options::RunOptions;

use crate::options::Flink;

/// How often Flink restarts a job whose worker or machine is lost, unless `--restarts` is given.
const RESTARTS: u32 = 10;

pub(crate) struct Settings {
    pub(crate) name: String,
    /// The places under which the same command's earlier runs have left checkpoints and savepoints.
    pub(crate) roots: Vec<String>,
    /// The folder within each of those for the runs that descend from one savepoint, or from none.
    pub(crate) lineage: String,
    /// Where a stop writes its savepoint, unless that is left to the cluster.
    pub(crate) savepoints: Option<String>,
    pub(crate) from_savepoint: Option<String>,
    /// Flink's options, where the cluster states none and in any case.
    pub(crate) defaults: Vec<(String, String)>,
    pub(crate) overrides: Vec<(String, String)>,
}

/// Flink takes only absolute places. It names a local one `file:/path`.
pub(crate) fn place(given: &str) -> Result<String> {
    let whole = if given.contains("://") {
        given.into()
    } else {
        format!(
            "file://{}",
            std::path::absolute(given.strip_prefix("file:").unwrap_or(given))?.display()
        )
    };
    Ok(whole.trim_end_matches('/').into())
}

fn millis(duration: Duration) -> String {
    format!("{} ms", duration.as_millis().max(10))
}

impl Settings {
    pub(crate) fn new(flink: &Flink, run: &RunOptions) -> Result<Self> {
        let options = &run.checkpoints;
        let [checkpoints, savepoints, from_savepoint] = [
            &options.checkpoint_dir,
            &options.savepoint_dir,
            &options.from_savepoint,
        ]
        .map(|given| given.as_deref().map(place).transpose());
        let (checkpoints, savepoints, from_savepoint) =
            (checkpoints?, savepoints?, from_savepoint?);
        let short = |place: &String| format!("{:08x}", xxh3_64(place.as_bytes()) as u32);
        let origin = from_savepoint
            .as_ref()
            .map_or("new".into(), |place| format!("from-{}", short(place)));
        let lineage = format!("{CLUSTER_RUNS}/{origin}");
        // Other jobs may have the same --savepoint-dir.
        let own_savepoints = savepoints
            .as_ref()
            .zip(checkpoints.as_ref())
            .map(|(all, own)| format!("{all}/of-{}", short(own)));
        let roots = Vec::from_iter(checkpoints.iter().cloned().chain(own_savepoints));

        let restarts = if options.restarts == 0 {
            RESTARTS
        } else {
            options.restarts
        };
        let defaults = [
            ("state.backend.type", "rocksdb".into()),
            ("execution.checkpointing.incremental", "true".into()),
            // A barrier waits while a batch job fires its windows.
            ("execution.checkpointing.timeout", "1 h".into()),
            (
                "execution.checkpointing.externalized-checkpoint-retention",
                "RETAIN_ON_CANCELLATION".into(),
            ),
            ("execution.buffer-timeout.interval", millis(Duration::ZERO)),
            ("restart-strategy.type", "exponential-delay".into()),
            (
                "restart-strategy.exponential-delay.attempts-before-reset-backoff",
                restarts.to_string(),
            ),
            (
                "restart-strategy.exponential-delay.initial-backoff",
                millis(options.restart_delay),
            ),
            (
                "restart-strategy.exponential-delay.max-backoff",
                millis(options.restart_delay.max(Duration::from_secs(60))),
            ),
            (
                "restart-strategy.exponential-delay.reset-backoff-threshold",
                "10 min".into(),
            ),
        ];
        let wanted = [
            // A database for each grouping would take longer to open than a small job to run.
            (
                "state.backend.type",
                run.workers.has_small_state.then(|| "hashmap".into()),
            ),
            (
                "parallelism.default",
                run.parallelism.map(|workers| workers.to_string()),
            ),
            (
                "execution.checkpointing.interval",
                Some(millis(options.checkpoint_interval)),
            ),
            (
                "execution.checkpointing.dir",
                checkpoints.as_ref().map(|root| format!("{root}/{lineage}")),
            ),
        ];
        // The protocol rests on these. The leader says what becomes of state whose step has gone.
        let needed = [
            ("execution.runtime-mode", "STREAMING"),
            ("execution.checkpointing.mode", "EXACTLY_ONCE"),
            ("execution.checkpointing.unaligned.enabled", "false"),
            ("execution.checkpointing.max-concurrent-checkpoints", "1"),
            (
                "execution.checkpointing.checkpoints-after-tasks-finish",
                "true",
            ),
            ("execution.state-recovery.ignore-unclaimed-state", "true"),
        ];
        let wanted = wanted
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)));
        let needed = needed.map(|(key, value)| (key.into(), value.into()));
        let binary_name = flink
            .binary
            .as_ref()
            .and_then(|binary| Some(binary.file_stem()?.to_string_lossy().into()));
        let name = run
            .job_name
            .clone()
            .or(binary_name)
            .unwrap_or_else(|| run.display_name());
        Ok(Self {
            name: checkpoints.map_or(name.clone(), |place| format!("{name} in {place}")),
            savepoints: roots
                .last()
                .map(|root| format!("{root}/{lineage}"))
                .or(savepoints),
            defaults: defaults.map(|(key, value)| (key.into(), value)).into(),
            overrides: wanted
                .chain(flink.conf.iter().cloned())
                .chain(needed)
                .collect(),
            roots,
            lineage,
            from_savepoint,
        })
    }

    /// Adds the settings to a job's jar, as the host's class `Bundle` reads them.
    pub(crate) fn add_to(&self, jar: &mut Jar) -> Result<()> {
        let folder = std::env::current_dir()
            .unwrap_or_default()
            .display()
            .to_string();
        let mut general = vec![
            "name",
            &self.name,
            "folder",
            &folder,
            "lineage",
            &self.lineage,
        ];
        if let Some(savepoint) = &self.from_savepoint {
            general.extend(["savepoint", savepoint]);
        }
        jar.add("settings", &zero_terminated(general))?;
        jar.add("roots", &zero_terminated(&self.roots))?;
        for (name, options) in [("defaults", &self.defaults), ("overrides", &self.overrides)] {
            jar.add(
                name,
                &zero_terminated(options.iter().flat_map(|(key, value)| [key, value])),
            )?;
        }
        Ok(())
    }
}
