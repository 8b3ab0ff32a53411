//! The router, which is the sending side of a grouping. It has one output for each instance of the
//! grouper.
//!
//! A *grouping* groups or combines by key and window, and the *grouper* is its operator after the
//! shuffle. To *coalesce* watermarks is to drop those that cannot affect the output. To
//! *pre-combine* is to combine a key's values before the shuffle, into an accumulator called a
//! *partial aggregate*. A *grid* describes windows of a fixed size at a fixed period. *Control
//! messages*, such as watermarks and changes of idleness, travel between a batch's elements.
//!
//! A *sender* is one router instance, and a *receiver* is one grouper instance. An *idle* sender
//! has no input, and does not hold back the receivers' watermarks.

use std::sync::Arc;

use super::Partial;
use super::checker::InputChecker;
use super::coalesce::WatermarkCoalescer;
use super::periods::PeriodicFlush;
use super::precombine::Precombine;
use crate::checkpoint::{Barrier, RestoredState};
use crate::codec;
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage};
use crate::model::combine::CombineFn;
use crate::model::window::WindowGrid;
use crate::operators::lateness::LatenessTracker;
use crate::time::Timestamp;

type AnyPrecombiner<T, K, A> = Box<dyn Precombine<T, Partial<K, A>>>;

/// The functions with which a router turns its input, of type `T`, into key-value pairs and into
/// partial aggregates of type `A`.
#[allow(clippy::type_complexity)]
pub(super) struct RouterInput<T, K, V, A> {
    pub(super) to_pairs: Box<dyn Fn(Vec<T>) -> Result<Vec<(K, V)>> + Send + Sync>,
    pub(super) precombiner:
        Box<dyn Fn(WindowGrid, &OperatorInstance) -> AnyPrecombiner<T, K, A> + Send + Sync>,
}

/// The operator that coalesces watermarks, pre-combines elements, and sends each element to the
/// grouper that owns its key.
pub(super) struct Router<T, K, V, C: CombineFn<V>> {
    input: Arc<RouterInput<T, K, V, C::Accumulator>>,
    /// The number of grouper instances.
    receivers: usize,
    instance: OperatorInstance,
    batch_size: usize,
    coalescer: WatermarkCoalescer,
    /// The checks of keys, values and the combiner, which only the `direct` runner (the runner for
    /// tests) makes.
    checker: Option<InputChecker<K, V, C>>,
    precombiner: Option<AnyPrecombiner<T, K, C::Accumulator>>,
    /// The pre-combiner while it is suspended: from when this sender becomes idle until it is
    /// active again and every receiver has replied with its watermark.
    suspended: Option<AnyPrecombiner<T, K, C::Accumulator>>,
    is_idle: bool,
    /// The number of times that this sender has stopped being idle.
    wakeups: usize,
    /// The schedule for sending partial aggregates, if early panes fire periodically.
    periods: Option<PeriodicFlush>,
    /// The collector of statistics on how late the input is, for the job's status report.
    lateness_tracker: Option<LatenessTracker>,
}

impl<T: Element, K: Key, V: Data, C: CombineFn<V>> Router<T, K, V, C> {
    pub(super) fn new(
        setup: &OperatorSetup<'_>,
        combiner: &Arc<C>,
        input: &Arc<RouterInput<T, K, V, C::Accumulator>>,
    ) -> Self {
        let tuning = setup.instance.tuning;
        // Overlapping windows are pre-combined in slices, which are stretches of event time that
        // the windows share. Slicing would reorder the values of a combiner that keeps all its
        // values (for which `shrinks` is false), so such a combiner is pre-combined only in windows
        // that do not overlap. `fast_grid` returns the windows' grid if optimisations apply to
        // them, and `on_time_grid` also requires that no pane fires before its window ends.
        let mut grid =
            super::on_time_grid(setup).filter(|grid| combiner.shrinks() || grid.is_tumbling());
        let mut periods = None;
        if let Some(tumbling) = super::fast_grid(setup).filter(WindowGrid::is_tumbling)
            && let Some(schedule) = PeriodicFlush::of(setup)
        {
            grid = Some(tumbling);
            periods = Some(schedule);
        }
        Self {
            input: Arc::clone(input),
            periods,
            // With `true`, lateness is measured from the end of an element's window.
            lateness_tracker: LatenessTracker::new(setup, true),
            receivers: setup.instance.count,
            instance: setup.instance.clone(),
            suspended: None,
            is_idle: false,
            wakeups: 0,
            batch_size: tuning.batch_size,
            coalescer: WatermarkCoalescer::new(setup),
            checker: tuning
                .checked
                .then(|| InputChecker::new(Arc::clone(combiner))),
            precombiner: grid.map(|grid| (input.precombiner)(grid, &setup.instance)),
        }
    }

