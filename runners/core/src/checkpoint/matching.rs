//! Assigns the state in a checkpoint to the steps of a pipeline, by name. Validation fails if there
//! is any doubt that a state belongs to its step.
//!
//! A *manifest* describes one checkpoint. An `Identity` is a step's kind and the settings that give
//! its state a meaning. A step's *family* is its name without the numbers that tell unnamed steps
//! apart. `Error::refused` makes a validation error with the given code.
//!
//! A *grouping* is a step that groups by key and window. In retracting mode, a grouping cancels
//! each earlier pane with a *retraction* (a flagged copy) before it emits the replacement.

use std::collections::{BTreeMap, BTreeSet};

use panewise_sdk::checkpoint::StateRevision;
use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::manifest::{Manifest, Phase, StepState};
use crate::options::CheckpointOptions;

/// A checkpoint's state, in the order of a graph's steps.
#[derive(Serialize, Deserialize)]
pub struct MatchedState {
    /// The state of each step. A step that starts without state may still have its counts of
    /// elements.
    pub steps: Vec<StepState>,
    /// The steps that were named in `--keep-state STEP`, without a new name. The user vouches for
    /// their state, so some checks of that state are skipped.
    pub kept_by_flag: BTreeSet<String>,
    /// The `StateRevision` of the checkpoint, which says by which rules steps derive keys and
    /// stored values.
    pub revision: u32,
}

/// Returns the rest of a step's name after `outer`, if `outer` names the step or a composite around
/// it.
fn strip_step_prefix<'a>(name: &'a str, outer: &str) -> Option<&'a str> {
    name.strip_prefix(outer)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Returns the text by which manifests record each `--drop-state` and `--keep-state` flag, so that
/// the flag acts only once.
pub fn state_flags(options: &CheckpointOptions) -> impl Iterator<Item = String> {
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

/// One `--drop-state` or `--keep-state` flag.
struct StateFlag<'a> {
    /// The step or composite in the checkpoint that the flag names.
    old_name: &'a str,
    /// The name under which the state is kept, or `None` if the state is dropped.
    new_name: Option<&'a str>,
}

/// One step's stored state, after the flags have been applied.
#[derive(Default)]
struct EditedState {
    state: StepState,
    /// The step's name in the checkpoint, if `--keep-state` has applied to it.
    kept_from: Option<String>,
}

/// Returns the flags that have not acted on this checkpoint yet. Fails if one names no step.
fn pending_flags<'a>(
    manifest: &Manifest,
    options: &'a CheckpointOptions,
) -> Result<Vec<StateFlag<'a>>> {
    let drops = options.drop_state.iter().map(|name| (name.as_str(), None));
    let keeps = options.keep_state.iter().map(|names| {
        let (old, new) = names.split_once('=').unwrap_or((names, names));
        (old, Some(new))
    });
    let mut flags = Vec::new();
    for (text, (old_name, new_name)) in state_flags(options).zip(drops.chain(keeps)) {
        // `taken` is 0 if there is no state, and `orders` has the flags that have already acted.
        if manifest.taken == 0 || manifest.orders.contains(&text) {
            continue;
        }
        if manifest
            .steps
            .keys()
            .all(|name| strip_step_prefix(name, old_name).is_none())
        {
            let names: Vec<_> = manifest
                .steps
                .iter()
                .filter(|(_, step)| step.holds_state())
                .map(|(name, _)| format!("`{name}`"))
                .collect();
            let cause = format!("{text} names no step of the checkpoint");
            let help = format!("these steps have state: {}", names.join(", "));
            return Err(Error::refused("invalid_option", cause).help(help));
        }
        flags.push(StateFlag { old_name, new_name });
    }
    Ok(flags)
}

/// Applies the flags that have not acted yet, and returns the checkpoint's states by their new
/// names.
fn apply_flags(
    manifest: &Manifest,
    options: &CheckpointOptions,
) -> Result<BTreeMap<String, EditedState>> {
    let flags = pending_flags(manifest, options)?;
    // Returns a step's name after the first flag that applies to it, or `None` if it is dropped.
    let name_after_flags = |name: &str| {
        for flag in &flags {
            if let Some(rest) = strip_step_prefix(name, flag.old_name) {
                return flag.new_name.map(|new_name| format!("{new_name}{rest}"));
            }
        }
        Some(name.to_string())
    };
    let mut edited = BTreeMap::<String, EditedState>::new();
    for (name, state) in &manifest.steps {
        let Some(new_name) = name_after_flags(name) else {
            continue;
        };
        let mut state = state.clone();
        // A retracting grouping stores samples of its panes, with a hash for each later grouping by
        // name. Those names must change too.
        for sample in &mut state.samples {
            sample.digests = sample
                .digests
                .iter()
                .filter_map(|(name, &digest)| Some((name_after_flags(name)?, digest)))
                .collect();
        }
        let is_taken = edited
            .get(&new_name)
            .is_some_and(|other| other.state.holds_state());
        if is_taken && state.holds_state() {
            let cause = format!("two states of the checkpoint would be named `{new_name}`");
            return Err(Error::refused("invalid_option", cause).help(
                "give each its own step with --keep-state OLD=NEW, or drop one with --drop-state",
            ));
        }
        if !is_taken {
            let is_flagged = flags
                .iter()
                .any(|flag| strip_step_prefix(name, flag.old_name).is_some());
            let kept_from = is_flagged.then(|| name.clone());
            edited.insert(new_name, EditedState { state, kept_from });
        }
    }
    Ok(edited)
}

