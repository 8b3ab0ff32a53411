//! A client for Flink's REST API, and the translation of Flink's stack traces into errors.
//!
//! The *host* is Panewise's Java code inside Flink, which starts the user's program as child
//! processes. The *leader* is the one process of a cluster job that starts the workers and commits
//! the sinks. The *relay* is a Flink `OperatorCoordinator`, which runs on the JobManager and passes
//! messages between the leader and the submitting program.

use std::fmt::Display;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use panewise_sdk::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Request;
use url::Url;

/// The time limit for opening a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit for an ordinary request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The time limit for uploading a jar, and for running the jar, which includes planning the job.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(600);
/// The size of the largest response that is read.
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
const JSON_CONTENT_TYPE: &str = "application/json";
/// The separator in the form that uploads a jar.
const MULTIPART_BOUNDARY: &str = "panewise-4f1c9e0b7a2d4863b5e1c07d92aa6f38";

/// The Java serialization of an object of the host's class `RelayMessage`, up to the value of its
/// only field, `bytes`. The byte `\x1b` is the length of the class name. See Java's Object
/// Serialization Stream Protocol.
const JAVA_RELAY_MESSAGE_PREFIX: &[u8] = b"\xac\xed\0\x05sr\0\x1bpanewise.flink.RelayMessage\
    \0\0\0\0\0\0\0\x01\x02\0\x01[\0\x05bytest\0\x02[Bxp";
/// The Java serialization of a `byte[]`, up to its length.
const JAVA_BYTE_ARRAY_PREFIX: &[u8] = b"ur\0\x02[B\xac\xf3\x17\xf8\x06\x08\x54\xe0\x02\0\0xp";

/// Returns whether a job in this state, as Flink names it, has ended.
pub(crate) fn is_terminal_state(state: &Value) -> bool {
    matches!(state.as_str(), Some("FINISHED" | "FAILED" | "CANCELED"))
}

/// Converts a Java stack trace from Flink into an error.
///
/// The host's exception `Failure` carries a Panewise error, whose last line may name its kind. For
/// any other exception, the error has the message of the root cause.
pub(crate) fn error_from_stack_trace(trace: &str) -> Error {
    let Some((_, failure)) = trace.rsplit_once("panewise.flink.Failure: ") else {
        let root_cause = trace.rsplit("\nCaused by: ").next().unwrap_or_default();
        let message = without_stack_frames(root_cause);
        return Error::failed(format_args!("Flink says: {message}"))
            .help("Flink's web interface and logs have more details");
    };
    let failure = without_stack_frames(failure);
    let (message, kind) = failure.rsplit_once("\n  kind: ").unwrap_or((failure, ""));
    Error::new(parse_error_kind(kind), message)
}

/// Returns the message at the start of an exception's text.
fn without_stack_frames(exception: &str) -> &str {
    let message = exception.split("\n\tat ").next().unwrap_or_default();
    message.trim_end()
}

/// Parses the `Debug` form of an error kind. Any other text gives [`ErrorKind::Failed`].
fn parse_error_kind(text: &str) -> ErrorKind {
    if let Some(rest) = text.strip_prefix("Refused(\"") {
        let code = rest.split('"').next().unwrap_or_default();
        // `ErrorKind::Refused`, the kind of a validation error, holds its code as a `&'static str`,
        // so the string is leaked.
        return ErrorKind::Refused(code.to_owned().leak());
    }
    let kinds = [
        ErrorKind::BadRecord,
        ErrorKind::TooLate,
        ErrorKind::Panicked,
        ErrorKind::Undecodable,
        ErrorKind::Superseded,
    ];
    kinds
        .into_iter()
        .find(|kind| format!("{kind:?}") == text)
        .unwrap_or(ErrorKind::Failed)
}

/// A client for the REST API of one cluster.
pub(crate) struct RestClient {
    agent: Agent,
    /// The value of `--flink-url`, which may include a user and a password.
    url: Url,
}

impl RestClient {
    /// Checks the URL, and returns a client. Does not connect yet.
    pub(crate) fn new(url: &str) -> Result<Self> {
        // The errors do not repeat the URL, since it may hold a password.
        let invalid = |cause, help| Err(Error::refused("invalid_option", cause).help(help));
        let url = match Url::parse(url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => {
                return invalid(
                    "--flink-url is not a web address",
                    "write it as http://HOST:8081",
                );
            }
        };
        if url.scheme() == "https" && !cfg!(feature = "tls") {
            return invalid(
                "--flink-url needs support for https",
                "build with Panewise's feature `flink-tls`",
            );
        }
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        #[cfg(feature = "tls")]
        let config = {
            use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
            config.tls_config(
                TlsConfig::builder()
                    .provider(TlsProvider::NativeTls)
                    .root_certs(RootCerts::PlatformVerifier)
                    .build(),
            )
        };
        Ok(Self {
            agent: config.build().into(),
            url,
        })
    }

    /// Returns the cluster's address without the user and password, for use in messages.
    pub(crate) fn address(&self) -> String {
        format!(
            "{}{}",
            self.url.origin().ascii_serialization(),
            self.url.path().trim_end_matches('/')
        )
    }

