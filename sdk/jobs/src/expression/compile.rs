//! Compiles CEL's syntax tree into [`Node`]s, and records which fields the expression reads.
//!
//! A field's *path* is its name followed by the names of any nested fields.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML). Its syntax is that of CEL, the Common Expression Language. A CEL
//! *macro*, such as `all` or `map`, loops over a list, and has local variables. An `IdedExpr` is a
//! node of the `cel` parser's syntax tree.

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, MapExpr, SelectExpr,
    operators as names,
};

use super::functions;
use super::operators::{Operator, TextHint};
use super::patterns::Pattern;
use super::tree::{Comprehension, Node};
use crate::value::Value;

/// The depth of the deepest syntax tree. Each operator of a chain such as `1+1+1` adds one level.
const MAX_TREE_DEPTH: usize = 100;
/// The identifier that stands for the whole row.
const WHOLE_ROW: &str = "row";

/// The state of compiling one expression.
#[derive(Default)]
pub(super) struct Compiler {
    /// The paths of the fields that a row must have.
    pub(super) required_paths: Vec<Vec<String>>,
    /// The paths of the fields that a row may lack.
    pub(super) optional_paths: Vec<Vec<String>>,
    /// The names of the local variables that are visible at the current node, innermost last.
    locals: Vec<String>,
    /// The depth of the current node.
    depth: usize,
    /// Whether the current node is within the function `has` (a test for a field) or `coalesce`
    /// (the first of several values that is present), where a field may be missing.
    fields_are_optional: bool,
}

/// Returns the text of a node that is a text literal.
fn text_literal(tree: &IdedExpr) -> Option<&str> {
    match &tree.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

/// Returns the text of a node that is a text literal or a job file's variable. A variable,
/// `${NAME}`, has been replaced with `dyn('value')` before parsing.
fn constant_text(tree: &IdedExpr) -> Option<&str> {
    match &tree.expr {
        Expr::Call(call) if call.func_name == "dyn" => text_literal(call.args.first()?),
        _ => text_literal(tree),
    }
}

/// Returns the strongest evidence in the syntax that one of an operator's operands is text. Every
/// field of a CSV file is text, so the operator needs that evidence to decide whether to treat a
/// value such as `12` as text or as a number.
fn text_hint<'a>(operands: impl IntoIterator<Item = &'a IdedExpr>) -> TextHint {
    let hints = operands.into_iter().map(|operand| match &operand.expr {
        Expr::Call(call) if call.func_name == names::ADD => text_hint(&call.args),
        Expr::Call(call) if call.func_name == "string" => TextHint::Explicit,
        Expr::Call(call) if functions::TEXT_FUNCTIONS.contains(&&*call.func_name) => {
            TextHint::Implicit
        }
        Expr::Literal(LiteralValue::String(_)) => TextHint::Implicit,
        _ => TextHint::None,
    });
    hints.max().unwrap_or(TextHint::None)
}

impl Compiler {
    /// Returns the path of a node that only names a field, such as `a`, `a.b` or `a["b"]`. The path
    /// of the whole row is empty.
    pub(super) fn field_path(&self, tree: &IdedExpr) -> Option<Vec<String>> {
        match &tree.expr {
            Expr::Ident(name) if self.locals.contains(name) => None,
            Expr::Ident(name) if name == WHOLE_ROW => Some(Vec::new()),
            Expr::Ident(name) => Some(vec![name.clone()]),
            // A selection with the flag `test` is `has(…)`, which does not give the field's value.
            Expr::Select(select) if !select.test => {
                self.member_path(&select.operand, &select.field)
            }
            Expr::Call(call) if call.func_name == names::INDEX => {
                self.member_path(call.args.first()?, text_literal(call.args.get(1)?)?)
            }
            _ => None,
        }
    }

    /// Returns the path of the field `name` within `parent`, if `parent` only names a field.
    fn member_path(&self, parent: &IdedExpr, name: &str) -> Option<Vec<String>> {
        let mut path = self.field_path(parent)?;
        path.push(name.into());
        Some(path)
    }

    /// Compiles a node and everything under it.
    pub(super) fn compile(&mut self, tree: &IdedExpr) -> Result<Node, String> {
        self.depth += 1;
        if self.depth > MAX_TREE_DEPTH {
            return Err(format!(
                "the expression is nested more than {MAX_TREE_DEPTH} deep; compute it in several \
                 steps"
            ));
        }
        let compiled = self.compile_node(tree);
        self.depth -= 1;
        compiled
    }

