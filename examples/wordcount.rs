//! Counts the words of a text.
//!
//! ```text
//! cargo run --example wordcount -- README.md
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use panewise::prelude::*;

/// Counts the words of a text, and prints them as CSV
#[derive(Parser)]
struct Args {
    /// A text file, a glob pattern such as 'books/*.txt.gz', or - for standard input
    file: PathBuf,
    #[command(flatten)]
    run: RunOptions,
}

/// Counts how often each word occurs. A word is an unbroken run of letters, converted to lower
/// case.
fn count_words(lines: PCollection<String>) -> PCollection<(String, u64)> {
    lines
        .flat_map_into(|line, words| {
            let runs = line.split(|letter: char| !letter.is_alphabetic());
            words.extend(runs.filter(|word| !word.is_empty()).map(str::to_lowercase));
        })
        .count_per_element()
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    pipeline
        .read(Text::new(&args.file))
        .apply(count_words)
        .write(Csv::stdout().header(["word", "count"]));
    pipeline.run_main(&args.run)
}
