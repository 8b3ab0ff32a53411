//! The typed parts of the check that the closures between two groupings are what they were.
//!
//! A pane from before a restore is retracted after it, and the retraction must become what the pane did. So a
//! checkpoint keeps a few panes with digests of what reached the next grouping, and a restore tries them again.

use xxhash_rust::xxh3::xxh3_64;

use crate::checkpoint::Encoded;
use crate::codec;
use crate::element::Data;
use crate::error::Result;
use crate::model::batch::{AnyBatch, Batch};
use crate::model::pane::Pane;

/// The size at which a grouper cuts a batch that is wanted as a sample.
pub(crate) const PANES: usize = 16;

/// The means to sample a grouping's batches without knowing their types.
#[derive(Clone, Copy)]
pub struct Sampler {
    /// Encodes a batch of its output.
    pub encode: fn(&AnyBatch) -> Result<Encoded>,
    /// The batch again, without its marks.
    pub decode: fn(&Encoded) -> Result<AnyBatch>,
    /// The wrapping sum of a hash of each element and its time, in a batch of its input.
    pub digest: fn(&AnyBatch) -> Result<u64>,
}

impl Sampler {
    pub(crate) fn new<In: Data, Out: Data>() -> Self {
        Self {
            encode: |batch| {
                let values = batch.values::<Out>().iter().enumerate();
                Encoded::new(&Vec::from_iter(
                    values.map(|(row, value)| Pane::of(value, &batch.columns, row)),
                ))
            },
            decode: |encoded| {
                let mut batch = Batch::default();
                encoded
                    .decode::<Vec<Pane<Out>>>()?
                    .into_iter()
                    .for_each(|pane| pane.append_to(&mut batch));
                Ok(batch.into())
            },
            digest: |batch| {
                batch
                    .values::<In>()
                    .iter()
                    .enumerate()
                    .try_fold(0_u64, |sum, (row, value)| {
                        Ok(sum.wrapping_add(xxh3_64(&codec::encode(&(
                            value,
                            batch.columns.time(row).as_micros(),
                        ))?)))
                    })
            },
        }
    }
}
