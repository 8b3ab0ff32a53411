//! The traits that the steps of a job file (a pipeline written in YAML) implement, and the built-in
//! steps that transform rows. Built-in steps are registered with `typetag`, in the same way as a
//! user's steps.

mod combine;
mod join;
mod simple;
pub(crate) mod window;

use panewise::Result;

use crate::context::Context;
use crate::reading::Input;
use crate::rows::Rows;

/// A source that a `read` step can name as its `type`.
///
/// Register an implementation with `#[typetag::deserialize(name = "…")]`. The fields of the
/// implementing type are then the options of the step.
#[typetag::deserialize]
pub trait Reader {
    /// Creates a source, and passes the source to [`Input::read`]. This method is called more than
    /// once, because the pipeline is built several times, so it should not open any file or
    /// connection.
    fn read(&self, input: Input<'_>) -> Result<Rows>;
}

/// A sink that a `write` step can name as its `type`. Register an implementation in the same way as
/// a [`Reader`].
#[typetag::deserialize]
pub trait Writer {
    /// Adds a sink for `rows` to the pipeline. This method is called more than once, so it should
    /// not open any file or connection.
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()>;
}

/// A step that turns rows into other rows, such as `filter`. Register an implementation in the same
/// way as a [`Reader`].
#[typetag::deserialize]
pub trait Transform {
    /// Applies the transform to `rows`, and returns the output. This method is called more than
    /// once, because the pipeline is built several times.
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows>;
}
