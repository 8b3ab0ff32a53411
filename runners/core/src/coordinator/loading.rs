//! Builds an attempt's stages, and restores them from the checkpoint store.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! *stage* is the steps between two shuffles, fused like an operator chain in Flink. A step's keyed
//! state is stored as a log of changes, and `pieces` lists the files of that log. A `Recovery` is
//! the checkpoint that the attempt starts from. Its `matched.steps` has the stored state of each
//! step of the pipeline.

use std::thread;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::Replay;

use super::Coordinator;
use super::recovery::Recovery;
use crate::checkpoint::manifest::StepState;
use crate::restore::{check_checkpoint, restore_stage};
use crate::sinks::Sinks;
use crate::stage::Stage;

impl Coordinator<'_> {
    /// Checks that the pipeline, its inputs and its outputs fit the checkpoint, and returns the
    /// restored stages. Changes nothing outside the process.
    pub(super) fn load(&self, recovery: &mut Recovery) -> Result<Vec<Vec<Stage>>> {
        self.plan.metrics.lock().begin_attempt(
            recovery
                .matched
                .steps
                .iter()
                .map(|step| step.counts)
                .collect(),
        );
        let sinks = Sinks {
            plan: self.plan,
            attempt: &recovery.attempt,
        };
        check_checkpoint(
            &sinks,
            &recovery.manifest,
            recovery.is_committed,
            &mut recovery.matched.steps,
        )?;
        let has_job_finished = recovery.manifest.phase.is_last();
        if has_job_finished {
            Ok(Vec::new())
        } else {
            self.build_stages(recovery)
        }
    }

    /// Builds and restores the instances of each stage.
    fn build_stages(&self, recovery: &Recovery) -> Result<Vec<Vec<Stage>>> {
        let mut stages = Vec::new();
        for (stage, stage_plan) in self.plan.stages.iter().enumerate() {
            let mut instances = (0..stage_plan.instances)
                .map(|index| Stage::new(self.plan, stage, index, &recovery.attempt))
                .collect::<Result<Vec<_>>>()?;
            // Only the stage's first step, its root, can have keyed state.
            let root_state = &recovery.matched.steps[stage_plan.nodes[0].step];
            if self.host.has_threads() && !root_state.pieces.is_empty() {
                self.restore_in_parallel(&mut instances, stage, recovery)?;
            } else {
                for (index, instance) in instances.iter_mut().enumerate() {
                    self.restore(instance, stage, index, recovery)?;
                }
            }
            stages.push(instances);
        }
        Ok(stages)
    }

    /// Restores the instances of a stage on as many threads as the job runs on.
    fn restore_in_parallel(
        &self,
        instances: &mut [Stage],
        stage: usize,
        recovery: &Recovery,
    ) -> Result<()> {
        let per_thread = instances.len().div_ceil(self.plan.threads());
        let mut numbered: Vec<_> = instances.iter_mut().enumerate().collect();
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for share in numbered.chunks_mut(per_thread) {
                threads.push(scope.spawn(move || {
                    share.iter_mut().try_for_each(|(index, instance)| {
                        self.restore(instance, stage, *index, recovery)
                    })
                }));
            }
            for thread in threads {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(())
        })
    }

    /// Restores instance `index` of a stage. If the job starts from a savepoint whose files have
    /// not been copied into the job's checkpoint store yet, the state is read from the savepoint.
    fn restore(
        &self,
        instance: &mut Stage,
        stage: usize,
        index: usize,
        recovery: &Recovery,
    ) -> Result<()> {
        let Some(store) = recovery.savepoint_store.as_ref().or(self.store.as_ref()) else {
            return Ok(());
        };
        let replay = |state: &StepState, groups, visit: Replay<'_>| {
            store.replay(&state.pieces, groups, visit)
        };
        restore_stage(
            self.plan,
            instance,
            (stage, index),
            &recovery.matched,
            &recovery.attempt,
            &replay,
        )
    }
}
