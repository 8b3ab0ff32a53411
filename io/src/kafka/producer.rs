//! Writes blocks of records, with or without transactions.
//!
//! A cluster rejects a whole batch for one record. That record is found by sending the batch's records again in halves.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::{Attempt, Guarantee, Notifier};
use panewise_sdk::{Error, ErrorKind, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::Header;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::client::{Cluster, Detached, Reports, create};
use super::markers;
use super::records::{Record, halves, records};
use super::rules::{Rules, TOO_LARGE};
use crate::rejects::Rejects;
use crate::service::outbox::{Blocks, Destination, HELD, Link, Marker, Move, fenced};
use crate::service::{Address, PATIENCE, TIMEOUT, Url, lock, persist, refused};

pub(super) struct Topics {
    pub(super) url: Url,
    pub(super) cluster: OnceLock<Arc<Cluster>>,
}

impl Topics {
    pub(super) fn cluster(&self) -> Result<&Arc<Cluster>> {
        if let Some(cluster) = self.cluster.get() {
            return Ok(cluster);
        }
        let cluster = Cluster::new(self.url.parse()?, &[])?;
        Ok(self.cluster.get_or_init(|| cluster.into()))
    }

    fn producer(
        &self,
        attempt: &Attempt,
        sink: &str,
        transactional: &[(&str, &str)],
    ) -> Result<Producer> {
        let address = self.url.parse()?;
        // A transaction must outlast an outage that the sink waits for.
        let timeout = (PATIENCE + TIMEOUT * 6).as_millis().to_string();
        let batch_size = match &*address.path {
            "" => "1000000".into(),
            topic => Rules::of(&address, topic)?.batch_size().to_string(),
        };
        let defaults = [
            ("batch.size", &*batch_size),
            // Java's clients put a key in the same partition.
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("transaction.timeout.ms", &*timeout),
        ];
        let fixed = [
            ("enable.idempotence", "true"),
            ("delivery.report.only.error", "true"),
            ("allow.auto.create.topics", "false"),
        ];
        let client = Detached::new(create(
            &address,
            &defaults,
            &[&fixed, transactional].concat(),
        )?);
        Ok(Producer {
            client,
            address,
            sink: sink.into(),
            notify: attempt.notify.clone(),
            held: Vec::new(),
            held_bytes: 0,
        })
    }
}

impl Destination for Topics {
    type Link = Producer;
    /// So many can be written well within `transaction.timeout.ms`.
    const AT_ONCE: usize = 32;

    fn check(&self) -> Result<()> {
        match &*self.url.path() {
            "" => self.cluster()?.partitions(None).map(drop),
            topic => self.cluster()?.require(topic).map(drop),
        }
    }

    fn peek(&self, sink: &str) -> Result<Option<Marker>> {
        match markers::peek(&self.url.parse()?, sink) {
            // A user without the right to read markers can still write under the weaker guarantees.
            Err(error) if error.to_string().contains("TopicAuthorizationFailed") => Ok(None),
            marker => marker,
        }
    }

    fn claim(&self, sink: &str, attempt: &Attempt) -> Result<(Producer, Option<Marker>)> {
        let once = if attempt.is_durable {
            String::new()
        } else {
            format!("-{:08x}", attempt.token)
        };
        let producer = self.producer(
            attempt,
            sink,
            &[("transactional.id", &format!("panewise-{sink}{once}"))],
        )?;
        // This fences earlier copies, and ends the transaction that one of them has left open.
        producer
            .until_settled(|| producer.client.init_transactions(TIMEOUT))?
            .map_err(|error| producer.explain(error))?;
        if !attempt.is_durable {
            return Ok((producer, None));
        }
        persist(&*attempt.notify, || markers::ensure(self.cluster()?))?;
        let marker = persist(&*attempt.notify, || {
            markers::latest(&producer.address, sink, &*attempt.notify)
        })?;
        Ok((producer, marker))
    }

    fn connect(&self, attempt: &Attempt) -> Result<Producer> {
        self.producer(attempt, "", &[])
    }
}

pub(super) struct Producer {
    client: Detached<BaseProducer<Reports>>,
    address: Address,
    sink: String,
    notify: Notifier,
    /// The blocks that have been sent since the last flush.
    held: Vec<Vec<u8>>,
    held_bytes: usize,
}

/// What is done with a transaction whose records the cluster has taken.
#[derive(Clone, Copy)]
enum End<'a> {
    /// It is committed, with the sink's new marker if it has one.
    Commit(Option<&'a [u8]>),
    /// It has only been a trial of the records.
    Abort,
}

fn rejection(code: Code) -> Error {
    let help = match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => TOO_LARGE,
        _ => "check the topic's settings, and give the records keys if it is compacted",
    };
    Error::new(
        ErrorKind::BadRecord,
        format_args!("the cluster rejects it: {code}"),
    )
    .help(help)
}

