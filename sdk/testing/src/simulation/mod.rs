//! Deterministic simulation: the real stages, coordinator and sinks, under a seeded scheduler and a disk that
//! is slow, fails, and loses what was not synced.

mod cluster;
mod files;
mod process;
mod space;
pub(super) mod stepwise;

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use panewise_sdk::{Error, ErrorKind, Pipeline, Result};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::trial::options;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_runner::status::Ending;
use process::{Process, World};

/// Where the checkpoints are on the simulated disk.
const CHECKPOINTS: &str = "simulated checkpoints";
const RUNNERS: [&str; 3] = ["direct", "microbatch", "streaming"];

/// What a simulated job has left behind.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Simulated {
    /// Every file that a reader could see at any moment, with its content.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// How often a process crashed, or the power was cut.
    pub crashes: u32,
    /// How often anything went wrong, those included.
    pub faults: u32,
    /// How often two copies of the job ran at once.
    pub rivalries: u32,
    /// A hash of everything that was done to the disk. It is the same whenever the seed is.
    pub trace: u64,
}

/// Runs a job to its end through crashes, power cuts, failing writes and syncs, stops, savepoints, readers that take its
/// files, and second copies of itself. Each process builds the pipeline afresh, and has another runner, parallelism, batch size
/// and memory limit.
///
/// Nothing touches the real disk: [part files](https://docs.rs/panewise/latest/panewise/io/struct.Parts.html), and
/// any sink that writes through [`Attempt::disk`](panewise_sdk::checkpoint::Attempt::disk), end up in the result.
/// The sources must be finite. A seed replays exactly, as long as they use no threads or clocks of their own.
///
/// It fails if the job cannot finish once the faults have ceased, if a visible file ever changes, if one that
/// was committed exactly once is gone at the end, or if a hidden one is left.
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
///     assert_eq!(Vec::from_iter(simulated.files.into_values()), [b"5050\n"]);
/// }
/// # Ok::<(), BoxError>(())
/// ```
pub fn simulate(seed: u64, build: impl Fn(&Pipeline)) -> Result<Simulated> {
    simulate_with(seed, &build, run_to_end)
}

/// Does the same as [`simulate`], with the job on a simulated cluster.
///
/// Each worker and the leader build the pipeline for themselves. Besides the faults of the disk, the cluster
/// aborts checkpoints, takes savepoints, loses, delays and repeats its notices that a checkpoint is stored,
/// and replaces the leader while the old one may still commit.
pub fn simulate_cluster(seed: u64, build: impl Fn(&Pipeline)) -> Result<Simulated> {
    simulate_with(seed, &build, cluster::run_to_end)
}

/// Adds the job's steps to a pipeline.
type BuildJob<'a> = &'a dyn Fn(&Pipeline);

