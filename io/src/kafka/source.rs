//! Which partitions are read, from where and to where. Each is a split.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use panewise_sdk::source::{Position, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::message::{BorrowedMessage, Headers, Message as _};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::client::{Cluster, KAFKA, Place, list, within};
use super::reader::{Decoder, Fetcher, Partition, PartitionReader};
use crate::codec::{Decode, bad_record};
use crate::service::{Url, lock, refused};

/// How often it looks for new partitions.
const DISCOVERY: Duration = Duration::from_secs(5);
/// How long a checkpoint waits for the group to take its offsets, which only lag tools need.
const COMMITTING: Duration = Duration::from_millis(500);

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

/// A header's name and value.
pub type Header = (String, Option<Vec<u8>>);

/// A record with all that Kafka knows about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message<T> {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
    /// Its Kafka timestamp.
    pub time: Option<Timestamp>,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// Its headers, in order.
    pub headers: Vec<Header>,
    /// Its value, unless it is a tombstone.
    pub value: Option<T>,
}

/// The committed records of the URL's topics, which commas separate, from the earliest on.
///
/// Each partition has a watermark of its own, and one that is added later is read from its start. Offsets are in the checkpoint. They
/// are also committed to the URL's `group.id`, or else to `panewise-PROGRAM`, but never read from there.
#[must_use = "pass it to `read`"]
pub struct KafkaSource<T> {
    url: Url,
    pattern: Option<String>,
    start: Bound,
    end: Option<Bound>,
    decode: Decoder<T>,
    background: OnceLock<Arc<Background>>,
    fetcher: Mutex<Weak<Fetcher>>,
}

/// What is done beside the reading, on threads that come and go.
struct Background {
    cluster: Cluster,
    /// When partitions were last looked for, unless that is under way, and those that were found.
    found: Mutex<(Option<Instant>, Vec<Place>)>,
    /// Offsets for the group, each with whether it has been committed.
    offsets: Mutex<BTreeMap<Place, (i64, bool)>>,
    is_committing: AtomicBool,
    notices: Arc<Mutex<Vec<String>>>,
    has_complained: AtomicBool,
}

impl<T: 'static> KafkaSource<T> {
    /// The records' values. A tombstone is a bad record.
    pub fn new(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self::with(url, move |topic, message| {
            let tombstone = || bad_record("it is a tombstone, which only `KafkaSource::messages` can give");
            codec.decode(topic, message.payload().ok_or_else(tombstone)?)
        })
    }

    fn with(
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
            fetcher: Mutex::default(),
        }
    }

    /// Also reads the topics whose whole names match a regular expression, including those that are created later.
    pub fn matching(self, pattern: impl Into<String>) -> Self {
        Self { pattern: Some(pattern.into()), ..self }
    }

    /// Where a job starts that has no checkpoint.
    pub fn start(self, start: Bound) -> Self {
        Self { start, ..self }
    }

    /// Makes it a bounded input, which ends before this place, or at what was the end when the job first started.
    pub fn until(self, end: Bound) -> Self {
        Self { end: Some(end), ..self }
    }

    fn background(&self) -> Result<&Arc<Background>> {
        if let Some(background) = self.background.get() {
            return Ok(background);
        }
        let background = Background {
            cluster: Cluster::new(self.url.parse()?, &[])?,
            found: Mutex::new((Some(Instant::now()), Vec::new())),
            offsets: Mutex::default(),
            is_committing: false.into(),
            notices: Arc::default(),
            has_complained: false.into(),
        };
        Ok(self.background.get_or_init(|| background.into()))
    }
}

