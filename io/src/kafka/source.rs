//! The Kafka source. Each partition is a *split*: a part of the input that one reader reads. A
//! checkpoint stores a `Position` for each split, whose field `rest` is the split's unread part. A
//! split's `next` is the next offset to read, and its `end` is the offset before which a bounded
//! source stops.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use panewise_sdk::source::{Position, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, ErrorKind, Result};
use rdkafka::Offset;
use rdkafka::message::{BorrowedMessage, Headers, Message as _};
use serde::{Deserialize, Serialize};

use super::background::BackgroundTasks;
use super::client::{Cluster, KAFKA};
use super::partitions::{Bound, PartitionSplit, known_partitions};
use super::reader::{DecodeFn, PartitionReader, SharedConsumer};
use crate::codec::{Decode, bad_record};
use crate::service::{Url, lock, permanent_error};

/// The name and the value of a record's header.
pub type Header = (String, Option<Vec<u8>>);

/// A Kafka record with all of its metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message<T> {
    /// The topic that the record was read from.
    pub topic: String,
    /// The number of the record's partition.
    pub partition: i32,
    /// The record's offset in its partition.
    pub offset: i64,
    /// The record's Kafka timestamp.
    pub time: Option<Timestamp>,
    /// The record's key.
    pub key: Option<Vec<u8>>,
    /// The record's headers, in order.
    pub headers: Vec<Header>,
    /// The decoded value, or `None` for a tombstone.
    pub value: Option<T>,
}

/// A source of the committed records in the URL's topics, which are separated by commas. By default
/// it starts at the earliest record.
///
/// The source has no watermark until you add one with `event_time` and `watermark_lag`. The
/// watermark is then estimated separately for each partition. A partition that is added later is
/// read from its start. The offsets are stored in checkpoints. They are also committed to the
/// consumer group in the URL's `group.id`, or else to `panewise-PROGRAM`, where `PROGRAM` is the
/// executable's name, but are never read from there.
#[must_use = "pass it to `read`"]
pub struct KafkaSource<T> {
    url: Url,
    /// A regular expression for further topics.
    pattern: Option<String>,
    start: Bound,
    /// The end of the input, if the source is bounded.
    end: Option<Bound>,
    decode: DecodeFn<T>,
    /// The work other than reading: discovering partitions, checking topic ids, and committing
    /// offsets to the consumer group. Its `cluster` is the client that queries Kafka's metadata.
    background: OnceLock<Arc<BackgroundTasks>>,
    /// The consumer of the open readers, which closes when the last of them is dropped.
    consumer: Mutex<Weak<SharedConsumer>>,
}

impl<T: 'static> KafkaSource<T> {
    /// Creates a source of the records' values. A tombstone is a bad record, which fails the job
    /// unless the source's rejects (dead letters) are collected.
    pub fn new(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self::with_decoder(url, move |topic, message| {
            let Some(payload) = message.payload() else {
                return Err(bad_record(
                    "it is a tombstone, which only `KafkaSource::messages` can give",
                ));
            };
            codec.decode(topic, payload)
        })
    }

    fn with_decoder(
        url: impl Into<String>,
        decode: impl Fn(&str, &BorrowedMessage<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self {
            url: Url::new(url, &KAFKA),
            pattern: None,
            start: Bound::Earliest,
            end: None,
            decode: Arc::new(decode),
            background: OnceLock::new(),
            consumer: Mutex::default(),
        }
    }

    /// Also reads the topics whose whole names match a regular expression, including topics that
    /// are created later.
    pub fn matching(self, pattern: impl Into<String>) -> Self {
        Self {
            pattern: Some(pattern.into()),
            ..self
        }
    }

    /// Sets where the source starts if the job has no checkpoint.
    pub fn start(self, start: Bound) -> Self {
        Self { start, ..self }
    }

    /// Makes the source bounded. Each partition is read until just before `end`, but no further
    /// than where the partition ended when the job first started.
    pub fn until(self, end: Bound) -> Self {
        Self {
            end: Some(end),
            ..self
        }
    }

    /// Returns the background tasks, creating their client on first use.
    fn background(&self) -> Result<&Arc<BackgroundTasks>> {
        if let Some(background) = self.background.get() {
            return Ok(background);
        }
        let background = BackgroundTasks::new(Cluster::new(self.url.parse()?, &[])?);
        Ok(self.background.get_or_init(|| background.into()))
    }
}

impl<T: 'static> KafkaSource<Message<T>> {
    /// Creates a source of whole records, with their keys, headers and offsets, including
    /// tombstones.
    pub fn messages(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self::with_decoder(url, move |topic, message| {
            let headers = message.headers().into_iter().flat_map(Headers::iter);
            // `rdkafka` panics on a header name that is not UTF-8.
            let headers = Error::catch(|| {
                Ok(headers
                    .map(|header| (header.key.into(), header.value.map(Vec::from)))
                    .collect())
            });
            Ok(Message {
                topic: topic.into(),
                partition: message.partition(),
                offset: message.offset(),
                time: message.timestamp().to_millis().map(Timestamp::from_millis),
                key: message.key().map(Vec::from),
                headers: headers.map_err(|_| bad_record("the name of a header is not UTF-8"))?,
                value: message
                    .payload()
                    .map(|bytes| codec.decode(topic, bytes))
                    .transpose()?,
            })
        })
    }
}

impl<T: Element> Source for KafkaSource<T> {
    type Item = T;
    type Split = PartitionSplit;

