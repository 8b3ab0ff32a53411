//! Searches for an arrival order in which a stream gives a different net result than the same
//! elements give as a bounded input.
//!
//! The *net result* is the set of values that are current when the input ends, after retractions
//! (flagged copies of earlier panes) have cancelled those panes.
//!
//! A *batch* here is a run with bounded input. A *script* is a stream's input as a list of *steps*:
//! elements, watermarks and advances of processing time (`Clock`). The *sample* is the user's list
//! of elements with their event times. The *batch size* is a different matter: it is the number of
//! elements that move between the pipeline's transforms as a unit.

use std::fmt::{self, Debug, Display};
use std::time::Duration;

use panewise_diagram::short_time;
use panewise_runner::options::RunOptions;
use panewise_sdk::source::{ScriptStep, TestStream};
use panewise_sdk::time::{Timestamp, days, hours, mins, secs};
use panewise_sdk::{Element, ErrorKind, PCollection, Pipeline, Result};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::script_run::{NetResult, RUNNERS, as_flags, run_options};
use crate::text::{as_expression, diff};

/// The number of random scripts that are tried.
const SEED_COUNT: u64 = 100;

/// A script for which a transform's net result differs from its result for the same elements as a
/// batch.
///
/// A counterexample prints as Rust code that can be pasted into a test, followed by the difference.
#[non_exhaustive]
pub struct Counterexample<T> {
    /// The script. It is minimal: without any one of its steps, the results would agree.
    pub script: TestStream<T>,
    /// The options under which the results differ.
    pub options: RunOptions,
    /// The seed of the random script that was shrunk to this script.
    pub seed: u64,
    /// The difference between the results, or the stream's error, as text.
    mismatch: String,
}

impl<T: Debug> Display for Counterexample<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "this arrival order changes the result (seed {}, {}):\n\nlet script = TestStream::new()",
            self.seed,
            as_flags(&self.options)
        )?;
        for step in self.script.steps() {
            let (call, time) = match step {
                ScriptStep::Element(value, time) => (
                    format!("element({}, ", as_expression(&format!("{value:?}"))),
                    time,
                ),
                ScriptStep::Watermark(time) => ("watermark(".into(), time),
                ScriptStep::Clock(time) => ("clock(".into(), time),
            };
            write!(f, "\n    .{call}at(\"{}\"))", short_time(*time))?;
        }
        write!(f, ";\n\n{}", self.mismatch)
    }
}

impl<T: Debug> Debug for Counterexample<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// Asserts that a transform gives the same net result on a disordered stream as on a batch.
///
/// A hundred seeded runs vary the order of the sample, the watermark, processing time, the runner
/// and the batch size. An element may arrive up to `lateness` behind the watermark. The sample
/// keeps its order if the transform depends on the order of arrival, as `apply_changes` (which
/// turns a log of changes into elements and retractions) and `latest_per_key` do.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::testing::assert_survives_late_data;
///
/// let sample = [(3, at("12:00")), (4, at("12:04")), (5, at("12:09"))];
/// assert_survives_late_data(sample, mins(10), |points: PCollection<i64>| {
///     let sessions = Window::sessions(mins(5)).allowed_lateness(mins(10)).retracting();
///     points.window_into(sessions).sum_globally()
/// });
/// ```
///
/// # Panics
/// With the shortest [`Counterexample`] that the search finds, or if the pipeline fails validation
/// or fails as a batch.
#[track_caller]
pub fn assert_survives_late_data<T: Element + Clone + Debug + Sync, U: Element + Debug>(
    sample: impl IntoIterator<Item = (T, Timestamp)>,
    lateness: Duration,
    transform: impl Fn(PCollection<T>) -> PCollection<U>,
) {
    match find_late_data_failure(sample, lateness, transform) {
        Ok(None) => {}
        Ok(Some(counterexample)) => panic!("{counterexample}"),
        Err(error) => panic!("{error}"),
    }
}

/// Runs the search of [`assert_survives_late_data`], and returns the counterexample or the error in
/// place of a panic.
pub fn find_late_data_failure<T: Element + Clone + Debug + Sync, U: Element + Debug>(
    sample: impl IntoIterator<Item = (T, Timestamp)>,
    lateness: Duration,
    transform: impl Fn(PCollection<T>) -> PCollection<U>,
) -> Result<Option<Counterexample<T>>> {
    let sample: Vec<_> = sample.into_iter().collect();
    let subject = TransformUnderTest::new(&transform)?;
    let elements: Vec<_> = sample
        .iter()
        .map(|(value, time)| ScriptStep::Element(value.clone(), *time))
        .collect();
    let expected = subject.batch_result(&elements)?;

    for seed in 0..SEED_COUNT {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut arrivals = sample.clone();
        if !subject.needs_order {
            disorder(&mut arrivals, &mut random);
        }
        let steps = random_script(arrivals, lateness, &mut random);
        let parallelism = random.random_range(1..=3);
        let batch_size = [1, 3, 4096][random.random_range(0..3_usize)];
        let mut options = run_options(RUNNERS[seed as usize % 3], parallelism, batch_size);
        let Some(mut mismatch) = subject.stream_mismatch(&steps, &expected, &options)? else {
            continue;
        };

        // A counterexample is simpler to debug on the direct runner, which uses one thread.
        if let Some(on_direct) = subject.stream_mismatch(&steps, &expected, &direct_options())? {
            options = direct_options();
            mismatch = on_direct;
        }
        let steps = shrink(steps, |steps| {
            if let Ok(expected) = subject.batch_result(steps)
                && let Ok(Some(found)) = subject.stream_mismatch(steps, &expected, &options)
            {
                mismatch = found;
                return true;
            }
            false
        });
        let script = steps.into_iter().collect();
        return Ok(Some(Counterexample {
            script,
            options,
            seed,
            mismatch,
        }));
    }
    Ok(None)
}

