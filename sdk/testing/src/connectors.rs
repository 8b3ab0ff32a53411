//! Puts a source or a sink through failures around its checkpoints, with real clocks, files and servers.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Disk, Encoded, Snapshot};
use panewise_sdk::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
use panewise_sdk::source::{FromIter, Rereading, Source};
use panewise_sdk::{Element, Error, PCollection, Pipeline, Result};

use panewise_runner::job;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_runner::sync::lock;

/// The input is spread over this long, so that checkpoints fall within it.
const SPREAD: Duration = Duration::from_secs(2);
/// How long a run may take.
const PATIENCE: Duration = Duration::from_secs(60);
const PLANNED: &str = "the test kit has crashed the job";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Crash {
    BeforeCheckpoint,
    BeforeCommit,
    AfterCommit,
    /// Of the last checkpoint, which is the only commit of some sinks.
    BeforeLastCommit,
    AfterLastCommit,
}

const CRASHES: [Crash; 3] = [
    Crash::AfterCommit,
    Crash::BeforeCheckpoint,
    Crash::BeforeCommit,
];
const RUNNERS: [&str; 3] = ["streaming", "microbatch", "direct"];

/// Reads a source through up to eight crashes, for as long as its input lasts, on each runner and with different parallelism, and compares what is committed with
/// `expected`, in any order and by its `Debug` text. `source` is called for each run. Some hundred elements suit it.
///
/// A source that is [sent its input again](Rereading::Redelivery) may repeat elements, and one that can [never](Rereading::Never)
/// go back is run once. One that does not end is stopped when it has given all. It panics on any other difference.
///
/// ```
/// # use panewise::prelude::*;
/// panewise::testing::check_source(|| FromIter::repeatable(0..200), 0..200);
/// ```
#[track_caller]
pub fn check_source<S: Source<Item: Debug>>(
    source: impl Fn() -> S,
    expected: impl IntoIterator<Item: Debug>,
) {
    let (expected, info, table) = (
        metrics(expected.into_iter().map(|item| format!("{item:?}"))),
        source().info(),
        Table::default(),
    );
    let found = || metrics(lock(&table.0).values().flatten().cloned());
    let has_all = || {
        let found = found();
        !info.finite
            && expected
                .iter()
                .all(|(item, count)| found.get(item) >= Some(count))
    };
    let input = |pipeline: &Pipeline| pipeline.read(source()).map(|item| format!("{item:?}"));
    run_all(
        input,
        || table.clone(),
        expected.values().sum(),
        info.rereading != Rereading::Never,
        has_all,
    );
    compare(&found(), &expected, info.rereading == Rereading::Redelivery);
}

/// Writes `items` through up to eight crashes, on each runner and with different parallelism, and compares them with what `read_back` then
/// finds, in any order and by its `Debug` text. `sink` is called for each run. Some hundred elements suit it.
///
/// A sink whose output is [immediate](Delivery::Immediate) may repeat elements. It panics on any other difference.
///
/// ```
/// # use panewise::prelude::*;
/// # let folder = tempfile::tempdir()?;
/// let path = folder.path().join("numbers.txt");
/// let read_back = || Vec::from_iter(std::fs::read_to_string(&path).unwrap().lines().map(|line| line.parse::<u32>().unwrap()));
/// panewise::testing::check_sink(Vec::from_iter(0..200), || Text::new(&path), read_back);
/// # Ok::<(), BoxError>(())
/// ```
#[track_caller]
pub fn check_sink<T: Element + Clone + Debug + Sync, K: Sink<T>, R: IntoIterator<Item: Debug>>(
    items: Vec<T>,
    sink: impl Fn() -> K,
    read_back: impl FnOnce() -> R,
) {
    run_all(
        |pipeline| pipeline.read(FromIter::repeatable(items.clone())),
        &sink,
        items.len(),
        true,
        || false,
    );
    let found = metrics(read_back().into_iter().map(|item| format!("{item:?}")));
    compare(
        &found,
        &metrics(items.iter().map(|item| format!("{item:?}"))),
        sink().info().delivery == Delivery::Immediate,
    );
}

