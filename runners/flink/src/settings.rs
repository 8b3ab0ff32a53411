//! Translates the run options into the settings that the host (Panewise's Java code inside Flink)
//! reads from the job's jar: the job's name, Flink's configuration, and the directories of
//! checkpoints and savepoints.
//!
//! A *snapshot* is a checkpoint or a savepoint. A *lineage* is all the runs of a job that were
//! given the same `--from-savepoint`, or all those that were given none. Each lineage has its own
//! directory, so the host can tell whether the job has already started from that savepoint. If it
//! has, the host resumes from the lineage's latest snapshot instead.
//!
//! ```text
//! checkpoints:  CHECKPOINT_DIR/LINEAGE_DIR
//! savepoints:   SAVEPOINT_DIR/of-HASH_OF_CHECKPOINT_DIR/LINEAGE_DIR, or with the checkpoints
//! ```

use std::time::Duration;

use panewise_cluster::frame::zero_terminated;
use panewise_cluster::jar::Jar;
use panewise_runner::checkpoint::store::CLUSTER_RUNS;
use panewise_runner::options::RunOptions;
use panewise_sdk::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::options::Flink;

/// The number of times that Flink restarts a job that has lost a process or a machine, unless
/// `--restarts` is given.
const DEFAULT_RESTARTS: u32 = 10;
/// The limit to which the delay between restarts grows, unless `--restart-delay` is longer.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
/// The shortest duration that is passed to Flink.
const MIN_DURATION: Duration = Duration::from_millis(10);

/// The Flink options that Panewise's checkpoints rely on. Not even `--flink-conf` overrides them.
const REQUIRED_CONFIG: [(&str, &str); 6] = [
    ("execution.runtime-mode", "STREAMING"),
    ("execution.checkpointing.mode", "EXACTLY_ONCE"),
    ("execution.checkpointing.unaligned.enabled", "false"),
    ("execution.checkpointing.max-concurrent-checkpoints", "1"),
    (
        "execution.checkpointing.checkpoints-after-tasks-finish",
        "true",
    ),
    // Panewise's own restore, and not Flink, decides what happens to the state of a step that was
    // removed.
    ("execution.state-recovery.ignore-unclaimed-state", "true"),
];

/// Entries of Flink's configuration. A later entry replaces an earlier entry with the same key.
#[derive(Default)]
struct FlinkConfig {
    /// Keys and values, alternating, as the host reads them.
    keys_and_values: Vec<String>,
}

impl FlinkConfig {
    fn set(&mut self, key: &str, value: &str) {
        self.keys_and_values.push(key.to_owned());
        self.keys_and_values.push(value.to_owned());
    }
}

/// The settings of one job on Flink.
pub(crate) struct JobSettings {
    /// The job's name in Flink, which ends with the checkpoint directory if there is one.
    name: String,
    /// The directories under which earlier runs of the same command have left snapshots. The first
    /// is `--checkpoint-dir`, and the list is empty without that flag.
    pub(crate) snapshot_roots: Vec<String>,
    /// The directory of this run's lineage, relative to each of the roots.
    lineage_dir: String,
    /// The directory for new savepoints, or `None` to use the cluster's own.
    pub(crate) savepoint_dir: Option<String>,
    from_savepoint: Option<String>,
    /// The options that apply only if the cluster's configuration does not set them.
    defaults: FlinkConfig,
    /// The options that replace the cluster's configuration.
    overrides: FlinkConfig,
}

impl JobSettings {
    pub(crate) fn new(flink: &Flink, options: &RunOptions) -> Result<Self> {
        let optional_url = |path: &Option<String>| path.as_deref().map(absolute_url).transpose();
        let checkpoint_root = optional_url(&options.checkpoints.checkpoint_dir)?;
        let savepoint_root = optional_url(&options.checkpoints.savepoint_dir)?;
        let from_savepoint = optional_url(&options.checkpoints.from_savepoint)?;

        // `CLUSTER_RUNS` is the folder, within a checkpoint directory, that is reserved for Flink.
        let lineage_dir = match &from_savepoint {
            Some(savepoint) => format!("{CLUSTER_RUNS}/from-{}", short_hash(savepoint)),
            None => format!("{CLUSTER_RUNS}/new"),
        };
        let mut name = job_name(flink, options);
        let mut snapshot_roots = Vec::new();
        if let Some(checkpoint_root) = &checkpoint_root {
            name = format!("{name} in {checkpoint_root}");
            snapshot_roots.push(checkpoint_root.clone());
            if let Some(savepoint_root) = &savepoint_root {
                // Other jobs may have the same --savepoint-dir, so this job takes a subdirectory.
                snapshot_roots.push(format!(
                    "{savepoint_root}/of-{}",
                    short_hash(checkpoint_root)
                ));
            }
        }
        let checkpoint_dir = checkpoint_root.map(|root| format!("{root}/{lineage_dir}"));
        let savepoint_dir = match snapshot_roots.last() {
            Some(root) => Some(format!("{root}/{lineage_dir}")),
            None => savepoint_root,
        };
        Ok(Self {
            name,
            snapshot_roots,
            lineage_dir,
            savepoint_dir,
            from_savepoint,
            defaults: default_config(options),
            overrides: overriding_config(flink, options, checkpoint_dir.as_deref()),
        })
    }

