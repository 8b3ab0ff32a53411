//! Joins and side inputs: when their rows come, and what they keep.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use futures::executor::block_on_stream;
use panewise::batch::Batch;
use panewise::checkpoint::Attempt;
use panewise::prelude::*;
use panewise::sink::{Publish, Sink, Writer};
use panewise::testing::{Input, Inputs, Script};

use crate::support::{RUNNERS, eventually, failure, setups};

const LEFT: Input<(char, i64)> = Input::named("left");
const RIGHT: Input<(char, i64)> = Input::named("right");

#[test]
fn no_unmatched_row_of_a_left_join_survives_its_match() {
    let script = Script::new()
        .element(LEFT, ('a', 1), at("12:00"))
        .element(LEFT, ('b', 2), at("12:00"))
        .watermark(LEFT, at("12:30"))
        .advance_clock(mins(1))
        .element(RIGHT, ('a', 10), at("12:03"))
        .watermark(RIGHT, at("12:30"));
    let by_window = |window: Window| {
        move |inputs: Inputs| {
            let [left, right] =
                [LEFT, RIGHT].map(|input| inputs.get(input).window_into(window.clone()));
            left.join(right).by_window().left_outer()
        }
    };
    let eager = Window::fixed(mins(5))
        .trigger(AtWatermark.early(AtPeriod(mins(1))))
        .retracting();
    let transcripts = [
        script.panes_of(by_window(Window::fixed(mins(5)))),
        script.panes_of(by_window(eager)),
        script.panes_of(|inputs| {
            inputs
                .get(LEFT)
                .join(inputs.get(RIGHT))
                .between(mins(0), mins(5))
                .left_outer()
        }),
        script.panes_of(|inputs| {
            inputs
                .get(LEFT)
                .join(inputs.get(RIGHT))
                .tables()
                .left_outer()
        }),
    ];
    let transcripts = transcripts.map(|rows| {
        rows.assert_net([('a', (1, Some(10))), ('b', (2, None))])
            .to_string()
    });
    insta::assert_snapshot!(transcripts.join("\n\n"));
}

#[test]
fn the_sides_of_a_session_join_can_be_swapped_and_come_in_any_order() {
    let events = [
        (LEFT, 1, "12:00"),
        (RIGHT, 2, "12:08"),
        (LEFT, 3, "12:16"),
        (RIGHT, 4, "12:40"),
        (LEFT, 5, "12:45"),
    ];
    let sessions = |order: [usize; 5], swaps: bool| {
        let script = order.map(|event| events[event]).into_iter();
        let script = script.fold(Script::new(), |script, (input, value, time)| {
            script.element(input, ('a', value), at(time))
        });
        let rows = script.panes_of(|inputs| {
            let [left, right] = [LEFT, RIGHT]
                .map(|input| inputs.get(input).window_into(Window::sessions(mins(10))));
            match swaps {
                true => right
                    .join(left)
                    .by_window()
                    .inner()
                    .map(|(_, (right, left))| (left, right)),
                false => left.join(right).by_window().inner().values(),
            }
        });
        rows.net().to_vec()
    };
    let (first, second) = (
        Interval::new(at("12:00"), at("12:26")),
        Interval::new(at("12:40"), at("12:55")),
    );
    for (order, swaps) in [
        ([0, 1, 2, 3, 4], true),
        ([4, 2, 0, 3, 1], false),
        ([1, 3, 4, 0, 2], true),
    ] {
        assert_eq!(
            sessions(order, swaps),
            [(first, (1, 2)), (first, (3, 2)), (second, (5, 4))]
        );
    }
}

