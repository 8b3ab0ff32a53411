//! Fuses a graph's steps into stages.
//!
//! A stage begins at a source or just after a shuffle, and takes in every step that can be reached from
//! there without crossing another. A step after a flatten is therefore copied into the stage of each input.

mod guarantee;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::graph::{
    Description, Graph, OperatorFactory, OperatorSetup, Port, Step, StepBody,
};
use panewise_sdk::operator::Tuning;
use panewise_sdk::sink::Reach;
use panewise_sdk::source::SplitRequest;
use panewise_sdk::{Error, KEY_GROUPS, Result};
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::metrics::JobMetrics;
use crate::options::RunOptions;
use crate::status::Ending;
pub use guarantee::Promise;

const UNREAD_STREAM_TIMEOUT: Duration = Duration::from_secs(2);

/// The default memory limit of a worker on a cluster, which shares its machine with an unknown number
/// of others.
const WORKER_MEMORY: u64 = 1 << 30;

/// Where a runner executes a plan's stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In the process that has built the pipeline.
    InProcess,
    /// In other processes, each of which builds the pipeline again. Such a job always has checkpoints.
    Cluster(Submission),
}

/// What the program does with a job that runs on a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submission {
    /// It starts the job, and stays to receive its output and metrics.
    Attached,
    /// It starts the job, and leaves it to the cluster.
    Detached,
    /// It only writes the job to a file, for another tool to start.
    PackageOnly,
}

impl Placement {
    /// Returns whether the stages run in other processes.
    pub fn is_cluster(self) -> bool {
        self != Self::InProcess
    }

    /// Returns whether a job with these options stores its state.
    pub fn is_durable(self, options: &RunOptions) -> bool {
        self.is_cluster() || options.checkpoints.checkpoint_dir.is_some()
    }
}

/// A validated pipeline, divided into stages for a runner.
pub struct Plan {
    pub(crate) graph: Graph,
    pub(crate) stages: Vec<StagePlan>,
    pub(crate) tuning: Tuning,
    pub(crate) options: RunOptions,
    pub(crate) metrics: JobMetrics,
    placement: Placement,
    /// Whether a stage takes the steps of a test script in their order, whichever senders they come from.
    pub(crate) in_lockstep: bool,
    promises: Vec<Promise>,
    parallelism: usize,
}

pub struct StagePlan {
    pub instances: usize,
    /// The first is the root, and each comes after those that feed it.
    pub nodes: Vec<Node>,
}

pub struct Node {
    pub step: usize,
    pub(crate) factory: OperatorFactory,
    /// For each of its inputs in this stage: the node and the output that feed it.
    pub inputs: Vec<(usize, usize)>,
    /// For a router: the stage that it sends to, and which input of that stage's first step it carries.
    pub exit: Option<usize>,
    pub side: usize,
}

/// A [`Plan`] as plain data, which survives any serde format that describes itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanDescription {
    /// The steps, with their windows and triggers.
    #[serde(flatten)]
    pub pipeline: Description,
    /// The stages, each after those that feed it.
    pub stages: Vec<StageDescription>,
}

/// One stage of a [`PlanDescription`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageDescription {
    /// How many instances of it run.
    pub parallelism: usize,
    /// The names of the steps that are fused in it.
    pub steps: Vec<String>,
    /// The positions of the stages that it sends to.
    pub feeds: Vec<usize>,
}

