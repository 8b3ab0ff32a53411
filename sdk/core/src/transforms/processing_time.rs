//! The `with_processing_time` transform, which replaces event times with processing time, so that
//! ordinary windows act as processing-time windows.
//!
//! Processing time is normally the wall clock. A test script (such as a `TestStream`) or a replay
//! (a bounded input that is read as a stream) can instead supply *recorded* processing time, which
//! is taken from the input itself and arrives as [`ControlMessage::Clock`] messages.
//!
//! A *control message* is a signal, such as a watermark, that travels between the elements of a
//! batch (bundle). Its `row` is the number of elements before it.

use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::{Encoded, RestoredState, Snapshot};
use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, PCollection, StateInfo, StepBody};
use crate::model::batch::{AnyBatch, ControlMessage};
use crate::time::Timestamp;

/// The interval at which the watermark advances while no elements arrive.
const WATERMARK_INTERVAL: Duration = Duration::from_millis(100);

/// The operator that sets event times and the watermark from processing time.
struct ProcessingTimeOperator {
    /// The current processing time. It never decreases, even if the wall clock is set back.
    time: Timestamp,
    /// Whether processing time is recorded by the source instead of read from the wall clock.
    is_recorded: bool,
    /// Whether the input is a stream that has not ended. Only then does the wall clock advance the
    /// watermark.
    is_streaming: bool,
}

impl ProcessingTimeOperator {
    /// Returns whether the watermark currently follows the wall clock.
    fn follows_wall_clock(&self) -> bool {
        self.is_streaming && !self.is_recorded
    }
}

impl Operator for ProcessingTimeOperator {
    fn push(&mut self, _: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if !self.is_recorded {
            self.time = self.time.max(cx.now);
        }
        // Decide this before the loop, because the batch may contain the end of the input.
        let starts_with_watermark = self.follows_wall_clock();
        let element_count = batch.len();
        let columns = &mut batch.columns;
        columns.times.clear();
        for (row, message) in std::mem::take(&mut columns.control_messages) {
            // The elements before this message get the time that was current before it.
            columns.times.resize(row, self.time);
            match message {
                ControlMessage::Clock(time) if self.is_recorded => {
                    self.time = self.time.max(time);
                    columns.control_messages.push((row, message));
                    columns
                        .control_messages
                        .push((row, ControlMessage::Watermark(self.time)));
                }
                // The maximum watermark signals the end of the input.
                ControlMessage::Watermark(Timestamp::MAX) => {
                    self.is_streaming = false;
                    columns.control_messages.push((row, message));
                }
                // These messages describe the old event times, which this step replaces: their
                // watermark, a pause in that watermark (`Idle`), and their maximum. So the messages
                // are dropped.
                ControlMessage::Watermark(_)
                | ControlMessage::Idle(_)
                | ControlMessage::GreatestTime(_) => {}
                _ => columns.control_messages.push((row, message)),
            }
        }
        columns.times.resize(element_count, self.time);
        if starts_with_watermark {
            columns
                .control_messages
                .insert(0, (0, ControlMessage::Watermark(self.time)));
        }
        cx.emit(0, batch);
        Ok(Flow::Ready)
    }

    /// Advances the watermark by processing an empty batch.
    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        self.push(0, AnyBatch::of_control_messages([]), cx)
    }

    /// Returns the time at which the runner calls `resume` even without input.
    fn deadline(&self) -> Option<Timestamp> {
        self.follows_wall_clock()
            .then(|| self.time + WATERMARK_INTERVAL)
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.keep(&self.time)
    }

    /// Restores the greatest of the saved times, since a restore may give this parallel instance
    /// the saved times of several instances.
    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        let saved_times = Encoded::decode_all(saved.items)?;
        self.time = saved_times.into_iter().fold(self.time, Timestamp::max);
        Ok(())
    }
}

impl<T: Element> PCollection<T> {
    /// Sets each element's event time to the processing time at which it reaches this step, and
    /// makes the watermark follow processing time.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new()
    ///     .element('a', at("09:00"))
    ///     .advance_clock(secs(7))
    ///     .element('a', at("09:00"));
    /// let counts = pipeline
    ///     .read(script)
    ///     .with_processing_time()
    ///     .window_into(Window::fixed(secs(5)))
    ///     .count_globally()
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(counts.take(), [1, 1]);
    /// ```
    ///
    /// Windows after this step are processing-time windows: they close even when no more input
    /// arrives, and they have no late elements. The result depends on timing, unless the source
    /// [records its processing time](crate::source::Timed::clock).
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements).
    #[track_caller]
    pub fn with_processing_time(self) -> Self {
        // A fused step runs on the same thread as the step before it, with no shuffle.
        let body = StepBody::Fused(Arc::new(|setup| {
            let is_streaming = !setup.input.bounded;
            Ok(Box::new(ProcessingTimeOperator {
                time: Timestamp::MIN,
                is_recorded: is_streaming && !setup.input.wall_clock,
                is_streaming,
            }))
        }));
        let output = self.then("with_processing_time", Kind::ProcessingTimeStamps, body);
        // Declare that the step has state. A restore checks that the kind of state is unchanged.
        output.pipeline.builder().steps[output.port.step].state = Some(StateInfo {
            kind: "clock",
            settings: Vec::new(),
            has_windows: false,
            shared_table: None,
        });
        output
    }
}
