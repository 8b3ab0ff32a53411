//! Gives elements new event times.

use std::time::Duration;

use crate::element::Element;
use crate::error::Error;
use crate::graph::Kind;
use crate::graph::PCollection;
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

impl<T: Element> PCollection<T> {
    /// Sets the event time of each element of a bounded collection. Elements stay in the windows that they
    /// have, so call it before [`window_into`](Self::window_into).
    ///
    /// A stream takes its times at the source, from [`event_time`](crate::source::SourceExt::event_time), or
    /// from [`with_timestamps_within`](Self::with_timestamps_within).
    #[track_caller]
    pub fn with_timestamps(self, time: impl Fn(&T) -> Timestamp + Send + Sync + 'static) -> Self {
        self.each_batch(
            "with_timestamps",
            Kind::Retime { bound: None },
            move |mut batch| {
                batch
                    .columns
                    .retime(batch.values.iter().map(&time).collect());
                Ok(batch)
            },
        )
    }

    /// Sets the event time of each element, at most `bound` before the time that it has. The watermark is
    /// held back by as much, so no element becomes late. Moving one back further fails the job.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// // Calls are logged as they end, and last an hour at most.
    /// let calls = pipeline.read(TestStream::new().element((at("12:00"), at("12:20")), at("12:20")));
    /// let times = calls.with_timestamps_within(hours(1), |&(began, _)| began).map_with(|_, info| info.time).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(times.take(), [at("12:00")]);
    /// ```
    #[track_caller]
    pub fn with_timestamps_within(
        self,
        bound: Duration,
        time: impl Fn(&T) -> Timestamp + Send + Sync + 'static,
    ) -> Self {
        let kind = Kind::Retime { bound: Some(bound) };
        self.each_batch(
            "with_timestamps_within",
            kind,
            move |Batch {
                      values,
                      mut columns,
                  }| {
                let times: Vec<Timestamp> = values.iter().map(&time).collect();
                // The end of time, which a global window's panes have, says nothing about the watermark.
                let too_far = |&(&old, &new): &(&Timestamp, &Timestamp)| {
                    new < old - bound && old != Timestamp::END
                };
                if let Some((old, new)) = columns.times.iter().zip(&times).find(too_far) {
                    let bound = humantime::format_duration(bound);
                    let cause = format!(
                        "it moved an element back from {old} to {new}, beyond the bound of {bound}"
                    );
                    return Err(Error::failed(cause).help("state a larger bound"));
                }
                columns.retime(times);
                for (_, mark) in &mut columns.control_messages {
                    if let ControlMessage::Watermark(watermark) = mark
                        && *watermark != Timestamp::MAX
                    {
                        *watermark = *watermark - bound;
                    }
                }
                Ok(Batch { values, columns })
            },
        )
    }
}
