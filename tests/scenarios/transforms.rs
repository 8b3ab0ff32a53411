use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use panewise::prelude::*;

use crate::support::{failure, output, setups};

fn second(second: i64) -> Timestamp {
    Timestamp::from_secs(second)
}

#[test]
fn element_wise_steps_keep_each_elements_time() {
    let timed = output(|pipeline| {
        pipeline
            .create(0..6)
            .with_timestamps(|&n| second(n))
            .filter(|n| n % 2 == 1)
            .flat_map(|n| (0..n).map(move |copy| (n, copy)))
            .try_filter(|&(_, copy)| Ok::<_, BoxError>(copy != 1))
            .filter_map(|(n, copy)| (copy < 4).then_some(n * 10 + copy))
            .reshuffle()
            .try_flat_map(|n| Ok::<_, BoxError>([n]))
            .map_with(|n, info| (n, info.time.as_millis() / 1000))
    });
    assert_eq!(
        timed,
        [(10, 1), (30, 3), (32, 3), (50, 5), (52, 5), (53, 5)]
    );
}

#[test]
fn an_expanding_step_keeps_watermarks_behind_its_last_output() {
    let counts = output(|pipeline| {
        let script = TestStream::new()
            .element(7, second(1))
            .watermark(second(10))
            .element(3, second(11));
        let copies = pipeline
            .read(script)
            .flat_map(|n| 0..n)
            .flat_map_into(|n, out| out.extend([n; 3]));
        copies.window_into(Window::fixed(secs(10))).count_globally()
    });
    assert_eq!(counts, [9, 21]);
}

#[test]
fn forks_that_meet_again_keep_every_element_and_stay_small() {
    let count = output(|pipeline| {
        let mut numbers = pipeline.create(0..20);
        for _ in 0..40 {
            let [even, odd] = numbers.partition(|n| n % 2);
            numbers = even.flatten_with(odd);
        }
        numbers.clone().flatten_with(numbers).count_globally()
    });
    assert_eq!(count, [40]);
}

#[test]
fn after_a_flatten_the_slower_input_holds_the_watermark() {
    let sums = output(|pipeline| {
        let ahead = TestStream::new()
            .element(1, second(1))
            .watermark(second(99));
        let behind = TestStream::new()
            .watermark(second(2))
            .element(2, second(3))
            .element(4, second(4));
        let batch = pipeline.create([8]).with_timestamps(|_| second(5));
        pipeline
            .flatten([pipeline.read(ahead), pipeline.read(behind), batch])
            .window_into(Window::fixed(secs(10)))
            .sum_globally()
    });
    assert_eq!(sums, [15]);
}

#[test]
fn windows_are_those_of_the_time_at_window_into() {
    let windows = output(|pipeline| {
        let numbers = pipeline.create([1, 12]).with_timestamps(|&n| second(n));
        let moved = numbers
            .window_into(Window::sliding(secs(20), secs(10)))
            .with_timestamps(|_| second(500));
        moved
            .sum_globally()
            .map_with(|sum, info| (info.window.start.as_millis() / 1000, sum))
    });
    assert_eq!(windows, [(-10, 1), (0, 13), (10, 12)]);
}

#[test]
fn sessions_merge_although_a_step_has_read_their_windows() {
    let counts = output(|pipeline| {
        let numbers = pipeline.create([1, 3, 9]).with_timestamps(|&n| second(n));
        numbers
            .window_into(Window::sessions(secs(4)))
            .map_with(|_, info| info.window.end)
            .count_globally()
    });
    assert_eq!(counts, [1, 2]);
}

