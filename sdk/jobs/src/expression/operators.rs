//! The binary operators of expressions, and access to fields. An *expression* is a formula over a
//! row's fields, such as `price * count`, in a job file (a pipeline written in YAML). Its syntax is
//! that of CEL, the Common Expression Language.
//!
//! Every field of a CSV file is text, so an operator must decide whether text stands for itself, a
//! number or a time. A [`TextHint`] from the expression's syntax guides that decision. A *quantity*
//! is a number, a time or a duration.
//!
//! A value is *empty* if it is null or empty text. Text carries the locale of its input. A *locale*
//! is an input's conventions for numbers and times: its decimal separator, its order of day and
//! month, and its time zone.

use std::cmp::Ordering;

use cel::common::ast::operators as names;
use panewise::io::{Locale, TextType};
use panewise::time::Timestamp;
use rust_decimal::Decimal;

use super::EvalError;
use crate::errors::unknown_name;
use crate::value::Value;
use crate::value::Value::{Bool, Duration, Float, List, Map, Null, Number, Text, Time};
use crate::value::key::{KeyRule, is_uuid};
use crate::value::quantity::{MIN_PRECISE_DECIMAL, to_float};

/// The evidence in an expression's syntax that an operand is text, from weakest to strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TextHint {
    /// The syntax gives no evidence, as when both operands are fields.
    None,
    /// An operand is a text literal, or the result of a text function such as `trim`. `+` then
    /// joins text, and `==` does not compare two texts as numbers. Two texts may still be compared
    /// as times, and `<`, `<=`, `>` and `>=` may still compare them as numbers.
    Implicit,
    /// An operand is the result of `string(…)`, so two texts are compared only as text.
    Explicit,
}

/// The results of comparing two operands for which an operator is true. For `<=`, `strict` is
/// `Less` and `or_equal` is true.
#[derive(Clone, Copy)]
pub(super) struct AcceptedOrders {
    strict: Ordering,
    or_equal: bool,
}

impl AcceptedOrders {
    #[inline]
    pub(super) fn contains(self, order: Ordering) -> bool {
        order == self.strict || (self.or_equal && order.is_eq())
    }
}

/// A binary operator.
#[derive(Clone, Copy)]
pub(super) enum Operator {
    Equals,
    NotEquals,
    /// `<`, `<=`, `>` or `>=`.
    Order(AcceptedOrders),
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    In,
    /// `container[index]`.
    Index,
}

impl Operator {
    /// Returns the operator that the parser calls `name`, if there is such an operator.
    pub(super) fn named(name: &str) -> Option<Self> {
        let order = |strict, or_equal| Self::Order(AcceptedOrders { strict, or_equal });
        Some(match name {
            names::EQUALS => Self::Equals,
            names::NOT_EQUALS => Self::NotEquals,
            names::LESS => order(Ordering::Less, false),
            names::LESS_EQUALS => order(Ordering::Less, true),
            names::GREATER => order(Ordering::Greater, false),
            names::GREATER_EQUALS => order(Ordering::Greater, true),
            names::ADD => Self::Add,
            names::SUBSTRACT => Self::Subtract,
            names::MULTIPLY => Self::Multiply,
            names::DIVIDE => Self::Divide,
            names::MODULO => Self::Remainder,
            names::IN => Self::In,
            names::INDEX => Self::Index,
            _ => return None,
        })
    }

    pub(super) fn apply(self, a: &Value, b: &Value, hint: TextHint) -> Result<Value, EvalError> {
        match self {
            Self::Equals => Ok(equal(a, b, hint)?.into()),
            Self::NotEquals => Ok((!equal(a, b, hint)?).into()),
            Self::Order(accepted) => compare(a, b, hint, accepted),
            Self::Add => plus(a, b, hint),
            Self::Subtract => Ok(add_quantities(a, b, -1)?),
            Self::Multiply => arithmetic(a, b, Decimal::checked_mul, |a, b| a * b),
            Self::Divide => arithmetic(
                a,
                b,
                |a, b| Some(a.checked_div(b)?.normalize()),
                |a, b| a / b,
            ),
            Self::Remainder => arithmetic(a, b, Decimal::checked_rem, |a, b| a % b),
            Self::In => is_in(a, b, hint),
            Self::Index => get_by_index(a, b),
        }
    }
}

