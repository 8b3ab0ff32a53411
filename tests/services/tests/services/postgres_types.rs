//! The mapping of PostgreSQL's types, in job files.

use std::fs;

use panewise::io::TextType;
use panewise::io::postgres::{PostgresChanges, PostgresQuery};
use panewise::transforms::Change;
use panewise_jobs::{Record, Value};

use crate::support::*;

const GERMAN: &str = ", dates: day_first, zone: Europe/Berlin, decimal_comma: true";

/// Runs a job file that reads an input, and writes its field `v` to a column. Returns the column's
/// text.
fn load(folder: &TempDir, read_options: &str, sql_type: &str) -> panewise::Result<String> {
    let name = table(&format!("v {sql_type}"));
    let read = format!("read: {{{read_options}}}");
    let write = format!("write: {{type: postgres, url: '{DATABASE}', table: {name}}}");
    spawn_job_file(folder, &[&read, "select: [v]", &write])?.wait()?;
    let sql = format!("SET TimeZone = UTC; SELECT coalesce(v::text, 'NULL') FROM {name}");
    Ok(psql(&sql))
}

fn load_text(text: &str, options: &str, sql_type: &str) -> panewise::Result<String> {
    let folder = TempDir::new().unwrap();
    let csv = format!("id,v\n1,\"{}\"\n", text.replace('"', "\"\""));
    fs::write(folder.path().join("in.csv"), csv).unwrap();
    load(
        &folder,
        &format!("type: csv, path: in.csv{options}"),
        sql_type,
    )
}

fn copy(expression: &str, sql_type: &str) -> panewise::Result<String> {
    let query = serde_json::json!(format!("SELECT {expression} AS v"));
    let options = format!("type: postgres, url: '{DATABASE}', query: {query}");
    load(&TempDir::new().unwrap(), &options, sql_type)
}

