//! The keys of one table that have been moved out of memory.
//!
//! Each is stored as the record that a checkpoint would hold for it, and is indexed by when it is due:
//!
//! | Key | Value |
//! | --- | --- |
//! | 2, the encoded key | Its [`Ticket`], then its record |
//! | 0 for event time or 1 for the clock, that time, the encoded key | Nothing |

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::spill::{ColdStore, Meter};
use crate::time::Timestamp;

const RECORDS: u8 = 2;
/// The bytes that come before the encoded key in an index.
const INDEX_HEAD: usize = 9;
const TICKET: usize = 24;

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
        Self { due: [Timestamp::MAX; 2], hold: Timestamp::MAX }
    }
}

/// A time as bytes that sort as times do.
fn sortable(time: Timestamp) -> [u8; 8] {
    (time.as_micros() ^ i64::MIN).to_be_bytes()
}

fn time_at(bytes: &[u8], offset: usize) -> Result<Timestamp> {
    let bytes = bytes
        .get(offset..)
        .and_then(<[u8]>::first_chunk)
        .ok_or_else(|| Error::failed("spilled state is cut short"))?;
    Ok(Timestamp::from_micros(i64::from_be_bytes(*bytes) ^ i64::MIN))
}

pub(super) struct Cold {
    store: Box<dyn ColdStore>,
    len: usize,
    /// For each index, its first time.
    next: [Timestamp; 2],
    /// A Bloom filter of every key since it was last empty, which spares most new keys a search.
    filter: Vec<u64>,
    /// The entries that have not been written yet, end to end, and where each one's key is and its value ends.
    unwritten: (Vec<u8>, Vec<(Range<usize>, usize)>),
    /// How many bytes of those are written at once.
    burst: usize,
}

impl Cold {
    pub(super) fn new(meter: &Meter) -> Result<Self> {
        let part = (meter.share() / 8).min(1 << 28);
        Ok(Self {
            store: meter.space().store(part)?,
            len: 0,
            next: [Timestamp::MAX; 2],
            filter: vec![0; part / size_of::<u64>() + 1],
            unwritten: Default::default(),
            burst: part,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn next(&self, domain: usize) -> Timestamp {
        self.next[domain]
    }

    /// A key's word of the filter, and its bits there.
    fn bits_of(&self, key: &[u8]) -> (usize, u64) {
        let hash = xxh3_64(key);
        (
            (hash >> 24) as usize % self.filter.len(),
            [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63)),
        )
    }

    /// Adds a key that is absent. [`Self::flush`] must follow the last.
    pub(super) fn put(&mut self, key: &[u8], ticket: Ticket, record: &[u8]) -> Result<()> {
        let (word, bits) = self.bits_of(key);
        (self.filter[word], self.len) = (self.filter[word] | bits, self.len + 1);
        let (bytes, entries) = &mut self.unwritten;
        let mut add = |key: &[&[u8]], value: &[&[u8]]| {
            let start = bytes.len();
            key.iter().for_each(|part| bytes.extend_from_slice(part));
            let key = start..bytes.len();
            value.iter().for_each(|part| bytes.extend_from_slice(part));
            entries.push((key, bytes.len()));
        };
        let [event, clock, hold] = [ticket.due[0], ticket.due[1], ticket.hold].map(sortable);
        add(&[&[RECORDS], key], &[&event, &clock, &hold, record]);
        for (domain, due) in ticket.due.into_iter().enumerate().filter(|&(_, due)| due != Timestamp::MAX) {
            self.next[domain] = self.next[domain].min(due);
            add(&[&[domain as u8], &sortable(due), key], &[]);
        }
        if bytes.len() + size_of_val(&entries[..]) > self.burst { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let (bytes, mut entries) = std::mem::take(&mut self.unwritten);
        entries.sort_unstable_by_key(|(key, _)| &bytes[key.clone()]);
        self.store
            .insert(&mut entries.into_iter().map(|(key, end)| (&bytes[key.clone()], &bytes[key.end..end])))
    }

    /// Removes a key, and returns its ticket and its record.
    pub(super) fn take(&mut self, key: &[u8]) -> Result<Option<(Ticket, Vec<u8>)>> {
        let (word, bits) = self.bits_of(key);
        if self.filter[word] & bits != bits {
            return Ok(None);
        }
        let Some(mut value) = self.store.take(&[&[RECORDS], key].concat())? else { return Ok(None) };
        let ticket = Ticket { due: [time_at(&value, 0)?, time_at(&value, 8)?], hold: time_at(&value, 16)? };
        for (domain, due) in (0..).zip(ticket.due).filter(|&(_, due)| due != Timestamp::MAX) {
            self.store.take(&[&[domain][..], &sortable(due), key].concat())?;
        }
        self.len -= 1;
        Ok(Some((ticket, value.split_off(TICKET))))
    }

    /// Up to `count` keys that are due by `time`. At the end of time all are.
    pub(super) fn due(&mut self, domain: usize, time: Timestamp, count: usize) -> Result<Vec<Vec<u8>>> {
        let (table, head) = if time == Timestamp::MAX { (RECORDS, 1) } else { (domain as u8, INDEX_HEAD) };
        let (mut keys, mut next) = (Vec::new(), Ok(Timestamp::MAX));
        self.store.scan(&[table], &mut |key, _| {
            if key.first() != Some(&table) {
                return false;
            } else if table != RECORDS
                && (keys.len() == count || !time_at(key, 1).is_ok_and(|due| due <= time))
            {
                next = time_at(key, 1);
                return false;
            }
            keys.push(key[head..].to_vec());
            table != RECORDS || keys.len() < count
        })?;
        // The caller may take only some of them.
        if keys.is_empty() {
            self.next[domain] = next?;
        }
        Ok(keys)
    }

    /// Visits the records from a key on, until `visit` returns false. Returns that key, if there is one.
    pub(super) fn records(
        &mut self,
        from: &[u8],
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let mut stopped = None;
        self.store.scan(&[&[RECORDS], from].concat(), &mut |key, value| {
            stopped = (!visit(value.get(TICKET..).unwrap_or_default())).then(|| key[1..].to_vec());
            stopped.is_none()
        })?;
        Ok(stopped)
    }
}
