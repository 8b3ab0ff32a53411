//! Which partitions there are, where each starts and ends, and whether it is still the one that a checkpoint knows.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use panewise_sdk::source::Position;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use rdkafka::Offset;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::client::{Cluster, Place};
use super::topic_ids::{TopicId, topic_ids};
use crate::service::refused;

/// A place in each partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bound {
    /// The oldest record that is kept.
    Earliest,
    /// The end, as it is when the job first starts.
    Latest,
    /// The first record whose Kafka timestamp is this or later, or else the end.
    Time(Timestamp),
    /// An offset for each topic and partition. One that is left out is read whole.
    Offsets(BTreeMap<(String, i32), i64>),
}

/// What is left of a partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Partition {
    pub(super) place: Place,
    /// Format 1 may lack it for a partition that had not given a record.
    pub(super) next: Option<i64>,
    pub(super) end: Option<i64>,
    /// Absent if the cluster has given none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) topic_id: Option<TopicId>,
    /// Whether the user has accepted that it is gone. A partition of the same name is then a new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_gone: bool,
    /// Whether it has just been found, and is read from whatever its first offset is by the time that it is opened.
    #[serde(skip)]
    pub(super) is_new: bool,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "topic `{}`, partition {}", self.place.0, self.place.1)
    }
}

impl Partition {
    /// Says so if its topic now has another id.
    pub(super) fn replacement(&self, ids: &BTreeMap<String, TopicId>) -> Option<String> {
        let topic = &self.place.0;
        let is_replaced = self.topic_id? != *ids.get(topic)?;
        is_replaced.then(|| {
            format!(
                "the topic `{topic}` has been deleted and created again, so its offsets have started anew"
            )
        })
    }
}

/// The partitions that these splits read or have read.
pub(super) fn known_places(splits: &[Position<Partition>]) -> BTreeSet<Place> {
    splits
        .iter()
        .filter(|split| !split.rest.is_gone)
        .map(|split| split.rest.place.clone())
        .collect()
}

impl Cluster {
    /// The topics that the URL names.
    pub(super) fn named_topics(&self) -> impl Iterator<Item = &str> {
        self.address
            .path
            .split(',')
            .map(str::trim)
            .filter(|topic| !topic.is_empty())
    }

    /// The partitions of the URL's topics that exist, and of those that match a pattern.
    pub(super) fn input(&self, pattern: Option<&str>) -> Result<Vec<Place>> {
        let mut places = BTreeSet::new();
        for topic in self.named_topics() {
            places.extend(self.partitions(Some(topic))?);
        }
        if let Some(pattern) = pattern {
            let regex = Regex::new(&format!("^(?:{pattern})$")).map_err(|error| {
                Error::refused(
                    "invalid",
                    format_args!("`{pattern}` is no regular expression: {error}"),
                )
            })?;
            let is_wanted = |topic: &str| {
                regex.is_match(topic) && !topic.starts_with("__") && topic != super::markers::TOPIC
            };
            places.extend(
                self.partitions(None)?
                    .into_iter()
                    .filter(|(topic, _)| is_wanted(topic)),
            );
        }
        Ok(places.into_iter().collect())
    }

    /// A split for each of these partitions, from its first offset on.
    pub(super) fn whole(&self, places: &[Place]) -> Result<Vec<Partition>> {
        if places.is_empty() {
            return Ok(Vec::new());
        }
        let ids = topic_ids(
            self,
            &places.iter().map(|(topic, _)| topic.as_str()).collect(),
        );
        let ids = ids.ok_or_else(|| self.address.unreachable("it does not describe its topics"))?;
        let split = |(place, next): (&Place, Option<i64>)| Partition {
            place: place.clone(),
            next,
            end: None,
            topic_id: ids.get(&place.0).copied(),
            is_gone: false,
            is_new: true,
        };
        Ok(places
            .iter()
            .zip(self.offsets(places, Offset::Beginning)?)
            .map(split)
            .collect())
    }

    /// Compares a checkpoint's splits with the `places` that the input has now. It moves each split past records that have gone,
    /// and returns a sentence for each such loss.
    pub(super) fn catch_up(
        &self,
        splits: &mut [Position<Partition>],
        places: &[Place],
    ) -> Result<Vec<String>> {
        let present = self.whole(places)?;
        let ends = if places.is_empty() {
            Vec::new()
        } else {
            self.offsets(places, Offset::End)?
        };
        let ids = present
            .iter()
            .filter_map(|whole| Some((whole.place.0.clone(), whole.topic_id?)))
            .collect();
        let mut losses = Vec::new();
        for Position { rest, is_done } in splits.iter_mut().filter(|split| !split.is_done) {
            let Ok(index) = places.binary_search(&rest.place) else {
                losses.push(format!(
                    "it was reading {rest}, which is no longer part of its input"
                ));
                rest.is_gone = true;
                *is_done = true;
                continue;
            };
            let first = present[index].next;
            let next = rest.next.or(first);
            let loss = rest
                .replacement(&ids)
                .or_else(|| (next < first || next > ends[index]).then(|| lacks_offset(rest)));
            let is_same_topic = rest.topic_id.is_some() && rest.topic_id == present[index].topic_id;
            rest.next = match loss {
                None => next,
                // The partition has lost its last records, and those that it has kept have been read.
                Some(_) if is_same_topic && next > ends[index] => ends[index],
                Some(_) => first,
            };
            rest.topic_id = present[index].topic_id;
            losses.extend(loss);
        }
        losses.dedup();
        Ok(losses)
    }

    /// A bound's offset in each partition, given their ends. One that is left out has none.
    pub(super) fn resolve(
        &self,
        bound: &Bound,
        places: &[Place],
        ends: &[Option<i64>],
    ) -> Result<Vec<Option<i64>>> {
        match bound {
            Bound::Earliest => self.offsets(places, Offset::Beginning),
            Bound::Latest => Ok(ends.into()),
            Bound::Time(time) => {
                let found = self.offsets(places, Offset::Offset(time.as_millis().max(0)))?;
                Ok(found
                    .into_iter()
                    .zip(ends)
                    .map(|(offset, end)| offset.or(*end))
                    .collect())
            }
            Bound::Offsets(offsets) => {
                let is_held = |place, &offset| {
                    places
                        .iter()
                        .zip(ends)
                        .any(|(own, end)| own == place && (0..=end.unwrap_or(0)).contains(&offset))
                };
                match offsets
                    .iter()
                    .find(|(place, offset)| !is_held(*place, *offset))
                {
                    Some(((topic, partition), offset)) => Err(refused(format_args!(
                        "its input has no offset {offset} in topic `{topic}`, partition {partition}"
                    ))
                    .help("state offsets up to the ends of the partitions that it reads")),
                    None => Ok(places
                        .iter()
                        .map(|place| offsets.get(place).copied())
                        .collect()),
                }
            }
        }
    }
}

pub(super) fn lacks_offset(partition: &Partition) -> String {
    let offset = partition.next.unwrap_or(0);
    format!(
        "{partition} does not hold offset {offset}: its records have expired, or it has been cut or replaced"
    )
}
