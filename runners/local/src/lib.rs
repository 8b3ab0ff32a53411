//! The runners of [Panewise](https://docs.rs/panewise) that work within one process: `direct`,
//! `microbatch` and `streaming`. Linking this crate registers them under those names.

mod direct;
mod microbatch;
mod ready_queues;
mod rounds;
mod streaming;