#[test]
fn a_join_to_the_latest_value_loads_its_table_and_then_never_waits_for_it() {
    for options in setups() {
        let (pipeline, (events, stream), (changes, table)) =
            (Pipeline::new(), mpsc::channel(), mpsc::channel());
        events.send(('a', 1)).unwrap();
        (0..50).for_each(|price| changes.send(('a', price)).unwrap());
        let rows = pipeline
            .read(LiveIter::new(stream))
            .join(pipeline.read(LiveIter::new(table)))
            .latest()
            .left_outer();
        let (mut rows, _job) = (
            block_on_stream(rows.values().into_stream()),
            pipeline.spawn(&options).unwrap(),
        );
        assert_eq!(rows.next(), Some((1, Some(49))));
        events.send(('b', 2)).unwrap();
        assert_eq!(rows.next(), Some((2, None)));
    }
}

#[test]
fn a_value_that_is_refreshed_many_times_between_two_reads_is_seen_as_the_newest() {
    for options in setups() {
        let (pipeline, (reads, receiver), version) = (
            Pipeline::new(),
            mpsc::channel(),
            Arc::new(AtomicU64::new(0)),
        );
        let current = Arc::clone(&version);
        let side = pipeline
            .read(Ticks::every(millis(1)))
            .map(move |_| current.fetch_add(1, SeqCst))
            .as_value();
        let seen = pipeline
            .read(LiveIter::new(receiver))
            .map_with_side(side, |(), version| version.unwrap());
        let (mut seen, job) = (
            block_on_stream(seen.into_stream()),
            pipeline.spawn(&options.with_parallelism(1)).unwrap(),
        );
        reads.send(()).unwrap();
        let first = seen.next().unwrap();
        let received = || {
            job.report()
                .steps
                .iter()
                .find(|step| step.label.name == "map_with_side")
                .unwrap()
                .received
        };
        eventually(|| received() > first + 22);
        reads.send(()).unwrap();
        assert!(seen.next().unwrap() >= first + 20);
    }
}

#[test]
fn a_bounded_side_input_with_two_values_is_an_error() {
    insta::assert_snapshot!(failure(|pipeline| {
        let names = pipeline.create([(1, 'a'), (1, 'b')]).as_map();
        pipeline
            .create([1])
            .map_with_side(names, |id, names| names[&id])
            .discard();
    }));
}

/// Notes the number of rows, and the largest batch.
#[derive(Clone, Default)]
struct Sizes(Arc<[AtomicU64; 2]>);

impl Publish for Sizes {}

impl<T> Sink<T> for Sizes {
    fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.clone()))
    }
}

impl<T> Writer<T> for Sizes {
    fn write(&mut self, batch: Batch<T>) -> panewise::Result<()> {
        self.0[0].fetch_add(batch.values.len() as u64, SeqCst);
        self.0[1].fetch_max(batch.values.len() as u64, SeqCst);
        Ok(())
    }
}

#[test]
fn one_row_that_meets_a_hot_key_leaves_in_bounded_batches() {
    const MANY: u64 = 100_000;
    type Rows = PCollection<((), u64)>;
    type Join = fn(Rows, Rows) -> PCollection<((), (u64, u64))>;
    let joins: [Join; 3] = [
        |one, many| one.join(many).by_window().inner(),
        |one, many| one.join(many).within(mins(1), mins(1)).inner(),
        |one, many| one.join(many).tables().inner(),
    ];
    for (join, runner) in joins.into_iter().zip(RUNNERS) {
        let (pipeline, sizes) = (Pipeline::new(), Sizes::default());
        // The one row comes last.
        let rows = pipeline
            .create((0..=MANY).rev().map(|n| ((), n)))
            .with_timestamps(|_| at("12:00"));
        let [one, many] = rows.partition(|&((), n)| usize::from(n > 0));
        join(one, many).with_panes().write(sizes.clone());
        pipeline
            .run(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_parallelism(1)
                    .with_batch_size(100),
            )
            .unwrap();
        assert_eq!(
            sizes.0.each_ref().map(|size| size.load(SeqCst)),
            [MANY, 100],
            "{runner}"
        );
    }
}

