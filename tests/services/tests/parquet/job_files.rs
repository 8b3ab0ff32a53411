//! Job files that read and write Parquet, on each local runner.

use std::fs;

use panewise::prelude::*;
use panewise_jobs::JobFile;
use tempfile::TempDir;

use crate::{assert_contains, duckdb};

const WRITE: &str = "write: {type: parquet, path: out.parquet}";
pub(crate) const READ: &str = "read: {type: parquet, path: in.parquet}";

pub(crate) fn folder_with(name: &str, content: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    folder
}

pub(crate) fn parquet_of(query: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    duckdb(&folder, &format!("COPY ({query}) TO 'in.parquet'"));
    folder
}

/// Runs the steps, and writes Parquet without a schema.
pub(crate) fn run(folder: &TempDir, steps: &[&str], query: &str) -> Result<String, String> {
    let job = format!("steps:\n- {}\n- {WRITE}", steps.join("\n- "));
    run_job(folder, &job, query)
}

/// Returns the result of `query`, in which `t` is the job's output, or else the job's error. All
/// runners must agree.
fn run_job(folder: &TempDir, job: &str, query: &str) -> Result<String, String> {
    let path = folder.path().join("job.yaml");
    fs::write(&path, job).unwrap();
    let runners = ["direct", "microbatch", "streaming"];
    let [first, others @ ..] = runners.map(|runner| {
        _ = fs::remove_file(folder.path().join("out.parquet"));
        JobFile::read(&path, &[])
            .and_then(|job| job.pipeline())
            .and_then(|pipeline| pipeline.run(&RunOptions::default().with_runner(runner)))
            .map_err(|error| error.to_string())?;
        let view = "CREATE VIEW t AS FROM 'out.parquet'";
        Ok(duckdb(folder, &format!("{view}; {query}")))
    });
    assert_eq!(others, [first.clone(), first.clone()]);
    first
}

/// Returns the output's column types on one line, and then its sorted rows.
#[track_caller]
pub(crate) fn types_and_rows(folder: &TempDir, steps: &[&str]) -> Vec<String> {
    let query = "(SELECT DISTINCT typeof(COLUMNS(*)) FROM t) \
                 UNION ALL (SELECT COLUMNS(*)::VARCHAR FROM t ORDER BY ALL)";
    let printed = run(folder, steps, query).unwrap();
    printed.lines().map(String::from).collect()
}

#[test]
fn text_from_csv_stays_text_unless_it_is_converted() {
    let content = "zip,price,at\n007,1.50,2026-05-01 12:00\n120,,\n";
    let steps = [
        "read: {type: csv, path: in.csv, zone: Europe/Berlin}",
        "select: {zip, n: int(zip), price: decimal(price), at: timestamp(at), low: int(zip) < 9}",
    ];
    assert_eq!(
        types_and_rows(&folder_with("in.csv", content), &steps),
        [
            "VARCHAR | BIGINT | DECIMAL(38,2) | TIMESTAMP WITH TIME ZONE | BOOLEAN",
            "007 | 7 | 1.50 | 2026-05-01 10:00:00+00 | true",
            "120 | 120 | None | None | false",
        ]
    );
}

#[test]
fn json_gives_its_types_and_all_of_its_fields() {
    let content = r#"{"id":1,"x":2,"tags":["a","b"],"size":{"w":3}}
{"id":2,"x":0.5,"tags":[],"ok":true}"#;
    let read = "read: {type: jsonl, path: in.jsonl}";
    assert_eq!(
        types_and_rows(&folder_with("in.jsonl", content), &[read]),
        [
            "BIGINT | DOUBLE | VARCHAR[] | STRUCT(w BIGINT) | BOOLEAN",
            "1 | 2.0 | [a, b] | {'w': 3} | None",
            "2 | 0.5 | [] | None | true",
        ]
    );
}

