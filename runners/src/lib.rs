//! The planner and the local runners of [Panewise](https://docs.rs/panewise).
//!
//! ```text
//! Graph -> Plan (fused stages) -> Stage x parallelism -> Task (a stage with its queues) <- Runner
//! ```
//!
//! All the semantics are in the operators that a [`Stage`] holds. A [`Runner`] only decides which [`Task`]
//! works next, and on which thread. Programs depend on the `panewise` crate, which re-exports this one.

mod control;
mod coordinator;
mod job;
mod local;
mod options;
mod pace;
mod plan;
mod progress;
mod report;
mod run;
mod runner;
mod stage;
mod task;
pub mod testing;

pub use control::JobControl;
pub use job::Job;
pub use options::RunOptions;
pub use plan::{Plan, PlanDescription, StageDescription};
pub use report::{Ending, Report, StepReport};
pub use run::Run;
pub use runner::{Execution, Runner};
pub use stage::{Activity, Message, Stage};
pub use task::{Task, Turn};
