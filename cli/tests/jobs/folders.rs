//! Outputs that are divided by `partition_by` and `per_window`, and the names of files.

use std::fs;

use crate::{Folder, PRINT, RUNNERS};

const READ: &str = "- read: {type: csv, path: in.csv}";

#[test]
fn each_format_is_partitioned_without_its_partition_fields() {
    for runner in RUNNERS {
        let folder = Folder::new()
            .with("in.csv", "shop,cents\n../x,1\n,2\na b,3\n")
            .job(&[
                READ,
                "- write: {type: csv, path: csv, partition_by: [shop]}",
                "- write: {type: text, path: text, partition_by: [shop]}",
                "- write: {type: jsonl, path: jsonl, partition_by: {big: cents > 1, shop: }}",
            ]);
        folder.run_on(&["--runner", runner]).unwrap();
        let rows = [
            "shop=..%2Fx/part: 1",
            "shop=__HIVE_DEFAULT_PARTITION__/part: 2",
            "shop=a%20b/part: 3",
        ];
        assert_eq!(folder.lines_under("text"), rows);
        let mut csv = folder.lines_under("csv");
        assert_eq!(
            csv.extract_if(.., |line| line.ends_with(": cents")).count(),
            3
        );
        assert_eq!(csv, rows);
        assert_eq!(
            folder.lines_under("jsonl")[0],
            r#"big=false/shop=..%2Fx/part: {"cents":"1"}"#
        );
        let error = folder.run_on(&["--runner", runner]).unwrap_err();
        assert!(error.contains("output from an earlier run"), "{error}");
        assert_eq!(folder.lines_under("text"), rows);
    }
}

#[test]
fn a_batch_with_checkpoints_publishes_its_partitions_only_on_success() {
    let rows =
        String::from_iter((0..2000).map(|n| format!("{},2026-05-01T00:00:00Z,{n}\n", n % 7)));
    let folder = Folder::new()
        .with("in.csv", format!("k,t,n\n{rows}"))
        .with("later.csv", "k,t,n\n0,2026-05-01T00:00:00Z\n")
        .job(&[
            "- read: {type: csv, path: \"*.csv\", event_time: t, rate: 4000}",
            "- select: [k, n]",
            "- write: {type: text, path: out, partition_by: [k]}",
        ]);
    let options = ["--checkpoint-dir", "state", "--checkpoint-interval", "20ms"];
    assert!(folder.run_on(&options).unwrap_err().contains("later.csv"));
    assert_eq!(folder.lines_under("out"), [""; 0]);
    folder.write("later.csv", "k,t,n\n5,2026-05-01T00:00:00Z,2000\n");
    let mut expected = Vec::from_iter((0..=2000).map(|n| format!("k={}/part: {n}", n % 7)));
    expected.sort();
    for _ in 0..2 {
        folder.run_on(&options).unwrap();
        assert_eq!(folder.lines_under("out"), expected);
    }
}

#[cfg(unix)]
#[test]
fn ten_thousand_partitions_need_few_file_descriptors() {
    let rows = String::from_iter((0..20_000).map(|n| format!("{},{n}\n", n % 10_000)));
    let folder = Folder::new()
        .with("in.csv", format!("k,n\n{rows}"))
        .job(&[READ, "- write: {type: text, path: out, partition_by: [k]}"]);
    let status = std::process::Command::new("sh")
        .args([
            "-c",
            "ulimit -n 64 && exec \"$0\" run job.yaml --parallelism 1",
        ])
        .arg(env!("CARGO_BIN_EXE_panewise"))
        .current_dir(&folder.0)
        .status();
    assert!(status.unwrap().success());
    let mut expected = Vec::from_iter((0..20_000).map(|n| format!("k={}/part: {n}", n % 10_000)));
    expected.sort();
    assert!(folder.lines_under("out") == expected);
}

