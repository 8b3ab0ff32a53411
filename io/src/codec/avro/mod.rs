//! Avro in Confluent's wire format: a zero byte, the schema's id as four big-endian bytes, and then
//! the value. The schemas are in a schema registry.

mod read;
mod schema;
mod time;
mod write;

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Read};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use base64::prelude::{BASE64_STANDARD, Engine};
use panewise_sdk::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use self::read::ValueDeserializer;
use self::schema::ParsedSchema;
use super::{Decode, Encode, bad_record};
use crate::datum::Datum;
use crate::service::{BackOff, REQUEST_TIMEOUT, Url, UrlSyntax, permanent_error};

/// The syntax of a registry's URL. The HTTP client chooses the default port.
static HTTP: UrlSyntax = UrlSyntax {
    schemes: &["http", "https"],
    default_port: 0,
    options: Some(&[]),
};

/// The number of times that registering a schema is retried, even if the registry has never
/// answered. A registration can fail because it collides with that of another job.
const REGISTRATION_RETRIES: usize = 3;

/// A codec for Avro values whose schemas are in a registry with Confluent's API.
///
/// A record is decoded with the schema that it was written with, and is then deserialized by serde,
/// so fields, symbols and the branches of unions are matched by name. A date, a time or a timestamp
/// is read as text by a Rust type that asks for text, such as `Timestamp` or `String`, and
/// otherwise as the integer that Avro stores. Schemas that refer to other schemas are not
/// supported.
///
/// ```no_run
/// # use panewise::io::codec::Avro;
/// let decoder = Avro::new("https://user:password@registry.example.com");
/// let encoder = decoder.clone().with_schema(
///     r#"{"type": "record", "name": "Sale", "fields": [{"name": "cents", "type": "long"}]}"#,
/// );
/// ```
#[derive(Clone, Debug)]
pub struct Avro {
    registry: Url,
    /// The schema for encoding, as JSON.
    schema: Option<String>,
    /// The schemas that have been fetched from the registry.
    schemas_by_id: Arc<RwLock<HashMap<u32, Arc<ParsedSchema>>>>,
    /// The id that `schema` has been given under each subject. A *subject* is the name under which
    /// the registry keeps the versions of a schema.
    ids_by_subject: Arc<RwLock<HashMap<String, u32>>>,
}

/// The body of the registry's response.
#[derive(Deserialize)]
struct RegistryResponse {
    /// The schema's id, in the response to a registration.
    id: Option<u32>,
    /// The schema as JSON, in the response to a lookup.
    schema: Option<String>,
}

fn read_lock<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write_lock<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Returns an HTTP client that trusts the system's certificate authorities.
fn http_agent() -> Agent {
    let tls = TlsConfig::builder()
        .provider(TlsProvider::NativeTls)
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    Agent::config_builder()
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        .tls_config(tls)
        .max_redirects(0)
        .build()
        .new_agent()
}

impl Avro {
    /// Creates a codec that can decode. `registry` is the URL under which the registry has
    /// `/schemas` and `/subjects`.
    pub fn new(registry: impl Into<String>) -> Self {
        Self {
            registry: Url::new(registry, &HTTP),
            schema: None,
            schemas_by_id: Arc::default(),
            ids_by_subject: Arc::default(),
        }
    }

    /// Lets the codec encode too, with this schema. The codec registers the schema under the
    /// subject `TOPIC-value`, or `TOPIC-key` for keys.
    #[must_use]
    pub fn with_schema(self, schema: impl Into<String>) -> Self {
        Self {
            schema: Some(schema.into()),
            ids_by_subject: Arc::default(),
            ..self
        }
    }

    /// Calls [`Self::request_once`], with retries. Once the registry has supplied a schema,
    /// transient errors are retried for up to `MAX_OUTAGE` (five minutes). Before that, only a
    /// registration is retried, a few times, so that a wrong URL is reported at once.
    fn request(&self, path: &str, body: Option<&str>) -> Result<Option<RegistryResponse>> {
        let mut back_off = BackOff::default();
        let mut retries_left = if body.is_some() {
            REGISTRATION_RETRIES
        } else {
            0
        };
        loop {
            let error = match self.request_once(path, body) {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let has_answered_before = !read_lock(&self.schemas_by_id).is_empty();
            if !has_answered_before {
                if retries_left == 0 {
                    return Err(error);
                }
                retries_left -= 1;
            }
            // A codec has no way to show a notice, so the closure discards the notice of the retry.
            std::thread::sleep(back_off.next_delay_within_limit(error, &|_| ())?);
        }
    }

    /// Sends a POST request if there is a `body`, and otherwise a GET request. Returns `None` if
    /// the registry does not have what `path` names.
    fn request_once(&self, path: &str, body: Option<&str>) -> Result<Option<RegistryResponse>> {
        let address = self.registry.parse()?;
        let base_url = address.to_string();
        let mut request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}/{path}", base_url.trim_end_matches('/')))
            .header("Content-Type", "application/vnd.schemaregistry.v1+json");
        if let Some(user) = &address.user {
            let password = address.password.as_deref().unwrap_or("");
            let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
            request = request.header("Authorization", format!("Basic {login}"));
        }
        let request = request.body(body.unwrap_or("")).map_err(permanent_error)?;
        let agent = http_agent();
        let mut response = agent
            .run(request)
            .map_err(|error| address.unreachable(error))?;
        let text = response
            .body_mut()
            .read_to_string()
            .map_err(|error| address.unreachable(error))?;
        let status = response.status();
        let excerpt: String = text.chars().take(300).collect();
        let cause = format!("the schema registry at {address} answers {status}: {excerpt}");
        match status.as_u16() {
            200 => serde_json::from_str(&text)
                .map(Some)
                .map_err(|_| permanent_error(cause).help("check the registry's URL")),
            // This 404 is the registry's own answer that it lacks the schema or the subject. Any
            // other 404, such as one from the registry's web framework, comes from a wrong URL and
            // says nothing about the record.
            404 if text.contains("error_code")
                && !text.contains("RESTEASY")
                && !text.contains("HTTP 404") =>
            {
                Ok(None)
            }
            // `Error::failed` makes a transient error, which may be retried.
            429 | 500.. => Err(Error::failed(cause)),
            _ => Err(permanent_error(cause)
                .help("check the registry's URL, the password, and that the schema is compatible")),
        }
    }

