//! Runs a transform under test once, and computes its net result.
//!
//! A *script* is a test input that lists elements, watermarks and advances of processing time. A
//! *retraction* is a flagged copy of an earlier pane, which cancels that pane. The *net result* is
//! the values that remain at the end. An element is *too late* if its window had expired.
//! `Error::refused` creates a validation error. A *grouping* is a step that groups by key and
//! window.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use panewise_diagram::TimeStyle;
use panewise_runner::job;
use panewise_runner::options::RunOptions;
use panewise_runner::runner::PlannedJob;
use panewise_sdk::graph::Description;
use panewise_sdk::operator::DroppedElement;
use panewise_sdk::sink::Recorded;
use panewise_sdk::window::Interval;
use panewise_sdk::{Element, Error, PCollection, Pipeline, Result};

/// The names of the local runners.
pub(super) const RUNNERS: [&str; 3] = ["direct", "microbatch", "streaming"];

/// A function that adds a script and a transform to a pipeline, and returns the transform's output.
pub(super) type BuildTest<'a, U> = &'a dyn Fn(&Pipeline) -> PCollection<U>;

/// Returns the options of a test run, which never waits between microbatches.
pub(super) fn run_options(runner: &str, parallelism: usize, batch_size: usize) -> RunOptions {
    RunOptions::default()
        .with_runner(runner)
        .with_parallelism(parallelism)
        .with_batch_size(batch_size)
        .with_batch_interval(Duration::ZERO)
}

/// Returns the runner, the parallelism and the batch size as command-line flags.
pub(super) fn as_flags(options: &RunOptions) -> String {
    let runner = options.runner.as_deref().unwrap_or_default();
    let workers = options.parallelism.unwrap_or(1);
    let batch_size = options.batch_size;
    format!("--runner {runner} --parallelism {workers} --batch-size {batch_size}")
}

/// The outcome of one run of a transform.
pub(super) struct ScriptRun<U> {
    /// The panes and retractions, each with the script step that caused it.
    pub(super) records: Vec<Recorded<U>>,
    /// The elements that were dropped as too late.
    pub(super) dropped: Vec<DroppedElement>,
    /// Whether a grouping saw an element that was more than the allowed lateness behind the
    /// watermark. Such an element was dropped, or was kept in a session.
    pub(super) exceeded_lateness: bool,
    /// The steps of the pipeline.
    pub(super) description: Description,
}

impl<U: Element + Debug> ScriptRun<U> {
    /// Builds the pipeline, and runs it to its end.
    pub(super) fn run(build: BuildTest<'_, U>, options: &RunOptions) -> Result<Self> {
        let pipeline = Pipeline::new();
        // `record_local` collects each output pane in memory, with the script step that caused it.
        let records = build(&pipeline).record_local();
        let mut planned = PlannedJob::new(&pipeline, options)?;
        planned.plan.metrics().lock().records_dropped_elements = true;
        // `follow_script_order` makes every part of the job process the script's entries in the
        // script's order, even if they arrive from different upstream instances.
        if options.batch_size == 1 {
            planned.plan.follow_script_order();
        }
        // The job does not handle the process's signals (`false`), and nothing monitors it
        // (`None`).
        let job = job::start(planned, false, |_| Ok(None))?;
        let plan = Arc::clone(job.plan());
        let report = job.wait()?;
        let dropped = plan.metrics().lock().dropped_elements();
        // A straggler was kept in a session, although it may belong to a session that had expired.
        let exceeded_lateness =
            !dropped.is_empty() || report.steps.iter().any(|step| step.stragglers > 0);
        Ok(Self {
            records: records.take(),
            dropped,
            exceeded_lateness,
            description: plan.graph().describe(),
        })
    }
}

impl<U> ScriptRun<U> {
    /// Returns the number of the pipeline's steps that have one of these kinds. Besides groupings,
    /// `keyed` is the kind of any other step with state for each key.
    pub(super) fn count_steps(&self, kinds: &[&str]) -> usize {
        let steps = self.description.steps.iter();
        steps.filter(|step| kinds.contains(&&*step.kind)).count()
    }

