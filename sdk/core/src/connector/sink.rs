//! Where elements end.
//!
//! A [`Sink`] makes a [`Writer`] for each worker. Output that must appear exactly once takes three steps for
//! each checkpoint, of which the end of the job is the last, or the only one:
//!
//! ```text
//! Writer::stage -> Publish::seal -> the checkpoint becomes durable -> Publish::commit
//! ```
//!
//! A sink that does this gets the weaker guarantees from the engine, which takes the same steps earlier.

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
/// assert_eq!(Vec::from_iter(batches.try_iter().flatten()), [7]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait Sink<T>: Publish {
    /// What sort of output it is.
    fn info(&self) -> SinkInfo {
        SinkInfo::default()
    }

    /// A writer for one worker.
    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>>;
}

/// What a sink does once for the whole job, whatever its elements are.
///
/// This one is exactly once. Its receipts hold the rows themselves, under an id that makes a second commit harmless.
///
/// ```
/// use panewise::batch::Batch;
/// use panewise::checkpoint::{Attempt, Encoded, Snapshot};
/// use panewise::prelude::*;
/// use panewise::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
/// use std::collections::BTreeMap;
/// use std::sync::{Arc, Mutex};
///
/// /// It stands for a database, with the rows of each checkpoint.
/// #[derive(Clone, Default)]
/// struct Table(Arc<Mutex<BTreeMap<u64, Vec<u32>>>>);
/// struct Gathering(Vec<u32>);
///
/// impl Sink<u32> for Table {
///     fn info(&self) -> SinkInfo {
///         let mut info = SinkInfo::default();
///         info.delivery = Delivery::Staged;
///         info
///     }
///
///     fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<u32>>> {
///         Ok(Box::new(Gathering(Vec::new())))
///     }
/// }
///
/// impl Writer<u32> for Gathering {
///     fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
///         Ok(self.0.extend(batch.values))
///     }
///
///     fn stage(&mut self, snapshot: &mut Snapshot) -> panewise::Result<()> {
///         snapshot.commit(&(snapshot.barrier.id, std::mem::take(&mut self.0)))
///     }
/// }
///
/// impl Publish for Table {
///     fn commit(&self, epoch: &Epoch<'_>) -> panewise::Result<()> {
///         let receipts = Encoded::decode_all::<(u64, Vec<u32>)>(epoch.receipts)?;
///         if let Some(&(id, _)) = receipts.first() {
///             self.0.lock().unwrap().entry(id).or_insert(receipts.into_iter().flat_map(|(_, rows)| rows).collect());
///         }
///         Ok(())
///     }
/// }
///
/// let table = Table::default();
/// panewise::testing::simulate(7, |pipeline| _ = pipeline.read(FromIter::repeatable(0..100)).write(table.clone()))?;
/// assert_eq!(table.0.lock().unwrap().values().flatten().sum::<u32>(), 4950);
/// # Ok::<(), BoxError>(())
/// ```
///
/// Under the weaker guarantees each writer commits by itself, several times for one checkpoint, so a sink that is to
/// be used so gives each receipt an id of its own.
///
/// On a cluster these calls and each writer are in different processes, which share only receipts and items. A writer's process
/// also seals what it has staged, and one commit may have the receipts of several checkpoints, oldest first.
pub trait Publish: Send + Sync + 'static {
    /// The number of the latest checkpoint whose output is visible, or 0 if there is none or it cannot tell.
    /// A job that would start from an earlier one is refused, unless the user accepts duplicates.
    fn published(&self, _disk: &dyn Disk) -> Result<u64> {
        Ok(0)
    }

    /// Fails if the checkpoint's staged output cannot be carried on with. It must change nothing, since another copy of
    /// the job may still be running.
    fn check(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Runs before each attempt reads any input, so it is the place to fail for an output that cannot be
    /// written. The epoch is that of the checkpoint that the attempt resumes from.
    fn prepare(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Makes what the writers have staged durable, but not yet visible. Whatever can fail belongs here.
    fn seal(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Makes the output of the receipts visible. After a crash it is called again with the same ones, maybe
    /// in two processes at once, and must not repeat what is visible already.
    fn commit(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// Removes what earlier attempts staged, apart from the epoch's items, and in the last epoch what this one
    /// did too. It follows an attempt's first and last commit. It must spare later attempts' output.
    fn sweep(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Ok(())
    }

    /// The items for a savepoint, which must not depend on anything that the job may yet remove.
    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        Ok(epoch.items.into())
    }

    /// Before an attempt that resumes a job which has written to this place: says what has vanished of the output that was
    /// committed by `taken_at`, as far as that can be told from what its readers may do.
    fn vanished(&self, _epoch: &Epoch<'_>, _taken_at: Timestamp) -> Option<String> {
        None
    }

    /// For [`Delivery::Whole`]: durably adds a writer's items, which no checkpoint has, to what the last commit publishes. It is
    /// how such a sink takes the [rejects](crate::sink::Written::rejects) that another sink's commit has found.
    fn append(&self, _epoch: &Epoch<'_>) -> Result<()> {
        Err(Error::refused(
            "rejects_need_sink",
            "it cannot take records between checkpoints",
        )
        .help("write the rejects to files or a server"))
    }

    /// Takes what a writer on a cluster has [relayed](crate::checkpoint::Remote::relay). See [`Reach`].
    fn receive(&self, _bytes: Vec<u8>) -> Result<()> {
        Ok(())
    }

    /// The job has ended, in whatever way. A writer may still be blocked, so this must not wait for one.
    fn close(&self) {}
}

/// What the writers of one sink gave to one checkpoint.
#[derive(Clone, Copy)]
pub struct Epoch<'a> {
    /// The run that is asking.
    pub attempt: &'a Attempt,
    /// See [`Snapshot::commit`].
    pub receipts: &'a [Encoded],
    /// See [`Snapshot::keep`].
    pub items: &'a [Encoded],
    /// Whether the job ends with it, for good.
    pub is_last: bool,
}

/// Writes one worker's share of an output.
pub trait Writer<T>: Send {
    /// Takes a batch, which may hold marks alone.
    fn write(&mut self, batch: Batch<T>) -> Result<()>;

    /// Whether it can take another batch, or finish. Until then the steps before it wait.
    fn poll_ready(&mut self, _waker: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// At a checkpoint: hands over what it has written since the last, as receipts to commit or items to keep.
    /// A writer that stages nothing must not return until what it has written is safe.
    fn stage(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Takes over the items of all the sink's writers in the checkpoint. One writer is asked, before any batch.
    fn inherit(&mut self, _items: &[Encoded]) -> Result<()> {
        Ok(())
    }

    /// There are no more batches. One more `stage` follows.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What the planner needs to know about a sink.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SinkInfo {
    /// Whether its writers look at the signs of their batches. If not, retractions are refused.
    pub applies_retractions: bool,
    /// Whether it keeps what stands, so that several panes of one window are refused unless they retract.
    pub needs_retractions: bool,
    /// Whether the job waits for the host program to read it, which a program that waits for the job cannot.
    pub waits_for_host: bool,
    /// The place that it replaces, such as a file, which no other sink may name.
    pub target: Option<String>,
    /// Where it writes at a server, in full but without secrets. A finished job is not taken to have written to another.
    pub address: Option<String>,
    /// The files that it writes, which no source of the pipeline may read.
    pub files: Option<OutputFiles>,
    /// Whether it throws its elements away, so that nothing is lost if the job ends early.
    pub discards: bool,
    /// Whether nothing confirms its output, so that a lost connection can lose some.
    pub may_lose: bool,
    /// When its output becomes visible.
    pub delivery: Delivery,
    /// From where its output can be written.
    pub reach: Reach,
    /// The guarantee that is wanted of it, in place of the job's.
    pub guarantee: Option<Guarantee>,
}

/// A file that a sink writes, or a folder that it fills.
#[derive(Clone, Debug)]
pub struct OutputFiles {
    /// The path, as the program has given it.
    pub path: PathBuf,
    /// Whether the path is that of a folder.
    pub is_folder: bool,
}

impl SinkInfo {
    /// The guarantee that it is run for, in a job with this one.
    pub fn aim(&self, job: Guarantee) -> Guarantee {
        match (self.delivery, self.guarantee.unwrap_or(job)) {
            (Delivery::Whole, _) => Guarantee::ExactlyOnce,
            (Delivery::Immediate, Guarantee::ExactlyOnce) => Guarantee::AtLeastOnce,
            (_, wanted) => wanted,
        }
    }
}

/// Whether a sink can be written from a cluster. For the two that are relayed, [`Publish`] acts in the program that has
/// submitted the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// Any process can write it.
    #[default]
    Anywhere,
    /// It is the program's standard output or the like, to which writers relay.
    Console,
    /// It is in the program's memory, to which writers relay.
    Memory,
    /// It is in the program's memory, and its writers must be too. A cluster refuses it.
    Local,
}

/// When a sink's output becomes visible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// As it is written, so it cannot be exactly once.
    #[default]
    Immediate,
    /// When its receipts are committed.
    Staged,
    /// It is one thing, such as a single file, that checkpoints keep as items until the job ends.
    Whole,
}
