//! A bounded source that reads an iterator, and a holder for inputs that can be read only once.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer of elements for one call to `read`. This source has a single split.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::connector::source::{
    Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest,
};
use crate::element::Element;
use crate::error::{Error, Result};

/// A holder for a source input that can be read only once, such as an iterator or a channel.
#[derive(Debug)]
pub struct TakeOnce<T>(Mutex<Option<T>>);

impl<T> TakeOnce<T> {
    /// Wraps `input`.
    pub fn new(input: T) -> Self {
        Self(Mutex::new(Some(input)))
    }

    fn lock(&self) -> MutexGuard<'_, Option<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the input out. Fails if the input has already been taken.
    pub fn take(&self) -> Result<T> {
        self.lock().take().ok_or_else(|| {
            Error::failed("the source's input was used up by an earlier run")
                .help("build a new pipeline for each run")
        })
    }
}

/// A bounded source that reads the items of an iterator.
///
/// The source passes items on only when it has filled a whole batch (bundle), or when the iterator
/// ends. For an iterator that blocks while it waits for items, use the unbounded source `LiveIter`
/// instead.
///
/// A job that resumes from a checkpoint skips the items that it has already read, so the iterator
/// must yield the same items in every run.
#[derive(Debug)]
pub struct FromIter<I> {
    items: TakeOnce<I>,
    /// The function that clones the iterator, if the source is repeatable.
    clone_iterator: Option<fn(&I) -> I>,
}

impl<I: Iterator> FromIter<I> {
    /// Creates a source that can read `items` once.
    pub fn new(items: impl IntoIterator<IntoIter = I>) -> Self {
        Self {
            items: TakeOnce::new(items.into_iter()),
            clone_iterator: None,
        }
    }

    /// Creates a source that clones the iterator each time it is read. The `--restarts` option,
    /// which restarts a failed job within the same process, requires such a repeatable source.
    pub fn repeatable(items: impl IntoIterator<IntoIter = I>) -> Self
    where
        I: Clone,
    {
        Self {
            clone_iterator: Some(I::clone),
            ..Self::new(items)
        }
    }

    /// Returns a clone of the iterator if the source is repeatable, or else the iterator itself.
    fn iterator(&self) -> Result<I> {
        if let Some(clone_iterator) = self.clone_iterator
            && let Some(items) = &*self.items.lock()
        {
            return Ok(clone_iterator(items));
        }
        self.items.take()
    }

    /// Returns the iterator, advanced past its first `count` items. Fails if it has fewer items.
    fn iterator_after(&self, count: usize) -> Result<I> {
        let mut items = self.iterator()?;
        if count > 0 && items.nth(count - 1).is_none() {
            return Err(input_changed_error(format_args!(
                "fewer than the {count} items that were read before"
            )));
        }
        Ok(items)
    }
}

impl<I: Iterator<Item: Element> + Send + 'static> Source for FromIter<I> {
    type Item = I::Item;
    /// The number of items that have been read.
    type Split = usize;

    fn info(&self) -> SourceInfo {
        // Without a clone of the iterator, going back to a checkpoint needs a new run of the
        // program.
        let rereading = if self.clone_iterator.is_some() {
            Rereading::Always
        } else {
            Rereading::InNewRun
        };
        SourceInfo {
            rereading,
            ..SourceInfo::bounded()
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<usize>> {
        Ok(vec![0])
    }

    fn open(&self, items_read: usize) -> Result<Box<dyn Reader<I::Item, usize>>> {
        let items = self.iterator_after(items_read)?;
        Ok(Box::new(IterReader { items, items_read }))
    }

    /// Fails if the iterator was read to its end before the checkpoint, but now has more items.
    fn resume(&self, splits: &mut Vec<Position<usize>>, _: SplitRequest) -> Result<()> {
        let [
            Position {
                rest: items_read,
                is_done: true,
            },
        ] = splits[..]
        else {
            return Ok(());
        };
        // The check can consume the iterator. If the iterator is gone, the check has already run.
        let has_iterator = self.items.lock().is_some();
        if has_iterator && self.iterator_after(items_read)?.next().is_some() {
            return Err(input_changed_error(format_args!(
                "more than the {items_read} items that it ended with"
            )));
        }
        Ok(())
    }
}

/// Returns the validation error for an iterator whose number of items contradicts the checkpoint.
fn input_changed_error(item_count: std::fmt::Arguments<'_>) -> Error {
    Error::refused(
        "input_changed",
        format_args!("the iterator has {item_count}"),
    )
    .help("give the source the same items, or start again with a new --checkpoint-dir")
}

/// The reader of a [`FromIter`] source.
struct IterReader<I> {
    items: I,
    items_read: usize,
}

impl<I: Iterator + Send> Reader<I::Item, usize> for IterReader<I> {
    fn read(&mut self, chunk: &mut Chunk<'_, I::Item>) -> Result<Read> {
        let room = chunk.room();
        chunk.extend(self.items.by_ref().take(room));
        self.items_read += room - chunk.room();
        // If the chunk still has room for more elements, the iterator has ended.
        Ok(if chunk.room() > 0 {
            Read::Done
        } else {
            Read::More
        })
    }

    fn rest(&self) -> usize {
        self.items_read
    }
}