/// Evaluates `parent.name`. Any field of null is null.
pub(super) fn get_member<'a>(parent: &'a Value, name: &str) -> Result<&'a Value, EvalError> {
    match parent {
        Map(row) => row
            .get(name)
            .ok_or_else(|| EvalError::Missing(unknown_name("field", name, row.names()))),
        Null => Ok(parent),
        Text(text, ..) if text.trim_start().starts_with('{') => Err(format!(
            "{} is text, and so has no field `{name}`; read it with `parseJson(FIELD)`",
            parent.quoted()
        )
        .into()),
        _ => Err(format!("{} has no fields, and so no `{name}`", parent.quoted()).into()),
    }
}

/// Evaluates `container[index]`, which is an item of a list or a field of a map.
fn get_by_index(container: &Value, index: &Value) -> Result<Value, EvalError> {
    let List(items) = container else {
        return get_member(container, &index.text()).cloned();
    };
    let position = usize::try_from(index.number()?).ok();
    match position.and_then(|position| items.get(position)) {
        Some(item) => Ok(item.clone()),
        None => Err(EvalError::Missing(format!(
            "a list of length {} has no item {}",
            items.len(),
            index.quoted()
        ))),
    }
}

/// Evaluates `wanted in container`. The items count as text literals, so two texts are not compared
/// as numbers. Every item is compared, even after a match, so that whether there is an error does
/// not depend on the order of the items.
fn is_in(wanted: &Value, container: &Value, hint: TextHint) -> Result<Value, EvalError> {
    let hint = hint.max(TextHint::Implicit);
    let mut is_found = false;
    for item in container.items()?.iter() {
        if equal(wanted, item, hint)? {
            is_found = true;
        }
    }
    Ok(is_found.into())
}

/// Evaluates `a == b`.
///
/// Text that is compared with a number or a time must convert to that type. Otherwise the
/// comparison fails, so that `2,5` is not silently unequal to 2.5.
fn equal(a: &Value, b: &Value, hint: TextHint) -> Result<bool, String> {
    match (a, b) {
        _ if a.is_empty() || b.is_empty() => Ok(a.is_empty() && b.is_empty()),
        (Text(a_text, _, _), Text(b_text, _, _)) if a_text == b_text => Ok(true),
        (Text(..), Text(..)) if hint == TextHint::Explicit => Ok(false),
        (Text(a, ..), Text(b, ..)) if is_uuid(a) => Ok(a.eq_ignore_ascii_case(b)),
        // A literal stands for a value of the other operand's type.
        (Text(..), Text(..)) if hint == TextHint::Implicit && has_time_of_day(a, b) => {
            Ok(a.time_of_day()? == b.time_of_day()?)
        }
        // Different texts can still be the same number or time, as `1.5` and `1.50` are.
        // `spelled_number` and `spelled_time` parse text, but give `None` for a likely identifier
        // such as `007`.
        (Text(..), Text(..)) => {
            if let Some(order) = order_times_of_day(a, b) {
                return Ok(order.is_eq());
            }
            if hint == TextHint::None
                && let (Some(a), Some(b)) = (a.spelled_number(), b.spelled_number())
            {
                return Ok(a == b);
            }
            // If one text is a time and the other only looks like a date, comparing them as times
            // reports why the other cannot be read.
            let are_times = match (a.spelled_time().is_some(), b.spelled_time().is_some()) {
                (true, true) => true,
                (true, false) => b.looks_like_date() && b.time().is_err(),
                (false, true) => a.looks_like_date() && a.time().is_err(),
                (false, false) => false,
            };
            Ok(are_times && order_quantities(a, b)? == Some(Ordering::Equal))
        }
        (Bool(_), _) | (_, Bool(_)) => Ok(a.to_bool()? == b.to_bool()?),
        (List(a_items), List(b_items)) => lists_equal(a_items, b_items, hint),
        (List(_) | Map(_), _) | (_, List(_) | Map(_)) => {
            // These values are equal if they would be the same grouping key in a `combine` step.
            let as_key = |value: &Value| {
                value
                    .clone()
                    .into_canonical()
                    .to_group_key(KeyRule::ByMeaning)
            };
            Ok(as_key(a) == as_key(b))
        }
        _ => Ok(order_quantities(a, b)? == Some(Ordering::Equal)),
    }
}

