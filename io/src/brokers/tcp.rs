//! Lines of text over TCP. Lines are not acknowledged, so a crash or a lost connection can lose
//! some.
//!
//! The URL is `tcp://host:port`, or `tls://` with the options `ca`, `cert` and `key`. A source with
//! the option `listen` accepts connections, on loopback unless a host is named:
//! `tcp://:9999?listen`. A line ends in LF or CRLF, and has at most 1 MiB.
//!
//! ```no_run
//! use panewise::io::codec::Utf8;
//! use panewise::io::tcp::TcpSource;
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! pipeline.read(TcpSource::new("tcp://:9999?listen", Utf8)).write(Text::stdout());
//! ```

use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::FutureExt;
use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_native_tls::{TlsAcceptor, TlsConnector};

use super::{
    Event, EventSender, Message, Publication, Publisher, Rejection, SessionHistory, Subscriber,
    Subscription, certificate_error, tls_connector, tls_identity,
};
use crate::service::{Address, REQUEST_TIMEOUT, UrlSyntax, configure_socket, permanent_error};

/// A source of the lines from a server or, with the option `listen`, from any client.
pub type TcpSource<T> = Subscription<Tcp, T>;
/// A sink that sends a line for each element. Each worker thread has its own connection.
pub type TcpSink<T> = Publication<Tcp, T>;

/// The syntax of TCP URLs. There is no default port.
static TCP: UrlSyntax = UrlSyntax {
    schemes: &["tcp", "tls"],
    default_port: 0,
    options: Some(&["listen", "ca", "cert", "key"]),
};
/// The longest line that a source accepts, without its line ending.
const MAX_LINE_BYTES: usize = 1 << 20;
/// The number of connections that a listening source serves at once.
const MAX_CLIENTS: usize = 512;
/// The pause after a failure to accept a connection.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The total time that a connection may be silent while the source is *draining*, before it is
/// closed. The source drains when the job is stopped (to resume later) or drained (to finish for
/// good). The source then emits the lines that have already arrived, since the peer will not send
/// them again.
const MAX_DRAIN_WAIT: Duration = Duration::from_millis(100);
/// The most bytes that are read from a connection while the source is draining. This is more than
/// the operating system buffers for one connection.
const MAX_DRAIN_BYTES: usize = 16 << 20;

/// A flag that becomes true when the source is stopped or drained.
type DrainSignal = watch::Receiver<bool>;

/// A connection, with or without TLS.
trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// The protocol of [`TcpSource`] and [`TcpSink`].
#[derive(Default)]
pub struct Tcp {
    /// A sink's connection.
    socket: Option<Box<dyn Socket>>,
    /// A source's task that reads or listens, which is aborted when this struct is dropped.
    tasks: JoinSet<()>,
    /// The sender of a source's [`DrainSignal`].
    drain_signal: watch::Sender<bool>,
}

/// Returns the host and the port, and fails if the URL has no port.
fn endpoint(address: &Address) -> Result<(&str, u16)> {
    let (host, port) = address.endpoint();
    if port == 0 {
        return Err(Error::refused("invalid_url", "the URL has no port")
            .help("write it as tcp://HOST:PORT"));
    }
    Ok((host, port))
}

/// Connects to a server, with TLS if the scheme is `tls`.
async fn connect_to_server(address: &Address) -> Result<Box<dyn Socket>> {
    let (host, port) = endpoint(address)?;
    let socket = TcpStream::connect((host, port))
        .await
        .and_then(configure_socket)
        .map_err(|error| address.unreachable(error))?;
    if address.scheme == "tcp" {
        return Ok(Box::new(socket));
    }
    let connector = TlsConnector::from(tls_connector(address)?);
    let socket = connector
        .connect(host, socket)
        .await
        .map_err(|error| address.unreachable(error))?;
    Ok(Box::new(socket))
}

