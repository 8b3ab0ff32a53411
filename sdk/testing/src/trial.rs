//! One run of a transform under test.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::graph::Description;
use panewise_sdk::operator::DroppedElement;
use panewise_sdk::sink::Recorded;
use panewise_sdk::window::Interval;
use panewise_sdk::{Element, Error, PCollection, Pipeline, Result};

use panewise_diagram::TimeStyle;
use panewise_runner::job;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;

/// Adds a script and a transform to a pipeline.
pub(super) type Build<'a, U> = &'a dyn Fn(&Pipeline) -> PCollection<U>;

pub(super) fn options(runner: &str, workers: usize, batch_size: usize) -> RunOptions {
    RunOptions::default()
        .with_runner(runner)
        .with_parallelism(workers)
        .with_batch_size(batch_size)
        .with_batch_interval(Duration::ZERO)
}

/// The options as their flags.
pub(super) fn flags(options: &RunOptions) -> String {
    let (runner, workers) = (
        options.runner.as_deref().unwrap_or_default(),
        options.parallelism.unwrap_or(1),
    );
    format!(
        "--runner {runner} --parallelism {workers} --batch-size {}",
        options.batch_size
    )
}

pub(super) struct Trial<U> {
    pub(super) records: Vec<Recorded<U>>,
    pub(super) missed: Vec<DroppedElement>,
    /// Whether an element came more than the allowed lateness behind the watermark, and that showed.
    pub(super) was_overtaken: bool,
    pub(super) description: Description,
}

impl<U: Element + Debug> Trial<U> {
    pub(super) fn run(build: Build<'_, U>, options: &RunOptions) -> Result<Self> {
        let pipeline = Pipeline::new();
        let records = build(&pipeline).record_local();
        let mut planned = PlannedJob::new(&pipeline, options)?;
        planned.plan.metrics().lock().records_dropped_elements = true;
        if options.batch_size == 1 {
            planned.plan.run_in_lockstep();
        }
        let job = job::start(planned, false, |_| Ok(None))?;
        let plan = Arc::clone(job.plan());
        let report = job.wait()?;
        let (missed, description) = (plan.metrics().lock().missed(), plan.graph().describe());
        let was_overtaken =
            !missed.is_empty() || report.steps.iter().any(|step| step.stragglers > 0);
        Ok(Self {
            records: records.take(),
            missed,
            was_overtaken,
            description,
        })
    }
}

impl<U> Trial<U> {
    pub(super) fn count(&self, kinds: &[&str]) -> usize {
        self.description
            .steps
            .iter()
            .filter(|step| kinds.contains(&&*step.kind))
            .count()
    }

    /// Whether the transform's panes are fixed, and not only their net result.
    pub(super) fn is_exact(&self) -> bool {
        self.count(&["grouping", "keyed"]) <= 1
            && self.count(&["flatten", "reshuffle", "async"]) == 0
            && !self.has_two_inputs()
    }

    /// Whether a join or a side input reads two collections, whose order then matters.
    pub(super) fn has_two_inputs(&self) -> bool {
        self.description
            .steps
            .iter()
            .any(|step| step.inputs.len() > 1 && step.kind != "flatten")
    }
}

/// What stands at the end of a run, in order of window and `Debug` text.
pub(super) struct Net<U>(pub(super) Vec<(Interval, U)>);

impl<U: Element + Debug> Net<U> {
    /// Runs the transform, and cancels its retractions or else takes only its closing panes.
    pub(super) fn run(build: Build<'_, U>, options: &RunOptions) -> Result<Self> {
        Self::of(build, &|build| Trial::run(build, options))
    }

    /// The same, with another way to run it.
    pub(super) fn of(
        build: Build<'_, U>,
        run: &dyn Fn(Build<'_, U>) -> Result<Trial<U>>,
    ) -> Result<Self> {
        let shape = build(&Pipeline::new()).shape();
        if shape.has_retractions() && shape.has_unretracted_panes() {
            return Err(Error::refused(
                "no_net_result",
                "the output mixes panes that retract with panes that do not",
            )
            .help("make every grouping `retracting()`"));
        }
        // The transform runs as it is in any case, since asking for closing panes hides faults of its trigger.
        let mut trial = run(build)?;
        if shape.has_unretracted_panes() {
            trial = run(&|pipeline: &Pipeline| build(pipeline).closing_panes())?;
        }
        if let Some(step) = trial
            .description
            .steps
            .iter()
            .find(|step| step.kind == "changelog")
        {
            return Err(Error::refused(
                "no_net_result",
                "its records are a log of changes, which has no net result",
            )
            .help("test the transform without this step")
            .in_step(&step.label));
        }
        let mut standing = BTreeMap::<_, Vec<U>>::new();
        for Recorded { pane, .. } in trial.records {
            let copies = standing
                .entry((pane.window, format!("{:?}", pane.value)))
                .or_default();
            if !pane.retraction {
                copies.push(pane.value);
            } else if copies.pop().is_none() {
                return Err(Error::failed(format_args!(
                    "the retraction of {:?} in {} matches no pane",
                    pane.value, pane.window
                ))
                .help("every closure after a retracting step must be deterministic"));
            }
        }
        Ok(Self(
            standing
                .into_iter()
                .flat_map(|((window, _), copies)| {
                    copies.into_iter().map(move |value| (window, value))
                })
                .collect(),
        ))
    }

    /// A line for each value.
    pub(super) fn text(&self) -> String {
        self.0
            .iter()
            .map(|(window, value)| format!("{}  {value:?}\n", TimeStyle::Clock.window(*window)))
            .collect()
    }
}
