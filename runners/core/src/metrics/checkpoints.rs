//! Statistics about a job's checkpoints.
//!
//! A *run* is one execution of the program, including any automatic restarts after failures. A
//! *worker* is one parallel instance of a stage (a chain of steps between two shuffles).

use std::time::Duration;

/// Statistics of the checkpoints of one run of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckpointReport {
    /// The checkpoint that the run last resumed from.
    pub resumed_from: Option<u64>,
    /// How long that checkpoint took to load.
    pub restore_time: Duration,
    /// How many times the run has restarted after a failure.
    pub restarts: u32,
    /// How many checkpoints the run has taken.
    pub count: u64,
    /// How many checkpoints could not be stored or committed.
    pub failures: u64,
    /// The number of the latest checkpoint.
    pub latest: Option<u64>,
    /// The bytes that the latest checkpoint wrote.
    pub latest_bytes: u64,
    /// The bytes that all the run's checkpoints wrote.
    pub total_bytes: u64,
    /// The longest time for which taking a snapshot has kept a worker from its input.
    pub longest_pause: Duration,
}

impl CheckpointReport {
    /// Records that checkpoint `id` was restored in `time`. An `id` of 0 means that the job started
    /// from scratch.
    pub fn record_restore(&mut self, id: u64, time: Duration) {
        if id > 0 {
            self.resumed_from = Some(id);
            self.restore_time = time;
        }
    }

    /// Records a checkpoint that wrote `bytes`, and that paused a worker for `pause` at most.
    pub(crate) fn record_checkpoint(&mut self, id: u64, bytes: u64, pause: Duration) {
        self.count += 1;
        self.latest = Some(id);
        self.latest_bytes = bytes;
        self.total_bytes += bytes;
        self.longest_pause = self.longest_pause.max(pause);
    }
}
