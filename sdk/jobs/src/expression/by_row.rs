//! Evaluates an expression for one row. This module defines what an expression means, and which
//! error it gives. [`by_column`](super::by_column) gets the same values faster.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML). Its syntax is that of CEL, the Common Expression Language. A CEL
//! *macro*, such as `all` or `map`, loops over a list, and has local variables. A value is *empty*
//! if it is null or empty text.

use super::EvalError;
use super::operators::get_member;
use super::tree::{Comprehension, Node};
use crate::errors::unknown_name;
use crate::table::RowView;
use crate::value::Value;
use crate::value::row::Row;

/// The values that a node can read: the row, and the local variables of enclosing macros.
pub(super) struct Frame<'a> {
    row: RowView<'a>,
    /// The innermost local variable.
    local: Option<LocalVariable<'a>>,
}

/// One link in the chain of local variables.
#[derive(Clone, Copy)]
struct LocalVariable<'a> {
    value: &'a Value,
    /// The frame that holds the variables further out.
    outer: &'a Frame<'a>,
}

/// Turns the error for a missing field or item into null.
fn null_if_missing(result: Result<Value, EvalError>) -> Result<Value, EvalError> {
    match result {
        Err(EvalError::Missing(_)) => Ok(Value::Null),
        other => other,
    }
}

impl<'a> Frame<'a> {
    /// Returns a frame that has no local variables.
    pub(super) fn new(row: RowView<'a>) -> Self {
        Self { row, local: None }
    }

    /// Returns a frame that has one more local variable.
    fn with_local(&'a self, value: &'a Value) -> Self {
        Self {
            row: self.row,
            local: Some(LocalVariable { value, outer: self }),
        }
    }

    pub(super) fn evaluate(&self, node: &Node) -> Result<Value, EvalError> {
        let value = match node {
            Node::Constant(value) => value.clone(),
            Node::Field(path) => self.field(path)?,
            Node::Local(levels_out) => {
                let mut locals = std::iter::successors(self.local, |local| local.outer.local);
                locals
                    .nth(*levels_out)
                    .map_or(Value::Null, |local| local.value.clone())
            }
            Node::Member(parent, name) => get_member(&self.evaluate(parent)?, name)?.clone(),
            Node::Has(parent, name) => self.has(parent, name)?.into(),
            Node::List(items) => Value::List(self.evaluate_all(items)?.into()),
            Node::Map(entries) => {
                let mut row = Row::default();
                for [key, value] in entries {
                    row.set(&self.evaluate(key)?.text(), self.evaluate(value)?);
                }
                row.into()
            }
            Node::Comprehension(comprehension) => self.comprehension(comprehension)?,
            // `hint` is the evidence in the syntax that an operand is text and not a number.
            Node::Binary(operator, hint, operands) => {
                let [left, right] = &**operands;
                operator.apply(&self.evaluate(left)?, &self.evaluate(right)?, *hint)?
            }
            Node::Conditional(operands) => {
                let [condition, if_true, if_false] = &**operands;
                // An empty condition counts as false.
                let is_true = self.evaluate(condition)?.to_bool()? == Some(true);
                self.evaluate(if is_true { if_true } else { if_false })?
            }
            Node::Logical {
                deciding_value,
                operands,
            } => self.short_circuit(operands, *deciding_value)?,
            Node::Coalesce(arguments) => self.coalesce(arguments)?,
            Node::Matches(text, pattern) => pattern.is_match(&self.evaluate(text)?.text()).into(),
            Node::Capture(text, pattern) => pattern.capture(&self.evaluate(text)?),
            Node::Call(function, arguments) => {
                (function.implementation)(&self.evaluate_all(arguments)?)?
            }
        };
        Ok(value)
    }

    fn evaluate_all(&self, nodes: &[Node]) -> Result<Vec<Value>, EvalError> {
        nodes.iter().map(|node| self.evaluate(node)).collect()
    }

    /// Returns the field at `path`, which is a field's name followed by the names of any nested
    /// fields. The empty path gives the whole row.
    fn field(&self, path: &[String]) -> Result<Value, EvalError> {
        let Some((first, nested_names)) = path.split_first() else {
            return Ok(self.row.to_row().into());
        };
        let Some(mut value) = self.row.get(first) else {
            return Err(EvalError::Missing(unknown_name(
                "field",
                first,
                self.row.to_row().names(),
            )));
        };
        for name in nested_names {
            value = get_member(&value, name)?.clone();
        }
        Ok(value)
    }

    /// Evaluates `has(parent.name)`, which tests whether a field exists.
    fn has(&self, parent: &Node, name: &str) -> Result<bool, EvalError> {
        if matches!(parent, Node::Field(path) if path.is_empty()) {
            return Ok(self.row.get(name).is_some());
        }
        match null_if_missing(self.evaluate(parent))? {
            Value::Map(row) => Ok(row.get(name).is_some()),
            _ => Ok(false),
        }
    }

    /// Returns the first argument that is neither missing nor empty.
    fn coalesce(&self, arguments: &[Node]) -> Result<Value, EvalError> {
        for argument in arguments {
            let value = null_if_missing(self.evaluate(argument))?;
            if !value.is_empty() {
                return Ok(value);
            }
        }
        Ok(Value::Null)
    }

    /// Evaluates `&&` or `||`.
    ///
    /// As in CEL, an operand that equals `deciding_value` (false for `&&`, true for `||`) decides
    /// the result, even if another operand gives an error. If no operand decides, the result is the
    /// first error, or else null if any operand is empty.
    fn short_circuit(&self, operands: &[Node], deciding_value: bool) -> Result<Value, EvalError> {
        let mut first_error = None;
        let mut has_empty_operand = false;
        for operand in operands {
            match self
                .evaluate(operand)
                .and_then(|value| Ok(value.to_bool()?))
            {
                Ok(Some(boolean)) if boolean == deciding_value => return Ok(boolean.into()),
                Ok(Some(_)) => {}
                Ok(None) => has_empty_operand = true,
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        match first_error {
            Some(error) => Err(error),
            None if has_empty_operand => Ok(Value::Null),
            None => Ok(Value::Bool(!deciding_value)),
        }
    }

    /// Evaluates the loop that a macro has been turned into. The loop folds a list's items into an
    /// accumulator: `step` gives the next accumulator for as long as `condition` is not false.
    fn comprehension(&self, parts: &Comprehension) -> Result<Value, EvalError> {
        // Each iteration of the macros `map` and `filter` appends to the accumulator, which would
        // copy the list each time. To keep the cost linear, the accumulator keeps its initial
        // value, a list of no items, during the loop, and the items are collected in `appended`.
        let mut accumulator = self.evaluate(&parts.initial)?;
        let builds_list = matches!(accumulator, Value::List(_));
        let mut appended = Vec::new();
        for item in self.evaluate(&parts.list)?.items()?.iter() {
            let accumulator_frame = self.with_local(&accumulator);
            let item_frame = accumulator_frame.with_local(item);
            if item_frame.evaluate(&parts.condition)? == Value::Bool(false) {
                break;
            }
            match item_frame.evaluate(&parts.step)? {
                Value::List(items) if builds_list => appended.extend_from_slice(&items),
                next => accumulator = next,
            }
        }
        if builds_list {
            accumulator = Value::List(appended.into());
        }
        self.with_local(&accumulator).evaluate(&parts.result)
    }
}
