//! Takes the savepoints of a running job through Flink's REST API, including the savepoint with
//! which the job stops.
//!
//! A savepoint is asynchronous. Flink answers the request with a *trigger id*, and this program
//! polls for the result under that id.

use std::thread;
use std::time::{Duration, Instant};

use panewise_runner::control::SavepointRequest;
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::{Error, Result};
use serde_json::{Value, json};

use crate::rest::{RestClient, error_from_stack_trace};
use crate::settings::{JobSettings, absolute_url};

/// The longest wait for the results of pending savepoints after the job has finished.
const FINAL_RESULTS_TIMEOUT: Duration = Duration::from_secs(5);
/// The time between two polls during that wait.
const FINAL_POLL_INTERVAL: Duration = Duration::from_millis(4);

/// The reason why a savepoint is taken.
enum Purpose {
    /// The user has requested the savepoint, and the job goes on running.
    Requested(SavepointRequest),
    /// The job stops with the savepoint.
    Stop,
}

/// A savepoint that has been triggered, and whose result is not known yet.
struct PendingSavepoint {
    trigger_id: String,
    purpose: Purpose,
}

/// The savepoints of one job.
pub(crate) struct Savepoints<'a> {
    rest: &'a RestClient,
    job_id: &'a str,
    settings: &'a JobSettings,
    notify: &'a Notifier,
    pending: Vec<PendingSavepoint>,
    has_requested_stop: bool,
}

impl<'a> Savepoints<'a> {
    pub(crate) fn new(
        rest: &'a RestClient,
        job_id: &'a str,
        settings: &'a JobSettings,
        notify: &'a Notifier,
    ) -> Self {
        Self {
            rest,
            job_id,
            settings,
            notify,
            pending: Vec::new(),
            has_requested_stop: false,
        }
    }

    /// Returns whether the result of any savepoint is still unknown.
    pub(crate) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns whether this program has asked Flink to stop the job.
    pub(crate) fn has_requested_stop(&self) -> bool {
        self.has_requested_stop
    }

    /// Triggers a savepoint that the user has requested. An error goes to the requester.
    pub(crate) fn trigger(&mut self, request: SavepointRequest) {
        match self.post_savepoint(request.location.as_deref()) {
            Ok(answer) => self.add_pending(&answer, Purpose::Requested(request)),
            Err(error) => self.reply(request, Err(error)),
        }
    }

    /// Asks Flink for a savepoint under `location`, or else under the job's savepoint directory.
    fn post_savepoint(&self, location: Option<&str>) -> Result<Value> {
        let location = location.or(self.settings.savepoint_dir.as_deref());
        let directory = location.map(absolute_url).transpose()?;
        let path = format!("/jobs/{}/savepoints", self.job_id);
        self.rest
            .post(&path, &json!({ "target-directory": directory }))
    }

    /// Asks Flink to stop the job with a savepoint. Does nothing while another savepoint is
    /// pending, or if the stop has been requested already.
    pub(crate) fn stop_job_when_idle(&mut self) -> Result<()> {
        if self.has_pending() || self.has_requested_stop {
            return Ok(());
        }
        self.has_requested_stop = true;
        let path = format!("/jobs/{}/stop", self.job_id);
        let body = json!({ "targetDirectory": self.settings.savepoint_dir });
        let answer = self.rest.post(&path, &body).map_err(stop_failed)?;
        self.add_pending(&answer, Purpose::Stop);
        Ok(())
    }

    /// Remembers the trigger id in Flink's answer to a request for a savepoint.
    fn add_pending(&mut self, answer: &Value, purpose: Purpose) {
        let trigger_id = answer["request-id"].as_str().unwrap_or_default().to_owned();
        self.pending.push(PendingSavepoint {
            trigger_id,
            purpose,
        });
    }

    /// Polls each pending savepoint once, and reports the savepoints that have completed or failed.
    /// Fails only if the job could not be stopped.
    pub(crate) fn collect_results(&mut self) -> Result<()> {
        for savepoint in std::mem::take(&mut self.pending) {
            let path = format!("/jobs/{}/savepoints/{}", self.job_id, savepoint.trigger_id);
            let answer = self.rest.get(&path).unwrap_or_default();
            let operation = &answer["operation"];
            if let Some(location) = operation["location"].as_str() {
                self.report_success(savepoint.purpose, location);
            } else if let Some(trace) = operation["failure-cause"]["stack-trace"].as_str() {
                self.handle_failure(savepoint.purpose, trace)?;
            } else {
                self.pending.push(savepoint);
            }
        }
        Ok(())
    }

    /// Waits a short time for the results of the pending savepoints, after the job has finished.
    pub(crate) fn wait_for_results(&mut self) -> Result<()> {
        let started_at = Instant::now();
        while self.has_pending() && started_at.elapsed() < FINAL_RESULTS_TIMEOUT {
            self.collect_results()?;
            thread::sleep(FINAL_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Tells the user where a savepoint was written and, after a stop, how to resume the job.
    fn report_success(&self, purpose: Purpose, location: &str) {
        match purpose {
            Purpose::Requested(request) => {
                (self.notify)(&format!("wrote the savepoint {location}"));
                self.reply(request, Ok(()));
            }
            // `snapshot_roots` are the directories that a starting job searches. Without any,
            // running the same command again would not find the savepoint.
            Purpose::Stop if self.settings.snapshot_roots.is_empty() => (self.notify)(&format!(
                "stopped, with its windows open: resume it with --from-savepoint {location}"
            )),
            Purpose::Stop => (self.notify)(&format!(
                "stopped at the savepoint {location}, with its windows open: \
                 run the same command to resume"
            )),
        }
    }

    /// Acts on a savepoint that has failed with this Java stack trace.
    fn handle_failure(&mut self, purpose: Purpose, trace: &str) -> Result<()> {
        let error = error_from_stack_trace(trace);
        match purpose {
            Purpose::Requested(request) => self.reply(request, Err(error)),
            // Flink has declined the savepoint because the job is ending by itself or restarting.
            // Clearing the flag makes the next poll request the stop again.
            Purpose::Stop if trace.contains("Not all required tasks") => {
                self.has_requested_stop = false;
            }
            Purpose::Stop => return Err(stop_failed(error)),
        }
        Ok(())
    }

    /// Gives the requester the result. If the requester is not waiting, an error is logged instead.
    fn reply(&self, request: SavepointRequest, result: Result<()>) {
        if let Err(Err(error)) = request.reply.send(result) {
            (self.notify)(&format!("error: no savepoint was written: {error}"));
        }
    }
}

/// Explains an error that kept the job from stopping. The polling loop in `follow.rs` then cancels
/// the job.
fn stop_failed(error: Error) -> Error {
    error
        .context("the job could not be stopped with a savepoint, so it has been cancelled")
        .help(
            "a stop needs --checkpoint-dir, --savepoint-dir or a savepoint directory in the \
             cluster's configuration; the next run starts as it would after a crash",
        )
}
