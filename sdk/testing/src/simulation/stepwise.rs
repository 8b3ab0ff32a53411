//! Plays a script through a row of processes, each of which plays one step, takes a checkpoint and crashes.

use std::fmt::Debug;
use std::time::Duration;

use panewise_sdk::{Element, Pipeline, Result};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::process::{Process, World};
use super::{CHECKPOINTS, RUNNERS};
use crate::trial::{Build, Trial, options};
use panewise_runner::runner::PlannedJob;
use panewise_runner::task::Task;

/// No checkpoint comes by itself. Time is made to leap this far when one is wanted.
const INTERVAL: Duration = Duration::from_secs(1 << 16);

/// Holds the script at a step until a checkpoint has been taken there, and then cuts the power.
fn direct(step: u64, process: &Process, task: &Task) -> bool {
    if process.plan.metrics().lock().checkpoints.count > 0 && !task.is_halted() {
        process.crash(true);
        return false;
    } else if !task.reads_source() || task.script_step() < step {
        return true;
    }
    let is_asked = task.has_barrier();
    if !is_asked {
        process.world.pass_time(INTERVAL.as_micros() as i64);
    }
    is_asked
}

/// The trial does not list too-late elements.
pub(crate) fn run<U: Element + Debug>(build: Build<'_, U>) -> Result<Trial<U>> {
    let (world, mut records) = (World::new(SmallRng::seed_from_u64(0)), Vec::new());
    let mut step = 0;
    loop {
        step += 1;
        let pipeline = Pipeline::new();
        let recorded = build(&pipeline).record_local();
        let workers = [1, 3, 2, 5][step % 4];
        let options = options(RUNNERS[step % 3], workers, 1)
            .with_memory_limit([1, u64::MAX, 1, 2000, u64::MAX][step % 5])
            .with_checkpoint_dir(CHECKPOINTS)
            .with_checkpoint_interval(INTERVAL);
        let mut plan = PlannedJob::new(&pipeline, &options)?.plan;
        plan.run_in_lockstep();
        let process = Process::new(
            &world,
            plan,
            Some(Box::new(move |process, task| {
                direct(step as u64, process, task)
            })),
        );
        let ending = process.run();
        records.extend(
            recorded.take_until(
                process
                    .plan
                    .metrics()
                    .lock()
                    .checkpoints
                    .latest
                    .unwrap_or(0),
            ),
        );
        if let Some(ending) = ending {
            ending.map_err(|error| {
                error.context(format_args!(
                    "at step {step} of the script, counting from 1"
                ))
            })?;
            return Ok(Trial {
                records,
                missed: Vec::new(),
                was_overtaken: false,
                description: process.plan.graph().describe(),
            });
        }
    }
}
