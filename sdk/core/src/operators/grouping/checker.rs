//! The checks that the `direct` runner makes on what a user groups.
//!
//! They find on one thread what would otherwise show only with several workers or stored state.

use std::any::type_name;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::codec;
use crate::element::{Data, Key};
use crate::error::{Error, Result};
use crate::model::combine::{CombineFn, check_laws};

/// How many of the latest keys are sampled at a time.
const KEYS: usize = 32;
/// How many values of one key make a sample.
const VALUES: usize = 6;

pub(super) struct Audit<K, V, C> {
    combiner: Arc<C>,
    /// Each key with its key group and some of its values.
    samples: VecDeque<(K, usize, Vec<V>)>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Audit<K, V, C> {
    pub(super) fn new(combiner: Arc<C>) -> Self {
        Self {
            combiner,
            samples: VecDeque::new(),
        }
    }

    pub(super) fn check(&mut self, (key, value): &(K, V)) -> Result<()> {
        let unsound = |fault: &str| {
            Error::failed(format_args!("keys of type `{}` {fault}", type_name::<K>())).help(
                "a key's serde form picks its worker, so it must hold exactly what `Eq` compares",
            )
        };
        if codec::round_trip(key)? != *key {
            return Err(unsound(
                "are not equal to themselves once encoded and decoded",
            ));
        }
        let (group, value) = (
            codec::key_group(key)?,
            codec::round_trip(value).map(|_| value.clone())?,
        );
        match self.samples.iter_mut().find(|(other, ..)| other == key) {
            Some((_, other, _)) if *other != group => {
                return Err(unsound("can be equal yet encode differently"));
            }
            Some((.., values)) if values.len() == VALUES => {
                check_laws(&*self.combiner, &std::mem::replace(values, vec![value]))?;
            }
            Some((.., values)) => values.push(value),
            None => self.samples.push_back((key.clone(), group, vec![value])),
        }
        self.check_samples(KEYS)
    }

    /// Checks and drops all but the latest `kept` samples.
    pub(super) fn check_samples(&mut self, kept: usize) -> Result<()> {
        let excess = self.samples.len().saturating_sub(kept);
        self.samples
            .drain(..excess)
            .try_for_each(|(.., values)| check_laws(&*self.combiner, &values))
    }
}
