//! What operators and sinks give to a checkpoint, and get back from one.
//!
//! A step's state has two parts, neither of which belongs to a runner or a parallelism:
//!
//! - **Items** are small, and are written whole each time: source positions, unfinished files.
//! - **Records** are changes to keyed state. They form a log for each key group, which a restore replays.

mod disk;
mod records;
mod reject;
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
pub(crate) use records::RecordWriter;
pub use records::{KeyGroups, Record};
pub use reject::Reject;
pub use wakeup::{WakeupReplies, WakeupReply};

pub use crate::codec::Encoded;

/// How many characters of a rejected record an error shows.
const SHOWN_RECORD: usize = 500;

/// How often an element shows in an output if the job crashes and resumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guarantee {
    /// Output appears when the checkpoint that covers it is durable.
    #[default]
    ExactlyOnce,
    /// Output appears without waiting. After a crash, that since the last checkpoint appears again.
    AtLeastOnce,
    /// Output asks for a checkpoint at once, and appears after it. A crash between the two loses it.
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
pub struct Attempt {
    /// It is greater than that of every earlier attempt on the same checkpoints. The attempt's own
    /// checkpoints are numbered from the next.
    pub number: u64,
    /// A random number, which tells it from attempts that share no checkpoints with it.
    pub token: u32,
    /// The checkpoint that it resumes from, or 0.
    pub restored: u64,
    /// Whether the job's state is stored or restored. If not, its only checkpoint is its end.
    pub is_durable: bool,
    /// The guarantee of the sinks that state none.
    pub guarantee: Guarantee,
    /// The local files. A sink that writes through this can be put through simulated faults.
    pub disk: Arc<dyn Disk>,
    /// The memory that its steps share, and where they keep the rest.
    pub budget: Arc<MemoryBudget>,
    /// What its senders have been told by their receivers after being idle.
    pub wakeup_replies: Arc<WakeupReplies>,
    /// Whether the user accepts that output which has been published is written again.
    pub allows_duplicates: bool,
    /// Whether the user accepts that input or output which has gone is passed over.
    pub allows_data_loss: bool,
    /// Set once the job has been told to stop, ahead of its last checkpoint.
    pub stopping: Arc<AtomicBool>,
    /// For a sink whose [rejects](crate::sink::Written::rejects) are wanted: where they go. See [`Self::reject`].
    pub rejects: Option<RejectHandler>,
    /// Tells whoever operates the job, at once.
    pub notify: Notifier,
    /// Present on a cluster, where each process has sources and sinks of its own, and no memory is shared.
    pub remote: Option<Remote>,
}

/// What an [`Attempt`] has in one process of a cluster.
#[derive(Clone)]
#[allow(clippy::type_complexity)]
pub struct Remote {
    /// A number that no other process of the attempt has.
    pub process: u32,
    /// The position of the step that has been given this.
    pub step: usize,
    /// See [`Self::relay`].
    pub send: Arc<dyn Fn(usize, Vec<u8>) -> Result<()> + Send + Sync>,
}

impl Remote {
    /// Has [`Publish::receive`](crate::sink::Publish::receive) called with these bytes in the program that submitted the job.
    pub fn relay(&self, bytes: Vec<u8>) -> Result<()> {
        (self.send)(self.step, bytes)
    }
}

/// Takes a sentence for whoever operates the job.
pub type Notifier = Arc<dyn Fn(&str) + Send + Sync>;

/// Takes the records that a sink has rejected.
pub type RejectHandler = Arc<dyn Fn(Vec<Reject>) -> Result<()> + Send + Sync>;

impl Attempt {
    /// For a sink: reports records that it cannot write, or that its server will never take. Pass the error on: it means
    /// that nobody wants rejects, and names the first record.
    ///
    /// The records are safe when this returns, so in a commit call it before the transaction that leaves them out ends.
    pub fn reject(&self, rejects: Vec<Reject>) -> Result<()> {
        let Some(first) = rejects.first() else {
            return Ok(());
        };
        if let Some(handler) = &self.rejects {
            return handler(rejects);
        }
        let shown = String::from_iter(first.record.chars().take(SHOWN_RECORD));
        let ellipsis = if shown.len() < first.record.len() {
            "…"
        } else {
            ""
        };
        Err(Error::new(ErrorKind::BadRecord, format_args!("{first}\n  record: {shown}{ellipsis}")).help(
            "change the output so that it takes the record, or set such records aside with `rejects` on this `write`; \
             then run the job again",
        ))
    }

