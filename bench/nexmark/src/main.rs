//! Runs Beam's Nexmark queries, and prints their speed or their rows.

mod events;
mod queries;

use std::hint::black_box;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use clap::{Parser, value_parser};
use nexmark::event::Event;
use panewise::Element;
use panewise::prelude::*;
use serde::Serialize;

use crate::events::{Events, generate};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The name of each query, indexed by the query's number.
const QUERY_NAMES: [&str; 13] = [
    "Pass-through",
    "Currency conversion",
    "Selection",
    "Local item suggestion",
    "Average price for a category",
    "Hot items",
    "Average selling price by seller",
    "Highest bid",
    "Monitor new users",
    "Winning bids",
    "Log to sharded files",
    "User sessions",
    "Processing-time windows",
];

/// The work that the command line asks for.
#[derive(Clone, Copy)]
enum Task {
    /// Run the query that has this number.
    Query(usize),
    /// Time all queries.
    All,
    /// Print the generated events.
    PrintEvents,
}

fn parse_task(text: &str) -> Result<Task, &'static str> {
    match (text, text.parse()) {
        ("all", _) => Ok(Task::All),
        ("events", _) => Ok(Task::PrintEvents),
        (_, Ok(query)) if query < QUERY_NAMES.len() => Ok(Task::Query(query)),
        _ => Err("give a number from 0 to 12, `all` or `events`"),
    }
}

/// Runs Beam's Nexmark queries, and prints how many events they process each second
#[derive(Parser)]
struct Args {
    /// A query from 0 to 12, `all`, or `events` to print the input as JSON Lines
    #[arg(value_name = "QUERY", value_parser = parse_task)]
    task: Task,
    /// How many events to generate
    #[arg(
        long,
        value_name = "N",
        default_value_t = 5_000_000,
        value_parser = value_parser!(u64).range(1..)
    )]
    events: u64,
    /// The size of windows and the gap of sessions, in milliseconds
    #[arg(
        long,
        value_name = "MS",
        default_value_t = 10_000,
        value_parser = value_parser!(u64).range(1..)
    )]
    window: u64,
    /// Report the median speed of this many runs
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1,
        value_parser = value_parser!(u32).range(1..)
    )]
    runs: u32,
    /// Print one query's rows as JSON Lines, in place of its speed
    #[arg(long, conflicts_with = "runs")]
    rows: bool,
    #[command(flatten)]
    run: RunOptions,
    #[arg(skip)]
    generated: OnceLock<Arc<[Event]>>,
}

impl Args {
    /// Returns the events, which the first call generates.
    fn generated(&self) -> Arc<[Event]> {
        Arc::clone(
            self.generated
                .get_or_init(|| generate(self.events as usize).collect()),
        )
    }

    /// Builds the pipeline of one query.
    fn pipeline(&self, query: usize) -> Pipeline {
        let pipeline = Pipeline::new();
        let size = millis(self.window);
        let events = pipeline.read(Events {
            all: self.generated(),
            // These two queries have processing-time triggers, and must be repeatable.
            records_processing_time: matches!(query, 10 | 12),
        });
        match query {
            0 => self.add_sink(queries::pass_through(events)),
            1 => self.add_sink(queries::currency_conversion(events)),
            2 => self.add_sink(queries::selection(events)),
            3 => self.add_sink(queries::local_item_suggestion(events)),
            4 => self.add_sink(queries::average_price_for_category(events, size)),
            5 => self.add_sink(queries::hot_items(events, size)),
            6 => self.add_sink(queries::average_selling_price_by_seller(events)),
            7 => self.add_sink(queries::highest_bid(events, size)),
            8 => self.add_sink(queries::monitor_new_users(events, size)),
            9 => self.add_sink(queries::winning_bids(events)),
            10 => self.add_sink(queries::log_to_sharded_files(events, size)),
            11 => self.add_sink(queries::user_sessions(events, size)),
            _ => self.add_sink(queries::processing_time_windows(events, size)),
        }
        pipeline
    }

    /// Adds a sink that prints the rows if `--rows` is given. Otherwise the sink drops the rows, in
    /// a way that the compiler cannot optimize away.
    fn add_sink<T: Element + Serialize>(&self, rows: PCollection<T>) {
        if self.rows {
            rows.write(Jsonl::stdout());
        } else {
            rows.for_each(|row| drop(black_box(row)));
        }
    }

    /// Times `work`, which processes all events, and returns its median speed in millions of events
    /// a second.
    fn median_rate(&self, work: impl Fn() -> Result<(), BoxError>) -> Result<f64, BoxError> {
        // Generating the events is not timed.
        self.generated();
        let mut times = Vec::new();
        for _ in 0..self.runs {
            let began = Instant::now();
            work()?;
            times.push(began.elapsed());
        }
        times.sort_unstable();
        Ok(self.events as f64 / times[times.len() / 2].as_secs_f64() / 1e6)
    }

    /// Returns the speed of a query on a runner, in millions of events a second.
    fn query_rate(&self, query: usize, runner: &str) -> Result<f64, BoxError> {
        self.median_rate(|| {
            let report = self
                .pipeline(query)
                .run(&self.run.clone().with_runner(runner))?;
            if matches!(report.ending, Ending::AlreadyFinished) {
                return Err("each timed run needs a new --checkpoint-dir".into());
            }
            Ok(())
        })
    }

    /// Prints the speed of one query.
    fn print_query_rate(&self, query: usize) -> Result<(), BoxError> {
        let runner = self.run.runner.as_deref().unwrap_or("streaming");
        let rate = self.query_rate(query, runner)?;
        writeln!(
            io::stdout(),
            "query {query} on {runner}: {rate:.2} million events a second"
        )?;
        Ok(())
    }

    /// Prints a Markdown table of the speed of every query.
    fn print_table(&self) -> Result<(), BoxError> {
        let runners = match self.run.runner.as_deref() {
            Some(runner) => vec![runner],
            None => vec!["streaming", "microbatch"],
        };
        let mut out = io::stdout();
        writeln!(out, "| Query | Name | `{}` |", runners.join("` | `"))?;
        writeln!(out, "| ---: | --- |{}", " ---: |".repeat(runners.len()))?;
        for (query, name) in QUERY_NAMES.iter().enumerate() {
            let mut rates = Vec::new();
            for runner in &runners {
                rates.push(format!("{:.2}", self.query_rate(query, runner)?));
            }
            writeln!(out, "| {query} | {name} | {} |", rates.join(" | "))?;
        }
        writeln!(
            out,
            "\nMillion events a second, over {} events; the median of {} run(s).",
            self.events, self.runs
        )?;
        Ok(())
    }

    /// Prints the events straight from the generator, so that a check of the queries' results does
    /// not depend on the source in events.rs.
    fn print_events(&self) -> Result<(), BoxError> {
        let mut out = BufWriter::new(io::stdout().lock());
        for (number, event) in generate(self.events as usize).enumerate() {
            let event = serde_json::to_string(&event)?;
            writeln!(out, r#"{{"number":{number},"event":{event}}}"#)?;
        }
        out.flush()?;
        Ok(())
    }
}

/// Returns whether the reader of standard output, such as `head`, has closed the pipe.
fn is_broken_pipe(error: &BoxError) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match (args.task, args.rows) {
        (Task::Query(query), true) => return args.pipeline(query).run_main(&args.run),
        (_, true) => Err("--rows needs the number of one query".into()),
        (Task::Query(query), false) => args.print_query_rate(query),
        (Task::All, false) => args.print_table(),
        (Task::PrintEvents, false) => args.print_events(),
    };
    match outcome {
        Err(error) if !is_broken_pipe(&error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
