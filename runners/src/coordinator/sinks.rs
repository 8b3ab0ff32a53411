//! What is asked of all the sinks at once, by the coordinator here or by the leader on a cluster.

use std::sync::Arc;

use panewise_sdk::checkpoint::{Attempt, Disk, Guarantee};
use panewise_sdk::graph::{Step, StepBody};
use panewise_sdk::sink::{Epoch, Publish, Reach};
use panewise_sdk::{Error, Result};

use crate::checkpoint::identity;
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::plan::Plan;
use crate::rejects;

pub(super) fn repeats(cause: impl std::fmt::Display) -> Error {
    Error::refused("output_ahead", cause)
        .help("use a new place for the output and a new --checkpoint-dir, or accept the duplicates with --allow-duplicates")
}

impl Plan {
    /// Calls each sink with its part of a checkpoint.
    pub(crate) fn each_sink(
        &self,
        attempt: &Attempt,
        steps: &[StepState],
        is_last: bool,
        act: fn(&dyn Publish, &Epoch<'_>) -> Result<()>,
    ) -> Result<()> {
        for (index, state) in steps.iter().enumerate() {
            self.call_sink(index, attempt, state, is_last, act)?;
        }
        Ok(())
    }

    /// Calls a step if it is a sink. On a cluster it leaves out those that act in the submitting program.
    fn call_sink(
        &self,
        index: usize,
        attempt: &Attempt,
        StepState { receipts, items, .. }: &StepState,
        is_last: bool,
        act: impl FnOnce(&dyn Publish, &Epoch<'_>) -> Result<()>,
    ) -> Result<()> {
        let step = &self.graph.steps()[index];
        let is_here =
            attempt.remote.is_none() || step.sink().is_some_and(|sink| sink.reach == Reach::Anywhere);
        let (StepBody::Sink(_, sink), true) = (&step.body, is_here) else { return Ok(()) };
        let mut attempt = rejects::attempt_for(&self.graph, index, self.tuning, attempt);
        if let Some(write_now) = attempt.rejects.take() {
            let counters = self.tally.lock().commit_counters(index);
            attempt.rejects = Some(Arc::new(move |rejects| {
                counters.rejected.add(rejects.len());
                write_now(rejects)
            }));
        }
        Error::catch(|| act(&**sink, &Epoch { attempt: &attempt, receipts, items, is_last }))
            .map_err(|error| error.in_step(&step.label))
    }

    /// Whether a sink is sealed only just before its own commit. Without checkpoints, sealing ends a sink's output, and
    /// that of rejects must stay open while the sink before it commits.
    fn is_sealed_late(&self, index: usize, attempt: &Attempt) -> bool {
        self.graph.steps()[index].takes_rejects && !attempt.is_durable
    }

    pub(crate) fn seal_sinks(&self, attempt: &Attempt, steps: &[StepState], is_last: bool) -> Result<()> {
        for (index, state) in steps.iter().enumerate() {
            if !self.is_sealed_late(index, attempt) {
                self.call_sink(index, attempt, state, is_last, |sink, epoch| sink.seal(epoch))?;
            }
        }
        Ok(())
    }

    /// Commits the sinks in the order of the steps, so each before those that take its rejects.
    pub(crate) fn commit_sinks(&self, attempt: &Attempt, steps: &[StepState], is_last: bool) -> Result<()> {
        for (index, state) in steps.iter().enumerate() {
            if self.is_sealed_late(index, attempt) {
                self.call_sink(index, attempt, state, is_last, |sink, epoch| sink.seal(epoch))?;
            }
            self.call_sink(index, attempt, state, is_last, |sink, epoch| sink.commit(epoch))?;
        }
        Ok(())
    }

    /// Refuses to go on from a checkpoint if output that it takes for committed has vanished.
    pub(crate) fn check_output_kept(
        &self,
        attempt: &Attempt,
        manifest: &Manifest,
        steps: &[StepState],
    ) -> Result<()> {
        for (index, (state, now)) in steps.iter().zip(identity::of(&self.graph)).enumerate() {
            let is_same_place =
                state.identity.as_ref().zip(now).is_some_and(|(then, now)| then.look == now.look);
            if !is_same_place || state.counts.received == state.counts.rejected {
                continue;
            }
            self.call_sink(index, attempt, state, manifest.phase.is_last(), |sink, epoch| {
                let Some(cause) = sink.vanished(epoch, manifest.time) else { return Ok(()) };
                attempt.report_loss(cause).map_err(|error| {
                    error.into_refusal("output_missing").help(
                        "put it back, or start again with a new --checkpoint-dir; if it has been taken on purpose, run the job once \
                         with --allow-data-loss",
                    )
                })
            })?;
        }
        Ok(())
    }

    /// Makes a manifest's items independent of what the job may yet remove.
    pub(super) fn detach(&self, attempt: &Attempt, savepoint: &mut Manifest) -> Result<()> {
        for Step { body, label, .. } in self.graph.steps() {
            if let (StepBody::Sink(_, sink), Some(state)) = (body, savepoint.steps.get_mut(&label.name)) {
                let epoch =
                    Epoch { attempt, receipts: &[], items: &state.items, is_last: savepoint.phase.is_last() };
                state.items = Error::catch(|| sink.detach(&epoch)).map_err(|error| error.in_step(label))?;
            }
        }
        Ok(())
    }

    /// For each step, the latest checkpoint whose output it has made visible.
    pub(crate) fn published(&self, disk: &dyn Disk) -> Result<Vec<u64>> {
        let steps = self.graph.steps().iter().map(|step| match &step.body {
            StepBody::Sink(_, sink) => {
                Error::catch(|| sink.published(disk)).map_err(|error| error.in_step(&step.label))
            }
            _ => Ok(0),
        });
        steps.collect()
    }

    /// Before an attempt first publishes: fails if a sink's place has gained output since `before`, which can only
    /// be that of a job with other checkpoints.
    pub(crate) fn check_alone(&self, disk: &dyn Disk, before: &[u64]) -> Result<()> {
        let (now, mut sinks) = (
            self.published(disk)?,
            self.promises().iter().filter(|promise| promise.aim == Guarantee::ExactlyOnce),
        );
        let Some(shared) = sinks.find(|sink| now[sink.index] > before[sink.index]) else { return Ok(()) };
        Err(Error::refused(
            "output_ahead",
            "another job has published output in the same place since this one started",
        )
        .help("give each job a place of its own, and each copy of one job the same --checkpoint-dir")
        .in_step(&shared.step))
    }

    /// Refuses to start behind what a sink has published, unless duplicates are expected of it.
    pub(crate) fn check_sinks(&self, manifest: &Manifest, published: &[u64]) -> Result<()> {
        let strict = self.promises().iter().filter(|promise| promise.aim != Guarantee::AtLeastOnce);
        // Without checkpoints, only a source that is read from its start again can repeat anything.
        let strict = strict
            .filter(|promise| self.options.is_durable() || promise.guarantee != Some(Guarantee::AtMostOnce));
        Error::all(strict.filter(|_| !self.options.checkpoints.allow_duplicates).filter_map(|promise| {
            let cause = match (manifest.taken, published[promise.index]) {
                (taken, published) if published <= manifest.id.max(taken) => return None,
                (0, _) => "it has output from an earlier run, and the job is starting from nothing, so it would repeat that".into(),
                (taken, published) => format!("it has published the output of checkpoint {published}, and the job would go back to {taken} and repeat that"),
            };
            Some(repeats(cause).in_step(&promise.step))
        }))
    }
}
