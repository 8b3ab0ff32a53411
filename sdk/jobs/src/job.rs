//! Reads a job file into steps, and builds a pipeline from those steps.
//!
//! A *job file* is a pipeline that is written in YAML, as a list of steps such as `read`, `filter`
//! and `write`. One such step may add several transforms to the pipeline.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;

use panewise::checkpoint::Encoded;
use panewise::prelude::*;
use panewise::runner::worker_payload;
use panewise::{Error, Result};

use crate::context::{Context, NamedOutput};
use crate::errors::{invalid_job, unknown_name, with_job_file_help};
use crate::paths::JobPaths;
use crate::reading::FieldLookup;
use crate::rows::Rows;
use crate::step::{Action, BuildMode, Step};
use crate::step_links::{find_unused_window, first_filters};
use crate::yaml::{Content, Document, Node};

/// The most steps that a job file may have.
const MAX_STEPS: usize = 200;

/// A job file that has been read and parsed into steps.
///
/// ```no_run
/// use panewise::prelude::*;
/// use panewise_jobs::JobFile;
///
/// JobFile::read("hourly.yaml", &[])?.pipeline()?.run(&RunOptions::default())?;
/// # Ok::<(), BoxError>(())
/// ```
pub struct JobFile {
    pub(crate) document: Document,
    pub(crate) steps: Vec<Step>,
    /// Whether a `join` may keep a small input in each worker thread's memory, outside the job's
    /// state. That is allowed only in a single-process run with neither checkpoints nor a memory
    /// limit. The value is passed on as [`Context::may_hold_tables`].
    may_hold_tables: Cell<bool>,
}

/// A composite transform for one step of the job file. The pipeline steps that `add_steps` adds
/// are nested under `name`.
struct Nested<'a, F> {
    name: &'a str,
    add_steps: F,
}

impl<F: FnOnce() -> Result<Rows>> PTransform<()> for Nested<'_, F> {
    type Output = Result<Rows>;

    fn expand(self, (): ()) -> Result<Rows> {
        (self.add_steps)()
    }

    fn name(&self) -> String {
        self.name.into()
    }
}

/// Returns the items of the `steps:` list, which must be the file's only section.
fn step_nodes(document: &Document) -> Result<Rc<[Node]>> {
    let help = "a job file is `steps:`, and under that a list in which each step starts with `- `";
    let other_sections = document.root.without(&["steps"]).entries();
    if document.root.text().is_none()
        && let Some(section) = other_sections.first()
    {
        let cause = unknown_name("section", section.name(), ["steps"]);
        return Err(document.error_at(section.key.line, cause).help(help));
    }
    let nodes = match document.root.get("steps") {
        Some(Node {
            content: Content::List(nodes),
            ..
        }) if !nodes.is_empty() => nodes,
        other => {
            let line = other.map_or(1, |node| node.line);
            return Err(document
                .error_at(line, "the file has no list of steps")
                .help(help));
        }
    };
    if let Some(node) = nodes.get(MAX_STEPS) {
        let cause = format!("the job has more than {MAX_STEPS} steps");
        return Err(document.error_at(node.line, cause).help("divide the job"));
    }
    Ok(nodes)
}

impl JobFile {
    /// Reads and parses a job file. The error reports every step that has a mistake.
    ///
    /// `variables` holds names and values for `${NAME}`, which override environment variables.
    pub fn read(path: impl AsRef<Path>, variables: &[(String, String)]) -> Result<Self> {
        let document = Document::read(path.as_ref(), variables)?;
        let mut steps = Vec::new();
        let mut errors = Vec::new();
        for node in step_nodes(&document)?.iter() {
            match Step::decode(&document, node) {
                Ok(step) => steps.push(step),
                Err(error) => errors.push(error),
            }
        }
        Error::all(errors)?;
        // A `window` that comes after an aggregation, and affects no later step, is probably
        // misplaced.
        if let Some(step) = find_unused_window(&steps) {
            return Err(document
                .error_at(step.node.line, "no step below this `window` groups rows")
                .help("put the `window` above the `combine`"));
        }
        // A Parquet output without a `schema` takes its column types from a sample of the input.
        let wants_types = steps.iter().any(Step::infers_parquet_types);
        for index in 0..steps.len() {
            if let Action::Read { usage, .. } = &steps[index].action {
                usage.wants_sample.set(wants_types);
            }
            // The `filter` steps that directly follow a `read` let its source skip whole folders.
            steps[index].first_filters = first_filters(&document, &steps, index);
        }
        Ok(Self {
            document,
            steps,
            may_hold_tables: Cell::new(false),
        })
    }

    /// Builds and validates the job's pipeline. This reads the header or schema of each input, to
    /// check the field names that the steps use.
    pub fn pipeline(&self) -> Result<Pipeline> {
        self.build_validated(FieldLookup::Required)
    }

