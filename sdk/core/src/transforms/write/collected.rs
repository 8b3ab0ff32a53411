//! Sinks that keep elements for the host program.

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

/// The elements that a job has produced so far in this run. They are complete once it has succeeded.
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

    fn add(&self, (checkpoint, new): Covered<T>) {
        let mut elements = self.elements();
        match elements.last_mut() {
            Some((covering, last)) if *covering == checkpoint => last.extend(new),
            _ => elements.push((checkpoint, new)),
        }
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

/// An element, with the step of a [`TestStream`](crate::source::TestStream) that caused it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recorded<T> {
    /// The position of the step, from 0. The end of the input comes after the last. Behind several
    /// groupings it is the least that their inputs had reached.
    pub step: usize,
    /// The element.
    pub pane: Pane<T>,
}

/// How elements come back from a cluster.
type Coder<U> = (
    fn(&Covered<U>) -> Result<Vec<u8>>,
    fn(&[u8]) -> Result<Covered<U>>,
);

fn coder<U: Serialize + DeserializeOwned>() -> Option<Coder<U>> {
    Some((codec::encode, codec::decode))
}

/// A sink, and each of its writers, that keeps what a closure makes of the batches.
struct Collecting<U, F> {
    collected: Collected<U>,
    applies_retractions: bool,
    convert: F,
    coder: Option<Coder<U>>,
    checkpoint: u64,
    remote: Option<Remote>,
}

impl<U: Element, F: Send + Sync + 'static> Publish for Collecting<U, F> {
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.collected
            .elements()
            .retain(|&(checkpoint, _)| checkpoint <= epoch.attempt.restored);
        Ok(())
    }

    fn receive(&self, bytes: Vec<u8>) -> Result<()> {
        self.coder
            .iter()
            .try_for_each(|(_, decode)| decode(&bytes).map(|new| self.collected.add(new)))
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static> Sink<T>
    for Collecting<U, F>
{
    fn info(&self) -> SinkInfo {
        let reach = if self.coder.is_some() {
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
        let (collected, convert, remote) = (
            self.collected.clone(),
            self.convert.clone(),
            attempt.remote.clone(),
        );
        Ok(Box::new(Self {
            collected,
            convert,
            checkpoint: attempt.number + 1,
            remote,
            ..*self
        }))
    }
}

impl<T, U: Element, F: FnMut(Batch<T>) -> Vec<U> + Send> Writer<T> for Collecting<U, F> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        let new = (self.checkpoint, (self.convert)(batch));
        match self.remote.as_ref().zip(self.coder) {
            _ if new.1.is_empty() => {}
            Some((remote, (encode, _))) => remote.relay(encode(&new)?)?,
            None => self.collected.add(new),
        }
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.checkpoint = snapshot.barrier.id + 1;
        Ok(())
    }
}

/// Turns one worker's batches into records.
fn recorder<T>() -> impl FnMut(Batch<T>) -> Vec<Recorded<T>> + Clone {
    let mut step = 0;
    move |batch| {
        let (mut input, mut records) = (Cursor::from(batch), Vec::new());
        loop {
            let run = input.run().zip(&mut input.values);
            records.extend(run.map(|(row, value)| Recorded {
                step,
                pane: Pane::of(value, &input.columns, row),
            }));
            match input.take_mark() {
                Some(ControlMessage::Step(number)) => step = number as usize,
                Some(_) => {}
                None => break records,
            }
        }
    }
}

impl<T: Element> PCollection<T> {
    #[track_caller]
    fn collect_as<U: Element>(
        self,
        name: &str,
        applies_retractions: bool,
        coder: Option<Coder<U>>,
        convert: impl FnMut(Batch<T>) -> Vec<U> + Clone + Send + Sync + 'static,
    ) -> Collected<U> {
        let all = Collected(Arc::default());
        let collected = all.clone();
        self.write_as(
            name,
            Collecting {
                collected,
                applies_retractions,
                convert,
                coder,
                checkpoint: 0,
                remote: None,
            },
        );
        all
    }

    /// Keeps the elements in memory, for the program to take after the job. They are encoded only if they come from a cluster.
    #[track_caller]
    pub fn collect(self) -> Collected<T>
    where
        T: Serialize + DeserializeOwned,
    {
        self.collect_as("collect", false, coder(), |batch| batch.values)
    }

    /// As [`collect`](Self::collect), for a type without serde, such as `&str`. A cluster refuses it.
    #[track_caller]
    pub fn collect_local(self) -> Collected<T> {
        self.collect_as("collect", false, None, |batch| batch.values)
    }

    /// Keeps every pane and retraction in memory, with the script step that caused it.
    #[track_caller]
    pub fn record(self) -> Collected<Recorded<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.collect_as("record", true, coder(), recorder())
    }

    /// As [`record`](Self::record), for a type without serde. A cluster refuses it.
    #[track_caller]
    pub fn record_local(self) -> Collected<Recorded<T>> {
        self.collect_as("record", true, None, recorder())
    }
}
