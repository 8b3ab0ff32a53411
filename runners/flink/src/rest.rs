//! Flink's REST interface.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use panewise_sdk::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Request;
use url::Url;

/// A request may include an upload, or the planning of a job.
const LONGEST: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_secs(30);
const BOUNDARY: &str = "panewise-4f1c9e0b7a2d4863b5e1c07d92aa6f38";

/// Java's serial form of the host's class `Letter`, up to its field, and of an array of bytes, up to its length. See the Object
/// Serialization Stream Protocol.
const LETTER: &[u8] =
    b"\xac\xed\0\x05sr\0\x15panewise.flink.Letter\0\0\0\0\0\0\0\x01\x02\0\x01[\0\x05bytest\0\x02[Bxp";
const ARRAY: &[u8] = b"ur\0\x02[B\xac\xf3\x17\xf8\x06\x08\x54\xe0\x02\0\0xp";

pub(crate) struct Rest {
    agent: Agent,
    url: Url,
}

/// The error that one of Flink's stack traces stands for.
pub(crate) fn failure(trace: &str) -> Error {
    let message = |text: &'_ str| {
        text.split("\n\tat ")
            .next()
            .unwrap_or_default()
            .trim_end()
            .to_owned()
    };
    let Some((_, own)) = trace.rsplit_once("panewise.flink.Failure: ") else {
        let cause = message(trace.rsplit("\nCaused by: ").next().unwrap_or_default());
        return Error::failed(format_args!("Flink says: {cause}"))
            .help("its web pages and logs have more");
    };
    let own = message(own);
    let (text, kind) = own.rsplit_once("\n  kind: ").unwrap_or((&own, ""));
    let code = kind
        .strip_prefix("Refused(\"")
        .and_then(|rest| rest.split('"').next());
    let others = [
        ErrorKind::BadRecord,
        ErrorKind::TooLate,
        ErrorKind::Panicked,
        ErrorKind::Undecodable,
        ErrorKind::Superseded,
    ];
    let other = others
        .into_iter()
        .find(|other| format!("{other:?}") == kind)
        .unwrap_or(ErrorKind::Failed);
    Error::new(
        code.map_or(other, |code| ErrorKind::Refused(code.to_owned().leak())),
        text,
    )
}

impl Rest {
    pub(crate) fn new(url: &str) -> Result<Self> {
        // The URL is not repeated, since it may hold a password.
        let invalid = |cause, help| Error::refused("invalid_option", cause).help(help);
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| {
            invalid(
                "--flink-url is not a web address",
                "write it as http://HOST:8081",
            )
        })?;
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .timeout_connect(Some(SHORT / 3));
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
        if url.scheme() == "https" && !cfg!(feature = "tls") {
            return Err(invalid(
                "--flink-url needs support for https",
                "build with Panewise's feature `flink-tls`",
            ));
        }
        Ok(Self {
            agent: config.build().into(),
            url,
        })
    }

    /// The address without any password.
    pub(crate) fn address(&self) -> String {
        format!(
            "{}{}",
            self.url.origin().ascii_serialization(),
            self.url.path().trim_end_matches('/')
        )
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        (kind, body): (&str, Vec<u8>),
        limit: Duration,
    ) -> Result<Value> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Error::failed(format_args!("cannot reach Flink at {}: {cause}", self.address()))
                .help("check that --flink-url is the address of its web pages, and that web.submit.enable is not off")
        };
        let base = self.url[..url::Position::AfterPath].trim_end_matches('/');
        let request = Request::builder()
            .method(method)
            .uri(format!("{base}{path}"))
            .header("Content-Type", kind);
        let request = self
            .agent
            .configure_request(request.body(body).map_err(|error| unreachable(&error))?);
        let mut response = self
            .agent
            .run(request.timeout_global(Some(limit)).build())
            .map_err(|error| unreachable(&error))?;
        let bytes = response
            .body_mut()
            .with_config()
            .limit(256 << 20)
            .read_to_vec()
            .map_err(|error| unreachable(&error))?;
        let answer: Value =
            serde_json::from_slice(&bytes).map_err(|_| unreachable(&response.status()))?;
        match answer["errors"]
            .as_array()
            .and_then(|errors| errors.last()?.as_str())
        {
            _ if response.status().is_success() => Ok(answer),
            Some(trace) => Err(failure(trace)),
            None => Err(unreachable(&response.status())),
        }
    }

    pub(crate) fn call(&self, method: &str, path: &str) -> Result<Value> {
        self.send(method, path, ("application/json", Vec::new()), SHORT)
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.send(
            "POST",
            path,
            ("application/json", body.to_string().into()),
            SHORT,
        )
    }

    /// Runs a jar, and returns the job's id. The jar does not stay on the cluster.
    pub(crate) fn run(&self, jar: Vec<u8>) -> Result<String> {
        let head = format!(
            "--{BOUNDARY}\r\nContent-Disposition: form-data; name=\"jarfile\"; filename=\"job.jar\"\r\n\r\n"
        );
        let form = [
            head.into_bytes(),
            jar,
            format!("\r\n--{BOUNDARY}--\r\n").into(),
        ]
        .concat();
        let stored = self.send(
            "POST",
            "/jars/upload",
            (&format!("multipart/form-data; boundary={BOUNDARY}"), form),
            LONGEST,
        )?;
        let jar = format!(
            "/jars/{}",
            stored["filename"]
                .as_str()
                .and_then(|path| path.rsplit('/').next())
                .unwrap_or_default()
        );
        let job = self.send(
            "POST",
            &format!("{jar}/run"),
            ("application/json", "{}".into()),
            LONGEST,
        );
        _ = self.call("DELETE", &jar);
        job?["jobid"]
            .as_str()
            .map(Into::into)
            .ok_or_else(|| Error::failed("Flink has not said which job it has started"))
    }

    /// Leaves a letter at the job's post office, and returns the leader's.
    pub(crate) fn exchange(&self, job: &str, letter: &[u8]) -> Result<Vec<u8>> {
        let letter = BASE64_STANDARD
            .encode([LETTER, ARRAY, &(letter.len() as u32).to_be_bytes(), letter].concat());
        let answer = self.post(
            &format!("/jobs/{job}/coordinators/panewise"),
            &json!({ "serializedCoordinationRequest": letter }),
        )?;
        let answer = answer["serializedCoordinationResult"]
            .as_str()
            .and_then(|text| BASE64_STANDARD.decode(text).ok());
        let letter = answer.and_then(|bytes| {
            // The answer's one array holds the letter behind its length.
            let array = bytes.windows(ARRAY.len()).position(|part| part == ARRAY)?;
            let (length, rest) = bytes.get(array + ARRAY.len() + 4..)?.split_first_chunk()?;
            Some(rest.get(..u32::from_be_bytes(*length) as usize)?.to_vec())
        });
        letter.ok_or_else(|| Error::failed("Flink's answer is not a letter from the job"))
    }
}
