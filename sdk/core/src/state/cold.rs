//! The *cold* keys of one table of keyed state, which are the keys that have been evicted from
//! memory to disk.
//!
//! A cold key is never changed on disk, and is *taken* back into memory at most once, so cold keys
//! are kept in a small log-structured merge tree without tombstones. Each eviction writes a *run*
//! (an immutable sorted file), and each key in the run gets a serial number. Taking a key back into
//! memory writes nothing: it removes the key's serial number from an in-memory set, and the next
//! merge of runs leaves the key's entries out.
//!
//! A run is one file with three [`SortedSection`]s. A section is a list of entries in the order of
//! a numeric *sort key*, which is not the key of the state:
//!
//! | Sort key | Payload |
//! | --- | --- |
//! | The event time at which the key is due | The key's hash |
//! | The processing time at which the key is due | The key's hash |
//! | The key's hash | The [`ColdKeyInfo`], the key's length, the key, and its checkpoint record |
//!
//! A key is *due* at the time at which its operator must next process it, for example to fire a
//! window or a timer. A key is *live* until it is taken. A key's *checkpoint record* is its state,
//! encoded as a checkpoint stores it.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::spill::sorted::{Entry, Scan, SortedSection, SortedWriter, merge, split_words};
use crate::spill::{MemoryBudget, MemoryMeter};
use crate::time::Timestamp;

/// The index of event time, in arrays by time domain and among a run's sections.
pub(super) const EVENT_TIME: usize = 0;
/// The index of processing time, in arrays by time domain and among a run's sections.
pub(super) const PROCESSING_TIME: usize = 1;
/// The index of the section that holds the keys and their records.
const RECORDS: usize = 2;
/// A run is merged with all later runs once their total size is this many times its own size. This
/// bounds the number of runs, the amount of rewriting, and the disk space that taken keys occupy.
const MERGE_SIZE_RATIO: u64 = 3;
/// The number of keys for each word of a run's Bloom filter, unless the filter would be too large.
/// This gives about 1% false positives.
const KEYS_PER_FILTER_WORD: usize = 5;

/// The facts about a cold key that are available without decoding its state. [`Timestamp::MAX`]
/// stands for "none".
#[derive(Clone, Copy)]
pub(crate) struct ColdKeyInfo {
    /// The times at which the key's operator must process the key, indexed by time domain:
    /// [`EVENT_TIME`] and then [`PROCESSING_TIME`].
    pub(crate) due: [Timestamp; 2],
    /// The key's watermark hold: the time beyond which the operator's output watermark may not
    /// advance.
    pub(crate) hold: Timestamp,
}

impl Default for ColdKeyInfo {
    fn default() -> Self {
        Self {
            due: [Timestamp::MAX; 2],
            hold: Timestamp::MAX,
        }
    }
}

/// Converts a time to an unsigned sort key with the same order.
fn sort_key_of(time: Timestamp) -> u64 {
    (time.as_micros() ^ i64::MIN).cast_unsigned()
}

/// Converts a sort key back to a time.
fn time_of(sort_key: u64) -> Timestamp {
    Timestamp::from_micros(sort_key.cast_signed() ^ i64::MIN)
}

/// A cold key that has been taken out of its run.
pub(super) struct TakenKey {
    pub(super) cold_info: ColdKeyInfo,
    /// The encoded key.
    pub(super) key: Vec<u8>,
    /// The key's state, as a checkpoint record.
    pub(super) record: Vec<u8>,
}

/// The payload of an entry in the [`RECORDS`] section.
struct Payload<'a> {
    cold_info: ColdKeyInfo,
    key: &'a [u8],
    record: &'a [u8],
}

impl<'a> Payload<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        // `split_words` reads little-endian `u64`s from the front of the bytes.
        let ([event_time, processing_time, hold, key_length], rest) =
            split_words(bytes).ok_or_else(damaged)?;
        let (key, record) = rest
            .split_at_checked(key_length as usize)
            .ok_or_else(damaged)?;
        let cold_info = ColdKeyInfo {
            due: [time_of(event_time), time_of(processing_time)],
            hold: time_of(hold),
        };
        Ok(Self {
            cold_info,
            key,
            record,
        })
    }
}

