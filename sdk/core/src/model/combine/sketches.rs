//! The combiners that compute approximate results in small accumulators.
//!
//! The sketches for distinct counts and quantiles are implemented here because the usual
//! implementations depend on the order of adding and merging. Panewise must give the same result on
//! every runner.
//!
//! A combiner's `has_inverse` says that `retract` can remove a value that was added. `is_exact`
//! says that the result is independent of the order of the values, and not that the result is free
//! of approximation.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::CombineFn;
use crate::codec::{self, Encoded};
use crate::element::Data;
use crate::error::BoxError;
use crate::model::pane::machine::unmatched_retraction;

/// A combiner that counts the distinct values. The count is exact up to 512. Above that, the
/// combiner uses a HyperLogLog sketch of 4 KiB, with a standard error of 1.6%.
#[derive(Clone, Copy, Debug)]
pub struct ApproxDistinct;

/// The number of a hash's leading bits that select its HyperLogLog register.
const INDEX_BITS: u32 = 12;
/// The number of HyperLogLog registers.
const REGISTERS: usize = 1 << INDEX_BITS;
/// The most hashes that are counted exactly.
const MAX_EXACT_HASHES: usize = 512;

/// The accumulator of [`ApproxDistinct`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cardinality(CardinalityState);

/// The representations of a [`Cardinality`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CardinalityState {
    /// The hashes of all the values so far, which give an exact count.
    Hashes(BTreeSet<u64>),
    /// The HyperLogLog registers, one byte each (`Encoded` only makes serde write them as raw
    /// bytes). A register holds its hashes' greatest *rank*, which is one more than the number of
    /// leading zeros after the index bits. An empty register holds 0.
    Registers(Encoded),
    /// The error message for a value that could not be encoded.
    Failed(String),
}

impl CardinalityState {
    /// Adds a value's hash, and switches to registers when there are too many hashes.
    fn add(&mut self, hash: u64) {
        match self {
            Self::Hashes(hashes) if hashes.len() < MAX_EXACT_HASHES || hashes.contains(&hash) => {
                hashes.insert(hash);
            }
            Self::Hashes(hashes) => {
                let hashes = std::mem::take(hashes);
                *self = Self::Registers(Encoded(vec![0; REGISTERS]));
                self.add_all(hashes);
                self.add(hash);
            }
            Self::Registers(Encoded(registers)) => {
                let rank = (hash << INDEX_BITS).leading_zeros().min(64 - INDEX_BITS) as u8 + 1;
                let index = (hash >> (64 - INDEX_BITS)) as usize;
                if let Some(register) = registers.get_mut(index) {
                    *register = rank.max(*register);
                }
            }
            Self::Failed(_) => {}
        }
    }

    fn add_all(&mut self, hashes: BTreeSet<u64>) {
        for hash in hashes {
            self.add(hash);
        }
    }
}

/// Estimates the number of distinct values with Ertl's estimator, which needs no table of
/// corrections. The correction for registers at their maximum value is left out, because with
/// 64-bit hashes no register reaches it in practice.
fn estimate(registers: &[u8]) -> f64 {
    let size = registers.len() as f64;
    let empty_registers = registers.iter().filter(|&&rank| rank == 0).count();
    // `empty` sums the series that corrects for the fraction of registers that are empty.
    let mut power = empty_registers as f64 / size;
    let mut weight = 1.0;
    let mut empty = power;
    for _ in 0..64 {
        power *= power;
        empty += power * weight;
        weight *= 2.0;
    }
    let used: f64 = registers
        .iter()
        .filter(|&&rank| rank > 0)
        .map(|&rank| 0.5_f64.powi(rank.into()))
        .sum();
    size * size / (2.0 * std::f64::consts::LN_2 * (size * empty + used))
}

impl<V: Data> CombineFn<V> for ApproxDistinct {
    type Accumulator = Cardinality;
    type Output = u64;

    fn empty(&self) -> Cardinality {
        Cardinality(CardinalityState::Hashes(BTreeSet::new()))
    }

    fn add(&self, Cardinality(state): &mut Cardinality, value: &V) {
        match codec::encode(value) {
            Ok(bytes) => state.add(xxh3_64(&bytes)),
            Err(error) => *state = CardinalityState::Failed(error.to_string()),
        }
    }

    fn merge(&self, Cardinality(state): &mut Cardinality, Cardinality(other): Cardinality) {
        match (&mut *state, other) {
            (CardinalityState::Failed(_), _) => {}
            (_, CardinalityState::Hashes(hashes)) => state.add_all(hashes),
            (
                CardinalityState::Registers(Encoded(registers)),
                CardinalityState::Registers(Encoded(others)),
            ) => {
                for (register, other) in registers.iter_mut().zip(others) {
                    *register = other.max(*register);
                }
            }
            (CardinalityState::Hashes(hashes), other @ CardinalityState::Registers(_)) => {
                let hashes = std::mem::take(hashes);
                *state = other;
                state.add_all(hashes);
            }
            (_, failed @ CardinalityState::Failed(_)) => *state = failed,
        }
    }

