//! Keeps the balance of each branch of `pgbench`'s bank up to date, by change data capture.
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
    /// The URL of the database, such as postgres://user@localhost/database
    database: String,
    #[command(flatten)]
    run: RunOptions,
}

/// The columns that the job reads from `pgbench_accounts`.
#[derive(serde::Deserialize)]
struct Account {
    /// The ID of the account's branch.
    bid: i32,
    /// The account's balance.
    abalance: i64,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    pipeline
        .read(PostgresChanges::<Account>::new(
            args.database,
            "pgbench_accounts",
        ))
        // Turn the table's changes into elements and retractions, which cancel earlier elements.
        .apply_changes()
        .map(|account| (account.bid, account.abalance))
        .window_into(
            Window::global()
                .trigger(AtPeriod(secs(1)).repeat())
                .retracting(),
        )
        .sum_per_key()
        // Combine the retraction of each old sum with the new sum into one update.
        .upserts()
        // A branch that has no accounts left is printed with an empty balance.
        .map(|row| (row.key, if row.delete { None } else { Some(row.value) }))
        .write(Csv::stdout().header(["branch", "balance"]));
    pipeline.run_main(&args.run)
}
