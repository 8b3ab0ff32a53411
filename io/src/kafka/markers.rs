//! The compacted topic that holds each sink's marker, under the sink's id.

use std::time::{Duration, Instant};

use panewise_sdk::Result;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset};

use super::client::{Cluster, Detached, Reports, create, list};
use crate::service::outbox::Marker;
use crate::service::{Address, PATIENCE, TIMEOUT, block_on, refused};

pub(super) const TOPIC: &str = "panewise-commits";

/// Creates it unless it exists. Short segments keep it quick to read, since the open one is never compacted.
pub(super) fn ensure(cluster: &Cluster) -> Result<()> {
    if !cluster.partitions(Some(TOPIC))?.is_empty() {
        return Ok(());
    }
    let admin = Detached::new(create::<AdminClient<Reports>>(&cluster.address, &[], &[])?);
    let topic = NewTopic::new(TOPIC, 1, TopicReplication::Fixed(-1))
        .set("cleanup.policy", "compact")
        .set("segment.ms", "3600000");
    let options = AdminOptions::new()
        .request_timeout(Some(TIMEOUT * 4))
        .operation_timeout(Some(TIMEOUT * 2));
    let results = block_on(async || {
        admin
            .create_topics([&topic], &options)
            .await
            .map_err(|error| cluster.explain(error))
    })?;
    if let Some((_, code)) = results
        .into_iter()
        .filter_map(Result::err)
        .find(|(_, code)| *code != Code::TopicAlreadyExists)
    {
        return Err(refused(format_args!(
            "cannot create the topic `{TOPIC}`, which exactly once needs: {code}"
        ))
        .help("create it with one partition and cleanup.policy=compact"));
    }
    // Each broker hears of it a moment later.
    let began = Instant::now();
    while cluster.partitions(Some(TOPIC))?.is_empty() && began.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// A sink's last marker that can be read now.
pub(super) fn peek(address: &Address, sink: &str) -> Result<Option<Marker>> {
    read(address, sink, 0, &|_| ())
}

/// A sink's last marker. Another sink's open transaction can hide that, so it waits for all that have begun.
pub(super) fn latest(
    address: &Address,
    sink: &str,
    notify: &dyn Fn(&str),
) -> Result<Option<Marker>> {
    let cluster = Cluster::new(address.clone(), &[("isolation.level", "read_uncommitted")])?;
    let end = cluster
        .offsets(&[(TOPIC.into(), 0)], Offset::End)?
        .pop()
        .flatten();
    read(address, sink, end.unwrap_or(0), notify)
}

/// Reads all that is committed, and at least up to `end`.
fn read(address: &Address, sink: &str, end: i64, notify: &dyn Fn(&str)) -> Result<Option<Marker>> {
    let fixed = [
        ("isolation.level", "read_committed"),
        ("fetch.wait.max.ms", "10"),
    ];
    let (cluster, place) = (
        Cluster::new(address.clone(), &fixed)?,
        (TOPIC.to_owned(), 0),
    );
    if cluster.partitions(Some(TOPIC))?.is_empty() {
        return Ok(None);
    }
    let (began, mut marker, mut has_said) = (Instant::now(), None, false);
    while cluster
        .offsets(std::slice::from_ref(&place), Offset::End)?
        .pop()
        .flatten()
        .unwrap_or(0)
        < end
    {
        if began.elapsed() > PATIENCE * 2 {
            return Err(address.unreachable(format_args!("a transaction in `{TOPIC}` stays open")));
        } else if began.elapsed() > TIMEOUT && !std::mem::replace(&mut has_said, true) {
            notify(&format!(
                "the sink `{sink}` waits for another's transaction in `{TOPIC}` to end"
            ));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    cluster
        .client
        .assign(&list([(&place, Offset::Beginning)])?)
        .map_err(|error| cluster.explain(error))?;
    let mut heard = Instant::now();
    while heard.elapsed() < TIMEOUT * 4 {
        match cluster.client.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                heard = Instant::now();
                if message.key() == Some(sink.as_bytes()) {
                    marker = message
                        .payload()
                        .map(serde_json::from_slice)
                        .transpose()
                        .map_err(|error| {
                            refused(format_args!(
                                "the marker of `{sink}` in `{TOPIC}` is damaged: {error}"
                            ))
                            .help("give the sink a new `id`")
                        })?;
                }
            }
            Some(Err(KafkaError::PartitionEOF(_))) => return Ok(marker),
            Some(Err(KafkaError::MessageConsumption(code @ Code::TopicAuthorizationFailed))) => {
                return Err(refused(format_args!("cannot read `{TOPIC}`: {code}"))
                    .help("give the user that right"));
            }
            Some(Err(_)) | None => {}
        }
    }
    Err(cluster
        .explain(KafkaError::NoMessageReceived)
        .context(format_args!("reading `{TOPIC}`")))
}
