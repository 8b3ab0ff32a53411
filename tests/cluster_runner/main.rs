//! A third party's cluster runner, written with public items alone.

#![cfg(unix)]

mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use clap::Parser;
use panewise::prelude::*;
use panewise::runner::worker_payload;

const COUNT: i64 = 6000;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    run: RunOptions,
}

/// Sums sessions of numbers, and counts the sessions of each sum. The first grouping retracts into
/// the second.
fn session_sizes(numbers: PCollection<i64>) -> PCollection<(i64, u64)> {
    let sessions = Window::sessions(secs(150)).trigger(AtWatermark.early(AtPeriod(mins(5))));
    numbers
        .map(|number| (number * number % 401, 1))
        .window_into(sessions.retracting().too_late(TooLate::Fail))
        .sum_per_key()
        .map(|(_, sum)| (sum, ()))
        .window_into(Window::global())
        .count_per_key()
}

fn numbers(pipeline: &Pipeline, rate: f64) -> PCollection<i64> {
    let time = |&number: &i64| Timestamp::from_secs(number);
    pipeline.read(
        FromIter::repeatable(0..COUNT)
            .event_time(time)
            .clock(time)
            .replay(secs(5))
            .rate(rate),
    )
}

/// Builds the job, and returns it with options whose workers run this test.
fn job(folder: &Path, rate: f64, flags: &[&str]) -> (Pipeline, RunOptions) {
    let pipeline = Pipeline::new();
    let numbers = numbers(&pipeline, rate);
    let with_process = numbers
        .clone()
        .reshuffle()
        .map(|number| (number, std::process::id()));
    with_process.write(Jsonl::new(folder.join("numbers")).parts());
    let changes = session_sizes(numbers)
        .with_panes()
        .map(|pane| (pane.value, pane.retraction));
    changes.write(Jsonl::new(folder.join("sizes")).parts());

    let common = ["job", "--runner=children", "--checkpoint-interval=50ms"];
    let mut options = Args::parse_from([&common, flags].concat())
        .run
        .with_checkpoint_dir(folder.join("state"));
    options.workers.arguments = Some(vec![
        "--exact".into(),
        "a_job_survives_a_kill_and_a_stop_in_child_processes".into(),
    ]);
    options.workers.payload = Some(serde_json::to_vec(&(folder, rate)).unwrap());
    (pipeline, options)
}

fn published<T: serde::de::DeserializeOwned>(folder: &Path) -> Vec<T> {
    let mut rows = Vec::new();
    for file in fs::read_dir(folder).unwrap() {
        let file = file.unwrap();
        assert!(
            !file.file_name().to_str().unwrap().starts_with('.'),
            "{file:?} was left behind"
        );
        let text = fs::read_to_string(file.path()).unwrap();
        rows.extend(
            text.lines()
                .map(|line| serde_json::from_str::<T>(line).unwrap()),
        );
    }
    rows
}

#[test]
fn a_job_survives_a_kill_and_a_stop_in_child_processes() {
    if let Some(payload) = worker_payload() {
        let (folder, rate): (String, f64) = serde_json::from_slice(payload).unwrap();
        let (pipeline, options) = job(folder.as_ref(), rate, &[]);
        unreachable!("a worker has returned {:?}", pipeline.run(&options));
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    // A crashed attempt with a high number has left a file, and a reader has taken all that it published.
    fs::create_dir(folder.join("numbers")).unwrap();
    fs::write(folder.join("numbers/.part-90000-00000000-0"), "").unwrap();

    let (pipeline, options) = job(
        folder,
        300.0,
        &["--parallelism=2", "--restarts=1", "--children-kill-after=3"],
    );
    let first = pipeline.spawn(&options).unwrap();
    while first.report().checkpoints.count < 8 && !first.status().has_ended() {
        std::thread::sleep(millis(10));
    }
    first.stop();
    let report = first.wait().unwrap();
    assert_eq!(report.ending, Ending::Stopped);
    assert!(
        report
            .notices
            .iter()
            .any(|notice| notice.starts_with("restarting after")),
        "{report:?}"
    );
    assert!((1..COUNT as u64).contains(&report.read), "{report:?}");

    let (pipeline, options) = job(folder, 1e9, &["--parallelism=3"]);
    let report = pipeline.run(&options).unwrap();
    assert_eq!(
        (report.ending, report.read),
        (Ending::Completed, COUNT as u64)
    );
    assert!(report.checkpoints.resumed_from.is_some());
    let (pipeline, options) = job(folder, 1e9, &["--parallelism=1"]);
    assert_eq!(
        pipeline.run(&options).unwrap().ending,
        Ending::AlreadyFinished
    );

    let (mut numbers_written, processes): (Vec<i64>, BTreeSet<u32>) =
        published::<(i64, u32)>(&folder.join("numbers"))
            .into_iter()
            .unzip();
    numbers_written.sort_unstable();
    assert!(numbers_written.into_iter().eq(0..COUNT));
    assert!(processes.len() > 2 && !processes.contains(&std::process::id()));

    let mut sizes = BTreeMap::new();
    for (row, is_retraction) in published::<((i64, u64), bool)>(&folder.join("sizes")) {
        *sizes.entry(row).or_insert(0) += if is_retraction { -1 } else { 1 };
    }
    sizes.retain(|_, count| *count != 0);
    let local = Pipeline::new();
    let expected = session_sizes(numbers(&local, 1e9)).final_values().collect();
    local
        .run(&RunOptions::default().with_runner("direct"))
        .unwrap();
    assert_eq!(
        sizes,
        expected.take().into_iter().map(|row| (row, 1)).collect()
    );
}

#[test]
fn a_runners_own_flag_is_an_error_for_another_runner() {
    let options = Args::parse_from(["job", "--children-kill-after=1"]).run;
    let error = Pipeline::new().run(&options).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a --children option is given for another runner\n  help: give --runner children too"
    );
}

#[test]
fn a_job_stops_when_its_child_processes_have_caught_up() {
    let job = |folder: &Path| {
        let pipeline = Pipeline::new();
        let source = Jsonl::<i64>::new(folder.join("*.jsonl")).watch();
        let numbers = pipeline.read(source.until_caught_up()).reshuffle();
        numbers.write(Jsonl::new(folder.join("out")).parts());
        let mut options = Args::parse_from(["job", "--runner=children", "--parallelism=2"])
            .run
            .with_checkpoint_interval(millis(50))
            .with_checkpoint_dir(folder.join("state"));
        options.workers.arguments = Some(vec![
            "--exact".into(),
            "a_job_stops_when_its_child_processes_have_caught_up".into(),
        ]);
        options.workers.payload = Some(serde_json::to_vec(folder).unwrap());
        pipeline.run(&options)
    };
    if let Some(payload) = worker_payload() {
        let folder: String = serde_json::from_slice(payload).unwrap();
        unreachable!("a worker has returned {:?}", job(folder.as_ref()));
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for run in 0..2 {
        fs::write(folder.join(format!("{run}.jsonl")), format!("{run}\n")).unwrap();
        assert_eq!(job(folder).unwrap().ending, Ending::CaughtUp);
        let mut numbers = published::<i64>(&folder.join("out"));
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..=run));
    }
}
