//! A job file's steps, and the pipeline that they make.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;

use panewise::checkpoint::Encoded;
use panewise::prelude::*;
use panewise::runner::worker_payload;
use panewise::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::connectors::OPTIONAL;
use crate::context::Context;
use crate::mistake::{mistake, reworded, unknown};
use crate::reading::{Asking, Input, Settings};
use crate::rows::Rows;
use crate::scope::{Scope, Stated, Wanted};
use crate::steps::{Reader, Transform, Writer, window};
use crate::yaml::{Content, Document, Node};

const MOST_STEPS: usize = 200;
/// What a step can have besides a transform.
const VERBS: &[&str] = &["read", "write", "window"];
const LINKS: &[&str] = &["name", "from"];
/// The steps that give the same rows in any window.
const WINDOW_BLIND: &[&str] = &[
    "read",
    "write",
    "window",
    "filter",
    "compute",
    "select",
    "explode",
    "with_panes",
    "final_values",
];

/// The steps that ask for each field that they use, and store no others.
const SELECTIVE: &[&str] = &[
    "window",
    "filter",
    "compute",
    "select",
    "explode",
    "flatten",
    "combine",
    "with_panes",
];
/// The options that do not decide what a step gives. They may hold secrets too.
const INCIDENTAL: &[&str] = &["url", "registry", "rejects"];

/// A job file that has been read.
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
}

pub(crate) struct Step {
    node: Node,
    verb: String,
    links: Links,
    pub(crate) action: Action,
    stated: Stated,
}

#[derive(Deserialize)]
struct Links {
    name: Option<String>,
    from: Option<String>,
}

pub(crate) enum Action {
    Read(Box<dyn Reader>, Box<Settings>, Wanted),
    Window(window::Windowing),
    Transform(Box<dyn Transform>),
    Write(Box<dyn Writer>, WriteSettings),
}

/// What every `write` has.
#[derive(Deserialize)]
pub(crate) struct WriteSettings {
    rejects: Option<String>,
}

impl WriteSettings {
    const NAMES: &[&str] = &["rejects"];
}

/// How a pipeline begins and ends.
#[derive(Clone, Copy)]
pub(crate) enum Ends<'a> {
    /// As the file says.
    Real(Asking),
    /// With the rows that this gives for each `read`, and with nothing for a `write`.
    Scripted(&'a dyn Fn(&Step) -> Rows),
}

/// The reader or writer that a node's `type` names.
fn connector<T: DeserializeOwned>(document: &Document, node: &Node, shared: &[&str]) -> Result<T> {
    let missing = || {
        document
            .mistake(node.line, "`type` is missing")
            .help("write `{type: csv, path: FILE}`, for example")
    };
    let (name, options) = (
        node.get("type")
            .filter(|name| name.text().is_some())
            .ok_or_else(missing)?,
        node.split(&["type"]).1,
    );
    if let Some((_, feature, _)) = OPTIONAL
        .iter()
        .find(|(own, _, is_built)| name.text() == Some(own) && !is_built)
    {
        return Err(document
            .mistake(
                name.line,
                format_args!("this program was built without the feature `{feature}`"),
            )
            .help(format_args!("install it again with `--features {feature}`")));
    }
    document
        .choice(
            &Node::map(name.line, vec![(name, options)]),
            "type",
            &[],
            shared,
        )?
        .ok_or_else(missing)
}

