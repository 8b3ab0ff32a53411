//! State by key and window that is made of a small head and of rows, and is stored row by row.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::journal::{Journal, LONGEST_LOG, Logged};
use super::rows::{Patch, Rows};
use super::table::{Slot, Table};
use crate::checkpoint::{Record, RecordWriter};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::time::Timestamp;
use crate::window::Interval;

/// A place in a queue: the event time in microseconds, a rank among equal times, and the order of arrival.
pub(crate) type Turn = (i64, u8, u64);

pub(crate) struct Entry<H, P, R, W> {
    /// It is written whole whenever anything in the entry has changed.
    pub(crate) head: H,
    pub(crate) rows: Rows<P, R>,
    /// Elements that wait for their turn.
    pub(crate) queue: Rows<Turn, W>,
}

/// What a record holds for an entry that exists.
type Stored<H, P, R, W> = (H, Patch<P, R>, Patch<Turn, W>);

impl<K: Key, H, P: Data + Ord, R: Data, W: Data> Logged<(K, Interval)> for Entry<H, P, R, W>
where
    H: Serialize + DeserializeOwned,
{
    fn write(
        &mut self,
        (key, window): &(K, Interval),
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool> {
        if from.is_none() {
            self.rows.change_all();
            self.queue.change_all();
        }
        let (is_whole, stored) = (
            self.rows.is_all_changed() && self.queue.is_all_changed(),
            Some((&self.head, &self.rows, &self.queue)),
        );
        records.write::<K, _, Option<Stored<H, P, R, W>>>(key, None, [(*window, &stored)].into_iter())?;
        self.rows.forget_changes();
        self.queue.forget_changes();
        Ok(is_whole)
    }

    fn write_removal(
        (key, window): &(K, Interval),
        _: Timestamp,
        records: &mut RecordWriter<'_>,
    ) -> Result<()> {
        records.write::<K, Option<()>, Option<()>>(key, None, [(*window, &None)].into_iter())
    }
}

/// Whoever changes an entry must get it through [`Self::change`].
pub(crate) struct Entries<K, E> {
    table: Table<(K, Interval), E>,
    /// Absent unless the entries are stored.
    journal: Option<Box<Journal<(K, Interval)>>>,
    /// How many heads and rows a restore has read.
    loaded: usize,
}

impl<K: Hash + Eq + Clone, H: Default, P: Ord + Clone, R, W> Entries<K, Entry<H, P, R, W>> {
    pub(crate) fn new(is_durable: bool) -> Self {
        Self { table: Table::default(), journal: is_durable.then(|| Box::new(Journal::new())), loaded: 0 }
    }

    /// The slot of an entry, which is added if it is new.
    #[inline]
    pub(crate) fn slot(&mut self, key: (K, Interval)) -> Slot {
        let lookup = self.table.look_up(&key);
        self.table.find(lookup, &key).unwrap_or_else(|| {
            self.table.insert(
                lookup,
                key,
                Entry { head: H::default(), rows: Rows::default(), queue: Rows::default() },
            )
        })
    }

    /// Every slot that may be in use.
    pub(crate) fn slots(&self) -> impl DoubleEndedIterator<Item = Slot> + use<K, H, P, R, W> {
        self.table.slots()
    }

    #[allow(clippy::type_complexity)]
    pub(crate) fn get(&self, slot: Slot) -> Option<&((K, Interval), Entry<H, P, R, W>)> {
        self.table.get(slot)
    }

    /// For a change to what is not stored.
    #[allow(clippy::type_complexity)]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        self.table.get_mut(slot)
    }

    #[allow(clippy::type_complexity)]
    pub(crate) fn change(&mut self, slot: Slot) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        self.journal.iter_mut().for_each(|journal| journal.change(slot, Timestamp::MAX));
        self.table.get_mut(slot)
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if let Some((journal, (key, _))) = self.journal.as_mut().zip(self.table.get(slot)) {
            journal.remove(key.clone(), Timestamp::MIN, self.table.len());
        }
        self.table.remove(slot);
    }

    /// Gives back the memory of a large table that is nearly empty. If it says that it did, every slot has changed.
    pub(crate) fn shrink(&mut self) -> bool {
        let has_shrunk = self.table.shrink();
        self.journal.iter_mut().filter(|_| has_shrunk).for_each(|journal| journal.start_over());
        has_shrunk
    }
}

impl<K: Key, H: Default + Serialize + DeserializeOwned, P: Data + Ord, R: Data, W: Data>
    Entries<K, Entry<H, P, R, W>>
{
    /// Writes the records for checkpoint `id`, and returns the oldest checkpoint whose records are needed.
    pub(crate) fn save(&mut self, id: u64, batch_size: usize, mut records: RecordWriter<'_>) -> Result<u64> {
        self.journal
            .as_mut()
            .map_or(Ok(id), |journal| journal.save(&mut self.table, id, batch_size, &mut records))
    }

    /// Applies a record. [`Self::restored`] must follow the last.
    pub(crate) fn load(&mut self, mut record: Record<'_>) -> Result<()> {
        // The log must not keep fields that have been dropped, or the next restore would be refused for them.
        self.journal.iter_mut().filter(|_| record.is_lenient).for_each(|journal| journal.start_over());
        let (key, _) = record.own_key::<K>()?;
        let Some((window, stored)) = record.next_window::<Option<Stored<H, P, R, W>>>(Timestamp::MIN)? else {
            return Ok(());
        };
        let slot = self.slot((key, window));
        self.loaded += 1;
        match stored.zip(self.table.get_mut(slot)) {
            Some(((head, rows, queue), (_, entry))) => {
                self.loaded += rows.1.len() + queue.1.len();
                entry.head = head;
                entry.rows.apply(rows);
                entry.queue.apply(queue);
            }
            None => self.table.remove(slot),
        }
        Ok(())
    }

    pub(crate) fn restored(&mut self) {
        let entries = self.table.slots().filter_map(|slot| self.table.get(slot));
        let live: usize = entries.map(|(_, entry)| 1 + entry.rows.len() + entry.queue.len()).sum();
        self.journal
            .iter_mut()
            .filter(|_| self.loaded > live * LONGEST_LOG)
            .for_each(|journal| journal.start_over());
    }
}
