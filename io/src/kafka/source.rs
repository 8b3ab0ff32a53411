//! Kafka as a source. Each partition is a split.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use panewise_sdk::source::{Position, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, ErrorKind, Result};
use rdkafka::Offset;
use rdkafka::message::{BorrowedMessage, Headers, Message as _};
use serde::{Deserialize, Serialize};

use super::background::Background;
use super::client::{Cluster, KAFKA};
use super::partitions::{Bound, Partition, known_places};
use super::reader::{Decoder, Fetcher, PartitionReader};
use crate::codec::{Decode, bad_record};
use crate::service::{Url, lock, refused};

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

impl<T: 'static> KafkaSource<T> {
    /// The records' values. A tombstone is a bad record.
    pub fn new(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self::with(url, move |topic, message| {
            let tombstone =
                || bad_record("it is a tombstone, which only `KafkaSource::messages` can give");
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
        Self {
            pattern: Some(pattern.into()),
            ..self
        }
    }

    /// Where a job starts that has no checkpoint.
    pub fn start(self, start: Bound) -> Self {
        Self { start, ..self }
    }

    /// Makes it a bounded input, which ends before this place, or at what was the end when the job first started.
    pub fn until(self, end: Bound) -> Self {
        Self {
            end: Some(end),
            ..self
        }
    }

    fn background(&self) -> Result<&Arc<Background>> {
        if let Some(background) = self.background.get() {
            return Ok(background);
        }
        let background = Background::new(Cluster::new(self.url.parse()?, &[])?);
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
    type Split = Partition;

    fn info(&self) -> SourceInfo {
        let mut info = if self.end.is_some() {
            SourceInfo::bounded()
        } else {
            SourceInfo::unbounded(Watermark::None)
        };
        (info.grows, info.is_partitioned) = (self.end.is_none(), true);
        info.target = Some(format!(
            "{}{}",
            self.url.path(),
            self.pattern.as_deref().unwrap_or("")
        ));
        info.address = info.target.clone();
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Partition>> {
        let cluster = &self.background()?.cluster;
        for topic in cluster.named_topics().filter(|_| !request.allows_data_loss) {
            cluster.require(topic).map_err(|error| match error.kind() {
                ErrorKind::Refused(_) if request.is_durable => error.help(
                    "check its name and the user's rights, or create it; if it has been deleted on purpose, take it out of the URL \
                     and run the job once with --allow-data-loss",
                ),
                _ => error,
            })?;
        }
        let places = cluster.input(self.pattern.as_deref())?;
        if places.is_empty() {
            return Err(refused(format_args!(
                "it has no topic to read at {}",
                cluster.address
            ))
            .help("end the URL with /TOPIC, or give a pattern that some topic matches"));
        }
        let mut splits = cluster.whole(&places)?;
        let ends = cluster.offsets(&places, Offset::End)?;
        if self.start != Bound::Earliest {
            for (split, start) in
                splits
                    .iter_mut()
                    .zip(cluster.resolve(&self.start, &places, &ends)?)
            {
                split.next = start.or(split.next);
                split.is_new = start.is_none();
            }
        }
        if let Some(end) = &self.end {
            for (index, stop) in cluster
                .resolve(end, &places, &ends)?
                .into_iter()
                .enumerate()
            {
                splits[index].end = stop.or(ends[index]);
            }
        }
        Ok(splits)
    }

    fn resume(&self, splits: &mut Vec<Position<Partition>>, request: SplitRequest) -> Result<()> {
        let background = self.background()?;
        let cluster = &background.cluster;
        background.reset();
        for topic in cluster.named_topics() {
            if !splits.iter().any(|split| split.rest.place.0 == topic) {
                cluster.require(topic)?;
            }
        }
        let mut places = cluster.input(self.pattern.as_deref())?;
        if places.is_empty() && self.end.is_none() {
            return Err(Error::refused(
                "input_changed",
                format_args!("no topic that it reads is left at {}", cluster.address),
            )
            .help("check the URL, or create the topic again and run the job once with --allow-data-loss"));
        }
        for loss in cluster.catch_up(splits, &places)? {
            if !request.allows_data_loss {
                return Err(Error::data_loss(loss));
            }
            lock(&background.notices)
                .push(format!("{loss}; going on, as --allow-data-loss is given"));
        }
        if self.end.is_none() {
            let known = known_places(splits);
            places.retain(|place| !known.contains(place));
            splits.extend(cluster.whole(&places)?.into_iter().map(|rest| Position {
                rest,
                is_done: false,
            }));
        }
        Ok(())
    }

    fn discover(&self, known: &[Position<Partition>]) -> Result<Vec<Partition>> {
        if self.end.is_some() {
            return Ok(Vec::new());
        }
        self.background()?
            .discover(self.pattern.clone(), known_places(known))
    }

    fn open(&self, partition: Partition) -> Result<Box<dyn Reader<T, Partition>>> {
        let (background, mut shared) = (self.background()?, lock(&self.fetcher));
        let fetcher = shared
            .upgrade()
            .map_or_else(|| Fetcher::new(Arc::clone(background)), Ok)?;
        *shared = Arc::downgrade(&fetcher);
        // A crash before the first checkpoint would otherwise start at a later end.
        let is_urgent = self.start == Bound::Latest;
        Ok(Box::new(PartitionReader::new(
            fetcher,
            partition,
            Arc::clone(&self.decode),
            is_urgent,
        )?))
    }

    fn summary(&self, partition: &Partition) -> Option<String> {
        Some(format!("{partition}, offset {}", partition.next?))
    }

    fn acknowledge(&self, partitions: &[Partition]) -> Result<()> {
        self.background()?.acknowledge(partitions);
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
