//! Where elements come from.
//!
//! A [`Source`] divides its input into splits, which are data, and opens a [`Reader`] on each. A split's
//! watermark must be a function of that split's data, so that a replay gives the same panes. A position is
//! a split too: what is left of the one that was opened.

mod chunk;
pub(crate) mod estimator;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sink::OutputFiles;
use crate::element::{Data, Element};
use crate::error::Result;
use crate::time::Timestamp;

pub use crate::checkpoint::Reject;
pub use chunk::Chunk;

/// An input of a pipeline.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest};
/// use std::ops::Range;
///
/// /// The numbers below a limit, counted in parallel.
/// struct Below(u64);
/// struct Counting(Range<u64>);
///
/// impl Source for Below {
///     type Item = u64;
///     type Split = Range<u64>;
///
///     fn info(&self) -> SourceInfo {
///         SourceInfo::bounded()
///     }
///
///     fn splits(&self, request: SplitRequest) -> panewise::Result<Vec<Range<u64>>> {
///         let parts = if request.ordered { 1 } else { request.parallelism as u64 };
///         Ok((0..parts).map(|part| self.0 * part / parts..self.0 * (part + 1) / parts).collect())
///     }
///
///     fn open(&self, split: Range<u64>) -> panewise::Result<Box<dyn Reader<u64, Range<u64>>>> {
///         Ok(Box::new(Counting(split)))
///     }
/// }
///
/// impl Reader<u64, Range<u64>> for Counting {
///     fn read(&mut self, chunk: &mut Chunk<'_, u64>) -> panewise::Result<Read> {
///         let room = chunk.room();
///         chunk.extend(self.0.by_ref().take(room));
///         Ok(if self.0.is_empty() { Read::Done } else { Read::More })
///     }
///
///     fn rest(&self) -> Range<u64> {
///         self.0.clone()
///     }
/// }
///
/// let pipeline = Pipeline::new();
/// let count = pipeline.read(Below(10_000)).count_globally().collect();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(count.take(), [10_000]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait Source: Send + Sync + 'static {
    /// The elements that it gives.
    type Item: Element;
    /// A part of the input that can be read by itself.
    type Split: Data + Sync;

    /// What sort of input it is.
    fn info(&self) -> SourceInfo;

    /// The names of the fields that all its records have, if the input states them in a header or a schema. A job file's steps are checked
    /// against them before it runs.
    fn fields(&self) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// Divides the input. It runs before the job starts, so it is the place to fail for a missing input.
    ///
    /// On a cluster every reading process calls it, and [`resume`](Self::resume) too, but only one's answers count.
    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>>;

    /// Starts to read one split.
    fn open(&self, split: Self::Split) -> Result<Box<dyn Reader<Self::Item, Self::Split>>>;

    /// Compares a checkpoint's splits with the input as it is now, before any is opened. It may update them,
    /// end them and append new ones. It should fail if what has been read is no longer what the input holds.
    fn resume(
        &self,
        _splits: &mut Vec<Position<Self::Split>>,
        _request: SplitRequest,
    ) -> Result<()> {
        Ok(())
    }

    /// For a stream that [grows](SourceInfo::grows): its splits besides the `known` ones, whose positions may be out of date. One
    /// worker asks every second and whenever one of its splits ends, and reads what it is given. It should not block.
    fn discover(&self, _known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        Ok(Vec::new())
    }

    /// A position in a few words, for `panewise inspect`, if its serde form is too long to read.
    fn summary(&self, _rest: &Self::Split) -> Option<String> {
        None
    }

    /// A checkpoint with these positions, which are one worker's, is durable, so the input before them will not be asked for again.
    fn acknowledge(&self, _rests: &[Self::Split]) -> Result<()> {
        Ok(())
    }

    /// The job has ended, in whatever way. A source that the host program feeds lets go of its queue, so that no sender waits.
    fn close(&self) {}
}

/// How far one split has been read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position<S> {
    /// What is left of it.
    pub rest: S,
    /// Whether it has been read to its end.
    pub is_done: bool,
}

/// Reads one split, of type `S`.
pub trait Reader<T, S>: Send {
    /// Adds what is at hand to `chunk`, within its [room](Chunk::room). It should not block for long,
    /// since a checkpoint or a stop may wait for sixteen calls.
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read>;

    /// A split that gives just what this reader has not given yet. Checkpoints store it.
    fn rest(&self) -> S;

    /// Whether [`rest`](Self::rest) is true now, which it need not be within a transaction. A checkpoint reads on until it is.
    fn can_pause(&self) -> bool {
        true
    }

    /// How much input waits for it, if it knows: in records, unless the source says otherwise.
    fn lag(&self) -> Option<u64> {
        None
    }

    /// The job is being drained or stopped. A reader that holds input which cannot be read again stops fetching more,
    /// and returns true to be read on until it is [`Read::Done`], which it must soon be.
    fn drain(&mut self) -> bool {
        false
    }
}

