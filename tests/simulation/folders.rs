//! Outputs that stay hidden over many checkpoints: a file for each window, and a batch's folder.

use panewise::prelude::*;
use panewise::testing::{Simulated, simulate, simulate_cluster};

use crate::{is_on_cluster, seeds};

fn run(seed: u64, build: impl Fn(&Pipeline)) -> Simulated {
    let simulated = if is_on_cluster(seed) {
        simulate_cluster(seed, build)
    } else {
        simulate(seed, build)
    };
    simulated.unwrap_or_else(|error| panic!("seed {seed}: {error}"))
}

fn sorted_numbers<'a>(files: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<i64> {
    let lines = files
        .into_iter()
        .flat_map(|bytes| str::from_utf8(bytes).unwrap().lines());
    let mut numbers = Vec::from_iter(lines.map(|line| line.parse().unwrap()));
    numbers.sort_unstable();
    numbers
}

#[test]
fn each_window_has_one_whole_file() {
    for seed in seeds(0..300) {
        let simulated = run(seed, |pipeline| {
            let numbers = FromIter::repeatable(0..300_i64)
                .event_time(|&number| Timestamp::EPOCH + secs(number.unsigned_abs()))
                .replay(secs(0));
            pipeline
                .read(numbers)
                .window_into(Window::fixed(mins(1)))
                .apply(Text::new("out").per_window());
        });
        assert_eq!(simulated.files.len(), 5, "seed {seed}");
        for (minute, (path, bytes)) in (0..).zip(&simulated.files) {
            let name = format!("19700101T000{minute}00Z-19700101T000{}00Z.txt", minute + 1);
            assert!(path.ends_with(name), "seed {seed}: {path:?}");
            let expected = Vec::from_iter(minute * 60..minute * 60 + 60);
            assert_eq!(sorted_numbers([bytes]), expected, "seed {seed}");
        }
    }
}

#[test]
fn a_batch_that_is_one_result_has_each_record_once() {
    for seed in seeds(0..300) {
        let simulated = run(seed, |pipeline| {
            let folder = Text::new("out").parts().as_one_result().max_bytes(200);
            pipeline
                .read(FromIter::repeatable(0..300))
                .reshuffle()
                .write(folder);
        });
        let numbers = sorted_numbers(simulated.files.values());
        assert_eq!(numbers, Vec::from_iter(0..300), "seed {seed}");
    }
}