#[test]
fn moving_times_back_holds_the_watermark_within_the_bound() {
    let script = TestStream::new()
        .watermark(second(12))
        .element(9, second(12));
    let moved = |pipeline: &Pipeline, bound| {
        let times = pipeline
            .read(script.clone())
            .with_timestamps_within(bound, |&n| second(n));
        times.window_into(Window::fixed(secs(10))).sum_globally()
    };
    assert_eq!(output(|pipeline| moved(pipeline, secs(3))), [9]);
    insta::assert_snapshot!(failure(|pipeline| moved(pipeline, secs(2)).discard()), @r"
    step `with_timestamps_within` (HERE): it moved an element back from 1970-01-01T00:00:12Z to 1970-01-01T00:00:09Z, beyond the bound of 2s
      help: state a larger bound
    ");
}

#[test]
fn too_late_elements_are_dropped_and_counted_or_kept_or_fatal() {
    let script = TestStream::new()
        .element(1, second(1))
        .watermark(second(25))
        .element(2, second(12))
        .element(4, second(25));
    let window = || Window::sliding(secs(20), secs(10));
    for options in setups() {
        let pipeline = Pipeline::new();
        let sums = pipeline
            .read(script.clone())
            .window_into(window().too_late(TooLate::Drop))
            .sum_globally()
            .collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!(
            (
                sums.take_sorted(),
                report.dropped(),
                report.read,
                report.written
            ),
            (vec![1, 1, 4, 6], 1, 3, 4)
        );
    }

    let kept = output(|pipeline| {
        let (sums, late) = pipeline
            .read(script.clone())
            .window_into(window())
            .with_too_late(|n| n.sum_globally());
        sums.discard();
        late.map(|late| (late.value, late.time, late.window.end))
    });
    assert_eq!(kept, [(2, second(12), second(20))]);

    let fatal = |pipeline: &Pipeline| {
        pipeline
            .read(script.clone())
            .window_into(window())
            .sum_globally()
            .discard()
    };
    insta::assert_snapshot!(failure(fatal), @r"
    step `sum_globally/combine` (HERE): an element at 1970-01-01T00:00:12Z is too late for the window [1970-01-01T00:00:00Z, 1970-01-01T00:00:20Z): the watermark is 1970-01-01T00:00:25Z
      help: raise the allowed lateness or the watermark's lag, or `idle_after` if a split had been silent; or drop and count such elements with `too_late(TooLate::Drop)`, which in a job file is `too_late: drop`; in Rust, `with_too_late` keeps them
    ");
}

#[test]
fn an_element_that_may_have_missed_its_session_is_counted_or_fatal() {
    let script = TestStream::new()
        .element(1, second(0))
        .watermark(second(12))
        .element(2, second(5));
    let sums = |pipeline: &Pipeline, policy| {
        pipeline
            .read(script.clone())
            .window_into(Window::sessions(secs(10)).too_late(policy))
            .sum_globally()
    };
    for options in setups() {
        let pipeline = Pipeline::new();
        let sums = sums(&pipeline, TooLate::Drop).collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!((sums.take_sorted(), report.dropped()), (vec![1, 2], 0));
        assert_eq!(
            report.steps.iter().map(|step| step.stragglers).sum::<u64>(),
            1
        );
    }
    assert!(
        failure(|pipeline| sums(pipeline, TooLate::Fail).discard())
            .contains("a session that has expired")
    );
}

#[derive(Clone, Default)]
struct Lifecycle {
    set_up: Arc<AtomicUsize>,
    torn_down: Arc<AtomicUsize>,
    is_ready: bool,
}

impl DoFn for Lifecycle {
    type Input = u32;
    type Output = Emitter<u32>;

    fn setup(&mut self) -> Result<(), BoxError> {
        self.is_ready = true;
        self.set_up.fetch_add(1, SeqCst);
        Ok(())
    }

    fn process(
        &mut self,
        number: u32,
        _: ElementInfo,
        output: &mut Emitter<u32>,
    ) -> Result<(), BoxError> {
        assert!(self.is_ready);
        output.emit(10_u32.checked_div(number).ok_or("cannot divide by zero")?);
        Ok(())
    }

    fn teardown(&mut self) -> Result<(), BoxError> {
        self.torn_down.fetch_add(1, SeqCst);
        Ok(())
    }
}

#[test]
fn whatever_is_set_up_is_torn_down_once_even_on_failure() {
    for (options, first) in setups().flat_map(|options| [(options.clone(), 1), (options, 0)]) {
        let (pipeline, function) = (Pipeline::new(), Lifecycle::default());
        pipeline.create(first..9).par_do(function.clone()).discard();
        assert_eq!(pipeline.run(&options).is_ok(), first > 0);
        assert!(function.set_up.load(SeqCst) > 0);
        assert_eq!(
            function.set_up.load(SeqCst),
            function.torn_down.load(SeqCst)
        );
    }
}

/// Each element waits for the other two, so the job ends only if three closures run at once.
#[test]
fn the_parallel_runners_really_run_in_parallel() {
    for runner in ["microbatch", "streaming"] {
        let (pipeline, all_three) = (Pipeline::new(), Barrier::new(3));
        let leaders = pipeline
            .create(0..3)
            .filter(move |_| all_three.wait().is_leader())
            .collect();
        pipeline
            .run(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_parallelism(3),
            )
            .unwrap();
        assert_eq!(leaders.take().len(), 1);
    }
}

#[test]
fn steps_are_named_after_their_composites_and_fused_between_shuffles() {
    fn lengths(words: PCollection<&'static str>) -> PCollection<(usize, u64)> {
        words
            .map(str::trim)
            .map(str::len)
            .count_per_element()
            .named("tally")
    }
    let pipeline = Pipeline::new();
    pipeline
        .create(["a"])
        .apply(lengths)
        .keys()
        .apply(|keys: PCollection<usize>| keys.map(|n| n + 1))
        .named("next")
        .discard();
    let plan = pipeline
        .plan(&RunOptions::default().with_parallelism(4))
        .unwrap()
        .describe();
    let stages = plan
        .stages
        .iter()
        .map(|stage| format!("{} x {}\n", stage.parallelism, stage.steps.join(", ")));
    insta::assert_snapshot!(String::from_iter(stages), @r"
    1 x create
    4 x create/spread, lengths/map, lengths/map-2, lengths/tally/pair
    4 x lengths/tally/combine, keys, next/map, discard
    ");
}

#[test]
fn ties_go_by_rank_into_the_last_few_values() {
    let sums = output(|pipeline| {
        let numbers = (0..200).map(|n| n * 73 % 200);
        let halves =
            [0, 1].map(|half| pipeline.create(numbers.clone().filter(move |n| n % 2 == half)));
        let keyed = pipeline
            .flatten(halves)
            .with_timestamps(|&n| second(n / 50))
            .key_by(|_| ());
        let keyed = keyed
            .window_into(Window::fixed(secs(2)))
            .break_ties_by(|&n| n);
        let sums = keyed.trailing_count(3, |a| a.sum(|&n| n)).values();
        sums.filter_map_with(|(n, sum), info| (n % 10 < 3).then_some((n, sum, info.time)))
    });
    let expected = |n: i64| {
        (
            n,
            ((n - 2).max(n / 100 * 100)..=n).sum::<i64>(),
            second(n / 50),
        )
    };
    assert_eq!(
        sums,
        Vec::from_iter((0..200).filter(|n| n % 10 < 3).map(expected))
    );
}

#[test]
fn each_combiner_has_a_global_form() {
    let numbers = |pipeline: &Pipeline| pipeline.create([4_i64, 9, 2]);
    assert_eq!(
        output(|pipeline| numbers(pipeline).min_globally()),
        [Some(2)]
    );
    assert_eq!(
        output(|pipeline| numbers(pipeline).max_globally()),
        [Some(9)]
    );
    assert_eq!(
        output(|pipeline| numbers(pipeline).top_globally(2)),
        [[9, 4]]
    );
    assert_eq!(
        output(|pipeline| numbers(pipeline)
            .mean_globally()
            .map(|mean| mean == Some(5.0))),
        [true]
    );
}
