//! An iterator as a source.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::connector::source::{
    Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest,
};
use crate::element::Element;
use crate::error::{Error, Result};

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
            Error::failed("its input was used up by an earlier run")
                .help("build a new pipeline for each run")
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
        Self {
            items: TakeOnce::new(items.into_iter()),
            copy: None,
        }
    }

    /// A source that clones the iterator each time that it is read, as `--restarts` needs.
    pub fn repeatable(items: impl IntoIterator<IntoIter = I>) -> Self
    where
        I: Clone,
    {
        Self {
            copy: Some(I::clone),
            ..Self::new(items)
        }
    }

    /// The items after the first `read`.
    fn after(&self, read: usize) -> Result<I> {
        let copied = self
            .copy
            .and_then(|copy| self.items.lock().as_ref().map(copy));
        let mut items = copied.map_or_else(|| self.items.take(), Ok)?;
        if read
            .checked_sub(1)
            .is_some_and(|last| items.nth(last).is_none())
        {
            return Err(changed(format_args!(
                "fewer than the {read} items that were read before"
            )));
        }
        Ok(items)
    }
}

impl<I: Iterator<Item: Element> + Send + 'static> Source for FromIter<I> {
    type Item = I::Item;
    /// How many items have been read.
    type Split = usize;

    fn info(&self) -> SourceInfo {
        let rereading = if self.copy.is_some() {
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

    fn open(&self, read: usize) -> Result<Box<dyn Reader<I::Item, usize>>> {
        Ok(Box::new(IterReader {
            items: self.after(read)?,
            read,
        }))
    }

    fn resume(&self, splits: &mut Vec<Position<usize>>, _: SplitRequest) -> Result<()> {
        match splits[..] {
            // The check uses the iterator up, so it is made once.
            [
                Position {
                    rest,
                    is_done: true,
                },
            ] if self.items.lock().is_some() && self.after(rest)?.next().is_some() => Err(changed(
                format_args!("more than the {rest} items that it ended with"),
            )),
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
        Ok(if chunk.room() > 0 {
            Read::Done
        } else {
            Read::More
        })
    }

    fn rest(&self) -> usize {
        self.read
    }
}