impl<T: 'static> KafkaSource<Message<T>> {
    /// The records with their keys, headers and places, tombstones included.
    pub fn messages(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self::with(url, move |topic, message| {
            let headers = message.headers().into_iter().flat_map(Headers::iter);
            // The library panics at a name that is not UTF-8.
            let headers = Error::catch(|| {
                Ok(headers.map(|header| (header.key.into(), header.value.map(Vec::from))).collect())
            });
            Ok(Message {
                topic: topic.into(),
                partition: message.partition(),
                offset: message.offset(),
                time: message.timestamp().to_millis().map(Timestamp::from_millis),
                key: message.key().map(Vec::from),
                headers: headers.map_err(|_| bad_record("the name of a header is not UTF-8"))?,
                value: message.payload().map(|bytes| codec.decode(topic, bytes)).transpose()?,
            })
        })
    }
}

impl Background {
    fn partitions(&self, pattern: Option<&str>) -> Result<Vec<Place>> {
        let mut places = BTreeSet::new();
        for topic in self.cluster.address.path.split(',').map(str::trim).filter(|topic| !topic.is_empty()) {
            places.extend(self.cluster.require(topic)?);
        }
        if let Some(pattern) = pattern {
            let regex = Regex::new(&format!("^(?:{pattern})$")).map_err(|error| {
                Error::refused("invalid", format_args!("`{pattern}` is no regular expression: {error}"))
            })?;
            let is_wanted = |topic: &str| {
                regex.is_match(topic) && !topic.starts_with("__") && topic != super::markers::TOPIC
            };
            places.extend(self.cluster.partitions(None)?.into_iter().filter(|(topic, _)| is_wanted(topic)));
        }
        Ok(places.into_iter().collect())
    }

    /// A bound's offset in each partition, given their ends. One that is left out has none.
    fn resolve(&self, bound: &Bound, places: &[Place], ends: &[Option<i64>]) -> Result<Vec<Option<i64>>> {
        match bound {
            Bound::Earliest => self.cluster.offsets(places, Offset::Beginning),
            Bound::Latest => Ok(ends.into()),
            Bound::Time(time) => {
                let found = self.cluster.offsets(places, Offset::Offset(time.as_millis().max(0)))?;
                Ok(found.into_iter().zip(ends).map(|(offset, end)| offset.or(*end)).collect())
            }
            Bound::Offsets(offsets) => {
                let is_held = |place, &offset| {
                    places
                        .iter()
                        .zip(ends)
                        .any(|(own, end)| own == place && (0..=end.unwrap_or(0)).contains(&offset))
                };
                match offsets.iter().find(|(place, offset)| !is_held(*place, *offset)) {
                    Some(((topic, partition), offset)) => Err(refused(format_args!(
                        "its input has no offset {offset} in topic `{topic}`, partition {partition}"
                    ))
                    .help("state offsets up to the ends of the partitions that it reads")),
                    None => Ok(places.iter().map(|place| offsets.get(place).copied()).collect()),
                }
            }
        }
    }

