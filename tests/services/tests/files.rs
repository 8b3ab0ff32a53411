//! Parquet against DuckDB, whose Python package must be installed, and each format in a real S3
//! server.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use panewise::io::parquet::{ParquetSink, ParquetSource};
use panewise::prelude::*;
use panewise::sink::Sink;
use panewise::source::Source;
use panewise::testing::{check_sink, check_source};
use panewise_service_tests::{fresh, output, until};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

fn duckdb(sql: &str) -> String {
    let program = "import duckdb, sys\nfor row in duckdb.execute(sys.argv[1]).fetchall(): print(*row, sep=' | ')";
    output(Command::new("python3").args(["-c", program, sql]))
}

fn read<S: Source>(source: S) -> panewise::Result<Vec<S::Item>> {
    let pipeline = Pipeline::new();
    let items = pipeline.read(source).collect_local();
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .map(|_| items.take())
}

fn write<T: panewise::Element>(items: Vec<T>, sink: impl Sink<T>) -> panewise::Result<()> {
    let pipeline = Pipeline::new();
    pipeline.create(items).write(sink);
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .map(drop)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    id: u64,
    note: Option<String>,
    at: Timestamp,
    total: String,
    huge: Option<String>,
    lines: Option<Vec<Line>>,
    counts: BTreeMap<String, Vec<Option<i32>>>,
    raw: Vec<u8>,
    state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Line {
    weight: f64,
    tags: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum State {
    Open,
    Paid,
}

/// The same rows in DuckDB's SQL.
const ORDERS: &str = r"SELECT id::UBIGINT AS id, note, t::TIMESTAMPTZ AS 'at', total::DECIMAL(9, 2) AS total, huge::DECIMAL(38, 10) AS huge,
    lines::STRUCT(weight DOUBLE, tags TEXT[])[] AS lines, counts::MAP(TEXT, INT[]) AS counts, raw::BLOB AS raw, state FROM (VALUES
    (18446744073709551615, 'é', '1969-12-31 23:59:59.000001Z', '-0.05', '-1234567890123456789012345678.0123456789',
        [{weight: 1.5, tags: ['a', 'b']}, {weight: 2, tags: []}], MAP {'k': [1, NULL], 'l': []}, '\x00\xFF', 'Paid'),
    (2, NULL, '2013-01-01 00:00:00Z', '12.30', NULL, NULL, MAP {}, '', 'Open'),
    (3, '', '2013-01-01 00:00:00Z', '0.00', NULL, [], MAP {'m': [NULL]}, 'x', 'Open')) v(id, note, t, total, huge, lines, counts, raw, state)";

fn orders() -> Vec<Order> {
    let second = Order {
        id: 2,
        note: None,
        at: "2013-01-01".parse().unwrap(),
        total: "12.30".into(),
        huge: None,
        lines: None,
        counts: BTreeMap::new(),
        raw: Vec::new(),
        state: State::Open,
    };
    let first = Order {
        id: u64::MAX,
        note: Some("é".into()),
        at: Timestamp::from_micros(-999_999),
        total: "-0.05".into(),
        huge: Some("-1234567890123456789012345678.0123456789".into()),
        lines: Some(vec![
            Line {
                weight: 1.5,
                tags: vec!["a".into(), "b".into()],
            },
            Line {
                weight: 2.0,
                tags: Vec::new(),
            },
        ]),
        counts: [("k".into(), vec![Some(1), None]), ("l".into(), Vec::new())].into(),
        raw: vec![0, 255],
        state: State::Paid,
    };
    let (note, total, counts) = (
        Some(String::new()),
        "0.00".into(),
        [("m".into(), vec![None])].into(),
    );
    let third = Order {
        id: 3,
        note,
        total,
        lines: Some(Vec::new()),
        counts,
        raw: b"x".into(),
        ..second.clone()
    };
    vec![first, second, third]
}

fn sink(path: impl AsRef<Path>) -> ParquetSink<Order> {
    ParquetSink::new(path)
        .decimal("total", 9, 2)
        .decimal("huge", 38, 10)
}

#[test]
fn duckdb_reads_our_parquet_with_the_same_types_and_values() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("ours.parquet");
    write(orders(), sink(&path)).unwrap();
    let ours = format!("FROM '{}'", path.display());
    for query in [
        "SELECT column_name, column_type FROM (DESCRIBE {})",
        "SELECT COLUMNS(*)::TEXT FROM ({})",
    ] {
        assert_eq!(
            duckdb(&query.replace("{}", &ours)),
            duckdb(&query.replace("{}", ORDERS))
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    let rounded = write(
        vec![Order {
            total: "0.001".into(),
            ..orders().remove(0)
        }],
        sink(&path),
    );
    assert!(
        rounded
            .unwrap_err()
            .to_string()
            .contains("`total` does not fit")
    );
    assert!(
        write(vec![1], ParquetSink::new(&path))
            .unwrap_err()
            .to_string()
            .contains("not a struct or a tuple")
    );
    write(Vec::new(), sink(&path)).unwrap();
    assert_eq!(duckdb(&format!("SELECT count(*) {ours}")), "0");
}

#[test]
fn we_read_duckdbs_parquet_in_each_compression_and_unit_of_time() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Part {
        id: u8,
        lines: Option<Vec<Tags>>,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    struct Tags {
        tags: Vec<String>,
    }

    let folder = TempDir::new().unwrap();
    let path = folder.path().join("theirs.parquet");
    let copy = |query: &str, options: &str| {
        duckdb(&format!(
            "COPY ({query}) TO '{}' ({options})",
            path.display()
        ))
    };
    for compression in ["snappy", "gzip", "zstd", "lz4"] {
        copy(ORDERS, &format!("COMPRESSION {compression}"));
        assert_eq!(read(ParquetSource::<Order>::new(&path)).unwrap(), orders());
    }
    let pipeline = Pipeline::new();
    let (parts, rejects) = pipeline.read_with_rejects(ParquetSource::<Part>::new(&path));
    let (parts, rejects) = (
        parts.collect_local(),
        rejects.map(|reject| reject.to_string()).collect_local(),
    );
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();
    assert_eq!(
        parts.take(),
        [
            Part { id: 2, lines: None },
            Part {
                id: 3,
                lines: Some(Vec::new())
            }
        ]
    );
    assert!(rejects.take()[0].contains("theirs.parquet, row 1, column id: "));

    copy(
        "SELECT t::TIMESTAMP_MS, t::TIMESTAMP_NS, t::DATE, 1.25::DECIMAL(18, 2) FROM (SELECT '1969-12-31 23:59:59.25'::TIMESTAMP AS t)",
        "FORMAT parquet",
    );
    let time = Timestamp::from_millis(-750);
    assert_eq!(
        read(ParquetSource::<(Timestamp, Timestamp, String, f64)>::new(
            &path
        ))
        .unwrap(),
        [(time, time, "1969-12-31".into(), 1.25)]
    );

    copy(
        "SELECT n, range(n % 4) FROM range(30000) r(n)",
        "ROW_GROUP_SIZE 8192",
    );
    assert!(
        read(ParquetSource::<(i64, Vec<i64>)>::new(&path))
            .unwrap()
            .into_iter()
            .eq((0..30_000).map(|n| (n, Vec::from_iter(0..n % 4))))
    );
    std::fs::write(&path, "a,b\n1,2\n3,4\n").unwrap();
    assert!(
        read(ParquetSource::<Order>::new(&path))
            .unwrap_err()
            .to_string()
            .contains("cannot read it as Parquet")
    );
}

type Row = (u32, Vec<String>);

fn rows() -> Vec<Row> {
    Vec::from_iter((0..200).map(|number| (number, vec![number.to_string(); number as usize % 3])))
}

fn parquet_passes_the_kit(folder: &str) {
    let (whole, parts) = (format!("{folder}/whole.parquet"), format!("{folder}/parts"));
    let source = |path: &str| ParquetSource::<Row>::new(path);
    check_sink(
        rows(),
        || ParquetSink::new(&whole),
        || read(source(&whole)).unwrap(),
    );
    check_source(|| source(&whole), rows());
    let sink = || {
        ParquetSink::new(&parts)
            .parts()
            .folder_by("odd", |row: &Row| row.0 % 2)
            .max_bytes(4000)
    };
    check_sink(rows(), sink, || {
        read(source(&format!("{parts}/**/*.parquet"))).unwrap()
    });
    assert_eq!(read(source(&parts)).unwrap().len(), rows().len());
}

#[test]
fn parquet_passes_the_kit_and_leaves_nothing_hidden() {
    let folder = TempDir::new().unwrap();
    parquet_passes_the_kit(folder.path().to_str().unwrap());
    assert_eq!(
        [folder.path(), &folder.path().join("parts")]
            .map(|folder| folder.read_dir().unwrap().count()),
        [2, 2]
    );
    let query = format!(
        "SELECT odd, count(*) FROM '{}/parts/*/*.parquet' GROUP BY 1 ORDER BY 1",
        folder.path().display()
    );
    assert_eq!(duckdb(&query), "0 | 100\n1 | 100");
}

fn bucket() -> String {
    // Without these the client would look for a cloud's own endpoint and credentials.
    let is_local = std::env::var("AWS_ENDPOINT")
        .is_ok_and(|endpoint| endpoint.starts_with("http://127.0.0.1:"));
    assert!(
        is_local && std::env::var_os("AWS_ACCESS_KEY_ID").is_some(),
        "run this test under `tests/services/servers run`"
    );
    format!("s3://tests/{}", fresh("files"))
}

#[test]
fn each_format_passes_the_kit_in_s3() {
    let (folder, pairs) = (
        bucket(),
        Vec::from_iter((0..200).map(|number| (number, format!("a\n{number}")))),
    );
    parquet_passes_the_kit(&folder);
    // It is one archive for each checkpoint, joined.
    let (csv, parts) = (format!("{folder}/whole.csv.gz"), format!("{folder}/lines"));
    let source = || Csv::<(i32, String)>::new(&csv).has_header(true);
    check_sink(
        pairs.clone(),
        || Csv::new(&csv).header(["n", "text"]),
        || read(source()).unwrap(),
    );
    check_source(source, &pairs);
    check_sink(
        rows(),
        || Jsonl::new(&parts).parts(),
        || read(Jsonl::<Row>::new(format!("{parts}/*"))).unwrap(),
    );
    assert!(
        read(Text::new(format!("{folder}/**/.*/*")))
            .unwrap_err()
            .to_string()
            .contains("no file matches")
    );
}

#[test]
fn a_large_file_goes_to_s3_in_parts_and_is_read_in_pieces() {
    let (path, pipeline) = (format!("{}/large.txt", bucket()), Pipeline::new());
    write(
        Vec::from_iter((0..40_000).map(|number| format!("{number:1000}"))),
        Text::new(&path),
    )
    .unwrap();
    let total = pipeline
        .read(Text::new(&path))
        .map(|line| line.trim().parse::<u64>().unwrap())
        .sum_globally()
        .collect();
    pipeline
        .run(&RunOptions::default().with_parallelism(3))
        .unwrap();
    assert_eq!(total.take(), [40_000 * 39_999 / 2]);

    for error in [
        read(Text::new(format!("{path}.missing"))).unwrap_err(),
        write(vec![1], Text::new("s3://absent/out")).unwrap_err(),
    ] {
        assert!(error.to_string().contains("s3://"), "{error}");
    }
}

#[test]
fn a_folder_marker_in_s3_is_no_file() {
    let folder = bucket();
    write(vec![1], Text::new(format!("{folder}/data/2026/a.txt"))).unwrap();
    let variable = |name| std::env::var(name).unwrap();
    let marker = format!(
        "{}/{}/data/2026/",
        variable("AWS_ENDPOINT"),
        folder.trim_start_matches("s3://")
    );
    let login = format!(
        "{}:{}",
        variable("AWS_ACCESS_KEY_ID"),
        variable("AWS_SECRET_ACCESS_KEY")
    );
    let put = [
        "-fsS",
        "--noproxy",
        "*",
        "-XPUT",
        "-HContent-Length: 0",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "--user",
        &login,
    ];
    output(
        Command::new("curl")
            .args(put)
            .args(["-Hx-amz-content-sha256: UNSIGNED-PAYLOAD", &marker]),
    );
    assert_eq!(read(Text::new(format!("{folder}/data/**"))).unwrap(), ["1"]);
}

#[test]
fn rows_that_are_staged_are_never_packed_by_another_schema() {
    let folder = TempDir::new().unwrap();
    let (out, options) = (
        folder.path().join("out"),
        RunOptions::default().with_checkpoint_dir(folder.path().join("state")),
    );
    let start = |scale| {
        let pipeline = Pipeline::new();
        let rows = pipeline.read(
            FromIter::repeatable((0..1000).map(|n| (n,)))
                .event_time(|_| Timestamp::EPOCH)
                .rate(100.0),
        );
        rows.write(ParquetSink::<(i64,)>::new(&out).decimal("_1", 9, scale));
        pipeline.spawn(&options).unwrap()
    };
    let job = start(2);
    until(|| job.report().written > 0);
    job.stop();
    let written = job.wait().unwrap().written as i64;
    assert!(
        start(3)
            .wait()
            .unwrap_err()
            .to_string()
            .contains("another format or schema")
    );
    let job = start(2);
    job.drain();
    job.wait().unwrap();
    assert!(
        read(ParquetSource::<(i64,)>::new(&out))
            .unwrap()
            .into_iter()
            .take(written as usize)
            .eq((0..written).map(|n| (n,)))
    );
    bucket();
    let signed = read(Text::new("s3://tests/in.csv?X-Amz-Signature=hunter2"))
        .unwrap_err()
        .to_string();
    assert!(
        signed.contains("options") && !signed.contains("hunter2"),
        "{signed}"
    );
}
