//! The methods of [`PCollection`](crate::PCollection), grouped by topic, and the operators that
//! run them.
//!
//! The documentation of the methods uses these terms:
//!
//! - A *grouping* is a step that aggregates by key and window, such as `group_by_key` or
//!   `sum_per_key`. A *pane* is the output of one trigger firing for a key and window.
//! - A *retraction* is an element that cancels an equal, earlier element. An element is *current*
//!   until it is retracted.
//! - A window *expires* when the watermark passes its end plus the allowed lateness.
//! - An element is *too late* when it arrives after a step has stopped accepting it, usually
//!   because its window has expired. See [`with_too_late`](crate::PCollection::with_too_late).
//! - A pipeline that *fails validation* is rejected with an error before it reads any input.

mod batched;
mod break_ties;
mod changes;
mod combine_batches;
mod composite;
mod count_windows;
mod deduplicate;
mod do_fn;
mod emitter;
mod flat_map;
mod flatten;
mod group;
pub mod join;
mod map;
mod map_async;
mod panes;
pub mod pattern;
mod processing_time;
pub(crate) mod read;
mod reshuffle;
mod sample;
pub mod side;
pub mod stateful;
mod timestamps;
mod trailing;
mod window_into;
pub(crate) mod write;

pub use changes::Change;
pub use composite::PTransform;
pub use do_fn::DoFn;
pub use emitter::{Emitter, Emitters};
pub use map_async::{Calls, DeadLetter};
pub use panes::Upsert;
