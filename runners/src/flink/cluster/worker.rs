//! Drives one instance of a stage by the host's frames.
//!
//! Flink has aligned a barrier by the time that it comes. The worker flushes, puts its records into Flink's state, sends the rest of its
//! snapshot to the leader ahead of the barrier, and waits until Flink has taken its own snapshot.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread;
use std::time::SystemTime;

use panewise_sdk::checkpoint::{
    Attempt, Barrier, CommitCallback, Encoded, KeyGroups, Notifier, Remote, Replay,
};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::Epoch;
use panewise_sdk::{Error, Result, StepLabel};

use super::frames::{Frame, Inlet, Outlet, Tag, gone};
use super::keyed::Log;
use super::messages::{self, Link, Note, Numbers, Order, Start, Summary};
use super::reporting::{PERIOD, Reporter};
use crate::checkpoint::ledger::Ledger;
use crate::checkpoint::manifest::StepState;
use crate::control::{JobControl, lock};
use crate::coordinator::restoring;
use crate::flink::post::News;
use crate::plan::Plan;
use crate::stage::{Activity, Stage, StageSnapshot};
use crate::task::time_until;

/// Each with Flink's number of the first checkpoint that covers it.
type Sequels = Arc<Mutex<VecDeque<(u64, StepLabel, CommitCallback)>>>;

struct Bell(JobControl);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}

struct Worker<'a> {
    plan: &'a Plan,
    /// The number of its stage, and its own among all the job's workers.
    place: (usize, u32),
    stage: Stage,
    attempt: Attempt,
    numbers: Numbers,
    links: Vec<Link>,
    log: Log<'a>,
    reporter: Reporter<'a>,
    outlet: &'a Outlet,
    /// The sequels that no checkpoint covers yet, and the others.
    uncovered: Vec<(StepLabel, CommitCallback)>,
    callbacks: Sequels,
    /// The `Barrier` or `End` that it is working on.
    request: Option<Frame>,
    is_draining: bool,
    is_finished: bool,
    has_asked_for_checkpoint: bool,
}

fn run_sequels(completions: &Receiver<Frame>, callbacks: &Sequels, outlet: &Outlet) -> Result<()> {
    completions.iter().try_for_each(|request| {
        let count = lock(callbacks).iter().take_while(|(checkpoint, ..)| *checkpoint <= request.b).count();
        let due = Vec::from_iter(lock(callbacks).drain(..count));
        due.into_iter().try_for_each(|(_, step, callback)| {
            Error::catch(callback).map_err(|error| error.in_step(&step))
        })?;
        outlet.done(&request, &[])
    })
}

pub(super) fn run(plan: &Plan, (stage, index): (usize, usize), outlet: &Outlet, inlet: Inlet) -> Result<()> {
    let (Inlet { input, signals, completions, bell }, callbacks) = (inlet, Sequels::default());
    let (own_sequels, own_outlet) = (Arc::clone(&callbacks), outlet.clone());
    thread::Builder::new().name("panewise-sequels".into()).spawn(move || {
        run_sequels(&completions, &own_sequels, &own_outlet).inspect_err(|error| own_outlet.fail(error))
    })?;
    // For timers and the I/O of users' futures.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _runtime = runtime.enter();

    // Other workers may have been started first.
    let mut early = VecDeque::new();
    let order = loop {
        match input.recv().map_err(gone)? {
            frame if messages::sender(&frame.payload).is_some() => early.push_back(frame),
            frame => break messages::content(frame.payload)?,
        }
    };
    let Order::Start(Some(start)) = order else {
        return input
            .iter()
            .filter(|frame| frame.tag != Tag::Data)
            .try_for_each(|request| outlet.done(&request, &[]));
    };
    let mut worker = Worker::new(plan, (stage, index), &start, outlet, callbacks)?;
    worker.restore(index, &start, &signals)?;
    drop(start);

    let waker = Waker::from(Arc::new(Bell(bell.clone())));
    while !bell.is_halted() {
        let activity = worker.work(&waker, &signals)?;
        let takes = worker.request.is_none()
            && (activity == Activity::NeedsInput || worker.is_finished || worker.stage.reads_source());
        if let Some(frame) = takes.then(|| early.pop_front().or_else(|| input.try_recv().ok())).flatten() {
            worker.take(frame)?;
        } else if activity != Activity::Worked {
            let deadline = worker.stage.deadline().filter(|_| !worker.is_finished);
            bell.wait(
                deadline
                    .map_or(PERIOD, |deadline| time_until(deadline, SystemTime::now().into()).min(PERIOD)),
            );
        }
    }
    Ok(())
}

