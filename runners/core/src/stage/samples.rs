//! Detects a change in the closures between a retracting grouping and the next grouping. A pane and
//! its later retraction both pass through those closures. After a change, the closures would turn
//! the retraction into different elements than they turned the pane into, so the two would no
//! longer cancel.
//!
//! While the job runs, a stage samples a few of its grouping's batches of panes, with a digest of
//! the elements that the closures make from each batch for each later grouping. A restore sends the
//! same batches through the new code, in a *trial* copy of the stage, and compares the digests.
//!
//! A *grouping* is a step that groups by key and window. A *retracting grouping* cancels each
//! earlier pane with a *retraction* (a flagged copy) before it emits the next. A *digest* is a hash
//! of elements. A *router* is the operator that sends a stage's elements into a shuffle. A *stage*
//! is a chain of steps between two shuffles, like an operator chain in Flink.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use panewise_sdk::batch::AnyBatch;
use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::graph::{Sampler, Step};
use panewise_sdk::operator::{Context, Flow, Operator};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::{Activity, Message, Stage};
use crate::checkpoint::manifest::PaneSample;
use crate::plan::Plan;

/// How many panes an instance samples between two checkpoints.
const PANES_PER_CHECKPOINT: usize = 32;
/// How many sampled panes all the instances of a step keep together.
const MAX_KEPT_PANES: usize = 256;
/// The size in bytes above which an encoded sample is not kept.
const MAX_SAMPLE_BYTES: usize = 64 << 10;

/// Samples the panes of the retracting grouping at which a stage begins.
pub(super) struct PaneSampler {
    /// The functions that encode and decode the grouping's panes.
    root: Sampler,
    /// For each operator of the stage that routes retractions to a later grouping, the functions
    /// that compute a digest of that grouping's input. The entry is `None` for other operators.
    consumers: Vec<Option<Sampler>>,
    /// How many more panes to sample before the next checkpoint.
    wanted: usize,
    /// Whether the batches now flowing through the stage stem from the last sample in `kept`.
    is_tracing: bool,
    /// The samples, oldest first.
    kept: VecDeque<PaneSample>,
    /// How many panes this instance keeps. A snapshot drops the oldest sample for as long as the
    /// remaining samples still hold at least this many panes.
    max_panes: usize,
}

impl PaneSampler {
    /// Returns the sampler of a stage, or `None` if the stage has nothing to sample.
    pub(super) fn new(plan: &Plan, stage: usize) -> Option<Self> {
        let stage_plan = &plan.stages[stage];
        let sampler = |step: &Step| step.grouping.as_ref().map(|grouping| grouping.sampler);
        let root = sampler(plan.root(stage))?;
        if !plan.root(stage).retracts() {
            return None;
        }
        let consumers: Vec<_> = stage_plan
            .nodes
            .iter()
            .map(|node| {
                let step = &plan.graph.steps()[node.step];
                let routes_retractions =
                    node.target_stage.is_some() && step.input.has_retractions();
                if routes_retractions {
                    sampler(step)
                } else {
                    None
                }
            })
            .collect();
        if consumers.iter().all(Option::is_none) {
            return None;
        }
        Some(Self {
            root,
            consumers,
            wanted: PANES_PER_CHECKPOINT,
            is_tracing: false,
            kept: VecDeque::new(),
            max_panes: PANES_PER_CHECKPOINT.max(MAX_KEPT_PANES / stage_plan.instances),
        })
    }

    /// Returns whether more panes should be sampled before the next checkpoint.
    pub(super) fn is_wanted(&self) -> bool {
        self.wanted > 0
    }

    /// Samples the output of one call of the first operator, if that output is a single batch of
    /// panes.
    pub(super) fn root_emitted(&mut self, emitted: &[(usize, AnyBatch)]) -> Result<()> {
        self.is_tracing = false;
        if !self.is_wanted() {
            return Ok(());
        }
        let mut batches = emitted.iter().filter(|(_, batch)| !batch.is_empty());
        if let Some((0, batch)) = batches.next()
            && batches.next().is_none()
        {
            self.wanted = self.wanted.saturating_sub(batch.len());
            let panes = (self.root.encode)(batch)?;
            if panes.0.len() <= MAX_SAMPLE_BYTES {
                self.is_tracing = true;
                self.kept.push_back(PaneSample {
                    panes,
                    count: batch.len(),
                    digests: BTreeMap::new(),
                });
            }
        }
        Ok(())
    }

