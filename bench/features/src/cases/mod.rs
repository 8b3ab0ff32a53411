//! The list of benchmark cases. Each case is a module that has the same computation twice: its
//! `panewise` function builds a pipeline, and its `plain` function is the baseline, written by hand
//! without Panewise. The `u64` argument of both is the number of events to generate.

mod aggregates;
mod joins;
mod lookups;
pub(crate) mod outputs;
mod retractions;
mod sequences;
mod state;
mod windows;

use panewise::prelude::*;

use crate::digest::Digest;

pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// Builds the pipeline, and returns the hash of each output row.
    pub(crate) panewise: fn(&Pipeline, u64) -> PCollection<u64>,
    /// Runs the baseline, and adds the hash of each output row to the checksum in the `Digest`.
    pub(crate) plain: fn(u64, &mut Digest),
}

macro_rules! case {
    ($name:literal, $topic:ident::$case:ident) => {
        Case {
            name: $name,
            panewise: $topic::$case::panewise,
            plain: $topic::$case::plain,
        }
    };
}

pub(crate) const CASES: &[Case] = &[
    // Generating the events, and nothing else.
    case!("source", lookups::source_alone),
    case!("timer", state::timer),
    case!("timer-ordered", state::timer_ordered),
    case!("state-map", state::state_map),
    case!("dedup", state::dedup),
    case!("interval-join", joins::interval),
    case!("as-of-join", joins::as_of),
    // Two ways to look each event up in a table: a join, and a side input.
    case!("latest-join", lookups::latest),
    case!("side-map", lookups::side_map),
    case!("pattern", sequences::pattern),
    // A sum over the minute that precedes each event.
    case!("trailing", sequences::trailing),
    case!("top-10", aggregates::top),
    case!("sliding-max", aggregates::sliding_max),
    case!("float-mean", aggregates::float_mean),
    case!("distinct", aggregates::distinct),
    // A join of each key's latest rows, which retracts outdated matches.
    case!("tables-join", joins::tables),
    // Three groupings in a row, with retractions.
    case!("chain", retractions::chain),
    // A bounded input that is read as a stream, with early and late panes.
    case!("replay", retractions::replay),
    case!("co-group", windows::co_group),
    case!("count-windows", windows::count_windows),
    case!("calendar", windows::calendar),
    case!("async", outputs::async_calls),
    case!("csv-sink", outputs::csv_sink),
    case!("jsonl-sink", outputs::jsonl_sink),
    case!("text-sink", outputs::text_sink),
];
