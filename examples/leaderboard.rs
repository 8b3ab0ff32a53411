//! Keeps each team's points for each hour in a PostgreSQL table. A score that arrives up to a day
//! late still corrects the table.
//!
//! ```text
//! psql -c 'CREATE TABLE leaderboard (team text, window_start timestamptz, points bigint,
//!     PRIMARY KEY (team, window_start))'
//! cargo run --features kafka,postgres --example leaderboard -- \
//!     kafka://localhost/scores postgres://me@localhost/me \
//!     --checkpoint-dir checkpoints --checkpoint-interval 1s
//! ```
//!
//! A Kafka message looks like `{"team": "red", "points": 3, "at": "2026-05-01T12:00:30Z"}`.

use std::process::ExitCode;

use clap::Parser;
use panewise::io::codec::Json;
use panewise::io::kafka::KafkaSource;
use panewise::io::postgres::PostgresSink;
use panewise::prelude::*;

/// Sums the scores in a Kafka topic into the table `leaderboard`
#[derive(Parser)]
struct Args {
    /// The URL of the topic, such as kafka://localhost/scores
    scores: String,
    /// The URL of the database, such as postgres://user@localhost/database
    database: String,
    #[command(flatten)]
    run: RunOptions,
}

/// One message of the topic.
#[derive(serde::Deserialize)]
struct Score {
    team: String,
    points: i64,
    at: Timestamp,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    // Fire early each second, and again for each late score. Each pane retracts the previous one.
    let hourly = Window::fixed(hours(1))
        .trigger(AtWatermark.early(AtPeriod(secs(1))).late(AtCount(1)))
        .allowed_lateness(days(1))
        .too_late(TooLate::Drop)
        .retracting();
    pipeline
        .read(
            KafkaSource::new(args.scores, Json)
                .event_time(|score: &Score| score.at)
                .watermark_lag(mins(1)),
        )
        .map(|score| (score.team, score.points))
        .window_into(hourly)
        .sum_per_key()
        // Combine each retraction and its replacement into one update of the table's row.
        .upserts()
        .write(PostgresSink::upserts(args.database, "leaderboard"));
    pipeline.run_main(&args.run)
}
