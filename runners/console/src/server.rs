//! `--ui`: serves the page, its data and the metrics.
//!
//! The job's data and all actions need a token. Unless the user has chosen one, it is generated, and the server then listens on
//! loopback alone, answers only requests that name a loopback host, and serves its metrics to anyone there.
//! An action needs a header that a browser sends across sites only with a permission, which is never given. There are no cookies.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use panewise_sdk::{Error, Result};
use tokio::task::JoinSet;

use super::{prometheus, state};
use crate::monitor::Monitor;
use panewise_runner::control::ControlHandle;
use panewise_runner::status::JobStatus;

const TOKEN: &str = "PANEWISE_UI_TOKEN";
const SHORTEST_TOKEN: usize = 16;
const MOST_CONNECTIONS: usize = 128;
/// The most bytes in a request's head, and how long it may take. Bodies are not read.
const LONGEST_HEAD: (usize, Duration) = (16 << 10, Duration::from_secs(10));
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";
const TEXT: &str = "text/plain";

/// The page. It holds none of the job's data, so it needs no token.
const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html", include_str!("page/index.html")),
    ("/style.css", "text/css", include_str!("page/style.css")),
    ("/main.js", "text/javascript", include_str!("page/main.js")),
    (
        "/graph.js",
        "text/javascript",
        include_str!("page/graph.js"),
    ),
    (
        "/charts.js",
        "text/javascript",
        include_str!("page/charts.js"),
    ),
    (
        "/details.js",
        "text/javascript",
        include_str!("page/details.js"),
    ),
    ("/text.js", "text/javascript", include_str!("page/text.js")),
];

pub(crate) struct Server {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
    token: String,
    is_token_generated: bool,
}

type Answer = (StatusCode, &'static str, String);

impl Server {
    /// `given` is a port, or a host and a port.
    pub(crate) fn bind(given: &str) -> Result<Self> {
        let invalid =
            |cause: String, help: &str| Error::refused("invalid_option", cause).help(help);
        let whole = given
            .trim_start_matches(':')
            .parse::<u16>()
            .map_or(given.into(), |port| format!("127.0.0.1:{port}"));
        let address = whole.to_socket_addrs().ok().and_then(|mut all| all.next());
        let address = address.ok_or_else(|| {
            invalid(
                format!("--ui {given} is not an address"),
                "write it as PORT or HOST:PORT",
            )
        })?;
        let token = std::env::var(TOKEN).ok();
        if token.as_ref().map_or(!address.ip().is_loopback(), |token| {
            token.len() < SHORTEST_TOKEN
        }) {
            let cause =
                format!("--ui {given} needs a token of at least {SHORTEST_TOKEN} characters");
            return Err(invalid(
                cause,
                "put a random one in the variable PANEWISE_UI_TOKEN, or use loopback and none",
            ));
        }
        let bind = || {
            TcpListener::bind(address).and_then(|listener| {
                listener
                    .set_nonblocking(true)
                    .and(Ok((listener.local_addr()?, listener)))
            })
        };
        let (address, listener) = bind().map_err(|error| {
            invalid(
                format!("--ui cannot listen at {address}: {error}"),
                "give another port, or 0 for any",
            )
        })?;
        Ok(Self {
            listener,
            address,
            is_token_generated: token.is_none(),
            token: token.map_or_else(generate_token, Ok)?,
        })
    }

    /// The URL that opens the page. A token that the user has chosen is not repeated.
    pub(crate) fn url(&self) -> String {
        match self.is_token_generated {
            true => format!("http://{}/?token={}", self.address, self.token),
            false => format!("http://{}/", self.address),
        }
    }

    /// Serves for as long as it is polled.
    pub(crate) async fn serve(
        self: Arc<Self>,
        monitor: &Arc<Monitor>,
        control: &ControlHandle,
    ) -> Result<Infallible> {
        let (listener, mut connections) = (
            tokio::net::TcpListener::from_std(self.listener.try_clone()?)?,
            JoinSet::new(),
        );
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            let job = (Arc::clone(&self), Arc::clone(monitor), control.clone());
            let service = service_fn(move |request: Request<_>| {
                let ((server, monitor, control), (head, _)) = (job.clone(), request.into_parts());
                async move {
                    respond(
                        server
                            .answer(&head.method, &head.uri, &head.headers, &monitor, &control)
                            .await,
                    )
                }
            });
            if connections.len() < MOST_CONNECTIONS {
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new())
                    .max_buf_size(LONGEST_HEAD.0)
                    .header_read_timeout(LONGEST_HEAD.1);
                connections.spawn(http.serve_connection(TokioIo::new(socket), service));
            }
        }
    }

    async fn answer(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        monitor: &Monitor,
        control: &ControlHandle,
    ) -> Answer {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let refuse = |status, why: &str| (status, TEXT, format!("{why}\n"));
        let is_get = [Method::GET, Method::HEAD].contains(method);
        if self.is_token_generated && !header("host").is_some_and(is_loopback) {
            return refuse(
                StatusCode::FORBIDDEN,
                "without PANEWISE_UI_TOKEN, the host must be localhost or a loopback address",
            );
        } else if let Some((_, kind, text)) = FILES
            .iter()
            .find(|(path, ..)| is_get && *path == uri.path())
        {
            return (StatusCode::OK, kind, (*text).into());
        }
        let offered = header("authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .unwrap_or_default();
        match uri.path() {
            "/healthz" if is_get => (StatusCode::OK, TEXT, "alive\n".into()),
            "/readyz" if is_get => match control.status() {
                JobStatus::Running => (StatusCode::OK, TEXT, "running\n".into()),
                status => refuse(StatusCode::SERVICE_UNAVAILABLE, &status.to_string()),
            },
            path if !(is_same(&self.token, offered)
                || (path == "/metrics" && self.is_token_generated)) =>
            {
                refuse(
                    StatusCode::UNAUTHORIZED,
                    "send the header Authorization: Bearer TOKEN",
                )
            }
            "/metrics" if is_get => (
                StatusCode::OK,
                "text/plain; version=0.0.4",
                prometheus::of(monitor),
            ),
            "/api/state" if is_get => (
                StatusCode::OK,
                "application/json",
                state::of(monitor, control).to_string(),
            ),
            _ if method != Method::POST => refuse(
                StatusCode::NOT_FOUND,
                "there is no such page; actions are posted",
            ),
            _ if header("x-panewise").is_none()
                || header("sec-fetch-site").is_some_and(|site| site != "same-origin") =>
            {
                refuse(
                    StatusCode::FORBIDDEN,
                    "an action needs the header X-Panewise, and must not come from another site",
                )
            }
            _ => match act(uri, monitor, control).await {
                Ok(()) => (StatusCode::OK, TEXT, "done\n".into()),
                Err(error) => refuse(StatusCode::BAD_REQUEST, &error.to_string()),
            },
        }
    }
}