#[test]
fn text_is_converted_by_its_column_under_the_settings_of_its_input() {
    let _servers = shared();
    for (text, sql_type, stored) in [
        ("03/04/2013", "date", "2013-04-03"),
        ("03/04/2013", "text", "03/04/2013"),
        ("3.4.2013 10:00", "timestamp", "2013-04-03 10:00:00"),
        ("03/04/2013 10:00", "timestamptz", "2013-04-03 08:00:00+00"),
        (
            "03/04/2013 10:00 EST",
            "timestamptz",
            "2013-04-03 15:00:00+00",
        ),
        ("2013-04-03", "timestamptz", "2013-04-02 22:00:00+00"),
        ("1.234", "numeric", "1234"),
        ("1.234,0", "int", "1234"),
        ("-1,5", "float8", "-1.5"),
        ("1,50", "money", "$1.50"),
        ("{03/04/2013, NULL}", "date[]", "{2013-04-03,NULL}"),
        (r#"{{"1,5"},{1.234}}"#, "numeric[]", "{{1.5},{1234}}"),
        ("[03/04/2013,)", "daterange", "[2013-04-03,)"),
        (r#"["1,5",1.234]"#, "numrange", "[1.5,1234]"),
        (
            "[03/04/2013 10:00,)",
            "tstzrange",
            r#"["2013-04-03 08:00:00+00",)"#,
        ),
        (
            r#"{"[1.000,2.000)",empty}"#,
            "int4range[]",
            r#"{"[1000,2000)",empty}"#,
        ),
    ] {
        assert_eq!(load_text(text, GERMAN, sql_type).unwrap(), stored, "{text}");
    }
    for (text, sql_type, cause) in [
        ("12/25/2013", "date", "in the order"),
        ("27/10/2013 02:30", "timestamptz", "show it twice"),
        ("10:00", "timetz", "depends on the date"),
        ("1.5", "numeric", "under `decimal_comma`"),
    ] {
        assert_fails(cause, || load_text(text, GERMAN, sql_type));
    }
}

#[test]
fn the_items_of_a_list_are_converted_too() {
    let _servers = shared();
    for (text, sql_type, stored) in [
        ("03/04/2013", "date[]", "{NULL,2013-04-03}"),
        (
            "2027-01-02 10:00",
            "timestamptz[]",
            r#"{NULL,"2027-01-02 09:00:00+00"}"#,
        ),
        ("1.234", "numeric[]", "{NULL,1234}"),
        ("1.234", "jsonb", r#"[null, "1.234"]"#),
    ] {
        let folder = TempDir::new().unwrap();
        let line = format!("{{\"v\":[null,\"{text}\"]}}\n");
        fs::write(folder.path().join("in.jsonl"), line).unwrap();
        let options = format!("type: jsonl, path: in.jsonl{GERMAN}");
        assert_eq!(load(&folder, &options, sql_type).unwrap(), stored);
    }
}

#[test]
fn text_without_settings_fits_its_column_or_is_refused() {
    let _servers = shared();
    for (text, sql_type, stored) in [
        ("1.0", "int", "1"),
        ("1e3", "int", "1000"),
        ("{a,b}", "text[]", "{a,b}"),
        ("[0:1]={1.0,2}", "int[]", "[0:1]={1,2}"),
        ("\\x41", "bytea", "\\x41"),
        ("", "text", ""),
    ] {
        assert_eq!(load_text(text, "", sql_type).unwrap(), stored, "{text}");
    }
    let mood = fresh("mood");
    psql(&format!("CREATE TYPE {mood} AS ENUM ('sad')"));
    for sql_type in [
        &mood,
        "interval",
        "inet",
        "jsonb",
        "bytea",
        "text[]",
        "daterange",
    ] {
        assert_eq!(load_text("", "", sql_type).unwrap(), "NULL", "{sql_type}");
    }
    for (text, sql_type, cause) in [
        ("1.5", "int", "not a whole number"),
        ("1,5", "numeric", "state `decimal_comma`"),
        ("1,5", "money", "state `decimal_comma`"),
        ("1,500", "money", "state `decimal_comma`"),
        ("\\x4", "bytea", "not bytes"),
        (r#"{"a": 1}"#, "jsonb", "`parseJson(FIELD)`"),
        (r#"["a"]"#, "text[]", "`parseJson(FIELD)`"),
    ] {
        assert_fails(cause, || load_text(text, "", sql_type));
    }
}

#[test]
fn a_value_is_copied_between_tables_unchanged() {
    let _servers = shared();
    for (text, sql_type) in [
        ("\\x5c783431", "bytea"),
        ("\\x", "bytea"),
        (r#"{"\\x00ff",NULL}"#, "bytea[]"),
        ("$1,234.50", "money"),
        ("NaN", "numeric"),
        ("{NaN,-Infinity,0.1}", "float8[]"),
        ("infinity", "date"),
        ("0044-03-15 BC", "date"),
        ("0044-03-15 12:00:00+00 BC", "timestamptz"),
        ("24:00:00", "time"),
        ("{[1,2),[5,6)}", "int4multirange"),
        (
            "[0.1, 0.12345678901234567890, 123456789012345678901234567890123]",
            "jsonb",
        ),
        (r#"{"a":1e-400,"b":[1e400]}"#, "json"),
    ] {
        let copied = copy(&format!("'{text}'::{sql_type}"), sql_type);
        assert_eq!(copied.unwrap(), text);
    }
    let long = "1234567890123456789012345678901234567890.10";
    assert_eq!(copy(long, "jsonb").unwrap(), long);
    assert_fails("not finite", || copy("'NaN'::float8", "jsonb"));
}

#[test]
fn a_query_the_snapshot_and_the_log_give_the_same_row() {
    let _servers = shared();
    let mood = fresh("mood");
    psql(&format!("CREATE TYPE {mood} AS ENUM ('sad', 'so so')"));
    let name = table(&format!(
        "price numeric, day date, clock time, local timestamp, at timestamptz, id uuid, \
         bytes bytea, moods {mood}[], numbers jsonb"
    ));
    let uuid = "00112233-4455-6677-8899-aabbccddeeff";
    psql(&format!(
        "INSERT INTO {name} VALUES (1.50, '2026-05-01', '12:00:00.5', '2026-05-01 12:00', \
         '2026-05-01 14:00+02', '{uuid}', 'A', '{{sad,\"so so\"}}', \
         '[1, 1.50, 0.12345678901234567890, 0.1234567890123456789012345678901]')"
    ));
    let typed = |text: &str, text_type| Value::Text(text.into(), <_>::default(), text_type);
    let numbers = [
        1_i64.into(),
        1.5.into(),
        Value::Number("0.12345678901234567890".parse().unwrap()),
        typed("0.1234567890123456789012345678901", TextType::Number),
    ];
    let expected = [
        ("price", typed("1.50", TextType::Number)),
        ("day", typed("2026-05-01", TextType::Date)),
        ("clock", typed("12:00:00.5", TextType::TimeOfDay)),
        (
            "local",
            typed("2026-05-01T12:00:00", TextType::LocalDateTime),
        ),
        ("at", typed("2026-05-01T12:00:00Z", TextType::Instant)),
        ("id", typed(uuid, TextType::Uuid)),
        ("bytes", typed("\\x41", TextType::Bytes)),
        ("moods", Value::List(["sad".into(), "so so".into()].into())),
        ("numbers", Value::List(numbers.into())),
    ];

    let mut records = read(PostgresQuery::<Record>::new(
        DATABASE,
        format!("TABLE {name}"),
    ))
    .unwrap();
    let folder = TempDir::new().unwrap();
    let changes = Watched::new(&durable(&folder), |pipeline| {
        pipeline.read(PostgresChanges::<Record>::new(DATABASE, &name))
    });
    changes.at_least(1);
    psql(&format!("DELETE FROM {name}"));
    changes.at_least(2);
    let Ok([Change::Insert(inserted), Change::Retract(retracted)]) =
        <[_; 2]>::try_from(changes.stop())
    else {
        panic!("expected an insertion and its retraction");
    };
    drop_slot(&name);
    records.extend([inserted, retracted]);
    for record in records {
        for (column, value) in &expected {
            assert_eq!(record.row.get(column), Some(value), "{column}");
        }
    }
}
