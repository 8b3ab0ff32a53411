//! The formats between which values are sent. Each is filled and inspected without the conversions
//! that are under test.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use panewise::io::codec::Raw;
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::prelude::*;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::parquet::ParquetFile;
use super::values::{Case, Kind, Row};
use crate::avro::{avro_topic, encode, fastavro};
use crate::support::*;

pub struct Format {
    pub name: &'static str,
    /// Whether one column can hold values of a kind. Jobs select only such columns.
    pub has_kind: fn(Kind) -> bool,
    /// Whether the column can hold a value.
    pub holds: fn(&Case) -> bool,
    /// Creates an empty table, topic or file, given a folder for files.
    pub create: fn(&Path) -> Box<dyn Store>,
}

pub static FORMATS: [Format; 6] = [
    Format {
        name: "PostgreSQL",
        has_kind: |_| true,
        holds: |case| !case.text.contains('\0'),
        create: |_| Box::new(Table::new()),
    },
    Format {
        name: "Kafka with JSON",
        has_kind: |_| true,
        holds: is_finite,
        create: |_| Box::new(JsonTopic(topic(1))),
    },
    Format {
        name: "Kafka with Avro",
        has_kind: |_| true,
        holds: |case| case.kind != Kind::Decimal || case.digit_count() <= 50,
        create: |_| Box::new(AvroTopic(topic(1))),
    },
    Format {
        name: "CSV",
        // The fields of a map or a struct become columns of their own.
        has_kind: |kind| !matches!(kind, Kind::Map | Kind::Struct),
        holds: |_| true,
        create: |folder| Box::new(CsvFile(folder.join("rows.csv"))),
    },
    Format {
        name: "JSON Lines",
        has_kind: |_| true,
        holds: is_finite,
        create: |folder| Box::new(JsonFile(folder.join("rows.jsonl"))),
    },
    Format {
        name: "Parquet",
        has_kind: |_| true,
        holds: |case| case.kind != Kind::Decimal || case.digit_count() <= 38,
        create: |folder| Box::new(ParquetFile(folder.into())),
    },
];

/// A table, a topic or a file.
pub trait Store: Sync {
    /// Returns the options of a job file's `write` step.
    fn write_options(&self) -> String;

    /// Returns the options of a job file's `read` step.
    fn read_options(&self) -> String {
        self.write_options()
    }

    fn fill(&self, cases: &[&Case]);

    fn rows(&self) -> Vec<Row>;
}

fn is_finite(case: &Case) -> bool {
    case.kind != Kind::Float || case.text.parse().is_ok_and(f64::is_finite)
}

