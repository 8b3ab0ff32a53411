//! What silent splits, blocked sinks and wrong clocks do to the watermark. Each test waits for an
//! outcome.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::task::Waker;

use futures::executor::block_on_stream;
use panewise::prelude::*;
use panewise::runner::Job;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Timed, Watermark};
use serde_json::Value;

use crate::serving::{state_of, state_when};
use crate::support::{RUNNERS, eventually, failure, output, setups};

/// The seconds that have been written to a partition, and whoever waits for more.
type Partition = Mutex<(VecDeque<i64>, Option<Waker>)>;

#[derive(Clone, Default)]
struct Topic(Arc<[Partition; 3]>, usize);

impl Topic {
    fn write(&self, partition: usize, seconds: impl IntoIterator<Item = i64>) {
        let (queue, waker) = &mut *self.0[partition].lock().unwrap();
        queue.extend(seconds);
        waker.take().into_iter().for_each(Waker::wake);
    }

    fn timed(&self) -> Timed<Self> {
        self.clone()
            .event_time(|&second| Timestamp::from_secs(second))
            .watermark_lag(secs(0))
            .idle_after(millis(40))
    }
}

impl Source for Topic {
    type Item = i64;
    type Split = usize;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::None)
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<usize>> {
        Ok(vec![0, 1, 2])
    }

    fn open(&self, partition: usize) -> panewise::Result<Box<dyn Reader<i64, usize>>> {
        Ok(Box::new(Self(Arc::clone(&self.0), partition)))
    }
}

impl Reader<i64, usize> for Topic {
    fn read(&mut self, chunk: &mut Chunk<'_, i64>) -> panewise::Result<Read> {
        let (queue, waker) = &mut *self.0[self.1].lock().unwrap();
        *waker = Some(chunk.waker().clone());
        Ok(queue
            .pop_front()
            .map(|second| chunk.push(second))
            .map_or(Read::Pending, |()| Read::More))
    }

    fn rest(&self) -> usize {
        self.1
    }
}

fn counts(seconds: PCollection<i64>) -> PCollection<u64> {
    seconds
        .window_into(Window::fixed(secs(10)).too_late(TooLate::Fail))
        .count_globally()
}

fn says(job: &Job, text: &str) -> bool {
    job.report()
        .notices
        .iter()
        .any(|notice| notice.contains(text))
}

#[test]
fn windows_close_although_two_partitions_have_never_had_a_record() {
    for options in setups() {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        topic.write(1, [1, 2, 11]);
        let mut counts = block_on_stream(pipeline.read(topic.timed()).apply(counts).into_stream());
        let job = pipeline.spawn(&options).unwrap();
        assert_eq!(counts.next(), Some(2));
        eventually(|| says(&job, "silent for 40ms"));
    }
}

#[test]
fn a_partition_that_has_fallen_silent_is_left_out_as_another_goes_on() {
    for options in setups() {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        (0..3).for_each(|partition| topic.write(partition, [1]));
        let counts = pipeline
            .read(topic.timed())
            .window_into(Window::fixed(days(1)).too_late(TooLate::Fail))
            .count_globally();
        let (_counts, job, next) = (
            counts.collect(),
            pipeline.spawn(&options).unwrap(),
            std::cell::Cell::new(90_000),
        );
        eventually(|| {
            topic.write(0, [next.replace(next.get() + 1)]);
            job.report().written == 1
        });
    }
}

#[test]
fn when_every_partition_is_quiet_the_watermark_stays_and_the_job_says_why() {
    for options in setups() {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        (0..3).for_each(|partition| topic.write(partition, [[1, 1, 100][partition]]));
        let counts = pipeline.read(topic.timed()).apply(counts).collect();
        let job = pipeline.spawn(&options).unwrap();
        eventually(|| says(&job, "watermark waits"));
        // Had the watermark gone on, this would fail the job.
        topic.write(1, [2]);
        eventually(|| job.report().read == 4);
        job.drain();
        job.wait().unwrap();
        assert_eq!(counts.take(), [3, 1]);
    }
}

#[test]
fn a_source_can_move_event_time_on_by_its_silence_and_not_to_the_wall_clock() {
    for runner in RUNNERS {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        (0..3).for_each(|partition| topic.write(partition, [0, 3600]));
        let seconds = topic.timed().watermark_lag(hours(1)).advance_when_idle();
        let counts = pipeline
            .read(seconds)
            .window_into(Window::fixed(millis(100)).too_late(TooLate::Fail))
            .count_globally();
        let mut counts = block_on_stream(counts.into_stream());
        let job = pipeline
            .spawn(&RunOptions::default().with_runner(runner))
            .unwrap();
        assert_eq!(counts.next(), Some(3));
        topic.write(0, [3600]);
        eventually(|| job.report().read == 7);
        job.drain();
        assert_eq!(Vec::from_iter(counts), [4]);
    }
}

