//! Builds the graph as a program adds steps to it, and gives the steps unique names.
//!
//! A *composite* is a named transform that expands into several steps. The composite's name is a
//! prefix of the names of those steps.
//!
//! A sink's *rejects* are the records that it could not write (dead letters). `Error::refused`
//! creates a validation error from a code and a cause. A `Port` identifies one output of one step,
//! and so one collection.

use std::panic::Location;

use foldhash::HashMap;

use super::{
    Cloner, CollectionInfo, DownstreamNeeds, Graph, GroupingInfo, Kind, Port, StateInfo, Step,
    StepBody, collection_info, needs, validation,
};
use crate::checkpoint::StateRevision;
use crate::error::{Error, Result, StepLabel};
use crate::graph::status::KeyInspector;
use crate::metrics::Metrics;

/// The mutable graph behind a [`Pipeline`](super::Pipeline).
#[derive(Default)]
pub(crate) struct GraphBuilder {
    pub(crate) steps: Vec<UnvalidatedStep>,
    /// The names of steps and of the composites around them.
    names: Vec<Name>,
    /// The user-defined metrics.
    pub(crate) metrics: Metrics,
    /// The version of the rules by which the steps derive keys and stored values.
    pub(crate) state_revision: StateRevision,
    /// The index in `names` of the composite that is being expanded.
    scope: Option<usize>,
    /// The source location to report for new steps, if they are defined outside the program, as in
    /// a job file (a pipeline written in YAML).
    pub(crate) place: Option<String>,
    /// A hash of the text that defines the new steps, if they are defined outside the program. When
    /// a finished job is run again, the hash shows whether those steps have changed.
    pub(crate) description: Option<u64>,
    /// The misuses of the API so far, which are reported at validation.
    misuses: Vec<Misuse>,
}

/// A misuse of the API, with the contents of its validation error.
struct Misuse {
    /// The index of the step that was misused.
    step: usize,
    code: &'static str,
    cause: String,
    help: &'static str,
}

/// A step as the program added it. The fields that it shares with [`Step`] are documented there.
pub(crate) struct UnvalidatedStep {
    /// The index of the step's name in [`GraphBuilder::names`].
    name: usize,
    /// Whether the step is downstream of a sink's rejects.
    takes_rejects: bool,
    description: Option<u64>,
    pub(crate) kind: Kind,
    pub(crate) grouping: Option<GroupingInfo>,
    pub(crate) state: Option<StateInfo>,
    /// The functions that show the step's keys and values in status reports, if its input is keyed.
    pub(crate) key_inspector: Option<KeyInspector>,
    pub(crate) parallelism: Option<usize>,
    inputs: Vec<Port>,
    pub(crate) outputs: Vec<Option<Cloner>>,
    body: StepBody,
}

/// The name of a step or a composite, before it is made unique.
struct Name {
    text: String,
    /// Whether the user chose the name.
    is_user_chosen: bool,
    /// The index of the enclosing composite's name.
    scope: Option<usize>,
    /// The source location that added the step or composite.
    place: String,
}

fn file_and_line(place: &Location<'_>) -> String {
    format!("{}:{}", place.file(), place.line())
}

impl GraphBuilder {
    /// Adds a default name in the current composite, and returns its index.
    #[track_caller]
    fn add_name(&mut self, text: &str) -> usize {
        self.names.push(Name {
            text: text.into(),
            is_user_chosen: false,
            scope: self.scope,
            place: self
                .place
                .clone()
                .unwrap_or(file_and_line(Location::caller())),
        });
        self.names.len() - 1
    }

    /// Adds a step with `outputs` outputs, and returns its index.
    #[track_caller]
    pub(crate) fn add(
        &mut self,
        name: &str,
        kind: Kind,
        inputs: Vec<Port>,
        outputs: usize,
        body: StepBody,
    ) -> usize {
        let takes_rejects = inputs.iter().any(|port| {
            let producer = &self.steps[port.step];
            producer.takes_rejects || matches!(producer.kind, Kind::Sink(_))
        });
        // Steps that read rejects get a different default name, so they do not change the numbers
        // that tell other steps' repeated names apart. A user can then add such steps to a job that
        // keeps failing on a bad record, without renaming any step that has state in a checkpoint.
        let name = if takes_rejects {
            self.add_name(&format!("{name}_rejects"))
        } else {
            self.add_name(name)
        };
        self.steps.push(UnvalidatedStep {
            name,
            takes_rejects,
            description: self.description,
            kind,
            grouping: None,
            state: None,
            key_inspector: None,
            parallelism: None,
            inputs,
            outputs: vec![None; outputs],
            body,
        });
        self.steps.len() - 1
    }

    /// Records a misuse of a step, which makes the pipeline fail validation.
    pub(crate) fn add_validation_error(
        &mut self,
        step: usize,
        code: &'static str,
        cause: impl Into<String>,
        help: &'static str,
    ) {
        self.misuses.push(Misuse {
            step,
            code,
            cause: cause.into(),
            help,
        });
    }

    /// Nests the steps that follow under `name`, until [`Self::leave`].
    #[track_caller]
    pub(crate) fn enter(&mut self, name: &str) {
        self.scope = Some(self.add_name(name));
    }

    /// Nests the steps that follow in the composite that contains `step`, until [`Self::leave`].
    pub(crate) fn reenter(&mut self, step: usize) {
        self.scope = self.names[self.steps[step].name].scope;
    }

    /// Changes the source location that is reported for a step.
    pub(crate) fn set_location(&mut self, step: usize, place: &'static Location<'static>) {
        self.names[self.steps[step].name].place =
            self.place.clone().unwrap_or(file_and_line(place));
    }

