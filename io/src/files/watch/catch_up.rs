//! Decides when a source that reads only what is new since the last run has caught up.
//!
//! The source normally *polls* (scans the files) once, so input that keeps arriving cannot prolong
//! the run. It polls again only while some input is *unsettled*: a file may be half written, half
//! rotated or on its way to another name.

use panewise_sdk::time::Timestamp;

use super::SETTLE_TIME;

/// The times of a run's polls.
#[derive(Default)]
pub(super) struct CatchUp {
    first_poll: Option<Timestamp>,
    /// Whether input that is still unsettled is left for the next run.
    has_waited_enough: bool,
}

impl CatchUp {
    pub(super) fn record_poll(&mut self, now: Timestamp) {
        let first_poll = *self.first_poll.get_or_insert(now);
        // A file that was complete at the first poll has settled well within this time.
        self.has_waited_enough = now >= first_poll + 2 * SETTLE_TIME;
    }

    /// Returns whether the run needs no further poll, once the files of the last have been read.
    pub(super) fn is_done(&self, is_unsettled: bool) -> bool {
        self.first_poll.is_some() && (!is_unsettled || self.has_waited_enough)
    }
}
