//! The keys of one table that have been moved out of memory.
//!
//! A cold key is read once and never changed, so it is kept in a small log-structured merge tree without tombstones. Each
//! eviction writes a *run*, and each key in it gets a serial number. Taking a key writes nothing: it clears that number's bit in
//! memory, and the next merge of runs leaves its entries out. A run is one file of three [`Sorted`] sections:
//!
//! | Order | Bytes |
//! | --- | --- |
//! | When the key is due in event time | Its hash |
//! | When it is due by the clock | Its hash |
//! | Its hash | Its [`Ticket`], the encoded key after its length, and the record that a checkpoint would hold |

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::spill::sorted::{Entry, Scan, Sorted, SortedWriter, merge, words};
use crate::spill::{MemoryBudget, Meter};
use crate::time::Timestamp;

const RECORDS: usize = 2;
/// A run is merged with all later ones once they are this many times its size. That bounds the runs, the rewriting, and
/// the room that taken keys keep.
const MERGE_AT: u64 = 3;
/// How many keys share a word of a Bloom filter, unless the filter would be too large. About 1% of other keys then pass.
const KEYS_PER_WORD: usize = 5;

/// What is known about a key without its state. [`Timestamp::MAX`] stands for nothing.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    /// When it needs a visit, by event time and by the clock.
    pub(crate) due: [Timestamp; 2],
    /// Where it holds the watermark.
    pub(crate) hold: Timestamp,
}

impl Default for Ticket {
    fn default() -> Self {
        Self {
            due: [Timestamp::MAX; 2],
            hold: Timestamp::MAX,
        }
    }
}

fn order_of(time: Timestamp) -> u64 {
    (time.as_micros() ^ i64::MIN).cast_unsigned()
}

fn time_of(order: u64) -> Timestamp {
    Timestamp::from_micros(order.cast_signed() ^ i64::MIN)
}

/// A key that has been taken.
pub(super) struct Taken {
    pub(super) ticket: Ticket,
    pub(super) key: Vec<u8>,
    pub(super) record: Vec<u8>,
}

fn unpack(bytes: &[u8]) -> Result<(Ticket, &[u8], &[u8])> {
    let parts = words(bytes).and_then(|([event, clock, hold, length], rest)| {
        let (key, record) = rest.split_at_checked(length as usize)?;
        Some((
            Ticket {
                due: [event, clock].map(time_of),
                hold: time_of(hold),
            },
            key,
            record,
        ))
    });
    parts.ok_or_else(damaged)
}

fn damaged() -> Error {
    Error::failed("spilled state is damaged").help("name a folder on a sound disk with --spill-dir")
}

/// The serial numbers of the keys that have not been taken.
#[derive(Default)]
struct Live {
    words: HashMap<u64, u64>,
    len: usize,
    issued: u64,
}

impl Live {
    fn issue(&mut self) -> u64 {
        (self.issued, self.len) = (self.issued + 1, self.len + 1);
        *self.words.entry(self.issued / 64).or_default() |= 1 << (self.issued % 64);
        self.issued
    }

    fn has(&self, serial: u64) -> bool {
        self.words
            .get(&(serial / 64))
            .is_some_and(|word| word >> (serial % 64) & 1 == 1)
    }

    fn take(&mut self, entry: Entry<'_>) -> Result<Taken> {
        let word =
            self.words.remove(&(entry.serial / 64)).unwrap_or(0) & !(1 << (entry.serial % 64));
        self.words
            .extend((word != 0).then_some((entry.serial / 64, word)));
        self.len -= 1;
        unpack(entry.bytes).map(|(ticket, key, record)| Taken {
            ticket,
            key: key.to_vec(),
            record: record.to_vec(),
        })
    }
}

#[derive(Default)]
struct Run {
    /// Each with how far its entries have been taken in order, once any has.
    sections: Vec<(Arc<Sorted>, Option<Scan>)>,
    filter: Vec<u64>,
    keys: usize,
}

impl Run {
    fn size(&self) -> u64 {
        self.sections.last().map_or(0, |(section, _)| section.end())
    }

    /// A hash's word of the filter, and its bits there.
    fn bits_of(&self, hash: u64) -> (usize, u64) {
        let bits = [0, 6, 12, 18, 24]
            .iter()
            .fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        (
            (((hash >> 32) * self.filter.len() as u64) >> 32) as usize,
            bits,
        )
    }

    fn take(
        &self,
        hash: u64,
        live: &mut Live,
        is_it: impl Fn(Entry<'_>) -> bool,
    ) -> Result<Option<Taken>> {
        let (word, bits) = self.bits_of(hash);
        if self.filter[word] & bits == bits {
            let mut scan = self.sections[RECORDS].0.search(hash)?;
            while let Some(entry) = scan.entry().filter(|entry| entry.order == hash) {
                if live.has(entry.serial) && is_it(entry) {
                    return live.take(entry).map(Some);
                }
                scan.advance()?;
            }
        }
        Ok(None)
    }

    /// The first entry of a section whose key has not been taken.
    fn first(&mut self, section: usize, live: &Live) -> Result<Option<Entry<'_>>> {
        let scan = match &mut self.sections[section] {
            (_, Some(scan)) => scan,
            (sorted, scan) => scan.insert(sorted.scan(0)?),
        };
        while scan.entry().is_some_and(|entry| !live.has(entry.serial)) {
            scan.advance()?;
        }
        Ok(scan.entry())
    }
}

