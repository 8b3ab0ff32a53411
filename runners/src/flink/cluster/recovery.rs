//! Finds where an attempt on the cluster starts: at Flink's checkpoint, at a local runner's, or at nothing.

use std::sync::Arc;

use panewise_sdk::checkpoint::{Attempt, Encoded};
use panewise_sdk::graph::StepBody;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::messages::{Numbers, Start};
use crate::checkpoint::identity::{self, Identity};
use crate::checkpoint::ledger::Ledger;
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::checkpoint::matching::{self, Matched};
use crate::checkpoint::{finished, frame};
use crate::coordinator::restoring::update_sources;
use crate::plan::Plan;

/// The leader's state in Flink.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) manifest: Manifest,
    /// Whether its output is known to have been published.
    pub(super) is_committed: bool,
}

impl Stored {
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let Encoded(mut bytes) = Encoded::new(self)?;
        frame::seal(&mut bytes);
        Ok(bytes)
    }
}

pub(super) struct Recovery {
    pub(super) numbers: Numbers,
    pub(super) stored: Stored,
    pub(super) matched: Matched,
    pub(super) identities: Vec<Option<Identity>>,
    /// The sources that have no positions yet.
    fresh: Vec<usize>,
    /// The local runner's checkpoints, if it starts from those.
    pub(super) origin: Option<Ledger>,
}

/// The local runner's savepoint that is named, or else its latest checkpoint.
fn local(plan: &Plan, attempt: &Attempt) -> Result<Option<(Stored, Ledger)>> {
    let options = &plan.options.checkpoints;
    let Some(place) = options.from_savepoint.as_ref().or(options.checkpoint_dir.as_ref()) else {
        return Ok(None);
    };
    let (ledger, id) = match Ledger::open_at(place, Arc::clone(&attempt.disk)) {
        // Only Flink knows this sort of place.
        Err(error) if options.from_savepoint.is_none() && matches!(error.kind(), ErrorKind::Refused(_)) => {
            return Ok(None);
        }
        opened => opened?,
    };
    let listing = ledger.listing()?;
    let Some(id) = id.or(listing.latest()) else {
        let cause = format!("the cluster sees no savepoint at {place}");
        let missing =
            Error::refused("invalid_option", cause).help("put it in a place that all its machines share");
        return if options.from_savepoint.is_some() { Err(missing) } else { Ok(None) };
    };
    let manifest = ledger.manifest(id)?;
    let is_committed = manifest.is_savepoint || listing.is_committed(id);
    Ok(Some((Stored { manifest, is_committed }, ledger)))
}

impl Recovery {
    /// Checks the state against the pipeline, and has the sinks commit what they may not have. It gives the attempt its numbers.
    pub(super) fn new(
        plan: &Plan,
        attempt: &mut Attempt,
        restored_by_flink: u64,
        state: &[u8],
    ) -> Result<Self> {
        let (options, published) = (&plan.options.checkpoints, plan.published(&*attempt.disk)?);
        let (mut stored, origin) = match (restored_by_flink, state) {
            (0, _) => local(plan, attempt)?.map_or_else(
                || (Stored { manifest: Manifest::empty(), is_committed: true }, None),
                |(stored, ledger)| (stored, Some(ledger)),
            ),
            (_, []) => {
                return Err(Error::refused(
                    "state_mismatch",
                    "Flink's savepoint is not that of a Panewise job",
                )
                .help("name another"));
            }
            _ => (Encoded(frame::open(state, "of the job's leader")?.0.into()).decode()?, None),
        };
        if stored.is_committed {
            stored.manifest.forget_receipts();
        }
        let (manifest, identities) = (&stored.manifest, identity::of(&plan.graph));
        let mut matched = matching::of(manifest, &plan.graph, &identities, options)?;
        for (step, state) in plan.graph.steps().iter().zip(&matched.steps).filter(|_| origin.is_none()) {
            if let Some(piece) = state.pieces.iter().find(|piece| piece.file != step.label.name) {
                let cause =
                    format!("Flink keeps its state under the name `{}`, and cannot move that", piece.file);
                return Err(Error::refused("state_mismatch", cause)
                    .help("give the step that name with `named`")
                    .in_step(&step.label));
            }
        }
        plan.check_sinks(manifest, &published)?;
        (attempt.number, attempt.restored) =
            (published.into_iter().fold(manifest.id, u64::max) + 1, manifest.taken);

        let is_fresh =
            |&step: &usize| plan.graph.steps()[step].source().is_some() && !matched.steps[step].holds_state();
        let fresh = Vec::from_iter((0..matched.steps.len()).filter(is_fresh));
        update_sources(plan, &mut matched.steps)?;
        for &index in &fresh {
            let step = &plan.graph.steps()[index];
            if let StepBody::Source(source) = &step.body {
                let items = Error::catch(|| source.begin(plan.split_request(index)));
                matched.steps[index].items = items.map_err(|error| error.in_step(&step.label))?;
            }
        }

        let is_last = manifest.phase.is_last();
        if is_last && stored.is_committed {
            finished::check_unchanged(manifest, &plan.graph)?;
        } else {
            plan.each_sink(attempt, &matched.steps, is_last, |sink, epoch| sink.check(epoch))?;
        }
        if stored.is_committed || !is_last {
            plan.check_output_kept(attempt, manifest, &matched.steps)?;
        }
        if let Some(ledger) = origin.as_ref().filter(|_| options.from_savepoint.is_none() && !is_last) {
            // This fences a local copy that is still running.
            ledger.append(&Manifest { id: manifest.id + 1, token: attempt.token, ..manifest.clone() })?;
        }
        plan.each_sink(attempt, &matched.steps, is_last, |sink, epoch| sink.prepare(epoch))?;
        if !std::mem::replace(&mut stored.is_committed, true) {
            plan.commit_sinks(attempt, &matched.steps, is_last)?;
        }
        let numbers = Numbers {
            attempt: attempt.number,
            token: attempt.token,
            restored: attempt.restored,
            restored_by_flink,
        };
        Ok(Self { numbers, stored, matched, identities, fresh, origin })
    }

    /// What one worker needs.
    pub(super) fn start(&self, plan: &Plan, stage: usize, index: usize) -> Start {
        let (nodes, mut steps) =
            (&plan.stages[stage].nodes, vec![StepState::default(); self.matched.steps.len()]);
        // A sink has one heir, and in a savepoint its items can be large.
        for node in nodes.iter().filter(|node| index == 0 || plan.graph.steps()[node.step].sink().is_none()) {
            steps[node.step] =
                StepState { identity: None, receipts: Vec::new(), ..self.matched.steps[node.step].clone() };
        }
        Start {
            numbers: self.numbers,
            matched: Matched { steps, vouched: self.matched.vouched.clone() },
            is_resumed: !self.fresh.contains(&nodes[0].step),
            origin: self.origin.as_ref().map(|ledger| ledger.location().into()),
        }
    }
}
