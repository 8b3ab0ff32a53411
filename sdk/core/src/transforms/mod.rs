//! The methods of [`PCollection`](crate::PCollection), a topic to a file, with their operators.

mod batches;
mod calls;
mod changes;
mod clock;
mod composite;
mod do_fn;
mod emitter;
mod flat_map;
mod flatten;
mod group;
pub mod join;
pub(crate) mod map;
mod panes;
pub mod pattern;
pub(crate) mod read;
pub(crate) mod reshuffle;
mod sequences;
pub mod side;
pub mod stateful;
mod thinning;
mod ties;
mod timestamps;
mod window_into;
pub(crate) mod write;

pub use calls::{Calls, DeadLetter};
pub use changes::Change;
pub use composite::PTransform;
pub use do_fn::DoFn;
pub use emitter::{Emitter, Emitters};
pub use panes::Upsert;
