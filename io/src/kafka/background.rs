//! The Kafka source's work other than reading: discovering partitions, checking topic ids, and
//! committing offsets to the consumer group. Each request runs on a short-lived thread, so that an
//! unreachable cluster does not block the job.
//!
//! A *split* is the part of the input that one reader reads, here one partition. An *attempt* is
//! one run of the job, from a start or a restore until it ends or fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_sdk::{Error, Result};
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};

use super::client::{Cluster, TopicPartition, offset_list, run_with_time_limit};
use super::partitions::PartitionSplit;
use super::topic_ids::{TopicId, fetch_topic_ids};
use crate::service::lock;

/// The interval at which the source looks for new partitions.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
/// The interval at which the source fetches the ids of the topics that it reads.
const TOPIC_ID_INTERVAL: Duration = Duration::from_secs(2);
/// The time that a checkpoint waits for its offsets to be committed to the consumer group. The job
/// never reads those offsets. They are only for tools that monitor consumer lag.
const MAX_COMMIT_WAIT: Duration = Duration::from_millis(500);

/// The latest answer to a request that is repeated periodically.
struct Polled<T> {
    /// The time of the answer, or `None` while the next request is in progress.
    answered_at: Option<Instant>,
    answer: T,
}

impl<T> Polled<T> {
    fn new(answer: T) -> Self {
        Self {
            answered_at: Some(Instant::now()),
            answer,
        }
    }

    /// Returns whether the next request is due. If so, marks it as in progress, and the caller must
    /// make it.
    fn begin_request_if_due(&mut self, interval: Duration) -> bool {
        let is_due = self
            .answered_at
            .is_some_and(|time| time.elapsed() >= interval);
        if is_due {
            self.answered_at = None;
        }
        is_due
    }
}

/// A partition's offset in the latest completed checkpoint.
struct GroupOffset {
    offset: i64,
    /// Whether the offset has been committed to the consumer group.
    is_committed: bool,
}

/// The state of one source's background requests.
pub(super) struct BackgroundTasks {
    /// The client that queries the Kafka cluster's metadata and commits the offsets.
    pub(super) cluster: Cluster,
    /// Notices (messages for the person who runs the job). Each reader periodically takes them and
    /// passes them to the runner.
    pub(super) notices: Mutex<Vec<String>>,
    /// The splits for partitions that have been discovered and not yet handed to the runner.
    new_splits: Mutex<Polled<Vec<PartitionSplit>>>,
    /// The topics whose ids readers have asked about.
    watched_topics: Mutex<BTreeSet<String>>,
    topic_ids: Mutex<Polled<BTreeMap<String, TopicId>>>,
    group_offsets: Mutex<BTreeMap<TopicPartition, GroupOffset>>,
    /// Whether a thread is committing offsets.
    is_committing: AtomicBool,
    /// Whether the user has been told that a commit failed, which is done only once.
    has_reported_commit_failure: AtomicBool,
}