impl<'a> Worker<'a> {
    fn new(
        plan: &'a Plan,
        (stage, index): (usize, usize),
        start: &Start,
        outlet: &'a Outlet,
        callbacks: Sequels,
    ) -> Result<Self> {
        let number = (plan.stages[..stage].iter().map(|stage| stage.instances).sum::<usize>() + index) as u32;
        let (for_notices, for_output, numbers) = (outlet.clone(), outlet.clone(), start.numbers);
        let notify: Notifier =
            Arc::new(move |notice| _ = Note::News(News::Notice(notice.into())).send(&for_notices));
        let send =
            Arc::new(move |step, bytes| Note::News(News::Output(step, Encoded(bytes))).send(&for_output));
        let attempt = Attempt {
            number: numbers.attempt,
            token: numbers.token,
            restored: numbers.restored,
            remote: Some(Remote { process: number + 1, step: 0, send }),
            ..plan.blank_attempt(&notify)
        };
        Ok(Self {
            plan,
            place: (stage, number),
            reporter: Reporter::new(plan, stage, number, outlet)?,
            stage: Stage::new(plan, stage, index, &attempt)?,
            attempt,
            numbers,
            links: messages::links(plan, (stage, index))?,
            log: Log::new(
                plan.root(stage),
                KeyGroups::of_instance(index, plan.stages[stage].instances),
                outlet,
            ),
            outlet,
            uncovered: Vec::new(),
            callbacks,
            request: None,
            is_draining: false,
            is_finished: false,
            has_asked_for_checkpoint: false,
        })
    }

