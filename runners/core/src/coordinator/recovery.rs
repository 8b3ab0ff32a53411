//! Chooses the checkpoint that an attempt starts from, checks that it may, and claims the store.
//!
//! Nothing is written until the checks have passed and the state has been loaded, so a program that is refused leaves a running copy alone.

use std::collections::BTreeSet;

use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::{Error, ErrorKind, Result};

use super::rollback::SAVEPOINT;
use super::{Coordinator, Standing};
use crate::checkpoint::identity::{self, Identity};
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::matching::{self, MatchedState};
use crate::checkpoint::store::CheckpointStore;
use crate::sinks;
use crate::stage::Stage;

/// How often a new copy of a job races a running one for the next manifest.
const CLAIMS: usize = 20;

/// Where an attempt starts.
pub(super) struct Recovery {
    pub(super) attempt: Attempt,
    /// The latest manifest, which is this attempt's claim unless the job has finished.
    pub(super) manifest: Manifest,
    /// Whether its output has been published.
    pub(super) is_committed: bool,
    pub(super) matched: MatchedState,
    pub(super) identities: Vec<Option<Identity>>,
    /// The flags that act once, for its checkpoints to remember.
    pub(super) orders: BTreeSet<String>,
    /// The number of the store's latest checkpoint before the claim, or 0.
    latest: u64,
    /// The savepoint that holds the state files, until the claim has copied them.
    pub(super) origin: Option<CheckpointStore>,
}

/// A manifest, and whether its output has been published.
pub(super) struct Found(pub(super) Manifest, pub(super) bool);

impl Coordinator<'_> {
    /// Returns where the attempt starts, and its stages with their state.
    pub(super) fn recover(&self, standing: &mut Standing) -> Result<(Recovery, Vec<Vec<Stage>>)> {
        let mut result = self.try_to_recover(standing, true);
        // A running copy is quicker than a load, so once the state is known to fit, the claim goes first.
        for _ in 0..CLAIMS {
            if standing.has_claimed
                || !result
                    .as_ref()
                    .is_err_and(|error| error.kind() == ErrorKind::Superseded)
            {
                break;
            }
            result = self.try_to_recover(standing, false);
        }
        result
    }

    fn try_to_recover(
        &self,
        standing: &mut Standing,
        loads_first: bool,
    ) -> Result<(Recovery, Vec<Vec<Stage>>)> {
        let mut recovery = self.choose(standing)?;
        let loaded = loads_first
            .then(|| self.load(&mut recovery))
            .transpose()
            .map_err(|error| {
                // A running copy may have pruned or published what was being read.
                let is_missing = matches!(
                    error.kind(),
                    ErrorKind::Refused("damaged_checkpoint" | "staged_output_missing")
                );
                let has_moved = |store: &&CheckpointStore| {
                    is_missing
                        && store
                            .listing()
                            .is_ok_and(|now| now.latest() > Some(recovery.latest))
                };
                self.store
                    .as_ref()
                    .filter(has_moved)
                    .map_or(error, CheckpointStore::superseded)
            })?;
        self.claim(&mut recovery, standing)?;
        let stages = loaded.map_or_else(|| self.load(&mut recovery), Ok)?;
        Ok((recovery, stages))
    }

    fn choose(&self, standing: &Standing) -> Result<Recovery> {
        let (options, graph) = (&self.plan.options.checkpoints, &self.plan.graph);
        // The sinks are asked first, so that what a running copy commits meanwhile does not seem to be ahead.
        let published = sinks::published(self.plan, &*self.host.disk())?;
        let (latest, found) = self.latest(standing)?;
        let (Found(mut manifest, is_committed), origin) = self.or_savepoint(latest, found)?;
        let from_savepoint = manifest
            .orders
            .iter()
            .filter(|order| options.from_savepoint.is_some() && order.starts_with(SAVEPOINT));
        let orders = matching::orders(options)
            .chain(from_savepoint.cloned())
            .collect();
        if is_committed {
            manifest.forget_receipts();
        }
        let identities = if self.store.is_some() {
            identity::of(graph)
        } else {
            vec![None; graph.steps().len()]
        };
        let matched = matching::of(&manifest, graph, &identities, options)?;
        sinks::check_not_behind(self.plan, &manifest, &published)?;

        // Later parts must be numbered above all that exist.
        let floor = published.into_iter().fold(manifest.taken, u64::max);
        let number = match &self.store {
            None => floor,
            Some(_) if manifest.phase.is_last() && origin.is_none() => latest,
            Some(_) => floor.max(latest + 1),
        };
        let attempt = Attempt {
            number,
            restored: manifest.taken,
            stopping: self.control.stopping(),
            ..self.plan.new_attempt(self.host, &self.host.notifier())
        };
        let is_committed = is_committed || !manifest.publishes();
        Ok(Recovery {
            attempt,
            manifest,
            is_committed,
            matched,
            identities,
            orders,
            latest,
            origin,
        })
    }

    fn claim(&self, recovery: &mut Recovery, standing: &mut Standing) -> Result<()> {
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
            // No checkpoint will follow, so there is nothing to fence, and any copy may finish the commit.
            return store.settle();
        }
        (manifest.id, manifest.token, manifest.time) =
            (recovery.latest + 1, attempt.token, self.host.now());
        if let Some(origin) = recovery.origin.take() {
            store.import(manifest, &origin)?;
            let imported = matching::of(
                manifest,
                &self.plan.graph,
                &recovery.identities,
                &self.plan.options.checkpoints,
            )?;
            matched
                .steps
                .iter_mut()
                .zip(imported.steps)
                .for_each(|(step, imported)| step.pieces = imported.pieces);
        }
        // Only the very next number fences a running copy, so a leap takes a second manifest.
        store.append(manifest)?;
        standing.has_claimed = true;
        if attempt.number > manifest.id {
            manifest.id = attempt.number;
            store.append(manifest)?;
        }
        if manifest.phase.is_last() && recovery.is_committed {
            store.mark_committed(manifest.id)
        } else {
            Ok(())
        }
    }

    /// The number of the latest checkpoint, or 0, and the attempt to read it. Only an empty store is a new start.
    fn latest(&self, standing: &Standing) -> Result<(u64, Result<Found>)> {
        let Some(store) = &self.store else {
            return Ok((0, Ok(Found(Manifest::empty(), true))));
        };
        let listing = store.listing()?;
        let id = listing.latest().unwrap_or(0);
        let manifest = if id == 0 {
            store.check_unused().map(|()| Manifest::empty())
        } else {
            store.manifest(id)
        };
        match &manifest {
            // A running copy has moved on, and pruned what was listed.
            Err(_) if store.listing()?.latest().unwrap_or(0) != id => Err(store.superseded()),
            Ok(_) if standing.has_claimed && id == 0 => {
                let cause = format!("the checkpoints in {} have vanished", store.location());
                Err(Error::refused("damaged_checkpoint", cause)
                    .help("put them back, or run the job again to start from nothing"))
            }
            Ok(manifest) if standing.has_claimed && manifest.token != self.host.token() => {
                Err(store.superseded())
            }
            Ok(manifest) if manifest.is_savepoint => {
                let cause = format!(
                    "{} is a savepoint, which the job would change",
                    store.location()
                );
                Err(Error::refused("invalid_option", cause)
                    .help("give it to --from-savepoint, with a new --checkpoint-dir"))
            }
            _ => Ok((
                id,
                manifest.map(|manifest| Found(manifest, listing.is_committed(id))),
            )),
        }
    }
}
