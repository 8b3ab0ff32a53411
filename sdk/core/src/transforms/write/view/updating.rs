//! The sink that keeps a view up to date, and that stores and restores it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::{Deserialize, Serialize};

use super::{Update, View};
use crate::checkpoint::{Attempt, Encoded, Snapshot};
use crate::codec;
use crate::connector::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// How often one writer has inserted each encoded pair in each window, less how often it has retracted it.
///
/// The writers pass a barrier at different moments, so a checkpoint cannot take the view itself. It takes
/// these, whose sum is what the view would be.
#[derive(Default)]
struct Share(BTreeMap<(Interval, Encoded), i64>);

/// The item of one writer.
#[derive(Serialize, Deserialize)]
struct Stored {
    forgotten: Timestamp,
    rows: Vec<(Interval, Encoded, i64)>,
}

impl Share {
    fn add(&mut self, window: Interval, pair: Encoded, count: i64) {
        match self.0.entry((window, pair)) {
            Entry::Occupied(entry) if entry.get() + count == 0 => drop(entry.remove()),
            entry => *entry.or_default() += count,
        }
    }

    /// The sum of the items. The pairs are encoded afresh, since their types may have gained fields.
    fn sum<K: Key, V: Data>(items: Vec<Stored>) -> Result<Self> {
        let mut sum = Self::default();
        for (window, pair, count) in items.into_iter().flat_map(|item| item.rows) {
            sum.add(window, Encoded::new(&pair.decode::<(K, V)>()?)?, count);
        }
        Ok(sum)
    }
}

struct Updating<K, V> {
    view: View<K, V>,
    /// What waits for the rest of its firing.
    unsettled: Vec<Update<K, V>>,
    /// Absent unless the job has checkpoints.
    share: Option<Share>,
}

impl<K: Key, V: Data> Writer<(K, V)> for Updating<K, V> {
    fn write(&mut self, batch: Batch<(K, V)>) -> Result<()> {
        let mut input = Cursor::from(batch);
        loop {
            for (row, (key, value)) in input.run().zip(&mut input.values) {
                let (window, retraction) = (
                    input.columns.info(row).window,
                    input.columns.is_retraction(row),
                );
                if let Some(share) = &mut self.share {
                    share.add(
                        window,
                        Encoded::new(&(&key, &value))?,
                        if retraction { -1 } else { 1 },
                    );
                }
                self.unsettled.push(Update {
                    key,
                    encoding: codec::encode(&value)?,
                    value,
                    window,
                    retraction,
                });
            }
            match input.take_mark() {
                Some(ControlMessage::Settled) => self.finish()?,
                Some(_) => {}
                None => return Ok(()),
            }
        }
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let (Some(Share(share)), forgotten) = (&mut self.share, self.view.standing().forgotten)
        else {
            return Ok(());
        };
        share.retain(|(window, _), _| window.end > forgotten);
        share
            .keys()
            .take(1)
            .try_for_each(|(_, pair)| pair.decode::<(K, V)>().map(drop))?;
        let rows = share
            .iter()
            .map(|((window, pair), &count)| (*window, pair.clone(), count));
        snapshot.keep(&Stored {
            forgotten,
            rows: rows.collect(),
        })
    }

    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        if let Some(share) = &mut self.share {
            *share = Share::sum::<K, V>(Encoded::decode_all(items)?)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.view.update(|standing| {
            self.unsettled
                .drain(..)
                .try_for_each(|update| standing.apply(update))
        })
    }
}

pub(super) struct ViewSink<K, V>(pub(super) View<K, V>);

impl<K: Key, V: Data> Publish for ViewSink<K, V> {
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        let items = Encoded::decode_all::<Stored>(epoch.items)?;
        let forgotten = items
            .iter()
            .map(|item| item.forgotten)
            .max()
            .unwrap_or(Timestamp::MIN);
        let Share(restored) = Share::sum::<K, V>(items)?;
        self.0.update(|standing| {
            standing.keys.clear();
            standing.is_restored = true;
            standing.ended = false;
            standing.forgotten = standing.forgotten.max(forgotten);
            for ((window, pair), count) in restored {
                for _ in 0..count {
                    let (key, value) = pair.decode()?;
                    standing.apply(Update {
                        key,
                        encoding: codec::encode(&value)?,
                        value,
                        window,
                        retraction: false,
                    })?;
                }
            }
            Ok(())
        })
    }

    fn close(&self) {
        self.0.update(|standing| standing.ended = true);
    }
}

impl<K: Key, V: Data> Sink<(K, V)> for ViewSink<K, V> {
    fn info(&self) -> SinkInfo {
        SinkInfo {
            applies_retractions: true,
            needs_retractions: true,
            delivery: Delivery::Whole,
            reach: crate::connector::sink::Reach::Local,
            ..SinkInfo::default()
        }
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<(K, V)>>> {
        let share = attempt.is_durable.then(Share::default);
        Ok(Box::new(Updating {
            view: self.0.clone(),
            unsettled: Vec::new(),
            share,
        }))
    }
}
