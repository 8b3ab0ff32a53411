//! Exactly-once output to any server that has transactions.
//!
//! Each worker thread has a writer. Writers only encode records into *blocks* of about 1 MiB, which
//! are stored in the checkpoint. Once the checkpoint is durable, the blocks are written in a
//! transaction that also updates the sink's [`CommitMarker`] on the server. After a crash, the
//! marker says which blocks are still to be written. No transaction stays open across a checkpoint,
//! so nothing is lost if the server aborts one.
//!
//! A job without checkpoints has no marker, and its blocks wait in a [`SpillBuffer`], which
//! overflows to disk, until the job has succeeded. Under at-least-once and at-most-once, each
//! writer sends its blocks directly.
//!
//! A record that the server rejects is left out of the transaction, and is reported to the sink's
//! rejects (dead letters) before the transaction commits.
//!
//! An *attempt* is one run of the job, from a start or a restore until it ends or fails. Its
//! *token* is a random id, and `Attempt::is_durable` says whether the job has checkpoints. To
//! *claim* the marker is to read it in such a way that no *earlier copy* of the job (a process that
//! ran the same job before, and may still be running) can then update it unnoticed. An `Epoch` is
//! what a checkpoint holds for the sink: `receipts` are the writers' `Committable`s, and `items`
//! are their list state (as in Flink's operator state). An attempt's `restored` is the id of the
//! checkpoint that it resumes from, or 0. Its `allows_duplicates` is set by `--allow-duplicates`.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use futures::task::AtomicWaker;
use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Encoded, Guarantee, Snapshot};
use panewise_sdk::sink::{Delivery, Epoch, SinkInfo, Writer};
use panewise_sdk::spill::SpillBuffer;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::lock;
use crate::rejects::Rejects;

/// The size at which a block is full.
const BLOCK_BYTES: usize = 1 << 20;
/// The number of buffered blocks at which a writer asks for a checkpoint, and waits until the
/// previous checkpoint has been committed.
const MAX_BUFFERED_BLOCKS: usize = 64;
/// The number of bytes above which [`Connection::send`] flushes without being asked to.
pub(crate) const MAX_UNFLUSHED_BYTES: usize = 16 << 20;
/// The advice for errors that two jobs cause by sharing a marker.
const UNIQUE_ID_HELP: &str =
    "if another job writes to the same topic or table, give each sink its own `id`";

/// The server's record of how much of a sink's output has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CommitMarker {
    /// The id of the latest checkpoint of which some blocks have been written.
    pub(crate) checkpoint: u64,
    /// The token of the attempt that took the checkpoint. Another job uses the same checkpoint ids,
    /// so the id alone is not enough.
    pub(crate) token: u32,
    /// How many of the checkpoint's blocks have been written.
    pub(crate) blocks: usize,
}

/// A change to one sink's marker, which is part of a transaction.
pub(crate) struct MarkerUpdate<'a> {
    pub(crate) sink_id: &'a str,
    /// The marker that the server is expected to have.
    pub(crate) from: Option<CommitMarker>,
    pub(crate) to: CommitMarker,
}

/// A function that returns a block by its number. It is called again if a transaction is retried.
pub(crate) type GetBlock<'a> = &'a (dyn Fn(usize) -> Result<Vec<u8>> + Sync);

/// The table or the topics that a sink writes to.
pub(crate) trait Destination: Send + Sync + 'static {
    type Connection: Connection;
    const MAX_BLOCKS_PER_TRANSACTION: usize;

    /// Fails if the destination cannot be written to.
    fn check(&self) -> Result<()>;

    /// Returns a sink's marker, as far as it can be read without disturbing a running copy of the
    /// job.
    fn peek_marker(&self, sink_id: &str) -> Result<Option<CommitMarker>>;

    /// Returns a connection for transactions, and the sink's marker if the job has checkpoints.
    /// Afterwards, no earlier copy of the job can update the marker unnoticed.
    fn claim(&self, sink_id: &str, attempt: &Attempt) -> Result<Claim<Self::Connection>>;

    /// Returns a connection for [`Connection::send`].
    fn connect(&self, attempt: &Attempt) -> Result<Self::Connection>;
}

