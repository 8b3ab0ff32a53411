//! Submits a job, and stays with it: takes its news, passes on what it is told, and learns how it has ended.

use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use panewise_cluster::jar::{self, Jar};
use panewise_cluster::{Client, ClientLink};
use panewise_runner::control::{ControlHandle, SavepointRequest};
use panewise_runner::plan::Plan;
use panewise_runner::runner::JobContext;
use panewise_runner::status::{Ending, JobStatus};

use crate::options::Flink;
use crate::relay_message::{CLOSE, DRAIN, Letter, SILENCE, take_events};
use crate::rest::{Rest, failure};
use crate::settings::{Settings, place};

/// `runners/flink-host` as Maven builds it.
const HOST_JAR: &[u8] = include_bytes!("host.jar");

/// The wait between two letters doubles from the first to the second while there is no news.
const POLLS: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(200)];
/// How often the job's state is asked for.
const LOOKS: Duration = Duration::from_secs(1);
/// For how long the JobManager may be out of reach.
const OUTAGE: Duration = Duration::from_secs(120);
/// A little over the default of Flink's `web.refresh-interval`.
const STALE: Duration = Duration::from_secs(4);
const SLOW_START: Duration = Duration::from_secs(15);

fn has_ended(state: &Value) -> bool {
    ["FINISHED", "FAILED", "CANCELED"]
        .iter()
        .any(|ended| state == ended)
}

pub(crate) fn submit(flink: &Flink, context: &JobContext) -> Result<Ending> {
    let JobContext {
        plan,
        control,
        notify,
        ..
    } = context;
    let began = Instant::now();
    let options = plan.options();
    let settings = Settings::new(flink, options)?;
    let pack = || {
        let mut jar = Jar::new(HOST_JAR, context, &flink.program()?, "--flink-binary")?;
        settings.add_to(&mut jar)?;
        jar.finish()
    };
    if let Some(path) = &flink.jar {
        jar::write(&pack()?, path)?;
        notify(&format!(
            "wrote {0}: start it with `flink run {0}`",
            path.display()
        ));
        return Ok(Ending::Detached);
    }
    let rest = Rest::new(flink.url.as_deref().unwrap_or_default())?;
    let jobs = rest.call("GET", "/jobs/overview")?;
    let own = settings.roots.first().map(|place| format!(" in {place}"));
    let is_copy = |job: &&Value| {
        job["name"]
            .as_str()
            .zip(own.as_ref())
            .is_some_and(|(name, own)| name.ends_with(own))
            && !has_ended(&job["state"])
    };
    if let Some(copy) = jobs["jobs"].as_array().into_iter().flatten().find(is_copy) {
        let cause = format!(
            "the job {} is running there with the same --checkpoint-dir",
            copy["jid"]
        );
        return Err(Error::new(ErrorKind::Superseded, cause)
            .help("stop it first, or give each job a place of its own"));
    }
    let job = match rest.run(pack()?) {
        Err(error) if error.kind() == ErrorKind::Refused("already_finished") => {
            return Ok(Ending::AlreadyFinished);
        }
        job => job?,
    };
    notify(&format!("submitted the job {job} to {}", rest.address()));
    if options.checkpoints.checkpoint_dir.is_some() {
        plan.promises()
            .iter()
            .for_each(|promise| notify(&promise.to_string()));
    }
    if flink.detach {
        return Ok(Ending::Detached);
    }

    let client = Client::new(plan.clone(), control.clone(), notify);
    let (parcels, inbox) = sync_channel(1);
    let own = Letter {
        is_from_program: true,
        ..Letter::default()
    };
    let (leader, saving) = (Letter::default(), Vec::new());
    let mut follower = Follower {
        plan,
        control,
        notify,
        rest,
        job,
        settings,
        began,
        own,
        leader,
        saving,
        is_stopping: false,
        silence: Duration::ZERO,
        failed_at: None,
        is_cut_off: false,
    };
    // Standard output may block, while the job must still be seen to be followed, and be stopped.
    let (followed, written) = thread::scope(|scope| {
        let client = &client;
        let writer = scope.spawn(move || {
            let (mut stream, mut leader) = (Vec::new(), 0);
            inbox
                .into_iter()
                .try_for_each(|Letter { sign, content, .. }| {
                    stream.truncate(if std::mem::replace(&mut leader, sign) == sign {
                        usize::MAX
                    } else {
                        0
                    });
                    stream.extend(content);
                    take_events(&mut stream)?
                        .into_iter()
                        .try_for_each(|news| client.send(news))
                })
        });
        let followed = follower.follow(parcels, || writer.is_finished());
        (
            followed,
            writer
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        )
    });
    match written.and(followed) {
        Err(error) if error.kind() == ErrorKind::OutputClosed && plan.promises().len() == 1 => {
            Ok(Ending::OutputClosed)
        }
        Ok(()) if client.ending().is_none() && follower.silence > SILENCE / 2 => {
            Err(Error::failed("the job has ended while it was out of reach")
                .help("Flink's pages say whether it completed or was stopped"))
        }
        Ok(()) if client.ending().is_none() && !follower.is_stopping => {
            notify("the job has been stopped on the cluster");
            Ok(Ending::Stopped)
        }
        ended => ended.map(|()| client.ending().unwrap_or(Ending::Stopped)),
    }
}

