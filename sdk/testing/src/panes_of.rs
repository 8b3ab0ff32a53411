//! Runs a script on every local runner, and checks that the runners agree.
//!
//! Runs are compared pane by pane if the transform's panes are deterministic. Otherwise they are
//! compared by their *net result*: the values that are current (not retracted) at the end.
//!
//! A *script* is a test input: a list of elements, watermarks and advances of processing time, each
//! called a *step* or a *cause*. The *local runners* are `direct`, `microbatch` and `streaming`. A
//! *sheet* holds a run's panes as text, and a *transcript* is a sheet with the panes themselves. A
//! *grouping* is a transform that groups by key and window. A *retraction* is a flagged copy of an
//! earlier pane, which cancels that pane. An element is *too late* if its window had expired.

use std::fmt::Debug;

use panewise_diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise_runner::options::RunOptions;
use panewise_sdk::operator::DroppedElement;
use panewise_sdk::source::{Inputs, Script, ScriptStep, TestStream};
use panewise_sdk::{Element, Error, ErrorKind, PCollection, Pipeline, Result};
use serde_json::Value;

use crate::script_run::{BuildTest, NetResult, ScriptRun, as_flags, run_options};
use crate::simulation::stepwise;
use crate::text::{diff, key_and_value, unquoted};
use crate::transcript::Transcript;

/// The methods that run a script through a transform.
pub trait PanesOf {
    /// The transform's argument: a collection, or the [`Inputs`] of a [`Script`], which is a script
    /// with several named inputs.
    type Input;

    /// Returns the transcript of the direct runner, and checks that the other local runners agree.
    ///
    /// The runners must emit the same panes. But if the transform has several groupings or stateful
    /// steps, a flatten, a reshuffle, an async step or a step with two inputs, its panes are not
    /// deterministic, and the runners need only give the same net result. Some transforms, such as
    /// `with_panes` and `upserts`, turn panes and retractions into ordinary records that describe
    /// each change. Their output is a changelog, and has no net result. If such a transform's panes
    /// are not deterministic either, the runners need only succeed.
    ///
    /// # Panics
    /// If the pipeline fails validation or fails to run, or if the runners disagree.
    #[track_caller]
    fn panes_of<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) -> Transcript<U> {
        match self.try_panes_of(transform) {
            Ok(transcript) => transcript,
            Err(error) => panic!("{error}"),
        }
    }

    /// Does the same as [`panes_of`](Self::panes_of), but returns an error in place of a panic.
    fn try_panes_of<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) -> Result<Transcript<U>> {
        let (read, causes) = self.reader_and_causes();
        compare_runners(&|pipeline: &Pipeline| transform(read(pipeline)), &causes)
    }

    /// Asserts that crashes do not change a transform's output.
    ///
    /// The job crashes after every step of the script, and is restored from a checkpoint with
    /// another runner and parallelism. Its panes must equal the panes of a run without crashes. If
    /// the panes are not deterministic, the net results must be equal.
    ///
    /// This check finds state that is missing from checkpoints, such as a field that serde skips or
    /// a counter in a `DoFn`.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// let visits = TestStream::new()
    ///     .element('a', at("12:00"))
    ///     .watermark(at("12:20"))
    ///     .element('a', at("12:05"));
    /// let sessions = Window::sessions(mins(10)).allowed_lateness(hours(1)).retracting();
    /// visits.assert_survives_crashes(|visits| {
    ///     visits.window_into(sessions.clone()).count_per_element()
    /// });
    /// ```
    ///
    /// # Panics
    /// If the pipeline fails validation or fails to run, if the crashes change its output, or if it
    /// has neither deterministic panes nor a net result.
    #[track_caller]
    fn assert_survives_crashes<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) {
        if let Err(error) = self.try_survive_crashes(transform) {
            panic!("{error}");
        }
    }

    /// Does the same as [`assert_survives_crashes`](Self::assert_survives_crashes), but returns an
    /// error in place of a panic.
    fn try_survive_crashes<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) -> Result<()> {
        let (read, causes) = self.reader_and_causes();
        compare_with_crashes(&|pipeline: &Pipeline| transform(read(pipeline)), &causes)
    }

    /// Returns a function that adds the script to a pipeline, and the script's steps as a
    /// transcript shows them.
    #[doc(hidden)]
    fn reader_and_causes(&self) -> (impl Fn(&Pipeline) -> Self::Input, Vec<Cause>);
}