#[test]
fn a_late_row_of_json_widens_its_column() {
    let content = "{\"x\":1,\"note\":null}\n".repeat(30_000) + "{\"x\":0.5,\"note\":\"a\"}\n";
    let folder = folder_with("in.jsonl", &content);
    let read = "read: {type: jsonl, path: in.jsonl}";
    let totals = run(&folder, &[read], "SELECT sum(x)::DOUBLE, max(note) FROM t");
    assert_eq!(totals.unwrap(), "30000.5 | a");
}

#[test]
fn columns_from_parquet_keep_their_types_and_values() {
    let folder = parquet_of(
        "SELECT i::INT AS id, i::UTINYINT AS small, (i / 4)::FLOAT AS part, \
         (i / 4)::DECIMAL(9, 2) AS price, DATE '2026-05-01' + i::INT AS day, \
         TIME '10:00:00.5' AS clock, TIMESTAMP '2026-05-01 10:00' AS wall, \
         TIMESTAMPTZ '2026-05-01 10:00Z' AS instant, uuid() AS code, '\\xFF'::BLOB AS bytes, \
         [i, NULL] AS list, {a: i, b: 'x'} AS pair, MAP {'k': i} AS lookup FROM range(5) r(i)",
    );
    let copied = types_and_rows(&folder, &[READ, "filter: id != 2"]);
    let expected = duckdb(
        &folder,
        "CREATE VIEW t AS FROM 'in.parquet' WHERE id != 2; \
         (SELECT DISTINCT typeof(COLUMNS(*)) FROM t) \
         UNION ALL (SELECT COLUMNS(*)::VARCHAR FROM t ORDER BY ALL)",
    );
    assert_eq!(copied.join("\n"), expected);
}

#[test]
fn the_results_of_a_combine_have_types() {
    let folder = parquet_of(
        "SELECT DATE '2026-05-01' + (i // 2)::INT AS day, (i + 0.25)::DECIMAL(9, 2) AS price, \
         TIMESTAMPTZ '2026-05-01 10:00Z' + to_hours(i) AS sold FROM range(3) r(i)",
    );
    let combine = "combine: {by: day, fields: {count, total: {sum: price}, first: {min: sold}}}";
    assert_eq!(
        types_and_rows(&folder, &[READ, combine]),
        [
            "DATE | BIGINT | DECIMAL(38,2) | TIMESTAMP WITH TIME ZONE",
            "2026-05-01 | 2 | 1.50 | 2026-05-01 10:00:00+00",
            "2026-05-02 | 1 | 2.25 | 2026-05-01 12:00:00+00",
        ]
    );
}

#[test]
fn missing_applies_to_text_and_numbers() {
    let folder = parquet_of("FROM (VALUES ('4', 1), ('NA', -999), ('8', 2)) v(text, number)");
    let read = "read: {type: parquet, path: in.parquet, missing: [NA, -999]}";
    let sums = "combine: {fields: {text: {sum: text}, number: {sum: number}}}";
    assert_eq!(run(&folder, &[read, sums], "FROM t").unwrap(), "12 | 3");
    let error = run(&folder, &[READ, sums], "FROM t").unwrap_err();
    assert_contains(&error, "in.parquet, row 2");
    assert_contains(&error, "`missing");
}

#[test]
fn a_folder_gives_a_column_and_is_not_opened_if_a_filter_excludes_it() {
    let folder = TempDir::new().unwrap();
    duckdb(
        &folder,
        "COPY (FROM (VALUES (1, 2025, 'north'), (2, 2026, 'a/b'), (4, 2026, NULL)) v(n, year, shop)) \
         TO 'in' (FORMAT parquet, PARTITION_BY (year, shop))",
    );
    let damaged = folder.path().join("in/year=2019/shop=north");
    fs::create_dir_all(&damaged).unwrap();
    fs::write(damaged.join("data_0.parquet"), "damaged").unwrap();
    let read = "read: {type: parquet, path: 'in/*/*/*.parquet'}";
    let rows = run(&folder, &[read, "filter: year > 2025"], "FROM t ORDER BY n");
    assert_eq!(rows.unwrap(), "2 | 2026 | a/b\n4 | 2026 | None");
    assert_contains(run(&folder, &[read], "FROM t").unwrap_err(), "year=2019");
}

