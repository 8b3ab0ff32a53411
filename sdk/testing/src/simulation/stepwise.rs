//! Plays a script with a crash after every step.
//!
//! Each simulated process restores the latest checkpoint, plays one more step of the script, takes
//! a checkpoint, and crashes.
//!
//! A *script* is a test input, whose *steps* are elements, watermarks and advances of processing
//! time. A *task* runs a part of the job in short *turns*, and the *coordinator* starts the
//! checkpoints. A *power cut* is a crash that also loses data that was not synced to the simulated
//! disk.

use std::fmt::Debug;
use std::time::Duration;

use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_runner::task::Task;
use panewise_sdk::{Element, Pipeline, Result};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::CHECKPOINTS;
use super::process::{Process, SharedSimulation, TaskGate};
use crate::script_run::{BuildTest, RUNNERS, ScriptRun, run_options};

/// An interval so long that no checkpoint starts by itself. To start a checkpoint, the simulation
/// advances time by this much.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1 << 16);

/// Runs the transform to its end. The returned `ScriptRun` does not list the elements that were
/// dropped as too late.
pub(crate) fn run<U: Element + Debug>(build: BuildTest<'_, U>) -> Result<ScriptRun<U>> {
    let simulation = SharedSimulation::new(SmallRng::seed_from_u64(0));
    let mut records = Vec::new();
    let mut step = 0;
    loop {
        step += 1;
        let pipeline = Pipeline::new();
        // `record_local` collects each output pane in memory, with the script step that caused it.
        let recorded = build(&pipeline).record_local();
        let mut plan = PlannedJob::new(&pipeline, &options_for_step(step))?.plan;
        // Every part of the job processes the script's steps in order, even if they arrive from
        // different upstream instances.
        plan.follow_script_order();
        let gate: TaskGate =
            Box::new(move |process, task| crash_after_step(step as u64, process, task));
        let process = Process::new(&simulation, plan, Some(gate));
        let outcome = process.run();

        // Keep only the panes up to the latest checkpoint, since the next process emits the later
        // panes again.
        let latest_checkpoint = process.plan.metrics().lock().checkpoints.latest;
        records.extend(recorded.take_until(latest_checkpoint.unwrap_or(0)));
        match outcome {
            // The process has crashed, as planned.
            None => {}
            Some(Err(error)) => {
                return Err(error.context(format_args!(
                    "at step {step} of the script, counting from 1"
                )));
            }
            Some(Ok(_)) => {
                return Ok(ScriptRun {
                    records,
                    dropped: Vec::new(),
                    exceeded_lateness: false,
                    description: process.plan.graph().describe(),
                });
            }
        }
    }
}

/// Returns options whose runner, parallelism and memory limit change from one step to the next.
fn options_for_step(step: usize) -> RunOptions {
    let parallelism = [1, 3, 2, 5][step % 4];
    // The limits are in bytes. The small ones force state to spill.
    let memory_limit = [1, u64::MAX, 1, 2000, u64::MAX][step % 5];
    run_options(RUNNERS[step % 3], parallelism, 1)
        .with_memory_limit(memory_limit)
        .with_checkpoint_dir(CHECKPOINTS)
        .with_checkpoint_interval(CHECKPOINT_INTERVAL)
}

/// Holds the sources at script step `step` until a checkpoint has been taken there, and then cuts
/// the power. Returns whether `task` may take its turn.
fn crash_after_step(step: u64, process: &Process, task: &Task) -> bool {
    let has_checkpoint = process.plan.metrics().lock().checkpoints.count > 0;
    // A halted task has been told to stop at once, because its run is already ending. Such a run is
    // not crashed.
    if has_checkpoint && !task.is_halted() {
        process.crash_with_power_cut();
        return false;
    }
    // A task may run unless it is a source that has reached the step. Such a source runs only to
    // send on a checkpoint's barrier.
    if !task.reads_source() || task.script_step() < step || task.has_barrier() {
        return true;
    }
    // The source has reached the step, so make the coordinator start a checkpoint.
    process
        .simulation
        .pass_time(CHECKPOINT_INTERVAL.as_micros() as i64);
    false
}
