//! The checks that the `direct` runner makes on a grouping's keys, values and combiner.
//!
//! These checks find, on one thread, bugs that would otherwise show only with several parallel
//! instances or with checkpoints.
//!
//! The `direct` runner is the single-threaded runner for tests. A *grouping* groups or combines by
//! key and window. A *key group* is a hash bucket of encoded keys, which decides the parallel
//! instance (*worker*) that processes a key.

use std::any::type_name;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::codec;
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::combine::{CombineFn, check_laws};

/// The most keys that have a sample at one time. A new key displaces the oldest sample.
const MAX_SAMPLED_KEYS: usize = 32;
/// The number of values of one key that make a full sample.
const VALUES_PER_SAMPLE: usize = 6;

/// Checks that keys and values survive serialization, and that the combiner obeys its laws: its
/// result must not depend on how the values are divided among accumulators.
pub(super) struct InputChecker<K, V, C> {
    combiner: Arc<C>,
    /// The samples, oldest first.
    samples: VecDeque<Sample<K, V>>,
}

/// Some values of one key, on which the combiner is tested.
struct Sample<K, V> {
    key: K,
    key_group: usize,
    values: Vec<V>,
}

impl<K: Key, V: Data, C: CombineFn<V>> InputChecker<K, V, C> {
    pub(super) fn new(combiner: Arc<C>) -> Self {
        Self {
            combiner,
            samples: VecDeque::new(),
        }
    }

    /// Checks one element, and adds its value to the sample for its key.
    pub(super) fn check(&mut self, (key, value): &(K, V)) -> Result<()> {
        let invalid_key =
            |problem: &str| {
                Error::failed(format_args!("keys of type `{}` {problem}", type_name::<K>())).help(
                "a key's serde form picks its worker, so it must hold exactly what `Eq` compares",
            )
            };
        // `round_trip` encodes a value and decodes it again.
        if codec::round_trip(key)? != *key {
            return Err(invalid_key(
                "are not equal to themselves once encoded and decoded",
            ));
        }
        let key_group = codec::key_group(key)?;
        codec::round_trip(value)?;
        let value = value.clone();
        match self.samples.iter_mut().find(|sample| sample.key == *key) {
            Some(sample) if sample.key_group != key_group => {
                return Err(invalid_key("can be equal yet encode differently"));
            }
            Some(sample) if sample.values.len() == VALUES_PER_SAMPLE => {
                let full_sample = std::mem::replace(&mut sample.values, vec![value]);
                check_laws(&*self.combiner, &full_sample)?;
            }
            Some(sample) => sample.values.push(value),
            None => self.samples.push_back(Sample {
                key: key.clone(),
                key_group,
                values: vec![value],
            }),
        }
        self.check_samples(MAX_SAMPLED_KEYS)
    }

    /// Checks and drops all but the latest `kept` samples.
    pub(super) fn check_samples(&mut self, kept: usize) -> Result<()> {
        let excess = self.samples.len().saturating_sub(kept);
        for sample in self.samples.drain(..excess) {
            check_laws(&*self.combiner, &sample.values)?;
        }
        Ok(())
    }
}
