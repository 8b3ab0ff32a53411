//! The interval join, which matches two values if their event times are within a given distance.
//!
//! The values of both inputs are stored in event-time order. A new value is matched against the
//! other input's stored values. A timer evicts each value when the watermark passes the time of its
//! last possible match, and an outer join then emits the value if it never matched.
//!
//! An *input number* is 0 for the left input and 1 for the right input. A value's *partners* are
//! the values of the other input that it matches.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key: `key_context.state` is a small state value,
//! `key_context.rows` is a sorted map for state that may be large, and `key_context.call` gives
//! access to times, timers and the output. `call.invocation` describes the element or timer that
//! caused the call. A call returns `Ok(None)` when it has no work left. Once the batch (bundle) of
//! output elements has reached its size limit, the call returns `Ok(Some(..))` instead, and is
//! continued by `resume`. The last argument of `emit_with_sign` says whether the output is a
//! retraction.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::{Either, Join, JoinedRow};
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, Order, TimeDomain};
use crate::time::Timestamp;

/// The name of the event-time timer that evicts values.
const EVICTION_TIMER: &str = "evict";

/// The key under which a value is stored in `key_context.rows`, as opposed to the join's key: its
/// input number, its event time in microseconds, and its sequence number.
type RowKey = (usize, i64, u64);

/// The inclusive range of a partner's event time minus the value's own event time, in microseconds.
#[derive(Clone, Copy)]
pub(super) struct TimeBounds {
    pub(super) lower: i64,
    pub(super) upper: i64,
}

/// The keyed function that runs the interval join.
struct IntervalJoin<K, L, R> {
    /// The bounds within which a value finds its matches, indexed by the value's input number.
    bounds: [TimeBounds; 2],
    /// Whether unmatched values are emitted, indexed by input number.
    keeps_unmatched: [bool; 2],
    types: PhantomData<fn(K, L, R)>,
}

/// The work that is left when a call stops because its output batch has reached its size limit.
enum RemainingWork {
    /// Matching a new value with the other input's values, starting at `next_partner`.
    Matching { value: RowKey, next_partner: RowKey },
    /// Evicting values that can no longer match.
    Evicting,
}

/// Adds the keyed step for an interval join. `bounds` limits the right value's event time relative
/// to the left value's event time.
#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data>(
    join: Join<K, L, R>,
    bounds: TimeBounds,
    keeps_unmatched: [bool; 2],
) -> PCollection<(K, JoinedRow<L, R>)> {
    let TimeBounds { lower, upper } = bounds;
    let reversed = TimeBounds {
        lower: -upper,
        upper: -lower,
    };
    let keyed_fn = IntervalJoin {
        bounds: [bounds, reversed],
        keeps_unmatched,
        types: PhantomData,
    };
    let spec = KeyedSpec {
        // Values are processed as they arrive. A value is too late if it is more than the allowed
        // lateness behind the watermark.
        order: Order::ArrivalWithinLateness,
        ..KeyedSpec::default()
    };
    let description = format!("a join from {lower} to {upper} microseconds");
    let rows = join.add_keyed_step(description, spec, keyed_fn);
    if lower > upper {
        rows.pipeline.builder().add_validation_error(
            rows.port.step,
            "invalid",
            "the join's interval ends before it starts",
            "give the shorter duration first",
        );
    }
    rows
}

impl<K: Key, L: Data, R: Data> IntervalJoin<K, L, R> {
    /// Finds the value that is next to be evicted. Returns the event time of its last possible
    /// match, and its row key.
    fn next_eviction(&self, key_context: &KeyedContext<'_, Self>) -> Option<(Timestamp, RowKey)> {
        let oldest_of_input = |input: usize| {
            let (&row_key, _) = key_context.rows.range((input, i64::MIN, 0)..).next()?;
            let (row_input, micros, _) = row_key;
            if row_input != input {
                return None;
            }
            let last_match_time = Timestamp::from_micros(micros).plus(self.bounds[input].upper);
            Some((last_match_time, row_key))
        };
        (0..2).filter_map(oldest_of_input).min()
    }

    /// Sets the timer for the next eviction, if any values are stored.
    fn set_eviction_timer(&self, key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        if let Some((last_match_time, _)) = self.next_eviction(key_context) {
            key_context.call.set_timer(
                EVICTION_TIMER,
                TimeDomain::Event,
                last_match_time.plus(1),
            )?;
        }
        Ok(None)
    }

