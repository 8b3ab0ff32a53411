//! The join of two tables, which retracts its rows as either changes.

use std::marker::PhantomData;

use super::{Either, Join, Row};
use crate::checkpoint::Encoded;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::machine::unmatched_retraction;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Outcome};
use crate::time::Timestamp;

/// A value's input, its encoding, by which a retraction finds it, and its number.
type Path = (usize, Encoded, u64);

struct OfTables<K, L, R> {
    keeps: [bool; 2],
    types: PhantomData<fn(K, L, R)>,
}

/// A value that has come or gone, whether it is the first or last of its input, and the next that it meets.
struct Change<L, R>(Either<L, R>, bool, Path);

#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data>(
    join: Join<K, L, R>,
    keeps: [bool; 2],
) -> PCollection<(K, Row<L, R>)> {
    let spec = KeyedSpec {
        takes_retractions: [true; 2],
        retracts: true,
        ..KeyedSpec::default()
    };
    join.keyed(
        format!("a join of tables that keeps {keeps:?}"),
        spec,
        OfTables {
            keeps,
            types: PhantomData,
        },
    )
}

impl<K: Key, L: Data, R: Data> KeyedFn for OfTables<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, Row<L, R>);
    /// How many values each input has.
    type State = [u64; 2];
    type Path = Path;
    type Row = Either<L, R>;
    type Rest = Change<L, R>;

    fn element(&self, cell: &mut Cell<'_, Self>, value: Either<L, R>) -> Outcome<Self> {
        let (own, encoding, is_retraction) = (
            value.index(),
            Encoded::new(&value)?,
            cell.call.invocation.is_retraction,
        );
        let mut counts = cell.state.unwrap_or_default();
        if is_retraction {
            let same = cell
                .rows
                .range((own, encoding.clone(), 0)..=(own, encoding, u64::MAX))
                .next();
            let path = same
                .map(|(path, _)| path.clone())
                .ok_or_else(unmatched_retraction)?;
            cell.rows.remove(&path);
            counts[own] -= 1;
        } else {
            cell.rows
                .insert((own, encoding, cell.call.next_number()), value.clone());
            counts[own] += 1;
        }
        *cell.state = (counts != [0, 0]).then_some(counts);
        if counts[1 - own] > 0 {
            return self.resume(
                cell,
                Change(
                    value,
                    counts[own] == u64::from(!is_retraction),
                    (1 - own, Encoded(Vec::new()), 0),
                ),
            );
        } else if self.keeps[own] {
            cell.call.emit_signed(
                (cell.call.key.clone(), value.alone()),
                Timestamp::END,
                is_retraction,
            );
        }
        Ok(None)
    }

    /// Every row has the end of time as its time, so that a retraction is a copy of what it cancels.
    fn resume(
        &self,
        cell: &mut Cell<'_, Self>,
        Change(value, is_only, next): Change<L, R>,
    ) -> Outcome<Self> {
        let (other, is_retraction, call) =
            (next.0, cell.call.invocation.is_retraction, &mut cell.call);
        for (path, partner) in cell
            .rows
            .range(next..)
            .take_while(|(path, _)| path.0 == other)
        {
            if call.is_full() {
                return Ok(Some(Change(value, is_only, path.clone())));
            }
            let (pair, alone) = (
                Some(value.with(partner)),
                (is_only && self.keeps[other]).then(|| partner.clone().alone()),
            );
            let (old, new) = if is_retraction {
                (pair, alone)
            } else {
                (alone, pair)
            };
            old.into_iter()
                .for_each(|row| call.emit_signed((call.key.clone(), row), Timestamp::END, true));
            new.into_iter()
                .for_each(|row| call.emit_signed((call.key.clone(), row), Timestamp::END, false));
        }
        Ok(None)
    }
}
