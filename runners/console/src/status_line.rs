//! The status line that a long run shows on a terminal.

use std::io::{Write, stderr};
use std::time::{Duration, Instant};

use panewise_runner::sync::lock;
use panewise_runner::terminal::{ERASE_LINE, has_status_line};

use crate::monitor::Monitor;
use panewise_runner::report::{Report, grouped};
use panewise_runner::status::Ending;

const QUIET_START: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_millis(200);

/// Erases the line when the display ends, however that happens.
struct Line;

impl Drop for Line {
    fn drop(&mut self) {
        _ = stderr().write_all(ERASE_LINE.as_bytes());
    }
}

/// Keeps the line up to date until it is dropped. It does nothing unless standard error is a terminal.
pub(crate) async fn show(monitor: &Monitor) -> std::convert::Infallible {
    if !has_status_line() {
        return std::future::pending().await;
    }
    let began = Instant::now();
    tokio::time::sleep(QUIET_START).await;
    let _line = Line;
    loop {
        let (report, elapsed) = (Report::new(&monitor.plan, Ending::Running), began.elapsed());
        let rate = grouped(
            lock(&monitor.live)
                .latest()
                .map_or(0, |point| point.read as u64),
        );
        let (read, written, seconds) = (
            grouped(report.read),
            grouped(report.written),
            elapsed.as_secs(),
        );
        let lag = report.steps.iter().filter_map(|step| step.lag).max();
        let lag = lag.map_or(String::new(), |lag| format!(", lag {}", grouped(lag)));
        let finding = report
            .findings
            .first()
            .map(|finding| format!("; `{}`: {}", finding.step.name, finding.text));
        let rest = lag + &finding.unwrap_or_default().replace(char::is_control, " ");
        // Wrapping is turned off meanwhile, since a line that wraps cannot be erased.
        let line = format!(
            "{ERASE_LINE}\x1b[?7l{seconds} s: read {read} ({rate} a second), wrote {written}{rest}\x1b[?7h\r"
        );
        _ = stderr().write_all(line.as_bytes());
        tokio::time::sleep(REFRESH).await;
    }
}