#[test]
fn a_calendar_day_in_a_date_column_is_the_local_day() {
    let folder = folder_with("in.csv", "at\n2026-05-01 00:30\n2026-05-01 23:30\n");
    let job = "steps:
- read: {type: csv, path: in.csv, zone: Europe/Berlin, event_time: at}
- window: {calendar: {unit: day, zone: Europe/Berlin}}
- combine: {fields: {count}}
- select: {day: window_start, count}
- write:
    type: parquet
    path: out.parquet
    schema: 'message row { required int32 day (DATE); required int64 count; }'";
    let days = run_job(&folder, job, "FROM t");
    assert_eq!(days.unwrap(), "2026-05-01 | 2");
}

#[test]
fn a_computed_time_goes_into_a_local_column_in_its_own_zone() {
    let folder = parquet_of("SELECT TIMESTAMP '2026-07-01 00:30' AS t");
    let job = r#"
steps:
- read: {type: parquet, path: in.parquet, zone: Europe/Berlin}
- select: {t, later: t + duration("1h")}
- write:
    type: parquet
    path: out.parquet
    schema: >
      message row {
        required int64 t (TIMESTAMP(MICROS,false));
        required int64 later (TIMESTAMP(MICROS,false));
      }"#;
    assert_eq!(
        run_job(&folder, job, "FROM t").unwrap(),
        "2026-07-01 00:30:00 | 2026-07-01 01:30:00"
    );
}

#[test]
fn infinities_are_compared_but_not_added() {
    let folder = parquet_of("SELECT unnest(['inf', '-inf', '2.5'])::DOUBLE AS x");
    let extremes = "combine: {fields: {least: {min: x}, most: {max: x}}}";
    assert_eq!(
        run(&folder, &[READ, extremes], "FROM t").unwrap(),
        "-inf | inf"
    );
    let steps = [
        READ,
        "filter: x > 0",
        "combine: {fields: {count, x: {sum: x}}}",
    ];
    let error = run(&folder, &steps, "FROM t").unwrap_err();
    assert_contains(error, "row 1: `inf` is not a finite number");
}

/// Writes the rows into a folder for each `k`, and returns the types and rows that DuckDB finds.
pub(crate) fn partitioned(folder: &TempDir, steps: &[&str]) -> Result<Vec<String>, String> {
    let write = "write: {type: parquet, path: out, partition_by: [k]}";
    let path = folder.path().join("job.yaml");
    fs::write(
        &path,
        format!("steps:\n- {}\n- {write}", steps.join("\n- ")),
    )
    .unwrap();
    JobFile::read(&path, &[])
        .and_then(|job| job.pipeline())
        .and_then(|pipeline| pipeline.run(&RunOptions::default()))
        .map_err(|error| error.to_string())?;
    let query = "CREATE VIEW t AS FROM 'out/*/*.parquet'; (SELECT DISTINCT typeof(COLUMNS(*)) FROM t) \
                 UNION ALL (SELECT COLUMNS(*)::VARCHAR FROM t ORDER BY ALL)";
    Ok(duckdb(folder, query).lines().map(String::from).collect())
}

#[test]
fn the_files_of_a_folder_agree_on_their_types() {
    let json = folder_with(
        "in.jsonl",
        "{\"k\":\"a\",\"v\":1}\n{\"k\":\"b\",\"v\":2.5,\"x\":7}\n",
    );
    assert_eq!(
        partitioned(&json, &["read: {type: jsonl, path: in.jsonl}"]).unwrap(),
        ["DOUBLE | BIGINT | VARCHAR", "1.0 | None | a", "2.5 | 7 | b"]
    );
    let csv = folder_with("in.csv", "k,v\na,1\nb,4.75\n");
    let read = "read: {type: csv, path: in.csv}";
    let error =
        partitioned(&csv, &[read, "combine: {by: [k], fields: {top: {max: v}}}"]).unwrap_err();
    assert!(
        error.contains("the type of `top` depends on the data"),
        "{error}"
    );
    assert_eq!(
        partitioned(
            &csv,
            &[read, "combine: {by: [k], fields: {count, total: {sum: v}}}"]
        )
        .unwrap(),
        [
            "BIGINT | DECIMAL(38,18) | VARCHAR",
            "1 | 1.000000000000000000 | a",
            "1 | 4.750000000000000000 | b"
        ]
    );
}

