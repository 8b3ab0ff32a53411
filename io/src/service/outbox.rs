//! Exactly once, for any server that has transactions.
//!
//! Writers only encode, and their blocks of records go into the checkpoint. Once that is durable, the blocks are written in
//! a transaction that also moves the sink's [`Marker`] at the server. After a crash the marker says which are left. No transaction
//! stays open across a checkpoint, so a server that gives up on one loses nothing.
//!
//! A job without checkpoints has no marker, and its blocks wait in a [`SpillBuffer`] until it has succeeded. Under the weaker guarantees
//! each writer sends by itself.
//!
//! A record that the server rejects is left out of the transaction, and reported to the sink's rejects before that commits.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use futures::task::AtomicWaker;
use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Encoded, Guarantee, Snapshot};
use panewise_sdk::sink::{Delivery, Epoch, SinkInfo, Writer};
use panewise_sdk::spill::SpillBuffer;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use super::lock;
use crate::rejects::Rejects;

/// The size at which a block is full.
const BLOCK: usize = 1 << 20;
/// How many blocks a writer gathers before it asks for a checkpoint, and waits for the commit of the last.
const HEAVY: usize = 64;
/// Under the weaker guarantees, the bytes at which a link does not wait for the next flush.
pub(crate) const HELD: usize = 16 << 20;

/// How far a sink's output has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marker {
    pub(crate) checkpoint: u64,
    /// That of the attempt which took the checkpoint, since another job's has the same numbers.
    pub(crate) token: u32,
    /// How many of the checkpoint's blocks.
    pub(crate) blocks: usize,
}

/// A change of one sink's marker.
pub(crate) struct Move<'a> {
    pub(crate) sink: &'a str,
    pub(crate) from: Option<Marker>,
    pub(crate) to: Marker,
}

/// Gives a block by its number, as often as a transaction has to be tried.
pub(crate) type Blocks<'a> = &'a (dyn Fn(usize) -> Result<Vec<u8>> + Sync);

/// The server's side of a sink.
pub(crate) trait Destination: Send + Sync + 'static {
    type Link: Link;
    /// The most blocks in one transaction.
    const AT_ONCE: usize;

    /// Fails if it cannot be written.
    fn check(&self) -> Result<()>;

    /// A sink's marker, as far as that can be known without disturbing a running copy of the job.
    fn peek(&self, sink: &str) -> Result<Option<Marker>>;

    /// A link for transactions, with the sink's marker if the job has checkpoints. No earlier copy can move that unnoticed.
    fn claim(&self, sink: &str, attempt: &Attempt) -> Result<(Self::Link, Option<Marker>)>;

    /// A link for [`Link::send`].
    fn connect(&self, attempt: &Attempt) -> Result<Self::Link>;
}

/// A connection, which waits out a server's absence by itself. It reports each record that the server rejects.
pub(crate) trait Link: Send + 'static {
    /// Writes some blocks and moves the marker, all or nothing.
    fn transact(
        &mut self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        marker: Option<&Move<'_>>,
        attempt: &Attempt,
    ) -> Result<()>;

    /// Writes a block, now or by the next flush.
    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()>;

    fn flush(&mut self, attempt: &Attempt) -> Result<()>;
}

/// Encoded records. A block can be written without any other.
#[derive(Default)]
pub(crate) struct Unsent {
    full: Vec<Vec<u8>>,
    pub(crate) open: Vec<u8>,
}

impl Unsent {
    /// Between two records: begins a new block if the open one is full, or in any case.
    pub(crate) fn cut(&mut self, in_any_case: bool) {
        if self.open.len() >= if in_any_case { 1 } else { BLOCK } {
            self.open.shrink_to_fit();
            self.full.push(std::mem::take(&mut self.open));
        }
    }
}

/// What one writer gives to one checkpoint.
#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    checkpoint: u64,
    token: u32,
    blocks: Vec<Encoded>,
}

/// The last two checkpoints that had output from one writer. It shows where the marker must have been.
type Staged = [u64; 2];

pub(crate) struct Outbox<D: Destination> {
    pub(crate) destination: D,
    /// The name of the marker.
    pub(crate) id: String,
    shared: Arc<Mutex<Shared<D::Link>>>,
}

struct Shared<L> {
    claim: Option<(L, Option<Marker>)>,
    pile: Option<SpillBuffer>,
}

const OWN_ID: &str = "if another job writes to the same place, give each sink an `id` of its own";

