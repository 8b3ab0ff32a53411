//! The checksum of a result: the wrapping sum of its rows' hashes, so that their order plays no part.

use panewise::batch::Batch;
use panewise::checkpoint::Attempt;
use panewise::metrics::{Counter, Reading};
use panewise::runner::Report;
use panewise::sink::{Publish, Sink, Writer};
use panewise::{Pipeline, Result};

/// The first output of SplitMix64 from the seed `x`.
#[inline]
pub fn mix(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// 64-bit FNV-1a, which stands for a text field in a row.
#[inline]
pub fn fnv(text: &str) -> u64 {
    text.bytes().fold(0xCBF2_9CE4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
    })
}

/// The hash of one row of a result.
pub fn hash_row<const N: usize>(fields: [u64; N]) -> u64 {
    fields.into_iter().fold(0, |hash, field| mix(hash ^ field))
}

/// A sink for the hashes of rows. It keeps their number and sum as metrics, which add up over a cluster's workers too.
#[derive(Clone)]
pub(crate) struct Digest([Counter; 2]);

const METRICS: [&str; 2] = ["rows", "checksum"];

impl Digest {
    pub(crate) fn new(pipeline: &Pipeline) -> Self {
        Self(METRICS.map(|name| pipeline.counter(name)))
    }

    /// The number of rows, and the checksum.
    pub(crate) fn totals(report: &Report) -> [u64; 2] {
        METRICS.map(|name| {
            if let Reading::Counter(total) = report.metrics[name] {
                total
            } else {
                0
            }
        })
    }
}

impl Publish for Digest {}

impl Sink<u64> for Digest {
    fn writer(&self, _: &Attempt) -> Result<Box<dyn Writer<u64>>> {
        Ok(Box::new(self.clone()))
    }
}

impl Writer<u64> for Digest {
    fn write(&mut self, batch: Batch<u64>) -> Result<()> {
        self.0[0].add(batch.values.len() as u64);
        self.0[1].add(batch.values.into_iter().fold(0, u64::wrapping_add));
        Ok(())
    }
}
