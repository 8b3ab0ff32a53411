//! Says where elements go, and on how many workers steps run.

use std::marker::PhantomData;
use std::sync::Arc;

use super::map::EachBatch;
use crate::batch::{AnyBatch, Batch, Mark};
use crate::collection::PCollection;
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::{Body, Factory, Kind, Setup, Wire};
use crate::keyed::ByKey;
use crate::operator::{Context, Flow, Operator};

/// Cuts each batch into a run for each receiver.
struct Deal<T> {
    receivers: usize,
    /// The receiver of the next run, so that small batches go round.
    next: usize,
    /// Whether everything goes to one receiver, so that no pane overtakes another of its window.
    keeps_order: bool,
    elements: PhantomData<fn(T)>,
}

impl<T: Element> Operator for Deal<T> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let Batch { values, mut columns } = batch.typed::<T>()?;
        columns.marks.retain(|&(_, mark)| mark != Mark::Settled);
        let (count, mut values) = (values.len(), values.into_iter());
        let share = if self.keeps_order { count } else { count.div_ceil(self.receivers) };
        for turn in 0..self.receivers {
            let rows = Vec::from_iter((turn * share..count).take(share).map(|row| row as u32));
            let run = Batch { values: values.by_ref().take(share).collect(), columns: columns.select(&rows) };
            cx.emit((self.next + turn) % self.receivers, run);
        }
        if !self.keeps_order {
            self.next = (self.next + count.min(self.receivers)) % self.receivers;
        }
        Ok(Flow::Ready)
    }
}

/// A router that deals batches out, or that `keeps_order` by sending all to one receiver.
pub(crate) fn deal<T: Element>(setup: &Setup<'_>, keeps_order: bool) -> Box<dyn Operator> {
    let receivers = setup.instance.count;
    Box::new(Deal::<T> {
        receivers,
        next: setup.instance.index % receivers,
        keeps_order,
        elements: PhantomData,
    })
}

fn routed_by(router: Factory, wire: Option<Wire>) -> Body {
    Body::Shuffled { router, operator: Arc::new(|_| Ok(Box::new(EachBatch::new(Ok)))), wire }
}

pub(crate) fn body<T: Element>(wire: Option<Wire>) -> Body {
    routed_by(
        Arc::new(|setup| Ok(deal::<T>(setup, setup.input.has_several_panes() || setup.needs.order))),
        wire,
    )
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Sends all the elements of one key to one worker, in the order in which each sender has them. So a `DoFn` that follows
    /// can keep a cache by key.
    #[track_caller]
    pub fn reshuffle_by_key(self) -> Self {
        self.then(
            "reshuffle_by_key",
            Kind::Reshuffle,
            routed_by(ByKey::<K, V>::factory(None), Some(Wire::of::<(K, V), ()>())),
        )
    }
}

impl<T: Data> PCollection<T> {
    /// Spreads the elements evenly over the workers, so that the steps that follow run in parallel.
    ///
    /// Use it after a stream with one split, or after a step that multiplies a few elements into many.
    /// Their order is lost, so only the net result of a later grouping is fixed, and not its panes. The
    /// panes of a multi-pane grouping, which are spread by key already, stay together and in order.
    #[track_caller]
    pub fn reshuffle(self) -> Self {
        self.then("reshuffle", Kind::Reshuffle, body::<T>(Some(Wire::of::<T, ()>())))
    }

    /// Hands each worker's elements, in order, to one worker of the steps that follow. So those run beside the steps before, or
    /// on [fewer workers](Self::parallelism), and no batch is taken apart.
    #[track_caller]
    pub fn reshuffle_locally(self) -> Self {
        self.then(
            "reshuffle_locally",
            Kind::Reshuffle,
            routed_by(Arc::new(|setup| Ok(deal::<T>(setup, true))), Some(Wire::of::<T, ()>())),
        )
    }
}

impl<T> PCollection<T> {
    /// Runs the step that produced it on this many workers, in place of `--parallelism`.
    ///
    /// Steps run together from one source, grouping or reshuffle to the next, so this applies to all of those. Put a reshuffle
    /// before and after a step that alone should differ.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// # let fetch = |page: u32| page;
    /// pipeline.create(0..100).reshuffle().map(fetch).parallelism(16).reshuffle_locally().parallelism(1).discard();
    /// let stages = pipeline.plan(&RunOptions::default().with_parallelism(1))?.describe().stages;
    /// assert_eq!(Vec::from_iter(stages.iter().map(|stage| stage.parallelism)), [1, 16, 1]);
    /// # Ok::<(), BoxError>(())
    /// ```
    pub fn parallelism(self, workers: usize) -> Self {
        self.pipeline.draft().steps[self.port.step].parallelism = Some(workers);
        self
    }
}
