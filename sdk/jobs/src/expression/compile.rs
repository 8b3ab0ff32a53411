//! Compiles the syntax tree of an expression into closures, and records which fields it reads.
//!
//! CEL's *macros* (`all`, `exists`, `exists_one`, `map` and `filter`) loop over a list. The parser
//! turns each into a *comprehension*, which has two local variables: the current item and an
//! accumulator.
//!
//! A field's *path* is its name followed by the names of any nested fields. A value is *empty* if
//! it is null or empty text.

use std::sync::Arc;

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, MapExpr, SelectExpr,
    operators as names,
};

use super::EvalError;
use super::functions;
use super::operators::{self, TextHint, get_field, get_member};
use crate::value::Value;
use crate::value::row::Row;

/// The depth of the deepest syntax tree. Each operator of a chain such as `1+1+1` adds one level.
const MAX_TREE_DEPTH: usize = 100;
/// The identifier that stands for the whole row.
const WHOLE_ROW: &str = "row";

/// A compiled expression, or a compiled part of an expression.
pub(super) type Evaluator = Arc<dyn Fn(&Frame<'_>) -> Result<Value, EvalError> + Send + Sync>;

/// The values that an evaluator can read: the row, and the local variables of enclosing macros.
pub(super) struct Frame<'a> {
    row: &'a Row,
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

impl<'a> Frame<'a> {
    /// Returns a frame that has no local variables.
    pub(super) fn new(row: &'a Row) -> Self {
        Self { row, local: None }
    }

    /// Returns a frame that has one more local variable.
    fn with_local(&'a self, value: &'a Value) -> Self {
        Self {
            row: self.row,
            local: Some(LocalVariable { value, outer: self }),
        }
    }
}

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
    /// Whether the current node is within `has` or `coalesce`, where a field may be missing.
    fields_are_optional: bool,
}

