//! Takes rows apart into columns. Whatever does not fit fails here, and so never reaches a checkpoint.

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::time::Timestamp;
use parquet::basic::Type as Physical;
use serde::{Deserialize, Serialize};
use serde_value::Value;

use super::shape::{Kind, Meaning, Node};
use crate::local_text::TIME_AS_DATE;

const MILLIS_PER_DAY: i64 = 86_400_000;

/// Some rows of one column.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Strip {
    pub(super) definitions: Vec<i16>,
    pub(super) repetitions: Vec<i16>,
    /// The values of a fixed size, as their bits, or else the length of each in `bytes`.
    pub(super) numbers: Vec<i64>,
    pub(super) bytes: Encoded,
}

impl Strip {
    pub(super) fn append(&mut self, mut other: Self) {
        self.definitions.append(&mut other.definitions);
        self.repetitions.append(&mut other.repetitions);
        self.numbers.append(&mut other.numbers);
        self.bytes.0.append(&mut other.bytes.0);
    }

    pub(super) fn size(&self) -> usize {
        size_of_val(&self.definitions[..]) * 2 + size_of_val(&self.numbers[..]) + self.bytes.0.len()
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.numbers.push(bytes.len() as i64);
        self.bytes.0.extend_from_slice(bytes);
    }
}

/// Notes an entry in each of a node's columns.
fn mark(node: &Node, definition: i16, repetition: i16, strips: &mut [Strip]) {
    for strip in &mut strips[node.leaves.clone()] {
        strip.definitions.push(definition);
        strip.repetitions.push(repetition);
    }
}

/// Adds a value, which continues the list at the depth `repetition`.
pub(super) fn shred(
    node: &Node,
    value: Value,
    repetition: i16,
    strips: &mut [Strip],
) -> Result<(), String> {
    let unfit = |cause: &str| Err(format!("`{}` {cause}", node.name));
    match (&node.kind, value) {
        (_, Value::Option(Some(value)) | Value::Newtype(value)) => {
            shred(node, *value, repetition, strips)
        }
        (_, Value::Option(None) | Value::Unit) if node.is_optional => {
            mark(node, node.defined - 1, repetition, strips);
            Ok(())
        }
        (Kind::List(_) | Kind::Map(_), Value::Unit) => {
            shred(node, Value::Seq(Vec::new()), repetition, strips)
        }
        (_, Value::Option(None) | Value::Unit) => {
            unfit("has no value or is skipped, and is no `Option`")
        }
        (Kind::Leaf(_, Meaning::Date), Value::String(text)) if is_instant(&text) => {
            let (cause, remedy) = TIME_AS_DATE;
            unfit(&format!("{cause}; {remedy}"))
        }
        (&Kind::Leaf(physical, meaning), value) => {
            mark(node, node.defined, repetition, strips);
            leaf(physical, meaning, value, &mut strips[node.leaves.start])
                .map_or_else(|| unfit("does not fit its column"), Ok)
        }
        (Kind::Group(nodes), Value::Map(mut fields)) => {
            for node in nodes {
                shred(
                    node,
                    fields
                        .remove(&Value::String(node.name.clone()))
                        .unwrap_or(Value::Unit),
                    repetition,
                    strips,
                )?;
            }
            fields
                .into_keys()
                .next()
                .map_or(Ok(()), |name| unfit(&format!("has no column for {name:?}")))
        }
        (Kind::Group(nodes), Value::Seq(values)) if nodes.len() == values.len() => nodes
            .iter()
            .zip(values)
            .try_for_each(|(node, value)| shred(node, value, repetition, strips)),
        (Kind::Map(_), Value::Map(entries)) => shred(
            node,
            Value::Seq(
                entries
                    .into_iter()
                    .map(|(key, value)| Value::Seq(vec![key, value]))
                    .collect(),
            ),
            repetition,
            strips,
        ),
        (Kind::List(element) | Kind::Map(element), Value::Seq(values)) => {
            if values.is_empty() {
                mark(node, node.defined, repetition, strips);
            }
            let repetitions = [repetition]
                .into_iter()
                .chain(std::iter::repeat(element.depth));
            values
                .into_iter()
                .zip(repetitions)
                .try_for_each(|(value, repetition)| shred(element, value, repetition, strips))
        }
        _ => unfit("does not have the shape of its column"),
    }
}

/// Whether text is a time that does not start a day in UTC, and either names no local day or names another than UTC has.
fn is_instant(text: &str) -> bool {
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

/// A decimal's digits without the point, unless that would lose any.
fn unscaled(value: Value, digits: i32, scale: i32) -> Option<i128> {
    let text = match value {
        Value::String(text) => text,
        Value::F32(number) => number.to_string(),
        Value::F64(number) => number.to_string(),
        Value::U64(number) => number.to_string(),
        other => other.deserialize_into::<i64>().ok()?.to_string(),
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let (fraction, scale) = (fraction.trim_end_matches('0'), usize::try_from(scale).ok()?);
    let is_sound = fraction.len() <= scale
        && fraction.bytes().all(|digit| digit.is_ascii_digit())
        && text.contains(|digit: char| digit.is_ascii_digit());
    let number: i128 = format!("{whole}{fraction:0<scale$}")
        .parse()
        .ok()
        .filter(|_| is_sound)?;
    (number.unsigned_abs() < 10_u128.checked_pow(digits.try_into().ok()?)?).then_some(number)
}

fn leaf(physical: Physical, meaning: Meaning, value: Value, strip: &mut Strip) -> Option<()> {
    let number = match (physical, meaning, value) {
        (Physical::INT32 | Physical::INT64, Meaning::Decimal(digits, scale, _), value) => {
            unscaled(value, digits, scale)?.try_into().ok()?
        }
        (_, Meaning::Decimal(digits, scale, length), value) => {
            let bytes = unscaled(value, digits, scale)?.to_be_bytes();
            strip.push_bytes(
                &bytes[if length > 0 {
                    bytes.len().checked_sub(length as usize)?
                } else {
                    0
                }..],
            );
            return Some(());
        }
        (Physical::INT64, Meaning::Time(unit), Value::String(text)) => {
            (i128::from(text.parse::<Timestamp>().ok()?.as_micros()) * 1000)
                .div_euclid(unit.into())
                .try_into()
                .ok()?
        }
        (Physical::INT32, Meaning::Date, Value::String(text)) => text
            .parse::<Timestamp>()
            .ok()?
            .as_millis()
            .div_euclid(MILLIS_PER_DAY),
        (Physical::BOOLEAN, _, Value::Bool(truth)) => truth.into(),
        (Physical::INT32, Meaning::Unsigned, value) => value.deserialize_into::<u32>().ok()?.into(),
        (Physical::INT64, Meaning::Unsigned, value) => {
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
            strip.push_bytes(&match value {
                Value::String(text) => text.into(),
                Value::Char(letter) => letter.to_string().into(),
                Value::Bytes(bytes) if meaning != Meaning::Text => bytes,
                other => other
                    .deserialize_into()
                    .ok()
                    .filter(|_| meaning != Meaning::Text)?,
            });
            return Some(());
        }
        _ => return None,
    };
    strip.numbers.push(number);
    Some(())
}