/// The order and the serial number of an entry that has not been written, and where its bytes are.
type Unwritten = (u64, u64, Range<usize>);

pub(super) struct Cold {
    budget: Arc<MemoryBudget>,
    /// Oldest first.
    runs: Vec<Run>,
    live: Live,
    /// For each kind of time, one before which no key is due.
    next: [Timestamp; 2],
    unwritten: (Vec<u8>, [Vec<Unwritten>; 3]),
    /// The most bytes of those. A filter may have a quarter as many.
    room: usize,
}

impl Cold {
    pub(super) fn new(meter: &Meter) -> Self {
        Self {
            budget: Arc::clone(meter.budget()),
            runs: Vec::new(),
            live: Live::default(),
            next: [Timestamp::MAX; 2],
            unwritten: Default::default(),
            room: (meter.share() / 6).clamp(1 << 16, 1 << 30),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.live.len
    }

    pub(super) fn next(&self, domain: usize) -> Timestamp {
        self.next[domain]
    }

    /// Adds a key that is absent. [`Self::flush`] must follow the last.
    pub(super) fn put(&mut self, key: &[u8], ticket: Ticket, record: &[u8]) -> Result<()> {
        let (hash, serial, (bytes, sections)) =
            (xxh3_64(key), self.live.issue(), &mut self.unwritten);
        let ([event, clock], start) = (ticket.due.map(order_of), bytes.len());
        let head =
            [hash, event, clock, order_of(ticket.hold), key.len() as u64].map(u64::to_le_bytes);
        [head.as_flattened(), key, record]
            .iter()
            .for_each(|part| bytes.extend_from_slice(part));
        let after_hash = start + size_of_val(&hash);
        sections[RECORDS].push((hash, serial, after_hash..bytes.len()));
        for (domain, due) in ticket
            .due
            .into_iter()
            .enumerate()
            .filter(|&(_, due)| due != Timestamp::MAX)
        {
            self.next[domain] = self.next[domain].min(due);
            sections[domain].push((order_of(due), serial, start..after_hash));
        }
        let size = bytes.len()
            + sections
                .iter()
                .map(|entries| size_of_val(&entries[..]))
                .sum::<usize>();
        if size > self.room {
            self.flush()
        } else {
            Ok(())
        }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let (bytes, mut sections) = std::mem::take(&mut self.unwritten);
        if bytes.is_empty() {
            return Ok(());
        }
        self.add_run(sections[RECORDS].len(), |section, _, write| {
            sections[section].sort_unstable_by_key(|&(order, ..)| order);
            let mut entries = sections[section].drain(..);
            entries.try_for_each(|(order, serial, range)| {
                write(Entry {
                    order,
                    serial,
                    bytes: &bytes[range],
                })
            })
        })?;
        drop((bytes, sections));

        let (mut later, mut from) = (0, None);
        for (index, run) in self.runs.iter().enumerate().rev() {
            from = (later >= run.size() * MERGE_AT).then_some(index).or(from);
            later += run.size();
        }
        let Some(merged) = from.map(|from| self.runs.split_off(from)) else {
            return Ok(());
        };
        self.add_run(
            merged.iter().map(|run| run.keys).sum(),
            |section, live, write| {
                merge(scans(&merged, section, 0)?, |entry| {
                    live.has(entry.serial)
                        .then(|| write(entry))
                        .transpose()
                        .map(|_| true)
                })
            },
        )
    }

    /// Writes a run of at most `keys`. `fill` gives the entries of each section, in order.
    fn add_run(
        &mut self,
        keys: usize,
        mut fill: impl FnMut(usize, &Live, &mut dyn FnMut(Entry<'_>) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let words = (keys.min(self.len()) / KEYS_PER_WORD).min(self.room / 4 / size_of::<u64>());
        let (file, mut run) = (
            self.budget.file()?,
            Run {
                filter: vec![0; words + 1],
                ..Run::default()
            },
        );
        for section in 0..=RECORDS {
            let mut writer = SortedWriter::new(&file, run.size());
            fill(section, &self.live, &mut |entry| {
                if section == RECORDS {
                    let (word, bits) = run.bits_of(entry.order);
                    (run.filter[word], run.keys) = (run.filter[word] | bits, run.keys + 1);
                }
                writer.push(entry)
            })?;
            run.sections.push((writer.finish()?, None));
        }
        self.runs.push(run);
        Ok(())
    }

    pub(super) fn take(&mut self, key: &[u8]) -> Result<Option<Taken>> {
        let hash = xxh3_64(key);
        let is_it = |entry: Entry<'_>| unpack(entry.bytes).is_ok_and(|(_, other, _)| other == key);
        let mut found = self
            .runs
            .iter()
            .rev()
            .map(|run| run.take(hash, &mut self.live, is_it));
        found.find_map(Result::transpose).transpose()
    }

    /// Takes the key that is due first, if that is by `time`. At the end of time all are due.
    pub(super) fn take_due(&mut self, domain: usize, time: Timestamp) -> Result<Option<Taken>> {
        if time == Timestamp::MAX {
            while let Some(run) = self.runs.last_mut() {
                if let Some(entry) = run.first(RECORDS, &self.live)? {
                    return self.live.take(entry).map(Some);
                }
                self.runs.pop();
            }
            return Ok(None);
        }
        let mut firsts = Vec::new();
        for (index, run) in self.runs.iter_mut().enumerate() {
            if let Some(entry) = run.first(domain, &self.live)? {
                let ([hash], _) = words(entry.bytes).ok_or_else(damaged)?;
                firsts.push((time_of(entry.order), entry.serial, hash, index));
            }
        }
        let first = firsts.into_iter().min();
        self.next[domain] = first.map_or(Timestamp::MAX, |(due, ..)| due);
        let Some((_, serial, hash, run)) = first.filter(|&(due, ..)| due <= time) else {
            return Ok(None);
        };
        self.runs[run]
            .take(hash, &mut self.live, |entry| entry.serial == serial)?
            .ok_or_else(damaged)
            .map(Some)
    }

    /// Visits the records from a hash on, until `wants_more` is false. Returns the hash to go on from, if any is left.
    pub(super) fn records(
        &self,
        from: u64,
        mut wants_more: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<u64>> {
        let (mut last, mut stopped) = (None, None);
        merge(scans(&self.runs, RECORDS, from)?, |entry| {
            if last.is_some_and(|last| last != entry.order) {
                stopped = Some(entry.order);
            } else if self.live.has(entry.serial) && !wants_more(unpack(entry.bytes)?.2) {
                last = Some(entry.order);
            }
            Ok(stopped.is_none())
        })?;
        Ok(stopped)
    }
}

fn scans(runs: &[Run], section: usize, from: u64) -> Result<Vec<Scan>> {
    runs.iter()
        .map(|run| run.sections[section].0.scan(from))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_map_in_few_runs_that_stay_in_proportion_to_it() {
        for seed in 0..6 {
            let mut random = SmallRng::seed_from_u64(seed);
            let mut cold = Cold::new(&Meter::new(&MemoryBudget::in_memory(0)));
            let (mut model, keys, mut peak) = (BTreeMap::new(), [20, 2_000][seed as usize % 2], 0);
            for now in 0..300 {
                for _ in 0..random.random_range(0..60) {
                    let key = random.random_range(0_u32..keys).to_le_bytes().to_vec();
                    if cold.unwritten.0.is_empty() && random.random_ratio(9, 10) {
                        let taken = cold
                            .take(&key)
                            .unwrap()
                            .map(|key| (key.ticket.due, key.record));
                        assert_eq!(taken, model.remove(&key));
                    } else if let std::collections::btree_map::Entry::Vacant(place) =
                        model.entry(key)
                    {
                        let due = [(); 2]
                            .map(|()| Timestamp::from_secs(now + random.random_range(-5..200)));
                        let length = if random.random_ratio(1, 50) {
                            9_000
                        } else {
                            30
                        };
                        let record = [&place.key()[..], &vec![now as u8; length]].concat();
                        cold.put(
                            place.key(),
                            Ticket {
                                due,
                                hold: Timestamp::MAX,
                            },
                            &record,
                        )
                        .unwrap();
                        place.insert((due, record));
                    }
                }
                cold.flush().unwrap();
                peak = peak.max(
                    model
                        .values()
                        .map(|(_, record)| record.len() as u64 + 124)
                        .sum(),
                );
                assert!(
                    cold.runs.len() < 16
                        && cold.runs.iter().map(Run::size).sum::<u64>() <= 6 * peak
                );

                let (domain, time) = (now as usize % 2, Timestamp::from_secs(now));
                while let Some(taken) = cold.take_due(domain, time).unwrap() {
                    assert!(taken.ticket.due[domain] <= time);
                    assert_eq!(
                        Some((taken.ticket.due, taken.record)),
                        model.remove(&taken.key)
                    );
                }
                let first = model
                    .values()
                    .map(|(due, _)| due[domain])
                    .min()
                    .unwrap_or(Timestamp::MAX);
                assert!(cold.next(domain) == first && first > time && cold.len() == model.len());
            }
            let (mut from, mut seen) = (Some(0), Vec::new());
            while let Some(hash) = from {
                let visit = |record: &[u8]| {
                    seen.push(record.to_vec());
                    seen.len() % 7 != 0
                };
                from = cold.records(hash, visit).unwrap();
            }
            seen.sort();
            assert!(seen.iter().eq(model.values().map(|(_, record)| record)));
            while let Some(taken) = cold.take_due(0, Timestamp::MAX).unwrap() {
                assert!(model.remove(&taken.key).is_some());
            }
            assert!(model.is_empty() && cold.runs.is_empty() && cold.live.words.is_empty());
        }
    }
}
