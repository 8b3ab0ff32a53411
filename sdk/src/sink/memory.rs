//! Sinks that hand elements back to the host program.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use futures::channel::mpsc;
use futures::{Stream, StreamExt, stream};

use super::{Epoch, Publish, Sink, SinkInfo, Writer, Written};
use crate::batch::{Batch, Cursor, Mark};
use crate::checkpoint::{Attempt, Snapshot};
use crate::collection::PCollection;
use crate::element::Element;
use crate::error::{Error, ErrorKind, Result};
use crate::pane::Pane;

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

/// The elements that a job has produced so far in this process. They are complete once it has succeeded.
///
/// A restart withdraws those that it will produce again, unless they have been taken.
#[derive(Debug)]
#[must_use = "call `take` after the job has run"]
pub struct Collected<T>(Arc<Mutex<Vec<Covered<T>>>>);

/// Elements, with the number of the checkpoint that covers them.
type Covered<T> = (u64, Vec<T>);

impl<T> Clone for Collected<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Collected<T> {
    fn elements(&self) -> MutexGuard<'_, Vec<Covered<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the elements out, in the order in which the workers delivered them.
    pub fn take(&self) -> Vec<T> {
        self.take_until(u64::MAX)
    }

    /// Takes out those that this checkpoint covers, which no restart withdraws.
    pub fn take_until(&self, checkpoint: u64) -> Vec<T> {
        self.elements()
            .extract_if(.., |(covering, _)| *covering <= checkpoint)
            .flat_map(|(_, elements)| elements)
            .collect()
    }

    /// Takes the elements out, in ascending order.
    pub fn take_sorted(&self) -> Vec<T>
    where
        T: Ord,
    {
        let mut elements = self.take();
        elements.sort();
        elements
    }
}

/// A sink, and each of its writers, that keeps what a closure makes of the batches.
struct Collecting<U, F> {
    collected: Collected<U>,
    info: SinkInfo,
    convert: F,
    checkpoint: u64,
}

impl<U: Element, F: Send + Sync + 'static> Publish for Collecting<U, F> {
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.collected.elements().retain(|&(checkpoint, _)| checkpoint <= epoch.attempt.restored);
        Ok(())
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static> Sink<T>
    for Collecting<U, F>
{
    fn info(&self) -> SinkInfo {
        self.info.clone()
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let (collected, info, convert) = (self.collected.clone(), self.info.clone(), self.convert.clone());
        Ok(Box::new(Self { collected, info, convert, checkpoint: attempt.number + 1 }))
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Send> Writer<T> for Collecting<U, F> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        let (new, mut elements) = ((self.convert)(batch), self.collected.elements());
        match elements.last_mut() {
            Some((checkpoint, last)) if *checkpoint == self.checkpoint => last.extend(new),
            _ if new.is_empty() => {}
            _ => elements.push((self.checkpoint, new)),
        }
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.checkpoint = snapshot.barrier.id + 1;
        Ok(())
    }
}

/// An element, with the step of a [`TestStream`](crate::source::TestStream) that caused it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recorded<T> {
    /// The position of the step, from 0. The end of the input comes after the last. Behind several
    /// groupings it is the least that their inputs had reached.
    pub step: usize,
    /// The element.
    pub pane: Pane<T>,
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
        SinkInfo { waits_for_host: true, ..SinkInfo::default() }
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.sender().clone()))
    }
}

fn dropped<E>(_: E) -> Error {
    Error::new(ErrorKind::OutputClosed, "its stream has been dropped").help("read the stream until it ends")
}

impl<T: Element> Writer<T> for mpsc::Sender<Vec<T>> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        if batch.values.is_empty() { Ok(()) } else { self.start_send(batch.values).map_err(dropped) }
    }

    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        mpsc::Sender::poll_ready(self, &mut Context::from_waker(waker)).map_err(dropped)
    }
}

impl<T: Element> PCollection<T> {
    #[track_caller]
    fn collect_as<U: Element>(
        self,
        name: &str,
        info: SinkInfo,
        convert: impl FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static,
    ) -> Collected<U> {
        let collected = Collected(Arc::default());
        self.write_as(name, Collecting { collected: collected.clone(), info, convert, checkpoint: 0 });
        collected
    }

    /// Keeps the elements in memory, for the program to take after the job.
    #[track_caller]
    pub fn collect(self) -> Collected<T> {
        self.collect_as("collect", SinkInfo::default(), |batch| batch.values)
    }

    /// Keeps every pane and retraction in memory, with the script step that caused it.
    #[track_caller]
    pub fn record(self) -> Collected<Recorded<T>> {
        let mut step = 0;
        self.collect_as(
            "record",
            SinkInfo { applies_retractions: true, ..SinkInfo::default() },
            move |batch| {
                let (mut input, mut records) = (Cursor::from(batch), Vec::new());
                loop {
                    let run = input.run().zip(&mut input.values);
                    records.extend(
                        run.map(|(row, value)| Recorded { step, pane: Pane::of(value, &input.columns, row) }),
                    );
                    match input.take_mark() {
                        Some(Mark::Step(number)) => step = number as usize,
                        Some(_) => {}
                        None => break records,
                    }
                }
            },
        )
    }

    /// Calls a closure with each element, from several workers at once. While it blocks, the job waits.
    #[track_caller]
    pub fn for_each(self, consume: impl Fn(T) + Send + Sync + 'static) -> Written {
        let consume = Arc::new(consume);
        let each = move |batch: Batch<T>| batch.values.into_iter().for_each(&*consume);
        self.write_as("for_each", EachWorker(SinkInfo::default(), each))
    }

    /// Says that the elements are not wanted. A collection that nothing reads is refused.
    #[track_caller]
    pub fn discard(self) {
        let info = SinkInfo { applies_retractions: true, discards: true, ..SinkInfo::default() };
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