    /// Reports that input or output has gone for good. It is an error unless the user has accepted such losses.
    pub fn report_loss(&self, cause: impl fmt::Display) -> Result<()> {
        if !self.allows_data_loss {
            return Err(Error::data_loss(cause));
        }
        (self.notify)(&format!("{cause}; going on, as --allow-data-loss is given"));
        Ok(())
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Brings the next checkpoint forward, to a tenth of a second after the last at the earliest. It is for a source that gets
    /// no more input until it acknowledges, or a sink that holds much.
    pub fn ask_for_checkpoint(&self) {
        self.budget.demand_checkpoint();
    }
}

/// The line between what one checkpoint covers and what the next does. It travels behind the batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Barrier {
    /// The number of the checkpoint.
    pub id: u64,
    /// Whether sinks should leave nothing unfinished that they could publish.
    pub closes: bool,
    /// Whether the job stops here, with its windows open.
    pub stops: bool,
}

/// Work for when a checkpoint is durable. It never runs if the job crashes first.
pub type CommitCallback = Box<dyn FnOnce() -> Result<()> + Send>;

/// What one instance of a step gives to one checkpoint.
#[non_exhaustive]
pub struct Snapshot {
    /// The checkpoint.
    pub barrier: Barrier,
    /// The wall-clock time.
    pub now: Timestamp,
    /// See [`Self::keep`].
    pub items: Vec<Encoded>,
    /// See [`Self::commit`].
    pub receipts: Vec<Encoded>,
    /// See [`Self::then`].
    pub callbacks: Vec<CommitCallback>,
    /// The [`Record`]s of what has changed since its last snapshot.
    pub records: Vec<u8>,
    /// Records of its key groups from checkpoints before this one are no longer needed.
    pub needs_since: u64,
    /// For each of its tables, the time by which a window must end to be dead. No record deletes those.
    pub floors: Vec<Timestamp>,
    /// Its watermark, if it has one.
    pub watermark: Option<Timestamp>,
}

impl Snapshot {
    /// An empty snapshot.
    pub fn new(barrier: Barrier, now: Timestamp) -> Self {
        Self {
            barrier,
            now,
            items: Vec::new(),
            receipts: Vec::new(),
            callbacks: Vec::new(),
            records: Vec::new(),
            needs_since: 0,
            floors: Vec::new(),
            watermark: None,
        }
    }

    /// Stores an item, which a restore from this checkpoint gives back.
    pub fn keep<T: Serialize + DeserializeOwned>(&mut self, item: &T) -> Result<()> {
        self.items.push(Encoded::checked(item)?);
        Ok(())
    }

    /// Stores a receipt for staged output. The sink is asked to commit it once the checkpoint is durable,
    /// by a later attempt if this one fails first.
    pub fn commit<T: Serialize + DeserializeOwned>(&mut self, receipt: &T) -> Result<()> {
        self.receipts.push(Encoded::checked(receipt)?);
        Ok(())
    }

    /// Runs `callback` once the checkpoint is durable and committed, away from the workers.
    pub fn then(&mut self, callback: impl FnOnce() -> Result<()> + Send + 'static) {
        self.callbacks.push(Box::new(callback));
    }
}

/// Takes one [`Record`] after another.
pub type Replay<'a> = &'a mut dyn FnMut(Record<'_>) -> Result<()>;

/// What a checkpoint holds for one instance of a step.
pub struct RestoredState<'a> {
    /// The items of all the step's instances.
    pub items: &'a [Encoded],
    /// Whether it is the one instance that takes over the items that need a single owner.
    pub owns_shared_items: bool,
    /// The step's watermark.
    pub watermark: Timestamp,
    /// See [`Snapshot::floors`].
    pub floors: &'a [Timestamp],
    /// The key groups that the instance owns.
    pub groups: KeyGroups,
    /// Gives the records of some key groups, oldest first.
    pub replay: &'a dyn Fn(KeyGroups, Replay<'_>) -> Result<()>,
}
