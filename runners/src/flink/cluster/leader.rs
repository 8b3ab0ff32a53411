//! Does for a job on Flink what the coordinator does for a local one, apart from storing: starts the workers, makes a manifest of their
//! snapshots, and commits the sinks.
//!
//! Flink may give a checkpoint up, or not say that one is complete. Receipts therefore stay pending, and all are committed together
//! when the latest snapshot is complete. So each stored manifest has just the receipts of one commit, and a restore can repeat that.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant, SystemTime};

use panewise_sdk::checkpoint::{Attempt, Encoded, Notifier, Remote};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::{Epoch, Reach};
use panewise_sdk::{Error, Result};

use super::courier::Courier;
use super::frames::{Frame, Inlet, Outlet, Tag, gone};
use super::messages::{self, Note, Order, Summary};
use super::recovery::{Recovery, Stored};
use super::reporting::PERIOD;
use crate::checkpoint::manifest::{Manifest, Phase, StepState};
use crate::checkpoint::{finished, matching};
use crate::control::JobControl;
use crate::flink::home::Home;
use crate::flink::post::{CHECKPOINT, CLOSE, DRAIN, News};
use crate::plan::Plan;
use crate::tally::Figures;

const TICK: Duration = Duration::from_millis(50);

struct Leader<'a> {
    plan: &'a Plan,
    outlet: &'a Outlet,
    attempt: Attempt,
    recovery: Recovery,
    courier: Courier,
    /// Takes the news if no program follows the job.
    home: Home<'a>,
    /// By worker, its latest snapshot and figures.
    summaries: BTreeMap<u32, Summary>,
    figures: BTreeMap<u32, Figures>,
    figures_due: Option<Instant>,
    /// By step: its log, and the receipts that have not been committed.
    pending: Vec<StepState>,
    latest: Option<Latest>,
    /// What each sink had published at the start, until this attempt has published too.
    published: Option<Vec<u64>>,
    /// The sinks that have removed what earlier attempts staged.
    swept: BTreeSet<usize>,
    /// The wishes that the workers have been told.
    granted: u8,
    has_input_ended: bool,
    /// Flink's first checkpoint after that.
    closing: Option<u64>,
}

/// The latest snapshot.
struct Latest {
    /// Flink's number for the first checkpoint that has it.
    checkpoint: u64,
    stored: Stored,
    steps: Vec<StepState>,
    bytes: u64,
}

