//! The revision of the rules by which a job's state was derived from its input.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// The revision of the state that a running job holds, from [`Pipeline::state_revision`].
///
/// A release of Panewise may change how a step derives keys or stored values from its input. Each
/// such set of rules has a number, called its revision. Stored state would no longer match its keys
/// under other rules, so a job keeps the revision that it first started with, through all of its
/// checkpoints, and the step follows the rules of that revision.
///
/// A restore sets the revision before any element is processed, so read the revision while
/// processing, not while building the pipeline.
///
/// [`Pipeline::state_revision`]: crate::Pipeline::state_revision
#[derive(Clone, Debug)]
pub struct StateRevision(Arc<AtomicU32>);

impl StateRevision {
    /// The revision of a job that starts without a checkpoint.
    pub const CURRENT: u32 = 1;

    /// Returns the revision.
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    /// Sets the revision to that of a checkpoint which is being restored. Only a runner calls this.
    #[doc(hidden)]
    pub fn set(&self, revision: u32) {
        self.0.store(revision, Ordering::Relaxed);
    }
}

impl Default for StateRevision {
    fn default() -> Self {
        Self(Arc::new(AtomicU32::new(Self::CURRENT)))
    }
}
