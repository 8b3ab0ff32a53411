//! The `panewise` command.

mod inspect;
mod replay;

use std::io::{self, Write, stderr};
use std::process::ExitCode;

use clap::Parser;
use panewise::{Error, ErrorKind, Result};

/// Tools for Panewise, the Dataflow model as a Rust SDK
#[derive(Parser)]
#[command(name = "panewise", version)]
enum Command {
    Replay(Box<replay::Args>),
    Inspect(inspect::Args),
}

fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::OutputClosed, error),
        _ => Error::failed(format_args!("cannot write standard output: {error}")),
    })
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Replay(args) => replay::run(&args),
        Command::Inspect(args) => inspect::run(&args),
    };
    match result {
        Err(error) if error.kind() != ErrorKind::OutputClosed => {
            _ = writeln!(stderr(), "error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