/// Runs the job with `run_to_end`, which returns how often two copies ran at once, and checks the files.
fn simulate_with(
    seed: u64,
    build: BuildJob<'_>,
    run_to_end: fn(&Arc<World>, BuildJob<'_>) -> Result<u32>,
) -> Result<Simulated> {
    let world = World::new(SmallRng::seed_from_u64(seed));
    let mut state = world.state();
    let most_faults = state.random.random_range(1..=12);
    state.faults_left = most_faults;
    state.has_reader = state.random.random_ratio(1, 3);
    state.fault_rate = 0.1_f64.powf(state.random.random_range(1.0..3.0));
    drop(state);
    let rivalries = run_to_end(&world, build)
        .map_err(|error| error.context(format_args!("with the seed {seed}")))?;

    // A power cut may take back output that was committed early, since no checkpoint has its receipt.
    let pipeline = Pipeline::new();
    build(&pipeline);
    let plan = PlannedJob::new(
        &pipeline,
        &RunOptions::default().with_checkpoint_dir(CHECKPOINTS),
    )?
    .plan;
    let is_strict = !plan.promises().iter().any(|promise| promise.commits_early);

    let mut state = world.state();
    let faulty = |fault: &str, file: &PathBuf| {
        Err(Error::failed(format_args!(
            "with the seed {seed}: {} {fault}",
            file.display()
        )))
    };
    if let Some(hidden) = state
        .files
        .paths()
        .find(|path| !path.starts_with(CHECKPOINTS) && !state.files.seen.contains_key(*path))
    {
        return faulty("was left behind", hidden);
    }
    state.cut_power();
    if let Some(repeated) = state.files.repeated.as_ref().filter(|_| is_strict) {
        return faulty("appeared again after a reader had taken it", repeated);
    } else if let Some(torn) = &state.files.torn {
        return faulty("changed after a reader could see it", torn);
    } else if let Some(lost) = state.files.seen.keys().find(|file| {
        is_strict && state.files.read(file).is_err() && !state.files.taken.contains(*file)
    }) {
        return faulty("was visible, and has been lost", lost);
    }
    Ok(Simulated {
        files: state.files.seen.clone(),
        crashes: state.crashes,
        faults: most_faults - state.faults_left,
        rivalries,
        trace: state.trace.finish(),
    })
}

fn new_process(world: &Arc<World>, build: &dyn Fn(&Pipeline)) -> Result<Process> {
    let (pipeline, mut state) = (Pipeline::new(), world.state());
    let random = &mut state.random;
    let mut pick = |choices: &[usize]| choices.choose(random).copied().unwrap_or(1);
    let mut options = options(
        RUNNERS[pick(&[0, 1, 2])],
        pick(&[1, 2, 3, 5]),
        pick(&[1, 1, 2, 7]),
    )
    .with_buffer(pick(&[1, 1, 4]))
    .with_batch_interval(Duration::from_millis(3))
    .with_checkpoint_dir(CHECKPOINTS)
    .with_checkpoint_interval(Duration::from_millis(pick(&[5, 50, 200, 2000]) as u64))
    .with_memory_limit(pick(&[1, 3000, usize::MAX, usize::MAX]) as u64)
    .with_restarts(pick(&[0, 2]) as u32);
    options.checkpoints.restart_delay = Duration::from_millis(5);
    drop(state);
    build(&pipeline);
    let prepared = PlannedJob::new(&pipeline, &options).or_else(|error| match error.kind() {
        ErrorKind::Refused("cannot_restart") => {
            PlannedJob::new(&pipeline, &options.with_restarts(0))
        }
        _ => Err(error),
    });
    prepared.map(|planned| Process::new(world, planned.plan, None))
}

/// Starts processes until one that meets no fault finds the job finished. Returns how often there were two.
fn run_to_end(world: &Arc<World>, build: &dyn Fn(&Pipeline)) -> Result<u32> {
    let mut rivalries = 0;
    loop {
        let (faults_before, has_rival) = {
            let mut state = world.state();
            let (before, has_rival) = (
                state.faults_left,
                state.faults_left > 0 && state.random.random_ratio(1, 4),
            );
            state.faults_left -= u32::from(has_rival);
            (before, has_rival)
        };
        rivalries += u32::from(has_rival);
        let (first, rival) = (
            new_process(world, build)?,
            has_rival.then(|| new_process(world, build)).transpose()?,
        );
        let endings = thread::scope(|scope| {
            let rival = rival.as_ref().map(|rival| scope.spawn(|| rival.run()));
            [
                first.run(),
                rival.and_then(|rival| rival.join().ok().flatten()),
            ]
        });
        let was_calm = world.state().faults_left == faults_before;
        for ending in endings.into_iter().flatten() {
            match ending {
                Ok(Ending::AlreadyFinished) if was_calm => return Ok(rivalries),
                Err(error)
                    if was_calm
                        || matches!(
                            error.kind(),
                            ErrorKind::Panicked | ErrorKind::Refused("never_ends")
                        ) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
    }
}
