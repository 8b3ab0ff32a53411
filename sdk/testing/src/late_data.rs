//! "Would late data break this?": searches for an arrival order in which a stream's net result is not the batch's.

use std::fmt::{self, Debug, Display};
use std::time::Duration;

use panewise_sdk::source::{ScriptStep, TestStream};
use panewise_sdk::time::{Timestamp, days, hours, mins, secs};
use panewise_sdk::{Element, ErrorKind, PCollection, Pipeline, Result};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::text::{as_expression, difference};
use super::trial::{Net, flags, options};
use panewise_diagram::short_time;
use panewise_runner::options::RunOptions;

const SEEDS: u64 = 100;

/// A script on which a transform's net result is not what it gives for the same elements as a batch.
///
/// It prints as Rust code, to paste into a test, followed by the difference.
pub struct Counterexample<T> {
    /// The script, from which no one step can be left out.
    pub script: TestStream<T>,
    /// The options under which it fails.
    pub options: RunOptions,
    /// The seed that found it.
    pub seed: u64,
    finding: String,
}

impl<T: Debug> Display for Counterexample<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "this arrival order changes the result (seed {}, {}):\n\nlet script = TestStream::new()",
            self.seed,
            flags(&self.options)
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
        write!(f, ";\n\n{}", self.finding)
    }
}

impl<T: Debug> Debug for Counterexample<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// Asserts that a transform's net result is its batch answer, in a hundred seeded runs that vary the order
/// of the sample, the watermark, the clock, the runner and the batch size. An element may arrive up to
/// `lateness` behind the watermark. A transform that goes by the order of arrival, through `apply_changes` or
/// `latest_per_key`, gets the sample in its own order.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::testing::assert_survives_late_data;
///
/// let sample = [(3, at("12:00")), (4, at("12:04")), (5, at("12:09"))];
/// assert_survives_late_data(sample, mins(10), |points: PCollection<i64>| {
///     points.window_into(Window::sessions(mins(5)).allowed_lateness(mins(10)).retracting()).sum_globally()
/// });
/// ```
///
/// # Panics
/// With the shortest [`Counterexample`] that it finds, or if the pipeline is refused or fails as a batch.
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

/// As [`assert_survives_late_data`], returning what it finds.
pub fn find_late_data_failure<T: Element + Clone + Debug + Sync, U: Element + Debug>(
    sample: impl IntoIterator<Item = (T, Timestamp)>,
    lateness: Duration,
    transform: impl Fn(PCollection<T>) -> PCollection<U>,
) -> Result<Option<Counterexample<T>>> {
    let (sample, direct) = (
        Vec::from_iter(sample),
        options("direct", 1, RunOptions::default().batch_size),
    );
    let net = |script: TestStream<T>, options: &RunOptions| {
        Net::run(
            &|pipeline: &Pipeline| transform(pipeline.read(script.clone())),
            options,
        )
        .map(|net| net.text())
    };
    let elements = Vec::from_iter(
        sample
            .iter()
            .map(|(value, time)| ScriptStep::Element(value.clone(), *time)),
    );
    let pipeline = Pipeline::new();
    transform(pipeline.read(TestStream::new())).discard();
    let is_ordered = pipeline
        .graph()?
        .steps()
        .iter()
        .any(|step| step.needs.order);
    // The batch has its elements in order of time, so that a result that depends on their order shows.
    let batch = |steps: &[ScriptStep<T>]| {
        net(
            TestStream::from_iter(if is_ordered {
                steps.to_vec()
            } else {
                in_time_order(steps)
            })
            .bounded(),
            &direct,
        )
    };
    let compare = |steps: &[ScriptStep<T>], expected: &str, options: &RunOptions| match net(
        steps.iter().cloned().collect(),
        options,
    ) {
        Ok(stream) => Ok((stream != expected).then(|| {
            format!(
                "- as a batch\n+ as this stream\n{}",
                difference(expected, &stream)
            )
        })),
        Err(error) if matches!(error.kind(), ErrorKind::Refused(_)) => Err(error),
        Err(error) => Ok(Some(format!("the stream fails: {error}"))),
    };

    let expected = batch(&elements)?;
    for seed in 0..SEEDS {
        let mut random = SmallRng::seed_from_u64(seed);
        let arrivals = if is_ordered {
            sample.clone()
        } else {
            disordered(sample.clone(), &mut random)
        };
        let steps = random_script(arrivals, lateness, &mut random);
        let runner = ["direct", "microbatch", "streaming"][seed as usize % 3];
        let mut options = options(
            runner,
            random.random_range(1..=3),
            [1, 3, 4096][random.random_range(0..3_usize)],
        );
        let Some(mut finding) = compare(&steps, &expected, &options)? else {
            continue;
        };
        if let Some(simpler) = compare(&steps, &expected, &direct)? {
            (options, finding) = (direct.clone(), simpler);
        }
        let steps = shrink(steps, |steps| {
            let found = batch(steps).and_then(|expected| compare(steps, &expected, &options));
            found.ok().flatten().map(|found| finding = found).is_some()
        });
        return Ok(Some(Counterexample {
            script: steps.into_iter().collect(),
            options,
            seed,
            finding,
        }));
    }
    Ok(None)
}

