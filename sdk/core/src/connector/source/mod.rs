//! The traits that a source implements.
//!
//! A [`Source`] divides its input into *splits*, which are serializable descriptions of parts of
//! the input, and opens a [`Reader`] on each. A split's watermark must depend only on that split's
//! data, so that reading the same data again gives the same panes. A read position is also a split:
//! the unread rest of the split that was opened.
//!
//! The *planner* validates a pipeline and prepares it for a runner, before the job starts. The
//! *engine* is the runner's code that calls these traits, and a *worker* is one of the parallel
//! instances that read. The *application* is the program that embeds the job.
//!
//! A source is *finite* if it is known to end. A source is *bounded* if it is finite and is also
//! processed in batch mode. Any other source is a *stream*. A *replay* is a finite stream: it reads
//! an input such as a file in order, with a watermark.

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
    /// The type of the elements.
    type Item: Element;
    /// A part of the input that can be read independently.
    type Split: Data + Sync;

    /// Returns the properties of the source that the planner needs.
    fn info(&self) -> SourceInfo;

    /// Returns the names of the fields that all records have, if the input declares them in a
    /// header or a schema. The steps of a job file (a pipeline written in YAML) are checked against
    /// these names before the job runs.
    fn fields(&self) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// Divides the input into splits. This method runs before the job starts, so fail here if the
    /// input is missing.
    ///
    /// On a cluster, every reading process calls this method and [`resume`](Self::resume), but only
    /// one process's results are used.
    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>>;

    /// Opens a reader on one split.
    fn open(&self, split: Self::Split) -> Result<Box<dyn Reader<Self::Item, Self::Split>>>;

    /// Compares a checkpoint's splits with the current input, before any split is opened. This
    /// method may update splits, end them and append new ones. It should fail if the input no
    /// longer holds what was already read.
    fn resume(
        &self,
        _splits: &mut Vec<Position<Self::Split>>,
        _request: SplitRequest,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns the splits that are not among the `known` ones, for a stream that
    /// [grows](SourceInfo::grows) new splits while it is read. The positions in `known` may be out
    /// of date. One worker calls this method every second and whenever one of its splits ends, and
    /// that worker reads the new splits. The method should not block.
    fn discover(&self, _known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        Ok(Vec::new())
    }

    /// Describes a read position in a few words, if the position's serialized form is too long to
    /// read. `panewise inspect`, the command that prints a checkpoint, shows the description.
    fn summary(&self, _rest: &Self::Split) -> Option<String> {
        None
    }

    /// Acknowledges input to the server that it came from. `rests` are one worker's read positions
    /// (the unread rest of each split) in a checkpoint that is now durable, so the input before
    /// those positions will not be read again.
    fn acknowledge(&self, _rests: &[Self::Split]) -> Result<()> {
        Ok(())
    }

    /// Releases the source's resources when the job has ended, successfully or not. A source that
    /// the application feeds drops its queue here, so that no sender stays blocked.
    fn close(&self) {}
}

/// The read position in one split.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position<S> {
    /// The unread rest of the split.
    pub rest: S,
    /// Whether the split has been read to its end.
    pub is_done: bool,
}

/// Reads one split, of type `S`.
pub trait Reader<T, S>: Send {
    /// Adds the available elements to `chunk`, up to its [room](Chunk::room). This method should
    /// not block for long, because the engine may call it up to sixteen times in a row before the
    /// engine handles a checkpoint or a request to stop the job.
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read>;

    /// Returns a split that holds exactly the elements that this reader has not yet produced.
    /// Checkpoints store that split.
    fn rest(&self) -> S;

    /// Returns whether [`rest`](Self::rest) is accurate now. In the middle of a transaction, for
    /// example, `rest` might not be accurate. Before a checkpoint, the engine keeps reading until
    /// this method returns true.
    fn can_pause(&self) -> bool {
        true
    }

    /// Returns the size of the unread backlog, if known. The unit is records, unless the source
    /// documents another.
    fn lag(&self) -> Option<u64> {
        None
    }

    /// Tells the reader that the job is being drained (finished for good) or stopped (to resume
    /// later). A reader that holds input which cannot be read again should stop fetching and return
    /// true. The engine then keeps reading until [`Read::Done`], which must come soon.
    fn drain(&mut self) -> bool {
        false
    }
}

/// The state of a [`Reader`] after a call to `read`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// More input may be available immediately.
    More,
    /// The reader has caught up with its input. It has nothing more until it wakes the chunk's
    /// [waker](Chunk::waker).
    Pending,
    /// Like `Pending`, but the reader is also called again at this wall-clock time.
    PendingUntil(Timestamp),
    /// Input exists that the reader cannot produce yet, so the reader has not caught up, and the
    /// watermark keeps waiting for its split. The reader is called again when it wakes the waker,
    /// or at this wall-clock time if one is given.
    Fetching(Option<Timestamp>),
    /// The split has ended.
    Done,
}

/// The parameters for dividing a source into splits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SplitRequest {
    /// The number of workers. The splits of a stream with an estimated watermark must not depend on
    /// this number, because each split has its own watermark, and the watermarks decide which
    /// elements are late.
    pub parallelism: usize,
    /// Whether the splits will be read one after another, in order, as in a replay.
    pub ordered: bool,
    /// Whether checkpoints will store the splits' positions.
    pub is_durable: bool,
    /// Whether [`Source::resume`] may skip input that no longer exists.
    pub allows_data_loss: bool,
}

