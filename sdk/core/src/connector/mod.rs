//! The traits that sources and sinks implement.

pub(crate) mod sink;
pub(crate) mod source;
