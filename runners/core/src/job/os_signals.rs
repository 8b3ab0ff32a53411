//! What signals do to a job that is the whole program.

use std::convert::Infallible;
use std::io;

use crate::control::ControlHandle;

/// The first request to stop lets the job take its checkpoint, and a second does not wait for that.
fn stop(control: &ControlHandle) {
    if control.is_stopping() {
        control.halt()
    } else {
        control.stop()
    }
}

/// Catches the signals at once, and obeys them for as long as the future is polled.
#[cfg(unix)]
pub(crate) fn obey(control: ControlHandle) -> io::Result<impl Future<Output = Infallible>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let (mut save, mut drain) = (
        signal(SignalKind::user_defined1())?,
        signal(SignalKind::user_defined2())?,
    );
    Ok(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => stop(&control),
                _ = terminate.recv() => stop(&control),
                _ = save.recv() => drop(control.request_savepoint(None)),
                _ = drain.recv() => control.drain(),
            }
        }
    })
}

#[cfg(windows)]
pub(crate) fn obey(control: ControlHandle) -> io::Result<impl Future<Output = Infallible>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        loop {
            interrupt.recv().await;
            stop(&control);
        }
    })
}