    /// Builds and validates the pipeline for a run with these options. The job is named after its
    /// file unless the options already name it.
    ///
    /// For a run on a cluster, the process that starts the job looks up the field names of each
    /// input, and puts them in `options.workers.payload`. Each worker process runs this function
    /// too, and takes the names from that payload. So all workers build the same pipeline, and an
    /// unreachable input does not keep a worker from starting.
    pub(crate) fn pipeline_for(&self, options: &mut RunOptions) -> Result<Pipeline> {
        if options.job_name.is_none() {
            let file_stem = self.document.path.file_stem();
            options.job_name = file_stem.map(|stem| stem.to_string_lossy().into());
        }
        if !options.placement()?.is_cluster() {
            self.may_hold_tables.set(
                options.checkpoints.checkpoint_dir.is_none() && options.memory_limit.is_none(),
            );
            return self.pipeline();
        }
        // `worker_payload` gives a value only in a cluster's worker process.
        if let Some(payload) = worker_payload() {
            let fields_by_step: Vec<_> = Encoded(payload.into()).decode()?;
            for (step, fields) in self.steps.iter().zip(fields_by_step) {
                _ = step.declared_fields.set(fields);
            }
        }
        let pipeline = self.build_validated(FieldLookup::IfReachable)?;
        // The field names that each step's source declares, or `None` if the step is not a `read`
        // or the names are not known.
        let fields_by_step: Vec<_> = self
            .steps
            .iter()
            .map(|step| step.declared_fields.get().cloned().flatten())
            .collect();
        options.workers.payload = Some(Encoded::new(&fields_by_step)?.0);
        Ok(pipeline)
    }

    /// Builds the pipeline in three passes, and validates the last result.
    fn build_validated(&self, lookup: FieldLookup) -> Result<Pipeline> {
        // The first pass records which of each input's fields the steps use. `BuildMode::Real`
        // means the job's own sources and sinks, as opposed to a test's stand-ins.
        self.build(&Pipeline::new(), BuildMode::Real(FieldLookup::Skip))?;
        // The second pass looks up which fields each input has.
        self.build(&Pipeline::new(), BuildMode::Real(lookup))?;
        // The third pass configures the sources with what the first two have found.
        let pipeline = Pipeline::new();
        self.build(&pipeline, BuildMode::Real(lookup))?;
        // Building the graph validates the pipeline.
        pipeline.graph().map_err(with_job_file_help)?;
        Ok(pipeline)
    }

    /// Adds all of the steps to `pipeline`, and returns the input of each `write`.
    pub(crate) fn build(&self, pipeline: &Pipeline, mode: BuildMode<'_>) -> Result<Vec<Rows>> {
        let mut named_outputs: Vec<NamedOutput> = Vec::new();
        let mut previous_output = None;
        let mut written = Vec::new();
        let paths = RefCell::new(JobPaths::default());
        // Each `read` sets this flag if its input never ends.
        let has_endless_input = Cell::new(false);
        for step in &self.steps {
            let context = Context {
                document: &self.document,
                node: &step.node,
                step_name: step.name(),
                named_outputs: &named_outputs,
                paths: &paths,
                has_endless_input: &has_endless_input,
                may_hold_tables: self.may_hold_tables.get(),
                has_looked_up_inputs: matches!(mode, BuildMode::Real(lookup) if lookup != FieldLookup::Skip),
            };
            let composite = Nested {
                name: step.name(),
                add_steps: || step.add_to(pipeline, previous_output.as_ref(), &context, mode),
            };
            // `at_location` gives the transforms the step's line, for errors. `described_by` gives
            // them the step's text, which shows whether the job file has changed when a finished
            // job is run again.
            let rows = pipeline
                .at_location(self.document.location(step.node.line), || {
                    pipeline.described_by(&step.definition(), || pipeline.apply((), composite))
                })
                .map_err(|error| context.locate_at_line(step.node.line, error))?;
            if let Some(name) = &step.links.name {
                if named_outputs.iter().any(|output| output.name == *name) {
                    let error = invalid_job("an earlier step has the same name")
                        .help("rename one of the two steps");
                    return Err(context.locate_at_value(name, error));
                }
                named_outputs.push(NamedOutput {
                    name: name.clone(),
                    rows: rows.clone(),
                });
            }
            if step.is_write() {
                written.push(rows.clone());
            }
            previous_output = Some(rows);
        }
        if let Some(output) = paths.borrow().first_output_that_is_read() {
            return Err(self
                .document
                .error_at(
                    output.line,
                    "this step's output would be among the job's own inputs",
                )
                .help("write to another path"));
        }
        if written.is_empty() {
            let line = self.steps.last().map_or(1, |step| step.node.line);
            return Err(self
                .document
                .error_at(line, "the job writes nothing")
                .help("end the job with `- write: {type: csv, path: \"-\"}`, for example"));
        }
        Ok(written)
    }
}
