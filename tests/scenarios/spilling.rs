//! State that is over the memory limit, on the real disk.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use panewise::Element;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::support::{RUNNERS, message};

type Points = PCollection<(u32, i64)>;

/// A thousand keys over ten minutes, some of it late.
fn points(pipeline: &Pipeline) -> Points {
    let time = |&(_, n): &(u32, i64)| Timestamp::from_millis(n * 100 - n * n % 97 * 400);
    let points = FromIter::new((0..6000).map(|n| ((n * n % 1999) as u32, n))).event_time(time);
    let points = pipeline.read(
        points
            .clock(|&(_, n)| Timestamp::from_millis(n * 100))
            .replay(secs(20)),
    );
    points.window_into(
        Window::inherited()
            .allowed_lateness(secs(10))
            .too_late(TooLate::Drop),
    )
}

#[track_caller]
fn assert_same_under_a_limit<T: Element + Debug>(build: impl Fn(&Pipeline) -> PCollection<T>) {
    let folder = TempDir::new().unwrap();
    let panes = |options: RunOptions| {
        let pipeline = Pipeline::new();
        let panes = build(&pipeline)
            .with_panes()
            .map(|pane| format!("{pane:?}"))
            .collect();
        let notices = pipeline
            .run(&options.clone().with_batch_size(100))
            .unwrap()
            .notices;
        let said = notices
            .iter()
            .filter(|notice| notice.contains("outgrown --memory-limit"));
        assert_eq!(said.count(), usize::from(options.memory_limit.is_some()));
        panes.take_sorted()
    };
    let expected = panes(RunOptions::default().with_spill_dir(folder.path().join("unused")));
    assert!(expected.len() > 100 && !folder.path().join("unused").exists());
    for (workers, runner) in (1..).zip(RUNNERS) {
        let spill = folder.path().join(runner);
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(workers)
            .with_memory_limit(20_000);
        assert!(
            panes(options.with_spill_dir(&spill)) == expected,
            "{runner}"
        );
        assert_eq!(spill.read_dir().expect("nothing was spilled").count(), 0);
    }
}

#[test]
fn groups_keep_their_values_and_those_their_order() {
    assert_same_under_a_limit(|pipeline| {
        points(pipeline)
            .window_into(Window::fixed(mins(5)).accumulating())
            .group_by_key()
            .map_values(Group::into_vec)
    });
}

#[test]
fn slices_and_sessions_with_early_panes_are_the_same() {
    assert_same_under_a_limit(|pipeline| {
        points(pipeline)
            .window_into(Window::sliding(mins(4), mins(2)).discarding())
            .sum_per_key()
    });
    let eager = AtWatermark.early(AtPeriod(secs(45))).late(AtCount(1));
    assert_same_under_a_limit(|pipeline| {
        points(pipeline)
            .window_into(
                Window::sessions(mins(2))
                    .trigger(eager.clone())
                    .retracting(),
            )
            .sum_per_key()
    });
}

#[test]
fn state_and_timers_are_the_same() {
    assert_same_under_a_limit(|pipeline| {
        let sums = points(pipeline).stateful(|sum: &mut i64, points, cx| {
            *sum += points;
            cx.set_clock_timer("clock", cx.clock() + secs(70))?;
            cx.set_timer("event", cx.time() + secs(50))
        });
        let sums = sums.time_to_live(mins(3)).on_timer(|sum, _, cx| {
            cx.emit((*cx.key(), *sum));
            Ok(())
        });
        sums.outputs()
    });
}

static ALIVE: AtomicI64 = AtomicI64::new(0);

/// A row that counts how many there are in memory.
#[derive(Serialize, Deserialize)]
#[serde(from = "(String,)")]
struct Row(String, #[serde(skip)] ());

impl From<(String,)> for Row {
    fn from((text,): (String,)) -> Self {
        ALIVE.fetch_add(1, SeqCst);
        Self(text, ())
    }
}

impl Clone for Row {
    fn clone(&self) -> Self {
        (self.0.clone(),).into()
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, SeqCst);
    }
}

#[test]
fn one_group_can_be_far_larger_than_the_limit() {
    for runner in ["microbatch", "streaming"] {
        let (pipeline, most) = (Pipeline::new(), Arc::new(AtomicI64::new(0)));
        let (before, after) = (Arc::clone(&most), Arc::clone(&most));
        let rows = pipeline.create(0..20_000_u64).map(move |n| {
            before.fetch_max(ALIVE.load(SeqCst), SeqCst);
            ((), Row::from((format!("{n:<4000}"),)))
        });
        let sums = rows.group_by_key().map(move |((), rows)| {
            let count = rows.len();
            let rows = rows
                .into_iter()
                .inspect(|_| _ = after.fetch_max(ALIVE.load(SeqCst), SeqCst));
            (
                count,
                rows.map(|row| row.0[..5].trim().parse::<u64>().unwrap())
                    .sum::<u64>(),
            )
        });
        let (sums, options) = (
            sums.collect(),
            RunOptions::default()
                .with_runner(runner)
                .with_parallelism(1),
        );
        pipeline
            .run(
                &options
                    .with_batch_size(50)
                    .with_buffer(1)
                    .with_memory_limit(1 << 20),
            )
            .unwrap();
        assert_eq!(sums.take(), [(20_000, 199_990_000)]);
        assert!(most.load(SeqCst) < 6000, "{most:?} rows were in memory");
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for runner in RUNNERS {
        let pipeline = Pipeline::new();
        pipeline.create(0..5000).count_per_element().discard();
        let options = RunOptions::default()
            .with_runner(runner)
            .with_memory_limit(1000);
        let text = message(
            &pipeline
                .run(&options.with_spill_dir(file.path().join("inside")))
                .unwrap_err(),
        );
        let cause = format!(
            "(HERE): its state is over the memory limit, and cannot be spilled in {}",
            file.path().display()
        );
        assert!(
            text.contains(&cause) && text.contains("--spill-dir"),
            "{text}"
        );
    }
    let pipeline = Pipeline::new();
    pipeline.create([1]).discard();
    assert!(
        message(
            &pipeline
                .run(&RunOptions::default().with_spill_dir(file.path()))
                .unwrap_err()
        )
        .contains("is a file")
    );
}

#[test]
fn heavy_eviction_brings_checkpoints_forward() {
    let (pipeline, folder) = (Pipeline::new(), TempDir::new().unwrap());
    let rows = pipeline
        .create(0..4000_u32)
        .map(|n| (n, "x".repeat(64 << 10)));
    let keep = |kept: &mut String, row, cx: &mut StateContext<_, _>| {
        *kept = row;
        cx.emit(kept.len());
        Ok(())
    };
    let bytes = rows.stateful(keep).outputs().sum_globally().collect();
    let options = RunOptions::default()
        .with_checkpoint_dir(&folder)
        .with_checkpoint_interval(hours(1));
    let options = options
        .with_parallelism(1)
        .with_batch_size(16)
        .with_buffer(1)
        .with_memory_limit(4 << 20);
    let checkpoints = pipeline.run(&options).unwrap().checkpoints;
    assert_eq!(bytes.take(), [4000 << 16]);
    // The job's end takes one checkpoint, and the interval takes none.
    assert!(
        checkpoints.count >= 2,
        "250 MiB went through {} checkpoints",
        checkpoints.count
    );
}
