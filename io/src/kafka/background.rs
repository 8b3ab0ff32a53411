//! What a source does beside the reading, on threads that come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_sdk::{Error, Result};
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};

use super::client::{Cluster, Place, list, within};
use super::partitions::Partition;
use super::topic_ids::{TopicId, topic_ids};
use crate::service::lock;

/// How often it looks for new partitions.
const DISCOVERY: Duration = Duration::from_secs(5);
/// How often it asks for the ids of the topics that are being read.
const ID_CHECK: Duration = Duration::from_secs(2);
/// How long a checkpoint waits for the group to take its offsets, which only lag tools need.
const COMMITTING: Duration = Duration::from_millis(500);

/// The last answer to a question that is asked again and again.
struct Polled<T> {
    /// When it came. It is `None` while the next is on its way.
    at: Option<Instant>,
    answer: T,
}

impl<T> Polled<T> {
    fn new(answer: T) -> Self {
        Self {
            at: Some(Instant::now()),
            answer,
        }
    }

    /// Whether to ask again now.
    fn take_turn(&mut self, period: Duration) -> bool {
        self.at.take_if(|at| at.elapsed() >= period).is_some()
    }
}

pub(super) struct Background {
    pub(super) cluster: Cluster,
    pub(super) notices: Mutex<Vec<String>>,
    new_partitions: Mutex<Polled<Vec<Partition>>>,
    /// The topics that readers have asked about.
    topics: Mutex<BTreeSet<String>>,
    ids: Mutex<Polled<BTreeMap<String, TopicId>>>,
    /// Offsets for the group, each with whether it has been committed.
    offsets: Mutex<BTreeMap<Place, (i64, bool)>>,
    is_committing: AtomicBool,
    has_complained: AtomicBool,
}

impl Background {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            notices: Mutex::default(),
            new_partitions: Mutex::new(Polled::new(Vec::new())),
            topics: Mutex::default(),
            ids: Mutex::new(Polled::new(BTreeMap::new())),
            offsets: Mutex::default(),
            is_committing: false.into(),
            has_complained: false.into(),
        }
    }

    /// Forgets what it has found out for an earlier attempt.
    pub(super) fn reset(&self) {
        lock(&self.new_partitions).answer.clear();
        lock(&self.ids).answer.clear();
    }

    /// The partitions that have been found besides the `known` ones. It does not wait for the cluster.
    pub(super) fn discover(
        self: &Arc<Self>,
        pattern: Option<String>,
        known: BTreeSet<Place>,
    ) -> Result<Vec<Partition>> {
        let mut polled = lock(&self.new_partitions);
        let mut found = std::mem::take(&mut polled.answer);
        found.retain(|partition| !known.contains(&partition.place));
        if polled.take_turn(DISCOVERY) {
            let background = Arc::clone(self);
            // The readers report a cluster that is away.
            crate::feed::spawn(move || {
                let mut places = background
                    .cluster
                    .input(pattern.as_deref())
                    .unwrap_or_default();
                places.retain(|place| !known.contains(place));
                let found = background.cluster.whole(&places).unwrap_or_default();
                *lock(&background.new_partitions) = Polled::new(found);
            })?;
        }
        Ok(found)
    }

    /// Says so if a partition's topic has lately been seen with another id. It does not wait for the cluster.
    pub(super) fn replacement(self: &Arc<Self>, partition: &Partition) -> Result<Option<String>> {
        lock(&self.topics).insert(partition.place.0.clone());
        let mut polled = lock(&self.ids);
        if polled.take_turn(ID_CHECK) {
            let background = Arc::clone(self);
            crate::feed::spawn(move || {
                let topics = lock(&background.topics).clone();
                let ids = topic_ids(
                    &background.cluster,
                    &topics.iter().map(String::as_str).collect(),
                );
                *lock(&background.ids) = Polled::new(ids.unwrap_or_default());
            })?;
        }
        Ok(partition.replacement(&polled.answer))
    }

    /// Gives the partitions' offsets to the group.
    pub(super) fn acknowledge(self: &Arc<Self>, partitions: &[Partition]) {
        let mut offsets = lock(&self.offsets);
        for partition in partitions.iter().filter(|partition| !partition.is_gone) {
            let Some(next) = partition.next else { continue };
            let own = offsets
                .entry(partition.place.clone())
                .or_insert((next, false));
            *own = (next, own.1 && own.0 == next);
        }
        let is_due = offsets.values().any(|(_, is_done)| !is_done);
        drop(offsets);
        if is_due && !self.is_committing.swap(true, SeqCst) {
            let background = Arc::clone(self);
            within(COMMITTING, move || background.commit());
        }
    }

    fn commit(&self) {
        let due = Vec::from_iter(
            lock(&self.offsets)
                .iter()
                .filter(|(_, (_, is_done))| !is_done)
                .map(|(place, &(next, _))| (place.clone(), next)),
        );
        let offsets = list(
            due.iter()
                .map(|(place, next)| (place, Offset::Offset(*next))),
        );
        match offsets
            .and_then(|offsets| self.cluster.client.commit(&offsets, CommitMode::Sync).map_err(Error::failed))
        {
            Ok(()) => due.into_iter().for_each(|(place, next)| {
                _ = lock(&self.offsets).entry(place).and_modify(|own| own.1 = own.0 == next)
            }),
            Err(error) if !self.has_complained.swap(true, SeqCst) => lock(&self.notices).push(format!(
                "its group has not taken its offsets, which affects only tools that show lag: {error}"
            )),
            Err(_) => {}
        }
        self.cluster.trouble();
        self.is_committing.store(false, SeqCst);
    }
}
