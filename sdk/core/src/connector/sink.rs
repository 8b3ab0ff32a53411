//! The traits that a sink implements.
//!
//! A [`Sink`] creates a [`Writer`] for each worker (parallel instance). Exactly-once output uses a
//! two-phase commit at each checkpoint. The end of the job counts as its last checkpoint, or as its
//! only checkpoint if it takes no others:
//!
//! ```text
//! Writer::stage -> Publish::seal -> the checkpoint becomes durable -> Publish::commit
//! ```
//!
//! A sink that implements these steps also supports the weaker guarantees (at least once and at
//! most once), because the runner can take the same steps without waiting for a checkpoint.
//!
//! A writer hands two kinds of data to a checkpoint, through the `Snapshot` that `stage` receives.
//! A *committable* describes *staged* output, which is written but not yet visible, and is
//! committed when the checkpoint is durable. The API calls committables `receipts`. A *list-state
//! item* is writer state that the checkpoint stores for a restore, like an item of Flink's operator
//! list state. An *attempt* is one run of the job, from a start or a restore.
//!
//! An *epoch* is all the committables and list-state items that a sink's writers gave to one
//! checkpoint. The *planner* validates a pipeline and prepares it for a runner. The *application*
//! is the program that embeds or submitted the job. A *retraction* is an element that cancels an
//! earlier, equal element.

use std::path::PathBuf;
use std::task::{Poll, Waker};

use crate::checkpoint::{Attempt, Disk, Encoded, Guarantee, Snapshot};
use crate::error::{Error, Result};
use crate::model::batch::Batch;
use crate::time::Timestamp;

