//! History from one source, and then a stream from another.

use std::ops::{Bound, RangeBounds};

use serde::{Deserialize, Serialize};

use super::Timed;
use crate::connector::source::{
    Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::error::{Error, Result};
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// A replay that hands over to a stream. See [`Timed::then`].
pub struct Backfill<H, L> {
    history: H,
    live: L,
    boundary: Option<Timestamp>,
}

impl<S: Source> Timed<S> {
    /// Reads this [replay](Self::replay) to its end and then `live`, under one watermark, so that windows span the two. To leave
    /// no gap and no overlap, start `live` at the offsets where the history ends, or give a time to [`Backfill::at`].
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// let read = |times: [&str; 2]| FromIter::new(times.map(at)).event_time(|&time| time).replay(mins(5));
    /// let both = read(["09:00", "10:10"]).then(read(["09:00", "10:10"])).at(at("10:00"));
    ///
    /// let pipeline = Pipeline::new();
    /// let times = pipeline.read(both).collect();
    /// pipeline.run(&RunOptions::default())?;
    /// assert_eq!(times.take(), [at("09:00"), at("10:10")]);
    /// # Ok::<(), BoxError>(())
    /// ```
    pub fn then<L: Source<Item = S::Item>>(self, live: Timed<L>) -> Backfill<Self, Timed<L>> {
        Backfill {
            history: self,
            live,
            boundary: None,
        }
    }
}

impl<H, L> Backfill<H, L> {
    /// Takes the elements before this event time from the history, and all others from the stream, so the two may overlap.
    #[must_use]
    pub fn at(self, boundary: Timestamp) -> Self {
        Self {
            boundary: Some(boundary),
            ..self
        }
    }
}

/// A split of a [`Backfill`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackfillSplit<H, L> {
    /// The history, with the stream's splits as they were when the job began. A history that cannot be found is an error only
    /// if it is still needed.
    History(Result<H, String>, Vec<L>),
    Live(L),
}

impl<H: Source, L: Source<Item = H::Item>> Source for Backfill<H, L> {
    type Item = H::Item;
    type Split = BackfillSplit<H::Split, L::Split>;

    fn info(&self) -> SourceInfo {
        let (history, live) = (self.history.info(), self.live.info());
        let is_weaker = live.rereading == Rereading::Always;
        SourceInfo {
            grows: true,
            is_local: history.is_local || live.is_local,
            rereading: if is_weaker {
                history.rereading
            } else {
                live.rereading
            },
            ..live
        }
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>> {
        let (history, live) = (self.history.info(), self.live.info());
        let refuse = |cause, help| Err(Error::refused("invalid", cause).help(help));
        if !history.finite {
            return refuse("its history never ends", "read the history from files");
        } else if history.is_partitioned {
            return refuse(
                "its history has partitions, which have no one order",
                "read the history from files",
            );
        } else if [history.watermark, live.watermark].contains(&Watermark::None) {
            return refuse(
                "a part has no watermark",
                "call `replay` on the history, and `watermark_lag` on the stream",
            );
        } else if history.clock != live.clock {
            return refuse(
                "only one part has a recorded clock",
                "call `clock` on both, or on neither",
            );
        }
        let history = self
            .history
            .splits(SplitRequest {
                ordered: true,
                ..request
            })
            .map_err(|error| error.to_string());
        let history =
            history.and_then(|mut splits| splits.pop().ok_or("its history has no split".into()));
        Ok(vec![BackfillSplit::History(
            history,
            self.live.splits(request)?,
        )])
    }

    fn open(&self, split: Self::Split) -> Result<Box<dyn Reader<H::Item, Self::Split>>> {
        Ok(match split {
            BackfillSplit::History(split, live) => Box::new(Clipped {
                reader: self.history.open(split.map_err(Error::failed)?)?,
                wrap: move |rest| BackfillSplit::History(Ok(rest), live.clone()),
                times: (
                    Bound::Unbounded,
                    self.boundary.map_or(Bound::Unbounded, Bound::Excluded),
                ),
            }),
            BackfillSplit::Live(split) => Box::new(Clipped {
                reader: self.live.open(split)?,
                wrap: BackfillSplit::Live,
                times: (
                    self.boundary.map_or(Bound::Unbounded, Bound::Included),
                    Bound::Unbounded,
                ),
            }),
        })
    }

    /// Once the history has been read, its files may go.
    fn resume(&self, splits: &mut Vec<Position<Self::Split>>, request: SplitRequest) -> Result<()> {
        if let [
            Position {
                rest: BackfillSplit::History(Ok(rest), _),
                is_done: false,
            },
        ] = &mut splits[..]
        {
            let mut own = vec![Position {
                rest: rest.clone(),
                is_done: false,
            }];
            self.history.resume(
                &mut own,
                SplitRequest {
                    ordered: true,
                    ..request
                },
            )?;
            own.pop()
                .into_iter()
                .for_each(|position| *rest = position.rest);
            return Ok(());
        }
        let mut live = live_of(splits);
        self.live.resume(&mut live, request)?;
        splits.truncate(1);
        splits.extend(live.into_iter().map(|Position { rest, is_done }| Position {
            rest: BackfillSplit::Live(rest),
            is_done,
        }));
        Ok(())
    }

    fn discover(&self, known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        let found = match known {
            [
                Position {
                    rest: BackfillSplit::History(_, live),
                    is_done: true,
                },
            ] => live.clone(),
            [_] => Vec::new(),
            _ => self.live.discover(&live_of(known))?,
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
        let (mut history, mut live) = (Vec::new(), Vec::new());
        splits.iter().cloned().for_each(|split| match split {
            BackfillSplit::History(rest, _) => history.extend(rest),
            BackfillSplit::Live(rest) => live.push(rest),
        });
        self.history.acknowledge(&history)?;
        self.live.acknowledge(&live)
    }

    fn close(&self) {
        self.history.close();
        self.live.close();
    }
}

fn live_of<H, L: Clone>(splits: &[Position<BackfillSplit<H, L>>]) -> Vec<Position<L>> {
    let live = |Position { rest, is_done }: &Position<BackfillSplit<H, L>>| match rest {
        BackfillSplit::Live(rest) => Some(Position {
            rest: rest.clone(),
            is_done: *is_done,
        }),
        BackfillSplit::History(..) => None,
    };
    splits.iter().filter_map(live).collect()
}

/// Gives a reader's elements within some event times, and no watermark beyond those.
struct Clipped<T, S, F> {
    reader: Box<dyn Reader<T, S>>,
    wrap: F,
    times: (Bound<Timestamp>, Bound<Timestamp>),
}

impl<T, S, W, F: Fn(S) -> W + Send> Reader<T, W> for Clipped<T, S, F> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let (first, known) = (
            chunk.batch.values.len(),
            chunk.batch.columns.control_messages.len(),
        );
        let read = self.reader.read(chunk)?;
        let Batch { values, columns } = &mut *chunk.batch;
        let kept = Vec::from_iter(
            (first..values.len()).filter(|&row| self.times.contains(&columns.times[row])),
        );
        for (at, mark) in &mut columns.control_messages[known..] {
            *at = first + kept.partition_point(|row| row < at);
            if let (ControlMessage::Watermark(time), Bound::Excluded(end)) = (mark, self.times.1) {
                *time = end.min(*time);
            }
        }
        for (to, &from) in (first..).zip(&kept) {
            values.swap(to, from);
            columns.times.swap(to, from);
        }
        values.truncate(first + kept.len());
        columns.times.truncate(first + kept.len());
        Ok(read)
    }

    fn rest(&self) -> W {
        (self.wrap)(self.reader.rest())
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
