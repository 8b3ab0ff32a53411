//! Writes to standard error. On a terminal, the last line there may be a *status line*, which shows
//! the running job's progress and is redrawn in place.

use std::io::{IsTerminal, Write, stderr};

/// The escape sequence that erases the current line.
pub const ERASE_LINE: &str = "\r\x1b[2K";

/// Writes a line to standard error, in place of any status line.
pub fn print_line(line: &str) {
    let erase = if has_status_line() { ERASE_LINE } else { "" };
    // Standard error may be a closed pipe, on which `eprintln!` would panic.
    _ = stderr().write_all(format!("{erase}{line}\n").as_bytes());
}

/// Returns whether standard error is a terminal that can show a status line.
pub fn has_status_line() -> bool {
    stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