/// How a [`Reader`] goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// There may be more at once.
    More,
    /// It has caught up with its input, and there is nothing until it wakes the chunk's [waker](Chunk::waker).
    Pending,
    /// There is nothing until then, or until this wall-clock time.
    PendingUntil(Timestamp),
    /// There is input that it cannot give yet, so it has not caught up and is not idle. It wakes the waker, or
    /// is asked again at this time.
    Fetching(Option<Timestamp>),
    /// The split has ended.
    Done,
}

/// How a source is asked to divide itself.
#[derive(Clone, Copy, Debug)]
pub struct SplitRequest {
    /// How many workers there are. The splits of a stream whose watermark is an estimate must not depend on it.
    pub parallelism: usize,
    /// Whether the splits will be read one after another, as the recording of a stream.
    pub ordered: bool,
    /// Whether their positions will be stored.
    pub is_durable: bool,
    /// Whether [`Source::resume`] may pass over input that has gone.
    pub allows_data_loss: bool,
}

/// What the planner needs to know about a source.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceInfo {
    /// Whether it ends by itself, and is to be processed as a batch.
    pub bounded: bool,
    /// Whether its elements have event times.
    pub timed: bool,
    /// How far its watermark can be trusted.
    pub watermark: Watermark,
    /// Where processing time comes from.
    pub clock: Clock,
    /// Whether a stream's splits follow one another, and are not read side by side.
    pub sequential: bool,
    /// Whether its splits were written side by side, so that a replay reads them so too, although it is bounded.
    pub is_partitioned: bool,
    /// Whether it is known to end, as the recording of a stream does.
    pub finite: bool,
    /// Whether it may [discover](Source::discover) more splits while it is read. It still ends when all that it has do.
    pub grows: bool,
    /// Whether only the process that has built it can read it, as with standard input. A cluster refuses it.
    pub is_local: bool,
    /// Whether it can be read again from a position.
    pub rereading: Rereading,
    /// How long a split may be caught up and silent before the watermark goes on without it. The default is ten
    /// seconds, and `None` waits for ever.
    pub idle_after: Option<Duration>,
    /// Whether such a split's watermark moves on by the time for which it has been silent, and it is not left out.
    pub advances_when_idle: bool,
    /// What it reads, such as a file, which tells it from other sources in a checkpoint.
    pub target: Option<String>,
    /// What it reads from a server, in full but without secrets. A finished job is not taken to have read another.
    pub address: Option<String>,
    /// For files: whether the path or pattern in `target` would take in a sink's files. The pipeline is then refused.
    pub would_read: Option<fn(&str, &OutputFiles) -> bool>,
}

/// When a source can go back to a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rereading {
    /// Whenever it is asked to.
    Always,
    /// Only when the program is run again, as with an iterator.
    InNewRun,
    /// Its server sends again what was not [acknowledged](Source::acknowledge), so a crash may repeat some. Without checkpoints
    /// it acknowledges at once, which the user must ask for with the guarantee at most once.
    Redelivery,
    /// Never: it gives what comes next, so a crash loses what was read since the last checkpoint.
    Never,
}

impl SourceInfo {
    /// A finite input without event times.
    pub fn bounded() -> Self {
        Self {
            bounded: true,
            finite: true,
            ..Self::unbounded(Watermark::None)
        }
    }

    /// Whether what it has given is gone for good, in a job with or without checkpoints.
    pub fn forgets(&self, is_durable: bool) -> bool {
        self.rereading == Rereading::Never
            || (self.rereading == Rereading::Redelivery && !is_durable)
    }

    /// How long a split must be silent to fall idle, if it can.
    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        if self.bounded || self.watermark == Watermark::None {
            None
        } else {
            self.idle_after
        }
    }

    /// A stream on the wall clock. If it has a watermark, its elements have event times.
    pub fn unbounded(watermark: Watermark) -> Self {
        Self {
            bounded: false,
            timed: watermark != Watermark::None,
            watermark,
            clock: Clock::Wall,
            sequential: false,
            finite: false,
            grows: false,
            is_local: false,
            is_partitioned: false,
            rereading: Rereading::Always,
            idle_after: Some(Duration::from_secs(10)),
            advances_when_idle: false,
            target: None,
            address: None,
            would_read: None,
        }
    }
}

/// What sort of watermark a stream has, from the weakest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watermark {
    /// It does not move until the input ends.
    #[default]
    None,
    /// Elements may come behind it, so a grouping must say what happens to those that are too late.
    Estimated,
    /// No element should come behind it. One that is too late fails the job, unless a grouping says otherwise.
    Exact,
}

/// Where a stream's processing time comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The machine.
    Wall,
    /// The source, through [`Chunk::clock`].
    Recorded,
}
