//! The keyed operator's part in checkpoints. Its entries are table 2. The schedule follows from them.

use serde::{Deserialize, Serialize};

use super::KeyedFn;
use super::operator::{Clock, Keyed};
use crate::checkpoint::{Encoded, RecordWriter, RestoredState, Snapshot};
use crate::error::Result;
use crate::state::Store;
use crate::time::Timestamp;

/// The item of one instance.
#[derive(Serialize, Deserialize)]
struct Reached {
    horizon: Timestamp,
    /// The clock, if that comes with the input.
    clock: Option<Timestamp>,
    is_loaded: bool,
    #[serde(default)]
    greatest_time: Option<Timestamp>,
}

impl<L: KeyedFn> Keyed<L> {
    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let records = RecordWriter::new(&mut snapshot.records, 2, self.tuning.checked);
        snapshot.needs_since =
            self.entries
                .save(snapshot.barrier.id, self.tuning.batch_size, records)?;
        snapshot.watermark = Some(self.watermark);
        let clock = (self.clock_kind == Clock::Recorded).then_some(self.clock);
        snapshot.keep(&Reached {
            horizon: self.horizon,
            clock,
            is_loaded: self.is_loaded,
            greatest_time: Some(self.greatest_time),
        })
    }

    pub(super) fn load(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        (saved.replay)(saved.groups, &mut |record| {
            self.entries
                .load_entry(record)
                .and_then(|()| self.entries.relieve_unseen())
        })?;
        for Reached {
            horizon,
            clock,
            is_loaded,
            greatest_time,
        } in Encoded::decode_all(saved.items)?
        {
            self.greatest_time = self
                .greatest_time
                .max(greatest_time.unwrap_or(Timestamp::MIN));
            (self.horizon, self.is_loaded) =
                (self.horizon.max(horizon), self.is_loaded || is_loaded);
            self.clock = self.clock.max(clock.unwrap_or(Timestamp::MIN));
        }
        self.advance(saved.watermark);
        Store::restored(
            self,
            |this| &mut this.entries,
            |this, slots| {
                slots.iter().for_each(|&slot| this.book(slot));
                this.spill_if_needed()
            },
        )?;
        self.begin_closing();
        Ok(())
    }
}
