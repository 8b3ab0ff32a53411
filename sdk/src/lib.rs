//! The model behind [Panewise](https://docs.rs/panewise): time, windows, triggers, panes, transforms and
//! their operators, and the traits for sources and sinks.
//!
//! Programs depend on the `panewise` crate, which re-exports this one. Nothing here has a runtime, a
//! thread or I/O of its own.

pub mod batch;
pub mod checkpoint;
mod codec;
mod collection;
pub mod combine;
mod element;
mod error;
mod frontier;
pub mod graph;
mod grouping;
pub mod join;
mod keyed;
pub mod metrics;
pub mod operator;
pub mod pane;
pub mod pattern;
mod pipeline;
mod progress;
pub mod side;
pub mod sight;
pub mod sink;
pub mod source;
pub mod spill;
mod state;
pub mod stateful;
pub mod time;
pub mod transforms;
pub mod trigger;
mod wakeup;
pub mod window;
mod wire;

pub use codec::KEY_GROUPS;
pub use collection::PCollection;
pub use element::{Data, Element, Key};
pub use error::{BoxError, Error, ErrorKind, Result, StepLabel};
pub use frontier::Frontier;
pub use pipeline::Pipeline;
pub use wakeup::{WakeupReplies, WakeupReply};
