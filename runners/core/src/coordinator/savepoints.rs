//! Copies the latest checkpoint to another location, as a savepoint.
//!
//! A *manifest* is the file that describes one checkpoint. Its `token` is the random id of the
//! process that wrote it. `Error::refused` makes a validation error with the given code.

use panewise_sdk::{Error, Result};

use super::Coordinator;
use super::checkpointer::Checkpointer;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::store::CheckpointStore;
use crate::control::SavepointRequest;

impl Checkpointer<'_> {
    /// Writes a savepoint for each request. A job that is stopping also writes one into
    /// `--savepoint-dir`, and only a failure of that savepoint fails the job.
    pub(super) fn save(&self, mut requests: Vec<SavepointRequest>, stops: bool) -> Result<()> {
        let is_automatic = stops
            && self
                .coordinator
                .plan
                .options
                .checkpoints
                .savepoint_dir
                .is_some();
        // Requests without a location all mean the same folder in `--savepoint-dir`, which must be
        // written only once.
        requests.retain(|request| !is_automatic || request.location.is_some());
        requests.dedup_by(|a, b| a.location.is_none() && b.location.is_none());
        for SavepointRequest { location, reply } in requests {
            // The send fails if the requester is not waiting for the result. An error is then
            // logged instead.
            if let Err(Err(error)) = reply.send(self.export(location)) {
                self.coordinator
                    .notify(&format!("error: no savepoint was written: {error}"));
            }
        }
        if is_automatic {
            self.export(None)
        } else {
            Ok(())
        }
    }

    /// Copies the latest checkpoint to `location`, or else to a new folder in `--savepoint-dir`.
    fn export(&self, location: Option<String>) -> Result<()> {
        let Coordinator {
            plan, host, store, ..
        } = self.coordinator;
        let missing_flag = |flag| {
            Error::refused("invalid_option", format_args!("a savepoint needs {flag}"))
                .help("start the job with that flag")
        };
        let store = store
            .as_ref()
            .ok_or_else(|| missing_flag("--checkpoint-dir"))?;
        let location = match (location, &plan.options.checkpoints.savepoint_dir) {
            (Some(location), _) => location,
            (None, Some(folder)) => {
                let Manifest { id, token, .. } = &self.protocol.latest().manifest;
                let folder = folder.trim_end_matches('/');
                format!("{folder}/savepoint-{id:08}-{token:08x}")
            }
            (None, None) => return Err(missing_flag("--savepoint-dir")),
        };
        let target = CheckpointStore::open(&location, host.disk())?;
        if target.listing()?.latest().is_some() {
            let cause = format!(
                "{} holds a savepoint or checkpoints already",
                target.location()
            );
            return Err(Error::refused("invalid_option", cause).help("name a new folder"));
        }
        let mut savepoint = Manifest {
            is_savepoint: true,
            ..self.protocol.latest().manifest.clone()
        };
        // The checkpoint's output is already published, so its committables (the descriptions of
        // staged output) are dropped, and a restore has nothing to commit.
        savepoint.clear_committables();
        // Count the records that sinks could not write during the commit, which came after the
        // manifest was made.
        savepoint.add_rejected(&self.rejected_since_latest());
        // Make the sinks' state independent of staged files that the running job may yet remove.
        self.sinks.detach(&mut savepoint)?;
        // Copy the state files, and then write the manifest, which completes the savepoint.
        target.import(&mut savepoint, store)?;
        target.append(&savepoint)?;
        self.coordinator
            .notify(&format!("wrote the savepoint {}", target.location()));
        Ok(())
    }
}
