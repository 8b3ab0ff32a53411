//! One attempt: starts the tasks, and decides when each checkpoint begins and is complete.
//!
//! One checkpoint is under way at a time, and the next begins only when it has been committed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::{Barrier, Guarantee};
use panewise_sdk::source::Rereading;
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::completing::Chain;
use super::recovery::Recovery;
use super::{Coordinator, GRACE, Standing};
use crate::checkpoint::finished;
use crate::checkpoint::manifest::Phase;
use crate::control::SavepointRequest;
use crate::report::Ending;
use crate::stage::StageSnapshot;
use crate::status::JobStatus;
use crate::switches::Switches;

/// How soon after the last a checkpoint is taken for output that is held for at most once, and how often it looks whether a step
/// wants one.
const HASTE: Duration = Duration::from_millis(100);

impl Coordinator<'_> {
    pub(super) fn attempt(&self, standing: &mut Standing) -> Result<Ending> {
        let _span = tracing::info_span!("attempt").entered();
        let (began, (recovery, stages)) =
            (self.host.now(), tracing::info_span!("restore").in_scope(|| self.recover(standing))?);
        let (phase, restored) = (recovery.manifest.phase, recovery.attempt.restored);
        let taken = self.host.now().as_micros().saturating_sub(began.as_micros()).max(0).unsigned_abs();
        self.plan.tally.lock().checkpoints.resumed(restored, Duration::from_micros(taken));

        let result = self.resume_sinks(&recovery).and_then(|()| {
            if phase.is_last() {
                finished::check_live_input(&self.plan.graph, |source| source.rereading == Rereading::Never)?;
                return Ok(match phase {
                    _ if recovery.is_committed => Ending::AlreadyFinished,
                    Phase::Drained => Ending::Drained,
                    _ => Ending::Completed,
                });
            } else if phase == Phase::Draining {
                self.control.drain();
            }
            self.announce(restored);
            let (switches, tasks) =
                (Arc::new(Switches::new(self.control)), stages.iter().map(Vec::len).sum());
            let chain = Chain::new(self, &recovery)?;
            self.host.start(stages, Arc::clone(&switches))?;
            self.control.set_status(JobStatus::Running);
            let ending = self.supervise(&switches, tasks, chain, &recovery.attempt.budget);
            switches.halt();
            self.wait_for(GRACE, || switches.has_returned())?;
            standing.has_stragglers = !switches.has_returned();
            ending.and_then(|ending| switches.check().map(|()| ending))
        });
        if self.ledger.is_none() && !matches!(result, Ok(Ending::Completed | Ending::Drained)) {
            // Nothing will resume what was staged. The reason for the ending is the error to report.
            _ = self
                .plan
                .each_sink(&recovery.attempt, &recovery.matched.steps, true, |sink, epoch| sink.sweep(epoch));
        }
        result
    }

    /// Prepares the sinks, and commits the checkpoint again if that may not have been finished.
    fn resume_sinks(
        &self,
        Recovery { attempt, manifest, is_committed, matched, .. }: &Recovery,
    ) -> Result<()> {
        let (steps, is_last) = (&matched.steps, manifest.phase.is_last());
        self.plan.each_sink(attempt, steps, is_last, |sink, epoch| sink.prepare(epoch))?;
        if let Some(ledger) = self.ledger.as_ref().filter(|_| !is_committed) {
            self.plan.commit_sinks(attempt, steps, is_last)?;
            ledger.mark_committed(manifest.id)?;
        }
        if let Some(ledger) = self.ledger.as_ref().filter(|_| is_last) {
            self.plan.each_sink(attempt, steps, true, |sink, epoch| sink.sweep(epoch))?;
            ledger.prune(&[manifest], ledger.listing()?, &mut ledger.state_files()?)?;
        }
        Ok(())
    }

    fn announce(&self, restored: u64) {
        let (promises, options) = (self.plan.promises(), &self.plan.options.checkpoints);
        if let Some(ledger) = self.ledger.as_ref().filter(|_| restored > 0) {
            self.host.notify(&format!("resuming from checkpoint {restored} in {}", ledger.location()));
        }
        // A job that was asked for nothing, and has nothing to resume from, starts quietly.
        let is_asked = self.ledger.is_some() || options.guarantee != Guarantee::ExactlyOnce;
        if self.plan.tally.lock().checkpoints.restarts == 0 {
            let stated = promises.iter().filter(|promise| is_asked || promise.commits_early);
            stated.for_each(|promise| self.host.notify(&promise.to_string()));
        }
    }

    /// How many elements have gone to sinks that hold them until a checkpoint, for at most once.
    fn deferred(&self) -> Option<u64> {
        let sinks = self.plan.promises().iter().filter(|promise| promise.aim == Guarantee::AtMostOnce);
        sinks.map(|promise| self.plan.tally.lock().of(promise.index).received).reduce(|a, b| a + b)
    }

    fn supervise(
        &self,
        switches: &Switches,
        tasks: usize,
        mut chain: Chain<'_>,
        budget: &MemoryBudget,
    ) -> Result<Ending> {
        // Each task's snapshots that no checkpoint has used yet. A final one stays for good.
        let mut queues = Vec::from_iter((0..tasks).map(|_| VecDeque::<StageSnapshot>::new()));
        let (mut under_way, mut savepoints) = (None::<Barrier>, Vec::<SavepointRequest>::new());
        let (mut last_began, mut deferred) = (self.host.now(), self.deferred());
        loop {
            // A task reports before it ends, so what is taken after this look is all that there will be.
            let has_returned = switches.has_returned();
            switches
                .take_snapshots()
                .into_iter()
                .for_each(|(task, snapshot)| queues[task].push_back(snapshot));
            switches.take_notices().iter().for_each(|notice| self.host.notify(notice));
            switches.check()?;
            let is_stopping = self.control.is_stopping();
            if self.control.is_halted() || (is_stopping && !self.plan.stops_at_barrier()) {
                return self.plan.halted();
            }

            let is_complete = queues.iter().all(|queue| !queue.is_empty());
            let is_last = queues.iter().all(|queue| queue.front().is_some_and(|snapshot| snapshot.is_final));
            if is_complete && (has_returned || !is_last) {
                if is_last {
                    savepoints.append(&mut self.control.take_savepoint_requests());
                }
                let stops = under_way.take().is_some_and(|barrier| barrier.stops);
                let phase = chain.complete(
                    Vec::from_iter(queues.iter_mut().flat_map(VecDeque::front_mut)),
                    is_last,
                    stops,
                );
                self.plan.tally.lock().live.checkpoint_began = None;
                let phase = phase.inspect_err(|_| self.plan.tally.lock().checkpoints.failures += 1)?;
                queues
                    .iter_mut()
                    .filter(|queue| !queue[0].is_final)
                    .for_each(|queue| drop(queue.pop_front()));
                chain.save(std::mem::take(&mut savepoints), stops && !is_last)?;
                match phase {
                    Phase::Completed => return Ok(Ending::Completed),
                    Phase::Drained => return Ok(Ending::Drained),
                    _ if stops => return Ok(Ending::Stopped),
                    _ => continue,
                }
            } else if has_returned {
                return Err(Error::failed("the runner returned before every task was done"));
            }

            let (now, mut until) = (self.host.now(), Timestamp::MAX);
            if under_way.is_none() {
                savepoints.append(&mut self.control.take_savepoint_requests());
                let mut is_due = is_stopping || !savepoints.is_empty();
                if self.ledger.is_some() {
                    last_began = last_began.min(now);
                    until = last_began + self.plan.options.checkpoints.checkpoint_interval;
                    is_due |= now >= until
                        || (now >= last_began + HASTE
                            && (self.deferred() > deferred || budget.wants_checkpoint()));
                    until = until.min(now + HASTE);
                    until = until.min(deferred.map_or(until, |_| (last_began + HASTE).max(now + HASTE / 4)));
                } else if !is_stopping {
                    chain.save(std::mem::take(&mut savepoints), false)?;
                    is_due = false;
                }
                if is_due {
                    let barrier = Barrier {
                        id: chain.next_id(),
                        closes: is_stopping || !savepoints.is_empty(),
                        stops: is_stopping,
                    };
                    (under_way, last_began, deferred, until) =
                        (Some(barrier), now, self.deferred(), Timestamp::MAX);
                    budget.note_checkpoint();
                    self.plan.tally.lock().live.checkpoint_began = Some(std::time::Instant::now());
                    switches.request(barrier);
                }
            }
            self.host.wait(until)?;
        }
    }
}
