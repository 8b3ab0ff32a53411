//! The life of a job within a service: starting, feeding, failing, stopping and resuming.

use std::cell::Cell;
use std::process::ExitCode;

use futures::channel::mpsc::{Sender, channel};
use futures::executor::block_on;
use futures::{SinkExt, Stream};
use panewise::prelude::*;
use panewise::runner::{Job, JobStatus};
use panewise::sink::View;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};

use crate::support::{RUNNERS, Site, code, eventually};

/// Spawns a job that counts the numbers sent to a `futures` channel, and fails at a zero.
fn counter(site: &Site) -> (Sender<u32>, View<(), u64>, panewise::Result<Job>) {
    let (numbers, received) = channel(100);
    let (count, job) = count_stream(site, received);
    (numbers, count, job)
}

/// Spawns a job that counts the numbers of a stream, and fails at a zero.
fn count_stream(
    site: &Site,
    received: impl Stream<Item = u32> + Send + 'static,
) -> (View<(), u64>, panewise::Result<Job>) {
    let pipeline = Pipeline::new();
    let checked = pipeline
        .read(FromStream::new(received))
        .try_map(|number: u32| 1_u32.checked_div(number).ok_or("a zero"));
    let running = Window::global().trigger(AtCount(1).repeat()).retracting();
    let count = checked
        .map(|_| ())
        .window_into(running)
        .count_per_element()
        .named("count")
        .view();
    let job = pipeline.spawn(&site.options.clone().with_restarts(0));
    (count, job)
}

#[test]
fn every_item_that_was_accepted_before_a_stop_is_there_when_the_job_is_ready_again() {
    let (mut site, mut accepted) = (Site::new(), 0);
    for runner in RUNNERS.repeat(2) {
        let (mut numbers, count, job) = counter(site.on(runner, 2));
        let job = job.unwrap();
        block_on(job.ready()).unwrap();
        assert!(count.is_live() && job.status() == JobStatus::Running);
        assert_eq!(count.latest(&()).unwrap_or(0), accepted);

        let feeder = std::thread::spawn(move || {
            (0..)
                .take_while(|_| block_on(numbers.feed(1)).is_ok())
                .count()
        });
        eventually(|| count.latest(&()) > Some(accepted + 100));
        job.stop();
        accepted += feeder.join().unwrap() as u64;
        assert_eq!(job.wait().unwrap().ending, Ending::Stopped);
    }
}

/// On each runner, stops a job while a thread keeps sending to its channel, and checks that the job
/// has counted every item whose send succeeded.
///
/// `open_channel` returns a stream, and a function that sends one item and reports success.
fn assert_stop_loses_no_accepted_item<S, F>(open_channel: impl Fn() -> (S, F))
where
    S: Stream<Item = u32> + Send + 'static,
    F: Fn() -> bool + Send + 'static,
{
    let mut site = Site::new();
    let mut accepted = 0;
    for runner in RUNNERS {
        let (received, send) = open_channel();
        let (count, job) = count_stream(site.on(runner, 2), received);
        let job = job.unwrap();
        block_on(job.ready()).unwrap();
        assert_eq!(count.latest(&()).unwrap_or(0), accepted);

        let feeder = std::thread::spawn(move || {
            let mut sent = 0;
            while send() {
                sent += 1;
            }
            sent
        });
        eventually(|| count.latest(&()) > Some(accepted + 100));
        job.stop();
        accepted += feeder.join().unwrap();
        let report = job.wait().unwrap();
        assert_eq!(report.ending, Ending::Stopped);
        assert_eq!(count.latest(&()), Some(accepted), "on {runner}");
        // A channel that is left open loses items only in a race, but always causes this notice.
        let gave_up = |notice: &String| notice.contains("not read any further");
        assert!(!report.notices.iter().any(gave_up), "on {runner}");
    }
}

#[test]
fn a_stop_closes_a_bounded_tokio_channel_and_loses_no_accepted_item() {
    assert_stop_loses_no_accepted_item(|| {
        let (sender, receiver) = tokio::sync::mpsc::channel(1000);
        let send = move || sender.blocking_send(1).is_ok();
        (ReceiverStream::new(receiver), send)
    });
}

