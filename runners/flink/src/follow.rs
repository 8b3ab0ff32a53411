//! Follows a submitted job from the client (the submitting program) until the job ends.
//!
//! The calling thread polls Flink's REST API. It exchanges messages with the job's leader through
//! the relay (see [`crate::relay_message`]), watches the job's state, and passes on the user's
//! requests to stop the job, to drain it (fire every window and finish for good) or to take a
//! savepoint. A second thread decodes the leader's events and writes the job's output. Standard
//! output may block, and meanwhile the leader must still get heartbeats and the user must still be
//! able to stop the job.
//!
//! The *leader* is the one process of a cluster job that starts the workers and commits the sinks.
//! The *relay* is a Flink `OperatorCoordinator`, which runs on the JobManager and passes messages
//! between the leader and the client. The leader sends *events*, such as metrics and output, as one
//! stream of bytes, and a *chunk* is the piece of that stream that one message carries. A *worker*
//! is a process that runs a part of the job. An *attempt* is one run of the job, from a start or a
//! restore until the job ends or fails.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use panewise_cluster::{Client, ClientLink};
use panewise_runner::control::ControlHandle;
use panewise_runner::plan::Plan;
use panewise_runner::runner::JobContext;
use panewise_runner::status::{Ending, JobStatus};
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::{Error, ErrorKind, Result};
use serde_json::Value;

use crate::relay_message::{CLIENT_TIMEOUT, RelayMessage, flag, take_events};
use crate::rest::{RestClient, error_from_stack_trace, is_terminal_state};
use crate::savepoints::Savepoints;
use crate::settings::JobSettings;

/// The wait after an exchange that brought a chunk. The wait doubles after any other exchange.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(4);
/// The longest wait between two exchanges with the relay.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The usual time between two requests for the job's state.
const STATE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest time for which the JobManager may be unreachable.
const MAX_OUTAGE: Duration = Duration::from_secs(120);
/// The greatest age of the cached data from which Flink answers. This is a little over the default
/// of Flink's `web.refresh-interval`.
const MAX_CACHE_AGE: Duration = Duration::from_secs(4);
/// The time after which the user is told that the job has not started yet.
const SLOW_START: Duration = Duration::from_secs(15);

/// Follows a job until it ends, and returns how it ended. `started_at` is the time at which the
/// submission began.
pub(crate) fn follow_job(
    context: &JobContext,
    rest: &RestClient,
    job_id: &str,
    settings: &JobSettings,
    started_at: Instant,
) -> Result<Ending> {
    let JobContext {
        plan,
        control,
        notify,
        ..
    } = context;
    let client = Client::new(plan.clone(), control.clone(), notify);
    let mut follower = Follower {
        plan,
        control,
        notify,
        rest,
        job_id,
        started_at,
        savepoints: Savepoints::new(rest, job_id, settings, notify),
        heartbeat: 0,
        accepted_chunk_id: 0,
        leader_attempt: None,
        leader_flags: 0,
        leader_silence: Duration::ZERO,
        job_manager_reached_at: Instant::now(),
        last_failure_time: None,
        was_running_before_outage: false,
        has_reported_slow_start: false,
    };
    let (chunk_sender, chunk_receiver) = sync_channel(1);
    let result = thread::scope(|scope| {
        let writer = scope.spawn(|| deliver_events(chunk_receiver, &client));
        let followed = follower.poll_until_end(chunk_sender, || writer.is_finished());
        let delivered = writer
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        delivered.and(followed)
    });

    if let Err(error) = result {
        // A closed standard output, as when it is piped into `head`, is a normal ending if the job
        // has no other output. `promises` lists the delivery guarantee of each sink that has
        // output.
        let has_one_output = plan.promises().len() == 1;
        if error.kind() == ErrorKind::OutputClosed && has_one_output {
            return Ok(Ending::OutputClosed);
        }
        return Err(error);
    }
    if let Some(ending) = client.ending() {
        return Ok(ending);
    }
    // If the relay has been unreachable for long, the leader may have assumed that the client has
    // gone, and so not have reported how the job ended.
    if follower.leader_silence > CLIENT_TIMEOUT / 2 {
        return Err(
            Error::failed("the job ended while this program could not reach it")
                .help("Flink's web interface shows whether the job completed or was stopped"),
        );
    }
    if !follower.savepoints.has_requested_stop() {
        notify("the job has been stopped on the cluster");
    }
    Ok(Ending::Stopped)
}

