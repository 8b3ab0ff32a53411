//! The `panewise` command.

mod inspect;
mod new;
mod replay;

use std::io::{self, Write, stderr};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use panewise::{Error, ErrorKind, Result};

const EXAMPLES: &str = "\
Examples:
  panewise run hourly.yaml     # a windowed answer, without compiling
  panewise new my-job          # a crate with a job in Rust, and its test
  panewise help run            # a job file to start from";

/// Tools for Panewise, the Dataflow model as a Rust SDK
#[derive(Parser)]
#[command(name = "panewise", version, after_help = EXAMPLES)]
enum Command {
    #[command(flatten)]
    Job(panewise_jobs::Command),
    #[command(
        after_help = "Example:\n  panewise new my-job && cd my-job && cargo test && cargo run"
    )]
    New(new::Args),
    Replay(Box<replay::Args>),
    #[command(
        after_help = "Examples:\n  panewise inspect checkpoints\n  panewise inspect checkpoints --key JFK"
    )]
    Inspect(inspect::Args),
    /// Prints the script that completes this command in a shell
    #[command(
        after_help = "Examples:\n  source <(panewise completions bash)\n  panewise completions fish > ~/.config/fish/completions/panewise.fish"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::OutputClosed, error),
        _ => Error::failed(format_args!("cannot write standard output: {error}")),
    })
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Job(command) => return command.run(),
        Command::New(args) => new::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "panewise", &mut script);
            print(String::from_utf8_lossy(&script))
        }
    };
    match result {
        Err(error) if error.kind() != ErrorKind::OutputClosed => {
            _ = writeln!(stderr(), "error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
