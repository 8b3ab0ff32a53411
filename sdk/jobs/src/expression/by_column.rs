//! Evaluates an expression for many rows at once, a column at a time. An *expression* is a formula
//! over a row's fields, such as `price * count`, in a job file (a pipeline written in YAML).
//!
//! Every part of the expression is evaluated for every row. If any row gives an error, the result
//! is `None`, and the caller evaluates the rows [one at a time](super::by_row) to find out whether
//! the whole expression fails. The whole expression can still succeed, as when the error is in the
//! branch of `? :` that the row does not take.
//!
//! A [kernel](super::kernels) is a loop that is specialized for one operation on whole columns. A
//! part of the expression that has no kernel for its columns calls the single-row implementation
//! for each row in turn.
//!
//! A `Selection` is some of the rows of one `RowBatch`, a group of rows that is stored by column. A
//! field's *path* is its name followed by the names of any nested fields.

use smallvec::SmallVec;

use super::by_row::Frame;
use super::kernels;
use super::operators::get_member;
use super::tree::Node;
use crate::table::{Column, Selection};
use crate::value::Value;
use crate::verbatim::decoded;

/// The evaluation of an expression for some rows.
#[derive(Clone, Copy)]
pub(super) struct ColumnFrame<'a> {
    rows: &'a Selection<'a>,
    /// Whether a field that a row lacks gives null instead of an error, as in an argument of
    /// `coalesce`.
    allows_missing: bool,
}

impl<'a> ColumnFrame<'a> {
    pub(super) fn new(rows: &'a Selection<'a>) -> Self {
        Self {
            rows,
            allows_missing: false,
        }
    }

    pub(super) fn evaluate(self, node: &Node) -> Option<Column> {
        let len = self.rows.len();
        // The frame for this node's operands, in which a missing field is an error again.
        let inner = Self::new(self.rows);
        match node {
            Node::Constant(value) => Some(Column::Constant(value.clone())),
            Node::Field(path) => self.field(path).or_else(|| self.each_row(node)),
            Node::Member(parent, name) => self.member(&inner.evaluate(parent)?, name),
            Node::List(items) => self.apply(&inner.evaluate_all(items)?, |items| {
                Some(Value::List(items.into()))
            }),
            // `hint` is the evidence in the syntax that an operand is text and not a number.
            Node::Binary(operator, hint, operands) => {
                let [left, right] = &**operands;
                let operands = [inner.evaluate(left)?, inner.evaluate(right)?];
                kernels::binary(*operator, *hint, &operands, len).or_else(|| {
                    self.apply(&operands, |values| {
                        operator.apply(&values[0], &values[1], *hint).ok()
                    })
                })
            }
            Node::Conditional(operands) => {
                self.apply(&inner.evaluate_all(&**operands)?, |values| {
                    let is_true = values[0].to_bool().ok()? == Some(true);
                    Some(values[if is_true { 1 } else { 2 }].clone())
                })
            }
            // `deciding_value` is false for `&&`, and true for `||`.
            Node::Logical {
                deciding_value,
                operands,
            } => kernels::logical(*deciding_value, &inner.evaluate_all(operands)?, len),
            // `coalesce` gives its first argument that is neither missing, null nor empty text.
            Node::Coalesce(arguments) => {
                let optional = Self {
                    allows_missing: true,
                    ..self
                };
                self.apply(&optional.evaluate_all(arguments)?, |values| {
                    Some(
                        values
                            .iter()
                            .find(|value| !value.is_empty())
                            .cloned()
                            .unwrap_or(Value::Null),
                    )
                })
            }
            Node::Matches(text, pattern) => {
                Some(kernels::test_text(&inner.evaluate(text)?, len, |text| {
                    pattern.is_match(text)
                }))
            }
            Node::Capture(text, pattern) => self.apply(&[inner.evaluate(text)?], |values| {
                Some(pattern.capture(&values[0]))
            }),
            Node::Call(function, arguments) => {
                let arguments = inner.evaluate_all(arguments)?;
                kernels::call(function.name, &arguments, len).or_else(|| {
                    self.apply(&arguments, |values| (function.implementation)(values).ok())
                })
            }
            Node::Has(..) | Node::Map(_) | Node::Comprehension(_) | Node::Local(_) => {
                self.each_row(node)
            }
        }
    }