    fn result(&self, Cardinality(state): &Cardinality) -> Result<u64, BoxError> {
        match state {
            CardinalityState::Hashes(hashes) => Ok(hashes.len() as u64),
            CardinalityState::Registers(registers) => Ok(estimate(&registers.0).round() as u64),
            CardinalityState::Failed(cause) => Err(cause.clone().into()),
        }
    }
}

/// A histogram that counts numbers after rounding them to seven significant bits. Rounding changes
/// a number by at most 0.8%, and leaves integers up to 128 unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram(BTreeMap<i32, u64>);

/// The number of low bits of an `f64`'s 52-bit fraction that a [`Histogram`] rounds away.
const DROPPED_BITS: u32 = 46;

impl Histogram {
    /// Returns a number's bucket: the number's rounded exponent and leading fraction bits, with the
    /// number's sign. Buckets sort in the same order as their numbers.
    fn bucket(value: f64) -> i32 {
        let magnitude =
            ((value.abs().to_bits() + (1 << (DROPPED_BITS - 1))) >> DROPPED_BITS) as i32;
        if value < 0.0 { -magnitude } else { magnitude }
    }

    /// Counts a number. NaN is ignored.
    pub(crate) fn add(&mut self, value: f64) {
        if !value.is_nan() {
            *self.0.entry(Self::bucket(value)).or_default() += 1;
        }
    }

    /// Adds the counts of another histogram.
    pub(crate) fn merge(&mut self, other: &Self) {
        for (&bucket, count) in &other.0 {
            *self.0.entry(bucket).or_default() += count;
        }
    }

    /// Returns the least number such that at least `fraction` of all the numbers are no greater.
    /// Returns `None` if the histogram is empty.
    pub(crate) fn quantile(&self, fraction: f64) -> Option<f64> {
        let total: u64 = self.0.values().sum();
        let mut remaining = ((total as f64 * fraction).ceil() as u64).max(1);
        for (&bucket, &count) in &self.0 {
            if count >= remaining {
                let magnitude = f64::from_bits(u64::from(bucket.unsigned_abs()) << DROPPED_BITS);
                return Some(magnitude.copysign(bucket.into()));
            }
            remaining -= count;
        }
        None
    }
}

/// A combiner that estimates the quantile at each fraction in its field, where 0 is the least value
/// and 1 the greatest.
///
/// Each estimate is within 0.8% of the true quantile. NaN is ignored. The result is empty only if
/// there are no values. An accumulator has at most 64 buckets between each power of two and the
/// next.
#[derive(Clone, Debug)]
pub struct ApproxQuantiles(pub Vec<f64>);

impl CombineFn<f64> for ApproxQuantiles {
    type Accumulator = Histogram;
    type Output = Vec<f64>;

    fn empty(&self) -> Histogram {
        Histogram::default()
    }

    fn add(&self, histogram: &mut Histogram, &value: &f64) {
        histogram.add(value);
    }

    fn merge(&self, histogram: &mut Histogram, other: Histogram) {
        histogram.merge(&other);
    }

    fn result(&self, histogram: &Histogram) -> Result<Vec<f64>, BoxError> {
        if let Some(fraction) = self
            .0
            .iter()
            .find(|fraction| !(0.0..=1.0).contains(*fraction))
        {
            return Err(
                format!("there is no quantile {fraction}; give fractions from 0 to 1").into(),
            );
        }
        Ok(self
            .0
            .iter()
            .filter_map(|&fraction| histogram.quantile(fraction))
            .collect())
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, Histogram(counts): &mut Histogram, &value: &f64) -> Result<(), BoxError> {
        let bucket = Histogram::bucket(value);
        match counts.remove(&bucket) {
            Some(count) if count > 1 => {
                counts.insert(bucket, count - 1);
            }
            Some(_) => {}
            // NaN was never counted.
            None if value.is_nan() => {}
            None => return Err(unmatched_retraction().into()),
        }
        Ok(())
    }
}

/// A combiner that picks `n` values uniformly at random, where `n` is its field, or all the values
/// if there are fewer. The sample differs from run to run.
#[derive(Clone, Copy, Debug)]
pub struct Sample(pub usize);

impl<V: Data> CombineFn<V> for Sample {
    /// The values that drew the lowest random priorities, by priority.
    type Accumulator = BTreeMap<u64, V>;
    type Output = Vec<V>;

    fn empty(&self) -> BTreeMap<u64, V> {
        BTreeMap::new()
    }

    fn add(&self, chosen: &mut BTreeMap<u64, V>, value: &V) {
        let priority = RandomState::new().hash_one(());
        if chosen.len() < self.0
            || chosen
                .last_key_value()
                .is_some_and(|(&last, _)| priority < last)
        {
            self.merge(chosen, [(priority, value.clone())].into());
        }
    }

    fn merge(&self, chosen: &mut BTreeMap<u64, V>, other: BTreeMap<u64, V>) {
        chosen.extend(other);
        while chosen.len() > self.0 {
            chosen.pop_last();
        }
    }

    fn result(&self, chosen: &BTreeMap<u64, V>) -> Result<Vec<V>, BoxError> {
        Ok(chosen.values().cloned().collect())
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn name(&self) -> String {
        format!("Sample({})", self.0)
    }
}
