//! The `for_each` and `discard` sinks, which call a closure on the workers.
//!
//! A sink has one `Writer` for each *worker* (parallel instance), and implements `Publish` for the
//! work that is done once for the whole sink. These sinks have no such work.

use std::sync::Arc;

use super::Written;
use crate::checkpoint::Attempt;
use crate::connector::sink::{Publish, Sink, SinkInfo, Writer};
use crate::element::Element;
use crate::error::Result;
use crate::graph::PCollection;
use crate::model::batch::Batch;

/// A sink that passes each batch to a closure. Each worker's writer is a clone of the sink.
#[derive(Clone)]
struct ClosureSink<F> {
    info: SinkInfo,
    write_batch: F,
}

impl<F: Send + Sync + 'static> Publish for ClosureSink<F> {}

impl<T, F: FnMut(Batch<T>) + Clone + Send + Sync + 'static> Sink<T> for ClosureSink<F> {
    fn info(&self) -> SinkInfo {
        self.info.clone()
    }

    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(self.clone()))
    }
}

impl<T, F: FnMut(Batch<T>) + Send> Writer<T> for ClosureSink<F> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        (self.write_batch)(batch);
        Ok(())
    }
}

impl<T: Element> PCollection<T> {
    /// Calls a closure with each element.
    ///
    /// Several workers may call the closure at the same time. While the closure blocks, the job
    /// waits. On a cluster, the closure runs in the cluster's processes, and not in the program
    /// that submitted the job.
    #[track_caller]
    pub fn for_each(self, consume: impl Fn(T) + Send + Sync + 'static) -> Written {
        let consume = Arc::new(consume);
        let write_batch = move |batch: Batch<T>| {
            for value in batch.values {
                consume(value);
            }
        };
        self.write_as(
            "for_each",
            ClosureSink {
                info: SinkInfo::default(),
                write_batch,
            },
        )
    }

    /// Drops all elements.
    ///
    /// A pipeline fails validation if it has a collection that no step reads. Call this method to
    /// state that a collection is unused on purpose.
    #[track_caller]
    pub fn discard(self) {
        let info = SinkInfo {
            // Accept an input with retractions (elements that cancel earlier elements).
            applies_retractions: true,
            discards: true,
            ..SinkInfo::default()
        };
        self.write_as(
            "discard",
            ClosureSink {
                info,
                write_batch: drop::<Batch<T>>,
            },
        );
    }
}