    fn evaluate_all(self, nodes: &[Node]) -> Option<Vec<Column>> {
        nodes.iter().map(|node| self.evaluate(node)).collect()
    }

    /// Evaluates a node for one row after another.
    fn each_row(self, node: &Node) -> Option<Column> {
        let values =
            (0..self.rows.len()).map(|row| Frame::new(self.rows.row(row)).evaluate(node).ok());
        Some(Column::from_values(values.collect::<Option<_>>()?))
    }

    /// Applies a function to the values that the columns have in each row.
    fn apply(
        self,
        columns: &[Column],
        function: impl Fn(&[Value]) -> Option<Value>,
    ) -> Option<Column> {
        let mut arguments: SmallVec<[Value; 3]> = SmallVec::new();
        let mut result_at = |row: usize| {
            arguments.clear();
            arguments.extend(columns.iter().map(|column| column.value(row)));
            function(&arguments)
        };
        if columns
            .iter()
            .all(|column| matches!(column, Column::Constant(_)))
        {
            return result_at(0).map(Column::Constant);
        }
        let mut results = Vec::with_capacity(self.rows.len());
        for row in 0..self.rows.len() {
            results.push(result_at(row)?);
        }
        Some(Column::from_values(results))
    }

    /// Returns the column of the field at `path`.
    fn field(self, path: &[String]) -> Option<Column> {
        let (first, nested_names) = path.split_first()?;
        let batch = self.rows.batch;
        // A batch has `records` if it holds each row as a map, as for JSON input. `pick` keeps only
        // the selected rows of a column.
        let mut column = match (batch.column(first), &batch.records) {
            (Some(column), _) => self.present(self.rows.pick(column))?,
            (None, Some(records)) => self.member(&self.rows.pick(records), first)?,
            (None, None) => return self.allows_missing.then_some(Column::Constant(Value::Null)),
        };
        for name in nested_names {
            column = self.member(&column, name)?;
        }
        Some(column)
    }

    /// Returns the column of a field, unless a row lacks the field and that is an error.
    fn present(self, column: Column) -> Option<Column> {
        match &column {
            // In a JSON column, an Arrow null means that the row lacks the field.
            Column::Json(..) if column.nulls().is_some_and(|absent| absent.null_count() > 0) => {
                self.allows_missing.then_some(column)
            }
            _ => Some(column),
        }
    }

    /// Returns the column of the field `name` within `parent`.
    fn member(self, parent: &Column, name: &str) -> Option<Column> {
        // A `Nested` column refers to rows of another batch, such as the right side of a join.
        if let Column::Nested(batch, positions) = parent
            && let Some(column) = batch
                .column(name)
                .filter(|column| !matches!(column, Column::Json(..)))
        {
            return Some(column.take(positions));
        }
        let member_of = |parent: &Value| match parent {
            Value::Map(row) => row
                .get(name)
                .cloned()
                .or(self.allows_missing.then_some(Value::Null)),
            other => get_member(other, name).ok().cloned(),
        };
        if let Column::Constant(parent) = parent {
            return member_of(parent).map(Column::Constant);
        }
        // The member keeps its stored form, in case it is only passed on.
        let members = (0..self.rows.len()).map(|row| match parent.verbatim(row) {
            encoded @ Value::Verbatim(_) => member_of(&decoded(&encoded)),
            parent => member_of(&parent),
        });
        Some(Column::from_values(members.collect::<Option<_>>()?))
    }
}
