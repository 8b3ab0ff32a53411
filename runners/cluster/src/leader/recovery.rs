//! Chooses what an attempt on a cluster starts from: the engine's checkpoint, a checkpoint that a
//! local (single-process) runner wrote, or nothing.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. The
//! *engine* is the cluster system that runs the job, such as Flink. The *leader* is the one process
//! of a cluster job that starts the workers and commits the sinks. A *manifest* describes one
//! checkpoint. A *committable* (`receipts` in the code) describes output that a sink has staged but
//! not yet published. A step's keyed state is stored as a log of changes, and `pieces` lists the
//! stored parts of that log, which are called *segments*. A *worker* is a process that runs one
//! parallel instance of a *stage*, which is a chain of steps between two shuffles. `Error::refused`
//! makes a validation error.

use std::sync::Arc;

use panewise_runner::checkpoint::manifest::{Manifest, StepState};
use panewise_runner::checkpoint::matching::{self, MatchedState};
use panewise_runner::checkpoint::store::CheckpointStore;
use panewise_runner::checkpoint::{frame, identity};
use panewise_runner::plan::Plan;
use panewise_runner::restore::check_checkpoint;
use panewise_runner::sinks::{self, Sinks};
use panewise_sdk::checkpoint::{Attempt, Encoded};
use panewise_sdk::graph::StepBody;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::messages::{AttemptIds, WorkerStart};

/// The checkpoint from which an engine has restored a job.
#[derive(Clone, Copy)]
pub struct EngineCheckpoint<'a> {
    /// The engine's number for the checkpoint.
    pub id: u64,
    /// What [`Leader::snapshot`](super::Leader::snapshot) returned for the checkpoint.
    pub leader_state: &'a [u8],
}

/// The leader's state, as the engine stores it. The names of its fields are part of the checkpoint
/// format.
#[derive(Serialize, Deserialize)]
pub(super) struct LeaderState<M = Manifest> {
    pub(super) manifest: M,
    /// Whether the manifest's output is known to have been published.
    pub(super) is_committed: bool,
}

impl LeaderState<&Manifest> {
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let Encoded(mut bytes) = Encoded::new(self)?;
        // `seal` appends a trailer with the format's version and a checksum, which `open` verifies.
        frame::seal(&mut bytes);
        Ok(bytes)
    }
}

impl LeaderState {
    fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            let cause = "the cluster's savepoint is not that of a Panewise job";
            return Err(Error::refused("state_mismatch", cause).help("name another"));
        }
        let (content, _) = frame::open(bytes, "of the job's leader")?;
        Encoded(content.into()).decode()
    }
}

/// Where an attempt starts.
pub(super) struct Recovery {
    pub(super) ids: AttemptIds,
    /// The checkpoint that the attempt starts from, which is empty for a new job.
    pub(super) restored: LeaderState,
    /// That checkpoint's state, assigned to the pipeline's steps.
    pub(super) matched: MatchedState,
    /// The sources that have not been read before, by the positions of their steps.
    new_sources: Vec<usize>,
    /// The local runner's checkpoints, if the attempt starts from those.
    pub(super) local_store: Option<CheckpointStore>,
}

impl Recovery {
    /// Chooses the checkpoint, checks it against the pipeline, and sets the attempt's own number
    /// and that of its restored checkpoint.
    pub(super) fn new(
        plan: &Plan,
        attempt: &mut Attempt,
        from_engine: Option<EngineCheckpoint<'_>>,
    ) -> Result<Self> {
        let options = &plan.options().checkpoints;
        // For each step, this is the latest checkpoint whose output the step has made visible, or
        // 0.
        let published = sinks::published(plan, &*attempt.disk)?;
        let mut restored = LeaderState {
            manifest: Manifest::empty(),
            is_committed: true,
        };
        let mut local_store = None;
        if let Some(checkpoint) = from_engine {
            restored = LeaderState::decode(checkpoint.leader_state)?;
        } else if let Some((state, store)) = find_local_checkpoint(plan, attempt)? {
            restored = state;
            local_store = Some(store);
        }
        if restored.is_committed {
            restored.manifest.clear_committables();
        }
        let manifest = &restored.manifest;
        let mut matched = matching::match_state(
            manifest,
            plan.graph(),
            &identity::step_identities(plan.graph()),
            options,
        )?;
        if local_store.is_none() {
            check_no_state_moved(plan, &matched.steps)?;
        }
        // Fail if starting from this checkpoint would repeat published output.
        sinks::check_not_behind(plan, manifest, &published)?;
        // An attempt takes a number above those of all earlier attempts and manifests. Sinks' file
        // names show which numbers have been used. A consumer may have deleted published files, so
        // staged files count too.
        let latest_attempt = manifest
            .id
            .max(sinks::latest_staging_attempt(plan, &*attempt.disk)?);
        attempt.number = published.into_iter().fold(latest_attempt, u64::max) + 1;
        // `taken` is the checkpoint at which the state was captured.
        attempt.restored = manifest.taken;

        let is_new_source = |&step: &usize| {
            plan.graph().steps()[step].source().is_some() && !matched.steps[step].holds_state()
        };
        let new_sources: Vec<usize> = (0..matched.steps.len()).filter(is_new_source).collect();
        check_checkpoint(
            &Sinks { plan, attempt },
            manifest,
            restored.is_committed,
            &mut matched.steps,
        )?;
        // The leader lists a new source's splits, so that all of the source's workers have the same
        // list. A source keeps its splits as the `items` of its state.
        for &index in &new_sources {
            let step = &plan.graph().steps()[index];
            if let StepBody::Source(source) = &step.body {
                let splits = Error::catch(|| source.begin(plan.split_request(index)));
                matched.steps[index].items = splits.map_err(|error| error.in_step(&step.label))?;
            }
        }

        if let Some(store) = &local_store
            && options.from_savepoint.is_none()
            && !manifest.phase.is_last()
        {
            // The new manifest takes the next checkpoint number, so a local copy of the job that is
            // still running fails at its next checkpoint. A finished job (`phase.is_last()`) has no
            // such copy. `token` is the random id of this attempt.
            store.append(&Manifest {
                id: manifest.id + 1,
                token: attempt.token,
                ..manifest.clone()
            })?;
        }
        let ids = AttemptIds {
            attempt: attempt.number,
            token: attempt.token,
            restored: attempt.restored,
            restored_by_engine: from_engine.map_or(0, |checkpoint| checkpoint.id),
        };
        Ok(Self {
            ids,
            restored,
            matched,
            new_sources,
            local_store,
        })
    }

