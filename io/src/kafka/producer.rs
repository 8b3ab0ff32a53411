//! Sends the Kafka sink's blocks of records, with or without transactions.
//!
//! A *block* is about 1 MiB of encoded records. A sink's *commit marker* is a record on the server
//! of how much of the sink's output has been written. [`crate::service::outbox`] explains both. A
//! *batch* here is a Kafka record batch. The cluster rejects a whole batch if one of its records is
//! bad. That record is found by sending the batch's records again in halves, and goes to the sink's
//! *rejects* (dead letters).
//!
//! An *attempt* is one run of the job, from a start or a restore until it ends or fails.
//! `Attempt::is_durable` says whether the job has checkpoints, and `Attempt::token` is the
//! attempt's random id. `Attempt::notify` shows a message to the user. `Error::failed` and
//! `Address::unreachable` make transient errors, which may be retried. `permanent_error` and
//! `Error::into_refusal` make errors that are never retried.
//!
//! An *earlier copy* of the job is a process that ran the same job before, and that may still be
//! running (a zombie).

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::{Attempt, Guarantee, Notifier};
use panewise_sdk::{Error, ErrorKind, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::client::{ClientEvents, Cluster, DropInBackground, Setting, create_client};
use super::markers::{self, MARKER_TOPIC};
use super::records::{Record, parse_records, split_in_half};
use super::topic_rules::{DEFAULT_CLIENT_LIMIT, TOO_LARGE_HELP, TopicRules};
use crate::rejects::Rejects;
use crate::service::outbox::{
    Claim, CommitMarker, Connection, Destination, GetBlock, MAX_UNFLUSHED_BYTES, MarkerUpdate,
    fenced_error,
};
use crate::service::{Address, MAX_OUTAGE, REQUEST_TIMEOUT, Url, lock, permanent_error, retry};

/// The cluster that a sink writes to.
pub(super) struct KafkaDestination {
    pub(super) url: Url,
    pub(super) cluster: OnceLock<Arc<Cluster>>,
}

impl KafkaDestination {
    /// Returns the client for metadata, creating it on first use.
    pub(super) fn cluster(&self) -> Result<&Arc<Cluster>> {
        if let Some(cluster) = self.cluster.get() {
            return Ok(cluster);
        }
        let cluster = Cluster::new(self.url.parse()?, &[])?;
        Ok(self.cluster.get_or_init(|| cluster.into()))
    }

    fn create_producer(
        &self,
        attempt: &Attempt,
        sink_id: &str,
        extra_settings: &[Setting<'_>],
    ) -> Result<Producer> {
        let address = self.url.parse()?;
        // A transaction must outlast any outage that the sink waits for, which is at most
        // `MAX_OUTAGE`.
        let timeout = (MAX_OUTAGE + REQUEST_TIMEOUT * 6).as_millis().to_string();
        let batch_size = match address.path.as_str() {
            "" => DEFAULT_CLIENT_LIMIT.to_string(),
            topic => TopicRules::fetch(&address, topic)?.batch_size().to_string(),
        };
        let defaults = [
            ("batch.size", batch_size.as_str()),
            // This partitioner puts a key in the same partition as Java's clients do.
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("transaction.timeout.ms", timeout.as_str()),
        ];
        let fixed = [
            ("enable.idempotence", "true"),
            ("delivery.report.only.error", "true"),
            ("allow.auto.create.topics", "false"),
        ];
        let client = create_client(&address, &defaults, &[&fixed, extra_settings].concat())?;
        Ok(Producer {
            client: DropInBackground::new(client),
            address,
            sink_id: sink_id.into(),
            notify: attempt.notify.clone(),
            unflushed: Vec::new(),
            unflushed_bytes: 0,
        })
    }
}

impl Destination for KafkaDestination {
    type Connection = Producer;
    /// A number of blocks that can be written well within `transaction.timeout.ms`.
    const MAX_BLOCKS_PER_TRANSACTION: usize = 32;

    fn check(&self) -> Result<()> {
        let topic = self.url.path();
        let cluster = self.cluster()?;
        if topic.is_empty() {
            // The sink chooses a topic for each record. Those topics are not known yet, so this
            // checks only the connection.
            cluster.partitions(None)?;
            return Ok(());
        }
        cluster.require_topic(&topic)
    }

    /// Reads the sink's marker without fencing a running copy of the job.
    fn peek_marker(&self, sink_id: &str) -> Result<Option<CommitMarker>> {
        match markers::peek(&self.url.parse()?, sink_id) {
            // A Kafka user without the right to read the marker topic can still write under a
            // delivery guarantee other than exactly-once.
            Err(error) if error.to_string().contains("TopicAuthorizationFailed") => Ok(None),
            result => result,
        }
    }

    /// Creates the transactional producer, which takes over from any earlier copy of the job, and
    /// reads the sink's marker.
    fn claim(&self, sink_id: &str, attempt: &Attempt) -> Result<Claim<Producer>> {
        let transactional_id = if attempt.is_durable {
            format!("panewise-{sink_id}")
        } else {
            // A job without checkpoints has no earlier copy, and must not fence any other job.
            format!("panewise-{sink_id}-{:08x}", attempt.token)
        };
        let producer =
            self.create_producer(attempt, sink_id, &[("transactional.id", &transactional_id)])?;
        // This fences earlier copies of the job, and ends any transaction that they left open.
        producer
            .retry_until_decided(|| producer.client.init_transactions(REQUEST_TIMEOUT))?
            .map_err(|error| producer.write_error(error))?;
        let mut marker = None;
        if attempt.is_durable {
            let notify = &*attempt.notify;
            retry(notify, || markers::ensure_topic(self.cluster()?))?;
            marker = retry(notify, || {
                markers::latest(&producer.address, sink_id, notify)
            })?;
        }
        Ok(Claim {
            connection: producer,
            marker,
        })
    }

    /// Creates a producer without transactions, for at-least-once and at-most-once output.
    fn connect(&self, attempt: &Attempt) -> Result<Producer> {
        self.create_producer(attempt, "", &[])
    }
}

/// A Kafka producer, which is transactional if it comes from [`Destination::claim`].
pub(super) struct Producer {
    client: DropInBackground<BaseProducer<ClientEvents>>,
    address: Address,
    /// The key of the sink's commit marker. It is empty if the producer is not transactional.
    sink_id: String,
    notify: Notifier,
    /// The blocks that have been sent since the last flush.
    unflushed: Vec<Vec<u8>>,
    unflushed_bytes: usize,
}

/// How to end a transaction whose records the cluster has accepted.
#[derive(Clone, Copy)]
enum Ending<'a> {
    /// Commit, together with the sink's new marker if it has one.
    Commit { marker: Option<&'a [u8]> },
    /// Abort, because the transaction has only tested whether the records are accepted.
    Abort,
}

/// Blocks whose records may share Kafka batches. Records of different groups never share a batch.
type BlockGroup<'a> = Vec<&'a [u8]>;

/// Returns the error for a record that the cluster has rejected with this code.
fn rejection_error(code: Code) -> Error {
    let help = match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => TOO_LARGE_HELP,
        _ => "check the topic's settings, and give the records keys if it is compacted",
    };
    Error::new(
        ErrorKind::BadRecord,
        format_args!("the cluster rejects the record: {code}"),
    )
    .help(help)
}

impl Producer {
    /// Converts librdkafka's error to a Panewise error. If the client has had a fatal error, the
    /// fatal error is given as the cause.
    fn write_error(&self, error: KafkaError) -> Error {
        let fatal_error = self.client.client().fatal_error();
        let is_fatal = fatal_error.is_some();
        let (code, reason) = match fatal_error {
            Some((code, reason)) => (Some(code), reason),
            None => (error.rdkafka_error_code(), error.to_string()),
        };
        let cause = format!("cannot write to {}: {reason}", self.address);
        match code {
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) if is_fatal => {
                fenced_error(&self.sink_id).context(format_args!(
                    "unless a transaction has timed out at {}",
                    self.address
                ))
            }
            Some(
                Code::TopicAuthorizationFailed | Code::UnknownTopicOrPartition | Code::UnknownTopic,
            ) => permanent_error(cause)
                .help("check that the topic exists, and that the user may write it"),
            Some(Code::InvalidTimestamp) => permanent_error(cause).help("set this machine's clock"),
            _ if is_fatal => {
                permanent_error(cause).help("check the user's rights, and run the job again")
            }
            _ => Error::failed(cause).help("check that the cluster is running"),
        }
    }

    /// Repeats a transactional call until it has definitely succeeded or failed, and returns that
    /// result. The outer error means that the outcome is still unknown after [`MAX_OUTAGE`].
    fn retry_until_decided(&self, call: impl Fn() -> KafkaResult<()>) -> Result<KafkaResult<()>> {
        retry(&*self.notify, || match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {
                Err(self.address.unreachable(error))
            }
            Err(error @ KafkaError::Flush(_)) => Err(self.address.unreachable(error)),
            result => Ok(result),
        })
    }

    /// Polls the client until `is_done` returns true or a delivery fails. The client retries
    /// deliveries by itself, and gives up on a record after `message.timeout.ms`.
    fn poll_until(&self, mut is_done: impl FnMut() -> bool) -> KafkaResult<()> {
        let start = Instant::now();
        let mut last_notice = start;
        loop {
            self.client.poll(Duration::ZERO);
            let is_done = is_done();
            if let Some(error) = lock(&self.client.context().delivery_error).take() {
                return Err(error);
            }
            if is_done {
                return Ok(());
            }
            if start.elapsed() > MAX_OUTAGE * 2 {
                return Err(KafkaError::Flush(Code::OperationTimedOut));
            }
            if last_notice.elapsed() > REQUEST_TIMEOUT * 2 {
                last_notice = Instant::now();
                (self.notify)(&format!("records wait for {}", self.address));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Adds a record to the client's queue, waiting for room if the queue is full.
    fn enqueue(&self, record: BaseRecord<'_, [u8], [u8], usize>) -> KafkaResult<()> {
        let Err((_, record)) = self.client.send(record) else {
            return Ok(());
        };
        let mut unsent = Some(record);
        self.poll_until(|| {
            let Some(record) = unsent.take() else {
                return true;
            };
            match self.client.send(record) {
                Ok(()) => {}
                Err((KafkaError::MessageProduction(Code::QueueFull), record)) => {
                    unsent = Some(record);
                }
                Err((error, record)) => {
                    self.client
                        .context()
                        .add_delivery_failure(record.delivery_opaque, &error);
                }
            }
            unsent.is_none()
        })
    }

    fn enqueue_all<'a>(&self, records: impl IntoIterator<Item = Record<'a>>) -> KafkaResult<()> {
        for record in records {
            let mut outgoing = BaseRecord::with_opaque_to(record.topic, record.id());
            outgoing.key = record.key;
            outgoing.payload = record.value;
            for header in record.headers {
                outgoing.headers = Some(outgoing.headers.unwrap_or_default().insert(header));
            }
            self.enqueue(outgoing)?;
        }
        Ok(())
    }

    /// Waits until every queued record has been delivered or rejected.
    fn wait_for_delivery(&self) -> KafkaResult<()> {
        self.poll_until(|| self.client.in_flight_count() == 0)
    }

    /// Returns the reason, by record id, for each record whose batch has been rejected since the
    /// last call.
    fn take_rejected(&self) -> HashMap<usize, Code> {
        std::mem::take(&mut *lock(&self.client.context().rejected))
    }

    /// Sends the blocks, and the marker if there is one, within the open transaction.
    fn send_in_transaction(
        &self,
        groups: &[BlockGroup<'_>],
        ending: Ending<'_>,
    ) -> KafkaResult<()> {
        for blocks in groups {
            self.enqueue_all(blocks.iter().flat_map(|block| parse_records(block)))?;
            self.wait_for_delivery()?;
        }
        // The marker goes last, because an open transaction in the marker topic keeps every other
        // sink from reading its marker.
        if let Ending::Commit {
            marker: Some(marker),
        } = ending
        {
            // The marker has the record id 0. Other records' ids are their addresses in memory.
            let record = BaseRecord::with_opaque_to(MARKER_TOPIC, 0).partition(0);
            self.enqueue(record.key(self.sink_id.as_bytes()).payload(marker))?;
        }
        self.wait_for_delivery()
    }

    /// Aborts the open transaction. The inner result says whether the abort succeeded, and an outer
    /// error means that its outcome is unknown.
    fn abort(&self) -> Result<KafkaResult<()>> {
        self.retry_until_decided(|| {
            // An abort waits until the delivery report of each record has been polled, including
            // the reports of purged records.
            self.client
                .purge(PurgeConfig::default().queue().non_blocking());
            let start = Instant::now();
            while self.client.in_flight_count() > 0 && start.elapsed() < REQUEST_TIMEOUT {
                self.client.poll(Duration::from_millis(1));
            }
            self.client.abort_transaction(REQUEST_TIMEOUT)
        })
    }

    /// Runs a transaction, and repeats it if it was aborted after a transient error. If the cluster
    /// rejects a record, aborts the transaction and returns the reason.
    fn run_transaction(
        &self,
        groups: &[BlockGroup<'_>],
        ending: Ending<'_>,
    ) -> Result<Option<Code>> {
        retry(&*self.notify, || self.try_transaction(groups, ending))?
    }

    /// Runs a transaction once. A successful result holds the error code if the cluster has
    /// rejected a record, and `None` otherwise.
    ///
    /// The outer error goes to [`retry`], which repeats the transaction if that error is transient.
    /// The inner result is final. An unknown outcome is an inner error, because such a transaction
    /// must not be written again before the marker has been read.
    fn try_transaction(
        &self,
        groups: &[BlockGroup<'_>],
        ending: Ending<'_>,
    ) -> Result<Result<Option<Code>>> {
        let events = self.client.context();
        *lock(&events.delivery_error) = None;
        lock(&events.rejected).clear();
        self.client
            .begin_transaction()
            .map_err(|error| self.write_error(error).into_refusal("refused_by_server"))?;
        let mut result = self.send_in_transaction(groups, ending);
        let is_all_accepted = result.is_ok() && lock(&events.rejected).is_empty();
        if is_all_accepted && matches!(ending, Ending::Commit { .. }) {
            match self.retry_until_decided(|| self.client.commit_transaction(REQUEST_TIMEOUT * 2)) {
                Ok(Ok(())) => return Ok(Ok(None)),
                Ok(Err(error)) => result = Err(error),
                Err(unknown_outcome) => return Ok(Err(unknown_outcome)),
            }
        }
        let failure = result.err().map(|error| self.write_error(error));
        let aborted = self.abort();
        // `InvalidDifferentRecord` only says that another record in the batch was bad, so any other
        // code is preferred.
        let rejection = self
            .take_rejected()
            .into_values()
            .min_by_key(|&code| code == Code::InvalidDifferentRecord);
        match (aborted, failure) {
            (Ok(Ok(())), Some(error)) if rejection.is_none() => Err(error),
            (Ok(Ok(())), _) => Ok(Ok(rejection)),
            // The abort has failed too. A permanent error from before it is the better explanation.
            (_, Some(error)) if error.kind() != ErrorKind::Failed => Ok(Err(error)),
            (Ok(Err(abort_error)), _) => Ok(Err(self.write_error(abort_error))),
            (Err(unknown_outcome), _) => Ok(Err(unknown_outcome)),
        }
    }

    /// Finds the bad records by bisecting the blocks in transactions that are aborted, and adds
    /// those records to `rejects`. Returns the other records in order, with one group for each run
    /// of records that the cluster accepted in such a trial transaction. In the real transaction,
    /// records then share a batch only with those that they were tried with.
    fn remove_bad_records<'a>(
        &self,
        blocks: &[&'a [u8]],
        rejects: &mut Rejects,
    ) -> Result<Vec<BlockGroup<'a>>> {
        let mut accepted = Vec::new();
        let mut pending: Vec<_> = blocks.iter().rev().copied().collect();
        while let Some(block) = pending.pop() {
            let Some(code) = self.run_transaction(&[vec![block]], Ending::Abort)? else {
                accepted.push(vec![block]);
                continue;
            };
            if let Some((first, second)) = split_in_half(block) {
                pending.extend([second, first]);
                continue;
            }
            for record in parse_records(block) {
                record.reject(&rejection_error(code), rejects)?;
            }
        }
        Ok(accepted)
    }

    /// Sends records again without a transaction, bisecting those whose batches are rejected. Adds
    /// the bad records to `rejects`, and returns their ids.
    fn resend(&self, records: Vec<Record<'_>>, rejects: &mut Rejects) -> Result<HashSet<usize>> {
        let mut bad_ids = HashSet::new();
        let mut pending = vec![records];
        while let Some(mut group) = pending.pop() {
            self.enqueue_all(group.clone())
                .map_err(|error| self.write_error(error))?;
            self.wait_for_delivery()
                .map_err(|error| self.write_error(error))?;
            let rejected = self.take_rejected();
            if let [record] = &group[..] {
                if let Some(&code) = rejected.get(&record.id()) {
                    record.reject(&rejection_error(code), rejects)?;
                    bad_ids.insert(record.id());
                }
                continue;
            }
            group.retain(|record| rejected.contains_key(&record.id()));
            let second_half = group.split_off(group.len() / 2);
            pending.extend(
                [second_half, group]
                    .into_iter()
                    .filter(|half| !half.is_empty()),
            );
        }
        Ok(bad_ids)
    }
}

impl Connection for Producer {
    /// Writes the blocks with these numbers, and the new marker `update.to`, in one transaction. If
    /// the cluster rejects a record, finds the bad records and writes the others.
    fn transact(
        &mut self,
        get_block: GetBlock<'_>,
        numbers: Range<usize>,
        update: Option<&MarkerUpdate<'_>>,
        attempt: &Attempt,
    ) -> Result<()> {
        let blocks = numbers.map(get_block).collect::<Result<Vec<_>>>()?;
        let blocks: BlockGroup<'_> = blocks.iter().map(Vec::as_slice).collect();
        let marker = update
            .map(|update| serde_json::to_vec(&update.to))
            .transpose()
            .map_err(permanent_error)?;
        let ending = Ending::Commit {
            marker: marker.as_deref(),
        };
        let rejection = self.run_transaction(std::slice::from_ref(&blocks), ending)?;
        if rejection.is_none() {
            return Ok(());
        }
        let mut rejects = Rejects::new(attempt);
        let accepted = self.remove_bad_records(&blocks, &mut rejects)?;
        rejects.report()?;
        match self.run_transaction(&accepted, ending)? {
            None => Ok(()),
            Some(code) => {
                Err(rejection_error(code).context(format_args!("a record for {}", self.address)))
            }
        }
    }

    /// Queues a block's records, without a transaction.
    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()> {
        self.enqueue_all(parse_records(&block))
            .map_err(|error| self.write_error(error))?;
        self.unflushed_bytes += block.len();
        self.unflushed.push(block);
        if self.unflushed_bytes > MAX_UNFLUSHED_BYTES {
            self.flush(attempt)?;
        }
        Ok(())
    }

    /// Waits until the records that `send` has queued are delivered, and sends those of rejected
    /// batches again to find the bad ones.
    fn flush(&mut self, attempt: &Attempt) -> Result<()> {
        self.wait_for_delivery()
            .map_err(|error| self.write_error(error))?;
        self.unflushed_bytes = 0;
        let blocks = std::mem::take(&mut self.unflushed);
        let rejected = self.take_rejected();
        if rejected.is_empty() {
            return Ok(());
        }
        let all_records = || blocks.iter().flat_map(|block| parse_records(block));
        let failed: Vec<_> = all_records()
            .filter(|record| rejected.contains_key(&record.id()))
            .collect();
        let failed_keys: HashSet<_> = failed
            .iter()
            .filter_map(|record| Some((record.topic, record.key?)))
            .collect();
        let mut rejects = Rejects::new(attempt);
        let bad_ids = self.resend(failed, &mut rejects)?;
        if attempt.guarantee == Guarantee::AtLeastOnce {
            // A resent record may now follow a later record with the same key. Repeating the last
            // record of each such key restores the key's final value.
            let mut last_by_key = HashMap::new();
            for record in all_records().filter(|record| !bad_ids.contains(&record.id())) {
                if let Some(key) = record.key
                    && failed_keys.contains(&(record.topic, key))
                {
                    last_by_key.insert((record.topic, key), record);
                }
            }
            self.resend(last_by_key.into_values().collect(), &mut rejects)?;
        }
        rejects.report()
    }
}
