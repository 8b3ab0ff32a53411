//! The binary operators.

use std::cmp::Ordering;

use cel::common::ast::operators as names;
use panewise::io::Locale;
use panewise::time::Timestamp;
use rust_decimal::Decimal;

use super::Fault;
use crate::mistake::unknown;
use crate::row::Row;
use crate::value::Value;
use crate::value::Value::{Duration, List, Map, Null, Number, Text, Time};

/// Whether an operand is text whatever the row holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Textual {
    No,
    /// It is within quotes or made of other text, and may yet stand for a time, or in `<` for a number.
    Quoted,
    /// `string` has made it text.
    Stated,
}

type Operator = fn(&Value, &Value, Textual) -> Result<Value, Fault>;

pub(super) fn binary(name: &str) -> Option<Operator> {
    Some(match name {
        names::EQUALS => |a, b, textual| Ok(equal(a, b, textual)?.into()),
        names::NOT_EQUALS => |a, b, textual| Ok((!equal(a, b, textual)?).into()),
        names::LESS => |a, b, textual| compare(a, b, textual, Ordering::is_lt),
        names::LESS_EQUALS => |a, b, textual| compare(a, b, textual, Ordering::is_le),
        names::GREATER => |a, b, textual| compare(a, b, textual, Ordering::is_gt),
        names::GREATER_EQUALS => |a, b, textual| compare(a, b, textual, Ordering::is_ge),
        names::ADD => |a, b, textual| match (a, b) {
            (List(a), List(b)) => Ok(List([&**a, b].concat().into())),
            _ if textual != Textual::No => {
                Ok(Value::from(a.text().into_owned() + &b.text()).made_of([a, b]))
            }
            _ => Ok(add(a, b, 1).map_err(|cause| cause + "; to join text, write `string(a) + b`")?),
        },
        names::SUBSTRACT => |a, b, _| Ok(add(a, b, -1)?),
        names::MULTIPLY => |a, b, _| arithmetic(a, b, Decimal::checked_mul),
        names::DIVIDE => |a, b, _| arithmetic(a, b, |a, b| Some(a.checked_div(b)?.normalize())),
        names::MODULO => |a, b, _| arithmetic(a, b, Decimal::checked_rem),
        names::IN => |wanted, all, textual| {
            let is_it = |item: &Value| equal(wanted, item, textual.max(Textual::Quoted));
            Ok(all
                .items()?
                .iter()
                .try_fold(false, |is_found, item| {
                    is_it(item).map(|is_it| is_found || is_it)
                })?
                .into())
        },
        names::INDEX => |all, index, _| match all {
            List(items) => {
                let item = usize::try_from(index.number()?)
                    .ok()
                    .and_then(|index| items.get(index));
                item.cloned().ok_or_else(|| {
                    Fault::Missing(format!(
                        "a list of {} has no item {}",
                        items.len(),
                        index.quoted()
                    ))
                })
            }
            _ => member(all, &index.text()).cloned(),
        },
        _ => return None,
    })
}

pub(super) fn field<'a>(row: &'a Row, name: &str) -> Result<&'a Value, Fault> {
    row.get(name)
        .ok_or_else(|| Fault::Missing(unknown("field", name, row.names())))
}

pub(super) fn member<'a>(outer: &'a Value, name: &str) -> Result<&'a Value, Fault> {
    match outer {
        Map(row) => field(row, name),
        Null => Ok(outer),
        _ => Err(format!("{} has no fields, and so no `{name}`", outer.quoted()).into()),
    }
}

