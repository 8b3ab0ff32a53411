//! The workload `latency`, which measures the time from when an event is due (scheduled to be sent)
//! until its pane reaches the sink. As a baseline, it measures the latency of a *hand-off*: sending
//! the events from one thread to another through a channel, without Panewise.

use std::process::ExitCode;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Instant;

use panewise::futures::channel::mpsc::unbounded;
use panewise::prelude::*;

const KEYS: u64 = 10_000;
/// The first tenth of a run's measurements is warm-up, and is not counted.
const WARM_UP_DIVISOR: usize = 10;
/// The most events that the producer sends through the channel as one message.
const MAX_EVENTS_PER_MESSAGE: u64 = 4096;
/// At high rates, only one key in this many is measured.
const SAMPLING_STRIDE: u64 = 97;
/// A rate, in events a second, that is so high that the producer never waits.
const UNLIMITED_RATE: f64 = 1e12;
/// The length of each timed run, and of the measurement of the CPU use of a job that gets no input.
const RUN_SECS: u64 = 5;

/// An event as the pipeline takes it: a key, and the [`now_nanos`] at which the event was due.
type Event = (u64, u64);

/// Returns the nanoseconds since the first call.
fn now_nanos() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// Sends `count` events at `rate` events a second. Events that are due together share a message.
/// The producer sleeps between messages, and any time that it oversleeps counts as latency.
fn produce(count: u64, rate: f64, send: impl Fn(Vec<Event>)) {
    let start = now_nanos();
    let due_nanos = |index: u64| start + (index as f64 / rate * 1e9) as u64;
    let mut sent = 0;
    while sent < count {
        let due_count = ((now_nanos() - start) as f64 * rate / 1e9) as u64 + 1;
        let end = due_count
            .min(count)
            .clamp(sent, sent + MAX_EVENTS_PER_MESSAGE);
        if end > sent {
            send(
                (sent..end)
                    .map(|index| (index % KEYS, due_nanos(index)))
                    .collect(),
            );
        }
        sent = end;
        std::thread::sleep(Duration::from_nanos(
            due_nanos(sent).saturating_sub(now_nanos()),
        ));
    }
}

/// Returns the median and the 99th percentile of latencies in nanoseconds, as text.
fn summarize(mut latencies: Vec<u64>) -> String {
    latencies.drain(..latencies.len() / WARM_UP_DIVISOR);
    latencies.sort_unstable();
    let percentile_micros = |percent: usize| {
        let index = latencies.len() * percent / 100;
        latencies.get(index).map_or(0, |nanos| nanos / 1000)
    };
    format!(
        "median {} µs, p99 {} µs",
        percentile_micros(50),
        percentile_micros(99)
    )
}

/// Sends events to another thread through a channel, and returns the latency of each event.
fn hand_off_latencies(count: u64, rate: f64) -> Vec<u64> {
    let (sender, receiver) = mpsc::channel::<Vec<Event>>();
    let consumer = std::thread::spawn(|| {
        let events = receiver.into_iter().flatten();
        events.map(|(_, due)| now_nanos() - due).collect()
    });
    produce(count, rate, move |events| _ = sender.send(events));
    consumer.join().unwrap_or_default()
}

/// Runs a job that fires a pane for each event, and returns the latencies of one key in `stride`.
///
/// `feed` is given a function that sends events to the job. The input ends when `feed` returns.
fn job_latencies(
    options: &RunOptions,
    stride: u64,
    feed: impl FnOnce(&dyn Fn(Vec<Event>)),
) -> panewise::Result<Vec<u64>> {
    let pipeline = Pipeline::new();
    let (sender, receiver) = unbounded();
    let latencies = Arc::new(Mutex::new(Vec::new()));
    let sink_latencies = Arc::clone(&latencies);
    pipeline
        .read(FromStream::new(receiver))
        .flat_map(|events: Vec<Event>| events)
        .window_into(Window::global().trigger(AtCount(1).repeat()).discarding())
        // Each pane has one event, so its maximum is the time at which that event was due.
        .max_per_key()
        .filter_map(move |(key, due)| if key % stride == 0 { due } else { None })
        .for_each(move |due| {
            if let Ok(mut latencies) = sink_latencies.lock() {
                latencies.push(now_nanos() - due);
            }
        });
    let job = pipeline.spawn(options)?;
    feed(&|events| _ = sender.unbounded_send(events));
    drop(sender);
    job.wait()?;
    Ok(latencies
        .lock()
        .map(|latencies| latencies.clone())
        .unwrap_or_default())
}

/// Returns the CPU time that all threads of this process have used. It works only on Linux, and
/// returns 0 elsewhere.
fn cpu_nanos() -> u64 {
    let Ok(threads) = std::fs::read_dir("/proc/self/task") else {
        return 0;
    };
    threads
        .flatten()
        .filter_map(|thread| {
            // The first number in `schedstat` is the thread's time on a CPU.
            let schedstat = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            schedstat.split(' ').next()?.parse::<u64>().ok()
        })
        .sum()
}

/// Prints the job's peak rate, its latency at a low rate and at half of the peak rate, and its CPU
/// use while it gets no input.
fn measure(count: u64, options: &RunOptions) -> panewise::Result<()> {
    let began = now_nanos();
    job_latencies(options, SAMPLING_STRIDE, |send| {
        produce(count, UNLIMITED_RATE, send)
    })?;
    let peak = count as f64 * 1e9 / (now_nanos() - began) as f64;
    println!("peak: {peak:.0} events/s");

    for (rate, stride) in [(1e5, 1), (peak / 2.0, SAMPLING_STRIDE)] {
        let count = rate as u64 * RUN_SECS;
        let job = summarize(job_latencies(options, stride, |send| {
            produce(count, rate, send)
        })?);
        let hand_off = summarize(hand_off_latencies(count, rate));
        println!("{rate:.0} events/s: {job}; a bare hand-off: {hand_off}");
    }

    job_latencies(options, 1, |send| {
        // Send one event, and let the job settle before measuring.
        send(vec![(0, 0)]);
        std::thread::sleep(secs(1));
        let before = cpu_nanos();
        std::thread::sleep(secs(RUN_SECS));
        let busy_secs = cpu_nanos().saturating_sub(before) as f64 / 1e9;
        println!(
            "idle: {:.3}% of a core",
            100.0 * busy_secs / RUN_SECS as f64
        );
    })?;
    Ok(())
}

/// Runs the workload. `count` is the number of events with which the peak rate is measured.
pub(crate) fn run(count: u64, options: &RunOptions) -> ExitCode {
    match measure(count, options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
