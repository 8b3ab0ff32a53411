//! The steps that need no grouping of their own.

use panewise::{Error, Result};
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::expression::{Expression, Named};
use crate::mistake::mistake;
use crate::row::Row;
use crate::rows::{Rows, Windows};
use crate::scope::Scope;
use crate::value::Value;

#[derive(Deserialize)]
struct Filter(Expression);

#[typetag::deserialize(name = "filter")]
impl Transform for Filter {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        context.check(&rows, [&self.0])?;
        let test = self.0.clone();
        let keyed = rows.keyed.try_filter(move |(_, row)| {
            test.evaluate_as(row, |value| Ok(value.truth()? == Some(true)))
        });
        Ok(Rows { keyed, ..rows })
    }
}

#[derive(Deserialize)]
struct Compute(Named<Expression>);

#[typetag::deserialize(name = "compute")]
impl Transform for Compute {
    fn apply(&self, mut rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let fields = self.0.clone();
        for (name, expression) in &fields.0 {
            context.check(&rows, [expression])?;
            rows.scope
                .nest(name, rows.scope.at(expression.path.as_deref()))?;
        }
        Ok(rows.try_map([], move |mut row| {
            for (name, expression) in &fields.0 {
                row.set(name, expression.evaluate(&row)?);
            }
            Ok::<_, Error>(row)
        }))
    }
}

#[derive(Deserialize)]
struct Select(Named<Expression>);

#[typetag::deserialize(name = "select")]
impl Transform for Select {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        context.check(&rows, self.0.values())?;
        let (fields, mut scope) = (self.0.clone(), Scope::closed([]));
        for (name, expression) in &fields.0 {
            scope.nest(name, rows.scope.at(expression.path.as_deref()))?;
        }
        Ok(Rows {
            scope,
            ..rows.try_map([], move |row| {
                let selected = fields
                    .0
                    .iter()
                    .map(|(name, field)| Ok((name, field.evaluate(&row)?)));
                selected.collect::<Result<_>>().map(|selected| Row {
                    origin: row.origin,
                    ..selected
                })
            })
        })
    }
}

#[derive(Deserialize)]
struct Explode(Named<Expression>);

#[typetag::deserialize(name = "explode")]
impl Transform for Explode {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let [(name, list)] = <[_; 1]>::try_from(self.0.0.clone())
            .map_err(|_| mistake("it takes one list").help("write `explode: {NAME: LIST}`"))?;
        context.check(&rows, [&list])?;
        let (mut scope, windows) = (rows.scope.clone(), rows.windows);
        scope.add(&name, Scope::default());
        let exploded = rows.into_collection().try_flat_map(move |row| {
            let (items, name) = (list.evaluate_as(&row, |list| list.items())?, name.clone());
            Ok::<_, Error>((0..items.len()).map(move |index| {
                let mut row = row.clone();
                row.set(&name, items[index].clone());
                row
            }))
        });
        Ok(Rows {
            windows,
            ..Rows::new(exploded, scope)
        })
    }
}

#[derive(Deserialize)]
struct Flatten(Vec<String>);

#[typetag::deserialize(name = "flatten")]
impl Transform for Flatten {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let pipeline = rows.keyed.pipeline().clone();
        let all = [Ok(rows)]
            .into_iter()
            .chain(self.0.iter().map(|name| context.earlier_rows(name)))
            .collect::<Result<Vec<_>>>()?;
        let scope = Scope::shared(all.iter().map(|rows| rows.scope.clone()));
        let windows = all
            .iter()
            .map(|rows| rows.windows)
            .max()
            .unwrap_or(Windows::Plain);
        Ok(Rows {
            windows,
            keyed: pipeline.flatten(all.into_iter().map(|rows| rows.keyed)),
            key: Vec::new(),
            scope,
        })
    }
}

#[derive(Deserialize)]
struct FinalValues;

#[typetag::deserialize(name = "final_values")]
impl Transform for FinalValues {
    fn apply(&self, rows: Rows, _: &Context<'_>) -> Result<Rows> {
        Ok(Rows {
            keyed: rows.keyed.final_values(),
            ..rows
        })
    }
}

#[derive(Deserialize)]
struct WithPanes;

#[typetag::deserialize(name = "with_panes")]
impl Transform for WithPanes {
    fn apply(
        &self,
        Rows {
            keyed,
            key,
            mut scope,
            windows,
        }: Rows,
        _: &Context<'_>,
    ) -> Result<Rows> {
        const NAMES: [&str; 3] = ["timing", "index", "retraction"];
        NAMES
            .iter()
            .for_each(|name| scope.add(name, Scope::default()));
        let changes = keyed.with_panes().try_map(|pane| {
            let (key, mut row) = pane.value;
            if let Some(name) = NAMES.iter().find(|name| row.get(name).is_some()) {
                return Err(mistake(format_args!("a row has a field `{name}` already"))
                    .help("rename that with `select`"));
            }
            let values: [Value; 3] = [
                pane.timing.to_string().replace(' ', "_").into(),
                pane.index.into(),
                pane.retraction.into(),
            ];
            NAMES
                .into_iter()
                .zip(values)
                .for_each(|(name, value)| row.set(name, value));
            Ok((key, row))
        });
        Ok(Rows {
            keyed: changes,
            key,
            scope,
            windows,
        })
    }
}
