//! Saves the keyed operator's state to a checkpoint, and restores it. The *keyed operator* runs a
//! function with state and timers for each key.
//!
//! An *entry* is the state of one key and window. The entries are stored as keyed-state records,
//! which a restore distributes by key group. The schedule of timers and watermark holds is not
//! stored, because it is derived from the entries.

use serde::{Deserialize, Serialize};

use super::KeyedFn;
use super::operator::{ClockKind, ENTRIES_TABLE, KeyedOperator};
use crate::checkpoint::{Encoded, RecordWriter, RestoredState, Snapshot};
use crate::error::Result;
use crate::state::Store;
use crate::time::Timestamp;

/// The state that each instance stores apart from its keys, as in Flink's operator list state. A
/// restore gives every instance the items of all instances.
#[derive(Serialize, Deserialize)]
struct SavedProgress {
    /// The watermark minus the allowed lateness.
    horizon: Timestamp,
    /// The processing time, if it comes from the input and not from the wall clock.
    clock: Option<Timestamp>,
    /// Whether the lookup table on the second input has been loaded, or the step waits for none.
    is_loaded: bool,
    /// The greatest event time so far in the input of all instances. When the input ends, timers
    /// that are set by other timers fire up to this time.
    #[serde(default)]
    greatest_time: Option<Timestamp>,
}

impl<L: KeyedFn> KeyedOperator<L> {
    /// Writes the operator's state to a checkpoint.
    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.empty_reorder_buffer()?;
        let records = RecordWriter::new(&mut snapshot.records, ENTRIES_TABLE, self.tuning.checked);
        // Checkpoints are incremental. `needs_since` is the id of the oldest checkpoint whose
        // records are still needed.
        snapshot.needs_since =
            self.entries
                .save(snapshot.barrier.id, self.tuning.batch_size, records)?;
        snapshot.watermark = Some(self.watermark);
        let clock = (self.clock_kind == ClockKind::Recorded).then_some(self.clock);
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
        // If the input had already ended, this makes the remaining entries expire.
        self.advance(saved.watermark)?;
        // Schedule the restored entries, and evict some to disk if memory is short.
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