impl BackgroundTasks {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            notices: Mutex::default(),
            new_splits: Mutex::new(Polled::new(Vec::new())),
            watched_topics: Mutex::default(),
            topic_ids: Mutex::new(Polled::new(BTreeMap::new())),
            group_offsets: Mutex::default(),
            is_committing: false.into(),
            has_reported_commit_failure: false.into(),
        }
    }

    /// Discards the answers that were fetched for an earlier attempt.
    pub(super) fn reset(&self) {
        lock(&self.new_splits).answer.clear();
        lock(&self.topic_ids).answer.clear();
    }

    /// Returns splits for the partitions that the last search found and that are not `known`.
    /// Starts the next search if it is due, without waiting for it. A search covers the URL's
    /// topics and those that match the regular expression `pattern`.
    pub(super) fn discover(
        self: &Arc<Self>,
        pattern: Option<String>,
        known: BTreeSet<TopicPartition>,
    ) -> Result<Vec<PartitionSplit>> {
        let mut polled = lock(&self.new_splits);
        let mut found = std::mem::take(&mut polled.answer);
        found.retain(|split| !known.contains(&split.partition));
        if polled.begin_request_if_due(DISCOVERY_INTERVAL) {
            let tasks = Arc::clone(self);
            // Errors are ignored here, because the readers report an unreachable cluster.
            crate::feed::spawn(move || {
                let mut partitions = tasks
                    .cluster
                    .input_partitions(pattern.as_deref())
                    .unwrap_or_default();
                partitions.retain(|partition| !known.contains(partition));
                let splits = tasks.cluster.new_splits(&partitions).unwrap_or_default();
                *lock(&tasks.new_splits) = Polled::new(splits);
            })?;
        }
        Ok(found)
    }

    /// Returns a message for the user if the topic id that was last fetched differs from the id
    /// that the split stores. That means that the topic has been deleted and created again. Starts
    /// the next request if it is due, without waiting for it.
    pub(super) fn check_topic_id(
        self: &Arc<Self>,
        split: &PartitionSplit,
    ) -> Result<Option<String>> {
        lock(&self.watched_topics).insert(split.topic().to_owned());
        let mut polled = lock(&self.topic_ids);
        if polled.begin_request_if_due(TOPIC_ID_INTERVAL) {
            let tasks = Arc::clone(self);
            crate::feed::spawn(move || {
                let topics = lock(&tasks.watched_topics).clone();
                let topics = topics.iter().map(String::as_str).collect();
                let ids = fetch_topic_ids(&tasks.cluster, &topics).unwrap_or_default();
                *lock(&tasks.topic_ids) = Polled::new(ids);
            })?;
        }
        Ok(split.recreated_topic_message(&polled.answer))
    }

    /// Commits the splits' offsets to the consumer group, waiting at most [`MAX_COMMIT_WAIT`].
    pub(super) fn commit_offsets(self: &Arc<Self>, splits: &[PartitionSplit]) {
        let mut offsets = lock(&self.group_offsets);
        // `is_gone` marks a partition that is no longer part of the source's input, and `next` is
        // the next offset to read.
        for split in splits.iter().filter(|split| !split.is_gone) {
            let Some(offset) = split.next else { continue };
            let has_moved = offsets
                .get(&split.partition)
                .is_none_or(|known| known.offset != offset);
            if has_moved {
                offsets.insert(
                    split.partition.clone(),
                    GroupOffset {
                        offset,
                        is_committed: false,
                    },
                );
            }
        }
        let has_uncommitted = offsets.values().any(|offset| !offset.is_committed);
        drop(offsets);
        if has_uncommitted && !self.is_committing.swap(true, SeqCst) {
            let tasks = Arc::clone(self);
            run_with_time_limit(MAX_COMMIT_WAIT, move || tasks.run_commit());
        }
    }

    /// Commits the uncommitted offsets, on the thread that `commit_offsets` starts. Only the
    /// source's first failure is reported to the user.
    fn run_commit(&self) {
        if let Err(error) = self.commit_uncommitted()
            && !self.has_reported_commit_failure.swap(true, SeqCst)
        {
            lock(&self.notices).push(format!(
                "the consumer group has not taken its offsets, which affects only tools that show lag: {error}"
            ));
        }
        // This empties the client's queue of events, which would otherwise grow.
        self.cluster.take_broker_error();
        self.is_committing.store(false, SeqCst);
    }

    fn commit_uncommitted(&self) -> Result<()> {
        let uncommitted: BTreeMap<_, _> = lock(&self.group_offsets)
            .iter()
            .filter(|(_, known)| !known.is_committed)
            .map(|(partition, known)| (partition.clone(), known.offset))
            .collect();
        let list = offset_list(
            uncommitted
                .iter()
                .map(|(partition, &offset)| (partition, Offset::Offset(offset))),
        )?;
        self.cluster
            .client
            .commit(&list, CommitMode::Sync)
            .map_err(Error::failed)?;
        for (partition, offset) in uncommitted {
            if let Some(known) = lock(&self.group_offsets).get_mut(&partition) {
                // A later checkpoint may have moved the offset in the meantime.
                known.is_committed = known.offset == offset;
            }
        }
        Ok(())
    }
}