    /// Returns what one instance of a stage needs in order to start.
    pub(super) fn worker_start(&self, plan: &Plan, stage: usize, index: usize) -> WorkerStart {
        // `nodes` are the stage's operators. The first reads a source or a shuffle.
        let nodes = &plan.stages()[stage].nodes;
        let mut steps = vec![StepState::default(); self.matched.steps.len()];
        for node in nodes {
            // Only the first instance takes over a sink's state, and that state can be large in a
            // savepoint, so the other instances are not sent it.
            if index == 0 || plan.graph().steps()[node.step].sink().is_none() {
                steps[node.step] = StepState {
                    identity: None,
                    receipts: Vec::new(),
                    ..self.matched.steps[node.step].clone()
                };
            }
        }
        // `kept_by_flag` has the steps that `--keep-state` names. `revision` is the version of the
        // rules by which steps derive keys and stored values.
        WorkerStart {
            ids: self.ids,
            state: MatchedState {
                steps,
                kept_by_flag: self.matched.kept_by_flag.clone(),
                revision: self.matched.revision,
            },
            is_resumed: !self.new_sources.contains(&nodes[0].step),
            import_from: self
                .local_store
                .as_ref()
                .map(|store| store.location().into()),
        }
    }
}

/// Returns the local runner's savepoint that the options name, or else its latest checkpoint.
fn find_local_checkpoint(
    plan: &Plan,
    attempt: &Attempt,
) -> Result<Option<(LeaderState, CheckpointStore)>> {
    let options = &plan.options().checkpoints;
    let is_savepoint_named = options.from_savepoint.is_some();
    let Some(location) = options
        .from_savepoint
        .as_ref()
        .or(options.checkpoint_dir.as_ref())
    else {
        return Ok(None);
    };
    let (store, id) = match CheckpointStore::open_at(location, Arc::clone(&attempt.disk)) {
        // A validation error (`Refused`) means that Panewise cannot open this kind of URL. Only the
        // engine uses such a location, so the location holds no local runner's checkpoint.
        Err(error) if !is_savepoint_named && matches!(error.kind(), ErrorKind::Refused(_)) => {
            return Ok(None);
        }
        opened => opened?,
    };
    let listing = store.listing()?;
    let Some(id) = id.or(listing.latest()) else {
        if is_savepoint_named {
            let cause = format!("the cluster sees no savepoint at {location}");
            return Err(Error::refused("invalid_option", cause)
                .help("put it where all the cluster's machines can read it"));
        }
        return Ok(None);
    };
    let manifest = store.manifest(id)?;
    let is_committed = manifest.is_savepoint || listing.is_committed(id);
    Ok(Some((
        LeaderState {
            manifest,
            is_committed,
        },
        store,
    )))
}

/// Fails if keyed state has been assigned to a step with another name, as by
/// `--keep-state OLD=NEW`. The engine stores keyed state under the step's name, and cannot move it.
fn check_no_state_moved(plan: &Plan, steps: &[StepState]) -> Result<()> {
    for (step, state) in plan.graph().steps().iter().zip(steps) {
        // On a cluster, a segment's `file` is the name of the step that wrote the segment.
        if let Some(segment) = state
            .pieces
            .iter()
            .find(|segment| segment.file != step.label.name)
        {
            let cause = format!(
                "the cluster keeps its state under the name `{}`, and cannot move that",
                segment.file
            );
            return Err(Error::refused("state_mismatch", cause)
                .help("give the step that name with `named`")
                .in_step(&step.label));
        }
    }
    Ok(())
}
