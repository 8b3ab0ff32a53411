//! Windows, joins and searches real flights out of New York, as a batch or as the stream that they once were.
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

mod jobs;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use panewise::Data;
use panewise::prelude::*;

use jobs::{Flight, Observation};

/// Runs one job on flights, and prints its results as CSV
#[derive(Parser)]
struct Args {
    job: Job,
    /// A CSV file of flights in order of departure, a pattern, or - (by default one week of 2013)
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// For weather: a CSV file of observations in order of time (by default those of the same week)
    #[arg(long, value_name = "FILE")]
    weather: Option<PathBuf>,
    /// For airline-names: a CSV file of carriers and their names (by default those of 2013)
    #[arg(long, value_name = "FILE")]
    airlines: Option<PathBuf>,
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
    /// Flights and delays for each airport and day of New York's calendar
    DailyLocal,
    /// Flights and delays by the visibility that was last observed when each was scheduled
    Weather,
    /// Flights and miles of each airline, by its name
    AirlineNames,
    /// Pairs of one aircraft's flights that are from 3 to 8 hours apart
    Turnarounds,
    /// Three flights of one aircraft in a row, within two days, that each left over an hour late
    DelayStreaks,
}

/// The file that the user has named, or else one of the samples.
fn file_or(file: &Option<PathBuf>, sample: &str) -> PathBuf {
    file.clone().unwrap_or_else(|| {
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("examples/data")
            .join(sample)
    })
}

/// The flights, with the settings that say when and how each job's panes fire. A batch ignores the trigger.
fn read_flights(pipeline: &Pipeline, args: &Args) -> PCollection<Flight> {
    let mut source = Csv::new(file_or(&args.input, "flights-week.csv.gz"))
        .event_time(|flight: &Flight| flight.scheduled)
        .clock(|flight| flight.departed);
    let mut panes = Window::inherited()
        .trigger(AtWatermark.early(AtPeriod(hours(1))).late(AtCount(1)))
        .retracting();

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

fn read_weather(pipeline: &Pipeline, args: &Args) -> PCollection<Observation> {
    let source = Csv::new(file_or(&args.weather, "weather-week.csv.gz"))
        .event_time(|seen: &Observation| seen.observed);
    pipeline.read(if args.stream {
        source.replay(Duration::ZERO)
    } else {
        source
    })
}

/// Writes either every pane or the net result.
fn print<T: Data>(rows: PCollection<T>, columns: &str, args: &Args) {
    if !args.panes && args.output.is_none() {
        rows.final_values()
            .write(Csv::stdout().header(columns.split(',')));
        return;
    }
    let panes = rows
        .with_panes()
        .map(|pane| (pane.value, pane.timing, pane.index, pane.retraction));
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
        Job::Hourly | Job::HourlyLate => print_by_window(
            flights.apply(jobs::hourly),
            "origin,flights,total_delay,max_delay",
            &args,
        ),
        Job::Rolling => print_by_window(flights.apply(jobs::rolling), "carrier,flights", &args),
        Job::Rotations => print_by_window(
            flights.apply(jobs::rotations),
            "tailnum,flights,total_distance",
            &args,
        ),
        Job::RotationSizes => print(
            flights.apply(jobs::rotation_sizes),
            "flights,rotations",
            &args,
        ),
        Job::DailyLocal => print_by_window(
            flights.apply(jobs::daily_local),
            "origin,flights,total_delay",
            &args,
        ),
        Job::Weather => {
            let rows = jobs::weather(flights, read_weather(&pipeline, &args));
            print(
                rows,
                "origin,visibility,flights,total_delay,total_age",
                &args,
            );
        }
        Job::AirlineNames => {
            let airlines = pipeline.read(Csv::new(file_or(&args.airlines, "airlines.csv")));
            print(
                jobs::airline_names(flights, airlines),
                "name,flights,total_distance",
                &args,
            );
        }
        Job::Turnarounds => print(
            flights.apply(jobs::turnarounds),
            "first_origin,second_origin,pairs,total_minutes",
            &args,
        ),
        Job::DelayStreaks => print(
            flights.apply(jobs::delay_streaks),
            "tailnum,first_scheduled,last_scheduled,total_delay",
            &args,
        ),
    }
    pipeline.run_main(&args.run)
}
