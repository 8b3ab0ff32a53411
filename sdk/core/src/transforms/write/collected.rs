//! The `collect` and `record` sinks, which keep elements in memory for the application to take.
//!
//! A checkpoint *covers* the elements that were produced since the previous checkpoint. Elements
//! are kept with the number of the checkpoint that covers them, so that a restart can remove the
//! elements that the job will produce again.
//!
//! The *application* is the program that started the job. A sink has one `Writer` for each *worker*
//! (parallel instance), and implements `Publish` for the work that is done once for the whole sink.
//! An *attempt* is one run of the job, from a start or a restore until it ends or fails.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Attempt, Remote, Snapshot};
use crate::codec;
use crate::connector::sink::{Epoch, Publish, Reach, Sink, SinkInfo, Writer};
use crate::element::Element;
use crate::error::Result;
use crate::graph::PCollection;
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::model::pane::Pane;

/// The elements that a job has produced since the application started it, across any restarts, from
/// [`PCollection::collect`]. The elements are complete once the job has succeeded.
///
/// When the job restarts, elements that it will produce again are removed, unless they have already
/// been taken.
#[derive(Debug)]
#[must_use = "call `take` after the job has run"]
pub struct Collected<T>(Arc<Mutex<Vec<CheckpointElements<T>>>>);

/// A checkpoint's number, and elements that the checkpoint covers. On a cluster, the writers send
/// this tuple to the application in encoded form.
type CheckpointElements<T> = (u64, Vec<T>);

impl<T> Clone for Collected<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Collected<T> {
    fn lock(&self) -> MutexGuard<'_, Vec<CheckpointElements<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Appends elements that `checkpoint` covers.
    fn add(&self, checkpoint: u64, elements: Vec<T>) {
        let mut groups = self.lock();
        match groups.last_mut() {
            Some((last_checkpoint, last)) if *last_checkpoint == checkpoint => {
                last.extend(elements)
            }
            _ => groups.push((checkpoint, elements)),
        }
    }

    /// Removes and returns all elements, in the order in which the workers delivered them.
    pub fn take(&self) -> Vec<T> {
        self.take_until(u64::MAX)
    }

    /// Removes and returns the elements that were produced before the given checkpoint. Once that
    /// checkpoint is complete, no restart produces these elements again.
    pub fn take_until(&self, checkpoint: u64) -> Vec<T> {
        self.lock()
            .extract_if(.., |(covering, _)| *covering <= checkpoint)
            .flat_map(|(_, elements)| elements)
            .collect()
    }

    /// Removes and returns all elements, in ascending order.
    pub fn take_sorted(&self) -> Vec<T>
    where
        T: Ord,
    {
        let mut elements = self.take();
        elements.sort();
        elements
    }
}

/// An output element, with the step of a [`TestStream`](crate::source::TestStream) that caused it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recorded<T> {
    /// The index, from 0, of the test script's step (an element, a watermark or a processing-time
    /// advance). The end of the input counts as one step after the last. If the element is
    /// downstream of several transforms that group by key, it may have passed a shuffle whose
    /// senders had reached different steps. The index is then the lowest of those steps.
    pub step: usize,
    /// The element, with its window, its pane, and whether it is a retraction.
    pub pane: Pane<T>,
}

/// The functions that serialize elements, so that a cluster can send them to the application.
struct RelayCodec<U> {
    encode: fn(&CheckpointElements<U>) -> Result<Vec<u8>>,
    decode: fn(&[u8]) -> Result<CheckpointElements<U>>,
}

impl<U: Serialize + DeserializeOwned> RelayCodec<U> {
    fn new() -> Self {
        Self {
            encode: codec::encode,
            decode: codec::decode,
        }
    }
}

impl<U> Clone for RelayCodec<U> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<U> Copy for RelayCodec<U> {}

/// A sink that converts each batch with a closure and keeps the results. The same type serves as
/// the sink and as each of its writers.
struct CollectSink<U, F> {
    collected: Collected<U>,
    /// Whether the sink accepts an input with retractions.
    applies_retractions: bool,
    convert: F,
    /// The codec, or `None` if the elements cannot be serialized, so the sink only runs locally.
    codec: Option<RelayCodec<U>>,
    /// In a writer, the number of the next checkpoint, which covers what is being written now.
    checkpoint: u64,
    /// In a writer on a cluster, the connection to the application.
    remote: Option<Remote>,
}

