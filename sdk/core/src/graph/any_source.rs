//! A source without its element and split types.

use std::sync::Arc;

use super::{OperatorFactory, StepBody};
use crate::codec::Encoded;
use crate::connector::source::SplitRequest;
use crate::error::Result;

/// A [`Source`](crate::source::Source) whose types are erased, as a planner uses it.
pub trait AnySource: Send + Sync {
    /// Divides the input among at most `parallelism` instances. Returns how many, and their factory.
    /// An `ordered` bounded input is read by one.
    fn divide(self: Arc<Self>, request: SplitRequest) -> Result<(usize, OperatorFactory)>;

    /// The items of a checkpoint before any input, from which instances in several processes get the same splits.
    fn begin(&self, request: SplitRequest) -> Result<Vec<Encoded>>;

    /// Brings the items that its instances gave to a checkpoint up to date with the input.
    fn update(&self, items: &[Encoded], request: SplitRequest) -> Result<Vec<Encoded>>;

    /// The body of a step that reshuffles its elements.
    fn reshuffle(&self) -> StepBody;

    /// See [`Source::close`](crate::source::Source::close).
    fn job_ended(&self);
}
