//! Summarises the earthquakes of each seismic network in windows of six hours, from nested JSON.
//!
//! The input is the US Geological Survey's GeoJSON feed, with one feature on each line.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

/// Summarises the earthquakes of each seismic network in windows of six hours, as CSV
#[derive(Parser)]
struct Args {
    /// A JSON Lines file of USGS GeoJSON features, a glob pattern, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    run: RunOptions,
}

/// One seismic event in the feed.
#[derive(Clone, Serialize, Deserialize)]
struct Feature {
    properties: Properties,
    geometry: Geometry,
}

/// The attributes of an event.
#[derive(Clone, Serialize, Deserialize)]
struct Properties {
    /// The type of event, such as "earthquake" or "quarry blast".
    #[serde(rename = "type")]
    kind: String,
    /// The time of the event, in milliseconds since the Unix epoch.
    time: i64,
    /// The code of the seismic network that reported the event.
    net: String,
    /// The number of people who reported feeling the event.
    felt: Option<u64>,
    /// The significance of the event, from 0 upwards.
    sig: u32,
}

/// The location of an event.
#[derive(Clone, Serialize, Deserialize)]
struct Geometry {
    /// Longitude, latitude, and depth in kilometres.
    coordinates: [f64; 3],
}

/// The depth from which an earthquake counts as deep.
const DEEP_KM: f64 = 70.0;

fn is_deep(quake: &Feature) -> bool {
    let [_longitude, _latitude, depth_km] = quake.geometry.coordinates;
    depth_km >= DEEP_KM
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    pipeline
        .read(
            Jsonl::new(&args.file)
                .event_time(|event: &Feature| Timestamp::from_millis(event.properties.time)),
        )
        .filter(|event| event.properties.kind == "earthquake")
        .key_by(|quake| quake.properties.net.clone())
        .window_into(Window::fixed(hours(6)))
        .aggregate_per_key(|a| {
            (
                a.count(),
                a.sum(|quake| if is_deep(quake) { 1_u64 } else { 0 }),
                a.sum(|quake| quake.properties.felt.unwrap_or(0)),
                a.max(|quake| quake.properties.sig),
            )
        })
        .map_with(|summary, info| (info.window, summary))
        .write(Csv::stdout().header([
            "window_start",
            "window_end",
            "net",
            "quakes",
            "deep",
            "felt",
            "max_sig",
        ]));
    pipeline.run_main(&args.run)
}
