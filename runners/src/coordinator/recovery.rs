//! Chooses the checkpoint that an attempt starts from, checks that it may, and claims the store.
//!
//! Nothing is written until the checks have passed, so a program that is refused leaves a running copy alone.

use std::collections::BTreeSet;

use panewise_sdk::checkpoint::{Attempt, Guarantee};
use panewise_sdk::graph::Body;
use panewise_sdk::{Error, ErrorKind, Result};

use super::{Coordinator, Standing};
use crate::checkpoint::identity::{self, Identity};
use crate::checkpoint::ledger::Ledger;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::matching::{self, Matched};

/// How often a new copy of a job races a running one for the next manifest.
const CLAIMS: usize = 20;

/// Where an attempt starts.
pub(super) struct Recovery {
    pub(super) attempt: Attempt,
    /// The latest manifest, which is this attempt's claim unless the job has finished.
    pub(super) manifest: Manifest,
    /// Whether its output has been published.
    pub(super) is_committed: bool,
    pub(super) matched: Matched,
    pub(super) identities: Vec<Option<Identity>>,
    /// The flags that act once, for its checkpoints to remember.
    pub(super) orders: BTreeSet<String>,
}

/// A manifest, and whether its output has been published.
struct Found(Manifest, bool);

fn repeats(cause: impl std::fmt::Display) -> Error {
    Error::refused("output_ahead", cause)
        .help("write to a new place, resume from a later checkpoint, or accept that with --allow-duplicates")
}