/// Text that cannot be the number or time that it is held against is an error, so that `2,5` is not just unequal to 2.5.
fn equal(a: &Value, b: &Value, textual: Textual) -> Result<bool, String> {
    let is_number = |text: &str, value: &Value| {
        !matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..])
            && !text.contains(['e', 'E'])
            && value.number().is_ok()
    };
    let is_time = |text: &str, value: &Value| {
        text.as_bytes()
            .windows(4)
            .any(|year| year.iter().all(u8::is_ascii_digit))
            && value.time().is_ok()
    };
    Ok(match (a, b) {
        _ if a.is_empty() || b.is_empty() => a.is_empty() && b.is_empty(),
        (Text(one, _), Text(other, _)) if textual == Textual::Stated || one == other => {
            one == other
        }
        (Text(one, _), Text(other, _)) => {
            let are_numbers = textual == Textual::No && is_number(one, a) && is_number(other, b);
            let are_times = match (is_time(one, a), is_time(other, b)) {
                (true, false) => b.is_like_date(),
                (false, true) => a.is_like_date(),
                (both, _) => both,
            };
            (are_numbers || are_times) && order(a, b)? == Some(Ordering::Equal)
        }
        (Value::Bool(_), _) | (_, Value::Bool(_)) => a.truth()? == b.truth()?,
        (List(a), List(b)) => {
            a.len() == b.len()
                && a.iter().zip(&**b).try_fold(true, |all, (a, b)| {
                    equal(a, b, textual).map(|this| all && this)
                })?
        }
        (List(_) | Map(_), _) | (_, List(_) | Map(_)) => {
            a.clone().canonical().grouped() == b.clone().canonical().grouped()
        }
        _ => order(a, b)? == Some(Ordering::Equal),
    })
}

/// Text without a zone of its own, as in an expression, has that of the text beside it.
fn beside(value: &Value, other: &Value) -> Result<Value, String> {
    match value {
        Text(text, own) if *own == Locale::default() => Text(
            text.clone(),
            Locale {
                decimal_comma: false,
                ..other.locale()
            },
        )
        .quantity(),
        _ => value.quantity(),
    }
}

fn order(a: &Value, b: &Value) -> Result<Option<Ordering>, String> {
    match (beside(a, b)?, beside(b, a)?) {
        (Null, _) | (_, Null) => Ok(None),
        (a, b) if std::mem::discriminant(&a) == std::mem::discriminant(&b) => Ok(Some(a.cmp(&b))),
        _ => Err(format!(
            "{} cannot be compared with {}",
            a.quoted(),
            b.quoted()
        )),
    }
}

fn compare(
    a: &Value,
    b: &Value,
    textual: Textual,
    test: fn(Ordering) -> bool,
) -> Result<Value, Fault> {
    let order = match (a, b, textual) {
        _ if a.is_empty() || b.is_empty() => None,
        (Text(one, _), Text(other, _), Textual::Stated) => Some(one.cmp(other)),
        (Text(one, _), Text(other, _), Textual::Quoted)
            if beside(a, b).is_err() && beside(b, a).is_err() =>
        {
            Some(one.cmp(other))
        }
        _ => order(a, b)?,
    };
    Ok(order.map_or(Null, |order| test(order).into()))
}

fn add(a: &Value, b: &Value, sign: i64) -> Result<Value, String> {
    let micros = |a: i64, b: i64| a.checked_add(b.checked_mul(sign)?);
    let sum = match (a.quantity()?, b.quantity()?, sign) {
        (Null, ..) | (_, Null, _) => Some(Null),
        (Number(a), Number(b), 1) => a.checked_add(b).map(Number),
        (Number(a), Number(b), _) => a.checked_sub(b).map(Number),
        (Time(time), Duration(length), _) | (Duration(length), Time(time), 1) => {
            micros(time.as_micros(), length).map(|sum| Timestamp::from_micros(sum).into())
        }
        (Time(a), Time(b), -1) => micros(a.as_micros(), b.as_micros()).map(Duration),
        (Duration(a), Duration(b), _) => micros(a, b).map(Duration),
        _ => None,
    };
    sum.ok_or_else(|| {
        format!(
            "{} and {} have no {}",
            a.quoted(),
            b.quoted(),
            if sign == 1 { "sum" } else { "difference" }
        )
    })
}

fn arithmetic(
    a: &Value,
    b: &Value,
    apply: fn(Decimal, Decimal) -> Option<Decimal>,
) -> Result<Value, Fault> {
    if a.is_empty() || b.is_empty() {
        return Ok(Null);
    }
    let cause = || match b.number().is_ok_and(|b| b.is_zero()) {
        true => format!("{} is divided by zero", a.quoted()),
        false => format!(
            "the result of {} and {} has over 28 digits",
            a.quoted(),
            b.quoted()
        ),
    };
    Ok(apply(a.number()?, b.number()?).ok_or_else(cause)?.into())
}
