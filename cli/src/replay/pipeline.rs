//! Builds and runs the pipeline of a case: the script as a source, followed by one or more
//! groupings.
//!
//! A *case* is one input line of `panewise replay`: a windowing strategy, an aggregate, and a
//! *script* of elements, watermarks and advances of processing time.

use panewise::prelude::*;
use panewise::{Error, ErrorKind, Result};

use super::case::{Aggregate, Case, Rekey};
use super::outcome::{Outcome, PaneValue};

/// The input of a grouping, as keys and values.
type Elements = PCollection<(String, i64)>;
/// The output of a grouping, as keys and results.
type Panes = PCollection<(String, PaneValue)>;

/// Groups the elements by key, and computes the aggregate of each group.
fn apply_aggregate(elements: Elements, aggregate: Aggregate) -> Panes {
    match aggregate {
        Aggregate::Sum => elements
            .sum_per_key()
            .map_values(|sum| PaneValue::Number(Some(sum))),
        Aggregate::Count => elements
            .count_per_key()
            .map_values(|count| PaneValue::Number(count.try_into().ok())),
        Aggregate::Max => elements.max_per_key().map_values(PaneValue::Number),
        Aggregate::List => elements.group_by_key().map_values(|group| {
            let mut values = group.into_vec();
            values.sort_unstable();
            PaneValue::List(values)
        }),
    }
}

/// Turns panes into the elements of the next grouping, with one element for each number in a pane.
fn panes_to_elements(panes: Panes, rekey: Option<Rekey>) -> Elements {
    panes.flat_map_into(move |(key, value), elements| {
        for &number in value.numbers() {
            let key = match &rekey {
                Some(Rekey::Value) => number.to_string(),
                Some(Rekey::Map(new_keys)) => new_keys.get(&key).unwrap_or(&key).clone(),
                None => key.clone(),
            };
            elements.emit((key, number));
        }
    })
}

/// Adds a case to `pipeline`. Returns a function that takes the case's outcome after the run.
fn add_case(
    pipeline: &Pipeline,
    case: &Case,
    options: &RunOptions,
) -> Result<impl FnOnce() -> Outcome + use<>> {
    // For each grouping, the elements that arrived after their window had expired.
    let mut too_late_outputs = Vec::new();
    let mut add_grouping = |elements: Elements, window: Window, aggregate: Aggregate| {
        let (panes, too_late) = elements
            .window_into(window)
            .with_too_late(|elements| apply_aggregate(elements, aggregate));
        too_late_outputs.push(too_late);
        panes
    };
    // Discarding is the default mode of a case.
    let elements = pipeline
        .read(case.script())
        .window_into(Window::inherited().discarding());
    let mut panes = add_grouping(elements, case.window()?, case.aggregate);
    // `then` is a further grouping, whose input is the panes of the grouping before it.
    for next in std::iter::successors(case.then.as_deref(), |case| case.then.as_deref()) {
        let window = match next.window() {
            Ok(window) => window,
            Err(error) => {
                // A validation error of an earlier grouping is reported first. So end the pipeline
                // here, and validate what it has so far.
                for too_late in too_late_outputs {
                    too_late.discard();
                }
                panes.discard();
                pipeline.plan(options)?;
                return Err(error);
            }
        };
        panes = add_grouping(
            panes_to_elements(panes, next.rekey.clone()),
            window,
            next.aggregate,
        );
    }
    // `record` keeps each output in memory, with the script step that caused it.
    let panes = panes.record();
    let too_late = pipeline.flatten(too_late_outputs).record();
    Ok(move || Outcome::ran(panes.take(), too_late.take()))
}

/// Turns a validation error into an outcome. Any other error stays an error.
fn outcome_of_error(error: Error) -> Result<Outcome> {
    match error.kind() {
        // `Refused` is the kind of a validation error.
        ErrorKind::Refused(code) => Ok(Outcome::Invalid { code, error }),
        _ => Err(error),
    }
}

/// Runs one case as a job of its own.
pub(super) fn run(case: &Case, options: &RunOptions) -> Result<Outcome> {
    let try_run = || {
        let pipeline = Pipeline::new();
        let take_outcome = add_case(&pipeline, case, options)?;
        pipeline.run(options)?;
        Ok(take_outcome())
    };
    try_run().or_else(outcome_of_error)
}

/// Fails if a case would not pass validation as a job of its own.
fn validate_alone(case: &Case, options: &RunOptions) -> Result<()> {
    let pipeline = Pipeline::new();
    let _take_outcome = add_case(&pipeline, case, options)?;
    pipeline.plan(options)?;
    Ok(())
}

/// Runs several cases in one job, and returns their outcomes in order. An invalid case is left out
/// of the job, so that it does not fail the other cases.
pub(super) fn run_together(cases: &[Case], options: &RunOptions) -> Result<Vec<Outcome>> {
    let pipeline = Pipeline::new();
    let mut added = Vec::new();
    for case in cases {
        let validation = validate_alone(case, options);
        added.push(validation.and_then(|()| add_case(&pipeline, case, options)));
    }
    if added.iter().any(Result::is_ok) {
        pipeline.run(options)?;
    }
    added
        .into_iter()
        .map(|added| match added {
            Ok(take_outcome) => Ok(take_outcome()),
            Err(error) => outcome_of_error(error),
        })
        .collect()
}
