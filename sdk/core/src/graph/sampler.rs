//! The functions behind the check that the user's closures between two groupings have not changed
//! since a checkpoint.
//!
//! A pane that was emitted before a restore can be retracted after the restore, and the closures
//! must turn the retraction into the same elements that they turned the pane into. So a checkpoint
//! stores a few sample panes, with digests (hashes) of the elements that those panes had become
//! when they reached the next grouping. A restore runs the samples through the closures again and
//! compares the digests.
//!
//! A *grouping* is a step that groups or combines by key and window. A *retraction* is a flagged
//! copy of an earlier pane, which cancels that pane downstream.

use xxhash_rust::xxh3::xxh3_64;

use crate::checkpoint::Encoded;
use crate::codec;
use crate::element::Data;
use crate::error::Result;
use crate::model::batch::{AnyBatch, Batch};
use crate::model::pane::Pane;

/// The batch size that a grouping uses when the runner will store its next output batch as a
/// sample.
pub(crate) const SAMPLE_PANES: usize = 16;

/// The type-erased functions that sample a grouping's batches.
#[derive(Clone, Copy)]
pub struct Sampler {
    /// Encodes a batch of the grouping's output.
    pub encode: fn(&AnyBatch) -> Result<Encoded>,
    /// Decodes a batch that `encode` wrote. Control messages, such as watermarks, are not kept.
    pub decode: fn(&Encoded) -> Result<AnyBatch>,
    /// Returns the digest of a batch of the grouping's input. Each element is hashed together with
    /// its event time, and the hashes are added with wrapping.
    pub digest: fn(&AnyBatch) -> Result<u64>,
}

impl Sampler {
    /// Returns the sampler for a grouping with these input and output element types.
    pub(crate) fn new<In: Data, Out: Data>() -> Self {
        Self {
            encode: |batch| {
                let values = batch.values::<Out>().iter().enumerate();
                let panes: Vec<_> = values
                    .map(|(row, value)| Pane::of(value, &batch.columns, row))
                    .collect();
                Encoded::new(&panes)
            },
            decode: |encoded| {
                let mut batch = Batch::default();
                for pane in encoded.decode::<Vec<Pane<Out>>>()? {
                    pane.append_to(&mut batch);
                }
                Ok(batch.into())
            },
            digest: |batch| {
                let mut sum = 0_u64;
                for (row, value) in batch.values::<In>().iter().enumerate() {
                    let micros = batch.columns.time(row).as_micros();
                    let bytes = codec::encode(&(value, micros))?;
                    sum = sum.wrapping_add(xxh3_64(&bytes));
                }
                Ok(sum)
            },
        }
    }
}
