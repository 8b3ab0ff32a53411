//! Puts random jobs through simulated faults, and compares what they publish with an unbroken run.
//!
//! `SIMULATION_SEEDS=0..100000 cargo test --profile checked --test simulation` runs more seeds than
//! the default.

mod folders;
mod jobs;
mod outages;

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use jobs::{Job, Row};
use panewise::prelude::*;
use panewise::testing::{Simulated, simulate, simulate_cluster};

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("SIMULATION_SEEDS") else {
        return default;
    };
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

fn counted(rows: impl IntoIterator<Item = Row>) -> BTreeMap<Row, i64> {
    let mut counts = BTreeMap::new();
    rows.into_iter()
        .for_each(|row| *counts.entry(row).or_default() += 1);
    counts
}

/// The rows with their retractions cancelled, and without what depends on timing.
fn net(rows: &[Row]) -> BTreeMap<(Interval, u8, i64), i64> {
    let mut standing = BTreeMap::new();
    for &(window, key, value, _, _, retraction) in rows {
        *standing.entry((window, key, value)).or_default() += if retraction { -1 } else { 1 };
    }
    standing.retain(|_, count| *count != 0);
    standing
}

fn rows_in(simulated: &Simulated, output: &str) -> Vec<Row> {
    let mut text = String::new();
    for (path, bytes) in simulated
        .files
        .iter()
        .filter(|(path, _)| path.to_str().unwrap().contains(output))
    {
        if path.extension().unwrap() == "gz" {
            flate2::read::MultiGzDecoder::new(&bytes[..])
                .read_to_string(&mut text)
                .unwrap();
        } else {
            text += str::from_utf8(bytes).unwrap();
        }
    }
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Every other seed runs in a cluster's order of events.
fn is_on_cluster(seed: u64) -> bool {
    seed % 2 == 1
}

fn check(seed: u64) -> Result<Simulated, String> {
    let job = Job::generate(seed);
    let pipeline = Pipeline::new();
    let expected = job.rows(&pipeline).collect();
    pipeline
        .run(&RunOptions::default().with_runner("direct"))
        .unwrap();
    let expected = expected.take();

    let build = |pipeline: &Pipeline| job.build(pipeline);
    let simulated = if is_on_cluster(seed) {
        simulate_cluster(seed, build)
    } else {
        simulate(seed, build)
    };
    let simulated = simulated.map_err(|error| error.to_string())?;
    for (output, guarantee) in job.outputs() {
        let found = rows_in(&simulated, output);
        let (has, wants) = (counted(found.clone()), counted(expected.clone()));
        let covers = |a: &BTreeMap<Row, i64>, b: &BTreeMap<Row, i64>| {
            b.iter().all(|(row, count)| a.get(row) >= Some(count))
        };
        let is_right = match guarantee {
            Guarantee::ExactlyOnce if job.has_fixed_panes() => has == wants,
            Guarantee::ExactlyOnce => net(&found) == net(&expected),
            Guarantee::AtLeastOnce => covers(&has, &wants) && has.len() == wants.len(),
            Guarantee::AtMostOnce => covers(&wants, &has) && (simulated.faults > 0 || has == wants),
        };
        if !is_right {
            return Err(format!(
                "with the seed {seed}: {output} is not {guarantee}: {} rows for {}",
                found.len(),
                expected.len()
            ));
        }
    }
    Ok(simulated)
}

#[test]
fn faults_lose_and_duplicate_nothing() {
    let Range { start: first, end } = seeds(0..400);
    let (next, crashes, rivalries) = (AtomicU64::new(first), AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        for seed in
            std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&seed| seed < end)
        {
            let simulated = check(seed)
                .inspect_err(|_| next.store(end, SeqCst))
                .unwrap();
            crashes.fetch_add(simulated.crashes.into(), SeqCst);
            rivalries.fetch_add(simulated.rivalries.into(), SeqCst);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| drop(scope.spawn(work)))
    });
    let (crashes, rivalries) = (crashes.into_inner(), rivalries.into_inner());
    println!(
        "{} runs, {crashes} crashes, {rivalries} second copies",
        end - first
    );
    assert!(end - first < 100 || (crashes > end - first && rivalries > (end - first) / 4));
}

#[test]
fn a_seed_replays_exactly() {
    let runs = Vec::from_iter((0..30).map(|seed| check(seed).unwrap()));
    for (seed, run) in (0..).zip(&runs) {
        assert_eq!(&check(seed).unwrap(), run, "seed {seed}");
    }
    assert!(runs.windows(2).all(|pair| pair[0].trace != pair[1].trace));
}
