//! Sums each team's scores by the hour, and leaves out players who are far above that hour's mean.
//!
//! ```text
//! cargo run --example game -- --buffer 1
//! ```
//!
//! The main input (the scores) and the side input (the suspect players) come from the same source.
//! A score waits in state until its hour's side input is ready, so the source is never blocked.
//! `--buffer 1` shows this, by letting only one batch queue between two workers.

use std::collections::HashMap;
use std::process::ExitCode;

use panewise::prelude::*;
use panewise::side::SideInput;
use serde::{Deserialize, Serialize};

/// A player whose total is more than this many times the mean is suspected of being a robot.
const SUSPECT_FACTOR: f64 = 2.5;

/// The points that one player scored at one time.
#[derive(Clone, Serialize, Deserialize)]
struct Score {
    player: u64,
    team: String,
    points: u64,
    at: Timestamp,
}

/// Generates the score that arrives in a given second. Scores are up to a minute out of order. In
/// each hour, one of the 40 players cheats.
fn generate_score(second: u64) -> Score {
    let player = second * 7 % 40;
    let noise = second * second % 61;
    let is_cheating = player == second / 3600;
    Score {
        player,
        team: ["amber", "teal", "violet"][player as usize % 3].into(),
        points: if is_cheating { 500 } else { noise },
        at: at("12:01") + secs(second) - secs(noise),
    }
}

/// Returns a side input that maps each suspect player of a window to that player's total.
fn suspects(scores: PCollection<Score>) -> SideInput<HashMap<u64, u64>> {
    let totals = scores
        .map(|score| (score.player, score.points))
        .sum_per_key();
    let mean = totals
        .clone()
        .aggregate_globally(|a| a.mean(|&(_, total)| total as f64))
        .as_value();
    totals
        .filter_with_side(mean, |&(_, total), mean| {
            mean.flatten()
                .is_some_and(|mean| total as f64 > SUSPECT_FACTOR * mean)
        })
        .as_map()
}

fn main() -> ExitCode {
    let pipeline = Pipeline::new();
    let left_out = pipeline.counter("suspect scores");
    let scores = pipeline
        .read(
            FromIter::repeatable((0..10_000).map(generate_score))
                .event_time(|score| score.at)
                // Read the scores as a stream whose watermark lags by one minute.
                .replay(mins(1)),
        )
        .window_into(Window::fixed(hours(1)).too_late(TooLate::Fail));
    scores
        .clone()
        .filter_with_side(suspects(scores), move |score, suspects| {
            let is_suspect = suspects.contains_key(&score.player);
            if is_suspect {
                left_out.add(1);
            }
            !is_suspect
        })
        .map(|score| (score.team, score.points))
        .sum_per_key()
        .map_with(|total, info| (info.window.start, total))
        .write(Csv::stdout().header(["hour", "team", "points"]));
    pipeline.run_main(&RunOptions::from_args())
}
