//! Adds up each team's scores by the hour, without those of players who are far above that hour's mean.
//!
//! ```text
//! cargo run --example game -- --buffer 1
//! ```
//!
//! The scores and the side input that judges them come from one source. A score waits in state until its hour is over, so
//! the source is never held up.

use std::collections::HashMap;
use std::process::ExitCode;

use panewise::prelude::*;
use panewise::side::SideInput;
use serde::{Deserialize, Serialize};

/// A player with more than this many times the mean is taken for a robot.
const FAR_ABOVE: f64 = 2.5;

#[derive(Clone, Serialize, Deserialize)]
struct Score {
    player: u64,
    team: String,
    points: u64,
    at: Timestamp,
}

/// A made-up score for each second, up to a minute out of order. Of 40 players, one in each hour cheats.
fn score(second: u64) -> Score {
    let (player, noise) = (second * 7 % 40, second * second % 61);
    Score {
        player,
        team: ["amber", "teal", "violet"][player as usize % 3].into(),
        points: if player == second / 3600 { 500 } else { noise },
        at: at("12:01") + secs(second) - secs(noise),
    }
}

/// The players who are far above the mean in each window, with their totals.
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
                .is_some_and(|mean| total as f64 > FAR_ABOVE * mean)
        })
        .as_map()
}

fn main() -> ExitCode {
    let pipeline = Pipeline::new();
    let left_out = pipeline.counter("suspect scores");
    let scores = pipeline
        .read(
            FromIter::repeatable((0..10_000).map(score))
                .event_time(|score| score.at)
                .replay(mins(1)),
        )
        .window_into(Window::fixed(hours(1)).too_late(TooLate::Fail));
    scores
        .clone()
        .filter_with_side(suspects(scores), move |score, suspects| {
            let is_suspect = suspects.contains_key(&score.player);
            left_out.add(is_suspect.into());
            !is_suspect
        })
        .map(|score| (score.team, score.points))
        .sum_per_key()
        .map_with(|total, info| (info.window.start, total))
        .write(Csv::stdout().header(["hour", "team", "points"]));
    pipeline.run_main(&RunOptions::from_args())
}
