//! Aggregates a worker's rows by column before the shuffle.
//!
//! Each row's key is reduced to a *code* of 128 bits, which is equal for two rows only if their keys
//! are. Rows are grouped by slice (a stretch of event time) and code, and only the first row of a
//! group has its real key computed. Equal keys may have different codes, as 1.5 and 1.50 do, and the
//! grouping then merges their accumulators.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::Array;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use panewise::Result;
use panewise::combine::PartialAggregates;
use panewise::io::Locale;
use panewise::prelude::CombineFn;

use super::aggregate::{Accumulator, Aggregate};
use super::combiner::{Combiner, GroupAccumulator};
use super::inputs::Inputs;
use crate::table::column::MAX_INLINE_BYTES;
use crate::table::{Column, Selection, TableRow};
use crate::value::Value;

// The lowest byte of a code is the length of inline text, or else one of these tags.
const NULL_CODE: u128 = 13;
const INTEGER_TAG: u128 = 14;
const NUMBERED_TAG: u128 = 15;

/// The position of a group that has not been added yet.
const NEW_GROUP: u32 = u32::MAX;

/// The estimated size of an entry in a table of values.
const VALUE_ENTRY_BYTES: usize = 64;

/// The numbers that stand for keys which do not fit in a code.
#[derive(Default)]
struct KeyCodes {
    locales: Vec<Locale>,
    /// Long text, with its locale's position in `locales`.
    texts: Vec<HashMap<Box<str>, u64>>,
    values: HashMap<Value, u64>,
    /// The codes of a key's earlier parts and of its next part.
    pairs: HashMap<(u128, u128), u64>,
    count: u64,
    bytes: usize,
}

impl KeyCodes {
    /// Returns the code for `known`, or else gives out a new number and passes it to `insert`.
    #[inline]
    fn numbered(known: Option<u64>, count: &mut u64, insert: impl FnOnce(u64)) -> u128 {
        let number = known.unwrap_or_else(|| {
            *count += 1;
            insert(*count);
            *count
        });
        u128::from(number) << 64 | NUMBERED_TAG
    }

    /// Returns the code of each of a column's `len` values.
    fn of_column(&mut self, column: &Column, len: usize) -> Vec<u128> {
        let count_before = self.count;
        let codes = match column {
            Column::Text(texts, locale) => {
                let position = self
                    .locales
                    .iter()
                    .position(|other| other == locale)
                    .unwrap_or_else(|| {
                        self.locales.push(*locale);
                        self.texts.push(HashMap::default());
                        self.locales.len() - 1
                    });
                let known = &mut self.texts[position];
                let code = |(row, &view): (usize, &u128)| {
                    if texts.is_null(row) {
                        return NULL_CODE;
                    }
                    if view as u32 as usize <= MAX_INLINE_BYTES {
                        return view | (position as u128) << 8;
                    }
                    let text = texts.value(row);
                    Self::numbered(known.get(text).copied(), &mut self.count, |number| {
                        self.bytes += text.len();
                        known.insert(text.into(), number);
                    })
                };
                texts.views().iter().enumerate().map(code).collect()
            }
            Column::Integers(integers) => integers
                .iter()
                .map(|integer| integer.map_or(NULL_CODE, integer_code))
                .collect(),
            _ => (0..len)
                .map(|row| self.of_value(column.value(row)))
                .collect(),
        };
        self.bytes += (self.count - count_before) as usize * VALUE_ENTRY_BYTES;
        codes
    }

    fn of_value(&mut self, value: Value) -> u128 {
        if let Value::Number(number) = &value
            && number.scale() == 0
            && let Ok(integer) = i64::try_from(number.mantissa())
        {
            return integer_code(integer);
        }
        Self::numbered(
            self.values.get(&value).copied(),
            &mut self.count,
            |number| _ = self.values.insert(value, number),
        )
    }

    /// Returns the code of each row's key, which has a column for each part.
    fn of_keys(&mut self, parts: &[Column], len: usize) -> Vec<u128> {
        let Some((first, others)) = parts.split_first() else {
            return vec![NULL_CODE; len];
        };
        let mut codes = self.of_column(first, len);
        for part in others {
            for (code, next) in codes.iter_mut().zip(self.of_column(part, len)) {
                let pair = (*code, next);
                *code = Self::numbered(self.pairs.get(&pair).copied(), &mut self.count, |number| {
                    self.bytes += VALUE_ENTRY_BYTES;
                    self.pairs.insert(pair, number);
                });
            }
        }
        codes
    }
}

fn integer_code(integer: i64) -> u128 {
    u128::from(integer.cast_unsigned()) << 64 | INTEGER_TAG
}

/// An entry of a slice's hash table. The code is held in two halves, which need less alignment.
struct GroupIndex {
    code: [u64; 2],
    group: u32,
}

/// The groups of one slice.
#[derive(Default)]
struct Slice {
    indexes: HashTable<GroupIndex>,
    keys: Vec<Value>,
    accumulators: Vec<GroupAccumulator>,
    bytes: usize,
}

/// One worker's partial aggregates.
pub(super) struct Partials {
    combiner: Arc<Combiner>,
    hasher: RandomState,
    codes: KeyCodes,
    slices: Vec<Slice>,
    /// The estimated size of all slices.
    bytes: usize,
}

impl Partials {
    pub(super) fn new(combiner: Arc<Combiner>) -> Self {
        Self {
            combiner,
            hasher: RandomState::default(),
            codes: KeyCodes::default(),
            slices: Vec::new(),
            bytes: 0,
        }
    }

