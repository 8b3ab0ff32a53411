//! The `into_stream` sink, which passes elements to the application that embeds the job, as a
//! [`Stream`].
//!
//! A sink has one `Writer` for each parallel instance, and implements `Publish` for the work that
//! is done once for the whole sink.

use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use futures::channel::mpsc;
use futures::{Stream, StreamExt, stream};

use crate::checkpoint::Attempt;
use crate::connector::sink::{Publish, Reach, Sink, SinkInfo, Writer};
use crate::element::Element;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::PCollection;
use crate::model::batch::Batch;

/// The number of batches (bundles of elements) that the channel buffers before the job waits for
/// the application.
const CHANNEL_CAPACITY: usize = 4;

/// A [`Stream`] of a running job's output, from [`PCollection::into_stream`].
///
/// The stream ends when the job ends, whether or not the job succeeded. Await the job to find out
/// whether it succeeded.
///
/// The job waits while the stream is not being read, and ends if the stream is dropped.
#[must_use = "the job waits until the stream is read"]
pub struct OutputStream<T>(stream::BoxStream<'static, T>);

impl<T> Stream for OutputStream<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.poll_next_unpin(cx)
    }
}

/// A sink that sends batches into a channel. Each writer is a clone of the sender.
struct ChannelSink<T>(Mutex<mpsc::Sender<Vec<T>>>);

impl<T> ChannelSink<T> {
    fn sender(&self) -> MutexGuard<'_, mpsc::Sender<Vec<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Element> Publish for ChannelSink<T> {
    fn close(&self) {
        self.sender().close_channel();
    }
}

impl<T: Element> Sink<T> for ChannelSink<T> {
    fn info(&self) -> SinkInfo {
        SinkInfo {
            // The job waits for the application to read the stream, so the job must be started with
            // `spawn`, and not with the blocking `run`.
            waits_for_host: true,
            // The writers must run in the application's process, so the sink cannot run on a
            // cluster.
            reach: Reach::Local,
            ..SinkInfo::default()
        }
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.sender().clone()))
    }
}

/// Converts a send error into the error that ends the job.
fn stream_dropped_error<E>(_: E) -> Error {
    Error::new(
        ErrorKind::OutputClosed,
        "the output stream has been dropped",
    )
    .help("read the stream until it ends")
}

impl<T: Element> Writer<T> for mpsc::Sender<Vec<T>> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        if batch.values.is_empty() {
            Ok(())
        } else {
            self.start_send(batch.values).map_err(stream_dropped_error)
        }
    }

    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        mpsc::Sender::poll_ready(self, &mut Context::from_waker(waker))
            .map_err(stream_dropped_error)
    }
}

impl<T: Element> PCollection<T> {
    /// Returns the elements as a [`Stream`], which the application reads while a spawned job runs.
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
        let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
        self.write_as("into_stream", ChannelSink(Mutex::new(sender)));
        OutputStream(receiver.flat_map(stream::iter).boxed())
    }
}
