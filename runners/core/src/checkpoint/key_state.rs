//! One key's state, replayed from a checkpoint's records.

use std::collections::BTreeMap;

use panewise_sdk::checkpoint::{Encoded, KeyGroups};
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value};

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
    /// A grouping has an `accumulator`, and once there are any, a `history` of the trigger's progress and the panes that
    /// stand. Another step has a `state`, `timers`, `rows`, and the elements that are `waiting` for their turn.
    #[serde(flatten)]
    pub held: Map<String, Value>,
}

impl KeyState {
    /// Applies a record of a step that is stored row by row.
    fn patch(&mut self, window: Interval, content: &Value) {
        let position = self.windows.iter().position(|held| held.window == window);
        let mut old = position
            .map(|position| self.windows.remove(position).held)
            .unwrap_or_default();
        if content.is_null() {
            return;
        }
        let mut held =
            Map::from_iter(["state", "timers"].map(|part| (part.into(), content[0][part].clone())));
        for (part, patch) in [("rows", &content[1]), ("waiting", &content[2])] {
            let kept = old
                .remove(part)
                .filter(|_| patch[0] == false)
                .unwrap_or_default();
            let changed = [&kept, &patch[1]]
                .into_iter()
                .filter_map(Value::as_array)
                .flatten();
            let mut rows = BTreeMap::new();
            for (order, row) in changed.enumerate() {
                rows.entry(row[0].to_string()).or_insert((order, row)).1 = row;
            }
            let rows = BTreeMap::from_iter(rows.into_values().filter(|(_, row)| !row[1].is_null()));
            held.insert(part.into(), rows.into_values().cloned().collect());
        }
        self.windows.insert(
            self.windows
                .partition_point(|other| other.window.end <= window.end),
            WindowState { window, held },
        );
    }

    /// Shows the keys and values of users' bags and maps, which are stored as bytes.
    fn decode_rows(&mut self) -> Result<()> {
        let rows = self
            .windows
            .iter_mut()
            .filter_map(|window| window.held.get_mut("rows")?.as_array_mut());
        for row in rows.flatten() {
            for part in ["/0/1/key", "/1"] {
                let Some(bytes) = row.pointer_mut(part) else {
                    continue;
                };
                *bytes = Encoded(serde_json::from_value(bytes.take()).map_err(Error::failed)?)
                    .decode::<Json>()?
                    .0;
            }
        }
        Ok(())
    }
}

impl Inspector {
    /// The state of a key in each step that has any, in the latest checkpoint. The key is given as JSON, or
    /// as plain text.
    pub fn key_state(&self, key: &str) -> Result<Vec<KeyState>> {
        let keys = [Some(Value::from(key)), serde_json::from_str(key).ok()];
        let read = |ids: &[u64]| {
            let manifest = self
                .store
                .manifest(ids.last().copied().unwrap_or_default())?;
            let steps = manifest
                .steps
                .iter()
                .filter(|(_, step)| {
                    step.identity
                        .as_ref()
                        .is_some_and(|identity| identity.kind != "side input")
                })
                .map(|(name, step)| self.in_step(name, step, &keys));
            Ok(steps.collect::<Result<Vec<_>>>()?.concat())
        };
        self.steadily(read, |_| true)
    }

    fn in_step(
        &self,
        name: &str,
        step: &StepState,
        keys: &[Option<Value>; 2],
    ) -> Result<Vec<KeyState>> {
        let mut found = BTreeMap::new();
        self.store
            .replay(&step.pieces, KeyGroups::ALL, &mut |mut record| {
                let (Json(key), from) = record.key()?;
                let Some(which) = keys.iter().position(|wanted| wanted.as_ref() == Some(&key))
                else {
                    return Ok(());
                };
                let state = found.entry(which).or_insert(KeyState {
                    step: name.into(),
                    key,
                    windows: Vec::new(),
                    slices: Vec::new(),
                });
                if record.table == 2 {
                    let stored = record.next_window(Timestamp::MIN)?;
                    stored
                        .into_iter()
                        .for_each(|(window, Json(content))| state.patch(window, &content));
                    return Ok(());
                }
                let table = if record.table == 0 {
                    &mut state.windows
                } else {
                    &mut state.slices
                };
                table.retain(|held| held.window.end < from);
                let floor = step
                    .floors
                    .get(record.table)
                    .copied()
                    .unwrap_or(Timestamp::MIN);
                while let Some((window, Json(content))) = record.next_window(floor)? {
                    let parts = match content {
                        Value::Array(parts) if record.table == 0 => parts,
                        accumulator => vec![accumulator],
                    };
                    let held = ["accumulator", "history"]
                        .map(String::from)
                        .into_iter()
                        .zip(parts)
                        .collect();
                    table.push(WindowState { window, held });
                }
                Ok(())
            })?;
        let transform = step
            .identity
            .as_ref()
            .and_then(|identity| identity.settings.get("transform"));
        if transform.is_some_and(|transform| transform == "stateful") {
            found.values_mut().try_for_each(KeyState::decode_rows)?;
        }
        Ok(found
            .into_values()
            .filter(|state| !state.windows.is_empty() || !state.slices.is_empty())
            .collect())
    }
}