#[test]
fn a_stop_closes_an_unbounded_tokio_channel_and_loses_no_accepted_item() {
    assert_stop_loses_no_accepted_item(|| {
        let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
        let send = move || {
            // The channel has no backpressure, so pause to keep its backlog small.
            std::thread::sleep(std::time::Duration::from_micros(50));
            sender.send(1).is_ok()
        };
        (UnboundedReceiverStream::new(receiver), send)
    });
}

#[test]
fn a_drain_takes_all_that_is_queued_however_slow_the_job_is() {
    for runner in RUNNERS {
        let (pipeline, (numbers, received)) = (Pipeline::new(), std::sync::mpsc::channel());
        (0..400).for_each(|number| numbers.send(number).unwrap());
        let slow = pipeline
            .read(LiveIter::new(received))
            .map(|_| std::thread::sleep(millis(1)))
            .collect();
        let job = pipeline
            .spawn(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_batch_size(2)
                    .with_buffer(1),
            )
            .unwrap();
        job.drain();
        assert_eq!(
            (job.wait().unwrap().ending, slow.take().len()),
            (Ending::Drained, 400)
        );
    }
    let (pipeline, (numbers, received)) = (Pipeline::new(), futures::channel::mpsc::unbounded());
    (0..1_500_000).for_each(|number| numbers.unbounded_send(number).unwrap());
    pipeline.read(FromStream::new(received)).discard();
    let job = pipeline.spawn(&RunOptions::default()).unwrap();
    job.drain();
    assert_eq!(job.wait().unwrap().read, 1_500_000);
}

#[test]
fn a_finished_job_cannot_be_spawned_and_lets_go_of_its_channel() {
    let site = Site::new();
    let (numbers, _, job) = counter(&site);
    drop(numbers);
    job.unwrap().wait().unwrap();
    let (mut numbers, count, job) = counter(&site);
    assert_eq!(code(job), "job_finished");
    assert!(block_on(numbers.send(1)).is_err() && !count.is_live());
}

#[test]
fn a_failure_shows_in_the_status_the_report_the_view_and_the_channel() {
    for runner in RUNNERS {
        let mut site = Site::new();
        let (mut numbers, count, job) = counter(site.on(runner, 2));
        let job = job.unwrap();
        block_on(numbers.send(0)).unwrap();
        eventually(|| job.status().has_ended());
        assert!(matches!(job.status(), JobStatus::Failed(cause) if cause.contains("a zero")));
        assert_eq!(job.report().ending, Ending::Failed);
        assert!(count.has_ended() && !count.is_live());
        assert!(block_on(job.ready()).is_err() && block_on(numbers.send(1)).is_err());
    }
}

#[test]
fn main_prepares_only_a_job_that_starts_from_scratch() {
    let (site, prepared) = (Site::new(), Cell::new(0));
    for _ in 0..2 {
        let prepare = || {
            prepared.set(prepared.get() + 1);
            Ok(())
        };
        let status = panewise::main(&site.options, prepare, |pipeline| {
            pipeline
                .create([1])
                .write(Text::new(site.path("out")).parts());
        });
        assert_eq!(
            (status, prepared.get(), site.lines("out").len()),
            (ExitCode::SUCCESS, 1, 1)
        );
    }
}

#[test]
fn a_finished_job_does_not_claim_to_have_written_elsewhere() {
    let site = Site::new();
    let run = |name: &str| {
        site.run(|pipeline| _ = pipeline.create([1]).write(Text::new(site.path(name))))
    };
    run("a.txt").unwrap();
    assert_eq!(run("a.txt").unwrap().0.ending, Ending::AlreadyFinished);
    assert_eq!(code(run("b.txt")), "job_changed");
    std::fs::remove_file(site.path("a.txt")).unwrap();
    assert_eq!(code(run("a.txt")), "output_missing");
}