impl Plan {
    /// `readers` is how many instances each source has, by step, if the sources are not to be asked until they are read. One that it
    /// leaves out has as many as are wanted.
    pub fn new(
        mut graph: Graph,
        parallelism: usize,
        tuning: Tuning,
        options: &RunOptions,
        placement: Placement,
        readers: Option<&BTreeMap<usize, usize>>,
    ) -> Result<Self> {
        // The step at which each stage begins, with its number of instances and its factory.
        let (mut roots, mut errors, mut step) = (Vec::new(), Vec::new(), 0);
        while let Some(current @ Step { body, label, .. }) = graph.steps().get(step) {
            let is_root = matches!(body, StepBody::Source(_) | StepBody::Shuffled { .. });
            let stated = if is_root {
                stated_parallelism(&graph, step)?
            } else {
                None
            };
            let wanted = stated.map_or(parallelism, |(wanted, _)| wanted);
            match body.clone() {
                StepBody::Source(source) => {
                    let request = split_request(current, wanted, options, placement);
                    let divided = match readers
                        .map(|readers| readers.get(&step).map_or(wanted, |&count| count))
                    {
                        Some(count) => Ok((
                            count,
                            Arc::new(move |setup: &OperatorSetup<'_>| {
                                Arc::clone(&source).divide(request)?.1(setup)
                            }) as _,
                        )),
                        None => Error::catch(|| source.divide(request)),
                    };
                    match divided {
                        Ok((instances, factory)) => {
                            roots.push((step, instances, factory));
                            // Its elements may lack serde, so they cannot be spread over processes.
                            if instances < wanted
                                && !placement.is_cluster()
                                && gains_from_spreading(&graph, step)
                            {
                                graph.spread(step);
                            } else if let Some((_, asker)) = stated
                                .filter(|(_, asker)| instances < wanted && asker.source().is_none())
                            {
                                let cause = format!(
                                    "it asks for {wanted} workers, and runs together with {label}, which can use {instances}"
                                );
                                errors.push(
                                    Error::refused("invalid_parallelism", cause)
                                        .help("put `reshuffle()` before it")
                                        .in_step(&asker.label),
                                );
                            }
                        }
                        Err(error) => errors.push(error.in_step(label)),
                    }
                }
                StepBody::Shuffled { operator, .. } => roots.push((step, wanted, operator)),
                StepBody::Fused(_) | StepBody::Sink(..) => {}
            }
            step += 1;
        }
        Error::all(errors)?;

