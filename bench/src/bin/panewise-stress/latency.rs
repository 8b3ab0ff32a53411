//! How long after an event is due its pane reaches the sink, beside a bare hand-off between two threads.

use std::process::ExitCode;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Instant;

use panewise::futures::channel::mpsc::unbounded;
use panewise::prelude::*;

const KEYS: u64 = 10_000;
/// The first tenth of a run warms it up, and is not counted.
const WARM_UP: usize = 10;

fn nanos() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// Sends the number and due time of each event when it is due, in as few messages as that allows. It sleeps between, and what
/// it oversleeps counts as latency.
fn produce(count: u64, rate: f64, send: impl Fn(Vec<(u64, u64)>)) {
    let (start, mut sent) = (nanos(), 0);
    let due = |index: u64| start + (index as f64 / rate * 1e9) as u64;
    while sent < count {
        let reached = count
            .min(((nanos() - start) as f64 * rate / 1e9) as u64 + 1)
            .clamp(sent, sent + 4096);
        if reached > sent {
            send(
                (sent..reached)
                    .map(|index| (index % KEYS, due(index)))
                    .collect(),
            );
        }
        sent = reached;
        std::thread::sleep(Duration::from_nanos(due(sent).saturating_sub(nanos())));
    }
}

fn summary(mut delays: Vec<u64>) -> String {
    delays.drain(..delays.len() / WARM_UP);
    delays.sort_unstable();
    let [median, high] = [50, 99].map(|percent| {
        delays
            .get(delays.len() * percent / 100)
            .map_or(0, |nanos| nanos / 1000)
    });
    format!("median {median} µs, p99 {high} µs")
}

fn hand_off(count: u64, rate: f64) -> String {
    let (sender, receiver) = mpsc::channel::<Vec<(u64, u64)>>();
    let delays = std::thread::spawn(|| {
        receiver
            .into_iter()
            .flatten()
            .map(|(_, due)| nanos() - due)
            .collect()
    });
    produce(count, rate, move |events| _ = sender.send(events));
    summary(delays.join().unwrap_or_default())
}

/// Runs a job with a pane for each event, while `feed` has its input. Returns the delay of one pane in `stride`.
fn through_job(
    options: &RunOptions,
    stride: u64,
    feed: impl FnOnce(&dyn Fn(Vec<(u64, u64)>)),
) -> panewise::Result<Vec<u64>> {
    let (pipeline, (sender, receiver), delays) = (
        Pipeline::new(),
        unbounded(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let recorded = Arc::clone(&delays);
    pipeline
        .read(FromStream::new(receiver))
        .flat_map(|events: Vec<(u64, u64)>| events)
        .window_into(Window::global().trigger(AtCount(1).repeat()).discarding())
        .max_per_key()
        .filter_map(move |(key, due)| due.filter(|_| key % stride == 0))
        .for_each(move |due| _ = recorded.lock().map(|mut delays| delays.push(nanos() - due)));
    let job = pipeline.spawn(options)?;
    feed(&|events| _ = sender.unbounded_send(events));
    drop(sender);
    job.wait()?;
    Ok(delays
        .lock()
        .map(|delays| delays.clone())
        .unwrap_or_default())
}

/// The processor time of all this process's threads, on Linux.
fn busy_nanos() -> u64 {
    let threads = std::fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten();
    let times =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    times
        .filter_map(|times| times.split(' ').next()?.parse::<u64>().ok())
        .sum()
}

fn measure(count: u64, options: &RunOptions) -> panewise::Result<()> {
    let began = nanos();
    through_job(options, 97, |send| produce(count, 1e12, send))?;
    let peak = count as f64 * 1e9 / (nanos() - began) as f64;
    println!("peak: {peak:.0} events/s");
    for (rate, stride) in [(1e5, 1), (peak / 2.0, 97)] {
        let count = rate as u64 * 5;
        let job = summary(through_job(options, stride, |send| {
            produce(count, rate, send)
        })?);
        println!(
            "{rate:.0} events/s: {job}; a bare hand-off: {}",
            hand_off(count, rate)
        );
    }
    let idle = through_job(options, 1, |send| {
        send(vec![(0, 0)]);
        std::thread::sleep(secs(1));
        let before = busy_nanos();
        std::thread::sleep(secs(5));
        println!(
            "idle: {:.3}% of a core",
            busy_nanos().saturating_sub(before) as f64 / 5e7
        );
    });
    idle.map(drop)
}

/// `count` events find the peak rate.
pub(crate) fn run(count: u64, options: &RunOptions) -> ExitCode {
    measure(count, options)
        .map_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