    /// Resumes pre-combining, if the receivers' watermarks have become known since this sender was
    /// idle.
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
        // Each receiver replies with its watermark each time that this sender stops being idle.
        // Once all the replies have arrived, `watermark` returns the greatest of them.
        if let Some(watermark) =
            attempt
                .wakeup_replies
                .watermark(*step, *sender, self.wakeups * self.receivers)
            && let Some(mut precombiner) = self.suspended.take()
        {
            precombiner.observe(ControlMessage::Watermark(watermark));
            self.precombiner = Some(precombiner);
        }
    }

    /// Pre-combines a batch, sends the partial aggregates that are due (or `all` of them), and then
    /// sends the rest of the batch.
    fn route(&mut self, mut batch: Batch<T>, all: bool, cx: &mut Context<'_>) -> Result<()> {
        if let Some(precombiner) = &mut self.precombiner {
            batch = precombiner.combine(batch)?;
            self.release(all, cx)?;
        }
        let batch = Batch {
            values: (self.input.to_pairs)(batch.values)?,
            columns: batch.columns,
        };
        if let Some(checker) = &mut self.checker {
            for element in &batch.values {
                checker.check(element)?;
            }
        }
        scatter(batch, |(key, _)| key, self.receivers, cx)
    }

    /// Sends the partial aggregates that are due, or `all` of them.
    fn release(&mut self, all: bool, cx: &mut Context<'_>) -> Result<()> {
        let size = self.batch_size.saturating_mul(self.receivers);
        if let Some(precombiner) = &mut self.precombiner {
            for partials in precombiner.release(all, size) {
                scatter(partials, |Partial(key, _)| key, self.receivers, cx)?;
            }
        }
        Ok(())
    }
}

impl<T: Element, K: Key, V: Data, C: CombineFn<V>> Operator for Router<T, K, V, C> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let mut batch = batch.typed::<T>()?;
        // The grouper does not need the pane metadata of an upstream grouping.
        batch.columns.panes = Vec::new();
        if let Some(tracker) = &mut self.lateness_tracker {
            tracker.observe(&batch.columns);
        }
        self.coalescer
            .coalesce(&mut batch.columns.control_messages, cx.now);
        self.resume_precombining();
        // The grouper must learn of its open windows before it becomes idle, so all partial
        // aggregates are sent before an idle message.
        let mut falls_idle = false;
        for &(_, message) in &batch.columns.control_messages {
            if let ControlMessage::Idle(is_idle) = message {
                self.is_idle = is_idle;
                if is_idle {
                    falls_idle = true;
                } else {
                    self.wakeups += 1;
                }
            }
        }
        // While this sender is idle, other senders can move the grouper's watermark past this
        // sender's. Later partial aggregates could then be late, so pre-combining is suspended.
        if falls_idle && self.instance.senders > 1 && self.precombiner.is_some() {
            self.release(true, cx)?;
            self.suspended = self.precombiner.take();
        }
        if let Some(suspended) = &mut self.suspended {
            for &(_, message) in &batch.columns.control_messages {
                suspended.observe(message);
            }
        }
        let (Some(periods), Some(_)) = (&mut self.periods, &self.precombiner) else {
            self.route(batch, falls_idle, cx)?;
            return Ok(Flow::Ready);
        };
        let is_due = periods.is_due(cx.now);
        // If the source supplies processing time, the batch is cut wherever a new period of the
        // trigger begins.
        let mut pieces = periods.cut(batch).into_iter();
        while let Some(piece) = pieces.next() {
            let ends_period = pieces.len() > 0;
            self.route(piece, falls_idle || is_due || ends_period, cx)?;
        }
        Ok(Flow::Ready)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let is_due = self
            .periods
            .as_mut()
            .is_some_and(|periods| periods.is_due(cx.now));
        self.release(is_due, cx)?;
        Ok(Flow::Ready)
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.periods.as_ref()?.deadline()
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        if let Some(precombiner) = &self.precombiner {
            precombiner.report_status(status);
        }
        if let Some(tracker) = &self.lateness_tracker {
            status.delays = tracker.delays.clone();
        }
        if self.coalescer.has_grid() {
            status.add_fast_path("watermark coalescing");
        }
    }

    fn flush(&mut self, _: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        self.release(true, cx)?;
        Ok(Flow::Ready)
    }

    /// Gives the pre-combiner the grouper's restored watermark. This router's own watermark can be
    /// behind the grouper's, if its input is new or has not yet sent a watermark, and the
    /// pre-combiner would then combine elements that are late at the grouper.
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        if let Some(precombiner) = &mut self.precombiner {
            precombiner.observe(ControlMessage::Watermark(saved.watermark));
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        if let Some(checker) = &mut self.checker {
            // Check all the sampled values that are left.
            checker.check_samples(0)?;
        }
        Ok(())
    }
}

/// Sends each element to the receiver that owns its key, and every control message to all
/// receivers.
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
    // Each receiver owns some of the 128 key groups (hash buckets of keys), so a receiver's number
    // fits in a byte.
    let mut owners = vec![0_u8; batch.values.len()];
    let mut counts = [0; 256];
    for (owner, element) in owners.iter_mut().zip(&batch.values) {
        *owner = codec::owner(codec::key_group(key(element))?, receivers) as u8;
        counts[usize::from(*owner)] += 1;
    }
    // Each receiver gets a list of values, and a list of the rows that they came from.
    let mut parts: Vec<_> = counts[..receivers]
        .iter()
        .map(|&count| (Vec::with_capacity(count), Vec::with_capacity(count)))
        .collect();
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
