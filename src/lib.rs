#![doc = include_str!("../README.md")]

#[cfg(doctest)]
mod manual;
mod program;
mod run;

// Linking `panewise_local` registers the runners that use one process.
use panewise_local as _;

pub use panewise_diagram as diagram;
pub use panewise_io as io;
pub use panewise_sdk::{
    BoxError, Data, Element, Error, ErrorKind, Key, PCollection, Pipeline, Result, StepLabel,
    combine, join, pane, pattern, side, sink, source, stateful, time, trigger, window,
};
#[cfg(feature = "table")]
pub use panewise_table as table;
#[cfg(feature = "testing")]
pub use panewise_testing as testing;
pub use program::main;
pub use {chrono, clap, futures, serde, typetag};

/// The batches (groups of elements that move as a unit) in which a sink receives its elements.
pub mod batch {
    pub use panewise_sdk::batch::{Batch, Columns, ControlMessage, ElementInfo, Mapping, RowRef};
}

/// The types with which sources and sinks save state in a checkpoint and restore it.
pub mod checkpoint {
    pub use panewise_sdk::checkpoint::{
        Attempt, Barrier, Disk, Encoded, Guarantee, Remote, Snapshot, StateRevision, help_for,
    };
}

/// The user's own counters, gauges and distributions.
pub mod metrics {
    pub use panewise_sdk::metrics::{Counter, Distribution, Gauge, Reading, Summary};
}

/// The argument and result types of the methods of [`PCollection`].
pub mod transforms {
    pub use panewise_sdk::transforms::{
        Calls, Change, DeadLetter, DoFn, Emitter, Emitters, PTransform, Upsert,
    };
}

/// The types for running a pipeline, controlling its job and inspecting its checkpoints. This
/// module is also all that you need to write a [`Runner`](runner::Runner) that uses one process.
pub mod runner {
    pub use panewise_runner::checkpoint::{
        CheckpointSummary, FORMAT_VERSION, Inspector, KeyState, StepSummary, WindowState,
    };
    pub use panewise_runner::job::{Job, JobControl};
    pub use panewise_runner::metrics::{CheckpointReport, Finding, Symptom};
    pub use panewise_runner::options::{
        CheckpointOptions, Explain, RunOptions, RunnerOptions, WorkerOptions,
    };
    pub use panewise_runner::plan::{Plan, PlanDescription, SinkGuarantee, StageDescription};
    pub use panewise_runner::report::{Report, StepReport};
    pub use panewise_runner::runner::{Execution, Runner};
    pub use panewise_runner::status::{Ending, JobStatus};
    pub use panewise_runner::task::{Task, Turn};
    pub use panewise_runner::worker_process::worker_payload;
    pub use panewise_sdk::graph::{Description, StepDescription};
    pub use panewise_sdk::operator::Tuning;

    pub use crate::run::Run;
}

/// The API for authors of cluster runners. Pipelines and connectors need nothing from this module,
/// and it may change in any release.
pub mod runner_api {
    pub use inventory;
    pub use panewise_cluster as cluster;
    pub use panewise_runner::control::{ControlHandle, SavepointRequest};
    pub use panewise_runner::options::RunnerFlags;
    pub use panewise_runner::plan::{Placement, StagePlan, Submission};
    pub use panewise_runner::runner::JobContext;
    pub use panewise_runner::{environment, worker_process};
    pub use panewise_sdk::checkpoint::{KeyGroups, Notifier};
    pub use panewise_sdk::graph::{Graph, Step};
}

/// Everything that a typical job uses.
pub mod prelude {
    pub use std::time::Duration;

    #[cfg(feature = "flink")]
    pub use panewise_flink::FlinkRunOptions;
    pub use panewise_io::{Csv, JsonArray, Jsonl, LiveIter, Text};
    #[cfg(feature = "testing")]
    pub use panewise_testing::PanesOf;

    pub use crate::runner::{Ending, Run, RunOptions};
    pub use panewise_sdk::batch::ElementInfo;
    pub use panewise_sdk::checkpoint::Guarantee;
    pub use panewise_sdk::combine::{CombineFn, Group};
    pub use panewise_sdk::join::Either;
    pub use panewise_sdk::pane::{Pane, Timing};
    pub use panewise_sdk::pattern::{Pattern, Skip};
    pub use panewise_sdk::source::{FromIter, FromStream, SourceExt, TestStream, Ticks, at};
    pub use panewise_sdk::stateful::{Bag, StateContext, StateMap};
    pub use panewise_sdk::time::{Timestamp, days, hours, millis, mins, secs};
    pub use panewise_sdk::transforms::{Calls, Change, DoFn, Emitter, PTransform, Upsert};
    pub use panewise_sdk::trigger::{
        AfterDelay, AtCount, AtPeriod, AtWatermark, Compose, Never, Trigger,
    };
    pub use panewise_sdk::window::{Emit, Interval, Mode, PaneTime, TooLate, Window};
    pub use panewise_sdk::{BoxError, PCollection, Pipeline};
}
