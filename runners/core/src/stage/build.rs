//! Builds one instance of a stage from the plan: creates its operators, and connects their outputs.
//!
//! A *stage* is the steps between two shuffles, fused like an operator chain in Flink. A *sender*
//! is one upstream instance that feeds the stage, and a *link* is the stage's connection to one
//! downstream instance. A *router* is the operator that sends a stage's elements into a shuffle. A
//! *probe* is the shared memory in which a stage shows what it is doing. A *node* is the plan for
//! one operator. An *attempt* is one run of the job between restarts, and `Attempt` is the context
//! that its operators share. The fields of [`Stage`] are explained where the type is defined.

use std::collections::VecDeque;
use std::sync::Arc;

use panewise_sdk::checkpoint::{Attempt, KeyGroups};
use panewise_sdk::graph::StepBody;
use panewise_sdk::operator::{Flow, OperatorInstance};
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result, WatermarkMerger};

use super::barriers::BarrierAlignment;
use super::samples::PaneSampler;
use super::{Destination, OperatorInput, Output, RunningOperator, SenderInput, Stage, rejects};
use crate::metrics::probe::{OperatorProbe, StageProbe};
use crate::plan::Plan;
use crate::sync::lock;

impl Stage {
    /// Builds instance `index` of a stage, and registers its counters and probe in the plan's
    /// metrics.
    pub fn new(plan: &Plan, stage: usize, index: usize, attempt: &Attempt) -> Result<Self> {
        let built = Self::build(plan, stage, index, attempt)?;
        let mut metrics = plan.metrics.lock();
        for operator in &built.operators {
            metrics.register(operator.step, &operator.counters);
        }
        metrics.probes.push(Arc::clone(&built.probe));
        Ok(built)
    }

    /// Returns the status that each operator of a stage has before any input, with the position of
    /// the operator's step.
    pub(crate) fn statuses(
        plan: &Plan,
        stage: usize,
        attempt: &Attempt,
    ) -> Result<Vec<(usize, OperatorStatus)>> {
        let mut built = Self::build(plan, stage, 0, attempt)?;
        built.publish_status();
        Ok(built
            .probe
            .nodes
            .iter()
            .map(|operator| (operator.step, lock(&operator.status).clone()))
            .collect())
    }

    /// Builds instance `index` of a stage, without registering it in the plan's metrics.
    pub(super) fn build(
        plan: &Plan,
        stage: usize,
        index: usize,
        attempt: &Attempt,
    ) -> Result<Self> {
        let stage_plan = &plan.stages[stage];
        let mut sender_inputs: Vec<SenderInput> = Vec::new();
        for input in plan.senders(stage) {
            let index_in_input = count_senders(&sender_inputs, input);
            sender_inputs.push(SenderInput {
                input,
                index_in_input,
            });
        }
        // Each input of the stage's first step gets a merger, which combines the watermarks of that
        // input's senders. `idle_after` is the input's timeout for idleness.
        let mergers = plan
            .root(stage)
            .input_infos
            .iter()
            .enumerate()
            .map(|(input, collection)| {
                WatermarkMerger::new(count_senders(&sender_inputs, input), collection.idle_after)
            })
            .collect();
        let senders = sender_inputs.len();
        let reads_source = senders == 0;

        let mut operators = build_operators(plan, stage, index, attempt)?;
        if reads_source {
            // `Flow::More` makes the stage call the source even without input.
            operators[0].flow = Flow::More;
        }
        let links = stage_plan
            .target_stages()
            .map(|target| plan.stages[target].instances)
            .sum();
        let probes = stage_plan
            .nodes
            .iter()
            .map(|node| {
                OperatorProbe::new(
                    node.step,
                    node.target_stage.is_some(),
                    plan.graph.steps()[node.step].key_inspector.clone(),
                )
            })
            .collect();
        let grouping_listener = plan.metrics.lock().grouping_listener.clone();
        Ok(Self {
            probe: StageProbe::new(probes, grouping_listener),
            operators,
            mergers,
            sender_inputs,
            // Only a test that takes its scripted input in order tracks each sender's position in
            // the script.
            sender_script_positions: vec![
                Some(0);
                if plan.follows_script_order {
                    senders
                } else {
                    0
                }
            ],
            notices: Vec::new(),
            wakeup_replies: Vec::new(),
            now: Timestamp::MIN,
            reads_source,
            open_senders: senders,
            delayed_batches: std::iter::repeat_with(Vec::new).take(links).collect(),
            is_delaying: false,
            outbox: VecDeque::new(),
            emitted: Vec::new(),
            watermark: Timestamp::MIN,
            script_step: 0,
            open_operators: 0..0,
            alignment: BarrierAlignment::new(
                attempt.number,
                KeyGroups::of_instance(index, stage_plan.instances),
            ),
            // A job with checkpoints stores a few panes, with which a restore detects that the
            // user's closures have changed.
            sampling: if attempt.is_durable {
                PaneSampler::new(plan, stage)
            } else {
                None
            },
            attempt: attempt.clone(),
        })
    }
}

