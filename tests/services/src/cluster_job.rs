//! Jobs for the tests on Flink.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use panewise::io::codec::Utf8;
use panewise::io::tcp::TcpSource;
use panewise::prelude::*;

#[derive(Parser)]
struct Args {
    job: String,
    /// A folder, or any text.
    place: PathBuf,
    #[arg(long, default_value_t = 1e9)]
    rate: f64,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(serde::Serialize)]
struct Size {
    sum: i64,
    sessions: u64,
}

/// Half of the numbers below 20,000, each a second after the one before.
fn numbers(pipeline: &Pipeline, half: i64, rate: f64) -> PCollection<i64> {
    let numbers = FromIter::new((half..20_000).step_by(2)).event_time(|&n| Timestamp::from_secs(n));
    pipeline
        .read(
            numbers
                .clock(|&n| Timestamp::from_secs(n))
                .replay(secs(5))
                .rate(rate),
        )
        .named(format!("half {half}"))
}

/// Sessions that merge and retract into a second grouping, behind a side input.
fn sizes(pipeline: &Pipeline, numbers: PCollection<i64>) -> PCollection<(i64, u64)> {
    let weights = pipeline
        .create((0..7).map(|rest| (rest, rest + 1)))
        .named("weights")
        .as_map();
    let eager = Window::sessions(secs(400))
        .trigger(AtWatermark.early(AtPeriod(mins(5))))
        .retracting();
    let weighed = numbers
        .map_with_side(weights, |n, weights| (n * n % 1009, weights[&(n % 7)]))
        .named("weigh");
    let sessions = weighed
        .window_into(eager.too_late(TooLate::Fail))
        .sum_per_key()
        .named("sessions");
    sessions
        .map(|(_, sum)| (sum, ()))
        .window_into(Window::global())
        .count_per_key()
        .named("sizes")
}

/// Every sort of state, and of output to files.
fn everything(pipeline: &Pipeline, folder: &Path, rate: f64) {
    let all = numbers(pipeline, 0, rate).flatten_with(numbers(pipeline, 1, rate));
    all.clone()
        .reshuffle()
        .write(Text::new(folder.join("copy")).parts().max_age(secs(2)))
        .named("copy");
    let sizes = sizes(pipeline, all.clone())
        .with_panes()
        .map(|pane| (pane.value, pane.retraction));
    sizes
        .write(Jsonl::new(folder.join("sizes")).parts())
        .named("changes");
    let keyed = all
        .key_by(|n| n % 300)
        .window_into(Window::global().too_late(TooLate::Fail));
    let sums = keyed.stateful(|sum: &mut i64, n, cx| {
        *sum += n;
        cx.set_timer("soon", cx.time() + secs(100))
    });
    let sums = sums.on_timer(|sum, _, cx| {
        cx.emit(*sum);
        Ok(())
    });
    sums.in_event_time_order()
        .outputs()
        .named("sums")
        .write(Text::new(folder.join("sums.txt")))
        .named("whole");
}

fn main() -> ExitCode {
    let (
        Args {
            job,
            place,
            rate,
            run,
        },
        pipeline,
    ) = (Args::parse(), Pipeline::new());
    println!("main has begun");
    match &*job {
        "everything" => everything(&pipeline, &place, rate),
        "collect" => {
            let (all, seen) = (numbers(&pipeline, 0, rate), pipeline.counter("seen"));
            all.clone()
                .filter(|n| n % 10_000 == 0)
                .for_each(move |n| (seen.add(1), println!("saw {n}")).0);
            let sizes = sizes(&pipeline, all.clone()).final_values().collect();
            let (all, status) = (all.collect(), pipeline.run_main(&run));
            println!(
                "{:?}\n{}",
                sizes.take_sorted(),
                all.take_sorted() == Vec::from_iter((0..20_000).step_by(2))
            );
            return status;
        }
        "stored" => {
            let sizes = sizes(&pipeline, numbers(&pipeline, 0, rate)).final_values();
            sizes
                .map(|(sum, sessions)| Size { sum, sessions })
                .write(Csv::stdout());
        }
        "watch" => {
            let lines = Text::new(place.join("in/*")).watch();
            let eager = Window::global().trigger(Never).discarding();
            pipeline
                .read(lines)
                .window_into(eager)
                .count_per_element()
                .write(Jsonl::new(place.join("counts")).parts());
        }
        "tcp" => {
            let lines = pipeline.read(TcpSource::new(place.display().to_string(), Utf8));
            let slowly = lines.map(|line: String| {
                std::thread::sleep(millis(1));
                line
            });
            let folder = std::path::absolute("lines").unwrap();
            slowly.write(Text::new(folder).parts().max_age(hours(1)));
        }
        "prepared" => {
            let prepare = || {
                let mut log = std::fs::File::options()
                    .create(true)
                    .append(true)
                    .open(place.join("prepared"))?;
                Ok(std::io::Write::write_all(&mut log, b"once\n")?)
            };
            return panewise::main(&run, prepare, |pipeline| {
                let rows = numbers(pipeline, 0, rate)
                    .reshuffle()
                    .map(|n| vec![n; if n == 4000 { 2 } else { 1 }]);
                let written = rows.write(Csv::new(place.join("rows")).header(["n"]).parts());
                written
                    .rejects()
                    .map(|reject| reject.record)
                    .write(Text::new(place.join("rejects")).parts());
            });
        }
        "panic" => pipeline
            .create([1])
            .reshuffle()
            .map(|n| assert_eq!(n, 2, "a closure has given up"))
            .named("check")
            .discard(),
        "stuck" => {
            _ = pipeline
                .create([1])
                .for_each(|_| std::thread::sleep(hours(1)))
        }
        "stdin" => pipeline.read(Text::new("-")).discard(),
        _ => return ExitCode::FAILURE,
    }
    pipeline.run_main(&run)
}
