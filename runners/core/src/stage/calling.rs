//! One call of one operator, and the delivery of what it emits.
//!
//! An operator answers each call with a `Flow`: `Ready` if it has processed all its input, `More`
//! if it must be resumed to emit more, and `Pending` if it waits for its waker or its deadline.
//!
//! A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *router*
//! is the operator that sends a stage's elements into a shuffle. A *link* is a router's connection
//! to one downstream instance. A *firing* is what a window emits at once: the retractions that
//! cancel its earlier panes, and its new pane. The `PaneSampler` keeps a few panes, with which a
//! restore detects changed closures. A *script step* is one action of a test script, such as an
//! element or a watermark advance.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::Barrier;
use panewise_sdk::operator::{Context, Flow};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::samples::PaneSampler;
use super::{Destination, Message, OperatorInput, Output, Stage};

impl Stage {
    /// Calls the operator at `position`, or flushes it for a barrier, and delivers what it emits.
    /// If `draining` is set, a source ends as if its input had ended. Returns the operator's
    /// answer, and whether it emitted anything.
    pub(super) fn call(
        &mut self,
        position: usize,
        flush: Option<Barrier>,
        now: Timestamp,
        waker: &Waker,
        draining: bool,
    ) -> Result<(Flow, bool)> {
        // The probe shows the job's monitoring what the stage is doing.
        self.probe.activity.store(position, Relaxed);
        let (upstream, downstream) = self.operators.split_at_mut(position + 1);
        let running = &mut upstream[position];
        let mut notices = Vec::new();
        let sampling = self.sampling.as_ref().is_some_and(PaneSampler::is_wanted);
        let mut cx = Context {
            now,
            waker,
            draining,
            sampling,
            notices: &mut notices,
            emitted: &mut self.emitted,
        };
        let input = if running.flow == Flow::Ready {
            running.queue.pop_front()
        } else {
            None
        };
        // The input of a stage's first operator has already been counted by the routers that sent
        // it.
        if position > 0
            && let Some((_, batch)) = &input
        {
            running.counters.received.add(batch.len());
        }

        let called = Error::catch(|| {
            let flow = match (input, flush) {
                (Some((input, batch)), _) => {
                    if let Some(sampling) = &mut self.sampling {
                        sampling.add_to_digest(position, &running.label.name, &batch)?;
                    }
                    self.probe.observe_input(position, &batch);
                    running.operator.push(input, batch, &mut cx)?
                }
                (None, Some(barrier)) => running.operator.flush(barrier, &mut cx)?,
                (None, None) => running.operator.resume(&mut cx)?,
            };
            if flush.is_none() {
                running.flow = flow;
            }
            if position == 0
                && let Some(sampling) = &mut self.sampling
            {
                sampling.root_emitted(cx.emitted)?;
            }
            let emitted = !cx.emitted.is_empty();
            for (output, mut batch) in cx.emitted.drain(..) {
                // With the runner's extra checks on, a router encodes and decodes each batch, so
                // that tests notice any data that serialization loses.
                if let Destination::Links {
                    round_trip: Some(batch_codec),
                    ..
                } = &running.destination
                    && !batch.is_empty()
                {
                    let mut bytes = Vec::new();
                    (batch_codec.encode)(&batch, &mut bytes)?;
                    batch = (batch_codec.decode)(&mut &bytes[..])?;
                }
                match &running.destination {
                    Destination::Links {
                        first,
                        whole_firings: true,
                        ..
                    } => {
                        // The batch is held until the rest of its firing can be sent with it. A
                        // router's outputs are consecutive links, starting at `first`.
                        self.delayed_batches[first + output].push(batch);
                        self.is_delaying = true;
                    }
                    Destination::Links { first, .. } => self
                        .outbox
                        .push_back((first + output, Message::Batches(vec![batch]))),
                    Destination::Operators(outputs) => {
                        if output == 0 {
                            running.counters.emitted.add(batch.len());
                        }
                        if position == 0 && output == 0 {
                            self.probe.observe_output(&batch);
                            self.watermark = last_watermark(&batch).unwrap_or(self.watermark);
                            self.script_step = last_script_step(&batch).unwrap_or(self.script_step);
                        }
                        let Output { readers, cloner } = &outputs[output];
                        let mut deliver = |reader: &OperatorInput, batch| {
                            downstream[reader.position - position - 1]
                                .queue
                                .push_back((reader.input, batch));
                        };
                        // An output has several readers only if the user cloned its `PCollection`,
                        // and cloning sets `cloner`, the function that copies a batch.
                        if let Some(clone) = cloner {
                            for reader in readers.iter().skip(1) {
                                deliver(reader, clone(&batch));
                            }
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
                .map(|notice| format!("step {}: {notice}", running.label)),
        );
        called.map_err(|error| error.in_step(&running.label))
    }
}

/// Returns the number of the script step whose marker is at the end of a batch, if there is one.
/// Only the batch's last three control messages (markers between elements, such as watermarks) are
/// searched.
pub(super) fn last_script_step(batch: &AnyBatch) -> Option<u64> {
    batch
        .columns
        .control_messages
        .iter()
        .rev()
        .take(3)
        .find_map(|(_, message)| {
            if let ControlMessage::Step(step) = message {
                Some(*step)
            } else {
                None
            }
        })
}

/// Returns the last watermark among a batch's control messages.
fn last_watermark(batch: &AnyBatch) -> Option<Timestamp> {
    batch
        .columns
        .control_messages
        .iter()
        .rev()
        .find_map(|(_, message)| match message {
            ControlMessage::Watermark(time) => Some(*time),
            _ => None,
        })
}
