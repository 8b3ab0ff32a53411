//! Turns the tasks' snapshots into a checkpoint. The order of its steps is the protocol:
//!
//! ```text
//! seal the sinks -> write the state -> create the manifest -> commit the sinks -> mark that -> sweep and prune
//! ```
//!
//! A crash before the manifest leaves only files that nothing names. After it, a restore commits again.

use std::collections::BTreeSet;

use panewise_sdk::checkpoint::CommitCallback;
use panewise_sdk::{Error, Result};

use super::Coordinator;
use super::recovery::Recovery;
use crate::checkpoint::finished;
use crate::checkpoint::ledger::{Ledger, Unwritten};
use crate::checkpoint::manifest::{Manifest, Phase, Piece, StepState};
use crate::control::SavepointRequest;
use crate::stage::StageSnapshot;

/// The checkpoints of one attempt.
pub(super) struct Chain<'a> {
    coordinator: &'a Coordinator<'a>,
    recovery: &'a Recovery,
    latest: Manifest,
    /// The log of each step.
    pieces: Vec<Vec<Piece>>,
    /// The state files that exist.
    stored: BTreeSet<String>,
    /// What each sink had published at the start, until this attempt has published too.
    published: Option<Vec<u64>>,
}

/// The snapshots of all tasks, by step.
struct Gathered {
    steps: Vec<StepState>,
    files: Vec<Unwritten>,
    callbacks: Vec<(usize, CommitCallback)>,
}

impl<'a> Chain<'a> {
    pub(super) fn new(coordinator: &'a Coordinator<'a>, recovery: &'a Recovery) -> Result<Self> {
        let stored = coordinator.ledger.as_ref().map(Ledger::state_files).transpose()?.unwrap_or_default();
        let pieces = recovery.matched.steps.iter().map(|step| step.pieces.clone()).collect();
        Ok(Self {
            coordinator,
            recovery,
            latest: recovery.manifest.clone(),
            pieces,
            stored,
            published: Some(coordinator.plan.published(&*coordinator.host.disk())?),
        })
    }

    pub(super) fn next_id(&self) -> u64 {
        self.latest.id + 1
    }

    /// Leaves in each snapshot only what would hold for a later checkpoint too.
    fn gather(&mut self, manifest: &Manifest, snapshots: Vec<&mut StageSnapshot>) -> Gathered {
        let Recovery { matched, identities, .. } = self.recovery;
        let steps =
            matched.steps.iter().zip(identities).zip(&self.pieces).map(|((restored, identity), pieces)| {
                StepState {
                    identity: identity.clone(),
                    counts: restored.counts,
                    pieces: pieces.clone(),
                    ..StepState::default()
                }
            });
        let mut all = Gathered { steps: steps.collect(), files: Vec::new(), callbacks: Vec::new() };
        for (index, state) in all.steps.iter_mut().enumerate() {
            state.counts += self.coordinator.plan.tally.lock().of_commits(index);
        }
        for StageSnapshot { groups, steps, counts, samples, .. } in snapshots {
            all.steps[steps[0].0].samples.append(samples);
            for ((step, snapshot), counts) in steps.iter_mut().zip(counts) {
                let state = &mut all.steps[*step];
                state.absorb(&mut StepState::part(snapshot, *counts));
                all.callbacks.extend(snapshot.callbacks.drain(..).map(|callback| (*step, callback)));
                state.trim(*groups, snapshot.needs_since);
                if !snapshot.records.is_empty() {
                    let (piece, file) =
                        Piece::new(manifest, all.files.len(), *groups, std::mem::take(&mut snapshot.records));
                    state.pieces.push(piece);
                    all.files.push(file);
                }
            }
        }
        self.pieces = all.steps.iter().map(|step| step.pieces.clone()).collect();
        all
    }

