//! Lines over TCP. Nothing confirms them, so a crash or a lost connection can lose some.
//!
//! The URL is `tcp://host:port`, or `tls://` with the options `ca`, `cert` and `key`. A source with the option `listen` waits for
//! connections, on loopback unless a host is named: `tcp://:9999?listen`. A line ends in LF or CRLF, and has at most 1 MiB.
//!
//! ```no_run
//! use panewise::io::codec::Utf8;
//! use panewise::io::tcp::TcpSource;
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! pipeline.read(TcpSource::new("tcp://:9999?listen", Utf8)).write(Text::stdout());
//! ```

use std::fmt;
use std::time::{Duration, Instant};

use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_native_tls::{TlsAcceptor, TlsConnector};

use super::{
    Event, Events, History, Messages, Publication, Publisher, Rejection, Subscriber, Subscription,
};
use crate::service::{Address, Dialect, TIMEOUT, keep_alive, refused};

/// The lines from a server, or from any client.
pub type TcpSource<T> = Subscription<Tcp, T>;
/// Sends a line for each element. Each worker has a connection of its own.
pub type TcpSink<T> = Publication<Tcp, T>;

static TCP: Dialect = Dialect {
    schemes: &["tcp", "tls"],
    port: 0,
    options: Some(&["listen", "ca", "cert", "key"]),
};
const LONGEST_LINE: usize = 1 << 20;
const MOST_CLIENTS: usize = 512;
/// After a stop or a drain, a connection is read until it has been silent for this long in all, or has given this many bytes, which
/// is more than the system holds for it.
const LAST_WAIT: Duration = Duration::from_millis(100);
const LAST_BYTES: usize = 16 << 20;

/// Becomes true when the source is stopped or drained.
type Closing = watch::Receiver<bool>;

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// The protocol of [`TcpSource`] and [`TcpSink`].
#[derive(Default)]
pub struct Tcp {
    socket: Option<Box<dyn Socket>>,
    tasks: JoinSet<()>,
    closing: watch::Sender<bool>,
}

fn endpoint(address: &Address) -> Result<(&str, u16)> {
    let lacking =
        || Error::refused("invalid_url", "its URL has no port").help("write it as tcp://HOST:PORT");
    Some(address.endpoint())
        .filter(|&(_, port)| port > 0)
        .ok_or_else(lacking)
}

async fn dial(address: &Address) -> Result<Box<dyn Socket>> {
    let socket = TcpStream::connect(endpoint(address)?)
        .await
        .and_then(keep_alive)
        .map_err(|error| address.unreachable(error))?;
    if address.scheme == "tcp" {
        return Ok(Box::new(socket));
    }
    let secured = TlsConnector::from(super::tls(address)?)
        .connect(address.endpoint().0, socket)
        .await;
    Ok(Box::new(
        secured.map_err(|error| address.unreachable(error))?,
    ))
}

/// Passes lines on until the peer closes the connection, or the source is closing and has all that has arrived.
async fn read_lines(
    socket: Box<dyn Socket>,
    peer: &str,
    events: &Events<()>,
    mut closing: Closing,
) -> std::io::Result<()> {
    let mut reader = BufReader::with_capacity(64 << 10, socket);
    let (mut last_wait, mut last_bytes) = (LAST_WAIT, LAST_BYTES);
    loop {
        let mut payload = Vec::new();
        let mut line = (&mut reader).take(LONGEST_LINE as u64 + 2);
        let is_closing = *closing.borrow()
            || tokio::select! {
                biased;
                read = line.read_until(b'\n', &mut payload) => read.map(|_| false)?,
                _ = closing.wait_for(|&is_closing| is_closing) => true,
            };
        if is_closing {
            let began = Instant::now();
            let is_at_hand = line.get_ref().buffer().contains(&b'\n');
            let rest = tokio::task::unconstrained(line.read_until(b'\n', &mut payload));
            let Ok(read) = tokio::time::timeout(last_wait, rest).await else {
                return Ok(());
            };
            last_bytes = last_bytes.saturating_sub(read?);
            if !is_at_hand {
                last_wait = last_wait.saturating_sub(began.elapsed());
            }
        }
        if payload.is_empty() {
            return Ok(());
        }
        payload.pop_if(|last| *last == b'\n');
        payload.pop_if(|last| *last == b'\r');
        if payload.len() > LONGEST_LINE {
            return Err(std::io::Error::new(
                std::io::ErrorKind::InvalidData,
                "a line is longer than 1 MiB",
            ));
        }
        _ = events
            .send(Ok(Event::Message {
                topic: peer.into(),
                payload,
                tag: (),
            }))
            .await;
        if last_bytes == 0 {
            _ = events
                .send(Ok(Event::Notice(format!(
                    "{peer} is still sending, and is not read any further"
                ))))
                .await;
            return Ok(());
        }
    }
}