/// Joins the chunks of the leader's messages into events, and gives each event to the client.
fn deliver_events(messages: Receiver<RelayMessage>, client: &Client) -> Result<()> {
    let mut stream = Vec::new();
    let mut attempt = 0;
    for message in messages {
        // In a message from the leader, this field is the random id of the attempt.
        if message.attempt_or_heartbeat != attempt {
            // The job has restarted, so the rest of an incomplete event will never arrive.
            stream.clear();
            attempt = message.attempt_or_heartbeat;
        }
        stream.extend(message.chunk);
        for event in take_events(&mut stream)? {
            client.send(event)?;
        }
    }
    Ok(())
}

/// The state of the thread that polls Flink for one job.
struct Follower<'a> {
    plan: &'a Plan,
    control: &'a ControlHandle,
    notify: &'a Notifier,
    rest: &'a RestClient,
    job_id: &'a str,
    /// The time at which the submission began.
    started_at: Instant,
    savepoints: Savepoints<'a>,
    /// The number of messages sent to the relay. While this number grows, the leader knows that the
    /// client is alive.
    heartbeat: u64,
    /// The id of the last chunk that was handed to the output thread.
    accepted_chunk_id: u64,
    /// The attempt that the leader's latest message named, or `None` until the job has started.
    leader_attempt: Option<u64>,
    /// The flags of the leader's latest message.
    leader_flags: u8,
    /// The time since the relay last returned a message from the leader.
    leader_silence: Duration,
    /// The time of the last successful request for the job's state.
    job_manager_reached_at: Instant,
    /// Flink's timestamp of the last failure that was reported to the user.
    last_failure_time: Option<u64>,
    /// Whether the job was running when the JobManager became unreachable. During the outage the
    /// job's metrics are stale, so its status is set to `Restarting`. This flag sets the status
    /// back to `Running` afterwards.
    was_running_before_outage: bool,
    has_reported_slow_start: bool,
}