    fn info(&self) -> SourceInfo {
        let mut info = if self.end.is_some() {
            SourceInfo::bounded()
        } else {
            // The readers report no watermark. If the user calls `watermark_lag`, the runner
            // estimates one for each partition from the event times.
            SourceInfo::unbounded(Watermark::None)
        };
        // `grows` says that the source may discover more splits while it is read. `is_partitioned`
        // says that the splits cover the same period of event time, so that even a bounded input
        // must have its splits read side by side if it is read in time order.
        info.grows = self.end.is_none();
        info.is_partitioned = true;
        let pattern = self.pattern.as_deref().unwrap_or("");
        // `target` is the name by which a checkpoint tells this source from the job's other
        // sources. `address` must not change if a finished job is run again on its checkpoints.
        // Here both are the URL's topics followed by the pattern, without the brokers' hosts.
        info.target = Some(format!("{}{pattern}", self.url.path()));
        info.address = info.target.clone();
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<PartitionSplit>> {
        let cluster = &self.background()?.cluster;
        // With `--allow-data-loss`, a topic in the URL may have been deleted.
        if !request.allows_data_loss {
            for topic in cluster.named_topics() {
                cluster
                    .require_topic(topic)
                    .map_err(|error| match error.kind() {
                        // `Refused` is a permanent error, such as a missing topic. `is_durable`
                        // says that the job has checkpoints.
                        ErrorKind::Refused(_) if request.is_durable => error.help(
                            "check the topic's name and the user's rights, or create it; if it has \
                         been deleted on purpose, take it out of the URL and run the job once \
                         with --allow-data-loss",
                        ),
                        _ => error,
                    })?;
            }
        }
        let partitions = cluster.input_partitions(self.pattern.as_deref())?;
        if partitions.is_empty() {
            return Err(permanent_error(format_args!(
                "the source has no topic to read at {}",
                cluster.address
            ))
            .help("end the URL with /TOPIC, or give a pattern that some topic matches"));
        }
        let mut splits = cluster.new_splits(&partitions)?;
        let end_offsets = cluster.offsets(&partitions, Offset::End)?;
        if self.start != Bound::Earliest {
            let starts = cluster.resolve_bound(&self.start, &partitions, &end_offsets)?;
            for (split, start) in splits.iter_mut().zip(starts) {
                split.next = start.or(split.next);
                // A split with `is_new` set starts at the partition's first offset, whatever `next`
                // is.
                split.is_new = start.is_none();
            }
        }
        if let Some(end) = &self.end {
            let stops = cluster.resolve_bound(end, &partitions, &end_offsets)?;
            for (index, stop) in stops.into_iter().enumerate() {
                splits[index].end = stop.or(end_offsets[index]);
            }
        }
        Ok(splits)
    }

    /// Checks a checkpoint's splits against the partitions that exist now. Fails if unread records
    /// have been lost, unless the job runs with `--allow-data-loss`. An unbounded source also gets
    /// a split for each new partition.
    fn resume(
        &self,
        splits: &mut Vec<Position<PartitionSplit>>,
        request: SplitRequest,
    ) -> Result<()> {
        let background = self.background()?;
        let cluster = &background.cluster;
        // Discard the partitions and topic ids that were fetched before this restore.
        background.reset();
        // A topic that has been added to the URL since the checkpoint must exist.
        for topic in cluster.named_topics() {
            if !splits.iter().any(|split| split.rest.topic() == topic) {
                cluster.require_topic(topic)?;
            }
        }
        let mut partitions = cluster.input_partitions(self.pattern.as_deref())?;
        if partitions.is_empty() && self.end.is_none() {
            let cause = format!(
                "no topic that the source reads is left at {}",
                cluster.address
            );
            return Err(Error::refused("input_changed", cause).help(
                "check the URL, or create the topic again and run the job once with --allow-data-loss",
            ));
        }
        for loss in cluster.skip_lost_records(splits, &partitions)? {
            if !request.allows_data_loss {
                return Err(Error::data_loss(loss));
            }
            lock(&background.notices)
                .push(format!("{loss}; going on, as --allow-data-loss is given"));
        }
        if self.end.is_none() {
            let known = known_partitions(splits);
            partitions.retain(|partition| !known.contains(partition));
            for split in cluster.new_splits(&partitions)? {
                splits.push(Position {
                    rest: split,
                    is_done: false,
                });
            }
        }
        Ok(())
    }

    fn discover(&self, known: &[Position<PartitionSplit>]) -> Result<Vec<PartitionSplit>> {
        if self.end.is_some() {
            return Ok(Vec::new());
        }
        self.background()?
            .discover(self.pattern.clone(), known_partitions(known))
    }

    fn open(&self, split: PartitionSplit) -> Result<Box<dyn Reader<T, PartitionSplit>>> {
        let background = self.background()?;
        let mut shared = lock(&self.consumer);
        let consumer = match shared.upgrade() {
            Some(consumer) => consumer,
            None => SharedConsumer::new(Arc::clone(background))?,
        };
        *shared = Arc::downgrade(&consumer);
        // `Bound::Latest` is looked up anew until a checkpoint has stored the offsets. Without an
        // early checkpoint, a job that crashed would skip the records that had arrived since its
        // start.
        let wants_checkpoint = self.start == Bound::Latest;
        let reader =
            PartitionReader::new(consumer, split, Arc::clone(&self.decode), wants_checkpoint)?;
        Ok(Box::new(reader))
    }

    /// Describes a read position for `panewise inspect`.
    fn summary(&self, split: &PartitionSplit) -> Option<String> {
        Some(format!("{split}, offset {}", split.next?))
    }

    /// Commits the offsets of a completed checkpoint to the consumer group.
    fn acknowledge(&self, splits: &[PartitionSplit]) -> Result<()> {
        self.background()?.commit_offsets(splits);
        Ok(())
    }
}

impl<T> fmt::Debug for KafkaSource<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
