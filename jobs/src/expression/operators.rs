//! The binary operators. Each is told whether one of its operands is text whatever the row holds.

use std::cmp::Ordering;

use cel::common::ast::operators as names;
use panewise::time::Timestamp;
use rust_decimal::Decimal;

use super::Fault;
use crate::mistake::unknown;
use crate::value::Value::{Duration, List, Map, Null, Number, Text, Time};
use crate::value::{Row, Value, parse_number};

type Operator = fn(&Value, &Value, bool) -> Result<Value, Fault>;

pub(super) fn binary(name: &str) -> Option<Operator> {
    Some(match name {
        names::EQUALS => |a, b, is_text| Ok(equal(a, b, is_text)?.into()),
        names::NOT_EQUALS => |a, b, is_text| Ok((!equal(a, b, is_text)?).into()),
        names::LESS => |a, b, is_text| compare(a, b, is_text, Ordering::is_lt),
        names::LESS_EQUALS => |a, b, is_text| compare(a, b, is_text, Ordering::is_le),
        names::GREATER => |a, b, is_text| compare(a, b, is_text, Ordering::is_gt),
        names::GREATER_EQUALS => |a, b, is_text| compare(a, b, is_text, Ordering::is_ge),
        names::ADD => |a, b, is_text| match (a, b) {
            (List(a), List(b)) => Ok(List([&**a, b].concat().into())),
            _ if is_text => Ok((a.text().into_owned() + &b.text()).into()),
            _ => Ok(add(a, b, 1).map_err(|cause| cause + "; to join text, write `string(a) + b`")?),
        },
        names::SUBSTRACT => |a, b, _| Ok(add(a, b, -1)?),
        names::MULTIPLY => |a, b, _| arithmetic(a, b, Decimal::checked_mul),
        names::DIVIDE => |a, b, _| arithmetic(a, b, |a, b| Some(a.checked_div(b)?.normalize())),
        names::MODULO => |a, b, _| arithmetic(a, b, Decimal::checked_rem),
        names::IN => |wanted, all, is_text| {
            let is_it = |item: &Value| equal(wanted, item, is_text || matches!(item, Text(_)));
            Ok(all
                .items()?
                .iter()
                .try_fold(false, |is_found, item| is_it(item).map(|is_it| is_found || is_it))?
                .into())
        },
        names::INDEX => |all, index, _| match all {
            List(items) => {
                let item = usize::try_from(index.number()?).ok().and_then(|index| items.get(index));
                item.cloned().ok_or_else(|| {
                    Fault::Missing(format!("a list of {} has no item {}", items.len(), index.quoted()))
                })
            }
            _ => member(all, &index.text()).cloned(),
        },
        _ => return None,
    })
}

pub(super) fn field<'a>(row: &'a Row, name: &str) -> Result<&'a Value, Fault> {
    row.get(name).ok_or_else(|| Fault::Missing(unknown("field", name, row.names())))
}

pub(super) fn member<'a>(outer: &'a Value, name: &str) -> Result<&'a Value, Fault> {
    match outer {
        Map(row) => field(row, name),
        Null => Ok(outer),
        _ => Err(format!("{} has no fields, and so no `{name}`", outer.quoted()).into()),
    }
}

/// Text that cannot be the number or time that it is held against is an error, so that `2,5` is not just unequal to 2.5.
fn equal(a: &Value, b: &Value, is_text: bool) -> Result<bool, String> {
    let is_code =
        |text: &str| matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]) || text.contains(['e', 'E']);
    Ok(match (a, b) {
        _ if a.is_empty() || b.is_empty() => a.is_empty() && b.is_empty(),
        (Text(one), Text(other)) if is_text || is_code(one) || is_code(other) => one == other,
        (Text(one), Text(other)) => {
            one == other || parse_number(one).is_some_and(|one| Some(one) == parse_number(other))
        }
        (Value::Bool(_), _) | (_, Value::Bool(_)) => a.truth()? == b.truth()?,
        (List(a), List(b)) => {
            a.len() == b.len()
                && a.iter()
                    .zip(&**b)
                    .try_fold(true, |all, (a, b)| equal(a, b, is_text).map(|this| all && this))?
        }
        (List(_) | Map(_), _) | (_, List(_) | Map(_)) => a.clone().canonical() == b.clone().canonical(),
        _ => order(a, b)? == Some(Ordering::Equal),
    })
}

fn order(a: &Value, b: &Value) -> Result<Option<Ordering>, String> {
    match (a.quantity()?, b.quantity()?) {
        (Null, _) | (_, Null) => Ok(None),
        (a, b) if std::mem::discriminant(&a) == std::mem::discriminant(&b) => Ok(Some(a.cmp(&b))),
        _ => Err(format!("{} cannot be compared with {}", a.quoted(), b.quoted())),
    }
}

fn compare(a: &Value, b: &Value, is_text: bool, test: fn(Ordering) -> bool) -> Result<Value, Fault> {
    let order = match (a, b) {
        (Text(one), Text(other)) if is_text => {
            a.time().and_then(|one| Ok(one.cmp(&b.time()?))).ok().or(Some(one.cmp(other)))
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
        format!("{} and {} have no {}", a.quoted(), b.quoted(), if sign == 1 { "sum" } else { "difference" })
    })
}

fn arithmetic(a: &Value, b: &Value, apply: fn(Decimal, Decimal) -> Option<Decimal>) -> Result<Value, Fault> {
    if a.is_empty() || b.is_empty() {
        return Ok(Null);
    }
    let cause =
        || format!("with {} and {}, it divides by zero or has over 28 digits", a.quoted(), b.quoted());
    Ok(apply(a.number()?, b.number()?).ok_or_else(cause)?.into())
}
