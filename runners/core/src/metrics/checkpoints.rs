//! The counts of a job's checkpoints.

use std::time::Duration;

/// What one run has done with checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckpointReport {
    /// The checkpoint that it last resumed from.
    pub resumed_from: Option<u64>,
    /// How long it took to load that.
    pub restore_time: Duration,
    /// How often it has restarted.
    pub restarts: u32,
    /// How many checkpoints it has taken.
    pub count: u64,
    /// How many could not be stored or committed.
    pub failures: u64,
    /// The number of the latest.
    pub latest: Option<u64>,
    /// The bytes that the latest wrote.
    pub latest_bytes: u64,
    /// The bytes that they all wrote.
    pub total_bytes: u64,
    /// The longest that a worker has been kept from its input by taking a snapshot.
    pub longest_pause: Duration,
}

impl CheckpointReport {
    pub fn resumed(&mut self, id: u64, time: Duration) {
        if id > 0 {
            (self.resumed_from, self.restore_time) = (Some(id), time);
        }
    }

    pub fn took(&mut self, id: u64, bytes: u64, pause: Duration) {
        (self.count, self.latest, self.latest_bytes) = (self.count + 1, Some(id), bytes);
        (self.total_bytes, self.longest_pause) =
            (self.total_bytes + bytes, self.longest_pause.max(pause));
    }
}