/// Converts a script step, whose element is `Debug` text, to the form that a transcript shows.
fn to_cause(input: Option<&'static str>, step: &ScriptStep<String>) -> Cause {
    Cause {
        input,
        step: step.map(|text| key_and_value(text)),
    }
}

impl<T: Element + Clone + Debug + Sync> PanesOf for TestStream<T> {
    type Input = PCollection<T>;

    fn reader_and_causes(&self) -> (impl Fn(&Pipeline) -> PCollection<T>, Vec<Cause>) {
        let script = if self.is_bounded() {
            // A bounded input ignores watermarks and processing time, so the transcript leaves them
            // out.
            let elements = self
                .steps()
                .iter()
                .filter(|step| matches!(step, ScriptStep::Element(..)));
            elements.cloned().collect::<Self>().bounded()
        } else {
            self.clone()
        };
        let causes = script
            .steps()
            .iter()
            .map(|step| to_cause(None, &step.map(|value| format!("{value:?}"))))
            .collect();
        let read = move |pipeline: &Pipeline| pipeline.read(script.clone());
        (read, causes)
    }
}

impl PanesOf for Script {
    type Input = Inputs;

    fn reader_and_causes(&self) -> (impl Fn(&Pipeline) -> Inputs, Vec<Cause>) {
        let causes = self.steps().map(|(input, step)| to_cause(input, &step));
        (|pipeline: &Pipeline| self.read(pipeline), causes.collect())
    }
}

/// The order of a sheet's lines within one script step and key.
#[derive(Clone, Copy)]
enum LineOrder {
    /// The order of [`Sheet::sort`], which is the same on every runner.
    Canonical,
    /// The order in which the lines were emitted.
    Emitted,
}

/// Returns the panes and the too-late elements of a run as a sheet.
fn to_sheet<U: Debug>(script_run: &ScriptRun<U>, causes: &[Cause], order: LineOrder) -> Sheet {
    // A run's `records` are its panes and retractions, each with the script step that caused it.
    let mut pane_lines = Vec::new();
    for record in &script_run.records {
        let (key, value) = key_and_value(&format!("{:?}", record.pane.value));
        let entry = Entry::Pane(record.pane.as_ref().map(|_| value));
        pane_lines.push(Line {
            step: record.step,
            key,
            entry,
        });
    }
    let is_keyed = pane_lines.iter().all(|line| !line.key.is_empty());
    let too_late_lines = script_run
        .dropped
        .iter()
        .map(|dropped| too_late_line(dropped, is_keyed));
    let mut sheet = Sheet {
        causes: causes.into(),
        lines: too_late_lines.chain(pane_lines).collect(),
        times: TimeStyle::Clock,
    };
    match order {
        LineOrder::Canonical => sheet.sort(),
        LineOrder::Emitted => sheet
            .lines
            .sort_by(|a, b| (a.step, &a.key).cmp(&(b.step, &b.key))),
    }
    sheet
}

/// Returns the line of a dropped element. Unless the output `is_keyed`, the table has no column for
/// keys, so the element's key is shown as part of its value.
fn too_late_line(dropped: &DroppedElement, is_keyed: bool) -> Line {
    let json_text = |json: Value| {
        if json.is_null() {
            String::new()
        } else {
            json.to_string()
        }
    };
    let (key, value) = dropped.element().unwrap_or_default();
    let mut key = unquoted(&json_text(key)).to_owned();
    let mut value = json_text(value);
    if !is_keyed {
        value = format!("{key} {value}").trim().to_owned();
        key.clear();
    }
    let entry = Entry::TooLate {
        value,
        time: dropped.time,
        window: dropped.window,
    };
    Line {
        step: dropped.step,
        key,
        entry,
    }
}

/// Returns the options of the run with which all other runs are compared.
fn reference_options() -> RunOptions {
    // The numbers are the parallelism and the batch size.
    run_options("direct", 1, 1)
}

/// Checks that a run which crashes after every script step has the output of a run without crashes.
fn compare_with_crashes<U: Element + Debug>(
    build: BuildTest<'_, U>,
    causes: &[Cause],
) -> Result<()> {
    let mut unbroken = ScriptRun::run(build, &reference_options())?;
    // `stepwise::run` crashes and restores the job after every step.
    let crashed = stepwise::run(build)?;
    let unbroken_net = NetResult::run(build, &reference_options());

    if unbroken.has_deterministic_panes() {
        // The run with crashes does not list its too-late elements.
        unbroken.dropped.clear();
        let table = |script_run| to_sheet(script_run, causes, LineOrder::Canonical).to_string();
        return check_unchanged_by_crashes("panes", &table(&unbroken), &table(&crashed));
    }
    let unbroken_net = unbroken_net.map_err(|error| {
        error.context("the panes are not deterministic, so only a net result could be compared")
    })?;
    let crashed_net = NetResult::run_with(build, &stepwise::run)?;
    check_unchanged_by_crashes("net result", &unbroken_net.text(), &crashed_net.text())
}