fn in_time_order<T: Clone>(steps: &[ScriptStep<T>]) -> Vec<ScriptStep<T>> {
    let mut steps = steps.to_vec();
    steps.sort_by_key(
        |(ScriptStep::Element(_, time) | ScriptStep::Watermark(time) | ScriptStep::Clock(time))| {
            *time
        },
    );
    steps
}

/// Disorder within runs, which span anything from two elements to all.
fn disordered<T>(mut sample: Vec<(T, Timestamp)>, random: &mut SmallRng) -> Vec<(T, Timestamp)> {
    sample.sort_by_key(|&(_, time)| time);
    let run = random.random_range(2..=sample.len().max(1) * 2);
    sample.chunks_mut(run).for_each(|run| run.shuffle(random));
    sample
}

fn random_script<T>(
    sample: Vec<(T, Timestamp)>,
    lateness: Duration,
    random: &mut SmallRng,
) -> Vec<ScriptStep<T>> {
    let mut earliest_to_come = vec![Timestamp::MAX; sample.len() + 1];
    for (position, &(_, time)) in sample.iter().enumerate().rev() {
        earliest_to_come[position] = earliest_to_come[position + 1].min(time);
    }
    let (mut steps, mut watermark, mut clock) = (Vec::new(), Timestamp::MIN, Timestamp::EPOCH);
    for ((value, time), earliest) in sample.into_iter().zip(earliest_to_come) {
        let next = earliest
            + [Duration::ZERO, lateness / 2, lateness, lateness][random.random_range(0..4_usize)];
        if next > watermark && random.random() {
            watermark = next;
            steps.push(ScriptStep::Watermark(watermark));
        }
        steps.push(ScriptStep::Element(value, time));
        if random.random_ratio(1, 3) {
            clock = clock + [secs(1), mins(1), hours(1), days(1)][random.random_range(0..4_usize)];
            steps.push(ScriptStep::Clock(clock));
        }
    }
    steps
}

/// Leaves out runs of steps, ever shorter, for as long as the script still fails.
fn shrink<S: Clone>(mut steps: Vec<S>, mut fails: impl FnMut(&[S]) -> bool) -> Vec<S> {
    let mut run = steps.len().div_ceil(2).max(1);
    loop {
        let (before, mut start) = (steps.len(), 0);
        while start < steps.len() {
            let shorter = [&steps[..start], &steps[steps.len().min(start + run)..]].concat();
            if fails(&shorter) {
                steps = shorter
            } else {
                start += run
            }
        }
        if run == 1 && steps.len() == before {
            return steps;
        }
        run = run.div_ceil(2);
    }
}
