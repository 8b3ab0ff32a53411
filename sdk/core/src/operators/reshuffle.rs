//! The routers that spread batches over the instances of the next stage, whatever their keys.

use std::marker::PhantomData;
use std::sync::Arc;

use super::each_batch::EachBatch;
use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{BatchCodec, OperatorFactory, OperatorSetup, StepBody};
use crate::model::batch::{AnyBatch, Batch, ControlMessage};

/// Cuts each batch into a run for each receiver.
struct RoundRobinRouter<T> {
    receivers: usize,
    /// The receiver of the next run, so that small batches go round.
    next: usize,
    /// Whether everything goes to one receiver, so that no pane overtakes another of its window.
    keeps_order: bool,
    elements: PhantomData<fn(T)>,
}

impl<T: Element> Operator for RoundRobinRouter<T> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let Batch {
            values,
            mut columns,
        } = batch.typed::<T>()?;
        columns
            .control_messages
            .retain(|&(_, mark)| mark != ControlMessage::Settled);
        let (count, mut values) = (values.len(), values.into_iter());
        let share = if self.keeps_order {
            count
        } else {
            count.div_ceil(self.receivers)
        };
        for turn in 0..self.receivers {
            let rows = Vec::from_iter((turn * share..count).take(share).map(|row| row as u32));
            let run = Batch {
                values: values.by_ref().take(share).collect(),
                columns: columns.select(&rows),
            };
            cx.emit((self.next + turn) % self.receivers, run);
        }
        if !self.keeps_order {
            self.next = (self.next + count.min(self.receivers)) % self.receivers;
        }
        Ok(Flow::Ready)
    }
}

/// A router that deals batches out, or that `keeps_order` by sending all to one receiver.
pub(crate) fn round_robin<T: Element>(
    setup: &OperatorSetup<'_>,
    keeps_order: bool,
) -> Box<dyn Operator> {
    let receivers = setup.instance.count;
    Box::new(RoundRobinRouter::<T> {
        receivers,
        next: setup.instance.index % receivers,
        keeps_order,
        elements: PhantomData,
    })
}

pub(crate) fn routed_by(router: OperatorFactory, batch_codec: Option<BatchCodec>) -> StepBody {
    StepBody::Shuffled {
        router,
        operator: Arc::new(|_| Ok(Box::new(EachBatch::new(Ok)))),
        batch_codec,
    }
}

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
