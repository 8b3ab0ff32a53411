//! An iterator that waits for its items, as a stream.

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
/// How often a thread that waits for a channel looks whether the job is ending.
const POLL: Duration = Duration::from_millis(20);

/// The items of an iterator that may block or never end, as an unbounded input. It runs on a thread of its
/// own, and each item enters the job as it comes.
///
/// Give it a [`Receiver`] as it is. A stop or a drain then processes all that was sent before it, and drops the receiver. Any other
/// iterator is read until it has nothing more, as by [`FromStream`].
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

enum Items<I: Iterator> {
    Channel(Receiver<I::Item>),
    Other(I),
}

impl<I: Iterator + 'static> LiveIter<I> {
    /// A source of these items.
    pub fn new(items: impl IntoIterator<IntoIter = I> + 'static) -> Self {
        let mut items = Some(items);
        let receiver = (&mut items as &mut dyn Any)
            .downcast_mut()
            .and_then(Option::take);
        let other = || {
            Items::Other(
                items
                    .expect("the items are taken only if they are a channel")
                    .into_iter(),
            )
        };
        Self(TakeOnce::new(receiver.map_or_else(other, Items::Channel)))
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
        let mut info = SourceInfo::unbounded(Watermark::None);
        (info.rereading, info.is_local) = (Rereading::Never, true);
        info
    }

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
        _ = self.0.take();
    }
}

/// Pulls the items on a thread of their own.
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
    // A panic goes on in the stage, which reports it with the step.
    FromStream::new(receiver.map(|item| item.unwrap_or_else(|panic| resume_unwind(panic)))).open(())
}

/// A channel's items. Once `is_closing` is set it takes all that are queued and drops the receiver, so later sends fail.
fn until_closing<T>(receiver: Receiver<T>, is_closing: Arc<AtomicBool>) -> impl Iterator<Item = T> {
    let mut receiver = Some(receiver);
    let mut rest = Vec::new().into_iter();
    std::iter::from_fn(move || {
        while let Some(open) = &receiver {
            if is_closing.load(SeqCst) {
                rest = Vec::from_iter(open.try_iter()).into_iter();
                receiver = None;
                break;
            }
            match open.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
        rest.next()
    })
}

struct ChannelReader<T> {
    reader: Box<dyn Reader<T, ()>>,
    is_closing: Arc<AtomicBool>,
}

impl<T> Reader<T, ()> for ChannelReader<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        self.reader.read(chunk)
    }

    fn rest(&self) {}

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
