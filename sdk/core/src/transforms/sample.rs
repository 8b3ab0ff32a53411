//! The `sample` transform, which keeps a deterministic fraction of the elements.

use xxhash_rust::xxh3::xxh3_64;

use crate::codec;
use crate::element::Data;
use crate::graph::PCollection;

/// Hashes bytes to a number that is at least 0 and less than 1.
fn hash_to_fraction(bytes: &[u8]) -> f64 {
    // An `f64` holds 53 bits exactly, so use the top 53 bits of the hash.
    (xxh3_64(bytes) >> 11) as f64 / (1_u64 << 53) as f64
}

impl<T: Data> PCollection<T> {
    /// Keeps approximately `fraction` of the elements, where `fraction` is between 0 and 1.
    ///
    /// A hash of the element decides whether it is kept. The decision is therefore the same in
    /// every run, for equal elements, and for an element and its retraction (the copy that later
    /// cancels it).
    ///
    /// To keep a fixed number of elements, use the [`Sample`](crate::combine::Sample) combiner.
    #[track_caller]
    pub fn sample(self, fraction: f64) -> Self {
        let sample = self.try_filter(move |element| {
            codec::encode(element).map(|bytes| hash_to_fraction(&bytes) < fraction)
        });
        if !(0.0..=1.0).contains(&fraction) {
            sample.pipeline.builder().add_validation_error(
                sample.port.step,
                "invalid",
                format!("the fraction {fraction} is out of range"),
                "use a fraction from 0 to 1",
            );
        }
        sample
    }
}
