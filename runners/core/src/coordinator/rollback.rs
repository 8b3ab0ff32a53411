//! Starting from a savepoint, and the consent that going back behind published output needs.

use panewise_sdk::{Error, ErrorKind, Result};

use super::Coordinator;
use super::recovery::Found;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::store::CheckpointStore;
use crate::sinks::output_ahead;

/// How the orders start with which manifests remember the savepoint that they descend from.
pub(super) const SAVEPOINT: &str = "--from-savepoint";

impl Coordinator<'_> {
    /// The savepoint and its store, unless none is given or the latest checkpoint descends from it.
    ///
    /// A place that has acted is not used again, although it may since have gone or got later checkpoints. The
    /// exception is another savepoint that has been put there.
    pub(super) fn or_savepoint(
        &self,
        id: u64,
        latest: Result<Found>,
    ) -> Result<(Found, Option<CheckpointStore>)> {
        let Some(location) = &self.plan.options.checkpoints.from_savepoint else {
            return Ok((latest?, None));
        };
        let (by_place, savepoint) = (
            format!("{SAVEPOINT} {}", location.trim_end_matches('/')),
            self.savepoint(location),
        );
        let by_number = |manifest: &Manifest| {
            format!("{SAVEPOINT} number {}-{:08x}", manifest.id, manifest.token)
        };
        let has_acted = |latest: &Manifest| match &savepoint {
            Ok((_, Found(savepoint, _))) if savepoint.is_savepoint => {
                latest.orders.contains(&by_number(savepoint))
            }
            _ => latest.orders.contains(&by_place),
        };
        match latest {
            Ok(latest) if has_acted(&latest.0) => Ok((latest, None)),
            Err(error) if error.kind() != ErrorKind::Refused("damaged_checkpoint") => Err(error),
            latest => {
                let (store, Found(savepoint, is_committed)) = savepoint?;
                self.check_rollback(&savepoint, id, latest)?;
                let orders = [by_place, by_number(&savepoint)].into();
                Ok((
                    Found(
                        Manifest {
                            orders,
                            is_savepoint: false,
                            ..savepoint
                        },
                        is_committed,
                    ),
                    Some(store),
                ))
            }
        }
    }

    fn savepoint(&self, location: &str) -> Result<(CheckpointStore, Found)> {
        let (store, id) = CheckpointStore::open_at(location, self.host.disk())?;
        let listing = store.listing()?;
        let Some(id) = id.or(listing.latest()) else {
            return Err(Error::refused("invalid_option", format_args!("there is no savepoint at {location}"))
                .help("give the folder that holds `checkpoints`, or leave the flag out to resume from --checkpoint-dir"));
        };
        let manifest = store.manifest(id)?;
        let is_committed = manifest.is_savepoint || listing.is_committed(id);
        Ok((store, Found(manifest, is_committed)))
    }

    /// Refuses to go back to a savepoint if the job's own checkpoints show that it has written more since, or if
    /// they are too damaged to show that it has not.
    fn check_rollback(&self, savepoint: &Manifest, id: u64, latest: Result<Found>) -> Result<()> {
        let has_written = match (latest, &self.store) {
            (Ok(Found(latest, _)), _) => latest.written > savepoint.written,
            (Err(damage), Some(store)) if id > 0 => {
                self.notify(&format!(
                    "passing over checkpoint {id}: {}",
                    damage.to_string().lines().next().unwrap_or_default()
                ));
                let listing = store.listing()?;
                let sound = listing
                    .checkpoints()
                    .into_iter()
                    .rev()
                    .find_map(|id| store.manifest(id).ok());
                sound.is_none_or(|sound| {
                    sound.written > savepoint.written
                        || (sound.id + 1..=id).any(|id| listing.is_committed(id))
                })
            }
            (Err(_), _) => false,
        };
        if has_written && !self.plan.options.checkpoints.allow_duplicates {
            return Err(output_ahead(format_args!(
                "by checkpoint {id} the job had written more than at the savepoint, and it would write that again"
            )));
        }
        Ok(())
    }
}