impl<U: Element, F: Send + Sync + 'static> Publish for CollectSink<U, F> {
    /// Runs at the start of each attempt. Removes the elements that were produced after the
    /// checkpoint that the job restores. An [`Epoch`] holds the current attempt, and the data that
    /// the sink's writers gave to one checkpoint.
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.collected
            .lock()
            // `restored` is that checkpoint's number, or 0 for a fresh start.
            .retain(|&(checkpoint, _)| checkpoint <= epoch.attempt.restored);
        Ok(())
    }

    /// Adds the elements that a writer on a cluster has sent.
    fn receive(&self, bytes: Vec<u8>) -> Result<()> {
        if let Some(codec) = self.codec {
            let (checkpoint, elements) = (codec.decode)(&bytes)?;
            self.collected.add(checkpoint, elements);
        }
        Ok(())
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static> Sink<T>
    for CollectSink<U, F>
{
    fn info(&self) -> SinkInfo {
        // `Memory` lets a cluster's writers send elements to the application. `Local` makes the
        // pipeline fail validation on a cluster.
        let reach = if self.codec.is_some() {
            Reach::Memory
        } else {
            Reach::Local
        };
        SinkInfo {
            applies_retractions: self.applies_retractions,
            reach,
            ..SinkInfo::default()
        }
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(Self {
            collected: self.collected.clone(),
            applies_retractions: self.applies_retractions,
            convert: self.convert.clone(),
            codec: self.codec,
            // Attempts and checkpoints share one sequence of numbers, so an attempt's first
            // checkpoint has the number after the attempt's.
            checkpoint: attempt.number + 1,
            remote: attempt.remote.clone(),
        }))
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Send> Writer<T> for CollectSink<U, F> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        let elements = (self.convert)(batch);
        if elements.is_empty() {
            return Ok(());
        }
        if let Some(remote) = &self.remote
            && let Some(codec) = self.codec
        {
            let bytes = (codec.encode)(&(self.checkpoint, elements))?;
            remote.relay(bytes)?;
        } else {
            self.collected.add(self.checkpoint, elements);
        }
        Ok(())
    }

    /// Runs when a checkpoint's barrier reaches the writer. The next checkpoint covers what
    /// follows.
    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.checkpoint = snapshot.barrier.id + 1;
        Ok(())
    }
}

/// Returns a closure that converts one worker's batches to records, and tracks the script step.
fn recorder<T>() -> impl FnMut(Batch<T>) -> Vec<Recorded<T>> + Clone {
    let mut step = 0;
    move |batch| {
        let mut input = Cursor::from(batch);
        let mut records = Vec::new();
        loop {
            // Record the elements up to the next control message.
            for (row, value) in input.run().zip(&mut input.values) {
                let pane = Pane::of(value, &input.columns, row);
                records.push(Recorded { step, pane });
            }
            match input.take_control_message() {
                Some(ControlMessage::Step(number)) => step = number as usize,
                Some(_) => {}
                None => break records,
            }
        }
    }
}

impl<T: Element> PCollection<T> {
    /// Adds a [`CollectSink`] step with the given name.
    #[track_caller]
    fn collect_as<U: Element>(
        self,
        name: &str,
        applies_retractions: bool,
        codec: Option<RelayCodec<U>>,
        convert: impl FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static,
    ) -> Collected<U> {
        let collected = Collected(Arc::default());
        let sink = CollectSink {
            collected: collected.clone(),
            applies_retractions,
            convert,
            codec,
            checkpoint: 0,
            remote: None,
        };
        self.write_as(name, sink);
        collected
    }

    /// Keeps the elements in memory, so that the application can take them after the job has run.
    ///
    /// The elements are serialized only if the job runs on a cluster.
    #[track_caller]
    pub fn collect(self) -> Collected<T>
    where
        T: Serialize + DeserializeOwned,
    {
        self.collect_as("collect", false, Some(RelayCodec::new()), |batch| {
            batch.values
        })
    }

    /// Works like [`collect`](Self::collect) for elements that cannot be deserialized, such as
    /// `&str`. The pipeline fails validation on a cluster.
    #[track_caller]
    pub fn collect_local(self) -> Collected<T> {
        self.collect_as("collect", false, None, |batch| batch.values)
    }

    /// Keeps every element and retraction (a copy that cancels an earlier element) in memory,
    /// together with its pane and the step of the test script that caused it.
    #[track_caller]
    pub fn record(self) -> Collected<Recorded<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.collect_as("record", true, Some(RelayCodec::new()), recorder())
    }

    /// Works like [`record`](Self::record) for elements that cannot be serialized. The pipeline
    /// fails validation on a cluster.
    #[track_caller]
    pub fn record_local(self) -> Collected<Recorded<T>> {
        self.collect_as("record", true, None, recorder())
    }
}
