//! The source's splits, one for each Kafka partition: which partitions exist, where each starts and
//! ends, and whether each still matches what a checkpoint says about it.
//!
//! A *split* is the part of the input that one reader reads. A checkpoint stores a `Position` for
//! each split, whose field `rest` is the split's unread part, and whose `is_done` says that the
//! split has ended. A `Cluster` is the client that queries Kafka's metadata and offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use panewise_sdk::source::Position;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use rdkafka::Offset;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::client::{Cluster, TopicPartition};
use super::markers::MARKER_TOPIC;
use super::topic_ids::{TopicId, fetch_topic_ids};
use crate::service::permanent_error;

/// The position in each partition at which a source starts or ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bound {
    /// The oldest record that Kafka still has.
    Earliest,
    /// The end of the partition, as it is when the job first starts.
    Latest,
    /// The first record whose Kafka timestamp is this time or later, or else the end.
    Time(Timestamp),
    /// An offset for each topic and partition. A partition that is not listed is read in full.
    Offsets(BTreeMap<(String, i32), i64>),
}

/// The unread part of a partition, which checkpoints store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionSplit {
    #[serde(rename = "place")]
    pub(super) partition: TopicPartition,
    /// The next offset to read. A checkpoint in version 1 of the checkpoint format may lack it if
    /// no record had been read.
    pub(super) next: Option<i64>,
    /// The offset before which a bounded source stops.
    pub(super) end: Option<i64>,
    /// The topic's UUID, which changes if the topic is deleted and created again. It is `None` if
    /// the cluster has no topic ids.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) topic_id: Option<TopicId>,
    /// Whether the partition is no longer part of the input, as when its topic has been deleted,
    /// and the user has accepted that with `--allow-data-loss`. A partition that later has the same
    /// topic and number then counts as a new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_gone: bool,
    /// Whether the partition has just been discovered. It is then read from whatever its first
    /// offset is when it is opened, even if retention has deleted the record at `next` by then.
    #[serde(skip)]
    pub(super) is_new: bool,
}

impl fmt::Display for PartitionSplit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, number) = &self.partition;
        write!(f, "topic `{topic}`, partition {number}")
    }
}

impl PartitionSplit {
    pub(super) fn topic(&self) -> &str {
        let (topic, _) = &self.partition;
        topic
    }

    /// Returns a message for the user if the split's topic has a different id in `current_ids`,
    /// which means that the topic has been deleted and created again.
    pub(super) fn recreated_topic_message(
        &self,
        current_ids: &BTreeMap<String, TopicId>,
    ) -> Option<String> {
        let topic = self.topic();
        let is_recreated = self.topic_id? != *current_ids.get(topic)?;
        is_recreated.then(|| {
            format!("the topic `{topic}` has been deleted and created again, so its offsets have restarted")
        })
    }

    /// Returns the message for the user if the partition does not have the split's next offset.
    pub(super) fn missing_offset_message(&self) -> String {
        let offset = self.next.unwrap_or(0);
        format!(
            "{self} does not hold offset {offset}: its records have expired, or it has been truncated or replaced"
        )
    }
}

/// Returns the partitions that these splits read or have read, except those marked `is_gone`.
pub(super) fn known_partitions(splits: &[Position<PartitionSplit>]) -> BTreeSet<TopicPartition> {
    splits
        .iter()
        .filter(|split| !split.rest.is_gone)
        .map(|split| split.rest.partition.clone())
        .collect()
}

impl Cluster {
    /// Returns the topics that the URL names.
    pub(super) fn named_topics(&self) -> impl Iterator<Item = &str> {
        self.address
            .path
            .split(',')
            .map(str::trim)
            .filter(|topic| !topic.is_empty())
    }

    /// Returns the sorted partitions of the existing topics that the URL names or that match the
    /// regular expression `pattern`. The pattern never matches Kafka's internal topics, or
    /// `MARKER_TOPIC`, in which Panewise's sinks record their commits.
    pub(super) fn input_partitions(&self, pattern: Option<&str>) -> Result<Vec<TopicPartition>> {
        let mut partitions = BTreeSet::new();
        for topic in self.named_topics() {
            partitions.extend(self.partitions(Some(topic))?);
        }
        if let Some(pattern) = pattern {
            let regex = Regex::new(&format!("^(?:{pattern})$")).map_err(|error| {
                Error::refused(
                    "invalid",
                    format_args!("`{pattern}` is not a regular expression: {error}"),
                )
            })?;
            let is_wanted = |topic: &str| {
                regex.is_match(topic) && !topic.starts_with("__") && topic != MARKER_TOPIC
            };
            partitions.extend(
                self.partitions(None)?
                    .into_iter()
                    .filter(|(topic, _)| is_wanted(topic)),
            );
        }
        Ok(partitions.into_iter().collect())
    }

