//! Tests whole jobs against crashes, with a simulated clock and disk. Each such test run is called
//! a *simulation*, and its seed decides all that happens in it.
//!
//! The real operators, coordinator and sinks run under a seeded scheduler, on a simulated disk that
//! is slow, fails, and loses unsynced data. A *fault* is any event that the simulation injects,
//! such as a crash, a failed disk call or a second copy of the job. Each simulation has a limited
//! number of faults, so that the job can finish in the end.
//!
//! The *coordinator* starts the job and drives its checkpoints. A *power cut* kills every process
//! and loses unsynced data. The *reader* is a simulated consumer of the job's output. It sees every
//! output file whose name does not start with `.` or `_`, and may remove the files that it has
//! seen.

mod cluster;
mod files;
mod process;
mod spill;
pub(super) mod stepwise;

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_runner::status::Ending;
use panewise_sdk::{Error, ErrorKind, Pipeline, Result};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::script_run::{RUNNERS, run_options};
use process::{Process, SharedSimulation, WorldState};

/// The checkpoint folder on the simulated disk.
const CHECKPOINTS: &str = "simulated checkpoints";

/// The output of a simulated job, and the counts of the faults that the job survived.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Simulated {
    /// Every file that a reader could see at any moment, with its content.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// The number of process crashes, including power cuts.
    pub crashes: u32,
    /// The number of injected faults of all kinds, including the crashes.
    pub faults: u32,
    /// The number of times that two copies of the job ran at once.
    pub rivalries: u32,
    /// A hash of every call to the disk. The same seed always gives the same hash.
    pub trace: u64,
}

/// Runs a job to its end under simulated faults, and returns the job's output.
///
/// The faults are crashes, power cuts, failing writes and syncs, stops, savepoints, readers that
/// take the job's files away, and second copies of the job. Each simulated process builds the
/// pipeline afresh, with a random runner, parallelism, batch size and memory limit.
///
/// Nothing touches the real disk. The result holds the job's [part
/// files](https://docs.rs/panewise/latest/panewise/io/struct.Parts.html) (the files that a sink
/// publishes in a folder while the job runs), and the files of any sink that writes through
/// [`Attempt::disk`](panewise_sdk::checkpoint::Attempt::disk). Every source must end. The same seed
/// gives exactly the same run, unless a source uses its own threads or clocks.
///
/// The simulation fails if the job cannot finish after the last fault, if a visible file ever
/// changes, if a file that was committed exactly once is gone at the end, or if a hidden file (one
/// whose name starts with `.` or `_`, as that of staged output does) is left behind.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::testing::simulate;
///
/// for seed in 0..20 {
///     let simulated = simulate(seed, |pipeline| {
///         let totals = pipeline.read(FromIter::repeatable(1..=100)).sum_globally();
///         totals.write(Text::new("total").parts());
///     })?;
///     let contents: Vec<_> = simulated.files.into_values().collect();
///     assert_eq!(contents, [b"5050\n"]);
/// }
/// # Ok::<(), BoxError>(())
/// ```
pub fn simulate(seed: u64, build: impl Fn(&Pipeline)) -> Result<Simulated> {
    simulate_with(seed, &build, run_to_end)
}

/// Runs a job under the same faults and checks as [`simulate`], but on a simulated cluster.
///
/// The cluster has worker processes, which run the job's steps, and a leader, which drives the
/// checkpoints and commits the sinks. Each of them builds the pipeline for itself. Besides the
/// faults of the disk, the cluster aborts checkpoints and takes savepoints. It loses, delays and
/// repeats its notices that a checkpoint is stored, and it replaces the leader while the old leader
/// may still commit.
pub fn simulate_cluster(seed: u64, build: impl Fn(&Pipeline)) -> Result<Simulated> {
    simulate_with(seed, &build, cluster::run_to_end)
}

/// A function that adds the job's steps to a pipeline.
type BuildJob<'a> = &'a dyn Fn(&Pipeline);

