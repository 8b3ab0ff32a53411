//! Maps elements through futures, such as requests to a service.

mod operator;

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use serde::{Deserialize, Serialize};

use crate::element::Element;
use crate::error::BoxError;
use crate::graph::PCollection;
use crate::graph::{Kind, StepBody};
use operator::{Calling, Start};

/// How an [async map](PCollection::map_async) makes its calls.
#[derive(Clone, Copy, Debug)]
#[must_use = "pass it to `map_async`"]
pub struct Calls {
    concurrency: usize,
    is_ordered: bool,
    timeout: Duration,
    retries: u32,
    back_off: Duration,
}

impl Calls {
    /// At most this many at once on each worker. Results keep the order of their elements, a call times out after 30 seconds,
    /// and none is retried.
    pub fn at_once(concurrency: usize) -> Self {
        Self {
            concurrency,
            is_ordered: true,
            timeout: Duration::from_secs(30),
            retries: 0,
            back_off: Duration::ZERO,
        }
    }

    /// Lets each result leave as soon as it is there. The watermark still waits for the elements before it.
    pub fn unordered(self) -> Self {
        Self {
            is_ordered: false,
            ..self
        }
    }

    /// How long one try may take before it is dropped and counts as a failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How often to try again after a failure, and the wait before the first time, which doubles with each.
    pub fn retries(self, retries: u32, back_off: Duration) -> Self {
        Self {
            retries,
            back_off,
            ..self
        }
    }
}

/// An element whose every try has failed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeadLetter<T> {
    /// The element.
    pub element: T,
    /// The error of the last try.
    pub cause: String,
    /// The number of tries.
    pub tries: u32,
}

impl<T: Element + Clone> PCollection<T> {
    #[track_caller]
    fn call<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        outputs: usize,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> usize
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        let start: Start<T, U> = Arc::new(move |element| call(element).map_err(E::into).boxed());
        let body = StepBody::Fused(Arc::new(move |setup| {
            Ok(Box::new(Calling::new(Arc::clone(&start), calls, setup)))
        }));
        let step = self.add_step("map_async", Kind::Async, outputs, body);
        if !(1..=1 << 20).contains(&calls.concurrency) {
            self.pipeline.builder().refuse(
                step,
                "invalid",
                format!("it cannot make {} calls at once", calls.concurrency),
                "give from 1 to a million",
            );
        }
        step
    }

    /// Replaces each element with the result of a future, which is polled within a tokio runtime. It keeps the element's time,
    /// window and pane. An element whose every try fails, fails the job.
    ///
    /// A checkpoint waits for the calls that are under way, so nothing is stored. After a crash, calls since the last checkpoint
    /// are made again. Retractions are refused, since a second call could answer otherwise.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let calls = Calls::at_once(8).timeout(secs(2)).retries(3, millis(100));
    /// let lengths = pipeline.create(["pane"]).map_async(calls, |word| async move { Ok::<_, BoxError>(word.len()) }).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(lengths.take(), [4]);
    /// ```
    #[track_caller]
    pub fn map_async<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> PCollection<U>
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        PCollection::at(&self.pipeline.clone(), self.call(calls, 1, call), 0)
    }

    /// As [`map_async`](Self::map_async), with the elements whose every try fails in a collection of their own.
    #[track_caller]
    pub fn map_async_with_dead_letters<U: Element, E: Into<BoxError> + 'static, F>(
        self,
        calls: Calls,
        call: impl Fn(T) -> F + Send + Sync + 'static,
    ) -> (PCollection<U>, PCollection<DeadLetter<T>>)
    where
        F: Future<Output = Result<U, E>> + Send + 'static,
    {
        let (pipeline, step) = (self.pipeline.clone(), self.call(calls, 2, call));
        (
            PCollection::at(&pipeline, step, 0),
            PCollection::at(&pipeline, step, 1),
        )
    }
}
