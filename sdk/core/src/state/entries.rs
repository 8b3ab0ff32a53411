//! The state of the keyed operator, with one *entry* for each key and window. That operator runs
//! the steps that keep state by key and are not groupings: user code with state and timers, joins,
//! event-sequence patterns (as in Flink's CEP) and count windows.
//!
//! An entry has a *head* (the small part of its state), a sorted map of *rows* (the part that may
//! be large), and a queue of elements that wait for the watermark, or for a join's lookup table to
//! load. A checkpoint stores the head and a *patch*: only the rows that have changed.
//!
//! A *slot* is an entry's position in the in-memory hash table. A *cold* entry has been evicted to
//! disk. A window that ends at or before the *floor* has expired. A `Lookup` is the result of
//! searching for a key ahead of its use, and `weight` estimates a size in bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cold::ColdKeyInfo;
use super::journal::KeyState;
use super::rows::{Patch, Rows};
use super::store::Store;
use super::table::{Lookup, Slot};
use crate::checkpoint::{Record, RecordWriter};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::window::Interval;
use crate::spill::weight;
use crate::time::Timestamp;

/// A position in an entry's queue: the event time in microseconds, a rank that orders elements with
/// equal times by the input that they came from, and a sequence number of arrival. Checkpoints
/// store this tuple.
pub(crate) type QueuePosition = (i64, u8, u64);

/// The state of one key and window. `H` is the type of the head, `P` of a row's key, `R` of a row's
/// value, and `W` of a waiting element.
pub(crate) struct Entry<H, P, R, W> {
    /// The small part of the state, which is written whole whenever anything in the entry has
    /// changed.
    pub(crate) head: H,
    /// The large part of the state, which is written row by row.
    pub(crate) rows: Rows<P, R>,
    /// The elements that wait to be processed in event-time order.
    pub(crate) queue: Rows<QueuePosition, W>,
}

/// The content of an entry's checkpoint record: the head, the patch of the rows, and the patch of
/// the queue. The record of a removed entry holds `None` instead.
type Stored<H, P, R, W> = (H, Patch<P, R>, Patch<QueuePosition, W>);

