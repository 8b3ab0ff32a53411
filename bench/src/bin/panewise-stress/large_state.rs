//! Builds a large state, changes a hundredth of it for each of some checkpoints, and restores it.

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

/// Each key holds twelve numbers, which take about 130 bytes in a checkpoint.
type Row = [u64; 12];
/// Enough for the log to be compacted twice over.
const ROUNDS: u64 = 250;
const GLANCE: Duration = Duration::from_millis(5);

/// Every key once, and then keys at random, up to a number of rows that can be raised.
#[derive(Clone)]
struct Updates {
    keys: u64,
    allowed: Arc<AtomicU64>,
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
        let rows = self.next
            ..self
                .allowed
                .load(SeqCst)
                .clamp(self.next, self.next + chunk.room() as u64);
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
            Read::PendingUntil(chunk.now() + GLANCE)
        } else {
            Read::More
        })
    }

    fn rest(&self) -> u64 {
        self.next
    }
}

fn start(updates: &Updates, options: &RunOptions) -> Result<Job> {
    let pipeline = Pipeline::new();
    pipeline
        .read(updates.clone())
        .window_into(Window::global().trigger(Never))
        .max_per_key()
        .discard();
    pipeline.spawn(options)
}

fn wait_until(job: &mut Job, is_done: impl Fn(&Report) -> bool) -> Result<CheckpointReport> {
    while !is_done(&job.report()) {
        if let Some(ended) = (&mut *job).now_or_never() {
            return ended.and(Err(Error::failed("the job has ended")));
        }
        sleep(GLANCE);
    }
    Ok(job.report().checkpoints)
}

/// Lets the job read up to `rows`, and returns after the next checkpoint.
fn feed(job: &mut Job, updates: &Updates, rows: u64) -> Result<CheckpointReport> {
    updates.allowed.store(rows, SeqCst);
    let before = wait_until(job, |report| report.read >= rows)?;
    wait_until(job, |report| report.checkpoints.count > before.count)
}

fn measure(keys: u64, options: &RunOptions) -> Result<String> {
    let place = options
        .checkpoints
        .checkpoint_dir
        .as_deref()
        .ok_or_else(|| Error::failed("give --checkpoint-dir"))?;
    let stored = || {
        Ok::<u64, Error>(
            Inspector::open(place)?
                .checkpoints()?
                .pop()
                .iter()
                .flat_map(|latest| &latest.steps)
                .map(|step| step.bytes)
                .sum(),
        )
    };
    let updates = Updates {
        keys,
        allowed: Arc::default(),
        next: 0,
    };
    // In one checkpoint, so that its size is that of the state.
    let mut job = start(
        &updates,
        &options.clone().with_checkpoint_interval(hours(1)),
    )?;
    updates.allowed.store(keys, SeqCst);
    wait_until(&mut job, |report| report.read >= keys)?;
    job.stop();
    let whole = job.wait()?.checkpoints;

    let (mut job, mut largest) = (start(&updates, options)?, 0);
    let first = feed(&mut job, &updates, keys)?;
    let mut last = first.clone();
    for round in 1..=ROUNDS {
        let next = feed(&mut job, &updates, keys + round * (keys / 100))?;
        largest =
            largest.max(next.total_bytes - std::mem::replace(&mut last, next.clone()).total_bytes);
    }
    drop(job);
    let (log, restored) = (
        stored()?,
        feed(&mut start(&updates, options)?, &updates, 0)?,
    );
    Ok(format!(
        "state: {} bytes, written with a pause of {:.2?} and restored in {:.2?}\n\
         with 1% changed: at most {largest} bytes ({:.2}%) over {ROUNDS} rounds, longest pause {:.2?}\n\
         log at the end: {log} bytes, restored in {:.2?}",
        whole.latest_bytes,
        whole.longest_pause,
        first.restore_time,
        100.0 * largest as f64 / whole.latest_bytes as f64,
        last.longest_pause,
        restored.restore_time
    ))
}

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
