//! *Kernels*: tight loops that apply an operator or a function of an expression to whole columns,
//! for the most common variants of `Column`.
//!
//! A kernel must give the values that the operator gives for each row. It returns `None` for
//! columns that it does not cover, and whenever a row would give an error. Each column has `len`
//! rows. A `Number` is a decimal: its *mantissa* is all of its digits as an integer, and its
//! *scale* is how many of those digits follow the point.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML). A value is *empty* if it is null or empty text. A *quantity* is a
//! number, a time or a duration. A *locale* is an input's conventions for numbers and times: its
//! decimal separator, its order of day and month, and its time zone.

use std::cmp::Ordering;

use arrow_array::{Array, BooleanArray, Int64Array, StringViewArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use cel::common::ast::operators as names;

use super::functions::{MAX_EPOCH_SECONDS, MICROS_PER_MILLI, MICROS_PER_SECOND};
use super::operators::{Operator, TextHint, quantity_to_compare};
use crate::table::Column;
use crate::table::column::MAX_INLINE_BYTES;
use crate::table::numbers::{Number, Numbers};
use crate::value::Value;
use crate::value::key::is_uuid;

/// The least count of seconds that has too many digits to be a date such as 20130131.
const MIN_UNAMBIGUOUS_SECONDS: i64 = 100_000_000;

fn booleans(values: BooleanBuffer, nulls: Option<NullBuffer>) -> Column {
    Column::Booleans(BooleanArray::new(values, nulls))
}

/// Applies a binary operator. `hint` is the evidence in the syntax that an operand is text:
/// `Implicit` for a text literal or a text function, and `Explicit` for `string(…)`.
pub(super) fn binary(
    operator: Operator,
    hint: TextHint,
    operands: &[Column; 2],
    len: usize,
) -> Option<Column> {
    match (operator, operands) {
        (_, [Column::Constant(_), Column::Constant(_)]) => None,
        (Operator::Equals, _) => Some(booleans(equal(operands, hint, len)?, None)),
        (Operator::NotEquals, _) => Some(booleans(!&equal(operands, hint, len)?, None)),
        (Operator::In, [column, Column::Constant(Value::List(items))]) => {
            let mut is_found = BooleanBuffer::new_unset(len);
            for item in items.iter() {
                let operands = [column.clone(), Column::Constant(item.clone())];
                is_found = &is_found | &equal(&operands, hint.max(TextHint::Implicit), len)?;
            }
            Some(booleans(is_found, None))
        }
        (Operator::Order(accepted), _) if hint != TextHint::Explicit => {
            let (values, nulls) = compare(operands, len, |order| accepted.contains(order))?;
            Some(booleans(values, nulls))
        }
        (Operator::Add, _) if hint == TextHint::None => {
            arithmetic(operands, len, |a, b| add(a, b, 1))
        }
        (Operator::Subtract, _) => arithmetic(operands, len, |a, b| add(a, b, -1)),
        (Operator::Multiply, _) => arithmetic(operands, len, multiply),
        _ => None,
    }
}

/// Returns `a + b` if `sign` is 1, and `a - b` if `sign` is -1. As with `Decimal`, a zero operand
/// does not affect the result's scale, so `0.00 + 1` is `1`.
#[inline]
fn add(a: Number, b: Number, sign: i64) -> Option<Number> {
    let b = Number {
        mantissa: b.mantissa.checked_mul(sign)?,
        ..b
    };
    if a.mantissa == 0 {
        return Some(b);
    }
    if b.mantissa == 0 {
        return Some(a);
    }
    let (a_mantissa, b_mantissa) = a.aligned_with(b);
    Number::new(a_mantissa + b_mantissa, a.scale.max(b.scale))
}

#[inline]
fn multiply(a: Number, b: Number) -> Option<Number> {
    match a.mantissa.checked_mul(b.mantissa)? {
        0 => Some(Number::default()),
        product => Number::new(product, a.scale + b.scale),
    }
}

fn arithmetic(
    [a, b]: &[Column; 2],
    len: usize,
    apply: impl Fn(Number, Number) -> Option<Number>,
) -> Option<Column> {
    let a = a.to_numbers(len)?;
    let b = b.to_numbers(len)?;
    let nulls = NullBuffer::union(a.mantissas.nulls(), b.mantissas.nulls());
    Numbers::try_build(len, nulls, |row| apply(a.number(row), b.number(row))).map(Column::Decimals)
}

/// Converts `column` to a quantity if it is a constant, and otherwise returns it unchanged. A text
/// constant is read with the time zone and date order of `other`, the column that it is compared
/// with.
fn as_operand(column: &Column, other: &Column, len: usize) -> Option<Column> {
    let Column::Constant(constant) = column else {
        return Some(column.clone());
    };
    // One value that is not empty shows the locale of all rows of `other`. The exceptions are
    // the untyped columns, whose rows can have different locales.
    let sample = (0..len)
        .map(|row| other.value(row))
        .find(|value| !value.is_empty())?;
    if matches!(other, Column::Values(_) | Column::Verbatim(_)) && !other.is_numeric() {
        return None;
    }
    quantity_to_compare(constant, &sample)
        .ok()
        .map(Column::Constant)
}

/// Compares two columns as numbers or as times. Returns whether `test` accepts each row's order,
/// and which rows have an empty operand.
fn compare(
    [a, b]: &[Column; 2],
    len: usize,
    test: impl Fn(Ordering) -> bool,
) -> Option<(BooleanBuffer, Option<NullBuffer>)> {
    // Times are compared in microseconds. Any further decimals in a time's text break ties.
    let extra_nanos = |row: usize| a.value(row).extra_nanos().cmp(&b.value(row).extra_nanos());
    let operands = [as_operand(a, b, len)?, as_operand(b, a, len)?];
    let [a, b] = &operands;
    // In a comparison of single values, text that has the default locale takes the zone and the
    // date order of the other operand. This kernel cannot do that, so it gives up if the zones
    // differ and an operand may be text.
    let borrows_locale = |column: &Column| matches!(column, Column::Text(..) | Column::Arrow(_));
    if let Some(a) = a.to_numbers(len)
        && let Some(b) = b.to_numbers(len)
    {
        let values =
            BooleanBuffer::collect_bool(len, |row| test(a.number(row).compare(b.number(row))));
        return Some((
            values,
            NullBuffer::union(a.mantissas.nulls(), b.mantissas.nulls()),
        ));
    }
    let (a_micros, a_zone) = a.to_times(len)?;
    let (b_micros, b_zone) = b.to_times(len)?;
    if a_zone != b_zone && operands.iter().any(borrows_locale) {
        return None;
    }
    let values = BooleanBuffer::collect_bool(len, |row| {
        test(
            a_micros
                .value(row)
                .cmp(&b_micros.value(row))
                .then_with(|| extra_nanos(row)),
        )
    });
    Some((
        values,
        NullBuffer::union(a_micros.nulls(), b_micros.nulls()),
    ))
}

/// Returns the rows in which `==` is true.
fn equal(operands: &[Column; 2], hint: TextHint, len: usize) -> Option<BooleanBuffer> {
    let ([column, Column::Constant(constant)] | [Column::Constant(constant), column]) = operands
    else {
        return None;
    };
    let (values, nulls) = match (column, constant) {
        (Column::Text(texts, _), _) if constant.is_empty() => {
            return Some(BooleanBuffer::collect_bool(len, |row| {
                texts.is_null(row) || texts.value(row).is_empty()
            }));
        }
        (Column::Text(texts, _), Value::Text(wanted, ..)) => {
            // A time or a number can equal different text, as `1.5` equals `1.50`, so comparing
            // bytes would be wrong.
            let has_other_spellings = constant.time().is_ok()
                || constant.looks_like_date()
                || constant.spelled_time_of_day().is_some()
                || (hint == TextHint::None && constant.spelled_number().is_some());
            if has_other_spellings {
                return None;
            }
            let values = if hint != TextHint::Explicit && is_uuid(wanted) {
                BooleanBuffer::collect_bool(len, |row| {
                    texts.value(row).eq_ignore_ascii_case(wanted)
                })
            } else {
                equal_text(texts, wanted)
            };
            (values, texts.nulls().cloned())
        }
        (_, Value::Number(_)) => compare(operands, len, Ordering::is_eq)?,
        _ => return None,
    };
    Some(match nulls {
        Some(nulls) => &values & nulls.inner(),
        None => values,
    })
}

fn equal_text(texts: &StringViewArray, wanted: &str) -> BooleanBuffer {
    if wanted.len() > MAX_INLINE_BYTES {
        return BooleanBuffer::collect_bool(texts.len(), |row| texts.value(row) == wanted);
    }
    // An Arrow string view holds short text in itself, so equal texts have equal views.
    let wanted_view = arrow_array::builder::make_view(wanted.as_bytes(), 0, 0);
    let views = texts.views();
    BooleanBuffer::collect_bool(views.len(), |row| views[row] == wanted_view)
}

/// Applies `&&` if `deciding_value` is false, and `||` if it is true.
pub(super) fn logical(deciding_value: bool, operands: &[Column], len: usize) -> Option<Column> {
    let mut is_decided = BooleanBuffer::new_unset(len);
    let mut has_no_null = BooleanBuffer::new_set(len);
    for operand in operands {
        let (values, nulls) = operand.to_booleans(len)?.into_parts();
        let mut decides = if deciding_value { values } else { !&values };
        if let Some(nulls) = nulls {
            decides = &decides & nulls.inner();
            has_no_null = &has_no_null & nulls.inner();
        }
        is_decided = &is_decided | &decides;
    }
    let nulls = NullBuffer::new(&is_decided | &has_no_null);
    let values = if deciding_value {
        is_decided
    } else {
        !&is_decided
    };
    Some(booleans(
        values,
        Some(nulls).filter(|nulls| nulls.null_count() > 0),
    ))
}

/// Applies a test to the text of each row, where null is empty text.
pub(super) fn test_text(column: &Column, len: usize, test: impl Fn(&str) -> bool) -> Column {
    let values = BooleanBuffer::collect_bool(len, |row| match column {
        Column::Text(texts, _) if texts.is_valid(row) => test(texts.value(row)),
        _ => test(&column.value(row).text()),
    });
    booleans(values, None)
}

/// Calls the function that has this name.
pub(super) fn call(name: &str, arguments: &[Column], len: usize) -> Option<Column> {
    match (name, arguments) {
        (_, [Column::Constant(_), ..]) => None,
        (names::LOGICAL_NOT, [column]) => {
            let (values, nulls) = column.to_booleans(len)?.into_parts();
            Some(booleans(!&values, nulls))
        }
        ("decimal", [column]) => column.to_numbers(len).map(Column::Decimals),
        ("isNumber", [column]) => {
            let numbers = column.to_numbers(len)?;
            Some(booleans(
                BooleanBuffer::collect_bool(len, |row| numbers.mantissas.is_valid(row)),
                None,
            ))
        }
        ("timestamp", [column]) => match column.to_times(len) {
            Some((micros, zone)) => Some(Column::Times(micros, zone)),
            None => since_epoch(
                column,
                len,
                MICROS_PER_SECOND,
                MIN_UNAMBIGUOUS_SECONDS..=MAX_EPOCH_SECONDS,
            ),
        },
        ("timestamp_ms", [column]) => {
            since_epoch(column, len, MICROS_PER_MILLI, 0..=MAX_EPOCH_SECONDS * 1000)
        }
        ("contains", [column, Column::Constant(part)]) => {
            let part = part.text();
            let finder = memchr::memmem::Finder::new(part.as_bytes());
            Some(test_text(column, len, |text| {
                finder.find(text.as_bytes()).is_some()
            }))
        }
        ("startsWith", [column, Column::Constant(start)]) => {
            let start = start.text();
            Some(test_text(column, len, |text| text.starts_with(&*start)))
        }
        ("endsWith", [column, Column::Constant(end)]) => {
            let end = end.text();
            Some(test_text(column, len, |text| text.ends_with(&*end)))
        }
        _ => None,
    }
}

/// Converts whole numbers of a unit since the Unix epoch, which must be within `allowed`, to times.
fn since_epoch(
    column: &Column,
    len: usize,
    micros_per_unit: i64,
    allowed: std::ops::RangeInclusive<i64>,
) -> Option<Column> {
    let counts = column.to_numbers(len)?;
    let is_allowed = |count: Number| count.scale == 0 && allowed.contains(&count.mantissa);
    if !(0..len).filter_map(|row| counts.get(row)).all(is_allowed) {
        return None;
    }
    let zone = match column {
        Column::Text(_, locale) => locale.times.zone,
        _ if column.is_numeric() => None,
        _ => return None,
    };
    let micros: Int64Array = counts
        .mantissas
        .unary(|count| count.wrapping_mul(micros_per_unit));
    Some(Column::Times(micros, zone))
}