    fn commit(&self) {
        let due = Vec::from_iter(
            lock(&self.offsets)
                .iter()
                .filter(|(_, (_, is_done))| !is_done)
                .map(|(place, &(next, _))| (place.clone(), next)),
        );
        let offsets = list(due.iter().map(|(place, next)| (place, Offset::Offset(*next))));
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

/// The partitions that are not among the `known` splits, from their starts.
fn newcomers(places: &[Place], known: &[Position<Partition>]) -> Vec<Partition> {
    let known = BTreeSet::from_iter(known.iter().map(|split| &split.rest.place));
    let new = places.iter().filter(|place| !known.contains(place));
    new.map(|place| Partition { place: place.clone(), next: None, end: None }).collect()
}

impl<T: Element> Source for KafkaSource<T> {
    type Item = T;
    type Split = Partition;

    fn info(&self) -> SourceInfo {
        let mut info =
            if self.end.is_some() { SourceInfo::bounded() } else { SourceInfo::unbounded(Watermark::None) };
        (info.grows, info.is_partitioned) = (self.end.is_none(), true);
        info.target = Some(format!("{}{}", self.url.path(), self.pattern.as_deref().unwrap_or("")));
        info
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<Partition>> {
        let background = self.background()?;
        let places = background.partitions(self.pattern.as_deref())?;
        if places.is_empty() {
            return Err(refused(format_args!("it has no topic to read at {}", background.cluster.address))
                .help("end the URL with /TOPIC, or give a pattern that some topic matches"));
        }
        let ends = background.cluster.offsets(&places, Offset::End)?;
        // The earliest records may expire before a partition is opened.
        let starts = if self.start == Bound::Earliest {
            vec![None; places.len()]
        } else {
            background.resolve(&self.start, &places, &ends)?
        };
        let stops = self.end.as_ref().map(|end| background.resolve(end, &places, &ends)).transpose()?;
        let split = |(index, place): (usize, Place)| {
            let end = stops.as_ref().and_then(|stops| stops[index].or(ends[index]));
            Partition { place, next: starts[index], end }
        };
        lock(&background.found).1 = places.clone();
        Ok(places.into_iter().enumerate().map(split).collect())
    }

    fn resume(&self, splits: &mut Vec<Position<Partition>>, _: SplitRequest) -> Result<()> {
        let places = self.background()?.partitions(self.pattern.as_deref())?;
        if let Some(gone) = splits.iter().find(|split| !split.is_done && !places.contains(&split.rest.place))
        {
            return Err(Error::refused(
                "input_changed",
                format_args!("it was reading {}, which is no longer part of its input", gone.rest),
            )
            .help("put the input back as it was, or start again with a new --checkpoint-dir"));
        } else if self.end.is_none() {
            splits
                .extend(newcomers(&places, splits).into_iter().map(|rest| Position { rest, is_done: false }));
        }
        Ok(())
    }

    fn discover(&self, known: &[Position<Partition>]) -> Result<Vec<Partition>> {
        if self.end.is_some() {
            return Ok(Vec::new());
        }
        let (background, pattern) = (self.background()?, self.pattern.clone());
        let mut found = lock(&background.found);
        if found.0.take_if(|looked| looked.elapsed() >= DISCOVERY).is_some() {
            let background = Arc::clone(background);
            // The readers report a cluster that is away.
            crate::feed::spawn(move || {
                let places = background.partitions(pattern.as_deref()).unwrap_or_default();
                *lock(&background.found) = (Some(Instant::now()), places);
            })?;
        }
        Ok(newcomers(&found.1, known))
    }

    fn open(&self, partition: Partition) -> Result<Box<dyn Reader<T, Partition>>> {
        let (background, mut shared) = (self.background()?, lock(&self.fetcher));
        let new = || Fetcher::new(&background.cluster.address, Arc::clone(&background.notices));
        let fetcher = shared.upgrade().map_or_else(new, Ok)?;
        *shared = Arc::downgrade(&fetcher);
        // A crash before the first checkpoint would otherwise start at a later end.
        let is_urgent = self.start == Bound::Latest;
        Ok(Box::new(PartitionReader::new(fetcher, partition, Arc::clone(&self.decode), is_urgent)?))
    }

    fn summary(&self, partition: &Partition) -> Option<String> {
        Some(format!("{partition}, offset {}", partition.next?))
    }

    fn acknowledge(&self, partitions: &[Partition]) -> Result<()> {
        let background = Arc::clone(self.background()?);
        let mut offsets = lock(&background.offsets);
        for (place, next) in
            partitions.iter().filter_map(|partition| Some((&partition.place, partition.next?)))
        {
            let own = offsets.entry(place.clone()).or_insert((next, false));
            *own = (next, own.1 && own.0 == next);
        }
        let is_due = offsets.values().any(|(_, is_done)| !is_done);
        drop(offsets);
        if is_due && !background.is_committing.swap(true, SeqCst) {
            within(COMMITTING, move || background.commit());
        }
        Ok(())
    }
}

impl<T> fmt::Debug for KafkaSource<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource").field("url", &self.url).finish_non_exhaustive()
    }
}
