//! The calls that a driver of the checkpoint protocol makes to a job's sinks.
//!
//! The *driver* is the code that carries out the protocol's actions. A sink *stages* its output,
//! *seals* the staged output (makes it durable), *commits* that output (makes it visible), and
//! *sweeps* away staged output that is no longer needed. Each call gets an `Epoch`, which holds the
//! sink's state in one checkpoint.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails.
//! *Rejects* are dead letters: records that a source cannot decode or a sink cannot write.
//! `Plan::promises` gives the delivery guarantee of each sink. Its `target_guarantee` is the
//! guarantee that the sink tries to give, and `guarantee` is the one that the sink really gives.
//!
//! A *manifest* describes one checkpoint. A sink's state there consists of `receipts`, which
//! describe the staged output to commit, and `items`, its list state. `is_last` says that the job
//! finishes for good with the checkpoint. `Error::refused` makes a validation error.

use std::fmt::Display;
use std::sync::Arc;

use panewise_sdk::checkpoint::{Attempt, Disk, Guarantee};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::{Epoch, Publish, Reach};
use panewise_sdk::{Error, Result};

use crate::checkpoint::identity;
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::plan::Plan;
use crate::protocol::Action;
use crate::stage::rejects;

/// Returns the error for a start that would repeat published output.
pub(crate) fn output_ahead(cause: impl Display) -> Error {
    Error::refused("output_ahead", cause)
        .help("use a new path or URL for the output and a new --checkpoint-dir, or accept the duplicates with --allow-duplicates")
}

/// The sinks of a plan, as one attempt calls them.
pub struct Sinks<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// The attempt.
    pub attempt: &'a Attempt,
}

