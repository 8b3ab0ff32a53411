//! The methods that add a source to a pipeline, and the sources that need no I/O.

mod backfill;
mod from_iter;
mod script;
mod stream;
mod test_stream;
mod ticks;
mod timed;

use std::sync::Arc;

use crate::connector::source::{Reject, Source};
use crate::element::Element;
use crate::graph::{Kind, PCollection, Pipeline, StepBody};

pub use backfill::Backfill;
pub use from_iter::{FromIter, TakeOnce};
pub use script::{Input, Inputs, Script};
pub use stream::FromStream;
pub use test_stream::{ScriptStep, TestStream, at};
pub use ticks::Ticks;
pub use timed::{SourceExt, Timed};

impl Pipeline {
    /// Adds a source step and returns its index. `outputs` is 2 if the step has an output for
    /// rejects (records that cannot be decoded), and 1 otherwise.
    #[track_caller]
    fn add_source<S: Source>(&self, name: &str, source: S, outputs: usize) -> usize {
        let kind = Kind::Source(source.info());
        let body = StepBody::Source(Arc::new(source));
        self.builder().add(name, kind, Vec::new(), outputs, body)
    }

    /// Reads a source. A record that cannot be decoded fails the job.
    #[track_caller]
    pub fn read<S: Source>(&self, source: S) -> PCollection<S::Item> {
        PCollection::at(self, self.add_source("read", source, 1), 0)
    }

    /// Reads a source without failing on bad records. Returns the elements, and a second collection
    /// with the records that could not be decoded.
    #[track_caller]
    pub fn read_with_rejects<S: Source>(
        &self,
        source: S,
    ) -> (PCollection<S::Item>, PCollection<Reject>) {
        let step = self.add_source("read", source, 2);
        let elements = PCollection::at(self, step, 0);
        let rejects = PCollection::at(self, step, 1);
        (elements, rejects)
    }

    /// Creates a bounded collection from an iterator. The iterator is consumed lazily, as the job
    /// runs.
    #[track_caller]
    pub fn create<I>(&self, items: I) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
    {
        PCollection::at(self, self.add_source("create", FromIter::new(items), 1), 0)
    }
}
