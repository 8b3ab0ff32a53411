//! The workload `large-state`, which measures checkpoints. It builds a large keyed state, changes a
//! hundredth of the keys before each of many incremental checkpoints, and restores the state.
//!
//! An incremental checkpoint writes only the changed keys. The *log* is the chain of such
//! checkpoints that a restore reads. A *round* is one set of changes and the checkpoint after it. A
//! *pause* is the time for which taking a snapshot keeps a worker thread from processing its input.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;

use panewise::futures::FutureExt;
use panewise::prelude::*;
use panewise::runner::{CheckpointReport, Inspector, Job, Report};
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise::{Error, Result};
use panewise_bench::mix;

/// The value of one key: twelve numbers, which take about 130 bytes in a checkpoint.
type Row = [u64; 12];
/// The number of incremental checkpoints, which is enough for their log to be compacted twice.
const ROUNDS: u64 = 250;
/// The time between two checks for more input, or for progress of the job.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A source that gives a row for every key once, and then rows for random keys. It is also its own
/// reader, and the position that checkpoints store (its `Split` and `rest`) is the index of the
/// next row. `mix` is a hash, which serves as a repeatable random number.
#[derive(Clone)]
struct Updates {
    keys: u64,
    /// The number of rows after which the source waits. The benchmark raises this limit.
    row_limit: Arc<AtomicU64>,
    /// The index of the next row.
    next: u64,
}

impl Source for Updates {
    type Item = (u64, Row);
    type Split = u64;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::None)
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<u64>> {
        Ok(vec![0])
    }

    fn open(&self, next: u64) -> Result<Box<dyn Reader<(u64, Row), u64>>> {
        Ok(Box::new(Self {
            next,
            ..self.clone()
        }))
    }
}

impl Reader<(u64, Row), u64> for Updates {
    fn read(&mut self, chunk: &mut Chunk<'_, (u64, Row)>) -> Result<Read> {
        // `chunk` is the output buffer of this call, and `room` is how many more rows it takes.
        let chunk_end = self.next + chunk.room() as u64;
        let end = self.row_limit.load(SeqCst).clamp(self.next, chunk_end);
        let rows = self.next..end;
        chunk.extend(rows.clone().map(|index| {
            let key = if index < self.keys {
                index
            } else {
                mix(index) % self.keys
            };
            (
                key,
                std::array::from_fn(|field| mix(index ^ mix(field as u64))),
            )
        }));
        self.next = rows.end;
        Ok(if rows.is_empty() {
            Read::PendingUntil(chunk.now() + POLL_INTERVAL)
        } else {
            Read::More
        })
    }

    fn rest(&self) -> u64 {
        self.next
    }
}

/// Starts a job that keeps one row for each key in state, and never emits anything.
fn start(updates: &Updates, options: &RunOptions) -> Result<Job> {
    let pipeline = Pipeline::new();
    pipeline
        .read(updates.clone())
        .window_into(Window::global().trigger(Never))
        .max_per_key()
        .discard();
    pipeline.spawn(options)
}

/// Waits until the job's report satisfies `is_done`, and returns the statistics of its checkpoints.
/// Fails if the job ends first.
fn wait_until(job: &mut Job, is_done: impl Fn(&Report) -> bool) -> Result<CheckpointReport> {
    while !is_done(&job.report()) {
        if let Some(ended) = (&mut *job).now_or_never() {
            ended?;
            return Err(Error::failed("the job has ended"));
        }
        sleep(POLL_INTERVAL);
    }
    Ok(job.report().checkpoints)
}

/// Lets the job read until it has read `rows` rows, and returns after the next checkpoint.
fn feed(job: &mut Job, updates: &Updates, rows: u64) -> Result<CheckpointReport> {
    updates.row_limit.store(rows, SeqCst);
    let before = wait_until(job, |report| report.read >= rows)?;
    wait_until(job, |report| report.checkpoints.count > before.count)
}

/// Returns the size of the state in the latest checkpoint, in bytes.
fn latest_checkpoint_bytes(checkpoint_dir: &str) -> Result<u64> {
    let checkpoints = Inspector::open(checkpoint_dir)?.checkpoints()?;
    match checkpoints.last() {
        Some(latest) => Ok(latest.steps.iter().map(|step| step.bytes).sum()),
        None => Ok(0),
    }
}

/// Runs the job three times on the same checkpoints, and returns the figures to print.
fn measure(keys: u64, options: &RunOptions) -> Result<String> {
    let Some(checkpoint_dir) = options.checkpoints.checkpoint_dir.as_deref() else {
        return Err(Error::failed("give --checkpoint-dir"));
    };
    let updates = Updates {
        keys,
        row_limit: Arc::default(),
        next: 0,
    };

    // The first run writes all keys in one checkpoint, whose size is then the size of the state.
    let mut job = start(
        &updates,
        &options.clone().with_checkpoint_interval(hours(1)),
    )?;
    updates.row_limit.store(keys, SeqCst);
    wait_until(&mut job, |report| report.read >= keys)?;
    job.stop();
    let full = job.wait()?.checkpoints;

    // The second run restores that checkpoint, and changes 1% of the keys in each round.
    let mut job = start(&updates, options)?;
    let first = feed(&mut job, &updates, keys)?;
    let mut last = first.clone();
    let mut largest = 0;
    for round in 1..=ROUNDS {
        let next = feed(&mut job, &updates, keys + round * (keys / 100))?;
        let bytes_written = next.total_bytes - last.total_bytes;
        largest = largest.max(bytes_written);
        last = next;
    }
    drop(job);
    let log = latest_checkpoint_bytes(checkpoint_dir)?;

    // The third run only restores the log of changes.
    let restored = feed(&mut start(&updates, options)?, &updates, 0)?;

    Ok(format!(
        "state: {} bytes, written with a pause of {:.2?} and restored in {:.2?}\n\
         with 1% changed: at most {largest} bytes ({:.2}%) over {ROUNDS} rounds, longest pause {:.2?}\n\
         log at the end: {log} bytes, restored in {:.2?}",
        full.latest_bytes,
        full.longest_pause,
        first.restore_time,
        100.0 * largest as f64 / full.latest_bytes as f64,
        last.longest_pause,
        restored.restore_time
    ))
}

/// Runs the workload with a state of `keys` keys, and prints its figures.
pub(crate) fn run(keys: u64, options: &RunOptions) -> ExitCode {
    match measure(keys, options) {
        Ok(figures) => {
            println!("{figures}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