/// Returns the error for a step whose stored state does not fit it.
fn mismatch(step: &Step, cause: impl std::fmt::Display) -> Error {
    Error::refused("state_mismatch", cause)
        .help(start_empty_help(step))
        .in_step(&step.label)
}

/// Returns the help text that tells the user how to start a step without its state.
pub(crate) fn start_empty_help(step: &Step) -> String {
    format!(
        "undo the change, or start the step empty with --drop-state '{}'",
        step.label.name
    )
}

/// Fails if a step's kind, or a setting that gives its state its meaning, has changed.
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
    // A grouping whose windows now fire only once, because the allowed lateness was removed, has no
    // accumulation `mode` among its settings. That matters only if the old mode was retracting,
    // since panes may still have to be retracted.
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

/// Returns whether a step is certainly the step that had its name in the checkpoint. `old` is the
/// identity that the checkpoint has under that name, and `new` is the step's own.
///
/// Unnamed steps of one family are told apart only by a number, which an edit of the program may
/// move to another step. `old_identities` and `new_identities` are all the identities of the
/// checkpoint and of the pipeline.
fn is_beyond_doubt(
    old: &Identity,
    new: &Identity,
    old_identities: &[&Identity],
    new_identities: &[&Identity],
) -> bool {
    let family_size = |all: &[&Identity]| {
        all.iter()
            .filter(|other| other.family == new.family)
            .count()
    };
    if family_size(old_identities) <= 1 && family_size(new_identities) <= 1 {
        return true;
    }
    // `settings_hash` covers the settings of a step and of the steps upstream. `program_hash` also
    // covers their source locations and the executable.
    let lookalikes = |all: &[&Identity]| {
        all.iter()
            .filter(|other| other.family == new.family && other.settings_hash == new.settings_hash)
            .count()
    };
    let is_program_unchanged = old.program_hash == new.program_hash
        && lookalikes(old_identities) == lookalikes(new_identities);
    let has_unique_settings = old.settings_hash == new.settings_hash
        && lookalikes(old_identities) <= 1
        && lookalikes(new_identities) <= 1;
    is_program_unchanged || has_unique_settings
}

/// Validates a step that starts without state. Fails if the step would get retractions of elements
/// that it never saw, or if it is a new source of a finished job.
fn check_empty_step(graph: &Graph, index: usize, steps: &[StepState], phase: Phase) -> Result<()> {
    let step = &graph.steps()[index];
    // `is_last` means that the job had finished at the checkpoint.
    if step.source().is_some() && phase.is_last() {
        let cause = "the job has finished already, without this input";
        return Err(Error::refused("input_changed", cause)
            .help("use a new --checkpoint-dir")
            .in_step(&step.label));
    }
    // An *origin* is an upstream step that emits retractions which reach this step.
    let is_origin = |&other: &usize| {
        step.input
            .retracting_steps()
            .any(|name| name == graph.steps()[other].label.name)
    };
    // The steps whose state decides which retractions this step will get.
    let mut origins = Vec::new();
    for origin in graph.upstream(index).filter(is_origin) {
        origins.push(origin);
        if graph.steps()[origin].grouping.is_none() {
            // This origin is user code that makes retractions from its input, so the state of all
            // the steps before it, including the sources, counts too.
            origins.extend(graph.upstream(origin));
        }
    }
    let Some(origin) = origins
        .into_iter()
        .find(|&other| steps[other].holds_state())
    else {
        return Ok(());
    };
    let name = &graph.steps()[origin].label.name;
    let cause = format!(
        "it starts empty, and would get retractions of what `{name}` gave before the checkpoint"
    );
    let help = format!(
        "start that step empty too with --drop-state '{name}', or use a new --checkpoint-dir; if \
         this step was renamed, use --keep-state OLD=NEW"
    );
    Err(Error::refused("state_mismatch", cause)
        .help(help)
        .in_step(&step.label))
}