    /// Returns a split for each of these partitions that starts at the partition's first offset.
    pub(super) fn new_splits(&self, partitions: &[TopicPartition]) -> Result<Vec<PartitionSplit>> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let topics = partitions.iter().map(|(topic, _)| topic.as_str()).collect();
        let ids = fetch_topic_ids(self, &topics).ok_or_else(|| {
            self.address
                .unreachable("the cluster does not describe its topics")
        })?;
        let first_offsets = self.offsets(partitions, Offset::Beginning)?;
        let splits = partitions
            .iter()
            .zip(first_offsets)
            .map(|((topic, number), next)| PartitionSplit {
                partition: (topic.clone(), *number),
                next,
                end: None,
                topic_id: ids.get(topic).copied(),
                is_gone: false,
                is_new: true,
            });
        Ok(splits.collect())
    }

    /// Compares a checkpoint's splits with the sorted `partitions` that the input has now. Moves
    /// each split past the records that have been lost, and returns a message for each loss.
    pub(super) fn skip_lost_records(
        &self,
        splits: &mut [Position<PartitionSplit>],
        partitions: &[TopicPartition],
    ) -> Result<Vec<String>> {
        let current_splits = self.new_splits(partitions)?;
        let end_offsets = if partitions.is_empty() {
            Vec::new()
        } else {
            self.offsets(partitions, Offset::End)?
        };
        let current_ids = current_splits
            .iter()
            .filter_map(|split| Some((split.topic().to_owned(), split.topic_id?)))
            .collect();
        let mut losses = Vec::new();
        for position in splits.iter_mut().filter(|position| !position.is_done) {
            let split = &mut position.rest;
            let Ok(index) = partitions.binary_search(&split.partition) else {
                losses.push(format!(
                    "the source was reading {split}, which is no longer part of its input"
                ));
                split.is_gone = true;
                position.is_done = true;
                continue;
            };
            let first = current_splits[index].next;
            let end = end_offsets[index];
            let current_id = current_splits[index].topic_id;
            let next = split.next.or(first);
            let is_same_topic = split.topic_id.is_some() && split.topic_id == current_id;
            if let Some(message) = split.recreated_topic_message(&current_ids) {
                losses.push(message);
                split.next = first;
            } else if next < first || next > end {
                losses.push(split.missing_offset_message());
                // If the partition has been truncated at its end, the job has already read all that
                // remains, and continues at the new end. Otherwise it continues at the first
                // offset.
                let is_truncated = is_same_topic && next > end;
                split.next = if is_truncated { end } else { first };
            } else {
                split.next = next;
            }
            split.topic_id = current_id;
        }
        losses.dedup();
        Ok(losses)
    }

    /// Returns a bound's offset in each of the partitions, or `None` where [`Bound::Offsets`] does
    /// not list the partition. `end_offsets` has the end of each partition.
    pub(super) fn resolve_bound(
        &self,
        bound: &Bound,
        partitions: &[TopicPartition],
        end_offsets: &[Option<i64>],
    ) -> Result<Vec<Option<i64>>> {
        match bound {
            Bound::Earliest => self.offsets(partitions, Offset::Beginning),
            Bound::Latest => Ok(end_offsets.into()),
            Bound::Time(time) => {
                let found = self.offsets(partitions, Offset::Offset(time.as_millis().max(0)))?;
                Ok(found
                    .into_iter()
                    .zip(end_offsets)
                    .map(|(offset, end)| offset.or(*end))
                    .collect())
            }
            Bound::Offsets(offsets) => {
                for (listed, offset) in offsets {
                    let exists = partitions.iter().zip(end_offsets).any(|(partition, end)| {
                        partition == listed && (0..=end.unwrap_or(0)).contains(offset)
                    });
                    if !exists {
                        let (topic, number) = listed;
                        return Err(permanent_error(format_args!(
                            "the input has no offset {offset} in topic `{topic}`, partition {number}"
                        ))
                        .help("state offsets up to the ends of the partitions that the source reads"));
                    }
                }
                Ok(partitions
                    .iter()
                    .map(|partition| offsets.get(partition).copied())
                    .collect())
            }
        }
    }
}