    /// Returns the schema with this id, fetching it on first use.
    fn schema_by_id(&self, id: u32) -> Result<Arc<ParsedSchema>> {
        if let Some(schema) = read_lock(&self.schemas_by_id).get(&id) {
            return Ok(Arc::clone(schema));
        }
        let response = self.request(&format!("schemas/ids/{id}"), None)?;
        let Some(text) = response.and_then(|response| response.schema) else {
            return Err(bad_record(format_args!("the registry has no schema {id}")));
        };
        let schema = ParsedSchema::parse(&text).map_err(|error| {
            permanent_error(format_args!(
                "the schema {id} cannot be read as Avro: {error}"
            ))
            .help("check that the topic holds Avro, and that the schema refers to no others")
        })?;
        let mut schemas = write_lock(&self.schemas_by_id);
        Ok(Arc::clone(schemas.entry(id).or_insert(schema.into())))
    }

    /// Returns the id of the codec's schema, registering it under `subject` on first use.
    fn register(&self, subject: &str) -> Result<u32> {
        if let Some(&id) = read_lock(&self.ids_by_subject).get(subject) {
            return Ok(id);
        }
        // The lock is held during the request, because a registry may fail if several worker
        // threads register the same schema at once.
        let mut ids = write_lock(&self.ids_by_subject);
        if let Some(&id) = ids.get(subject) {
            return Ok(id);
        }
        let Some(schema) = &self.schema else {
            return Err(permanent_error("Avro needs a schema to write").help("call `with_schema`"));
        };
        let parsed = ParsedSchema::parse_for_writing(schema).map_err(|error| {
            permanent_error(format_args!("the Avro schema is not valid: {error}"))
                .help("correct the schema")
        })?;
        let encoded_subject = utf8_percent_encode(subject, NON_ALPHANUMERIC);
        let body = serde_json::json!({ "schema": schema }).to_string();
        let response =
            self.request(&format!("subjects/{encoded_subject}/versions"), Some(&body))?;
        let Some(id) = response.and_then(|response| response.id) else {
            return Err(permanent_error("the registry gave the schema no id")
                .help("check the registry's URL"));
        };
        write_lock(&self.schemas_by_id).insert(id, parsed.into());
        ids.insert(subject.into(), id);
        Ok(id)
    }

    /// Appends a value in the wire format, with the schema that is registered under `subject`.
    fn encode_for_subject(
        &self,
        subject: &str,
        value: &impl Serialize,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let id = self.register(subject)?;
        let schema = self.schema_by_id(id)?;
        // A `Datum` is any serde value held in memory.
        let value = Datum::of(value).map_err(mismatch_error)?;
        let value = write::convert(&schema, &schema.root, &value).map_err(mismatch_error)?;
        let datum = apache_avro::to_avro_datum(&schema.root, value).map_err(mismatch_error)?;
        bytes.push(0);
        bytes.extend(id.to_be_bytes());
        bytes.extend(datum);
        Ok(())
    }
}

impl<T: DeserializeOwned> Decode<T> for Avro {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<T> {
        let Some((&[0, id @ ..], mut datum)) = bytes.split_first_chunk::<5>() else {
            return Err(bad_record(
                "the message does not start with a zero and a schema's id, as Confluent's Avro does",
            ));
        };
        let schema = self.schema_by_id(u32::from_be_bytes(id))?;
        // Without this limit, a damaged length could ask for more memory than there is.
        apache_avro::util::max_allocation_bytes(crate::MAX_RECORD_BYTES);
        let mut reader = (&mut datum).chain(FailAtEnd);
        let value =
            apache_avro::from_avro_datum(&schema.root, &mut reader, None).map_err(bad_record)?;
        if !datum.is_empty() {
            return Err(bad_record("the message is longer than its schema allows"));
        }
        T::deserialize(ValueDeserializer::new(&schema, &schema.root, &value)).map_err(bad_record)
    }
}

impl<T: Serialize> Encode<T> for Avro {
    fn encode(&self, topic: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.encode_for_subject(&format!("{topic}-value"), value, bytes)
    }

    fn encode_key(&self, topic: &str, key: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.encode_for_subject(&format!("{topic}-key"), key, bytes)
    }

    fn show(&self, value: &T) -> Option<String> {
        serde_json::to_string(value).ok()
    }
}

/// A reader that always fails, which is chained after a message's bytes. `apache_avro` would decode
/// an ordinary end of input as null.
struct FailAtEnd;

impl Read for FailAtEnd {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "the message is cut short",
        ))
    }
}

fn mismatch_error(cause: impl Display) -> Error {
    bad_record(format_args!(
        "a record does not fit the Avro schema: {cause}"
    ))
    .help("correct the record, or change the schema")
}