impl<K: Key, H, P: Data + Ord, R: Data, W: Data> KeyState<(K, Interval)> for Entry<H, P, R, W>
where
    H: Default + Serialize + DeserializeOwned,
{
    fn empty() -> Self {
        Self {
            head: H::default(),
            rows: Rows::default(),
            queue: Rows::default(),
        }
    }

    fn read(
        &mut self,
        record: &mut Record<'_>,
        _: Timestamp,
        floor: Timestamp,
    ) -> Result<Option<usize>> {
        let stored = record.next_window::<Option<Stored<H, P, R, W>>>(floor)?;
        let Some((_, Some((head, rows, queue)))) = stored else {
            return Ok(None);
        };
        self.head = head;
        let row_count = self.rows.apply(rows);
        let queue_count = self.queue.apply(queue);
        Ok(Some(row_count + queue_count))
    }

    fn part_count(&self) -> usize {
        self.rows.len() + self.queue.len()
    }

    fn weight(&self) -> usize {
        size_of::<Self>() + weight(&self.head) + self.rows.weight() + self.queue.weight()
    }

    fn mark_all_changed(&mut self) {
        self.rows.mark_all_changed();
        self.queue.mark_all_changed();
    }

    fn write(
        &mut self,
        (key, window): &(K, Interval),
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool> {
        // `None` asks for the whole state, and not only for the changes.
        if from.is_none() {
            KeyState::<(K, Interval)>::mark_all_changed(self);
        }
        // The result is whether a restore needs no earlier record of this entry.
        let is_whole = self.rows.is_all_changed() && self.queue.is_all_changed();
        let stored = Some((&self.head, &self.rows, &self.queue));
        records.write::<K, _, Option<Stored<H, P, R, W>>>(
            key,
            None,
            [(*window, &stored)].into_iter(),
        )?;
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

/// A store of entries by key and window. To change the stored part of an entry, get the entry
/// through [`Self::change`].
pub(crate) type Entries<K, E> = Store<(K, Interval), E>;

impl<K: Key, H: Default + Serialize + DeserializeOwned, P: Data + Ord, R: Data, W: Data>
    Entries<K, Entry<H, P, R, W>>
{
    /// Looks up many entries, and prefetches them with their rows. `read_head` must read the fields
    /// of a head that should be loaded into the CPU cache, and return any number computed from
    /// those fields, so that the compiler cannot remove the reads.
    pub(crate) fn look_up_all<'k>(
        &self,
        keys: impl Iterator<Item = &'k (K, Interval)> + Clone,
        read_head: impl Fn(&H) -> i64,
        found: &mut Vec<Lookup>,
    ) {
        self.table.look_up_all(keys, found);
        self.table.prefetch_found(found, |entry| {
            read_head(&entry.head) ^ entry.rows.len() as i64
        });
        self.table
            .prefetch_found(found, |entry| entry.rows.prefetch());
    }

    /// Prefetches the entries in some slots, as [`Self::look_up_all`] does.
    pub(crate) fn prefetch_slots(&self, slots: &[Slot], read_head: impl Fn(&H) -> i64) {
        self.table.prefetch_slots(slots, |entry| {
            read_head(&entry.head) ^ entry.rows.prefetch()
        });
    }

    /// Returns the slot of an entry, and adds the entry if it is new, or reads it back from disk if
    /// it is cold. If the entry was cold, also returns what was recorded when the entry was
    /// evicted: its watermark hold, and the event time and processing time at which it must next be
    /// processed.
    #[inline]
    pub(crate) fn slot(&mut self, key: (K, Interval)) -> Result<(Slot, Option<ColdKeyInfo>)> {
        let lookup = self.table.look_up(&key);
        match self.table.find(lookup, &key) {
            Some(slot) => Ok((slot, None)),
            None => self.admit(lookup, key),
        }
    }

    /// Returns every slot that may be in use.
    pub(crate) fn slots(&self) -> impl DoubleEndedIterator<Item = Slot> + use<K, H, P, R, W> {
        self.table.slots()
    }

    /// Returns the key, the window and the entry in a slot.
    #[allow(clippy::type_complexity)]
    pub(crate) fn get(&self, slot: Slot) -> Option<&((K, Interval), Entry<H, P, R, W>)> {
        self.table.get(slot)
    }

    /// Returns an entry mutably, without marking it as changed for the next checkpoint.
    #[allow(clippy::type_complexity)]
    pub(crate) fn get_mut(
        &mut self,
        slot: Slot,
    ) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        self.table.get_mut(slot)
    }

    /// Returns an entry mutably, and records that the next checkpoint must write the entry.
    #[allow(clippy::type_complexity)]
    pub(crate) fn change(
        &mut self,
        slot: Slot,
    ) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        // The time argument is the end of a key's earliest changed window. An entry has only one
        // window, so `write` ignores the time's value.
        self.note_change(slot, Timestamp::MAX);
        self.table.get_mut(slot)
    }

    /// Removes an entry, and records the removal for the next checkpoint.
    pub(crate) fn remove(&mut self, slot: Slot) {
        // `write_removal` ignores the time.
        self.note_removal(slot, Timestamp::MIN);
        self.table.remove(slot);
    }

    /// Applies a record during a restore. Call `Store::finish_restore` after the last record.
    pub(crate) fn load_entry(&mut self, mut record: Record<'_>) -> Result<()> {
        let (key, _) = record.checked_key::<K>()?;
        let window = record.peek_window()?;
        // The last two arguments are `from`, which an entry ignores, and a floor at which no window
        // has expired.
        self.load((key, window), record, Timestamp::MIN, Timestamp::MIN)
    }
}
