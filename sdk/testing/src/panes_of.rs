//! Runs a script on every local runner, and holds them to one answer.

use std::fmt::Debug;

use panewise_sdk::source::{Inputs, Script, ScriptStep, TestStream};
use panewise_sdk::{Element, Error, PCollection, Pipeline, Result};
use serde_json::Value;

use super::simulation::stepwise;
use super::text::{difference, key_and_value, unquoted};
use super::transcript::Transcript;
use super::trial::{Build, Net, Trial, flags, options};
use panewise_diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise_runner::options::RunOptions;

/// Runs a script through a transform.
pub trait PanesOf {
    /// What the transform is given: a collection, or for a [`Script`] its [`Inputs`].
    type Input;

    /// The transcript of the direct runner, which the other local runners must agree with.
    ///
    /// They must give the same panes. If the transform has several groupings, a flatten or a reshuffle, its
    /// panes are not fixed, and they must give the same net result. If it has none, as after `with_panes` or
    /// `upserts`, they must only succeed.
    ///
    /// # Panics
    /// If the pipeline is refused or fails, or if the runners disagree.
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

    /// As [`panes_of`](Self::panes_of), with an error in place of a panic.
    fn try_panes_of<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) -> Result<Transcript<U>> {
        let (read, causes) = self.played();
        agree(&|pipeline: &Pipeline| transform(read(pipeline)), causes)
    }

    /// Crashes the job after every step of the script, and restores it from a checkpoint on another runner and
    /// parallelism. Its panes, or its net result if those are not fixed, must be an unbroken run's.
    ///
    /// It finds state that a checkpoint does not hold, such as a field that serde skips or a count in a `DoFn`.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// let visits = TestStream::new().element('a', at("12:00")).watermark(at("12:20")).element('a', at("12:05"));
    /// let sessions = Window::sessions(mins(10)).allowed_lateness(hours(1)).retracting();
    /// visits.assert_survives_crashes(|visits| visits.window_into(sessions.clone()).count_per_element());
    /// ```
    ///
    /// # Panics
    /// If the pipeline is refused or fails, if the crashes change its output, or if it has neither fixed panes nor a
    /// net result.
    #[track_caller]
    fn assert_survives_crashes<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) {
        if let Err(error) = self.try_survive_crashes(transform) {
            panic!("{error}");
        }
    }

    /// As [`assert_survives_crashes`](Self::assert_survives_crashes), with an error in place of a panic.
    fn try_survive_crashes<U: Element + Debug>(
        &self,
        transform: impl Fn(Self::Input) -> PCollection<U>,
    ) -> Result<()> {
        let (read, causes) = self.played();
        survive(&|pipeline: &Pipeline| transform(read(pipeline)), &causes)
    }

    /// The means to add the script to a pipeline, and its steps as a transcript shows them.
    #[doc(hidden)]
    fn played(&self) -> (impl Fn(&Pipeline) -> Self::Input, Vec<Cause>);
}

fn cause(input: Option<&'static str>, step: &ScriptStep<String>) -> Cause {
    Cause {
        input,
        step: step.map(|text| key_and_value(text)),
    }
}

impl<T: Element + Clone + Debug + Sync> PanesOf for TestStream<T> {
    type Input = PCollection<T>;

    fn played(&self) -> (impl Fn(&Pipeline) -> PCollection<T>, Vec<Cause>) {
        // The steps that a batch skips are not shown.
        let elements = self
            .steps()
            .iter()
            .filter(|step| matches!(step, ScriptStep::Element(..)));
        let script = if self.is_bounded() {
            Self::from_iter(elements.cloned()).bounded()
        } else {
            self.clone()
        };
        let causes = script
            .steps()
            .iter()
            .map(|step| cause(None, &step.map(|value| format!("{value:?}"))));
        let causes = causes.collect();
        (
            move |pipeline: &Pipeline| pipeline.read(script.clone()),
            causes,
        )
    }
}

impl PanesOf for Script {
    type Input = Inputs;

    fn played(&self) -> (impl Fn(&Pipeline) -> Inputs, Vec<Cause>) {
        let causes = self.steps().map(|(input, step)| cause(input, &step));
        (|pipeline: &Pipeline| self.read(pipeline), causes.collect())
    }
}