#[test]
fn a_blocked_sink_makes_no_split_idle_and_no_record_late() {
    for options in setups() {
        let (pipeline, topic, (open, gate)) =
            (Pipeline::new(), Topic::default(), mpsc::channel::<()>());
        // The first partition is far ahead, so it is paused, and would make the others late if they
        // were left out.
        topic.write(0, 5000..6000);
        (1..3).for_each(|partition| topic.write(partition, 0..6000));
        let (gate, (blocked, is_blocked)) = (Mutex::new(gate), mpsc::channel());
        let counts = pipeline
            .read(topic.timed())
            .apply(counts)
            .map(move |count| {
                _ = (blocked.send(()), gate.lock().unwrap().recv());
                count
            });
        let (total, job) = (
            counts.collect(),
            pipeline.spawn(&options.with_batch_size(8)).unwrap(),
        );
        is_blocked.recv().unwrap();
        std::thread::sleep(millis(150));
        drop(open);
        eventually(|| job.report().read == 13_000);
        job.drain();
        job.wait().unwrap();
        assert_eq!(total.take().iter().sum::<u64>(), 13_000);
    }
}

#[test]
fn a_record_from_the_future_does_not_move_the_watermark() {
    let now = Timestamp::from(chrono::DateTime::<chrono::Utc>::from(
        std::time::SystemTime::now(),
    ));
    for options in setups() {
        let (pipeline, times) = (
            Pipeline::new(),
            [now - hours(2), now + hours(5), now - hours(1), now],
        );
        let times = pipeline.read(
            FromIter::new(times)
                .event_time(|&time| time)
                .watermark_lag(secs(1)),
        );
        let counts = times
            .window_into(Window::fixed(mins(1)).too_late(TooLate::Fail))
            .count_globally()
            .collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!(counts.take(), [1; 4]);
        assert!(
            report
                .notes()
                .any(|note| note.contains("1 element stamped too far in the future"))
        );
    }
}

#[test]
fn processing_time_windows_close_without_further_input() {
    for options in setups() {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        topic.write(0, [7]);
        let sums = pipeline
            .read(topic)
            .with_processing_time()
            .window_into(Window::fixed(millis(20)))
            .sum_globally();
        let (mut sums, _job) = (
            block_on_stream(sums.into_stream()),
            pipeline.spawn(&options).unwrap(),
        );
        assert_eq!(sums.next(), Some(7));
    }
}

#[test]
fn a_day_in_new_york_lasts_23_hours_when_the_clocks_go_forward() {
    let times = [
        "2026-03-08T04:59:59Z",
        "2026-03-08T05:00:00Z",
        "2026-03-09T03:59:59Z",
        "2026-03-09T04:00:00Z",
    ];
    let script = times.iter().fold(TestStream::new(), |script, time| {
        script.element((), at(time))
    });
    let days = script.panes_of(|all| {
        all.window_into(Window::calendar_days("America/New_York"))
            .count_globally()
    });
    let day = |start, length, count| (Interval::new(at(start), at(start) + hours(length)), count);
    assert_eq!(
        days.net(),
        [
            day("2026-03-07T05:00:00Z", 24, 1),
            day(times[1], 23, 2),
            day(times[3], 24, 1)
        ]
    );
}

#[test]
fn a_branch_that_falls_idle_with_work_pending_is_waited_for() {
    type Seconds = PCollection<i64>;
    let in_order = |seconds: Seconds| {
        let seconds = seconds
            .key_by(|_| ())
            .window_into(Window::inherited().too_late(TooLate::Fail));
        let ones = seconds.stateful(|(), _, cx| {
            cx.emit(1);
            Ok(())
        });
        ones.in_event_time_order()
            .outputs()
            .window_into(Window::fixed(secs(10)))
    };
    let branches: [fn(Seconds) -> PCollection<u64>; 2] = [counts, in_order];
    for (branch, options) in branches.into_iter().cycle().zip(setups()) {
        let (pipeline, topics) = (Pipeline::new(), [Topic::default(), Topic::default()]);
        topics.iter().for_each(|topic| topic.write(0, [5]));
        let sums = pipeline
            .flatten(
                topics
                    .each_ref()
                    .map(|topic| branch(pipeline.read(topic.timed()))),
            )
            .sum_globally();
        let (sums, job) = (sums.collect(), pipeline.spawn(&options).unwrap());
        let waiting = || {
            job.report()
                .notices
                .into_iter()
                .filter(|notice| notice.contains("later steps wait too"))
        };
        eventually(|| waiting().count() >= 2);
        topics[1].write(0, [100, 200]);
        eventually(|| job.report().read == 4);
        std::thread::sleep(millis(30));
        job.drain();
        job.wait().unwrap();
        assert_eq!(sums.take_sorted(), [1, 1, 2]);
    }
}

