//! The `panewise` command.

mod replay;

use std::io::{Write, stderr};
use std::process::ExitCode;

use clap::Parser;
use panewise::ErrorKind;

/// Tools for Panewise, the Dataflow model as a Rust SDK
#[derive(Parser)]
#[command(name = "panewise", version)]
enum Command {
    Replay(replay::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Replay(args) => replay::run(&args),
    };
    match result {
        Err(error) if error.kind() != ErrorKind::OutputClosed => {
            _ = writeln!(stderr(), "error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
