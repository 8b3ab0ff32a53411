//! Splits nested rows into columns, which Parquet calls shredding. Shredded rows are *staged* in
//! hidden files, which checkpoints refer to, until the Parquet file is written. A value that does
//! not fit the schema fails here, before it is staged.
//!
//! Every entry of a column has two *levels*. The definition level counts the optional and repeated
//! ancestors that are present, and so encodes nulls and empty lists. The repetition level is the
//! depth of the list that the entry continues, and is 0 at the start of a row.

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::time::Timestamp;
use parquet::basic::Type as Physical;
use serde::{Deserialize, Serialize};
use serde_value::Value;

use super::schema::{LeafType, Node, NodeKind};
use crate::local_text::TIME_AS_DATE;

const MILLIS_PER_DAY: i64 = 86_400_000;

/// The entries of one column for some rows. Staged files store this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ColumnBuffer {
    /// The definition level of each entry.
    pub(super) definitions: Vec<i16>,
    /// The repetition level of each entry.
    pub(super) repetitions: Vec<i16>,
    /// The bits of each value if values have a fixed size, and otherwise the length of each value
    /// in `bytes`.
    pub(super) numbers: Vec<i64>,
    /// The concatenated values, if they are byte arrays. `Encoded` wraps a `Vec<u8>`.
    pub(super) bytes: Encoded,
}

impl ColumnBuffer {
    pub(super) fn append(&mut self, mut other: Self) {
        self.definitions.append(&mut other.definitions);
        self.repetitions.append(&mut other.repetitions);
        self.numbers.append(&mut other.numbers);
        self.bytes.0.append(&mut other.bytes.0);
    }

    /// Returns the number of bytes that the entries take in memory.
    pub(super) fn size(&self) -> usize {
        size_of_val(&self.definitions[..]) * 2 + size_of_val(&self.numbers[..]) + self.bytes.0.len()
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.numbers.push(bytes.len() as i64);
        self.bytes.0.extend_from_slice(bytes);
    }
}

/// Adds the levels of one entry to each of a node's columns.
fn push_levels(node: &Node, definition: i16, repetition: i16, columns: &mut [ColumnBuffer]) {
    for column in &mut columns[node.leaves.clone()] {
        column.definitions.push(definition);
        column.repetitions.push(repetition);
    }
}

/// Adds a value to the columns of a node. `repetition` is the repetition level of the value's first
/// entry.
pub(super) fn shred(
    node: &Node,
    value: Value,
    repetition: i16,
    columns: &mut [ColumnBuffer],
) -> Result<(), String> {
    let fail = |cause: &str| Err(format!("`{}` {cause}", node.name));
    match (&node.kind, value) {
        (_, Value::Option(Some(value)) | Value::Newtype(value)) => {
            shred(node, *value, repetition, columns)
        }
        (_, Value::Option(None) | Value::Unit) if node.is_optional => {
            push_levels(node, node.definition_level - 1, repetition, columns);
            Ok(())
        }
        (NodeKind::List(_) | NodeKind::Map(_), Value::Unit) => {
            shred(node, Value::Seq(Vec::new()), repetition, columns)
        }
        (_, Value::Option(None) | Value::Unit) => {
            fail("has no value or is skipped, and is no `Option`")
        }
        (NodeKind::Leaf(_, LeafType::Date), Value::String(text)) if has_ambiguous_day(&text) => {
            let (cause, remedy) = TIME_AS_DATE;
            fail(&format!("{cause}; {remedy}"))
        }
        (&NodeKind::Leaf(physical, leaf_type), value) => {
            push_levels(node, node.definition_level, repetition, columns);
            match push_value(physical, leaf_type, value, &mut columns[node.leaves.start]) {
                Some(()) => Ok(()),
                None => fail("does not fit its column"),
            }
        }
        (NodeKind::Group(nodes), Value::Map(mut fields)) => {
            for node in nodes {
                let value = fields.remove(&Value::String(node.name.clone()));
                shred(node, value.unwrap_or(Value::Unit), repetition, columns)?;
            }
            match fields.into_keys().next() {
                Some(name) => fail(&format!("has no column for {name:?}")),
                None => Ok(()),
            }
        }
        (NodeKind::Group(nodes), Value::Seq(values)) if nodes.len() == values.len() => {
            for (node, value) in nodes.iter().zip(values) {
                shred(node, value, repetition, columns)?;
            }
            Ok(())
        }
        (NodeKind::Map(_), Value::Map(entries)) => {
            let pairs = entries
                .into_iter()
                .map(|(key, value)| Value::Seq(vec![key, value]));
            shred(node, Value::Seq(pairs.collect()), repetition, columns)
        }
        (NodeKind::List(element) | NodeKind::Map(element), Value::Seq(values)) => {
            if values.is_empty() {
                push_levels(node, node.definition_level, repetition, columns);
            }
            // Each element after the first continues this list.
            let mut repetition = repetition;
            for value in values {
                shred(element, value, repetition, columns)?;
                repetition = element.list_depth;
            }
            Ok(())
        }
        _ => fail("does not have the shape of its column"),
    }
}

