//! Checks that a source or a sink survives crashes around its checkpoints.
//!
//! The checks use the wall clock, real files and real servers. A check runs one job several times,
//! and each run resumes from the latest checkpoint of the previous run. The job's sink is wrapped
//! in a [`CrashingSink`], which makes the run fail at a chosen point of the checkpoint protocol.
//!
//! In that protocol, each writer *stages* its output, which yields *committables* (`receipts`) that
//! describe the staged output. The sink *seals* the output (makes it durable), the checkpoint is
//! stored, and the sink *commits* the output (makes it visible). An `Epoch` holds the committables
//! of one checkpoint. The *local runners* are those that use one process. A *finite* source is any
//! source that ends, whether it is processed in batch mode (bounded) or as a stream.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Disk, Encoded, Snapshot};
use panewise_sdk::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
use panewise_sdk::source::{FromIter, Rereading, Source};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, PCollection, Pipeline, Result};

use panewise_runner::job;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_runner::sync::lock;

/// The time over which the input is spread, so that checkpoints happen in the middle of the input.
const INPUT_DURATION: Duration = Duration::from_secs(2);
/// The time after which a run is stopped.
const RUN_TIMEOUT: Duration = Duration::from_secs(60);
/// The message of the error with which a [`CrashingSink`] fails.
const CRASH_MESSAGE: &str = "the test kit has crashed the job";
/// The runners that the runs use in turn.
const RUNNERS: [&str; 3] = ["streaming", "microbatch", "direct"];

/// The point of the checkpoint protocol at which a run crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CrashPoint {
    /// After the sink is sealed, and before the checkpoint is stored.
    BeforeCheckpoint,
    /// After the checkpoint is stored, and before the sink commits.
    BeforeCommit,
    AfterCommit,
    /// Before the commit of the job's last checkpoint, which is the only commit of some sinks.
    BeforeLastCommit,
    AfterLastCommit,
}

impl CrashPoint {
    /// Returns whether the crash happens while the input is still being read.
    fn is_mid_input(self) -> bool {
        !matches!(self, Self::BeforeLastCommit | Self::AfterLastCommit)
    }
}

/// The crash of each run. One more run follows, which does not crash.
const CRASH_SCHEDULE: [CrashPoint; 8] = [
    CrashPoint::AfterCommit,
    CrashPoint::BeforeCheckpoint,
    CrashPoint::BeforeCommit,
    CrashPoint::AfterCommit,
    CrashPoint::BeforeCheckpoint,
    CrashPoint::BeforeCommit,
    CrashPoint::BeforeLastCommit,
    CrashPoint::AfterLastCommit,
];

/// The number of times that each element occurs, by the element's `Debug` text.
type Occurrences = BTreeMap<String, usize>;

/// Reads a source through up to eight crashes, and compares the committed elements with `expected`.
///
/// The runs use each local runner and different parallelisms. Each run crashes, until the input is
/// used up or the eight crashes are over. `source` is called for each run. Elements are compared by
/// their `Debug` text, in any order. A few hundred elements are a good amount.
///
/// A source whose unacknowledged input is [redelivered](Rereading::Redelivery), as by a message
/// broker, may repeat elements. A source that can [never](Rereading::Never) reread its input is run
/// once, without crashes. A source that never ends is stopped when it has emitted all the expected
/// elements.
///
/// ```
/// # use panewise::prelude::*;
/// panewise::testing::check_source(|| FromIter::repeatable(0..200), 0..200);
/// ```
///
/// # Panics
/// If the elements differ, apart from the repeats that are allowed above, or if a run fails for a
/// reason other than a planned crash.
#[track_caller]
pub fn check_source<S: Source<Item: Debug>>(
    source: impl Fn() -> S,
    expected: impl IntoIterator<Item: Debug>,
) {
    let expected = count_debug_texts(expected);
    let info = source().info();
    let sink = MemorySink::default();
    // A finite source ends by itself, so its job is never stopped early.
    let is_complete = || {
        let found = sink.committed_rows();
        !info.finite
            && expected
                .iter()
                .all(|(element, count)| found.get(element) >= Some(count))
    };
    let input = |pipeline: &Pipeline| pipeline.read(source()).map(|item| format!("{item:?}"));
    let crashes: &[CrashPoint] = if info.rereading == Rereading::Never {
        &[]
    } else {
        &CRASH_SCHEDULE
    };
    run_with_crashes(
        input,
        || sink.clone(),
        expected.values().sum(),
        crashes,
        is_complete,
    );

    let may_repeat = info.rereading == Rereading::Redelivery;
    assert_same_elements(&sink.committed_rows(), &expected, may_repeat);
}

