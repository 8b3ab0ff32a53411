//! The operators that several transforms share. A runner drives them through the `Operator` trait.

pub(crate) mod each_batch;
pub(crate) mod grouping;
pub(crate) mod keyed;
pub(crate) mod lateness;
pub(crate) mod progress;
pub(crate) mod reshuffle;
pub(crate) mod sink;
pub(crate) mod source;
pub(crate) mod too_late;
pub(crate) mod watermark_merger;