/// Validates a step whose state has been dropped. Fails if later steps, or the job's output, still
/// hold what the step emitted before.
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
    }
    // `written` is the number of elements that had gone to sinks by the checkpoint.
    if step.source().is_some() && manifest.written > 0 && !options.allow_duplicates {
        let cause = "without its state it reads its input from the start, and the job would \
                     repeat its output";
        return Err(Error::refused("output_ahead", cause)
            .help("accept that with --allow-duplicates")
            .in_step(label));
    }
    let mut later = graph
        .steps()
        .iter()
        .zip(&matched.steps)
        .filter(|(other, state)| {
            state.holds_state() && !matched.kept_by_flag.contains(&other.label.name)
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
    let cause =
        format!("it starts empty, so its earlier panes would never be retracted from `{name}`");
    let help = format!(
        "start that step empty too with --drop-state '{name}', or keep those panes with \
         --keep-state '{name}'"
    );
    Err(Error::refused("state_mismatch", cause)
        .help(help)
        .in_step(label))
}

/// Returns the error for an unnamed step whose state may belong to another step.
fn ambiguous_state(step: &Step) -> Error {
    let name = &step.label.name;
    let cause = "it has no name of its own, like others of its kind, and the program has changed, \
                 so their states may have been swapped";
    let help = format!(
        "say which is which with --keep-state '{name}' or --keep-state OLD=NEW; naming such steps \
         with `named` avoids this"
    );
    Error::refused("ambiguous_state", cause)
        .help(help)
        .in_step(&step.label)
}

/// Returns the error for a stored state that no step takes. `empty_steps` has the positions of the
/// steps that could have state and got none.
fn orphaned_state(name: &str, graph: &Graph, empty_steps: &[usize]) -> Error {
    let candidates: Vec<_> = empty_steps
        .iter()
        .map(|&step| format!("`{}`", graph.steps()[step].label.name))
        .collect();
    let hint = if candidates.is_empty() {
        String::new()
    } else {
        format!(" (without state are {})", candidates.join(", "))
    };
    let cause =
        format!("the checkpoint has state for a step `{name}`, and the pipeline has no such step");
    let help = format!(
        "if it was renamed, give --keep-state '{name}=NEW'{hint}; if it was removed, give \
         --drop-state '{name}'"
    );
    Error::refused("orphaned_state", cause).help(help)
}

/// Assigns a checkpoint's state to the steps of a graph, or returns an error that lists every
/// reason why that fails. `identities` has the identity of each step of the graph.
pub fn match_state(
    manifest: &Manifest,
    graph: &Graph,
    identities: &[Option<Identity>],
    options: &CheckpointOptions,
) -> Result<MatchedState> {
    if manifest.revision > StateRevision::CURRENT {
        let cause = format!(
            "the checkpoint's state has revision {}, and this release knows revisions up to {}",
            manifest.revision,
            StateRevision::CURRENT
        );
        return Err(
            Error::refused("newer_checkpoint", cause).help("use a later release of Panewise")
        );
    }
    let old_identities: Vec<_> = manifest
        .steps
        .values()
        .filter_map(|step| step.identity.as_ref())
        .collect();
    let new_identities: Vec<_> = identities.iter().flatten().collect();
    let mut unassigned = apply_flags(manifest, options)?;
    let mut matched = MatchedState {
        steps: Vec::new(),
        kept_by_flag: BTreeSet::new(),
        revision: manifest.revision,
    };
    graph.state_revision().set(manifest.revision);
    let mut errors = Vec::new();
    // The steps that can have state, and get none.
    let mut empty_steps = Vec::new();
    for (index, (step, new)) in graph.steps().iter().zip(identities).enumerate() {
        let name = &step.label.name;
        // State that is stored under the name of a stateless step stays unassigned.
        let is_usable = unassigned
            .get(name)
            .is_some_and(|stored| new.is_some() || !stored.state.holds_state());
        let stored = if is_usable {
            unassigned.remove(name)
        } else {
            None
        };
        let EditedState { state, kept_from } = stored.unwrap_or_default();
        if state.holds_state()
            && let Some(old) = &state.identity
            && let Some(new) = new
        {
            if kept_from.is_none() && !is_beyond_doubt(old, new, &old_identities, &new_identities) {
                errors.push(ambiguous_state(step));
            } else if let Err(error) = compare(step, old, new) {
                errors.push(error);
            }
        } else if new.is_some() {
            empty_steps.push(index);
        }
        if kept_from.as_ref() == Some(name) {
            matched.kept_by_flag.insert(name.clone());
        }
        matched.steps.push(state);
    }

    for (name, stored) in &unassigned {
        if stored.state.holds_state() {
            errors.push(orphaned_state(name, graph, &empty_steps));
        }
    }
    if errors.is_empty() {
        for index in empty_steps {
            let checked = check_empty_step(graph, index, &matched.steps, manifest.phase)
                .and_then(|()| check_dropped(graph, index, manifest, &matched, options));
            errors.extend(checked.err());
        }
    }
    Error::all(errors)?;
    Ok(matched)
}
