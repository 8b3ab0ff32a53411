//! Avro in Confluent's wire format: a zero, a schema's number in four bytes, and the value.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Read};
use std::sync::{Arc, PoisonError, RwLock};

use apache_avro::Schema;
use apache_avro::types::Value;
use base64::prelude::{BASE64_STANDARD, Engine};
use panewise_sdk::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use super::{Decode, Encode, bad_record};
use crate::service::{BackOff, Dialect, TIMEOUT, Url, refused};

static HTTP: Dialect = Dialect {
    schemes: &["http", "https"],
    port: 0,
    options: Some(&[]),
};

/// Avro values whose schemas are in a registry with Confluent's interface.
///
/// A record is read by its writer's schema and then by serde, so fields are found by name. A time is read as its number.
/// Schemas that refer to others are not supported.
///
/// ```no_run
/// # use panewise::io::codec::Avro;
/// let reading = Avro::new("https://user:password@registry.example.com");
/// let writing = reading.clone().with_schema(r#"{"type": "record", "name": "Sale", "fields": [{"name": "cents", "type": "long"}]}"#);
/// ```
#[derive(Clone, Debug)]
pub struct Avro {
    registry: Url,
    schema: Option<String>,
    by_number: Arc<RwLock<HashMap<u32, Arc<Schema>>>>,
    by_subject: Arc<RwLock<HashMap<String, u32>>>,
}

#[derive(Deserialize)]
struct Answer {
    id: Option<u32>,
    schema: Option<String>,
}

impl Avro {
    /// A codec that reads, given the URL under which the registry has `/schemas` and `/subjects`.
    pub fn new(registry: impl Into<String>) -> Self {
        let registry = Url::new(registry, &HTTP);
        Self {
            registry,
            schema: None,
            by_number: Arc::default(),
            by_subject: Arc::default(),
        }
    }

    /// Writes too, with this schema, which it registers under the subject `TOPIC-value`, or `TOPIC-key`.
    #[must_use]
    pub fn with_schema(self, schema: impl Into<String>) -> Self {
        Self {
            schema: Some(schema.into()),
            by_subject: Arc::default(),
            ..self
        }
    }

    /// Once the registry has answered, it is waited for while it is away. Before that only a registration is tried again, since
    /// it can collide with another job's.
    fn ask(&self, path: &str, body: Option<&str>) -> Result<Option<Answer>> {
        let (mut back_off, mut spare_tries) =
            (BackOff::default(), 0..if body.is_some() { 3 } else { 0 });
        let has_answered = || {
            !self
                .by_number
                .read()
                .unwrap_or_else(PoisonError::into_inner)
                .is_empty()
        };
        loop {
            match self.ask_once(path, body) {
                Err(error) if has_answered() || spare_tries.next().is_some() => {
                    std::thread::sleep(back_off.within_patience(error, &|_| ())?)
                }
                answer => return answer,
            }
        }
    }

    fn ask_once(&self, path: &str, body: Option<&str>) -> Result<Option<Answer>> {
        let address = self.registry.parse()?;
        let tls = TlsConfig::builder()
            .provider(TlsProvider::NativeTls)
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false);
        let agent = config
            .tls_config(tls.build())
            .max_redirects(0)
            .build()
            .new_agent();
        let mut request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!(
                "{}/{path}",
                address.to_string().trim_end_matches('/')
            ))
            .header("Content-Type", "application/vnd.schemaregistry.v1+json");
        if let Some(user) = &address.user {
            let login = BASE64_STANDARD.encode(format!(
                "{user}:{}",
                address.password.as_deref().unwrap_or("")
            ));
            request = request.header("Authorization", format!("Basic {login}"));
        }
        let request = request.body(body.unwrap_or("")).map_err(refused)?;
        let mut response = agent
            .run(request)
            .map_err(|error| address.unreachable(error))?;
        let text = response
            .body_mut()
            .read_to_string()
            .map_err(|error| address.unreachable(error))?;
        let (status, excerpt) = (response.status(), String::from_iter(text.chars().take(300)));
        let cause = format!("the schema registry at {address} answers {status}: {excerpt}");
        match status.as_u16() {
            200 => serde_json::from_str(&text)
                .map(Some)
                .map_err(|_| refused(cause).help("check its URL")),
            // Any other 404 is from a wrong URL, and says nothing about the record.
            404 if text.contains("error_code")
                && !text.contains("RESTEASY")
                && !text.contains("HTTP 404") =>
            {
                Ok(None)
            }
            429 | 500.. => Err(Error::failed(cause)),
            _ => Err(refused(cause)
                .help("check its URL, the password, and that the schema is compatible")),
        }
    }

    fn schema(&self, number: u32) -> Result<Arc<Schema>> {
        if let Some(schema) = self
            .by_number
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&number)
        {
            return Ok(Arc::clone(schema));
        }
        let text = self
            .ask(&format!("schemas/ids/{number}"), None)?
            .and_then(|answer| answer.schema);
        let text =
            text.ok_or_else(|| bad_record(format_args!("the registry has no schema {number}")))?;
        let schema = Schema::parse_str(&text).map_err(|error| {
            bad_record(format_args!(
                "its schema, {number}, cannot be read as Avro: {error}"
            ))
        })?;
        let mut known = self
            .by_number
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        Ok(Arc::clone(known.entry(number).or_insert(schema.into())))
    }

    fn register(&self, subject: &str) -> Result<u32> {
        if let Some(&number) = self
            .by_subject
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(subject)
        {
            return Ok(number);
        }
        // A registry may fail when several workers register one schema at once.
        let mut known = self
            .by_subject
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(&number) = known.get(subject) {
            return Ok(number);
        }
        let schema = self
            .schema
            .as_ref()
            .ok_or_else(|| refused("Avro needs a schema to write").help("call `with_schema`"))?;
        Schema::parse_str(schema)
            .map_err(|error| refused(format_args!("the Avro schema is not valid: {error}")))?;
        let path = format!(
            "subjects/{}/versions",
            utf8_percent_encode(subject, NON_ALPHANUMERIC)
        );
        let answer = self.ask(
            &path,
            Some(&serde_json::json!({ "schema": schema }).to_string()),
        )?;
        let number = answer.and_then(|answer| answer.id);
        let number = number.ok_or_else(|| {
            refused("the registry gave the schema no number").help("check its URL")
        })?;
        known.insert(subject.into(), number);
        Ok(number)
    }
}