    /// Ends the current composite.
    pub(crate) fn leave(&mut self) {
        self.scope = self.scope.and_then(|scope| self.names[scope].scope);
    }

    /// Renames the outermost composite that contains the step and has already ended (with `leave`).
    /// If there is no such composite, renames the step itself.
    pub(crate) fn rename(&mut self, step: usize, text: String) {
        let self_and_ancestors =
            |from| std::iter::successors(from, |&name: &usize| self.names[name].scope);
        let open_composites: Vec<usize> = self_and_ancestors(self.scope).collect();
        if let Some(name) = self_and_ancestors(Some(self.steps[step].name))
            .take_while(|name| !open_composites.contains(name))
            .last()
        {
            self.names[name].text = text;
            self.names[name].is_user_chosen = true;
        }
    }

    /// Returns a unique label (a full name and a source location) for each name. Repeated default
    /// names are numbered. A repeated name that the user chose adds an error to `errors`.
    fn labels(&self, errors: &mut Vec<Error>) -> Vec<StepLabel> {
        // The key is a name's enclosing composite and its text. The user's names are reserved
        // first, so that no default name takes one of them.
        let mut uses = HashMap::<(Option<usize>, String), usize>::default();
        let user_names = self.names.iter().filter(|name| name.is_user_chosen);
        // `unclaimed` lists the user's names that no label has taken yet.
        let mut unclaimed: Vec<_> = user_names
            .map(|name| (name.scope, name.text.clone()))
            .collect();
        uses.extend(unclaimed.iter().map(|key| (key.clone(), 1)));
        unclaimed.sort();
        unclaimed.dedup();

        let mut labels: Vec<StepLabel> = Vec::new();
        for name in &self.names {
            let mut text = name.text.clone();
            let key = (name.scope, name.text.clone());
            let mut repeated = false;
            if name.is_user_chosen {
                match unclaimed.binary_search(&key) {
                    Ok(position) => {
                        unclaimed.remove(position);
                    }
                    Err(_) => repeated = true,
                }
            }
            while !name.is_user_chosen && uses.contains_key(&(name.scope, text.clone())) {
                let count = uses.entry(key.clone()).or_default();
                *count += 1;
                text = format!("{}-{count}", name.text);
            }
            uses.entry((name.scope, text.clone())).or_insert(1);
            let path = name.scope.map_or_else(
                || text.clone(),
                |scope| format!("{}/{text}", labels[scope].name),
            );
            let label = StepLabel {
                name: path,
                place: name.place.clone(),
            };
            if repeated {
                let error = Error::refused("duplicate_name", "an earlier step has the same name");
                errors.push(
                    error
                        .help("give each a name of its own with `named`")
                        .in_step(&label),
                );
            }
            labels.push(label);
        }
        labels
    }

    /// Returns the [`Step::family`] of the name with this index: its path without the numbers that
    /// tell repeated default names apart, and with the user's names in quotes.
    fn family(&self, name: usize) -> String {
        let Name {
            text,
            is_user_chosen,
            scope,
            ..
        } = &self.names[name];
        let segment = if *is_user_chosen {
            format!("\"{text}\"")
        } else {
            text.clone()
        };
        match scope {
            Some(scope) => format!("{}/{segment}", self.family(*scope)),
            None => segment,
        }
    }

    /// Returns the graph so far, with the inferred properties of each collection.
    fn infer(&self, errors: &mut Vec<Error>) -> Graph {
        let labels = self.labels(errors);
        let steps = self.steps.iter().map(|step| Step {
            label: labels[step.name].clone(),
            inputs: step.inputs.clone(),
            outputs: step.outputs.clone(),
            body: step.body.clone(),
            input: CollectionInfo::default(),
            input_infos: Vec::new(),
            parallelism: step.parallelism,
            state: step.state.clone(),
            key_inspector: step.key_inspector.clone(),
            needs: DownstreamNeeds::default(),
            family: self.family(step.name),
            grouping: step.grouping.clone(),
            takes_rejects: step.takes_rejects,
            description: step.description,
            kind: step.kind.clone(),
        });
        let mut graph = Graph {
            steps: steps.collect(),
            metrics: self.metrics.clone(),
            state_revision: self.state_revision.clone(),
        };
        // The first pass goes backwards, and finds what later steps require of each output. The
        // second goes forwards, and finds each collection's windowing, boundedness and so on.
        needs::infer(&mut graph.steps);
        collection_info::infer(&mut graph.steps);
        graph
    }

    /// Infers the properties of one collection, for a transform whose expansion depends on them.
    pub(crate) fn info(&self, port: Port) -> CollectionInfo {
        collection_info::output(&self.infer(&mut Vec::new()).steps[port.step], port.output)
    }

    /// Validates the graph and returns it, or returns all the validation errors.
    pub(crate) fn finish(&self) -> Result<Graph> {
        let mut errors = Vec::new();
        let graph = self.infer(&mut errors);
        for misuse in &self.misuses {
            let error = Error::refused(misuse.code, &misuse.cause).help(misuse.help);
            errors.push(error.in_step(&graph.steps[misuse.step].label));
        }
        errors.extend(self.metrics.conflicting_name.iter().map(|name| {
            let cause = format!("metrics of two sorts are named `{name}`");
            Error::refused("duplicate_name", cause).help("give each a name of its own")
        }));
        if errors.is_empty() {
            errors = validation::validate(&graph);
        }
        Error::all(errors)?;
        Ok(graph)
    }
}
