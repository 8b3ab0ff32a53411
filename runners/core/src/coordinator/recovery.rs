//! Chooses the checkpoint that an attempt starts from, validates it, and claims the store.
//!
//! To *claim* the store, an attempt writes a copy of the restored manifest under the next
//! checkpoint number. That fences any other running copy of the job, which then fails when it tries
//! to write a checkpoint with the same number. Nothing is written until validation has passed and
//! the state has been loaded, so a program that is rejected does not disturb a running copy.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! *manifest* describes one checkpoint. Its `orders` are the one-time flags, such as
//! `--drop-state`, that have been applied, its `taken` is the checkpoint that its state comes from,
//! and its `token` identifies the process that wrote it. `Error::refused` makes a validation error
//! with the given code. `Superseded` is the error of a copy of the job that another copy has
//! fenced. `phase.is_last()` says that the job had finished at a checkpoint. *Committables*
//! describe the output that sinks have staged and not yet published.

use std::collections::BTreeSet;

use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::{Error, ErrorKind, Result};

use super::rollback::SAVEPOINT_FLAG;
use super::{AttemptHistory, Coordinator};
use crate::checkpoint::identity::{self, Identity};
use crate::checkpoint::manifest::{Manifest, RejectedByStep};
use crate::checkpoint::matching::{self, MatchedState};
use crate::checkpoint::store::CheckpointStore;
use crate::sinks;
use crate::stage::Stage;

/// How many times a claim is retried if a running copy of the job has written the next manifest
/// first.
const MAX_CLAIM_RETRIES: usize = 20;

/// The starting point of an attempt.
pub(super) struct Recovery {
    /// The context that the attempt's steps share. Its `number` is the checkpoint number of the
    /// claim, and the attempt's own checkpoints are numbered above that.
    pub(super) attempt: Attempt,
    /// The latest manifest, which is this attempt's claim unless the job has finished.
    pub(super) manifest: Manifest,
    /// Whether the output of `manifest` has been published.
    pub(super) is_committed: bool,
    /// The state of `manifest`, assigned to the pipeline's steps.
    pub(super) matched: MatchedState,
    /// For each step, the kind and settings by which a restore recognizes it, or `None` if the step
    /// can have no state.
    pub(super) identities: Vec<Option<Identity>>,
    /// The flags that act only once, for the attempt's manifests to record.
    pub(super) applied_flags: BTreeSet<String>,
    /// The number of the store's latest checkpoint before the claim, or 0.
    latest: u64,
    /// The savepoint that holds the state files, until the claim has copied them.
    pub(super) savepoint_store: Option<CheckpointStore>,
}

/// A checkpoint that has been read from a store.
pub(super) struct StoredCheckpoint {
    pub(super) manifest: Manifest,
    /// Whether the checkpoint's output has been published.
    pub(super) is_committed: bool,
}