/// Writes `items` to a sink through up to eight crashes, and compares them with the elements that
/// `read_back` then returns.
///
/// The runs use each local runner and different parallelisms. `sink` is called for each run.
/// Elements are compared by their `Debug` text, in any order. A few hundred elements are a good
/// amount. A sink whose delivery is [immediate](Delivery::Immediate), so that its output is visible
/// without a commit, may repeat elements.
///
/// ```
/// # use panewise::prelude::*;
/// # let folder = tempfile::tempdir()?;
/// let path = folder.path().join("numbers.txt");
/// let read_back = || -> Vec<u32> {
///     let text = std::fs::read_to_string(&path).unwrap();
///     text.lines().map(|line| line.parse().unwrap()).collect()
/// };
/// let numbers: Vec<u32> = (0..200).collect();
/// panewise::testing::check_sink(numbers, || Text::new(&path), read_back);
/// # Ok::<(), BoxError>(())
/// ```
///
/// # Panics
/// If the elements differ, apart from the repeats that are allowed above, or if a run fails for a
/// reason other than a planned crash.
#[track_caller]
pub fn check_sink<T: Element + Clone + Debug + Sync, K: Sink<T>, R: IntoIterator<Item: Debug>>(
    items: Vec<T>,
    sink: impl Fn() -> K,
    read_back: impl FnOnce() -> R,
) {
    let input = |pipeline: &Pipeline| pipeline.read(FromIter::repeatable(items.clone()));
    // The input is finite, so the job never has to be stopped early.
    run_with_crashes(input, &sink, items.len(), &CRASH_SCHEDULE, || false);

    let found = count_debug_texts(read_back());
    let expected = count_debug_texts(&items);
    let may_repeat = sink().info().delivery == Delivery::Immediate;
    assert_same_elements(&found, &expected, may_repeat);
}

fn count_debug_texts(elements: impl IntoIterator<Item: Debug>) -> Occurrences {
    count_texts(elements.into_iter().map(|element| format!("{element:?}")))
}

fn count_texts(texts: impl Iterator<Item = String>) -> Occurrences {
    let mut occurrences = Occurrences::new();
    for text in texts {
        *occurrences.entry(text).or_default() += 1;
    }
    occurrences
}

/// Asserts that each element occurs as often as expected. With `may_repeat`, an expected element
/// may also occur more often.
#[track_caller]
fn assert_same_elements(found: &Occurrences, expected: &Occurrences, may_repeat: bool) {
    for element in expected.keys().chain(found.keys()) {
        let found = found.get(element).copied().unwrap_or(0);
        let expected = expected.get(element).copied().unwrap_or(0);
        let is_allowed_repeat = may_repeat && expected > 0 && found > expected;
        assert!(
            found == expected || is_allowed_repeat,
            "after the crashes, {element} is there {found} times, and should be {expected} times"
        );
    }
}

/// Runs a job that writes `input` to `sink`, once for each of `crashes` and then once without a
/// crash. Returns as soon as a run succeeds. `is_complete` says whether a job whose source never
/// ends has committed all its expected output, and can be stopped.
#[track_caller]
fn run_with_crashes<T: Element, K: Sink<T>>(
    input: impl Fn(&Pipeline) -> PCollection<T>,
    sink: impl Fn() -> K,
    element_count: usize,
    crashes: &[CrashPoint],
    is_complete: impl Fn() -> bool,
) {
    let checkpoint_dir = tempfile::tempdir().expect("a folder for the checkpoints");
    let delay_per_element = INPUT_DURATION.div_f64(element_count.max(1) as f64);
    for run in 0..=crashes.len() {
        let crash_point = crashes.get(run).copied();
        let pipeline = Pipeline::new();
        let has_seen_element = Arc::new(AtomicBool::new(false));
        let slowed_input = input(&pipeline).map({
            let has_seen_element = Arc::clone(&has_seen_element);
            move |element| {
                has_seen_element.store(true, SeqCst);
                if crash_point.is_some_and(CrashPoint::is_mid_input) {
                    std::thread::sleep(delay_per_element);
                }
                element
            }
        });
        slowed_input.write(CrashingSink {
            sink: sink(),
            crash_point,
            has_seen_element,
            seal_count: AtomicUsize::new(0),
        });

        // The order of runners shifts every three runs, so a crash point recurs on another runner.
        let runner = RUNNERS[(run + run / 3) % 3];
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(1 + run % 3)
            .with_batch_size(3)
            .with_buffer(1)
            .with_checkpoint_dir(&checkpoint_dir)
            .with_checkpoint_interval(Duration::from_millis(20));
        match run_once(&pipeline, &options, &is_complete) {
            Ok(()) => return,
            Err(error) if error.to_string().contains(CRASH_MESSAGE) => {}
            Err(error) => panic!(
                "run {} of the job, on {runner}, has failed: {error}",
                run + 1
            ),
        }
    }
}

