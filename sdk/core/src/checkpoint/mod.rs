//! The types through which operators and sinks write their state to a checkpoint and restore it.
//!
//! The state of a step (transform) has two parts. Neither part depends on the runner or the
//! parallelism.
//!
//! - **List-state items** are small, and every checkpoint writes all of them. Examples are source
//!   positions and unfinished files.
//! - **Keyed-state records** are changes to keyed state. The records form a log for each key group,
//!   and a restore replays the log.
//!
//! A restore gives every parallel instance the list-state items of all instances, as with Flink's
//! union list state. The *application* is the program that submitted the job. A sink's *rejects*
//! (dead letters) are the records that it cannot write. A *committable* describes output that a
//! sink has staged but not yet made visible.

mod disk;
mod record_buffer;
mod records;
mod reject;
mod revision;
mod wakeup;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};
use crate::spill::MemoryBudget;
use crate::time::Timestamp;

pub use disk::{Disk, help_for};
pub use record_buffer::{RecordBuffer, SEGMENT_BYTES};
pub(crate) use records::RecordWriter;
pub use records::{KeyGroups, Record};
pub use reject::Reject;
pub use revision::StateRevision;
pub use wakeup::{WakeupReplies, WakeupReply};

pub use crate::codec::Encoded;

/// The most characters of a rejected record that an error shows.
const MAX_SHOWN_RECORD_CHARS: usize = 500;

/// The delivery guarantee: how often an element appears in an output if the job crashes and
/// resumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guarantee {
    /// Output appears when the checkpoint that covers it is durable.
    #[default]
    ExactlyOnce,
    /// Output appears immediately. After a crash, the output since the last checkpoint appears
    /// again.
    AtLeastOnce,
    /// New output triggers a checkpoint immediately, and appears after that checkpoint. A crash
    /// after the checkpoint, but before the output appears, loses the output.
    AtMostOnce,
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ExactlyOnce => "exactly once",
            Self::AtLeastOnce => "at least once",
            Self::AtMostOnce => "at most once",
        })
    }
}

/// One run of a job, from its start or a restore until it ends or fails.
#[derive(Clone)]
#[non_exhaustive]
pub struct Attempt {
    /// The attempt's number, which is greater than the number of every earlier attempt that used
    /// the same checkpoint directory. The attempt's own checkpoints are numbered from `number + 1`.
    pub number: u64,
    /// A random id that distinguishes the attempt from attempts that have the same number but use
    /// another checkpoint directory.
    pub token: u32,
    /// The id of the checkpoint that the attempt resumes from, or 0 for a fresh start.
    pub restored: u64,
    /// Whether the job stores checkpoints or restores one. If not, the job takes only one
    /// checkpoint, when it ends, and does not store it.
    pub is_durable: bool,
    /// Whether all of the job's sources are bounded.
    pub is_batch: bool,
    /// The delivery guarantee of the sinks that do not set their own.
    pub guarantee: Guarantee,
    /// The local file system. A sink that writes through this field can be tested with simulated
    /// failures.
    pub disk: Arc<dyn Disk>,
    /// The memory budget that the attempt's steps share, and the storage to which they spill.
    pub budget: Arc<MemoryBudget>,
    /// The watermarks that the receivers of a shuffle have reported back to its senders. While a
    /// sender is idle (has no input), its receivers' watermarks can advance without it. When the
    /// sender has input again, it needs those watermarks to tell which elements are on time,
    /// because it may combine only on-time elements before the shuffle.
    pub wakeup_replies: Arc<WakeupReplies>,
    /// Whether the user accepts that output which was already published is written again.
    pub allows_duplicates: bool,
    /// Whether the user accepts that input or output which has disappeared is skipped.
    pub allows_data_loss: bool,
    /// A flag that is set once the job has been told to stop, before the job's last checkpoint.
    pub stopping: Arc<AtomicBool>,
    /// The destination of a sink's rejected records, if the pipeline reads the sink's
    /// [rejects](crate::sink::Written::rejects). See [`Self::reject`].
    pub rejects: Option<RejectHandler>,
    /// The function that immediately shows a notice to the person who operates the job.
    pub notify: Notifier,
    /// The context of this process, if the job runs on a cluster. Each process of a cluster has its
    /// own sources and sinks, and shares no memory with the others.
    pub remote: Option<Remote>,
}