#[test]
fn a_file_without_rows_has_the_types_of_its_input() {
    let folder = parquet_of("SELECT 1 AS n, DATE '2026-05-01' AS day");
    let types = run(
        &folder,
        &[READ, "filter: n > 1"],
        "SELECT column_type FROM (DESCRIBE t)",
    )
    .unwrap();
    assert_eq!(types.lines().collect::<Vec<_>>(), ["INTEGER", "DATE"]);
}

#[test]
fn a_later_file_is_never_narrowed_to_the_types_of_the_first() {
    let local = "TIMESTAMP '2026-01-01 05:00'";
    let of_files = |first: &str, second: &str| {
        let folder = TempDir::new().unwrap();
        for (name, value) in [("a", first), ("b", second)] {
            let copy = format!("COPY (SELECT '{name}' AS k, {value} AS v) TO '{name}.parquet'");
            duckdb(&folder, &copy);
        }
        partitioned(&folder, &["read: {type: parquet, path: '*.parquet'}"])
    };
    for (first, second) in [
        ("DATE '2026-01-01'", local),
        (local, "TIMESTAMPTZ '2026-01-01 05:00+02'"),
        (local, "TIMESTAMP_NS '2026-01-01 05:00:00.000000001'"),
        (local, "20260101"),
        ("1.5::FLOAT", "1234567.89::DOUBLE"),
        ("1.5::DOUBLE", "12345678901234567.89"),
        ("7", "'007'"),
        ("[DATE '2026-01-01']", "[TIMESTAMP '2026-01-01 05:00']"),
    ] {
        assert_contains(of_files(first, second).unwrap_err(), "`v` ");
    }
    assert_eq!(
        of_files(local, "DATE '2026-01-02'").unwrap()[1..],
        ["2026-01-01 05:00:00 | a", "2026-01-02 00:00:00 | b"]
    );
    assert_eq!(
        of_files("1.5::FLOAT", "0.1::DOUBLE").unwrap()[1..],
        ["0.1 | b", "1.5 | a"]
    );
}