    fn compile_all<'a>(
        &mut self,
        trees: impl IntoIterator<Item = &'a IdedExpr>,
    ) -> Result<Vec<Node>, String> {
        trees.into_iter().map(|tree| self.compile(tree)).collect()
    }

    /// Compiles a node, and records the fields that it reads as optional.
    fn compile_optional(&mut self, tree: &IdedExpr) -> Result<Node, String> {
        let were_optional = self.fields_are_optional;
        self.fields_are_optional = true;
        let compiled = self.compile(tree);
        self.fields_are_optional = were_optional;
        compiled
    }

    fn compile_node(&mut self, tree: &IdedExpr) -> Result<Node, String> {
        if let Some(path) = self.field_path(tree) {
            self.record(path.clone());
            return Ok(Node::Field(path));
        }
        match &tree.expr {
            Expr::Literal(literal) => literal_value(literal).map(Node::Constant),
            // An identifier that is not a field is a local variable.
            Expr::Ident(name) => {
                let levels_out = self.locals.iter().rev().position(|local| local == name);
                Ok(Node::Local(levels_out.unwrap_or_default()))
            }
            Expr::Select(select) if select.test => self.compile_has(select),
            Expr::Select(select) => Ok(Node::Member(
                self.compile(&select.operand)?.into(),
                select.field.clone(),
            )),
            Expr::List(list) => self.compile_all(&list.elements).map(Node::List),
            Expr::Map(map) => self.compile_map(map),
            Expr::Comprehension(comprehension) => self.compile_comprehension(comprehension),
            Expr::Call(call) => self.compile_call(call),
            Expr::Struct(_) | Expr::Unspecified => {
                Err("CEL's message syntax, `Name{…}`, is not supported".into())
            }
        }
    }

    /// Records that the expression reads the field at `path`.
    fn record(&mut self, path: Vec<String>) {
        if self.fields_are_optional {
            self.optional_paths.push(path);
        } else {
            self.required_paths.push(path);
        }
    }

    /// Compiles `has(parent.name)`, which the parser gives as a selection with the flag `test`.
    fn compile_has(&mut self, select: &SelectExpr) -> Result<Node, String> {
        let parent = match self.member_path(&select.operand, &select.field) {
            // Record only the tested field as used. Compiling the parent would mark all of the
            // parent's fields as used.
            Some(mut path) => {
                self.optional_paths.push(path.clone());
                path.pop();
                Node::Field(path)
            }
            None => self.compile_optional(&select.operand)?,
        };
        Ok(Node::Has(parent.into(), select.field.clone()))
    }

    /// Compiles a map literal such as `{"a": 1}`.
    fn compile_map(&mut self, map: &MapExpr) -> Result<Node, String> {
        let mut entries = Vec::new();
        for entry in &map.entries {
            if let EntryExpr::MapEntry(entry) = &entry.expr {
                entries.push([self.compile(&entry.key)?, self.compile(&entry.value)?]);
            }
        }
        Ok(Node::Map(entries))
    }

    /// Compiles the loop that a macro has been turned into.
    fn compile_comprehension(&mut self, tree: &ComprehensionExpr) -> Result<Node, String> {
        let list = self.compile(&tree.iter_range)?;
        let initial = self.compile(&tree.accu_init)?;
        self.locals.push(tree.accu_var.clone());
        let result = self.compile(&tree.result)?;
        self.locals.push(tree.iter_var.clone());
        let condition = self.compile(&tree.loop_cond)?;
        let step = self.compile(&tree.loop_step)?;
        self.locals.truncate(self.locals.len() - 2);
        Ok(Node::Comprehension(Box::new(Comprehension {
            list,
            initial,
            condition,
            step,
            result,
        })))
    }

    /// Compiles a function call or an operator. The parser gives an operator as a call too.
    fn compile_call(&mut self, call: &CallExpr) -> Result<Node, String> {
        let name = &*call.func_name;
        // `a.f(b)` is the same as `f(a, b)`.
        let trees: Vec<&IdedExpr> = call
            .target
            .as_deref()
            .into_iter()
            .chain(&call.args)
            .collect();
        if let (Some(operator), [left, right]) = (Operator::named(name), &trees[..]) {
            let operands = [self.compile(left)?, self.compile(right)?];
            return Ok(Node::Binary(operator, text_hint(trees), operands.into()));
        }
        let node = match (name, &trees[..]) {
            ("coalesce", _) => {
                let arguments = trees.iter().map(|tree| self.compile_optional(tree));
                Node::Coalesce(arguments.collect::<Result<_, _>>()?)
            }
            (names::CONDITIONAL, [condition, if_true, if_false]) => Node::Conditional(
                [
                    self.compile(condition)?,
                    self.compile(if_true)?,
                    self.compile(if_false)?,
                ]
                .into(),
            ),
            (names::LOGICAL_AND | names::LOGICAL_OR, _) => Node::Logical {
                deciding_value: name == names::LOGICAL_OR,
                operands: self.compile_all(trees)?,
            },
            ("matches", [text, pattern]) => {
                Node::Matches(self.compile(text)?.into(), compile_pattern(name, pattern)?)
            }
            ("capture", [text, pattern]) => {
                Node::Capture(self.compile(text)?.into(), compile_pattern(name, pattern)?)
            }
            _ => {
                let arguments = self.compile_all(trees.iter().copied())?;
                let function = functions::find(name, arguments.len())?;
                let constants: Vec<_> = trees.into_iter().map(constant_text).collect();
                function.check_constant_arguments(&constants)?;
                Node::Call(function, arguments)
            }
        };
        Ok(node)
    }
}

fn literal_value(literal: &LiteralValue) -> Result<Value, String> {
    let value = match literal {
        LiteralValue::Null => Value::Null,
        LiteralValue::Boolean(boolean) => (*boolean.inner()).into(),
        LiteralValue::Int(number) => (*number.inner()).into(),
        LiteralValue::UInt(number) => (*number.inner()).into(),
        // A literal such as `0.1` is an exact decimal.
        LiteralValue::Double(number) => Value::from(*number.inner()).to_numeric()?,
        LiteralValue::String(text) => text.inner().into(),
        LiteralValue::Bytes(_) => return Err("bytes are not supported".into()),
    };
    Ok(value)
}

/// Compiles the regular expression that `matches` or `capture` is given. A pattern is compiled
/// once, so it must be a constant.
fn compile_pattern(function: &str, pattern: &IdedExpr) -> Result<Pattern, String> {
    match constant_text(pattern) {
        Some(pattern) => Pattern::new(pattern),
        None => Err(format!(
            "the pattern of `{function}` must be text within quotes"
        )),
    }
}
