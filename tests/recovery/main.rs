//! Checkpoints as a user meets them: on the real disk, across runners, edits and failures.

mod damage;
mod edits;
mod format;
mod guarantees;
mod inputs;
mod kit;
#[cfg(feature = "object-store")]
mod object_store;
mod parts;
mod savepoints;
mod state;
mod support;
