//! The Apache Beam model behind [Panewise](https://docs.rs/panewise): time, windows, triggers,
//! panes, transforms and their operators, and the traits for sources and sinks.
//!
//! Programs depend on the `panewise` crate, which re-exports this one. This crate has no async
//! runtime, starts no thread and does no I/O: the runners and connectors provide those.
//!
//! Each module imports only the modules before it in this list:
//!
//! ```text
//! error, time, codec, element, spill, model, metrics, checkpoint, state, connector, graph, operators, transforms
//! ```

pub mod checkpoint;
mod codec;
mod connector;
mod element;
mod error;
pub mod graph;
pub mod metrics;
mod model;
mod operators;
pub mod spill;
mod state;
pub mod time;
pub mod transforms;

pub use checkpoint::{WakeupReplies, WakeupReply};
pub use codec::KEY_GROUPS;
pub use element::{Data, Element, Key};
pub use error::{BoxError, Error, ErrorKind, Result, StepLabel};
pub use graph::{PCollection, Pipeline, operator, status};
pub use model::{batch, combine, pane, trigger, window};
pub use operators::watermark_merger::WatermarkMerger;
// `pattern` matches sequences of events, and `side` provides side inputs.
pub use transforms::{join, pattern, side, stateful};

/// The traits for sources, and the sources that need no I/O.
pub mod source {
    pub use crate::connector::source::*;
    pub use crate::transforms::read::*;
}

/// The traits for sinks, and the sinks that hand elements to the application that embeds the job.
pub mod sink {
    pub use crate::connector::sink::*;
    pub use crate::transforms::write::*;
}
