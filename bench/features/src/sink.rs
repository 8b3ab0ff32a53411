//! Computes the checksum of a pipeline's output. The pipeline emits a hash for each output row, and
//! the checksum is the wrapping sum of those hashes.

use panewise::batch::Batch;
use panewise::checkpoint::Attempt;
use panewise::metrics::{Counter, Reading};
use panewise::runner::Report;
use panewise::sink::{Publish, Sink, Writer};
use panewise::{PCollection, Pipeline, Result};

use crate::digest::Digest;

/// Turns the retraction of a hash into an ordinary element with the negated hash, which cancels the
/// retracted hash in the checksum.
pub(crate) fn signed(hashes: PCollection<u64>) -> PCollection<u64> {
    // `with_panes` makes each element, and each retraction, an ordinary element that has a flag.
    hashes.with_panes().map(|pane| {
        if pane.retraction {
            pane.value.wrapping_neg()
        } else {
            pane.value
        }
    })
}

/// A sink for the hashes of rows, which keeps their number and their sum in two counters.
#[derive(Clone)]
pub(crate) struct DigestSink([Counter; 2]);

const METRICS: [&str; 2] = ["rows", "checksum"];

impl DigestSink {
    pub(crate) fn new(pipeline: &Pipeline) -> Self {
        Self(METRICS.map(|name| pipeline.counter(name)))
    }

    pub(crate) fn total(report: &Report) -> Digest {
        let [rows, checksum] = METRICS.map(|name| {
            if let Reading::Counter(total) = report.metrics[name] {
                total
            } else {
                0
            }
        });
        Digest { rows, checksum }
    }
}

// `Publish` is the SDK's trait for committing staged output. This sink stages nothing.
impl Publish for DigestSink {}

impl Sink<u64> for DigestSink {
    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<u64>>> {
        Ok(Box::new(self.clone()))
    }
}

impl Writer<u64> for DigestSink {
    fn write(&mut self, batch: Batch<u64>) -> Result<()> {
        self.0[0].add(batch.values.len() as u64);
        self.0[1].add(batch.values.into_iter().fold(0, u64::wrapping_add));
        Ok(())
    }
}
