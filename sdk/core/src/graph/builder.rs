//! The graph while a program is still adding to it, and the naming of its steps.

use std::panic::Location;

use foldhash::HashMap;

use super::{
    Cloner, CollectionInfo, DownstreamNeeds, Graph, GroupingInfo, Kind, Port, StateInfo, Step,
    StepBody, collection_info, needs, validation,
};
use crate::error::{Error, Result, StepLabel};
use crate::graph::status::KeyInspector;
use crate::metrics::Metrics;

#[derive(Default)]
pub(crate) struct GraphBuilder {
    pub(crate) steps: Vec<UnvalidatedStep>,
    /// The names of steps and of the composites around them.
    names: Vec<Name>,
    pub(crate) metrics: Metrics,
    /// The composite that is being expanded.
    scope: Option<usize>,
    /// The place of the steps that are being added, if that is not in the program.
    pub(crate) place: Option<String>,
    /// A hash of the text that describes the steps that are being added, if that is not the program.
    pub(crate) description: Option<u64>,
    /// Misuses of the API, by the step that they concern.
    faults: Vec<(usize, Fault)>,
}

pub(crate) type Fault = Box<dyn Fn() -> Error + Send>;

pub(crate) struct UnvalidatedStep {
    name: usize,
    takes_rejects: bool,
    description: Option<u64>,
    pub(crate) kind: Kind,
    pub(crate) grouping: Option<GroupingInfo>,
    pub(crate) state: Option<StateInfo>,
    pub(crate) peek: Option<KeyInspector>,
    pub(crate) parallelism: Option<usize>,
    inputs: Vec<Port>,
    pub(crate) outputs: Vec<Option<Cloner>>,
    body: StepBody,
}

struct Name {
    text: String,
    /// Whether the user chose it.
    stated: bool,
    scope: Option<usize>,
    place: String,
}

fn file_and_line(place: &Location<'_>) -> String {
    format!("{}:{}", place.file(), place.line())
}

impl GraphBuilder {
    #[track_caller]
    fn name(&mut self, text: &str) -> usize {
        self.names.push(Name {
            text: text.into(),
            stated: false,
            scope: self.scope,
            place: self
                .place
                .clone()
                .unwrap_or(file_and_line(Location::caller())),
        });
        self.names.len() - 1
    }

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
            let feeder = &self.steps[port.step];
            feeder.takes_rejects || matches!(feeder.kind, Kind::Sink(_))
        });
        // These steps are numbered apart, so that adding them to a job that is stuck renames no step that has state.
        let name = if takes_rejects {
            self.name(&format!("{name}_rejects"))
        } else {
            self.name(name)
        };
        self.steps.push(UnvalidatedStep {
            name,
            takes_rejects,
            description: self.description,
            kind,
            grouping: None,
            state: None,
            peek: None,
            parallelism: None,
            inputs,
            outputs: vec![None; outputs],
            body,
        });
        self.steps.len() - 1
    }

    /// Has the pipeline refused for a misuse of a step.
    pub(crate) fn refuse(
        &mut self,
        step: usize,
        code: &'static str,
        cause: impl Into<String>,
        help: &'static str,
    ) {
        let cause = cause.into();
        self.faults.push((
            step,
            Box::new(move || Error::refused(code, &cause).help(help)),
        ));
    }

    /// Nests the steps that follow under `name`, until [`Self::leave`].
    #[track_caller]
    pub(crate) fn enter(&mut self, name: &str) {
        self.scope = Some(self.name(name));
    }

    /// Nests the steps that follow in the composite that holds a step, until [`Self::leave`].
    pub(crate) fn reenter(&mut self, step: usize) {
        self.scope = self.names[self.steps[step].name].scope;
    }

    /// Gives a step another place in the user's source.
    pub(crate) fn move_to(&mut self, step: usize, place: &'static Location<'static>) {
        self.names[self.steps[step].name].place =
            self.place.clone().unwrap_or(file_and_line(place));
    }

    pub(crate) fn leave(&mut self) {
        self.scope = self.scope.and_then(|scope| self.names[scope].scope);
    }

    /// Renames a step, or the outermost finished composite that holds it.
    pub(crate) fn rename(&mut self, step: usize, text: String) {
        let outwards = |from| std::iter::successors(from, |&name: &usize| self.names[name].scope);
        let open: Vec<usize> = outwards(self.scope).collect();
        if let Some(name) = outwards(Some(self.steps[step].name))
            .take_while(|name| !open.contains(name))
            .last()
        {
            (self.names[name].text, self.names[name].stated) = (text, true);
        }
    }

    /// Makes the names unique. Default ones are numbered; those that the user chose must differ already.
    fn labels(&self, errors: &mut Vec<Error>) -> Vec<StepLabel> {
        let mut uses = HashMap::<(Option<usize>, String), usize>::default();
        let stated = self.names.iter().filter(|name| name.stated);
        let mut unclaimed: Vec<_> = stated.map(|name| (name.scope, name.text.clone())).collect();
        uses.extend(unclaimed.iter().map(|key| (key.clone(), 1)));
        unclaimed.sort();
        unclaimed.dedup();

        let mut labels: Vec<StepLabel> = Vec::new();
        for name in &self.names {
            let (mut text, key) = (name.text.clone(), (name.scope, name.text.clone()));
            let repeated = name.stated
                && unclaimed
                    .binary_search(&key)
                    .map(|at| unclaimed.remove(at))
                    .is_err();
            while !name.stated && uses.contains_key(&(name.scope, text.clone())) {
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

    /// See [`Step::family`].
    fn family(&self, name: usize) -> String {
        let Name {
            text,
            stated,
            scope,
            ..
        } = &self.names[name];
        let own = if *stated {
            format!("\"{text}\"")
        } else {
            text.clone()
        };
        scope.map_or_else(
            || own.clone(),
            |scope| format!("{}/{own}", self.family(scope)),
        )
    }

    /// The graph so far, with what can be inferred about each collection.
    fn infer(&self, errors: &mut Vec<Error>) -> Graph {
        let labels = self.labels(errors);
        let steps = self.steps.iter().map(|step| Step {
            label: labels[step.name].clone(),
            inputs: step.inputs.clone(),
            outputs: step.outputs.clone(),
            body: step.body.clone(),
            input: CollectionInfo::default(),
            sides: Vec::new(),
            parallelism: step.parallelism,
            state: step.state.clone(),
            peek: step.peek,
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
        };
        needs::infer(&mut graph.steps);
        collection_info::infer(&mut graph.steps);
        graph
    }

    /// What is known about a collection, for a transform whose steps depend on that.
    pub(crate) fn shape(&self, port: Port) -> CollectionInfo {
        collection_info::output(&self.infer(&mut Vec::new()).steps[port.step], port.output)
    }

    /// The graph, or every reason to refuse it.
    pub(crate) fn finish(&self) -> Result<Graph> {
        let mut errors = Vec::new();
        let graph = self.infer(&mut errors);
        errors.extend(
            self.faults
                .iter()
                .map(|(step, fault)| fault().in_step(&graph.steps[*step].label)),
        );
        let clash = self
            .metrics
            .clash
            .iter()
            .map(|name| format!("metrics of two sorts are named `{name}`"));
        errors.extend(clash.map(|cause| {
            Error::refused("duplicate_name", cause).help("give each a name of its own")
        }));
        if errors.is_empty() {
            errors = validation::of(&graph);
        }
        Error::all(errors).map(|()| graph)
    }
}
