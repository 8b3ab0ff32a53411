//! The status line that a long-running job shows on a terminal.

use std::convert::Infallible;
use std::io::{Write, stderr};
use std::time::{Duration, Instant};

use panewise_runner::report::{Report, format_count};
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;
use panewise_runner::terminal::{ERASE_LINE, has_status_line};

use crate::monitor::Monitor;

/// The time before the line first appears, so that a short job shows no line.
const INITIAL_DELAY: Duration = Duration::from_secs(1);
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
/// The escape sequence that turns the terminal's line wrapping off.
const WRAPPING_OFF: &str = "\x1b[?7l";
/// The escape sequence that turns the terminal's line wrapping on.
const WRAPPING_ON: &str = "\x1b[?7h";

/// A guard that erases the status line when it is dropped.
struct EraseOnDrop;

impl Drop for EraseOnDrop {
    fn drop(&mut self) {
        _ = stderr().write_all(ERASE_LINE.as_bytes());
    }
}

/// Redraws the status line until the future is dropped. Does nothing unless standard error is a
/// terminal.
pub(crate) async fn show(monitor: &Monitor) -> Infallible {
    if !has_status_line() {
        return std::future::pending().await;
    }
    let started_at = Instant::now();
    tokio::time::sleep(INITIAL_DELAY).await;
    let _guard = EraseOnDrop;
    loop {
        let text = status_text(monitor, started_at.elapsed());
        // A line that has wrapped cannot be erased, so wrapping is off while the line is written.
        let line = format!("{ERASE_LINE}{WRAPPING_OFF}{text}{WRAPPING_ON}\r");
        _ = stderr().write_all(line.as_bytes());
        tokio::time::sleep(REDRAW_INTERVAL).await;
    }
}

/// Returns one line with the job's counts, the largest backlog of any source, and the job's first
/// finding about what delays its output.
fn status_text(monitor: &Monitor, elapsed: Duration) -> String {
    let report = Report::new(&monitor.plan, Ending::Running);
    let latest = lock(&monitor.stats).latest();
    let read_rate = latest.map_or(0, |point| point.read as u64);
    let mut text = format!(
        "{} s: read {} ({} a second), wrote {}",
        elapsed.as_secs(),
        format_count(report.read),
        format_count(read_rate),
        format_count(report.written)
    );
    if let Some(lag) = report.steps.iter().filter_map(|step| step.lag).max() {
        text += &format!(", lag {}", format_count(lag));
    }
    if let Some(finding) = report.findings.first() {
        text += &format!("; `{}`: {}", finding.step.name, finding.text);
    }
    text.replace(char::is_control, " ")
}