fn evaluator(
    closure: impl Fn(&Frame<'_>) -> Result<Value, EvalError> + Send + Sync + 'static,
) -> Evaluator {
    Arc::new(closure)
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

/// Returns the strongest evidence in the syntax that one of an operator's operands is text. The
/// operator needs that to decide whether to treat a value such as `12` as text or as a number.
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

/// Turns the error for a missing field or item into null.
fn null_if_missing(result: Result<Value, EvalError>) -> Result<Value, EvalError> {
    match result {
        Err(EvalError::Missing(_)) => Ok(Value::Null),
        other => other,
    }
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
    pub(super) fn compile(&mut self, tree: &IdedExpr) -> Result<Evaluator, String> {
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
    ) -> Result<Vec<Evaluator>, String> {
        trees.into_iter().map(|tree| self.compile(tree)).collect()
    }

    /// Compiles a node, and records the fields that it reads as optional.
    fn compile_optional(&mut self, tree: &IdedExpr) -> Result<Evaluator, String> {
        let were_optional = self.fields_are_optional;
        self.fields_are_optional = true;
        let compiled = self.compile(tree);
        self.fields_are_optional = were_optional;
        compiled
    }

    fn compile_node(&mut self, tree: &IdedExpr) -> Result<Evaluator, String> {
        if let Some(path) = self.field_path(tree) {
            return Ok(self.compile_field(path));
        }
        match &tree.expr {
            Expr::Literal(literal) => compile_literal(literal),
            // An identifier that is not a field is a local variable.
            Expr::Ident(name) => Ok(self.compile_local(name)),
            Expr::Select(select) if select.test => self.compile_has(select),
            Expr::Select(select) => {
                let parent = self.compile(&select.operand)?;
                let name = select.field.clone();
                Ok(evaluator(move |frame| {
                    get_member(&parent(frame)?, &name).cloned()
                }))
            }
            Expr::List(list) => {
                let items = self.compile_all(&list.elements)?;
                Ok(evaluator(move |frame| {
                    let values = items.iter().map(|item| item(frame));
                    Ok(Value::List(values.collect::<Result<_, _>>()?))
                }))
            }
            Expr::Map(map) => self.compile_map(map),
            Expr::Comprehension(comprehension) => self.compile_comprehension(comprehension),
            Expr::Call(call) => self.compile_call(call),
            Expr::Struct(_) | Expr::Unspecified => {
                Err("CEL's message syntax, `Name{…}`, is not supported".into())
            }
        }
    }

    /// Compiles a read of the field at `path`, and records the path.
    fn compile_field(&mut self, path: Vec<String>) -> Evaluator {
        if self.fields_are_optional {
            self.optional_paths.push(path.clone());
        } else {
            self.required_paths.push(path.clone());
        }
        evaluator(move |frame| {
            let Some((first, nested_names)) = path.split_first() else {
                return Ok(frame.row.clone().into());
            };
            let mut value = get_field(frame.row, first)?;
            for name in nested_names {
                value = get_member(value, name)?;
            }
            Ok(value.clone())
        })
    }

    /// Compiles a read of a local variable.
    fn compile_local(&self, name: &str) -> Evaluator {
        let levels_out = self
            .locals
            .iter()
            .rev()
            .position(|local| local == name)
            .unwrap_or_default();
        evaluator(move |frame| {
            let mut locals = std::iter::successors(frame.local, |local| local.outer.local);
            Ok(locals
                .nth(levels_out)
                .map_or(Value::Null, |local| local.value.clone()))
        })
    }

    /// Compiles `has(parent.name)`, which the parser gives as a selection with the flag `test`.
    fn compile_has(&mut self, select: &SelectExpr) -> Result<Evaluator, String> {
        if let Some(path) = self.member_path(&select.operand, &select.field) {
            self.optional_paths.push(path);
        }
        let parent = self.compile_optional(&select.operand)?;
        let name = select.field.clone();
        Ok(evaluator(move |frame| {
            let has_field = match null_if_missing(parent(frame))? {
                Value::Map(row) => row.get(&name).is_some(),
                _ => false,
            };
            Ok(has_field.into())
        }))
    }

    /// Compiles a map literal such as `{"a": 1}`.
    fn compile_map(&mut self, map: &MapExpr) -> Result<Evaluator, String> {
        // The evaluators of each entry's key and value.
        let mut entries = Vec::new();
        for entry in &map.entries {
            if let EntryExpr::MapEntry(entry) = &entry.expr {
                entries.push((self.compile(&entry.key)?, self.compile(&entry.value)?));
            }
        }
        Ok(evaluator(move |frame| {
            let mut row = Row::default();
            for (key, value) in &entries {
                row.set(&key(frame)?.text(), value(frame)?);
            }
            Ok(row.into())
        }))
    }

    /// Compiles the loop that a macro has been turned into.
    fn compile_comprehension(&mut self, tree: &ComprehensionExpr) -> Result<Evaluator, String> {
        let list = self.compile(&tree.iter_range)?;
        let initial = self.compile(&tree.accu_init)?;
        self.locals.push(tree.accu_var.clone());
        let result = self.compile(&tree.result)?;
        self.locals.push(tree.iter_var.clone());
        let condition = self.compile(&tree.loop_cond)?;
        let step = self.compile(&tree.loop_step)?;
        self.locals.truncate(self.locals.len() - 2);

        // The step of `map` and `filter` appends to the accumulator, which would copy the list each
        // time. To keep the cost linear, the accumulator stays empty during the loop, and the items
        // are collected in `appended`.
        let builds_list = matches!(tree.accu_init.expr, Expr::List(_));
        Ok(evaluator(move |frame| {
            let mut accumulator = initial(frame)?;
            let mut appended = Vec::new();
            for item in list(frame)?.items()?.iter() {
                let accumulator_frame = frame.with_local(&accumulator);
                let item_frame = accumulator_frame.with_local(item);
                if condition(&item_frame)? == Value::Bool(false) {
                    break;
                }
                match step(&item_frame)? {
                    Value::List(items) if builds_list => appended.extend_from_slice(&items),
                    next => accumulator = next,
                }
            }
            if builds_list {
                accumulator = Value::List(appended.into());
            }
            result(&frame.with_local(&accumulator))
        }))
    }

    /// Compiles a function call or an operator. The parser gives an operator as a call too.
    fn compile_call(&mut self, call: &CallExpr) -> Result<Evaluator, String> {
        let name = &*call.func_name;
        // `a.f(b)` is the same as `f(a, b)`.
        let trees: Vec<&IdedExpr> = call
            .target
            .as_deref()
            .into_iter()
            .chain(&call.args)
            .collect();
        if name == "coalesce" {
            return self.compile_coalesce(&trees);
        }
        let arguments = self.compile_all(trees.iter().copied())?;
        if let (Some(operator), [left, right]) = (operators::find_binary(name), &arguments[..]) {
            let hint = text_hint(trees.iter().copied());
            let left = left.clone();
            let right = right.clone();
            return Ok(evaluator(move |frame| {
                operator(&left(frame)?, &right(frame)?, hint)
            }));
        }
        match (name, &arguments[..]) {
            (names::CONDITIONAL, [condition, if_true, if_false]) => Ok(conditional(
                condition.clone(),
                if_true.clone(),
                if_false.clone(),
            )),
            (names::LOGICAL_AND, _) => Ok(short_circuit(arguments, false)),
            (names::LOGICAL_OR, _) => Ok(short_circuit(arguments, true)),
            ("matches", [text, _]) => regex_match(text.clone(), trees[1]),
            _ => function_call(name, arguments, &trees),
        }
    }

    /// Compiles `coalesce(…)`, which gives its first argument that is neither missing nor empty.
    fn compile_coalesce(&mut self, trees: &[&IdedExpr]) -> Result<Evaluator, String> {
        let mut arguments = Vec::new();
        for tree in trees {
            arguments.push(self.compile_optional(tree)?);
        }
        Ok(evaluator(move |frame| {
            for argument in &arguments {
                let value = null_if_missing(argument(frame))?;
                if !value.is_empty() {
                    return Ok(value);
                }
            }
            Ok(Value::Null)
        }))
    }
}

fn compile_literal(literal: &LiteralValue) -> Result<Evaluator, String> {
    let value: Value = match literal {
        LiteralValue::Null => Value::Null,
        LiteralValue::Boolean(boolean) => (*boolean.inner()).into(),
        LiteralValue::Int(number) => (*number.inner()).into(),
        LiteralValue::UInt(number) => (*number.inner()).into(),
        // A literal such as `0.1` is an exact decimal.
        LiteralValue::Double(number) => Value::from(*number.inner()).number()?.into(),
        LiteralValue::String(text) => text.inner().into(),
        LiteralValue::Bytes(_) => return Err("bytes are not supported".into()),
    };
    Ok(evaluator(move |_| Ok(value.clone())))
}

/// Returns the evaluator of `condition ? if_true : if_false`. An empty condition counts as false.
fn conditional(condition: Evaluator, if_true: Evaluator, if_false: Evaluator) -> Evaluator {
    evaluator(move |frame| {
        if condition(frame)?.to_bool()? == Some(true) {
            if_true(frame)
        } else {
            if_false(frame)
        }
    })
}

/// Returns the evaluator of `&&` or `||`. `deciding_value` is the value of an operand that decides
/// the result: false for `&&`, and true for `||`.
///
/// As in CEL, a deciding operand outweighs an error in any other operand. If no operand decides,
/// the result is the first error, or else null if any operand is empty.
fn short_circuit(operands: Vec<Evaluator>, deciding_value: bool) -> Evaluator {
    evaluator(move |frame| {
        let mut first_error = None;
        let mut has_empty_operand = false;
        for operand in &operands {
            match operand(frame).and_then(|value| Ok(value.to_bool()?)) {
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
    })
}

/// Returns the evaluator of `text.matches(pattern)`. The pattern is compiled once, so it must be a
/// constant.
fn regex_match(text: Evaluator, pattern: &IdedExpr) -> Result<Evaluator, String> {
    let pattern =
        constant_text(pattern).ok_or("the pattern of `matches` must be text within quotes")?;
    let regex = regex_lite::Regex::new(pattern)
        .map_err(|error| format!("the pattern is not valid: {error}"))?;
    Ok(evaluator(move |frame| {
        Ok(regex.is_match(&text(frame)?.text()).into())
    }))
}

/// Returns the evaluator of a call of an ordinary function, which evaluates all of its arguments.
/// `trees` holds the syntax trees of the same arguments.
fn function_call(
    name: &str,
    arguments: Vec<Evaluator>,
    trees: &[&IdedExpr],
) -> Result<Evaluator, String> {
    let function = functions::find(name, arguments.len())?;
    let constants: Vec<_> = trees.iter().copied().map(constant_text).collect();
    functions::check_constant_arguments(name, function, &constants)?;
    Ok(evaluator(move |frame| {
        let values = arguments
            .iter()
            .map(|argument| argument(frame))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(function(&values)?)
    }))
}
