//! Starts a job from a savepoint. If the job has published output since the savepoint, that is a
//! *rollback*, which needs `--allow-duplicates`.
//!
//! A *manifest* describes one checkpoint. Its `orders` are the one-time command-line flags, such as
//! `--drop-state`, that have been applied, and `written` counts the elements that have gone to
//! sinks.

use panewise_sdk::{Error, ErrorKind, Result};

use super::Coordinator;
use super::recovery::StoredCheckpoint;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::store::CheckpointStore;
use crate::sinks::output_ahead;

/// The prefix of the entries in a manifest's `orders` that record which savepoint the job was
/// started from.
pub(super) const SAVEPOINT_FLAG: &str = "--from-savepoint";

impl Coordinator<'_> {
    /// Returns the checkpoint named by `--from-savepoint`, with its store. `latest` is the result
    /// of reading the job's own latest checkpoint, whose number is `latest_id`. Returns `latest`
    /// instead if that flag is not given, or if `latest` was written by a job that had already
    /// started from that savepoint.
    ///
    /// A job starts from a given path or URL only once, even if that location has since been
    /// removed or has gained later checkpoints. The exception is a location that now holds a
    /// different savepoint.
    pub(super) fn savepoint_or_latest(
        &self,
        latest_id: u64,
        latest: Result<StoredCheckpoint>,
    ) -> Result<(StoredCheckpoint, Option<CheckpointStore>)> {
        let Some(location) = &self.plan.options.checkpoints.from_savepoint else {
            return Ok((latest?, None));
        };
        let location_flag = format!("{SAVEPOINT_FLAG} {}", location.trim_end_matches('/'));
        // A savepoint is identified by its checkpoint's number and `token`, the random id of the
        // process that wrote it.
        let number_flag = |manifest: &Manifest| {
            format!(
                "{SAVEPOINT_FLAG} number {}-{:08x}",
                manifest.id, manifest.token
            )
        };
        let opened = self.open_savepoint(location);
        let is_applied = |latest: &Manifest| match &opened {
            Ok((_, savepoint)) if savepoint.manifest.is_savepoint => {
                latest.orders.contains(&number_flag(&savepoint.manifest))
            }
            _ => latest.orders.contains(&location_flag),
        };
        match latest {
            Ok(latest) if is_applied(&latest.manifest) => Ok((latest, None)),
            // `Refused` is a validation error with a code. If the latest checkpoint is damaged, the
            // job goes on to the savepoint. Any other error fails the job.
            Err(error) if error.kind() != ErrorKind::Refused("damaged_checkpoint") => Err(error),
            latest => {
                let (store, mut savepoint) = opened?;
                self.check_rollback(&savepoint.manifest, latest_id, latest)?;
                savepoint.manifest.orders =
                    [location_flag, number_flag(&savepoint.manifest)].into();
                savepoint.manifest.is_savepoint = false;
                Ok((savepoint, Some(store)))
            }
        }
    }

    /// Reads the manifest at `location`, or the latest manifest if `location` is a folder.
    fn open_savepoint(&self, location: &str) -> Result<(CheckpointStore, StoredCheckpoint)> {
        let (store, id) = CheckpointStore::open_at(location, self.host.disk())?;
        let listing = store.listing()?;
        let Some(id) = id.or(listing.latest()) else {
            let cause = format!("there is no savepoint at {location}");
            return Err(Error::refused("invalid_option", cause).help(
                "give the folder that holds `checkpoints`, or leave the flag out to resume from \
                 --checkpoint-dir",
            ));
        };
        let manifest = store.manifest(id)?;
        // A checkpoint is committed once its output has been published, which always happens before
        // a savepoint is made from it.
        let is_committed = manifest.is_savepoint || listing.is_committed(id);
        Ok((
            store,
            StoredCheckpoint {
                manifest,
                is_committed,
            },
        ))
    }

    /// Rejects the savepoint if the job's own checkpoints show that the job has written output
    /// since the savepoint, or if they are too damaged to rule that out. `--allow-duplicates` skips
    /// the rejection.
    fn check_rollback(
        &self,
        savepoint: &Manifest,
        latest_id: u64,
        latest: Result<StoredCheckpoint>,
    ) -> Result<()> {
        let has_written = match (latest, &self.store) {
            (Ok(latest), _) => latest.manifest.written > savepoint.written,
            (Err(damage), Some(store)) if latest_id > 0 => {
                self.notify(&format!(
                    "passing over checkpoint {latest_id}: {}",
                    damage.to_string().lines().next().unwrap_or_default()
                ));
                let listing = store.listing()?;
                let newest_intact = listing
                    .checkpoints()
                    .into_iter()
                    .rev()
                    .find_map(|id| store.manifest(id).ok());
                newest_intact.is_none_or(|intact| {
                    intact.written > savepoint.written
                        || (intact.id + 1..=latest_id).any(|id| listing.is_committed(id))
                })
            }
            (Err(_), _) => false,
        };
        if has_written && !self.plan.options.checkpoints.allow_duplicates {
            return Err(output_ahead(format_args!(
                "by checkpoint {latest_id} the job had written more than at the savepoint, and it \
                 would write that again"
            )));
        }
        Ok(())
    }
}
