//! Copies the latest checkpoint to another location, as a savepoint.

use panewise_sdk::{Error, Result};

use super::Coordinator;
use super::checkpointer::Checkpointer;
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::store::CheckpointStore;
use crate::control::SavepointRequest;

impl Checkpointer<'_> {
    /// Copies the latest checkpoint for those who asked, and into `--savepoint-dir` if the job is stopping.
    /// Only a failure of that last copy is the job's.
    pub(super) fn save(&self, mut requests: Vec<SavepointRequest>, stops: bool) -> Result<()> {
        let is_automatic = stops
            && self
                .coordinator
                .plan
                .options
                .checkpoints
                .savepoint_dir
                .is_some();
        requests.retain(|request| !is_automatic || request.location.is_some());
        requests.dedup_by(|a, b| a.location.is_none() && b.location.is_none());
        for SavepointRequest { location, reply } in requests {
            if let Err(Err(unheard)) = reply.send(self.export(location)) {
                self.coordinator
                    .notify(&format!("error: no savepoint was written: {unheard}"));
            }
        }
        if is_automatic {
            self.export(None)
        } else {
            Ok(())
        }
    }

    fn export(&self, location: Option<String>) -> Result<()> {
        let Coordinator {
            plan, host, store, ..
        } = self.coordinator;
        let lacks = |flag| {
            Error::refused("invalid_option", format_args!("a savepoint needs {flag}"))
                .help("start the job with it")
        };
        let (store, Manifest { id, token, .. }) = (
            store.as_ref().ok_or_else(|| lacks("--checkpoint-dir"))?,
            &self.protocol.latest().manifest,
        );
        let in_folder = || {
            Some(format!(
                "{}/savepoint-{id:08}-{token:08x}",
                plan.options
                    .checkpoints
                    .savepoint_dir
                    .as_ref()?
                    .trim_end_matches('/')
            ))
        };
        let target = CheckpointStore::open(
            &location
                .or_else(in_folder)
                .ok_or_else(|| lacks("--savepoint-dir"))?,
            host.disk(),
        )?;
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
        savepoint.forget_receipts();
        self.sinks.detach(&mut savepoint)?;
        target.import(&mut savepoint, store)?;
        target.append(&savepoint)?;
        self.coordinator
            .notify(&format!("wrote the savepoint {}", target.location()));
        Ok(())
    }
}