/// Sends each line to `events`, with the peer's address as its topic and with no acknowledgement
/// tag, until the peer closes the connection, or until the source is draining and everything that
/// has arrived has been read.
async fn read_lines(
    socket: Box<dyn Socket>,
    peer: &str,
    events: &EventSender<()>,
    mut drain_signal: DrainSignal,
) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(64 << 10, socket);
    let mut drain_wait_left = MAX_DRAIN_WAIT;
    let mut drain_bytes_left = MAX_DRAIN_BYTES;
    loop {
        let mut payload = Vec::new();
        // The limit leaves room for CRLF.
        let mut line_reader = (&mut reader).take(MAX_LINE_BYTES as u64 + 2);
        let mut is_draining = *drain_signal.borrow();
        if !is_draining {
            tokio::select! {
                biased;
                result = line_reader.read_until(b'\n', &mut payload) => {
                    result?;
                }
                _ = drain_signal.wait_for(|&is_set| is_set) => is_draining = true,
            }
        }
        if is_draining {
            // `payload` may already have the start of the line, from the read that was cancelled.
            let start = Instant::now();
            let is_line_buffered = line_reader.get_ref().buffer().contains(&b'\n');
            let read = tokio::task::unconstrained(line_reader.read_until(b'\n', &mut payload));
            let Ok(result) = tokio::time::timeout(drain_wait_left, read).await else {
                return Ok(());
            };
            drain_bytes_left = drain_bytes_left.saturating_sub(result?);
            if !is_line_buffered {
                drain_wait_left = drain_wait_left.saturating_sub(start.elapsed());
            }
        }
        if payload.is_empty() {
            return Ok(());
        }
        payload.pop_if(|last| *last == b'\n');
        payload.pop_if(|last| *last == b'\r');
        if payload.len() > MAX_LINE_BYTES {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a line is longer than 1 MiB",
            ));
        }
        let message = Message {
            topic: peer.into(),
            payload,
        };
        _ = events.send(Ok(Event::Message { message, tag: () })).await;
        if drain_bytes_left == 0 {
            let notice = format!("{peer} is still sending, and is not read any further");
            _ = events.send(Ok(Event::Notice(notice))).await;
            return Ok(());
        }
    }
}

/// Reads the lines from a server, and then reports the end of the connection as an error.
async fn read_from_server(
    socket: Box<dyn Socket>,
    address: Address,
    events: EventSender<()>,
    drain_signal: DrainSignal,
) {
    let error = match read_lines(socket, &address.hosts, &events, drain_signal).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            permanent_error(error).help("send shorter lines")
        }
        Err(error) => address.unreachable(error),
        Ok(()) => address.unreachable("the server has closed the connection"),
    };
    _ = events.send(Err(error)).await;
}

/// Reads the lines from one client, after the TLS handshake if there is an `acceptor`.
async fn read_from_client(
    socket: TcpStream,
    peer: &str,
    acceptor: Option<TlsAcceptor>,
    events: &EventSender<()>,
    drain_signal: DrainSignal,
) -> io::Result<()> {
    let socket = configure_socket(socket)?;
    let socket: Box<dyn Socket> = match acceptor {
        Some(acceptor) => {
            let handshake = tokio::time::timeout(REQUEST_TIMEOUT, acceptor.accept(socket)).await?;
            Box::new(handshake.map_err(io::Error::other)?)
        }
        None => Box::new(socket),
    };
    read_lines(socket, peer, events, drain_signal).await
}

/// Accepts clients and reads each on its own task, until the source has been drained.
async fn accept_clients(
    listener: TcpListener,
    acceptor: Option<TlsAcceptor>,
    events: EventSender<()>,
    mut drain_signal: DrainSignal,
) {
    let mut clients = JoinSet::new();
    // After the drain has begun, clients that are waiting in the listen queue are still accepted,
    // up to this number.
    let mut drain_accepts_left = MAX_CLIENTS;
    loop {
        let is_draining = *drain_signal.borrow();
        if is_draining {
            if drain_accepts_left == 0 {
                break;
            }
            drain_accepts_left -= 1;
        }
        let accepted = tokio::select! {
            biased;
            accepted = listener.accept() => accepted,
            _ = drain_signal.wait_for(|&is_set| is_set) => break,
        };
        let Ok((socket, peer)) = accepted else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        // Tasks that have ended must not count against the limit.
        while clients.try_join_next().is_some() {}
        let is_full = clients.len() >= MAX_CLIENTS;
        let acceptor = acceptor.clone();
        let events = events.clone();
        let drain_signal = drain_signal.clone();
        clients.spawn(async move {
            let peer = peer.to_string();
            let result = if is_full {
                drop(socket);
                Err(io::Error::other(format!(
                    "there are {MAX_CLIENTS} clients already"
                )))
            } else {
                read_from_client(socket, &peer, acceptor, &events, drain_signal).await
            };
            if let Err(error) = result {
                let notice = format!("the source has closed the connection from {peer}: {error}");
                _ = events.send(Ok(Event::Notice(notice))).await;
            }
        });
    }
    drop(listener);
    clients.join_all().await;
}

