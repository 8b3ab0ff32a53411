//! The `panewise` command, which parses its arguments and runs a subcommand.

mod inspect;
mod new;
mod replay;

use std::io::{self, Write, stderr};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use panewise::{Error, ErrorKind, Result};

/// The examples at the end of `--help`.
const EXAMPLES: &str = "\
Examples:
  panewise run hourly.yaml     # runs a job file, with no compiling
  panewise new my-job          # creates a crate with a job in Rust and its test
  panewise help run            # shows a job file to start from";

/// The example at the end of `new --help`.
const NEW_EXAMPLE: &str = "\
Example:
  panewise new my-job && cd my-job && cargo test && cargo run";

/// The examples at the end of `inspect --help`.
const INSPECT_EXAMPLES: &str = "\
Examples:
  panewise inspect checkpoints
  panewise inspect checkpoints --key JFK";

/// The examples at the end of `completions --help`.
const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(panewise completions bash)
  panewise completions fish > ~/.config/fish/completions/panewise.fish";

/// Tools for Panewise, the Dataflow model as a Rust SDK
#[derive(Parser)]
#[command(name = "panewise", version, after_help = EXAMPLES)]
enum Command {
    #[command(flatten)]
    Job(panewise_jobs::Command),
    #[command(after_help = NEW_EXAMPLE)]
    New(new::Args),
    Replay(Box<replay::Args>),
    #[command(after_help = INSPECT_EXAMPLES)]
    Inspect(inspect::Args),
    /// Prints a script that adds tab completion of this command to a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

/// Prints a line to standard output. A closed pipe gives [`ErrorKind::OutputClosed`], which `main`
/// does not treat as a failure.
fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::OutputClosed, error),
        _ => Error::failed(format_args!("cannot write standard output: {error}")),
    })
}

/// Running a job file (a pipeline written in YAML) allocates many small values on several threads,
/// which mimalloc does faster than the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
