//! One call of one operator, and the delivery of what it emits.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::Barrier;
use panewise_sdk::operator::{Context, Flow};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::samples::Sampling;
use super::{Destination, Message, Output, Stage};

impl Stage {
    /// Calls one operator, or flushes it for a barrier, and passes on what it emits. Returns its answer, and
    /// whether it emitted anything.
    pub(super) fn call(
        &mut self,
        position: usize,
        flush: Option<Barrier>,
        now: Timestamp,
        waker: &Waker,
        draining: bool,
    ) -> Result<(Flow, bool)> {
        self.probe.doing.store(position, Relaxed);
        let (upstream, downstream) = self.nodes.split_at_mut(position + 1);
        let node = &mut upstream[position];
        let mut notices = Vec::new();
        let sampling = self.sampling.as_ref().is_some_and(Sampling::is_wanted);
        let mut cx = Context {
            now,
            waker,
            draining,
            sampling,
            notices: &mut notices,
            emitted: &mut self.emitted,
        };
        let input = if node.flow == Flow::Ready {
            node.queue.pop_front()
        } else {
            None
        };
        // What a shuffle receives was counted by its routers.
        node.counters.received.add(
            input
                .as_ref()
                .filter(|_| position > 0)
                .map_or(0, |(_, batch)| batch.len()),
        );

        let called = Error::catch(|| {
            let flow = match (input, flush) {
                (Some((input, batch)), _) => {
                    self.sampling.iter_mut().try_for_each(|sampling| {
                        sampling.reached(position, &node.label.name, &batch)
                    })?;
                    self.probe.see_input(position, &batch);
                    node.operator.push(input, batch, &mut cx)?
                }
                (None, Some(barrier)) => node.operator.flush(barrier, &mut cx)?,
                (None, None) => node.operator.resume(&mut cx)?,
            };
            node.flow = if flush.is_some() { node.flow } else { flow };
            if let Some(sampling) = self.sampling.as_mut().filter(|_| position == 0) {
                sampling.root_emitted(cx.emitted)?;
            }
            let emitted = !cx.emitted.is_empty();
            for (output, mut batch) in cx.emitted.drain(..) {
                if let Destination::Links {
                    round_trip: Some(batch_codec),
                    ..
                } = &node.destination
                    && !batch.is_empty()
                {
                    let mut bytes = Vec::new();
                    (batch_codec.encode)(&batch, &mut bytes)?;
                    batch = (batch_codec.decode)(&mut &bytes[..])?;
                }
                match &node.destination {
                    Destination::Links {
                        first,
                        whole_firings: true,
                        ..
                    } => {
                        self.held[first + output].push(batch);
                        self.holding = true;
                    }
                    Destination::Links { first, .. } => self
                        .outbox
                        .push_back((first + output, Message::Batches(vec![batch]))),
                    Destination::Nodes(outputs) => {
                        node.counters
                            .emitted
                            .add(if output == 0 { batch.len() } else { 0 });
                        if position == 0 && output == 0 {
                            self.probe.see_output(&batch);
                            self.watermark = last_watermark(&batch).unwrap_or(self.watermark);
                            self.script_step = last_step(&batch).unwrap_or(self.script_step);
                        }
                        let Output { readers, cloner } = &outputs[output];
                        let mut deliver = |&(reader, input): &(usize, usize), batch| {
                            downstream[reader - position - 1]
                                .queue
                                .push_back((input, batch));
                        };
                        // A collection has several readers only if its handle was cloned, which set the cloner.
                        if let Some(clone) = cloner {
                            readers
                                .iter()
                                .skip(1)
                                .for_each(|reader| deliver(reader, clone(&batch)));
                        }
                        if let Some(reader) = readers.first() {
                            deliver(reader, batch);
                        }
                    }
                }
            }
            Ok((flow, emitted))
        });
        self.notices.extend(
            notices
                .into_iter()
                .map(|notice| format!("step {}: {notice}", node.label)),
        );
        called.map_err(|error| error.in_step(&node.label))
    }
}

/// The script step that a batch ends with, if it is the batch of one step.
pub(super) fn last_step(batch: &AnyBatch) -> Option<u64> {
    batch
        .columns
        .control_messages
        .iter()
        .rev()
        .take(3)
        .find_map(|(_, mark)| {
            if let ControlMessage::Step(step) = mark {
                Some(*step)
            } else {
                None
            }
        })
}

fn last_watermark(batch: &AnyBatch) -> Option<Timestamp> {
    batch
        .columns
        .control_messages
        .iter()
        .rev()
        .find_map(|(_, mark)| match mark {
            ControlMessage::Watermark(time) => Some(*time),
            _ => None,
        })
}
