//! The routers that spread batches over the instances of the next stage, regardless of keys. A
//! *batch* is a group of elements that moves as a unit, and a *stage* is a chain of operators
//! between two shuffles.
//!
//! A *router* is the operator on the sending side of a shuffle. It has one output for each
//! receiving instance. A step's *body* holds the factories of its operators.

use std::marker::PhantomData;
use std::sync::Arc;

use super::each_batch::EachBatch;
use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{BatchCodec, OperatorFactory, OperatorSetup, StepBody};
use crate::model::batch::{AnyBatch, Batch, ControlMessage};

/// A router that cuts each batch into one contiguous part for each receiver.
struct RoundRobinRouter<T> {
    receivers: usize,
    /// The receiver of the next batch's first part. It rotates, so that small batches are spread
    /// too.
    next: usize,
    /// Whether everything goes to one receiver, so that the elements stay in order. A pane, for
    /// example, must not overtake an earlier pane of the same window.
    keeps_order: bool,
    elements: PhantomData<fn(T)>,
}

impl<T: Element> Operator for RoundRobinRouter<T> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let Batch {
            values,
            mut columns,
        } = batch.typed::<T>()?;
        // The `Settled` message marks the end of an upstream firing: a new pane, with the
        // retractions that cancel the panes it replaces. The message is dropped, because the firing
        // may be divided among the receivers.
        columns
            .control_messages
            .retain(|&(_, message)| message != ControlMessage::Settled);
        let count = values.len();
        let mut values = values.into_iter();
        let part_size = if self.keeps_order {
            count
        } else {
            count.div_ceil(self.receivers)
        };
        for turn in 0..self.receivers {
            let rows: Vec<_> = (turn * part_size..count)
                .take(part_size)
                .map(|row| row as u32)
                .collect();
            let part = Batch {
                values: values.by_ref().take(part_size).collect(),
                // `select` keeps the metadata of these rows, and every control message.
                columns: columns.select(&rows),
            };
            cx.emit((self.next + turn) % self.receivers, part);
        }
        if !self.keeps_order {
            self.next = (self.next + count.min(self.receivers)) % self.receivers;
        }
        Ok(Flow::Ready)
    }
}

/// Returns a router that spreads batches evenly, or that sends everything to one receiver if
/// `keeps_order` is set.
pub(crate) fn round_robin<T: Element>(
    setup: &OperatorSetup<'_>,
    keeps_order: bool,
) -> Box<dyn Operator> {
    // For a router, `count` is the number of instances that it sends to.
    let receivers = setup.instance.count;
    Box::new(RoundRobinRouter::<T> {
        receivers,
        next: setup.instance.index % receivers,
        keeps_order,
        elements: PhantomData,
    })
}

/// Returns the body of a step that shuffles with `router`, and passes the batches on unchanged.
pub(crate) fn routed_by(router: OperatorFactory, batch_codec: Option<BatchCodec>) -> StepBody {
    StepBody::Shuffled {
        router,
        // The receiving operator applies `Ok`, which is the identity, to each batch.
        operator: Arc::new(|_| Ok(Box::new(EachBatch::new(Ok)))),
        batch_codec,
    }
}

/// Returns the body of a round-robin reshuffle, which sends everything to one receiver if the order
/// of the elements matters: if a window can have several panes, or a later step depends on the
/// order of arrival.
pub(crate) fn body<T: Element>(batch_codec: Option<BatchCodec>) -> StepBody {
    routed_by(
        Arc::new(|setup| {
            Ok(round_robin::<T>(
                setup,
                setup.input.has_several_panes() || setup.needs.order,
            ))
        }),
        batch_codec,
    )
}
