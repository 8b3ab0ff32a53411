//! The `map_async` transform, which maps elements through futures, such as requests to a service.
//!
//! A *call* is the work for one element. A call consists of one or more *tries*: the first try, and
//! any retries. A *worker* is one parallel instance of the step.

mod operator;

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use serde::{Deserialize, Serialize};

use crate::element::Element;
use crate::error::BoxError;
use crate::graph::{Kind, PCollection, StepBody};
use operator::{AsyncFunction, AsyncMapOperator};

/// The greatest number of concurrent calls that one worker may be configured to make.
const MAX_CONCURRENCY: usize = 1 << 20;

/// The settings of [`map_async`](PCollection::map_async): concurrency, ordering, timeout and
/// retries.
#[derive(Clone, Copy, Debug)]
#[must_use = "pass it to `map_async`"]
pub struct Calls {
    concurrency: usize,
    is_ordered: bool,
    timeout: Duration,
    retries: u32,
    /// The delay before the first retry.
    back_off: Duration,
}

impl Calls {
    /// Allows at most `concurrency` calls in flight on each worker.
    ///
    /// By default, results are emitted in the order of their elements, a try times out after 30
    /// seconds, and failed calls are not retried.
    pub fn at_once(concurrency: usize) -> Self {
        Self {
            concurrency,
            is_ordered: true,
            timeout: Duration::from_secs(30),
            retries: 0,
            back_off: Duration::ZERO,
        }
    }

    /// Emits each result as soon as it is ready, instead of in input order. A watermark still waits
    /// for the results of all elements that came before it.
    pub fn unordered(self) -> Self {
        Self {
            is_ordered: false,
            ..self
        }
    }

    /// Sets how long one try may take. A try that takes longer is cancelled and counts as a
    /// failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Retries a failed call up to `retries` times. The first retry waits for `back_off`, and the
    /// delay doubles with each further retry.
    pub fn retries(self, retries: u32, back_off: Duration) -> Self {
        Self {
            retries,
            back_off,
            ..self
        }
    }
}

/// An element for which every try failed. See [`PCollection::map_async_with_dead_letters`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeadLetter<T> {
    /// The input element.
    pub element: T,
    /// The error message of the last try.
    pub cause: String,
    /// The number of tries that were made.
    pub tries: u32,
}

impl<T: Element + Clone> PCollection<T> {
    /// Adds a `map_async` step and returns its index. `outputs` is 2 if the step has a dead-letter
    /// output, and 1 otherwise.
    #[track_caller]
    fn add_async_step<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        outputs: usize,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> usize
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        let function: AsyncFunction<T, U> =
            Arc::new(move |element| call(element).map_err(E::into).boxed());
        // A fused step runs on the same thread as the step before it, with no shuffle.
        let body = StepBody::Fused(Arc::new(move |setup| {
            Ok(Box::new(AsyncMapOperator::new(
                Arc::clone(&function),
                calls,
                setup,
            )))
        }));
        let step = self.add_step("map_async", Kind::Async, outputs, body);
        if !(1..=MAX_CONCURRENCY).contains(&calls.concurrency) {
            self.pipeline.builder().add_validation_error(
                step,
                "invalid",
                format!("the step cannot make {} calls at once", calls.concurrency),
                "use a concurrency from 1 to 1,048,576",
            );
        }
        step
    }

    /// Replaces each element with the result of an async function, such as a request to a service.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let calls = Calls::at_once(8).timeout(secs(2)).retries(3, millis(100));
    /// let lengths = pipeline
    ///     .create(["pane"])
    ///     .map_async(calls, |word| async move { Ok::<_, BoxError>(word.len()) })
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(lengths.take(), [4]);
    /// ```
    ///
    /// The futures are polled inside a tokio runtime. Each result keeps its element's event time,
    /// window and pane. The job fails if every try for an element fails; to keep such elements, use
    /// [`map_async_with_dead_letters`](Self::map_async_with_dead_letters).
    ///
    /// A checkpoint waits for the calls in flight, so the step stores no state. After a crash, the
    /// calls made since the last checkpoint are made again.
    ///
    /// The pipeline fails validation if the input has retractions (copies of earlier elements that
    /// cancel them), because the call for a retraction could return a different result than the
    /// call for the original element.
    #[track_caller]
    pub fn map_async<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> PCollection<U>
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        let pipeline = self.pipeline.clone();
        let step = self.add_async_step(calls, 1, call);
        PCollection::at(&pipeline, step, 0)
    }

    /// Works like [`map_async`](Self::map_async), but does not fail the job when every try for an
    /// element fails. Returns the results, and a second collection with the failed elements.
    #[track_caller]
    pub fn map_async_with_dead_letters<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> (PCollection<U>, PCollection<DeadLetter<T>>)
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        let pipeline = self.pipeline.clone();
        let step = self.add_async_step(calls, 2, call);
        let results = PCollection::at(&pipeline, step, 0);
        let dead_letters = PCollection::at(&pipeline, step, 1);
        (results, dead_letters)
    }
}
