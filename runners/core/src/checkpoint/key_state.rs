//! Shows one key's state, by replaying the keyed-state records of a checkpoint.
//!
//! A step's keyed state is stored as a log of changes, and `pieces` lists the files of that log.
//! Each record belongs to one numbered *table* of its step. A *grouping* is a step that groups by
//! key and window. A *slice* is a span of time that overlapping windows share. A *row* is one
//! separately stored entry, such as an item of a user's bag or map.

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

/// The table number of the records that hold a grouping's windows. Table 1 holds the grouping's
/// slices.
const WINDOWS_TABLE: usize = 0;
/// The table number of the records that hold changes to state that is stored row by row.
const ROWS_TABLE: usize = 2;

/// What one step holds for one key.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KeyState {
    /// The step's name.
    pub step: String,
    /// The key.
    pub key: Value,
    /// The key's unexpired windows, in order of their ends.
    pub windows: Vec<WindowState>,
    /// The key's slices of time. Elements of overlapping windows are kept once, in a slice, until
    /// all the windows that contain the slice have ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slices: Vec<WindowState>,
}

/// The state of one window or slice.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WindowState {
    /// The bounds of the window or slice.
    #[serde(flatten)]
    pub window: Interval,
    /// The state, by name. A grouping has an `accumulator` and, once there is anything to record, a
    /// `history` of the trigger's progress and of the current (not retracted) panes. Any other step
    /// has a `state`, `timers`, `rows`, and the elements that are `waiting` to be processed. The
    /// `rows` are the entries that the step stores separately, such as the items of a bag.
    #[serde(flatten)]
    pub held: Map<String, Value>,
}

impl KeyState {
    /// Applies a record of a step whose state is stored row by row.
    ///
    /// `content` is null if the window was removed. Otherwise it is
    /// `[{state, timers}, rows, waiting]`, where each of the last two is `[is_cleared, changes]`. A
    /// change is `[row key, value]`, and a null value removes the row.
    fn patch(&mut self, window: Interval, content: &Value) {
        let position = self.windows.iter().position(|held| held.window == window);
        let mut old = position
            .map(|position| self.windows.remove(position).held)
            .unwrap_or_default();
        if content.is_null() {
            return;
        }
        let mut held = Map::new();
        for field in ["state", "timers"] {
            held.insert(field.into(), content[0][field].clone());
        }
        for (field, patch) in [("rows", &content[1]), ("waiting", &content[2])] {
            let keeps_old_rows = patch[0] == false;
            let old_rows = if keeps_old_rows {
                old.remove(field).unwrap_or_default()
            } else {
                Value::Null
            };
            let versions = [&old_rows, &patch[1]]
                .into_iter()
                .filter_map(Value::as_array)
                .flatten();
            // For each row key, the position at which the row first appeared, and its latest
            // version.
            let mut rows = BTreeMap::new();
            for (order, row) in versions.enumerate() {
                let (_, latest) = rows.entry(row[0].to_string()).or_insert((order, row));
                *latest = row;
            }
            let rows_in_order: BTreeMap<_, _> = rows
                .into_values()
                .filter(|(_, row)| !row[1].is_null())
                .collect();
            held.insert(field.into(), rows_in_order.into_values().cloned().collect());
        }
        self.windows.insert(
            self.windows
                .partition_point(|other| other.window.end <= window.end),
            WindowState { window, held },
        );
    }

    /// Decodes the keys and values of users' bags and maps, which are stored as bytes.
    fn decode_rows(&mut self) -> Result<()> {
        let rows = self
            .windows
            .iter_mut()
            .filter_map(|window| window.held.get_mut("rows")?.as_array_mut());
        for row in rows.flatten() {
            // These JSON pointers lead to the map key inside the row's key, and to the row's value.
            for pointer in ["/0/1/key", "/1"] {
                let Some(bytes) = row.pointer_mut(pointer) else {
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
    /// Returns the state of a key in each step that has any, in the latest checkpoint. The key is
    /// given as JSON, or as plain text.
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
                .map(|(name, step)| self.key_state_in_step(name, step, &keys));
            Ok(steps.collect::<Result<Vec<_>>>()?.concat())
        };
        self.read_with_retries(read, |_| true)
    }

    /// Returns the state that one step has for each of `keys`, which are the requested key read as
    /// plain text and read as JSON.
    fn key_state_in_step(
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
                if record.table == ROWS_TABLE {
                    if let Some((window, Json(content))) = record.next_window(Timestamp::MIN)? {
                        state.patch(window, &content);
                    }
                    return Ok(());
                }
                let table = if record.table == WINDOWS_TABLE {
                    &mut state.windows
                } else {
                    &mut state.slices
                };
                // The record replaces all the windows that end at `from` or later.
                table.retain(|held| held.window.end < from);
                // The table's floor is the time up to which its windows have expired. A window that
                // ends at or before the floor is skipped.
                let floor = step
                    .floors
                    .get(record.table)
                    .copied()
                    .unwrap_or(Timestamp::MIN);
                while let Some((window, Json(content))) = record.next_window(floor)? {
                    let values = match content {
                        Value::Array(values) if record.table == WINDOWS_TABLE => values,
                        accumulator => vec![accumulator],
                    };
                    let held = ["accumulator", "history"]
                        .map(String::from)
                        .into_iter()
                        .zip(values)
                        .collect();
                    table.push(WindowState { window, held });
                }
                Ok(())
            })?;
        let transform = step
            .identity
            .as_ref()
            .and_then(|identity| identity.settings.get("transform"));
        // Only the transform `stateful`, which is like a stateful `DoFn`, has users' bags and maps.
        if transform.is_some_and(|transform| transform == "stateful") {
            for state in found.values_mut() {
                state.decode_rows()?;
            }
        }
        Ok(found
            .into_values()
            .filter(|state| !state.windows.is_empty() || !state.slices.is_empty())
            .collect())
    }
}