        let stage_of = |step: usize| roots.iter().position(|&(root, ..)| root == step);
        let stages = roots.iter().map(|(step, instances, factory)| {
            let root = Node {
                step: *step,
                factory: Arc::clone(factory),
                inputs: Vec::new(),
                exit: None,
                side: 0,
            };
            StagePlan {
                instances: *instances,
                nodes: fuse(&graph, root, stage_of),
            }
        });
        let (stages, promises) = (
            stages.collect(),
            guarantee::promises(&graph, options, placement)?,
        );
        let mut options = options.clone();
        if placement.is_cluster() {
            options.memory_limit.get_or_insert(WORKER_MEMORY);
        }
        Ok(Self {
            graph,
            stages,
            tuning,
            options,
            metrics: JobMetrics::default(),
            placement,
            in_lockstep: false,
            promises,
            parallelism,
        })
    }

    /// The steps.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Returns the stages, each after those that feed it.
    pub fn stages(&self) -> &[StagePlan] {
        &self.stages
    }

    /// Returns the options that the plan was made with.
    pub fn options(&self) -> &RunOptions {
        &self.options
    }

    /// Returns where the stages run.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Returns whether the job stores its state in checkpoints.
    pub fn is_durable(&self) -> bool {
        self.placement.is_durable(&self.options)
    }

    /// Returns the counts and statuses that the job's stages publish.
    pub fn metrics(&self) -> &JobMetrics {
        &self.metrics
    }

    /// Plans the same pipeline again, with metrics of its own. `readers` has the number of instances of
    /// each source, by step. Without it, the sources are asked.
    pub fn replan(
        &self,
        parallelism: usize,
        readers: Option<&BTreeMap<usize, usize>>,
    ) -> Result<Self> {
        Self::new(
            self.graph.clone(),
            parallelism,
            self.tuning,
            &self.options,
            self.placement,
            readers,
        )
    }

    /// Lets no random seed decide the order of work, so that a simulation replays exactly.
    pub fn make_repeatable(&mut self) {
        self.tuning.repeatable = true;
    }

    /// Makes each stage take the steps of a test script in order, whichever senders they come from.
    pub fn run_in_lockstep(&mut self) {
        self.in_lockstep = true;
    }

    /// How many workers it needs: the most that it was asked for, as a whole or by a step.
    pub fn parallelism(&self) -> usize {
        self.stages
            .iter()
            .map(|stage| stage.instances)
            .fold(self.parallelism, usize::max)
    }

    /// How many batches may queue between two instances.
    pub fn buffer(&self) -> usize {
        self.options.buffer
    }

    /// What each output is like after a crash.
    pub fn promises(&self) -> &[Promise] {
        &self.promises
    }

    /// The plan as plain data.
    pub fn describe(&self) -> PlanDescription {
        let stages = self.stages.iter().map(|stage| {
            let fused = stage.nodes.iter().filter(|node| node.exit.is_none());
            StageDescription {
                parallelism: stage.instances,
                steps: fused
                    .map(|node| self.graph.steps()[node.step].label.name.clone())
                    .collect(),
                feeds: stage.exits().collect(),
            }
        });
        PlanDescription {
            pipeline: self.graph.describe(),
            stages: stages.collect(),
        }
    }

    /// Returns an attempt in this process, with no number yet.
    pub fn new_attempt(&self, environment: &dyn Environment, notify: &Notifier) -> Attempt {
        Attempt {
            number: 0,
            token: environment.token(),
            restored: 0,
            is_durable: self.is_durable(),
            guarantee: self.options.checkpoints.guarantee,
            disk: environment.disk(),
            budget: environment.budget(&self.options, notify),
            wakeup_replies: Arc::default(),
            allows_duplicates: self.options.checkpoints.allow_duplicates,
            allows_data_loss: self.options.checkpoints.allow_data_loss,
            stopping: Arc::default(),
            rejects: None,
            notify: Arc::clone(notify),
            remote: None,
        }
    }

    pub fn root(&self, stage: usize) -> &Step {
        &self.graph.steps()[self.stages[stage].nodes[0].step]
    }

    /// For each instance that sends to an instance of a stage, the input that it feeds.
    pub fn senders(&self, stage: usize) -> Vec<usize> {
        let instances = self
            .stages
            .iter()
            .flat_map(|other| std::iter::repeat_n(&other.nodes, other.instances));
        instances
            .flatten()
            .filter(|node| node.exit == Some(stage))
            .map(|node| node.side)
            .collect()
    }

    /// The number by which the receivers know the router at `position` in one instance of a stage, as an index into
    /// their [`senders`](Self::senders).
    pub fn sender_number(&self, stage: usize, index: usize, position: usize) -> usize {
        let nodes = &self.stages[stage].nodes;
        let Some(exit) = nodes[position].exit else {
            return 0;
        };
        let routers = |nodes: &[Node]| nodes.iter().filter(|node| node.exit == Some(exit)).count();
        let earlier: usize = self.stages[..stage]
            .iter()
            .map(|other| other.instances * routers(&other.nodes))
            .sum();
        earlier + index * routers(nodes) + routers(&nodes[..position])
    }

    pub fn split_request(&self, source: usize) -> SplitRequest {
        let stated = stated_parallelism(&self.graph, source).ok().flatten();
        split_request(
            &self.graph.steps()[source],
            stated.map_or(self.parallelism, |(own, _)| own),
            &self.options,
            self.placement,
        )
    }

    /// Whether a stop has anything to save or to publish first.
    fn saves_at_stop(&self) -> bool {
        self.is_durable() || self.promises.iter().any(|promise| promise.commits_early)
    }

    /// Whether a source holds input that cannot be read again, which a stop processes first.
    pub(crate) fn reads_on_at_stop(&self) -> bool {
        self.graph
            .steps()
            .iter()
            .filter_map(Step::source)
            .any(|source| source.forgets(self.is_durable()))
    }

    pub(crate) fn stops_at_barrier(&self) -> bool {
        self.saves_at_stop() || self.reads_on_at_stop()
    }

    /// For how long a stop waits for its barrier while no element moves.
    pub fn stop_timeout(&self) -> Duration {
        let mut sinks = self.graph.steps().iter().filter_map(Step::sink);
        let waits_for_reader =
            sinks.any(|sink| sink.waits_for_host || sink.reach == Reach::Console);
        if self.saves_at_stop() || (self.reads_on_at_stop() && !waits_for_reader) {
            self.options.checkpoints.stop_timeout
        } else if self.reads_on_at_stop() {
            // Whoever stops a job has often stopped reading its stream or its standard output.
            UNREAD_STREAM_TIMEOUT
        } else {
            Duration::ZERO
        }
    }

    /// How the job has ended if it was stopped without a barrier.
    pub fn halted(&self) -> Result<Ending> {
        if !self.saves_at_stop() {
            return Ok(Ending::Stopped);
        }
        let loss = match self.reads_on_at_stop() {
            true => {
                ", so the input since the previous checkpoint is lost, as it cannot be read again"
            }
            false => "",
        };
        Err(Error::failed(format_args!("the job was stopped before it could finish its last checkpoint{loss}")).help(
            "a new run starts as after a crash; look for a step, sink or store that is stuck, or raise --stop-timeout",
        ))
    }

    /// Tells the sources and the sinks that the job has ended.
    pub fn close(&self) {
        for step in self.graph.steps() {
            // The job has its result already.
            _ = Error::catch(|| {
                match &step.body {
                    StepBody::Source(source) => source.job_ended(),
                    StepBody::Sink(_, sink) => sink.close(),
                    StepBody::Fused(_) | StepBody::Shuffled { .. } => {}
                }
                Ok(())
            });
        }
    }
}