fn generate_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::failed(format_args!("cannot generate a token for --ui: {error}"))
    })?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn is_loopback(host: &str) -> bool {
    let authority = host
        .parse::<hyper::http::uri::Authority>()
        .ok()
        .filter(|_| !host.contains('@'));
    authority.is_some_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_loopback())
    })
}

/// It takes as long wherever they differ.
fn is_same(token: &str, offered: &str) -> bool {
    token.len() == offered.len()
        && token
            .bytes()
            .zip(offered.bytes())
            .fold(0, |differs, (a, b)| std::hint::black_box(differs | (a ^ b)))
            == 0
}

async fn act(uri: &Uri, monitor: &Monitor, control: &ControlHandle) -> Result<()> {
    let query = HashMap::<_, _>::from_iter(url::form_urlencoded::parse(
        uri.query().unwrap_or_default().as_bytes(),
    ));
    let step = query.get("step").and_then(|name| {
        monitor
            .plan
            .graph()
            .steps()
            .iter()
            .position(|step| step.label.name == *name && step.grouping.is_some())
    });
    match (uri.path(), step.zip(query.get("key"))) {
        ("/api/stop", _) => control.stop(),
        ("/api/drain", _) => control.drain(),
        ("/api/savepoint", _) => {
            return control
                .request_savepoint(None)
                .await
                .map_err(|_| Error::failed("the job has ended"))?;
        }
        ("/api/sampling", _) => monitor
            .tracer
            .set_sampling(query.get("on").is_some_and(|on| on == "true")),
        ("/api/trace", Some((step, key))) if monitor.tracer.is_sampling() => {
            monitor.tracer.choose(step, key)
        }
        ("/api/trace", _) => {
            return Err(Error::failed(
                "turn sampling on, and name a grouping as `step` and a `key`",
            ));
        }
        _ => return Err(Error::failed("there is no such action")),
    }
    Ok(())
}

fn respond((status, kind, body): Answer) -> hyper::http::Result<Response<String>> {
    Response::builder()
        .status(status)
        .header("Content-Type", format!("{kind}; charset=utf-8"))
        .header("Content-Security-Policy", POLICY)
        .header("X-Content-Type-Options", "nosniff")
        .header("Cross-Origin-Resource-Policy", "same-origin")
        .header("Referrer-Policy", "no-referrer")
        .header("Cache-Control", "no-store")
        .body(body)
}