#[test]
fn in_a_backfill_the_sparse_side_of_a_join_waits_for_the_dense_one() {
    for options in setups() {
        let (pipeline, pulled) = (Pipeline::new(), Arc::new(AtomicU64::new(0)));
        let (counter, time) = (Arc::clone(&pulled), |&((), second): &((), i64)| {
            Timestamp::from_secs(second)
        });
        let sparse = (0..).map(move |_| ((), counter.fetch_add(1, SeqCst) as i64 * 1000));
        let strict = Window::inherited().too_late(TooLate::Fail);
        let sparse = pipeline
            .read(FromIter::new(sparse).event_time(time).replay(secs(0)))
            .window_into(strict.clone());
        let dense = pipeline
            .read(
                FromIter::new((0..).map(|n| ((), n)))
                    .event_time(time)
                    .replay(secs(0)),
            )
            .window_into(strict);
        let rows = dense
            .join(sparse)
            .between(secs(0), secs(0))
            .inner()
            .into_stream();
        let job = pipeline.spawn(&options.clone().with_batch_size(2)).unwrap();
        assert_eq!(block_on_stream(rows).take(10).count(), 10);
        job.wait().unwrap();
        assert!(pulled.load(SeqCst) < 500, "{options:?} read {pulled:?}");
    }
}

#[test]
fn a_table_may_be_slow_to_open_come_from_another_join_and_outlive_its_stream() {
    for runner in RUNNERS {
        let (pipeline, (changes, table)) = (Pipeline::new(), mpsc::channel());
        let keys = || pipeline.create((0..500).map(|key| (key, ())));
        let table = keys()
            .join(pipeline.read(LiveIter::new(table)).latest_per_key())
            .latest()
            .inner();
        let rows = keys().join(table).latest().inner().into_stream();
        let job = pipeline
            .spawn(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_batch_size(50),
            )
            .unwrap();
        std::thread::sleep(millis(300));
        (0..500).for_each(|key| changes.send((key, 'a')).unwrap());
        let mut rows = block_on_stream(rows);
        assert_eq!(rows.by_ref().take(500).count(), 500);
        changes.send((0, 'b')).unwrap();
        drop(changes);
        assert_eq!(
            (rows.count(), job.wait().unwrap().ending),
            (0, Ending::Completed)
        );
    }
}

#[test]
fn panes_that_wait_for_a_side_input_meet_their_retractions_after_a_restore() {
    let script = (0..12).fold(Script::new(), |script, n| {
        script.element(LEFT, (['a', 'b', 'c', 'd'][n % 4], 1), at("12:00"))
    });
    script
        .element(RIGHT, ('a', 0), at("12:00"))
        .assert_survives_crashes(|inputs| {
            let side = inputs
                .get(RIGHT)
                .window_into(Window::fixed(hours(1)))
                .as_list();
            let sums = inputs
                .get(LEFT)
                .window_into(
                    Window::fixed(hours(1))
                        .trigger(AtCount(1).repeat())
                        .retracting(),
                )
                .sum_per_key();
            sums.map_with_side(side, |sum, _| sum).max_per_key()
        });
}

#[test]
fn each_input_of_a_join_has_its_own_policy_for_what_is_too_late() {
    let script = Script::new()
        .watermark(LEFT, at("13:00"))
        .watermark(RIGHT, at("13:00"));
    let join = |inputs: Inputs| {
        let policy = |input, policy| {
            inputs
                .get(input)
                .window_into(Window::inherited().too_late(policy))
        };
        policy(LEFT, TooLate::Drop)
            .join(policy(RIGHT, TooLate::Fail))
            .within(mins(1), mins(1))
            .inner()
    };
    assert_eq!(
        script
            .clone()
            .element(LEFT, ('a', 1), at("12:00"))
            .panes_of(join)
            .too_late(),
        1
    );
    let error = script
        .element(RIGHT, ('a', 1), at("12:00"))
        .try_panes_of(join)
        .unwrap_err();
    assert_eq!(error.kind(), panewise::ErrorKind::TooLate);
}
