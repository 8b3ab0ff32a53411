//! A source that reads a *history* (an input that ends, such as files) from one source, and then
//! switches to a *live* stream from another source, like Flink's `HybridSource`.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer of elements for one call to `read`. A `Position` pairs a split's `rest` with whether
//! the split has ended. A *replay* reads a bounded source in order, with a watermark, as if it were
//! a stream.

use serde::{Deserialize, Serialize};

use super::Timed;
use crate::connector::source::{
    Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::error::{Error, Result};
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// A source that replays a history and then continues with a live stream. See [`Timed::then`].
pub struct Backfill<H, L> {
    history: H,
    live: L,
    /// The event time that separates the history from the live stream, if the two overlap.
    boundary: Option<Timestamp>,
}

impl<S: Source> Timed<S> {
    /// Reads this [replay](Self::replay) to its end as the history, and then reads the `live`
    /// stream. The history and the live stream share one watermark, so a window can contain
    /// elements of both.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// let replay = |times: [&str; 2]| {
    ///     FromIter::new(times.map(at)).event_time(|&time| time).replay(mins(5))
    /// };
    /// let both = replay(["09:00", "10:10"]).then(replay(["09:00", "10:10"])).at(at("10:00"));
    ///
    /// let pipeline = Pipeline::new();
    /// let times = pipeline.read(both).collect();
    /// pipeline.run(&RunOptions::default())?;
    /// assert_eq!(times.take(), [at("09:00"), at("10:10")]);
    /// # Ok::<(), BoxError>(())
    /// ```
    ///
    /// To avoid a gap or an overlap, either start `live` at the offsets where the history ends, or
    /// set a boundary with [`Backfill::at`].
    pub fn then<L: Source<Item = S::Item>>(self, live: Timed<L>) -> Backfill<Self, Timed<L>> {
        Backfill {
            history: self,
            live,
            boundary: None,
        }
    }
}

impl<H, L> Backfill<H, L> {
    /// Sets the event time at which to switch sources, so that the two sources may overlap.
    /// Elements before `boundary` are taken only from the history, and all other elements only from
    /// the live stream.
    #[must_use]
    pub fn at(self, boundary: Timestamp) -> Self {
        Self {
            boundary: Some(boundary),
            ..self
        }
    }
}

/// A split of a [`Backfill`]. The first split is always the history. The live stream's splits are
/// added when the history has been read.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackfillSplit<H, L> {
    /// The history's split, and the live stream's splits as they were when the job began.
    ///
    /// If the history could not be found, the first field holds the error message. That error is
    /// reported only if the history still has to be read.
    History(Result<H, String>, Vec<L>),
    /// A split of the live stream.
    Live(L),
}

impl<H: Source, L: Source<Item = H::Item>> Source for Backfill<H, L> {
    type Item = H::Item;
    type Split = BackfillSplit<H::Split, L::Split>;

