//! The sink that keeps a [`View`] up to date, saves it in checkpoints, and restores it. A view is
//! an in-memory table of the pairs that have been emitted and not retracted, which the application
//! can query while the job runs.
//!
//! A sink has one `Writer` for each *worker* (parallel instance), and implements `Publish` for the
//! work that is done once for the whole sink. A *pair* is a key and its value. A *retraction*
//! cancels an equal, earlier pair. An *attempt* is one run of the job, from a start or a restore
//! until it ends or fails.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::{Deserialize, Serialize};

use super::{Update, View};
use crate::checkpoint::{Attempt, Encoded, Snapshot};
use crate::codec;
use crate::connector::sink::{Delivery, Epoch, Publish, Reach, Sink, SinkInfo, Writer};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// One writer's net count for each window and encoded pair: its insertions minus its retractions.
///
/// Writers reach a checkpoint barrier at different moments, so the shared view is not a consistent
/// snapshot. Each writer saves its own counts instead. The sum of all writers' counts is the view
/// as of the checkpoint.
#[derive(Default)]
struct WriterCounts(BTreeMap<(Interval, Encoded), i64>);

/// The state that each writer stores in a checkpoint, like an item of Flink's operator list state.
#[derive(Serialize, Deserialize)]
struct SavedCounts {
    /// The time up to which [`View::forget_until`] has removed windows.
    forgotten: Timestamp,
    /// The window, encoded pair and net count of each entry in the writer's [`WriterCounts`].
    rows: Vec<(Interval, Encoded, i64)>,
}

impl WriterCounts {
    /// Adds `delta` to a pair's count, and removes the entry if the count becomes zero.
    fn add(&mut self, window: Interval, pair: Encoded, delta: i64) {
        match self.0.entry((window, pair)) {
            Entry::Occupied(entry) if entry.get() + delta == 0 => {
                entry.remove();
            }
            entry => *entry.or_default() += delta,
        }
    }

    /// Sums the saved counts of several writers. The pairs are decoded and encoded again, because
    /// their types may have gained fields since the checkpoint.
    fn sum<K: Key, V: Data>(saved: Vec<SavedCounts>) -> Result<Self> {
        let mut sum = Self::default();
        for (window, pair, count) in saved.into_iter().flat_map(|counts| counts.rows) {
            let pair = Encoded::new(&pair.decode::<(K, V)>()?)?;
            sum.add(window, pair, count);
        }
        Ok(sum)
    }
}

/// The writer that applies one worker's output to the view.
struct ViewWriter<K, V> {
    view: View<K, V>,
    /// The updates that are held back until all the output of their trigger firing has arrived, so
    /// that a retraction and its replacement are applied together.
    pending_updates: Vec<Update<K, V>>,
    /// The writer's counts, or `None` if the job has no checkpoints.
    counts: Option<WriterCounts>,
}

impl<K: Key, V: Data> ViewWriter<K, V> {
    /// Applies all pending updates to the view atomically.
    fn apply_pending_updates(&mut self) -> Result<()> {
        self.view.update(|state| {
            for update in self.pending_updates.drain(..) {
                state.apply(update)?;
            }
            Ok(())
        })
    }
}

impl<K: Key, V: Data> Writer<(K, V)> for ViewWriter<K, V> {
    fn write(&mut self, batch: Batch<(K, V)>) -> Result<()> {
        let mut input = Cursor::from(batch);
        loop {
            // `run` gives the indexes of the elements up to the next control message.
            for (row, (key, value)) in input.run().zip(&mut input.values) {
                let window = input.columns.info(row).window;
                let is_retraction = input.columns.is_retraction(row);
                if let Some(counts) = &mut self.counts {
                    let delta = if is_retraction { -1 } else { 1 };
                    counts.add(window, Encoded::new(&(&key, &value))?, delta);
                }
                let encoded_value = codec::encode(&value)?;
                self.pending_updates.push(Update {
                    key,
                    value,
                    encoded_value,
                    window,
                    is_retraction,
                });
            }
            match input.take_control_message() {
                // This message ends the output of a trigger firing.
                Some(ControlMessage::Settled) => self.apply_pending_updates()?,
                Some(_) => {}
                None => return Ok(()),
            }
        }
    }

    /// Saves the writer's counts in a checkpoint.
    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let Some(WriterCounts(counts)) = &mut self.counts else {
            return Ok(());
        };
        let forgotten = self.view.lock().forgotten_until;
        counts.retain(|(window, _), _| window.end > forgotten);
        // Decode one pair, so that a type that cannot be decoded fails now instead of at a restore.
        if let Some((_, pair)) = counts.keys().next() {
            pair.decode::<(K, V)>()?;
        }
        let rows = counts
            .iter()
            .map(|((window, pair), &count)| (*window, pair.clone(), count))
            .collect();
        snapshot.keep(&SavedCounts { forgotten, rows })
    }

    /// Takes over the saved counts of all writers. After a restore, only one writer receives them.
    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        if let Some(counts) = &mut self.counts {
            *counts = WriterCounts::sum::<K, V>(Encoded::decode_all(items)?)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.apply_pending_updates()
    }
}

/// The sink that writes to a view.
pub(super) struct ViewSink<K, V>(pub(super) View<K, V>);

impl<K: Key, V: Data> Publish for ViewSink<K, V> {
    /// Replaces the view's contents with those of the checkpoint that the attempt starts from.
    /// `epoch.items` has the saved counts of all writers.
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        let saved = Encoded::decode_all::<SavedCounts>(epoch.items)?;
        let forgotten = saved
            .iter()
            .map(|counts| counts.forgotten)
            .max()
            .unwrap_or(Timestamp::MIN);
        let WriterCounts(restored) = WriterCounts::sum::<K, V>(saved)?;
        self.0.update(|state| {
            state.keys.clear();
            state.is_restored = true;
            state.has_ended = false;
            state.forgotten_until = state.forgotten_until.max(forgotten);
            for ((window, pair), count) in restored {
                for _ in 0..count {
                    let (key, value) = pair.decode::<(K, V)>()?;
                    let encoded_value = codec::encode(&value)?;
                    state.apply(Update {
                        key,
                        value,
                        encoded_value,
                        window,
                        is_retraction: false,
                    })?;
                }
            }
            Ok(())
        })
    }

    fn close(&self) {
        self.0.update(|state| state.has_ended = true);
    }
}

impl<K: Key, V: Data> Sink<(K, V)> for ViewSink<K, V> {
    fn info(&self) -> SinkInfo {
        SinkInfo {
            applies_retractions: true,
            // Each pane of a window must retract the previous pane, or the view would keep them
            // all.
            needs_retractions: true,
            // Checkpoints store the whole output, as they do for a sink that writes a single file.
            delivery: Delivery::Whole,
            // The writers must run in the application's process, so the sink cannot run on a
            // cluster.
            reach: Reach::Local,
            ..SinkInfo::default()
        }
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<(K, V)>>> {
        // `is_durable` means that the job has checkpoints.
        let counts = attempt.is_durable.then(WriterCounts::default);
        Ok(Box::new(ViewWriter {
            view: self.0.clone(),
            pending_updates: Vec::new(),
            counts,
        }))
    }
}