    /// Returns the position of each row's group within the row's slice, and adds the new groups.
    fn find_groups(&mut self, inputs: &Inputs<'_>, slices: &[u32]) -> Result<Vec<u32>> {
        let group_bytes = size_of::<(GroupIndex, Value, GroupAccumulator)>()
            + self.combiner.fields.len().saturating_sub(1) * size_of::<Accumulator>();
        let codes = self.codes.of_keys(&inputs.key_parts, slices.len());
        let hash_of = |[low, high]: [u64; 2]| self.hasher.hash_one((low, high));
        let halves = |code: u128| [code as u64, (code >> 64) as u64];
        let find = |slice: &Slice, code: [u64; 2]| {
            Some(
                slice
                    .indexes
                    .find(hash_of(code), |index| index.code == code)?
                    .group,
            )
        };
        // The existing groups are found in a loop of their own, so that its cache misses overlap.
        let existing = codes.iter().zip(slices).map(|(&code, &slice)| {
            find(&self.slices[slice as usize], halves(code)).unwrap_or(NEW_GROUP)
        });
        let mut groups: Vec<u32> = existing.collect();
        for (row, found) in groups
            .iter_mut()
            .enumerate()
            .filter(|(_, found)| **found == NEW_GROUP)
        {
            let slice = &mut self.slices[slices[row] as usize];
            let code = halves(codes[row]);
            if let Some(group) = find(slice, code) {
                *found = group;
                continue;
            }
            let key = inputs.key(row)?;
            let mut accumulator = self.combiner.empty();
            let mut bytes = group_bytes;
            if let Some(typed_key) = key.typed_key {
                accumulator.keys.add(typed_key, 1);
                bytes += 4 * VALUE_ENTRY_BYTES;
            }
            let group = slice.keys.len() as u32;
            slice
                .indexes
                .insert_unique(hash_of(code), GroupIndex { code, group }, |index| {
                    hash_of(index.code)
                });
            slice.keys.push(key.group_key);
            slice.accumulators.push(accumulator);
            slice.bytes += bytes;
            self.bytes += bytes;
            *found = group;
        }
        Ok(groups)
    }

    fn add_rows(&mut self, rows: &Selection<'_>, slices: &[u32]) -> Result<()> {
        let combiner = Arc::clone(&self.combiner);
        let inputs = Inputs::evaluate(&combiner, rows)?;
        let groups = self.find_groups(&inputs, slices)?;
        let len = rows.len();
        for (position, aggregate) in combiner.fields.definitions().enumerate() {
            let column = &inputs.arguments[position];
            let numbers = match aggregate {
                Aggregate::Sum(_) | Aggregate::Mean(_) | Aggregate::Min(_) | Aggregate::Max(_) => {
                    column.to_numbers(len)
                }
                _ => None,
            };
            if let (Aggregate::Sum(_) | Aggregate::Mean(_), Some(numbers)) = (aggregate, &numbers) {
                for (row, (&slice, &group)) in slices.iter().zip(&groups).enumerate() {
                    let fields =
                        &mut self.slices[slice as usize].accumulators[group as usize].fields;
                    if let (Accumulator::Sum(sum), Some(number)) =
                        (&mut fields[position], numbers.get(row))
                    {
                        sum.add_for_good(number);
                    }
                }
                continue;
            }
            for (row, (&slice, &group)) in slices.iter().zip(&groups).enumerate() {
                let slice = &mut self.slices[slice as usize];
                match (
                    &mut slice.accumulators[group as usize].fields[position],
                    &numbers,
                    column,
                ) {
                    (Accumulator::Count(count), _, Column::Constant(Value::Bool(true))) => {
                        *count += 1
                    }
                    (accumulator, Some(numbers), _) => {
                        if let Some(number) = numbers.get(row) {
                            accumulator.add(aggregate, &number.to_decimal().into(), 1);
                        }
                    }
                    (Accumulator::Distinct(counts), ..) => {
                        let value = match column {
                            Column::Text(texts, _) if texts.is_valid(row) => {
                                texts.value(row).into()
                            }
                            _ => inputs.argument(position, aggregate, row)?,
                        };
                        if let Value::Text(text, ..) = &value
                            && text.is_heap_allocated()
                        {
                            slice.bytes += text.len();
                            self.bytes += text.len();
                        }
                        if !value.is_empty() {
                            let count_before = counts.len();
                            counts.add(value, 1);
                            let bytes = (counts.len() - count_before) * VALUE_ENTRY_BYTES;
                            slice.bytes += bytes;
                            self.bytes += bytes;
                        }
                    }
                    (accumulator, ..) => {
                        accumulator.add(aggregate, &inputs.argument(position, aggregate, row)?, 1)
                    }
                }
            }
        }
        Ok(())
    }
}

impl PartialAggregates<TableRow, Value, GroupAccumulator> for Partials {
    fn add(&mut self, elements: &[TableRow], mut slices: &[u32]) -> Result<()> {
        let slice_count = slices.iter().max().map_or(0, |&last| last as usize + 1);
        if self.slices.len() < slice_count {
            self.slices.resize_with(slice_count, Slice::default);
        }
        for rows in Selection::runs(elements) {
            let (own, rest) = slices.split_at(rows.len());
            self.add_rows(&rows, own)?;
            slices = rest;
        }
        Ok(())
    }

    fn take(&mut self, slice: u32) -> impl Iterator<Item = (Value, GroupAccumulator)> {
        let slice = std::mem::take(&mut self.slices[slice as usize]);
        self.bytes -= slice.bytes;
        if self.bytes == 0 {
            self.codes = KeyCodes::default();
        }
        slice.keys.into_iter().zip(slice.accumulators)
    }

    fn bytes(&self) -> usize {
        self.bytes + self.codes.bytes
    }
}