impl<D: Destination> Outbox<D> {
    pub(crate) fn new(destination: D, id: String) -> Self {
        Self {
            destination,
            id,
            shared: Arc::new(Mutex::new(Shared {
                claim: None,
                pile: None,
            })),
        }
    }

    pub(crate) fn info(&self, service: &str, address: String) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.delivery = Delivery::Staged;
        info.target = Some(format!("the {service} sink `{}`", self.id));
        info.address = Some(address);
        info
    }

    fn claimed<T>(
        &self,
        attempt: &Attempt,
        act: impl FnOnce(&mut D::Link, &mut Option<Marker>) -> Result<T>,
    ) -> Result<T> {
        let claim = &mut lock(&self.shared).claim;
        let (link, marker) = match claim {
            Some(claim) => claim,
            None => claim.insert(self.destination.claim(&self.id, attempt)?),
        };
        act(link, marker)
    }

    pub(crate) fn published(&self) -> Result<u64> {
        let known = lock(&self.shared).claim.as_ref().map(|&(_, marker)| marker);
        Ok(known
            .map_or_else(|| self.destination.peek(&self.id), Ok)?
            .map_or(0, |marker| marker.checkpoint))
    }

    pub(crate) fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        *lock(&self.shared) = Shared {
            claim: None,
            pile: None,
        };
        self.destination.check()?;
        let pending = Encoded::decode_all::<Receipt>(epoch.receipts)?
            .iter()
            .map(|receipt| receipt.checkpoint)
            .min();
        let staged = Encoded::decode_all::<Staged>(epoch.items)?
            .into_iter()
            .flatten();
        let committed = staged
            .filter(|&id| pending.is_none_or(|pending| id < pending))
            .max();
        committed
            .or(pending.map(|_| 0))
            .map_or(Ok(()), |committed| {
                self.check_marker(epoch.attempt, committed)
            })
    }

    /// Claims the marker, which must lie between a checkpoint that was committed and the one that the attempt resumes from.
    fn check_marker(&self, attempt: &Attempt, committed: u64) -> Result<()> {
        let found = self.claimed(attempt, |_, marker| {
            Ok(marker.map_or(0, |marker| marker.checkpoint))
        })?;
        let (code, cause) = match found {
            _ if attempt.allows_duplicates => return Ok(()),
            _ if found < committed => (
                "output_behind",
                format!(
                    "has no record of checkpoint {committed}, which the job has committed, so it may have lost output"
                ),
            ),
            _ if found > attempt.restored => (
                "output_ahead",
                format!(
                    "has the output of checkpoint {found}, and the job would go back and repeat that"
                ),
            ),
            _ => return Ok(()),
        };
        Err(Error::refused(
            code,
            format_args!("for the sink `{}`, the server {cause}", self.id),
        )
        .help(format_args!(
            "check the URL and the `id`, or go on with --allow-duplicates; {OWN_ID}"
        )))
    }

    pub(crate) fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        let runs = |from: usize, count: usize| {
            (from..count)
                .step_by(D::AT_ONCE)
                .map(move |first| first..count.min(first.saturating_add(D::AT_ONCE)))
        };
        let pile = lock(&self.shared).pile.take_if(|_| epoch.is_last);
        if let Some(pile) = pile {
            return self.claimed(epoch.attempt, |link, _| {
                for run in runs(0, pile.count()) {
                    link.transact(&|number| pile.get(number), run, None, epoch.attempt)?;
                }
                Ok(())
            });
        }
        let receipts = Encoded::decode_all::<Receipt>(epoch.receipts)?;
        let Some(&Receipt {
            checkpoint, token, ..
        }) = receipts.iter().max_by_key(|receipt| receipt.checkpoint)
        else {
            return Ok(());
        };
        let blocks = Vec::from_iter(receipts.iter().flat_map(|receipt| &receipt.blocks));
        self.claimed(epoch.attempt, |link, marker| {
            // An earlier commit may have had just the first of these receipts.
            let begun = marker.filter(|marker| {
                receipts
                    .iter()
                    .any(|own| (own.checkpoint, own.token) == (marker.checkpoint, marker.token))
            });
            for run in runs(begun.map_or(0, |marker| marker.blocks), blocks.len()) {
                let step = Move {
                    sink: &self.id,
                    from: *marker,
                    to: Marker {
                        checkpoint,
                        token,
                        blocks: run.end,
                    },
                };
                link.transact(
                    &|number| Ok(blocks[number].0.clone()),
                    run,
                    Some(&step),
                    epoch.attempt,
                )?;
                *marker = Some(step.to);
            }
            Ok(())
        })
    }

    pub(crate) fn writer<T>(
        &self,
        attempt: &Attempt,
        encode: impl FnMut(Batch<T>, &mut Unsent, &mut Rejects) -> Result<()> + Send + 'static,
    ) -> Result<Box<dyn Writer<T>>> {
        let is_exact = attempt.guarantee == Guarantee::ExactlyOnce;
        // On a cluster the claim is that of the one process which commits.
        if is_exact && attempt.remote.is_none() && lock(&self.shared).claim.is_none() {
            self.check_marker(attempt, 0)?;
        }
        Ok(Box::new(Gathering {
            encode,
            unsent: Unsent::default(),
            rejects: Rejects::new(attempt),
            link: (!is_exact)
                .then(|| self.destination.connect(attempt))
                .transpose()?,
            shared: Arc::clone(&self.shared),
            staged: [0; 2],
            uncommitted: Arc::default(),
            attempt: attempt.clone(),
        }))
    }
}

