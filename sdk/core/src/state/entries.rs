//! State by key and window that is made of a small head and of rows, and is stored row by row.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cold::Ticket;
use super::journal::Logged;
use super::rows::{Patch, Rows};
use super::store::Store;
use super::table::Slot;
use crate::checkpoint::{Record, RecordWriter};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::window::Interval;
use crate::spill::weight;
use crate::time::Timestamp;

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
        Ok(stored
            .and_then(|(_, stored)| stored)
            .map(|(head, rows, queue)| {
                let parts = rows.1.len() + queue.1.len();
                self.head = head;
                self.rows.apply(rows);
                self.queue.apply(queue);
                parts
            }))
    }

    fn parts(&self) -> usize {
        self.rows.len() + self.queue.len()
    }

    fn weight(&self) -> usize {
        size_of::<Self>() + weight(&self.head) + self.rows.weight() + self.queue.weight()
    }

    fn change_all(&mut self) {
        self.rows.change_all();
        self.queue.change_all();
    }

    fn write(
        &mut self,
        (key, window): &(K, Interval),
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool> {
        if from.is_none() {
            Logged::<(K, Interval)>::change_all(self);
        }
        let (is_whole, stored) = (
            self.rows.is_all_changed() && self.queue.is_all_changed(),
            Some((&self.head, &self.rows, &self.queue)),
        );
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

/// Whoever changes an entry must get it through [`Self::change`].
pub(crate) type Entries<K, E> = Store<(K, Interval), E>;

impl<K: Key, H: Default + Serialize + DeserializeOwned, P: Data + Ord, R: Data, W: Data>
    Entries<K, Entry<H, P, R, W>>
{
    /// The slot of an entry, which is added if it is new, with its ticket if it was cold.
    #[inline]
    pub(crate) fn slot(&mut self, key: (K, Interval)) -> Result<(Slot, Option<Ticket>)> {
        let lookup = self.table.look_up(&key);
        self.table
            .find(lookup, &key)
            .map_or_else(|| self.admit(lookup, key), |slot| Ok((slot, None)))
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
    pub(crate) fn get_mut(
        &mut self,
        slot: Slot,
    ) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        self.table.get_mut(slot)
    }

    #[allow(clippy::type_complexity)]
    pub(crate) fn change(
        &mut self,
        slot: Slot,
    ) -> Option<(&(K, Interval), &mut Entry<H, P, R, W>)> {
        self.note_change(slot, Timestamp::MAX);
        self.table.get_mut(slot)
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        self.note_removal(slot, Timestamp::MIN);
        self.table.remove(slot);
    }

    /// Applies a record. [`Self::restored`] must follow the last.
    pub(crate) fn load_entry(&mut self, mut record: Record<'_>) -> Result<()> {
        let (key, _) = record.own_key::<K>()?;
        let window = record.peek_window()?;
        self.load((key, window), record, [Timestamp::MIN; 2])
    }
}
