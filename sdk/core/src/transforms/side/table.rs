//! The `map_batches_with_table` transform, which can implement a broadcast hash join. A small
//! collection, the *side input*, is loaded once into a *table*: any data structure that the user's
//! closure builds. A second closure then maps the other collection, the *main input*, with that
//! table, a whole batch (bundle) of elements at a time.
//!
//! A *control message* is a signal, such as a watermark, that travels between the elements of a
//! batch. A *retraction* is an element that cancels an equal, earlier element.

use std::collections::VecDeque;
use std::sync::Arc;

use super::BroadcastRouter;
use super::operator::MAIN_INPUT;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, OperatorFactory, PCollection, StepBody};
use crate::model::batch::{AnyBatch, Batch, ControlMessage};
use crate::operators::reshuffle;
use crate::time::Timestamp;

/// The return value of the `map` closure of
/// [`map_batches_with_table`](PCollection::map_batches_with_table): the results for the first
/// `count` elements of the slice that the closure was given.
pub struct Mapped<U> {
    /// The results, in order.
    pub values: Vec<U>,
    /// For each result, the index in the slice of the element that the result comes from.
    pub positions: Vec<u32>,
    /// How many elements at the start of the slice have been mapped. The remaining elements are
    /// passed to the closure again.
    pub count: usize,
}

/// The user's functions, which build a table of type `L` from the side elements of type `S`, and
/// map main elements from `T` to `U`.
#[allow(clippy::type_complexity)]
struct TableFunctions<S, L, T, U> {
    build: Box<dyn Fn(Vec<(S, Timestamp)>) -> Result<L> + Send + Sync>,
    map: Box<dyn Fn(&[T], &L) -> Result<Mapped<U>> + Send + Sync>,
}

/// The operator that holds main batches back until the side input has ended, and then maps them.
struct TableOperator<S, L, T, U> {
    functions: Arc<TableFunctions<S, L, T, U>>,
    /// The side elements so far, with their event times.
    side: Vec<(S, Timestamp)>,
    /// The table, once the side input has ended.
    table: Option<L>,
    /// The main batches that have not been completely mapped yet.
    waiting: VecDeque<Batch<T>>,
    /// How many elements of the first waiting batch have been mapped.
    done: usize,
}

impl<S: Element, L: Send, T: Element, U: Element> Operator for TableOperator<S, L, T, U> {
    fn push(&mut self, input: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if input == MAIN_INPUT {
            self.waiting.push_back(batch.typed()?);
            return self.resume(cx);
        }
        let Batch { values, columns } = batch.typed::<S>()?;
        let times = (0..).map(|row| columns.time(row));
        self.side.extend(values.into_iter().zip(times));
        // The maximum watermark signals the end of the side input.
        let end = ControlMessage::Watermark(Timestamp::MAX);
        if self.table.is_none()
            && columns
                .control_messages
                .iter()
                .any(|&(_, message)| message == end)
        {
            self.table = Some((self.functions.build)(std::mem::take(&mut self.side))?);
        }
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let Some(table) = &self.table else {
            return Ok(Flow::Ready);
        };
        if let Some(batch) = self.waiting.front() {
            let Mapped {
                values,
                mut positions,
                count,
            } = (self.functions.map)(&batch.values[self.done..], table)?;
            if count == 0 && self.done < batch.values.len() {
                return Err(
                    Error::failed("its function has mapped none of the elements")
                        .help("map at least one element in each call, and return their `count`"),
                );
            }
            for position in &mut positions {
                *position += self.done as u32;
            }
            self.done += count;
            // The input is bounded, so a batch's control messages can wait until its last elements
            // are mapped.
            let is_finished = self.done >= batch.values.len();
            let messages = if is_finished {
                &batch.columns.control_messages[..]
            } else {
                &[]
            };
            cx.emit(
                0,
                Batch {
                    values,
                    columns: batch.columns.select_with(&positions, messages),
                },
            );
            if is_finished {
                self.waiting.pop_front();
                self.done = 0;
            }
        }
        Ok(if self.waiting.is_empty() {
            Flow::Ready
        } else {
            Flow::More
        })
    }
}

impl<T: Element> PCollection<T> {
    /// Builds a table from the whole of the small collection `side`, and then maps this collection
    /// with that table, many elements at a time.
    ///
    /// Every parallel instance of the step calls `build` to make its own table. `build` receives
    /// the side elements in order, with their event times.
    ///
    /// `map` receives a slice of this collection's elements, and must map at least the first. It
    /// should stop once it has about as many results as fit in one batch, and is then called again
    /// with the remaining elements.
    ///
    /// The table and the batches that wait for it are only held in memory. So both collections must
    /// be bounded and without retractions, and the job must run in one process without checkpoints.
    /// [`map_with_side`](PCollection::map_with_side) and the joins have no such limits.
    #[track_caller]
    pub fn map_batches_with_table<S: Element + Clone, L: Send + 'static, U: Element>(
        self,
        side: PCollection<S>,
        build: impl Fn(Vec<(S, Timestamp)>) -> Result<L> + Send + Sync + 'static,
        map: impl Fn(&[T], &L) -> Result<Mapped<U>> + Send + Sync + 'static,
    ) -> PCollection<U> {
        let side = self.pipeline.check_same_pipeline(side);
        let functions = Arc::new(TableFunctions {
            build: Box::new(build),
            map: Box::new(map),
        });
        let router: OperatorFactory = Arc::new(|setup| {
            // `setup.side` is the number of the input that is being routed to the step's instances.
            // Each sender of the main input sends everything to one instance, which keeps the
            // order. The side input goes to all instances.
            if setup.side == MAIN_INPUT {
                return Ok(reshuffle::round_robin::<T>(setup, true));
            }
            Ok(Box::new(BroadcastRouter {
                receivers: setup.instance.count,
                clone_batch: AnyBatch::clone_as::<S>,
            }))
        });
        let operator: OperatorFactory = Arc::new(move |setup| {
            let are_bounded_without_retractions = setup
                .input_infos
                .iter()
                .all(|input| input.bounded && !input.has_retractions());
            // `is_durable` means that the job has checkpoints.
            if !are_bounded_without_retractions || setup.instance.attempt.is_durable {
                let cause = "a table in memory needs bounded inputs without retractions, and a job without checkpoints";
                return Err(Error::refused("invalid", cause).help("use `map_with_side` or a join"));
            }
            Ok(Box::new(TableOperator {
                functions: Arc::clone(&functions),
                side: Vec::new(),
                table: None,
                waiting: VecDeque::new(),
                done: 0,
            }))
        });
        let body = StepBody::Shuffled {
            router,
            operator,
            // Without a codec, batches cannot be sent to another process.
            batch_codec: None,
        };
        let kind = Kind::Side {
            is_list: false,
            // The side input must be read in order, because `build` receives its elements in order.
            needs_order: true,
        };
        let inputs = vec![self.port, side.port];
        let step = self
            .pipeline
            .builder()
            .add("map_batches_with_table", kind, inputs, 1, body);
        PCollection::at(&self.pipeline, step, 0)
    }
}
