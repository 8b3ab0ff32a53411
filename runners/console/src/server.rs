//! The HTTP server of `--ui`, which serves a running job's web page, the page's data and the job's
//! Prometheus metrics.
//!
//! The job's data and all *actions* (POST requests, such as to stop the job) need an access token.
//! If the user has not chosen a token, the server generates one. With a generated token, the server
//! listens only on loopback, answers only requests that name a loopback host, and serves `/metrics`
//! without the token.
//!
//! An action also needs the header `X-Panewise`. A browser sends a custom header across sites only
//! with CORS permission, which this server never gives. The server uses no cookies.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::http::request::Parts as RequestHead;
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use panewise_runner::control::ControlHandle;
use panewise_runner::status::JobStatus;
use panewise_sdk::{Error, Result};
use tokio::task::JoinSet;

use crate::monitor::Monitor;
use crate::{prometheus, state};

/// The environment variable in which the user can choose the token.
const TOKEN_VARIABLE: &str = "PANEWISE_UI_TOKEN";
const MIN_TOKEN_LENGTH: usize = 16;
/// The number of open connections beyond which new connections are closed at once.
const MAX_CONNECTIONS: usize = 128;
/// The size limit of a request's line and headers. Request bodies are not read.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// The time within which a client must send a request's line and headers.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a connection could not be accepted.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The policy that lets the page load only from this server, and forbids framing the page.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

/// The listening socket and the token of one job's server.
pub(crate) struct Server {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
    token: String,
    /// Whether the server generated the token, because the user chose none.
    is_token_generated: bool,
}

/// The parts of an HTTP response that differ between requests.
struct Reply {
    status: StatusCode,
    content_type: &'static str,
    body: String,
}

impl Reply {
    fn ok(content_type: &'static str, body: String) -> Self {
        Self {
            status: StatusCode::OK,
            content_type,
            body,
        }
    }

    /// Returns a reply whose body is one line of plain text.
    fn message(status: StatusCode, message: &str) -> Self {
        Self {
            status,
            content_type: "text/plain",
            body: format!("{message}\n"),
        }
    }

    /// Builds the response, with the security headers that every response has.
    fn into_response(self) -> hyper::http::Result<Response<String>> {
        Response::builder()
            .status(self.status)
            .header(
                "Content-Type",
                format!("{}; charset=utf-8", self.content_type),
            )
            .header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
            .header("X-Content-Type-Options", "nosniff")
            .header("Cross-Origin-Resource-Policy", "same-origin")
            .header("Referrer-Policy", "no-referrer")
            .header("Cache-Control", "no-store")
            .body(self.body)
    }
}

impl Server {
    /// Listens at `ui_option`, the value of `--ui`, which is a port or `HOST:PORT`.
    pub(crate) fn bind(ui_option: &str) -> Result<Self> {
        // `refused` makes a validation error with the given code.
        let invalid_option =
            |cause: String, help: &str| Error::refused("invalid_option", cause).help(help);
        let Some(address) = resolve_address(ui_option) else {
            return Err(invalid_option(
                format!("--ui {ui_option} is not an address"),
                "write the address as PORT or HOST:PORT",
            ));
        };

        let chosen_token = std::env::var(TOKEN_VARIABLE).ok();
        let is_protected = match &chosen_token {
            Some(token) => token.len() >= MIN_TOKEN_LENGTH,
            None => address.ip().is_loopback(),
        };
        if !is_protected {
            return Err(invalid_option(
                format!("--ui {ui_option} needs a token of at least {MIN_TOKEN_LENGTH} characters"),
                "set PANEWISE_UI_TOKEN to a random token, or unset it and use a loopback address",
            ));
        }

        let cannot_listen = |error: io::Error| {
            invalid_option(
                format!("--ui cannot listen at {address}: {error}"),
                "give another port, or 0 for any free port",
            )
        };
        let listener = TcpListener::bind(address).map_err(cannot_listen)?;
        listener.set_nonblocking(true).map_err(cannot_listen)?;
        let bound_address = listener.local_addr().map_err(cannot_listen)?;

        let is_token_generated = chosen_token.is_none();
        let token = match chosen_token {
            Some(token) => token,
            None => generate_token()?,
        };
        Ok(Self {
            listener,
            address: bound_address,
            token,
            is_token_generated,
        })
    }

