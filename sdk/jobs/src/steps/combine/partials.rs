//! Aggregates one worker thread's rows before the shuffle, a column at a time, like Beam's combiner
//! lifting. The aggregates are those of a `combine` step in a job file (a pipeline written in
//! YAML).
//!
//! Rows are grouped by slice and by the [code](super::key_codes) of their key. A *slice* is a range
//! of event time whose rows all belong to the same windows. A *code* is 128 bits that stand for a
//! key, and are cheaper to compute than the normalized key by which rows are shuffled. The
//! normalized key is computed only for the first row of a group. If two codes stand for one key,
//! their accumulators are merged later.
//!
//! A *group* is the rows of one slice that have one code. A `TableRow` refers to one row of a
//! `RowBatch`, a group of rows that is stored by column. `Selection::runs` divides elements into
//! groups of consecutive rows that share one `RowBatch`.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::Array;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use panewise::Result;
use panewise::combine::PartialAggregates;
use panewise::prelude::CombineFn;

use super::aggregate::{Accumulator, Aggregate};
use super::combiner::{Combiner, GroupAccumulator};
use super::inputs::Inputs;
use super::key_codes::{KeyCodes, VALUE_ENTRY_BYTES, inline_text, is_inline_text};
use crate::table::{Column, Selection, TableRow};
use crate::value::Value;

/// The position of a group that has not been found.
const NO_GROUP: u32 = u32::MAX;

/// The code and the accumulator of one key, which together fill one cache line.
#[repr(align(64))]
struct Group {
    code: u128,
    accumulator: GroupAccumulator,
}

/// An entry of a slice's hash table: the hash of a code, and the position of that code's group in
/// `Slice::groups`. The entry is small, so that the table stays in the CPU's cache.
struct GroupIndex {
    hash: u32,
    group: u32,
}

/// Spreads a short hash over the 64 bits that the hash table uses.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// The groups of one slice.
#[derive(Default)]
struct Slice {
    indexes: HashTable<GroupIndex>,
    groups: Vec<Group>,
    /// The position and normalized key of each group whose key cannot be read back from its code,
    /// in order of position. Only the code of a short text that needs no normalizing holds its key.
    other_keys: Vec<(usize, Value)>,
    /// The estimated size of this slice in memory.
    bytes: usize,
}

/// One worker thread's partial aggregates.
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
    /// `slices` has the number of each row's slice.
    fn find_groups(&mut self, inputs: &Inputs<'_>, slices: &[u32]) -> Result<Vec<u32>> {
        let codes = self.codes.of_keys(&inputs.key_parts, slices.len());
        let hashes: Vec<u32> = codes
            .iter()
            .map(|code| self.hasher.hash_one(code) as u32)
            .collect();
        // The search is divided into two short loops, so that the CPU can wait for the cache misses
        // of several rows at once. The first loop finds a group with the same hash, and the second
        // checks that group's code.
        let by_hash = |(&hash, &slice): (&u32, &u32)| {
            let index = self.slices[slice as usize]
                .indexes
                .find(widen(hash), |index| index.hash == hash);
            index.map_or(NO_GROUP, |index| index.group)
        };
        let mut groups: Vec<u32> = hashes.iter().zip(slices).map(by_hash).collect();
        let mut unmatched_rows = Vec::new();
        for (row, ((&group, &slice), &code)) in groups.iter().zip(slices).zip(&codes).enumerate() {
            if self.slices[slice as usize]
                .groups
                .get(group as usize)
                .is_none_or(|group| group.code != code)
            {
                unmatched_rows.push(row);
            }
        }
        for row in unmatched_rows {
            groups[row] =
                self.find_or_add_group(inputs, row, slices[row], codes[row], hashes[row])?;
        }
        Ok(groups)
    }

    /// Returns the position of a row's group, which is added if it is new.
    fn find_or_add_group(
        &mut self,
        inputs: &Inputs<'_>,
        row: usize,
        slice: u32,
        code: u128,
        hash: u32,
    ) -> Result<u32> {
        let slice = &mut self.slices[slice as usize];
        let is_match = |index: &GroupIndex| {
            index.hash == hash && slice.groups[index.group as usize].code == code
        };
        if let Some(index) = slice.indexes.find(widen(hash), is_match) {
            return Ok(index.group);
        }
        let group = slice.groups.len();
        // A `Group` holds its first aggregate's accumulator inline, and any others on the heap.
        let extra_aggregates = self.combiner.fields.len().saturating_sub(1);
        let mut bytes = size_of::<Group>()
            + size_of::<GroupIndex>()
            + extra_aggregates * size_of::<Accumulator>();
        let mut accumulator = self.combiner.empty();
        if !(is_inline_text(code) && inputs.plain_key(row).is_some()) {
            let key = inputs.key(row)?;
            slice.other_keys.push((group, key.group_key));
            bytes += VALUE_ENTRY_BYTES;
            // The typed key is the row's original key, which is kept for the output if it differs
            // from the normalized key.
            if let Some(typed_key) = key.typed_key {
                accumulator.keys.add(typed_key, 1);
                bytes += 4 * VALUE_ENTRY_BYTES;
            }
        }
        slice.groups.push(Group { code, accumulator });
        slice.indexes.insert_unique(
            widen(hash),
            GroupIndex {
                hash,
                group: group as u32,
            },
            |index| widen(index.hash),
        );
        slice.bytes += bytes;
        self.bytes += bytes;
        Ok(group as u32)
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
                    let fields = &mut self.slices[slice as usize].groups[group as usize]
                        .accumulator
                        .fields;
                    if let (Accumulator::Sum(sum), Some(number)) =
                        (&mut fields[position], numbers.get(row))
                    {
                        // No row is retracted from a partial aggregate, which allows a faster
                        // addition.
                        sum.add_for_good(number);
                    }
                }
                continue;
            }
            for (row, (&slice, &group)) in slices.iter().zip(&groups).enumerate() {
                let slice = &mut self.slices[slice as usize];
                match (
                    &mut slice.groups[group as usize].accumulator.fields[position],
                    &numbers,
                    column,
                ) {
                    // A count of rows has the constant argument `true`.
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
        let mut other_keys = slice.other_keys.into_iter().peekable();
        slice
            .groups
            .into_iter()
            .enumerate()
            .map(move |(position, group)| {
                let other_key = other_keys.next_if(|(other, _)| *other == position);
                (
                    other_key.map_or_else(|| inline_text(group.code), |(_, key)| key),
                    group.accumulator,
                )
            })
    }

    fn bytes(&self) -> usize {
        self.bytes + self.codes.bytes
    }
}
