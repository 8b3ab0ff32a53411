//! `panewise inspect`: what is in a job's checkpoints.

use std::fmt::Write;

use panewise::runner::{CheckpointSummary, Inspector};
use panewise::time::Timestamp;
use panewise::{Error, Result};

use crate::print;

/// A source may have a split for each of a million files.
const MOST_POSITIONS: usize = 8;

/// Lists the checkpoints in a folder and verifies their checksums, or prints one key's state
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A job's --checkpoint-dir, a savepoint, or one manifest in either
    #[arg(value_name = "DIR")]
    place: String,
    /// Print this key's state in the latest checkpoint, as JSON. Give it as text or as JSON: JFK, 7, '["JFK",7]'
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Print the list as JSON, with every position and each step's settings
    #[arg(long)]
    json: bool,
}

fn size(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(3) {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}iB",
            bytes as f64 / 1024_f64.powi(power as i32),
            ["K", "M", "G"][power as usize - 1]
        ),
    }
}

fn describe(checkpoint: &CheckpointSummary) -> String {
    let CheckpointSummary {
        id,
        status,
        manifest,
        faults,
        steps,
        ..
    } = checkpoint;
    let time = checkpoint
        .time
        .map(|time| format!(", written {}", Timestamp::from_millis(time.as_millis())));
    let health = if faults.is_empty() {
        "checksums verified"
    } else {
        "DAMAGED"
    };
    let mut text = format!(
        "checkpoint {id} ({status}){}: {health}\n  {manifest}\n",
        time.unwrap_or_default()
    );
    faults
        .iter()
        .for_each(|fault| _ = writeln!(text, "  {fault}"));

    let width = steps
        .iter()
        .map(|step| step.name.chars().count())
        .fold("step".len(), usize::max);
    let row = |[name, kind, bytes, new, elements, watermark]: [&str; 6]| {
        format!("  {name:width$}  {kind:10}  {bytes:>10}  {new:>10}  {elements:>12}  {watermark}")
            .trim_end()
            .to_owned()
            + "\n"
    };
    if !steps.is_empty() {
        text += &row(["step", "kind", "size", "new", "elements", "watermark"]);
    }
    for step in steps {
        let watermark = step
            .watermark
            .map(|time| time.to_string())
            .unwrap_or_default();
        text += &row([
            &step.name,
            &step.kind,
            &size(step.bytes),
            &size(step.new_bytes),
            &step.elements.to_string(),
            &watermark,
        ]);
        let positions = if step.kind == "source" {
            &step.positions[..]
        } else {
            &[]
        };
        for split in positions.iter().take(MOST_POSITIONS) {
            _ = writeln!(
                text,
                "    split {} ({}) at {}",
                split["number"],
                split["status"].as_str().unwrap_or_default(),
                split["summary"]
                    .as_str()
                    .map_or(split["rest"].to_string(), String::from)
            );
        }
        if positions.len() > MOST_POSITIONS {
            _ = writeln!(
                text,
                "    and {} more, which --json shows",
                positions.len() - MOST_POSITIONS
            );
        }
    }
    text
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(Error::failed)?)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let inspector = Inspector::open(&args.place)?;
    if let Some(key) = &args.key {
        let states = inspector.key_state(key)?;
        if states.is_empty() {
            return Err(Error::failed(format_args!("no step holds state for the key {key}")).help(
                "its windows may have expired; write a tuple as a JSON array, and a struct as an object",
            ));
        }
        return print_json(&states);
    }
    let checkpoints = inspector.checkpoints()?;
    if args.json {
        print_json(&checkpoints)?;
    } else {
        print(
            Vec::from_iter(checkpoints.iter().map(describe))
                .join("\n")
                .trim_end(),
        )?;
    }
    let Some(damaged) = checkpoints
        .iter()
        .rfind(|checkpoint| !checkpoint.faults.is_empty())
    else {
        return Ok(());
    };
    let help = match checkpoints
        .iter()
        .rfind(|checkpoint| checkpoint.faults.is_empty())
    {
        Some(sound) if sound.id > damaged.id => {
            "the job resumes from a later one, which is sound".into()
        }
        Some(sound) => {
            format!(
                "to go back to a sound one, run the job with --from-savepoint {}",
                sound.manifest
            )
        }
        None => "none is sound; put back a good copy, or start from a savepoint".into(),
    };
    Err(Error::failed(format_args!("checkpoint {} is damaged", damaged.id)).help(help))
}
