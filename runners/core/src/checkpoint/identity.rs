//! What a checkpoint records about each step that can have state, so that a restore can recognize
//! the step.
//!
//! The names and values of the settings in this file are stored and hashed, so they are part of the
//! checkpoint format.
//!
//! A *grouping* is a step that groups by key and window. A step's `place` is its source file and
//! line.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::LazyLock;

use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::sink::Delivery;
use panewise_sdk::source::Clock;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

/// The description by which a restore recognizes a step that can have state.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// The kind of step: `source`, `grouping`, `keyed` (another step with state for each key),
    /// `side input`, `clock` (a step that assigns processing times) or `sink`.
    pub kind: String,
    /// The settings that give the step's state its meaning, and so may not change.
    pub settings: BTreeMap<String, String>,
    /// The step's name without the numbers that tell unnamed steps apart. See [`Step::family`].
    pub family: String,
    /// A hash of the step's kind, its settings, what it reads or writes, and the `settings_hash` of
    /// each upstream step that can have state.
    #[serde(rename = "look")]
    pub settings_hash: u64,
    /// A hash of `settings_hash`, the source locations of the step and its upstream steps, and the
    /// executable. While this hash stays the same, the program has not been edited.
    #[serde(rename = "trace")]
    pub program_hash: u64,
}

/// A hash of the executable's size and first 16 KiB. Linkers put a build id, which is a hash of the
/// whole executable, in those first bytes.
pub(super) static EXECUTABLE_HASH: LazyLock<Option<u64>> = LazyLock::new(|| {
    let file = std::fs::File::open(std::env::current_exe().ok()?).ok()?;
    let mut bytes = file.metadata().ok()?.len().to_le_bytes().to_vec();
    file.take(16 << 10)
        .read_to_end(&mut bytes)
        .ok()
        .map(|_| xxh3_64(&bytes))
});

/// What decides the meaning of one step's state.
struct StateDescription<'a> {
    kind: &'static str,
    /// The name and value of each setting. The order is hashed.
    settings: Vec<(&'static str, String)>,
    /// The name of what a source reads or a sink writes to, such as a file's path.
    target: Option<&'a String>,
}

/// Describes a step's state, or returns `None` if the step can have no state.
fn describe(step: &Step) -> Option<StateDescription<'_>> {
    let boundedness = if step.input.bounded {
        "bounded"
    } else {
        "a stream"
    };
    let input = ("input", boundedness.to_string());
    if let Some(source) = step.source() {
        let mut settings = vec![input];
        if !source.bounded {
            // Processing time is either the wall clock, or times that are recorded in the input.
            let clock = if source.clock == Clock::Wall {
                "the machine's"
            } else {
                "recorded"
            };
            settings.push(("clock", clock.into()));
        }
        return Some(StateDescription {
            kind: "source",
            settings,
            target: source.target.as_ref(),
        });
    }
    // An `Immediate` sink's output is visible as soon as it is written, so the sink has no state.
    if let Some(sink) = step.sink()
        && sink.delivery != Delivery::Immediate
    {
        // A `Staged` sink publishes part of its output at each checkpoint. A `Whole` sink publishes
        // all of its output when the job ends.
        let output = if sink.delivery == Delivery::Staged {
            "in parts"
        } else {
            "whole"
        };
        return Some(StateDescription {
            kind: "sink",
            settings: vec![("output", output.into())],
            target: sink.target.as_ref(),
        });
    }
    // `step.state` describes any step with state other than a source, a sink or a grouping.
    if let Some(state) = &step.state {
        let mut settings = state.settings.to_vec();
        if state.has_windows {
            for (side, name) in step.input_infos.iter().zip(["window", "second window"]) {
                settings.push((name, json!(side.strategy.window).to_string()));
            }
        }
        settings.push(input);
        return Some(StateDescription {
            kind: state.kind,
            settings,
            target: None,
        });
    }
    let grouping = step.grouping.as_ref()?;
    // `strategy` is the windowing strategy. Its `timestamp` is the rule for a pane's event time.
    let strategy = &step.input.strategy;
    let merging = if step.input.merges() { "on" } else { "off" };
    let input_mode = if step.input.has_retractions() {
        "retracting"
    } else {
        "plain"
    };
    let mut settings = vec![
        input,
        ("combiner", grouping.combiner.clone()),
        ("window", json!(strategy.window).to_string()),
        ("merging", merging.into()),
        ("trigger", json!(strategy.trigger).to_string()),
        ("pane time", json!(strategy.timestamp).to_string()),
        ("input's mode", input_mode.into()),
    ];
    // The accumulation mode is not recorded for windows that fire only once. A later version of the
    // job may therefore add an allowed lateness together with any mode.
    if strategy.is_multi_pane() {
        settings.push(("mode", json!(strategy.mode).to_string()));
    }
    Some(StateDescription {
        kind: "grouping",
        settings,
        target: None,
    })
}

/// Returns the hash of a value's JSON text.
pub(super) fn hash_json(value: &Value) -> u64 {
    xxh3_64(value.to_string().as_bytes())
}

/// Returns the identity of each step, or `None` for a step that can have no state.
pub fn step_identities(graph: &Graph) -> Vec<Option<Identity>> {
    let mut identities: Vec<Option<Identity>> = Vec::new();
    for (index, step) in graph.steps().iter().enumerate() {
        let Some(StateDescription {
            kind,
            settings,
            target,
        }) = describe(step)
        else {
            identities.push(None);
            continue;
        };
        let mut upstream_hashes: Vec<_> = graph
            .upstream(index)
            .filter_map(|step| identities[step].as_ref())
            .map(|identity| identity.settings_hash)
            .collect();
        upstream_hashes.sort_unstable();
        let settings_hash = hash_json(&json!([kind, settings, target, upstream_hashes]));

        let mut locations: Vec<_> = graph
            .upstream(index)
            .map(|step| &graph.steps()[step].label.place)
            .collect();
        // A reshuffle that planning adds after a source has that source's location. The duplicate
        // is removed, so that the reshuffle does not change the hash.
        locations.dedup();
        let program_hash = hash_json(&json!([
            settings_hash,
            step.label.place,
            locations,
            *EXECUTABLE_HASH
        ]));

        identities.push(Some(Identity {
            kind: kind.into(),
            settings: settings
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
            family: step.family.clone(),
            settings_hash,
            program_hash,
        }));
    }
    identities
}
