//! Keeps the balance of each branch of `pgbench`'s bank up to date, by change capture.
//!
//! ```text
//! pgbench -i -s 5 && psql -c 'ALTER TABLE pgbench_accounts REPLICA IDENTITY FULL'
//! cargo run --features postgres --example branch_totals -- postgres://me@localhost/me
//! pgbench -T 60 -R 100
//! ```

use std::process::ExitCode;

use clap::Parser;
use panewise::io::postgres::PostgresChanges;
use panewise::prelude::*;

/// Prints each branch's balance whenever it has changed, at most once a second
#[derive(Parser)]
struct Args {
    /// Such as postgres://user@localhost/database
    database: String,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(serde::Deserialize)]
struct Account {
    bid: i32,
    abalance: i64,
}

fn main() -> ExitCode {
    let (args, pipeline) = (Args::parse(), Pipeline::new());
    pipeline
        .read(PostgresChanges::<Account>::new(
            args.database,
            "pgbench_accounts",
        ))
        .apply_changes()
        .map(|account| (account.bid, account.abalance))
        .window_into(
            Window::global()
                .trigger(AtPeriod(secs(1)).repeat())
                .retracting(),
        )
        .sum_per_key()
        .upserts()
        .map(|row| (row.key, if row.delete { None } else { Some(row.value) }))
        .write(Csv::stdout().header(["branch", "balance"]));
    pipeline.run_main(&args.run)
}
