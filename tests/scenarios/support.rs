use std::fmt::Debug;

use panewise::Element;
use panewise::prelude::*;

pub(crate) const RUNNERS: [&str; 3] = ["direct", "microbatch", "streaming"];

/// Each runner with one worker, and with several and the smallest batches and queues.
pub(crate) fn setups() -> impl Iterator<Item = RunOptions> {
    RUNNERS.into_iter().flat_map(|runner| {
        let options = RunOptions::default()
            .with_runner(runner)
            .with_batch_interval(millis(1));
        [
            options.clone().with_parallelism(1),
            options
                .with_parallelism(3)
                .with_batch_size(2)
                .with_buffer(1),
        ]
    })
}

/// The sorted output of a pipeline, which must be the same in every setup.
#[track_caller]
pub(crate) fn output<T: Element + Ord + Debug>(
    build: impl Fn(&Pipeline) -> PCollection<T>,
) -> Vec<T> {
    let mut agreed = None;
    for options in setups() {
        let pipeline = Pipeline::new();
        let output = build(&pipeline).collect_local();
        pipeline.run(&options).unwrap();
        let output = output.take_sorted();
        match &agreed {
            Some(agreed) => assert_eq!(&output, agreed, "{options:?}"),
            None => agreed = Some(output),
        }
    }
    agreed.unwrap()
}

/// The message with which a pipeline fails, which must be the same in every setup.
#[track_caller]
pub(crate) fn failure(build: impl Fn(&Pipeline)) -> String {
    let mut messages = Vec::from_iter(setups().map(|options| failure_on(&options, &build)));
    messages.dedup();
    assert_eq!(messages.len(), 1, "{messages:#?}");
    messages.remove(0)
}

#[track_caller]
pub(crate) fn failure_on(options: &RunOptions, build: impl Fn(&Pipeline)) -> String {
    let pipeline = Pipeline::new();
    build(&pipeline);
    message(&pipeline.run(options).unwrap_err())
}

/// An error's text with its source lines blanked, so that editing a test leaves snapshots alone. A
/// place outside the tests stays, and shows up as a difference.
pub(crate) fn message(error: &impl ToString) -> String {
    let text = error.to_string().replace('\\', "/");
    let mut parts = text.split("(tests/scenarios/");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |text, part| {
        format!("{text}(HERE){}", part.split_once(')').unwrap().1)
    })
}

/// Waits for something that a running job is sure to do.
#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    assert!(
        (0..30_000).any(|_| holds() || (std::thread::sleep(millis(2)), false).1),
        "it never happened"
    );
}