/// Returns whether an input declares either value to be a time of day.
fn has_time_of_day(a: &Value, b: &Value) -> bool {
    [a, b]
        .iter()
        .any(|value| matches!(value, Text(_, _, TextType::TimeOfDay)))
}

/// Orders two texts, if both are written as times of day.
fn order_times_of_day(a: &Value, b: &Value) -> Option<Ordering> {
    Some(a.spelled_time_of_day()?.cmp(&b.spelled_time_of_day()?))
}

/// Compares two lists item by item. An error in any pair of items fails the comparison, even after
/// an unequal pair.
fn lists_equal(a_items: &[Value], b_items: &[Value], hint: TextHint) -> Result<bool, String> {
    if a_items.len() != b_items.len() {
        return Ok(false);
    }
    let mut are_equal = true;
    for (a, b) in a_items.iter().zip(b_items) {
        if !equal(a, b, hint)? {
            are_equal = false;
        }
    }
    Ok(are_equal)
}

/// Converts `value` to a quantity in order to compare it with `other`. Text that has the default
/// locale, such as a literal, takes the time zone and the date order of `other`.
pub(super) fn quantity_to_compare(value: &Value, other: &Value) -> Result<Value, String> {
    match value {
        Text(text, locale, _) if *locale == Locale::default() => {
            let borrowed_locale = Locale {
                decimal_comma: false,
                ..other.locale()
            };
            Text(text.clone(), borrowed_locale, TextType::Plain).to_quantity()
        }
        _ => value.to_quantity(),
    }
}

/// Orders two values as quantities of the same type. Returns `None` if either value is empty.
fn order_quantities(a: &Value, b: &Value) -> Result<Option<Ordering>, String> {
    match (quantity_to_compare(a, b)?, quantity_to_compare(b, a)?) {
        (Null, _) | (_, Null) => Ok(None),
        (a_quantity, b_quantity) => match a_quantity.compare_quantity(&b_quantity) {
            // Times are compared in microseconds. Any further decimals in a time's text break ties.
            Some(order) => Ok(Some(
                order.then_with(|| a.extra_nanos().cmp(&b.extra_nanos())),
            )),
            None => Err(format!(
                "{} cannot be compared with {}",
                a.quoted(),
                b.quoted()
            )),
        },
    }
}

/// Evaluates `<`, `<=`, `>` or `>=`, whose result is null if either operand is empty.
fn compare(
    a: &Value,
    b: &Value,
    hint: TextHint,
    accepted: AcceptedOrders,
) -> Result<Value, EvalError> {
    let order = match (a, b, hint) {
        _ if a.is_empty() || b.is_empty() => None,
        (Text(a_text, _, _), Text(b_text, _, _), TextHint::Explicit) => Some(a_text.cmp(b_text)),
        _ if has_time_of_day(a, b) => Some(a.time_of_day()?.cmp(&b.time_of_day()?)),
        // Fields such as `23:30` and `1:05:00` may be race times, which would have the other order.
        (Text(a_text, ..), Text(b_text, ..), _)
            if order_times_of_day(a, b).is_some()
                && (hint == TextHint::Implicit
                    || a_text.matches(':').count() == b_text.matches(':').count()) =>
        {
            order_times_of_day(a, b)
        }
        (Text(a_text, _, _), Text(b_text, _, _), TextHint::Implicit)
            if quantity_to_compare(a, b).is_err() && quantity_to_compare(b, a).is_err() =>
        {
            Some(a_text.cmp(b_text))
        }
        _ => order_quantities(a, b)?,
    };
    Ok(order.map_or(Null, |order| accepted.contains(order).into()))
}