    /// Returns the URL of the page. The URL includes the token only if the token was generated.
    pub(crate) fn url(&self) -> String {
        if self.is_token_generated {
            format!("http://{}/?token={}", self.address, self.token)
        } else {
            format!("http://{}/", self.address)
        }
    }

    /// Serves requests until the future is dropped.
    pub(crate) async fn serve(
        self: Arc<Self>,
        monitor: &Arc<Monitor>,
        control: &ControlHandle,
    ) -> Result<Infallible> {
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        let mut connections = JoinSet::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // Remove the connections that have closed.
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                continue;
            }

            let server = Arc::clone(&self);
            let monitor = Arc::clone(monitor);
            let control = control.clone();
            let service = service_fn(move |request: Request<_>| {
                let server = Arc::clone(&server);
                let monitor = Arc::clone(&monitor);
                let control = control.clone();
                let (head, _body) = request.into_parts();
                async move {
                    let reply = server.handle(&head, &monitor, &control).await;
                    reply.into_response()
                }
            });
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new())
                .max_buf_size(MAX_HEAD_BYTES)
                .header_read_timeout(HEAD_TIMEOUT);
            connections.spawn(http.serve_connection(TokioIo::new(socket), service));
        }
    }

    /// Checks that a request is allowed, and answers it.
    async fn handle(
        &self,
        request: &RequestHead,
        monitor: &Monitor,
        control: &ControlHandle,
    ) -> Reply {
        let header = |name: &str| {
            request
                .headers
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        let path = request.uri.path();
        let is_get = request.method == Method::GET || request.method == Method::HEAD;

        if self.is_token_generated && !header("host").is_some_and(is_loopback_host) {
            return Reply::message(
                StatusCode::FORBIDDEN,
                "without PANEWISE_UI_TOKEN, the host must be localhost or a loopback address",
            );
        }
        if is_get && let Some(reply) = public_resource(path, control) {
            return reply;
        }

        let offered_token = header("authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .unwrap_or_default();
        let needs_no_token = path == "/metrics" && self.is_token_generated;
        if !constant_time_eq(&self.token, offered_token) && !needs_no_token {
            return Reply::message(
                StatusCode::UNAUTHORIZED,
                "send the header Authorization: Bearer TOKEN",
            );
        }
        if is_get && path == "/metrics" {
            return Reply::ok("text/plain; version=0.0.4", prometheus::render(monitor));
        }
        if is_get && path == "/api/state" {
            return Reply::ok(
                "application/json",
                state::to_json(monitor, control).to_string(),
            );
        }
        if request.method != Method::POST {
            return Reply::message(
                StatusCode::NOT_FOUND,
                "there is no such page; an action needs the method POST",
            );
        }

        let is_cross_site = header("sec-fetch-site").is_some_and(|site| site != "same-origin");
        if header("x-panewise").is_none() || is_cross_site {
            return Reply::message(
                StatusCode::FORBIDDEN,
                "an action needs the header X-Panewise, and must not come from another site",
            );
        }
        match perform_action(&request.uri, monitor, control).await {
            Ok(()) => Reply::message(StatusCode::OK, "done"),
            Err(error) => Reply::message(StatusCode::BAD_REQUEST, &error.to_string()),
        }
    }
}

/// Returns the health check or the file of the page that is at `path`. These resources hold none of
/// the job's data, so they need no token.
fn public_resource(path: &str, control: &ControlHandle) -> Option<Reply> {
    let script = |source: &str| Reply::ok("text/javascript", source.into());
    let reply = match path {
        "/" => Reply::ok("text/html", include_str!("page/index.html").into()),
        "/style.css" => Reply::ok("text/css", include_str!("page/style.css").into()),
        "/main.js" => script(include_str!("page/main.js")),
        "/graph.js" => script(include_str!("page/graph.js")),
        "/charts.js" => script(include_str!("page/charts.js")),
        "/details.js" => script(include_str!("page/details.js")),
        "/dom.js" => script(include_str!("page/dom.js")),
        "/format.js" => script(include_str!("page/format.js")),
        "/healthz" => Reply::message(StatusCode::OK, "alive"),
        "/readyz" => match control.status() {
            JobStatus::Running => Reply::message(StatusCode::OK, "running"),
            status => Reply::message(StatusCode::SERVICE_UNAVAILABLE, &status.to_string()),
        },
        _ => return None,
    };
    Some(reply)
}

/// Performs the action that the URI of a POST request names.
async fn perform_action(uri: &Uri, monitor: &Monitor, control: &ControlHandle) -> Result<()> {
    let query_text = uri.query().unwrap_or_default();
    let query: HashMap<_, _> = url::form_urlencoded::parse(query_text.as_bytes()).collect();
    match uri.path() {
        // A stop leaves the windows open. A drain fires them all, and finishes the job for good.
        "/api/stop" => control.stop(),
        "/api/drain" => control.drain(),
        "/api/savepoint" => {
            return match control.request_savepoint(None).await {
                Ok(result) => result,
                Err(_) => Err(Error::failed("the job has ended")),
            };
        }
        // Sampling is the page's switch "Sample data", which lets the user's data be shown.
        "/api/sampling" => {
            let is_on = query.get("on").is_some_and(|on| on == "true");
            monitor.tracer.set_sampling(is_on);
        }
        // A trace records the latest elements and panes of one key in one grouping (a step that
        // groups by key and window).
        "/api/trace" => {
            let grouping = query
                .get("step")
                .and_then(|name| find_grouping(monitor, name));
            if let Some(step) = grouping
                && let Some(key) = query.get("key")
                && monitor.tracer.is_sampling()
            {
                monitor.tracer.start_trace(step, key);
            } else {
                return Err(Error::failed(
                    "to trace a key, turn sampling on, and give a grouping's name as `step` and \
                     the key as `key`",
                ));
            }
        }
        _ => return Err(Error::failed("there is no such action")),
    }
    Ok(())
}

/// Returns the index of the grouping step that has this name.
fn find_grouping(monitor: &Monitor, name: &str) -> Option<usize> {
    let steps = monitor.plan.graph().steps();
    steps
        .iter()
        .position(|step| *step.label.name == *name && step.grouping.is_some())
}

/// Resolves `PORT`, `:PORT` or `HOST:PORT`. The default host is loopback.
fn resolve_address(text: &str) -> Option<SocketAddr> {
    let host_and_port = match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) => text.to_owned(),
    };
    host_and_port.to_socket_addrs().ok()?.next()
}

/// Returns 128 random bits as hexadecimal text.
fn generate_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::failed(format_args!("cannot generate a token for --ui: {error}"))
    })?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Returns whether the value of a `Host` header names `localhost` or a loopback address.
fn is_loopback_host(host: &str) -> bool {
    // `Authority` accepts `user@host`, which is not valid in a `Host` header.
    if host.contains('@') {
        return false;
    }
    let Ok(authority) = host.parse::<Authority>() else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

/// Compares two tokens, in a time that does not depend on where they differ.
fn constant_time_eq(token: &str, offered: &str) -> bool {
    if token.len() != offered.len() {
        return false;
    }
    let mut differing_bits = 0;
    for (a, b) in token.bytes().zip(offered.bytes()) {
        differing_bits = std::hint::black_box(differing_bits | (a ^ b));
    }
    differing_bits == 0
}