struct Follower<'a> {
    plan: &'a Plan,
    control: &'a ControlHandle,
    notify: &'a Notifier,
    rest: Rest,
    job: String,
    settings: Settings,
    began: Instant,
    own: Letter,
    /// The head of the leader's latest letter.
    leader: Letter,
    /// The savepoints that are under way, by Flink's number. That of a stop has no request.
    saving: Vec<(String, Option<SavepointRequest>)>,
    is_stopping: bool,
    /// How long it is since the last letter from the leader.
    silence: Duration,
    /// Flink's time of the last failure that has been told.
    failed_at: Option<u64>,
    /// Whether the job was running when the JobManager went out of reach. Its figures are then not to be diagnosed.
    is_cut_off: bool,
}

impl Follower<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/jobs/{}{rest}", self.job)
    }

    fn cancel(&self) {
        _ = self.rest.call("PATCH", &self.path("?mode=cancel"));
    }

    /// Returns when the job has finished, or has been cancelled because its output `is_lost`.
    fn follow(&mut self, parcels: SyncSender<Letter>, is_lost: impl Fn() -> bool) -> Result<()> {
        let (mut pause, mut looked, mut reached, mut is_slow) =
            (POLLS[0], Instant::now(), Instant::now(), false);
        let mut heard = Instant::now();
        loop {
            if is_lost() || self.control.is_halted() {
                self.cancel();
                return if is_lost() {
                    Ok(())
                } else {
                    self.plan.halted().map(drop)
                };
            }
            let exchanged = self.exchange(&parcels);
            heard = if exchanged.is_ok() && self.leader.sign != 0 {
                Instant::now()
            } else {
                heard
            };
            self.silence = heard.elapsed();
            pause = if matches!(exchanged, Ok(true)) {
                POLLS[0]
            } else {
                POLLS[1].min(pause * 2)
            };
            if exchanged.is_err() || looked.elapsed() > LOOKS || !self.saving.is_empty() {
                looked = Instant::now();
                match self.rest.call("GET", &self.path("/status")) {
                    Ok(status) if has_ended(&status["status"]) => {
                        return self.end(&status["status"]);
                    }
                    Ok(status) => {
                        reached = looked;
                        if status["status"] == "RESTARTING" {
                            self.control.set_status(JobStatus::Restarting);
                        }
                    }
                    Err(error) if reached.elapsed() > OUTAGE => {
                        return Err(error
                            .context(format_args!("the job {} may still be running", self.job)));
                    }
                    Err(_) if self.control.status() == JobStatus::Running => {
                        self.is_cut_off = true;
                        self.control.set_status(JobStatus::Restarting);
                    }
                    Err(_) => {}
                }
            }
            if self.leader.sign == 0
                && self.began.elapsed() > SLOW_START
                && !std::mem::replace(&mut is_slow, true)
            {
                self.explain_slow_start();
            }
            if is_slow && self.leader.sign == 0 && self.control.is_stopping() {
                self.cancel();
                return Err(
                    Error::failed("the job has been cancelled before it started")
                        .help("free some slots, or lower --parallelism"),
                );
            }
            self.save().inspect_err(|_| self.cancel())?;
            self.control.wait(pause);
        }
    }

    /// Returns whether there was news.
    fn exchange(&mut self, parcels: &SyncSender<Letter>) -> Result<bool> {
        self.own.flags = (CLOSE * u8::from(self.control.is_stopping()))
            | (DRAIN * u8::from(self.control.is_draining()));
        self.own.sign += 1;
        let letter =
            Letter::read(&self.rest.exchange(&self.job, &self.own.write())?).unwrap_or_default();
        if letter.sign != 0 && self.leader.sign == 0 {
            self.plan.metrics().lock().start_up = self.began.elapsed();
        } else if letter.sign != 0 && letter.sign != self.leader.sign {
            self.plan.metrics().lock().checkpoints.restarts += 1;
            self.control.set_status(JobStatus::Restarting);
            let error = self.last_failure();
            self.plan.metrics().lock().failed(&error);
            (self.notify)(&format!("error: {error}\nFlink has restarted the job"));
        }
        if letter.sign != 0 {
            if std::mem::take(&mut self.is_cut_off) && letter.sign == self.leader.sign {
                self.control.set_status(JobStatus::Running);
            }
            self.leader = Letter {
                content: Vec::new(),
                ..letter
            };
        }
        let parcel = letter.parcel;
        if letter.content.is_empty()
            || matches!(parcels.try_send(letter), Err(TrySendError::Full(_)))
        {
            return Ok(false);
        }
        self.own.parcel = parcel;
        Ok(true)
    }

    /// Flink answers from a copy that may be some seconds old, so this waits for a failure that it has not told yet.
    fn last_failure(&mut self) -> Error {
        let began = Instant::now();
        loop {
            let history = match self
                .rest
                .call("GET", &self.path("/exceptions?maxExceptions=1"))
            {
                Ok(history) => history,
                Err(error) => return error,
            };
            let latest = &history["exceptionHistory"]["entries"][0];
            if latest["timestamp"].as_u64() > self.failed_at || began.elapsed() > STALE {
                self.failed_at = latest["timestamp"].as_u64();
                return failure(
                    latest["stacktrace"]
                        .as_str()
                        .unwrap_or("no cause is on record, as after the loss of a JobManager"),
                );
            }
            thread::sleep(POLLS[1]);
        }
    }

    fn explain_slow_start(&self) {
        let overview = self.rest.call("GET", "/overview").unwrap_or_default();
        let slots = overview["slots-available"]
            .as_u64()
            .zip(overview["slots-total"].as_u64());
        let slots = slots.map_or(String::new(), |(free, all)| {
            format!(", and {free} of the cluster's {all} are free")
        });
        (self.notify)(&format!(
            "the job has not started yet: it needs as many slots as its parallelism{slots}"
        ));
    }

    fn end(&mut self, state: &Value) -> Result<()> {
        if state == "FAILED" {
            return Err(self.last_failure());
        } else if state == "CANCELED" {
            return Err(Error::failed("the job has been cancelled on the cluster")
                .help("with --checkpoint-dir, the same command resumes from its last checkpoint"));
        }
        let began = Instant::now();
        while !self.saving.is_empty() && began.elapsed() < LOOKS * 5 {
            self.collect_savepoints()?;
            thread::sleep(POLLS[0]);
        }
        Ok(())
    }

    /// Begins the savepoints that are wanted, and the stop after those.
    fn save(&mut self) -> Result<()> {
        // Flink refuses them until every task runs.
        if self.leader.sign == 0 || self.plan.metrics().lock().remote.steps.is_empty() {
            return Ok(());
        }
        let number = |answer: Value| answer["request-id"].as_str().unwrap_or_default().to_owned();
        for request in self.control.take_savepoint_requests() {
            let target = request
                .location
                .as_deref()
                .or(self.settings.savepoints.as_deref())
                .map(place);
            let ask = |target| {
                self.rest.post(
                    &self.path("/savepoints"),
                    &json!({ "target-directory": target }),
                )
            };
            match target.transpose().and_then(ask) {
                Ok(answer) => self.saving.push((number(answer), Some(request))),
                Err(error) => self.reply(request, Err(error)),
            }
        }
        if self.leader.flags & CLOSE != 0
            && self.saving.is_empty()
            && !std::mem::replace(&mut self.is_stopping, true)
        {
            match self.rest.post(
                &self.path("/stop"),
                &json!({ "targetDirectory": self.settings.savepoints }),
            ) {
                Ok(answer) => self.saving.push((number(answer), None)),
                Err(error) => return Err(not_stopped(error)),
            }
        }
        self.collect_savepoints()
    }

    fn reply(&self, request: SavepointRequest, outcome: Result<()>) {
        if let Err(Err(unheard)) = request.reply.send(outcome) {
            (self.notify)(&format!("error: no savepoint was written: {unheard}"));
        }
    }

    fn collect_savepoints(&mut self) -> Result<()> {
        for (number, request) in std::mem::take(&mut self.saving) {
            let answer = self
                .rest
                .call("GET", &self.path(&format!("/savepoints/{number}")))
                .unwrap_or_default();
            let (location, trace) = (
                answer["operation"]["location"].as_str(),
                &answer["operation"]["failure-cause"]["stack-trace"],
            );
            match (location, trace.as_str().map(failure), request) {
                (Some(location), _, Some(request)) => {
                    (self.notify)(&format!("wrote the savepoint {location}"));
                    self.reply(request, Ok(()));
                }
                (Some(location), _, None) if self.settings.roots.is_empty() => {
                    (self.notify)(&format!(
                        "stopped, with its windows open: resume it with --from-savepoint {location}"
                    ));
                }
                (Some(location), _, None) => {
                    (self.notify)(&format!(
                        "stopped at the savepoint {location}, with its windows open: run the same command to resume"
                    ));
                }
                (None, Some(error), Some(request)) => self.reply(request, Err(error)),
                // The job is ending by itself or restarting, so the stop is tried again.
                (None, Some(_), None)
                    if trace
                        .as_str()
                        .is_some_and(|trace| trace.contains("Not all required tasks")) =>
                {
                    self.is_stopping = false;
                }
                (None, Some(error), None) => return Err(not_stopped(error)),
                (None, None, request) => self.saving.push((number, request)),
            }
        }
        Ok(())
    }
}

fn not_stopped(error: Error) -> Error {
    error
        .context("the job could not be stopped with a savepoint, so it has been cancelled")
        .help("a stop needs --checkpoint-dir, --savepoint-dir or the cluster's own; a new run starts as after a crash")
}
