//! Code that is shared by the connectors to servers: errors, retries and the async runtime.
//!
//! A *transient* error, such as a lost connection, has the kind `Failed` and is retried with
//! [`BackOff`]. A *permanent* error, such as a wrong password, is made by [`permanent_error`] and
//! is not retried. A *notice* is a message for the person who runs the job. A connector's first
//! connection is tried only once, so that a wrong address is reported immediately.

mod address;
pub(crate) mod async_reader;
#[cfg(any(feature = "kafka", feature = "postgres"))]
pub(crate) mod outbox;

use std::fmt::Display;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use panewise_sdk::source::Reject;
use panewise_sdk::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

pub(crate) use address::{Address, Url, UrlSyntax};

/// The time that a server has to answer a simple request, such as a login or a query for metadata.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest time that a sink waits for an unreachable server. A source waits indefinitely,
/// because its waiting does not block the rest of the job.
pub(crate) const MAX_OUTAGE: Duration = Duration::from_secs(300);
/// The delay before the first retry.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The longest delay between two retries.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// Returns an error with the code `refused_by_server`, which is never retried. The code covers any
/// permanent problem with a server, and not only a refused connection.
pub(crate) fn permanent_error(cause: impl Display) -> Error {
    Error::refused("refused_by_server", cause)
}

/// Locks a mutex, even if a panic has poisoned it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the name by which servers know this program, which is the same in every run.
pub(crate) fn client_name() -> String {
    let name = std::env::current_exe()
        .ok()
        .and_then(|path| Some(path.file_stem()?.to_str()?.to_owned()));
    format!("panewise-{}", name.as_deref().unwrap_or("job"))
}

/// Turns a decoding error into a reject (a dead letter) for the message `bytes`. Returns the error
/// itself if the message did not cause it. `input` says where the message came from.
pub(crate) fn reject_message(error: Error, input: String, bytes: &[u8]) -> Result<Reject> {
    if error.kind() != ErrorKind::BadRecord {
        return Err(error.context(input));
    }
    let record = String::from_utf8_lossy(bytes).into_owned();
    Ok(Reject {
        input,
        line: None,
        column: None,
        cause: error.to_string(),
        record,
    })
}

/// Returns the shared Tokio runtime, which keeps connections alive even while the job's worker
/// threads are busy.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("panewise-io")
            .enable_all()
            .build()
    });
    RUNTIME.as_ref().map_err(|error| {
        Error::failed(format_args!(
            "cannot start a thread to connect with: {error}"
        ))
    })
}

/// Runs async work to completion. The work runs on a new thread, because the calling thread may
/// already belong to a Tokio runtime.
pub(crate) fn block_on<T: Send>(work: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, || runtime()?.block_on(work()))?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Makes a socket send without delay, and notice within minutes if its peer has vanished.
pub(crate) fn configure_socket(socket: TcpStream) -> std::io::Result<TcpStream> {
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30));
    socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// The exponential back-off during one outage: each delay is twice as long as the one before.
#[derive(Default)]
pub(crate) struct BackOff {
    /// The time of the first call to [`Self::next_delay_within_limit`].
    outage_start: Option<Instant>,
    /// The latest delay.
    delay: Duration,
}

impl BackOff {
    /// Returns how long to wait after a transient error, and a notice that tells the user so.
    /// Fails with the error if it is permanent.
    pub(crate) fn next_delay(&mut self, error: Error) -> Result<(Duration, String)> {
        if error.kind() != ErrorKind::Failed {
            return Err(error);
        }
        self.delay = (self.delay * 2).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        let cause = error.to_string();
        let first_line = cause.lines().next().unwrap_or("");
        let notice = format!("{first_line}; trying again in {:?}", self.delay);
        Ok((self.delay, notice))
    }

    /// Returns how long to wait after a transient error, and passes a notice to `notify`. Fails
    /// with the error if it is permanent, or if the outage has lasted longer than [`MAX_OUTAGE`].
    pub(crate) fn next_delay_within_limit(
        &mut self,
        error: Error,
        notify: &dyn Fn(&str),
    ) -> Result<Duration> {
        let outage_start = self.outage_start.get_or_insert_with(Instant::now);
        if outage_start.elapsed() > MAX_OUTAGE {
            let minutes = MAX_OUTAGE.as_secs() / 60;
            return Err(error.context(format_args!("after {minutes} minutes of trying")));
        }
        let (delay, notice) = self.next_delay(error)?;
        notify(&notice);
        Ok(delay)
    }
}

/// Calls `operation` until it succeeds, fails permanently, or has failed for [`MAX_OUTAGE`].
/// `notify` is given a notice for the user before each retry.
pub(crate) fn retry<T>(
    notify: &dyn Fn(&str),
    mut operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut back_off = BackOff::default();
    loop {
        match operation() {
            Ok(value) => return Ok(value),
            Err(error) => std::thread::sleep(back_off.next_delay_within_limit(error, notify)?),
        }
    }
}
