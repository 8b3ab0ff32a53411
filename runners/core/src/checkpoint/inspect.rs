//! Reads checkpoints without the program that wrote them, and without disturbing a running job.
//!
//! A *manifest* is the file that describes one checkpoint. A step's keyed state is stored as a log
//! of changes, and `pieces` lists the files of that log, which are called *segments*. `items` is a
//! step's list state, and `receipts` describe the output that a sink has staged.

use std::collections::BTreeMap;
use std::sync::Arc;

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::Serialize;
use serde_json::Value;

use super::json::Json;
use super::manifest::{Manifest, Phase, StepState};
use super::store::CheckpointStore;
use crate::environment::LocalDisk;

/// How many times a read is tried while a running job keeps changing the list of checkpoints.
const MAX_READ_TRIES: u32 = 10;

/// A checkpoint folder or a savepoint, opened for reading. `panewise inspect` is built on it.
pub struct Inspector {
    pub(super) store: CheckpointStore,
    /// The number of the checkpoint to read, if the path of one manifest was given.
    only: Option<u64>,
}

/// A summary of one checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckpointSummary {
    /// The checkpoint's number.
    pub id: u64,
    /// The path of the checkpoint's manifest, which `--from-savepoint` accepts.
    pub manifest: String,
    /// When the checkpoint was written, if its manifest can be read.
    pub time: Option<Timestamp>,
    /// One of `running`, `draining`, `drained`, `completed`, `savepoint`, `unreadable` or `start`.
    /// A job is `drained` if it was told to stop reading and fire every window, and `completed` if
    /// its inputs ended. A run that resumes first writes a copy of the restored checkpoint under a
    /// new number, and that copy has the status `start`.
    pub status: &'static str,
    /// A message for each of the checkpoint's files that is damaged. Every checksum has been
    /// verified.
    pub faults: Vec<String>,
    /// The checkpoint's steps that can have state.
    pub steps: Vec<StepSummary>,
}

/// A summary of one step of a checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepSummary {
    /// The step's name.
    pub name: String,
    /// The kind of step, such as `source`, `grouping` (by key and window), `keyed` (any other step
    /// with state for each key) or `sink`.
    pub kind: String,
    /// The step's settings, such as its window, that must be unchanged for a restore to succeed.
    pub settings: BTreeMap<String, String>,
    /// The size of everything that a restore reads for the step.
    pub bytes: u64,
    /// How many of those bytes this checkpoint wrote.
    pub new_bytes: u64,
    /// The step's watermark.
    pub watermark: Option<Timestamp>,
    /// The number of elements that the step has taken in, or that a source has emitted.
    pub elements: u64,
    /// For a source, the position of each split. For a sink, its staged output.
    pub positions: Vec<Value>,
}

/// Summarizes one step of checkpoint `id`, or returns `None` if the step can have no state.
fn summarize(id: u64, name: &str, step: &StepState) -> Option<Result<StepSummary>> {
    // Only a step that can have state has an `identity`, which is its kind and its settings.
    let identity = step.identity.as_ref()?;
    let items = [&step.items[..], &step.receipts].concat();
    let item_bytes: u64 = items.iter().map(|item| item.0.len() as u64).sum();
    let bytes_since = |first| {
        item_bytes
            + step
                .pieces
                .iter()
                .filter(|segment| segment.checkpoint >= first)
                .map(|segment| segment.bytes)
                .sum::<u64>()
    };
    let positions = Encoded::decode_all::<Json>(if ["source", "sink"].contains(&&*identity.kind) {
        &items
    } else {
        &[]
    });
    Some(positions.map(|positions| {
        StepSummary {
            name: name.into(),
            kind: identity.kind.clone(),
            settings: identity.settings.clone(),
            bytes: bytes_since(0),
            new_bytes: bytes_since(id),
            watermark: step.watermark,
            elements: if identity.kind == "source" {
                step.counts.emitted
            } else {
                step.counts.received
            },
            positions: positions
                .into_iter()
                .map(|Json(position)| position)
                .collect(),
        }
    }))
}