/// Runs a job until it ends, times out, or has had all its expected output (`is_complete`) for two
/// checkpoints. Those two checkpoints give unexpected elements a chance to appear.
fn run_once(
    pipeline: &Pipeline,
    options: &RunOptions,
    is_complete: &dyn Fn() -> bool,
) -> Result<()> {
    let started_at = Instant::now();
    let planned = PlannedJob::new(pipeline, options)?;
    // The job does not handle the process's signals (`false`), and nothing monitors it (`None`).
    let job = job::start(planned, false, |_| Ok(None))?;
    let mut checkpoints_when_complete = None;
    while !job.status().has_ended() {
        let checkpoints = job.report().checkpoints.count;
        let mut should_stop = started_at.elapsed() > RUN_TIMEOUT;
        if !should_stop && is_complete() {
            let complete_since = *checkpoints_when_complete.get_or_insert(checkpoints);
            should_stop = checkpoints >= complete_since + 2;
        }
        if should_stop {
            job.stop();
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    job.wait()?;
    Ok(())
}

/// A wrapper that makes a sink fail at its crash point. A crash in the middle of the input happens
/// at a checkpoint soon after the run's first element.
struct CrashingSink<K> {
    sink: K,
    crash_point: Option<CrashPoint>,
    /// Whether the run has read an element.
    has_seen_element: Arc<AtomicBool>,
    /// The number of checkpoints that were sealed after the run's first element. The job's last
    /// checkpoint adds one more, so that a short run can still crash there.
    seal_count: AtomicUsize,
}

impl<K> CrashingSink<K> {
    /// Fails if the run is due to crash at `point`.
    fn crash_if_at(&self, point: CrashPoint) -> Result<()> {
        // The first checkpoint that is counted may have begun before the first element.
        let is_too_early = point.is_mid_input() && self.seal_count.load(SeqCst) <= 1;
        if self.crash_point == Some(point) && !is_too_early {
            return Err(Error::failed(CRASH_MESSAGE));
        }
        Ok(())
    }
}

impl<K: Publish> Publish for CrashingSink<K> {
    fn published(&self, disk: &dyn Disk) -> Result<u64> {
        self.sink.published(disk)
    }

    fn latest_staging_attempt(&self, disk: &dyn Disk) -> Result<u64> {
        self.sink.latest_staging_attempt(disk)
    }

    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.check(epoch)
    }

    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.prepare(epoch)
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        if self.has_seen_element.load(SeqCst) {
            self.seal_count.fetch_add(1, SeqCst);
        }
        if epoch.is_last {
            self.seal_count.fetch_add(1, SeqCst);
        }
        self.sink.seal(epoch)?;
        self.crash_if_at(CrashPoint::BeforeCheckpoint)
    }

    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.crash_if_at(CrashPoint::BeforeCommit)?;
        if epoch.is_last {
            self.crash_if_at(CrashPoint::BeforeLastCommit)?;
        }
        self.sink.commit(epoch)?;
        self.crash_if_at(CrashPoint::AfterCommit)?;
        if epoch.is_last {
            self.crash_if_at(CrashPoint::AfterLastCommit)?;
        }
        Ok(())
    }

    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.sweep(epoch)
    }

    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        self.sink.detach(epoch)
    }

    fn vanished(&self, epoch: &Epoch<'_>, taken_at: Timestamp) -> Option<String> {
        self.sink.vanished(epoch, taken_at)
    }

    fn append(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.append(epoch)
    }

    fn receive(&self, bytes: Vec<u8>) -> Result<()> {
        self.sink.receive(bytes)
    }

    fn close(&self) {
        self.sink.close();
    }
}

impl<T, K: Sink<T>> Sink<T> for CrashingSink<K> {
    fn info(&self) -> SinkInfo {
        self.sink.info()
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        self.sink.writer(attempt)
    }
}

/// An exactly-once sink that keeps its rows in memory. Clones share the rows.
#[derive(Clone, Default)]
struct MemorySink {
    /// The rows of each committed checkpoint. A repeated commit replaces the checkpoint's rows.
    rows_by_checkpoint: Arc<Mutex<BTreeMap<u64, Vec<String>>>>,
}

/// The writer of a [`MemorySink`]. Its committable is a pair of a checkpoint's ID and its rows.
#[derive(Default)]
struct MemoryWriter {
    /// The rows that were written since the last checkpoint.
    rows: Vec<String>,
}

impl MemorySink {
    fn committed_rows(&self) -> Occurrences {
        count_texts(lock(&self.rows_by_checkpoint).values().flatten().cloned())
    }
}

impl Sink<String> for MemorySink {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<String>>> {
        Ok(Box::new(MemoryWriter::default()))
    }
}

impl Writer<String> for MemoryWriter {
    fn write(&mut self, batch: Batch<String>) -> Result<()> {
        self.rows.extend(batch.values);
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        // `commit` adds a committable to the checkpoint. Nothing is published yet.
        snapshot.commit(&(snapshot.barrier.id, std::mem::take(&mut self.rows)))
    }
}

impl Publish for MemorySink {
    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        let committables = Encoded::decode_all::<(u64, Vec<String>)>(epoch.receipts)?;
        if let Some(&(checkpoint_id, _)) = committables.first() {
            let rows = committables
                .into_iter()
                .flat_map(|(_, rows)| rows)
                .collect();
            lock(&self.rows_by_checkpoint).insert(checkpoint_id, rows);
        }
        Ok(())
    }
}