impl Follower<'_> {
    /// Returns the REST path of the job, followed by `suffix`.
    fn job_path(&self, suffix: &str) -> String {
        format!("/jobs/{}{suffix}", self.job_id)
    }

    /// Asks Flink to cancel the job, and ignores a failure to do so.
    fn cancel(&self) {
        _ = self.rest.call("PATCH", &self.job_path("?mode=cancel"));
    }

    fn has_job_started(&self) -> bool {
        self.leader_attempt.is_some()
    }

    /// Polls Flink until the job ends, and sends each message with a new chunk to `chunks`.
    ///
    /// Cancels the job in two cases. The first is a halt, which means that a stop has timed out or
    /// has been requested twice. The second is a failure of the output thread. After such a failure
    /// this method returns `Ok`, because the output thread returns the error.
    fn poll_until_end(
        &mut self,
        chunks: SyncSender<RelayMessage>,
        has_output_failed: impl Fn() -> bool,
    ) -> Result<()> {
        let mut poll_interval = MIN_POLL_INTERVAL;
        let mut state_checked_at = Instant::now();
        let mut leader_heard_at = Instant::now();
        loop {
            if has_output_failed() || self.control.is_halted() {
                self.cancel();
                if has_output_failed() {
                    return Ok(());
                }
                // A halt is an error if the job had state or output that its last checkpoint would
                // have saved.
                return self.plan.result_after_halt().map(drop);
            }

            let got_chunk = self.exchange_messages(&chunks);
            if got_chunk.is_ok() && self.has_job_started() {
                leader_heard_at = Instant::now();
            }
            self.leader_silence = leader_heard_at.elapsed();
            poll_interval = match got_chunk {
                Ok(true) => MIN_POLL_INTERVAL,
                Ok(false) | Err(_) => MAX_POLL_INTERVAL.min(poll_interval * 2),
            };

            if got_chunk.is_err()
                || state_checked_at.elapsed() > STATE_CHECK_INTERVAL
                || self.savepoints.has_pending()
            {
                state_checked_at = Instant::now();
                if let Some(terminal_state) = self.check_job_state()? {
                    return self.handle_end(&terminal_state);
                }
            }
            if !self.has_job_started() {
                self.check_slow_start()?;
            }
            if let Err(error) = self.advance_savepoints() {
                self.cancel();
                return Err(error);
            }
            self.control.wait(poll_interval);
        }
    }

    /// Sends the client's message to the relay, and acts on the leader's latest message. Returns
    /// whether a new chunk was accepted.
    fn exchange_messages(&mut self, chunks: &SyncSender<RelayMessage>) -> Result<bool> {
        self.heartbeat += 1;
        let message = RelayMessage {
            is_from_client: true,
            flags: self.requests(),
            chunk_id: self.accepted_chunk_id,
            attempt_or_heartbeat: self.heartbeat,
            chunk: Vec::new(),
        };
        let answer = self.rest.call_relay(self.job_id, &message.encode())?;
        let answer = RelayMessage::decode(&answer).unwrap_or_default();
        // The field is 0 until the leader has sent its first message.
        if answer.attempt_or_heartbeat != 0 {
            self.track_attempt(answer.attempt_or_heartbeat);
            self.leader_flags = answer.flags;
        }
        if answer.chunk.is_empty() {
            return Ok(false);
        }
        let chunk_id = answer.chunk_id;
        if let Err(TrySendError::Full(_)) = chunks.try_send(answer) {
            // The output thread is behind. The leader repeats the chunk until it is acknowledged.
            return Ok(false);
        }
        self.accepted_chunk_id = chunk_id;
        Ok(true)
    }

    /// Returns the user's requests as the flags of a message.
    fn requests(&self) -> u8 {
        let mut flags = 0;
        if self.control.is_stopping() {
            flags |= flag::PREPARE_STOP;
        }
        if self.control.is_draining() {
            flags |= flag::DRAIN;
        }
        flags
    }

    /// Records the attempt that the leader's message names. The first attempt shows that the job
    /// has started, and a different attempt shows that Flink has restarted the job.
    fn track_attempt(&mut self, attempt: u64) {
        match self.leader_attempt {
            None => self.plan.metrics().lock().start_up = self.started_at.elapsed(),
            Some(previous) if previous != attempt => self.report_restart(),
            Some(_) if self.was_running_before_outage => {
                self.control.set_status(JobStatus::Running);
            }
            Some(_) => {}
        }
        self.was_running_before_outage = false;
        self.leader_attempt = Some(attempt);
    }

    /// Counts a restart, and tells the user its cause.
    fn report_restart(&mut self) {
        self.plan.metrics().lock().checkpoints.restarts += 1;
        self.control.set_status(JobStatus::Restarting);
        let error = self.fetch_last_failure();
        self.plan.metrics().lock().record_failure(&error);
        (self.notify)(&format!("error: {error}\nFlink has restarted the job"));
    }

    /// Asks Flink for the job's state, and returns that state if the job has ended. Fails if the
    /// JobManager has been unreachable for longer than [`MAX_OUTAGE`].
    fn check_job_state(&mut self) -> Result<Option<Value>> {
        let asked_at = Instant::now();
        match self.rest.get(&self.job_path("/status")) {
            Ok(answer) => {
                let state = &answer["status"];
                if is_terminal_state(state) {
                    return Ok(Some(state.clone()));
                }
                self.job_manager_reached_at = asked_at;
                if state == "RESTARTING" {
                    self.control.set_status(JobStatus::Restarting);
                }
            }
            Err(error) => {
                if self.job_manager_reached_at.elapsed() > MAX_OUTAGE {
                    let job_id = self.job_id;
                    return Err(
                        error.context(format_args!("the job {job_id} may still be running"))
                    );
                }
                if self.control.status() == JobStatus::Running {
                    self.was_running_before_outage = true;
                    self.control.set_status(JobStatus::Restarting);
                }
            }
        }
        Ok(None)
    }

    /// Returns the cause of the job's latest failure. Flink answers from a cache, so this waits up
    /// to [`MAX_CACHE_AGE`] for a failure that is newer than the last one reported.
    fn fetch_last_failure(&mut self) -> Error {
        let first_asked_at = Instant::now();
        loop {
            let history = match self.rest.get(&self.job_path("/exceptions?maxExceptions=1")) {
                Ok(history) => history,
                Err(error) => return error,
            };
            let latest = &history["exceptionHistory"]["entries"][0];
            let failure_time = latest["timestamp"].as_u64();
            if failure_time > self.last_failure_time || first_asked_at.elapsed() > MAX_CACHE_AGE {
                self.last_failure_time = failure_time;
                let trace = latest["stacktrace"]
                    .as_str()
                    .unwrap_or("no cause was recorded, which happens when a JobManager is lost");
                return error_from_stack_trace(trace);
            }
            thread::sleep(MAX_POLL_INTERVAL);
        }
    }

    /// Tells the user once that the job is slow to start. From then on a request to stop cancels
    /// the job, because a job that has not started cannot take a savepoint.
    fn check_slow_start(&mut self) -> Result<()> {
        if !self.has_reported_slow_start && self.started_at.elapsed() > SLOW_START {
            self.has_reported_slow_start = true;
            self.report_slow_start();
        }
        if self.has_reported_slow_start && self.control.is_stopping() {
            self.cancel();
            return Err(
                Error::failed("the job has been cancelled before it started")
                    .help("free some slots, or lower --parallelism"),
            );
        }
        Ok(())
    }

    /// Tells the user that the job may be waiting for Flink's task slots, and how many slots are
    /// free.
    fn report_slow_start(&self) {
        let overview = self.rest.get("/overview").unwrap_or_default();
        let mut notice =
            String::from("the job has not started yet: it needs as many slots as its parallelism");
        if let Some(free) = overview["slots-available"].as_u64()
            && let Some(total) = overview["slots-total"].as_u64()
        {
            notice += &format!(", and {free} of the cluster's {total} slots are free");
        }
        (self.notify)(&notice);
    }

    /// Returns the error of a job that has failed or was cancelled. For a job that has finished,
    /// waits for the results of its savepoints.
    fn handle_end(&mut self, terminal_state: &Value) -> Result<()> {
        if terminal_state == "FAILED" {
            return Err(self.fetch_last_failure());
        }
        if terminal_state == "CANCELED" {
            return Err(Error::failed("the job has been cancelled on the cluster")
                .help("with --checkpoint-dir, the same command resumes from its last checkpoint"));
        }
        self.savepoints.wait_for_results()
    }

    /// Triggers the savepoints that the user has requested, and collects their results. If the user
    /// has asked for a stop, the leader confirms with `PREPARE_STOP` that it has told the workers.
    /// Flink is then asked to stop the job with a savepoint, as soon as no other savepoint is
    /// pending.
    fn advance_savepoints(&mut self) -> Result<()> {
        // Flink rejects a savepoint until every task runs. The arrival of the first metrics from
        // the cluster (`remote`) shows that the tasks run.
        if !self.has_job_started() || self.plan.metrics().lock().remote.steps.is_empty() {
            return Ok(());
        }
        for request in self.control.take_savepoint_requests() {
            self.savepoints.trigger(request);
        }
        if self.leader_flags & flag::PREPARE_STOP != 0 {
            self.savepoints.stop_job_when_idle()?;
        }
        self.savepoints.collect_results()
    }
}
