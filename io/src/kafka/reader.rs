//! Reads one partition. A source's partitions share one client, and each has its own queue there, so each is paused by itself.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::task::AtomicWaker;
use panewise_sdk::source::{Chunk, Read, Reader};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use rdkafka::Offset;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Message};

use super::background::Background;
use super::client::{Detached, Reports, consumer, list};
use super::partitions::{Partition, lacks_offset};
use crate::service::{Address, lock, refused, reject};

/// How often a reader looks at its broker's health and its partition's end.
const REVIEW: Duration = Duration::from_millis(500);
/// The least time between two notices about brokers.
const COMPLAINTS: Duration = Duration::from_secs(10);

pub(super) type Decoder<T> = Arc<dyn Fn(&str, &BorrowedMessage<'_>) -> Result<T> + Send + Sync>;

pub(super) struct Fetcher {
    client: Detached<Arc<BaseConsumer<Reports>>>,
    address: Address,
    background: Arc<Background>,
    complained: Mutex<Option<Instant>>,
}

impl Fetcher {
    pub(super) fn new(background: Arc<Background>) -> Result<Arc<Self>> {
        let address = &background.cluster.address;
        let client = Detached::new(Arc::new(consumer(
            address,
            &[("statistics.interval.ms", "1000")],
        )?));
        Ok(Arc::new(Self {
            client,
            address: address.clone(),
            background,
            complained: Mutex::default(),
        }))
    }

    /// Takes what the client has reported about no partition in particular, and returns the notices.
    fn attend(&self) -> Result<Vec<String>> {
        // It gives nothing after statistics, as it does when it has nothing.
        for event in (0..16).filter_map(|_| self.client.poll(Duration::ZERO)) {
            match event {
                Ok(message) => {
                    return Err(Error::failed(format_args!(
                        "a record of `{}` has missed its queue",
                        message.topic()
                    )));
                }
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                    return Err(self.address.unreachable(error));
                }
                Err(_) => {}
            }
        }
        let (mut notices, mut complained) = (
            std::mem::take(&mut *lock(&self.background.notices)),
            lock(&self.complained),
        );
        if let Some((reason, _)) = lock(&self.client.context().trouble).take()
            && complained.is_none_or(|at| at.elapsed() >= COMPLAINTS)
        {
            *complained = Some(Instant::now());
            notices.push(format!(
                "it has trouble with {}, and keeps trying: {reason}",
                self.address
            ));
        }
        Ok(notices)
    }
}

pub(super) struct PartitionReader<T> {
    /// It must be dropped before the fetcher, which closes the client.
    queue: PartitionQueue<Reports>,
    fetcher: Arc<Fetcher>,
    partition: Partition,
    decode: Decoder<T>,
    waker: Arc<AtomicWaker>,
    /// Whether the last that it has heard is that the partition has no more.
    is_at_end: bool,
    /// Whether its broker is up, without which silence means nothing.
    is_served: bool,
    readable_until: Option<i64>,
    next_review: Timestamp,
    wants_checkpoint: bool,
}

impl<T> PartitionReader<T> {
    pub(super) fn new(
        fetcher: Arc<Fetcher>,
        mut partition: Partition,
        decode: Decoder<T>,
        wants_checkpoint: bool,
    ) -> Result<Self> {
        let (topic, number) = &partition.place;
        let queue = fetcher.client.split_partition_queue(topic, *number);
        let (mut queue, waker) = (
            queue.ok_or_else(|| refused(format_args!("cannot read {partition}")))?,
            Arc::<AtomicWaker>::default(),
        );
        let shared = Arc::clone(&waker);
        queue.set_nonempty_callback(move || shared.wake());
        let start = match partition.next {
            Some(next) if !partition.is_new => Offset::Offset(next),
            _ => Offset::Beginning,
        };
        partition.is_new = false;
        let start = list([(&partition.place, start)])?;
        fetcher
            .client
            .incremental_assign(&start)
            .map_err(|error| fetcher.address.unreachable(error))?;
        let (is_at_end, is_served, readable_until, next_review) =
            (false, true, None, Timestamp::MIN);
        Ok(Self {
            queue,
            fetcher,
            partition,
            decode,
            waker,
            is_at_end,
            is_served,
            readable_until,
            next_review,
            wants_checkpoint,
        })
    }

