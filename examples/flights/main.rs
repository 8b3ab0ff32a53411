//! Runs windows, joins and pattern searches on real flights out of New York, either as a batch or
//! replayed as a stream.
//!
//! ```text
//! cargo run --example flights -- hourly-late --panes
//! cargo run --example flights -- rotations --stream --runner microbatch
//! cargo run --example flights -- rotations --stream --rate 500 \
//!     --output panes --checkpoint-dir checkpoints
//! ```
//!
//! Kill the last of these commands at any moment and run it again. The folder `panes` still ends up
//! with each row exactly once.
//!
//! A flight's event time is its scheduled departure, and the flight arrives in the stream at its
//! actual departure. So a delayed flight is out of order, and may be a late element.
//!
//! A *retraction* cancels an earlier pane that a new pane replaces. The *net result* is what
//! remains after all panes and retractions.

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
    /// The job to run
    job: Job,
    /// A CSV file of flights in order of departure, a glob pattern, or - for standard input (by
    /// default one week of 2013)
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// For the job weather: a CSV file of observations in order of time (by default the same week)
    #[arg(long, value_name = "FILE")]
    weather: Option<PathBuf>,
    /// For the job airline-names: a CSV file of carriers and their names (by default from 2013)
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

/// The jobs that this example can run.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Job {
    /// Flights and delays for each airport and hour
    Hourly,
    /// Like hourly, but always a stream, with a watermark lag of only 30 minutes and an hour's
    /// allowed lateness
    HourlyLate,
    /// Flights of each carrier in the last 24 hours, every 6 hours
    Rolling,
    /// Each aircraft's runs of flights with less than 12 hours between them
    Rotations,
    /// The number of rotations of each size, which is right only if merged rotations are retracted
    RotationSizes,
    /// Flights and delays for each airport and day of New York's calendar
    DailyLocal,
    /// Flights and delays by the visibility that was last observed at each flight's scheduled time
    Weather,
    /// Flights and miles of each airline, by its name
    AirlineNames,
    /// Pairs of one aircraft's flights that are from 3 to 8 hours apart
    Turnarounds,
    /// Three flights of one aircraft in a row, within two days, that each left over an hour late
    DelayStreaks,
}

/// Returns the file that the user has named, or else the file `sample` in examples/data.
fn file_or_sample(file: &Option<PathBuf>, sample: &str) -> PathBuf {
    match file {
        Some(file) => file.clone(),
        None => Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("examples/data")
            .join(sample),
    }
}

/// Reads the flights, and sets the trigger, mode and lateness that each job inherits. A batch
/// ignores the trigger. The actual departures serve as processing time (`clock`), and `replay(lag)`
/// reads the file as a stream whose watermark is `lag` behind the greatest event time.
fn read_flights(pipeline: &Pipeline, args: &Args) -> PCollection<Flight> {
    let mut source = Csv::new(file_or_sample(&args.input, "flights-week.csv.gz"))
        .event_time(|flight: &Flight| flight.scheduled)
        .clock(|flight| flight.departed);
    let mut settings = Window::inherited()
        .trigger(AtWatermark.early(AtPeriod(hours(1))).late(AtCount(1)))
        .retracting();

    if args.job == Job::HourlyLate {
        source = source.replay(mins(30));
        settings = settings.allowed_lateness(hours(1)).too_late(TooLate::Drop);
    } else if args.stream {
        // No flight of 2013 was further out of order than this.
        source = source.replay(hours(22));
        settings = settings.too_late(TooLate::Fail);
    }
    if let Some(rate) = args.rate {
        source = source.rate(rate);
    }
    pipeline.read(source).window_into(settings)
}

/// Reads the weather observations, which are in order of time.
fn read_weather(pipeline: &Pipeline, args: &Args) -> PCollection<Observation> {
    let mut source = Csv::new(file_or_sample(&args.weather, "weather-week.csv.gz"))
        .event_time(|seen: &Observation| seen.observed);
    if args.stream {
        source = source.replay(Duration::ZERO);
    }
    pipeline.read(source)
}

/// Writes either every pane or the net result as CSV. `columns` is the header, with commas.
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

/// Writes results as [`print`] does, with the bounds of each result's window as the first columns.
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
            let airlines = pipeline.read(Csv::new(file_or_sample(&args.airlines, "airlines.csv")));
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
