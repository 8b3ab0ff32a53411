//! Runs Beam's Nexmark queries, and prints their speed or their rows.

mod events;
mod queries;

use std::hint::black_box;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use clap::{Parser, value_parser};
use panewise::Element;
use panewise::prelude::*;
use serde::Serialize;

use crate::events::{Events, Stride};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Each query's name, at its number.
const NAMES: [&str; 13] = [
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

#[derive(Clone, Copy)]
enum Task {
    Query(usize),
    All,
    Dump,
}

fn task(text: &str) -> Result<Task, &'static str> {
    match (text, text.parse()) {
        ("all", _) => Ok(Task::All),
        ("events", _) => Ok(Task::Dump),
        (_, Ok(query)) if query < NAMES.len() => Ok(Task::Query(query)),
        _ => Err("give a number from 0 to 12, `all` or `events`"),
    }
}

/// Runs Beam's Nexmark queries, and prints how many events they take each second
#[derive(Parser)]
struct Args {
    /// A query from 0 to 12, `all`, or `events` to print the input as JSON Lines
    #[arg(value_name = "QUERY", value_parser = task)]
    task: Task,
    /// How many events to generate
    #[arg(long, value_name = "N", default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..))]
    events: u64,
    /// The size of windows and the gap of sessions, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 10_000, value_parser = value_parser!(u64).range(1..))]
    window: u64,
    /// Give the median of this many runs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Print one query's rows as JSON Lines, in place of its speed
    #[arg(long, conflicts_with = "runs")]
    rows: bool,
    #[command(flatten)]
    run: RunOptions,
}

impl Args {
    fn pipeline(&self, query: usize) -> Pipeline {
        let (pipeline, size) = (Pipeline::new(), millis(self.window));
        let events = pipeline.read(Events {
            count: self.events,
            is_recorded: matches!(query, 10 | 12),
        });
        match query {
            0 => self.finish(queries::pass_through(events)),
            1 => self.finish(queries::currency_conversion(events)),
            2 => self.finish(queries::selection(events)),
            3 => self.finish(queries::local_item_suggestion(events)),
            4 => self.finish(queries::average_price_for_category(events, size)),
            5 => self.finish(queries::hot_items(events, size)),
            6 => self.finish(queries::average_selling_price_by_seller(events)),
            7 => self.finish(queries::highest_bid(events, size)),
            8 => self.finish(queries::monitor_new_users(events, size)),
            9 => self.finish(queries::winning_bids(events)),
            10 => self.finish(queries::log_to_sharded_files(events, size)),
            11 => self.finish(queries::user_sessions(events, size)),
            _ => self.finish(queries::processing_time_windows(events, size)),
        }
        pipeline
    }

    fn finish<T: Element + Serialize>(&self, rows: PCollection<T>) {
        if self.rows {
            rows.write(Jsonl::stdout());
        } else {
            rows.for_each(|row| drop(black_box(row)));
        }
    }

    /// The median speed of some work on all the events, in millions a second.
    fn rate(&self, work: impl Fn() -> Result<(), BoxError>) -> Result<f64, BoxError> {
        let mut times = Vec::new();
        for _ in 0..self.runs {
            let began = Instant::now();
            work()?;
            times.push(began.elapsed());
        }
        times.sort_unstable();
        Ok(self.events as f64 / times[times.len() / 2].as_secs_f64() / 1e6)
    }

    fn query_rate(&self, query: usize, runner: &str) -> Result<f64, BoxError> {
        self.rate(|| {
            match self
                .pipeline(query)
                .run(&self.run.clone().with_runner(runner))?
                .ending
            {
                Ending::AlreadyFinished => {
                    Err("each timed run needs a new --checkpoint-dir".into())
                }
                _ => Ok(()),
            }
        })
    }

    fn generator_rate(&self, threads: u64) -> Result<f64, BoxError> {
        let generate = |next| {
            Stride {
                next,
                step: threads,
            }
            .below(self.events)
            .for_each(|event| drop(black_box(event)))
        };
        self.rate(|| {
            thread::scope(|scope| {
                (0..threads).for_each(|next| drop(scope.spawn(move || generate(next))))
            });
            Ok(())
        })
    }

    fn print_one(&self, query: usize) -> Result<(), BoxError> {
        let runner = self.run.runner.as_deref().unwrap_or("streaming");
        let rate = self.query_rate(query, runner)?;
        Ok(writeln!(
            io::stdout(),
            "query {query} on {runner}: {rate:.2} million events a second"
        )?)
    }

    fn print_table(&self) -> Result<(), BoxError> {
        let runners = self
            .run
            .runner
            .as_deref()
            .map_or(vec!["streaming", "microbatch"], |runner| vec![runner]);
        let mut out = io::stdout();
        writeln!(out, "| Query | Name | `{}` |", runners.join("` | `"))?;
        writeln!(out, "| ---: | --- |{}", " ---: |".repeat(runners.len()))?;
        for (query, name) in NAMES.iter().enumerate() {
            let rates = runners
                .iter()
                .map(|runner| Ok(format!("{:.2}", self.query_rate(query, runner)?)));
            writeln!(
                out,
                "| {query} | {name} | {} |",
                rates.collect::<Result<Vec<_>, BoxError>>()?.join(" | ")
            )?;
        }
        let threads = self
            .run
            .parallelism
            .unwrap_or(thread::available_parallelism()?.get());
        let (one, all) = (
            self.generator_rate(1)?,
            self.generator_rate(threads as u64)?,
        );
        writeln!(
            out,
            "\nMillion events a second, over {} events; the median of {} run(s).",
            self.events, self.runs
        )?;
        Ok(writeln!(
            out,
            "The generator alone gives {all:.2} on {threads} thread(s), and {one:.2} on one."
        )?)
    }

    /// Prints the generator's own output, so that a check does not rely on the source.
    fn dump(&self) -> Result<(), BoxError> {
        let mut out = BufWriter::new(io::stdout().lock());
        for (number, event) in (Stride { next: 0, step: 1 }).below(self.events).enumerate() {
            writeln!(
                out,
                r#"{{"number":{number},"event":{}}}"#,
                serde_json::to_string(&event)?
            )?;
        }
        Ok(out.flush()?)
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match (args.task, args.rows) {
        (Task::Query(query), true) => return args.pipeline(query).run_main(&args.run),
        (_, true) => Err("--rows needs the number of one query".into()),
        (Task::Query(query), false) => args.print_one(query),
        (Task::All, false) => args.print_table(),
        (Task::Dump, false) => args.dump(),
    };
    match outcome {
        Err(error)
            if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