impl Coordinator<'_> {
    /// Returns the attempt's starting point, and the instances of each stage with their state.
    pub(super) fn recover(
        &self,
        history: &mut AttemptHistory,
    ) -> Result<(Recovery, Vec<Vec<Stage>>)> {
        let mut result = self.try_to_recover(history, true);
        // A running copy may take checkpoints faster than this copy can load one. The first try has
        // shown that the state fits the pipeline, so the retries claim the store before they load
        // the state.
        for _ in 0..MAX_CLAIM_RETRIES {
            let is_superseded = result
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Superseded);
            if history.has_claimed || !is_superseded {
                break;
            }
            result = self.try_to_recover(history, false);
        }
        result
    }

    /// Chooses a checkpoint, and then loads it and claims the store, in the order that
    /// `loads_first` selects.
    fn try_to_recover(
        &self,
        history: &mut AttemptHistory,
        loads_first: bool,
    ) -> Result<(Recovery, Vec<Vec<Stage>>)> {
        let mut recovery = self.choose(history)?;
        let stages = if loads_first {
            let stages = self
                .load(&mut recovery)
                .map_err(|error| self.explain_load_error(error, recovery.latest))?;
            self.claim(&mut recovery, history)?;
            stages
        } else {
            self.claim(&mut recovery, history)?;
            self.load(&mut recovery)?
        };
        Ok((recovery, stages))
    }

    /// Turns an error about a missing file into `Superseded` if the store now has a checkpoint
    /// after `latest_id`. A running copy of the job may then have deleted the file as part of an
    /// old checkpoint, or have published it as output.
    fn explain_load_error(&self, error: Error, latest_id: u64) -> Error {
        let is_missing = matches!(
            error.kind(),
            ErrorKind::Refused("damaged_checkpoint" | "staged_output_missing")
        );
        if is_missing
            && let Some(store) = &self.store
            && store
                .listing()
                .is_ok_and(|listing| listing.latest() > Some(latest_id))
        {
            return store.superseded();
        }
        error
    }

    /// Selects the checkpoint to start from, matches its state to the pipeline, and numbers the
    /// attempt. Writes nothing.
    fn choose(&self, history: &AttemptHistory) -> Result<Recovery> {
        let options = &self.plan.options.checkpoints;
        let graph = &self.plan.graph;
        // The sinks are asked what they have published before the store is read. In the other
        // order, output that a running copy commits in between would seem newer than the latest
        // checkpoint.
        let published = sinks::published(self.plan, &*self.host.disk())?;
        let (latest, found) = self.latest(history)?;
        let (found, savepoint_store) = self.savepoint_or_latest(latest, found)?;
        let StoredCheckpoint {
            mut manifest,
            is_committed,
        } = found;
        let from_savepoint = manifest
            .orders
            .iter()
            .filter(|flag| options.from_savepoint.is_some() && flag.starts_with(SAVEPOINT_FLAG));
        let applied_flags = matching::state_flags(options)
            .chain(from_savepoint.cloned())
            .collect();
        if is_committed {
            manifest.clear_committables();
        }
        let identities = if self.store.is_some() {
            identity::step_identities(graph)
        } else {
            vec![None; graph.steps().len()]
        };
        let matched = matching::match_state(&manifest, graph, &identities, options)?;
        sinks::check_not_behind(self.plan, &manifest, &published)?;

        // Sinks number their output files by checkpoint, so new numbers must be above all that have
        // been published.
        let highest_used = published.into_iter().fold(manifest.taken, u64::max);
        let number = match &self.store {
            None => highest_used,
            Some(_) if manifest.phase.is_last() && savepoint_store.is_none() => latest,
            Some(_) => highest_used.max(latest + 1),
        };
        let mut attempt = self.plan.new_attempt(self.host, &self.host.notifier());
        attempt.number = number;
        attempt.restored = manifest.taken;
        attempt.stopping = self.control.stop_flag();

        // A checkpoint that `publishes` nothing needs no commit.
        let is_committed = is_committed || !manifest.publishes();
        Ok(Recovery {
            attempt,
            manifest,
            is_committed,
            matched,
            identities,
            applied_flags,
            latest,
            savepoint_store,
        })
    }

    /// Writes the attempt's claim, which fences any other copy of the job. State files of a
    /// savepoint are copied into the store first.
    fn claim(&self, recovery: &mut Recovery, history: &mut AttemptHistory) -> Result<()> {
        let Recovery {
            manifest,
            attempt,
            matched,
            ..
        } = recovery;
        let Some(store) = &self.store else {
            manifest.id = attempt.number;
            return Ok(());
        };
        if attempt.number == recovery.latest {
            // The job has finished, so no checkpoint will follow and there is nothing to fence. Any
            // copy may complete the commit of the last checkpoint.
            return store.sync_manifests();
        }
        manifest.id = recovery.latest + 1;
        manifest.token = attempt.token;
        manifest.time = self.host.now();
        if let Some(savepoint_store) = recovery.savepoint_store.take() {
            store.import(manifest, &savepoint_store)?;
            let imported = matching::match_state(
                manifest,
                &self.plan.graph,
                &recovery.identities,
                &self.plan.options.checkpoints,
            )?;
            // `pieces` lists a step's state files, which must now be the copies.
            for (step, imported) in matched.steps.iter_mut().zip(imported.steps) {
                step.pieces = imported.pieces;
            }
        }
        // Only the number right after the latest checkpoint fences a running copy. If the attempt's
        // number is higher, because sinks have published higher numbers, a second manifest is
        // written under the attempt's number.
        store.append(manifest)?;
        history.has_claimed = true;
        if attempt.number > manifest.id {
            manifest.id = attempt.number;
            store.append(manifest)?;
        }
        if manifest.phase.is_last() && recovery.is_committed {
            store.mark_committed(manifest.id, &RejectedByStep::new())
        } else {
            Ok(())
        }
    }

    /// Returns the number of the latest checkpoint, or 0, and the result of reading it. A job
    /// starts from scratch only if its store is empty.
    fn latest(&self, history: &AttemptHistory) -> Result<(u64, Result<StoredCheckpoint>)> {
        let Some(store) = &self.store else {
            return Ok((
                0,
                Ok(StoredCheckpoint {
                    manifest: Manifest::empty(),
                    is_committed: true,
                }),
            ));
        };
        let listing = store.listing()?;
        let id = listing.latest().unwrap_or(0);
        let manifest = if id == 0 {
            store.check_unused().map(|()| Manifest::empty())
        } else {
            store.manifest(id)
        };
        match &manifest {
            // A running copy has taken a newer checkpoint, and has deleted the one that was listed.
            Err(_) if store.listing()?.latest().unwrap_or(0) != id => Err(store.superseded()),
            Ok(_) if history.has_claimed && id == 0 => {
                let cause = format!("the checkpoints in {} have vanished", store.location());
                Err(Error::refused("damaged_checkpoint", cause)
                    .help("put the checkpoints back, or run the job again to start from nothing"))
            }
            Ok(manifest) if history.has_claimed && manifest.token != self.host.token() => {
                Err(store.superseded())
            }
            Ok(manifest) if manifest.is_savepoint => {
                let cause = format!(
                    "{} is a savepoint, which the job would change",
                    store.location()
                );
                Err(Error::refused("invalid_option", cause)
                    .help("give the savepoint to --from-savepoint, with a new --checkpoint-dir"))
            }
            _ => Ok((
                id,
                manifest.map(|manifest| StoredCheckpoint {
                    manifest,
                    is_committed: listing.is_committed(id),
                }),
            )),
        }
    }
}
