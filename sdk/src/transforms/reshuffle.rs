//! Spreads elements evenly over the workers.

use std::marker::PhantomData;
use std::sync::Arc;

use super::map::EachBatch;
use crate::batch::{AnyBatch, Batch, Mark};
use crate::collection::PCollection;
use crate::element::{Data, Element};
use crate::error::Result;
use crate::graph::{Body, Kind};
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

pub(crate) fn body<T: Element>() -> Body {
    Body::Shuffled {
        router: Arc::new(|setup| {
            let (receivers, keeps_order) =
                (setup.instance.count, setup.input.has_several_panes() || setup.needs.order);
            Ok(Box::new(Deal::<T> {
                receivers,
                next: setup.instance.index % receivers,
                keeps_order,
                elements: PhantomData,
            }))
        }),
        operator: Arc::new(|_| Ok(Box::new(EachBatch::new(Ok)))),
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
        self.then("reshuffle", Kind::Reshuffle, body::<T>())
    }
}
