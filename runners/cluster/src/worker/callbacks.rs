//! A worker's commit callbacks, which are functions that run once a checkpoint is stored, for
//! example to acknowledge messages to a broker.
//!
//! A *worker* runs one parallel instance of a stage (a chain of steps between two shuffles). The
//! *engine* is the cluster system that runs the job, such as Flink.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use panewise_runner::sync::lock;
use panewise_sdk::checkpoint::CommitCallback;
use panewise_sdk::{Error, Result, StepLabel};

/// The callbacks that wait for a checkpoint to be stored. Clones share them, so another thread can
/// run them while the worker goes on.
#[derive(Clone, Default)]
pub struct CommitCallbacks(Arc<Mutex<VecDeque<Waiting>>>);

struct Waiting {
    /// The engine's number of the first checkpoint whose barrier came after the callback was added.
    checkpoint: u64,
    step: StepLabel,
    callback: CommitCallback,
}

impl CommitCallbacks {
    pub(super) fn add(&self, checkpoint: u64, step: StepLabel, callback: CommitCallback) {
        lock(&self.0).push_back(Waiting {
            checkpoint,
            step,
            callback,
        });
    }

    /// Takes the engine's notice that a checkpoint is stored, and runs the callbacks that wait for
    /// this checkpoint or an earlier one.
    pub fn checkpoint_stored(&self, checkpoint: u64) -> Result<()> {
        let mut waiting = lock(&self.0);
        let count = waiting
            .iter()
            .take_while(|waiting| waiting.checkpoint <= checkpoint)
            .count();
        let due: Vec<Waiting> = waiting.drain(..count).collect();
        drop(waiting);
        for Waiting { step, callback, .. } in due {
            Error::catch(callback).map_err(|error| error.in_step(&step))?;
        }
        Ok(())
    }
}