impl StagePlan {
    /// The stages that it sends to.
    pub fn exits(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter_map(|node| node.exit)
    }
}

fn split_request(
    source: &Step,
    parallelism: usize,
    options: &RunOptions,
    placement: Placement,
) -> SplitRequest {
    SplitRequest {
        parallelism,
        ordered: source.needs.order,
        is_durable: placement.is_durable(options),
        allows_data_loss: options.checkpoints.allow_data_loss,
    }
}

/// A bounded input may be dealt out, unless its order is needed or it goes straight to a sink.
fn gains_from_spreading(graph: &Graph, source: usize) -> bool {
    let Step { input, needs, .. } = &graph.steps()[source];
    let mut consumers = graph.consumers(Port {
        step: source,
        output: 0,
    });
    input.bounded && !needs.order && consumers.any(|step| graph.steps()[step].sink().is_none())
}

fn fuse(graph: &Graph, root: Node, stage_of: impl Fn(usize) -> Option<usize>) -> Vec<Node> {
    let mut node_of = vec![None; graph.steps().len()];
    node_of[root.step] = Some(0);
    let mut nodes = vec![root];
    for (index, step) in graph.steps().iter().enumerate() {
        let feeder = |port: &Port| Some((node_of[port.step]?, port.output));
        match &step.body {
            StepBody::Fused(factory) | StepBody::Sink(factory, _) => {
                let inputs = Vec::from_iter(step.inputs.iter().filter_map(feeder));
                if !inputs.is_empty() {
                    node_of[index] = Some(nodes.len());
                    nodes.push(Node {
                        step: index,
                        factory: Arc::clone(factory),
                        inputs,
                        exit: None,
                        side: 0,
                    });
                }
            }
            StepBody::Shuffled { router, .. } => {
                nodes.extend(step.inputs.iter().enumerate().filter_map(|(side, port)| {
                    Some(Node {
                        step: index,
                        factory: Arc::clone(router),
                        inputs: vec![feeder(port)?],
                        exit: stage_of(index),
                        side,
                    })
                }))
            }
            StepBody::Source(_) => {}
        }
    }
    nodes
}

/// The parallelism that steps ask for, among those that run in the stage that begins at `root`.
fn stated_parallelism(graph: &Graph, root: usize) -> Result<Option<(usize, &Step)>> {
    let mut is_inside = vec![false; graph.steps().len()];
    let mut stated: Option<(usize, &Step)> = None;
    for (index, step) in graph.steps().iter().enumerate().skip(root) {
        let is_fused = matches!(step.body, StepBody::Fused(_) | StepBody::Sink(..));
        is_inside[index] =
            index == root || (is_fused && step.inputs.iter().any(|port| is_inside[port.step]));
        let refuse = |cause: String, help: &str| {
            Err(Error::refused("invalid_parallelism", cause)
                .help(help)
                .in_step(&step.label))
        };
        match (step.parallelism.filter(|_| is_inside[index]), stated) {
            (Some(own), _) if !(1..=KEY_GROUPS).contains(&own) => {
                return refuse(
                    format!("its parallelism cannot be {own}"),
                    "give a number from 1 to 128",
                );
            }
            (Some(own), Some((other, first))) if own != other => {
                return refuse(
                    format!(
                        "it asks for {own} workers, and runs together with {}, which asks for {other}",
                        first.label
                    ),
                    "put `reshuffle()` between them",
                );
            }
            (Some(own), _) => stated = Some((own, step)),
            (None, _) => {}
        }
    }
    Ok(stated)
}