/// Returns the error for a spill file that does not hold what was written to it.
fn damaged() -> Error {
    Error::failed("spilled state is damaged")
        .help("choose a folder on a working disk with --spill-dir")
}

/// The set of the serial numbers of the keys that have not been taken.
#[derive(Default)]
struct LiveSerials {
    /// A sparse bitmap, with one word for each 64 serial numbers. Words that are zero are removed.
    words: HashMap<u64, u64>,
    /// The number of serial numbers in the set.
    len: usize,
    /// The last serial number that was issued.
    issued: u64,
}

impl LiveSerials {
    /// Adds a new serial number to the set, and returns the number.
    fn issue(&mut self) -> u64 {
        self.issued += 1;
        self.len += 1;
        *self.words.entry(self.issued / 64).or_default() |= 1 << (self.issued % 64);
        self.issued
    }

    fn contains(&self, serial: u64) -> bool {
        self.words
            .get(&(serial / 64))
            .is_some_and(|word| word >> (serial % 64) & 1 == 1)
    }

    /// Removes an entry's serial number from the set, and returns the entry's key. The entry must
    /// be from the [`RECORDS`] section.
    fn take(&mut self, entry: Entry<'_>) -> Result<TakenKey> {
        let index = entry.serial / 64;
        let word = self.words.remove(&index).unwrap_or(0) & !(1 << (entry.serial % 64));
        if word != 0 {
            self.words.insert(index, word);
        }
        self.len -= 1;
        let payload = Payload::parse(entry.bytes)?;
        Ok(TakenKey {
            cold_info: payload.cold_info,
            key: payload.key.to_vec(),
            record: payload.record.to_vec(),
        })
    }
}

/// One of the three sections of a [`Run`].
struct Section {
    sorted: Arc<SortedSection>,
    /// The scan behind [`Run::first_live`], once that has been called. All the keys before the
    /// scan's position have been taken.
    scan: Option<Scan>,
}

/// An immutable file of cold keys.
#[derive(Default)]
struct Run {
    sections: Vec<Section>,
    /// A Bloom filter of the keys' hashes.
    filter: Vec<u64>,
    /// The number of keys that were written, including the keys that have since been taken.
    key_count: usize,
}

impl Run {
    /// Returns the size of the file in bytes.
    fn size(&self) -> u64 {
        self.sections
            .last()
            .map_or(0, |section| section.sorted.end())
    }

    /// Returns the index of a hash's word in the Bloom filter, and the hash's bits in that word.
    fn filter_bits(&self, hash: u64) -> (usize, u64) {
        // The hash's high half selects the word, and five 6-bit fields of its low half select bits.
        let word = ((hash >> 32) * self.filter.len() as u64) >> 32;
        let bits = [0, 6, 12, 18, 24]
            .iter()
            .fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        (word as usize, bits)
    }

    /// Takes the live key that has the given hash and satisfies `is_wanted`, if the run has one.
    fn take(
        &self,
        hash: u64,
        live: &mut LiveSerials,
        is_wanted: impl Fn(Entry<'_>) -> bool,
    ) -> Result<Option<TakenKey>> {
        let (word, bits) = self.filter_bits(hash);
        if self.filter[word] & bits != bits {
            return Ok(None);
        }
        // `search` opens a cursor at the first entry whose sort key is at least `hash`.
        let mut scan = self.sections[RECORDS].sorted.search(hash)?;
        while let Some(entry) = scan.entry()
            && entry.sort_key == hash
        {
            if live.contains(entry.serial) && is_wanted(entry) {
                return live.take(entry).map(Some);
            }
            scan.advance()?;
        }
        Ok(None)
    }

    /// Returns the first entry of a section whose key has not been taken.
    fn first_live(&mut self, section: usize, live: &LiveSerials) -> Result<Option<Entry<'_>>> {
        let Section { sorted, scan } = &mut self.sections[section];
        let scan = match scan {
            Some(scan) => scan,
            None => scan.insert(sorted.scan(0)?),
        };
        while scan
            .entry()
            .is_some_and(|entry| !live.contains(entry.serial))
        {
            scan.advance()?;
        }
        Ok(scan.entry())
    }
}