impl SplitRequest {
    /// Returns a request for this many workers, with every other field false.
    pub fn new(parallelism: usize) -> Self {
        Self {
            parallelism,
            ordered: false,
            is_durable: false,
            allows_data_loss: false,
        }
    }
}

/// The properties of a source that the planner needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceInfo {
    /// Whether the source ends by itself and is processed in batch mode, as opposed to streaming. A
    /// replay is `finite` but not `bounded`.
    pub bounded: bool,
    /// Whether the elements have event times.
    pub timed: bool,
    /// The reliability of the watermark.
    pub watermark: Watermark,
    /// The origin of processing time.
    pub clock: Clock,
    /// Whether a stream's splits are read one after another, and not concurrently.
    pub sequential: bool,
    /// Whether the splits cover the same period of event time, like the partitions of a Kafka
    /// topic. A replay then reads the splits concurrently, because reading them one after another
    /// would make the elements of the later splits late.
    pub is_partitioned: bool,
    /// Whether the source is known to end, even if it is processed as a stream, as a replay is.
    pub finite: bool,
    /// Whether the job stops once this stream has read all the input that is available. The job
    /// leaves its windows open, so that it can resume. It first waits until all other such streams
    /// have caught up and all finite sources have ended.
    pub stops_when_caught_up: bool,
    /// Whether the source may [discover](Source::discover) more splits while it is read. The source
    /// still ends when all its known splits have ended.
    pub grows: bool,
    /// Whether only the process that built the source can read it, as with standard input. On a
    /// cluster, such a source fails validation.
    pub is_local: bool,
    /// The conditions under which the source can be read again from a position.
    pub rereading: Rereading,
    /// The time for which a split may be caught up and produce no elements before it becomes
    /// *idle*, so that the watermark advances without it. The default is ten seconds. `None` waits
    /// forever.
    pub idle_after: Option<Duration>,
    /// Whether an idle split's watermark advances by the time for which the split has had no
    /// elements. Otherwise an idle split is left out of the watermark.
    pub advances_when_idle: bool,
    /// The name of the input, such as a file's path or a table's name. A checkpoint uses the name
    /// to tell this source from others.
    pub target: Option<String>,
    /// The full address that the source reads on a server, without secrets. Unlike `target`, the
    /// address does not identify the source in a checkpoint. If a finished job is run again on its
    /// checkpoints with a different address, the job fails validation instead of appearing to have
    /// read that address.
    pub address: Option<String>,
    /// For a file source, a function that returns whether the path or glob in `target` matches a
    /// sink's files. If it does, the pipeline fails validation.
    pub would_read: Option<fn(&str, &OutputFiles) -> bool>,
}

/// The conditions under which a source can go back to an earlier position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rereading {
    /// The source can go back at any time.
    Always,
    /// The source can go back only when the program is run again, and not on a restart within the
    /// same process. An iterator is such a source.
    InNewRun,
    /// The server redelivers input that was not [acknowledged](Source::acknowledge), so a crash may
    /// repeat some elements. Without checkpoints the source acknowledges at once, which the user
    /// must allow by choosing the at-most-once guarantee.
    Redelivery,
    /// The source cannot go back, so a crash loses what was read since the last checkpoint.
    Never,
}

impl SourceInfo {
    /// Returns the properties of a bounded input without event times.
    pub fn bounded() -> Self {
        Self {
            bounded: true,
            finite: true,
            ..Self::unbounded(Watermark::None)
        }
    }

    /// Returns whether input is gone for good once it has been read. (In this method's name,
    /// "replay" means reading again.) `is_durable` is whether the job takes checkpoints.
    pub fn cannot_replay(&self, is_durable: bool) -> bool {
        self.rereading == Rereading::Never
            || (self.rereading == Rereading::Redelivery && !is_durable)
    }

    /// Returns how long a split must have no elements to become idle, or `None` if splits never
    /// become idle.
    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        if self.bounded || self.watermark == Watermark::None {
            None
        } else {
            self.idle_after
        }
    }

    /// Returns the properties of a stream whose processing time is the wall clock. If the stream
    /// has a watermark, its elements have event times.
    pub fn unbounded(watermark: Watermark) -> Self {
        Self {
            bounded: false,
            timed: watermark != Watermark::None,
            watermark,
            clock: Clock::Wall,
            sequential: false,
            finite: false,
            stops_when_caught_up: false,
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

/// The kind of watermark that a stream has. The variants are ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watermark {
    /// The watermark does not move until the input ends.
    #[default]
    None,
    /// Elements may arrive behind the watermark, so the window settings of a step that groups by
    /// key and window must say what happens to *too-late* elements, whose window has expired.
    Estimated,
    /// No element should arrive behind the watermark. A too-late element fails the job, unless the
    /// window's settings give another policy.
    Exact,
}

/// The origin of a stream's processing time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The machine's wall clock.
    Wall,
    /// Times that the source supplies through [`Chunk::clock`], so that a test or a replay is
    /// repeatable.
    Recorded,
}