/// Fails if the texts of two outputs differ. `subject` says what the texts show.
fn check_unchanged_by_crashes(subject: &str, unbroken: &str, crashed: &str) -> Result<()> {
    if unbroken == crashed {
        return Ok(());
    }
    let message = format!(
        "crashes change the {subject}\n- unbroken\n+ crashed after every step\n{}",
        diff(unbroken, crashed)
    );
    Err(Error::failed(message.trim_end()).help(
        "a checkpoint holds only accumulators and panes, as serde sees them; look for a skipped \
         field, or for state in a closure or `DoFn`",
    ))
}

/// Checks that the other runners agree with the direct runner, and returns the direct runner's
/// transcript.
fn compare_runners<U: Element + Debug>(
    build: BuildTest<'_, U>,
    causes: &[Cause],
) -> Result<Transcript<U>> {
    let reference = ScriptRun::run(build, &reference_options())?;
    let is_deterministic = reference.has_deterministic_panes();
    let expected_table = to_sheet(&reference, causes, LineOrder::Canonical).to_string();
    let net = NetResult::run(build, &reference_options());

    for options in other_runner_options(&reference) {
        let add_flags =
            |error: Error| error.context(format_args!("under {} only", as_flags(&options)));
        if is_deterministic {
            let script_run = ScriptRun::run(build, &options).map_err(add_flags)?;
            let table = to_sheet(&script_run, causes, LineOrder::Canonical).to_string();
            check_runner_agrees("panes", &options, &expected_table, &table)?;
        } else if let Ok(expected) = &net {
            let actual = NetResult::run(build, &options).map_err(add_flags)?;
            check_runner_agrees("net results", &options, &expected.text(), &actual.text())?;
        } else {
            // There is nothing to compare, so the run need only succeed.
            ScriptRun::run(build, &options).map_err(add_flags)?;
        }
    }

    // A validation error (`Refused`) only means that the output has no net result. Any other error,
    // such as a retraction that matches no pane, is a bug in the transform.
    let net = match net {
        Err(error) if !matches!(error.kind(), ErrorKind::Refused(_)) => return Err(error),
        net => net,
    };
    // Sorting puts each retraction before its replacement. A changelog step, such as `with_panes`,
    // turns retractions and panes into ordinary records, which sorting cannot tell apart, so they
    // keep the order in which they were emitted.
    let order = if is_deterministic && reference.count_steps(&["changelog"]) == 0 {
        LineOrder::Canonical
    } else {
        LineOrder::Emitted
    };
    Ok(Transcript {
        sheet: to_sheet(&reference, causes, order),
        records: reference.records,
        net,
    })
}

/// Returns the options of the runs that are compared with the reference run.
fn other_runner_options<U>(reference: &ScriptRun<U>) -> [RunOptions; 4] {
    // Large batches change how inputs interleave. That matters to a transform with two inputs.
    // After a flatten, the interleaving could also let a too-late element arrive before the
    // watermark that expires its window. `exceeded_lateness` says that the reference run had such
    // an element.
    let has_flatten = reference.count_steps(&["flatten"]) > 0;
    let depends_on_interleaving =
        reference.has_two_inputs() || (has_flatten && reference.exceeded_lateness);
    let max_batch_size = if depends_on_interleaving {
        1
    } else {
        RunOptions::default().batch_size
    };
    [
        run_options("microbatch", 1, 1),
        run_options("microbatch", 3, max_batch_size),
        run_options("streaming", 1, max_batch_size),
        run_options("streaming", 3, 1),
    ]
}

/// Fails if `actual`, the output under `options`, differs from the direct runner's output.
/// `subject` says what the texts show.
fn check_runner_agrees(
    subject: &str,
    options: &RunOptions,
    expected: &str,
    actual: &str,
) -> Result<()> {
    if expected == actual {
        return Ok(());
    }
    let message = format!(
        "the runners give different {subject}\n- --runner direct\n+ {}\n{}",
        as_flags(options),
        diff(expected, actual)
    );
    Err(Error::failed(message.trim_end()).help(
        "values are compared by their `Debug` text; look for a closure or combiner that depends on \
         order, chance or the machine's time, for a `HashMap`, or for floats that need rounding",
    ))
}
