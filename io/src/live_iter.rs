//! An iterator that waits for its items, as a stream.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use futures::StreamExt;
use futures::channel::mpsc::channel;
use panewise_sdk::source::{
    FromStream, Reader, Rereading, Source, SourceInfo, SplitRequest, TakeOnce, Watermark,
};
use panewise_sdk::{Element, Result};

use crate::feed;

/// How many items the iterator may run ahead of the job.
const READ_AHEAD: usize = 1024;

/// The items of an iterator that may block or never end, as an unbounded input. It runs on a thread of its
/// own, and each item enters the job as it comes.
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
#[derive(Debug)]
pub struct LiveIter<I>(TakeOnce<I>);

impl<I: Iterator> LiveIter<I> {
    /// A source of these items.
    pub fn new(items: impl IntoIterator<IntoIter = I>) -> Self {
        Self(TakeOnce::new(items.into_iter()))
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
        let (mut items, (mut sender, receiver)) = (self.0.take()?, channel(READ_AHEAD));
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
}
