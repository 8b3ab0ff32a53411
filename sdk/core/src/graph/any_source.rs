//! The type-erased interface through which a planner uses a source.
//!
//! The *planner* is the code that turns a graph into the parallel operator instances that a runner
//! executes. A *split* is a part of the input that one reader reads. A *list-state item* is a value
//! that a checkpoint stores for a step and not for a key, as in Flink's union list state. A source
//! stores one item for each split.

use std::sync::Arc;

use super::{OperatorFactory, StepBody};
use crate::codec::Encoded;
use crate::connector::source::SplitRequest;
use crate::error::Result;

/// A [`Source`](crate::source::Source) whose types are erased, as a planner uses it.
pub trait AnySource: Send + Sync {
    /// Divides the input among at most `request.parallelism` operator instances. Returns the number
    /// of instances, and the factory that builds each instance's operator. If `request.ordered` is
    /// set, because the order of the elements matters, a bounded input is read by one instance.
    fn divide(self: Arc<Self>, request: SplitRequest) -> Result<(usize, OperatorFactory)>;

    /// Returns the initial splits as a checkpoint's list-state items. When a job runs in several
    /// processes, each process restores these items, so that all the processes agree on the splits.
    fn begin(&self, request: SplitRequest) -> Result<Vec<Encoded>>;

    /// Updates the splits in a checkpoint's list-state items to match the input as it is now, which
    /// may have gained splits since the checkpoint.
    fn update(&self, items: &[Encoded], request: SplitRequest) -> Result<Vec<Encoded>>;

    /// Returns the operator factories of a step that spreads the source's elements over parallel
    /// instances.
    fn reshuffle(&self) -> StepBody;

    /// Tells the source that the job has ended, by calling
    /// [`Source::close`](crate::source::Source::close).
    fn job_ended(&self);
}
