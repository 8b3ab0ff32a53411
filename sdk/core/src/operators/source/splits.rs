//! A source's splits before they are read: divided among instances, or taken from a checkpoint.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SourceOperator;
use crate::checkpoint::Encoded;
use crate::connector::source::estimator::Estimator;
use crate::connector::source::{Position, Source, SplitRequest};
use crate::error::{Error, Result};
use crate::graph::AnySource;
use crate::graph::{OperatorFactory, StepBody};
use crate::operators::reshuffle;
use crate::time::Timestamp;

/// One split, as an item of a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Split<S> {
    /// Its place among the source's splits.
    pub(super) number: usize,
    pub(super) rest: S,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) summary: Option<String>,
    pub(super) status: Status,
    pub(super) watermark: Timestamp,
    pub(super) clock: Timestamp,
    #[serde(default)]
    pub(super) estimator: Estimator,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Open,
    Done,
    /// A drain ended it, wherever it was.
    Drained,
}

impl<S> Split<S> {
    pub(super) fn position(&self) -> Position<S>
    where
        S: Clone,
    {
        Position {
            rest: self.rest.clone(),
            is_done: self.status == Status::Done,
        }
    }

    pub(super) fn new(number: usize, rest: S) -> Self {
        Self {
            number,
            rest,
            summary: None,
            status: Status::Open,
            watermark: Timestamp::MIN,
            clock: Timestamp::MIN,
            estimator: Estimator::default(),
        }
    }
}

fn in_order(source: &impl Source, request: SplitRequest) -> SplitRequest {
    let info = source.info();
    SplitRequest {
        ordered: (request.ordered && info.bounded) || info.sequential,
        ..request
    }
}

impl<S: Source> AnySource for S {
    fn divide(self: Arc<Self>, request: SplitRequest) -> Result<(usize, OperatorFactory)> {
        let request = in_order(&*self, request);
        let splits = self.splits(request)?.into_iter().enumerate();
        let splits = Vec::from_iter(splits.map(|(number, split)| Split::new(number, split)));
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

    fn begin(&self, request: SplitRequest) -> Result<Vec<Encoded>> {
        let splits = self
            .splits(in_order(self, request))?
            .into_iter()
            .enumerate();
        splits
            .map(|(number, split)| Encoded::checked(&Split::new(number, split)))
            .collect()
    }

    fn update(&self, items: &[Encoded], request: SplitRequest) -> Result<Vec<Encoded>> {
        let mut splits = Encoded::decode_all::<Split<S::Split>>(items)?;
        splits.sort_by_key(|split| split.number);
        let mut positions = splits.iter().map(Split::position).collect();
        self.resume(&mut positions, in_order(self, request))?;
        if positions.len() > splits.len() && splits.iter().all(|split| split.status != Status::Open)
        {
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
                    if is_done && split.status == Status::Open {
                        split.status = Status::Done;
                    }
                }
                None => splits.push(Split::new(number, rest)),
            }
        }
        if self.info().grows {
            // The first instance takes the splits that appear, so it must have one that holds its watermark back.
            splits.sort_by_key(|split| split.status != Status::Open);
            for (number, split) in splits.iter_mut().enumerate() {
                split.number = number;
            }
        }
        splits.iter().map(Encoded::new).collect()
    }

    fn reshuffle(&self) -> StepBody {
        reshuffle::body::<S::Item>(None)
    }

    fn job_ended(&self) {
        self.close();
    }
}
