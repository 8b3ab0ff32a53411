//! Makes processing time the event time, so that ordinary windows go by the clock.

use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::{Encoded, RestoredState, Snapshot};
use crate::element::Element;
use crate::error::Result;
use crate::graph::PCollection;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, StateInfo, StepBody};
use crate::model::batch::{AnyBatch, ControlMessage};
use crate::time::Timestamp;

/// How often the watermark moves while no element comes.
const TICK: Duration = Duration::from_millis(100);

struct Stamp {
    /// It never falls, even if the machine's clock is set back.
    time: Timestamp,
    is_recorded: bool,
    /// Whether it moves the watermark, which a bounded input and one that has ended do not.
    is_live: bool,
}

impl Operator for Stamp {
    fn push(&mut self, _: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if !self.is_recorded {
            self.time = self.time.max(cx.now);
        }
        let (len, columns, was_live) = (batch.len(), &mut batch.columns, self.is_live);
        columns.times.clear();
        for (at, mark) in std::mem::take(&mut columns.control_messages) {
            columns.times.resize(at, self.time);
            match mark {
                ControlMessage::Clock(time) if self.is_recorded => {
                    self.time = self.time.max(time);
                    columns
                        .control_messages
                        .extend([(at, mark), (at, ControlMessage::Watermark(self.time))]);
                }
                ControlMessage::Watermark(Timestamp::MAX) => {
                    self.is_live = false;
                    columns.control_messages.push((at, mark));
                }
                ControlMessage::Watermark(_)
                | ControlMessage::Idle(_)
                | ControlMessage::GreatestTime(_) => {}
                _ => columns.control_messages.push((at, mark)),
            }
        }
        columns.times.resize(len, self.time);
        if was_live && !self.is_recorded {
            columns
                .control_messages
                .insert(0, (0, ControlMessage::Watermark(self.time)));
        }
        cx.emit(0, batch);
        Ok(Flow::Ready)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.push(0, AnyBatch::of_control_messages([]), cx)
    }

    fn deadline(&self) -> Option<Timestamp> {
        (self.is_live && !self.is_recorded).then(|| self.time + TICK)
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.keep(&self.time)
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        self.time = Encoded::decode_all(saved.items)?
            .into_iter()
            .fold(self.time, Timestamp::max);
        Ok(())
    }
}

impl<T: Element> PCollection<T> {
    /// Gives each element the time at which it gets here as its event time, with a watermark that follows the clock. So the
    /// windows that follow are windows of processing time, close without further input, and have no late elements.
    ///
    /// The result depends on timing, unless the source records its clock. Retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new().element('a', at("09:00")).advance_clock(secs(7)).element('a', at("09:00"));
    /// let counts = pipeline.read(script).with_processing_time().window_into(Window::fixed(secs(5))).count_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(counts.take(), [1, 1]);
    /// ```
    #[track_caller]
    pub fn with_processing_time(self) -> Self {
        let body = StepBody::Fused(Arc::new(|setup| {
            let (bounded, wall_clock) = (setup.input.bounded, setup.input.wall_clock);
            Ok(Box::new(Stamp {
                time: Timestamp::MIN,
                is_recorded: !bounded && !wall_clock,
                is_live: !bounded,
            }))
        }));
        let stamped = self.then("with_processing_time", Kind::Stamp, body);
        stamped.pipeline.builder().steps[stamped.port.step].state = Some(StateInfo {
            kind: "clock",
            settings: Vec::new(),
            has_windows: false,
            shared_table: None,
        });
        stamped
    }
}
