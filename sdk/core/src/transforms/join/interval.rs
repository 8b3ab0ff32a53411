//! The join of two streams by the time between their values.

use std::marker::PhantomData;

use super::{Either, Join, Row};
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Order, Outcome, TimeDomain};
use crate::time::Timestamp;

/// A value's input, event time in microseconds, and number.
type Path = (usize, i64, u64);

struct ByInterval<K, L, R> {
    /// For each input: how long after a value the first and the last of its matches can be.
    reach: [[i64; 2]; 2],
    keeps: [bool; 2],
    types: PhantomData<fn(K, L, R)>,
}

enum Rest {
    /// A new value, and the first of the other input's that it has yet to meet.
    Matching(Path, Path),
    Evicting,
}

#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data>(
    join: Join<K, L, R>,
    [least, most]: [i64; 2],
    keeps: [bool; 2],
) -> PCollection<(K, Row<L, R>)> {
    let keyed_fn = ByInterval {
        reach: [[least, most], [-most, -least]],
        keeps,
        types: PhantomData,
    };
    let spec = KeyedSpec {
        order: Order::Timely,
        ..KeyedSpec::default()
    };
    let rows = join.keyed(
        format!("a join from {least} to {most} microseconds"),
        spec,
        keyed_fn,
    );
    if least > most {
        rows.pipeline.builder().refuse(
            rows.port.step,
            "invalid",
            "its interval ends before it starts",
            "give the lesser duration first",
        );
    }
    rows
}

impl<K: Key, L: Data, R: Data> ByInterval<K, L, R> {
    /// The value that is first to be beyond any further match, with the time of its last possible one.
    fn oldest(&self, cell: &Cell<'_, Self>) -> Option<(Timestamp, Path)> {
        let firsts = [0, 1].map(|side| {
            cell.rows
                .range((side, i64::MIN, 0)..(side + 1, i64::MIN, 0))
                .next()
        });
        let firsts = firsts.into_iter().flatten().map(|(&path, _)| {
            (
                Timestamp::from_micros(path.1).plus(self.reach[path.0][1]),
                path,
            )
        });
        firsts.min()
    }

    fn set_timer(&self, cell: &mut Cell<'_, Self>) -> Outcome<Self> {
        self.oldest(cell)
            .map_or(Ok(()), |(last, _)| {
                cell.call
                    .set_timer("evict", TimeDomain::Event, last.plus(1))
            })
            .map(|()| None)
    }

    fn evict(&self, cell: &mut Cell<'_, Self>) -> Outcome<Self> {
        let watermark = cell.call.watermark;
        while let Some((last, path)) = self
            .oldest(cell)
            .filter(|&(last, _)| last.plus(1) <= watermark)
        {
            if cell.call.is_full() {
                return Ok(Some(Rest::Evicting));
            } else if let Some((value, false)) =
                cell.rows.remove(&path).filter(|_| self.keeps[path.0])
            {
                let time = last.max(Timestamp::from_micros(path.1)).min(Timestamp::END);
                cell.call
                    .emit_signed((cell.call.key.clone(), value.alone()), time, false);
            }
        }
        self.set_timer(cell)
    }

    fn meet(&self, cell: &mut Cell<'_, Self>, own: Path, first: Path) -> Outcome<Self> {
        let (last, mut met, mut rest) = (
            (
                first.0,
                own.1.saturating_add(self.reach[own.0][1]),
                u64::MAX,
            ),
            Vec::new(),
            None,
        );
        let Some((value, _)) = cell.rows.get(&own) else {
            return Ok(None);
        };
        for (&path, (other, has_met)) in cell.rows.range(first..=last) {
            if cell.call.is_full() {
                rest = Some(Rest::Matching(own, path));
                break;
            }
            cell.call.emit_signed(
                (cell.call.key.clone(), value.with(other)),
                Timestamp::from_micros(own.1.max(path.1)),
                false,
            );
            met.extend(
                [(met.is_empty()).then_some(own), (!has_met).then_some(path)]
                    .into_iter()
                    .flatten(),
            );
        }
        met.iter()
            .filter_map(|path| cell.rows.get_mut(path).map(|(_, has_met)| *has_met = true))
            .for_each(drop);
        if rest.is_some() {
            Ok(rest)
        } else {
            self.set_timer(cell)
        }
    }
}

impl<K: Key, L: Data, R: Data> KeyedFn for ByInterval<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, Row<L, R>);
    type State = ();
    type Path = Path;
    /// A value, and whether it has met any.
    type Row = (Either<L, R>, bool);
    type Rest = Rest;

    fn element(&self, cell: &mut Cell<'_, Self>, value: Either<L, R>) -> Outcome<Self> {
        let own = (
            value.index(),
            cell.call.invocation.time.as_micros(),
            cell.call.next_number(),
        );
        cell.rows.insert(own, (value, false));
        self.meet(
            cell,
            own,
            (1 - own.0, own.1.saturating_add(self.reach[own.0][0]), 0),
        )
    }

    fn timer(&self, cell: &mut Cell<'_, Self>, _: &str) -> Outcome<Self> {
        self.evict(cell)
    }

    fn resume(&self, cell: &mut Cell<'_, Self>, rest: Rest) -> Outcome<Self> {
        match rest {
            Rest::Matching(own, next) => self.meet(cell, own, next),
            Rest::Evicting => self.evict(cell),
        }
    }
}