/// The connection through which a sink commits, and the sink's current marker.
pub(crate) struct Claim<C> {
    pub(crate) connection: C,
    pub(crate) marker: Option<CommitMarker>,
}

/// A connection to a [`Destination`]. It retries by itself while the server is unreachable, and
/// reports each record that the server rejects.
pub(crate) trait Connection: Send + 'static {
    /// Writes the blocks with the given numbers and updates the marker, all or nothing.
    fn transact(
        &mut self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        update: Option<&MarkerUpdate<'_>>,
        attempt: &Attempt,
    ) -> Result<()>;

    /// Writes a block without a marker, either now or by the next flush.
    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()>;

    /// Waits until the server has taken or rejected everything that has been sent.
    fn flush(&mut self, attempt: &Attempt) -> Result<()>;
}

/// Encoded records that have not been sent. Each block can be written without any other.
#[derive(Default)]
pub(crate) struct BlockBuffer {
    /// The blocks that take no more records.
    closed: Vec<Vec<u8>>,
    /// The block to which records are appended.
    pub(crate) open: Vec<u8>,
}

impl BlockBuffer {
    /// Closes the open block, unless it is empty. Must be called between two records.
    pub(crate) fn close_block(&mut self) {
        if !self.open.is_empty() {
            self.open.shrink_to_fit();
            self.closed.push(std::mem::take(&mut self.open));
        }
    }

    /// Closes the open block if it is full. Must be called between two records.
    pub(crate) fn close_block_if_full(&mut self) {
        if self.open.len() >= BLOCK_BYTES {
            self.close_block();
        }
    }
}

/// The output of one writer for one checkpoint, as the checkpoint stores it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Committable {
    checkpoint: u64,
    /// The token of the attempt that took the checkpoint.
    token: u32,
    blocks: Vec<Encoded>,
}

/// The ids of the last two checkpoints for which a writer had output, older first, or zeros. They
/// are the writer's list state, and tell a restored job how far the marker must have advanced.
type RecentCheckpoints = [u64; 2];

/// The part of a sink that creates its writers and commits their output.
pub(crate) struct Outbox<D: Destination> {
    pub(crate) destination: D,
    /// The sink's id, under which the server stores its marker.
    pub(crate) id: String,
    shared: Arc<Mutex<SharedState<D::Connection>>>,
}

/// The state that an outbox shares with its writers during one attempt.
struct SharedState<C> {
    /// The claim on the marker, which is made on first use.
    claim: Option<Claim<C>>,
    /// The blocks of a job without checkpoints, which are written when the job has succeeded.
    spilled_blocks: Option<SpillBuffer>,
}

impl<C> SharedState<C> {
    fn new() -> Self {
        Self {
            claim: None,
            spilled_blocks: None,
        }
    }
}

/// Returns the checkpoint id in a marker, or 0 if there is no marker.
fn checkpoint_id(marker: Option<CommitMarker>) -> u64 {
    marker.map_or(0, |marker| marker.checkpoint)
}

impl<D: Destination> Outbox<D> {
    pub(crate) fn new(destination: D, id: String) -> Self {
        Self {
            destination,
            id,
            shared: Arc::new(Mutex::new(SharedState::new())),
        }
    }

    /// Describes the sink. `service` is the kind of server, such as "Kafka". `address` names the
    /// topic or the table that the sink writes to.
    pub(crate) fn info(&self, service: &str, address: String) -> SinkInfo {
        let mut info = SinkInfo::default();
        // `Staged` means that output becomes visible only when it is committed.
        info.delivery = Delivery::Staged;
        // No two sinks of a job may have the same `target`. `address` must not change if a finished
        // job is run again on its checkpoints.
        info.target = Some(format!("the {service} sink `{}`", self.id));
        info.address = Some(address);
        info
    }