impl Step {
    fn decode(document: &Document, node: &Node) -> Result<Self> {
        let (links, rest) = node.split(LINKS);
        let ((own, others), entries) = (rest.split(VERBS), rest.entries());
        let transform = document
            .choice(&others, "step", &[VERBS, LINKS].concat(), &[])
            .map_err(|error| match own.entries().first() {
                Some((verb, _)) => error.help(format_args!(
                    "if it is an option of `{}`, indent it further",
                    verb.text().unwrap_or_default()
                )),
                None => error,
            })?;
        let [(verb, content)] = &entries[..] else {
            let line = entries.get(1).map_or(node.line, |(verb, _)| verb.line);
            return Err(document
                .mistake(
                    line,
                    "a step must do just one thing, such as `read` or `filter`",
                )
                .help("start each step with `- `"));
        };
        let verb = verb.text().unwrap_or_default();
        let action = match transform {
            Some(transform) => Action::Transform(transform),
            None if verb == "window" => Action::Window(window::decode(document, content)?),
            None if verb == "write" => {
                let (settings, options) = content.split(WriteSettings::NAMES);
                Action::Write(
                    connector(document, &options, WriteSettings::NAMES)?,
                    document.decode(&settings)?,
                )
            }
            None => {
                let (settings, options) = content.split(Settings::NAMES);
                Action::Read(
                    connector(document, &options, Settings::NAMES)?,
                    document.decode(&settings)?,
                    Wanted::default(),
                )
            }
        };
        Ok(Self {
            node: node.clone(),
            verb: verb.into(),
            links: document.decode(&links)?,
            action,
            stated: Stated::new(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        self.links.name.as_ref().unwrap_or(&self.verb)
    }

    /// Adds it, and returns its output. That of a `write` is its input.
    fn add(
        &self,
        pipeline: &Pipeline,
        before: Option<&Rows>,
        context: &Context<'_>,
        ends: Ends<'_>,
    ) -> Result<Rows> {
        let rows = || {
            let rows = match (&self.links.from, before) {
                (Some(name), _) => context.earlier_rows(name)?,
                (None, Some(before)) => before.clone(),
                (None, None) => {
                    return Err(
                        mistake("nothing has been read yet").help("start with a step `read`")
                    );
                }
            };
            if !SELECTIVE.contains(&&*self.verb) {
                rows.scope.ask_for_all();
            }
            Ok(rows)
        };
        match (&self.action, ends) {
            (Action::Read(..), _) if self.links.from.is_some() => {
                Err(mistake("a `read` has no input").help("remove `from`"))
            }
            (Action::Read(..), Ends::Scripted(read)) => Ok(read(self)),
            (Action::Read(reader, settings, wanted), Ends::Real(asking)) => reader.read(Input {
                context,
                pipeline,
                settings,
                wanted,
                stated: &self.stated,
                asking,
                scope: Scope::open(wanted),
            }),
            (Action::Window(windowing), _) => windowing.apply(rows()?),
            (Action::Transform(transform), _) => transform.apply(rows()?, context),
            (Action::Write(..), Ends::Scripted(_)) => rows(),
            (Action::Write(writer, settings), Ends::Real(_)) => {
                let (written, mut sinks) =
                    pipeline.sinks_added_by(|| writer.write(rows()?, context));
                written?;
                if let Some(path) = &settings.rejects {
                    let (Some(sink), None) = (sinks.pop(), sinks.pop()) else {
                        return Err(mistake("`rejects` needs a `write` that has one output")
                            .help("remove `rejects`"));
                    };
                    context.write_rejects(sink.rejects(), path, context.is_endless.get());
                }
                rows()
            }
        }
    }

    /// All that defines it, as text that does not depend on how the file is laid out.
    fn definition(&self) -> String {
        let mut text = String::new();
        for (key, value) in self.node.entries() {
            key.write_plain(&mut text);
            match self.action {
                Action::Read(..) | Action::Write(..) if value.text().is_none() => {
                    value.split(INCIDENTAL).1.write_plain(&mut text)
                }
                _ => value.write_plain(&mut text),
            }
        }
        text
    }
}

/// A `window` that has been put below the `combine` that it was meant for.
fn idle_window(steps: &[Step]) -> Option<&Step> {
    // The steps whose rows reach one, from the nearest up.
    let above = |at: usize| {
        let input = |&at: &usize| match &steps[at].links.from {
            Some(name) => steps[..at]
                .iter()
                .position(|step| step.links.name.as_ref() == Some(name)),
            None => at.checked_sub(1).filter(|_| steps[at].verb != "read"),
        };
        std::iter::successors(input(&at), input)
    };
    let mut used = BTreeSet::new();
    for (at, step) in steps
        .iter()
        .enumerate()
        .filter(|(_, step)| !WINDOW_BLIND.contains(&&*step.verb))
    {
        // A `join`, for one, names a further input.
        let options = step.node.get(&step.verb);
        let is_named = |other: &usize| {
            options
                .as_ref()
                .zip(steps[*other].links.name.as_ref())
                .is_some_and(|(options, name)| options.line_of(name).is_some())
        };
        used.extend(
            (0..at)
                .filter(is_named)
                .chain([at])
                .flat_map(|at| above(at).chain([at])),
        );
    }
    let is_idle = |at: &usize| {
        steps[*at].verb == "window"
            && !used.contains(at)
            && above(*at).any(|at| steps[at].verb == "combine")
    };
    (0..steps.len()).find(is_idle).map(|at| &steps[at])
}

/// Nests the steps of a pipeline under the name of the job file's.
struct Nested<'a, F>(&'a str, F);

impl<F: FnOnce() -> Result<Rows>> PTransform<()> for Nested<'_, F> {
    type Output = Result<Rows>;

    fn expand(self, (): ()) -> Result<Rows> {
        self.1()
    }

    fn name(&self) -> String {
        self.0.into()
    }
}

impl JobFile {
    /// Reads it, and reports the mistakes in each of its steps. `variables` come before those of the environment.
    pub fn read(path: impl AsRef<Path>, variables: &[(String, String)]) -> Result<Self> {
        let document = Document::read(path.as_ref(), variables)?;
        let (help, others) = (
            "a job file is `steps:`, and under that a list in which each step starts with `- `",
            document.root.split(&["steps"]).1,
        );
        if let Some((key, _)) = others
            .entries()
            .first()
            .filter(|_| document.root.text().is_none())
        {
            return Err(document
                .mistake(
                    key.line,
                    unknown("section", key.text().unwrap_or_default(), ["steps"]),
                )
                .help(help));
        }
        let nodes = match document.root.get("steps") {
            Some(Node {
                content: Content::List(nodes),
                ..
            }) if !nodes.is_empty() => nodes,
            other => {
                return Err(document
                    .mistake(other.map_or(1, |node| node.line), "it has no list of steps")
                    .help(help));
            }
        };
        if let Some(node) = nodes.get(MOST_STEPS) {
            return Err(document
                .mistake(
                    node.line,
                    format_args!("it has more than {MOST_STEPS} steps"),
                )
                .help("divide the job"));
        }
        let mut mistakes = Vec::new();
        let steps = Vec::from_iter(nodes.iter().filter_map(|node| {
            Step::decode(&document, node)
                .map_err(|error| mistakes.push(error))
                .ok()
        }));
        Error::all(mistakes)?;
        match idle_window(&steps) {
            Some(step) => Err(document
                .mistake(step.node.line, "no step below this `window` groups rows")
                .help("put it above the `combine`")),
            None => Ok(Self { document, steps }),
        }
    }

