//! Checkpoints as a user meets them: on the real disk, across runners, edits and failures.

mod connectors;
mod counts;
mod damage;
mod edits;
mod embedded;
mod format;
mod guarantees;
mod inputs;
mod kit;
mod parts;
mod rotation;
mod savepoints;
mod state;
mod support;
