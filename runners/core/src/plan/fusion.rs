//! Divides a graph into stages, and decides how many instances each stage has.
//!
//! A *stage* is the steps between two shuffles, and its *root* is its first step. A *router* is the
//! operator that sends a stage's elements into a shuffle. A step's `needs.order` says that a later
//! step depends on the order in which elements arrive. An *instance* is one parallel copy of a
//! stage, which error messages call a *worker*. To *spread* a source is to add a reshuffle after
//! it, so that the later steps can have more instances than the source has.
//!
//! A step's `StepBody` says how the step runs. A `Shuffled` step, such as a group-by-key, receives
//! its input through a shuffle, and so is a root, as a `Source` is. A `Fused` step, such as a map,
//! runs in the stage of its input, as a `Sink` does. A `Port` is one output of one step.

use std::collections::BTreeMap;
use std::sync::Arc;

use panewise_sdk::graph::{Graph, OperatorFactory, OperatorSetup, Port, Step, StepBody};
use panewise_sdk::source::SplitRequest;
use panewise_sdk::{Error, KEY_GROUPS, Result};

use super::{NodeOutput, Placement, PlannedOperator, StagePlan};
use crate::options::RunOptions;

/// The step at which a stage begins.
struct StageRoot {
    /// The position of the step in the graph.
    step: usize,
    /// How many instances of the stage run.
    instances: usize,
    /// The function that creates the step's operator for one instance.
    factory: OperatorFactory,
}

/// A parallelism that the user has set on a step, in place of the job's default.
#[derive(Clone, Copy)]
pub(super) struct StatedParallelism<'a> {
    /// The number of instances.
    pub(super) workers: usize,
    /// The last step of the stage that asks for this parallelism.
    step: &'a Step,
}

/// Returns the stages of a graph, each after the stages that feed it. Adds a reshuffle after each
/// source that has fewer instances than the parallelism, if `gains_from_spreading` holds.
/// `placement` says whether the job runs in this process or on a cluster. If `readers` is given, it
/// has the number of instances of each source, by the position of its step, and the sources are
/// divided into splits only when their operators are created. See [`Plan::new`](super::Plan::new).
pub(super) fn plan_stages(
    graph: &mut Graph,
    parallelism: usize,
    options: &RunOptions,
    placement: Placement,
    readers: Option<&BTreeMap<usize, usize>>,
) -> Result<Vec<StagePlan>> {
    let mut roots = Vec::new();
    let mut errors = Vec::new();
    // The loop may add steps to the graph, so it cannot hold an iterator.
    let mut step = 0;
    while let Some(current @ Step { body, label, .. }) = graph.steps().get(step) {
        let is_root = matches!(body, StepBody::Source(_) | StepBody::Shuffled { .. });
        let stated = if is_root {
            stated_parallelism(graph, step)?
        } else {
            None
        };
        let wanted = stated.map_or(parallelism, |stated| stated.workers);
        match body.clone() {
            StepBody::Source(source) => {
                let request = split_request(current, wanted, options, placement);
                // `divide` splits a source's input. It returns the number of instances that can
                // read the splits, and the factory of their operators.
                let divided = match readers {
                    Some(readers) => {
                        let instances = readers.get(&step).copied().unwrap_or(wanted);
                        let divide_later: OperatorFactory =
                            Arc::new(move |setup: &OperatorSetup<'_>| {
                                let (_, factory) = Arc::clone(&source).divide(request)?;
                                factory(setup)
                            });
                        Ok((instances, divide_later))
                    }
                    None => Error::catch(|| source.divide(request)),
                };
                match divided {
                    Ok((instances, factory)) => {
                        roots.push(StageRoot {
                            step,
                            instances,
                            factory,
                        });
                        // The type of a source's elements need not be serializable, so the elements
                        // cannot be spread over the processes of a cluster.
                        if instances < wanted
                            && !placement.is_cluster()
                            && gains_from_spreading(graph, step)
                        {
                            graph.spread(step);
                        } else if instances < wanted
                            && let Some(stated) = stated
                            && stated.step.source().is_none()
                        {
                            let cause = format!(
                                "it asks for {wanted} workers, and runs together with {label}, \
                                 which can use {instances}"
                            );
                            errors.push(
                                Error::refused("invalid_parallelism", cause)
                                    .help("put `reshuffle()` before it")
                                    .in_step(&stated.step.label),
                            );
                        }
                    }
                    Err(error) => errors.push(error.in_step(label)),
                }
            }
            StepBody::Shuffled { operator, .. } => roots.push(StageRoot {
                step,
                instances: wanted,
                factory: operator,
            }),
            StepBody::Fused(_) | StepBody::Sink(..) => {}
        }
        step += 1;
    }
    Error::all(errors)?;
    Ok(roots.iter().map(|root| fuse(graph, root, &roots)).collect())
}