/// Returns the TLS acceptor for a listening source, or `None` if the scheme is `tcp`.
fn tls_acceptor(address: &Address) -> Result<Option<TlsAcceptor>> {
    match (
        address.scheme.as_str(),
        tls_identity(address)?,
        address.option("ca"),
    ) {
        ("tcp", None, None) => Ok(None),
        ("tls", Some(identity), None) => {
            let acceptor = native_tls::TlsAcceptor::new(identity).map_err(certificate_error)?;
            Ok(Some(acceptor.into()))
        }
        _ => Err(
            Error::refused("invalid_url", "the URL's options do not fit a listener").help(
                "give `cert` and `key` with tls:// and neither with tcp://, and no `ca`, since \
             clients are not checked",
            ),
        ),
    }
}

impl Subscriber for Tcp {
    const URL_SYNTAX: &'static UrlSyntax = &TCP;
    /// A line cannot be read again after a crash.
    const REREADING: Rereading = Rereading::Never;
    /// Lines never wait for a checkpoint, so this only limits how many acknowledgement tags, which
    /// are `()` here, the source collects before it discards them.
    const CHECKPOINT_THRESHOLD: usize = 1024;
    type Tag = ();

    async fn subscribe(
        address: &Address,
        _: SessionHistory,
        events: EventSender<()>,
    ) -> Result<Self> {
        let mut tcp = Self::default();
        let drain_signal = tcp.drain_signal.subscribe();
        if address.option("listen").is_some() {
            let acceptor = tls_acceptor(address)?;
            let listener = TcpListener::bind(endpoint(address)?)
                .await
                .map_err(|error| {
                    Error::failed(format_args!("cannot listen at {address}: {error}"))
                        .help("choose another port")
                })?;
            tcp.tasks
                .spawn(accept_clients(listener, acceptor, events, drain_signal));
        } else {
            let socket = connect_to_server(address).await?;
            tcp.tasks.spawn(read_from_server(
                socket,
                address.clone(),
                events,
                drain_signal,
            ));
        }
        Ok(tcp)
    }

    async fn acknowledge(&mut self, _: Vec<()>) -> Result<()> {
        Ok(())
    }

    fn begin_drain(&mut self) -> bool {
        self.drain_signal.send_replace(true);
        true
    }
}

impl Publisher for Tcp {
    const URL_SYNTAX: &'static UrlSyntax = &TCP;
    /// The server does not confirm that it has received a line.
    const CONFIRMS: bool = false;

    async fn connect(address: &Address) -> Result<Self> {
        if address.option("listen").is_some() {
            return Err(Error::refused("invalid_url", "a sink cannot listen")
                .help("let the sink connect to a server"));
        }
        Ok(Self {
            socket: Some(connect_to_server(address).await?),
            ..Self::default()
        })
    }

    /// Returns the server's host and port, which stand in for the topic that TCP does not have.
    fn default_topic(address: &Address) -> &str {
        &address.hosts
    }

    /// Sends each message as a line. A message that contains a line break is moved to `rejected`.
    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Vec<Message>,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        for message in messages.extract_if(.., |message| message.payload.contains(&b'\n')) {
            let error =
                permanent_error("the record has a line break, and would arrive as two records")
                    .help("write it as JSON");
            rejected.push(Rejection::of_payload(message, error));
        }
        let mut lines = Vec::new();
        for message in &*messages {
            lines.extend_from_slice(&message.payload);
            lines.push(b'\n');
        }
        let Some(socket) = &mut self.socket else {
            return Err(address.unreachable("the sink is not connected"));
        };
        // The first write to a connection that the peer has closed would succeed and be lost, so
        // a read looks for the end of the connection first.
        if let Some(Ok(0) | Err(_)) = socket.read(&mut [0; 4096]).now_or_never() {
            return Err(address.unreachable("the server has closed the connection"));
        }
        let written = socket.write_all(&lines).await;
        let flushed = socket.flush().await;
        written
            .and(flushed)
            .map_err(|error| address.unreachable(error))
    }
}

impl fmt::Debug for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tcp").finish_non_exhaustive()
    }
}
