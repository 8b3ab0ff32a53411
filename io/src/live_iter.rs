//! An unbounded source that reads from a blocking iterator or a channel.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::channel;
use panewise_sdk::source::{
    Chunk, FromStream, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, TakeOnce,
    Watermark,
};
use panewise_sdk::{Element, Result};

use crate::feed;

/// How many items the iterator may run ahead of the job.
const READ_AHEAD: usize = 1024;
/// How often a thread that waits on a channel checks whether the job is ending.
const CLOSE_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// An unbounded source of the items of an iterator that may block or never end. The iterator runs
/// on its own thread, and each item enters the job as it arrives.
///
/// Pass a [`Receiver`] directly, without adapters. When the job is stopped (to resume later) or
/// drained (to finish for good), it then processes everything that was sent until then, and drops
/// the receiver. Any other iterator cannot be closed, so a stop or a drain reads it until it has no
/// more items ready, as [`FromStream`] does with a stream.
///
/// ```
/// # use panewise::prelude::*;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let pipeline = Pipeline::new();
/// let lengths = pipeline.read(LiveIter::new(receiver)).map(|word: &str| word.len()).collect();
/// let job = pipeline.spawn(&RunOptions::default())?;
/// sender.send("pane")?;
/// drop(sender);
/// job.wait()?;
/// assert_eq!(lengths.take(), [4]);
/// # Ok::<(), BoxError>(())
/// ```
pub struct LiveIter<I: Iterator>(TakeOnce<Items<I>>);

/// The input. A channel has its own variant, because its queued items can be taken without
/// blocking.
enum Items<I: Iterator> {
    Channel(Receiver<I::Item>),
    Other(I),
}

impl<I: Iterator + 'static> LiveIter<I> {
    /// Creates a source of these items.
    pub fn new(items: impl IntoIterator<IntoIter = I> + 'static) -> Self {
        let mut items = Some(items);
        // The downcast succeeds only if the items are a `Receiver`.
        let receiver = (&mut items as &mut dyn Any)
            .downcast_mut()
            .and_then(Option::take);
        let items = match receiver {
            Some(receiver) => Items::Channel(receiver),
            None => {
                let items = items.expect("the items are taken only if they are a channel");
                Items::Other(items.into_iter())
            }
        };
        Self(TakeOnce::new(items))
    }
}

impl<I: Iterator> std::fmt::Debug for LiveIter<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LiveIter").finish_non_exhaustive()
    }
}

impl<I: Iterator<Item: Element> + Send + 'static> Source for LiveIter<I> {
    type Item = I::Item;
    type Split = ();

    fn info(&self) -> SourceInfo {
        // The watermark does not move until the input ends, and the items cannot be read again
        // after a crash. `is_local` says that only this process can read them.
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.rereading = Rereading::Never;
        info.is_local = true;
        info
    }

    /// Returns the source's single split (the part of the input that one reader reads).
    fn splits(&self, _: SplitRequest) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn open(&self, (): ()) -> Result<Box<dyn Reader<I::Item, ()>>> {
        let is_closing = Arc::<AtomicBool>::default();
        Ok(match self.0.take()? {
            Items::Channel(receiver) => {
                let items = until_closing(receiver, Arc::clone(&is_closing));
                Box::new(ChannelReader {
                    reader: read_ahead(items)?,
                    is_closing,
                })
            }
            Items::Other(items) => read_ahead(items)?,
        })
    }

    fn close(&self) {
        // Drop the iterator or the receiver, if no reader has taken it.
        _ = self.0.take();
    }
}

/// Starts a thread that pulls the items, and returns a reader of them.
fn read_ahead<T: Element>(
    mut items: impl Iterator<Item = T> + Send + 'static,
) -> Result<Box<dyn Reader<T, ()>>> {
    let (mut sender, receiver) = channel(READ_AHEAD);
    feed::spawn(move || {
        while feed::wait_for_room(&mut sender)
            && let Some(item) = catch_unwind(AssertUnwindSafe(|| items.next())).transpose()
        {
            let failed = item.is_err();
            if sender.start_send(item).is_err() || failed {
                break;
            }
        }
    })?;
    // A panic in the iterator is resumed on the job's thread that reads this source, which reports
    // it with the step's name.
    FromStream::new(receiver.map(|item| item.unwrap_or_else(|panic| resume_unwind(panic)))).open(())
}

/// Returns a channel's items. Once `is_closing` is set, the iterator takes all queued items and
/// drops the receiver, so that later sends fail.
fn until_closing<T>(receiver: Receiver<T>, is_closing: Arc<AtomicBool>) -> impl Iterator<Item = T> {
    let mut receiver = Some(receiver);
    let mut rest = Vec::new().into_iter();
    std::iter::from_fn(move || {
        while let Some(open) = &receiver {
            if is_closing.load(SeqCst) {
                rest = open.try_iter().collect::<Vec<_>>().into_iter();
                receiver = None;
                break;
            }
            match open.recv_timeout(CLOSE_CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
        rest.next()
    })
}

/// A reader that closes its channel when the job drains or ends.
struct ChannelReader<T> {
    reader: Box<dyn Reader<T, ()>>,
    is_closing: Arc<AtomicBool>,
}

impl<T> Reader<T, ()> for ChannelReader<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        self.reader.read(chunk)
    }

    /// Returns the position for a checkpoint, which is `()` because the items cannot be read again.
    fn rest(&self) {}

    /// Starts to close the channel. Returns true, which asks to be read until the queued items end.
    fn drain(&mut self) -> bool {
        self.is_closing.store(true, SeqCst);
        true
    }
}

impl<T> Drop for ChannelReader<T> {
    fn drop(&mut self) {
        self.is_closing.store(true, SeqCst);
    }
}