    /// Its pipeline, or why that would be refused. It asks each input for its header or schema, to check the names of fields.
    pub fn pipeline(&self) -> Result<Pipeline> {
        self.checked(Asking::Yes)
    }

    /// The same for a run with these options. Workers on a cluster get the inputs' fields from them, so that all build one pipeline,
    /// and an input that is away does not keep them from starting.
    pub(crate) fn pipeline_for(&self, options: &mut RunOptions) -> Result<Pipeline> {
        let name = || Some(self.document.path.file_stem()?.to_string_lossy().into());
        options.job_name = options.job_name.take().or_else(name);
        if !options.placement()?.is_cluster() {
            return self.pipeline();
        }
        if let Some(payload) = worker_payload() {
            let all: Vec<_> = Encoded(payload.into()).decode()?;
            self.steps
                .iter()
                .zip(all)
                .for_each(|(step, fields)| _ = step.stated.set(fields));
        }
        let pipeline = self.checked(Asking::IfInReach)?;
        let all = Vec::from_iter(
            self.steps
                .iter()
                .map(|step| step.stated.get().cloned().flatten()),
        );
        options.workers.payload = Some(Encoded::new(&all)?.0);
        Ok(pipeline)
    }

    fn checked(&self, asking: Asking) -> Result<Pipeline> {
        // The first finds out which fields each input is asked for, and the second which it has.
        self.build(&Pipeline::new(), Ends::Real(Asking::No))?;
        self.build(&Pipeline::new(), Ends::Real(asking))?;
        let pipeline = Pipeline::new();
        self.build(&pipeline, Ends::Real(asking))?;
        pipeline.graph().map(|_| pipeline).map_err(reworded)
    }

    /// Returns the input of each `write`.
    pub(crate) fn build(&self, pipeline: &Pipeline, ends: Ends<'_>) -> Result<Vec<Rows>> {
        let (mut named, mut before, mut written) = (Vec::<(String, Rows)>::new(), None, Vec::new());
        let (paths, is_endless) = (&RefCell::default(), &Cell::new(false));
        for step in &self.steps {
            let context = Context {
                document: &self.document,
                node: &step.node,
                name: step.name(),
                named: &named,
                paths,
                is_endless,
            };
            let add = Nested(step.name(), || {
                step.add(pipeline, before.as_ref(), &context, ends)
            });
            let rows = pipeline
                .at_place(self.document.place(step.node.line), || {
                    pipeline.described_by(&step.definition(), || pipeline.apply((), add))
                })
                .map_err(|error| context.at("", error))?;
            if let Some(name) = &step.links.name {
                if named.iter().any(|(other, _)| other == name) {
                    return Err(context.at(
                        name,
                        mistake("an earlier step has the same name").help("rename one"),
                    ));
                }
                named.push((name.clone(), rows.clone()));
            }
            written.extend(matches!(step.action, Action::Write(..)).then(|| rows.clone()));
            before = Some(rows);
        }
        if let Some(line) = paths.borrow().overlap() {
            return Err(self
                .document
                .mistake(line, "its output would be among the job's own inputs")
                .help("write to another path"));
        } else if written.is_empty() {
            let line = self.steps.last().map_or(1, |step| step.node.line);
            return Err(self
                .document
                .mistake(line, "the job writes nothing")
                .help("end it with `- write: {type: csv, path: \"-\"}`, for example"));
        }
        Ok(written)
    }
}
