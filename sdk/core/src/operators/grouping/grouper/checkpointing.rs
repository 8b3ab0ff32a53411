//! A grouper's part in checkpoints. Its table 0 holds the windows, and its table 1 the slices.
//!
//! Timers, alarms and holds are not stored, since they follow from the windows.

use serde::{Deserialize, Serialize};

use super::Grouper;
use crate::checkpoint::{Encoded, RecordWriter, RestoredState, Snapshot};
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::combine::CombineFn;
use crate::model::pane::machine::Clocks;
use crate::time::Timestamp;

/// The item of one instance.
#[derive(Serialize, Deserialize)]
struct Progress {
    /// The clock, if that comes with the input.
    clock: Option<Timestamp>,
    /// Whether the global window is still owed the pane that it gets even without elements.
    awaits_seed: bool,
}

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.empty_buffer()?;
        let (Clocks { watermark, clock }, id) = (self.windows.now, snapshot.barrier.id);
        let records = RecordWriter::new(&mut snapshot.records, 0, self.tuning.checked);
        snapshot.needs_since =
            self.windows
                .cells
                .store
                .save(id, self.tuning.batch_size, records)?;
        snapshot.floors.push(self.windows.expired);
        if let Some(slices) = &mut self.slices {
            let records = RecordWriter::new(&mut snapshot.records, 1, self.tuning.checked);
            snapshot.needs_since = snapshot.needs_since.min(slices.state.store.save(
                id,
                self.tuning.batch_size,
                records,
            )?);
            snapshot.floors.push(slices.floor(watermark));
        }
        snapshot.watermark = Some(watermark);
        snapshot.keep(&Progress {
            clock: (!self.wall_clock).then_some(clock),
            awaits_seed: self.seed.is_some(),
        })
    }

    pub(super) fn load(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        (saved.replay)(saved.groups, &mut |record| match (
            record.table,
            saved.floors.get(record.table),
            &mut self.slices,
        ) {
            (0, Some(&floor), _) => self.windows.cells.load(record, floor),
            (1, Some(&floor), Some(slices)) => slices.state.load(record, floor),
            _ => Err(Error::failed("it has state for windows of another kind")),
        })?;
        let progress = Encoded::decode_all::<Progress>(saved.items)?;
        self.seed
            .take_if(|_| !progress.iter().any(|instance| instance.awaits_seed));
        let clock = progress
            .iter()
            .filter_map(|instance| instance.clock)
            .max()
            .unwrap_or(Timestamp::MIN);

        let expired = saved.floors.first().copied().unwrap_or(Timestamp::MIN);
        self.windows.restored(
            Clocks {
                watermark: saved.watermark,
                clock,
            },
            expired,
        )?;
        self.slices
            .iter_mut()
            .try_for_each(|slices| slices.restored(saved.watermark))?;
        self.begin_watermark_step(saved.watermark);
        Ok(())
    }
}
