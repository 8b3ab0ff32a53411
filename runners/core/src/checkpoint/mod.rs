//! Checkpoints as they are stored: their files, the stores that hold them, and tools to inspect
//! them.
//!
//! docs/checkpoint-format.md describes the format.

#[cfg(feature = "object-store")]
mod bucket;
pub mod finished;
pub mod frame;
pub mod identity;
mod inspect;
pub mod json;
mod key_state;
pub mod manifest;
pub mod matching;
mod storage;
pub mod store;

pub use frame::FORMAT_VERSION;
pub use inspect::{CheckpointSummary, Inspector, StepSummary};
pub use key_state::{KeyState, WindowState};