    /// Makes the next checkpoint of one snapshot from each task, and commits it.
    pub(super) fn complete(
        &mut self,
        snapshots: Vec<&mut StageSnapshot>,
        is_last: bool,
        stops: bool,
    ) -> Result<Phase> {
        let (Coordinator { plan, control, host, ledger }, Recovery { attempt, orders, matched, .. }) =
            (self.coordinator, self.recovery);
        let phase = match (is_last, control.is_draining()) {
            (false, false) => Phase::Running,
            (false, true) => Phase::Draining,
            (true, true) => Phase::Drained,
            (true, false) => Phase::Completed,
        };
        let (id, pause) = (
            self.next_id(),
            snapshots.iter().filter(|snapshot| !snapshot.is_final).map(|snapshot| snapshot.pause).max(),
        );
        let _span = tracing::info_span!("checkpoint", id).entered();
        let mut manifest = Manifest {
            id,
            taken: id,
            token: attempt.token,
            time: host.now(),
            phase,
            orders: orders.clone(),
            ..Manifest::empty()
        };
        let Gathered { steps, files, callbacks } = self.gather(&manifest, snapshots);
        if ledger.is_none() && !is_last {
            return Ok(phase);
        }
        let written = plan
            .promises()
            .iter()
            .map(|sink| steps[sink.index].counts.received - matched.steps[sink.index].counts.received);
        manifest.written = self.recovery.manifest.written + written.sum::<u64>();
        manifest.steps = plan
            .graph
            .steps()
            .iter()
            .map(|step| step.label.name.clone())
            .zip(steps.iter().cloned())
            .collect();

        if ledger.is_some() {
            finished::record_definitions(&mut manifest, &plan.graph);
        }

        plan.seal_sinks(attempt, &steps, is_last)?;
        self.published
            .take_if(|_| manifest.publishes())
            .map_or(Ok(()), |before| plan.check_alone(&*attempt.disk, &before))?;
        let mut listing = None;
        if let Some(ledger) = ledger {
            let bytes: u64 = files.iter().map(|(_, bytes)| bytes.len() as u64).sum();
            self.stored.extend(files.iter().map(|(name, _)| name.clone()));
            ledger.put_state(files)?;
            let (size, listed) = ledger.append(&manifest)?;
            plan.tally.lock().took(id, bytes + size, pause.unwrap_or_default());
            listing = Some(listed);
        }
        plan.commit_sinks(attempt, &steps, is_last)?;
        if let Some(ledger) = ledger.as_ref().filter(|_| manifest.publishes()) {
            ledger.mark_committed(id)?;
        }
        for (step, callback) in callbacks {
            Error::catch(callback).map_err(|error| error.in_step(&plan.graph.steps()[step].label))?;
        }

        if is_last || stops || self.latest.id == attempt.number {
            plan.each_sink(attempt, &steps, is_last, |sink, epoch| sink.sweep(epoch))?;
        }
        if let Some((ledger, listing)) = ledger.as_ref().zip(listing) {
            let kept = [&manifest, &self.latest];
            ledger.prune(&kept[..if is_last { 1 } else { 2 }], listing, &mut self.stored)?;
        }
        self.latest = manifest;
        Ok(phase)
    }

    /// Copies the latest checkpoint for those who asked, and into `--savepoint-dir` if the job is stopping.
    /// Only a failure of that last copy is the job's.
    pub(super) fn save(&self, mut requests: Vec<SavepointRequest>, stops: bool) -> Result<()> {
        let is_automatic = stops && self.coordinator.plan.options.checkpoints.savepoint_dir.is_some();
        requests.retain(|request| !is_automatic || request.location.is_some());
        requests.dedup_by(|a, b| a.location.is_none() && b.location.is_none());
        for SavepointRequest { location, reply } in requests {
            if let Err(Err(unheard)) = reply.send(self.export(location)) {
                self.coordinator.host.notify(&format!("error: no savepoint was written: {unheard}"));
            }
        }
        if is_automatic { self.export(None) } else { Ok(()) }
    }

    fn export(&self, location: Option<String>) -> Result<()> {
        let Coordinator { plan, host, ledger, .. } = self.coordinator;
        let lacks = |flag| {
            Error::refused("invalid_option", format_args!("a savepoint needs {flag}"))
                .help("start the job with it")
        };
        let (ledger, Manifest { id, token, .. }) =
            (ledger.as_ref().ok_or_else(|| lacks("--checkpoint-dir"))?, &self.latest);
        let in_folder = || {
            Some(format!(
                "{}/savepoint-{id:08}-{token:08x}",
                plan.options.checkpoints.savepoint_dir.as_ref()?.trim_end_matches('/')
            ))
        };
        let target =
            Ledger::open(&location.or_else(in_folder).ok_or_else(|| lacks("--savepoint-dir"))?, host.disk())?;
        if target.listing()?.latest().is_some() {
            let cause = format!("{} holds a savepoint or checkpoints already", target.location());
            return Err(Error::refused("invalid_option", cause).help("name a new folder"));
        }
        let mut savepoint = Manifest { is_savepoint: true, ..self.latest.clone() };
        savepoint.forget_receipts();
        plan.detach(&self.recovery.attempt, &mut savepoint)?;
        target.import(&mut savepoint, ledger)?;
        target.append(&savepoint)?;
        host.notify(&format!("wrote the savepoint {}", target.location()));
        Ok(())
    }
}
