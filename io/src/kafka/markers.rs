//! The compacted topic that holds each Kafka sink's commit marker, with the sink's id as the key.
//!
//! A commit marker says how much of a sink's output has been written. It is written in the same
//! transaction as that output, and is unrelated to Kafka's own transaction markers. After a crash,
//! the sink reads the marker to learn which output is still to be written. See
//! [`crate::service::outbox`].
//!
//! A `Cluster` is a consumer that is used for metadata and for reading this topic. `MAX_OUTAGE` is
//! the longest time that a sink waits for an unreachable server.

use std::time::{Duration, Instant};

use panewise_sdk::Result;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset};

use super::client::{Cluster, TopicPartition, create_admin_client, offset_list};
use crate::service::outbox::CommitMarker;
use crate::service::{Address, MAX_OUTAGE, REQUEST_TIMEOUT, block_on, permanent_error};

/// The name of the topic.
pub(super) const MARKER_TOPIC: &str = "panewise-commits";

/// Returns the topic's only partition.
fn marker_partition() -> TopicPartition {
    (MARKER_TOPIC.into(), 0)
}

/// Creates the topic unless it exists.
pub(super) fn ensure_topic(cluster: &Cluster) -> Result<()> {
    if cluster.has_topic(MARKER_TOPIC)? {
        return Ok(());
    }
    let admin = create_admin_client(&cluster.address)?;
    // A replication factor of -1 is the cluster's default. Segments of one hour keep the topic
    // quick to read, because the active segment is never compacted.
    let topic = NewTopic::new(MARKER_TOPIC, 1, TopicReplication::Fixed(-1))
        .set("cleanup.policy", "compact")
        .set("segment.ms", "3600000");
    let options = AdminOptions::new()
        .request_timeout(Some(REQUEST_TIMEOUT * 4))
        .operation_timeout(Some(REQUEST_TIMEOUT * 2));
    let results = block_on(async || {
        admin
            .create_topics([&topic], &options)
            .await
            .map_err(|error| cluster.request_error(error))
    })?;
    for result in results {
        if let Err((_, code)) = result
            && code != Code::TopicAlreadyExists
        {
            return Err(permanent_error(format_args!(
                "cannot create the topic `{MARKER_TOPIC}`, which exactly once needs: {code}"
            ))
            .help("create it with one partition and cleanup.policy=compact"));
        }
    }
    // The brokers learn of the new topic a moment later.
    let start = Instant::now();
    while !cluster.has_topic(MARKER_TOPIC)? && start.elapsed() < REQUEST_TIMEOUT {
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// Returns the last marker of a sink that can be read without waiting for open transactions.
pub(super) fn peek(address: &Address, sink_id: &str) -> Result<Option<CommitMarker>> {
    // With a `min_end_offset` of 0, `read_marker` never waits, so it has nothing to tell the user.
    read_marker(address, sink_id, 0, &|_| ())
}

/// Returns a sink's last marker. Another sink's open transaction can hide that marker, because a
/// `read_committed` consumer stops at the first open transaction. So this waits for all
/// transactions that have begun, and tells the user through `notify` if that takes long.
pub(super) fn latest(
    address: &Address,
    sink_id: &str,
    notify: &dyn Fn(&str),
) -> Result<Option<CommitMarker>> {
    // Under `read_uncommitted`, the end offset includes the records of open transactions.
    let cluster = Cluster::new(address.clone(), &[("isolation.level", "read_uncommitted")])?;
    read_marker(address, sink_id, end_offset(&cluster)?, notify)
}

/// Returns the end of the topic. Under `read_committed`, the end is where the first open
/// transaction begins.
fn end_offset(cluster: &Cluster) -> Result<i64> {
    let mut offsets = cluster.offsets(&[marker_partition()], Offset::End)?;
    Ok(offsets.pop().flatten().unwrap_or(0))
}

/// Waits until no transaction before `offset` is open.
fn wait_until_stable(
    cluster: &Cluster,
    sink_id: &str,
    offset: i64,
    notify: &dyn Fn(&str),
) -> Result<()> {
    let start = Instant::now();
    let mut has_notified = false;
    while end_offset(cluster)? < offset {
        if start.elapsed() > MAX_OUTAGE * 2 {
            return Err(cluster
                .address
                .unreachable(format_args!("a transaction in `{MARKER_TOPIC}` stays open")));
        }
        if start.elapsed() > REQUEST_TIMEOUT && !has_notified {
            has_notified = true;
            notify(&format!(
                "the sink `{sink_id}` waits for another's transaction in `{MARKER_TOPIC}` to end"
            ));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Reads all committed markers, at least up to `min_end_offset`, and returns the sink's last one.
fn read_marker(
    address: &Address,
    sink_id: &str,
    min_end_offset: i64,
    notify: &dyn Fn(&str),
) -> Result<Option<CommitMarker>> {
    let settings = [
        ("isolation.level", "read_committed"),
        ("fetch.wait.max.ms", "10"),
    ];
    let cluster = Cluster::new(address.clone(), &settings)?;
    if !cluster.has_topic(MARKER_TOPIC)? {
        return Ok(None);
    }
    wait_until_stable(&cluster, sink_id, min_end_offset, notify)?;
    let assignment = offset_list([(&marker_partition(), Offset::Beginning)])?;
    cluster
        .client
        .assign(&assignment)
        .map_err(|error| cluster.request_error(error))?;
    let damaged = |error| {
        permanent_error(format_args!(
            "the marker of `{sink_id}` in `{MARKER_TOPIC}` is damaged: {error}"
        ))
        .help("give the sink a new `id`")
    };
    let mut marker = None;
    let mut last_message_time = Instant::now();
    while last_message_time.elapsed() < REQUEST_TIMEOUT * 4 {
        match cluster.client.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                last_message_time = Instant::now();
                if message.key() == Some(sink_id.as_bytes()) {
                    // A tombstone removes the marker.
                    marker = message
                        .payload()
                        .map(serde_json::from_slice)
                        .transpose()
                        .map_err(damaged)?;
                }
            }
            Some(Err(KafkaError::PartitionEOF(_))) => return Ok(marker),
            Some(Err(KafkaError::MessageConsumption(code @ Code::TopicAuthorizationFailed))) => {
                return Err(
                    permanent_error(format_args!("cannot read `{MARKER_TOPIC}`: {code}"))
                        .help("give the user that right"),
                );
            }
            Some(Err(_)) | None => {}
        }
    }
    Err(cluster
        .request_error(KafkaError::NoMessageReceived)
        .context(format_args!("reading `{MARKER_TOPIC}`")))
}
