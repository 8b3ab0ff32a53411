//! The reader of one Kafka partition.
//!
//! A source's readers share one consumer. Each partition has its own queue in that consumer, so
//! that one partition can be paused while the others are read.
//!
//! A *split* is the part of the input that one reader reads, here one partition. The runner passes
//! the reader a `Chunk`, which collects the elements of one call to `read`, the rejects (dead
//! letters), and the notices for the user (`Chunk::say`).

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

use super::background::BackgroundTasks;
use super::client::{ClientEvents, DropInBackground, create_consumer, offset_list};
use super::partitions::PartitionSplit;
use crate::service::{Address, lock, permanent_error, reject_message};

/// The interval between a reader's *status checks*, which look at its broker's health and its
/// partition's end.
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between two notices about broker errors.
const MIN_NOTICE_INTERVAL: Duration = Duration::from_secs(10);
/// The number of times that a status check polls the consumer's main queue.
const POLLS_PER_STATUS_CHECK: usize = 16;

/// A function that decodes a record, given its topic.
pub(super) type DecodeFn<T> = Arc<dyn Fn(&str, &BorrowedMessage<'_>) -> Result<T> + Send + Sync>;

/// The consumer that a source's readers share.
pub(super) struct SharedConsumer {
    client: DropInBackground<Arc<BaseConsumer<ClientEvents>>>,
    address: Address,
    /// The source's periodic requests, which check topic ids and may leave notices for the user.
    background: Arc<BackgroundTasks>,
    /// The time of the last notice about a broker error.
    last_notice: Mutex<Option<Instant>>,
}

impl SharedConsumer {
    pub(super) fn new(background: Arc<BackgroundTasks>) -> Result<Arc<Self>> {
        let address = background.cluster.address.clone();
        let consumer = create_consumer(&address, &[("statistics.interval.ms", "1000")])?;
        Ok(Arc::new(Self {
            client: DropInBackground::new(Arc::new(consumer)),
            address,
            background,
            last_notice: Mutex::default(),
        }))
    }

    /// Handles the consumer's events that belong to no partition, and returns notices for the user.
    fn poll_events(&self) -> Result<Vec<String>> {
        // `poll` returns `None` after handling statistics as well as when the queue is empty, so
        // `None` is no reason to stop.
        for _ in 0..POLLS_PER_STATUS_CHECK {
            match self.client.poll(Duration::ZERO) {
                Some(Ok(message)) => {
                    return Err(Error::failed(format_args!(
                        "a record of `{}` has missed its partition's queue",
                        message.topic()
                    )));
                }
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => {
                    return Err(self.address.unreachable(error));
                }
                Some(Err(_)) | None => {}
            }
        }
        let mut notices = std::mem::take(&mut *lock(&self.background.notices));
        let mut last_notice = lock(&self.last_notice);
        let broker_error = lock(&self.client.context().broker_error).take();
        if let Some(error) = broker_error
            && last_notice.is_none_or(|time| time.elapsed() >= MIN_NOTICE_INTERVAL)
        {
            *last_notice = Some(Instant::now());
            notices.push(format!(
                "the source has trouble with {}, and keeps trying: {}",
                self.address, error.reason
            ));
        }
        Ok(notices)
    }
}

/// The reader of one partition.
pub(super) struct PartitionReader<T> {
    /// The partition's queue. It must be dropped before `consumer`, which closes the client.
    queue: PartitionQueue<ClientEvents>,
    consumer: Arc<SharedConsumer>,
    split: PartitionSplit,
    decode: DecodeFn<T>,
    /// The waker that is called when the queue stops being empty.
    waker: Arc<AtomicWaker>,
    /// Whether the last event from the queue was the end of the partition.
    is_at_end: bool,
    /// Whether the partition's broker is up. If it is not, an empty queue does not mean that the
    /// partition has no new records.
    is_broker_up: bool,
    /// The partition's last stable offset, up to which committed records can be read.
    stable_offset: Option<i64>,
    next_status_check: Timestamp,
    /// Whether the next status check asks for a checkpoint. A source that starts at the latest
    /// offsets needs one early, to store those offsets.
    wants_checkpoint: bool,
}

impl<T> PartitionReader<T> {
    /// Assigns the partition to the consumer, starting at the split's next offset.
    pub(super) fn new(
        consumer: Arc<SharedConsumer>,
        mut split: PartitionSplit,
        decode: DecodeFn<T>,
        wants_checkpoint: bool,
    ) -> Result<Self> {
        let (topic, number) = &split.partition;
        let Some(mut queue) = consumer.client.split_partition_queue(topic, *number) else {
            return Err(permanent_error(format_args!("cannot read {split}")));
        };
        let waker = Arc::<AtomicWaker>::default();
        let queue_waker = Arc::clone(&waker);
        queue.set_nonempty_callback(move || queue_waker.wake());
        // `next` is the next offset to read. `is_new` marks a partition that is read from its first
        // offset, whatever that is by now.
        let start = match split.next {
            Some(next) if !split.is_new => Offset::Offset(next),
            _ => Offset::Beginning,
        };
        split.is_new = false;
        let assignment = offset_list([(&split.partition, start)])?;
        consumer
            .client
            .incremental_assign(&assignment)
            .map_err(|error| consumer.address.unreachable(error))?;
        Ok(Self {
            queue,
            consumer,
            split,
            decode,
            waker,
            is_at_end: false,
            is_broker_up: true,
            stable_offset: None,
            next_status_check: Timestamp::MIN,
            wants_checkpoint,
        })
    }

    /// Passes on notices, fails if the topic has been recreated, and updates what the reader knows
    /// about the broker and the partition's end.
    fn check_status(&mut self, chunk: &mut Chunk<'_, T>) -> Result<()> {
        self.next_status_check = chunk.now() + STATUS_INTERVAL;
        for notice in self.consumer.poll_events()? {
            chunk.say(notice);
        }
        if let Some(cause) = self.consumer.background.check_topic_id(&self.split)? {
            return Err(data_loss_error(cause, chunk));
        }
        // These offsets come from librdkafka's statistics, and omit the partitions whose broker is
        // down.
        if let Some(offsets) = &*lock(&self.consumer.client.context().stable_offsets) {
            let offset = offsets.get(&self.split.partition).copied();
            self.is_broker_up = offset.is_some();
            // A negative offset means that the client does not know it yet.
            self.stable_offset = offset.filter(|&offset| offset >= 0).or(self.stable_offset);
        }
        // Transaction markers and aborted records take up offsets but are never delivered, so the
        // consumer's position can be ahead of the last record.
        if self.is_at_end && self.split.next < self.stable_offset {
            let positions = self.consumer.client.position().map_err(Error::failed)?;
            let (topic, number) = &self.split.partition;
            let position = positions
                .find_partition(topic, *number)
                .and_then(|entry| entry.offset().to_raw())
                .filter(|&offset| offset >= 0);
            self.split.next = self.split.next.max(position);
        }
        if self.wants_checkpoint {
            self.wants_checkpoint = false;
            chunk.attempt().ask_for_checkpoint();
        }
        Ok(())
    }

    /// Converts an error from the partition's queue.
    fn read_error(&self, error: KafkaError, chunk: &Chunk<'_, T>) -> Error {
        match error.rdkafka_error_code() {
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                data_loss_error(self.split.missing_offset_message(), chunk)
            }
            _ => Error::failed(format_args!("cannot read {}: {error}", self.split))
                .help("check the topic, and the user's rights"),
        }
    }
}