/// Returns the value of [`CheckpointSummary::status`] for a manifest.
fn status(manifest: &Manifest) -> &'static str {
    match manifest.phase {
        _ if manifest.is_savepoint => "savepoint",
        Phase::Completed => "completed",
        Phase::Drained => "drained",
        // `taken` is the checkpoint at which the state was captured, so this manifest is a copy.
        _ if manifest.taken != manifest.id => "start",
        Phase::Draining => "draining",
        Phase::Running => "running",
    }
}

/// Turns an error about a damaged file into the inner error, a one-line message for the summary.
/// Any other error stays the outer error, which ends the inspection.
fn catch_damage<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Refused("damaged_checkpoint") => {
            Ok(Err(error.to_string().lines().take(1).collect()))
        }
        other => other.map(Ok),
    }
}

impl Inspector {
    /// Opens a path or URL. The path or URL of a manifest selects that one checkpoint.
    pub fn open(location: &str) -> Result<Self> {
        CheckpointStore::open_at(location, Arc::new(LocalDisk))
            .map(|(store, only)| Self { store, only })
    }

    /// Returns the numbers of the checkpoints to read, oldest first. Fails if there are none.
    fn ids(&self) -> Result<Vec<u64>> {
        let ids: Vec<_> = self
            .store
            .listing()?
            .checkpoints()
            .into_iter()
            .filter(|&id| self.only.is_none_or(|only| only == id))
            .collect();
        if ids.is_empty() {
            // These checks give a more exact error if the store holds a cluster's checkpoints, or
            // state files whose manifests are lost.
            self.store.check_not_on_cluster()?;
            self.store.check_unused()?;
            let location = self.only.map_or(self.store.location().into(), |id| {
                self.store.manifest_path(id)
            });
            return Err(
                Error::failed(format_args!("there is no checkpoint at {location}"))
                    .help("give a job's --checkpoint-dir, or a savepoint"),
            );
        }
        Ok(ids)
    }

    /// Calls `read` with the checkpoints' numbers. A running job may delete old checkpoints during
    /// the call. So if `read` fails, or `is_intact` rejects its result, and the list of checkpoints
    /// has changed meanwhile, `read` is called again.
    pub(super) fn read_with_retries<T>(
        &self,
        read: impl Fn(&[u64]) -> Result<T>,
        is_intact: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut tries_left = MAX_READ_TRIES;
        loop {
            let ids = self.ids()?;
            let result = read(&ids);
            tries_left -= 1;
            if result.as_ref().is_ok_and(&is_intact) || tries_left == 0 || self.ids()? == ids {
                return result;
            }
        }
    }

    /// Returns a summary of every checkpoint, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointSummary>> {
        let read = |ids: &[u64]| {
            let mut verified = BTreeMap::new();
            ids.iter()
                .map(|&id| self.checkpoint(id, &mut verified))
                .collect()
        };
        self.read_with_retries(read, |all: &Vec<CheckpointSummary>| {
            all.iter().all(|checkpoint| checkpoint.faults.is_empty())
        })
    }

    /// Summarizes one checkpoint. `verified` has the state files that have already been read, each
    /// with the message about its damage if it has any.
    fn checkpoint(
        &self,
        id: u64,
        verified: &mut BTreeMap<String, Option<String>>,
    ) -> Result<CheckpointSummary> {
        let manifest = self.store.manifest_path(id);
        let mut summary = CheckpointSummary {
            id,
            manifest,
            time: None,
            status: "unreadable",
            faults: Vec::new(),
            steps: Vec::new(),
        };
        let manifest = match catch_damage(self.store.manifest(id))? {
            Ok(manifest) => manifest,
            Err(damage) => {
                return Ok(CheckpointSummary {
                    faults: vec![damage],
                    ..summary
                });
            }
        };
        for segment in manifest.segments() {
            if !verified.contains_key(&segment.file) {
                verified.insert(
                    segment.file.clone(),
                    catch_damage(self.store.records(segment))?.err(),
                );
            }
            summary.faults.extend(verified[&segment.file].clone());
        }
        summary.steps = manifest
            .steps
            .iter()
            .filter_map(|(name, step)| summarize(id, name, step))
            .collect::<Result<_>>()?;
        summary
            .steps
            .sort_by_key(|step| (step.kind != "source", step.kind == "sink"));
        Ok(CheckpointSummary {
            time: Some(manifest.time),
            status: status(&manifest),
            ..summary
        })
    }
}