fn metrics(items: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

#[track_caller]
fn compare(found: &BTreeMap<String, usize>, expected: &BTreeMap<String, usize>, may_repeat: bool) {
    for item in expected.keys().chain(found.keys()) {
        let [found, expected] =
            [found, expected].map(|counts| counts.get(item).copied().unwrap_or(0));
        let is_right = found == expected || (may_repeat && expected > 0 && found > expected);
        assert!(
            is_right,
            "after the crashes, {item} is there {found} times, and should be {expected} times"
        );
    }
}

#[track_caller]
fn run_all<T: Element, K: Sink<T>>(
    input: impl Fn(&Pipeline) -> PCollection<T>,
    sink: impl Fn() -> K,
    count: usize,
    crashes: bool,
    has_all: impl Fn() -> bool,
) {
    let folder = tempfile::tempdir().expect("a folder for the checkpoints");
    let (pause, plans) = (
        SPREAD.div_f64(count.max(1) as f64),
        [
            &CRASHES[..],
            &CRASHES,
            &[Crash::BeforeLastCommit, Crash::AfterLastCommit],
        ]
        .concat(),
    );
    for (run, crash) in plans
        .into_iter()
        .filter(|_| crashes)
        .map(Some)
        .chain([None])
        .enumerate()
    {
        let (pipeline, is_armed) = (Pipeline::new(), Arc::new(AtomicBool::new(false)));
        let (arm, runner) = (Arc::clone(&is_armed), RUNNERS[(run + run / 3) % 3]);
        let slowed = input(&pipeline).map(move |item| {
            arm.store(true, SeqCst);
            std::thread::sleep(if crash.is_some_and(|crash| CRASHES.contains(&crash)) {
                pause
            } else {
                Duration::ZERO
            });
            item
        });
        slowed.write(Crashing {
            sink: sink(),
            crash,
            is_armed,
            sealed: 0.into(),
        });
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(1 + run % 3)
            .with_batch_size(3)
            .with_buffer(1);
        let options = options
            .with_checkpoint_dir(&folder)
            .with_checkpoint_interval(Duration::from_millis(20));
        let (began, mut full_at) = (Instant::now(), None);
        let ending = PlannedJob::new(&pipeline, &options).and_then(|planned| {
            let job = job::start(planned, false, |_| Ok(None))?;
            while !job.status().has_ended() {
                // Anything beyond what is expected has two more checkpoints in which to show.
                let count = job.report().checkpoints.count;
                if began.elapsed() > PATIENCE
                    || (has_all() && *full_at.get_or_insert(count) + 2 <= count)
                {
                    job.stop();
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            job.wait()
        });
        match ending {
            Err(error) if !error.to_string().contains(PLANNED) => {
                panic!(
                    "run {} of the job, on {runner}, has failed: {error}",
                    run + 1
                )
            }
            Err(_) => {}
            Ok(_) => return,
        }
    }
}

/// A sink that fails at a checkpoint soon after its first element.
struct Crashing<K> {
    sink: K,
    crash: Option<Crash>,
    is_armed: Arc<AtomicBool>,
    /// The checkpoints since an element came. The first may have begun before that.
    sealed: AtomicUsize,
}

impl<K> Crashing<K> {
    fn reach(&self, point: Crash) -> Result<()> {
        if self.crash == Some(point) && (self.sealed.load(SeqCst) > 1 || !CRASHES.contains(&point))
        {
            Err(Error::failed(PLANNED))
        } else {
            Ok(())
        }
    }
}

impl<K: Publish> Publish for Crashing<K> {
    fn published(&self, disk: &dyn Disk) -> Result<u64> {
        self.sink.published(disk)
    }

    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.check(epoch)
    }

    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.prepare(epoch)
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sealed.fetch_add(
            usize::from(self.is_armed.load(SeqCst)) + usize::from(epoch.is_last),
            SeqCst,
        );
        self.sink
            .seal(epoch)
            .and_then(|()| self.reach(Crash::BeforeCheckpoint))
    }

    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        let last = |point| {
            if epoch.is_last {
                self.reach(point)
            } else {
                Ok(())
            }
        };
        self.reach(Crash::BeforeCommit)
            .and(last(Crash::BeforeLastCommit))?;
        self.sink.commit(epoch).and_then(|()| {
            self.reach(Crash::AfterCommit)
                .and(last(Crash::AfterLastCommit))
        })
    }

    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.sink.sweep(epoch)
    }

    fn close(&self) {
        self.sink.close();
    }
}

impl<T, K: Sink<T>> Sink<T> for Crashing<K> {
    fn info(&self) -> SinkInfo {
        self.sink.info()
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        self.sink.writer(attempt)
    }
}

/// The rows of each checkpoint that has been committed.
#[derive(Clone, Default)]
struct Table(Arc<Mutex<BTreeMap<u64, Vec<String>>>>);

struct Rows(Vec<String>);

impl Sink<String> for Table {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<String>>> {
        Ok(Box::new(Rows(Vec::new())))
    }
}

impl Writer<String> for Rows {
    fn write(&mut self, batch: Batch<String>) -> Result<()> {
        self.0.extend(batch.values);
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.commit(&(snapshot.barrier.id, std::mem::take(&mut self.0)))
    }
}

impl Publish for Table {
    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        let receipts = Encoded::decode_all::<(u64, Vec<String>)>(epoch.receipts)?;
        if let Some(&(id, _)) = receipts.first() {
            lock(&self.0).insert(
                id,
                receipts.into_iter().flat_map(|(_, rows)| rows).collect(),
            );
        }
        Ok(())
    }
}