async fn serve(
    listener: TcpListener,
    acceptor: Option<TlsAcceptor>,
    events: Events<()>,
    mut closing: Closing,
) {
    let mut clients = JoinSet::new();
    // Those clients are still taken that may have been waiting when the source began to close.
    let mut last_clients = 0..MOST_CLIENTS;
    while !*closing.borrow() || last_clients.next().is_some() {
        let accepted = tokio::select! {
            biased;
            accepted = listener.accept() => accepted,
            _ = closing.wait_for(|&is_closing| is_closing) => break,
        };
        let Ok((socket, peer)) = accepted else {
            tokio::time::sleep(TIMEOUT / 50).await;
            continue;
        };
        while clients.try_join_next().is_some() {}
        let (acceptor, events, is_full) = (
            acceptor.clone(),
            events.clone(),
            clients.len() >= MOST_CLIENTS,
        );
        let closing = closing.clone();
        let client = async move |events: &Events<()>| -> std::io::Result<()> {
            let socket: Box<dyn Socket> = match acceptor {
                _ if is_full => {
                    return Err(std::io::Error::other(format!(
                        "there are {MOST_CLIENTS} clients already"
                    )));
                }
                Some(acceptor) => Box::new(
                    tokio::time::timeout(TIMEOUT, acceptor.accept(keep_alive(socket)?))
                        .await?
                        .map_err(std::io::Error::other)?,
                ),
                None => Box::new(keep_alive(socket)?),
            };
            read_lines(socket, &peer.to_string(), events, closing).await
        };
        clients.spawn(async move {
            if let Err(error) = client(&events).await {
                _ = events
                    .send(Ok(Event::Notice(format!(
                        "it has closed the connection from {peer}: {error}"
                    ))))
                    .await;
            }
        });
    }
    drop(listener);
    clients.join_all().await;
}

impl Subscriber for Tcp {
    const DIALECT: &'static Dialect = &TCP;
    const REREADING: Rereading = Rereading::Never;
    const HASTY_AT: usize = 1024;
    type Tag = ();

    async fn subscribe(address: &Address, _: History, events: Events<()>) -> Result<Self> {
        let mut tcp = Self::default();
        let closing = tcp.closing.subscribe();
        if address.option("listen").is_none() {
            let (socket, address) = (dial(address).await?, address.clone());
            tcp.tasks.spawn(async move {
                let error = match read_lines(socket, &address.hosts, &events, closing).await {
                    Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                        refused(error).help("send shorter lines")
                    }
                    Err(error) => address.unreachable(error),
                    Ok(()) => address.unreachable("it has closed the connection"),
                };
                _ = events.send(Err(error)).await;
            });
            return Ok(tcp);
        }
        let acceptor = match (
            &*address.scheme,
            super::identity(address)?,
            address.option("ca"),
        ) {
            ("tcp", None, None) => None,
            ("tls", Some(identity), None) => Some(
                native_tls::TlsAcceptor::new(identity)
                    .map_err(super::unusable)?
                    .into(),
            ),
            _ => {
                return Err(Error::refused("invalid_url", "its options do not fit a listener")
                    .help("give `cert` and `key` with tls:// and neither with tcp://, and no `ca`, since clients are not checked"));
            }
        };
        let listener = TcpListener::bind(endpoint(address)?).await;
        let listener = listener.map_err(|error| {
            Error::failed(format_args!("cannot listen at {address}: {error}"))
                .help("choose another port")
        })?;
        tcp.tasks.spawn(serve(listener, acceptor, events, closing));
        Ok(tcp)
    }

    async fn acknowledge(&mut self, _: Vec<()>) -> Result<()> {
        Ok(())
    }

    fn close(&mut self) -> bool {
        self.closing.send_replace(true);
        true
    }
}

impl Publisher for Tcp {
    const DIALECT: &'static Dialect = &TCP;
    const CONFIRMS: bool = false;

    async fn connect(address: &Address) -> Result<Self> {
        if address.option("listen").is_some() {
            return Err(Error::refused("invalid_url", "a sink cannot listen")
                .help("let it connect to a server"));
        }
        Ok(Self {
            socket: Some(dial(address).await?),
            ..Self::default()
        })
    }

    fn topic(address: &Address) -> &str {
        &address.hosts
    }

    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Messages,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        for (topic, payload) in messages.extract_if(.., |(_, line)| line.contains(&b'\n')) {
            let error = refused("it has a line break, and would arrive as two records")
                .help("write it as JSON");
            rejected.push(Rejection {
                topic,
                payload,
                error,
                is_about_topic: false,
            });
        }
        let lines = Vec::from_iter(
            messages
                .iter()
                .flat_map(|(_, line)| line.iter().chain(b"\n"))
                .copied(),
        );
        let socket = self
            .socket
            .as_mut()
            .ok_or_else(|| address.unreachable("it is not connected"))?;
        // The first write to a connection that the peer has closed would succeed, and be lost.
        if let Some(Ok(0) | Err(_)) = futures::FutureExt::now_or_never(socket.read(&mut [0; 4096]))
        {
            return Err(address.unreachable("it has closed the connection"));
        }
        socket
            .write_all(&lines)
            .await
            .and(socket.flush().await)
            .map_err(|error| address.unreachable(error))
    }
}

impl fmt::Debug for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tcp").finish_non_exhaustive()
    }
}
