//! Avro's types, against fastavro, whose Python package must be installed.

use std::collections::BTreeMap;
use std::process::Command;

use panewise::ErrorKind;
use panewise::io::codec::{Avro, Decode, Encode, Raw};
use panewise::io::kafka::{Bound, KafkaSource};
use panewise::prelude::*;
use panewise_jobs::{Decimals, Record};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

pub const REGISTRY: &str = "http://127.0.0.1:18081/apis/ccompat/v6";

/// Runs `fixtures/avro.py`, and returns a line for each item.
pub fn fastavro(
    command: &str,
    schema: &Value,
    items: impl IntoIterator<Item = String>,
) -> Vec<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/avro.py");
    let mut python = Command::new("python3");
    python.args([script, command, &schema.to_string()]);
    let lines = output(python.args(items));
    lines.lines().map(String::from).collect()
}

/// Returns the options of a job file for a topic with this schema.
pub fn avro_topic(topic: &str, schema: &Value) -> String {
    let format = format!("{{avro: {{registry: '{REGISTRY}', schema: '{schema}'}}}}");
    format!("type: kafka, url: '{}', format: {format}", kafka(topic))
}

pub fn encode(schema: &Value, value: &impl Serialize) -> panewise::Result<Vec<u8>> {
    let avro = Avro::new(REGISTRY).with_schema(schema.to_string());
    let mut message = Vec::new();
    avro.encode(&fresh("topic"), value, &mut message)?;
    Ok(message)
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> panewise::Result<T> {
    Avro::new(REGISTRY).decode("", message)
}

/// Returns what a job file reads from a message, as JSON text.
fn decode_row(message: &[u8]) -> String {
    let Record { row, .. } = decode(message).unwrap();
    let decimals = Decimals::Json;
    serde_json::to_string(&Record { row, decimals }).unwrap()
}

fn record_of(field_type: &Value) -> Value {
    json!({"type": "record", "name": "Row", "fields": [{"name": "v", "type": field_type}]})
}

fn logical(base: &str, name: &str) -> Value {
    json!({"type": base, "logicalType": name})
}

fn decimal() -> Value {
    json!({"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2})
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Row<T> {
    v: T,
}

#[test]
fn each_logical_type_has_the_bytes_that_fastavro_gives_it() {
    // The registry's database may lock up when two schemas come at once.
    let _servers = alone();
    let fixed = |logical_type: &str, size: u8| {
        json!({"type": "fixed", "name": "F", "size": size, "logicalType": logical_type,
            "precision": 9, "scale": 3})
    };
    let long = |name| logical("long", name);
    let uuid = "00112233-4455-6677-8899-aabbccddeeff";
    // The last value is what fastavro takes, for a logical type that it does not know.
    for (field_type, text, stored) in [
        (decimal(), "12.34", None),
        (decimal(), "-0.05", None),
        (fixed("decimal", 8), "-1.500", None),
        (logical("int", "date"), "1969-12-31", None),
        (logical("int", "time-millis"), "23:59:59.999", None),
        (long("time-micros"), "00:00:00.000001", None),
        (long("timestamp-millis"), "2026-05-01T12:00:00.123Z", None),
        (long("timestamp-micros"), "0001-01-01T00:00:00Z", None),
        (long("local-timestamp-millis"), "2026-05-01T12:00:00", None),
        (
            long("local-timestamp-micros"),
            "1969-12-31T23:59:59.999999",
            None,
        ),
        (
            long("timestamp-nanos"),
            "1969-12-31T23:59:59.999999999Z",
            Some(json!(-1)),
        ),
        (
            long("local-timestamp-nanos"),
            "1970-01-01T00:00:01.000000001",
            Some(json!(1_000_000_001)),
        ),
        (logical("string", "uuid"), uuid, None),
    ] {
        let schema = record_of(&field_type);
        let message = encode(&schema, &Row { v: text }).unwrap();
        let given = json!({"v": stored.unwrap_or(json!(text))}).to_string();
        assert_eq!(
            [hex::encode(&message[5..])],
            *fastavro("encode", &schema, [given]),
            "{text}"
        );
        assert_eq!(decode::<Row<String>>(&message).unwrap().v, text);
        let is_number = field_type["logicalType"] == "decimal";
        let json = if is_number {
            text.into()
        } else {
            json!(text).to_string()
        };
        assert_eq!(decode_row(&message), format!(r#"{{"v":{json}}}"#));
    }
    let message = encode(&record_of(&fixed("uuid", 16)), &Row { v: uuid }).unwrap();
    assert_eq!(hex::encode(&message[5..]), uuid.replace('-', ""));
    assert_eq!(decode::<Row<String>>(&message).unwrap().v, uuid);

    for field_type in [
        json!("bytes"),
        json!({"type": "fixed", "name": "F", "size": 2}),
    ] {
        let message = encode(&record_of(&field_type), &Row { v: [0_u8, 255] }).unwrap();
        assert!(message.ends_with(&[0, 255]));
        assert_eq!(decode::<Row<Vec<u8>>>(&message).unwrap().v, [0, 255]);
        assert_eq!(decode_row(&message), r#"{"v":"\\x00ff"}"#);
    }
}

#[test]
fn a_rust_type_chooses_the_form_of_a_time_or_a_decimal() {
    let _servers = alone();
    let schema = record_of(&logical("long", "timestamp-millis"));
    let time = Timestamp::from_millis(1_500);
    let message = encode(&schema, &Row { v: time }).unwrap();
    assert_eq!(
        encode(&schema, &Row { v: 1_500 }).unwrap()[5..],
        message[5..]
    );
    assert_eq!(decode::<Row<Timestamp>>(&message).unwrap().v, time);
    assert_eq!(decode::<Row<i64>>(&message).unwrap().v, 1_500);

    let message = encode(&record_of(&decimal()), &Row { v: 12.0 }).unwrap();
    assert_eq!(decode::<Row<f64>>(&message).unwrap().v, 12.0);
    assert_eq!(decode::<Row<u8>>(&message).unwrap().v, 12);
}

#[test]
fn a_value_that_its_type_cannot_hold_is_a_bad_record() {
    let _servers = alone();
    let long = |name| logical("long", name);
    for (field_type, value, cause) in [
        (decimal(), json!("1.234"), "more decimals"),
        (decimal(), json!(10_000), "too large for decimal(6, 2)"),
        (decimal(), json!("1,5"), "`decimal_comma`"),
        (json!(["null", "int"]), json!(1.5), "not a whole number"),
        (json!(["int", "string"]), json!(1_i64 << 40), "too large"),
        (json!("double"), json!(i64::MAX), "more digits"),
        (json!("float"), json!(1e300), "out of range"),
        (
            long("timestamp-millis"),
            json!("2026-05-01T12:00:00.0001Z"),
            "dropped",
        ),
        (
            long("local-timestamp-micros"),
            json!("2026-05-01T12:00:00+02:00"),
            "offset",
        ),
        (
            logical("int", "date"),
            json!("2026-05-01T12:00:00Z"),
            "dropped",
        ),
        (logical("int", "date"), json!("03/04/2013"), "ambiguous"),
        (long("time-micros"), json!("24:00:00"), "time of day"),
        (
            json!({"type": "fixed", "name": "F", "size": 2}),
            json!([1]),
            "2 bytes",
        ),
        (
            json!({"type": "array", "items": "int"}),
            json!("[1]"),
            "parseJson(FIELD)",
        ),
    ] {
        let error = encode(&record_of(&field_type), &Row { v: value }).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("in `v`") && text.contains(cause), "{text}");
        assert_eq!(error.kind(), ErrorKind::BadRecord);
    }
}

#[test]
fn a_decimal_may_have_a_default_and_a_faulty_schema_stops_the_job() {
    let _servers = alone();
    let mut schema = record_of(&decimal());
    schema["fields"][0]["default"] = json!("\u{4}\u{d2}");
    let message = encode(&schema, &json!({})).unwrap();
    assert_eq!(decode_row(&message), r#"{"v":12.34}"#);

    schema["fields"][0]["default"] = json!(true);
    let unknown_type = record_of(&json!("Missing"));
    for faulty in [
        &schema,
        &unknown_type,
        &record_of(&logical("bytes", "decimal")),
    ] {
        let error = encode(faulty, &json!({"v": 1})).unwrap_err();
        assert!(error.to_string().contains("schema is not valid"), "{error}");
        assert_ne!(error.kind(), ErrorKind::BadRecord);
    }

    // The registry accepts this name, which Avro's specification does not.
    let unreadable = json!({"type": "record", "name": "Café", "fields": []});
    let response = output(Command::new("curl").args([
        "--silent",
        "--noproxy",
        "*",
        "--json",
        &json!({"schema": unreadable.to_string()}).to_string(),
        &format!("{REGISTRY}/subjects/{}/versions", fresh("subject")),
    ]));
    let registered: BTreeMap<String, u32> = serde_json::from_str(&response).expect(&response);
    let message = [&[0], &registered["id"].to_be_bytes()[..]].concat();
    let error = decode::<Value>(&message).unwrap_err();
    assert!(
        error.to_string().contains("cannot be read as Avro"),
        "{error}"
    );
    assert_ne!(error.kind(), ErrorKind::BadRecord);
}

#[test]
fn one_type_reads_a_field_before_and_after_it_became_nullable() {
    let _servers = alone();
    let before = encode(&record_of(&json!("int")), &Row { v: 7 }).unwrap();
    let nullable = record_of(&json!(["null", "long"]));
    let after = encode(&nullable, &Row { v: 7 }).unwrap();
    for message in [before, after] {
        assert_eq!(decode::<Row<Option<i64>>>(&message).unwrap().v, Some(7));
        assert_eq!(decode::<Row<i64>>(&message).unwrap().v, 7);
    }
    let null = encode(&nullable, &Row { v: () }).unwrap();
    assert_eq!(decode::<Row<Option<i64>>>(&null).unwrap().v, None);
    let error = decode::<Row<i64>>(&null).unwrap_err();
    assert!(error.to_string().contains("in `v`"), "{error}");
}

#[test]
fn the_branch_of_a_union_is_chosen_by_its_name() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Event {
        Sale { cents: i64 },
        Refund { cents: i64 },
        Long(i64),
        Null,
    }

    let _servers = alone();
    let record = |name| json!({"type": "record", "name": name, "fields": [{"name": "cents", "type": "long"}]});
    let mut schema = record_of(&json!([
        "null",
        "long",
        record("Refund"),
        record("Sale"),
        "double"
    ]));
    schema["namespace"] = json!("shop");
    for (event, bytes) in [
        (Event::Sale { cents: 1 }, &[6, 2][..]),
        (Event::Refund { cents: 1 }, &[4, 2]),
        (Event::Long(1), &[2, 2]),
        (Event::Null, &[0]),
    ] {
        let message = encode(&schema, &Row { v: &event }).unwrap();
        assert_eq!(&message[5..], bytes);
        assert_eq!(decode::<Row<Event>>(&message).unwrap().v, event);
    }
    let message = encode(&schema, &Row { v: 0.5 }).unwrap();
    let error = decode::<Row<Event>>(&message).unwrap_err();
    assert!(
        error.to_string().contains("unknown variant `double`"),
        "{error}"
    );
}

#[test]
fn a_named_decimal_may_be_used_twice() {
    let _servers = alone();
    let money = json!({"type": "fixed", "name": "Money", "size": 4, "logicalType": "decimal", "precision": 9, "scale": 2});
    let schema = json!({"type": "record", "name": "Sale", "namespace": "shop", "fields": [
        {"name": "net", "type": money},
        {"name": "tax", "type": ["null", "Money"]},
    ]});
    let message = encode(&schema, &json!({"net": 1, "tax": 0.19})).unwrap();
    assert_eq!(decode_row(&message), r#"{"net":1.00,"tax":0.19}"#);
}

#[test]
fn text_is_converted_under_the_settings_of_its_input() {
    let (_servers, topic, folder) = (alone(), topic(1), TempDir::new().unwrap());
    let csv =
        "day;at;local;price;n;note\n03/04/2013;03/04/2013 10:00;03/04/2013 10:00;1.234,5;;1,5\n";
    std::fs::write(folder.path().join("in.csv"), csv).unwrap();
    let schema = json!({"type": "record", "name": "Sale", "fields": [
        {"name": "day", "type": logical("int", "date")},
        {"name": "at", "type": logical("long", "timestamp-millis")},
        {"name": "local", "type": logical("long", "local-timestamp-micros")},
        {"name": "price", "type": decimal()},
        {"name": "n", "type": ["null", "int"]},
        {"name": "note", "type": "string"},
    ]});
    let steps = [
        "read: {type: csv, path: in.csv, dates: day_first, zone: Europe/Berlin, decimal_comma: true}",
        &format!("write: {{{}}}", avro_topic(&topic, &schema)),
    ];
    spawn_job_file(&folder, &steps).unwrap().wait().unwrap();
    let messages = read(KafkaSource::new(kafka(&topic), Raw).until(Bound::Latest)).unwrap();
    let records = fastavro("decode", &schema, [hex::encode(&messages[0][5..])]);
    assert_eq!(
        serde_json::from_str::<Value>(&records[0]).unwrap(),
        json!({"day": "2013-04-03", "at": "2013-04-03T08:00:00+00:00", "local": "2013-04-03T10:00:00",
            "price": "1234.50", "n": null, "note": "1,5"})
    );
}