    fn review(&mut self, chunk: &mut Chunk<'_, T>) -> Result<()> {
        self.next_review = chunk.now() + REVIEW;
        self.fetcher
            .attend()?
            .into_iter()
            .for_each(|notice| chunk.notify(notice));
        if let Some(loss) = self.fetcher.background.replacement(&self.partition)? {
            return Err(lost(loss, chunk));
        }
        if let Some(ends) = &*lock(&self.fetcher.client.context().ends) {
            let end = ends.get(&self.partition.place).copied();
            (self.is_served, self.readable_until) = (
                end.is_some(),
                end.filter(|&end| end >= 0).or(self.readable_until),
            );
        }
        // Markers of transactions and aborted records take offsets and are never delivered.
        if self.is_at_end && self.partition.next < self.readable_until {
            let positions = self.fetcher.client.position().map_err(Error::failed)?;
            let own = positions.find_partition(&self.partition.place.0, self.partition.place.1);
            let passed = own
                .and_then(|own| own.offset().to_raw())
                .filter(|&offset| offset >= 0);
            self.partition.next = self.partition.next.max(passed);
        }
        if std::mem::take(&mut self.wants_checkpoint) {
            chunk.attempt().ask_for_checkpoint();
        }
        Ok(())
    }

    fn fault(&self, error: KafkaError, chunk: &Chunk<'_, T>) -> Error {
        match error.rdkafka_error_code() {
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                lost(lacks_offset(&self.partition), chunk)
            }
            _ => Error::failed(format_args!("cannot read {}: {error}", self.partition))
                .help("check the topic, and the user's rights"),
        }
    }
}

/// The error for records that have gone. If the user accepts such losses it restarts the job, which then moves past them.
fn lost<T>(cause: String, chunk: &Chunk<'_, T>) -> Error {
    if chunk.attempt().allows_data_loss {
        Error::failed(cause)
    } else {
        Error::data_loss(cause)
    }
}

impl<T> Reader<T, Partition> for PartitionReader<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if chunk.now() >= self.next_review {
            self.review(chunk)?;
        }
        self.waker.register(chunk.waker());
        let end = self.partition.end.unwrap_or(i64::MAX);
        for _ in 0..chunk.room() {
            if self.partition.next.unwrap_or(0) >= end {
                return Ok(Read::Done);
            }
            match self.queue.poll(Duration::ZERO) {
                Some(Ok(message)) if message.offset() >= end => self.partition.next = Some(end),
                Some(Ok(message)) => {
                    match (self.decode)(&self.partition.place.0, &message) {
                        Ok(record) => chunk.push(record),
                        Err(error) => {
                            let input = format!("{}, offset {}", self.partition, message.offset());
                            chunk.reject(reject(
                                error,
                                input,
                                message.payload().unwrap_or_default(),
                            )?)?
                        }
                    }
                    (self.partition.next, self.is_at_end) = (Some(message.offset() + 1), false);
                }
                // A bounded read ends no later than the partition did when the job began.
                Some(Err(KafkaError::PartitionEOF(_))) if end < i64::MAX => {
                    self.partition.next = Some(end)
                }
                Some(Err(KafkaError::PartitionEOF(_))) => self.is_at_end = true,
                Some(Err(error)) => return Err(self.fault(error, chunk)),
                None if self.is_at_end && self.is_served => {
                    return Ok(Read::PendingUntil(self.next_review));
                }
                None => return Ok(Read::Fetching(Some(self.next_review))),
            }
        }
        Ok(Read::More)
    }

    fn rest(&self) -> Partition {
        self.partition.clone()
    }

    fn lag(&self) -> Option<u64> {
        let until = self.partition.end.or(self.readable_until)?;
        Some(if self.is_at_end {
            0
        } else {
            (until - self.partition.next?).max(0).unsigned_abs()
        })
    }
}

impl<T> Drop for PartitionReader<T> {
    fn drop(&mut self) {
        _ = list([(&self.partition.place, Offset::Invalid)])
            .map(|own| self.fetcher.client.incremental_unassign(&own));
    }
}
