//! A source that reads a `futures` [`Stream`].
//!
//! A stream cannot be read twice, so when the job is stopped or drained, the reader first takes the
//! items that are already queued. If the stream is a channel's receiver, the reader closes the
//! channel and reads to its end. For any other stream, the reader has to estimate when the queue is
//! empty.
//!
//! A *stop* ends the job with its windows open, so that it can resume. A *drain* fires all windows
//! and finishes the job for good. Both a stop and a drain call the reader's `drain` method. A
//! reader writes its output into a `Chunk`, which is the buffer of elements for one call to `read`.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;
use futures::channel::mpsc::{Receiver, UnboundedReceiver};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};

use super::TakeOnce;
use crate::connector::source::{
    Chunk, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::element::Element;
use crate::error::Result;
use crate::time::Timestamp;

/// During a stop or drain, the time without an item after which a stream that cannot be closed is
/// assumed to be empty.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// The time after which the reader gives up on a stream that cannot be closed and keeps yielding
/// items, so that the job can end.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(5);
/// The least number of items that a drain reads before it gives up on a stream that cannot be
/// closed, even if reading them takes longer than [`MAX_DRAIN_TIME`]. This minimum applies only
/// while the stream has always had an item ready during the drain, and does not apply to a stop.
const MIN_DRAINED_ITEMS: usize = 1 << 20;

/// An unbounded source that reads the items of a [`Stream`].
///
/// ```
/// # use panewise::prelude::*;
/// let (sender, readings) = futures::channel::mpsc::unbounded();
/// let pipeline = Pipeline::new();
/// let counts = pipeline
///     .read(FromStream::new(readings).event_time(|&time| time).watermark_lag(secs(5)))
///     .window_into(Window::fixed(mins(1)).too_late(TooLate::Drop))
///     .count_globally()
///     .collect();
/// let job = pipeline.spawn(&RunOptions::default())?;
/// sender.unbounded_send(at("12:00:10"))?;
/// drop(sender);
/// job.wait()?;
/// assert_eq!(counts.take(), [1]);
/// # Ok::<(), BoxError>(())
/// ```
///
/// The stream is polled inside a tokio runtime, and only as fast as the job consumes its items.
///
/// A stop or a drain closes the channel behind any of these streams, so each item is either
/// processed or its send fails:
///
/// - The receiver of a [`futures::channel::mpsc`] channel.
/// - The receiver of a `tokio::sync::mpsc` channel, wrapped in a [`ReceiverStream`] or an
///   [`UnboundedReceiverStream`].
///
/// Pass such a stream directly, without adapters such as `map` or `boxed`. Any other stream cannot
/// be closed, and is read until it has no more items ready.
#[derive(Debug)]
pub struct FromStream<S>(TakeOnce<S>);

impl<S: Stream> FromStream<S> {
    /// Creates a source that reads `stream`.
    pub fn new(stream: S) -> Self {
        Self(TakeOnce::new(stream))
    }
}

impl<S: Stream<Item: Element> + Send + 'static> Source for FromStream<S> {
    type Item = S::Item;
    type Split = ();

    fn info(&self) -> SourceInfo {
        SourceInfo {
            // The source cannot go back to a checkpoint's position.
            rereading: Rereading::Never,
            // The stream exists only in this process.
            is_local: true,
            ..SourceInfo::unbounded(Watermark::None)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn open(&self, (): ()) -> Result<Box<dyn Reader<S::Item, ()>>> {
        Ok(Box::new(StreamReader {
            stream: InputStream::new(self.0.take()?),
            drain_progress: None,
        }))
    }

    /// Drops the stream if it was never opened, so that its senders do not wait forever.
    fn close(&self) {
        _ = self.0.take();
    }
}

/// A stream, classified by whether it is a channel's receiver, which can be closed.
enum InputStream<S: Stream> {
    FuturesBounded(Receiver<S::Item>),
    FuturesUnbounded(UnboundedReceiver<S::Item>),
    TokioBounded(ReceiverStream<S::Item>),
    TokioUnbounded(UnboundedReceiverStream<S::Item>),
    Other(Pin<Box<S>>),
}

impl<S: Stream + 'static> InputStream<S> {
    /// Classifies a stream by its concrete type.
    fn new(stream: S) -> Self {
        // The `Option` allows moving the stream out through a `&mut dyn Any`.
        let mut stream = Some(stream);
        let any: &mut dyn Any = &mut stream;
        if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::FuturesBounded(receiver);
        }
        if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::FuturesUnbounded(receiver);
        }
        if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::TokioBounded(receiver);
        }
        if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::TokioUnbounded(receiver);
        }
        Self::Other(Box::pin(
            stream.expect("the stream is taken only if it is a channel"),
        ))
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        match self {
            Self::FuturesBounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::FuturesUnbounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::TokioBounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::TokioUnbounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::Other(stream) => stream.as_mut().poll_next(cx),
        }
    }
}

