//! Saves the keyed operator's state to a checkpoint, and restores it. The *keyed operator* runs a
//! function with state and timers for each key.
//!
//! An *entry* is the state of one key and window, and a *slot* is an entry's index in the in-memory
//! hash table. The entries are stored as keyed-state records, which a restore distributes by key
//! group. The schedule of timers and watermark holds is not stored, because it is derived from the
//! entries.

use serde::{Deserialize, Serialize};

use super::KeyedFn;
use super::operator::{ClockKind, ENTRIES_TABLE, KeyedOperator};
use crate::checkpoint::{Encoded, RecordWriter, RestoredState, Snapshot};
use crate::error::Result;
use crate::state::Store;
use crate::time::Timestamp;

/// The state that each parallel instance stores apart from its keys. As with Flink's union list
/// state, a restore gives every instance the `SavedProgress` of all instances.
#[derive(Serialize, Deserialize)]
struct SavedProgress {
    /// The watermark minus the allowed lateness.
    horizon: Timestamp,
    /// The processing time, if the source supplies it (`ClockKind::Recorded`) in place of the wall
    /// clock.
    clock: Option<Timestamp>,
    /// Whether elements of the first input may be processed. In a join with a lookup table, the
    /// table's rows arrive on the second input, and this is false until the initial rows have all
    /// arrived. For any other step it is always true.
    is_loaded: bool,
    /// The greatest event time so far in the input of all instances. When the input ends, event
    /// time first advances only to this time, and until then a timer that fires may still set
    /// another timer.
    #[serde(default)]
    greatest_time: Option<Timestamp>,
}

impl<L: KeyedFn> KeyedOperator<L> {
    /// Writes the operator's state to a checkpoint.
    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        // Elements that wait for the watermark may be in one buffer that all keys share.
        // Checkpoints store only entries, so each such element first moves into its entry.
        self.empty_reorder_buffer()?;
        // `checked` is set by the `direct` runner, which is for tests. The writer then decodes
        // every record again to verify it, and not only a sample.
        let records = RecordWriter::new(&mut snapshot.records, ENTRIES_TABLE, self.tuning.checked);
        // Checkpoints are incremental. `needs_since` is the id of the oldest checkpoint whose
        // records are still needed. The batch size sets the least amount of unchanged state that is
        // rewritten, so that old checkpoints can be dropped.
        snapshot.needs_since =
            self.entries
                .save(snapshot.barrier.id, self.tuning.batch_size, records)?;
        snapshot.watermark = Some(self.watermark);
        let clock = (self.clock_kind == ClockKind::Recorded).then_some(self.clock);
        // `keep` stores a list-state item, which a restore gets back in `saved.items`.
        snapshot.keep(&SavedProgress {
            horizon: self.horizon,
            clock,
            is_loaded: self.is_loaded,
            greatest_time: Some(self.greatest_time),
        })
    }

    /// Restores the operator's state from a checkpoint.
    pub(super) fn load(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        // `replay` passes each stored record of this instance's key groups to the closure.
        (saved.replay)(saved.groups, &mut |record| {
            self.entries.load_entry(record)?;
            self.entries.spill_during_restore()
        })?;
        for SavedProgress {
            horizon,
            clock,
            is_loaded,
            greatest_time,
        } in Encoded::decode_all(saved.items)?
        {
            self.greatest_time = self
                .greatest_time
                .max(greatest_time.unwrap_or(Timestamp::MIN));
            self.horizon = self.horizon.max(horizon);
            self.is_loaded |= is_loaded;
            self.clock = self.clock.max(clock.unwrap_or(Timestamp::MIN));
        }
        // Restore the input watermark. If the input had already ended, this makes the remaining
        // entries expire.
        self.advance(saved.watermark)?;
        // The last closure gets the slots of the restored entries, some at a time. It registers
        // their timers and watermark holds, and evicts entries to disk if memory is short.
        Store::finish_restore(
            self,
            |this| &mut this.entries,
            |this, slots| {
                for &slot in slots.iter() {
                    this.reschedule(slot);
                }
                this.spill_if_needed()
            },
        )
    }
}
