//! Event sourcing: applies each account's commands to its balance, and prints the outcome of each
//! command.
//!
//! ```text
//! cargo run --example balances
//! ```
//!
//! The commands arrive out of order, and one command arrives twice. Whether the balance covers a
//! withdrawal depends on the order, so the commands are applied in order of event time.

use std::process::ExitCode;

use panewise::prelude::*;
use serde::{Deserialize, Serialize};

/// A request to deposit or withdraw money.
#[derive(Clone, Serialize, Deserialize)]
struct Command {
    id: u32,
    account: String,
    at: Timestamp,
    /// The amount, which is negative for a withdrawal.
    cents: i64,
}

/// The outcome of a command.
#[derive(Serialize)]
struct Event {
    account: String,
    /// The `id` of the command.
    command: u32,
    accepted: bool,
    /// The balance after the command, in cents.
    balance: i64,
}

/// Applies each command once. A command that would make the balance negative is not accepted.
fn events(commands: PCollection<Command>) -> PCollection<Event> {
    commands
        .deduplicate(hours(1), |command| command.id)
        .key_by(|command| command.account.clone())
        .stateful(|balance: &mut i64, command, cx| {
            let accepted = match balance.checked_add(command.cents) {
                Some(new_balance) if new_balance >= 0 => {
                    *balance = new_balance;
                    true
                }
                _ => false,
            };
            cx.emit(Event {
                account: command.account,
                command: command.id,
                accepted,
                balance: *balance,
            });
            Ok(())
        })
        .in_event_time_order()
        .outputs()
}

fn main() -> ExitCode {
    // Each entry is (command ID, account, time, cents), in order of arrival.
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
                // Read the commands as a stream whose watermark lags by five minutes.
                .replay(mins(5)),
        )
        // Fail the job if a command arrives behind the watermark, instead of dropping it.
        .window_into(Window::global().too_late(TooLate::Fail))
        .apply(events)
        .write(Csv::stdout());
    pipeline.run_main(&RunOptions::from_args())
}