    /// Removes the values that can no longer match. An outer join emits the unmatched values.
    fn evict(&self, key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        while let Some((last_match_time, row_key)) = self.next_eviction(key_context)
            && last_match_time.plus(1) <= key_context.call.watermark
        {
            if key_context.call.is_full() {
                return Ok(Some(RemainingWork::Evicting));
            }
            let (input, micros, _) = row_key;
            let removed = key_context.rows.remove(&row_key);
            if let Some((value, has_matched)) = removed
                && !has_matched
                && self.keeps_unmatched[input]
            {
                // An unmatched row has the time of the value's last possible match, or the value's
                // own event time if that is later. `END` is the last instant of the global window.
                let time = last_match_time
                    .max(Timestamp::from_micros(micros))
                    .min(Timestamp::END);
                let row = (key_context.call.key.clone(), value.into_unmatched_row());
                key_context.call.emit_with_sign(row, time, false);
            }
        }
        self.set_eviction_timer(key_context)
    }

    /// Emits the pairs of the value at `row_key` with its matches in the other input, starting at
    /// `first_partner`.
    fn emit_matches(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        row_key: RowKey,
        first_partner: RowKey,
    ) -> CallResult<Self> {
        let Some((value, value_has_matched)) = key_context.rows.get(&row_key) else {
            return Ok(None);
        };
        let (input, micros, _) = row_key;
        let last_partner = (
            1 - input,
            micros.saturating_add(self.bounds[input].upper),
            u64::MAX,
        );

        // The rows cannot change during the scan, so they are flagged as matched afterwards.
        let mut rows_to_flag = SmallVec::<[RowKey; 4]>::new();
        let mut remaining = None;
        let partners = key_context
            .rows
            .range(first_partner..)
            .take_while(|&(&key, _)| key <= last_partner);
        for (&partner_key, (partner, partner_has_matched)) in partners {
            if key_context.call.is_full() {
                remaining = Some(RemainingWork::Matching {
                    value: row_key,
                    next_partner: partner_key,
                });
                break;
            }
            let (_, partner_micros, _) = partner_key;
            let time = Timestamp::from_micros(micros.max(partner_micros));
            // `owned_key` returns a copy of the join's key.
            let row = (key_context.call.owned_key(), value.joined_with(partner));
            key_context.call.emit_with_sign(row, time, false);
            if rows_to_flag.is_empty() && !value_has_matched {
                rows_to_flag.push(row_key);
            }
            if !partner_has_matched {
                rows_to_flag.push(partner_key);
            }
        }
        for matched_key in &rows_to_flag {
            if let Some((_, has_matched)) = key_context.rows.get_mut(matched_key) {
                *has_matched = true;
            }
        }
        if remaining.is_some() {
            return Ok(remaining);
        }
        // The timer already accounts for the key's other values, so it changes only if this value
        // must be evicted sooner.
        let eviction_time = Timestamp::from_micros(micros)
            .plus(self.bounds[input].upper)
            .plus(1);
        let call = &mut key_context.call;
        if call
            .timer(EVICTION_TIMER)
            .is_none_or(|time| eviction_time < time)
        {
            call.set_timer(EVICTION_TIMER, TimeDomain::Event, eviction_time)?;
        }
        Ok(None)
    }
}

impl<K: Key, L: Data, R: Data> KeyedFn for IntervalJoin<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, JoinedRow<L, R>);
    type State = ();
    type RowKey = RowKey;
    /// A value, and whether it has matched any value of the other input.
    type Row = (Either<L, R>, bool);
    type Continuation = RemainingWork;

    fn element(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        value: Either<L, R>,
    ) -> CallResult<Self> {
        let input = value.input_number();
        let micros = key_context.call.invocation.time.as_micros();
        let row_key = (input, micros, key_context.call.next_number());
        key_context.rows.insert(row_key, (value, false));
        let first_partner = (
            1 - input,
            micros.saturating_add(self.bounds[input].lower),
            0,
        );
        self.emit_matches(key_context, row_key, first_partner)
    }

    fn timer(&self, key_context: &mut KeyedContext<'_, Self>, _: &str) -> CallResult<Self> {
        self.evict(key_context)
    }

    fn resume(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        remaining: RemainingWork,
    ) -> CallResult<Self> {
        match remaining {
            RemainingWork::Matching {
                value,
                next_partner,
            } => self.emit_matches(key_context, value, next_partner),
            RemainingWork::Evicting => self.evict(key_context),
        }
    }
}