impl Producer {
    fn explain(&self, error: KafkaError) -> Error {
        let fatal = self.client.client().fatal_error();
        let code = fatal
            .as_ref()
            .map(|(code, _)| *code)
            .or(error.rdkafka_error_code());
        let cause = format!(
            "cannot write to {}: {}",
            self.address,
            fatal
                .as_ref()
                .map_or(error.to_string(), |(_, reason)| reason.clone())
        );
        match code {
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch)
                if fatal.is_some() =>
            {
                fenced(&self.sink).context(format_args!(
                    "unless a transaction has timed out at {}",
                    self.address
                ))
            }
            Some(
                Code::TopicAuthorizationFailed | Code::UnknownTopicOrPartition | Code::UnknownTopic,
            ) => refused(cause).help("check that the topic exists, and that the user may write it"),
            Some(Code::InvalidTimestamp) => refused(cause).help("set this machine's clock"),
            _ if fatal.is_some() => {
                refused(cause).help("check the user's rights, and run the job again")
            }
            _ => Error::failed(cause).help("check that the cluster is running"),
        }
    }

    /// Repeats a call about a transaction for as long as its outcome is not known.
    fn until_settled(&self, call: impl Fn() -> KafkaResult<()>) -> Result<KafkaResult<()>> {
        persist(&*self.notify, || match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {
                Err(self.address.unreachable(error))
            }
            Err(error @ KafkaError::Flush(_)) => Err(self.address.unreachable(error)),
            outcome => Ok(outcome),
        })
    }

    /// Waits until `is_over`, while the client works. It keeps trying by itself, and gives a record up after `message.timeout.ms`.
    fn wait(&self, mut is_over: impl FnMut() -> KafkaResult<bool>) -> KafkaResult<()> {
        let (began, mut said) = (Instant::now(), Instant::now());
        loop {
            self.client.poll(Duration::ZERO);
            let is_over = is_over()?;
            if let Some(error) = lock(&self.client.context().undelivered).take() {
                return Err(error);
            } else if is_over {
                return Ok(());
            } else if began.elapsed() > PATIENCE * 2 {
                return Err(KafkaError::Flush(Code::OperationTimedOut));
            } else if said.elapsed() > TIMEOUT * 2 {
                said = Instant::now();
                (self.notify)(&format!("records wait for {}", self.address));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn enqueue(&self, record: BaseRecord<'_, [u8], [u8], usize>) -> KafkaResult<()> {
        let Err((_, record)) = self.client.send(record) else {
            return Ok(());
        };
        let mut unsent = Some(record);
        self.wait(|| {
            let Some(record) = unsent.take() else {
                return Ok(true);
            };
            match self.client.send(record) {
                Ok(()) => {}
                Err((KafkaError::MessageProduction(Code::QueueFull), record)) => {
                    unsent = Some(record)
                }
                Err((error, record)) => self
                    .client
                    .context()
                    .add_failure(record.delivery_opaque, &error),
            }
            Ok(unsent.is_none())
        })
    }

    fn enqueue_all<'a>(&self, records: impl IntoIterator<Item = Record<'a>>) -> KafkaResult<()> {
        for record in records {
            let mut outgoing = BaseRecord::with_opaque_to(record.topic, record.id());
            outgoing.key = record.key;
            outgoing.payload = record.value;
            for (key, value) in record.headers {
                outgoing.headers = Some(
                    outgoing
                        .headers
                        .unwrap_or_default()
                        .insert(Header { key, value }),
                );
            }
            self.enqueue(outgoing)?;
        }
        Ok(())
    }

    fn deliver(&self) -> KafkaResult<()> {
        self.wait(|| Ok(self.client.in_flight_count() == 0))
    }

    /// The ids of the records whose batches have been rejected since the last call, each with the reason.
    fn take_rejected(&self) -> HashMap<usize, Code> {
        std::mem::take(&mut *lock(&self.client.context().rejected))
    }

    /// Sends groups of blocks within the open transaction. No batch has records of two groups.
    fn fill_transaction(&self, groups: &[Vec<&[u8]>], end: End<'_>) -> KafkaResult<()> {
        for blocks in groups {
            self.enqueue_all(blocks.iter().flat_map(|block| records(block)))?;
            self.deliver()?;
        }
        // The marker goes last, since an open transaction keeps every other sink from reading its own.
        if let End::Commit(Some(marker)) = end {
            let record = BaseRecord::with_opaque_to(markers::TOPIC, 0).partition(0);
            self.enqueue(record.key(self.sink.as_bytes()).payload(marker))?;
        }
        self.deliver()
    }

    fn abort(&self) -> Result<KafkaResult<()>> {
        self.until_settled(|| {
            // An abort waits until the report on each record has been taken, also on those that it purges.
            self.client
                .purge(PurgeConfig::default().queue().non_blocking());
            let began = Instant::now();
            while self.client.in_flight_count() > 0 && began.elapsed() < TIMEOUT {
                self.client.poll(Duration::from_millis(1));
            }
            self.client.abort_transaction(TIMEOUT)
        })
    }

    /// Runs one transaction until its outcome is known. If the cluster rejects a record, it aborts and returns the reason.
    fn run_transaction(&self, groups: &[Vec<&[u8]>], end: End<'_>) -> Result<Option<Code>> {
        // A transaction whose outcome is not known must not be written again before the marker has been read, so that is no
        // error for this loop.
        persist(&*self.notify, || {
            lock(&self.client.context().undelivered).take();
            self.take_rejected();
            self.client
                .begin_transaction()
                .map_err(|error| self.explain(error).into_refusal("refused_by_server"))?;
            let mut outcome = self.fill_transaction(groups, end);
            let is_whole = outcome.is_ok() && lock(&self.client.context().rejected).is_empty();
            if is_whole && matches!(end, End::Commit(_)) {
                match self.until_settled(|| self.client.commit_transaction(TIMEOUT * 2)) {
                    Ok(Ok(())) => return Ok(Ok(None)),
                    Ok(failed) => outcome = failed,
                    Err(unknown) => return Ok(Err(unknown)),
                }
            }
            let failure = outcome.err().map(|error| self.explain(error));
            let aborted = self.abort();
            let reason = self
                .take_rejected()
                .into_values()
                .min_by_key(|&code| code == Code::InvalidDifferentRecord);
            match (aborted, failure) {
                (Ok(Ok(())), Some(error)) if reason.is_none() => Err(error),
                (Ok(Ok(())), _) => Ok(Ok(reason)),
                (_, Some(error)) if error.kind() != ErrorKind::Failed => Ok(Err(error)),
                (Ok(Err(fatal)), _) => Ok(Err(self.explain(fatal))),
                (Err(unknown), _) => Ok(Err(unknown)),
            }
        })?
    }

    /// Tries the blocks in transactions that it aborts. Returns the runs of records that the cluster takes, in order.
    fn sort_out<'a>(
        &self,
        blocks: &[&'a [u8]],
        rejects: &mut Rejects,
    ) -> Result<Vec<Vec<&'a [u8]>>> {
        let mut accepted = Vec::new();
        let mut pending = Vec::from_iter(blocks.iter().rev().copied());
        while let Some(block) = pending.pop() {
            match (
                self.run_transaction(&[vec![block]], End::Abort)?,
                halves(block),
            ) {
                (None, _) => accepted.push(vec![block]),
                (Some(_), Some((first, second))) => pending.extend([second, first]),
                (Some(code), None) => records(block)
                    .try_for_each(|record| record.reject(&rejection(code), rejects))?,
            }
        }
        Ok(accepted)
    }

    /// Outside a transaction: sends the records of rejected batches again. Returns the ids of those that are at fault.
    fn resend(&self, failed: Vec<Record<'_>>, rejects: &mut Rejects) -> Result<HashSet<usize>> {
        let mut at_fault = HashSet::new();
        let mut pending = vec![failed];
        while let Some(mut group) = pending.pop() {
            self.enqueue_all(group.clone())
                .and_then(|()| self.deliver())
                .map_err(|error| self.explain(error))?;
            let rejected = self.take_rejected();
            if let [record] = &group[..] {
                if let Some(&code) = rejected.get(&record.id()) {
                    record.reject(&rejection(code), rejects)?;
                    at_fault.insert(record.id());
                }
                continue;
            }
            group.retain(|record| rejected.contains_key(&record.id()));
            let second = group.split_off(group.len() / 2);
            pending.extend([second, group].into_iter().filter(|half| !half.is_empty()));
        }
        Ok(at_fault)
    }
}