    /// Returns the error for a request that got no answer from Flink's API.
    fn unreachable(&self, cause: impl Display) -> Error {
        let address = self.address();
        Error::failed(format_args!("cannot reach Flink at {address}: {cause}")).help(
            "check that --flink-url is the address of Flink's web interface, \
             and that web.submit.enable is not off",
        )
    }

    /// Sends a request, and returns the JSON of a successful response.
    fn send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
        timeout: Duration,
    ) -> Result<Value> {
        let base = self.url[..url::Position::AfterPath].trim_end_matches('/');
        let request = Request::builder()
            .method(method)
            .uri(format!("{base}{path}"))
            .header("Content-Type", content_type)
            .body(body)
            .map_err(|error| self.unreachable(error))?;
        let request = self
            .agent
            .configure_request(request)
            .timeout_global(Some(timeout))
            .build();
        let mut response = self
            .agent
            .run(request)
            .map_err(|error| self.unreachable(error))?;
        let bytes = response
            .body_mut()
            .with_config()
            .limit(MAX_RESPONSE_BYTES)
            .read_to_vec()
            .map_err(|error| self.unreachable(error))?;
        let status = response.status();
        let answer: Value = serde_json::from_slice(&bytes).map_err(|_| self.unreachable(status))?;
        if status.is_success() {
            return Ok(answer);
        }
        let errors = answer["errors"].as_array();
        match errors.and_then(|errors| errors.last()?.as_str()) {
            Some(trace) => Err(error_from_stack_trace(trace)),
            None => Err(self.unreachable(status)),
        }
    }

    /// Sends a request that has no body.
    pub(crate) fn call(&self, method: &str, path: &str) -> Result<Value> {
        self.send(method, path, JSON_CONTENT_TYPE, Vec::new(), REQUEST_TIMEOUT)
    }

    pub(crate) fn get(&self, path: &str) -> Result<Value> {
        self.call("GET", path)
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let body = body.to_string().into();
        self.send("POST", path, JSON_CONTENT_TYPE, body, REQUEST_TIMEOUT)
    }

    /// Uploads and runs a jar, and returns the job's id. The jar is then deleted from the cluster,
    /// even if the job did not start.
    pub(crate) fn run_jar(&self, jar: Vec<u8>) -> Result<String> {
        let jar_path = format!("/jars/{}", self.upload_jar(jar)?);
        let run_path = format!("{jar_path}/run");
        let answer = self.send(
            "POST",
            &run_path,
            JSON_CONTENT_TYPE,
            "{}".into(),
            SUBMIT_TIMEOUT,
        );
        _ = self.call("DELETE", &jar_path);
        answer?["jobid"]
            .as_str()
            .map(Into::into)
            .ok_or_else(|| Error::failed("Flink did not return the id of the job that it started"))
    }

    /// Uploads a jar, and returns the id that Flink has given the jar.
    fn upload_jar(&self, jar: Vec<u8>) -> Result<String> {
        let header = format!(
            "--{MULTIPART_BOUNDARY}\r\n\
             Content-Disposition: form-data; name=\"jarfile\"; filename=\"job.jar\"\r\n\r\n"
        );
        let footer = format!("\r\n--{MULTIPART_BOUNDARY}--\r\n");
        let form = [header.into_bytes(), jar, footer.into_bytes()].concat();
        let content_type = format!("multipart/form-data; boundary={MULTIPART_BOUNDARY}");
        let answer = self.send("POST", "/jars/upload", &content_type, form, SUBMIT_TIMEOUT)?;
        let stored_path = answer["filename"].as_str().unwrap_or_default();
        let file_name = stored_path.rsplit('/').next().unwrap_or_default();
        Ok(file_name.to_owned())
    }

    /// Sends the submitting program's encoded message to the job's relay, and returns the leader's
    /// latest message. The relay is the coordinator of the operator with the uid `panewise`.
    pub(crate) fn call_relay(&self, job_id: &str, message: &[u8]) -> Result<Vec<u8>> {
        let length = (message.len() as u32).to_be_bytes();
        let request = [
            JAVA_RELAY_MESSAGE_PREFIX,
            JAVA_BYTE_ARRAY_PREFIX,
            &length,
            message,
        ]
        .concat();
        let answer = self.post(
            &format!("/jobs/{job_id}/coordinators/panewise"),
            &json!({ "serializedCoordinationRequest": BASE64_STANDARD.encode(request) }),
        )?;
        extract_relay_message(&answer)
            .ok_or_else(|| Error::failed("Flink's answer does not contain a message from the job"))
    }
}

/// Returns the leader's message from the relay's answer. The answer is a serialized Java object
/// with one `byte[]`, which holds the length of the message and then the message.
fn extract_relay_message(answer: &Value) -> Option<Vec<u8>> {
    let base64 = answer["serializedCoordinationResult"].as_str()?;
    let object = BASE64_STANDARD.decode(base64).ok()?;
    let array_start = object
        .windows(JAVA_BYTE_ARRAY_PREFIX.len())
        .position(|window| window == JAVA_BYTE_ARRAY_PREFIX)?;
    // The array's own length follows the prefix, and is skipped.
    let content_start = array_start + JAVA_BYTE_ARRAY_PREFIX.len() + size_of::<u32>();
    let (length, rest) = object.get(content_start..)?.split_first_chunk()?;
    let message = rest.get(..u32::from_be_bytes(*length) as usize)?;
    Some(message.to_vec())
}
