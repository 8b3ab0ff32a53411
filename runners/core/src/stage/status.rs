//! How a stage publishes its operators' statuses, such as their watermarks and state sizes, to its
//! probe.
//!
//! A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *probe*
//! is the shared memory in which a stage shows what it is doing. An *observer* is code that watches
//! a running job, such as the console behind `--ui`.

use std::sync::atomic::Ordering::Relaxed;

use panewise_sdk::Error;
use panewise_sdk::status::OperatorStatus;

use super::Stage;
use crate::metrics::probe::BLOCKED;
use crate::sync::lock;

impl Stage {
    /// Records that the stage cannot send, because a downstream instance's queue is full.
    pub(crate) fn record_blocked(&self) {
        self.probe.activity.store(BLOCKED, Relaxed);
    }

    /// Publishes the operators' statuses if an observer has asked for them. Call this whenever the
    /// stage's task is woken.
    pub(crate) fn publish_status_if_requested(&mut self) {
        if self.probe.wants_status.load(Relaxed) {
            self.probe.wants_status.store(false, Relaxed);
            self.publish_status();
        }
    }

    /// Publishes each operator's current status to its probe.
    pub fn publish_status(&mut self) {
        for (running, operator) in self.operators.iter_mut().zip(&self.probe.nodes) {
            let mut status = OperatorStatus::default();
            // A source's `report_status` may call user code, and a panic there must not end the
            // job.
            _ = Error::catch(|| {
                running.operator.report_status(&mut status);
                Ok(())
            });
            *lock(&operator.status) = status;
        }
    }
}
