//! The one error type. It names the step, the user's source line, the cause and the way out.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};

/// Any error, as users' closures, combiners and `DoFn`s return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error is Panewise's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pipeline was refused or a job failed.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    step: Option<StepLabel>,
    cause: String,
    help: Option<String>,
    source: Option<BoxError>,
    others: Vec<Error>,
}

/// The sorts of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The pipeline was refused before it read any input. The manual's page on refusals lists the codes.
    Refused(&'static str),
    /// A record of the input could not be decoded, or an output has rejected one.
    BadRecord,
    /// An element came too late, and the policy is to fail.
    TooLate,
    /// User code panicked.
    Panicked,
    /// Whoever read an output has gone, as `head` does.
    OutputClosed,
    /// A stored value does not fit the type that it is read as.
    Undecodable,
    /// Another copy of the job has taken over its checkpoints.
    Superseded,
    /// User code, an input or an output failed.
    Failed,
}

/// A step's name, and the line of the user's source that added it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepLabel {
    /// The name, after those of the enclosing composites: `team_totals/sum_per_key`.
    pub name: String,
    /// The file and line: `src/main.rs:14`.
    pub place: String,
}

impl fmt::Display for StepLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})", self.name, self.place)
    }
}

impl Error {
    /// An error of the given kind. The engine adds the step in which it occurs.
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

    /// An error of the kind [`ErrorKind::Failed`].
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    /// A refusal to run, under a code that programs can match.
    pub fn refused(code: &'static str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused(code), cause)
    }

    /// A refusal to go on after input has gone that the job had not read.
    pub fn data_loss(cause: impl fmt::Display) -> Self {
        Self::refused("input_changed", cause)
            .help("put it back if you can, or accept the loss by running the job once with --allow-data-loss")
    }

    /// Says what the user can do about it.
    #[must_use]
    pub fn help(mut self, way_out: impl fmt::Display) -> Self {
        self.0.help = Some(way_out.to_string());
        self
    }

    /// Replaces the way out, of this and of each further error, where `way_out` has one for its kind.
    #[must_use]
    pub fn help_by_kind(mut self, way_out: fn(ErrorKind) -> Option<&'static str>) -> Self {
        self.0.help = way_out(self.0.kind).map(String::from).or(self.0.help);
        self.0.others = self
            .0
            .others
            .into_iter()
            .map(|other| other.help_by_kind(way_out))
            .collect();
        self
    }

    /// Makes it a refusal under `code`, in place of its kind.
    #[must_use]
    pub fn into_refusal(mut self, code: &'static str) -> Self {
        self.0.kind = ErrorKind::Refused(code);
        self
    }

    /// Puts the circumstances in front of the cause.
    #[must_use]
    pub fn context(mut self, circumstances: impl fmt::Display) -> Self {
        self.0.cause = format!("{circumstances}: {}", self.0.cause);
        self
    }

    /// Names the step, unless one is named already.
    #[must_use]
    pub fn in_step(mut self, step: &StepLabel) -> Self {
        self.0.step.get_or_insert_with(|| step.clone());
        self
    }

    /// What sort of error this is. Where there are several, this describes the first.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, without the step and the way out.
    pub fn cause_text(&self) -> &str {
        &self.0.cause
    }

    /// What the user can do about it, if that is known.
    pub fn way_out(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The step in which it occurred.
    pub fn step(&self) -> Option<&StepLabel> {
        self.0.step.as_ref()
    }

    /// The further errors that were found in the same pipeline.
    pub fn others(&self) -> &[Error] {
        &self.0.others
    }

    /// Reports all of `errors` as one, if there are any.
    pub fn all(errors: impl IntoIterator<Item = Error>) -> Result<()> {
        let mut errors = errors.into_iter();
        let Some(mut first) = errors.next() else {
            return Ok(());
        };
        first.0.others.extend(errors);
        Err(first)
    }

    /// Runs user code, and turns a panic in it into an error.
    pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            Err(payload
                .downcast()
                .map_or_else(|payload| Self::panicked(&*payload), |error| *error))
        })
    }

    fn panicked(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted
            .or(payload.downcast_ref::<&str>().copied())
            .unwrap_or("no message");
        Self::new(ErrorKind::Panicked, format_args!("panicked: {message}"))
    }
}

/// Keeps the user's error as the [`source`](std::error::Error::source), and prints its whole chain.
impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        let error = match error.downcast::<Error>() {
            Ok(ours) => return *ours,
            Err(theirs) => theirs,
        };
        let mut cause = error.to_string();
        for deeper in std::iter::successors(error.source(), |error| error.source()) {
            let deeper = deeper.to_string();
            if !cause.contains(&deeper) {
                cause = format!("{cause}: {deeper}");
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

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(step) = &self.0.step {
            write!(f, "step {step}: ")?;
        }
        f.write_str(&self.0.cause)?;
        if let Some(help) = &self.0.help {
            write!(f, "\n  help: {help}")?;
        }
        self.0
            .others
            .iter()
            .try_for_each(|other| write!(f, "\n{other}"))
    }
}

/// The same as `Display`, so that `unwrap` and `fn main() -> Result` are readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}
