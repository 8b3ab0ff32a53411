//! Handles the operating system's signals for a job that is the whole program.
//!
//! SIGINT and SIGTERM stop the job, SIGUSR1 asks for a savepoint, and SIGUSR2 drains the job.
//!
//! To *drain* a job is to end its sources, fire every window and finish for good. A stop leaves the
//! windows open, so that the job can resume.

use std::convert::Infallible;
use std::io;

use crate::control::ControlHandle;

/// Stops the job after its checkpoint, or at once if the job has already been told to stop.
fn stop(control: &ControlHandle) {
    if control.is_stopping() {
        control.halt()
    } else {
        control.stop()
    }
}

/// Installs the signal handlers at once, and acts on signals for as long as the returned future is
/// polled.
#[cfg(unix)]
pub(crate) fn handle_signals(
    control: ControlHandle,
) -> io::Result<impl Future<Output = Infallible>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut save = signal(SignalKind::user_defined1())?;
    let mut drain = signal(SignalKind::user_defined2())?;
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

/// Installs a handler for Ctrl-C at once, and acts on it for as long as the returned future is
/// polled.
#[cfg(windows)]
pub(crate) fn handle_signals(
    control: ControlHandle,
) -> io::Result<impl Future<Output = Infallible>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        loop {
            interrupt.recv().await;
            stop(&control);
        }
    })
}
