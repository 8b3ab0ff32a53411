//! Async calls, metrics and placement.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use panewise::metrics::Reading;
use panewise::prelude::*;
use panewise::transforms::DeadLetter;
use tokio::sync::Barrier;

use crate::support::{RUNNERS, failure, output, setups};

fn one_worker(runner: &str) -> RunOptions {
    RunOptions::default()
        .with_runner(runner)
        .with_parallelism(1)
}

#[test]
fn just_as_many_calls_as_are_allowed_run_at_once_and_keep_their_order() {
    for runner in RUNNERS {
        let (pipeline, shared) = (
            Pipeline::new(),
            Arc::new((Barrier::new(5), AtomicU64::new(0))),
        );
        let results = pipeline
            .create(0..100_u64)
            .map_async(Calls::at_once(5), move |n| {
                let shared = Arc::clone(&shared);
                async move {
                    assert!(shared.1.fetch_add(1, SeqCst) < 5);
                    shared.0.wait().await;
                    tokio::time::sleep(millis(5 - n % 5)).await;
                    shared.1.fetch_sub(1, SeqCst);
                    Ok::<_, BoxError>(n)
                }
            });
        let results = results.collect();
        pipeline.run(&one_worker(runner)).unwrap();
        assert_eq!(results.take(), Vec::from_iter(0..100));
    }
}

#[test]
fn an_unordered_result_overtakes_a_slow_call_and_the_watermark_does_not() {
    for runner in RUNNERS {
        let (pipeline, has_overtaken) = (Pipeline::new(), Arc::new(tokio::sync::Notify::new()));
        let script = TestStream::new()
            .element(1, at("12:00"))
            .watermark(at("13:00"))
            .element(2, at("13:00"));
        let overtakes = Arc::clone(&has_overtaken);
        let results = pipeline
            .read(script)
            .map_async(Calls::at_once(2).unordered(), move |n| {
                let has_overtaken = Arc::clone(&has_overtaken);
                async move {
                    if n == 1 {
                        has_overtaken.notified().await;
                    }
                    Ok::<_, BoxError>(n)
                }
            });
        let results = results.map(move |n| (overtakes.notify_one(), n).1);
        let sums = results
            .window_into(Window::fixed(mins(1)).too_late(TooLate::Fail))
            .sum_globally()
            .collect();
        pipeline.run(&one_worker(runner)).unwrap();
        assert_eq!(sums.take(), [1, 2]);
    }
}

#[test]
fn a_call_is_retried_and_then_is_a_dead_letter_or_an_error() {
    let calls = Calls::at_once(4).timeout(millis(30)).retries(2, millis(1));
    // 0 never answers, and another number succeeds at that try.
    let service = || {
        let tries = Mutex::new(HashMap::new());
        move |n: u32| {
            let succeeds = *tries
                .lock()
                .unwrap()
                .entry(n)
                .and_modify(|tries| *tries += 1)
                .or_insert(1)
                == n;
            async move {
                if n == 0 {
                    std::future::pending::<()>().await;
                }
                if succeeds { Ok(n) } else { Err("busy") }
            }
        }
    };
    let outcomes = output(|pipeline| {
        let (results, dead) = pipeline
            .create(0..5)
            .map_async_with_dead_letters(calls, service());
        results.map(Ok).flatten_with(dead.map(Err))
    });
    let dead = |element, cause: &str| {
        Err(DeadLetter {
            element,
            cause: cause.into(),
            tries: 3,
        })
    };
    assert_eq!(
        outcomes,
        [
            Ok(1),
            Ok(2),
            Ok(3),
            dead(0, "it took longer than 30ms"),
            dead(4, "busy")
        ]
    );
    insta::assert_snapshot!(failure(|pipeline| pipeline
        .create([4])
        .map_async(calls, service())
        .discard()));
}

#[test]
fn calls_that_are_under_way_at_a_checkpoint_are_not_lost() {
    let script = (0..12).fold(TestStream::new(), |script, n| {
        script.element(n, at("12:00") + mins(n))
    });
    script.assert_survives_crashes(|numbers| {
        let doubled = numbers.map_async(
            Calls::at_once(3),
            |n| async move { Ok::<_, BoxError>(n * 2) },
        );
        doubled.window_into(Window::fixed(mins(5))).sum_globally()
    });
}