/// The error for a marker that somebody else has moved.
pub(crate) fn fenced(sink: &str) -> Error {
    let cause = format!("another job or copy has taken over the sink `{sink}`");
    Error::new(panewise_sdk::ErrorKind::Superseded, cause).help(OWN_ID)
}

struct Gathering<E, L> {
    encode: E,
    unsent: Unsent,
    rejects: Rejects,
    /// Present under the weaker guarantees.
    link: Option<L>,
    shared: Arc<Mutex<Shared<L>>>,
    staged: Staged,
    /// How many checkpoints that it has passed have not been committed, and what waits for them.
    uncommitted: Arc<(AtomicUsize, AtomicWaker)>,
    attempt: Attempt,
}

impl<E, L: Link> Gathering<E, L> {
    /// Passes on the blocks that do not wait for a checkpoint.
    fn pass_on(&mut self, all: bool) -> Result<()> {
        self.unsent.cut(all || self.link.is_some());
        match &mut self.link {
            Some(link) => self
                .unsent
                .full
                .drain(..)
                .try_for_each(|block| link.send(block, &self.attempt)),
            None if self.attempt.is_durable => Ok(()),
            None => self.unsent.full.drain(..).try_for_each(|block| {
                lock(&self.shared)
                    .pile
                    .get_or_insert_with(|| SpillBuffer::new(&self.attempt.budget))
                    .push(block)
            }),
        }
    }
}

impl<T, E: FnMut(Batch<T>, &mut Unsent, &mut Rejects) -> Result<()> + Send, L: Link> Writer<T>
    for Gathering<E, L>
{
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        (self.encode)(batch, &mut self.unsent, &mut self.rejects)?;
        self.rejects.report()?;
        if self.unsent.full.len() >= HEAVY {
            self.attempt.ask_for_checkpoint();
        }
        self.pass_on(false)
    }

    /// It waits only for a checkpoint whose barrier it has passed, since any other would be waiting for it. A cluster need not
    /// complete that one, and holds the writer back at the next barrier instead.
    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.uncommitted.1.register(waker);
        if self.unsent.full.len() >= HEAVY
            && self.uncommitted.0.load(SeqCst) > 0
            && self.attempt.remote.is_none()
        {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.pass_on(true)?;
        if let Some(link) = &mut self.link {
            return link.flush(&self.attempt);
        } else if !self.unsent.full.is_empty() {
            let (checkpoint, blocks) = (
                snapshot.barrier.id,
                self.unsent.full.drain(..).map(Encoded).collect(),
            );
            self.staged = [self.staged[1], checkpoint];
            snapshot.commit(&Receipt {
                checkpoint,
                token: self.attempt.token,
                blocks,
            })?;
        }
        let uncommitted = Arc::clone(&self.uncommitted);
        uncommitted.0.fetch_add(1, SeqCst);
        snapshot.then(move || {
            uncommitted.0.fetch_sub(1, SeqCst);
            uncommitted.1.wake();
            Ok(())
        });
        snapshot.keep(&self.staged)
    }

    /// After an accepted loss or rollback the marker says nothing about the earlier checkpoints.
    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        let latest = Encoded::decode_all::<Staged>(items)?
            .into_iter()
            .flatten()
            .max();
        self.staged = [latest
            .filter(|_| !self.attempt.allows_duplicates)
            .unwrap_or(0); 2];
        Ok(())
    }
}

/// Implements [`Publish`](panewise_sdk::sink::Publish) for a sink with the field `outbox`.
macro_rules! publish_by_outbox {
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

pub(crate) use publish_by_outbox;