impl Coordinator<'_> {
    pub(super) fn recover(&self, standing: &mut Standing) -> Result<Recovery> {
        let mut tries_left = if standing.has_claimed { 1 } else { CLAIMS };
        loop {
            tries_left -= 1;
            match self.try_to_recover(standing) {
                Err(error)
                    if error.kind() == ErrorKind::Superseded && tries_left > 0 && !standing.has_claimed => {}
                result => return result,
            }
        }
    }

    fn try_to_recover(&self, standing: &mut Standing) -> Result<Recovery> {
        let (options, graph) = (&self.plan.options.checkpoints, &self.plan.graph);
        // The sinks are asked first, so that what a running copy commits meanwhile does not seem to be ahead.
        let published = self.published()?;
        let (latest_id, latest) = self.latest(standing)?;
        let mut orders = BTreeSet::from_iter(matching::orders(options));

        let mut origin = None;
        let Found(mut manifest, is_committed) = match self.savepoint()? {
            None => latest?,
            Some((ledger, mut savepoint)) => {
                let order = format!("--from-savepoint {}-{:08x}", savepoint.0.id, savepoint.0.token);
                orders.insert(order.clone());
                match latest {
                    Ok(latest) if latest.0.orders.contains(&order) => latest,
                    Err(error) if error.kind() != ErrorKind::Refused("damaged_checkpoint") => {
                        return Err(error);
                    }
                    latest => {
                        self.check_rollback(&savepoint.0, latest_id, latest)?;
                        (savepoint.0.orders, savepoint.0.is_savepoint, origin) =
                            ([order].into(), false, Some(ledger));
                        savepoint
                    }
                }
            }
        };
        if is_committed {
            manifest.forget_receipts();
        }
        let identities =
            if self.ledger.is_some() { identity::of(graph) } else { vec![None; graph.steps().len()] };
        let matched = matching::of(&manifest, graph, &identities, options)?;
        self.check_sinks(&manifest, &published)?;

        // Later parts must be numbered above all that exist.
        let floor = published.into_iter().fold(manifest.taken, u64::max);
        let is_over = manifest.phase.is_last() && is_committed;
        match &self.ledger {
            None => manifest.id = floor,
            // No checkpoint will follow, so there is nothing to fence, and any copy may finish the commit.
            Some(ledger) if manifest.phase.is_last() && origin.is_none() => ledger.settle()?,
            Some(ledger) => {
                (manifest.id, manifest.token, manifest.time) =
                    (latest_id + 1, self.host.token(), self.host.now());
                origin.iter().try_for_each(|origin| ledger.import(&mut manifest, origin))?;
                ledger.append(&manifest)?;
                standing.has_claimed = true;
                if floor > manifest.id {
                    manifest.id = floor;
                    ledger.append(&manifest)?;
                }
                if is_over {
                    ledger.mark_committed(manifest.id)?;
                }
            }
        }
        // An import has renamed the state files.
        let matched =
            if origin.is_some() { matching::of(&manifest, graph, &identities, options)? } else { matched };
        let attempt = Attempt {
            number: manifest.id,
            token: self.host.token(),
            restored: manifest.taken,
            is_durable: self.ledger.is_some(),
            guarantee: options.guarantee,
            disk: self.host.disk(),
        };
        Ok(Recovery {
            attempt,
            is_committed: is_over || !manifest.publishes(),
            manifest,
            matched,
            identities,
            orders,
        })
    }

    /// For each step, the latest checkpoint whose output it has made visible.
    fn published(&self) -> Result<Vec<u64>> {
        let steps = self.plan.graph.steps().iter().map(|step| match &step.body {
            Body::Sink(_, sink) => Error::catch(|| sink.published(&*self.host.disk()))
                .map_err(|error| error.in_step(&step.label)),
            _ => Ok(0),
        });
        steps.collect()
    }

    /// The number of the latest checkpoint, or 0, and the attempt to read it. Only an empty store is a new start.
    fn latest(&self, standing: &Standing) -> Result<(u64, Result<Found>)> {
        let Some(ledger) = &self.ledger else { return Ok((0, Ok(Found(Manifest::empty(), true)))) };
        let listing = ledger.listing()?;
        let id = listing.latest().unwrap_or(0);
        let manifest =
            if id == 0 { ledger.check_unused().map(|()| Manifest::empty()) } else { ledger.manifest(id) };
        match &manifest {
            // A running copy has moved on, and pruned what was listed.
            Err(_) if ledger.listing()?.latest().unwrap_or(0) != id => Err(ledger.superseded()),
            Ok(_) if standing.has_claimed && id == 0 => {
                let cause = format!("the checkpoints in {} have vanished", ledger.location());
                Err(Error::refused("damaged_checkpoint", cause)
                    .help("put them back, or run the job again to start from nothing"))
            }
            Ok(manifest) if standing.has_claimed && manifest.token != self.host.token() => {
                Err(ledger.superseded())
            }
            Ok(manifest) if manifest.is_savepoint => {
                let cause = format!("{} is a savepoint, which the job would change", ledger.location());
                Err(Error::refused("invalid_option", cause)
                    .help("give it to --from-savepoint, with a new --checkpoint-dir"))
            }
            _ => Ok((id, manifest.map(|manifest| Found(manifest, listing.is_committed(id))))),
        }
    }

    fn savepoint(&self) -> Result<Option<(Ledger, Found)>> {
        let Some(location) = &self.plan.options.checkpoints.from_savepoint else { return Ok(None) };
        let (ledger, id) = Ledger::open_at(location, self.host.disk())?;
        let listing = ledger.listing()?;
        let Some(id) = id.or(listing.latest()) else {
            return Err(Error::refused("invalid_option", format_args!("there is no savepoint at {location}"))
                .help("give the folder that holds `checkpoints`, or leave the flag out to resume from --checkpoint-dir"));
        };
        let manifest = ledger.manifest(id)?;
        let is_committed = manifest.is_savepoint || listing.is_committed(id);
        Ok(Some((ledger, Found(manifest, is_committed))))
    }

    /// Refuses to go back to a savepoint if the job's own checkpoints show that it has written more since.
    fn check_rollback(&self, savepoint: &Manifest, id: u64, latest: Result<Found>) -> Result<()> {
        let has_written = match latest {
            Ok(Found(latest, _)) => latest.written > savepoint.written,
            Err(damage) => {
                self.host.say(&format!(
                    "passing over checkpoint {id}: {}",
                    damage.to_string().lines().next().unwrap_or_default()
                ));
                self.ledger
                    .as_ref()
                    .map(Ledger::listing)
                    .transpose()?
                    .is_some_and(|listing| listing.is_committed(id))
            }
        };
        if has_written && !self.plan.options.checkpoints.allow_duplicates {
            return Err(repeats(format_args!(
                "by checkpoint {id} the job had written more than at the savepoint, and it would write that again"
            )));
        }
        Ok(())
    }

    /// Refuses to start behind what a sink has published, unless duplicates are expected of it.
    fn check_sinks(&self, manifest: &Manifest, published: &[u64]) -> Result<()> {
        let strict = self.plan.promises().iter().filter(|promise| promise.aim != Guarantee::AtLeastOnce);
        // Without checkpoints, only a source that is read from its start again can repeat anything.
        let strict = strict
            .filter(|promise| self.ledger.is_some() || promise.guarantee != Some(Guarantee::AtMostOnce));
        Error::all(strict.filter(|_| !self.plan.options.checkpoints.allow_duplicates).filter_map(|promise| {
            let cause = match (manifest.taken, published[promise.index]) {
                (taken, published) if published <= manifest.id.max(taken) => return None,
                (0, _) => "it has output from an earlier run, and the job is starting from nothing, so it would repeat that".into(),
                (taken, published) => format!("it has published the output of checkpoint {published}, and the job would go back to {taken} and repeat that"),
            };
            Some(repeats(cause).in_step(&promise.step))
        }))
    }
}