/// Evaluates `a + b`, which joins two lists, joins text if the syntax hints at text, and otherwise
/// adds quantities.
fn plus(a: &Value, b: &Value, hint: TextHint) -> Result<Value, EvalError> {
    if let (List(a_items), List(b_items)) = (a, b) {
        return Ok(List([&**a_items, b_items].concat().into()));
    }
    if hint != TextHint::None {
        let joined = a.text().into_owned() + &b.text();
        return Ok(Value::from(joined).with_locale_of([a, b]));
    }
    add_quantities(a, b, 1)
        .map_err(|cause| EvalError::Other(cause + "; to join text, write `string(a) + b`"))
}

/// Returns `a + b` if `sign` is 1, and `a - b` if `sign` is -1. The result is null if either
/// operand is empty.
fn add_quantities(a: &Value, b: &Value, sign: i64) -> Result<Value, String> {
    let add_micros = |a: i64, b: i64| a.checked_add(b.checked_mul(sign)?);
    let result = match (a.to_quantity()?, b.to_quantity()?, sign) {
        (Null, ..) | (_, Null, _) => Some(Null),
        (Number(a), Number(b), _) => {
            let sum = if sign == 1 {
                a.checked_add(b)
            } else {
                a.checked_sub(b)
            };
            sum.map(Number)
                .or_else(|| finite(to_float(a) + to_float(b) * sign as f64))
        }
        (a @ (Number(_) | Float(_)), b @ (Number(_) | Float(_)), _) => {
            finite(a.float()? + b.float()? * sign as f64)
        }
        (Time(time, zone), Duration(length), _) | (Duration(length), Time(time, zone), 1) => {
            add_micros(time.as_micros(), length).map(|sum| Time(Timestamp::from_micros(sum), zone))
        }
        (Time(a, _), Time(b, _), -1) => add_micros(a.as_micros(), b.as_micros()).map(Duration),
        (Duration(a), Duration(b), _) => add_micros(a, b).map(Duration),
        _ => None,
    };
    result.ok_or_else(|| {
        let operation = if sign == 1 { "sum" } else { "difference" };
        format!("{} and {} have no {operation}", a.quoted(), b.quoted())
    })
}

fn finite(float: f64) -> Option<Value> {
    float.is_finite().then(|| float.into())
}

/// Evaluates `*`, `/` or `%`, whose result is null if either operand is empty.
///
/// `on_decimals` returns `None` on overflow or division by zero. `on_floats` is used instead if an
/// operand or the result is too small or too large for a decimal.
fn arithmetic(
    a: &Value,
    b: &Value,
    on_decimals: fn(Decimal, Decimal) -> Option<Decimal>,
    on_floats: fn(f64, f64) -> f64,
) -> Result<Value, EvalError> {
    if a.is_empty() || b.is_empty() {
        return Ok(Null);
    }
    let result = match (a.to_numeric()?, b.to_numeric()?) {
        (Number(a), Number(b)) => match on_decimals(a, b) {
            // Only a result that has the most decimals possible can have been rounded. A product of
            // two long decimals can even have been rounded to zero.
            Some(result)
                if result.scale() == Decimal::MAX_SCALE
                    || (result.is_zero() && a.scale() + b.scale() > Decimal::MAX_SCALE) =>
            {
                let float = on_floats(to_float(a), to_float(b));
                // Below `MIN_PRECISE_DECIMAL`, a float has more significant digits than a decimal.
                let is_rounded = float.abs() < MIN_PRECISE_DECIMAL && float != to_float(result);
                Some(if is_rounded {
                    float.into()
                } else {
                    result.into()
                })
            }
            Some(result) => Some(Number(result)),
            None => finite(on_floats(to_float(a), to_float(b))),
        },
        (a, b) => finite(on_floats(a.float()?, b.float()?)),
    };
    let cause = match result {
        Some(result) => return Ok(result),
        None if b.float() == Ok(0.0) => format!("{} is divided by zero", a.quoted()),
        None => format!(
            "the result of {} and {} is too large",
            a.quoted(),
            b.quoted()
        ),
    };
    Err(cause.into())
}
