//! Sources that the host program feeds: iterators and `futures` streams.

use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;

use super::{Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::time::Timestamp;

/// A drain takes what a stream has queued, but must end even if the stream keeps giving.
const DRAIN_ITEMS: usize = 1 << 20;
const DRAIN_WAIT: Duration = Duration::from_millis(250);

/// Holds an input that can be read only once.
#[derive(Debug)]
pub struct TakeOnce<T>(Mutex<Option<T>>);

impl<T> TakeOnce<T> {
    /// Holds `input`.
    pub fn new(input: T) -> Self {
        Self(Mutex::new(Some(input)))
    }

    fn lock(&self) -> MutexGuard<'_, Option<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The input, or an error that says that it has been read.
    pub fn take(&self) -> Result<T> {
        self.lock().take().ok_or_else(|| {
            Error::failed("its input was used up by an earlier run").help("build a new pipeline for each run")
        })
    }
}

/// The items of an iterator, as a bounded input. It is pulled a batch at a time, so an iterator that
/// waits for its items belongs in `LiveIter`.
///
/// A job that resumes skips the items that it has read, so the iterator must give the same ones again.
#[derive(Debug)]
pub struct FromIter<I> {
    items: TakeOnce<I>,
    copy: Option<fn(&I) -> I>,
}

impl<I: Iterator> FromIter<I> {
    /// A source of these items.
    pub fn new(items: impl IntoIterator<IntoIter = I>) -> Self {
        Self { items: TakeOnce::new(items.into_iter()), copy: None }
    }

    /// A source that clones the iterator each time that it is read, as `--restarts` needs.
    pub fn repeatable(items: impl IntoIterator<IntoIter = I>) -> Self
    where
        I: Clone,
    {
        Self { copy: Some(I::clone), ..Self::new(items) }
    }

    /// The items after the first `read`.
    fn after(&self, read: usize) -> Result<I> {
        let copied = self.copy.and_then(|copy| self.items.lock().as_ref().map(copy));
        let mut items = copied.map_or_else(|| self.items.take(), Ok)?;
        if read.checked_sub(1).is_some_and(|last| items.nth(last).is_none()) {
            return Err(changed(format_args!("fewer than the {read} items that were read before")));
        }
        Ok(items)
    }
}

impl<I: Iterator<Item: Element> + Send + 'static> Source for FromIter<I> {
    type Item = I::Item;
    /// How many items have been read.
    type Split = usize;

    fn info(&self) -> SourceInfo {
        let rereading = if self.copy.is_some() { Rereading::Always } else { Rereading::InNewRun };
        SourceInfo { rereading, ..SourceInfo::bounded() }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<usize>> {
        Ok(vec![0])
    }

    fn open(&self, read: usize) -> Result<Box<dyn Reader<I::Item, usize>>> {
        Ok(Box::new(IterReader { items: self.after(read)?, read }))
    }

    fn resume(&self, splits: &mut Vec<Position<usize>>, _: SplitRequest) -> Result<()> {
        match splits[..] {
            // The check uses the iterator up, so it is made once.
            [Position { rest, is_done: true }]
                if self.items.lock().is_some() && self.after(rest)?.next().is_some() =>
            {
                Err(changed(format_args!("more than the {rest} items that it ended with")))
            }
            _ => Ok(()),
        }
    }
}

fn changed(count: std::fmt::Arguments<'_>) -> Error {
    Error::refused("input_changed", format_args!("its iterator has {count}"))
        .help("give it the same items, or start again with a new --checkpoint-dir")
}

struct IterReader<I> {
    items: I,
    read: usize,
}

impl<I: Iterator + Send> Reader<I::Item, usize> for IterReader<I> {
    fn read(&mut self, chunk: &mut Chunk<'_, I::Item>) -> Result<Read> {
        let room = chunk.room();
        chunk.extend(self.items.by_ref().take(room));
        self.read += room - chunk.room();
        Ok(if chunk.room() > 0 { Read::Done } else { Read::More })
    }

    fn rest(&self) -> usize {
        self.read
    }
}

/// The items of a [`Stream`], as an unbounded input. It is polled within a tokio runtime, and only as fast
/// as the job takes its items.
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
        SourceInfo { rereading: Rereading::Never, is_local: true, ..SourceInfo::unbounded(Watermark::None) }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn open(&self, (): ()) -> Result<Box<dyn Reader<S::Item, ()>>> {
        Ok(Box::new(StreamReader {
            stream: Box::pin(self.0.take()?),
            left: usize::MAX,
            draining: false,
            last_call: None,
        }))
    }
}

struct StreamReader<S> {
    stream: Pin<Box<S>>,
    /// How many more items it may take.
    left: usize,
    draining: bool,
    /// When a drain stops waiting for items that are on their way.
    last_call: Option<Timestamp>,
}

impl<S: Stream + Send> Reader<S::Item, ()> for StreamReader<S> {
    fn read(&mut self, chunk: &mut Chunk<'_, S::Item>) -> Result<Read> {
        while chunk.room() > 0 && self.left > 0 {
            match self.stream.as_mut().poll_next(&mut Context::from_waker(chunk.waker)) {
                Poll::Ready(Some(item)) => chunk.push(item),
                Poll::Ready(None) => return Ok(Read::Done),
                Poll::Pending if self.draining => {
                    let last_call = *self.last_call.get_or_insert(chunk.now + DRAIN_WAIT);
                    return Ok(if chunk.now < last_call {
                        Read::PendingUntil(last_call)
                    } else {
                        Read::Done
                    });
                }
                Poll::Pending => return Ok(Read::Pending),
            }
            self.left -= usize::from(self.draining);
        }
        Ok(if self.left == 0 { Read::Done } else { Read::More })
    }

    fn rest(&self) {}

    fn drain(&mut self) -> bool {
        (self.draining, self.left) = (true, DRAIN_ITEMS);
        true
    }
}
