use std::error::Error as _;
use std::num::ParseIntError;

use panewise::ErrorKind;
use panewise::prelude::*;

use crate::support::{failure, failure_on, setups};

#[test]
fn an_error_in_a_closure_names_the_step_and_its_line() {
    for options in setups() {
        let pipeline = Pipeline::new();
        let line = line!() + 1;
        let numbers = pipeline.create(["1", "x"]).try_map(str::parse::<u8>);
        numbers.named("parse").sum_globally().discard();
        let error = pipeline.run(&options).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!(
                "step `parse` ({}:{line}): invalid digit found in string",
                file!()
            )
        );
        assert!(error.source().unwrap().is::<ParseIntError>());
    }
}

#[test]
fn a_panic_ends_a_job_whose_input_never_would() {
    let message = failure(|pipeline| {
        let endless = pipeline
            .read(FromStream::new(futures::stream::iter(0..)))
            .reshuffle();
        endless
            .map(|n: u64| assert!(n != 99, "met {n}"))
            .for_each(drop);
    });
    assert_eq!(message, "step `map` (HERE): panicked: met 99");
}

#[test]
fn a_panic_in_an_iterator_is_not_taken_for_its_end() {
    let items = || (0..9).inspect(|&n| assert!(n < 5, "broke"));
    assert_eq!(
        failure(|pipeline| pipeline.create(items()).discard()),
        "step `create` (HERE): panicked: broke"
    );
    assert_eq!(
        failure(|pipeline| pipeline.read(LiveIter::new(items())).discard()),
        "step `read` (HERE): panicked: broke"
    );
}

#[test]
fn a_partition_that_does_not_exist_is_an_error() {
    let message = failure(|pipeline| {
        pipeline
            .create([2])
            .partition::<2>(|&n| n)
            .into_iter()
            .for_each(PCollection::discard)
    });
    assert_eq!(
        message,
        "step `partition` (HERE): there is no partition 2\n  help: return a number below 2"
    );
}

#[test]
fn an_event_time_beyond_every_window_is_an_error() {
    let message = failure(|pipeline| {
        let times = pipeline
            .create([1])
            .with_timestamps(|_| Timestamp::from_secs(i64::MAX));
        times
            .window_into(Window::fixed(secs(1)))
            .count_globally()
            .discard();
    });
    assert!(message.contains("assigned an element at +inf"), "{message}");
}

#[test]
fn an_iterator_cannot_be_run_twice() {
    let pipeline = Pipeline::new();
    pipeline.create([1]).discard();
    pipeline.run(&RunOptions::default()).unwrap();
    assert!(
        pipeline
            .run(&RunOptions::default())
            .unwrap_err()
            .to_string()
            .contains("used up")
    );
}

#[test]
fn a_closed_output_ends_the_job_and_is_an_error_only_if_another_is_left_incomplete() {
    for options in setups() {
        let pipeline = Pipeline::new();
        drop(pipeline.create(0_u64..).into_stream());
        assert_eq!(
            pipeline.spawn(&options).unwrap().wait().unwrap().ending,
            Ending::OutputClosed
        );

        let pipeline = Pipeline::new();
        let numbers = pipeline.create(0_u64..);
        numbers.clone().for_each(drop);
        drop(numbers.into_stream());
        assert_eq!(
            pipeline.spawn(&options).unwrap().wait().unwrap_err().kind(),
            ErrorKind::OutputClosed
        );
        assert_eq!(
            pipeline.run(&options).unwrap_err().kind(),
            ErrorKind::Refused("needs_spawn")
        );
    }
}

#[test]
fn options_out_of_range_are_refused_together() {
    let options = RunOptions::default()
        .with_parallelism(129)
        .with_batch_size(0)
        .with_buffer(0);
    insta::assert_snapshot!(failure_on(&options, |_| {}), @r"
    --parallelism cannot be 129
      help: give a number from 1 to 128
    --batch-size cannot be 0
      help: give a number from 1 to 16777216
    --buffer cannot be 0
      help: give a number from 1 to 65536
    ");
    let message = failure_on(&RunOptions::default().with_runner("spark"), |_| {});
    assert!(
        message.starts_with("there is no runner `spark`\n  help: give --runner one of `direct`, "),
        "{message}"
    );
}
