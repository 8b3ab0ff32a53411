//! The rules that a topic sets for its records: they have a size limit and, if the topic is
//! compacted, they need a key. The sink checks each record before it goes into a checkpoint, so
//! that a record which breaks a rule can be set aside as a dead letter.

use panewise_sdk::{Error, Result};
use rdkafka::admin::{AdminOptions, ResourceSpecifier};

use super::client::create_admin_client;
use super::records::Record;
use crate::service::{Address, REQUEST_TIMEOUT, block_on};

/// librdkafka's default for `message.max.bytes`.
pub(super) const DEFAULT_CLIENT_LIMIT: usize = 1_000_000;
/// The bytes that librdkafka counts for a record in addition to its fields.
const RECORD_OVERHEAD: usize = 64;

/// The advice for a record that is too large.
pub(super) const TOO_LARGE_HELP: &str = "make the record smaller, or raise max.message.bytes of \
    the topic and message.max.bytes in the URL";

/// The rules of one topic.
#[derive(Clone, Copy)]
pub(super) struct TopicRules {
    /// The largest record that the client (librdkafka) accepts, in bytes before compression.
    client_limit: usize,
    /// The largest Kafka record batch that the topic accepts, in bytes after compression.
    topic_limit: usize,
    pub(super) is_compacted: bool,
}

impl TopicRules {
    /// Reads the topic's settings. If the Kafka user has no right to read them, the topic is
    /// assumed to have no rules, and a record that breaks one is found only when the cluster
    /// rejects it.
    pub(super) fn fetch(address: &Address, topic: &str) -> Result<Self> {
        let admin = create_admin_client(address)?;
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
        let answers = block_on(async || {
            Ok(admin
                .describe_configs([&ResourceSpecifier::Topic(topic)], &options)
                .await)
        })?;
        let settings = answers.unwrap_or_default().pop().and_then(Result::ok);
        let setting = |name| settings.as_ref()?.get(name)?.value.as_deref();
        Ok(Self {
            client_limit: address
                .option("message.max.bytes")
                .and_then(|size| size.parse().ok())
                .unwrap_or(DEFAULT_CLIENT_LIMIT),
            topic_limit: setting("max.message.bytes")
                .and_then(|size| size.parse().ok())
                .unwrap_or(usize::MAX),
            is_compacted: setting("cleanup.policy")
                .is_some_and(|policy| policy.contains("compact")),
        })
    }

    /// Returns the size up to which the client may fill a batch, which leaves a tenth of the
    /// topic's limit unused.
    pub(super) fn batch_size(&self) -> usize {
        (self.topic_limit - self.topic_limit / 10).clamp(1, DEFAULT_CLIENT_LIMIT)
    }

    /// Fails if the client or the cluster is sure to reject the record.
    pub(super) fn check(&self, record: &Record<'_>) -> Result<()> {
        if self.is_compacted && record.key.is_none() {
            return Err(
                Error::failed("the record has no key, which a compacted topic needs")
                    .help("give the records keys"),
            );
        }
        // `record.bytes` is the record in the sink's own encoding. That encoding includes the
        // topic's name and the name's 32-bit length, which are not part of the Kafka record.
        let size = record.bytes.len() - record.topic.len() - size_of::<u32>() + RECORD_OVERHEAD;
        let limit = if size > self.client_limit {
            self.client_limit
        } else if size > self.topic_limit && min_compressed_size(record.bytes) > self.topic_limit {
            self.topic_limit
        } else {
            return Ok(());
        };
        Err(Error::failed(format_args!(
            "the record has about {size} bytes, and the limit is {limit}"
        ))
        .help(TOO_LARGE_HELP))
    }
}

/// Returns a size that none of Kafka's compression codecs is likely to get below. If the estimate
/// is within the topic's limit, the sink sends the record, and the cluster may still reject it.
fn min_compressed_size(bytes: &[u8]) -> usize {
    // The estimate is three quarters of the size under zstd at level 3.
    zstd::bulk::compress(bytes, 3).map_or(0, |compressed| compressed.len() / 4 * 3)
}