impl<T: DeserializeOwned> Decode<T> for Avro {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<T> {
        let Some((&[0, a, b, c, d], mut rest)) = bytes.split_first_chunk() else {
            return Err(bad_record(
                "it does not start with a zero and a schema's number, as Confluent's Avro does",
            ));
        };
        let schema = self.schema(u32::from_be_bytes([a, b, c, d]))?;
        // A damaged length would otherwise ask for more memory than there is.
        apache_avro::util::max_allocation_bytes(crate::MAX_RECORD_BYTES);
        let value = apache_avro::from_avro_datum(&schema, &mut (&mut rest).chain(CutShort), None)
            .map_err(bad_record)?;
        if !rest.is_empty() {
            return Err(bad_record("it is longer than its schema allows"));
        }
        apache_avro::from_value(&value).map_err(bad_record)
    }
}

/// What follows a record. The library would take a plain end for null.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is cut short",
        ))
    }
}

/// Says what the library has dropped or replaced to make a value fit its schema, which it does without a word.
fn loss(value: &Value, resolved: &Value) -> Option<String> {
    match (value, resolved) {
        (Value::Union(_, value), _) => loss(value, resolved),
        (_, Value::Union(_, resolved)) => loss(value, resolved),
        (Value::Long(wide), Value::Int(narrow)) if *wide != i64::from(*narrow) => {
            Some("a number is too large for an `int`".into())
        }
        (Value::String(given) | Value::Enum(_, given), Value::Enum(_, symbol))
            if given != symbol =>
        {
            Some(format!("the schema has no symbol `{given}`"))
        }
        (Value::Array(values), Value::Array(all)) => values
            .iter()
            .zip(all)
            .find_map(|(value, resolved)| loss(value, resolved)),
        (Value::Record(fields), _) => fields
            .iter()
            .find_map(|(name, value)| field_loss(name, value, resolved)),
        (Value::Map(entries), _) => entries
            .iter()
            .find_map(|(name, value)| field_loss(name, value, resolved)),
        _ => None,
    }
}

/// The same for one field of a value, given all that the value has become.
fn field_loss(name: &str, value: &Value, resolved: &Value) -> Option<String> {
    let kept = match resolved {
        Value::Record(fields) => fields
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, kept)| kept),
        Value::Map(entries) => entries.get(name),
        _ => return None,
    };
    match kept {
        Some(kept) => loss(value, kept),
        None => Some(format!("the schema has no field `{name}`")),
    }
}

impl<T: Serialize> Encode<T> for Avro {
    fn encode(&self, topic: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.write(&format!("{topic}-value"), value, bytes)
    }

    fn encode_key(&self, topic: &str, key: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.write(&format!("{topic}-key"), key, bytes)
    }

    fn show(&self, value: &T) -> Option<String> {
        serde_json::to_string(value).ok()
    }
}

impl Avro {
    fn write(&self, subject: &str, value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<()> {
        let number = self.register(subject)?;
        let (schema, unfit) = (self.schema(number)?, |cause: &dyn Display| {
            bad_record(format_args!(
                "a record does not fit the Avro schema: {cause}"
            ))
            .help("give the record the schema's fields and symbols, and no others")
        });
        let value = apache_avro::to_value(value).map_err(|error| unfit(&error))?;
        let resolved = value
            .clone()
            .resolve(&schema)
            .map_err(|error| unfit(&error))?;
        if let Some(cause) = loss(&value, &resolved) {
            return Err(unfit(&cause));
        }
        let datum = apache_avro::to_avro_datum(&schema, resolved).map_err(|error| unfit(&error))?;
        bytes.extend([0].into_iter().chain(number.to_be_bytes()).chain(datum));
        Ok(())
    }
}