    /// Calls `action` with the claim on the marker, making the claim first if there is none.
    fn with_claim<T>(
        &self,
        attempt: &Attempt,
        action: impl FnOnce(&mut Claim<D::Connection>) -> Result<T>,
    ) -> Result<T> {
        let mut shared = lock(&self.shared);
        let claim = match &mut shared.claim {
            Some(claim) => claim,
            empty @ None => empty.insert(self.destination.claim(&self.id, attempt)?),
        };
        action(claim)
    }

    /// Returns the id of the latest checkpoint that has output on the server, or 0.
    pub(crate) fn published(&self) -> Result<u64> {
        let claimed_marker = lock(&self.shared).claim.as_ref().map(|claim| claim.marker);
        let marker = match claimed_marker {
            Some(marker) => marker,
            None => self.destination.peek_marker(&self.id)?,
        };
        Ok(checkpoint_id(marker))
    }

    /// Starts an attempt, and checks the destination. Also checks the marker if the restored
    /// checkpoint says that there has been output.
    pub(crate) fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        *lock(&self.shared) = SharedState::new();
        self.destination.check()?;
        // The restored committables may not have been written to the server yet. But the output of
        // any checkpoint that is older than all of them must be on the server.
        let first_pending = Encoded::decode_all::<Committable>(epoch.receipts)?
            .iter()
            .map(|committable| committable.checkpoint)
            .min();
        let last_committed = Encoded::decode_all::<RecentCheckpoints>(epoch.items)?
            .into_iter()
            .flatten()
            .filter(|&id| first_pending.is_none_or(|pending| id < pending))
            .max();
        if last_committed.is_some() || first_pending.is_some() {
            self.check_marker(epoch.attempt, last_committed.unwrap_or(0))?;
        }
        Ok(())
    }

    /// Claims the marker, and fails unless it lies between the checkpoint `committed` and the
    /// checkpoint that the attempt was restored from.
    fn check_marker(&self, attempt: &Attempt, committed: u64) -> Result<()> {
        let found = self.with_claim(attempt, |claim| Ok(checkpoint_id(claim.marker)))?;
        if attempt.allows_duplicates {
            return Ok(());
        }
        let mismatch = |code, cause: String| {
            Error::refused(
                code,
                format_args!("for the sink `{}`, the server {cause}", self.id),
            )
            .help(format_args!(
                "check the URL and the `id`, or go on with --allow-duplicates; {UNIQUE_ID_HELP}"
            ))
        };
        if found < committed {
            let cause = format!(
                "has no record of checkpoint {committed}, which the job has committed, so the server may have lost output"
            );
            return Err(mismatch("output_behind", cause));
        }
        if found > attempt.restored {
            let cause = format!(
                "has the output of checkpoint {found}, and the job would go back and repeat that"
            );
            return Err(mismatch("output_ahead", cause));
        }
        Ok(())
    }

    /// Splits a range of block numbers into one range for each transaction.
    fn transaction_ranges(blocks: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let size = D::MAX_BLOCKS_PER_TRANSACTION;
        let end = blocks.end;
        blocks
            .step_by(size)
            .map(move |first| first..end.min(first.saturating_add(size)))
    }

    /// Writes the blocks of a completed checkpoint, skipping any that the server already has. At
    /// the end of a job without checkpoints, writes all of the job's blocks.
    pub(crate) fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        // `is_last` says that the job finishes with this checkpoint.
        if epoch.is_last {
            let spilled_blocks = lock(&self.shared).spilled_blocks.take();
            if let Some(blocks) = spilled_blocks {
                return self.commit_without_marker(&blocks, epoch.attempt);
            }
        }
        let committables = Encoded::decode_all::<Committable>(epoch.receipts)?;
        let Some(latest) = committables
            .iter()
            .max_by_key(|committable| committable.checkpoint)
        else {
            return Ok(());
        };
        let blocks: Vec<_> = committables
            .iter()
            .flat_map(|committable| &committable.blocks)
            .collect();
        self.with_claim(epoch.attempt, |claim| {
            // A restored job may commit the committables of several checkpoints together. An
            // earlier commit may have covered only the first few of those checkpoints, so the
            // marker may name any of them.
            let is_from_committables = |marker: &CommitMarker| {
                committables.iter().any(|committable| {
                    committable.checkpoint == marker.checkpoint && committable.token == marker.token
                })
            };
            let written = claim
                .marker
                .filter(is_from_committables)
                .map_or(0, |marker| marker.blocks);
            let get_block = |number: usize| Ok(blocks[number].0.clone());
            for numbers in Self::transaction_ranges(written..blocks.len()) {
                let update = MarkerUpdate {
                    sink_id: &self.id,
                    from: claim.marker,
                    to: CommitMarker {
                        checkpoint: latest.checkpoint,
                        token: latest.token,
                        blocks: numbers.end,
                    },
                };
                claim
                    .connection
                    .transact(&get_block, numbers, Some(&update), epoch.attempt)?;
                claim.marker = Some(update.to);
            }
            Ok(())
        })
    }

    /// Writes the blocks of a job without checkpoints.
    fn commit_without_marker(&self, blocks: &SpillBuffer, attempt: &Attempt) -> Result<()> {
        self.with_claim(attempt, |claim| {
            for numbers in Self::transaction_ranges(0..blocks.count()) {
                claim
                    .connection
                    .transact(&|number| blocks.get(number), numbers, None, attempt)?;
            }
            Ok(())
        })
    }

    /// Creates a writer that calls `encode` to append each batch of elements to its blocks.
    pub(crate) fn writer<T>(
        &self,
        attempt: &Attempt,
        encode: impl FnMut(Batch<T>, &mut BlockBuffer, &mut Rejects) -> Result<()> + Send + 'static,
    ) -> Result<Box<dyn Writer<T>>> {
        let is_exactly_once = attempt.guarantee == Guarantee::ExactlyOnce;
        // `remote` is set if the job runs on a cluster of several processes. Only the one process
        // that commits may claim the marker. The 0 means that no earlier checkpoint is known to
        // have been committed.
        if is_exactly_once && attempt.remote.is_none() && lock(&self.shared).claim.is_none() {
            self.check_marker(attempt, 0)?;
        }
        let rejects = Rejects::new(attempt);
        let connection = if is_exactly_once {
            None
        } else {
            Some(self.destination.connect(attempt)?)
        };
        Ok(Box::new(OutboxWriter {
            encode,
            buffer: BlockBuffer::default(),
            rejects,
            connection,
            shared: Arc::clone(&self.shared),
            recent_checkpoints: [0; 2],
            uncommitted: Arc::default(),
            attempt: attempt.clone(),
        }))
    }
}

