//! Takes a job's news: writes the sinks whose output comes back, and keeps the report.

use std::io::{ErrorKind::BrokenPipe, Write};
use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::{Epoch, Publish, Reach};
use panewise_sdk::{Error, ErrorKind, Result};

use super::post::News;
use crate::checkpoint::manifest::Phase;
use crate::control::JobControl;
use crate::plan::Plan;
use crate::report::Ending;
use crate::status::JobStatus;

pub(super) struct Home<'a> {
    plan: &'a Plan,
    control: JobControl,
    attempt: Attempt,
    pub(super) ending: Option<Ending>,
}

impl<'a> Home<'a> {
    pub(super) fn new(plan: &'a Plan, control: JobControl, notify: &Notifier) -> Self {
        Self { plan, control, attempt: plan.blank_attempt(notify), ending: None }
    }

    fn each_sink(
        &self,
        is_last: bool,
        act: impl Fn(usize, &dyn Publish, &Epoch<'_>) -> Result<()>,
    ) -> Result<()> {
        let epoch = Epoch { attempt: &self.attempt, receipts: &[], items: &[], is_last };
        self.plan.graph.steps().iter().enumerate().try_for_each(|(index, step)| {
            match (&step.body, step.sink()) {
                (StepBody::Sink(_, sink), Some(info)) if info.reach != Reach::Anywhere => {
                    Error::catch(|| act(index, &**sink, &epoch)).map_err(|error| error.in_step(&step.label))
                }
                _ => Ok(()),
            }
        })
    }

    pub(super) fn take(&mut self, news: News) -> Result<()> {
        match news {
            News::Started(restored, counts) => {
                self.attempt.restored = restored;
                self.plan.tally.lock().restart(counts);
                self.plan.tally.lock().checkpoints.resumed(restored, Duration::ZERO);
                self.each_sink(false, |_, sink, epoch| sink.prepare(epoch))?;
                self.control.set_status(JobStatus::Running);
            }
            News::Output(step, bytes) => {
                if let Some((StepBody::Sink(_, sink), label)) =
                    self.plan.graph.steps().get(step).map(|step| (&step.body, &step.label))
                {
                    Error::catch(|| sink.receive(bytes.0)).map_err(|error| error.in_step(label))?;
                }
            }
            News::Printed(text) => std::io::stdout().write_all(&text.0).map_err(|error| {
                let kind =
                    if error.kind() == BrokenPipe { ErrorKind::OutputClosed } else { ErrorKind::Failed };
                Error::new(kind, format_args!("cannot write standard output: {error}"))
            })?,
            News::Notice(notice) => (self.attempt.notify)(&notice),
            News::Figures(figures) => self.plan.tally.lock().remote = figures,
            News::Checkpoint(id, bytes) => self.plan.tally.lock().took(id, bytes, Duration::ZERO),
            // A restart after the last commit says it again.
            News::Ended(_) if self.ending.is_some() => {}
            News::Ended(None) => self.ending = Some(Ending::AlreadyFinished),
            News::Ended(Some(phase)) => {
                self.ending = Some(if phase == Phase::Drained { Ending::Drained } else { Ending::Completed });
                self.each_sink(true, |_, sink, epoch| sink.seal(epoch).and_then(|()| sink.commit(epoch)))?;
            }
        }
        Ok(())
    }
}
