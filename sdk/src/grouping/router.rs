//! The sending side of a grouping. Its outputs are the instances of the grouper.

use std::sync::Arc;

use super::audit::Audit;
use super::precombine::Precombiner;
use super::thin::Thinner;
use crate::batch::{AnyBatch, Batch, Mark};
use crate::checkpoint::{Barrier, Saved};
use crate::codec;
use crate::combine::CombineFn;
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::Setup;
use crate::operator::{Context, Flow, Operator};

pub(super) struct Router<K, V, C: CombineFn<V>> {
    receivers: usize,
    /// Whether the grouper has other senders.
    has_rivals: bool,
    batch_size: usize,
    thinner: Thinner,
    audit: Option<Audit<K, V, C>>,
    precombiner: Option<Precombiner<K, V, C>>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Router<K, V, C> {
    pub(super) fn new(setup: &Setup<'_>, combiner: &Arc<C>) -> Self {
        let tuning = setup.instance.tuning;
        let precombines = combiner.shrinks()
            && !setup.input.has_retractions()
            && super::effective_strategy(setup).first_fires_on_time();
        let grid = super::fast_grid(setup).filter(|_| precombines);
        Self {
            receivers: setup.instance.count,
            has_rivals: setup.instance.senders > 1,
            batch_size: tuning.batch_size,
            thinner: Thinner::new(setup),
            audit: tuning.checked.then(|| Audit::new(Arc::clone(combiner))),
            precombiner: grid.map(|grid| Precombiner::new(Arc::clone(combiner), grid, tuning.repeatable)),
        }
    }

    /// Sends the partials that are due, or `all`.
    fn release(&mut self, all: bool, cx: &mut Context<'_>) -> Result<()> {
        let size = self.batch_size.saturating_mul(self.receivers);
        let mut partials = self.precombiner.iter_mut().flat_map(|precombiner| precombiner.release(all, size));
        partials.try_for_each(|partials| scatter(partials, |partial| &partial.0, self.receivers, cx))
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> Operator for Router<K, V, C> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let mut batch = batch.typed::<(K, V)>()?;
        batch.columns.panes = Vec::new();
        self.thinner.thin(&mut batch.columns.marks);
        if let Some(audit) = &mut self.audit {
            batch.values.iter().try_for_each(|element| audit.check(element))?;
        }
        // Other senders now take the grouper's watermark beyond this one's, so its partials could be late there.
        if self.has_rivals && batch.columns.marks.iter().any(|&(_, mark)| mark == Mark::Idle(true)) {
            self.release(true, cx)?;
            self.precombiner = None;
        }
        if let Some(precombiner) = &mut self.precombiner {
            batch = precombiner.absorb(batch);
            self.release(false, cx)?;
        }
        scatter(batch, |(key, _)| key, self.receivers, cx)?;
        Ok(Flow::Ready)
    }

    fn flush(&mut self, _: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        self.release(true, cx).map(|()| Flow::Ready)
    }

    /// An input that is new, or has not announced its watermark yet, is behind the grouper.
    fn restore(&mut self, saved: &Saved<'_>) -> Result<()> {
        self.precombiner
            .iter_mut()
            .for_each(|precombiner| precombiner.pass(Mark::Watermark(saved.watermark)));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.audit.as_mut().map_or(Ok(()), |audit| audit.check_samples(0))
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
    let mut owners = vec![0_u8; batch.values.len()];
    for (owner, element) in owners.iter_mut().zip(&batch.values) {
        *owner = codec::owner(codec::key_group(key(element))?, receivers) as u8;
    }
    let rows = rows_by_owner(&owners, receivers);
    let mut parts: Vec<_> = rows.iter().map(|rows| Vec::with_capacity(rows.len())).collect();
    for (element, owner) in batch.values.into_iter().zip(owners) {
        parts[usize::from(owner)].push(element);
    }
    for (receiver, (values, rows)) in parts.into_iter().zip(rows).enumerate() {
        cx.emit(receiver, Batch { values, columns: batch.columns.select(&rows) });
    }
    Ok(())
}

fn rows_by_owner(owners: &[u8], receivers: usize) -> Vec<Vec<u32>> {
    let share = owners.len() / receivers;
    let mut rows: Vec<_> = (0..receivers).map(|_| Vec::with_capacity(share + share / 4)).collect();
    for (row, &owner) in (0..).zip(owners) {
        rows[usize::from(owner)].push(row);
    }
    rows
}
