//! Streams whose splits fall silent together, return with uneven backlogs, and have mistyped times.
//!
//! Each split is in order but for its outliers, and the watermark has no lag. So no element may be
//! late.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use panewise::prelude::*;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise::testing::simulate;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const IDLE_AFTER_MS: u64 = 400;
const LENGTH_MS: u64 = 2500;

struct Record {
    /// How long after the job's first read it can be read.
    arrival: Duration,
    time: Timestamp,
}

#[derive(Clone)]
struct Topic {
    partitions: Arc<Vec<Vec<Record>>>,
    /// The simulated time of the first read.
    start: Arc<OnceLock<Timestamp>>,
}

impl Topic {
    fn generate(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        // An outage may begin with the job, and may be shorter or longer than the idle timeout.
        let first = if random.random_ratio(1, 5) {
            0
        } else {
            random.random_range(100..600)
        };
        let outage = first..first + random.random_range(IDLE_AFTER_MS / 5..IDLE_AFTER_MS * 3);
        let mut partitions = Vec::new();
        for _ in 0..random.random_range(2..=5) {
            let period = random.random_range(20..IDLE_AFTER_MS / 5);
            let return_at = outage.end + random.random_range(0..IDLE_AFTER_MS / 2);
            let mut records = Vec::new();
            for sent in (0..LENGTH_MS).step_by(period as usize) {
                let arrival = millis(if (outage.start..return_at).contains(&sent) {
                    return_at
                } else {
                    sent
                });
                let time = at("12:00") + millis(sent);
                if random.random_ratio(1, 40) {
                    records.push(Record {
                        arrival,
                        time: time + days(random.random_range(2..400)),
                    });
                }
                records.push(Record { arrival, time });
            }
            partitions.push(records);
        }
        Self {
            partitions: Arc::new(partitions),
            start: Arc::default(),
        }
    }
}

/// A partition, and the offset of its next record.
type Offset = (usize, usize);

impl Source for Topic {
    type Item = Timestamp;
    type Split = Offset;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::None)
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<Offset>> {
        Ok((0..self.partitions.len())
            .map(|partition| (partition, 0))
            .collect())
    }

    fn open(&self, offset: Offset) -> panewise::Result<Box<dyn Reader<Timestamp, Offset>>> {
        Ok(Box::new(Consumer {
            topic: self.clone(),
            offset,
        }))
    }
}

struct Consumer {
    topic: Topic,
    offset: Offset,
}

impl Reader<Timestamp, Offset> for Consumer {
    fn read(&mut self, chunk: &mut Chunk<'_, Timestamp>) -> panewise::Result<Read> {
        let start = *self.topic.start.get_or_init(|| chunk.now());
        let Some(record) = self.topic.partitions[self.offset.0].get(self.offset.1) else {
            return Ok(Read::Done);
        };
        if chunk.now() < start + record.arrival {
            return Ok(Read::PendingUntil(start + record.arrival));
        }
        chunk.push(record.time);
        self.offset.1 += 1;
        Ok(Read::More)
    }

    fn rest(&self) -> Offset {
        self.offset
    }
}

#[test]
fn no_element_of_an_ordered_split_is_late_after_an_outage_or_an_outlier() {
    for seed in crate::seeds(0..60) {
        let topic = Topic::generate(seed);
        let simulated = simulate(seed, |pipeline| {
            let times = topic
                .clone()
                .event_time(|&time| time)
                .watermark_lag(secs(0))
                .idle_after(millis(IDLE_AFTER_MS));
            let window = Window::fixed(millis(50)).too_late(TooLate::Drop);
            pipeline
                .read(times)
                .window_into(window)
                .count_globally()
                .write(Text::new("counts").parts());
        });
        let parts = simulated
            .unwrap()
            .files
            .into_values()
            .map(|bytes| String::from_utf8(bytes).unwrap());
        let counted: usize = String::from_iter(parts)
            .lines()
            .map(|count| count.parse::<usize>().unwrap())
            .sum();
        assert_eq!(
            counted,
            topic.partitions.iter().map(Vec::len).sum::<usize>(),
            "with the seed {seed}"
        );
    }
}
