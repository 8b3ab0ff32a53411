//! Writes blocks of records, with or without transactions.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::{Attempt, Voice};
use panewise_sdk::{Error, ErrorKind, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::Header;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};

use super::client::{Cluster, Detached, Reports, create};
use super::markers;
use crate::service::outbox::{Blocks, Destination, Link, Marker, Move, fenced};
use crate::service::{Address, PATIENCE, TIMEOUT, Url, lock, persist, refused};

/// The length that stands for no bytes at all.
const NULL: u32 = u32::MAX;

/// Appends a field of a record: its topic, key and value, a name and a value for each header, and a null for no more.
pub(super) fn put(block: &mut Vec<u8>, field: Option<&[u8]>) {
    block.extend(field.map_or(NULL, |field| field.len() as u32).to_le_bytes());
    block.extend_from_slice(field.unwrap_or_default());
}

fn take<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(*block.split_off(..4)?.first_chunk()?);
    (length != NULL).then(|| block.split_off(..length as usize))?
}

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

    fn producer(&self, attempt: &Attempt, sink: &str, transactional: &[(&str, &str)]) -> Result<Producer> {
        let address = self.url.parse()?;
        // A transaction must outlast an outage that the sink waits for.
        let timeout = (PATIENCE + TIMEOUT * 6).as_millis().to_string();
        // Java's clients put a key in the same partition.
        let defaults = [
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("transaction.timeout.ms", &*timeout),
        ];
        let fixed = [
            ("enable.idempotence", "true"),
            ("delivery.report.only.error", "true"),
            ("allow.auto.create.topics", "false"),
        ];
        let client = Detached::new(create(&address, &defaults, &[&fixed, transactional].concat())?);
        Ok(Producer { client, address, sink: sink.into(), say: attempt.say.clone() })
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
        let once = if attempt.is_durable { String::new() } else { format!("-{:08x}", attempt.token) };
        let producer =
            self.producer(attempt, sink, &[("transactional.id", &format!("panewise-{sink}{once}"))])?;
        // This fences earlier copies, and ends the transaction that one of them has left open.
        producer
            .until_settled(|| producer.client.init_transactions(TIMEOUT))?
            .map_err(|error| producer.explain(error))?;
        if !attempt.is_durable {
            return Ok((producer, None));
        }
        persist(&*attempt.say, || markers::ensure(self.cluster()?))?;
        let marker = persist(&*attempt.say, || markers::latest(&producer.address, sink, &*attempt.say))?;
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
    say: Voice,
}

impl Producer {
    fn explain(&self, error: KafkaError) -> Error {
        let fatal = self.client.client().fatal_error();
        let code = fatal.as_ref().map(|(code, _)| *code).or(error.rdkafka_error_code());
        let cause = format!(
            "cannot write to {}: {}",
            self.address,
            fatal.as_ref().map_or(error.to_string(), |(_, reason)| reason.clone())
        );
        match code {
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) if fatal.is_some() => fenced(&self.sink)
                .context(format_args!("unless a transaction has timed out at {}", self.address)),
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => refused(cause).help("raise the topic's max.message.bytes"),
            Some(Code::TopicAuthorizationFailed | Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::InvalidRecord) => {
                refused(cause).help("check that the topic exists, that the user may write it, and that records have keys if it is compacted")
            }
            _ if fatal.is_some() => refused(cause).help("check the user's rights, and run the job again"),
            _ => Error::failed(cause).help("check that the cluster is running"),
        }
    }

    /// Repeats a call about a transaction for as long as its outcome is not known.
    fn until_settled(&self, call: impl Fn() -> KafkaResult<()>) -> Result<KafkaResult<()>> {
        persist(&*self.say, || match call() {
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
                (self.say)(&format!("records wait for {}", self.address));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn enqueue(&self, record: BaseRecord<'_, [u8], [u8]>) -> KafkaResult<()> {
        let Err((_, record)) = self.client.send(record) else { return Ok(()) };
        let mut unsent = Some(record);
        self.wait(|| {
            let Some(record) = unsent.take() else { return Ok(true) };
            match self.client.send(record) {
                Err((KafkaError::MessageProduction(Code::QueueFull), record)) => unsent = Some(record),
                sent => sent.map_err(|(error, _)| error)?,
            }
            Ok(unsent.is_none())
        })
    }

    fn enqueue_all(&self, mut block: &[u8]) -> KafkaResult<()> {
        while let Some(topic) = take(&mut block) {
            let mut record = BaseRecord::to(str::from_utf8(topic).unwrap_or_default());
            (record.key, record.payload) = (take(&mut block), take(&mut block));
            while let Some(name) = take(&mut block) {
                let header =
                    Header { key: str::from_utf8(name).unwrap_or_default(), value: take(&mut block) };
                record.headers = Some(record.headers.unwrap_or_default().insert(header));
            }
            self.enqueue(record)?;
        }
        Ok(())
    }

    fn deliver(&self) -> KafkaResult<()> {
        self.wait(|| Ok(self.client.in_flight_count() == 0))
    }
}

impl Link for Producer {
    fn transact(
        &mut self,
        blocks: Blocks<'_>,
        numbers: Range<usize>,
        marker: Option<&Move<'_>>,
    ) -> Result<()> {
        let blocks = numbers.map(blocks).collect::<Result<Vec<_>>>()?;
        let payload = marker.map(|step| serde_json::to_vec(&step.to)).transpose().map_err(refused)?;
        let marker =
            |payload| BaseRecord::to(markers::TOPIC).partition(0).key(self.sink.as_bytes()).payload(payload);
        // A transaction whose outcome is not known must not be written again before the marker has been read, so that is no
        // error for this loop.
        persist(&*self.say, || {
            lock(&self.client.context().undelivered).take();
            self.client
                .begin_transaction()
                .map_err(|error| self.explain(error).into_refusal("refused_by_server"))?;
            let sent =
                blocks.iter().try_for_each(|block| self.enqueue_all(block)).and_then(|()| self.deliver());
            // The marker goes last, since an open transaction keeps every other sink from reading its own.
            let sent = sent
                .and_then(|()| payload.as_deref().map_or(Ok(()), |payload| self.enqueue(marker(payload))));
            let outcome = match sent.and_then(|()| self.deliver()) {
                Ok(()) => match self.until_settled(|| self.client.commit_transaction(TIMEOUT * 2)) {
                    Ok(outcome) => outcome,
                    Err(unknown) => return Ok(Err(unknown)),
                },
                failed => failed,
            };
            let Err(error) = outcome else { return Ok(Ok(())) };
            let (error, abort) = (self.explain(error), || {
                (0..self.client.in_flight_count()).for_each(|_| self.client.poll(Duration::ZERO));
                self.client.abort_transaction(TIMEOUT)
            });
            match self.until_settled(abort) {
                Ok(Ok(())) => Err(error),
                Ok(Err(fatal)) if error.kind() == ErrorKind::Failed => Ok(Err(self.explain(fatal))),
                _ => Ok(Err(error)),
            }
        })?
    }

    fn send(&mut self, block: Vec<u8>) -> Result<()> {
        self.enqueue_all(&block).map_err(|error| self.explain(error))
    }

    fn flush(&mut self) -> Result<()> {
        self.deliver().map_err(|error| self.explain(error))
    }
}