    fn restore(&mut self, index: usize, start: &Start, signals: &Receiver<Frame>) -> Result<()> {
        let (plan, stage) = (self.plan, self.place.0);
        let (root, position) = (plan.root(stage), plan.stages[stage].nodes[0].step);
        let state = &start.matched.steps[position];
        if let (StepBody::Source(source), true) = (&root.body, start.is_resumed) {
            // The leader's answer counts. This one only lets the source know that it resumes.
            Error::catch(|| source.update(&state.items, plan.split_request(position)))
                .map_err(|error| error.in_step(&root.label))?;
        }
        let origin = start
            .origin
            .as_ref()
            .map(|place| Ledger::open(place, Arc::clone(&self.attempt.disk)))
            .transpose()?;
        if state.pieces.is_empty()
            && self.numbers.restored_by_flink > 0
            && (root.grouping.is_some() || root.state.is_some())
        {
            // Flink may still have state that the user has dropped.
            self.log.trim(self.numbers.attempt)?;
        }
        let replay = |state: &StepState, groups, visit: Replay<'_>| match &origin {
            Some(ledger) => ledger.replay(&state.pieces, groups, visit),
            None => self.log.replay(&state.pieces, groups, signals, visit),
        };
        restoring::restore(plan, &mut self.stage, (stage, index), &start.matched, &self.attempt, &replay)?;
        origin.map_or(Ok(()), |ledger| self.log.import(self.numbers.attempt, &ledger, &state.pieces))
    }

    fn take(&mut self, frame: Frame) -> Result<()> {
        match (frame.tag, messages::sender(&frame.payload)) {
            (Tag::Data, Some(sender)) => {
                self.stage.push(sender, messages::message(self.plan, self.place.0, &frame.payload)?)
            }
            (Tag::Data, None) => match messages::content(frame.payload)? {
                Order::Drain => self.is_draining = true,
                Order::Close => self.attempt.stopping.store(true, SeqCst),
                Order::Wakeup(reply) => self.attempt.wakeup_replies.add(reply),
                Order::Start(_) => {}
            },
            (Tag::Barrier, _) => {
                if frame.payload == [1] {
                    self.attempt.stopping.store(true, SeqCst);
                }
                self.stage.begin_checkpoint(Barrier {
                    id: self.numbers.of(frame.b),
                    closes: self.attempt.stopping.load(SeqCst),
                    stops: false,
                });
                self.attempt.budget.note_checkpoint();
                self.request = Some(frame);
            }
            _ => (self.request, self.is_draining) = (Some(frame), true),
        }
        Ok(())
    }

    /// Does a piece of work, sends what that gives, and answers the request if it can.
    fn work(&mut self, waker: &Waker, signals: &Receiver<Frame>) -> Result<Activity> {
        let activity = match self.is_finished {
            true => Activity::Finished,
            false => self.stage.work(SystemTime::now().into(), waker, self.is_draining)?,
        };
        self.is_finished = activity == Activity::Finished;
        while let Some((link, message)) = self.stage.outbox().pop_front() {
            self.links[link].send(self.plan, &message, self.outlet)?;
        }
        self.stage.notices().drain(..).for_each(|notice| (self.attempt.notify)(&notice));
        for reply in self.stage.wakeup_replies().drain(..) {
            Note::Wakeup(reply).send(self.outlet)?;
        }
        let snapshot = self.stage.take_snapshot();
        let waits = self.reporter.report(&mut self.stage, snapshot.is_some())? && snapshot.is_none();
        snapshot.map_or(Ok(()), |snapshot| self.hand_over(snapshot))?;
        if (waits || self.attempt.budget.wants_checkpoint())
            && !std::mem::replace(&mut self.has_asked_for_checkpoint, true)
        {
            Note::WantsCheckpoint.send(self.outlet)?;
        }

        let is_done = |request: &mut Frame| {
            self.is_finished || (request.tag == Tag::Barrier && !self.stage.is_checkpointing())
        };
        let Some(request) = self.request.take_if(is_done) else { return Ok(activity) };
        if request.tag == Tag::Barrier {
            lock(&self.callbacks)
                .extend(self.uncovered.drain(..).map(|(step, callback)| (request.b, step, callback)));
        }
        self.outlet.done(&request, &[])?;
        if request.tag == Tag::Barrier {
            signals.recv().map_err(gone)?;
            self.has_asked_for_checkpoint = false;
        }
        Ok(Activity::Worked)
    }

    fn hand_over(
        &mut self,
        StageSnapshot { is_final, groups, steps, counts, samples, .. }: StageSnapshot,
    ) -> Result<()> {
        let (mut parts, mut samples) = (Vec::new(), Some(samples));
        for ((step, mut snapshot), counts) in steps.into_iter().zip(counts) {
            let mut part = StepState::part(&mut snapshot, counts);
            // Only the first step of a stage has records and samples.
            if let Some(samples) = samples.take() {
                self.log.append(snapshot.barrier.id, &snapshot.records, groups)?;
                self.log.trim(snapshot.needs_since)?;
                (part.pieces, part.samples) = (std::mem::take(&mut self.log.new), samples);
            }
            let label = &self.plan.graph.steps()[step].label;
            if let (StepBody::Sink(_, sink), false) =
                (&self.plan.graph.steps()[step].body, part.items.is_empty() && part.receipts.is_empty())
            {
                let epoch = Epoch {
                    attempt: &self.attempt,
                    receipts: &part.receipts,
                    items: &part.items,
                    is_last: false,
                };
                Error::catch(|| sink.seal(&epoch)).map_err(|error| error.in_step(label))?;
            }
            self.uncovered.extend(snapshot.callbacks.into_iter().map(|callback| (label.clone(), callback)));
            parts.push((step, part, snapshot.needs_since));
        }
        let is_draining = self.is_draining && self.stage.reads_source();
        Note::Snapshot(self.place.1, Summary { is_final, is_draining, groups, parts }).send(self.outlet)
    }
}
