//! Builds an attempt's stages, and restores them from the checkpoint store.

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
    /// Does all that could show the checkpoint not to fit, and changes nothing outside. Returns the stages.
    pub(super) fn load(&self, recovery: &mut Recovery) -> Result<Vec<Vec<Stage>>> {
        self.plan.metrics.lock().restart(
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
        let is_last = recovery.manifest.phase.is_last();
        if is_last {
            Ok(Vec::new())
        } else {
            self.stages(recovery)
        }
    }

    /// The instances of each stage, restored side by side.
    fn stages(&self, recovery: &Recovery) -> Result<Vec<Vec<Stage>>> {
        let stages = self.plan.stages.iter().enumerate().map(|(stage, layout)| {
            let instances = (0..layout.instances)
                .map(|index| Stage::new(self.plan, stage, index, &recovery.attempt));
            let mut instances = instances.collect::<Result<Vec<_>>>()?;
            let restore = |(index, instance)| self.restore(instance, stage, index, recovery);
            if self.host.has_threads()
                && !recovery.matched.steps[layout.nodes[0].step]
                    .pieces
                    .is_empty()
            {
                thread::scope(|scope| {
                    let threads = Vec::from_iter(
                        instances
                            .iter_mut()
                            .enumerate()
                            .map(|instance| scope.spawn(move || restore(instance))),
                    );
                    threads.into_iter().try_for_each(|thread| {
                        thread
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    })
                })?;
            } else {
                instances.iter_mut().enumerate().try_for_each(restore)?;
            }
            Ok(instances)
        });
        stages.collect()
    }

    fn restore(
        &self,
        instance: &mut Stage,
        stage: usize,
        index: usize,
        recovery: &Recovery,
    ) -> Result<()> {
        let Some(store) = recovery.origin.as_ref().or(self.store.as_ref()) else {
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