impl Sinks<'_> {
    /// Carries out an action if it is a call to the sinks, and otherwise does nothing.
    /// `published_at_start` is what [`published`] returned once the restored checkpoint was
    /// committed.
    pub fn execute(&self, action: &Action, published_at_start: &[u64]) -> Result<()> {
        match action {
            Action::PrepareSinks(checkpoint) => {
                for (index, state) in checkpoint.steps.iter().enumerate() {
                    self.call(index, state, checkpoint.is_last(), Publish::prepare)?;
                }
            }
            Action::SealSinks(checkpoint) => {
                for (index, state) in checkpoint.steps.iter().enumerate() {
                    if !self.is_sealed_late(index) {
                        self.call(index, state, checkpoint.is_last(), Publish::seal)?;
                    }
                }
            }
            Action::CheckSoleWriter => self.check_sole_writer(published_at_start)?,
            // In the order of the steps, each sink commits before the sinks that take its rejects.
            Action::CommitSinks(checkpoint) => {
                for (index, state) in checkpoint.steps.iter().enumerate() {
                    if self.is_sealed_late(index) {
                        self.call(index, state, checkpoint.is_last(), Publish::seal)?;
                    }
                    self.call(index, state, checkpoint.is_last(), Publish::commit)?;
                }
            }
            Action::SweepSinks {
                checkpoint,
                steps,
                is_last,
            } => {
                for &index in steps {
                    self.call(index, &checkpoint.steps[index], *is_last, Publish::sweep)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Calls `method` on the step at `index`, if that step is a sink. On a cluster, this skips the
    /// sinks that write in the submitting program, such as to its memory or standard output.
    fn call(
        &self,
        index: usize,
        state: &StepState,
        is_last: bool,
        method: impl FnOnce(&(dyn Publish + 'static), &Epoch<'_>) -> Result<()>,
    ) -> Result<()> {
        let step = &self.plan.graph.steps()[index];
        let StepBody::Sink(_, sink) = &step.body else {
            return Ok(());
        };
        // `remote` is set only on a cluster, and `Reach::Anywhere` marks a sink that any process
        // can write.
        if self.attempt.remote.is_some()
            && step
                .sink()
                .is_some_and(|sink| sink.reach != Reach::Anywhere)
        {
            return Ok(());
        }
        let mut attempt =
            rejects::attempt_for_step(&self.plan.graph, index, self.plan.tuning, self.attempt);
        // Wrap the function that writes the sink's rejects, so that they are counted too.
        if let Some(write_rejects) = attempt.rejects.take() {
            let counters = self.plan.metrics.lock().commit_counters(index);
            attempt.rejects = Some(Arc::new(move |rejects| {
                counters.rejected.add(rejects.len());
                write_rejects(rejects)
            }));
        }
        let epoch = Epoch::new(&attempt, &state.receipts, &state.items, is_last);
        Error::catch(|| method(&**sink, &epoch)).map_err(|error| error.in_step(&step.label))
    }

    /// Returns whether a sink is sealed only just before its own commit. Without checkpoints,
    /// sealing ends a sink's output, and a sink that writes another sink's rejects must stay open
    /// while that other sink commits.
    fn is_sealed_late(&self, index: usize) -> bool {
        self.plan.graph.steps()[index].takes_rejects && !self.attempt.is_durable
    }

    /// Fails if an exactly-once sink has gained output before this attempt has published any. That
    /// output can only be from another job, with a different checkpoint directory.
    fn check_sole_writer(&self, published_at_start: &[u64]) -> Result<()> {
        let published_now = published(self.plan, &*self.attempt.disk)?;
        for sink in self.plan.promises() {
            if sink.target_guarantee == Guarantee::ExactlyOnce
                && published_now[sink.index] > published_at_start[sink.index]
            {
                let cause =
                    "another job has published output in the same place since this one started";
                return Err(Error::refused("output_ahead", cause)
                    .help("give each job an output of its own, and each copy of one job the same --checkpoint-dir")
                    .in_step(&sink.step));
            }
        }
        Ok(())
    }

    /// Fails if a sink cannot continue from the staged output of a restored checkpoint.
    pub(crate) fn check_staged_output(&self, steps: &[StepState], is_last: bool) -> Result<()> {
        for (index, state) in steps.iter().enumerate() {
            self.call(index, state, is_last, Publish::check)?;
        }
        Ok(())
    }

    /// Fails if output has vanished that a restored checkpoint records as committed.
    pub(crate) fn check_committed_output(
        &self,
        manifest: &Manifest,
        steps: &[StepState],
    ) -> Result<()> {
        for (index, (state, now)) in steps
            .iter()
            .zip(identity::step_identities(&self.plan.graph))
            .enumerate()
        {
            // `settings_hash` covers where the sink writes. A sink that now writes elsewhere, or
            // that has written nothing yet, is not checked.
            let is_same_output = state
                .identity
                .as_ref()
                .zip(now)
                .is_some_and(|(then, now)| then.settings_hash == now.settings_hash);
            if !is_same_output || state.counts.received == state.counts.rejected {
                continue;
            }
            self.call(index, state, manifest.phase.is_last(), |sink, epoch| {
                let Some(cause) = sink.vanished(epoch, manifest.time) else { return Ok(()) };
                // `report_loss` fails unless `--allow-data-loss` is given.
                self.attempt.report_loss(cause).map_err(|error| {
                    error.into_refusal("output_missing").help(
                        "put it back, or start again with a new --checkpoint-dir; if it has been taken on purpose, run the job once \
                         with --allow-data-loss",
                    )
                })
            })?;
        }
        Ok(())
    }

    /// Makes the sinks' state in a savepoint independent of staged output that the job may yet
    /// remove.
    pub(crate) fn detach(&self, savepoint: &mut Manifest) -> Result<()> {
        let is_last = savepoint.phase.is_last();
        for step in self.plan.graph.steps() {
            if let StepBody::Sink(_, sink) = &step.body
                && let Some(state) = savepoint.steps.get_mut(&step.label.name)
            {
                let epoch = Epoch::new(self.attempt, &[], &state.items, is_last);
                state.items = Error::catch(|| sink.detach(&epoch))
                    .map_err(|error| error.in_step(&step.label))?;
            }
        }
        Ok(())
    }
}

/// Returns, for each step, the latest checkpoint whose output the step has made visible, or 0.
pub fn published(plan: &Plan, disk: &dyn Disk) -> Result<Vec<u64>> {
    let steps = plan.graph.steps().iter().map(|step| match &step.body {
        StepBody::Sink(_, sink) => {
            Error::catch(|| sink.published(disk)).map_err(|error| error.in_step(&step.label))
        }
        _ => Ok(0),
    });
    steps.collect()
}

/// Returns the highest number of any attempt that has left staged output in a sink, or 0.
pub fn latest_staging_attempt(plan: &Plan, disk: &dyn Disk) -> Result<u64> {
    let mut latest = 0;
    for step in plan.graph.steps() {
        if let StepBody::Sink(_, sink) = &step.body {
            let attempt = Error::catch(|| sink.latest_staging_attempt(disk));
            latest = latest.max(attempt.map_err(|error| error.in_step(&step.label))?);
        }
    }
    Ok(latest)
}

/// Fails if starting from `manifest` would repeat output that a sink has [`published`], unless that
/// sink is at-least-once or `--allow-duplicates` is given.
pub fn check_not_behind(plan: &Plan, manifest: &Manifest, published: &[u64]) -> Result<()> {
    if plan.options.checkpoints.allow_duplicates {
        return Ok(());
    }
    let mut errors = Vec::new();
    for sink in plan.promises() {
        // Without checkpoints, only a source that is read from its start again can repeat anything.
        let cannot_repeat = !plan.is_durable() && sink.guarantee == Some(Guarantee::AtMostOnce);
        let published = published[sink.index];
        if sink.target_guarantee == Guarantee::AtLeastOnce
            || cannot_repeat
            || published <= manifest.id.max(manifest.taken)
        {
            continue;
        }
        // `taken` is the checkpoint at which the state was captured, or 0 if there is no state.
        let cause = match manifest.taken {
            0 => "it has output from an earlier run, and the job is starting from nothing, so it would repeat that".into(),
            taken => format!("it has published the output of checkpoint {published}, and the job would go back to {taken} and repeat that"),
        };
        errors.push(output_ahead(cause).in_step(&sink.step));
    }
    Error::all(errors)
}
