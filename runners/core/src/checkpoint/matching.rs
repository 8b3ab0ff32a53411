//! Gives each step of a pipeline its state from a checkpoint, or refuses if there is any doubt.

use std::collections::{BTreeMap, BTreeSet};

use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::manifest::{Manifest, Phase, StepState};
use crate::options::CheckpointOptions;

/// A checkpoint's state, in the order of a graph's steps.
#[derive(Serialize, Deserialize)]
pub struct MatchedState {
    /// A step that starts empty has at most its counts.
    pub steps: Vec<StepState>,
    /// The steps whose state the user has said to keep under its name, in spite of any doubt.
    pub vouched: BTreeSet<String>,
}

/// What is left of a step's name after `outer`, if that names it or a composite around it.
fn within<'a>(name: &'a str, outer: &str) -> Option<&'a str> {
    name.strip_prefix(outer)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The text under which manifests remember each flag that acts once.
pub fn orders(options: &CheckpointOptions) -> impl Iterator<Item = String> {
    let drops = options
        .drop_state
        .iter()
        .map(|name| format!("--drop-state {name}"));
    drops.chain(
        options
            .keep_state
            .iter()
            .map(|names| format!("--keep-state {names}")),
    )
}

/// The states by the names that they are to have, each with whether a flag put it there and its old name.
type Edited = BTreeMap<String, (StepState, Option<String>)>;

/// Applies the flags that have not acted yet.
fn edit(manifest: &Manifest, options: &CheckpointOptions) -> Result<Edited> {
    let drops = options.drop_state.iter().map(|name| (&**name, None));
    let keeps = options.keep_state.iter().map(|names| {
        names
            .split_once('=')
            .map_or((&**names, Some(&**names)), |(old, new)| (old, Some(new)))
    });
    let mut edits = Vec::from_iter(orders(options).zip(drops.chain(keeps)));
    edits.retain(|(order, _)| manifest.taken > 0 && !manifest.orders.contains(order));
    if let Some((order, _)) = edits.iter().find(|(_, (old, _))| {
        manifest
            .steps
            .keys()
            .all(|name| within(name, old).is_none())
    }) {
        let names = Vec::from_iter(
            manifest
                .steps
                .iter()
                .filter(|(_, step)| step.holds_state())
                .map(|(name, _)| format!("`{name}`")),
        );
        return Err(Error::refused(
            "invalid_option",
            format_args!("{order} names no step of the checkpoint"),
        )
        .help(format_args!("these have state: {}", names.join(", "))));
    }

    let edit_of = |name: &str| {
        edits.iter().find_map(|(_, (old, new))| {
            within(name, old).map(|rest| new.map(|new| format!("{new}{rest}")))
        })
    };
    let mut edited = Edited::new();
    for (name, state) in &manifest.steps {
        let Some(new) = edit_of(name).unwrap_or_else(|| Some(name.clone())) else {
            continue;
        };
        let mut state = state.clone();
        for sample in &mut state.samples {
            let digests = std::mem::take(&mut sample.digests).into_iter();
            sample.digests = digests
                .filter_map(|(name, digest)| Some((edit_of(&name).unwrap_or(Some(name))?, digest)))
                .collect();
        }
        let is_taken = edited
            .get(&new)
            .is_some_and(|(other, _)| other.holds_state());
        if is_taken && state.holds_state() {
            return Err(Error::refused(
                "invalid_option",
                format_args!("two states of the checkpoint would be named `{new}`"),
            )
            .help(
                "give each its own step with --keep-state OLD=NEW, or drop one with --drop-state",
            ));
        } else if !is_taken {
            edited.insert(new, (state, edit_of(name).map(|_| name.clone())));
        }
    }
    Ok(edited)
}

fn mismatch(step: &Step, cause: impl std::fmt::Display) -> Error {
    Error::refused("state_mismatch", cause)
        .help(start_empty(step))
        .in_step(&step.label)
}

pub(crate) fn start_empty(step: &Step) -> String {
    format!(
        "undo the change, or start the step empty with --drop-state '{}'",
        step.label.name
    )
}

fn compare(step: &Step, old: &Identity, new: &Identity) -> Result<()> {
    if old.kind != new.kind {
        return Err(mismatch(
            step,
            format_args!(
                "it is a {}, and its state is that of a {}",
                new.kind, old.kind
            ),
        ));
    }
    // A window that has lost its lateness has no mode. That matters only to panes that are still to be retracted.
    let differs = |&(name, was): &(&String, &String)| {
        new.settings
            .get(name)
            .map_or(name != "mode" || was.contains("retracting"), |is| is != was)
    };
    let Some((name, was)) = old.settings.iter().find(differs) else {
        return Ok(());
    };
    let is = new.settings.get(name).map_or("gone", String::as_str);
    Err(mismatch(
        step,
        format_args!("its state is from when its {name} was {was}, and that is now {is}"),
    ))
}

/// Whether a step is the one that had its name, although the number in that may have moved to another.
fn is_beyond_doubt(old: &Identity, new: &Identity, olds: &[&Identity], news: &[&Identity]) -> bool {
    let kin = |all: &[&Identity], alike: bool| {
        all.iter()
            .filter(|other| other.family == new.family && (!alike || other.look == new.look))
            .count()
    };
    let is_alone = kin(olds, false) <= 1 && kin(news, false) <= 1;
    is_alone
        || old.trace == new.trace && kin(olds, true) == kin(news, true)
        || old.look == new.look && kin(olds, true) <= 1 && kin(news, true) <= 1
}