/// The reader of a [`FromStream`] source.
struct StreamReader<S: Stream> {
    stream: InputStream<S>,
    /// The progress of the final read. It is set when the job is stopped or drained, if the stream
    /// cannot be closed.
    drain_progress: Option<DrainProgress>,
}

/// The state that decides when a stream that cannot be closed has yielded all its queued items.
#[derive(Default)]
struct DrainProgress {
    /// The number of queued items when the drain began, according to the stream's size hint.
    queued_items: usize,
    /// The number of items read since the drain began.
    items_read: usize,
    started_at: Option<Timestamp>,
    /// The time since which the stream has yielded no item.
    quiet_since: Option<Timestamp>,
    /// Whether the stream has had no item ready at any point during the drain.
    has_been_empty: bool,
}

impl DrainProgress {
    /// Records a read of `new_items` items. `is_empty` says whether the stream then had no item
    /// ready. Returns whether and when to read again.
    fn record_read<T>(
        &mut self,
        new_items: usize,
        is_empty: bool,
        chunk: &mut Chunk<'_, T>,
    ) -> Read {
        let started_at = *self.started_at.get_or_insert(chunk.now);
        self.items_read += new_items;
        self.has_been_empty |= is_empty;
        if new_items > 0 {
            self.quiet_since = None;
        }
        // `is_stopping` is true for a stop, and false for a drain.
        let min_items = if self.has_been_empty || chunk.attempt.is_stopping() {
            self.queued_items
        } else {
            self.queued_items.max(MIN_DRAINED_ITEMS)
        };
        if chunk.now >= started_at + MAX_DRAIN_TIME && self.items_read >= min_items {
            // `say` shows a notice to the person who operates the job.
            chunk.say(
                "the stream was still giving items, and is not read any further; a channel's \
                 receiver would have been closed",
            );
            return Read::Done;
        }
        if !is_empty {
            return Read::More;
        }
        let quiet_deadline = *self.quiet_since.get_or_insert(chunk.now) + QUIET_PERIOD;
        if chunk.now < quiet_deadline {
            // Read again when an item arrives, or at the end of the quiet period.
            Read::Fetching(Some(quiet_deadline))
        } else {
            Read::Done
        }
    }
}

impl<S: Stream<Item: Send> + Send + 'static> Reader<S::Item, ()> for StreamReader<S> {
    fn read(&mut self, chunk: &mut Chunk<'_, S::Item>) -> Result<Read> {
        let room = chunk.room();
        while chunk.room() > 0 {
            match self.stream.poll_next(&mut Context::from_waker(chunk.waker)) {
                Poll::Ready(Some(item)) => chunk.push(item),
                Poll::Ready(None) => return Ok(Read::Done),
                Poll::Pending => break,
            }
        }
        let is_empty = chunk.room() > 0;
        Ok(match &mut self.drain_progress {
            Some(drain_progress) => {
                drain_progress.record_read(room - chunk.room(), is_empty, chunk)
            }
            None if is_empty => Read::Pending,
            None => Read::More,
        })
    }

    fn rest(&self) {}

    /// Closes the stream if possible. Returns whether the reader has remaining items to deliver.
    fn drain(&mut self) -> bool {
        match &mut self.stream {
            InputStream::FuturesBounded(receiver) => receiver.close(),
            InputStream::FuturesUnbounded(receiver) => receiver.close(),
            InputStream::TokioBounded(receiver) => receiver.close(),
            InputStream::TokioUnbounded(receiver) => receiver.close(),
            // A stream whose size hint is infinite generates its items on demand, so it has none
            // queued.
            InputStream::Other(stream) if stream.size_hint().0 == usize::MAX => return false,
            InputStream::Other(stream) => {
                let (queued_items, _) = stream.size_hint();
                self.drain_progress = Some(DrainProgress {
                    queued_items,
                    ..DrainProgress::default()
                });
            }
        }
        true
    }
}
