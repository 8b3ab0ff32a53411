//! What every cluster runner of [Panewise](https://docs.rs/panewise) needs.
//!
//! A cluster runner puts a job on an *engine*, which is a cluster system such as Flink. The engine
//! starts processes, carries opaque records between them, aligns barriers, stores checkpoints and
//! restarts the job. The engine's own windows and watermarks are not used.
//!
//! ```text
//! Worker (one for each instance of a stage) -> Worker -> ... -> Leader -> Client (the submitting program)
//!    ^------------------------ commands --------------------------'
//! ```
//!
//! - A [`Worker`] drives one instance of a stage.
//! - The [`Leader`] drives the checkpoint protocol: it restores the job, starts the workers, builds
//!   each manifest and commits the sinks.
//! - The [`Client`] takes the job's metrics, and the output that comes back to the program.
//!
//! None of the three has a thread or a socket, so each acts only when it is called. The [`process`]
//! module runs a worker or the leader in a child process of the *host*, which is Panewise's code
//! inside the engine. The host and its child exchange messages called [frames](frame).
//!
//! # What an engine must do
//!
//! 1. Deliver the records from each sender to each receiver in order, as [`Transport`] describes.
//! 2. For a checkpoint, give each worker a barrier once the worker has all the records that its
//!    senders sent before their barriers. Give the leader its barrier last. Store what the leader
//!    returns, with each worker's [`KeyedStateStore`] as it was at its barrier. Checkpoints are
//!    numbered upwards from 1. One may be aborted at any point.
//! 3. Tell the leader and the workers when a checkpoint is stored. Such a notice may be late,
//!    repeated or lost, as long as some arrive before the next barrier does.
//! 4. Take a checkpoint soon whenever the leader [wants one](Leader::wants_checkpoint).
//! 5. When the leader [is finishing](Leader::is_finishing), end every input, and take checkpoints
//!    until the leader [has ended](Leader::has_ended).
//! 6. After any failure, start all workers and the leader again from the latest stored checkpoint.
//!
//! A *stage* is the steps between two shuffles. A *manifest* describes one checkpoint.

mod client;
pub mod frame;
#[cfg(feature = "jar")]
pub mod jar;
mod leader;
mod messages;
mod planning;
#[cfg(unix)]
pub mod process;
mod state_log;
mod worker;

pub use client::{Client, ClientLink, JobEvent};
pub use leader::{EngineCheckpoint, Leader};
pub use messages::{Destination, Transport, receiver_of};
pub use planning::{Layout, check_plan, tuning};
pub use state_log::KeyedStateStore;
pub use worker::{CommitCallbacks, Input, Progress, Worker, WorkerId};
