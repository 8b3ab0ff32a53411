//! Inputs that retract, for the engine and for the oracles.

use panewise::prelude::*;

use crate::case::Event;

/// Each key with its values, of which the retracted ones are taken out again.
pub(crate) fn changes(events: PCollection<Event>) -> PCollection<(u8, i64)> {
    let change = |Event {
                      key,
                      value,
                      is_retraction,
                      ..
                  }| {
        if is_retraction {
            Change::Retract((key, value))
        } else {
            Change::Insert((key, value))
        }
    };
    events.map(change).apply_changes()
}

/// The events that no retraction among them cancels. Of events that are alike, the last goes first.
pub(crate) fn standing(events: impl IntoIterator<Item = Event>) -> Vec<Event> {
    let mut standing = Vec::<Event>::new();
    for event in events {
        let is_alike = |other: &Event| {
            (other.key, other.value, other.time) == (event.key, event.value, event.time)
        };
        if event.is_retraction {
            standing.remove(standing.iter().rposition(is_alike).unwrap());
        } else {
            standing.push(event);
        }
    }
    standing
}
