//! The product as a user meets it, on every local runner. They share one binary, which links once.

mod calls;
mod combiners;
mod diagnosis;
mod extension;
mod failures;
mod fast_paths;
mod files;
mod joins;
mod kit;
mod live;
mod refusals;
mod retractions;
mod serving;
mod spilling;
mod support;
mod timers;
mod transforms;
mod views;
mod watching;
mod watermarks;