/// The context of an [`Attempt`] in one process of a cluster.
#[derive(Clone)]
#[allow(clippy::type_complexity)]
#[non_exhaustive]
pub struct Remote {
    /// A number that no other process of the attempt has.
    pub process: u32,
    /// The position in the graph of the step that this context was given to.
    pub step: usize,
    /// The function behind [`Self::relay`]. It takes the step's position and the bytes to send.
    pub send: Arc<dyn Fn(usize, Vec<u8>) -> Result<()> + Send + Sync>,
}

impl Remote {
    /// Creates the context for one process. Only runners call this function. `send` takes a step's
    /// position in the graph and the bytes to relay.
    pub fn new(
        process: u32,
        send: impl Fn(usize, Vec<u8>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            process,
            step: 0,
            send: Arc::new(send),
        }
    }

    /// Sends `bytes` to the application that submitted the job, which passes them to its own copy
    /// of the step's sink, through [`Publish::receive`](crate::sink::Publish::receive).
    pub fn relay(&self, bytes: Vec<u8>) -> Result<()> {
        (self.send)(self.step, bytes)
    }
}

/// A function that shows a notice to the person who operates the job.
pub type Notifier = Arc<dyn Fn(&str) + Send + Sync>;

/// A function that receives the records that a sink cannot write.
pub type RejectHandler = Arc<dyn Fn(Vec<Reject>) -> Result<()> + Send + Sync>;

impl Attempt {
    /// Creates the first attempt of a job without checkpoints. Only runners call this function, and
    /// they then set the fields that differ.
    pub fn new(disk: Arc<dyn Disk>, budget: Arc<MemoryBudget>, notify: Notifier) -> Self {
        Self {
            number: 0,
            token: 0,
            restored: 0,
            is_durable: false,
            is_batch: false,
            guarantee: Guarantee::default(),
            disk,
            budget,
            wakeup_replies: Arc::default(),
            allows_duplicates: false,
            allows_data_loss: false,
            stopping: Arc::default(),
            rejects: None,
            notify,
            remote: None,
        }
    }

    /// Reports records that a sink cannot write, or that the sink's server will never accept.
    ///
    /// If the pipeline does not read the sink's rejects, this method returns an error that names
    /// the first record. The sink must pass that error on.
    ///
    /// The records are safely stored when this method returns. During a commit, call the method
    /// before ending the transaction that leaves the records out.
    pub fn reject(&self, rejects: Vec<Reject>) -> Result<()> {
        let Some(first) = rejects.first() else {
            return Ok(());
        };
        if let Some(handler) = &self.rejects {
            return handler(rejects);
        }
        let shown: String = first.record.chars().take(MAX_SHOWN_RECORD_CHARS).collect();
        let ellipsis = if shown.len() < first.record.len() {
            "…"
        } else {
            ""
        };
        let cause = format!("{first}\n  record: {shown}{ellipsis}");
        Err(Error::new(ErrorKind::BadRecord, cause).help(
            "change the output so that it takes the record, or set such records aside with \
             `rejects` on this `write`; then run the job again",
        ))
    }

    /// Reports that input or output is permanently lost. Returns an error, unless the user has
    /// accepted data loss.
    pub fn report_loss(&self, cause: impl fmt::Display) -> Result<()> {
        if !self.allows_data_loss {
            return Err(Error::data_loss(cause));
        }
        (self.notify)(&format!("{cause}; going on, as --allow-data-loss is given"));
        Ok(())
    }

    /// Returns whether the job has been told to stop.
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Requests an early checkpoint, which starts no sooner than a tenth of a second after the
    /// previous checkpoint. This is for a source whose server sends no more input until the source
    /// acknowledges the earlier input, and for a sink that buffers a lot of data.
    pub fn ask_for_checkpoint(&self) {
        // The flag for this request is kept in the memory budget, which all steps share.
        self.budget.demand_checkpoint();
    }
}

