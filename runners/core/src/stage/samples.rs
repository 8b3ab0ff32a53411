//! Notices a change in the closures between a retracting grouping and the next.
//!
//! While the job runs, a stage notes a few of its grouping's batches, and digests of what each became on the
//! way to each later grouping. A restore sends the same batches through the new code.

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

/// How many panes an instance samples between two checkpoints, and how many a whole step keeps.
const NEW_PANES: usize = 32;
const KEPT_PANES: usize = 256;
/// A sample that is larger than this is not kept.
const LARGEST: usize = 64 << 10;

pub(super) struct Sampling {
    root: Sampler,
    /// For each node: its step's sampler, if it is the router of a grouping that takes retractions.
    consumers: Vec<Option<Sampler>>,
    wanted: usize,
    /// Whether what flows through the stage stems from the last of `kept`.
    is_tracing: bool,
    kept: VecDeque<PaneSample>,
    most: usize,
}

impl Sampling {
    /// `None` if the stage has nothing to sample.
    pub(super) fn new(plan: &Plan, stage: usize) -> Option<Self> {
        let (layout, sampler) = (&plan.stages[stage], |step: &Step| {
            step.grouping.as_ref().map(|grouping| grouping.sampler)
        });
        let root = sampler(plan.root(stage)).filter(|_| plan.root(stage).retracts())?;
        let consumers = Vec::from_iter(layout.nodes.iter().map(|node| {
            let step = &plan.graph.steps()[node.step];
            sampler(step).filter(|_| node.exit.is_some() && step.input.has_retractions())
        }));
        let most = NEW_PANES.max(KEPT_PANES / layout.instances);
        let is_needed = consumers.iter().any(Option::is_some);
        is_needed.then(|| Self {
            root,
            consumers,
            wanted: NEW_PANES,
            is_tracing: false,
            kept: VecDeque::new(),
            most,
        })
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.wanted > 0
    }

    /// Takes note of what one call of the first operator has emitted.
    pub(super) fn root_emitted(&mut self, emitted: &[(usize, AnyBatch)]) -> Result<()> {
        self.is_tracing = false;
        let mut batches = emitted.iter().filter(|(_, batch)| !batch.is_empty());
        if let (true, Some((0, batch)), None) = (self.is_wanted(), batches.next(), batches.next()) {
            self.wanted = self.wanted.saturating_sub(batch.len());
            let panes = (self.root.encode)(batch)?;
            self.is_tracing = panes.0.len() <= LARGEST;
            self.kept.extend(self.is_tracing.then(|| PaneSample {
                panes,
                count: batch.len(),
                digests: BTreeMap::new(),
            }));
        }
        Ok(())
    }

    /// Takes note of a batch that is about to be pushed to a node.
    pub(super) fn reached(&mut self, node: usize, name: &str, batch: &AnyBatch) -> Result<()> {
        if let (true, Some(consumer), Some(sample)) = (
            self.is_tracing && !batch.is_empty(),
            self.consumers[node],
            self.kept.back_mut(),
        ) {
            let digest = sample.digests.entry(name.into()).or_default();
            *digest = digest.wrapping_add((consumer.digest)(batch)?);
        }
        Ok(())
    }

    pub(super) fn snapshot(&mut self) -> Vec<PaneSample> {
        (self.wanted, self.is_tracing) = (NEW_PANES, false);
        while self
            .kept
            .iter()
            .skip(1)
            .map(|sample| sample.count)
            .sum::<usize>()
            >= self.most
        {
            self.kept.pop_front();
        }
        self.kept.clone().into()
    }
}

/// Stands in for an operator that a trial must not run. It passes its input on, or drops it.
struct Stand(bool);

impl Operator for Stand {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if self.0 {
            cx.emit(0, batch);
        }
        Ok(Flow::Ready)
    }
}

impl Stage {
    /// Takes over a checkpoint's samples. It fails if they now become something else for a later grouping
    /// whose state `depends` on them.
    pub(crate) fn inherit_samples(
        &mut self,
        plan: &Plan,
        stage: usize,
        attempt: &Attempt,
        samples: &[PaneSample],
        depends: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(own) = self.sampling.as_mut().filter(|_| !samples.is_empty()) else {
            return Ok(());
        };
        let layout = &plan.stages[stage].nodes;
        let mut is_needed = Vec::from_iter(own.consumers.iter().map(Option::is_some));
        for (position, node) in layout.iter().enumerate().rev() {
            node.inputs
                .iter()
                .for_each(|&(feeder, _)| is_needed[feeder] |= is_needed[position]);
        }
        let mut trial = Self::build(plan, stage, 0, attempt)?;
        for (position, node) in trial
            .nodes
            .iter_mut()
            .enumerate()
            .filter(|&(position, _)| position == 0 || !is_needed[position])
        {
            node.operator = Box::new(Stand(position == 0));
        }

        for old in samples {
            let batch = (own.root.decode)(&old.panes)
                .map_err(|error| error.in_step(&plan.root(stage).label))?;
            trial.sampling = Sampling::new(plan, stage);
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
            for node in layout
                .iter()
                .zip(&own.consumers)
                .filter_map(|(node, consumer)| consumer.map(|_| node))
            {
                let Step { label, .. } = &plan.graph.steps()[node.step];
                if depends(node.step)
                    && old.digests.get(&label.name) != new.digests.get(&label.name)
                {
                    return Err(changed(&plan.root(stage).label.name, &label.name).in_step(label));
                }
            }
            own.kept.push_back(new);
        }
        Ok(())
    }
}

fn changed(origin: &str, consumer: &str) -> Error {
    let cause = format!(
        "the steps between `{origin}` and this one give other results than they did, so a retraction would not cancel what its pane added"
    );
    Error::refused("changed_closure", cause).help(format_args!(
        "undo the change, start both empty with --drop-state, or give --keep-state '{consumer}' if no pane that still stands is affected"
    ))
}
