//! Infers the [type](crate::field_types) of an expression's values from the types of the fields
//! that it reads. The result is `None` if the type depends on the data.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML). A *type* here is an Arrow data type. A decimal's *scale* is its
//! number of digits after the point, and a field's *path* is its name followed by the names of any
//! nested fields.
//!
//! `typed` wraps a data type in an unnamed Arrow field. `instant` is the type of a UTC timestamp,
//! and `Double` says whether a fraction may be rounded to an `f64`. `number_from` gives
//! the type of a number that is computed from two operands, given a function that combines their
//! scales.

use arrow_schema::{DataType, Field, FieldRef};
use cel::common::ast::operators as names;

use super::functions::TEXT_FUNCTIONS;
use super::operators::{Operator, TextHint};
use super::tree::Node;
use crate::field_types::{
    DEFAULT_SCALE, Double, common_type, decimal, duration, instant, is_date_or_timestamp,
    is_duration, literal, member_type, number_from, typed,
};
use crate::value::Value;

/// A function that returns the type of the field at a path.
pub(super) type FieldTypes<'a> = &'a dyn Fn(&[String]) -> Option<FieldRef>;

pub(super) fn type_of(node: &Node, fields: FieldTypes<'_>) -> Option<FieldRef> {
    let common_to = |nodes: &[Node]| {
        nodes
            .iter()
            .try_fold(typed(DataType::Null), |common, node| {
                common_type(common, type_of(node, fields)?)
            })
    };
    let data_type = match node {
        Node::Field(path) => return fields(path),
        Node::Constant(Value::Number(number)) if number.scale() > 0 => {
            return Some(literal(*number));
        }
        Node::Constant(Value::Number(_)) => DataType::Int64,
        Node::Constant(Value::Float(_)) => return Some(Double::Inferred.field()),
        Node::Constant(Value::Text(..)) => DataType::Utf8View,
        Node::Constant(Value::Null) => DataType::Null,
        Node::Constant(Value::Bool(_))
        | Node::Has(..)
        | Node::Logical { .. }
        | Node::Matches(..) => DataType::Boolean,
        Node::Member(parent, name) => return member_type(type_of(parent, fields)?, Some(name)),
        Node::Conditional(operands) => return common_to(&operands[1..]),
        Node::Coalesce(arguments) => return common_to(arguments),
        Node::Binary(operator, hint, operands) => {
            return type_of_operator(*operator, *hint, operands, fields);
        }
        Node::Call(function, arguments) => return type_of_call(function.name, arguments, fields),
        _ => return None,
    };
    Some(typed(data_type))
}

fn type_of_operator(
    operator: Operator,
    hint: TextHint,
    [a, b]: &[Node; 2],
    fields: FieldTypes<'_>,
) -> Option<FieldRef> {
    let number =
        |scale: fn(i8, i8) -> i8| number_from(&*type_of(a, fields)?, &*type_of(b, fields)?, scale);
    match operator {
        Operator::Equals | Operator::NotEquals | Operator::Order(_) | Operator::In => {
            Some(typed(DataType::Boolean))
        }
        // With a hint in the syntax that an operand is text, `+` joins text.
        Operator::Add if hint != TextHint::None => Some(typed(DataType::Utf8View)),
        Operator::Add | Operator::Subtract => {
            let is_field = matches!(b, Node::Field(_));
            let [a, b] = [a, b].map(|node| type_of(node, fields));
            let count = |test: fn(&Field) -> bool| {
                [&a, &b]
                    .into_iter()
                    .flatten()
                    .filter(|field| test(field))
                    .count()
            };
            match count(is_duration) {
                2 => Some(duration()),
                1 => Some(instant()),
                _ if count(is_date_or_timestamp) > 0 => {
                    // The difference of two texts has a numeric or unknown type, but may be a duration.
                    let may_be_duration = b.map_or(!is_field, |b| b.data_type().is_numeric());
                    (matches!(operator, Operator::Subtract) && !may_be_duration).then(duration)
                }
                _ => number_from(&*a?, &*b?, i8::max),
            }
        }
        Operator::Remainder => number(i8::max),
        // A product's scale is the sum of its operands' scales. But `DEFAULT_SCALE` is only a
        // generous guess for numbers that come from text, so nothing is added to it.
        Operator::Multiply => number(|a, b| {
            if a.max(b) == DEFAULT_SCALE {
                DEFAULT_SCALE
            } else {
                a + b
            }
        }),
        Operator::Divide => {
            let operand = |node| type_of(node, fields).unwrap_or(typed(DataType::Null));
            Some(match Double::computed_from(&operand(a), &operand(b)) {
                Double::FromDeclared => Double::FromDeclared.field(),
                _ => Double::Quotient.field(),
            })
        }
        Operator::Index => {
            let name = match b {
                Node::Constant(key) => Some(key.text()),
                _ => None,
            };
            member_type(type_of(a, fields)?, name.as_deref())
        }
    }
}

fn type_of_call(name: &str, arguments: &[Node], fields: FieldTypes<'_>) -> Option<FieldRef> {
    let first = || type_of(arguments.first()?, fields);
    let data_type = match (name, arguments) {
        // `dyn` returns its argument. It wraps the value of a job file's variable, `${NAME}`.
        ("dyn", _) => return first(),
        ("timestamp" | "timestamp_ms" | "parseTime", _) => return Some(instant()),
        ("duration", _) => return Some(duration()),
        ("round", [_, Node::Constant(decimals)]) => {
            return Some(decimal(decimals.number().ok()?.try_into().ok()?));
        }
        ("decimal", _) => {
            let exact =
                first().filter(|field| matches!(field.data_type(), DataType::Decimal128(..)));
            return Some(exact.unwrap_or(decimal(DEFAULT_SCALE)));
        }
        ("abs" | names::NEGATE, _) => {
            let field = first()?;
            return number_from(&field, &field, i8::max);
        }
        ("split", _) => DataType::new_list(DataType::Utf8View, true),
        ("double", _) => DataType::Float64,
        ("int" | "size", _) | ("round", [_]) => DataType::Int64,
        (
            "bool"
            | "isNumber"
            | "isTime"
            | "isJson"
            | "contains"
            | "startsWith"
            | "endsWith"
            | names::LOGICAL_NOT,
            _,
        ) => DataType::Boolean,
        // These functions give a part of a time, as `getMonth` does.
        _ if name.starts_with("get") => DataType::Int64,
        _ if name == "string" || TEXT_FUNCTIONS.contains(&name) => DataType::Utf8View,
        _ => return None,
    };
    Some(typed(data_type))
}
