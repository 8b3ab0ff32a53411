//! Benchmarks that look up each event's key in a table of 131,071 rows that does not change. The
//! measured time includes loading the table.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`).
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. `KEYS` is a
//! Zipf-like distribution of 131,071 keys, and `KEYS.event` generates the event that has a given
//! index. `KEYS.profiles` gives the table, which has one `Profile` for each key.

use std::hint::black_box;

use hashbrown::HashMap;
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS, Profile};
use crate::source;

fn hash(event: &Event, profile: &Profile) -> u64 {
    row([event.id, text(&profile.region), profile.limit])
}

/// Uses no table. This case measures the cost of generating, hashing and dropping the events, which
/// is a part of every other case's time.
pub(crate) mod source_alone {
    use super::*;

    fn hash(event: Event) -> u64 {
        let event = black_box(event);
        row([text(&event.key), event.id])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS).map(hash)
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        (0..count).for_each(|index| digest.add(hash(KEYS.event(index))));
    }
}

/// Looks the key up with the `latest` join, which matches each event with the table's current row
/// for its key.
pub(crate) mod latest {
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::keyed(pipeline, count, KEYS)
            .join(pipeline.create(KEYS.profiles()))
            .latest()
            .inner()
            .map(|(_, (event, profile))| hash(&event, &profile))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let profiles: HashMap<_, _> = KEYS.profiles().collect();
        for event in (0..count).map(|index| KEYS.event(index)) {
            if let Some(profile) = profiles.get(&event.key) {
                digest.add(hash(&event, profile));
            }
        }
    }
}

/// Looks the key up in a side input that holds the table as a map.
pub(crate) mod side_map {
    pub(crate) use super::latest::plain;
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let profiles = pipeline.create(KEYS.profiles()).as_map();
        source::all(pipeline, count, KEYS).map_with_side(profiles, |event, profiles| {
            hash(&event, &profiles[&event.key])
        })
    }
}
