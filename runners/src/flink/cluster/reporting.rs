//! What a worker tells besides its results: its counts, its watermark, and what its closures print.

use std::fs::File;
use std::io::{Read, Seek, Write, stdout};
use std::time::{Duration, Instant};

use panewise_sdk::Result;
use panewise_sdk::checkpoint::{Encoded, Guarantee};
use panewise_sdk::metrics::Reading;
use panewise_sdk::time::Timestamp;

use super::frames::{Outlet, Tag};
use super::messages::Note;
use crate::flink::post::News;
use crate::plan::Plan;
use crate::stage::Stage;
use crate::tally::Figures;

pub(super) const PERIOD: Duration = Duration::from_millis(250);

pub(super) struct Reporter<'a> {
    plan: &'a Plan,
    stage: usize,
    worker: u32,
    outlet: &'a Outlet,
    /// Standard output goes here, so that it can be sent on in its place among the frames.
    printed: File,
    told: (Figures, Timestamp),
    due: Instant,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(plan: &'a Plan, stage: usize, worker: u32, outlet: &'a Outlet) -> Result<Self> {
        let printed = tempfile::Builder::new().append(true).tempfile()?.into_file();
        stdout().flush()?;
        rustix::stdio::dup2_stdout(&printed).map_err(std::io::Error::from)?;
        Ok(Self {
            plan,
            stage,
            worker,
            outlet,
            printed,
            told: (Figures::default(), Timestamp::MIN),
            due: Instant::now(),
        })
    }

    /// Sends what has been printed, and the figures if they are due or wanted `now`. Returns whether output has begun to wait for a
    /// checkpoint.
    pub(super) fn report(&mut self, stage: &mut Stage, now: bool) -> Result<bool> {
        if now {
            stdout().flush()?;
        }
        if self.printed.metadata()?.len() > 0 {
            let (_lock, mut text) = (stdout().lock(), Vec::new());
            self.printed
                .rewind()
                .and_then(|()| self.printed.read_to_end(&mut text))
                .and_then(|_| self.printed.set_len(0))?;
            Note::News(News::Printed(Encoded(text))).send(self.outlet)?;
        }
        if !now && Instant::now() < self.due {
            return Ok(false);
        }
        self.due = Instant::now() + PERIOD;
        stage.look();
        let watermark = stage.watermark();
        if std::mem::replace(&mut self.told.1, watermark) < watermark {
            let millis = if watermark == Timestamp::MAX { i64::MAX } else { watermark.as_millis() };
            self.outlet.send(Tag::Watermark, 0, millis.cast_unsigned(), &[])?;
        }
        let totals = self.plan.tally.lock();
        let steps = self.plan.stages[self.stage]
            .nodes
            .iter()
            .map(|node| (node.step, (totals.of(node.step), totals.lag(node.step))));
        let statuses = totals
            .statuses(self.plan.graph.steps().len())
            .into_iter()
            .enumerate()
            .filter(|(_, status)| *status != Default::default());
        let figures = Figures {
            statuses: statuses.collect(),
            steps: steps.collect(),
            metrics: self.plan.graph.metrics().read(),
        };
        drop(totals);
        if figures == self.told.0 {
            return Ok(false);
        }
        self.show(&figures)?;
        let mut deferred = self.plan.promises().iter().filter(|promise| promise.aim == Guarantee::AtMostOnce);
        let waits = deferred.any(|sink| figures.steps.get(&sink.index) != self.told.0.steps.get(&sink.index));
        self.told.0 = figures.clone();
        Note::Figures(self.worker, figures).send(self.outlet).map(|()| waits)
    }

    /// Gives Flink the figures as its own metrics.
    fn show(&self, figures: &Figures) -> Result<()> {
        let gauge = |name: String, value: u64| self.outlet.send(Tag::Gauge, 0, value, name.as_bytes());
        for (step, (counts, lag)) in
            figures.steps.iter().filter(|(step, now)| self.told.0.steps.get(step) != Some(now))
        {
            let values = [
                ("received", counts.received),
                ("emitted", counts.emitted),
                ("dropped", counts.dropped),
                ("rejected", counts.rejected),
            ];
            let mut values =
                values.into_iter().filter(|&(_, value)| value > 0).chain(lag.map(|lag| ("lag", lag)));
            values.try_for_each(|(name, value)| {
                gauge(format!("{} {name}", self.plan.graph.steps()[*step].label.name), value)
            })?;
        }
        figures.metrics.iter().try_for_each(|(name, reading)| match *reading {
            Reading::Counter(total @ 1..) => gauge(name.clone(), total),
            _ => Ok(()),
        })
    }
}
