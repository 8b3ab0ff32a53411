//! What a topic demands of its records. A record that breaks a rule is turned down before it is in a checkpoint.

use panewise_sdk::{Error, Result};
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use super::client::{Detached, Reports, create};
use super::records::Record;
use crate::service::{Address, TIMEOUT, block_on};

/// librdkafka's default for `message.max.bytes`, and what it counts for a record besides its fields.
const CLIENT_LIMIT: usize = 1_000_000;
const OVERHEAD: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// The most bytes in a record that the client takes, before compression.
    client_limit: usize,
    /// The most bytes in a batch that the topic takes, after compression.
    topic_limit: usize,
    pub(super) is_compacted: bool,
}

impl Rules {
    /// A user who may not read the topic's settings learns of them only when the cluster rejects a record.
    pub(super) fn of(address: &Address, topic: &str) -> Result<Self> {
        let admin = Detached::new(create::<AdminClient<Reports>>(address, &[], &[])?);
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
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
                .unwrap_or(CLIENT_LIMIT),
            topic_limit: setting("max.message.bytes")
                .and_then(|size| size.parse().ok())
                .unwrap_or(usize::MAX),
            is_compacted: setting("cleanup.policy")
                .is_some_and(|policy| policy.contains("compact")),
        })
    }

    /// The size up to which the client may gather records in a batch.
    pub(super) fn batch_size(&self) -> usize {
        CLIENT_LIMIT
            .min(self.topic_limit - self.topic_limit / 10)
            .max(1)
    }

    /// Fails if the client or the cluster is sure to reject the record.
    pub(super) fn check(&self, record: &Record<'_>) -> Result<()> {
        if self.is_compacted && record.key.is_none() {
            return Err(
                Error::failed("it has no key, which a compacted topic needs")
                    .help("give the records keys"),
            );
        }
        let size = record.bytes.len() - record.topic.len() - size_of::<u32>() + OVERHEAD;
        let limit = if size > self.client_limit {
            self.client_limit
        } else if size > self.topic_limit && least_compressed_size(record.bytes) > self.topic_limit
        {
            self.topic_limit
        } else {
            return Ok(());
        };
        Err(Error::failed(format_args!(
            "it has about {size} bytes, and the limit is {limit}"
        ))
        .help(TOO_LARGE))
    }
}

pub(super) const TOO_LARGE: &str =
    "make it smaller, or raise max.message.bytes of the topic and message.max.bytes in the URL";

/// A size that none of Kafka's codecs is likely to get below. A record that is nearer its limit is left to the cluster.
fn least_compressed_size(bytes: &[u8]) -> usize {
    zstd::bulk::compress(bytes, 3).map_or(0, |compressed| compressed.len() / 4 * 3)
}