#[test]
fn metrics_add_up_over_the_workers() {
    for options in setups() {
        let pipeline = Pipeline::new();
        let (count, last, sizes) = (
            pipeline.counter("count"),
            pipeline.gauge("last"),
            pipeline.distribution("sizes"),
        );
        pipeline.create(1..=100).reshuffle().for_each(move |n| {
            count.add(2);
            last.set(0.5);
            sizes.record(n.into());
        });
        let report = pipeline.run(&options).unwrap();
        assert_eq!(report.metrics["count"], Reading::Counter(200));
        assert_eq!(
            Vec::from_iter(report.metrics.values().map(ToString::to_string)),
            [
                "200",
                "0.5",
                "100 values with the mean 50.5, the median 50 and the 99th percentile 99"
            ]
        );
    }
}

/// Tells each element which of its instances it has passed through.
#[derive(Clone, Default)]
struct Where(Arc<AtomicU64>, u64);

impl DoFn for Where {
    type Input = (u8, u32);
    type Output = Emitter<(u8, u64)>;

    fn setup(&mut self) -> Result<(), BoxError> {
        self.1 = self.0.fetch_add(1, SeqCst);
        Ok(())
    }

    fn process(
        &mut self,
        (key, _): (u8, u32),
        _: ElementInfo,
        output: &mut Self::Output,
    ) -> Result<(), BoxError> {
        output.emit((key, self.1));
        Ok(())
    }
}

#[test]
fn elements_go_where_their_placement_says() {
    type Pairs = PCollection<(u8, u32)>;
    for options in setups() {
        // How many workers got an element, and how many pairs of a key and a worker there are.
        let spread = |place: fn(Pairs) -> Pairs| {
            let pipeline = Pipeline::new();
            let pairs = place(
                pipeline
                    .create((0..1000).map(|n| ((n % 50) as u8, n)))
                    .parallelism(1),
            );
            let places = pairs.par_do(Where::default()).parallelism(4).collect();
            pipeline.run(&options.clone().with_batch_size(7)).unwrap();
            let places = HashSet::<_>::from_iter(places.take());
            (
                HashSet::<_>::from_iter(places.iter().map(|place| place.1)).len(),
                places.len(),
            )
        };
        assert_eq!(spread(Pairs::reshuffle_by_key), (4, 50));
        assert_eq!(spread(Pairs::reshuffle_locally), (1, 50));
        assert!(matches!(spread(Pairs::reshuffle), (4, 101..)));
    }
}

#[test]
fn sketches_and_samples_are_within_their_stated_errors() {
    let numbers = |pipeline: &Pipeline| pipeline.create((0..40_000_u32).map(|n| n % 20_000));
    let pipeline = Pipeline::new();
    let summary = numbers(&pipeline).aggregate_globally(|a| {
        (
            a.approx_distinct(|&n| n),
            a.approx_quantiles([0.0, 0.5, 0.99], |&n| n.into()),
            a.sample(1000, |&n| n),
        )
    });
    let (summary, tenth) = (
        summary.collect(),
        numbers(&pipeline).sample(0.1).count_globally().collect(),
    );
    pipeline
        .run(
            &RunOptions::default()
                .with_parallelism(3)
                .with_batch_size(500),
        )
        .unwrap();
    let (distinct, quantiles, sample) = summary.take().remove(0);
    let is_near = |found: f64, right: f64, error: f64| (found - right).abs() <= right * error;
    assert!(is_near(distinct as f64, 20_000.0, 0.048), "{distinct}");
    assert!(
        quantiles
            .iter()
            .zip([0.0, 9999.0, 19_799.0])
            .all(|(&found, right)| is_near(found, right, 0.008))
    );
    assert!(sample.len() == 1000 && is_near(sample.iter().sum::<u32>().into(), 1e7, 0.15));
    assert!(is_near(tenth.take()[0] as f64, 4000.0, 0.1));
}

#[test]
fn the_time_for_which_a_later_step_blocks_does_not_count_against_a_call() {
    for runner in RUNNERS {
        let pipeline = Pipeline::new();
        let results = pipeline.create([0, 3]).map_async(
            Calls::at_once(2).timeout(millis(400)),
            |naps| async move {
                for _ in 0..naps {
                    tokio::time::sleep(millis(1)).await;
                }
                Ok::<_, BoxError>(naps)
            },
        );
        let results = results
            .map(|naps| {
                (
                    std::thread::sleep(millis(if naps == 0 { 500 } else { 0 })),
                    naps,
                )
                    .1
            })
            .collect();
        pipeline.run(&one_worker(runner)).unwrap();
        assert_eq!(results.take(), [0, 3]);
    }
}