pub(super) fn run(plan: &Plan, outlet: &Outlet, Inlet { input, signals, .. }: Inlet) -> Result<()> {
    let token = RandomState::new().hash_one(()) as u32;
    let courier = Courier::start(token, plan.options.follows_flink(), outlet.clone(), signals)?;
    let (own, log): (_, Notifier) = (courier.clone(), Arc::new(crate::progress::notify));
    let notify: Notifier = Arc::new(move |notice| match own.is_followed() {
        true => _ = own.send(&News::Notice(notice.into())),
        false => crate::progress::notify(notice),
    });
    // The leader itself writes only the rejects that a commit finds, which must have arrived before that commit ends.
    let relay = courier.clone();
    let sinks = plan.graph.clone();
    let send = Arc::new(move |step: usize, bytes| {
        if !relay.is_followed() {
            let StepBody::Sink(_, sink) = &sinks.steps()[step].body else { return Ok(()) };
            return sink.receive(bytes);
        }
        relay.send(&News::Output(step, Encoded(bytes)))?;
        relay.wait_until(0);
        Ok(())
    });
    let remote = Remote { process: 0, step: 0, send };
    let mut attempt = Attempt { token, remote: Some(remote), ..plan.blank_attempt(&notify) };
    let request = input.recv().map_err(gone)?;
    let recovery = Recovery::new(plan, &mut attempt, request.b, &request.payload)?;
    let log_of = |step: &StepState| if recovery.origin.is_some() { Vec::new() } else { step.pieces.clone() };
    let mut leader = Leader {
        plan,
        outlet,
        pending: recovery
            .matched
            .steps
            .iter()
            .map(|step| StepState { pieces: log_of(step), ..StepState::default() })
            .collect(),
        published: Some(plan.published(&*attempt.disk)?),
        attempt,
        recovery,
        courier,
        home: Home::new(plan, JobControl::default(), &log),
        summaries: BTreeMap::new(),
        figures: BTreeMap::new(),
        figures_due: None,
        latest: None,
        swept: BTreeSet::new(),
        granted: 0,
        has_input_ended: false,
        closing: None,
    };
    leader.start()?;
    outlet.done(&request, &[])?;
    loop {
        match input.recv_timeout(TICK) {
            Ok(frame) => leader.take(frame)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        leader.check_followed()?;
        leader.grant(leader.courier.wishes())?;
        if leader.figures_due.is_some_and(|due| due <= Instant::now()) {
            leader.tell_figures()?;
        }
    }
}

impl Leader<'_> {
    fn start(&mut self) -> Result<()> {
        let (Recovery { stored, matched, numbers, .. }, plan) = (&self.recovery, self.plan);
        let (phase, restored, counts) = (
            stored.manifest.phase,
            numbers.restored,
            Vec::from_iter(matched.steps.iter().map(|step| step.counts)),
        );
        if restored > 0 {
            (self.attempt.notify)(&format!("resuming from checkpoint {restored}"));
        }
        self.tell(News::Started(restored, counts))?;
        self.deliver()?;
        for (stage, layout) in plan.stages.iter().enumerate() {
            for index in 0..layout.instances {
                let start = (!phase.is_last()).then(|| self.recovery.start(plan, stage, index));
                Order::Start(start).send(plan, stage, index..index + 1, self.outlet)?;
            }
        }
        if phase.is_last() {
            let (stored, steps) = (
                Stored { manifest: self.recovery.stored.manifest.clone(), is_committed: true },
                self.recovery.matched.steps.clone(),
            );
            self.latest = Some(Latest { checkpoint: 0, stored, steps, bytes: 0 });
            return self.outlet.send(Tag::Finish, 0, 0, &[]);
        }
        self.courier.set(CHECKPOINT, plan.stages.is_empty());
        self.grant(if phase == Phase::Draining { DRAIN } else { 0 })
    }

    fn grant(&mut self, wishes: u8) -> Result<()> {
        for (flag, order) in [(DRAIN, Order::Drain), (CLOSE, Order::Close)] {
            if wishes & !self.granted & flag != 0 {
                self.granted |= flag;
                let mut stages = self.plan.stages.iter().enumerate();
                stages.try_for_each(|(stage, layout)| {
                    order.send(self.plan, stage, 0..layout.instances, self.outlet)
                })?;
                self.courier.set(flag, true);
            }
        }
        Ok(())
    }

    /// Fails if output is to go to a program that has gone.
    fn check_followed(&self) -> Result<()> {
        let is_deserted = self.plan.options.follows_flink() && !self.courier.is_followed();
        let mut steps = self.plan.graph.steps().iter().filter(|_| is_deserted);
        let Some(step) = steps.find(|step| step.sink().is_some_and(|sink| sink.reach != Reach::Anywhere))
        else {
            return Ok(());
        };
        Err(Error::refused(
            "needs_one_process",
            "the program that takes its output has been silent for a minute",
        )
        .help("run the program again, or write to files or a server")
        .in_step(&step.label))
    }

    fn tell(&mut self, news: News) -> Result<()> {
        self.check_followed()?;
        if self.courier.is_followed() { self.courier.send(&news) } else { self.home.take(news) }
    }

    /// Waits until the program has all that it has been told.
    fn deliver(&self) -> Result<()> {
        self.courier.wait_until(0);
        self.check_followed()
    }

    fn tell_figures(&mut self) -> Result<()> {
        if self.figures_due.take().is_none() {
            return Ok(());
        }
        let mut all = Figures::default();
        self.figures.values().for_each(|figures| all += figures);
        for sink in self.plan.promises() {
            all.steps.entry(sink.index).or_default().0 += self.plan.tally.lock().of_commits(sink.index);
        }
        self.tell(News::Figures(all))
    }

    fn take(&mut self, frame: Frame) -> Result<()> {
        let mut reply = Vec::new();
        match frame.tag {
            Tag::Data => return self.note(messages::content(frame.payload)?),
            Tag::Barrier => reply = self.snapshot(frame.b, frame.payload == [1])?,
            Tag::Complete => reply.extend(self.complete(frame.b)?.then_some(1)),
            _ => self.has_input_ended = true,
        }
        self.outlet.done(&frame, &reply)
    }

    fn note(&mut self, note: Note) -> Result<()> {
        match note {
            Note::News(news) => self.tell(news)?,
            Note::WantsCheckpoint => self.courier.set(CHECKPOINT, !self.has_input_ended),
            Note::Wakeup(reply) => {
                for (stage, layout) in self.plan.stages.iter().enumerate() {
                    if layout.nodes.iter().any(|node| node.exit.is_some() && node.step == reply.step) {
                        Order::Wakeup(reply).send(self.plan, stage, 0..layout.instances, self.outlet)?;
                    }
                }
            }
            Note::Figures(worker, figures) => {
                self.figures.insert(worker, figures);
                self.figures_due.get_or_insert(Instant::now() + PERIOD);
            }
            Note::Snapshot(worker, mut summary) => {
                for (step, part, needs_since) in &mut summary.parts {
                    let pending = &mut self.pending[*step];
                    pending.pieces.append(&mut part.pieces);
                    pending.trim(summary.groups, *needs_since);
                    pending.receipts.append(&mut part.receipts);
                }
                self.summaries.insert(worker, summary);
                if self.have_all_finished() {
                    self.courier.set(CHECKPOINT, true);
                }
            }
        }
        Ok(())
    }

    fn have_all_finished(&self) -> bool {
        let workers: usize = self.plan.stages.iter().map(|stage| stage.instances).sum();
        self.summaries.len() == workers && self.summaries.values().all(|summary| summary.is_final)
    }

    /// The leader's state for one of Flink's checkpoints.
    fn snapshot(&mut self, checkpoint: u64, is_savepoint: bool) -> Result<Vec<u8>> {
        // What has come back is not sent again after a restore.
        self.tell_figures()?;
        self.deliver()?;
        self.closing = self.closing.or(self.has_input_ended.then_some(checkpoint));
        // Flink does not say when a savepoint is complete, unless the job stops there. So the next checkpoint commits its output.
        self.courier.set(CHECKPOINT, is_savepoint && !self.has_input_ended && self.granted & CLOSE == 0);
        let latest = match self.latest.take() {
            Some(last) if last.stored.manifest.phase.is_last() => last,
            _ => self.gather(checkpoint)?,
        };
        self.latest.insert(latest).stored.encode()
    }

    fn gather(&mut self, checkpoint: u64) -> Result<Latest> {
        let (Recovery { stored, matched, identities, numbers, .. }, plan) = (&self.recovery, self.plan);
        let (mut steps, id) = (self.pending.clone(), numbers.of(checkpoint));
        for ((step, restored), identity) in steps.iter_mut().zip(&matched.steps).zip(identities) {
            (step.counts, step.identity) = (restored.counts, identity.clone());
        }
        for (index, step) in steps.iter_mut().enumerate() {
            step.counts += plan.tally.lock().of_commits(index);
        }
        for (step, part, _) in self.summaries.values_mut().flat_map(|summary| &mut summary.parts) {
            steps[*step].absorb(part);
        }
        let phase = match (
            self.have_all_finished(),
            self.granted & DRAIN != 0 || self.summaries.values().any(|summary| summary.is_draining),
        ) {
            (false, false) => Phase::Running,
            (false, true) => Phase::Draining,
            (true, true) => Phase::Drained,
            (true, false) => Phase::Completed,
        };
        plan.seal_sinks(&self.attempt, &steps, phase.is_last())?;
        let written = plan
            .promises()
            .iter()
            .map(|sink| steps[sink.index].counts.received - matched.steps[sink.index].counts.received);
        let mut manifest = Manifest {
            id,
            taken: id,
            token: numbers.token,
            time: SystemTime::now().into(),
            phase,
            is_savepoint: false,
            orders: matching::orders(&plan.options.checkpoints).collect(),
            written: stored.manifest.written + written.sum::<u64>(),
            steps: plan
                .graph
                .steps()
                .iter()
                .map(|step| step.label.name.clone())
                .zip(steps.iter().cloned())
                .collect(),
        };
        finished::record_definitions(&mut manifest, &plan.graph);
        self.published
            .take_if(|_| manifest.publishes())
            .map_or(Ok(()), |before| plan.check_alone(&*self.attempt.disk, &before))?;
        let bytes = manifest.pieces().filter(|piece| piece.checkpoint == id).map(|piece| piece.bytes).sum();
        Ok(Latest { checkpoint, stored: Stored { manifest, is_committed: false }, steps, bytes })
    }

    /// Returns whether the job has ended for good.
    fn complete(&mut self, checkpoint: u64) -> Result<bool> {
        let Some(latest) = self.latest.as_mut().filter(|latest| latest.checkpoint <= checkpoint) else {
            return Ok(false);
        };
        let (plan, Manifest { id, phase, .. }, mut news) = (self.plan, &latest.stored.manifest, Vec::new());
        if !std::mem::replace(&mut latest.stored.is_committed, true) {
            plan.commit_sinks(&self.attempt, &latest.steps, phase.is_last())?;
            self.figures_due = Some(Instant::now());
            self.pending
                .iter_mut()
                .zip(&latest.steps)
                .for_each(|(pending, done)| drop(pending.receipts.drain(..done.receipts.len())));
            news.push(News::Checkpoint(*id, latest.bytes));
            if phase.is_last() {
                self.outlet.send(Tag::Finish, 0, 0, &[])?;
            }
            // A later savepoint may need what an earlier attempt has staged, until this one's output makes that one too old to use.
            for (index, (step, StepState { receipts, items, .. })) in
                plan.graph.steps().iter().zip(&latest.steps).enumerate()
            {
                if let StepBody::Sink(_, sink) = &step.body
                    && !receipts.is_empty()
                    && self.swept.insert(index)
                {
                    let epoch = Epoch { attempt: &self.attempt, receipts, items, is_last: false };
                    Error::catch(|| sink.sweep(&epoch)).map_err(|error| error.in_step(&step.label))?;
                }
            }
        }
        // What is staged goes only once a checkpoint says that it has been published.
        let has_ended = phase.is_last() && self.closing.is_some_and(|closing| closing <= checkpoint);
        if has_ended {
            plan.each_sink(&self.attempt, &latest.steps, true, |sink, epoch| sink.sweep(epoch))?;
            news.push(News::Ended(Some(*phase).filter(|_| latest.checkpoint > 0)));
        }
        let is_last = phase.is_last();
        self.tell_figures()?;
        news.into_iter().try_for_each(|news| self.tell(news))?;
        if has_ended {
            self.deliver()?;
        } else if self.have_all_finished() {
            self.courier.set(CHECKPOINT, !is_last);
        }
        Ok(has_ended)
    }
}
