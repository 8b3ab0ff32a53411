//! Windows real flights out of New York into panes, as a batch or as the stream that they once were.
//!
//! ```text
//! cargo run --example flights -- hourly-late --panes
//! cargo run --example flights -- rotations --stream --runner microbatch
//! cargo run --example flights -- rotations --stream --rate 500 --output panes --checkpoint-dir checkpoints
//! ```
//!
//! Kill the last of these at any moment and run it again: `panes` ends up with each row once.
//!
//! A flight's event time is when it was scheduled, and it arrives in the stream when it really left. So a
//! delayed flight is a late element.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use panewise::Data;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

/// Windows flights into panes, and prints them as CSV
#[derive(Parser)]
struct Args {
    job: Job,
    /// A CSV file of flights in order of departure, a pattern, or - (by default one week of 2013)
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Replay the file as a stream, with early and late panes
    #[arg(long)]
    stream: bool,
    /// Print each pane and retraction as it fires, instead of the net result
    #[arg(long)]
    panes: bool,
    /// Write the rows of --panes into this folder, as part files
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Read at most this many rows a second
    #[arg(long, value_name = "ROWS_PER_S")]
    rate: Option<f64>,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Job {
    /// Flights and delays for each airport and hour
    Hourly,
    /// The same, always as a stream, with a hasty watermark and an hour's allowed lateness
    HourlyLate,
    /// Flights of each carrier in the last 24 hours, every 6 hours
    Rolling,
    /// Each aircraft's runs of flights with less than 12 hours between them
    Rotations,
    /// How many rotations there are of each size, which is right only if merged ones are retracted
    RotationSizes,
}

#[derive(Clone, Serialize, Deserialize)]
struct Flight {
    scheduled: Timestamp,
    departed: Timestamp,
    origin: String,
    carrier: String,
    tailnum: String,
    /// Minutes, negative when early.
    dep_delay: i64,
    /// Miles.
    distance: u64,
}

/// The number of flights, and their total and greatest delay.
type Delays = (u64, i64, Option<i64>);

fn hourly(flights: PCollection<Flight>) -> PCollection<(String, Delays)> {
    flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::fixed(hours(1)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&delay| delay), a.max(|&delay| delay)))
}

fn rolling(flights: PCollection<Flight>) -> PCollection<(String, u64)> {
    flights.map(|flight| flight.carrier).window_into(Window::sliding(hours(24), hours(6))).count_per_element()
}

fn rotations(flights: PCollection<Flight>) -> PCollection<(String, (u64, u64))> {
    flights
        .map(|flight| (flight.tailnum, flight.distance))
        .window_into(Window::sessions(hours(12)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&distance| distance)))
}

fn rotation_sizes(flights: PCollection<Flight>) -> PCollection<(u64, u64)> {
    flights.apply(rotations).map(|(_, (size, _))| size).window_into(Window::global()).count_per_element()
}

/// The flights, with the settings that say when and how each job's panes fire. A batch ignores the trigger.
fn read_flights(pipeline: &Pipeline, args: &Args) -> PCollection<Flight> {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/flights-week.csv.gz");
    let mut source = Csv::new(args.input.as_deref().unwrap_or(sample.as_ref()))
        .event_time(|flight: &Flight| flight.scheduled)
        .clock(|flight| flight.departed);
    let mut panes =
        Window::inherited().trigger(AtWatermark.early(AtPeriod(hours(1))).late(AtCount(1))).retracting();

    if args.job == Job::HourlyLate {
        source = source.replay(mins(30));
        panes = panes.allowed_lateness(hours(1)).too_late(TooLate::Drop);
    } else if args.stream {
        // No flight of 2013 was further out of order than this.
        source = source.replay(hours(22));
        panes = panes.too_late(TooLate::Fail);
    }
    if let Some(rate) = args.rate {
        source = source.rate(rate);
    }
    pipeline.read(source).window_into(panes)
}

/// Writes either every pane or the net result.
fn print<T: Data>(rows: PCollection<T>, columns: &str, args: &Args) {
    if !args.panes && args.output.is_none() {
        rows.final_values().write(Csv::stdout().header(columns.split(',')));
        return;
    }
    let panes = rows.with_panes().map(|pane| (pane.value, pane.timing, pane.index, pane.retraction));
    let header = columns.split(',').chain(["timing", "index", "retraction"]);
    match &args.output {
        Some(folder) => panes.write(Csv::new(folder).header(header).parts()),
        None => panes.write(Csv::stdout().header(header)),
    };
}

fn print_by_window<T: Data>(results: PCollection<T>, columns: &str, args: &Args) {
    let rows = results.map_with(|result, info| (info.window, result));
    print(rows, &format!("window_start,window_end,{columns}"), args);
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    let flights = read_flights(&pipeline, &args);
    match args.job {
        Job::Hourly | Job::HourlyLate => {
            print_by_window(flights.apply(hourly), "origin,flights,total_delay,max_delay", &args)
        }
        Job::Rolling => print_by_window(flights.apply(rolling), "carrier,flights", &args),
        Job::Rotations => print_by_window(flights.apply(rotations), "tailnum,flights,total_distance", &args),
        Job::RotationSizes => print(flights.apply(rotation_sizes), "flights,rotations", &args),
    }
    pipeline.run_main(&args.run)
}