/// Fails for a step that starts empty, and would be sent retractions of what it never saw.
fn check_new(graph: &Graph, index: usize, steps: &[StepState], phase: Phase) -> Result<()> {
    let step = &graph.steps()[index];
    if step.source().is_some() && phase.is_last() {
        let cause = "the job has finished already, without this input";
        return Err(Error::refused("input_changed", cause)
            .help("use a new --checkpoint-dir")
            .in_step(&step.label));
    }
    let is_origin = |&other: &usize| {
        step.input
            .retracting_steps()
            .any(|name| name == graph.steps()[other].label.name)
    };
    let mut restored = graph.upstream(index).filter(is_origin).flat_map(|origin| {
        // Retractions that a user makes come from the state of the sources.
        [origin].into_iter().chain(
            graph
                .upstream(origin)
                .filter(move |_| graph.steps()[origin].grouping.is_none()),
        )
    });
    let Some(origin) = restored.find(|&other| steps[other].holds_state()) else {
        return Ok(());
    };
    let name = &graph.steps()[origin].label.name;
    Err(Error::refused("state_mismatch", format_args!("it starts empty, and would get retractions of what `{name}` gave before the checkpoint"))
        .help(format_args!("start that empty too with --drop-state '{name}', or use a new --checkpoint-dir; if this step was renamed, use --keep-state OLD=NEW"))
        .in_step(&step.label))
}

/// Fails for a step that starts again from nothing, where later steps or the output still have what it gave before.
fn check_dropped(
    graph: &Graph,
    index: usize,
    manifest: &Manifest,
    matched: &MatchedState,
    options: &CheckpointOptions,
) -> Result<()> {
    let step @ Step { label, .. } = &graph.steps()[index];
    if !manifest
        .steps
        .get(&label.name)
        .is_some_and(StepState::holds_state)
    {
        return Ok(());
    } else if step.source().is_some() && manifest.written > 0 && !options.allow_duplicates {
        let cause = "without its state it reads its input from the start, and the job would repeat its output";
        return Err(Error::refused("output_ahead", cause)
            .help("accept that with --allow-duplicates")
            .in_step(label));
    }
    let mut later = graph
        .steps()
        .iter()
        .zip(&matched.steps)
        .filter(|(other, state)| {
            state.holds_state() && !matched.vouched.contains(&other.label.name)
        });
    let Some((other, _)) = later.find(|(other, _)| {
        other
            .input
            .retracting_steps()
            .any(|name| name == label.name)
    }) else {
        return Ok(());
    };
    let name = &other.label.name;
    Err(Error::refused(
        "state_mismatch",
        format_args!("it starts empty, so its earlier panes would stand in `{name}` for ever"),
    )
    .help(format_args!(
        "start that empty too with --drop-state '{name}', or let them stand with --keep-state '{name}'"
    ))
    .in_step(label))
}

/// Reports every reason to refuse at once. `identities` are those of the graph's steps.
pub fn of(
    manifest: &Manifest,
    graph: &Graph,
    identities: &[Option<Identity>],
    options: &CheckpointOptions,
) -> Result<MatchedState> {
    let olds = Vec::from_iter(
        manifest
            .steps
            .values()
            .filter_map(|step| step.identity.as_ref()),
    );
    let (mut edited, news) = (
        edit(manifest, options)?,
        Vec::from_iter(identities.iter().flatten()),
    );
    let (mut matched, mut errors) = (
        MatchedState {
            steps: Vec::new(),
            vouched: BTreeSet::new(),
        },
        Vec::new(),
    );
    let mut fresh = Vec::new();
    for (index, (step, new)) in graph.steps().iter().zip(identities).enumerate() {
        let name = &step.label.name;
        let is_usable = edited
            .get(name)
            .is_some_and(|(state, _)| new.is_some() || !state.holds_state());
        let (state, moved_from) = is_usable
            .then(|| edited.remove(name))
            .flatten()
            .unwrap_or_default();
        if let Some((old, new)) = state
            .identity
            .as_ref()
            .zip(new.as_ref())
            .filter(|_| state.holds_state())
        {
            if moved_from.is_none() && !is_beyond_doubt(old, new, &olds, &news) {
                let cause = "it has no name of its own, like others of its kind, and the program has changed, so their states may have changed places";
                let help = format!(
                    "say which is which with --keep-state '{name}' or --keep-state OLD=NEW; naming such steps with `named` avoids this"
                );
                errors.push(
                    Error::refused("ambiguous_state", cause)
                        .help(help)
                        .in_step(&step.label),
                );
            } else {
                errors.extend(compare(step, old, new).err());
            }
        } else if new.is_some() {
            fresh.push(index);
        }
        matched.vouched.extend(moved_from.filter(|old| old == name));
        matched.steps.push(state);
    }

    let candidates = Vec::from_iter(
        fresh
            .iter()
            .map(|&step| format!("`{}`", graph.steps()[step].label.name)),
    );
    let hint = if candidates.is_empty() {
        String::new()
    } else {
        format!(" (without state are {})", candidates.join(", "))
    };
    errors.extend(edited.iter().filter(|(_, (state, _))| state.holds_state()).map(|(name, _)| {
        Error::refused("orphaned_state", format_args!("the checkpoint has state for a step `{name}`, and the pipeline has no such step"))
            .help(format_args!("if it was renamed, give --keep-state '{name}=NEW'{hint}; if it was removed, give --drop-state '{name}'"))
    }));
    if errors.is_empty() {
        errors.extend(fresh.into_iter().filter_map(|index| {
            check_new(graph, index, &matched.steps, manifest.phase)
                .and_then(|()| check_dropped(graph, index, manifest, &matched, options))
                .err()
        }));
    }
    Error::all(errors).map(|()| matched)
}
