//! The SDK's error type. An error names the step, the user's source line, the cause and a remedy.
//!
//! A *step* is one transform in a pipeline's graph. A *validation error* rejects a pipeline, an
//! option or a checkpoint that would give wrong results. The code calls such an error a *refusal*.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};

/// A boxed error of any type, which users' closures, combiners and `DoFn`s return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why a pipeline failed validation or a job failed.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

/// The content of an [`Error`], which is boxed to keep a `Result` small.
#[derive(Debug, thiserror::Error)]
struct Details {
    kind: ErrorKind,
    step: Option<StepLabel>,
    cause: String,
    /// Advice on how to fix the problem.
    help: Option<String>,
    source: Option<BoxError>,
    /// Further errors that were found in the same pipeline.
    others: Vec<Error>,
}

/// The categories of [`Error`] that an application may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A validation error: the pipeline, an option, a checkpoint or a changed input would give
    /// wrong results. Most such errors are reported before any input is read. The variant holds an
    /// error code, and `docs/errors.md` lists the codes.
    Refused(&'static str),
    /// An input record could not be decoded, or a sink could not write a record.
    BadRecord,
    /// An element arrived after its window had expired, and the window's policy for such elements
    /// is to fail the job.
    TooLate,
    /// User code panicked.
    Panicked,
    /// The consumer of an output has closed that output, as `head` closes a pipe.
    OutputClosed,
    /// A stored value does not fit the Rust type that it is read as.
    Undecodable,
    /// Another process that runs the same job has taken over the job's checkpoints.
    Superseded,
    /// User code, an input or an output failed.
    Failed,
}

/// A step's name, and the source location at which the user added the step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepLabel {
    /// The step's name, prefixed with the names of the enclosing composite transforms, such as
    /// `team_totals/sum_per_key`.
    pub name: String,
    /// The source file and line, such as `src/main.rs:14`.
    pub place: String,
}

impl fmt::Display for StepLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})", self.name, self.place)
    }
}

impl Error {
    /// Creates an error of the given kind. The runner adds the step in which the error occurs.
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self(Box::new(Details {
            kind,
            step: None,
            cause,
            help: None,
            source: None,
            others: Vec::new(),
        }))
    }

    /// Creates an error of the kind [`ErrorKind::Failed`].
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    /// Creates a validation error, with a code that applications can match.
    pub fn refused(code: &'static str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused(code), cause)
    }

    /// Creates the error that stops a job when input has disappeared before the job read it.
    pub fn data_loss(cause: impl fmt::Display) -> Self {
        Self::refused("input_changed", cause).help(
            "restore the missing data if you can, or accept the loss by running the job once with \
             --allow-data-loss",
        )
    }

    /// Sets the advice that tells the user how to fix the problem.
    #[must_use]
    pub fn help(mut self, advice: impl fmt::Display) -> Self {
        self.0.help = Some(advice.to_string());
        self
    }

    /// Replaces the advice of this error and of its [`others`](Self::others), wherever `advice_for`
    /// has advice for the error's kind.
    #[must_use]
    pub fn help_by_kind(mut self, advice_for: fn(ErrorKind) -> Option<&'static str>) -> Self {
        if let Some(advice) = advice_for(self.0.kind) {
            self.0.help = Some(advice.into());
        }
        let others = self.0.others.into_iter();
        self.0.others = others.map(|other| other.help_by_kind(advice_for)).collect();
        self
    }

    /// Turns the error into a validation error with the given code.
    #[must_use]
    pub fn into_refusal(mut self, code: &'static str) -> Self {
        self.0.kind = ErrorKind::Refused(code);
        self
    }

    /// Prefixes the cause with the circumstances in which the error occurred.
    #[must_use]
    pub fn context(mut self, circumstances: impl fmt::Display) -> Self {
        self.0.cause = format!("{circumstances}: {}", self.0.cause);
        self
    }

    /// Sets the step in which the error occurred, unless the error already names a step.
    #[must_use]
    pub fn in_step(mut self, step: &StepLabel) -> Self {
        if self.0.step.is_none() {
            self.0.step = Some(step.clone());
        }
        self
    }

    /// Returns the error's kind. If several errors are reported as one, returns the kind of the
    /// first.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns what went wrong, without the step and the advice.
    pub fn cause_text(&self) -> &str {
        &self.0.cause
    }

    /// Returns the advice on how to fix the problem, if there is any.
    pub fn remedy(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// Returns the step in which the error occurred.
    pub fn step(&self) -> Option<&StepLabel> {
        self.0.step.as_ref()
    }

    /// Returns the further errors that were found in the same pipeline.
    pub fn others(&self) -> &[Error] {
        &self.0.others
    }

    /// Combines `errors` into one error, or returns `Ok` if there are none.
    pub fn all(errors: impl IntoIterator<Item = Error>) -> Result<()> {
        let mut errors = errors.into_iter();
        let Some(mut first) = errors.next() else {
            return Ok(());
        };
        first.0.others.extend(errors);
        Err(first)
    }

    /// Runs user code, and turns a panic into an error. A panic whose payload is an [`Error`] gives
    /// that error unchanged.
    pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            match payload.downcast::<Self>() {
                Ok(error) => Err(*error),
                Err(payload) => Err(Self::panicked(&*payload)),
            }
        })
    }

    /// Creates an error from the payload of a panic.
    fn panicked(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted
            .or(payload.downcast_ref::<&str>().copied())
            .unwrap_or("no message");
        Self::new(ErrorKind::Panicked, format_args!("panicked: {message}"))
    }
}

/// Keeps the user's error as the [`source`](std::error::Error::source), and puts the messages of
/// its whole chain of sources into the cause.
impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        let error = match error.downcast::<Error>() {
            Ok(own_error) => return *own_error,
            Err(foreign_error) => foreign_error,
        };
        let mut cause = error.to_string();
        for source in std::iter::successors(error.source(), |error| error.source()) {
            let message = source.to_string();
            if !cause.contains(&message) {
                cause = format!("{cause}: {message}");
            }
        }
        let mut wrapped = Self::failed(cause);
        wrapped.0.source = Some(error);
        wrapped
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        BoxError::from(error).into()
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(step) = &self.step {
            write!(f, "step {step}: ")?;
        }
        f.write_str(&self.cause)?;
        if let Some(help) = &self.help {
            write!(f, "\n  help: {help}")?;
        }
        for other in &self.others {
            write!(f, "\n{other}")?;
        }
        Ok(())
    }
}

/// Prints the same text as `Display`, so that `unwrap` and `fn main() -> Result` are readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
