//! The sending side of a grouping. Its outputs are the instances of the grouper.

use std::sync::Arc;

use super::audit::Audit;
use super::coalesce::WatermarkCoalescer;
use super::periods::Periods;
use super::precombine::Precombiner;
use crate::checkpoint::{Barrier, RestoredState};
use crate::codec;
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage};
use crate::model::combine::CombineFn;
use crate::model::window::Grid;
use crate::operators::lateness::LatenessTracker;
use crate::time::Timestamp;

pub(super) struct Router<K, V, C: CombineFn<V>> {
    receivers: usize,
    instance: OperatorInstance,
    batch_size: usize,
    thinner: WatermarkCoalescer,
    audit: Option<Audit<K, V, C>>,
    precombiner: Option<Precombiner<K, V, C>>,
    /// The precombiner, from when this sender falls idle until its receivers have replied to its waking up.
    suspended: Option<Precombiner<K, V, C>>,
    is_idle: bool,
    /// How often this sender has stopped being idle.
    wakeups: usize,
    periods: Option<Periods>,
    lateness_tracker: Option<LatenessTracker>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Router<K, V, C> {
    pub(super) fn new(setup: &OperatorSetup<'_>, combiner: &Arc<C>) -> Self {
        let tuning = setup.instance.tuning;
        // Slices would put the values of a group out of their order.
        let grid = super::on_time_grid(setup).filter(|grid| combiner.shrinks() || grid.tumbles());
        let periodic = super::fast_grid(setup)
            .filter(Grid::tumbles)
            .zip(Periods::of(setup));
        let (grid, periods) =
            periodic.map_or((grid, None), |(grid, periods)| (Some(grid), Some(periods)));
        Self {
            periods,
            lateness_tracker: LatenessTracker::new(setup, true),
            receivers: setup.instance.count,
            instance: setup.instance.clone(),
            suspended: None,
            is_idle: false,
            wakeups: 0,
            batch_size: tuning.batch_size,
            thinner: WatermarkCoalescer::new(setup),
            audit: tuning.checked.then(|| Audit::new(Arc::clone(combiner))),
            precombiner: grid
                .map(|grid| Precombiner::new(Arc::clone(combiner), grid, &setup.instance)),
        }
    }

    /// Resumes pre-combining, if the receivers' watermarks have become known since this sender was idle.
    fn resume_precombining(&mut self) {
        if self.suspended.is_none() || self.is_idle {
            return;
        }
        let OperatorInstance {
            attempt,
            step,
            sender,
            ..
        } = &self.instance;
        if let Some(watermark) =
            attempt
                .wakeup_replies
                .watermark(*step, *sender, self.wakeups * self.receivers)
            && let Some(mut precombiner) = self.suspended.take()
        {
            precombiner.pass(ControlMessage::Watermark(watermark));
            self.precombiner = Some(precombiner);
        }
    }

    /// Sends what is left of a batch, behind the partials that are due, or `all`.
    fn route(&mut self, mut batch: Batch<(K, V)>, all: bool, cx: &mut Context<'_>) -> Result<()> {
        if let Some(precombiner) = &mut self.precombiner {
            batch = precombiner.absorb(batch);
            self.release(all, cx)?;
        }
        scatter(batch, |(key, _)| key, self.receivers, cx)
    }

    /// Sends the partials that are due, or `all`.
    fn release(&mut self, all: bool, cx: &mut Context<'_>) -> Result<()> {
        let size = self.batch_size.saturating_mul(self.receivers);
        let mut partials = self
            .precombiner
            .iter_mut()
            .flat_map(|precombiner| precombiner.release(all, size));
        partials
            .try_for_each(|partials| scatter(partials, |partial| &partial.0, self.receivers, cx))
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> Operator for Router<K, V, C> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let mut batch = batch.typed::<(K, V)>()?;
        batch.columns.panes = Vec::new();
        self.lateness_tracker
            .iter_mut()
            .for_each(|lateness_tracker| lateness_tracker.note(&batch.columns));
        self.thinner
            .thin(&mut batch.columns.control_messages, cx.now);
        if let Some(audit) = &mut self.audit {
            batch
                .values
                .iter()
                .try_for_each(|element| audit.check(element))?;
        }
        self.resume_precombining();
        // The grouper must know of its open windows before it falls idle.
        let mut falls_idle = false;
        for &(_, mark) in &batch.columns.control_messages {
            if let ControlMessage::Idle(is_idle) = mark {
                self.is_idle = is_idle;
                self.wakeups += usize::from(!is_idle);
                falls_idle |= is_idle;
            }
        }
        // Other senders may then take the grouper's watermark beyond this one's, so later partials could be late there.
        if falls_idle && self.instance.senders > 1 && self.precombiner.is_some() {
            self.release(true, cx)?;
            self.suspended = self.precombiner.take();
        }
        if let Some(suspended) = &mut self.suspended {
            for &(_, mark) in &batch.columns.control_messages {
                suspended.pass(mark);
            }
        }
        let Some(periods) = self.periods.as_mut().filter(|_| self.precombiner.is_some()) else {
            return self.route(batch, falls_idle, cx).map(|()| Flow::Ready);
        };
        let (is_due, mut pieces) = (periods.is_due(cx.now), periods.cut(batch).into_iter());
        while let Some(piece) = pieces.next() {
            self.route(piece, falls_idle || is_due || pieces.len() > 0, cx)?;
        }
        Ok(Flow::Ready)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let is_due = self
            .periods
            .as_mut()
            .is_some_and(|periods| periods.is_due(cx.now));
        self.release(is_due, cx).map(|()| Flow::Ready)
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.periods.as_ref()?.deadline()
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        self.precombiner
            .iter()
            .for_each(|precombiner| precombiner.report_status(status));
        self.lateness_tracker
            .iter()
            .for_each(|lateness_tracker| status.delays = lateness_tracker.delays.clone());
        status.add_fast_paths([("thinning", self.thinner.has_grid())]);
    }

    fn flush(&mut self, _: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        self.release(true, cx).map(|()| Flow::Ready)
    }

    /// An input that is new, or has not announced its watermark yet, is behind the grouper.
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.precombiner
            .iter_mut()
            .for_each(|precombiner| precombiner.pass(ControlMessage::Watermark(saved.watermark)));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.audit
            .as_mut()
            .map_or(Ok(()), |audit| audit.check_samples(0))
    }
}

/// Sends each element to the owner of its key, and every mark to all.
pub(crate) fn scatter<T: Element, K: Key>(
    batch: Batch<T>,
    key: impl Fn(&T) -> &K,
    receivers: usize,
    cx: &mut Context<'_>,
) -> Result<()> {
    if receivers == 1 || batch.is_blank() {
        cx.emit(0, batch);
        return Ok(());
    }
    let (mut owners, mut counts) = (vec![0_u8; batch.values.len()], [0; 256]);
    for (owner, element) in owners.iter_mut().zip(&batch.values) {
        *owner = codec::owner(codec::key_group(key(element))?, receivers) as u8;
        counts[usize::from(*owner)] += 1;
    }
    let mut parts = Vec::from_iter(
        counts[..receivers]
            .iter()
            .map(|&count| (Vec::with_capacity(count), Vec::with_capacity(count))),
    );
    for ((row, element), owner) in (0..).zip(batch.values).zip(owners) {
        let (values, rows) = &mut parts[usize::from(owner)];
        values.push(element);
        rows.push(row);
    }
    for (receiver, (values, rows)) in parts.into_iter().enumerate() {
        cx.emit(
            receiver,
            Batch {
                values,
                columns: batch.columns.select(&rows),
            },
        );
    }
    Ok(())
}
