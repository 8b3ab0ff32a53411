//! The combiner (`CombineFn`) of a `combine` step. Checkpoints store its accumulators. A `combine`
//! is the step of a job file (a pipeline written in YAML) that groups rows by key and window, and
//! aggregates each group.
//!
//! A *spelling* is the exact text in which a value is written. Rows are grouped by the *group key*,
//! a normalized text of their key, so that the number `1` from JSON is in the same group as the
//! text `1` from CSV. If a row's original key differs from its group key, the original is carried
//! along as the *typed key*, so that in the output a number is still a number, and text keeps its
//! spelling.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use panewise::checkpoint::StateRevision;
use panewise::prelude::*;
use panewise::{Error, Result};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::aggregate::{Accumulator, Aggregate, ValueCounts};
use crate::expression::{Expression, NamedFields};
use crate::value::Value;
use crate::value::key::{KeyRule, ambiguous_keys, is_first_revision};
use crate::value::row::key_parts;

/// The input or output of the combiner: one value for each aggregate, followed by the typed key if
/// there is one.
pub(super) type AggregateValues = SmallVec<[Value; 1]>;

/// The keys and aggregates of one `combine`.
#[derive(Clone)]
pub(super) struct Combiner {
    /// The formulas for the parts of the key.
    pub(super) by: NamedFields<Expression>,
    pub(super) fields: NamedFields<Aggregate>,
    /// The version of the rules for keys that the job first started with, and must keep. Revision
    /// 0, the *first revision*, groups by spelling.
    pub(super) revision: StateRevision,
    /// Whether all rows of a group must have the same spelling of its key. A later upsert sink sets
    /// this flag, through [`Rows::needs_one_spelling`](crate::Rows), because the sink would treat
    /// two spellings as two keys.
    pub(super) needs_one_spelling: Arc<AtomicBool>,
}

/// The accumulator for one key and window.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GroupAccumulator {
    /// One accumulator for each aggregate.
    pub(super) fields: SmallVec<[Accumulator; 1]>,
    /// The typed keys of the group's rows. Rows of one group can have different typed keys, so the
    /// least is chosen for the output, whatever the order of arrival.
    pub(super) keys: ValueCounts,
}

/// The key of a row.
pub(super) struct RowKey {
    pub(super) group_key: Value,
    pub(super) typed_key: Option<Value>,
}

impl Combiner {
    /// Returns whether all rows of a group must have the same spelling of its key. Every row then
    /// has a typed key.
    #[inline]
    pub(super) fn needs_one_spelling(&self) -> bool {
        self.needs_one_spelling.load(Ordering::Relaxed) && !is_first_revision(&self.revision)
    }

    /// Returns a row's key, given the result of [`Value::into_key`] for each of its parts. A part
    /// that is compared by meaning has a typed key even if it equals its group key, if it is text
    /// such as `1.1` that may be a version number. `check_spellings` needs those texts.
    pub(super) fn row_key(&self, mut parts: SmallVec<[Value; 2]>) -> RowKey {
        let is_first_revision = is_first_revision(&self.revision);
        let mut group_parts: SmallVec<[Value; 2]> = SmallVec::new();
        let mut needs_typed_key = self.needs_one_spelling();
        for (part, expression) in parts.iter_mut().zip(self.by.definitions()) {
            let rule = expression.key_rule(is_first_revision);
            if is_first_revision {
                *part = part.to_first_revision();
            }
            let group_part = part.to_group_key(rule);
            needs_typed_key |=
                *part != group_part || (rule == KeyRule::ByMeaning && part.may_be_version());
            group_parts.push(group_part);
        }
        // A key of one part is that part itself.
        let join = |mut parts: SmallVec<[Value; 2]>| match parts.len() {
            1 => parts.swap_remove(0),
            _ => Value::List(parts.into_iter().collect()),
        };
        RowKey {
            group_key: join(group_parts),
            typed_key: needs_typed_key.then(|| join(parts)),
        }
    }

