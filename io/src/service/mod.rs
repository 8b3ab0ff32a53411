//! What the connectors to servers share.
//!
//! A fault that may pass, such as a lost connection, is an error of the kind `Failed`, and is tried again with [`BackOff`]. One that
//! will not, such as a wrong password, is [`refused`]. The first connection is tried once, so that a wrong address is known at once.

mod address;
pub(crate) mod fed;
#[cfg(any(feature = "kafka", feature = "postgres"))]
pub(crate) mod outbox;

use std::fmt::Display;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use panewise_sdk::source::Reject;
use panewise_sdk::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

pub(crate) use address::{Address, Dialect, Url};

/// How long a server has to answer a request that needs no work.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a sink waits for a server that has gone. A source waits for ever, since it holds nothing up.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);
const DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];

pub(crate) fn refused(cause: impl Display) -> Error {
    Error::refused("refused_by_server", cause)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stable name for this program at a server.
pub(crate) fn program() -> String {
    let name = std::env::current_exe()
        .ok()
        .and_then(|path| Some(path.file_stem()?.to_str()?.to_owned()));
    format!("panewise-{}", name.as_deref().unwrap_or("job"))
}

/// The reject for a message that could not be decoded, or the error if that was not the message's fault.
pub(crate) fn reject(error: Error, input: String, bytes: &[u8]) -> Result<Reject> {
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

/// The runtime that keeps connections alive, whatever the workers are doing.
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

/// Waits for some work. It runs on another thread, since this one may belong to a runtime already.
pub(crate) fn block_on<T: Send>(work: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, || runtime()?.block_on(work()))?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Makes a socket send at once, and notice within minutes that its peer has vanished.
pub(crate) fn keep_alive(socket: TcpStream) -> std::io::Result<TcpStream> {
    socket2::SockRef::from(&socket)
        .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
    socket.set_nodelay(true).map(|()| socket)
}

/// The waits of one outage, each twice as long as the last.
#[derive(Default)]
pub(crate) struct BackOff {
    began: Option<Instant>,
    delay: Duration,
}

impl BackOff {
    /// How long to wait after an error, with a sentence that says so. An error that will not pass is returned.
    pub(crate) fn after(&mut self, error: Error) -> Result<(Duration, String)> {
        if error.kind() != ErrorKind::Failed {
            return Err(error);
        }
        self.delay = (self.delay * 2).clamp(DELAYS[0], DELAYS[1]);
        let cause = error.to_string();
        Ok((
            self.delay,
            format!(
                "{}; trying again in {:?}",
                cause.lines().next().unwrap_or(""),
                self.delay
            ),
        ))
    }

    /// The same, for at most [`PATIENCE`].
    pub(crate) fn within_patience(
        &mut self,
        error: Error,
        notify: &dyn Fn(&str),
    ) -> Result<Duration> {
        if self.began.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(error.context(format_args!(
                "after {} minutes of trying",
                PATIENCE.as_secs() / 60
            )));
        }
        self.after(error).map(|(delay, notice)| {
            notify(&notice);
            delay
        })
    }
}

/// Tries until it succeeds, is refused, or runs out of patience.
pub(crate) fn persist<T>(
    notify: &dyn Fn(&str),
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut back_off = BackOff::default();
    loop {
        match attempt() {
            Err(error) => std::thread::sleep(back_off.within_patience(error, notify)?),
            done => return done,
        }
    }
}