/// An output of a pipeline.
///
/// ```
/// use panewise::batch::Batch;
/// use panewise::checkpoint::Attempt;
/// use panewise::prelude::*;
/// use panewise::sink::{Publish, Sink, Writer};
/// use std::sync::mpsc::{Sender, channel};
///
/// #[derive(Clone)]
/// struct Channel(Sender<Vec<u32>>);
///
/// impl Publish for Channel {}
///
/// impl Sink<u32> for Channel {
///     fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<u32>>> {
///         Ok(Box::new(self.clone()))
///     }
/// }
///
/// impl Writer<u32> for Channel {
///     fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
///         self.0.send(batch.values).map_err(panewise::Error::failed)
///     }
/// }
///
/// let (sender, batches) = channel();
/// let pipeline = Pipeline::new();
/// pipeline.create([7]).write(Channel(sender));
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(batches.try_iter().flatten().collect::<Vec<_>>(), [7]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait Sink<T>: Publish {
    /// Returns the properties of the sink that the planner needs.
    fn info(&self) -> SinkInfo {
        SinkInfo::default()
    }

    /// Creates the writer for one worker.
    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>>;
}

/// The job-wide part of a sink, which commits the output of all writers. The trait does not depend
/// on the element type.
///
/// The sink in this example is exactly once. Its committables hold the rows themselves, under an id
/// that makes a second commit harmless.
///
/// ```
/// use panewise::batch::Batch;
/// use panewise::checkpoint::{Attempt, Encoded, Snapshot};
/// use panewise::prelude::*;
/// use panewise::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
/// use std::collections::BTreeMap;
/// use std::sync::{Arc, Mutex};
///
/// /// A stand-in for a database, which holds the rows of each checkpoint.
/// #[derive(Clone, Default)]
/// struct Table(Arc<Mutex<BTreeMap<u64, Vec<u32>>>>);
/// struct TableWriter(Vec<u32>);
///
/// impl Sink<u32> for Table {
///     fn info(&self) -> SinkInfo {
///         let mut info = SinkInfo::default();
///         info.delivery = Delivery::Staged;
///         info
///     }
///
///     fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<u32>>> {
///         Ok(Box::new(TableWriter(Vec::new())))
///     }
/// }
///
/// impl Writer<u32> for TableWriter {
///     fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
///         self.0.extend(batch.values);
///         Ok(())
///     }
///
///     fn stage(&mut self, snapshot: &mut Snapshot) -> panewise::Result<()> {
///         snapshot.commit(&(snapshot.barrier.id, std::mem::take(&mut self.0)))
///     }
/// }
///
/// impl Publish for Table {
///     fn commit(&self, epoch: &Epoch<'_>) -> panewise::Result<()> {
///         let committables = Encoded::decode_all::<(u64, Vec<u32>)>(epoch.receipts)?;
///         if let Some(&(id, _)) = committables.first() {
///             let rows = committables.into_iter().flat_map(|(_, rows)| rows).collect();
///             self.0.lock().unwrap().entry(id).or_insert(rows);
///         }
///         Ok(())
///     }
/// }
///
/// let table = Table::default();
/// panewise::testing::simulate(7, |pipeline| {
///     pipeline.read(FromIter::repeatable(0..100)).write(table.clone());
/// })?;
/// assert_eq!(table.0.lock().unwrap().values().flatten().sum::<u32>(), 4950);
/// # Ok::<(), BoxError>(())
/// ```
///
/// Under the weaker guarantees, each writer commits on its own, several times per checkpoint. A
/// sink that supports those guarantees must therefore give each committable a unique id.
///
/// On a cluster, these methods and the writers run in different processes, which share only
/// committables and list-state items. A writer's process also seals what the writer has staged. One
/// commit may contain the committables of several checkpoints, oldest first.
pub trait Publish: Send + Sync + 'static {
    /// Returns the number of the latest checkpoint whose output is visible, or 0 if there is none
    /// or the sink cannot tell. A job that would start from an earlier checkpoint fails validation,
    /// unless the user accepts duplicates.
    fn published(&self, _disk: &dyn Disk) -> Result<u64> {
        Ok(0)
    }

    /// Returns the greatest [number](Attempt::number) of any attempt that has left staged output,
    /// or 0 if there is no staged output.
    ///
    /// An attempt can stage output and then fail before it stores a checkpoint. A cluster then has
    /// no record of that attempt's number. The cluster therefore gives each new attempt a number
    /// above the returned one, so that the new attempt's [`sweep`](Self::sweep) treats the leftover
    /// output as an earlier attempt's, and removes it.
    fn latest_staging_attempt(&self, _disk: &dyn Disk) -> Result<u64> {
        Ok(0)
    }

    /// Fails if the job cannot resume from the checkpoint's staged output. This method must change
    /// nothing, because another copy of the job may still be running.
    fn check(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Prepares the output before each attempt reads any input. Fail here if the output cannot be
    /// written. The epoch belongs to the checkpoint that the attempt resumes from.
    fn prepare(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Makes the staged output durable, but not yet visible. Any work that can fail belongs in this
    /// method, and not in `commit`.
    fn seal(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Makes the output of the committables visible. After a crash this method is called again with
    /// the same committables, possibly in two processes at once. It must not repeat output that is
    /// already visible.
    fn commit(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Removes the output that earlier attempts staged, except what the epoch's list-state items
    /// refer to. In the job's last epoch, also removes what the current attempt staged. This method
    /// is called after an attempt's first and last commit, and must leave the output of later
    /// attempts alone.
    fn sweep(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Returns the list-state items for a savepoint, which is a self-contained copy of a
    /// checkpoint. The items must not depend on anything that the job may remove later.
    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        Ok(epoch.items.into())
    }

    /// Returns a description of committed output that has disappeared, or `None` if none has.
    /// `taken_at` is the time of the restored checkpoint. Do not report what the output's consumers
    /// may legitimately have removed, such as single files of a folder. This method is called
    /// before an attempt resumes a job that has already written to the same path or URL.
    fn vanished(&self, _epoch: &Epoch<'_>, _taken_at: Timestamp) -> Option<String> {
        None
    }

    /// Adds more output, durably, to the output that the job's final commit publishes. The epoch's
    /// list-state items describe the added output. A writer produced these items, but no checkpoint
    /// stores them.
    ///
    /// Another sink can find [rejects](crate::sink::Written::rejects) (records that it cannot
    /// write) during its commit, when the checkpoint has already been taken. A sink with
    /// [`Delivery::Whole`] implements this method so that those rejects can be written to it.
    fn append(&self, _epoch: &Epoch<'_>) -> Result<()> {
        // `refused` creates a validation error with a code.
        Err(Error::refused(
            "rejects_need_sink",
            "it cannot take records between checkpoints",
        )
        .help("write the rejects to files or a server"))
    }

    /// Receives the bytes that a writer on a cluster has
    /// [relayed](crate::checkpoint::Remote::relay) (sent) to the application. See [`Reach`].
    fn receive(&self, _bytes: Vec<u8>) -> Result<()> {
        Ok(())
    }

    /// Releases the sink's resources when the job has ended, successfully or not. A writer may
    /// still be blocked, so this method must not wait for any writer.
    fn close(&self) {}
}

/// The data that the writers of one sink gave to one checkpoint.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Epoch<'a> {
    /// The attempt that makes the call.
    pub attempt: &'a Attempt,
    /// The committables. See [`Snapshot::commit`].
    pub receipts: &'a [Encoded],
    /// The list-state items. See [`Snapshot::keep`].
    pub items: &'a [Encoded],
    /// Whether the job finishes for good with this checkpoint.
    pub is_last: bool,
}

impl<'a> Epoch<'a> {
    /// Creates an epoch with these fields. Only runners call this function.
    pub fn new(
        attempt: &'a Attempt,
        receipts: &'a [Encoded],
        items: &'a [Encoded],
        is_last: bool,
    ) -> Self {
        Self {
            attempt,
            receipts,
            items,
            is_last,
        }
    }
}

/// Writes one worker's share of an output.
pub trait Writer<T>: Send {
    /// Writes a batch. The batch may hold no elements and only control messages, such as watermark
    /// advances.
    fn write(&mut self, batch: Batch<T>) -> Result<()>;

    /// Returns whether the writer can take another batch, or finish. The upstream steps wait until
    /// it can.
    fn poll_ready(&mut self, _waker: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Hands the output written since the previous checkpoint to the checkpoint that is being
    /// taken, as committables or as list-state items. A writer that stages nothing must not return
    /// until its output is durable.
    fn stage(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Takes over the list-state items of all the sink's writers from the restored checkpoint. Only
    /// one writer receives the items, before its first batch.
    fn inherit(&mut self, _items: &[Encoded]) -> Result<()> {
        Ok(())
    }

    /// Signals that no more batches will come. One more call to `stage` follows.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The properties of a sink that the planner needs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SinkInfo {
    /// Whether the writers tell retractions from insertions. If not, an input with retractions
    /// fails validation.
    pub applies_retractions: bool,
    /// Whether the sink keeps every pane (the output of one trigger firing) until the pane is
    /// retracted. If so, an input with several panes per window fails validation unless it is in
    /// retracting mode, because old panes would stay beside their replacements.
    pub needs_retractions: bool,
    /// Whether the job waits for the application to read the sink. Such a job cannot be started
    /// with a call that blocks until the job ends, because the job and the application would wait
    /// for each other.
    pub waits_for_host: bool,
    /// The name of the output that the sink overwrites, such as a path or URL. No other sink of the
    /// pipeline may have the same target.
    pub target: Option<String>,
    /// The full address that the sink writes to on a server, without secrets. Unlike a `target`, an
    /// address may be shared by several sinks. If a finished job is run again on its checkpoints
    /// with a different address, the job fails validation instead of appearing to have written to
    /// that address.
    pub address: Option<String>,
    /// The files that the sink writes. No source of the pipeline may read these files.
    pub files: Option<OutputFiles>,
    /// Whether the sink discards its elements, so that nothing is lost if the job ends early.
    pub discards: bool,
    /// Whether the server does not acknowledge the output, so that a lost connection can lose some
    /// of it.
    pub may_lose: bool,
    /// The point at which the output becomes visible.
    pub delivery: Delivery,
    /// The processes that can write the output.
    pub reach: Reach,
    /// The delivery guarantee requested for this sink, which overrides the job's guarantee.
    pub guarantee: Option<Guarantee>,
}

/// A file that a sink writes, or a folder that it fills.
#[derive(Clone, Debug)]
pub struct OutputFiles {
    /// The path, as the application gave it.
    pub path: PathBuf,
    /// Whether the path names a folder.
    pub is_folder: bool,
}

impl SinkInfo {
    /// Returns the guarantee that the sink runs with in a job whose guarantee is `job`.
    pub fn effective_guarantee(&self, job: Guarantee) -> Guarantee {
        match (self.delivery, self.guarantee.unwrap_or(job)) {
            (Delivery::Whole, _) => Guarantee::ExactlyOnce,
            (Delivery::Immediate, Guarantee::ExactlyOnce) => Guarantee::AtLeastOnce,
            (_, wanted) => wanted,
        }
    }
}

/// The processes that can write to a sink, which decides whether the sink works on a cluster.
///
/// For `Console` and `Memory`, the writers on a cluster send their output to the application, and
/// [`Publish`] runs in the application.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// Any process can write the output.
    #[default]
    Anywhere,
    /// The output is the application's standard output or a similar stream.
    Console,
    /// The output is in the application's memory.
    Memory,
    /// The output is in the application's memory, and the writers must run in the application's
    /// process. On a cluster, the sink fails validation.
    Local,
}

/// The point at which a sink's output becomes visible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// The output is visible as soon as it is written, so it cannot be exactly once.
    #[default]
    Immediate,
    /// The output is visible when its committables are committed.
    Staged,
    /// The output is one object, such as a single file, that becomes visible when the job ends.
    /// Until then, checkpoints keep it as list-state items.
    Whole,
}
