//! Saves a grouper's state to a checkpoint, and restores it.
//!
//! The windows and the slices are stored as keyed-state records, in one table each. Timers and
//! watermark holds are not stored, because they are derived from the windows. Each table has a
//! *floor*: the event time up to which its windows or slices have expired.
//!
//! The *grouper* is the operator that groups by key and window after the shuffle. *Slices* are
//! stretches of event time whose accumulators overlapping windows share. A restore distributes
//! *keyed-state records* by key group, but gives every instance all the *list-state items*, as with
//! Flink's union list state.

use serde::{Deserialize, Serialize};

use super::{Grouper, SLICES_TABLE, WINDOWS_TABLE};
use crate::checkpoint::{Encoded, RecordWriter, RestoredState, Snapshot};
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::combine::CombineFn;
use crate::model::pane::machine::CurrentTimes;
use crate::time::Timestamp;

/// The list-state item that each grouper instance stores.
#[derive(Serialize, Deserialize)]
struct SavedProgress {
    /// The processing time, if it comes from the input and not from the wall clock.
    clock: Option<Timestamp>,
    /// Whether this instance must emit the result of a global combine for an empty input, and has
    /// so far neither emitted that result nor received an element. The grouper's `seed` is the key
    /// of that result, and is `None` otherwise.
    awaits_seed: bool,
}

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    /// Writes the grouper's state to a checkpoint.
    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        // The grouper may hold on-time elements ungrouped in a buffer. Checkpoints store only the
        // state tables, so those elements move into the table of windows first.
        self.empty_buffer()?;
        let CurrentTimes { watermark, clock } = self.windows.now;
        let id = snapshot.barrier.id;
        // `checked` is set by the `direct` runner, which is for tests. The writer then decodes
        // every record again to verify it, and not only a sample.
        let records = RecordWriter::new(&mut snapshot.records, WINDOWS_TABLE, self.tuning.checked);
        // Checkpoints are incremental. `needs_since` is the id of the oldest checkpoint whose
        // records are still needed. The batch size sets the least amount of unchanged state that is
        // rewritten, so that old checkpoints can be dropped.
        snapshot.needs_since =
            self.windows
                .window_states
                .store
                .save(id, self.tuning.batch_size, records)?;
        snapshot.floors.push(self.windows.expired);
        if let Some(slices) = &mut self.slices {
            let records =
                RecordWriter::new(&mut snapshot.records, SLICES_TABLE, self.tuning.checked);
            let needs_since = slices
                .state
                .store
                .save(id, self.tuning.batch_size, records)?;
            snapshot.needs_since = snapshot.needs_since.min(needs_since);
            snapshot.floors.push(slices.floor(watermark));
        }
        snapshot.watermark = Some(watermark);
        // `keep` stores a list-state item, which a restore gets back in `saved.items`.
        snapshot.keep(&SavedProgress {
            clock: (!self.wall_clock).then_some(clock),
            awaits_seed: self.seed.is_some(),
        })
    }

    /// Restores the grouper's state from a checkpoint.
    pub(super) fn load(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        // `replay` passes each stored record of this instance's key groups to the closure.
        (saved.replay)(saved.groups, &mut |record| {
            let floor = saved.floors.get(record.table);
            match (u8::try_from(record.table), floor, &mut self.slices) {
                (Ok(WINDOWS_TABLE), Some(&floor), _) => {
                    self.windows.window_states.load(record, floor)
                }
                (Ok(SLICES_TABLE), Some(&floor), Some(slices)) => slices.state.load(record, floor),
                _ => Err(Error::failed("it has state for windows of another kind")),
            }
        })?;
        let progress = Encoded::decode_all::<SavedProgress>(saved.items)?;
        if !progress.iter().any(|instance| instance.awaits_seed) {
            self.seed = None;
        }
        let clock = progress
            .iter()
            .filter_map(|instance| instance.clock)
            .max()
            .unwrap_or(Timestamp::MIN);

        let expired = saved.floors.first().copied().unwrap_or(Timestamp::MIN);
        // `restored` derives the timers and watermark holds from the loaded state.
        self.windows.restored(
            CurrentTimes {
                watermark: saved.watermark,
                clock,
            },
            expired,
        )?;
        if let Some(slices) = &mut self.slices {
            slices.restored(saved.watermark)?;
        }
        // If the user has reduced the allowed lateness since the checkpoint, this closes the
        // windows that have expired as a result.
        self.begin_watermark_advance(saved.watermark);
        Ok(())
    }
}