/// Returns the error for a marker that another job, or another copy of this job, has updated.
pub(crate) fn fenced_error(sink_id: &str) -> Error {
    let cause = format!("another job or copy has taken over the sink `{sink_id}`");
    Error::new(ErrorKind::Superseded, cause).help(UNIQUE_ID_HELP)
}

/// One worker thread's writer. `E` is the function that encodes a batch of elements, and `C` is the
/// connection.
struct OutboxWriter<E, C> {
    encode: E,
    buffer: BlockBuffer,
    rejects: Rejects,
    /// The writer's own connection, which it has only under at-least-once and at-most-once.
    connection: Option<C>,
    shared: Arc<Mutex<SharedState<C>>>,
    recent_checkpoints: RecentCheckpoints,
    uncommitted: Arc<UncommittedCheckpoints>,
    attempt: Attempt,
}

/// The checkpoints whose barriers a writer has handled, and that have not been committed.
#[derive(Default)]
struct UncommittedCheckpoints {
    count: AtomicUsize,
    /// The waker of the writer's task, which is woken at each commit.
    waker: AtomicWaker,
}

impl<E, C: Connection> OutboxWriter<E, C> {
    /// Sends or spills the closed blocks, unless they have to go into a checkpoint.
    fn forward_closed_blocks(&mut self) -> Result<()> {
        if let Some(connection) = &mut self.connection {
            for block in self.buffer.closed.drain(..) {
                connection.send(block, &self.attempt)?;
            }
        } else if !self.attempt.is_durable {
            for block in self.buffer.closed.drain(..) {
                lock(&self.shared)
                    .spilled_blocks
                    .get_or_insert_with(|| SpillBuffer::new(&self.attempt.budget))
                    .push(block)?;
            }
        }
        Ok(())
    }
}