fn sheet<U: Debug>(trial: &Trial<U>, causes: &[Cause], is_sorted: bool) -> Sheet {
    let is_keyed = trial.records.iter().all(|record| {
        !key_and_value(&format!("{:?}", record.pane.value))
            .0
            .is_empty()
    });
    let too_late = trial.missed.iter().map(|missed| {
        let [key, value] = <[Value; 2]>::from(missed.element().unwrap_or_default());
        let [key, value] = [key, value].map(|part| {
            if part.is_null() {
                String::new()
            } else {
                part.to_string()
            }
        });
        let (key, value) = if is_keyed {
            (key, value)
        } else {
            (
                String::new(),
                format!("{} {value}", unquoted(&key)).trim().into(),
            )
        };
        let entry = Entry::TooLate {
            value,
            time: missed.time,
            window: missed.window,
        };
        Line {
            step: missed.step,
            key: unquoted(&key).into(),
            entry,
        }
    });
    let panes = trial.records.iter().map(|record| {
        let (key, value) = key_and_value(&format!("{:?}", record.pane.value));
        Line {
            step: record.step,
            key,
            entry: Entry::Pane(record.pane.as_ref().map(|_| value)),
        }
    });
    let mut sheet = Sheet {
        causes: causes.into(),
        lines: too_late.chain(panes).collect(),
        times: TimeStyle::Clock,
    };
    if is_sorted {
        sheet.sort();
    } else {
        sheet
            .lines
            .sort_by(|a, b| (a.step, &a.key).cmp(&(b.step, &b.key)));
    }
    sheet
}

fn survive<U: Element + Debug>(build: Build<'_, U>, causes: &[Cause]) -> Result<()> {
    let reference = options("direct", 1, 1);
    let (unbroken, crashed) = (Trial::run(build, &reference)?, stepwise::run(build)?);
    let (what, [unbroken, crashed]) = match Net::run(build, &reference) {
        _ if unbroken.is_exact() => (
            "panes",
            [unbroken, crashed].map(|trial| {
                sheet(
                    &Trial {
                        missed: Vec::new(),
                        ..trial
                    },
                    causes,
                    true,
                )
                .to_string()
            }),
        ),
        Ok(net) => (
            "net result",
            [net.text(), Net::of(build, &stepwise::run)?.text()],
        ),
        Err(error) => {
            return Err(
                error.context("its panes are not fixed, so only a net result could be compared")
            );
        }
    };
    if unbroken == crashed {
        return Ok(());
    }
    let cause = format!(
        "crashes change the {what}\n- unbroken\n+ crashed after every step\n{}",
        difference(&unbroken, &crashed)
    );
    Err(Error::failed(cause.trim_end()).help("a checkpoint holds only accumulators and panes, as serde sees them; look for a skipped field, or for state in a closure or `DoFn`"))
}

fn agree<U: Element + Debug>(build: Build<'_, U>, causes: Vec<Cause>) -> Result<Transcript<U>> {
    let reference = options("direct", 1, 1);
    let trial = Trial::run(build, &reference)?;
    let is_exact = trial.is_exact();
    // In larger batches, an element that is too late behind a flatten could get ahead of the watermark.
    let large =
        if !trial.has_two_inputs() && (trial.count(&["flatten"]) == 0 || !trial.was_overtaken) {
            RunOptions::default().batch_size
        } else {
            1
        };
    let others = [
        ("microbatch", 1, 1),
        ("microbatch", 3, large),
        ("streaming", 1, large),
        ("streaming", 3, 1),
    ];

    let (expected, net) = (
        sheet(&trial, &causes, is_exact),
        Net::run(build, &reference),
    );
    for options in others.map(|(runner, workers, batch_size)| options(runner, workers, batch_size))
    {
        let failed = |error: Error| error.context(format_args!("under {} only", flags(&options)));
        let (what, direct, other) = match &net {
            Ok(net) if !is_exact => (
                "net results",
                net.text(),
                Net::run(build, &options).map_err(failed)?.text(),
            ),
            _ => {
                let other = sheet(
                    &Trial::run(build, &options).map_err(failed)?,
                    &causes,
                    is_exact,
                );
                (
                    "panes",
                    expected.to_string(),
                    if is_exact { other } else { expected.clone() }.to_string(),
                )
            }
        };
        if direct != other {
            let cause = format!(
                "the runners give different {what}\n- --runner direct\n+ {}\n{}",
                flags(&options),
                difference(&direct, &other)
            );
            return Err(Error::failed(cause.trim_end())
                .help("values are compared by their `Debug` text; look for a closure or combiner that depends on order, chance or the machine's time, for a `HashMap`, or for floats that need rounding"));
        }
    }
    // A retraction that matches nothing is a fault of the transform. A net result that is refused is only absent.
    let net = match net {
        Err(error) if !matches!(error.kind(), panewise_sdk::ErrorKind::Refused(_)) => {
            return Err(error);
        }
        net => net,
    };
    // Records of changes are shown in their own order, which their signs no longer tell.
    Ok(Transcript {
        sheet: sheet(
            &trial,
            &causes,
            is_exact && trial.count(&["changelog"]) == 0,
        ),
        records: trial.records,
        net,
    })
}
