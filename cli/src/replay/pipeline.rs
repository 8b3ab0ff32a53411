//! Builds and runs the pipelines of cases.

use panewise::prelude::*;
use panewise::{Error, ErrorKind, Result};

use super::case::{Aggregate, Case, Rekey};
use super::outcome::{Outcome, Value};

type Elements = PCollection<(String, i64)>;

fn aggregate(elements: Elements, aggregate: Aggregate) -> PCollection<(String, Value)> {
    match aggregate {
        Aggregate::Sum => elements
            .sum_per_key()
            .map_values(|sum| Value::Number(Some(sum))),
        Aggregate::Count => elements
            .count_per_key()
            .map_values(|count| Value::Number(count.try_into().ok())),
        Aggregate::Max => elements.max_per_key().map_values(Value::Number),
        Aggregate::List => elements.group_by_key().map_values(|group| {
            let mut values = group.into_vec();
            values.sort_unstable();
            Value::List(values)
        }),
    }
}

/// Turns panes into the elements of the next grouping.
fn carry_over(panes: PCollection<(String, Value)>, rekey: Option<Rekey>) -> Elements {
    panes.flat_map_into(move |(key, value), elements| {
        for &number in value.numbers() {
            let key = match &rekey {
                Some(Rekey::Value) => number.to_string(),
                Some(Rekey::Map(keys)) => keys.get(&key).unwrap_or(&key).clone(),
                None => key.clone(),
            };
            elements.emit((key, number));
        }
    })
}

/// Adds a case, and returns the means to take its outcome after the run.
fn add(
    pipeline: &Pipeline,
    case: &Case,
    options: &RunOptions,
) -> Result<impl FnOnce() -> Outcome + use<>> {
    let mut too_late = Vec::new();
    let mut group = |elements: Elements, window: Window, case: &Case| {
        let (panes, late) = elements
            .window_into(window)
            .with_too_late(|elements| aggregate(elements, case.aggregate));
        too_late.push(late);
        panes
    };
    let elements = pipeline
        .read(case.script())
        .window_into(Window::inherited().discarding());
    let mut panes = group(elements, case.window()?, case);
    for next in std::iter::successors(case.then.as_deref(), |case| case.then.as_deref()) {
        let window = match next.window() {
            Ok(window) => window,
            // A refusal of an earlier grouping comes first.
            Err(invalid) => {
                too_late.into_iter().for_each(PCollection::discard);
                panes.discard();
                return pipeline.plan(options).and(Err(invalid));
            }
        };
        panes = group(carry_over(panes, next.rekey.clone()), window, next);
    }
    let (panes, too_late) = (panes.record(), pipeline.flatten(too_late).record());
    Ok(move || Outcome::ran(panes.take(), too_late.take()))
}

fn refused(error: Error) -> Result<Outcome> {
    match error.kind() {
        ErrorKind::Refused(code) => Ok(Outcome::Refused(code, error)),
        _ => Err(error),
    }
}

/// The panes of a case, or its refusal.
pub(super) fn run(case: &Case, options: &RunOptions) -> Result<Outcome> {
    let pipeline = Pipeline::new();
    add(&pipeline, case, options)
        .and_then(|take| pipeline.run(options).map(|_| take()))
        .or_else(refused)
}

/// The same for several cases in one job.
pub(super) fn run_together(cases: &[Case], options: &RunOptions) -> Result<Vec<Outcome>> {
    let pipeline = Pipeline::new();
    let added = Vec::from_iter(cases.iter().map(|case| {
        let alone = Pipeline::new();
        add(&alone, case, options)
            .and_then(|_| alone.plan(options))
            .and_then(|_| add(&pipeline, case, options))
    }));
    if added.iter().any(Result::is_ok) {
        pipeline.run(options)?;
    }
    added
        .into_iter()
        .map(|added| added.map(|take| take()).or_else(refused))
        .collect()
}
