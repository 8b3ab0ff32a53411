#![doc = include_str!("../README.md")]

#[cfg(doctest)]
mod manual;

pub use panewise_io as io;
pub use panewise_runners as runner;
pub use panewise_runners::{main, testing};
pub use panewise_sdk::{
    BoxError, Data, Element, Error, ErrorKind, Key, PCollection, Pipeline, Result, StepLabel,
    batch, checkpoint, combine, graph, join, metrics, pane, pattern, side, sink, source, stateful,
    time, transforms, trigger, window,
};
pub use {chrono, clap, futures, serde, typetag};

/// Everything that a typical job uses.
pub mod prelude {
    pub use std::time::Duration;

    pub use panewise_io::{Csv, Jsonl, LiveIter, Text};
    pub use panewise_runners::testing::PanesOf;
    pub use panewise_runners::{Ending, Run, RunOptions};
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