/// Returns whether a text is a time whose day depends on a time zone. That is so unless the time is
/// midnight in UTC, or is written with a local date that equals its date in UTC.
fn has_ambiguous_day(text: &str) -> bool {
    let Ok(time) = text.parse::<Timestamp>() else {
        return false;
    };
    if time.as_millis() % MILLIS_PER_DAY == 0 {
        return false;
    }
    let day = |time: Timestamp| time.as_millis().div_euclid(MILLIS_PER_DAY);
    let written_date = text
        .trim()
        .split(['T', ' '])
        .next()
        .and_then(|date| date.parse().ok());
    text.ends_with('Z') || written_date.is_some_and(|date| day(date) != day(time))
}

/// Returns a decimal's digits as an integer, without the point. For example, 1.5 with a `scale` of
/// 2 gives 150. Returns `None` if the value is no number or would lose digits.
fn unscaled(value: Value, precision: i32, scale: i32) -> Option<i128> {
    let text = match value {
        Value::String(text) => text,
        Value::F32(number) => number.to_string(),
        Value::F64(number) => number.to_string(),
        Value::U64(number) => number.to_string(),
        other => other.deserialize_into::<i64>().ok()?.to_string(),
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let fraction = fraction.trim_end_matches('0');
    let scale = usize::try_from(scale).ok()?;
    let is_valid = fraction.len() <= scale
        && fraction.bytes().all(|digit| digit.is_ascii_digit())
        && text.contains(|digit: char| digit.is_ascii_digit());
    if !is_valid {
        return None;
    }
    let number: i128 = format!("{whole}{fraction:0<scale$}").parse().ok()?;
    (number.unsigned_abs() < 10_u128.checked_pow(precision.try_into().ok()?)?).then_some(number)
}

/// Adds a value to a leaf's column. Returns `None` if the value does not fit the column's type.
fn push_value(
    physical: Physical,
    leaf_type: LeafType,
    value: Value,
    column: &mut ColumnBuffer,
) -> Option<()> {
    let number = match (physical, leaf_type, value) {
        (
            Physical::INT32 | Physical::INT64,
            LeafType::Decimal {
                precision, scale, ..
            },
            value,
        ) => unscaled(value, precision, scale)?.try_into().ok()?,
        (
            _,
            LeafType::Decimal {
                precision,
                scale,
                length,
            },
            value,
        ) => {
            let bytes = unscaled(value, precision, scale)?.to_be_bytes();
            // A column of a fixed length takes only the low bytes.
            let start = if length > 0 {
                bytes.len().checked_sub(length as usize)?
            } else {
                0
            };
            column.push_bytes(&bytes[start..]);
            return Some(());
        }
        (Physical::INT64, LeafType::Time { nanos_per_unit }, Value::String(text)) => {
            (i128::from(text.parse::<Timestamp>().ok()?.as_micros()) * 1000)
                .div_euclid(nanos_per_unit.into())
                .try_into()
                .ok()?
        }
        (Physical::INT32, LeafType::Date, Value::String(text)) => text
            .parse::<Timestamp>()
            .ok()?
            .as_millis()
            .div_euclid(MILLIS_PER_DAY),
        (Physical::BOOLEAN, _, Value::Bool(boolean)) => boolean.into(),
        (Physical::INT32, LeafType::Unsigned, value) => {
            value.deserialize_into::<u32>().ok()?.into()
        }
        (Physical::INT64, LeafType::Unsigned, value) => {
            value.deserialize_into::<u64>().ok()?.cast_signed()
        }
        (Physical::INT32, _, value) => value.deserialize_into::<i32>().ok()?.into(),
        (Physical::INT64, _, value) => value.deserialize_into().ok()?,
        (Physical::FLOAT | Physical::DOUBLE, _, value) => value
            .deserialize_into::<f64>()
            .ok()?
            .to_bits()
            .cast_signed(),
        (Physical::BYTE_ARRAY, _, value) => {
            column.push_bytes(&match value {
                Value::String(text) => text.into(),
                Value::Char(letter) => letter.to_string().into(),
                Value::Bytes(bytes) if leaf_type != LeafType::Text => bytes,
                _ if leaf_type == LeafType::Text => return None,
                other => other.deserialize_into().ok()?,
            });
            return Some(());
        }
        _ => return None,
    };
    column.numbers.push(number);
    Some(())
}
