//! Finds out which steps of a job file (a pipeline written in YAML) read the output of which other
//! steps, before any pipeline is built.
//!
//! Steps are identified here by their index in the job file's list. A step's *main input* is the
//! step that its `from` names, or else the step just above. `read`, `filter`, `window`, `join` and
//! `combine` (which aggregates by key and window) are kinds of step.

use std::collections::BTreeSet;

use crate::expression::Expression;
use crate::step::Step;
use crate::yaml::Document;

/// The keywords of the job file's steps that give the same rows whatever windows the rows are in.
/// Any other step counts as using windows.
const STEPS_THAT_IGNORE_WINDOWS: &[&str] = &[
    "read",
    "write",
    "window",
    "filter",
    "compute",
    "select",
    "explode",
    "with_panes",
    "final_values",
];

/// Returns the first `window` that is downstream of a `combine`, and whose rows reach no step that
/// uses windows. Such a step was probably meant to come before the `combine`.
pub(crate) fn find_unused_window(steps: &[Step]) -> Option<&Step> {
    // The steps that use windows, and all steps upstream of those.
    let mut reach_window_user = BTreeSet::new();
    for (index, step) in steps.iter().enumerate() {
        let options = step.node.get(&step.keyword);
        // The option `per_window` makes a `write` produce one file for each window.
        let writes_windows = options.is_some_and(|options| options.get("per_window").is_some());
        if STEPS_THAT_IGNORE_WINDOWS.contains(&step.keyword.as_str()) && !writes_windows {
            continue;
        }
        // The inputs other than the main input, such as the right side of a `join`.
        let further_inputs = (0..index).filter(|&earlier| mentions(step, &steps[earlier]));
        for start in further_inputs.chain([index]) {
            reach_window_user.insert(start);
            reach_window_user.extend(upstream_of(steps, start));
        }
    }
    let unused = (0..steps.len()).find(|&index| {
        steps[index].keyword == "window"
            && !reach_window_user.contains(&index)
            && upstream_of(steps, index).any(|upstream| steps[upstream].keyword == "combine")
    })?;
    Some(&steps[unused])
}

/// Returns the conditions of the `filter` steps that all rows of a `read` pass through before any
/// other step sees them.
pub(crate) fn first_filters(document: &Document, steps: &[Step], read: usize) -> Vec<Expression> {
    // Returns the step that reads the output of `producer`, if exactly one step does.
    let only_consumer = |&producer: &usize| {
        let mut consumers = (producer + 1..steps.len()).filter(|&index| {
            main_input(steps, index) == Some(producer) || mentions(&steps[index], &steps[producer])
        });
        consumers.next().filter(|_| consumers.next().is_none())
    };
    let start = (steps[read].keyword == "read").then_some(read);
    let chain = std::iter::successors(start, only_consumer).skip(1);
    chain
        .map_while(|index| document.decode(&steps[index].node.get("filter")?).ok())
        .collect()
}

/// Returns whether the options of `step` contain the name of `other`, as the options of a `join` do
/// for its second input.
fn mentions(step: &Step, other: &Step) -> bool {
    match (step.node.get(&step.keyword), &other.links.name) {
        (Some(options), Some(name)) => options.line_of(name).is_some(),
        _ => false,
    }
}

/// Returns the step's main input, then the main input of that step, and so on up to a `read`.
fn upstream_of(steps: &[Step], index: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(main_input(steps, index), |&upstream| {
        main_input(steps, upstream)
    })
}

/// Returns the step that `from` names, or else the step just above. A `read` has no input.
fn main_input(steps: &[Step], index: usize) -> Option<usize> {
    let step = &steps[index];
    match &step.links.from {
        Some(name) => steps[..index]
            .iter()
            .position(|earlier| earlier.links.name.as_ref() == Some(name)),
        None if step.keyword == "read" => None,
        None => index.checked_sub(1),
    }
}