/// Runs the job with `run_to_end`, and checks the job's files. `run_to_end` returns the number of
/// times that two copies of the job ran at once.
fn simulate_with(
    seed: u64,
    build: BuildJob<'_>,
    run_to_end: fn(&Arc<SharedSimulation>, BuildJob<'_>) -> Result<u32>,
) -> Result<Simulated> {
    let simulation = SharedSimulation::new(SmallRng::seed_from_u64(seed));
    let mut state = simulation.state();
    let max_faults = state.random.random_range(1..=12);
    state.faults_left = max_faults;
    state.reader_takes_files = state.random.random_ratio(1, 3);
    // The probability of a fault at each disk call or wait is between 0.001 and 0.1, and is uniform
    // on a logarithmic scale.
    state.fault_rate = 0.1_f64.powf(state.random.random_range(1.0..3.0));
    drop(state);
    let overlaps = run_to_end(&simulation, build)
        .map_err(|error| error.context(format_args!("with the seed {seed}")))?;

    let commits_early = has_sink_that_commits_early(build)?;
    let mut state = simulation.state();
    check_files(&mut state, seed, commits_early)?;
    Ok(Simulated {
        files: state.files.seen.clone(),
        crashes: state.crashes,
        faults: max_faults - state.faults_left,
        rivalries: overlaps,
        trace: state.trace.finish(),
    })
}

/// Returns whether a sink of the job commits output before a checkpoint covers that output.
fn has_sink_that_commits_early(build: BuildJob<'_>) -> Result<bool> {
    let pipeline = Pipeline::new();
    build(&pipeline);
    let options = RunOptions::default().with_checkpoint_dir(CHECKPOINTS);
    let plan = PlannedJob::new(&pipeline, &options)?.plan;
    // `promises` returns the delivery guarantee of each sink.
    Ok(plan
        .promises()
        .iter()
        .any(|sink_guarantee| sink_guarantee.commits_early))
}

/// Checks the files of a finished job. Cuts the power once more, to check that they are durable.
///
/// If a sink `commits_early`, files may be lost or appear again. No checkpoint records the commit
/// of such a file, so a restore cannot repeat a commit that a power cut has undone.
fn check_files(state: &mut WorldState, seed: u64, commits_early: bool) -> Result<()> {
    let fail = |file: &Path, problem: &str| {
        Err(Error::failed(format_args!(
            "with the seed {seed}: {} {problem}",
            file.display()
        )))
    };
    for path in state.files.paths() {
        if !path.starts_with(CHECKPOINTS) && !state.files.seen.contains_key(path) {
            return fail(path, "was left behind");
        }
    }

    state.cut_power();
    let files = &state.files;
    if !commits_early && let Some(path) = &files.reappeared {
        return fail(path, "appeared again after a reader had taken it");
    }
    if let Some(path) = &files.changed_after_seen {
        return fail(path, "changed after a reader could see it");
    }
    let is_lost = |path: &&PathBuf| files.read(path).is_err() && !files.taken.contains(*path);
    if !commits_early && let Some(path) = files.seen.keys().find(is_lost) {
        return fail(path, "was visible, and has been lost");
    }
    Ok(())
}

fn random_options(random: &mut SmallRng) -> RunOptions {
    let mut pick = |choices: &[usize]| choices.choose(random).copied().unwrap_or(1);
    let runner = RUNNERS[pick(&[0, 1, 2])];
    let parallelism = pick(&[1, 2, 3, 5]);
    let batch_size = pick(&[1, 1, 2, 7]);
    let mut options = run_options(runner, parallelism, batch_size)
        .with_buffer(pick(&[1, 1, 4]))
        .with_batch_interval(Duration::from_millis(3))
        .with_checkpoint_dir(CHECKPOINTS)
        .with_checkpoint_interval(Duration::from_millis(pick(&[5, 50, 200, 2000]) as u64))
        .with_memory_limit(pick(&[1, 3000, usize::MAX, usize::MAX]) as u64)
        .with_restarts(pick(&[0, 2]) as u32);
    options.checkpoints.restart_delay = Duration::from_millis(5);
    options
}

/// Builds the pipeline, and returns a process that will run it with random options.
fn new_process(simulation: &Arc<SharedSimulation>, build: BuildJob<'_>) -> Result<Process> {
    let options = random_options(&mut simulation.state().random);
    let pipeline = Pipeline::new();
    build(&pipeline);
    let planned = match PlannedJob::new(&pipeline, &options) {
        // A source of this job cannot go back to a checkpoint within one process, so the job fails
        // validation with `--restarts`, and runs without that option.
        Err(error) if matches!(error.kind(), ErrorKind::Refused("cannot_restart")) => {
            PlannedJob::new(&pipeline, &options.with_restarts(0))?
        }
        result => result?,
    };
    Ok(Process::new(simulation, planned.plan, None))
}

/// Starts processes until a process that met no fault finds that the job has already finished.
/// Returns the number of times that two processes ran at once.
fn run_to_end(simulation: &Arc<SharedSimulation>, build: BuildJob<'_>) -> Result<u32> {
    let mut overlaps = 0;
    loop {
        let mut state = simulation.state();
        let faults_before = state.faults_left;
        let starts_second_copy = state.faults_left > 0 && state.random.random_ratio(1, 4);
        if starts_second_copy {
            state.faults_left -= 1;
            overlaps += 1;
        }
        drop(state);

        let first = new_process(simulation, build)?;
        let outcomes = if starts_second_copy {
            let second = new_process(simulation, build)?;
            thread::scope(|scope| {
                let second_thread = scope.spawn(|| second.run());
                let first_outcome = first.run();
                let second_outcome = second_thread.join().ok().flatten();
                vec![first_outcome, second_outcome]
            })
        } else {
            vec![first.run()]
        };

        let had_fault = simulation.state().faults_left != faults_before;
        // The outcome of a process that has crashed is `None`.
        for outcome in outcomes.into_iter().flatten() {
            match outcome {
                Ok(Ending::AlreadyFinished) if !had_fault => return Ok(overlaps),
                Err(error) if !had_fault || is_always_a_bug(&error) => return Err(error),
                _ => {}
            }
        }
    }
}

/// Returns whether an error is a panic or a hang, which no injected fault excuses.
fn is_always_a_bug(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Panicked | ErrorKind::Refused("never_ends")
    )
}