#[test]
fn a_batch_writes_one_file_for_each_window() {
    for runner in RUNNERS {
        let folder = Folder::new()
            .with(
                "in.csv",
                "t,k\n2026-05-01T00:10:00Z,a\n2026-05-01T01:10:00Z,b\n2026-05-01T00:20:00Z,c\n",
            )
            .job(&[
                "- read: {type: csv, path: in.csv, event_time: t}",
                "- window: {fixed: {size: 1h}}",
                "- combine: {by: [k], fields: {n: count}}",
                "- select: [k]",
                "- write: {type: csv, path: out, per_window: true}",
            ]);
        let options = ["--runner", runner, "--parallelism", "3"];
        folder.run_on(&options).unwrap();
        let expected = [
            "20260501T000000Z-20260501T010000Z.csv: a",
            "20260501T000000Z-20260501T010000Z.csv: c",
            "20260501T000000Z-20260501T010000Z.csv: k",
            "20260501T010000Z-20260501T020000Z.csv: b",
            "20260501T010000Z-20260501T020000Z.csv: k",
        ];
        assert_eq!(folder.lines_under("out"), expected);
        assert!(
            folder
                .run_on(&options)
                .unwrap_err()
                .contains("older output")
        );
    }
}

#[test]
fn mistakes_in_an_output_name_their_remedy() {
    for (write, remedy) in [
        (
            "{type: csv, path: out, partition_by: [shpo]}",
            "did you mean `shop`",
        ),
        (
            "{type: csv, path: out, partition_by: [shop, cents]}",
            "fewer fields",
        ),
        (
            "{type: csv, path: out, partition_by: {l: \"[1]\"}}",
            "cannot name a folder",
        ),
        (
            "{type: csv, path: \"-\", partition_by: [shop]}",
            "give a folder",
        ),
        ("{type: csv, path: old, partition_by: [shop]}", "data_0.csv"),
        ("{type: csv, path: out, per_window: true}", "put a `window`"),
        ("{type: csv, path: out.xlsx}", "ends with .csv"),
        ("{type: jsonl, path: out.jsonl.xz}", ".jsonl.gz"),
    ] {
        let folder = Folder::new()
            .with("in.csv", "shop,cents\na,1\n")
            .with("old/shop=a/data_0.csv", "cents\n1\n")
            .job(&[READ, &format!("- write: {write}")]);
        let error = folder.run_on(&[]).unwrap_err();
        assert!(error.contains(remedy), "{write}: {error}");
        assert!(!fs::exists(folder.0.path().join("out.xlsx")).unwrap());
    }
}

#[test]
fn wildcards_skip_names_that_start_with_an_underscore() {
    let read = |pattern: &str| {
        Folder::new()
            .with("in/a.txt", "a")
            .with("in/_SUCCESS", "marker")
            .with("in/_temporary/0/b.txt", "b")
            .with("in/_id=1/c.txt", "c")
            .job(&[
                &format!("- read: {{type: text, path: \"{pattern}\"}}"),
                PRINT,
            ])
            .run_on(&[])
    };
    assert_eq!(read("in/**").unwrap(), ["line,_id", "a,", "c,1"]);
    assert_eq!(read("in/_SUCCESS").unwrap(), ["line", "marker"]);
    assert_eq!(read("in/_S*").unwrap(), ["line", "marker"]);
    assert_eq!(read("*/_temporary/**").unwrap(), ["line", "b"]);
    assert!(read("in/*SS").unwrap_err().contains("write the underscore"));
}

#[test]
fn a_number_in_a_folder_name_has_the_decimal_comma_of_the_files() {
    let writing = Folder::new().with("in.csv", "k;rate\na;1,234\n").job(&[
        "- read: {type: csv, path: in.csv, decimal_comma: true}",
        "- compute: {rate: decimal(rate)}",
        "- write: {type: csv, path: out, decimal_comma: true, partition_by: [rate]}",
    ]);
    writing.run_on(&[]).unwrap();
    let reading = writing.job(&[
        "- read: {type: csv, path: 'out/*/*.csv', decimal_comma: true}",
        "- select: {rate: decimal(rate)}",
        PRINT,
    ]);
    assert_eq!(reading.run_on(&[]).unwrap(), ["rate", "1.234"]);
}
