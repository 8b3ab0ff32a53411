//! Fuses a graph's steps into stages.
//!
//! A stage begins at a source or just after a shuffle, and takes in every step that can be reached from
//! there without crossing another. A step after a flatten is therefore copied into the stage of each input.

use std::sync::Arc;

use panewise_sdk::graph::{Body, Description, Factory, Graph, Port, Step};
use panewise_sdk::operator::Tuning;
use panewise_sdk::source::SplitRequest;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::guarantee::{self, Promise};
use crate::options::RunOptions;
use crate::report::Ending;
use crate::tally::Tally;

/// A validated pipeline, divided into stages for a runner.
pub struct Plan {
    pub(crate) graph: Graph,
    pub(crate) stages: Vec<StagePlan>,
    pub(crate) tuning: Tuning,
    pub(crate) options: RunOptions,
    pub(crate) tally: Tally,
    promises: Vec<Promise>,
    parallelism: usize,
}

pub(crate) struct StagePlan {
    pub(crate) instances: usize,
    /// The first is the root, and each comes after those that feed it.
    pub(crate) nodes: Vec<Node>,
}

pub(crate) struct Node {
    pub(crate) step: usize,
    pub(crate) factory: Factory,
    /// For each of its inputs in this stage: the node and the output that feed it.
    pub(crate) inputs: Vec<(usize, usize)>,
    /// For a router: the stage that it sends to.
    pub(crate) exit: Option<usize>,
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
    pub(crate) fn new(
        mut graph: Graph,
        parallelism: usize,
        tuning: Tuning,
        options: &RunOptions,
    ) -> Result<Self> {
        // The step at which each stage begins, with its number of instances and its factory.
        let (mut roots, mut errors, mut step) = (Vec::new(), Vec::new(), 0);
        while let Some(current @ Step { body, label, .. }) = graph.steps().get(step) {
            match body.clone() {
                Body::Source(source) => {
                    match Error::catch(|| source.divide(split_request(current, parallelism, options))) {
                        Ok((instances, factory)) => {
                            roots.push((step, instances, factory));
                            if instances < parallelism && gains_from_spreading(&graph, step) {
                                graph.spread(step);
                            }
                        }
                        Err(error) => errors.push(error.in_step(label)),
                    }
                }
                Body::Shuffled { operator, .. } => roots.push((step, parallelism, operator)),
                Body::Fused(_) | Body::Sink(..) => {}
            }
            step += 1;
        }
        Error::all(errors)?;

        let stage_of = |step: usize| roots.iter().position(|&(root, ..)| root == step);
        let stages = roots.iter().map(|(step, instances, factory)| {
            let root = Node { step: *step, factory: Arc::clone(factory), inputs: Vec::new(), exit: None };
            StagePlan { instances: *instances, nodes: fuse(&graph, root, stage_of) }
        });
        let (stages, promises) = (stages.collect(), guarantee::promises(&graph, &options.checkpoints)?);
        Ok(Self {
            graph,
            stages,
            tuning,
            options: options.clone(),
            tally: Tally::default(),
            promises,
            parallelism,
        })
    }

    /// The steps.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// How many workers it is for.
    pub fn parallelism(&self) -> usize {
        self.parallelism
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
                steps: fused.map(|node| self.graph.steps()[node.step].label.name.clone()).collect(),
                feeds: stage.exits().collect(),
            }
        });
        PlanDescription { pipeline: self.graph.describe(), stages: stages.collect() }
    }

    pub(crate) fn root(&self, stage: usize) -> &Step {
        &self.graph.steps()[self.stages[stage].nodes[0].step]
    }

    /// How many instances send to each instance of a stage.
    pub(crate) fn senders(&self, stage: usize) -> usize {
        self.stages
            .iter()
            .filter(|other| other.exits().any(|exit| exit == stage))
            .map(|other| other.instances)
            .sum()
    }

    pub(crate) fn split_request(&self, source: &Step) -> SplitRequest {
        split_request(source, self.parallelism, &self.options)
    }

    /// Whether a stop has anything to save or to publish first.
    pub(crate) fn stops_at_barrier(&self) -> bool {
        self.options.checkpoints.checkpoint_dir.is_some()
            || self.promises.iter().any(|promise| promise.commits_early)
    }

    /// How the job has ended if it was stopped without a barrier.
    pub(crate) fn halted(&self) -> Result<Ending> {
        if !self.stops_at_barrier() {
            return Ok(Ending::Stopped);
        }
        Err(Error::failed("the job was stopped before it could finish its last checkpoint").help(
            "a new run starts as after a crash; look for a step, sink or store that is stuck, or raise --stop-timeout",
        ))
    }

    pub(crate) fn close_sinks(&self) {
        for step in self.graph.steps() {
            if let Body::Sink(_, sink) = &step.body {
                // The job has its result already.
                _ = Error::catch(|| {
                    sink.close();
                    Ok(())
                });
            }
        }
    }
}

impl StagePlan {
    /// The stages that it sends to.
    pub(crate) fn exits(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter_map(|node| node.exit)
    }
}

fn split_request(source: &Step, parallelism: usize, options: &RunOptions) -> SplitRequest {
    SplitRequest {
        parallelism,
        ordered: source.needs.order,
        is_durable: options.checkpoints.checkpoint_dir.is_some(),
    }
}

/// A bounded input may be dealt out, unless its order is needed or it goes straight to a sink.
fn gains_from_spreading(graph: &Graph, source: usize) -> bool {
    let Step { input, needs, .. } = &graph.steps()[source];
    let mut consumers = graph.consumers(Port { step: source, output: 0 });
    input.bounded && !needs.order && consumers.any(|step| graph.steps()[step].sink().is_none())
}

fn fuse(graph: &Graph, root: Node, stage_of: impl Fn(usize) -> Option<usize>) -> Vec<Node> {
    let mut node_of = vec![None; graph.steps().len()];
    node_of[root.step] = Some(0);
    let mut nodes = vec![root];
    for (index, step) in graph.steps().iter().enumerate() {
        let inputs: Vec<_> =
            step.inputs.iter().filter_map(|port| Some((node_of[port.step]?, port.output))).collect();
        let (factory, exit) = match &step.body {
            Body::Fused(factory) | Body::Sink(factory, _) if !inputs.is_empty() => {
                node_of[index] = Some(nodes.len());
                (factory, None)
            }
            Body::Shuffled { router, .. } if !inputs.is_empty() => (router, stage_of(index)),
            _ => continue,
        };
        nodes.push(Node { step: index, factory: Arc::clone(factory), inputs, exit });
    }
    nodes
}