#[test]
fn a_value_after_the_sampled_rows_is_kept_or_refused() {
    let after = |usual: &str, last: &str| {
        let row = |value| format!("{{\"k\":\"a\",\"v\":{value}}}\n");
        let folder = folder_with("in.jsonl", &(row(usual).repeat(10_001) + &row(last)));
        partitioned(&folder, &["read: {type: jsonl, path: in.jsonl}"])
    };
    for (usual, last) in [
        ("1.5", "12345678901234567.89"),
        ("7", r#""007""#),
        ("[]", "[1]"),
        (r#"{"a":null}"#, r#"{"a":1}"#),
    ] {
        let error = after(usual, last).unwrap_err();
        assert_contains(error.clone(), "`v` ");
        assert_contains(error.clone(), "out/k=a: ");
        assert_contains(error, &format!(r#"{{"v":{last}}}"#));
    }
    assert_eq!(after("7", r#""""#).unwrap().last().unwrap(), "None | a");
}

#[test]
fn a_quotient_in_a_folder_is_the_nearest_double() {
    let steps = [
        "read: {type: csv, path: in.csv}",
        "compute: {v: \"v > 0 ? v / 3 : 0\"}",
    ];
    assert_eq!(
        partitioned(&folder_with("in.csv", "k,v\na,1\n"), &steps).unwrap(),
        ["DOUBLE | VARCHAR", "0.3333333333333333 | a"]
    );
}

#[test]
fn the_least_date_may_be_in_the_first_year() {
    let folder = parquet_of("SELECT unnest([DATE '0001-01-01', DATE '2026-05-01']) AS day");
    let steps = [READ, "combine: {fields: {first: {min: day}}}"];
    assert_eq!(
        run(&folder, &steps, "SELECT year(first) FROM t").unwrap(),
        "1"
    );
}

#[test]
fn the_greatest_date_or_local_time_keeps_its_type() {
    let folder = parquet_of(
        "SELECT 'a' AS k, ts::DATE AS day, ts FROM unnest(['2026-03-01 00:30:00.5', \
         '2026-03-01 00:30:00', '2025-12-31 23:00:00']::TIMESTAMP[]) AS t(ts)",
    );
    let steps = [
        "read: {type: parquet, path: in.parquet, zone: Europe/Berlin}",
        "combine: {by: [k], fields: {day: {max: day}, first: {min: ts}, last: {max: ts}}}",
    ];
    assert_eq!(
        partitioned(&folder, &steps).unwrap(),
        [
            "DATE | TIMESTAMP | TIMESTAMP | VARCHAR",
            "2026-03-01 | 2025-12-31 23:00:00 | 2026-03-01 00:30:00.5 | a"
        ]
    );
}

#[test]
fn a_float_that_has_two_shortest_texts_fits_its_own_column() {
    let folder = parquet_of("SELECT 'a' AS k, 3123431.25::FLOAT AS v");
    let steps = [READ, "combine: {by: [k, v], fields: {top: {max: v}}}"];
    partitioned(&folder, &steps).unwrap();
    let query = "SELECT v::DOUBLE, top::DOUBLE FROM 'out/*/*.parquet'";
    assert_eq!(duckdb(&folder, query), "3123431.25 | 3123431.25");
}

#[test]
fn a_missing_number_is_found_in_a_column_of_any_numeric_type() {
    let folder = parquet_of(
        "SELECT n AS a, n::DOUBLE AS b, n::DECIMAL(9, 2) AS c FROM unnest([-999, 1]) AS t(n)",
    );
    let read = "read: {type: parquet, path: in.parquet, missing: ['-999.0']}";
    let counts = run(
        &folder,
        &[read],
        "SELECT count(a), count(b), count(c) FROM t",
    );
    assert_eq!(counts.unwrap(), "1 | 1 | 1");
}

#[test]
fn the_parts_of_lists_and_maps_have_known_types_in_a_folder() {
    let query =
        "SELECT 'a' AS k, [DATE '2026-05-01'] AS days, [{x: 1.5}] AS items, MAP {'n': 7} AS m";
    let steps = [
        READ,
        "explode: {item: items}",
        r#"select: {day: "days[0]", x: item.x, first: "items[0].x", n: "m['n']", item, k}"#,
    ];
    assert_eq!(
        partitioned(&parquet_of(query), &steps).unwrap(),
        [
            "DATE | DECIMAL(2,1) | DECIMAL(2,1) | INTEGER | STRUCT(x DECIMAL(2,1)) | VARCHAR",
            "2026-05-01 | 1.5 | 1.5 | 7 | {'x': 1.5} | a"
        ]
    );
}

#[test]
fn a_map_is_one_csv_column_of_json() {
    let folder =
        parquet_of("FROM (VALUES (1, MAP {'a': 1}), (2, MAP {'b': 2}), (3, NULL)) t(id, m)");
    let job = format!("steps:\n- {READ}\n- write: {{type: csv, path: out.csv}}\n- {WRITE}");
    assert_eq!(
        run_job(&folder, &job, "SELECT m FROM 'out.csv' ORDER BY id").unwrap(),
        "{\"a\":1}\n{\"b\":2}\nNone"
    );
}

#[test]
fn the_items_of_a_list_may_have_fields_that_the_first_rows_lack() {
    let content = "{\"id\":1,\"items\":[{\"n\":1}]}\n".repeat(30_000)
        + "{\"id\":2,\"items\":[{\"n\":1,\"off\":5}]}\n";
    let steps = [
        "read: {type: jsonl, path: in.jsonl}",
        "explode: {item: items}",
        "filter: has(item.off)",
        "select: {id, off: item.off}",
    ];
    assert_eq!(
        types_and_rows(&folder_with("in.jsonl", &content), &steps),
        ["BIGINT | BIGINT", "2 | 5"]
    );
}
