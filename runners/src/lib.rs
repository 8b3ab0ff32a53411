//! The planner and the runners of [Panewise](https://docs.rs/panewise).
//!
//! ```text
//! Graph -> Plan (fused stages) -> Stage x parallelism -> Task (a stage with its queues) <- Runner
//! ```
//!
//! All the semantics are in the operators that a stage holds. A [`Runner`] only decides which [`Task`]
//! works next, and on which thread. Programs depend on the `panewise` crate, which re-exports this one.

mod checkpoint;
mod control;
mod coordinator;
mod disk;
mod flink;
mod guarantee;
mod job;
mod local;
mod options;
mod pace;
mod plan;
mod program;
mod progress;
mod rejects;
mod report;
mod run;
mod runner;
mod signals;
mod spill;
mod stage;
mod status;
mod supervisor;
mod switches;
mod tally;
mod task;
pub mod testing;
mod watch;

pub use checkpoint::{CheckpointSummary, FORMAT_VERSION, Inspector, KeyState, StepSummary, WindowState};
pub use control::JobControl;
pub use flink::worker_payload;
pub use guarantee::Promise;
pub use job::Job;
pub use options::{CheckpointOptions, FlinkOptions, RunOptions};
pub use panewise_sdk::operator::Tuning;
pub use plan::{Plan, PlanDescription, StageDescription};
pub use program::main;
pub use report::{CheckpointReport, Ending, Report, StepReport};
pub use run::Run;
pub use runner::{Execution, Runner};
pub use status::JobStatus;
pub use task::{Task, Turn};
pub use watch::explain::Explain;
pub use watch::{Finding, Symptom};
