//! The runners that work within one process.

mod direct;
mod microbatch;
mod rounds;
mod streaming;
