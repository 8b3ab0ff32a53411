//! Approximate results in small accumulators.
//!
//! The two sketches are written here because the usual ones depend on the order of adding and merging, and these must give the
//! same result on every runner.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::CombineFn;
use crate::codec;
use crate::codec::Encoded;
use crate::element::Data;
use crate::error::BoxError;

/// The number of different values. It is exact up to 512, and beyond that has a standard error of 1.6%, in 4 KiB (HyperLogLog).
#[derive(Clone, Copy, Debug)]
pub struct ApproxDistinct;

const INDEX_BITS: u32 = 12;
const REGISTERS: usize = 1 << INDEX_BITS;
const MOST_HASHES: usize = 512;

/// The accumulator of [`ApproxDistinct`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cardinality(Counting);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Counting {
    Hashes(BTreeSet<u64>),
    /// For each register, one more than the most leading zeros among its hashes.
    Registers(Encoded),
    Failed(String),
}

impl Counting {
    fn add(&mut self, hash: u64) {
        match self {
            Self::Hashes(hashes) if hashes.len() < MOST_HASHES || hashes.contains(&hash) => {
                _ = hashes.insert(hash)
            }
            Self::Hashes(hashes) => {
                let hashes = std::mem::take(hashes);
                *self = Self::Registers(Encoded(vec![0; REGISTERS]));
                hashes
                    .into_iter()
                    .chain([hash])
                    .for_each(|hash| self.add(hash));
            }
            Self::Registers(Encoded(registers)) => {
                let rank = (hash << INDEX_BITS).leading_zeros().min(64 - INDEX_BITS) as u8 + 1;
                registers
                    .get_mut((hash >> (64 - INDEX_BITS)) as usize)
                    .into_iter()
                    .for_each(|register| *register = rank.max(*register));
            }
            Self::Failed(_) => {}
        }
    }
}

/// Ertl's estimate, which needs no table of corrections. With 64-bit hashes no register fills up.
fn estimate(registers: &[u8]) -> f64 {
    let size = registers.len() as f64;
    let (mut power, mut weight) = (
        registers.iter().filter(|&&rank| rank == 0).count() as f64 / size,
        1.0,
    );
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
        Cardinality(Counting::Hashes(BTreeSet::new()))
    }

    fn add(&self, Cardinality(counting): &mut Cardinality, value: &V) {
        match codec::encode(value) {
            Ok(bytes) => counting.add(xxh3_64(&bytes)),
            Err(error) => *counting = Counting::Failed(error.to_string()),
        }
    }

    fn merge(&self, Cardinality(counting): &mut Cardinality, Cardinality(other): Cardinality) {
        match (&mut *counting, other) {
            (Counting::Failed(_), _) => {}
            (_, Counting::Hashes(hashes)) => hashes.into_iter().for_each(|hash| counting.add(hash)),
            (Counting::Registers(own), Counting::Registers(other)) => own
                .0
                .iter_mut()
                .zip(other.0)
                .for_each(|(own, other)| *own = other.max(*own)),
            (_, other) => {
                if let Counting::Hashes(hashes) = std::mem::replace(counting, other) {
                    hashes.into_iter().for_each(|hash| counting.add(hash));
                }
            }
        }
    }

    fn result(&self, Cardinality(counting): &Cardinality) -> Result<u64, BoxError> {
        match counting {
            Counting::Hashes(hashes) => Ok(hashes.len() as u64),
            Counting::Registers(registers) => Ok(estimate(&registers.0).round() as u64),
            Counting::Failed(cause) => Err(cause.clone().into()),
        }
    }
}

/// Counts of numbers that are rounded to seven significant bits, which is within 0.8% and exact for integers up to 128.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram(BTreeMap<i32, u64>);

const DROPPED_BITS: u32 = 46;

impl Histogram {
    fn bucket(value: f64) -> i32 {
        let magnitude =
            ((value.abs().to_bits() + (1 << (DROPPED_BITS - 1))) >> DROPPED_BITS) as i32;
        if value < 0.0 { -magnitude } else { magnitude }
    }

    pub(crate) fn add(&mut self, value: f64) {
        if !value.is_nan() {
            *self.0.entry(Self::bucket(value)).or_default() += 1;
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&bucket, count)| *self.0.entry(bucket).or_default() += count);
    }

    /// The least value that at least this fraction of all are no greater than.
    pub(crate) fn quantile(&self, fraction: f64) -> Option<f64> {
        let mut left = ((self.0.values().sum::<u64>() as f64 * fraction).ceil() as u64).max(1);
        let (&bucket, _) = self.0.iter().find(|&(_, &count)| {
            count >= left || {
                left -= count;
                false
            }
        })?;
        Some(
            f64::from_bits(u64::from(bucket.unsigned_abs()) << DROPPED_BITS)
                .copysign(bucket.into()),
        )
    }
}

/// The values at these fractions of the way from the least to the greatest, each within 0.8% of the true one. NaN is left out.
/// The list is empty only if there is no value. An accumulator has at most 64 counts for each doubling of the values' range.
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
        match counts.remove(&Histogram::bucket(value)) {
            None if !value.is_nan() => {
                return Err(crate::model::pane::machine::unmatched_retraction().into());
            }
            count => counts.extend(
                count
                    .filter(|&count| count > 1)
                    .map(|count| (Histogram::bucket(value), count - 1)),
            ),
        }
        Ok(())
    }
}

/// This many values, or all if there are fewer, with each as likely as any other. They are chosen by chance, so they differ from
/// run to run.
#[derive(Clone, Copy, Debug)]
pub struct Sample(pub usize);

impl<V: Data> CombineFn<V> for Sample {
    /// The values that drew the least lots.
    type Accumulator = BTreeMap<u64, V>;
    type Output = Vec<V>;

    fn empty(&self) -> BTreeMap<u64, V> {
        BTreeMap::new()
    }

    fn add(&self, chosen: &mut BTreeMap<u64, V>, value: &V) {
        let lot = RandomState::new().hash_one(());
        if chosen.len() < self.0 || chosen.last_key_value().is_some_and(|(&last, _)| lot < last) {
            self.merge(chosen, [(lot, value.clone())].into());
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