impl Link for Producer {
    fn transact(
        &mut self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        marker: Option<&Move<'_>>,
        attempt: &Attempt,
    ) -> Result<()> {
        let blocks = numbers.map(blocks).collect::<Result<Vec<_>>>()?;
        let blocks = Vec::from_iter(blocks.iter().map(Vec::as_slice));
        let marker = marker
            .map(|step| serde_json::to_vec(&step.to))
            .transpose()
            .map_err(refused)?;
        let end = End::Commit(marker.as_deref());
        if self
            .run_transaction(std::slice::from_ref(&blocks), end)?
            .is_none()
        {
            return Ok(());
        }
        let mut rejects = Rejects::new(attempt);
        let accepted = self.sort_out(&blocks, &mut rejects)?;
        rejects.report()?;
        match self.run_transaction(&accepted, end)? {
            None => Ok(()),
            Some(code) => {
                Err(rejection(code).context(format_args!("a record for {}", self.address)))
            }
        }
    }

    fn send(&mut self, block: Vec<u8>, attempt: &Attempt) -> Result<()> {
        self.enqueue_all(records(&block))
            .map_err(|error| self.explain(error))?;
        self.held_bytes += block.len();
        self.held.push(block);
        if self.held_bytes > HELD {
            self.flush(attempt)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, attempt: &Attempt) -> Result<()> {
        self.deliver().map_err(|error| self.explain(error))?;
        self.held_bytes = 0;
        let held = std::mem::take(&mut self.held);
        let rejected = self.take_rejected();
        if rejected.is_empty() {
            return Ok(());
        }
        let all = || held.iter().flat_map(|block| records(block));
        let failed = Vec::from_iter(all().filter(|record| rejected.contains_key(&record.id())));
        let keys: HashSet<_> = failed
            .iter()
            .filter_map(|record| Some((record.topic, record.key?)))
            .collect();
        let mut rejects = Rejects::new(attempt);
        let at_fault = self.resend(failed, &mut rejects)?;
        if attempt.guarantee == Guarantee::AtLeastOnce {
            // A record that was sent again may now follow a later one of its key, so the last of each such key is repeated.
            let mut latest = HashMap::new();
            for record in all().filter(|record| !at_fault.contains(&record.id())) {
                if let Some(key) = record
                    .key
                    .filter(|&key| keys.contains(&(record.topic, key)))
                {
                    latest.insert((record.topic, key), record);
                }
            }
            self.resend(latest.into_values().collect(), &mut rejects)?;
        }
        rejects.report()
    }
}