    /// Returns whether every runner must emit the same panes, and not only the same net result.
    pub(super) fn has_deterministic_panes(&self) -> bool {
        self.count_steps(&["grouping", "keyed"]) <= 1
            && self.count_steps(&["flatten", "reshuffle", "async"]) == 0
            && !self.has_two_inputs()
    }

    /// Returns whether a step reads two collections whose interleaving matters, as a join or a step
    /// with a side input does.
    pub(super) fn has_two_inputs(&self) -> bool {
        self.description
            .steps
            .iter()
            .any(|step| step.inputs.len() > 1 && step.kind != "flatten")
    }
}

/// The values that are current (not retracted) at the end of a run.
pub(super) struct NetResult<U> {
    /// Each value with its window, ordered by window and then by `Debug` text.
    pub(super) values: Vec<(Interval, U)>,
}

impl<U: Element + Debug> NetResult<U> {
    /// Runs the transform, and returns its net result. Retractions cancel their panes. If a window
    /// can fire several times without retractions, the transform is run again so that each window
    /// fires only once, when it expires, and those panes are the result.
    pub(super) fn run(build: BuildTest<'_, U>, options: &RunOptions) -> Result<Self> {
        Self::run_with(build, &|build| ScriptRun::run(build, options))
    }

    /// Does the same as [`run`](Self::run), but runs each pipeline with `run_trial`.
    pub(super) fn run_with(
        build: BuildTest<'_, U>,
        run_trial: &dyn Fn(BuildTest<'_, U>) -> Result<ScriptRun<U>>,
    ) -> Result<Self> {
        let output_info = build(&Pipeline::new()).info();
        if output_info.has_retractions() && output_info.has_unretracted_panes() {
            return Err(Error::refused(
                "no_net_result",
                "the output mixes panes that retract with panes that do not",
            )
            .help("make every grouping `retracting()`"));
        }
        // `closing_panes` makes each window fire only once, which would hide bugs in the
        // transform's trigger. So the unchanged transform always runs first.
        let mut script_run = run_trial(build)?;
        if output_info.has_unretracted_panes() {
            script_run = run_trial(&|pipeline: &Pipeline| build(pipeline).closing_panes())?;
        }
        let steps = &script_run.description.steps;
        // A changelog step, such as `with_panes`, turns panes and retractions into ordinary
        // records.
        if let Some(step) = steps.iter().find(|step| step.kind == "changelog") {
            return Err(Error::refused(
                "no_net_result",
                "this step emits a log of changes, which has no net result",
            )
            .help("test the transform without this step")
            .in_step(&step.label));
        }
        Self::cancel_retractions(script_run.records)
    }

    /// Returns the panes that no retraction cancels. Panes match by window and `Debug` text.
    fn cancel_retractions(records: Vec<Recorded<U>>) -> Result<Self> {
        let mut current = BTreeMap::<_, Vec<U>>::new();
        for Recorded { pane, .. } in records {
            let text = format!("{:?}", pane.value);
            let copies = current.entry((pane.window, text)).or_default();
            if !pane.retraction {
                copies.push(pane.value);
                continue;
            }
            let retracted = copies.pop();
            if retracted.is_none() {
                return Err(Error::failed(format_args!(
                    "the retraction of {:?} in {} matches no pane",
                    pane.value, pane.window
                ))
                .help("every closure after a retracting step must be deterministic"));
            }
        }
        let mut values = Vec::new();
        for ((window, _), copies) in current {
            values.extend(copies.into_iter().map(|value| (window, value)));
        }
        Ok(Self { values })
    }

    /// Returns the net result as text, with one line for each value.
    pub(super) fn text(&self) -> String {
        self.values
            .iter()
            .map(|(window, value)| format!("{}  {value:?}\n", TimeStyle::Clock.window(*window)))
            .collect()
    }
}
