//! Checkpoints as they are stored: their files, the places that hold them, and the means to look inside.
//!
//! docs/checkpoint-format.md describes the format.

#[cfg(feature = "object-store")]
mod bucket;
pub(crate) mod finished;
pub(crate) mod frame;
pub(crate) mod identity;
mod inspect;
pub(crate) mod json;
mod key_state;
pub(crate) mod ledger;
pub(crate) mod manifest;
pub(crate) mod matching;
mod store;

pub use frame::FORMAT_VERSION;
pub use inspect::{CheckpointSummary, Inspector, StepSummary};
pub use key_state::{KeyState, WindowState};