/// Formats a case as a JSON object. `is_bare` says which kinds are not put in quotes.
pub fn to_json(case: &Case, is_bare: fn(Kind) -> bool) -> String {
    let fields = Kind::ALL.map(|kind| match case.value(kind) {
        Some(text) if is_bare(kind) => format!(r#""{}":{text}"#, kind.column()),
        text => format!(r#""{}":{}"#, kind.column(), json!(text)),
    });
    format!(r#"{{"id":{},{}}}"#, case.id, fields.join(","))
}

fn to_typed_json(case: &Case) -> String {
    use Kind::{Boolean, Decimal, Float, Integer};
    to_json(case, |kind| {
        kind.is_nested() || matches!(kind, Boolean | Integer | Decimal | Float)
    })
}

/// Reads a JSON object, and keeps the text of its numbers.
pub fn from_json(json: &str) -> Row {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
    let text = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| Some(json.into()));
    let fields = fields.into_iter();
    fields
        .map(|(name, value)| (name, text(value.get())))
        .collect()
}

struct Table(String);

impl Table {
    fn new() -> Self {
        let columns = Kind::ALL.map(|kind| {
            let sql_type = match kind {
                Kind::Boolean => "bool",
                Kind::Integer => "int8",
                Kind::Decimal => "numeric",
                Kind::Float => "float8",
                Kind::Text => "text",
                Kind::Date => "date",
                Kind::TimeOfDay => "time",
                Kind::Instant => "timestamptz",
                Kind::LocalDateTime => "timestamp",
                Kind::Uuid => "uuid",
                Kind::Bytes => "bytea",
                Kind::List => "text[]",
                Kind::Map | Kind::Struct => "jsonb",
            };
            format!("{} {sql_type}", kind.column())
        });
        Self(table(&format!("id int, {}", columns.join(", "))))
    }
}

impl Store for Table {
    fn write_options(&self) -> String {
        format!("type: postgres, url: '{DATABASE}', table: {}", self.0)
    }

    fn read_options(&self) -> String {
        format!("type: postgres, url: '{DATABASE}', query: TABLE {}", self.0)
    }

    fn fill(&self, cases: &[&Case]) {
        let rows = cases.iter().map(|case| to_json(case, Kind::is_nested));
        let rows = rows.collect::<Vec<_>>().join(",").replace('\'', "''");
        let name = &self.0;
        psql(&format!(
            "INSERT INTO {name} SELECT * FROM json_populate_recordset(NULL::{name}, '[{rows}]')"
        ));
    }

    fn rows(&self) -> Vec<Row> {
        let sql = format!("SET TimeZone = UTC; SELECT to_json(t) FROM {} t", self.0);
        psql(&sql).lines().map(from_json).collect()
    }
}

fn messages(topic: &str) -> Vec<Vec<u8>> {
    read(KafkaSource::new(kafka(topic), Raw).until(Bound::Latest)).unwrap()
}

struct JsonTopic(String);

impl Store for JsonTopic {
    fn write_options(&self) -> String {
        format!("type: kafka, url: '{}'", kafka(&self.0))
    }

    fn read_options(&self) -> String {
        self.write_options() + ", until: latest"
    }

    fn fill(&self, cases: &[&Case]) {
        produce(&self.0, cases.iter().map(|case| (0, to_typed_json(case))));
    }

    fn rows(&self) -> Vec<Row> {
        let row = |message: Vec<u8>| from_json(str::from_utf8(&message).unwrap());
        messages(&self.0).into_iter().map(row).collect()
    }
}

struct AvroTopic(String);

fn avro_schema() -> Value {
    let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    let mut fields = vec![json!({"name": "id", "type": "long"})];
    for kind in Kind::ALL {
        let field_type = match kind {
            Kind::Boolean => json!("boolean"),
            Kind::Integer => json!("long"),
            Kind::Decimal => {
                json!({"type": "bytes", "logicalType": "decimal", "precision": 50, "scale": 12})
            }
            Kind::Float => json!("double"),
            Kind::Text => json!("string"),
            Kind::Date => logical("int", "date"),
            Kind::TimeOfDay => logical("long", "time-micros"),
            Kind::Instant => logical("long", "timestamp-micros"),
            Kind::LocalDateTime => logical("long", "local-timestamp-micros"),
            Kind::Uuid => logical("string", "uuid"),
            Kind::Bytes => json!("bytes"),
            Kind::List => json!({"type": "array", "items": ["null", "string"]}),
            Kind::Map => json!({"type": "map", "values": "long"}),
            Kind::Struct => json!({"type": "record", "name": "Pair", "fields": [
                {"name": "a", "type": ["null", "long"]},
                {"name": "b", "type": ["null", "string"]},
            ]}),
        };
        fields.push(json!({"name": kind.column(), "type": ["null", field_type]}));
    }
    json!({"type": "record", "name": "Row", "fields": fields})
}

impl Store for AvroTopic {
    fn write_options(&self) -> String {
        avro_topic(&self.0, &avro_schema())
    }

    fn read_options(&self) -> String {
        self.write_options() + ", until: latest"
    }

    fn fill(&self, cases: &[&Case]) {
        // Any message starts with the id under which the schema is registered.
        let header = &encode(&avro_schema(), &json!({"id": 0})).unwrap()[..5];
        let records = cases.iter().map(|case| to_json(case, Kind::is_nested));
        let messages = fastavro("encode", &avro_schema(), records)
            .into_iter()
            .map(|digits| [header, &hex::decode(digits).unwrap()].concat());
        let sink = KafkaSink::new(kafka(&self.0), Raw);
        write(messages.collect(), sink, &RunOptions::default()).unwrap();
    }

    fn rows(&self) -> Vec<Row> {
        let messages = messages(&self.0);
        let encoded = messages.iter().map(|message| hex::encode(&message[5..]));
        let records = fastavro("decode", &avro_schema(), encoded);
        records.iter().map(|json| from_json(json)).collect()
    }
}

struct CsvFile(PathBuf);

impl Store for CsvFile {
    fn write_options(&self) -> String {
        format!("type: csv, path: {:?}", self.0)
    }

    fn fill(&self, cases: &[&Case]) {
        let mut file = csv::Writer::from_path(&self.0).unwrap();
        file.write_field("id").unwrap();
        file.write_record(Kind::ALL.map(Kind::column)).unwrap();
        for case in cases {
            file.write_field(case.id.to_string()).unwrap();
            let fields = Kind::ALL.map(|kind| case.value(kind).unwrap_or(""));
            file.write_record(fields).unwrap();
        }
    }

    fn rows(&self) -> Vec<Row> {
        let mut file = csv::Reader::from_path(&self.0).unwrap();
        file.deserialize().map(Result::unwrap).collect()
    }
}

struct JsonFile(PathBuf);

impl Store for JsonFile {
    fn write_options(&self) -> String {
        format!("type: jsonl, path: {:?}", self.0)
    }

    fn fill(&self, cases: &[&Case]) {
        let lines = cases.iter().map(|case| to_typed_json(case) + "\n");
        fs::write(&self.0, lines.collect::<String>()).unwrap();
    }

    fn rows(&self) -> Vec<Row> {
        let lines = fs::read_to_string(&self.0).unwrap();
        lines.lines().map(from_json).collect()
    }
}