fn direct_options() -> RunOptions {
    run_options("direct", 1, RunOptions::default().batch_size)
}

/// The user's transform, which can be run as a batch or as a stream.
struct TransformUnderTest<'a, T, U> {
    transform: &'a dyn Fn(PCollection<T>) -> PCollection<U>,
    /// Whether any part of the transform declares that it depends on the order of arrival.
    needs_order: bool,
}

impl<'a, T: Element + Clone + Debug + Sync, U: Element + Debug> TransformUnderTest<'a, T, U> {
    fn new(transform: &'a dyn Fn(PCollection<T>) -> PCollection<U>) -> Result<Self> {
        let pipeline = Pipeline::new();
        transform(pipeline.read(TestStream::new())).discard();
        let needs_order = pipeline
            .graph()?
            .steps()
            .iter()
            .any(|step| step.needs.order);
        Ok(Self {
            transform,
            needs_order,
        })
    }

    /// Runs a script, and returns the net result as text.
    fn net_result(&self, script: TestStream<T>, options: &RunOptions) -> Result<String> {
        let build = |pipeline: &Pipeline| (self.transform)(pipeline.read(script.clone()));
        Ok(NetResult::run(&build, options)?.text())
    }

    /// Runs the elements of a script as a batch, and returns the net result as text.
    fn batch_result(&self, steps: &[ScriptStep<T>]) -> Result<String> {
        let mut steps = steps.to_vec();
        // Sorting the batch by time exposes a result that depends on the order of arrival.
        if !self.needs_order {
            steps.sort_by_key(time_of);
        }
        let script: TestStream<T> = steps.into_iter().collect();
        self.net_result(script.bounded(), &direct_options())
    }

    /// Runs a script as a stream. Describes the mismatch if the stream fails, or if its net result
    /// is not `expected`. Returns an error only if the pipeline fails validation.
    fn stream_mismatch(
        &self,
        steps: &[ScriptStep<T>],
        expected: &str,
        options: &RunOptions,
    ) -> Result<Option<String>> {
        match self.net_result(steps.iter().cloned().collect(), options) {
            Ok(actual) if actual == expected => Ok(None),
            Ok(actual) => {
                let difference = diff(expected, &actual);
                Ok(Some(format!(
                    "- as a batch\n+ as this stream\n{difference}"
                )))
            }
            // `Refused` is the kind of a validation error.
            Err(error) if matches!(error.kind(), ErrorKind::Refused(_)) => Err(error),
            Err(error) => Ok(Some(format!("the stream fails: {error}"))),
        }
    }
}

fn time_of<T>(step: &ScriptStep<T>) -> Timestamp {
    match step {
        ScriptStep::Element(_, time) | ScriptStep::Watermark(time) | ScriptStep::Clock(time) => {
            *time
        }
    }
}

/// Sorts the sample by time, and then shuffles it within chunks. The size of the chunks is random,
/// from two elements to the whole sample.
fn disorder<T>(sample: &mut [(T, Timestamp)], random: &mut SmallRng) {
    sample.sort_by_key(|&(_, time)| time);
    let chunk_len = random.random_range(2..=sample.len().max(1) * 2);
    for chunk in sample.chunks_mut(chunk_len) {
        chunk.shuffle(random);
    }
}

/// Returns a script with the sample's elements in the given order, and with random advances of the
/// watermark and of processing time. No element is more than `lateness` behind the watermark.
fn random_script<T>(
    sample: Vec<(T, Timestamp)>,
    lateness: Duration,
    random: &mut SmallRng,
) -> Vec<ScriptStep<T>> {
    // For each position, the earliest event time at that position or after it.
    let mut earliest_remaining = vec![Timestamp::MAX; sample.len() + 1];
    for (position, &(_, time)) in sample.iter().enumerate().rev() {
        earliest_remaining[position] = earliest_remaining[position + 1].min(time);
    }
    let mut steps = Vec::new();
    let mut watermark = Timestamp::MIN;
    let mut processing_time = Timestamp::EPOCH;
    for ((value, time), earliest) in sample.into_iter().zip(earliest_remaining) {
        // An overshoot is how far the watermark passes the earliest element that is still to come.
        let overshoots = [Duration::ZERO, lateness / 2, lateness, lateness];
        let next_watermark = earliest + overshoots[random.random_range(0..4_usize)];
        if next_watermark > watermark && random.random() {
            watermark = next_watermark;
            steps.push(ScriptStep::Watermark(watermark));
        }
        steps.push(ScriptStep::Element(value, time));
        if random.random_ratio(1, 3) {
            let advances = [secs(1), mins(1), hours(1), days(1)];
            processing_time = processing_time + advances[random.random_range(0..4_usize)];
            steps.push(ScriptStep::Clock(processing_time));
        }
    }
    steps
}

/// Removes ever shorter chunks of steps from a failing script, for as long as the script still
/// fails.
fn shrink<S: Clone>(mut steps: Vec<S>, mut fails: impl FnMut(&[S]) -> bool) -> Vec<S> {
    let mut chunk_len = steps.len().div_ceil(2).max(1);
    loop {
        let len_before = steps.len();
        let mut start = 0;
        while start < steps.len() {
            let end = steps.len().min(start + chunk_len);
            let shorter = [&steps[..start], &steps[end..]].concat();
            if fails(&shorter) {
                steps = shorter;
            } else {
                start = end;
            }
        }
        if chunk_len == 1 && steps.len() == len_before {
            return steps;
        }
        chunk_len = chunk_len.div_ceil(2);
    }
}