    /// Adds the settings to a job's jar, as the entries that the host's class `JobJar` reads.
    pub(crate) fn add_to(&self, jar: &mut Jar) -> Result<()> {
        let working_dir = std::env::current_dir().unwrap_or_default();
        let working_dir = working_dir.display().to_string();
        // Keys and values alternate.
        let mut settings: Vec<&str> = Vec::new();
        settings.extend(["name", &self.name]);
        settings.extend(["folder", &working_dir]);
        settings.extend(["lineage", &self.lineage_dir]);
        if let Some(savepoint) = &self.from_savepoint {
            settings.extend(["savepoint", savepoint]);
        }
        jar.add("settings", &zero_terminated(settings))?;
        jar.add("roots", &zero_terminated(&self.snapshot_roots))?;
        jar.add("defaults", &zero_terminated(&self.defaults.keys_and_values))?;
        jar.add(
            "overrides",
            &zero_terminated(&self.overrides.keys_and_values),
        )
    }
}

/// Returns the name that the user gave the job, or else the name of the program.
fn job_name(flink: &Flink, options: &RunOptions) -> String {
    if let Some(name) = &options.job_name {
        return name.clone();
    }
    match flink.binary.as_ref().and_then(|binary| binary.file_stem()) {
        Some(binary_name) => binary_name.to_string_lossy().into(),
        None => options.display_name(),
    }
}

/// Returns the options that apply only if the cluster's configuration does not set them.
fn default_config(options: &RunOptions) -> FlinkConfig {
    let mut config = FlinkConfig::default();
    config.set("state.backend.type", "rocksdb");
    config.set("execution.checkpointing.incremental", "true");
    // The timeout is long because a barrier waits while a job with bounded input fires its windows.
    config.set("execution.checkpointing.timeout", "1 h");
    config.set(
        "execution.checkpointing.externalized-checkpoint-retention",
        "RETAIN_ON_CANCELLATION",
    );
    config.set(
        "execution.buffer-timeout.interval",
        &format_duration(MIN_DURATION),
    );

    let restarts = match options.checkpoints.restarts {
        0 => DEFAULT_RESTARTS,
        restarts => restarts,
    };
    let restart_delay = options.checkpoints.restart_delay;
    config.set("restart-strategy.type", "exponential-delay");
    config.set(
        "restart-strategy.exponential-delay.attempts-before-reset-backoff",
        &restarts.to_string(),
    );
    config.set(
        "restart-strategy.exponential-delay.initial-backoff",
        &format_duration(restart_delay),
    );
    config.set(
        "restart-strategy.exponential-delay.max-backoff",
        &format_duration(restart_delay.max(MAX_RESTART_DELAY)),
    );
    config.set(
        "restart-strategy.exponential-delay.reset-backoff-threshold",
        "10 min",
    );
    config
}

/// Returns the options that replace the cluster's configuration. In rising order of precedence,
/// they come from the run options, from `--flink-conf` and from [`REQUIRED_CONFIG`].
fn overriding_config(
    flink: &Flink,
    options: &RunOptions,
    checkpoint_dir: Option<&str>,
) -> FlinkConfig {
    let mut config = FlinkConfig::default();
    if options.workers.has_small_state {
        // Opening a RocksDB database for each step that groups by key would take longer than
        // running a small job.
        config.set("state.backend.type", "hashmap");
    }
    if let Some(parallelism) = options.parallelism {
        config.set("parallelism.default", &parallelism.to_string());
    }
    let interval = format_duration(options.checkpoints.checkpoint_interval);
    config.set("execution.checkpointing.interval", &interval);
    if let Some(checkpoint_dir) = checkpoint_dir {
        config.set("execution.checkpointing.dir", checkpoint_dir);
    }
    for (key, value) in &flink.conf {
        config.set(key, value);
    }
    for (key, value) in REQUIRED_CONFIG {
        config.set(key, value);
    }
    config
}

/// Converts a path or URL into the absolute URL that Flink needs, without a final slash. Also
/// accepts `file:/path`, which is how Flink prints a local path.
pub(crate) fn absolute_url(path_or_url: &str) -> Result<String> {
    let url = if path_or_url.contains("://") {
        path_or_url.into()
    } else {
        let path = path_or_url.strip_prefix("file:").unwrap_or(path_or_url);
        format!("file://{}", std::path::absolute(path)?.display())
    };
    Ok(url.trim_end_matches('/').into())
}

/// Returns eight hexadecimal digits that stand for a URL in the name of a directory.
fn short_hash(url: &str) -> String {
    format!("{:08x}", xxh3_64(url.as_bytes()) as u32)
}

/// Formats a duration for Flink's configuration, raising it to [`MIN_DURATION`] if it is shorter.
fn format_duration(duration: Duration) -> String {
    format!("{} ms", duration.max(MIN_DURATION).as_millis())
}
