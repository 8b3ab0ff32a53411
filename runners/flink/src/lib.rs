//! The runner `flink` of [Panewise](https://docs.rs/panewise). This runner runs the user's
//! program as the workers of an Apache Flink job. The *host*, which is the Java code in
//! `runners/flink-host`, starts each worker as a child process of a Flink operator.
//!
//! ```text
//! in the submitting program:  pack a jar -> submit it over REST -> follow the job -> Client
//!                                                                     | relay messages, through the JobManager
//! on the cluster:             planner; a worker for each instance of a stage <-> the leader
//! ```
//!
//! Flink schedules, shuffles, aligns barriers, stores checkpoints and restarts the job. The crate
//! `panewise-cluster` runs the stages, assembles and restores the state of each checkpoint, and
//! commits the sinks.
//!
//! The *planner* is a short run of the program that decides how many instances each stage has. A
//! *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *worker*
//! runs one parallel instance of a stage. The *leader* is the one process of a cluster job that
//! starts the workers and commits the sinks. To *follow* a job is to poll Flink until the job ends.
//! Meanwhile the `Client` receives the job's metrics, printed text and collected results from the
//! leader. The client and the leader cannot connect to each other, so they exchange *relay
//! messages* through a Flink `OperatorCoordinator` on the JobManager.

mod follow;
#[cfg(unix)]
mod leader;
mod options;
#[cfg(unix)]
mod relay;
mod relay_message;
mod rest;
mod runner;
mod savepoints;
mod settings;
mod submit;

pub use options::FlinkRunOptions;
