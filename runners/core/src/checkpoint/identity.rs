//! What a checkpoint records about each step that can have state, in order to know it again.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::LazyLock;

use panewise_sdk::graph::{Graph, StateInfo, Step};
use panewise_sdk::sink::Delivery;
use panewise_sdk::source::Clock;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// `source`, `grouping`, `keyed`, `side input`, `clock` or `sink`.
    pub kind: String,
    /// What gives its state its meaning, and so may not change.
    pub settings: BTreeMap<String, String>,
    /// See [`Step::family`].
    pub family: String,
    /// A hash of its settings and target, and of those of all the steps with state before it.
    pub look: u64,
    /// A hash of its look, the source lines that lead to it, and the executable. While that stays the same,
    /// the program has not been edited.
    pub trace: u64,
}

/// A hash of the executable's size and first bytes, where linkers put a hash of the whole.
pub(super) static BUILD: LazyLock<Option<u64>> = LazyLock::new(|| {
    let file = std::fs::File::open(std::env::current_exe().ok()?).ok()?;
    let mut bytes = file.metadata().ok()?.len().to_le_bytes().to_vec();
    file.take(16 << 10)
        .read_to_end(&mut bytes)
        .ok()
        .map(|_| xxh3_64(&bytes))
});

type Settings = Vec<(&'static str, String)>;

/// The kind, the settings and the target of a step that can have state.
fn describe(step: &Step) -> Option<(&'static str, Settings, Option<&String>)> {
    let input = (
        "input",
        if step.input.bounded {
            "bounded"
        } else {
            "a stream"
        }
        .into(),
    );
    if let Some(source) = step.source() {
        let clock = if source.clock == Clock::Wall {
            "the machine's"
        } else {
            "recorded"
        };
        let settings = [input]
            .into_iter()
            .chain((!source.bounded).then(|| ("clock", clock.into())));
        return Some(("source", settings.collect(), source.target.as_ref()));
    }
    if let Some(sink) = step
        .sink()
        .filter(|sink| sink.delivery != Delivery::Immediate)
    {
        let output = if sink.delivery == Delivery::Staged {
            "in parts"
        } else {
            "whole"
        };
        return Some((
            "sink",
            vec![("output", output.into())],
            sink.target.as_ref(),
        ));
    }
    if let Some(StateInfo {
        kind,
        settings,
        has_windows,
        ..
    }) = &step.state
    {
        let windows = step
            .sides
            .iter()
            .zip(["window", "second window"])
            .filter(|_| *has_windows);
        let windows = windows.map(|(side, name)| (name, json!(side.strategy.window).to_string()));
        return Some((
            kind,
            settings
                .iter()
                .cloned()
                .chain(windows)
                .chain([input])
                .collect(),
            None,
        ));
    }
    let (grouping, strategy) = (step.grouping.as_ref()?, &step.input.strategy);
    let mut settings = vec![
        input,
        ("combiner", grouping.combiner.clone()),
        ("window", json!(strategy.window).to_string()),
        (
            "merging",
            if step.input.merges() { "on" } else { "off" }.into(),
        ),
        ("trigger", json!(strategy.trigger).to_string()),
        ("pane time", json!(strategy.timestamp).to_string()),
        (
            "input's mode",
            if step.input.has_retractions() {
                "retracting"
            } else {
                "plain"
            }
            .into(),
        ),
    ];
    // A window with one pane has no mode to keep to, so it can gain a lateness and a mode together.
    settings.extend(
        strategy
            .is_multi_pane()
            .then(|| ("mode", json!(strategy.mode).to_string())),
    );
    Some(("grouping", settings, None))
}

/// The identity of each step.
pub fn of(graph: &Graph) -> Vec<Option<Identity>> {
    let mut identities: Vec<Option<Identity>> = Vec::new();
    for (index, step) in graph.steps().iter().enumerate() {
        let identity = describe(step).map(|(kind, settings, target)| {
            let before = graph
                .upstream(index)
                .filter_map(|step| identities[step].as_ref());
            let mut before = Vec::from_iter(before.map(|identity| identity.look));
            before.sort_unstable();
            let look = xxh3_64(
                json!([kind, settings, target, before])
                    .to_string()
                    .as_bytes(),
            );
            // The reshuffle that the planner may add has the place of its source.
            let mut places = Vec::from_iter(
                graph
                    .upstream(index)
                    .map(|step| &graph.steps()[step].label.place),
            );
            places.dedup();
            let trace = xxh3_64(
                json!([look, step.label.place, places, *BUILD])
                    .to_string()
                    .as_bytes(),
            );
            let settings = settings
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect();
            Identity {
                kind: kind.into(),
                settings,
                family: step.family.clone(),
                look,
                trace,
            }
        });
        identities.push(identity);
    }
    identities
}