    /// Fails if a group's rows have two spellings of a part of their key that may mean different
    /// things, as the version numbers `1.1` and `1.10` do. If `needs_one_spelling` holds, any two
    /// spellings fail.
    fn check_spellings(&self, typed_keys: &ValueCounts) -> Result<()> {
        if typed_keys.len() < 2 || is_first_revision(&self.revision) {
            return Ok(());
        }
        if self.needs_one_spelling() {
            let mut spellings: Vec<Value> = typed_keys.values().map(Value::to_spelling).collect();
            spellings.sort();
            spellings.dedup();
            if let [first, second, ..] = &spellings[..] {
                let cause = format!(
                    "{} and {} are one key, so an upsert cannot tell which of the two it replaces",
                    first.quoted(),
                    second.quoted()
                );
                return Err(Error::failed(cause).help("give the `window` `mode: retracting`, or convert the key with `timestamp` or `decimal`"));
            }
        }
        for (position, expression) in self.by.definitions().enumerate() {
            let parts = typed_keys
                .values()
                .filter_map(|key| key_parts(key, self.by.len()).get(position));
            let mut spellings: Vec<_> = parts
                .filter(|part| part.may_be_version())
                .map(Value::text)
                .collect();
            spellings.sort();
            spellings.dedup();
            if let [first, second, ..] = &spellings[..] {
                return Err(ambiguous_keys(first, second, &expression.text));
            }
        }
        Ok(())
    }

    /// Adds the values of one row if `weight` is 1, and retracts the values if `weight` is -1.
    fn add_weighted(&self, group: &mut GroupAccumulator, values: &[Value], weight: i64) {
        let accumulators = self.fields.definitions().zip(&mut group.fields);
        for ((aggregate, accumulator), value) in accumulators.zip(values) {
            accumulator.add(aggregate, value, weight);
        }
        if let Some(typed_key) = values.get(group.fields.len()) {
            group.keys.add(typed_key.clone(), weight);
        }
    }
}

impl CombineFn<AggregateValues> for Combiner {
    type Accumulator = GroupAccumulator;
    type Output = AggregateValues;

    fn empty(&self) -> GroupAccumulator {
        GroupAccumulator {
            fields: match self.fields.single() {
                // Collecting is slow, and most steps have one aggregate.
                Some((_, only)) => [only.empty_accumulator()].into(),
                None => self
                    .fields
                    .definitions()
                    .map(Aggregate::empty_accumulator)
                    .collect(),
            },
            keys: ValueCounts::default(),
        }
    }

    fn add(&self, group: &mut GroupAccumulator, values: &AggregateValues) {
        self.add_weighted(group, values, 1);
    }

    fn merge(&self, group: &mut GroupAccumulator, other: GroupAccumulator) {
        let accumulators = self.fields.definitions().zip(&mut group.fields);
        for ((aggregate, accumulator), other) in accumulators.zip(other.fields) {
            accumulator.merge(aggregate, other);
        }
        group.keys.merge(other.keys);
    }

    fn result(&self, group: &GroupAccumulator) -> Result<AggregateValues, BoxError> {
        self.check_spellings(&group.keys)?;
        let mut results = AggregateValues::new();
        for (aggregate, accumulator) in self.fields.definitions().zip(&group.fields) {
            results.push(accumulator.result(aggregate)?);
        }
        if let Some(typed_key) = group.keys.values().min() {
            results.push(typed_key.clone());
        }
        Ok(results)
    }

    // Values can be retracted from every aggregate except `min` and `max`.
    fn has_inverse(&self) -> bool {
        !self
            .fields
            .definitions()
            .any(|aggregate| matches!(aggregate, Aggregate::Min(_) | Aggregate::Max(_)))
    }

    fn retract(
        &self,
        group: &mut GroupAccumulator,
        values: &AggregateValues,
    ) -> Result<(), BoxError> {
        self.add_weighted(group, values, -1);
        Ok(())
    }

    // `subtract` undoes the merge of a whole accumulator, whereas `retract` removes one row.
    fn can_subtract(&self) -> bool {
        self.has_inverse()
    }

    fn subtract(&self, group: &mut GroupAccumulator, part: &GroupAccumulator) {
        for (accumulator, part) in group.fields.iter_mut().zip(&part.fields) {
            accumulator.subtract(part);
        }
        group.keys.subtract(&part.keys);
    }

    /// Returns a name that lists the aggregates and the key. Checkpoints store the name, so that
    /// restoring a checkpoint that has other aggregates or another key fails validation.
    fn name(&self) -> String {
        let aggregates: Vec<String> = self.fields.definitions().map(Aggregate::describe).collect();
        let key: Vec<&Expression> = self.by.definitions().collect();
        format!("{} by {key:?}", aggregates.join(", "))
    }
}