    /// Adds a batch to the current sample's digest for the step `name`, if the operator at position
    /// `node` is the router of a later grouping.
    pub(super) fn add_to_digest(
        &mut self,
        node: usize,
        name: &str,
        batch: &AnyBatch,
    ) -> Result<()> {
        if self.is_tracing
            && !batch.is_empty()
            && let Some(consumer) = self.consumers[node]
            && let Some(sample) = self.kept.back_mut()
        {
            let digest = sample.digests.entry(name.into()).or_default();
            *digest = digest.wrapping_add((consumer.digest)(batch)?);
        }
        Ok(())
    }

    /// Returns the samples for a checkpoint, and begins to sample for the next checkpoint.
    pub(super) fn snapshot(&mut self) -> Vec<PaneSample> {
        self.wanted = PANES_PER_CHECKPOINT;
        self.is_tracing = false;
        while self
            .kept
            .iter()
            .skip(1)
            .map(|sample| sample.count)
            .sum::<usize>()
            >= self.max_panes
        {
            self.kept.pop_front();
        }
        self.kept.clone().into()
    }
}

/// Replaces an operator that a trial must not run.
struct StubOperator {
    /// Whether the input is passed on. Otherwise it is dropped.
    forwards: bool,
}

impl Operator for StubOperator {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if self.forwards {
            cx.emit(0, batch);
        }
        Ok(Flow::Ready)
    }
}

impl Stage {
    /// Takes over a checkpoint's samples, and runs each through the current closures. Fails if a
    /// sample's digest has changed at a later grouping that has restored state from the old
    /// closures. Given the position of a grouping's step, `depends` says whether that is so.
    pub(crate) fn inherit_samples(
        &mut self,
        plan: &Plan,
        stage: usize,
        attempt: &Attempt,
        samples: &[PaneSample],
        depends: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        let Some(sampler) = &mut self.sampling else {
            return Ok(());
        };
        let stage_plan = &plan.stages[stage].nodes;
        // For each operator of the stage, whether it leads to a later grouping, so that the trial
        // must run it.
        let mut is_needed: Vec<_> = sampler.consumers.iter().map(Option::is_some).collect();
        for (position, node) in stage_plan.iter().enumerate().rev() {
            for input in &node.inputs {
                is_needed[input.node] |= is_needed[position];
            }
        }
        let mut trial = Self::build(plan, stage, 0, attempt)?;
        // The first operator, the grouping, is replaced by a stub that passes the sampled panes on.
        for (position, node) in trial.operators.iter_mut().enumerate() {
            if position == 0 || !is_needed[position] {
                node.operator = Box::new(StubOperator {
                    forwards: position == 0,
                });
            }
        }

        for old in samples {
            let batch = (sampler.root.decode)(&old.panes)
                .map_err(|error| error.in_step(&plan.root(stage).label))?;
            trial.sampling = PaneSampler::new(plan, stage);
            trial.push(0, Message::Batches(vec![batch]));
            while trial.work(Timestamp::EPOCH, Waker::noop(), false)? == Activity::Worked {}
            trial.outbox.clear();
            let Some(new) = trial
                .sampling
                .take()
                .and_then(|mut sampling| sampling.kept.pop_back())
            else {
                continue;
            };
            for (node, consumer) in stage_plan.iter().zip(&sampler.consumers) {
                let Step { label, .. } = &plan.graph.steps()[node.step];
                if consumer.is_some()
                    && depends(node.step)
                    && old.digests.get(&label.name) != new.digests.get(&label.name)
                {
                    return Err(
                        changed_closure(&plan.root(stage).label.name, &label.name).in_step(label)
                    );
                }
            }
            sampler.kept.push_back(new);
        }
        Ok(())
    }
}

/// Returns the error for a change in the closures between the groupings `origin` and `consumer`.
fn changed_closure(origin: &str, consumer: &str) -> Error {
    let cause = format!(
        "the steps between `{origin}` and this one give other results than they did, so a \
         retraction would not cancel what its pane added"
    );
    Error::refused("changed_closure", cause).help(format_args!(
        "undo the change, start both empty with --drop-state, or give --keep-state '{consumer}' if \
         no current pane is affected"
    ))
}
