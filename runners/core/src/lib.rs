//! What every runner of [Panewise](https://docs.rs/panewise) shares: plans, stages, checkpoints and
//! the [`Runner`](runner::Runner) interface.
//!
//! ```text
//! Graph -> Plan (fused stages) -> Stage x parallelism -> Task (a stage with its queues) <- Runner
//! ```
//!
//! The operators in a stage hold all the semantics. A runner only decides where and when each stage
//! works. Programs depend on the `panewise` crate, which re-exports this one.
//!
//! A *stage* is the steps between two shuffles, fused like an operator chain in Flink. A *runner*
//! schedules the stages, in this process or on a cluster.

pub mod checkpoint;
pub mod control;
pub mod coordinator;
pub mod environment;
pub mod explain;
pub mod job;
pub mod metrics;
pub mod options;
pub mod plan;
pub mod protocol;
pub mod report;
pub mod restore;
pub mod runner;
pub mod sinks;
pub mod stage;
pub mod status;
pub mod sync;
pub mod task;
pub mod terminal;
pub mod worker_process;