/// Returns the error for records that have been lost. Under `--allow-data-loss` the error is
/// transient, so the job restarts from its last checkpoint and then skips the lost records.
/// Otherwise the error stops the job.
fn data_loss_error<T>(cause: String, chunk: &Chunk<'_, T>) -> Error {
    if chunk.attempt().allows_data_loss {
        Error::failed(cause)
    } else {
        Error::data_loss(cause)
    }
}

impl<T> Reader<T, PartitionSplit> for PartitionReader<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if chunk.now() >= self.next_status_check {
            self.check_status(chunk)?;
        }
        self.waker.register(chunk.waker());
        // Only the splits of a bounded source have an `end`, the offset before which they stop.
        let end = self.split.end.unwrap_or(i64::MAX);
        for _ in 0..chunk.room() {
            if self.split.next.unwrap_or(0) >= end {
                return Ok(Read::Done);
            }
            match self.queue.poll(Duration::ZERO) {
                Some(Ok(message)) if message.offset() >= end => self.split.next = Some(end),
                Some(Ok(message)) => {
                    match (self.decode)(self.split.topic(), &message) {
                        Ok(record) => chunk.push(record),
                        Err(error) => {
                            let input = format!("{}, offset {}", self.split, message.offset());
                            let payload = message.payload().unwrap_or_default();
                            chunk.reject(reject_message(error, input, payload)?)?;
                        }
                    }
                    self.split.next = Some(message.offset() + 1);
                    self.is_at_end = false;
                }
                // A bounded split ends no later than the partition did when the job began, so the
                // end of the partition is also the end of the split.
                Some(Err(KafkaError::PartitionEOF(_))) if end < i64::MAX => {
                    self.split.next = Some(end);
                }
                Some(Err(KafkaError::PartitionEOF(_))) => self.is_at_end = true,
                Some(Err(error)) => return Err(self.read_error(error, chunk)),
                // `PendingUntil` says that the reader has caught up, so the partition may count as
                // idle, and stop holding back the watermark. `Fetching` says that records may still
                // be on their way. After either, the reader is called again at the given time, or
                // when the waker is woken.
                None if self.is_at_end && self.is_broker_up => {
                    return Ok(Read::PendingUntil(self.next_status_check));
                }
                None => return Ok(Read::Fetching(Some(self.next_status_check))),
            }
        }
        // The chunk has no more room, and further records may be ready.
        Ok(Read::More)
    }

    /// Returns the unread part of the split, for a checkpoint.
    fn rest(&self) -> PartitionSplit {
        self.split.clone()
    }

    /// Returns the consumer lag: the number of offsets that are still to be read.
    fn lag(&self) -> Option<u64> {
        let end = self.split.end.or(self.stable_offset)?;
        if self.is_at_end {
            return Some(0);
        }
        Some((end - self.split.next?).max(0).unsigned_abs())
    }
}

impl<T> Drop for PartitionReader<T> {
    fn drop(&mut self) {
        if let Ok(assignment) = offset_list([(&self.split.partition, Offset::Invalid)]) {
            _ = self.consumer.client.incremental_unassign(&assignment);
        }
    }
}
