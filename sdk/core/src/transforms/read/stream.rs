//! A `futures` stream as a source.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;
use futures::channel::mpsc::{Receiver, UnboundedReceiver};

use super::TakeOnce;
use crate::connector::source::{
    Chunk, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::element::Element;
use crate::error::Result;
use crate::time::Timestamp;

/// A stream that cannot be closed has given all that was queued once it has been silent for this long.
const SILENCE: Duration = Duration::from_secs(1);
/// A stream that is never silent must not keep its job from ending. It is read for this long.
const LONGEST: Duration = Duration::from_secs(5);
/// If such a stream has never run dry either, a drain reads at least this many items from it, however long they take.
const LEAST_DRAINED: usize = 1 << 20;

/// The items of a [`Stream`], as an unbounded input. It is polled within a tokio runtime, and only as fast
/// as the job takes its items.
///
/// Give it the receiver of a [`futures::channel::mpsc`] channel as it is. A stop or a drain then closes the channel, so each item
/// is either processed or refused to its sender. Any other stream cannot be closed, and is read until it has nothing more.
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
#[derive(Debug)]
pub struct FromStream<S>(TakeOnce<S>);

impl<S: Stream> FromStream<S> {
    /// A source of this stream's items.
    pub fn new(stream: S) -> Self {
        Self(TakeOnce::new(stream))
    }
}

impl<S: Stream<Item: Element> + Send + 'static> Source for FromStream<S> {
    type Item = S::Item;
    type Split = ();

    fn info(&self) -> SourceInfo {
        SourceInfo {
            rereading: Rereading::Never,
            is_local: true,
            ..SourceInfo::unbounded(Watermark::None)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn open(&self, (): ()) -> Result<Box<dyn Reader<S::Item, ()>>> {
        Ok(Box::new(StreamReader {
            stream: Input::new(self.0.take()?),
            winding_down: None,
        }))
    }

    fn close(&self) {
        _ = self.0.take();
    }
}

/// A stream, by whether it is a channel that can be closed.
enum Input<S: Stream> {
    Bounded(Receiver<S::Item>),
    Unbounded(UnboundedReceiver<S::Item>),
    Other(Pin<Box<S>>),
}

impl<S: Stream + 'static> Input<S> {
    fn new(stream: S) -> Self {
        let mut stream = Some(stream);
        let any: &mut dyn Any = &mut stream;
        if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::Bounded(receiver);
        } else if let Some(receiver) = any.downcast_mut().and_then(Option::take) {
            return Self::Unbounded(receiver);
        }
        Self::Other(Box::pin(
            stream.expect("the stream is taken only if it is a channel"),
        ))
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        match self {
            Self::Bounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::Unbounded(receiver) => Pin::new(receiver).poll_next(cx),
            Self::Other(stream) => stream.as_mut().poll_next(cx),
        }
    }
}

struct StreamReader<S: Stream> {
    stream: Input<S>,
    /// Present once the job is ending, if the stream could not be closed.
    winding_down: Option<WindingDown>,
}

/// Decides when a stream that cannot be closed has given all that was queued.
struct WindingDown {
    /// How many items the stream said that it held.
    queued: usize,
    taken: usize,
    began: Option<Timestamp>,
    silent_since: Option<Timestamp>,
    has_run_dry: bool,
}

impl WindingDown {
    fn after<T>(&mut self, taken: usize, is_dry: bool, chunk: &mut Chunk<'_, T>) -> Read {
        let began = *self.began.get_or_insert(chunk.now);
        self.taken += taken;
        self.has_run_dry |= is_dry;
        if taken > 0 {
            self.silent_since = None;
        }
        let least = if self.has_run_dry || chunk.attempt.is_stopping() {
            0
        } else {
            LEAST_DRAINED
        };
        if chunk.now >= began + LONGEST && self.taken >= least.max(self.queued) {
            chunk.notify(
                "its stream was still giving items, and is not read any further; a channel's receiver would have been closed",
            );
            return Read::Done;
        } else if !is_dry {
            return Read::More;
        }
        let last_call = *self.silent_since.get_or_insert(chunk.now) + SILENCE;
        if chunk.now < last_call {
            Read::Fetching(Some(last_call))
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
        let is_dry = chunk.room() > 0;
        Ok(match &mut self.winding_down {
            Some(winding_down) => winding_down.after(room - chunk.room(), is_dry, chunk),
            None if is_dry => Read::Pending,
            None => Read::More,
        })
    }

    fn rest(&self) {}

    fn drain(&mut self) -> bool {
        match &mut self.stream {
            Input::Bounded(receiver) => receiver.close(),
            Input::Unbounded(receiver) => receiver.close(),
            // An endless stream makes its items as they are asked for, so it has none queued.
            Input::Other(stream) if stream.size_hint().0 == usize::MAX => return false,
            Input::Other(stream) => {
                let queued = stream.size_hint().0;
                self.winding_down = Some(WindingDown {
                    queued,
                    taken: 0,
                    began: None,
                    silent_since: None,
                    has_run_dry: false,
                });
            }
        }
        true
    }
}
