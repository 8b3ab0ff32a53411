//! References to the rows of a columnar batch, such as an Arrow record batch.
//!
//! A collection of [`RowRef`]s is how columnar data travels through a pipeline. Each reference is
//! an ordinary element, so it has its own event time, window, pane and retraction flag, and
//! watermarks fall between the same rows as they would for any other element type. A transform that
//! works on whole columns divides the references into [runs](RowRef::runs), which are consecutive
//! references to the same batch.

use std::sync::Arc;

/// One row of a shared columnar batch of type `B`.
#[derive(Debug)]
pub struct RowRef<B> {
    batch: Arc<B>,
    index: u32,
}

// A derived implementation would require `B: Clone`.
impl<B> Clone for RowRef<B> {
    fn clone(&self) -> Self {
        Self {
            batch: Arc::clone(&self.batch),
            index: self.index,
        }
    }
}

impl<B> RowRef<B> {
    /// Returns a reference to each of the first `count` rows of a batch.
    pub fn all_of(batch: B, count: usize) -> impl ExactSizeIterator<Item = Self> {
        let batch = Arc::new(batch);
        (0..count as u32).map(move |index| Self {
            batch: Arc::clone(&batch),
            index,
        })
    }

    /// Returns the batch that holds the row.
    #[inline]
    pub fn batch(&self) -> &B {
        &self.batch
    }

    /// Returns the row's position in its batch.
    #[inline]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// Divides references into the longest runs that each refer to one batch. No run is empty.
    pub fn runs(rows: &[Self]) -> impl Iterator<Item = &[Self]> {
        rows.chunk_by(|a, b| Arc::ptr_eq(&a.batch, &b.batch))
    }
}