/// Returns the request with which a source is divided among `parallelism` instances. `is_durable`
/// tells the source whether the job has checkpoints.
pub(super) fn split_request(
    source: &Step,
    parallelism: usize,
    options: &RunOptions,
    placement: Placement,
) -> SplitRequest {
    let mut request = SplitRequest::new(parallelism);
    request.ordered = source.needs.order;
    request.is_durable = placement.is_durable(options);
    request.allows_data_loss = options.checkpoints.allow_data_loss;
    request
}

/// Returns whether a source's elements should be spread over more instances than read the source.
/// That holds for a bounded source, unless a later step needs the order of its elements, or only
/// sinks read it.
fn gains_from_spreading(graph: &Graph, source: usize) -> bool {
    let Step { input, needs, .. } = &graph.steps()[source];
    let mut consumers = graph.consumers(Port {
        step: source,
        output: 0,
    });
    input.bounded && !needs.order && consumers.any(|step| graph.steps()[step].sink().is_none())
}

/// Returns the stage that begins at `root`. `roots` has the root of every stage, in order.
fn fuse(graph: &Graph, root: &StageRoot, roots: &[StageRoot]) -> StagePlan {
    // For each step, its position in the stage, if it is in the stage.
    let mut node_of = vec![None; graph.steps().len()];
    node_of[root.step] = Some(0);
    let mut nodes = vec![PlannedOperator {
        step: root.step,
        factory: Arc::clone(&root.factory),
        inputs: Vec::new(),
        target_stage: None,
        target_input: 0,
    }];
    for (index, step) in graph.steps().iter().enumerate() {
        let output_in_stage = |port: &Port| {
            Some(NodeOutput {
                node: node_of[port.step]?,
                output: port.output,
            })
        };
        match &step.body {
            StepBody::Fused(factory) | StepBody::Sink(factory, _) => {
                let inputs: Vec<_> = step.inputs.iter().filter_map(output_in_stage).collect();
                if !inputs.is_empty() {
                    node_of[index] = Some(nodes.len());
                    nodes.push(PlannedOperator {
                        step: index,
                        factory: Arc::clone(factory),
                        inputs,
                        target_stage: None,
                        target_input: 0,
                    });
                }
            }
            StepBody::Shuffled { router, .. } => {
                for (side, port) in step.inputs.iter().enumerate() {
                    if let Some(input) = output_in_stage(port) {
                        nodes.push(PlannedOperator {
                            step: index,
                            factory: Arc::clone(router),
                            inputs: vec![input],
                            target_stage: roots.iter().position(|root| root.step == index),
                            target_input: side,
                        });
                    }
                }
            }
            StepBody::Source(_) => {}
        }
    }
    StagePlan {
        instances: root.instances,
        nodes,
    }
}

/// Returns the parallelism that the steps ask for in the stage that begins at step `root`. Fails if
/// a step's parallelism is out of range, or if two steps disagree.
pub(super) fn stated_parallelism(
    graph: &Graph,
    root: usize,
) -> Result<Option<StatedParallelism<'_>>> {
    let mut is_in_stage = vec![false; graph.steps().len()];
    let mut stated: Option<StatedParallelism<'_>> = None;
    for (index, step) in graph.steps().iter().enumerate().skip(root) {
        let is_fused = matches!(step.body, StepBody::Fused(_) | StepBody::Sink(..));
        is_in_stage[index] =
            index == root || (is_fused && step.inputs.iter().any(|port| is_in_stage[port.step]));
        if !is_in_stage[index] {
            continue;
        }
        let Some(workers) = step.parallelism else {
            continue;
        };
        let invalid = |cause: String, help: &str| {
            Error::refused("invalid_parallelism", cause)
                .help(help)
                .in_step(&step.label)
        };
        if !(1..=KEY_GROUPS).contains(&workers) {
            let cause = format!("its parallelism cannot be {workers}");
            return Err(invalid(cause, "give a number from 1 to 128"));
        }
        if let Some(earlier) = stated
            && earlier.workers != workers
        {
            let cause = format!(
                "it asks for {workers} workers, and runs together with {}, which asks for {}",
                earlier.step.label, earlier.workers
            );
            return Err(invalid(cause, "put `reshuffle()` between them"));
        }
        stated = Some(StatedParallelism { workers, step });
    }
    Ok(stated)
}
