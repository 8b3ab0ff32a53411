//! Transforms that give elements new event times.

use std::time::Duration;

use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::{Kind, PCollection};
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

impl<T: Element> PCollection<T> {
    /// Sets the event time of each element of a bounded collection.
    ///
    /// Elements stay in their current windows, so call this method before
    /// [`window_into`](Self::window_into).
    ///
    /// For a stream, set event times at the source with
    /// [`event_time`](crate::source::SourceExt::event_time), or use
    /// [`with_timestamps_within`](Self::with_timestamps_within).
    #[track_caller]
    pub fn with_timestamps(self, time: impl Fn(&T) -> Timestamp + Send + Sync + 'static) -> Self {
        // `bound: None` tells validation that event times may move back by any amount.
        let kind = Kind::Retime { bound: None };
        self.each_batch("with_timestamps", kind, move |mut batch| {
            let new_times = batch.values.iter().map(&time).collect();
            batch.columns.retime(new_times);
            Ok(batch)
        })
    }

    /// Sets the event time of each element. The new time may be at most `bound` earlier than the
    /// old time.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// // Each phone call is (began, ended). It is logged when it ends, and lasts at most an hour.
    /// let log = TestStream::new().element((at("12:00"), at("12:20")), at("12:20"));
    /// let calls = pipeline.read(log).with_timestamps_within(hours(1), |&(began, _)| began);
    /// let times = calls.map_with(|_, info| info.time).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(times.take(), [at("12:00")]);
    /// ```
    ///
    /// The watermark is held back by `bound`, so no element becomes late. The job fails if an
    /// element's new event time is more than `bound` before its old event time.
    #[track_caller]
    pub fn with_timestamps_within(
        self,
        bound: Duration,
        time: impl Fn(&T) -> Timestamp + Send + Sync + 'static,
    ) -> Self {
        let kind = Kind::Retime { bound: Some(bound) };
        self.each_batch("with_timestamps_within", kind, move |mut batch| {
            let new_times: Vec<Timestamp> = batch.values.iter().map(&time).collect();
            check_bound(&batch.columns.times, &new_times, bound)?;
            batch.columns.retime(new_times);
            // Hold back each watermark, except `MAX`, which signals the end of the input.
            for (_, message) in &mut batch.columns.control_messages {
                if let ControlMessage::Watermark(watermark) = message
                    && *watermark != Timestamp::MAX
                {
                    *watermark = *watermark - bound;
                }
            }
            Ok(batch)
        })
    }
}

/// Fails if any new event time is more than `bound` before the corresponding old event time.
fn check_bound(old_times: &[Timestamp], new_times: &[Timestamp], bound: Duration) -> Result<()> {
    for (&old, &new) in old_times.iter().zip(new_times) {
        // Panes of the global window have the time `Timestamp::END`, that window's last instant.
        // That time is unrelated to the watermark, so the bound does not apply to it.
        if new < old - bound && old != Timestamp::END {
            let bound = humantime::format_duration(bound);
            let cause = format!(
                "it moved an element back from {old} to {new}, beyond the bound of {bound}"
            );
            return Err(Error::failed(cause).help("state a larger bound"));
        }
    }
    Ok(())
}
