//! Prepares a source's splits for reading: divides a new input among instances, or updates the
//! splits from a checkpoint.
//!
//! A *split* is a part of the input that one reader reads, such as a Kafka partition or a range of
//! a file. An *instance* is one parallel copy of the source's operator. A *list-state item* is a
//! value that a checkpoint stores for a step and not for a key, as in Flink's union list state. A
//! `SplitRequest` holds the parameters for dividing the input, such as the parallelism.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SourceOperator;
use crate::checkpoint::Encoded;
use crate::connector::source::estimator::WatermarkEstimator;
use crate::connector::source::{Position, Source, SplitRequest};
use crate::error::{Error, Result};
use crate::graph::AnySource;
use crate::graph::{OperatorFactory, StepBody};
use crate::operators::reshuffle;
use crate::time::Timestamp;

/// One split and its progress. Checkpoints store each split as a list-state item.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Split<S> {
    /// The split's position among all the source's splits.
    pub(super) number: usize,
    /// The unread rest of the split.
    pub(super) rest: S,
    /// The source's short description of `rest`, for the `panewise inspect` command, which prints a
    /// checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) summary: Option<String>,
    pub(super) status: SplitStatus,
    pub(super) watermark: Timestamp,
    /// The split's processing time, if the source supplies that time in place of the wall clock.
    pub(super) clock: Timestamp,
    /// The state from which the split's watermark is estimated.
    #[serde(default)]
    pub(super) estimator: WatermarkEstimator,
}

/// Whether a split has ended, and how.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SplitStatus {
    /// The split has not ended.
    Open,
    /// The split has been read to its end.
    Done,
    /// The split was not read to its end, because the job was drained: told to stop reading and to
    /// finish for good.
    Drained,
}

impl<S> Split<S> {
    /// Returns the split's position in the form that a [`Source`] takes.
    pub(super) fn position(&self) -> Position<S>
    where
        S: Clone,
    {
        Position {
            rest: self.rest.clone(),
            is_done: self.status == SplitStatus::Done,
        }
    }

    /// Creates a split that has not been read.
    pub(super) fn new(number: usize, rest: S) -> Self {
        Self {
            number,
            rest,
            summary: None,
            status: SplitStatus::Open,
            watermark: Timestamp::MIN,
            clock: Timestamp::MIN,
            estimator: WatermarkEstimator::default(),
        }
    }
}

/// Returns `request` with `ordered` set only if this source's splits are read one after another.
/// They are if the source is bounded and a later step needs its order, or if the source itself
/// requires it (`sequential`).
fn with_ordering(source: &impl Source, request: SplitRequest) -> SplitRequest {
    let info = source.info();
    SplitRequest {
        ordered: (request.ordered && info.bounded) || info.sequential,
        ..request
    }
}

impl<S: Source> AnySource for S {
    /// Returns the number of instances, and the factory of their operators.
    fn divide(self: Arc<Self>, request: SplitRequest) -> Result<(usize, OperatorFactory)> {
        let request = with_ordering(&*self, request);
        let splits = self.splits(request)?.into_iter().enumerate();
        let splits: Vec<_> = splits
            .map(|(number, split)| Split::new(number, split))
            .collect();
        let instances = if request.ordered {
            1
        } else {
            splits.len().clamp(1, request.parallelism)
        };
        Ok((
            instances,
            Arc::new(move |setup| {
                Ok(Box::new(SourceOperator::new(
                    Arc::clone(&self),
                    &splits,
                    setup,
                )))
            }),
        ))
    }

    /// Returns the initial splits as list-state items. `Encoded::checked` verifies that each item
    /// can be decoded again.
    fn begin(&self, request: SplitRequest) -> Result<Vec<Encoded>> {
        let splits = self
            .splits(with_ordering(self, request))?
            .into_iter()
            .enumerate();
        splits
            .map(|(number, split)| Encoded::checked(&Split::new(number, split)))
            .collect()
    }

    /// Updates a checkpoint's splits to match the input as it is now.
    fn update(&self, items: &[Encoded], request: SplitRequest) -> Result<Vec<Encoded>> {
        let mut splits = Encoded::decode_all::<Split<S::Split>>(items)?;
        splits.sort_by_cached_key(|split| split.number);
        let mut positions = splits.iter().map(Split::position).collect();
        // The source updates the positions to match its current input, and may append new splits.
        self.resume(&mut positions, with_ordering(self, request))?;
        if positions.len() > splits.len()
            && splits.iter().all(|split| split.status != SplitStatus::Open)
        {
            // This is a validation error, with its code and its cause.
            return Err(Error::refused(
                "input_changed",
                "its input has grown since it was read to its end",
            )
            .help("start again with a new --checkpoint-dir"));
        }
        for (number, Position { rest, is_done }) in positions.into_iter().enumerate() {
            match splits.get_mut(number) {
                Some(split) => {
                    split.rest = rest;
                    if is_done && split.status == SplitStatus::Open {
                        split.status = SplitStatus::Done;
                    }
                }
                None => splits.push(Split::new(number, rest)),
            }
        }
        // A source that `grows` gains splits while it is being read.
        if self.info().grows {
            // The first instance takes the splits that appear later, so it needs an open split that
            // keeps its watermark from advancing to the end of time. Split 0 goes to that instance,
            // so the open splits are numbered first.
            splits.sort_by_cached_key(|split| split.status != SplitStatus::Open);
            for (number, split) in splits.iter_mut().enumerate() {
                split.number = number;
            }
        }
        splits.iter().map(Encoded::new).collect()
    }

    fn reshuffle(&self) -> StepBody {
        // A source's elements need not be serializable, so this reshuffle has no codec for its
        // batches, and works only within one process.
        reshuffle::body::<S::Item>(None)
    }

    fn job_ended(&self) {
        self.close();
    }
}