impl<T, E, C> Writer<T> for OutboxWriter<E, C>
where
    E: FnMut(Batch<T>, &mut BlockBuffer, &mut Rejects) -> Result<()> + Send,
    C: Connection,
{
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        (self.encode)(batch, &mut self.buffer, &mut self.rejects)?;
        self.rejects.report()?;
        if self.buffer.closed.len() >= MAX_BUFFERED_BLOCKS {
            self.attempt.ask_for_checkpoint();
        }
        if self.connection.is_some() {
            self.buffer.close_block();
        } else {
            self.buffer.close_block_if_full();
        }
        self.forward_closed_blocks()
    }

    /// Applies backpressure while the writer holds `MAX_BUFFERED_BLOCKS` or more.
    ///
    /// The writer waits only for the commit of a checkpoint whose barrier it has already handled.
    /// Waiting for any other checkpoint would be a deadlock, because that checkpoint's barrier has
    /// yet to pass through the writer. On a cluster, even a checkpoint whose barrier the writer has
    /// handled may never complete. So there the writer does not wait, and is held back at the next
    /// barrier instead.
    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.uncommitted.waker.register(waker);
        if self.buffer.closed.len() >= MAX_BUFFERED_BLOCKS
            && self.uncommitted.count.load(SeqCst) > 0
            && self.attempt.remote.is_none()
        {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    /// Handles a checkpoint's barrier. Under exactly-once, moves the buffered blocks into the
    /// checkpoint. Under the other guarantees, waits until the server has taken them.
    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.buffer.close_block();
        self.forward_closed_blocks()?;
        if let Some(connection) = &mut self.connection {
            return connection.flush(&self.attempt);
        }
        if !self.buffer.closed.is_empty() {
            let checkpoint = snapshot.barrier.id;
            let blocks = self.buffer.closed.drain(..).map(Encoded).collect();
            let [_, previous] = self.recent_checkpoints;
            self.recent_checkpoints = [previous, checkpoint];
            // This only stores the committable in the checkpoint. `Outbox::commit` writes it later.
            snapshot.commit(&Committable {
                checkpoint,
                token: self.attempt.token,
                blocks,
            })?;
        }
        let uncommitted = Arc::clone(&self.uncommitted);
        uncommitted.count.fetch_add(1, SeqCst);
        // The callback runs once the checkpoint has been committed.
        snapshot.then(move || {
            uncommitted.count.fetch_sub(1, SeqCst);
            uncommitted.waker.wake();
            Ok(())
        });
        // `keep` stores the writer's list state.
        snapshot.keep(&self.recent_checkpoints)
    }

    /// Restores the writer from the list state that earlier writers stored.
    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        let latest = Encoded::decode_all::<RecentCheckpoints>(items)?
            .into_iter()
            .flatten()
            .max();
        // Once the user has accepted lost or repeated output with `--allow-duplicates`, the marker
        // says nothing about the earlier checkpoints.
        let latest = if self.attempt.allows_duplicates {
            0
        } else {
            latest.unwrap_or(0)
        };
        self.recent_checkpoints = [latest; 2];
        Ok(())
    }
}

/// Implements [`Publish`](panewise_sdk::sink::Publish) for a sink that has a field `outbox`.
macro_rules! impl_publish_by_outbox {
    ($Sink:ident) => {
        impl<T: 'static> panewise_sdk::sink::Publish for $Sink<T> {
            fn published(&self, _: &dyn panewise_sdk::checkpoint::Disk) -> Result<u64> {
                self.outbox.published()
            }

            fn prepare(&self, epoch: &panewise_sdk::sink::Epoch<'_>) -> Result<()> {
                self.outbox.prepare(epoch)
            }

            fn commit(&self, epoch: &panewise_sdk::sink::Epoch<'_>) -> Result<()> {
                self.outbox.commit(epoch)
            }
        }
    };
}

pub(crate) use impl_publish_by_outbox;
