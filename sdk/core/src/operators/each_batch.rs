//! The operator behind the element-wise steps.

use std::sync::Arc;

use crate::error::Result;
use crate::graph::StepBody;
use crate::graph::operator::{Context, Flow, Operator};
use crate::model::batch::AnyBatch;

/// An operator that applies a function to each batch (a group of elements that moves between
/// operators as a unit). The function is type-erased, so a binary contains only one copy of this
/// operator's code.
#[derive(Clone)]
pub(crate) struct EachBatch(Arc<dyn Fn(AnyBatch) -> Result<AnyBatch> + Send + Sync>);

impl EachBatch {
    pub(crate) fn new(
        function: impl Fn(AnyBatch) -> Result<AnyBatch> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(function))
    }

    /// Returns a `StepBody` (the description of how a step runs) for a step that runs this operator
    /// on the same thread as the previous step, without a shuffle.
    pub(crate) fn into_body(self) -> StepBody {
        StepBody::Fused(Arc::new(move |_| Ok(Box::new(self.clone()))))
    }
}

impl Operator for EachBatch {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        // The result goes to output 0, and `Ready` asks the runner for the next batch.
        cx.emit(0, (self.0)(batch)?);
        Ok(Flow::Ready)
    }
}
