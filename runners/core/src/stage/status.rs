//! How a stage publishes its status to its probe.

use std::sync::atomic::Ordering::Relaxed;

use panewise_sdk::Error;
use panewise_sdk::status::OperatorStatus;

use super::Stage;
use crate::metrics::probe::BLOCKED;
use crate::sync::lock;

impl Stage {
    /// Says that it cannot send, since a receiver is behind.
    pub(crate) fn note_blocked(&self) {
        self.probe.doing.store(BLOCKED, Relaxed);
    }

    /// Has its operators show themselves, if the job's diagnosis has asked for that. Call it whenever the stage's task is woken.
    pub fn answer(&mut self) {
        if self.probe.wants_status.load(Relaxed) {
            self.probe.wants_status.store(false, Relaxed);
            self.look();
        }
    }

    pub fn look(&mut self) {
        for (node, operator) in self.nodes.iter_mut().zip(&self.probe.nodes) {
            let mut status = OperatorStatus::default();
            // A source's summary is user code, and a fault there must not end the job.
            _ = Error::catch(|| {
                node.operator.report_status(&mut status);
                Ok(())
            });
            *lock(&operator.status) = status;
        }
    }
}
