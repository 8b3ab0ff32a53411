//! The sorts of step. Those that are built in register themselves as a user's do.

mod aggregate;
mod combine;
mod join;
mod simple;
pub(crate) mod window;

use panewise::Result;

use crate::context::Context;
use crate::reading::Input;
use crate::rows::Rows;

/// A `type` of `read`. Register it with `#[typetag::deserialize(name = "…")]`, and its fields are its options.
#[typetag::deserialize]
pub trait Reader {
    /// Makes a source, and passes it to [`Input::read`]. It is called more than once, and should open nothing.
    fn read(&self, input: Input<'_>) -> Result<Rows>;
}

/// A `type` of `write`. Register it as a [`Reader`] is.
#[typetag::deserialize]
pub trait Writer {
    /// Adds a sink. It is called more than once, and should open nothing.
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()>;
}

/// A step between those, such as `filter`. Register it as a [`Reader`] is.
#[typetag::deserialize]
pub trait Transform {
    /// Adds its steps to the pipeline. It is called more than once.
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows>;
}
