//! Summarises earthquakes for each seismic network and six hours, from nested JSON.
//!
//! The input is the US Geological Survey's GeoJSON feed, with one feature a line.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

/// Summarises earthquakes for each seismic network and six hours, as CSV
#[derive(Parser)]
struct Args {
    /// A JSON Lines file of USGS GeoJSON features, a pattern, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(Clone, Serialize, Deserialize)]
struct Feature {
    properties: Properties,
    geometry: Geometry,
}

#[derive(Clone, Serialize, Deserialize)]
struct Properties {
    #[serde(rename = "type")]
    kind: String,
    /// Milliseconds since the Unix epoch.
    time: i64,
    net: String,
    /// How many people reported feeling it.
    felt: Option<u64>,
    /// Its significance, from 0 upwards.
    sig: u32,
}

#[derive(Clone, Serialize, Deserialize)]
struct Geometry {
    /// Longitude, latitude, and depth in kilometres.
    coordinates: [f64; 3],
}

const DEEP_KM: f64 = 70.0;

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
                a.sum(|quake| u64::from(quake.geometry.coordinates[2] >= DEEP_KM)),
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