    fn info(&self) -> SourceInfo {
        let history = self.history.info();
        let live = self.live.info();
        // `rereading` says whether a source can go back to a checkpoint's position. The combined
        // source takes the live source's value, or the history's value if the live source can
        // always go back.
        let rereading = if live.rereading == Rereading::Always {
            history.rereading
        } else {
            live.rereading
        };
        SourceInfo {
            // The source gains splits while it is read, through `discover`.
            grows: true,
            // Only this process can read a local source, so it cannot run on a cluster.
            is_local: history.is_local || live.is_local,
            rereading,
            ..live
        }
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>> {
        validate(&self.history.info(), &self.live.info())?;
        // `ordered` asks for the history as a single split, which is read in order.
        let history = match self.history.splits(SplitRequest {
            ordered: true,
            ..request
        }) {
            Ok(mut splits) => splits
                .pop()
                .ok_or_else(|| "the history has no split".to_string()),
            Err(error) => Err(error.to_string()),
        };
        let live = self.live.splits(request)?;
        Ok(vec![BackfillSplit::History(history, live)])
    }

    fn open(&self, split: Self::Split) -> Result<Box<dyn Reader<H::Item, Self::Split>>> {
        Ok(match split {
            BackfillSplit::History(split, live) => Box::new(TimeRangeReader {
                reader: self.history.open(split.map_err(Error::failed)?)?,
                wrap_split: move |rest| BackfillSplit::History(Ok(rest), live.clone()),
                start: None,
                end: self.boundary,
            }),
            BackfillSplit::Live(split) => Box::new(TimeRangeReader {
                reader: self.live.open(split)?,
                wrap_split: BackfillSplit::Live,
                start: self.boundary,
                end: None,
            }),
        })
    }

    /// Resumes only the source that is currently being read, so the history's files may be deleted
    /// once they have been read.
    fn resume(&self, splits: &mut Vec<Position<Self::Split>>, request: SplitRequest) -> Result<()> {
        if let [position] = &mut splits[..]
            && !position.is_done
            && let BackfillSplit::History(Ok(rest), _) = &mut position.rest
        {
            let mut history = vec![Position {
                rest: rest.clone(),
                is_done: false,
            }];
            self.history.resume(
                &mut history,
                SplitRequest {
                    ordered: true,
                    ..request
                },
            )?;
            if let Some(resumed) = history.pop() {
                *rest = resumed.rest;
            }
            return Ok(());
        }
        let mut live = live_positions(splits);
        self.live.resume(&mut live, request)?;
        // Keep the history's split, and replace the live splits.
        splits.truncate(1);
        for Position { rest, is_done } in live {
            splits.push(Position {
                rest: BackfillSplit::Live(rest),
                is_done,
            });
        }
        Ok(())
    }

    /// Returns the splits to add to the `known` ones.
    fn discover(&self, known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        let found = match known {
            [only] => match &only.rest {
                // The history has just ended, so switch to the live stream.
                BackfillSplit::History(_, live) if only.is_done => live.clone(),
                _ => Vec::new(),
            },
            _ => self.live.discover(&live_positions(known))?,
        };
        Ok(found.into_iter().map(BackfillSplit::Live).collect())
    }

    fn summary(&self, split: &Self::Split) -> Option<String> {
        match split {
            BackfillSplit::History(rest, _) => self.history.summary(rest.as_ref().ok()?),
            BackfillSplit::Live(rest) => self.live.summary(rest),
        }
    }

    fn acknowledge(&self, splits: &[Self::Split]) -> Result<()> {
        let mut history = Vec::new();
        let mut live = Vec::new();
        for split in splits {
            match split {
                BackfillSplit::History(Ok(rest), _) => history.push(rest.clone()),
                BackfillSplit::History(Err(_), _) => {}
                BackfillSplit::Live(rest) => live.push(rest.clone()),
            }
        }
        self.history.acknowledge(&history)?;
        self.live.acknowledge(&live)
    }

    fn close(&self) {
        self.history.close();
        self.live.close();
    }
}

/// Checks that a history and a live stream can be combined.
fn validate(history: &SourceInfo, live: &SourceInfo) -> Result<()> {
    // `Error::refused` creates a validation error with the given code.
    let invalid = |cause, help| Err(Error::refused("invalid", cause).help(help));
    // `finite` means that the source ends. A replay is finite, but does not count as bounded,
    // because it is processed as a stream.
    if !history.finite {
        return invalid("the history never ends", "read the history from files");
    }
    if history.is_partitioned {
        return invalid(
            "the history has partitions, so it has no single order",
            "read the history from files",
        );
    }
    if history.watermark == Watermark::None || live.watermark == Watermark::None {
        return invalid(
            "the history or the live stream has no watermark",
            "call `replay` on the history, and `watermark_lag` on the stream",
        );
    }
    // `clock` says whether processing time is the wall clock, or is taken from the elements.
    if history.clock != live.clock {
        return invalid(
            "only one of the history and the live stream has a recorded clock",
            "call `clock` on both, or on neither",
        );
    }
    Ok(())
}

/// Returns the positions of the live stream's splits.
fn live_positions<H, L: Clone>(splits: &[Position<BackfillSplit<H, L>>]) -> Vec<Position<L>> {
    let live = |Position { rest, is_done }: &Position<BackfillSplit<H, L>>| match rest {
        BackfillSplit::Live(rest) => Some(Position {
            rest: rest.clone(),
            is_done: *is_done,
        }),
        BackfillSplit::History(..) => None,
    };
    splits.iter().filter_map(live).collect()
}

/// A reader that keeps only the elements in a range of event times, and does not let the watermark
/// pass the end of that range.
struct TimeRangeReader<T, S, F> {
    reader: Box<dyn Reader<T, S>>,
    /// The function that converts the inner reader's split to a [`BackfillSplit`].
    wrap_split: F,
    /// The inclusive start of the range, if there is one.
    start: Option<Timestamp>,
    /// The exclusive end of the range, if there is one.
    end: Option<Timestamp>,
}

impl<T, S, F> TimeRangeReader<T, S, F> {
    /// Returns whether an event time is in the range.
    fn is_in_range(&self, time: Timestamp) -> bool {
        self.start.is_none_or(|start| start <= time) && self.end.is_none_or(|end| time < end)
    }
}

impl<T, S, W, F: Fn(S) -> W + Send> Reader<T, W> for TimeRangeReader<T, S, F> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        // The batch may already have contents. Only what this call adds is filtered.
        let first_row = chunk.batch.values.len();
        let first_message = chunk.batch.columns.control_messages.len();
        let read = self.reader.read(chunk)?;
        let Batch { values, columns } = &mut *chunk.batch;
        let kept_rows: Vec<usize> = (first_row..values.len())
            .filter(|&row| self.is_in_range(columns.times[row]))
            .collect();
        for (position, message) in &mut columns.control_messages[first_message..] {
            // A message's position is the number of elements before it, so count only kept
            // elements.
            *position = first_row + kept_rows.partition_point(|row| row < position);
            if let ControlMessage::Watermark(watermark) = message
                && let Some(end) = self.end
            {
                *watermark = end.min(*watermark);
            }
        }
        for (to, &from) in (first_row..).zip(&kept_rows) {
            values.swap(to, from);
            columns.times.swap(to, from);
        }
        values.truncate(first_row + kept_rows.len());
        columns.times.truncate(first_row + kept_rows.len());
        Ok(read)
    }

    fn rest(&self) -> W {
        (self.wrap_split)(self.reader.rest())
    }

    fn can_pause(&self) -> bool {
        self.reader.can_pause()
    }

    fn lag(&self) -> Option<u64> {
        self.reader.lag()
    }

    fn drain(&mut self) -> bool {
        self.reader.drain()
    }
}
