//! Sinks that hand elements to the host program as they come.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use futures::channel::mpsc;
use futures::{Stream, StreamExt, stream};

use super::Written;
use crate::checkpoint::Attempt;
use crate::connector::sink::{Publish, Reach, Sink, SinkInfo, Writer};
use crate::element::Element;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::PCollection;
use crate::model::batch::Batch;

/// A sink whose writers are clones of a closure over batches.
#[derive(Clone)]
pub(crate) struct EachWorker<F>(pub(crate) SinkInfo, pub(crate) F);

impl<F: Send + Sync + 'static> Publish for EachWorker<F> {}

impl<T, F: FnMut(Batch<T>) + Clone + Send + Sync + 'static> Sink<T> for EachWorker<F> {
    fn info(&self) -> SinkInfo {
        self.0.clone()
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.clone()))
    }
}

impl<T, F: FnMut(Batch<T>) + Send> Writer<T> for EachWorker<F> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        (self.1)(batch);
        Ok(())
    }
}

/// The elements of a running job. It ends when the job does, so await the job to learn whether that was a
/// success. The job waits while the stream is not read, and ends if it is dropped.
#[must_use = "the job waits until the stream is read"]
pub struct OutputStream<T>(stream::BoxStream<'static, T>);

impl<T> Stream for OutputStream<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.poll_next_unpin(cx)
    }
}

struct Channel<T>(Mutex<mpsc::Sender<Vec<T>>>);

impl<T> Channel<T> {
    fn sender(&self) -> MutexGuard<'_, mpsc::Sender<Vec<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Element> Publish for Channel<T> {
    fn close(&self) {
        self.sender().close_channel();
    }
}

impl<T: Element> Sink<T> for Channel<T> {
    fn info(&self) -> SinkInfo {
        SinkInfo {
            waits_for_host: true,
            reach: Reach::Local,
            ..SinkInfo::default()
        }
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.sender().clone()))
    }
}

fn dropped<E>(_: E) -> Error {
    Error::new(ErrorKind::OutputClosed, "its stream has been dropped")
        .help("read the stream until it ends")
}

impl<T: Element> Writer<T> for mpsc::Sender<Vec<T>> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        if batch.values.is_empty() {
            Ok(())
        } else {
            self.start_send(batch.values).map_err(dropped)
        }
    }

    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        mpsc::Sender::poll_ready(self, &mut Context::from_waker(waker)).map_err(dropped)
    }
}

impl<T: Element> PCollection<T> {
    /// Calls a closure with each element, from several workers at once. While it blocks, the job waits. On a cluster it runs there.
    #[track_caller]
    pub fn for_each(self, consume: impl Fn(T) + Send + Sync + 'static) -> Written {
        let consume = Arc::new(consume);
        let each = move |batch: Batch<T>| batch.values.into_iter().for_each(&*consume);
        self.write_as("for_each", EachWorker(SinkInfo::default(), each))
    }

    /// Says that the elements are not wanted. A collection that nothing reads is refused.
    #[track_caller]
    pub fn discard(self) {
        let info = SinkInfo {
            applies_retractions: true,
            discards: true,
            ..SinkInfo::default()
        };
        self.write_as("discard", EachWorker(info, drop::<Batch<T>>));
    }

    /// The elements as a [`Stream`], to read while a spawned job runs.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # use futures::StreamExt;
    /// # futures::executor::block_on(async {
    /// let pipeline = Pipeline::new();
    /// let mut doubled = pipeline.create([21]).map(|n| n * 2).into_stream();
    /// let job = pipeline.spawn(&RunOptions::default())?;
    /// assert_eq!(doubled.next().await, Some(42));
    /// job.await?;
    /// # Ok::<(), BoxError>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn into_stream(self) -> OutputStream<T> {
        let (sender, receiver) = mpsc::channel(4);
        self.write_as("into_stream", Channel(Mutex::new(sender)));
        OutputStream(receiver.flat_map(stream::iter).boxed())
    }
}
