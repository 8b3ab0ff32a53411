//! Values that a typed column or schema would store as something else.

use std::fs;

use panewise::io::codec::Avro;
use panewise::io::kafka::KafkaSink;
use panewise::io::postgres::PostgresSink;
use panewise::prelude::*;
use serde_json::json;

use crate::support::*;

fn upsert(table: &str, keys: &[&'static str], options: &RunOptions) -> panewise::Result<()> {
    let rows = keys.iter().map(|&key| Upsert {
        key,
        window: Interval::GLOBAL,
        value: 1,
        delete: false,
    });
    write(
        rows.collect(),
        PostgresSink::upserts(DATABASE, table).id(fresh("sink")),
        options,
    )
}

#[test]
fn two_keys_never_become_one_row() {
    let _servers = shared();
    let collation = fresh("collation");
    psql(&format!(
        "CREATE COLLATION {collation} (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    ));
    for (kind, one, other) in [
        ("int", "7", "007"),
        ("numeric(5, 1)", "1.2", "1.24"),
        ("numeric", "1.5", "1.50"),
        ("numeric", "7", "007"),
        ("bool", "true", "t"),
        (
            "timestamp",
            "2026-05-01T10:00:00Z",
            "2026-05-01T10:00:00+00:00",
        ),
        ("real", "16777216", "16777217"),
        ("varchar(2)", "ab", "ab "),
        (
            "timestamptz(0)",
            "2026-05-01T10:00:00Z",
            "2026-05-01T10:00:00.2Z",
        ),
        (
            "uuid",
            "0000000a-0000-0000-0000-000000000000",
            "0000000A-0000-0000-0000-000000000000",
        ),
        (&format!("text COLLATE {collation}"), "bob", "Bob"),
    ] {
        let name = table(&format!("k {kind} PRIMARY KEY, n int"));
        assert_fails("one row", || {
            upsert(&name, &[one, other], &RunOptions::default())
        });
        assert_eq!(psql(&format!("SELECT count(*) FROM {name}")), "0", "{kind}");

        // Under checkpoints the two may come in different transactions.
        upsert(&name, &[one], &durable(&TempDir::new().unwrap())).unwrap();
        assert_fails("one row", || {
            upsert(&name, &[other], &durable(&TempDir::new().unwrap()))
        });
    }
    let name = table("k int PRIMARY KEY, n int");
    upsert(&name, &["007", "008", "007"], &RunOptions::default()).unwrap();
    assert_eq!(psql(&format!("SELECT k FROM {name} ORDER BY k")), "7\n8");
}

#[test]
fn keys_are_compared_even_around_a_row_that_is_rejected() {
    let (_servers, name, pipeline) = (
        shared(),
        table("k int PRIMARY KEY CHECK (k > 0), n int"),
        Pipeline::new(),
    );
    let rows = ["7", "-1", "007"].map(|key| Upsert {
        key,
        window: Interval::GLOBAL,
        value: 1,
        delete: false,
    });
    pipeline
        .create(rows)
        .write(PostgresSink::upserts(DATABASE, &name))
        .rejects()
        .for_each(drop);
    assert_fails("one row", || {
        pipeline.run(&RunOptions::default().with_parallelism(1))
    });
}

#[test]
fn a_window_beyond_the_year_9999_has_its_time() {
    let (_servers, name) = (
        shared(),
        table("k int, window_end timestamptz, n int, PRIMARY KEY (k, window_end)"),
    );
    let start: Timestamp = "9999-12-31".parse().unwrap();
    let row = Upsert {
        key: 1,
        window: Interval::new(start, start + days(1)),
        value: 1,
        delete: false,
    };
    write(
        vec![row],
        PostgresSink::upserts(DATABASE, &name),
        &RunOptions::default(),
    )
    .unwrap();
    assert_eq!(
        psql(&format!("SELECT window_end AT TIME ZONE 'UTC' FROM {name}")),
        "10000-01-01 00:00:00"
    );
}

/// Runs a job file that reads one row of a German CSV file. Returns the job's folder.
fn load(steps: &[&str]) -> panewise::Result<TempDir> {
    let folder = TempDir::new().unwrap();
    fs::write(
        folder.path().join("in.csv"),
        "day;at;price\n03/04/2013;2013-04-03 10:00;1.234\n",
    )
    .unwrap();
    let read = "read: {type: csv, path: in.csv, dates: day_first, zone: Europe/Berlin, decimal_comma: true, event_time: at}";
    spawn_job_file(&folder, &[&[read], steps].concat())?
        .wait()
        .map(|_| folder)
}

fn to_table(name: &str, options: &str) -> String {
    format!(
        "write: {{type: postgres, url: '{DATABASE}', table: {name}, id: {}{options}}}",
        fresh("sink")
    )
}

/// Writes the field `x` of the German row to a Parquet column, and returns the column's text.
fn load_parquet(select: &str, column: &str) -> String {
    let write = format!(
        "write: {{type: parquet, path: out.parquet, schema: 'message row {{ required {column}; }}'}}"
    );
    let folder = load(&[select, &write]).unwrap();
    duckdb(&folder, "SELECT x::VARCHAR FROM 'out.parquet'")
}

#[test]
fn text_in_a_locale_reaches_a_typed_column_with_its_meaning() {
    let _servers = shared();
    for (field, sql_type, parquet_type, converted, stored) in [
        (
            "day",
            "date",
            "int32 x (DATE)",
            "formatTime(day, \"%Y-%m-%d\")",
            "2013-04-03",
        ),
        (
            "at",
            "timestamptz",
            "int64 x (TIMESTAMP(MICROS,true))",
            "timestamp(at)",
            "2013-04-03 08:00:00+00",
        ),
        (
            "price",
            "numeric",
            "int64 x (DECIMAL(12,0))",
            "decimal(price)",
            "1234",
        ),
    ] {
        let name = table(&format!("x {sql_type}"));
        let (as_read, as_converted) = (
            format!("select: {{x: {field}}}"),
            format!("select: {{x: '{converted}'}}"),
        );
        for select in [&as_read, &as_converted] {
            assert_eq!(load_parquet(select, parquet_type), stored);
        }
        load(&[&as_read, &to_table(&name, "")]).unwrap();
        load(&[&as_converted, &to_table(&name, "")]).unwrap();
        assert_eq!(
            psql(&format!("SET TimeZone = UTC; TABLE {name}")),
            format!("{stored}\n{stored}")
        );
    }
    let texts = table("day text, at timestamp, price text");
    load(&[&to_table(&texts, "")]).unwrap();
    assert_eq!(
        psql(&format!("TABLE {texts}")),
        "03/04/2013,2013-04-03 10:00:00,1.234"
    );

    let days = PostgresSink::new(DATABASE, table("x date"));
    assert_fails("the day or the month", || {
        write(vec!["03/04/2013"], days, &RunOptions::default())
    });
}

#[test]
fn a_local_day_is_not_stored_as_the_day_before() {
    let _servers = shared();
    let select = "select: {x: timestamp(day)}";
    assert_eq!(load_parquet(select, "int32 x (DATE)"), "2013-04-03");
    assert_fails("depends on a time zone", || {
        load(&[select, &to_table(&table("x date"), "")])
    });
    let hours = to_table(
        &table("day text, window_start date, n int, PRIMARY KEY (day, window_start)"),
        ", upserts: true",
    );
    assert_fails("the column holds dates", || {
        load(&[
            "window: {fixed: {size: 1h}}",
            "combine: {by: day, fields: {n: count}}",
            &hours,
        ])
    });
}

#[test]
fn an_empty_field_is_null_in_a_typed_column() {
    let (_servers, name) = (shared(), table("n int, day date, note text"));
    write(
        vec![("", "", "")],
        PostgresSink::new(DATABASE, &name),
        &RunOptions::default(),
    )
    .unwrap();
    assert_eq!(
        psql(&format!(
            "SELECT n IS NULL, day IS NULL, note = '' FROM {name}"
        )),
        "t,t,t"
    );
}

#[test]
fn a_list_is_not_spread_over_other_columns() {
    let (_servers, name) = (shared(), table("id int, note text, other text"));
    let rows = vec![json!({"id": 2, "note": ["a", "b"]})];
    assert_fails("its `note` is a list", || {
        write(
            rows,
            PostgresSink::new(DATABASE, &name),
            &RunOptions::default(),
        )
    });
}

/// Writes a value to a column of the given type, and returns what is stored, as JSON.
fn store(sql_type: &str, value: &serde_json::Value) -> panewise::Result<serde_json::Value> {
    let name = table(&format!("v {sql_type}"));
    let sink = PostgresSink::new(DATABASE, &name);
    write(vec![json!({"v": value})], sink, &RunOptions::default())?;
    Ok(serde_json::from_str(&psql(&format!("SELECT to_jsonb(v) FROM {name}"))).unwrap())
}

#[test]
fn a_value_is_checked_alike_in_a_column_and_in_an_array() {
    let _servers = shared();
    for (sql_type, text, cause) in [
        ("date", "03/04/2013", "the day or the month"),
        ("date", "2026-01-01T23:30:00-05:00", "holds dates"),
        ("date", "2026-01-01T00:00:00-05:00", "holds dates"),
        ("date", "2026-01-01 23:30", "holds dates"),
        ("timestamp", "2026-01-01T23:30:00-05:00", "would drop"),
        ("timestamp", "20260101T233000+1000", "would drop"),
        ("timestamp", "2026-01-01 11:30 PM EST", "would drop"),
        ("time", "23:30:00-05:00", "would drop"),
        (
            "timestamptz",
            "Sat Jan 02 2027 23:30:00 GMT+0100",
            "sure to read",
        ),
        ("timestamptz", "2027-01-02 23:30 UTC+02:00", "sure to read"),
        ("timetz", "23:30 UTC+2", "sure to read"),
        ("tsrange", "[2027-01-02T23:30:00-05:00,)", "would drop"),
        ("tstzrange", "(,\"2027-01-02 23:30 UTC+2\")", "sure to read"),
        (
            "daterange",
            "[03/04/2013,05/06/2013)",
            "the day or the month",
        ),
        ("datemultirange", "{[03/04/2013,)}", "the day or the month"),
    ] {
        let array = format!("{sql_type}[]");
        assert_fails(cause, || store(sql_type, &json!(text)));
        assert_fails(cause, || store(&array, &json!([[null, text]])));
    }
    for (sql_type, text, stored) in [
        ("date", "2026-01-01T00:00:00Z", "2026-01-01"),
        ("timestamp", "2026-01-01T23:30:00Z", "2026-01-01T23:30:00"),
        ("timestamp", "2026-01-01 23:30+00:00", "2026-01-01T23:30:00"),
        ("timestamp", "2026-01-01 11:30 PM", "2026-01-01T23:30:00"),
        ("timetz", "23:30:00-05", "23:30:00-05"),
        ("date", "January 2, 2027", "2027-01-02"),
        (
            "daterange",
            "[2027-01-02,2027-01-03]",
            "[2027-01-02,2027-01-04)",
        ),
        ("bytea", "A", "\\x41"),
        ("bytea", "\\x41", "\\x41"),
    ] {
        let array = format!("{sql_type}[]");
        assert_eq!(store(sql_type, &json!(text)).unwrap(), json!(stored));
        assert_eq!(store(&array, &json!([text])).unwrap(), json!([stored]));
    }
}

#[test]
fn each_item_of_a_list_is_one_json_value_or_one_string_of_bytes() {
    let _servers = shared();
    let values = json!(["1", "true", "null", "x\"\\", 1, [2, [3]], {"a": "b"}, null]);
    assert_eq!(store("jsonb[]", &values).unwrap(), values);
    let bytes = store("bytea[]", &json!([[1, 2], [255]]));
    assert_eq!(bytes.unwrap(), json!(["\\x0102", "\\xff"]));
}

#[test]
fn json_text_is_not_stored_as_a_json_string() {
    let _servers = shared();
    for text in [r#"{"k": 1}"#, " [1, 2]"] {
        assert_fails("as one JSON string", || store("jsonb", &json!(text)));
    }
    for text in ["[draft] report", "1"] {
        assert_eq!(store("jsonb", &json!(text)).unwrap(), json!(text));
    }
}

#[test]
fn a_domain_acts_as_its_base_type() {
    let _servers = shared();
    let domain_over = |base: &str| {
        let name = fresh("domain");
        psql(&format!("CREATE DOMAIN {name} AS {base}"));
        name
    };
    let document = domain_over(&domain_over("jsonb"));
    let object = json!({"a": 1});
    assert_eq!(store(&document, &object).unwrap(), object);
    let days = domain_over(&format!("{}[]", domain_over("date")));
    assert_fails("the day or the month", || {
        store(&days, &json!(["03/04/2013"]))
    });
}

#[test]
fn a_column_that_takes_no_nested_fields_is_named_with_its_type() {
    let _servers = shared();
    let pair = fresh("pair");
    psql(&format!("CREATE TYPE {pair} AS (a int, b text)"));
    assert_fails(&format!("`v` has the type {pair}"), || {
        store(&pair, &json!({"a": 1, "b": "x"}))
    });
}

#[test]
fn an_empty_object_is_not_stored_as_null() {
    let _servers = shared();
    assert_fails("an empty object", || store("text", &json!({})));
}

#[test]
fn avro_drops_no_field_and_replaces_no_symbol() {
    // The registry's database may lock up when two schemas come at once.
    let (_servers, topic, pipeline) = (alone(), topic(1), Pipeline::new());
    let schema = json!({"type": "record", "name": "Order", "fields": [
        {"name": "userId", "type": ["null", "long"], "default": null},
        {"name": "status", "type": {"type": "enum", "name": "Status", "symbols": ["NEW", "PAID"], "default": "NEW"}},
    ]});
    let avro = Avro::new("http://127.0.0.1:18081/apis/ccompat/v6").with_schema(schema.to_string());
    let orders = [
        json!({"user_id": 7, "status": "NEW"}),
        json!({"userId": 7, "status": "REFUNDED"}),
        json!({"status": "PAID"}),
    ];
    let sink = || KafkaSink::new(kafka(&topic), avro.clone());
    assert_fails("no field `user_id`", || {
        write(orders[..1].into(), sink(), &RunOptions::default())
    });
    assert_fails("no symbol `REFUNDED`", || {
        write(orders[1..].into(), sink(), &RunOptions::default())
    });

    let rejects = pipeline
        .create(orders.clone())
        .write(sink())
        .rejects()
        .map(|reject| reject.record)
        .collect();
    assert_eq!(
        pipeline
            .run(&RunOptions::default().with_parallelism(1))
            .unwrap()
            .written,
        1
    );
    assert_eq!(
        rejects.take(),
        [orders[0].to_string(), orders[1].to_string()]
    );
}
