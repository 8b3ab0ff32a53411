//! Where elements end.
//!
//! A [`Sink`] makes a [`Writer`] for each worker. If the whole job succeeds, every sink is sealed and then
//! every sink is committed. Otherwise every sink is aborted.

mod memory;
mod view;

use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::batch::{AnyBatch, Batch};
use crate::collection::PCollection;
use crate::element::Element;
use crate::error::Result;
use crate::graph::{Body, Factory, Kind};
use crate::operator::{Context, Flow, Operator};

pub use memory::{Collected, OutputStream, Recorded};
pub use view::View;

/// An output of a pipeline.
///
/// ```
/// use panewise::batch::Batch;
/// use panewise::prelude::*;
/// use panewise::sink::{Publish, Sink, Writer};
/// use std::sync::mpsc::{Sender, channel};
///
/// #[derive(Clone)]
/// struct Channel(Sender<Vec<u32>>);
///
/// impl Publish for Channel {}
///
/// impl Sink<u32> for Channel {
///     fn writer(&self) -> panewise::Result<Box<dyn Writer<u32>>> {
///         Ok(Box::new(self.clone()))
///     }
/// }
///
/// impl Writer<u32> for Channel {
///     fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
///         self.0.send(batch.values).map_err(panewise::Error::failed)
///     }
/// }
///
/// let (sender, batches) = channel();
/// let pipeline = Pipeline::new();
/// pipeline.create([7]).write(Channel(sender));
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(Vec::from_iter(batches.try_iter().flatten()), [7]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait Sink<T>: Publish {
    /// What sort of output it is.
    fn info(&self) -> SinkInfo {
        SinkInfo::default()
    }

    /// A writer for one worker.
    fn writer(&self) -> Result<Box<dyn Writer<T>>>;
}

/// What a sink does once for the whole job, whatever its elements are.
pub trait Publish: Send + Sync + 'static {
    /// Runs before any input is read, so it is the place to fail for an output that cannot be written.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Every writer has finished: make the output durable, but not yet visible. Whatever can fail belongs here.
    fn seal(&self) -> Result<()> {
        Ok(())
    }

    /// Every sink is sealed: make the output visible.
    fn commit(&self) -> Result<()> {
        Ok(())
    }

    /// The job has failed or been stopped: remove what is not visible yet.
    fn abort(&self) {}
}

/// Writes one worker's share of an output.
pub trait Writer<T>: Send {
    /// Takes a batch, which may hold marks alone.
    fn write(&mut self, batch: Batch<T>) -> Result<()>;

    /// Whether it can take another batch, or finish. Until then the steps before it wait.
    fn poll_ready(&mut self, _waker: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// There are no more batches.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What the planner needs to know about a sink.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SinkInfo {
    /// Whether its writers look at the signs of their batches. If not, retractions are refused.
    pub applies_retractions: bool,
    /// Whether it keeps what stands, so that several panes of one window are refused unless they retract.
    pub needs_retractions: bool,
    /// Whether the job waits for the host program to read it, which a program that waits for the job cannot.
    pub waits_for_host: bool,
    /// The place that it replaces, such as a file, which no other sink may name.
    pub target: Option<String>,
    /// Whether it throws its elements away, so that nothing is lost if the job ends early.
    pub discards: bool,
}

struct Writing<T> {
    sink: Arc<dyn Sink<T>>,
    writer: Option<Box<dyn Writer<T>>>,
}

impl<T: Element> Operator for Writing<T> {
    fn open(&mut self) -> Result<()> {
        self.writer = Some(self.sink.writer()?);
        Ok(())
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if let Some(writer) = &mut self.writer {
            writer.write(batch.typed()?)?;
        }
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        match self.writer.as_mut().map(|writer| writer.poll_ready(cx.waker)) {
            Some(Poll::Pending) => Ok(Flow::Pending),
            Some(Poll::Ready(ready)) => ready.map(|()| Flow::Ready),
            None => Ok(Flow::Ready),
        }
    }

    fn finish(&mut self) -> Result<()> {
        self.writer.take().map_or(Ok(()), |mut writer| writer.finish())
    }
}

impl<T: Element> PCollection<T> {
    #[track_caller]
    pub(crate) fn write_as(self, name: &str, sink: impl Sink<T>) {
        let (info, sink) = (sink.info(), Arc::new(sink));
        let publish: Arc<dyn Publish> = sink.clone();
        let factory: Factory = Arc::new(move |_| Ok(Box::new(Writing { sink: sink.clone(), writer: None })));
        self.add_step(name, Kind::Sink(info), 0, Body::Sink(factory, publish));
    }

    /// Sends the elements to a sink.
    #[track_caller]
    pub fn write(self, sink: impl Sink<T>) {
        self.write_as("write", sink);
    }
}
