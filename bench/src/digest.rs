//! The checksum of a workload's result. The checksum is the wrapping sum of the hashes of all rows,
//! so it does not depend on the order of the rows.

use panewise::batch::Batch;
use panewise::checkpoint::Attempt;
use panewise::metrics::{Counter, Reading};
use panewise::runner::Report;
use panewise::sink::{Publish, Sink, Writer};
use panewise::{Pipeline, Result};

/// Hashes a number. The hash is the first output of the generator SplitMix64 with the seed `x`.
#[inline]
pub fn mix(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Hashes text with 64-bit FNV-1a. This hash stands for a text field in [`hash_row`].
#[inline]
pub fn fnv(text: &str) -> u64 {
    text.bytes().fold(0xCBF2_9CE4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
    })
}

/// Returns the hash of one row of a result.
pub fn hash_row<const N: usize>(fields: [u64; N]) -> u64 {
    fields.into_iter().fold(0, |hash, field| mix(hash ^ field))
}

/// The name of the counter of rows.
const ROWS_METRIC: &str = "rows";
/// The name of the counter that holds the checksum.
const CHECKSUM_METRIC: &str = "checksum";

/// A sink for the hashes of rows. It keeps the number of hashes and their sum in counters, because
/// counters are also added up over the worker processes of a cluster.
#[derive(Clone)]
pub(crate) struct DigestSink {
    rows: Counter,
    checksum: Counter,
}

impl DigestSink {
    pub(crate) fn new(pipeline: &Pipeline) -> Self {
        Self {
            rows: pipeline.counter(ROWS_METRIC),
            checksum: pipeline.counter(CHECKSUM_METRIC),
        }
    }
}

/// The totals of a [`DigestSink`] at the end of a run.
pub(crate) struct Digest {
    pub(crate) rows: u64,
    pub(crate) checksum: u64,
}

impl Digest {
    pub(crate) fn from_report(report: &Report) -> Self {
        let counter = |name: &str| match report.metrics[name] {
            Reading::Counter(total) => total,
            _ => 0,
        };
        Self {
            rows: counter(ROWS_METRIC),
            checksum: counter(CHECKSUM_METRIC),
        }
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
        self.rows.add(batch.values.len() as u64);
        self.checksum
            .add(batch.values.into_iter().fold(0, u64::wrapping_add));
        Ok(())
    }
}