#[test]
fn one_mistyped_date_in_a_replay_makes_no_other_element_late() {
    for (mistyped, options) in [0, 5, 99].into_iter().cycle().zip(setups()) {
        let time = move |&number: &u64| {
            at("12:00") + mins(number) + days(if number == mistyped { 300 } else { 0 })
        };
        let pipeline = Pipeline::new();
        let numbers = pipeline.read(FromIter::new(0..100).event_time(time).replay(secs(0)));
        let counts = numbers
            .window_into(Window::fixed(mins(1)).too_late(TooLate::Fail))
            .count_globally()
            .collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!(counts.take(), [1; 100]);
        assert_eq!(report.steps[0].premature, u64::from(mistyped < 99));
    }
}

#[test]
fn a_jump_that_the_next_element_confirms_moves_the_watermark_before_that_element() {
    let times = [
        at("12:00"),
        at("12:01"),
        at("12:30") + days(9),
        at("12:10") + days(9),
    ];
    for options in setups() {
        let pipeline = Pipeline::new();
        let times = pipeline.read(
            FromIter::new(times)
                .event_time(|&time| time)
                .replay(mins(5)),
        );
        times
            .window_into(Window::fixed(mins(10)).too_late(TooLate::Drop))
            .count_globally()
            .discard();
        assert_eq!(pipeline.run(&options).unwrap().dropped(), 1);
    }
}

/// Feeds the first partition alone, until the watermark has gone on without the others. Returns the
/// next second.
fn leave_partitions_behind(topic: &Topic, job: &Job) -> i64 {
    (0..3).for_each(|partition| topic.write(partition, [1]));
    let next = std::cell::Cell::new(100);
    eventually(|| {
        topic.write(0, [next.replace(next.get() + 1)]);
        job.report().written > 0
    });
    next.get()
}

#[test]
fn elements_that_idleness_has_made_late_are_counted_as_late_and_the_advice_names_the_timeout() {
    for options in setups() {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        let window = Window::sliding(secs(20), secs(10)).too_late(TooLate::Drop);
        let _counts = pipeline
            .read(topic.timed())
            .window_into(window)
            .count_globally()
            .collect();
        let job = pipeline.spawn(&options).unwrap();
        leave_partitions_behind(&topic, &job);
        topic.write(1, [2, 3]);
        eventually(|| job.report().dropped() == 4);
        job.drain();
        let report = job.wait().unwrap();
        assert_eq!((report.late(), report.dropped()), (4, 4));
        assert!(
            report
                .findings
                .iter()
                .any(|finding| finding.to_string().contains("raise `idle_after`"))
        );
    }
}

#[test]
fn a_sender_that_has_been_idle_combines_again_but_not_what_is_late_at_its_receivers() {
    for runner in ["microbatch", "streaming"] {
        let (pipeline, topic) = (Pipeline::new(), Topic::default());
        let window = Window::fixed(secs(10)).too_late(TooLate::Drop);
        let counts = pipeline
            .read(topic.timed())
            .window_into(window)
            .count_globally()
            .collect();
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(3)
            .with_batch_interval(millis(1));
        let job = pipeline.spawn(&options.with_ui("127.0.0.1:0")).unwrap();
        let next = leave_partitions_behind(&topic, &job);
        let combines = |state: &Value| state["steps"].to_string().contains("pre-combining");
        state_when(&job, |state| !combines(state));

        let late = std::cell::Cell::new(0);
        eventually(|| {
            topic.write(1, [2, next]);
            late.set(late.get() + 1);
            late.get() > 300 && combines(&state_of(&job))
        });
        // A drain does not wait for records that have not been read yet.
        eventually(|| job.report().dropped() >= late.get());
        job.drain();
        let report = job.wait().unwrap();
        assert_eq!(report.dropped(), late.get());
        assert_eq!(counts.take().iter().sum::<u64>(), report.read - late.get());
    }
}

#[test]
fn a_new_window_straight_after_sliding_ones_is_refused_unless_the_copies_are_meant() {
    let counts = |window: Window, pipeline: &Pipeline| {
        let times = pipeline.read(FromIter::new([at("12:00")]).event_time(|&time| time));
        times
            .window_into(Window::sliding(mins(3), mins(1)))
            .window_into(window)
            .count_globally()
    };
    let message = failure(|pipeline| counts(Window::fixed(hours(1)), pipeline).discard());
    assert!(message.contains("keeping_copies"), "{message}");
    assert_eq!(
        output(|pipeline| counts(Window::fixed(hours(1)).keeping_copies(), pipeline)),
        [3]
    );
}
