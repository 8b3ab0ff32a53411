//! Handles the operating system's signals for a job that was started with `run_main`. Such a job is
//! the main work of a command-line program. A job that an application starts with `run` or `spawn`
//! leaves signals to the application.
//!
//! SIGINT and SIGTERM stop the job, SIGUSR1 asks for a savepoint, and SIGUSR2 drains the job.
//!
//! To *stop* a job is to end it with its windows open. A job with checkpoints first takes a last
//! checkpoint, from which it can resume. To *halt* a job is to stop its tasks at once, without a
//! last checkpoint. To *drain* a job is to end its sources, fire every window and finish for good.

use std::convert::Infallible;
use std::io;

use crate::control::ControlHandle;

/// Asks the job to stop. If the job is already stopping, as at a second Ctrl-C, halts it instead.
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
