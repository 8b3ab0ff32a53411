//! Event sourcing: folds each account's commands into its balance, and prints what became of each.
//!
//! ```text
//! cargo run --example balances
//! ```
//!
//! The commands arrive out of order, and one of them twice. Whether a withdrawal is covered depends on the order, so they
//! are put in that of their event times.

use std::process::ExitCode;

use panewise::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Command {
    id: u32,
    account: String,
    at: Timestamp,
    /// Negative for a withdrawal.
    cents: i64,
}

#[derive(Serialize)]
struct Event {
    account: String,
    command: u32,
    accepted: bool,
    balance: i64,
}

fn events(commands: PCollection<Command>) -> PCollection<Event> {
    commands
        .deduplicate(hours(1), |command| command.id)
        .key_by(|command| command.account.clone())
        .stateful(|balance: &mut i64, command, cx| {
            let after = balance
                .checked_add(command.cents)
                .filter(|&after| after >= 0);
            *balance = after.unwrap_or(*balance);
            cx.emit(Event {
                account: command.account,
                command: command.id,
                accepted: after.is_some(),
                balance: *balance,
            });
            Ok(())
        })
        .in_event_time_order()
        .outputs()
}

fn main() -> ExitCode {
    let log = [
        (1, "rent", "09:00", 5000),
        (3, "rent", "09:02", -7000),
        (2, "rent", "09:01", 2500),
        (2, "rent", "09:01", 2500),
        (4, "travel", "09:03", -100),
        (5, "travel", "09:20", 900),
        (6, "rent", "09:18", -600),
    ];
    let log = log.map(|(id, account, time, cents)| Command {
        id,
        account: account.into(),
        at: at(time),
        cents,
    });
    let pipeline = Pipeline::new();
    pipeline
        .read(
            FromIter::repeatable(log)
                .event_time(|command| command.at)
                .replay(mins(5)),
        )
        .window_into(Window::global().too_late(TooLate::Fail))
        .apply(events)
        .write(Csv::stdout());
    pipeline.run_main(&RunOptions::from_args())
}
