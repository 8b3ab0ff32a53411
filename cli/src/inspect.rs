//! `panewise inspect`, which shows what a job's checkpoints contain.
//!
//! A checkpoint's *manifest* is the file that lists its contents. A *split* is the part of a
//! source's input that one reader reads.

use std::fmt::Write;

use panewise::runner::{CheckpointSummary, Inspector};
use panewise::time::Timestamp;
use panewise::{Error, Result};
use serde_json::Value;

use crate::print;

/// The most splits that are listed for one source. A source may have a split for each of a million
/// files.
const MAX_LISTED_SPLITS: usize = 8;

/// Lists the checkpoints in a folder and verifies their checksums, or prints one key's state
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A job's --checkpoint-dir, a savepoint, or one manifest file in either of them
    #[arg(value_name = "DIR")]
    path: String,
    /// Print this key's state in the latest checkpoint, as JSON. Write the key as text or as JSON:
    /// JFK, 7, '["JFK",7]'
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Print the list as JSON, with the position of every split and the settings of each step
    #[arg(long)]
    json: bool,
}

/// Formats a number of bytes, such as `96 B` or `1.4 KiB`.
fn format_size(bytes: u64) -> String {
    let (power, unit) = match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => return format!("{bytes} B"),
        1 => (1, "KiB"),
        2 => (2, "MiB"),
        _ => (3, "GiB"),
    };
    format!("{:.1} {unit}", bytes as f64 / 1024_f64.powi(power))
}

fn is_damaged(checkpoint: &CheckpointSummary) -> bool {
    !checkpoint.faults.is_empty()
}

/// Returns a checkpoint as text: a heading, any damage that was found, and a table of its steps.
fn describe(checkpoint: &CheckpointSummary) -> String {
    let CheckpointSummary {
        id,
        status,
        manifest,
        ..
    } = checkpoint;
    let written = match checkpoint.time {
        Some(time) => format!(", written {}", Timestamp::from_millis(time.as_millis())),
        None => String::new(),
    };
    let health = if is_damaged(checkpoint) {
        "DAMAGED"
    } else {
        "checksums verified"
    };
    let mut text = format!("checkpoint {id} ({status}){written}: {health}\n  {manifest}\n");
    for damage in &checkpoint.faults {
        _ = writeln!(text, "  {damage}");
    }
    write_step_table(&mut text, checkpoint);
    text
}

/// Appends a table that has one row for each step. A source's row is followed by its splits. A step
/// is one transform of the pipeline, and its `elements` are those that it has taken in or, for a
/// source, emitted.
fn write_step_table(text: &mut String, checkpoint: &CheckpointSummary) {
    if checkpoint.steps.is_empty() {
        return;
    }
    let name_width = checkpoint
        .steps
        .iter()
        .map(|step| step.name.chars().count())
        .fold("step".len(), usize::max);
    let write_row = |text: &mut String, cells: [&str; 6]| {
        let [name, kind, size, new, elements, watermark] = cells;
        let row = format!(
            "  {name:name_width$}  {kind:10}  {size:>10}  {new:>10}  {elements:>12}  {watermark}"
        );
        _ = writeln!(text, "{}", row.trim_end());
    };
    write_row(
        text,
        ["step", "kind", "size", "new", "elements", "watermark"],
    );
    for step in &checkpoint.steps {
        let size = format_size(step.bytes);
        // `new` is the part of the step's state that this checkpoint wrote, instead of reusing it
        // from earlier checkpoints.
        let new = format_size(step.new_bytes);
        let elements = step.elements.to_string();
        let watermark = step
            .watermark
            .map(|time| time.to_string())
            .unwrap_or_default();
        write_row(
            text,
            [&step.name, &step.kind, &size, &new, &elements, &watermark],
        );
        if step.kind == "source" {
            write_splits(text, &step.positions);
        }
    }
}

/// Appends a line for each of a source's first splits, with the position that the split has
/// reached.
fn write_splits(text: &mut String, splits: &[Value]) {
    for split in splits.iter().take(MAX_LISTED_SPLITS) {
        let status = split["status"].as_str().unwrap_or_default();
        // If the source gives no summary, show the stored form of the split's unread part.
        let position = match split["summary"].as_str() {
            Some(summary) => summary.to_owned(),
            None => split["rest"].to_string(),
        };
        _ = writeln!(
            text,
            "    split {} ({status}) at {position}",
            split["number"]
        );
    }
    if splits.len() > MAX_LISTED_SPLITS {
        let unlisted = splits.len() - MAX_LISTED_SPLITS;
        _ = writeln!(text, "    and {unlisted} more, which --json shows");
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(Error::failed)?)
}

fn print_key_state(inspector: &Inspector, key: &str) -> Result<()> {
    let states = inspector.key_state(key)?;
    if states.is_empty() {
        let help = "the key's windows may have expired; write a key of several parts as a JSON \
                    array, or as a JSON object if the parts have names";
        return Err(
            Error::failed(format_args!("no step holds state for the key {key}")).help(help),
        );
    }
    print_json(&states)
}

/// Fails if any checkpoint is damaged. The error says how the job can go on.
fn check_none_damaged(checkpoints: &[CheckpointSummary]) -> Result<()> {
    let Some(latest_damaged) = checkpoints
        .iter()
        .rfind(|checkpoint| is_damaged(checkpoint))
    else {
        return Ok(());
    };
    let latest_intact = checkpoints
        .iter()
        .rfind(|checkpoint| !is_damaged(checkpoint));
    let help = match latest_intact {
        Some(intact) if intact.id > latest_damaged.id => {
            "the job resumes from a later checkpoint, which is intact".into()
        }
        Some(intact) => format!(
            "to go back to an intact checkpoint, run the job with --from-savepoint {}",
            intact.manifest
        ),
        None => "no checkpoint is intact; restore a good copy, or start from a savepoint".into(),
    };
    Err(Error::failed(format_args!("checkpoint {} is damaged", latest_damaged.id)).help(help))
}

/// Runs the subcommand.
pub(crate) fn run(args: &Args) -> Result<()> {
    let inspector = Inspector::open(&args.path)?;
    if let Some(key) = &args.key {
        return print_key_state(&inspector, key);
    }
    let checkpoints = inspector.checkpoints()?;
    if args.json {
        print_json(&checkpoints)?;
    } else {
        let descriptions: Vec<String> = checkpoints.iter().map(describe).collect();
        print(descriptions.join("\n").trim_end())?;
    }
    check_none_damaged(&checkpoints)
}