/// Returns how many of `senders` feed `input`.
fn count_senders(senders: &[SenderInput], input: usize) -> usize {
    senders
        .iter()
        .filter(|sender| sender.input == input)
        .count()
}

/// Creates the operators of instance `index` of a stage, and connects each to its links, or to the
/// later operators that read its output.
fn build_operators(
    plan: &Plan,
    stage: usize,
    index: usize,
    attempt: &Attempt,
) -> Result<Vec<RunningOperator>> {
    let mut operators: Vec<RunningOperator> = Vec::new();
    let mut next_link = 0;
    for (position, node) in plan.stages[stage].nodes.iter().enumerate() {
        let step = &plan.graph.steps()[node.step];
        let counters = Arc::default();
        // `promises` has the delivery guarantee of each sink. `target_guarantee` is the one that
        // the sink should try to give.
        let sink_guarantee = plan
            .promises()
            .iter()
            .find(|sink_guarantee| sink_guarantee.index == node.step);
        // This adds the function through which a sink writes its dead letters.
        let mut attempt = rejects::attempt_for_step(&plan.graph, node.step, plan.tuning, attempt);
        attempt.guarantee = sink_guarantee.map_or(attempt.guarantee, |sink_guarantee| {
            sink_guarantee.target_guarantee
        });

        // A router is told how many instances it sends to. Any other operator is told how many its
        // own stage has.
        let count = plan.stages[node.target_stage.unwrap_or(stage)].instances;
        let instance = OperatorInstance {
            index,
            count,
            senders: node
                .target_stage
                .map_or(0, |target| plan.senders(target).len()),
            sender: plan.sender_number(stage, index, position),
            step: node.step,
            tuning: plan.tuning,
            counters: Arc::clone(&counters),
            attempt,
        };
        let setup = step.setup(node.inputs.len(), node.target_input, instance);
        let operator =
            Error::catch(|| (node.factory)(&setup)).map_err(|error| error.in_step(&step.label))?;

        for (input, feeder) in node.inputs.iter().enumerate() {
            if let Destination::Operators(outputs) = &mut operators[feeder.node].destination {
                outputs[feeder.output]
                    .readers
                    .push(OperatorInput { position, input });
            }
        }
        // A router may hold batches back to send a window's new pane and the retractions of its
        // earlier panes together (`whole_firings`). When extra checks are on (`Tuning::checked`),
        // it also encodes and decodes each batch (`round_trip`), so that tests notice any data that
        // serialization loses.
        let destination = if node.target_stage.is_some() {
            let first = next_link;
            next_link += count;
            let round_trip = match step.body {
                StepBody::Shuffled { batch_codec, .. } if plan.tuning.checked => batch_codec,
                _ => None,
            };
            Destination::Links {
                first,
                whole_firings: step.takes_whole_firings(),
                round_trip,
            }
        } else {
            // A `cloner` copies a batch, for an output that several operators read.
            let outputs = step.outputs.iter().map(|&cloner| Output {
                readers: Vec::new(),
                cloner,
            });
            Destination::Operators(outputs.collect())
        };
        operators.push(RunningOperator {
            operator,
            step: node.step,
            label: step.label.clone(),
            counters,
            queue: VecDeque::new(),
            flow: Flow::Ready,
            destination,
        });
    }
    Ok(operators)
}
