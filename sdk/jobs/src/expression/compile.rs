//! Turns a syntax tree into closures, and notes which fields it reads.

use std::sync::Arc;

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, operators as names,
};

use super::Fault;
use super::functions;
use super::operators::{self, Textual, member};
use crate::row::Row;
use crate::value::Value;

/// How deep a tree may be, which a chain of operators also counts towards.
const DEEPEST: usize = 100;
/// The name of the whole row.
const ROW: &str = "row";

pub(super) type Code = Arc<dyn Fn(&Frame<'_>) -> Result<Value, Fault> + Send + Sync>;

pub(super) struct Frame<'a> {
    pub(super) row: &'a Row,
    /// The innermost variable of a macro, and the frame around it.
    pub(super) local: Option<(&'a Value, &'a Frame<'a>)>,
}

impl<'a> Frame<'a> {
    fn with(&'a self, value: &'a Value) -> Self {
        Self {
            row: self.row,
            local: Some((value, self)),
        }
    }
}

#[derive(Default)]
pub(super) struct Compiler {
    pub(super) paths: Vec<Vec<String>>,
    pub(super) optional: Vec<Vec<String>>,
    /// The variables of the macros around the current node, innermost last.
    locals: Vec<String>,
    depth: usize,
    /// Whether a field may be missing here.
    is_lenient: bool,
}

fn code(code: impl Fn(&Frame<'_>) -> Result<Value, Fault> + Send + Sync + 'static) -> Code {
    Arc::new(code)
}

fn constant(tree: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &tree.expr {
        Some(text.inner())
    } else {
        None
    }
}

/// The same, or the value of a variable of the job file.
fn known(tree: &IdedExpr) -> Option<&str> {
    match &tree.expr {
        Expr::Call(call) if call.func_name == "dyn" => constant(call.args.first()?),
        _ => constant(tree),
    }
}

fn textual<'a>(trees: impl IntoIterator<Item = &'a IdedExpr>) -> Textual {
    let of = |tree: &IdedExpr| match &tree.expr {
        Expr::Call(call) if call.func_name == names::ADD => textual(&call.args),
        Expr::Call(call) if call.func_name == "string" => Textual::Stated,
        Expr::Call(call) if functions::GIVE_TEXT.contains(&&*call.func_name) => Textual::Quoted,
        _ => constant(tree).map_or(Textual::No, |_| Textual::Quoted),
    };
    trees.into_iter().map(of).max().unwrap_or(Textual::No)
}

fn or_null(result: Result<Value, Fault>) -> Result<Value, Fault> {
    if matches!(result, Err(Fault::Missing(_))) {
        Ok(Value::Null)
    } else {
        result
    }
}

impl Compiler {
    /// The names, if it is a field or one nested in that. The whole row has none.
    pub(super) fn path(&self, tree: &IdedExpr) -> Option<Vec<String>> {
        let within = |outer, name: &str| Some([self.path(outer)?, vec![name.into()]].concat());
        match &tree.expr {
            Expr::Ident(name) if self.locals.contains(name) => None,
            Expr::Ident(name) => Some(Vec::from_iter((name != ROW).then(|| name.clone()))),
            Expr::Select(select) if !select.test => within(&select.operand, &select.field),
            Expr::Call(CallExpr {
                func_name, args, ..
            }) if func_name == names::INDEX => within(args.first()?, constant(args.get(1)?)?),
            _ => None,
        }
    }

    pub(super) fn compile(&mut self, tree: &IdedExpr) -> Result<Code, String> {
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(format!(
                "it is nested more than {DEEPEST} deep; compute it in several steps"
            ));
        }
        let compiled = self.node(tree);
        self.depth -= 1;
        compiled
    }

    fn all<'a>(
        &mut self,
        trees: impl IntoIterator<Item = &'a IdedExpr>,
    ) -> Result<Vec<Code>, String> {
        trees.into_iter().map(|tree| self.compile(tree)).collect()
    }

    fn node(&mut self, tree: &IdedExpr) -> Result<Code, String> {
        if let Some(path) = self.path(tree) {
            if self.is_lenient {
                &mut self.optional
            } else {
                &mut self.paths
            }
            .push(path.clone());
            return Ok(code(move |frame| {
                let Some((first, rest)) = path.split_first() else {
                    return Ok(frame.row.clone().into());
                };
                rest.iter()
                    .try_fold(operators::field(frame.row, first)?, |outer, name| {
                        member(outer, name)
                    })
                    .cloned()
            }));
        }
        Ok(match &tree.expr {
            Expr::Literal(literal) => {
                let value: Value = match literal {
                    LiteralValue::Null => Value::Null,
                    LiteralValue::Boolean(truth) => (*truth.inner()).into(),
                    LiteralValue::Int(number) => (*number.inner()).into(),
                    LiteralValue::UInt(number) => (*number.inner()).into(),
                    LiteralValue::Double(number) => Value::from(*number.inner()).number()?.into(),
                    LiteralValue::String(text) => text.inner().into(),
                    LiteralValue::Bytes(_) => return Err("bytes are not supported".into()),
                };
                code(move |_| Ok(value.clone()))
            }
            Expr::Ident(name) => {
                let outwards = self
                    .locals
                    .iter()
                    .rev()
                    .position(|local| local == name)
                    .unwrap_or_default();
                code(move |frame| {
                    let local =
                        std::iter::successors(frame.local, |(_, outer)| outer.local).nth(outwards);
                    Ok(local.map_or(Value::Null, |(value, _)| value.clone()))
                })
            }
            Expr::Select(select) if select.test => {
                self.optional.extend(
                    self.path(&select.operand)
                        .map(|path| [path, vec![select.field.clone()]].concat()),
                );
                let (outer, name) = (self.lenient(&select.operand)?, select.field.clone());
                code(move |frame| {
                    Ok(matches!(or_null(outer(frame))?, Value::Map(row) if row.get(&name).is_some()).into())
                })
            }
            Expr::Select(select) => {
                let (outer, name) = (self.compile(&select.operand)?, select.field.clone());
                code(move |frame| member(&outer(frame)?, &name).cloned())
            }
            Expr::List(list) => {
                let items = self.all(&list.elements)?;
                code(move |frame| {
                    Ok(Value::List(
                        items
                            .iter()
                            .map(|item| item(frame))
                            .collect::<Result<_, _>>()?,
                    ))
                })
            }
            Expr::Map(map) => {
                let entries = map.entries.iter().filter_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => Some([&entry.key, &entry.value]),
                    EntryExpr::StructField(_) => None,
                });
                let parts = self.all(entries.flatten())?;
                code(move |frame| {
                    let mut row = Row::default();
                    for [name, value] in parts.as_chunks().0 {
                        row.set(&name(frame)?.text(), value(frame)?);
                    }
                    Ok(row.into())
                })
            }
            Expr::Comprehension(looping) => self.comprehension(looping)?,
            Expr::Call(call) => self.call(call)?,
            Expr::Struct(_) | Expr::Unspecified => return Err("messages are not supported".into()),
        })
    }

    fn lenient(&mut self, tree: &IdedExpr) -> Result<Code, String> {
        let was_lenient = std::mem::replace(&mut self.is_lenient, true);
        let compiled = self.compile(tree);
        self.is_lenient = was_lenient;
        compiled
    }

    /// What `all`, `exists`, `exists_one`, `map` and `filter` become.
    fn comprehension(&mut self, looping: &ComprehensionExpr) -> Result<Code, String> {
        let (range, start) = (
            self.compile(&looping.iter_range)?,
            self.compile(&looping.accu_init)?,
        );
        self.locals.push(looping.accu_var.clone());
        let result = self.compile(&looping.result)?;
        self.locals.push(looping.iter_var.clone());
        let (goes_on, step) = (
            self.compile(&looping.loop_cond)?,
            self.compile(&looping.loop_step)?,
        );
        self.locals.truncate(self.locals.len() - 2);
        // `map` and `filter` append to a list. Each step starts on an empty one, so that the cost is linear.
        let appends = matches!(looping.accu_init.expr, Expr::List(_));
        Ok(code(move |frame| {
            let (mut so_far, mut appended) = (start(frame)?, Vec::new());
            for item in range(frame)?.items()?.iter() {
                let outer = frame.with(&so_far);
                if goes_on(&outer.with(item))? == Value::Bool(false) {
                    break;
                }
                match step(&outer.with(item))? {
                    Value::List(items) if appends => appended.extend_from_slice(&items),
                    next => so_far = next,
                }
            }
            result(&frame.with(&if appends {
                Value::List(appended.into())
            } else {
                so_far
            }))
        }))
    }

    fn call(&mut self, call: &CallExpr) -> Result<Code, String> {
        let (name, trees) = (
            &*call.func_name,
            Vec::from_iter(call.target.as_deref().into_iter().chain(&call.args)),
        );
        if name == "coalesce" {
            let choices = trees
                .iter()
                .map(|tree| self.lenient(tree))
                .collect::<Result<Vec<_>, _>>()?;
            return Ok(code(move |frame| {
                let mut values = choices.iter().map(|choice| or_null(choice(frame)));
                values
                    .find(|value| !value.as_ref().is_ok_and(Value::is_empty))
                    .unwrap_or(Ok(Value::Null))
            }));
        }
        let (parts, textual) = (
            self.all(trees.iter().copied())?,
            textual(trees.iter().copied()),
        );
        if let (Some(apply), [left, right]) = (operators::binary(name), &parts[..]) {
            let (left, right) = (left.clone(), right.clone());
            return Ok(code(move |frame| {
                apply(&left(frame)?, &right(frame)?, textual)
            }));
        }
        Ok(match (name, &parts[..]) {
            (names::CONDITIONAL, [test, yes, no]) => {
                let (test, yes, no) = (test.clone(), yes.clone(), no.clone());
                code(move |frame| {
                    if test(frame)?.truth()? == Some(true) {
                        yes(frame)
                    } else {
                        no(frame)
                    }
                })
            }
            (names::LOGICAL_AND | names::LOGICAL_OR, _) => {
                let decisive = name == names::LOGICAL_OR;
                // As in CEL, an operand that decides it outweighs an error in another.
                code(move |frame| {
                    let mut otherwise = Ok(Value::Bool(!decisive));
                    for part in &parts {
                        match part(frame).and_then(|value| Ok(value.truth()?)) {
                            Ok(Some(truth)) if truth == decisive => return Ok(truth.into()),
                            Ok(Some(_)) => {}
                            undecided => otherwise = otherwise.and(undecided.map(|_| Value::Null)),
                        }
                    }
                    otherwise
                })
            }
            ("matches", [text, _]) => {
                let pattern =
                    known(trees[1]).ok_or("the pattern of `matches` must be text within quotes")?;
                let (text, pattern) = (
                    text.clone(),
                    regex_lite::Regex::new(pattern)
                        .map_err(|error| format!("its pattern is not valid: {error}"))?,
                );
                code(move |frame| Ok(pattern.is_match(&text(frame)?.text()).into()))
            }
            _ => {
                let apply = functions::find(name, parts.len())?;
                functions::try_out(
                    name,
                    apply,
                    &Vec::from_iter(trees.iter().copied().map(known)),
                )?;
                code(move |frame| {
                    let arguments = parts
                        .iter()
                        .map(|part| part(frame))
                        .collect::<Result<Vec<_>, _>>()?;
                    Ok(apply(&arguments)?)
                })
            }
        })
    }
}
