//! One key's state, replayed from a checkpoint's records.

use std::collections::BTreeMap;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::KeyGroups;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use serde::Serialize;
use serde_json::Value;

use super::inspect::Inspector;
use super::json::Json;
use super::manifest::StepState;

/// What one step holds for one key.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KeyState {
    /// The step's name.
    pub step: String,
    /// The key.
    pub key: Value,
    /// Its live windows, in order of their ends.
    pub windows: Vec<WindowState>,
    /// Elements of overlapping windows that are kept once, by slice of time, until each window ends.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slices: Vec<WindowState>,
}

/// What is held for one window or slice.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WindowState {
    /// Its bounds.
    #[serde(flatten)]
    pub window: Interval,
    /// The combiner's accumulator.
    pub accumulator: Value,
    /// The trigger's progress and the panes that stand, once there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Value>,
}

impl Inspector {
    /// The state of a key in each step that has any, in the latest checkpoint. The key is given as JSON, or
    /// as plain text.
    pub fn key_state(&self, key: &str) -> Result<Vec<KeyState>> {
        let keys = [Some(Value::from(key)), serde_json::from_str(key).ok()];
        let read = |ids: &[u64]| {
            let manifest = self.ledger.manifest(ids.last().copied().unwrap_or_default())?;
            let steps = manifest.steps.iter().map(|(name, step)| self.in_step(name, step, &keys));
            Ok(steps.collect::<Result<Vec<_>>>()?.concat())
        };
        self.steadily(read, |_| true)
    }

    fn in_step(&self, name: &str, step: &StepState, keys: &[Option<Value>; 2]) -> Result<Vec<KeyState>> {
        let mut found = BTreeMap::new();
        self.ledger.replay(&step.pieces, KeyGroups::ALL, &mut |mut record| {
            let (Json(key), from) = record.key()?;
            let Some(which) = keys.iter().position(|wanted| wanted.as_ref() == Some(&key)) else {
                return Ok(());
            };
            let state = found.entry(which).or_insert(KeyState {
                step: name.into(),
                key,
                windows: Vec::new(),
                slices: Vec::new(),
            });
            let table = if record.table == 0 { &mut state.windows } else { &mut state.slices };
            table.retain(|held| held.window.end < from);
            let floor = step.floors.get(record.table).copied().unwrap_or(Timestamp::MIN);
            while let Some((window, Json(content))) = record.next_window(floor)? {
                let (accumulator, history) = if record.table == 0 {
                    (content[0].clone(), content.get(1).cloned())
                } else {
                    (content, None)
                };
                table.push(WindowState { window, accumulator, history });
            }
            Ok(())
        })?;
        Ok(found
            .into_values()
            .filter(|state| !state.windows.is_empty() || !state.slices.is_empty())
            .collect())
    }
}
