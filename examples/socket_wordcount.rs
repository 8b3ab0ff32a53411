//! Counts the words that arrive on a socket, in windows of five seconds of processing time.
//!
//! ```text
//! nc -lk 127.0.0.1 9999
//! cargo run --features tcp --example socket_wordcount -- 127.0.0.1:9999
//! ```

use std::process::ExitCode;

use clap::Parser;
use panewise::io::codec::Utf8;
use panewise::io::tcp::TcpSource;
use panewise::prelude::*;

/// Counts the words from a TCP server in windows of five seconds, and prints them as CSV
#[derive(Parser)]
struct Args {
    /// The address of the server
    #[arg(value_name = "HOST:PORT")]
    server: String,
    #[command(flatten)]
    run: RunOptions,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let pipeline = Pipeline::new();
    pipeline
        .read(TcpSource::new(format!("tcp://{}", args.server), Utf8))
        .flat_map_into(|line, words| words.extend(line.split_whitespace().map(String::from)))
        .with_processing_time()
        .window_into(Window::fixed(secs(5)))
        .count_per_element()
        .map_with(|count, info| (info.window, count))
        .write(Csv::stdout().header(["window_start", "window_end", "word", "count"]));
    pipeline.run_main(&args.run)
}
