//! Reads checkpoints without the program that wrote them, and without disturbing it.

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

/// A checkpoint folder or a savepoint, opened for reading. `panewise inspect` is built on it.
pub struct Inspector {
    pub(super) store: CheckpointStore,
    /// The one checkpoint that was asked for.
    only: Option<u64>,
}

/// One checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckpointSummary {
    /// Its number.
    pub id: u64,
    /// The path of its manifest, which `--from-savepoint` takes.
    pub manifest: String,
    /// When it was written, if its manifest can be read.
    pub time: Option<Timestamp>,
    /// `running`, `draining`, `drained`, `completed`, `savepoint`, `start` for the copy with which a run begins,
    /// or `unreadable`.
    pub status: &'static str,
    /// What is wrong with its files. Every checksum has been verified.
    pub faults: Vec<String>,
    /// Its steps that have state.
    pub steps: Vec<StepSummary>,
}

/// One step of a checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepSummary {
    /// Its name.
    pub name: String,
    /// Such as `source`, `grouping`, `keyed` or `sink`.
    pub kind: String,
    /// The settings that a restore must keep.
    pub settings: BTreeMap<String, String>,
    /// The size of all that a restore reads for it.
    pub bytes: u64,
    /// How many of those bytes this checkpoint wrote.
    pub new_bytes: u64,
    /// Its watermark.
    pub watermark: Option<Timestamp>,
    /// The elements that it has taken in, or a source has given.
    pub elements: u64,
    /// For a source, the position of each split. For a sink, what it has staged.
    pub positions: Vec<Value>,
}

fn summarise(id: u64, name: &str, step: &StepState) -> Option<Result<StepSummary>> {
    let (identity, items) = (
        step.identity.as_ref()?,
        [&step.items[..], &step.receipts].concat(),
    );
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

fn status(manifest: &Manifest) -> &'static str {
    match manifest.phase {
        _ if manifest.is_savepoint => "savepoint",
        Phase::Completed => "completed",
        Phase::Drained => "drained",
        _ if manifest.taken != manifest.id => "start",
        Phase::Draining => "draining",
        Phase::Running => "running",
    }
}

/// Damage is a finding. Any other error ends the inspection.
fn finding<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Refused("damaged_checkpoint") => {
            Ok(Err(error.to_string().lines().take(1).collect()))
        }
        other => other.map(Ok),
    }
}

impl Inspector {
    /// Opens a path or URL. That of a manifest selects one checkpoint.
    pub fn open(location: &str) -> Result<Self> {
        CheckpointStore::open_at(location, Arc::new(LocalDisk))
            .map(|(store, only)| Self { store, only })
    }

    fn ids(&self) -> Result<Vec<u64>> {
        let ids = Vec::from_iter(
            self.store
                .listing()?
                .checkpoints()
                .into_iter()
                .filter(|&id| self.only.is_none_or(|only| only == id)),
        );
        if ids.is_empty() {
            self.store.check_not_on_cluster()?;
            self.store.check_unused()?;
            let place = self.only.map_or(self.store.location().into(), |id| {
                self.store.manifest_path(id)
            });
            return Err(
                Error::failed(format_args!("there is no checkpoint at {place}"))
                    .help("give a job's --checkpoint-dir, or a savepoint"),
            );
        }
        Ok(ids)
    }

    /// Tries again whenever a running job has pruned what was being read.
    pub(super) fn steadily<T>(
        &self,
        read: impl Fn(&[u64]) -> Result<T>,
        is_sound: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut tries_left = 10;
        loop {
            let ids = self.ids()?;
            let result = read(&ids);
            tries_left -= 1;
            if result.as_ref().is_ok_and(&is_sound) || tries_left == 0 || self.ids()? == ids {
                return result;
            }
        }
    }

    /// Every checkpoint, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointSummary>> {
        let read = |ids: &[u64]| {
            let mut verified = BTreeMap::new();
            ids.iter()
                .map(|&id| self.checkpoint(id, &mut verified))
                .collect()
        };
        self.steadily(read, |all: &Vec<CheckpointSummary>| {
            all.iter().all(|checkpoint| checkpoint.faults.is_empty())
        })
    }

    /// `verified` has the state files that have been read, each with its fault.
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
        let manifest = match finding(self.store.manifest(id))? {
            Ok(manifest) => manifest,
            Err(fault) => {
                return Ok(CheckpointSummary {
                    faults: vec![fault],
                    ..summary
                });
            }
        };
        for segment in manifest.pieces() {
            if !verified.contains_key(&segment.file) {
                verified.insert(
                    segment.file.clone(),
                    finding(self.store.records(segment))?.err(),
                );
            }
            summary.faults.extend(verified[&segment.file].clone());
        }
        summary.steps = manifest
            .steps
            .iter()
            .filter_map(|(name, step)| summarise(id, name, step))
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
