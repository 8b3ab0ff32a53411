//! The compiled form of an expression. An *expression* is a formula over a row's fields, such as
//! `price * count`, in a job file (a pipeline written in YAML). Its syntax is that of CEL, the
//! Common Expression Language.
//!
//! CEL's *macros* (`all`, `exists`, `exists_one`, `map` and `filter`) loop over a list. The parser
//! turns each into a *comprehension*, which has two local variables: the current item and an
//! accumulator.

use super::functions::Function;
use super::operators::{Operator, TextHint};
use super::patterns::Pattern;
use crate::value::Value;

/// An expression, or a part of an expression.
pub(super) enum Node {
    Constant(Value),
    /// The field at a path, which is a field's name followed by the names of any nested fields. The
    /// empty path is the whole row.
    Field(Vec<String>),
    /// A local variable. The number counts outwards from the innermost variable in scope, which is
    /// 0.
    Local(usize),
    /// `parent.name`, where the parent is not just a field.
    Member(Box<Node>, String),
    /// `has(parent.name)`, which tests whether a field exists.
    Has(Box<Node>, String),
    List(Vec<Node>),
    /// A map literal, with the key and the value of each entry.
    Map(Vec<[Node; 2]>),
    Comprehension(Box<Comprehension>),
    /// A binary operator. The hint is the evidence in the syntax that an operand is text, and not a
    /// number or a time.
    Binary(Operator, TextHint, Box<[Node; 2]>),
    /// `condition ? if_true : if_false`.
    Conditional(Box<[Node; 3]>),
    /// `&&` or `||`.
    Logical {
        /// The value of an operand that decides the result: false for `&&`, and true for `||`.
        deciding_value: bool,
        operands: Vec<Node>,
    },
    /// `coalesce(…)`, which gives its first argument that is neither missing, null nor empty text.
    Coalesce(Vec<Node>),
    /// `text.matches(pattern)`.
    Matches(Box<Node>, Pattern),
    /// `text.capture(pattern)`, which gives what the groups of a regular expression have matched.
    Capture(Box<Node>, Pattern),
    /// A call of an ordinary function, which evaluates all of its arguments.
    Call(&'static Function, Vec<Node>),
}

/// The loop that a macro has been turned into.
pub(super) struct Comprehension {
    pub(super) list: Node,
    /// The first value of the accumulator.
    pub(super) initial: Node,
    /// The test of whether the loop goes on.
    pub(super) condition: Node,
    /// The next value of the accumulator.
    pub(super) step: Node,
    /// The value of the macro, which is computed from the final accumulator.
    pub(super) result: Node,
}