/// A checkpoint barrier, which separates the elements that one checkpoint covers from the elements
/// that the next covers. As in Flink, the barrier flows through the pipeline with the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Barrier {
    /// The number of the checkpoint.
    pub id: u64,
    /// Whether sinks should close their unfinished output, such as open files, so that this
    /// checkpoint publishes it. This is set for a stop or a savepoint, for example.
    pub closes: bool,
    /// Whether the job stops after this checkpoint, leaving its windows open so that it can resume.
    pub stops: bool,
}

/// A function to run once a checkpoint is durable. The function never runs if the job crashes
/// first.
pub type CommitCallback = Box<dyn FnOnce() -> Result<()> + Send>;

/// The state that one parallel instance of a step contributes to one checkpoint.
#[non_exhaustive]
pub struct Snapshot {
    /// The barrier of the checkpoint.
    pub barrier: Barrier,
    /// The wall-clock time.
    pub now: Timestamp,
    /// The list-state items. See [`Self::keep`].
    pub items: Vec<Encoded>,
    /// The committables. See [`Self::commit`].
    pub receipts: Vec<Encoded>,
    /// The commit callbacks. See [`Self::then`].
    pub callbacks: Vec<CommitCallback>,
    /// The encoded [`Record`]s of the keyed state that has changed since the instance's previous
    /// snapshot.
    pub records: RecordBuffer,
    /// The id of the oldest checkpoint whose records are still needed for the instance's key
    /// groups.
    pub needs_since: u64,
    /// The *floor* of each of the instance's tables (its numbered maps of keyed state). A window
    /// that ends at or before the floor has expired. No record deletes an expired window; a restore
    /// skips it.
    pub floors: Vec<Timestamp>,
    /// The instance's watermark, if the instance has one.
    pub watermark: Option<Timestamp>,
}

impl Snapshot {
    /// Creates an empty snapshot.
    pub fn new(barrier: Barrier, now: Timestamp) -> Self {
        Self {
            barrier,
            now,
            items: Vec::new(),
            receipts: Vec::new(),
            callbacks: Vec::new(),
            records: RecordBuffer::default(),
            needs_since: 0,
            floors: Vec::new(),
            watermark: None,
        }
    }

    /// Stores a list-state item, which a restore from this checkpoint gives back.
    pub fn keep<T: Serialize + DeserializeOwned>(&mut self, item: &T) -> Result<()> {
        self.items.push(Encoded::checked(item)?);
        Ok(())
    }

    /// Stores a committable, which describes staged output. The runner passes the committable to
    /// the sink's method `Publish::commit` once the checkpoint is durable. If this attempt fails
    /// before that commit, the attempt that restores the checkpoint commits it.
    pub fn commit<T: Serialize + DeserializeOwned>(&mut self, committable: &T) -> Result<()> {
        self.receipts.push(Encoded::checked(committable)?);
        Ok(())
    }

    /// Runs `callback` once the checkpoint is durable and committed. The callback does not run on
    /// the threads that process elements.
    pub fn then(&mut self, callback: impl FnOnce() -> Result<()> + Send + 'static) {
        self.callbacks.push(Box::new(callback));
    }
}

/// A function that receives the [`Record`]s of a restore, one at a time.
pub type Replay<'a> = &'a mut dyn FnMut(Record<'_>) -> Result<()>;

/// The state that a checkpoint holds for one instance of a step.
pub struct RestoredState<'a> {
    /// The list-state items of all the step's instances.
    pub items: &'a [Encoded],
    /// Whether this instance is the one that takes over the items that only one instance may have,
    /// such as a sink's unfinished files.
    pub owns_shared_items: bool,
    /// The step's watermark.
    pub watermark: Timestamp,
    /// The floor of each of the step's tables. See [`Snapshot::floors`].
    pub floors: &'a [Timestamp],
    /// The key groups that the instance owns.
    pub groups: KeyGroups,
    /// The function that passes the keyed-state records of the given key groups to its second
    /// argument, oldest first.
    pub replay: &'a dyn Fn(KeyGroups, Replay<'_>) -> Result<()>,
}