/// An entry that has not been written to a run yet.
struct BufferedEntry {
    sort_key: u64,
    serial: u64,
    /// The range of the entry's payload in [`WriteBuffer::bytes`].
    payload: Range<usize>,
}

/// The keys that will form the next run.
#[derive(Default)]
struct WriteBuffer {
    /// The payloads of all the entries.
    bytes: Vec<u8>,
    /// The unsorted entries of each section.
    sections: [Vec<BufferedEntry>; 3],
}

impl WriteBuffer {
    /// Returns the bytes that the payloads and the entries take.
    fn size(&self) -> usize {
        let entry_count: usize = self.sections.iter().map(Vec::len).sum();
        self.bytes.len() + entry_count * size_of::<BufferedEntry>()
    }
}

/// The key that is due first in one run. The derived order is by due time, and then by order of
/// eviction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DueKey {
    due: Timestamp,
    serial: u64,
    hash: u64,
    /// The index of the run.
    run: usize,
}

/// A function that writes the next entry of a section.
type WriteEntry<'a> = &'a mut dyn FnMut(Entry<'_>) -> Result<()>;

/// The cold keys of one table.
pub(super) struct ColdKeys {
    budget: Arc<MemoryBudget>,
    /// The runs, oldest first.
    runs: Vec<Run>,
    live: LiveSerials,
    /// For each time domain, a time before which no key is due.
    next_due: [Timestamp; 2],
    buffer: WriteBuffer,
    /// The size at which `buffer` is written out. A Bloom filter may take a quarter of this size.
    max_buffer_bytes: usize,
}

impl ColdKeys {
    pub(super) fn new(meter: &MemoryMeter) -> Self {
        Self {
            budget: Arc::clone(meter.budget()),
            runs: Vec::new(),
            live: LiveSerials::default(),
            next_due: [Timestamp::MAX; 2],
            buffer: WriteBuffer::default(),
            // `share` is this table's equal share of the job's memory budget, in bytes.
            max_buffer_bytes: (meter.share() / 6).clamp(1 << 16, 1 << 30),
        }
    }

    /// Returns the number of cold keys.
    pub(super) fn len(&self) -> usize {
        self.live.len
    }

    /// Returns a time before which no key is due in the given time domain.
    pub(super) fn next_due(&self, domain: usize) -> Timestamp {
        self.next_due[domain]
    }

    /// Adds a key that is not cold yet. `key` is the encoded key, and `record` is its state as a
    /// checkpoint record. Call [`Self::flush`] after the last key.
    pub(super) fn put(&mut self, key: &[u8], cold_info: ColdKeyInfo, record: &[u8]) -> Result<()> {
        let hash = xxh3_64(key);
        let serial = self.live.issue();
        let WriteBuffer { bytes, sections } = &mut self.buffer;

        // Of the bytes appended here, the hash is the payload of the key's entries in the two time
        // sections. The bytes after the hash are the `Payload` of its entry in `RECORDS`.
        let start = bytes.len();
        let after_hash = start + size_of_val(&hash);
        let header = [
            hash,
            sort_key_of(cold_info.due[EVENT_TIME]),
            sort_key_of(cold_info.due[PROCESSING_TIME]),
            sort_key_of(cold_info.hold),
            key.len() as u64,
        ];
        bytes.extend_from_slice(header.map(u64::to_le_bytes).as_flattened());
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(record);

        sections[RECORDS].push(BufferedEntry {
            sort_key: hash,
            serial,
            payload: after_hash..bytes.len(),
        });
        for domain in [EVENT_TIME, PROCESSING_TIME] {
            let due = cold_info.due[domain];
            if due != Timestamp::MAX {
                self.next_due[domain] = self.next_due[domain].min(due);
                sections[domain].push(BufferedEntry {
                    sort_key: sort_key_of(due),
                    serial,
                    payload: start..after_hash,
                });
            }
        }
        if self.buffer.size() > self.max_buffer_bytes {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes the buffered keys as a new run, and merges runs if the later runs have grown large
    /// enough.
    pub(super) fn flush(&mut self) -> Result<()> {
        if self.buffer.bytes.is_empty() {
            return Ok(());
        }
        self.write_buffer()?;
        self.compact()
    }

    /// Writes the buffered keys as a new run, and frees the buffer.
    fn write_buffer(&mut self) -> Result<()> {
        let WriteBuffer {
            bytes,
            mut sections,
        } = std::mem::take(&mut self.buffer);
        self.add_run(sections[RECORDS].len(), |section, _, write| {
            sections[section].sort_unstable_by_key(|entry| entry.sort_key);
            for entry in sections[section].drain(..) {
                write(Entry {
                    sort_key: entry.sort_key,
                    serial: entry.serial,
                    bytes: &bytes[entry.payload],
                })?;
            }
            Ok(())
        })
    }

    /// Finds the oldest run whose later runs are together at least [`MERGE_SIZE_RATIO`] times its
    /// size, and merges that run with all the later runs. The merge drops the keys that have been
    /// taken.
    fn compact(&mut self) -> Result<()> {
        let mut later_bytes = 0;
        let mut first_to_merge = None;
        for (index, run) in self.runs.iter().enumerate().rev() {
            if later_bytes >= run.size() * MERGE_SIZE_RATIO {
                first_to_merge = Some(index);
            }
            later_bytes += run.size();
        }
        let Some(first_to_merge) = first_to_merge else {
            return Ok(());
        };
        let merged = self.runs.split_off(first_to_merge);
        let max_keys = merged.iter().map(|run| run.key_count).sum();
        self.add_run(max_keys, |section, live, write| {
            merge(scans(&merged, section, 0)?, |entry| {
                if live.contains(entry.serial) {
                    write(entry)?;
                }
                Ok(true)
            })
        })
    }

    /// Writes a run of at most `max_keys` keys. `fill` is called with the index of each section,
    /// and must pass the section's entries, in order, to the function that it is given.
    fn add_run(
        &mut self,
        max_keys: usize,
        mut fill: impl FnMut(usize, &LiveSerials, WriteEntry<'_>) -> Result<()>,
    ) -> Result<()> {
        let max_filter_words = self.max_buffer_bytes / 4 / size_of::<u64>();
        let filter_words = (max_keys.min(self.len()) / KEYS_PER_FILTER_WORD).min(max_filter_words);
        let file = self.budget.file()?;
        let mut run = Run {
            filter: vec![0; filter_words + 1],
            ..Run::default()
        };
        for section in [EVENT_TIME, PROCESSING_TIME, RECORDS] {
            let mut writer = SortedWriter::new(&file, run.size());
            fill(section, &self.live, &mut |entry| {
                if section == RECORDS {
                    let (word, bits) = run.filter_bits(entry.sort_key);
                    run.filter[word] |= bits;
                    run.key_count += 1;
                }
                writer.push(entry)
            })?;
            run.sections.push(Section {
                sorted: writer.finish()?,
                scan: None,
            });
        }
        self.runs.push(run);
        Ok(())
    }

    /// Takes the key with the given encoding, if the key is cold.
    pub(super) fn take(&mut self, key: &[u8]) -> Result<Option<TakenKey>> {
        let hash = xxh3_64(key);
        let has_key =
            |entry: Entry<'_>| Payload::parse(entry.bytes).is_ok_and(|payload| payload.key == key);
        for run in self.runs.iter().rev() {
            if let Some(taken) = run.take(hash, &mut self.live, has_key)? {
                return Ok(Some(taken));
            }
        }
        Ok(None)
    }

    /// Takes the key that is due first in the given time domain, if the key is due at or before
    /// `time`. At [`Timestamp::MAX`], every key is due.
    pub(super) fn take_due(&mut self, domain: usize, time: Timestamp) -> Result<Option<TakenKey>> {
        if time == Timestamp::MAX {
            return self.take_any();
        }
        let mut candidates = Vec::new();
        for (index, run) in self.runs.iter_mut().enumerate() {
            if let Some(entry) = run.first_live(domain, &self.live)? {
                let ([hash], _) = split_words(entry.bytes).ok_or_else(damaged)?;
                candidates.push(DueKey {
                    due: time_of(entry.sort_key),
                    serial: entry.serial,
                    hash,
                    run: index,
                });
            }
        }
        let first = candidates.into_iter().min();
        self.next_due[domain] = first.map_or(Timestamp::MAX, |first| first.due);
        let Some(first) = first.filter(|first| first.due <= time) else {
            return Ok(None);
        };
        let has_serial = |entry: Entry<'_>| entry.serial == first.serial;
        let taken = self.runs[first.run].take(first.hash, &mut self.live, has_serial)?;
        Ok(Some(taken.ok_or_else(damaged)?))
    }

    /// Takes any key, and drops the runs that have no live key left.
    fn take_any(&mut self) -> Result<Option<TakenKey>> {
        while let Some(run) = self.runs.last_mut() {
            if let Some(entry) = run.first_live(RECORDS, &self.live)? {
                return self.live.take(entry).map(Some);
            }
            self.runs.pop();
        }
        Ok(None)
    }

    /// Visits the keys' records in the order of their hashes, starting at `from_hash`, until
    /// `wants_more` returns false. Returns the hash from which to resume, if any entry is left.
    pub(super) fn records(
        &self,
        from_hash: u64,
        mut wants_more: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<Option<u64>> {
        // The next call resumes at a hash, so this call must finish all the keys that share its
        // last hash.
        let mut last_hash = None;
        let mut resume_hash = None;
        merge(scans(&self.runs, RECORDS, from_hash)?, |entry| {
            if last_hash.is_some_and(|last_hash| last_hash != entry.sort_key) {
                resume_hash = Some(entry.sort_key);
                return Ok(false);
            }
            if self.live.contains(entry.serial) && !wants_more(Payload::parse(entry.bytes)?.record)?
            {
                last_hash = Some(entry.sort_key);
            }
            Ok(true)
        })?;
        Ok(resume_hash)
    }
}

/// Opens a scan of one section of each run, starting at the sort key `from`.
fn scans(runs: &[Run], section: usize, from: u64) -> Result<Vec<Scan>> {
    runs.iter()
        .map(|run| run.sections[section].sorted.scan(from))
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
            let mut cold = ColdKeys::new(&MemoryMeter::new(&MemoryBudget::in_memory(0)));
            let mut model = BTreeMap::new();
            let keys = [20, 2_000][seed as usize % 2];
            let mut peak = 0;
            for now in 0..300 {
                for _ in 0..random.random_range(0..60) {
                    let key = random.random_range(0_u32..keys).to_le_bytes().to_vec();
                    if cold.buffer.bytes.is_empty() && random.random_ratio(9, 10) {
                        let taken = cold
                            .take(&key)
                            .unwrap()
                            .map(|key| (key.cold_info.due, key.record));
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
                            ColdKeyInfo {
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

                let domain = now as usize % 2;
                let time = Timestamp::from_secs(now);
                while let Some(taken) = cold.take_due(domain, time).unwrap() {
                    assert!(taken.cold_info.due[domain] <= time);
                    assert_eq!(
                        Some((taken.cold_info.due, taken.record)),
                        model.remove(&taken.key)
                    );
                }
                let first = model
                    .values()
                    .map(|(due, _)| due[domain])
                    .min()
                    .unwrap_or(Timestamp::MAX);
                assert!(
                    cold.next_due(domain) == first && first > time && cold.len() == model.len()
                );
            }
            let mut from = Some(0);
            let mut seen = Vec::new();
            while let Some(hash) = from {
                let visit = |record: &[u8]| {
                    seen.push(record.to_vec());
                    Ok(seen.len() % 7 != 0)
                };
                from = cold.records(hash, visit).unwrap();
            }
            seen.sort();
            assert!(seen.iter().eq(model.values().map(|(_, record)| record)));
            while let Some(taken) = cold.take_due(EVENT_TIME, Timestamp::MAX).unwrap() {
                assert!(model.remove(&taken.key).is_some());
            }
            assert!(model.is_empty() && cold.runs.is_empty() && cold.live.words.is_empty());
        }
    }
}
