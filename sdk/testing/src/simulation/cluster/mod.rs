//! A simulated cluster: the real workers and leader on one thread, under an engine that is as
//! unreliable as the contract in `panewise-cluster` allows.
//!
//! The *engine* stands for a system such as Flink, which carries records, stores checkpoints and
//! restarts the job. A *worker* runs one parallel instance of a chain of steps. The *leader* drives
//! the checkpoint protocol and commits the sinks. An *attempt* is one run of the job, from a start
//! or restore. A *notice* tells a worker or the leader that a checkpoint is stored. A *fault* is a
//! failure that the simulation injects.

mod attempt;
mod network;
mod storage;

use std::sync::Arc;
use std::time::Duration;

use panewise_cluster::Leader;
use panewise_runner::options::RunOptions;
use panewise_sdk::Result;
use rand::Rng;
use rand::seq::IndexedRandom;

use super::BuildJob;
use super::process::SharedSimulation;
use attempt::{Attempt, Outcome};
use storage::StoredCheckpoint;

/// The state that the engine keeps from one attempt to the next.
struct Engine {
    /// The number of the latest checkpoint that has been triggered.
    last_id: u64,
    latest_stored: Option<StoredCheckpoint>,
    /// A leader that has been replaced, but has not noticed.
    zombie: Option<Zombie>,
    /// The chance that a checkpoint is aborted, and that a notice is lost or repeated.
    unreliability: f64,
}

/// A leader that has been replaced, but may still try to commit.
struct Zombie {
    leader: Leader,
    /// The stored checkpoint whose notice the leader has yet to receive.
    stored_checkpoint: u64,
}

/// Starts attempts until an attempt without faults finds that the job has already finished. Returns
/// how often two leaders were alive at once.
pub(super) fn run_to_end(simulation: &Arc<SharedSimulation>, build: BuildJob<'_>) -> Result<u32> {
    let unreliability = simulation.state().random.random_range(0.0..0.5);
    let mut engine = Engine {
        last_id: 0,
        latest_stored: None,
        zombie: None,
        unreliability,
    };
    let mut zombies = 0;
    loop {
        let faults_before = simulation.state().faults_left;
        let outcome = Attempt::start(simulation, &mut engine, build, &random_options(simulation))
            .and_then(Attempt::run);
        let had_no_fault = simulation.state().faults_left == faults_before;
        match outcome {
            Ok(Outcome::AlreadyFinished) if had_no_fault => return Ok(zombies),
            Ok(Outcome::LeaderReplaced) => zombies += 1,
            Err(error) if had_no_fault || super::is_always_a_bug(&error) => {
                return Err(error);
            }
            _ => {}
        }
    }
}

fn random_options(simulation: &SharedSimulation) -> RunOptions {
    let random = &mut simulation.state().random;
    let mut pick = |choices: &[usize]| choices.choose(random).copied().unwrap_or(1);
    RunOptions::default()
        .with_parallelism(pick(&[1, 2, 3]))
        .with_batch_size(pick(&[1, 2, 7, 7]))
        .with_batch_interval(Duration::from_millis(3))
        .with_checkpoint_interval(Duration::from_millis(pick(&[5, 50, 200, 2000]) as u64))
        .with_memory_limit(pick(&[1, 3000, usize::MAX, usize::MAX]) as u64)
}
